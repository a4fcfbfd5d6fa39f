"""Keys and values that were repeated for their heads are read once, with the same result."""

import jax
import jax.numpy as jnp
import pytest
from budgets import LEAST, trace
from helpers import assert_close, mesh, normal
from jax import lax

from zero_jax import Zero
from zero_jax._jaxpr.interpret import shape_of
from zero_jax._jaxpr.subjaxprs import equations_in
from zero_jax._passes.activations.facts import Facts
from zero_jax._passes.activations.groups import Grouped
from zero_jax._passes.activations.program import Program

Q, K = normal(0, 2, 5, 6, 4), normal(1, 2, 7, 2, 4)


def repeated(k):
    return jnp.repeat(k, 3, 2)


def scores(q, k):
    return jnp.einsum("bqhd,bkhd->bhqk", q, k)


FOLDED = {
    "repeated": lambda q, k: scores(q, repeated(k)),
    "on the left": lambda q, k: lax.dot_general(
        repeated(k), q, (((3,), (3,)), ((2, 0), (2, 0))), ("highest", "default")
    ),
    "one for all heads": lambda q, k: scores(q, jnp.broadcast_to(k[:, :, :1], (2, 7, 6, 4))),
    "turned and scaled later": lambda q, k: (
        q.transpose(0, 2, 1, 3) @ (repeated(k) * jnp.arange(4.0)).transpose(0, 2, 3, 1)
    ),
    "summed over two dimensions": lambda q, k: jnp.einsum("bqhd,bqhd->bh", q, repeated(k[:, :5])),
    "read by others too": lambda q, k: scores(q, x := repeated(k)) + x[0, 0, :, :1, None],
}
KEPT = {
    "tiled": lambda q, k: scores(q, jnp.tile(k, (1, 1, 3, 1))),
    "scaled for each head": lambda q, k: scores(q, repeated(k) * jnp.arange(6.0)[:, None]),
    "mixed with the queries": lambda q, k: scores(q, repeated(k) + q[:, :1]),
    "rolled": lambda q, k: scores(q, jnp.roll(repeated(k), 1, 2)),
    "with dropout": lambda q, k: scores(
        q, repeated(k) * jax.random.bernoulli(jax.random.key(0), 0.5, (2, 7, 6, 4))
    ),
}


def grouped(fn, facts=Facts(is_data=True, varies=True)):  # noqa: B008
    program = Program(jax.make_jaxpr(fn)(Q, K), [facts] * 2)
    return Grouped(program, Zero(3, mesh(data=2, model=3))._axes)


@pytest.mark.parametrize("name", FOLDED | KEPT)
def test_only_equal_heads_are_folded(name):
    fn = (FOLDED | KEPT)[name]
    rewritten = grouped(fn)
    assert bool(rewritten.plans) == (name in FOLDED)

    def with_gradients(fn):
        return jax.jit(jax.value_and_grad(lambda *xs: jnp.sin(fn(*xs)).sum(), (0, 1)))(Q, K)

    assert_close(rewritten(Q, K)[0], fn(Q, K))
    assert_close(with_gradients(lambda *xs: rewritten(*xs)[0]), with_gradients(fn))


def test_heads_stay_repeated_if_each_device_needs_some():
    assert not grouped(FOLDED["repeated"], Facts((("model", 2),), is_data=True)).plans


@pytest.mark.parametrize("explicit", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_fitted_step_holds_no_repeated_keys(explicit):
    def loss(params, x):
        q, k, v = (
            (y @ w).reshape(*y.shape[:2], -1, 5)
            for y, w in zip((x[:, :32], x, x), params, strict=True)
        )
        shares = jax.nn.softmax(scores(q, repeated(k)))
        return jnp.sin(jnp.einsum("bhqk,bkhd->bqhd", shares, repeated(v))).mean()

    params, x = [normal(i, 4, n) for i, n in enumerate((30, 10, 10))], normal(3, 2, 48, 4)
    zero = Zero(3, mesh(explicit, data=2), activation_memory=LEAST)
    traced, args = trace(zero, loss, params, x)
    shapes = {shape_of(x) for eqn in equations_in(traced.jaxpr.jaxpr) for x in eqn.outvars}
    assert any(x[-3:] == (48, 2, 5) for x in shapes)
    assert not any(x[-3:] == (48, 6, 5) for x in shapes)
    assert_close(traced.lower().compile()(*args), jax.value_and_grad(loss)(params, x))
