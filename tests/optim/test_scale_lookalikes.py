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


@pytest.mark.parametrize("static", [[2], []], ids=["a constant", "an argument"])
@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: optax.MultiSteps(tx, 1)])
def test_a_step_that_keeps_an_old_dynamic_scale_is_divided_by_that(wrap, static):
    rule = zero_jax.DynamicLossScale(initial=256, window=1)
    tx, params = zero_jax.skip_nonfinite(optax.sgd(1.0), loss_scale=rule), normal(1, 8, 8)
    state = wrap(tx).init(params)
    old = float(metrics(state).loss_scale)

    def step(params, state, scale):
        return wrap(tx).update(jax.grad(lambda p: loss(p) * scale)(params), state, params)

    step = jax.jit(step, static_argnums=static)
    for _ in range(4):
        updates, state = step(params, state, old)
        assert_close(updates * 2**20, -jax.grad(loss)(params) * 2**20)
    assert metrics(state).loss_scale != old


@pytest.mark.parametrize("is_static", [False, True])
def test_a_step_may_return_the_next_scale_and_be_compiled_again(is_static):
    rule = zero_jax.DynamicLossScale(initial=256, window=1)
    tx, params = zero_jax.skip_nonfinite(optax.sgd(1.0), loss_scale=rule), normal(1, 8, 8)

    def step(params, state, scale, _):
        updates, state = tx.update(jax.grad(lambda p: loss(p) * scale)(params), state)
        return updates, state, metrics(state).loss_scale

    step, state, scale = jax.jit(step, static_argnums=[2] * is_static), tx.init(params), 256.0
    for rows in (8, 8, 8, 4):
        updates, state, scale = step(params, state, float(scale), X[:rows])
        assert_close(updates * 2**20, -jax.grad(loss)(params) * 2**20)
    assert scale == 2048


@pytest.mark.parametrize("loss_scale", ["dynamic", 4096.0])
def test_a_step_that_takes_the_scale_may_be_compiled_ahead_of_time(loss_scale):
    update, params, state = start(loss_scale)
    step = jax.jit(lambda p, s, scale: update(jax.grad(lambda p: loss(p) * scale)(p), s))
    compiled = step.lower(params, state, jax.ShapeDtypeStruct((), jnp.float32)).compile()
    assert_close(
        compiled(params, state, jnp.float32(4096)) * 2**20, -jax.grad(loss)(params) * 2**20
    )


@pytest.mark.parametrize("make", [float, jnp.float32], ids=["a number", "an array"])
@pytest.mark.parametrize("place", [in_one_jit, in_two_jits])
def test_a_fixed_scale_may_be_divided_by_a_small_count_beforehand(place, make):
    (update, params, state), factor = start(1024.0), make(1024 / 3)
    gradient = jax.jit(jax.grad(lambda p: loss(p) * factor))
    updates = place(lambda p, *_: gradient(p), update, lambda _: [])(params, state, WEIGHT)
    assert_close(updates * 3 * 2**20, -jax.grad(loss)(params) * 2**20)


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
