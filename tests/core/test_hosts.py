"""Two real processes give the numbers of one."""

import contextlib
import functools
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import processes
import pytest
from flax import nnx
from helpers import assert_close, assert_same_bits, mesh, normal, train_step
from jax.sharding import AxisType
from training import Run, arrays_of, batch, loss_fn, weights

import pallas_kernels
import zero_jax
from zero_jax import Zero, checkpoint, host_mesh
from zero_jax._core.hosts import by_host

BOTH = ("host", "device")
STEPS = range(2)
LAYOUTS = {
    "stage 3, padded, hpZ": lambda: Zero(
        3, host_mesh(), shard_axes=BOTH, secondary_axes="device", pad=True
    ),
    "stage 2, hybrid, explicit, offloaded": lambda: Zero(
        2,
        jax.make_mesh((2, 2), BOTH, (AxisType.Explicit,) * 2),
        shard_axes="device",
        replica_axes="host",
        offload="optimizer",
    ),
}


def sgd():
    return optax.sgd(0.1, momentum=0.9)  # Adam would hide a wrongly scaled gradient.


def own_rows():
    return slice(12 * jax.process_index(), 12 * (jax.process_index() + 1))


def linear():
    return nnx.Linear(17, 8, rngs=nnx.Rngs(0))


def draw(key):
    return {"w": jax.random.normal(key, (8, 6))}


def refusal(call):
    try:
        call()
    except Exception as error:
        return type(error), str(error)


def train(zero, path):
    run = Run(zero, sgd(), dtype=jnp.float32)
    state = run.train(run.start(), STEPS, own_rows())
    checkpoint.save(path, state)
    resumed = run.train(checkpoint.restore(path, run.abstract()), [2], own_rows())
    metrics = jax.device_get(zero_jax.metrics(state["opt_state"]))
    host = zero.unshard(state)
    return host, metrics, zero.unshard((resumed, run.train(state, [2], own_rows())))


def quantized_gradient(mesh, rows):
    formats = {"quantize_weights": "int8", "quantize_grads": "int8"}
    zero = Zero(3, mesh, shard_axes=BOTH, secondary_axes="device", **formats)
    params, x = zero.shard(normal(0, 64, 128)), zero.shard_batch(normal(1, 24, 64)[rows])
    return zero.unshard(jax.jit(zero.value_and_grad(waves))(params, x))


def waves(w, x):
    return jnp.mean(jnp.sin(x @ w / 8 + 1))


def sums():
    """Returns the gradients of a weight and of a quantized gather, each with its program."""
    zero, results = Zero(3), []

    @jax.shard_map(mesh=zero.mesh, in_specs=(jax.P(None, "data"), jax.P("data")), out_specs=jax.P())
    def gathered(w, x):
        whole = pallas_kernels.quantized_all_gather(w, "data", "int8", axis=1, tiled=True)
        return jax.lax.psum(jnp.sum(jnp.sin(x) @ whole), "data")

    args = zero.shard(normal(0, 64, 128)), zero.shard_batch(normal(1, 24, 64)[own_rows()])
    for step in (zero.value_and_grad(waves), jax.value_and_grad(gathered)):
        compiled = jax.jit(step).lower(*args).compile()
        results.append((zero.unshard(compiled(*args))[1], compiled.as_text()))
    return results


def place(zero):
    rank, key = jax.process_index(), jax.random.key(1)
    pretrained = {"w": normal(0, 17, 13)}
    params = zero.shard(pretrained, jnp.bfloat16)
    state = zero_jax.seed_masters(zero.optimizer(sgd()).init(params), pretrained)
    born = zero.init(draw, key)
    return {
        "init": zero.unshard((born, nnx.state(zero.init(linear)))),
        "own shards": [shard.data.shape for shard in born["w"].addressable_shards],
        "shard": zero.unshard(
            zero.shard(
                {"key": key, "step": 3, "pinned": jax.device_put(1.5, jax.local_devices()[1])}
            )
        ),
        "nan": zero.unshard(zero.shard(np.float32([np.nan, 1, 2, 3]))),
        "masters": zero.unshard(zero_jax.master_params(state, params)),
        "other weights": refusal(lambda: zero.shard({"a": np.ones(4), "b": normal(rank, 4)})),
        "other keys": refusal(lambda: zero.init(draw, jax.random.key(rank))),
    }


def split_batches():
    x, keys = batch(0)["y"], jax.random.split(jax.random.key(2), 24)
    flat, mesh = Zero(1), host_mesh()
    rows = {"x": x[own_rows()], "keys": keys[own_rows()], "key": keys[0], "rate": 0.5}
    # Where the hosts divide the sequence or the model, both hold every row.
    along_sequence = Zero(1, mesh, shard_axes=BOTH, sequence_axes="host")
    along_model = Zero(1, mesh, shard_axes="device")
    return {
        "rows": flat.unshard(flat.shard_batch(flat.shard_batch(rows))),
        "whole": flat.unshard([zero.shard_batch(x) for zero in (along_sequence, along_model)]),
        "other scalars": refusal(lambda: flat.shard_batch({"rate": jax.process_index()})),
        "odd": refusal(lambda: flat.shard_batch({"x": x[:3]})),
    }


def save_to_own_disk(disk, tree):
    disk.mkdir()
    with contextlib.chdir(disk):
        checkpoint.save("/proc/self/cwd/run", tree)  # One path, and another place in each process.


def save_and_restore(directory):
    rank, zero = jax.process_index(), Zero(3)
    large = zero.shard({"w": normal(3, 512, 512)})
    with jax.set_mesh(zero.mesh):
        checkpoint.save(directory / "large", large)
    extras = {"key": jax.random.key(5), "order": np.arange(3), "epoch": 2}
    checkpoint.save(directory / "extras", extras)
    blank = {"key": jax.random.key(0), "order": np.zeros(3, int), "epoch": 0}
    run = Run(Zero(3, pad=True))
    return {
        "extras": zero.unshard(checkpoint.restore(directory / "extras", blank)),
        "from one": zero.unshard(checkpoint.restore(directory / "one", run.abstract())),
        "exists": refusal(lambda: checkpoint.save(directory / "large", large)),
        "differs": refusal(lambda: checkpoint.save(directory / "new", {"position": rank})),
        "two paths": refusal(lambda: checkpoint.save(directory / f"disk{rank}/run", large)),
        "two disks": refusal(lambda: save_to_own_disk(directory / f"disk{rank}", large)),
        "damaged": refusal(lambda: checkpoint.restore(directory / "damaged", blank)),
    }


def work(directory):
    mesh = host_mesh()
    return {
        "mesh": (mesh.axis_names, [[d.process_index for d in row] for row in mesh.devices]),
        **{name: train(zero(), directory / name) for name, zero in LAYOUTS.items()},
        **place(LAYOUTS["stage 3, padded, hpZ"]()),
        "quantized": quantized_gradient(mesh, own_rows()),
        "sums": sums(),
        **split_batches(),
        **save_and_restore(directory),
    }


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hosts")
    checkpoint.save(directory / "one", Run(Zero(1)).numbered())
    extras = {"key": jax.random.key(5), "order": np.arange(3), "epoch": 2}
    checkpoint.save(directory / "damaged", extras)
    (arrays_of(directory / "damaged") / "_METADATA").unlink()
    return directory


@pytest.fixture(scope="module")
def results(directory):
    return processes.run(work, directory)


@functools.cache
def on_one_device():
    tx, params = sgd(), weights()
    state, step = tx.init(params), jax.jit(train_step(jax.value_and_grad(loss_fn), tx))
    for i in STEPS:
        last = params
        params, state, _ = step(params, state, batch(i))
    norm = optax.tree.norm(jax.jit(jax.grad(loss_fn))(last, batch(STEPS[-1])))
    return params, state, norm


def test_host_mesh_has_a_row_for_each_process(results):
    assert [result["mesh"] for result in results] == [(BOTH, [[0, 0], [1, 1]])] * 2


@pytest.mark.parametrize("layout", LAYOUTS)
def test_training_matches_one_device(results, layout):
    params, opt_state, norm = on_one_device()
    for state, metrics, _ in (result[layout] for result in results):
        assert_close(state["params"], params)
        assert_close(state["opt_state"].inner, opt_state)
        assert_close(metrics.grad_norm, norm)
        assert (metrics.skipped, metrics.loss_scale) == (0, 4)
    assert_same_bits(results[0][layout], results[1][layout])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_checkpoint_of_two_processes_resumes_on_two_and_on_one(results, directory, layout):
    saved, _, (resumed, uninterrupted) = results[0][layout]
    assert_same_bits(resumed, uninterrupted)
    run = Run(Zero(2), sgd(), dtype=jnp.float32)
    assert_same_bits(
        run.zero.unshard(checkpoint.restore(directory / layout, run.abstract())), saved
    )


def test_sums_avoid_the_reduce_scatter_that_gloo_gets_wrong(results):
    w, x = normal(0, 64, 128), normal(1, 24, 64)
    expected = jax.grad(waves)(w, x), np.sin(x).T @ np.ones((24, 128), np.float32)
    for (gradient, program), wanted in zip(results[0]["sums"], expected, strict=True):
        assert_close(gradient, wanted)
        assert " all-to-all(" in program
        assert " reduce-scatter(" not in program


def test_zero_plus_plus_rounds_as_in_one_process(results):
    expected = quantized_gradient(mesh(host=2, device=2), slice(None))
    exact = jax.jit(jax.grad(waves))(normal(0, 64, 128), normal(1, 24, 64))
    for result in results:
        assert_close(result["quantized"], expected)
        assert 1e-3 < np.linalg.norm(result["quantized"][1] - exact) / np.linalg.norm(exact) < 3e-2


def test_a_checkpoint_of_one_process_opens_on_two(results):
    run = Run(Zero(1))
    for result in results:
        assert_same_bits(result["from one"], run.zero.unshard(run.numbered()))


def test_each_process_writes_only_its_shards(results, directory):
    for rank in range(2):
        files = (arrays_of(directory / "large") / f"ocdbt.process_{rank}").rglob("*")
        written = sum(file.stat().st_size for file in files if file.is_file())
        assert 0.5 <= written / (512 * 512 * 4) < 0.52


def test_values_that_each_process_holds_are_saved_once(results):
    for extras in (result["extras"] for result in results):
        assert extras["key"] == jax.random.key(5)
        assert (extras["order"].tolist(), extras["epoch"]) == ([0, 1, 2], 2)


def test_init_and_shard(results):
    for result in results:
        assert_close(result["init"], (draw(jax.random.key(1)), nnx.state(linear())))
        assert result["own shards"] == [(2, 6)] * 2
        assert result["shard"] == {"key": jax.random.key(1), "step": 3, "pinned": 1.5}
        assert_same_bits(result["nan"], np.float32([np.nan, 1, 2, 3]))
        assert_same_bits(result["masters"]["w"], normal(0, 17, 13))


def test_the_batch_is_each_processs_rows_in_order(results):
    x, keys = batch(0)["y"], jax.random.split(jax.random.key(2), 24)
    for result in results:
        rows = result["rows"]
        assert_same_bits([rows["x"], *result["whole"]], [x] * 3)
        assert (rows["keys"] == keys).all()
        assert (rows["key"], rows["rate"]) == (keys[0], 0.5)


@pytest.mark.parametrize(
    ("case", "kind", "message"),
    [
        ("other weights", ValueError, "'b' differs from one process to another"),
        ("other keys", ValueError, "must pass the same key"),
        ("other scalars", ValueError, "'rate' differs from one process to another"),
        ("odd", ValueError, "'x' has 3 rows (shape (3, 24)), for this process's 2 devices"),
        ("exists", FileExistsError, "There is already a checkpoint"),
        ("differs", ValueError, "'position' is not the same in every process"),
        ("two paths", ValueError, "The processes passed different paths"),
        pytest.param(
            "two disks",
            OSError,
            "not on a file system that all processes share",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="needs /proc"),
        ),
        ("damaged", ValueError, "_METADATA is missing"),
    ],
)
def test_every_process_refuses(results, case, kind, message):
    for result in results:
        assert result[case][0] is kind
        assert message in result[case][1]


def work_unequally(path):
    zero, x = Zero(3), batch(0)["y"]
    placed = zero.shard_batch(x[:8] if jax.process_index() == 0 else x[8:])
    checkpoint.save(path, placed)
    return zero.unshard(checkpoint.restore(path, placed)), refusal(host_mesh)


def test_unequal_hosts_share_the_default_mesh(tmp_path):
    for rows, (_, message) in processes.run(work_unequally, tmp_path, devices=(1, 2)):
        assert_same_bits(rows, batch(0)["y"])
        assert "The hosts have [1, 2] devices" in message


@pytest.mark.parametrize(
    ("platform", "slices", "expected"),
    [
        ("gpu", [0, 1, 0, 1], [[0, 2], [1, 3]]),  # A process for each GPU, on two machines.
        ("gpu", [0, 0, 0, 0], [[0, 1, 2, 3]]),
        ("tpu", [0, 0, 1, 1], [[0, 1], [2, 3]]),
        ("tpu", [0, 0, 0, 0], [[0], [1], [2], [3]]),
    ],
)
def test_a_host_is_what_fast_links_join(platform, slices, expected):
    devices = [
        SimpleNamespace(platform=platform, process_index=process, slice_index=index)
        for process, index in enumerate(slices)
    ]
    assert [[d.process_index for d in row] for row in by_host(devices[::-1])] == expected


def test_host_mesh_of_chosen_devices():
    assert host_mesh(jax.devices()[2:5]).devices.tolist() == [jax.devices()[2:5]]
    with pytest.raises(ValueError, match="devices is empty"):
        host_mesh([])
