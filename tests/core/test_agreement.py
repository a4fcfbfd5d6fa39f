"""Processes that would hang or mix up their data all raise instead, and can then go on."""

import concurrent.futures
import queue
import threading
import time
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import processes
import pytest
from flax import nnx
from helpers import assert_close, mesh, normal

from zero_jax import Zero, checkpoint, host_mesh
from zero_jax._core import rendezvous

DEVICES = (2, 2, 2)
ODD = 1  # The process that differs, which is neither the first nor the last.
KEY = np.asarray([0, 7], np.uint32)


def outcome(call, *args):
    try:
        return call(*args)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def rows(*shape, dtype=np.float32):
    return np.full(shape or (4, 3), jax.process_index(), dtype)


def labels():
    return np.uint32([10, 11]) + 2 * jax.process_index()


# What the odd process passes in place of {"x": rows()}, and what every process then hears.
ODD_BATCHES = {
    "fewer rows": (
        lambda: {"x": rows(2, 3)},
        "ValueError: The batch's 'x' gives each device float32[2, 3] in process 0 and "
        "float32[1, 3] in process 1.",
    ),
    "longer rows": (lambda: {"x": rows(4, 5)}, "and float32[2, 5] in process 1"),
    "another rank": (lambda: {"x": rows(4, 3, 1)}, "and float32[2, 3, 1] in process 1"),
    "another dtype": (lambda: {"x": rows(dtype=np.int32)}, "and int32[2, 3] in process 1"),
    "a scalar": (lambda: {"x": 1.0}, "and float32[] whole in process 1"),
    "one more array": (
        lambda: {"x": rows(), "mask": rows()},
        "has the arrays ['x'] in process 0 and ['mask', 'x'] in process 1",
    ),
    "no batch": (lambda: None, "and [] in process 1"),
    "rows that do not divide": (lambda: {"x": rows(3, 3)}, "'x' has 3 rows"),
    "no rows": (lambda: {"x": rows(0, 3)}, "'x' has 0 rows"),
    "a list": (lambda: {"x": [1, 2, 3, 4]}, "is a Python list"),
}


def with_an_odd_one(zero, odd):
    return outcome(zero.shard_batch, odd() if jax.process_index() == ODD else {"x": rows()})


def in_a_thread(call, *args):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(call, *args).result()


def prefetched(zero):
    """Two threads place batches, at another pace in each process, beside the main thread."""
    total = jax.jit(lambda batch: batch["x"].sum() * batch["scale"])

    def place(width, i):
        return zero.shard_batch({"x": rows(4, width + i % 2), "scale": float(i)})

    def load(width, ready):
        for i in range(6):
            time.sleep(np.random.default_rng([jax.process_index(), width, i]).uniform(0, 0.03))
            ready.put(outcome(place, width, i))

    queues = {width: queue.Queue(2) for width in (3, 5)}
    for item in queues.items():
        threading.Thread(target=load, args=item, daemon=True).start()
    return [
        [float(total(batch)) for batch in (queues[3].get(), queues[5].get(), place(7, i))]
        for i in range(6)
    ]


def with_a_late_thread(zero):
    """The others' threads give up on the odd one's, which then catches up."""

    def load():
        time.sleep(2.5 * (jax.process_index() == ODD))
        return [zero.shard_batch(rows(4, width)).shape for width in range(1, 6)]

    return in_a_thread(load)


def with_a_stopped_thread(zero):
    """The odd one's thread stops a batch before the others' do. Then all start a new one."""

    def load(widths):
        return [zero.shard_batch(rows(4, width)).shape for width in widths]

    placed, start = zero.shard_batch(rows()), time.monotonic()
    in_a_thread(load, [3] if jax.process_index() == ODD else [3, 3])
    waited = time.monotonic() - start
    jax.block_until_ready(jnp.sum(placed))
    return waited, in_a_thread(outcome, load, [3, 4])


def with_an_idle_thread(zero):
    """The odd one's thread skips a batch and lives on. Then it is late, with too few rows."""
    is_odd, start = jax.process_index() == ODD, time.monotonic()

    def place(*shape):
        return pool.submit(outcome, lambda: zero.shard_batch(rows(*shape)).shape).result()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        shapes = []
        for width in (3, 4, 5, 5, 5):
            shapes += [] if is_odd and width == 4 else [place(4, width)]
            zero.shard_batch(rows())  # The processes go on together, as in a step.
        waited = time.monotonic() - start
        time.sleep(2.5 * is_odd)
        late = place(2 if is_odd else 4, 6)
        zero.shard_batch(rows())
    return waited, shapes, late


def two_numbers(zero):
    batches = {
        "beside two rows": {"x": rows(2, 3), "y": labels()},
        "equal everywhere": (rows(2, 3), KEY),
        "all from JAX": (jnp.asarray(rows(2, 3)), jnp.asarray(labels())),
        "beside four rows": (rows(4, 3), KEY),
        "named as a key": {"x": rows(2, 3), "z_rng": KEY},
        "alone from JAX": [jax.random.PRNGKey(7)],
        "from JAX beside two rows": (rows(2, 3), jax.random.PRNGKey(7)),
        "alone": [labels()],
    }

    def last_leaf(batch):
        return jax.tree.leaves(zero.unshard(zero.shard_batch(batch)))[-1].tolist()

    return {name: outcome(last_leaf, batch) for name, batch in batches.items()}


class Stack(nn.Module):
    @nn.compact
    def __call__(self, x):
        self.sow("losses", "mean", x.mean())
        layers = nn.scan(
            lambda layer, x, _: (layer(x), None),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=2,
        )
        return layers(nn.Dense(6), x, None)[0]


def initialized(zero):
    rank, key, x = jax.process_index(), jax.random.key(0), rows(4, 6)
    calls = {
        "key": [lambda: jax.random.normal(jax.random.key(rank), (6,))],
        "nested": [jax.jit(lambda: jax.random.normal(jax.random.fold_in(key, rank), (6,)))],
        "argument": [lambda seed: nnx.Linear(6, 6, rngs=nnx.Rngs(seed)), rank],
        "NumPy": [lambda: jnp.asarray(normal(rank, 6))],
        "NumPy, nested": [jax.jit(lambda: jnp.sin(normal(rank, 6)))],
        "own rows": [jax.jit(Stack().init), key, x],
        "own rows in a closure": [lambda: Stack().init(key, x)],
    }
    return {name: outcome(lambda c: zero.unshard(zero.init(*c)), c) for name, c in calls.items()}


def with_the_cache_on(directory):
    jax.config.update("jax_compilation_cache_dir", str(directory))
    try:
        return outcome(Zero, 3)
    finally:
        jax.config.update("jax_compilation_cache_dir", None)


def work(directory):
    zero, is_odd = Zero(3), jax.process_index() == ODD
    found = {name: with_an_odd_one(zero, odd) for name, (odd, _) in ODD_BATCHES.items()}
    # The cast to float32 comes first, and text never reaches a device.
    batch = {"x": rows(dtype=np.float64 if is_odd else np.float32), "file": f"part {is_odd}"}
    found["afterwards"] = zero.unshard(zero.shard_batch(batch))["x"]
    found["shared rows"] = outcome(Zero(1, host_mesh(), shard_axes="device").shard_batch, rows())
    found["two numbers"] = two_numbers(zero)
    found["prefetched"] = prefetched(zero)
    with mock.patch.object(rendezvous, "_GRACE", 0.5):
        found["late"] = with_a_late_thread(zero)
    with mock.patch.object(rendezvous, "_PATIENCE", 2):
        odd = ODD_BATCHES["fewer rows"][0]
        found["in a thread"] = in_a_thread(with_an_odd_one, zero, odd)
        with mock.patch.object(rendezvous, "_GRACE", 0.5):
            found["idle"] = with_an_idle_thread(zero)
    rendezvous._GRACE = 60  # What has ended is not waited for at all.
    found["stopped"] = with_a_stopped_thread(zero)
    if jax.process_index():
        pair = Zero(1, jax.sharding.Mesh(np.array(jax.devices()[2:]), "data"))
        found["two of three"] = with_an_odd_one(pair, odd)
    found["cache"] = with_the_cache_on(directory / "cache")
    found["init"], placed = initialized(zero), zero.shard_batch(rows())
    found["unshard"] = outcome(zero.unshard, placed) if is_odd else outcome(zero.shard_batch, 1)
    if is_odd:  # Its data has run out.
        found["save"] = outcome(checkpoint.save, directory / "run", {"step": 1})
        rendezvous._leave()
    else:
        found["save"], found["end"] = (outcome(zero.shard_batch, rows()) for _ in range(2))
        start = time.monotonic()
        in_a_thread(zero.shard_batch, rows())
        found["after the end"] = time.monotonic() - start
    return found


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return processes.run(work, tmp_path_factory.mktemp("agreement"), devices=DEVICES)


@pytest.mark.parametrize("case", ODD_BATCHES)
def test_a_batch_that_differs_is_refused_in_every_process(results, case):
    assert len({result[case].partition(":")[0] for result in results}) == 1
    for result in results:
        assert ODD_BATCHES[case][1] in result[case]


def test_the_others_hear_whose_batch_was_refused(results):
    assert ["In process 1: " in result["no rows"] for result in results] == [True, False, True]


def test_a_refusal_leaves_the_processes_in_step(results):
    for result in results:
        assert result["afterwards"].tolist() == [[i // 4] * 3 for i in range(12)]


def test_processes_that_share_rows_must_pass_the_same(results):
    for result in results:
        assert "differs between processes 0 and 1, whose devices share" in result["shared rows"]


def test_threads_may_place_batches_in_any_order(results):
    expected = [[(0 + 1 + 2) * 4 * (width + i % 2) * i for width in (3, 5, 7)] for i in range(6)]
    assert [result["prefetched"] for result in results] == [expected] * 3


def test_a_late_thread_is_no_conflict(results):
    assert [result["late"] for result in results] == [[(12, n) for n in range(1, 6)]] * 3


def test_a_thread_does_not_wait_for_one_that_has_stopped(results):
    for result in results:
        assert result["stopped"][0] < 20
        assert result["stopped"][1] == [(12, 3), (12, 4)]


def test_a_thread_that_is_idle_is_waited_for_once_and_briefly(results):
    for process, result in enumerate(results):
        waited, shapes, _ = result["idle"]
        assert waited < 6  # That is how long one call would wait if the other had come.
        assert shapes == [(12, n) for n in (3, 4, 5, 5, 5) if (process, n) != (ODD, 4)]


def test_a_thread_that_comes_after_the_others_went_on_is_still_checked(results):
    assert "float32[2, 6] in process 0 and float32[1, 6] in process 1" in results[ODD]["idle"][2]


def test_a_thread_does_not_wait_for_a_process_that_has_ended(results):
    for result in results[::2]:
        assert result["after the end"] < 20


def test_a_thread_hears_of_a_conflict(results):
    for result in results:
        assert ODD_BATCHES["fewer rows"][1] in result["in a thread"]


def test_only_the_processes_of_the_mesh_take_part(results):
    for result in results[1:]:
        assert "float32[1, 3] in process 1 and float32[2, 3] in process 2" in result["two of three"]


def test_a_process_with_fewer_batches_is_noticed(results):
    for result in results:
        assert "out of step: it is shard_batch in process 0 and a call that" in result["save"]
    for result in results[::2]:
        assert "the end of the program in process 1" in result["end"]


def test_a_call_in_one_process_alone_is_noticed(results):
    for result in results:
        assert "it is shard_batch in process 0 and unshard in process 1" in result["unshard"]


@pytest.mark.parametrize("case", ["key", "nested", "argument", "NumPy", "NumPy, nested"])
def test_a_seed_within_init_is_compared(results, case):
    for result in results:
        assert "ValueError: 'a seed or a constant' differs from one process" in result["init"][case]


@pytest.mark.parametrize("case", ["own rows", "own rows in a closure"])
def test_init_may_take_each_processs_own_rows(results, case):
    expected = Stack().init(jax.random.key(0), np.ones((4, 6), np.float32))["params"]
    for result in results:
        assert_close(result["init"][case]["params"], expected)


def test_the_compilation_cache_is_refused_between_cpu_processes(results):
    for result in results:
        assert "ValueError: JAX's persistent compilation cache is on" in result["cache"]


def test_two_uint32_numbers_are_labels_or_a_key_as_the_batch_tells(results):
    for found in (result["two numbers"] for result in results):
        assert found["beside two rows"] == found["all from JAX"] == list(range(10, 16))
        assert found["equal everywhere"] == [0, 7] * 3
        for case in ("beside four rows", "named as a key", "alone from JAX"):
            assert found[case] == [0, 7]
        for case in ("from JAX beside two rows", "alone"):
            assert "may be one random key or an entry for each" in found[case]


def test_in_one_process_two_uint32_numbers_serve_as_labels_and_as_a_key():
    zero = Zero(1, mesh(explicit=True, data=2))
    _, placed = zero.shard_batch((normal(0, 2, 3), KEY))
    assert placed.tolist() == [0, 7]
    assert jax.jit(jax.random.split)(placed).tolist() == jax.random.split(KEY).tolist()
