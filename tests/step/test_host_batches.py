"""A batch that is not on the mesh is the whole batch, so the processes must pass the same."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import processes
import pytest
from helpers import assert_close, normal

from zero_jax import Zero
from zero_jax._sharding import agreement

pytestmark = pytest.mark.long

PARAMS, X = {"w": normal(0, 4, 4)}, normal(1, 16, 4)
CALLS = ["step", "value_and_grad", "apply", "grad of apply", "step on disk", "apply on disk"]
# What each process passes after the params, and what all of them hear.
DIFFERENT = {
    "own rows": (lambda rank: [X[8 * rank :][:8]], "'args/0' differs between processes 0 and 1"),
    "own JAX rows": (lambda rank: [jnp.asarray(X[8 * rank :][:8])], "'args/0' differs between"),
    "unequal rows": (lambda rank: [X[: 8 >> rank]], "[8, 4] in process 0 and float32[4, 4] in"),
    "rows that do not divide": (lambda rank: [X[: 8 - rank]], "and float32[7, 4] in process 1"),
    "one more array": (lambda rank: [X, X[0]][: rank + 1], "['args/0', 'args/1'] in process 1"),
    "own number": (lambda rank: [Zero(3).shard_batch(X), 1.0 + rank], "'args/1' differs between"),
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Module:
    w: jax.Array
    rate: float


def loss(p, x, gain=1):
    return jnp.sin(x @ p["w"] * gain).mean()


def calls(folder):
    """Each is a function of the arguments after the params, and gives the loss."""
    zero, disk = Zero(3), Zero(3, offload="disk", offload_dir=folder)

    def stepping(zero):
        step = zero.step(loss, zero.optimizer(optax.sgd(0.0)))
        state = [params := zero.shard(PARAMS), step.init(params)]

        def call(*args):
            *state[:], value = step(*state, *args)
            return value

        return call

    params, in_files = zero.shard(PARAMS), disk.shard(PARAMS)
    return {
        "step": stepping(zero),
        "value_and_grad": lambda *args: zero.value_and_grad(loss)(params, *args)[0],
        "apply": lambda *args: zero.apply(loss)(params, *args),
        "grad of apply": lambda *args: jax.value_and_grad(zero.apply(loss))(params, *args)[0],
        "step on disk": stepping(disk),
        "apply on disk": lambda *args: disk.apply(loss)(in_files, *args),
    }


def work(folder):
    rank, zero, found = jax.process_index(), Zero(3), {}
    placed = zero.shard_batch(X[8 * rank :][:8])
    for name, call in calls(folder).items():
        for case, (arguments, _) in DIFFERENT.items():
            with pytest.raises(ValueError) as raised:
                call(*arguments(rank))
            found[name, case] = str(raised.value)
        found[name, "same"] = float(call(X))
        with mock.patch.object(agreement, "meet", side_effect=AssertionError):
            found[name, "placed"] = float(call(placed))
    with mock.patch.object(agreement, "meet", side_effect=AssertionError):
        applied = zero.apply(lambda m, x: loss({"w": m.w}, x, m.rate))
        found["setting"] = float(applied(zero.shard(Module(PARAMS["w"], 2.0)), placed))
        found["traced"] = jax.eval_shape(lambda: zero.apply(loss)(PARAMS, X)).shape
    return found


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return processes.run(work, tmp_path_factory.mktemp("files"))


@pytest.mark.parametrize("case", DIFFERENT)
@pytest.mark.parametrize("call", CALLS)
def test_arguments_that_differ_are_refused_in_every_process(results, call, case):
    for result in results:
        assert DIFFERENT[case][1] in result[call, case]
        assert "through `zero.shard_batch`" in result[call, case]


@pytest.mark.parametrize("call", CALLS)
def test_afterwards_the_same_batch_everywhere_is_the_whole_batch(results, call):
    assert_close([x[call, "same"] for x in results], [np.sin(X @ PARAMS["w"]).mean()] * 2)


@pytest.mark.parametrize("call", CALLS)
def test_arrays_on_the_mesh_are_not_compared(results, call):
    assert_close([x[call, "placed"] for x in results], [np.sin(X @ PARAMS["w"]).mean()] * 2)


def test_a_module_s_settings_and_a_trace_wait_for_no_process(results):
    for result in results:
        assert_close(result["setting"], np.sin(X @ PARAMS["w"] * 2).mean())
        assert result["traced"] == ()
