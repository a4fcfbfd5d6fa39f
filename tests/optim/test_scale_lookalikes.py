"""The weight of a loss does not pass for its scale, wherever the step is cut into programs."""

import itertools

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import assert_close, normal

import zero_jax
from zero_jax import metrics

X, WEIGHT = normal(0, 16, 8), jnp.float32(0.3)
WIDTHS = itertools.count(1000)  # Backward passes are matched to params by shape.

# Each takes the step's scalar argument.
WEIGHTS = {
    "a temperature, squared": lambda _: 16,
    "a large number": lambda _: 1e4,
    "closed over": lambda _: WEIGHT,
    "an argument": lambda argument: argument,
}


def loss(params):
    return jnp.mean(jnp.tanh(X @ params / 8) ** 2) / 2**10


def in_one_jit(gradient, update, read):
    return jax.jit(lambda p, state, x: update(gradient(p, read(state), x), state))


def in_a_scan(gradient, update, read):
    def run(params, state, argument):
        step = in_one_jit(gradient, update, read)
        return jax.lax.scan(lambda s, _: (s, step(params, s, argument)), state, length=1)[1][0]

    return jax.jit(run)


def in_a_branch(gradient, update, read):
    def branching(grads, state):
        return jax.lax.cond(state.skipped == 0, lambda g: update(g, state), jnp.zeros_like, grads)

    return in_one_jit(gradient, branching, read)


def in_two_jits(gradient, update, read):
    return lambda p, state, x: jax.jit(update)(jax.jit(gradient)(p, read(state), x), state)


def with_the_state_in_both(gradient, update, read):
    first = jax.jit(lambda p, state, x: gradient(p, read(state), x))
    return lambda p, state, x: jax.jit(update)(first(p, state, x), state)


def start(loss_scale):
    """A run whose dynamic scale has moved, as a restored one's has."""
    tx = zero_jax.skip_nonfinite(optax.sgd(1.0), loss_scale=loss_scale)
    params = jnp.asarray(normal(1, 8, next(WIDTHS)))
    state = tx.init(params)
    if loss_scale == "dynamic":
        state = state._replace(loss_scale=state.loss_scale._replace(scale=jnp.float32(4096)))
    return (lambda grads, state: tx.update(grads, state)[0]), params, state


@pytest.mark.parametrize("loss_scale", ["dynamic", pytest.param(1024.0, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize(
    "place", [in_one_jit, in_a_scan, in_a_branch, in_two_jits, with_the_state_in_both]
)
class TestAWeightedLoss:
    def gradient(self, name):
        return lambda p, scale, x: jax.grad(
            lambda p: WEIGHTS[name](x) * loss(p) * (scale or [1])[0]
        )(p)

    def test_it_is_refused_without_the_scale_even_if_that_is_logged(self, place, name, loss_scale):
        update, params, state = start(loss_scale)
        metrics(state)
        with pytest.raises(ValueError, match="not multiplied"):
            place(self.gradient(name), update, lambda _: [])(params, state, WEIGHT)

    def test_with_the_scale_it_gives_the_plain_gradient(self, place, name, loss_scale):
        update, params, state = start(loss_scale)
        step = place(self.gradient(name), update, lambda state: [metrics(state).loss_scale])
        updates = step(params, state, WEIGHT)
        assert_close(updates * 2**20 / WEIGHTS[name](WEIGHT), -jax.grad(loss)(params) * 2**20)


@pytest.mark.parametrize("make", [float, jnp.float32], ids=["a number", "an array"])
def test_a_step_that_closes_over_a_dynamic_scale_is_refused(make):
    update, params, state = start("dynamic")
    stale = make(metrics(state).loss_scale)
    step = jax.jit(lambda p, state: update(jax.grad(lambda p: loss(p) * stale)(p), state))
    with pytest.raises(ValueError, match="a constant does not follow a dynamic scale"):
        step(params, state)


@pytest.mark.parametrize("jit", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_another_program_may_be_handed_the_scale_over_a_count(jit):
    update, params, state = start("dynamic")
    grads = jit(jax.grad(lambda p, x: loss(p) * x))(params, metrics(state).loss_scale / 7)
    assert_close(update(grads, state) * 7 * 2**20, -jax.grad(loss)(params) * 2**20)


def test_a_gradient_may_be_compiled_for_a_reference_with_a_scale_of_one():
    update, params, state = start(1024.0)
    gradient = jax.jit(jax.grad(lambda p, scale: loss(p) * scale))
    expected = -gradient(params, 1.0)
    assert_close(update(gradient(params, 1024.0), state) * 2**20, expected * 2**20)
