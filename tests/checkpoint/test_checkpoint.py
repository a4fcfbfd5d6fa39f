"""What is saved comes back bit for bit, in any layout."""

import collections
import os
import pathlib
import shutil
import threading

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
from flax import nnx
from flax.training.train_state import TrainState
from helpers import assert_close, assert_same_bits, layout, mesh, normal
from training import Run, adamw, arrays_of, weights

import zero_jax
from zero_jax import Zero, checkpoint

FIXTURE = pathlib.Path(__file__).parents[1] / "data/checkpoint_format_1"

LAYOUTS = {
    "stage 1 on 3": lambda: Zero(1, mesh(data=3)),
    "one device": lambda: Zero(0, mesh(data=1)),
    "stage 2 on 4": lambda: Zero(2, mesh(data=4), offload="optimizer"),
    "explicit, padded, offloaded": lambda: Zero(3, mesh(True, data=5), pad=True, offload="all"),
    "tensor-parallel": lambda: Zero(
        3,
        mesh(data=2, model=4),
        pad=True,
        model_specs=lambda path, shape: jax.P(None, "model") if path[-1] == "kernel" else None,
    ),
}


@pytest.fixture(scope="module")
def run():
    return Run(Zero(3, pad=True))


@pytest.fixture(scope="module")
def saved(run, tmp_path_factory):
    """A checkpoint after three steps at stage 3 on 8 devices, and the state that it was made of."""
    path, state = tmp_path_factory.mktemp("saved") / "run", run.train(run.start(), range(3))
    checkpoint.save(path, state)
    return path, run.zero.unshard(state)


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_layout_gets_the_same_bits(run, saved, name, tmp_path):
    (path, expected), other = saved, Run(LAYOUTS[name]())
    assert (expected["opt_state"].inner[1][0].count, expected["opt_state"].loss_scale.scale) == (
        3,
        8,
    )
    fresh = other.start()
    for like in (fresh, other.abstract()):
        restored = checkpoint.restore(path, like)
        assert_same_bits(other.zero.unshard(restored), expected)
        assert layout(restored) == layout(fresh)
    checkpoint.save(tmp_path, restored)
    assert_same_bits(run.zero.unshard(checkpoint.restore(tmp_path, run.abstract())), expected)


def test_a_resumed_run_equals_an_uninterrupted_one(run, saved):
    resumed = run.train(checkpoint.restore(saved[0], run.abstract()), range(3, 6))
    assert_same_bits(resumed, run.train(run.start(), range(6)))


@pytest.mark.parametrize("devices", [4, 3, 1])
@pytest.mark.long
def test_training_continues_on_other_devices(saved, devices):
    """The reference is optax on one device, from the masters and moments that were saved."""
    (path, state), other = saved, Run(Zero(1, mesh(data=devices)))
    restored, grads = checkpoint.restore(path, other.abstract()), weights()
    scaled = jax.tree.map(lambda g: g * state["opt_state"].loss_scale.scale, grads)
    _, after = other.tx.update(scaled, restored["opt_state"], restored["params"])

    @jax.jit
    def reference(inner, masters):
        updates, inner = adamw().update(grads, inner, masters)
        return inner, optax.apply_updates(masters, updates)

    after = other.zero.unshard(after)
    assert after.resynced == 0
    inner, masters = reference(state["opt_state"].inner, state["opt_state"].master)
    assert_close(after.master, masters)
    assert_close(after.inner[1][0][1:], inner[1][0][1:])
    assert after.inner[1][0].count == 4


def test_params_restored_after_init_win_over_the_old_masters(run, saved):
    path, state = saved
    fresh = run.start()
    params = checkpoint.restore(path, {"params": fresh["params"]}, partial=True)["params"]
    tx = run.zero.optimizer(optax.sgd(0.5))
    opt_state = tx.init(fresh["params"])
    _, opt_state = tx.update(jax.tree.map(jnp.ones_like, params), opt_state, params)
    masters = run.zero.unshard(opt_state).master
    assert_same_bits(masters, jax.tree.map(lambda p: np.float32(p) - 0.5, state["params"]))


def test_export_is_a_plain_float32_tree(run, saved):
    state = checkpoint.restore(saved[0], run.abstract())
    exported = run.zero.unshard(zero_jax.master_params(state["opt_state"], state["params"]))
    describe = lambda x: (type(x), x.dtype, x.shape)  # noqa: E731
    assert jax.tree.map(describe, exported) == jax.tree.map(describe, weights())
    assert_same_bits(exported, saved[1]["opt_state"].master)


def test_orbax_alone_reads_true_shapes(saved):
    path, state = saved
    arrays = ocp.PyTreeCheckpointer().restore(arrays_of(path))
    assert_same_bits(arrays["opt_state/master/embed"], state["opt_state"].master["embed"])


def test_host_arrays_are_a_layout_too(run, saved, tmp_path):
    path, state = saved
    restored = checkpoint.restore(path, jax.tree.map(np.copy, state))
    assert {type(x) for x in jax.tree.leaves(restored)} == {np.ndarray}
    assert_same_bits(restored, state)
    padded = checkpoint.restore(path, jax.device_get(run.start()))
    checkpoint.save(tmp_path, padded)
    assert_same_bits(run.zero.unshard(checkpoint.restore(tmp_path, run.abstract())), state)


def test_factored_moments_and_shards_of_nothing_but_padding(tmp_path):
    shapes, inner = {"w": (9, 131), "v": (9, 9)}, optax.adafactor(0.1, min_dim_size_to_factor=10)
    shapes["u"] = (67, 65)
    source, target = (Run(Zero(1, mesh(data=n)), inner, shapes=shapes) for n in (8, 7))
    state = source.numbered()
    checkpoint.save(tmp_path, state)
    restored = checkpoint.restore(tmp_path, target.abstract())
    assert layout(restored) == layout(target.start())
    assert_same_bits(target.zero.unshard(restored), source.zero.unshard(state))


@pytest.mark.parametrize("shape", [(4099, 601), (9, 300_007)], ids=str)
def test_arrays_of_many_chunks(shape, tmp_path):
    """Neither layout's shards begin where the other's chunks do, and some hold only padding."""
    x, source = normal(0, *shape), Zero(3, pad=True, shard_dims=lambda path, shape: 0)
    checkpoint.save(tmp_path, source.shard(x))
    for dim in range(2):
        target = Zero(3, mesh(data=7), pad=True, shard_dims=lambda path, shape, dim=dim: dim)
        like = target.shard(jax.ShapeDtypeStruct(shape, x.dtype))
        widths = [(0, padded - size) for padded, size in zip(like.array.shape, shape, strict=True)]
        assert_same_bits(checkpoint.restore(tmp_path, like).array, np.pad(x, widths))


def test_large_restored_arrays_can_be_donated(tmp_path):
    like = Zero(0).shard(x := normal(0, 512, 256))
    checkpoint.save(tmp_path, like)
    result = jax.jit(lambda x: x + 1, donate_argnums=0)(checkpoint.restore(tmp_path, like))
    assert_same_bits([shard.data for shard in result.addressable_shards], [x + 1] * 8)


def test_a_finished_save_holds_on_to_nothing(tmp_path):
    """On the CPU, a view that was kept would make the next step copy what it is donated."""
    x, step = Zero(3).shard(normal(0, 64, 8)), jax.jit(lambda x: x + 1, donate_argnums=0)
    address = x.addressable_data(0).unsafe_buffer_pointer()
    pending = checkpoint.save_async(tmp_path, x)
    pending.result()
    assert step(x).addressable_data(0).unsafe_buffer_pointer() == address


def test_linen_train_state(tmp_path):
    model = nn.Dense(13, kernel_init=nn.with_partitioning(nn.initializers.normal(), (None, None)))

    def create(zero):
        params = zero.init(model.init, jax.random.key(zero.stage), jnp.ones((1, 17)))["params"]
        return TrainState.create(apply_fn=model.apply, params=params, tx=zero.optimizer(adamw()))

    source, target = Zero(3, pad=True), Zero(1, mesh(data=3))
    state = create(source)
    state = jax.jit(lambda state: state.apply_gradients(grads=state.params))(state)
    checkpoint.save(tmp_path, state)
    like = create(target)  # Its step is still a Python zero.
    restored = checkpoint.restore(tmp_path, like)
    assert (restored.step, restored.tx) == (1, like.tx)
    assert isinstance(restored.params["kernel"], nn.Partitioned)
    assert_same_bits(
        target.unshard((restored.params, restored.opt_state)),
        source.unshard((state.params, state.opt_state)),
    )
    step = checkpoint.restore(tmp_path, target.shard(like)).step
    assert (step, step.weak_type, step.sharding) == (1, True, target.shard(0).sharding)


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(17, 13, rngs=rngs), nnx.BatchNorm(13, rngs=rngs)])
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.tied = self.layers[0].kernel

    def __call__(self, x):
        return self.dropout(self.layers[1](self.layers[0](x))) @ self.tied.T


class Trainer(nnx.Module):
    def __init__(self, zero, seed):
        self.net = zero.shard(Net(seed))
        self.optimizer = zero.shard(nnx.Optimizer(self.net, zero.optimizer(adamw()), wrt=nnx.Param))


def plain(tree):
    """Random keys as their bits, for comparing."""
    is_key = lambda x: jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key)  # noqa: E731
    return [jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(tree)]


def test_nnx_modules_and_optimizers(tmp_path):
    zero, x = Zero(2), normal(0, 8, 17)

    @nnx.jit
    def step(net, optimizer):
        optimizer.update(net, nnx.grad(lambda net: jnp.mean(net(x) ** 2))(net))

    trainer = Trainer(zero, 0)
    step(trainer.net, trainer.optimizer)
    checkpoint.save(tmp_path, {"net": trainer.net, "optimizer": trainer.optimizer})
    expected = plain(zero.unshard({"net": trainer.net, "optimizer": trainer.optimizer}))

    other = Zero(3, mesh(data=3), pad=True)
    fresh = Trainer(other, 1)
    before = plain(other.unshard(fresh.net))
    like = {"net": fresh.net, "optimizer": fresh.optimizer}
    restored = checkpoint.restore(tmp_path, like)
    assert_same_bits(plain(other.unshard(restored)), expected)
    assert restored["net"].tied is restored["net"].layers[0].kernel
    assert_same_bits(plain(other.unshard(fresh.net)), before)
    abstract = other.shard(nnx.eval_shape(lambda: Net(1)))
    net = checkpoint.restore(tmp_path, {"net": abstract}, partial=True)["net"]
    assert_same_bits(plain(net), plain(restored["net"]))

    # An optimizer within a module has the same names.
    checkpoint.save(tmp_path, checkpoint.restore(tmp_path, fresh), overwrite=True)
    resumed = checkpoint.restore(tmp_path, trainer)
    for each in (trainer, resumed):
        step(each.net, each.optimizer)
    assert_same_bits(plain(resumed), plain(trainer))
    with pytest.raises(ValueError, match=r"hides its padding.*nnx\.Optimizer itself"):
        checkpoint.save(tmp_path / "state", nnx.state(trainer.optimizer))


def test_every_kind_of_leaf(tmp_path):
    def tree(n):
        placed = Zero(3).shard({"key": jax.random.key(n), "empty": np.zeros((0, 8), np.float32)})
        return {
            "placed": placed,
            "keys": [jax.random.split(jax.random.key(n, impl="rbg"), 3), jax.random.PRNGKey(n)],
            "narrow": [jnp.full(3, n, dtype) for dtype in (jnp.int4, jnp.float8_e4m3fn, bool)],
            "numpy": (np.float64([n, np.nan]), np.int64(n << 40), np.complex64([1j * n])),
            "python": collections.OrderedDict(big=n << 80, rate=n / 3, on=bool(n), text="é" * n),
            "names": {
                k: np.int8([n * i]) for i, k in enumerate(["a/b", "a.b", "", "..", "%", "é"])
            },
            "a": {"b": jnp.float32(n), "nothing": None},
            "a/b": jnp.float32(2 * n),
        }

    checkpoint.save(tmp_path, tree(1))
    restored = checkpoint.restore(tmp_path, tree(0))
    expected = tree(1)
    assert restored.pop("python") == expected.pop("python")
    assert_same_bits(plain(restored), plain(expected))
    describe = lambda x: (type(x), x.dtype, getattr(x, "committed", None))  # noqa: E731
    assert jax.tree.map(describe, restored) == jax.tree.map(describe, expected)


@pytest.mark.parametrize("tree", [np.arange(3), {"step": 3}], ids=["bare array", "no arrays"])
def test_the_smallest_trees(tree, tmp_path):
    for _ in range(2):
        checkpoint.save(tmp_path / "small", tree, overwrite=True)
    like = jax.tree.map(lambda x: 0 * x, tree)
    assert_same_bits(checkpoint.restore(tmp_path / "small", like), tree)


def test_relative_paths(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    checkpoint.save("runs/a b/1", state := run.numbered())
    for path in (pathlib.Path("runs/a b/1"), "./runs/../runs/a b/1/", "~/runs/a b/1"):
        assert_same_bits(checkpoint.restore(path, run.abstract()), state)


def test_training_goes_on_during_an_asynchronous_save(run, tmp_path, monkeypatch):
    state, order, trained = run.train(run.start(), [0]), np.arange(3), threading.Event()
    expected = run.zero.unshard([state, order.copy()])
    # Holds back every write, however quick the disk, until the arrays have been reused.
    mkdir = os.mkdir
    monkeypatch.setattr(os, "mkdir", lambda *a, **k: trained.wait(60) and mkdir(*a, **k))
    pending = checkpoint.save_async(tmp_path / "run", [state, order])
    state, order[:] = run.train(state, [1, 2]), 7
    assert not list(tmp_path.iterdir())
    trained.set()
    assert_same_bits(
        run.zero.unshard(checkpoint.restore(tmp_path / "run", [state, order])), expected
    )
    pending.result()


@pytest.mark.parametrize("asynchronous", [True, False])
def test_orbaxs_manager_keeps_the_latest_and_resumes(run, tmp_path, asynchronous):
    options = ocp.CheckpointManagerOptions(max_to_keep=2, enable_async_checkpointing=asynchronous)
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        state = run.start()
        for step in range(3):
            state = run.train(state, [step])
            items = {name: checkpoint.Save(tree) for name, tree in state.items()}
            manager.save(step, args=ocp.args.Composite(**items, data=ocp.args.JsonSave([step])))

    other = Run(LAYOUTS["stage 1 on 3"]())
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        assert sorted(manager.all_steps()) == [1, 2]
        items = {name: checkpoint.Restore(like) for name, like in other.abstract().items()}
        restored = manager.restore(
            manager.latest_step(), args=ocp.args.Composite(**items, data=ocp.args.JsonRestore())
        )
    assert restored["data"] == [2]
    assert_same_bits(other.zero.unshard({k: restored[k] for k in state}), run.zero.unshard(state))
    assert_same_bits(checkpoint.restore(tmp_path / "2/params", state["params"]), state["params"])


def test_format_1_opens():
    """Never make this fixture anew. It was saved at stage 3, padded, on 8 devices.

    It is two steps of SGD with momentum 0.5 at rate 1/1024, on a gradient of `w` throughout.
    """
    zero, w = Zero(1, mesh(data=3)), np.arange(17 * 5, dtype=np.float32).reshape(17, 5)
    tx = zero.optimizer(optax.sgd(2**-10, momentum=0.5), loss_scale="dynamic")
    params = zero.shard({"w": np.zeros_like(w)}, jnp.bfloat16)
    like = {"params": params, "opt_state": tx.init(params), "key": jax.random.key(0), "step": 0}
    state = zero.unshard(checkpoint.restore(FIXTURE, like))
    master = w * np.float32(1 - 2.5 / 1024)
    assert_same_bits(state["params"], master.astype(jnp.bfloat16))
    assert_same_bits((state["opt_state"].master, state["opt_state"].inner), (master, 1.5 * w))
    assert tuple(state["opt_state"].loss_scale) == (2**16, 2, 2, False)
    assert (state["key"], state["step"]) == (jax.random.key(7), 2)


def test_format_1_opens_without_its_joined_database(tmp_path):
    """Never make this fixture anew. Two processes saved it under a path with brackets."""
    path = shutil.copytree(FIXTURE.with_name("checkpoint_format_1_unmerged"), tmp_path / "[1]")
    before, w = sorted(path.rglob("*")), np.arange(512, dtype=np.float32).reshape(32, 16)
    restored = checkpoint.restore(path, {"w": Zero(3).shard(0 * w), "step": 0})
    assert_same_bits(restored["w"], w)
    assert (restored["step"], sorted(path.rglob("*"))) == (3, before)


def test_each_database_is_committed_once_whatever_the_size(tmp_path):
    """A bucket takes one write a second to an object, and each commit rewrites the manifest."""
    checkpoint.save(tmp_path, [normal(i, 512, 1024) for i in range(6)])
    manifests = list(tmp_path.rglob("manifest.ocdbt"))
    assert (len(manifests), len(list(tmp_path.rglob("d/*"))) > 12) == (2, True)
    for manifest in manifests:
        database = ts.KvStore.open({"driver": "file", "path": f"{manifest.parent}/"}).result()
        versions = ts.ocdbt.dump(database).result()["versions"]
        assert [version["generation_number"] for version in versions] == [1]
