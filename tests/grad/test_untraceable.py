"""Outside `jit`, a function may read the values of its arrays, as under eager `jax.grad`."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from helpers import assert_close, normal

from zero_jax import Zero

START, X = {"w": normal(0, 16, 8), "b": normal(1, 8), "odd": normal(2, 9, 9)}, normal(3, 16, 16)


def rows(params, x):
    return jnp.tanh(x @ params["w"] + params["b"]) * params["odd"].mean()


def branching(params, x):
    loss = rows(params, x).var()
    return 3 * loss if loss > 0 else -loss


LOSSES = {
    "a branch": branching,
    "a boolean mask": lambda p, x: jnp.mean(rows(p, x)[x[:, 0] > 0] ** 2),
    "a count": lambda p, x: rows(p, x)[: int((x[:, 0] > 0).sum())].var(),
}
SETUPS = {
    "stage 1": lambda: Zero(1),
    "padded": lambda: Zero(3, pad=True),
    "offloaded": lambda: Zero(3, pad=True, offload="all"),
    "an Explicit mesh": lambda: Zero(
        3, jax.make_mesh((8,), ("data",), (jax.sharding.AxisType.Explicit,)), pad=True
    ),
}


@pytest.mark.parametrize(
    ("name", "setup"),
    [*((x, "padded") for x in LOSSES), *(("a branch", x) for x in SETUPS if x != "padded")],
)
def test_it_gives_what_jax_gives(name, setup):
    zero = SETUPS[setup]()
    params, batch = zero.shard(START), zero.shard_batch(X)
    loss, grads = zero.value_and_grad(LOSSES[name])(params, batch)
    expected = jax.value_and_grad(LOSSES[name])(START, jnp.asarray(X))
    assert_close((loss, zero.unshard(grads)), expected)
    assert_close(zero.apply(LOSSES[name])(params, batch), expected[0])
    assert grads["w"].sharding.shard_shape((16, 8)) == (2, 8)


def test_a_module_keeps_its_updates_and_returns_aux():
    def loss_fn(model, x):
        y = model(x)
        return (y[x[:, 0] > 0] ** 3).mean(), {"rows": (x[:, 0] > 0).sum()}

    def make():
        return nnx.Sequential(
            nnx.Linear(16, 8, rngs=nnx.Rngs(0)), nnx.BatchNorm(8, rngs=nnx.Rngs(0))
        )

    zero, plain = Zero(3), make()
    model = zero.shard(make())
    found = zero.value_and_grad(loss_fn, has_aux=True)(model, zero.shard_batch(X))
    assert_close(found, nnx.value_and_grad(loss_fn, has_aux=True)(plain, jnp.asarray(X)))
    assert_close(nnx.state(model), nnx.state(plain))


def test_a_value_that_it_closes_over_is_differentiated_once():
    zero = Zero(1)

    def of_factor(transform, params):
        def outer(factor):
            loss, grads = transform(lambda p, x: branching(p, x * factor))(params, X)
            return loss + grads["b"].sum()

        return jax.grad(outer)(0.5)

    expected = of_factor(jax.value_and_grad, START)
    assert_close(of_factor(zero.value_and_grad, zero.shard(START)), expected)


def test_an_infinite_gradient_leaves_the_loss_finite():
    def loss_fn(w, x):
        return jnp.sqrt(w).sum() + 1 if x.sum() > 0 else w.sum()

    loss, grads = Zero(1).value_and_grad(loss_fn)(jnp.zeros(8), jnp.ones(8))
    assert loss == 1
    assert jnp.isposinf(grads).all()


def test_under_jit_it_fails_as_in_jax():
    zero = Zero(1)
    with pytest.raises(jax.errors.TracerBoolConversionError):
        jax.jit(zero.value_and_grad(branching))(zero.shard(START), X)
