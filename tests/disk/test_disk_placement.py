"""`shard`, `init` and `unshard` with `offload="disk"`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from helpers import assert_close, assert_same_bits, mesh
from models import LINEN
from training import Run, weights

import zero_jax
from zero_jax._core import disk_shard
from zero_jax._core.disk_array import DiskArray
from zero_jax._placement import making


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(disk_shard, "PIECE_SIZE", 256)
    monkeypatch.setattr(making, "_AT_ONCE", 600)


@pytest.fixture
def on_disk(tmp_path):
    def make(stage=3, devices=8, explicit=False, **options):
        options |= {"offload": "disk", "offload_dir": tmp_path}
        return zero_jax.Zero(stage, mesh(explicit, data=devices), **options)

    return make


def kinds(tree):
    return {isinstance(x, DiskArray) for x in jax.tree.leaves(tree) if x.ndim}


@pytest.mark.parametrize("source", [np.asarray, np.float64, jnp.asarray])
@pytest.mark.parametrize(("devices", "explicit"), [(1, False), (8, True)])
def test_params_go_to_disk_and_come_back(on_disk, source, devices, explicit):
    zero = on_disk(3, devices, explicit, pad=True)
    expected = jax.tree.map(lambda x: x.astype(jnp.bfloat16), weights())
    params = zero.shard(jax.tree.map(source, weights()), jnp.bfloat16)
    assert kinds(params) == {True}
    assert_same_bits(zero.unshard(params), expected)
    in_memory = zero_jax.Zero(3, zero.mesh, pad=True)
    assert zero.specs(params) == in_memory.specs(in_memory.shard(expected))
    for other in (zero, on_disk(3, 3, pad=True), in_memory, zero_jax.Zero(1, offload="optimizer")):
        moved = other.shard(params)
        assert kinds(moved) == {other.offload == "disk"}
        assert_same_bits(other.unshard(moved), expected)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_train_state_goes_to_disk_and_comes_back(on_disk, stage):
    run, zero = Run(zero_jax.Zero(3, pad=True)), on_disk(stage, 4, pad=stage == 3)
    state = run.numbered()
    opt_state = state["opt_state"]._replace(resync_streak=jnp.int32(0))
    state = TrainState(jnp.int32(0), None, state["params"], run.tx, opt_state)
    moved = zero.shard(state)
    assert kinds(moved.params) == {stage == 3}
    assert kinds((moved.opt_state.inner, moved.opt_state.master)) == {True}
    assert float(zero_jax.metrics(moved).loss_scale) == float(opt_state.loss_scale.scale)
    for other in (zero, on_disk(3, 3, pad=True), run.zero):
        assert_same_bits(other.unshard(other.shard(moved)), run.zero.unshard(state))


def test_an_nnx_module_and_its_optimizer(on_disk):
    def build():
        return nnx.Linear(16, 8, rngs=nnx.Rngs(0))

    zero, plain = on_disk(), zero_jax.Zero(3)
    model = zero.init(build)
    assert kinds(nnx.state(model)) == {True}
    assert_close(nnx.state(zero.unshard(model)), nnx.state(build()), rtol=1e-6)
    tx = plain.optimizer(optax.adam(1.0))
    optimizer = nnx.Optimizer(plain.shard(model, jnp.bfloat16), tx, wrt=nnx.Param)
    moved = zero.shard(optimizer)
    assert kinds(moved.opt_state.master) == {True}
    assert_same_bits(zero.unshard(moved), plain.unshard(optimizer))


def stacks(key):
    keys = jax.random.split(key, 5)
    return {
        "drawn": 0.02 * jax.random.normal(key, (5, 16, 24)),
        "mapped": jax.vmap(lambda k: jax.nn.initializers.lecun_normal()(k, (16, 24)))(keys),
        "scanned": jax.lax.map(lambda k: jax.random.uniform(k, (16, 24)), keys),
        "embed": jax.random.normal(key, (131, 13)),
        "ones": jnp.ones((5, 16, 24)),
    }


@pytest.mark.parametrize(("devices", "explicit"), [(1, False), (8, True)])
def test_init_makes_large_weights_a_few_rows_at_a_time(on_disk, monkeypatch, devices, explicit):
    sizes, write = [], DiskArray.write
    monkeypatch.setattr(
        DiskArray, "write", lambda *args: (sizes.append(args[1].size), write(*args))[1]
    )
    zero, key = on_disk(3, devices, explicit, pad=True), jax.random.key(0)
    params = zero.init(stacks, key)
    assert kinds(params) == {True} and max(sizes) <= 600
    assert_close(zero.unshard(params), jax.jit(stacks)(key), rtol=1e-6)
    if devices > 1:
        assert not np.asarray(params["embed"].array)[131:].any()


def test_init_makes_whole_what_mixes_its_rows(on_disk):
    def init(key):
        x = jax.random.normal(key, (48, 16))
        return {"centred": x - x.mean(0), "sums": x.cumsum(0), "gain": x[0, 0]}

    zero, key = on_disk(), jax.random.key(0)
    assert_close(zero.unshard(zero.init(init, key)), init(key), rtol=1e-6)


@pytest.mark.long
@pytest.mark.parametrize("name", ["scanned", "conv"])
def test_init_of_a_linen_model(on_disk, name):
    zero, plain = on_disk(3, 2, pad=True), zero_jax.Zero(3, mesh(data=2), pad=True)
    made = zero.init(LINEN[name].init)
    assert kinds(made["params"]) == {True} and True not in kinds(made.get("batch_stats"))
    assert_close(zero.unshard(made), plain.unshard(plain.init(LINEN[name].init)), rtol=1e-6)


def test_shapes_alone_make_no_files(on_disk, tmp_path):
    zero = on_disk(pad=True)
    for make in (lambda: zero.shard(weights()), lambda: zero.init(stacks, jax.random.key(0))):
        like = zero.shard(jax.eval_shape(make))
        assert all(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(like))
    assert list(tmp_path.iterdir()) == []
