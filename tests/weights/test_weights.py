"""Safetensors go into shards and masters, and come out as the safetensors library reads them."""

import doctest
import json
import os
import resource

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import processes
import pytest
import safetensors
from flax import nnx
from flax.training.train_state import TrainState
from helpers import assert_same_bits, layout, mesh, normal
from jax.experimental import multihost_utils
from safetensors.numpy import load_file, save_file

import zero_jax
from zero_jax import Zero, weights
from zero_jax.weights import _slices
from zero_jax.weights._writer import StagedExport

BF16 = jnp.bfloat16
LAYERS = [f"layers.{i}.weight" for i in range(3)]
# As PyTorch would store them.
FILE = {
    "embed.weight": normal(0, 17, 13),
    "fc.weight": normal(1, 16, 16),
    "q.weight": normal(2, 2 * 8, 3),
    "gain": normal(3),
    "steps": np.arange(8, dtype=np.int32),
    **{name: normal(4 + i, 5, 24) for i, name in enumerate(LAYERS)},
}
PARAMS = {
    "embed": FILE["embed.weight"],
    "fc": FILE["fc.weight"].T,
    "q": FILE["q.weight"].T.reshape(3, 2, 8),
    "gain": FILE["gain"],
    "steps": FILE["steps"],
    "stack": np.stack([FILE[name].T for name in LAYERS]),
}
TENSORS = {
    "embed": "embed.weight",
    "fc": weights.Tensor("fc.weight", axes=(1, 0)),
    "q": weights.Tensor("q.weight", axes=((1, 2), 0)),
    "stack": weights.Tensor(LAYERS, axes=(2, 1)),
}


def names(path, leaf):
    return TENSORS.get(path[-1], path[-1])


def abstract(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def rounded(tree):
    return jax.tree.map(lambda x: x.astype(BF16) if x.dtype == np.float32 else x, tree)


def assert_file_holds(file, expected):
    stored = load_file(file)
    assert stored.keys() == expected.keys()
    assert_same_bits(stored, expected)


@pytest.fixture
def file(tmp_path):
    save_file(FILE, tmp_path / "in.safetensors")
    return tmp_path / "in.safetensors"


@pytest.mark.parametrize(
    "make_zero",
    [
        lambda: Zero(1, mesh(data=3)),
        lambda: Zero(3, pad=True, offload="all"),
        lambda: Zero(
            3,
            mesh(explicit=True, data=4, model=2),
            pad=True,
            model_specs=lambda path, shape: jax.P("model") if path[-1] == "fc" else None,
        ),
    ],
    ids=["stage 1", "padded and offloaded", "explicit and tensor-parallel"],
)
def test_a_file_goes_into_shards_and_masters_and_comes_back(make_zero, file, tmp_path):
    zero = make_zero()
    like = zero.shard(abstract(PARAMS), BF16)
    with jax.set_mesh(zero.mesh):
        params = weights.load(file, like, names=names)
        assert layout(params) == layout(like)
        assert_same_bits(zero.unshard(params), rounded(PARAMS))
        embed = np.asarray(jax.tree.leaves(params["embed"])[0])
        assert np.count_nonzero(embed) == FILE["embed.weight"].size  # Any padding is zero.

        fresh = zero.optimizer(optax.sgd(0.1)).init(params)
        state = weights.load_masters(file, fresh, params, names=names)
        assert layout(state) == layout(fresh)
        floats = {k: x for k, x in PARAMS.items() if k != "steps"}
        assert_same_bits(zero.unshard(state).master, floats)

        weights.save(tmp_path / "fp32.safetensors", params, state, names=names)
        weights.save(tmp_path / "bf16.safetensors", params, state, names=names, dtype=BF16)
    assert_file_holds(tmp_path / "fp32.safetensors", FILE)
    assert_file_holds(tmp_path / "bf16.safetensors", rounded(FILE))


@pytest.mark.parametrize("dim", range(4))
def test_any_dimension_of_a_rearranged_leaf_can_be_the_sharded_one(dim, tmp_path):
    leaf = normal(0, 5, 6, 7, 9)  # On 4 devices each is padded, and one shard of 5 is only padding.
    file = {f"{i}": leaf[:, i].transpose(2, 0, 1).reshape(9 * 5, 1, 7).copy() for i in range(6)}
    tensor = weights.Tensor(list(file), axes=((3, 0), (), 2))
    save_file(file, tmp_path / "in.safetensors")
    zero = Zero(3, mesh(data=4), pad=True, shard_dims=lambda *_: dim)

    params = weights.load(tmp_path, zero.shard(abstract({"w": leaf})), names=lambda *_: tensor)
    assert params["w"].array.sharding.spec[dim] == "data"
    assert_same_bits(zero.unshard(params), leaf)
    weights.save(tmp_path / "out.safetensors", params, names=lambda *_: tensor)
    assert_file_holds(tmp_path / "out.safetensors", file)


def test_a_step_goes_on_from_the_files_full_precision_and_the_export_has_it(tmp_path):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.BatchNorm(use_running_average=True)(nn.Dense(8)(x))

    shapes = jax.eval_shape(Net().init, jax.random.key(0), jnp.ones((1, 8)))
    trained = ["Dense_0.kernel", "Dense_0.bias", "BatchNorm_0.scale", "BatchNorm_0.bias"]
    file = {f"params.{k}": normal(i, *(8, 8)[: 1 + (i == 0)]) for i, k in enumerate(trained)}
    statistics = {f"batch_stats.BatchNorm_0.{k}": normal(len(k), 8) for k in ("mean", "var")}
    save_file(file | statistics, tmp_path / "model.safetensors")

    zero = Zero(2)
    variables = weights.load(tmp_path, zero.shard(shapes, BF16))
    tx = zero.optimizer(optax.sgd(2.0**-12))
    state = TrainState.create(apply_fn=None, params=variables["params"], tx=tx)
    state = weights.load_masters(tmp_path, state, variables)

    def step(state):
        return state.apply_gradients(grads=jax.tree.map(jnp.ones_like, state.params))

    state = jax.jit(step, donate_argnums=0)(state)
    assert zero_jax.metrics(state).resynced == 0
    weights.save(tmp_path / "out", variables | {"params": state.params}, state)
    stepped = {name: x - np.float32(2.0**-12) for name, x in file.items()}
    assert_file_holds(tmp_path / "out/model.safetensors", stepped | statistics)


def test_a_param_changed_since_the_last_step_is_exported_and_not_its_old_master(tmp_path):
    zero = Zero(3)
    old, new = (zero.shard({"w": normal(seed, 16, 16).astype(BF16)}) for seed in range(2))
    weights.save(tmp_path, new, zero.optimizer(optax.sgd(0.1)).init(old))
    assert_file_holds(tmp_path / "model.safetensors", {"w": np.asarray(new["w"], np.float32)})


class Tied(nnx.Module):
    def __init__(self, adapted=False):
        rngs = nnx.Rngs(0)
        self.first = nnx.Linear(8, 8, use_bias=False, kernel_init=nnx.initializers.ones, rngs=rngs)
        self.again = self.first
        self.mean = nnx.BatchStat(jnp.zeros(8))
        if adapted:
            self.adapter = nnx.LoRAParam(jnp.full(8, 0.5))
            self.dropout = nnx.Dropout(0.5, rngs=rngs)


TIED = {"again.kernel": normal(0, 8, 8), "mean": normal(1, 8)}


def test_an_abstract_nnx_module_and_its_optimizer(tmp_path):
    save_file(TIED, tmp_path / "model.safetensors")
    zero = Zero(3)
    net = weights.load(tmp_path, zero.shard(nnx.eval_shape(Tied), BF16))
    assert net.first is net.again
    assert net.first.kernel[...].sharding.spec == jax.P("data")
    assert_same_bits(net.first.kernel[...], TIED["again.kernel"].astype(BF16))

    optimizer = nnx.Optimizer(net, zero.optimizer(optax.sgd(1.0)), wrt=nnx.Param)
    optimizer = weights.load_masters(tmp_path, optimizer, net)
    grads = jax.tree.map(jnp.ones_like, nnx.state(net, nnx.Param))
    nnx.jit(lambda optimizer, net: optimizer.update(net, grads))(optimizer, net)
    weights.save(tmp_path / "out.safetensors", net, optimizer)
    assert_file_holds(
        tmp_path / "out.safetensors", TIED | {"again.kernel": TIED["again.kernel"] - 1}
    )


def test_adapters_and_random_streams_keep_their_values(tmp_path):
    save_file(TIED | {"rotary.inv_freq": normal(2, 4)}, tmp_path / "model.safetensors")

    def base(path, leaf):
        return None if isinstance(leaf, nnx.LoRAParam) else ".".join(path)

    like = Tied(adapted=True)
    net = weights.load(tmp_path, like, names=base, ignore="*.inv_freq")
    assert_same_bits(net.first.kernel[...], TIED["again.kernel"])
    assert np.all(net.adapter[...] == 0.5)
    assert net.dropout.rngs() == like.dropout.rngs()
    assert np.all(like.first.kernel[...] == 1)

    weights.save(tmp_path / "all.safetensors", net)
    assert_file_holds(tmp_path / "all.safetensors", TIED | {"adapter": np.full(8, 0.5, np.float32)})
    with pytest.raises(ValueError, match=r"'adapter' is not read from the file.*zero\.init"):
        weights.load(tmp_path, nnx.eval_shape(lambda: Tied(True)), names=base, ignore="*")
    with pytest.raises(ValueError, match=r"on which devices 'again/kernel' belongs.*zero\.shard"):
        weights.load(tmp_path, nnx.eval_shape(Tied), ignore="*")


def test_masters_of_a_frozen_base_and_of_a_new_head(tmp_path):
    file = {"base": normal(0, 8), "tuned": normal(1, 8)}
    save_file(file, tmp_path / "model.safetensors")
    zero, head = Zero(3), normal(2, 8).astype(BF16)

    def pretrained(path, leaf):
        return None if path == ("head",) else path[0]

    params = weights.load(tmp_path, zero.shard(rounded(file) | {"head": head}), names=pretrained)
    groups = {"train": zero.optimizer(optax.sgd(0.1)), "frozen": optax.set_to_zero()}
    tx = optax.partition(groups, {"base": "frozen", "tuned": "train", "head": "train"})
    state = weights.load_masters(tmp_path, tx.init(params), params, names=pretrained)
    weights.save(tmp_path / "out.safetensors", params, state)
    expected = {"base": file["base"].astype(BF16), "tuned": file["tuned"], "head": head}
    assert_file_holds(tmp_path / "out.safetensors", optax.tree.cast(expected, np.float32))


def test_masters_are_refused_from_a_file_that_the_params_did_not_come_from(file):
    zero = Zero(1, mesh(data=3))
    params = weights.load(file, zero.shard(abstract(PARAMS), BF16), names=names)
    state = zero.optimizer(optax.sgd(0.1)).init(params)

    def untransposed(path, leaf):
        return "fc.weight" if path == ("fc",) else names(path, leaf)

    with pytest.raises(ValueError, match=r"'fc' did not come from .*in\.safetensors"):
        weights.load_masters(file, state, params, names=untransposed)


def test_a_sharded_set_with_an_index(tmp_path):
    weights.save(tmp_path, PARAMS, names=names, max_file_size=1000, metadata={"step": "7"})
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(x.nbytes for x in FILE.values())
    assert index["weight_map"].keys() == FILE.keys()
    files = sorted(set(index["weight_map"].values()))
    assert files == [f"model-0000{i}-of-00004.safetensors" for i in range(1, 5)]
    for name in files:
        held = {k: FILE[k] for k, file in index["weight_map"].items() if file == name}
        assert len(held) == 1 or sum(x.nbytes for x in held.values()) <= 1000
        assert_file_holds(tmp_path / name, held)
        with safetensors.safe_open(tmp_path / name, "numpy") as tensors:
            assert tensors.metadata() == {"format": "pt", "step": "7"}

    like = Zero(3, pad=True).shard(abstract(PARAMS))
    for path in (tmp_path, tmp_path / "model.safetensors.index.json"):
        assert_same_bits(Zero(3).unshard(weights.load(path, like, names=names)), PARAMS)


def test_every_dtype_and_odd_shape_is_written_aligned_and_read_back(tmp_path):
    kinds = [bool, np.int8, np.uint16, np.int64, np.float16, BF16, np.float64, np.complex64]
    tree = {np.dtype(kind).name: (100 * abs(normal(0, 3))).astype(kind) for kind in kinds}
    tree |= {"empty": np.ones((0, 3), np.float32), "ü": np.array([np.nan, -np.inf, -0.0, 1e300])}
    weights.save(tmp_path / "w.safetensors", tree, dtype=None)
    assert_file_holds(tmp_path / "w.safetensors", tree)
    assert_same_bits(weights.load(tmp_path, tree), tree)

    data = (tmp_path / "w.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    assert all((start + header[k]["data_offsets"][0]) % x.itemsize == 0 for k, x in tree.items())


def test_wide_tensors_are_narrowed_but_never_overflow(tmp_path):
    save_file({"n": np.array([7, 2**20]), "w": np.array([1e5, np.inf])}, tmp_path / "w.safetensors")

    def load(n, w):
        return weights.load(tmp_path, {"n": np.zeros(2, n), "w": np.zeros(2, w)})

    assert_same_bits(load(np.int32, BF16), [np.int32([7, 2**20]), np.array([1e5, np.inf], BF16)])
    with pytest.raises(ValueError, match="'n' has int64 values beyond the range of int16"):
        load(np.int16, BF16)
    with pytest.raises(ValueError, match="'w' has float64 values beyond the range of float16"):
        load(np.int32, np.float16)
    with pytest.raises(ValueError, match="'w' has bfloat16 values beyond the range of float16"):
        weights.save(tmp_path / "out", load(np.int32, BF16), dtype=np.float16)
    assert not list((tmp_path / "out").iterdir())


def test_padded_weights_within_flaxs_boxes(tmp_path):
    file = {"w.weight": normal(0, 13, 17)}
    save_file(file, tmp_path / "model.safetensors")
    zero, shapes = Zero(3, pad=True), []

    def transposed(path, leaf):
        shapes.append(leaf.shape)
        return weights.Tensor(f"{path[0]}.weight", axes=(1, 0))

    w = jax.ShapeDtypeStruct((17, 13), np.float32)
    for like in ({"w": nn.Partitioned(w, (None, None))}, nnx.Dict(w=nnx.Param(w))):
        params = weights.load(tmp_path, zero.shard(like), names=transposed)
        assert type(params["w"]) is type(like["w"])
        assert_same_bits(zero.unshard(params), file["w.weight"].T)
        weights.save(tmp_path / "out", params, names=transposed, overwrite=True)
        assert_file_holds(tmp_path / "out/model.safetensors", file)
    assert set(shapes) == {(17, 13)}


def load_and_export(file, folder):
    """Runs in each of two processes. Returns how many elements it read for the params."""
    rank, zero = jax.process_index(), Zero(3, mesh(explicit=True, data=4), pad=True, offload="all")
    like, sizes, read = zero.shard(abstract(PARAMS), BF16), [], _slices._read_slice
    with pytest.raises(FileNotFoundError, match="absent does not exist"):
        weights.load([file, folder / "absent"][rank], like, names=names)

    def counting(*args):
        sizes.append((part := read(*args)).size)
        return part

    _slices._read_slice = counting
    params = weights.load(file, like, names=names)
    _slices._read_slice = read
    state = zero.optimizer(optax.sgd(0.1)).init(params)
    state = weights.load_masters(file, state, params, names=names)
    out = folder / f"process{rank}"
    weights.save(out, params, state, names=names)
    weights.save(out / "bf16.safetensors", params, state, names=names, dtype=BF16)

    with pytest.raises(FileExistsError, match="overwrite=True"):
        weights.save(out, params, names=names)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))  # Part of the way through.
    with pytest.raises(OSError, match=r"Cannot write .* Make room"):
        weights.save(out, params, names=names, overwrite=True)
    return sum(sizes)


def test_two_processes_read_their_own_slices_and_fail_together(file, tmp_path):
    counts = processes.run(load_and_export, file, tmp_path)
    total = sum(x.size for x in FILE.values())
    assert sum(counts) == total + 1  # Both hold the scalar.
    assert max(counts) < 0.6 * total
    assert_file_holds(tmp_path / "process0/model.safetensors", FILE)
    assert_file_holds(tmp_path / "process0/bf16.safetensors", rounded(FILE))
    assert len(list(tmp_path.glob("process*/*"))) == 2


def export_copies(folder):
    rank = jax.process_index()
    for i in range(4):
        copy = {"w": normal(i, 64, 64)}
        weights.save(folder / "shared", copy, overwrite=i > 0)
        assert_same_bits(load_file(folder / "shared/model.safetensors"), copy)
        multihost_utils.sync_global_devices("read")
    with pytest.raises(FileExistsError):
        weights.save(folder / "shared", copy)
    if rank == 1:
        weights.save(folder / "alone", copy)

    # One name for another folder in each process, as on hosts with disks of their own.
    StagedExport.destination = "local"
    (folder / f"local{rank}").mkdir()
    save_file({"w": normal(0, 64, 64)}, old := folder / f"local{rank}/model.safetensors")
    os.utime(old, (0, 0))
    weights.save(folder / f"local{rank}", copy, overwrite=True)


def test_processes_export_their_copies_together_or_alone(tmp_path):
    processes.run(export_copies, tmp_path, devices=(1, 1))
    for name in ("shared", "alone", "local0", "local1"):
        assert_file_holds(tmp_path / name / "model.safetensors", {"w": normal(3, 64, 64)})


def test_docstrings():
    runner = doctest.DocTestRunner()
    globs = {"jax": jax, "jnp": jnp, "np": np, "zero_jax": zero_jax, "zero": Zero(3)}
    for name in weights.__all__:
        for test in doctest.DocTestFinder().find(getattr(weights, name), name, globs=globs):
            runner.run(test)
    assert runner.tries > 5
    assert runner.failures == 0


def test_a_weight_that_is_a_python_number_is_saved_and_loaded(tmp_path):
    def model(temperature, count):
        layer = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
        layer.temperature, layer.count = nnx.Param(temperature), nnx.Variable(count)
        return layer

    weights.save(tmp_path / "numbers", model(0.5, 3))
    for like in (model(1.0, 0), Zero(3).shard(model(1.0, 0))):
        loaded = weights.load(tmp_path / "numbers", like)
        assert (loaded.temperature.get_value(), loaded.count.get_value()) == (0.5, 3)
        assert type(loaded.count.get_value()) is type(like.count.get_value())
    weights.save(tmp_path / "none", nnx.Linear(8, 8, rngs=nnx.Rngs(0)))
    assert weights.load(tmp_path / "none", model(1.0, 0)).temperature.get_value() == 1.0
