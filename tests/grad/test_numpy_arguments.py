"""A NumPy argument is as concrete as under `jax.value_and_grad`, where the function needs that."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, mesh, normal

from zero_jax import Zero

ZERO = Zero(3, mesh(data=2))
PARAMS, X = {"w": normal(0, 16, 6, scale=0.3)}, normal(1, 8, 16)
MASK = np.arange(6) > 1
USES = {
    "boolean mask": (lambda y, mask: y[:, mask], MASK),
    "NumPy function": (lambda y, table: y * np.sqrt(table), np.arange(6.0)),
    "split points": (lambda y, points: jnp.split(y, points, 1)[1], np.array([2, 5])),
    "scalar size": (lambda y, n: y[:, :n], np.int64(4)),
    "array size": (lambda y, n: y[:, :n], np.array(4)),
    "branch": (lambda y, tree: y * 2 if tree["on"].any() else y, {"on": MASK}),
    "method": (lambda y, order: y[:, tuple(order.tolist())], np.array([3, 0])),
}


def loss_with(use):
    return lambda p, x, value: jnp.sin(use(x @ p["w"], value)).mean()


def check(loss, *rest, zero=ZERO, jit=jax.jit, **options):
    run = jit(lambda p, x: zero.value_and_grad(loss, **options)(p, x, *rest))
    found = run(zero.shard(PARAMS), zero.shard_batch(X))
    expected = jax.jit(lambda p, x: jax.value_and_grad(loss)(p, x, *rest))(PARAMS, X)
    assert_close(found, expected)


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize("name", USES)
def test_a_use_that_needs_the_values(name, microbatches):
    use, value = USES[name]
    check(loss_with(use), value, microbatches=microbatches)


def test_a_sum_over_micro_batches_is_that_of_the_whole_batch():
    def loss(p, x, table):
        return jnp.sin(x @ p["w"] * table * np.sqrt(table)).sum()

    check(loss, np.arange(6.0), microbatches=2)


def test_on_an_explicit_mesh():
    check(loss_with(USES["boolean mask"][0]), MASK, zero=Zero(3, mesh(explicit=True, data=2)))


def test_in_the_batch_as_a_keyword_and_in_apply():
    def loss(p, batch, *, columns):
        return jnp.sin(batch["x"] @ p["w"])[batch["rows"]][:, columns].mean()

    batch, params = {"x": X, "rows": np.arange(8) > 2}, ZERO.shard(PARAMS)
    expected = jax.value_and_grad(loss)(PARAMS, batch, columns=MASK)
    assert_close(ZERO.value_and_grad(loss)(params, batch, columns=MASK), expected)
    assert_close(ZERO.apply(loss)(params, batch, columns=MASK), expected[0])


def test_an_array_that_is_refilled_gives_its_new_values():
    table, loss = np.zeros(6), loss_with(lambda y, table: y * table + np.sqrt(table))
    grad_fn, params = ZERO.value_and_grad(loss), ZERO.shard(PARAMS)
    for value in (1, 2):
        table[:] = value
        assert_close(grad_fn(params, X, table), jax.value_and_grad(loss)(PARAMS, X, table.copy()))


def test_only_what_must_be_concrete_is():
    seen = {}

    def loss(p, x, given):
        y = (x @ p["w"] + given["table"][(x[:, 0] > 0).astype(int)]) * given["rate"] + given["bias"]
        value = jnp.sin(y[:, given["mask"]] * np.sqrt(given["gains"])).mean()
        seen.update({name: isinstance(x, np.ndarray) for name, x in given.items()})
        return value

    given = {"table": normal(2, 2, 6), "rate": np.array(0.5), "bias": normal(3, 6)}
    given |= {"mask": MASK, "gains": np.arange(4.0)}
    found = ZERO.value_and_grad(loss)(ZERO.shard(PARAMS), ZERO.shard_batch(X), given)
    assert {name for name in given if seen[name]} == {"mask", "gains"}
    assert_close(found, jax.value_and_grad(loss)(PARAMS, X, given))


@pytest.mark.parametrize("use", [lambda y, t: y * t[0], USES["NumPy function"][0]])
def test_new_values_give_the_same_program(use):
    def program(table):
        traced = jax.make_jaxpr(lambda p: ZERO.value_and_grad(loss_with(use))(p, X, table))(PARAMS)
        return str(traced.eqns[-1].params["jaxpr"])

    assert program(normal(4, 6) ** 2) == program(normal(5, 6) ** 2)


@pytest.mark.parametrize(
    "use", [lambda y, mask: y[:, mask], lambda y, mask: y * mask.at[0].set(True)]
)
def test_the_function_s_own_error_is_the_one_raised(use):
    def loss(p, x, mask):
        use(x @ p["w"], mask)
        raise KeyError("its own")

    with pytest.raises(KeyError, match="its own"):
        ZERO.value_and_grad(loss)(PARAMS, X, MASK)
