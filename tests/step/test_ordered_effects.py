"""An ordered callback runs, unless JAX cannot lower it beside host memory."""

import jax
import jax.numpy as jnp
import optax
import pytest
from backends import on
from budgets import LEAST
from helpers import assert_close, mesh, normal
from jax.experimental import io_callback

from zero_jax import Zero

PARAMS, X = {"w": normal(0, 8, 8, 8, scale=0.4)}, normal(1, 8, 50, 8)
REFUSAL = "ordered=True.*host memory.*Pass ordered=False"


def plain(p, x):
    x, _ = jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, p["w"])
    return jnp.mean(jnp.sin(x) ** 2)


def logging(seen, ordered=True):
    def loss(p, x):
        value = plain(p, x)
        io_callback(seen.append, None, jax.lax.stop_gradient(value), ordered=ordered)
        return value

    return loss


def step_of(zero, loss, **options):
    step, params = zero.step(loss, zero.optimizer(optax.adam(0.1)), **options), zero.shard(PARAMS)
    return step, (params, step.init(params), zero.shard_batch(X))


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize("offload", ["optimizer", "all"])
def test_under_host_offload_the_error_names_the_cause(offload, microbatches):
    zero, loss = Zero(3, mesh(data=2), offload=offload), logging([])
    step, args = step_of(zero, loss, microbatches=microbatches)
    with pytest.raises(ValueError, match=REFUSAL):
        step(*args)
    with pytest.raises(ValueError, match=REFUSAL):
        jax.jit(zero.value_and_grad(loss, microbatches=microbatches))(*args[::2])


def test_an_ordered_print_in_apply():
    zero = Zero(3, mesh(data=1), offload="all")
    applied = zero.apply(lambda p, x: jax.debug.print("{}", plain(p, x), ordered=True))
    with pytest.raises(ValueError, match=REFUSAL):
        jax.jit(applied)(zero.shard(PARAMS), X)


def test_with_offloaded_activations():
    zero = on("gpu", Zero(3, mesh(data=2), activation_memory=LEAST))
    with pytest.raises(ValueError, match=REFUSAL):
        jax.jit(zero.value_and_grad(logging([])))(zero.shard(PARAMS), X)


@pytest.mark.parametrize(("offload", "ordered"), [(None, True), ("all", False)])
def test_a_callback_that_jax_can_lower_runs(offload, ordered):
    step, args = step_of(Zero(3, mesh(data=2), offload=offload), logging(seen := [], ordered))
    jax.block_until_ready(step(*args))
    jax.effects_barrier()
    assert_close(seen, [plain(PARAMS, X)])


def test_on_disk_it_runs_and_cannot_be_lowered_whole(tmp_path):
    zero = Zero(3, mesh(data=2), offload="disk", offload_dir=tmp_path)
    step, args = step_of(zero, loss := logging(seen := []))
    with pytest.raises(ValueError, match=REFUSAL):
        step.lower(*args)
    jax.block_until_ready((zero.apply(loss)(*args[::2]), step(*args)))
    jax.effects_barrier()
    assert_close(seen, [plain(PARAMS, X)] * 2)


def test_jax_itself_still_fails():
    """Once it does not, the refusal can go."""
    to_host = jax.jit(lambda p: jax.device_put(logging([])(p, X), jax.memory.Space.Host))
    with pytest.raises(ValueError, match="safe_zip"):
        to_host.lower(PARAMS)
