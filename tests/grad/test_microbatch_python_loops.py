"""A loss that loops over its rows in Python is that of the whole batch."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, mesh, normal

from zero_jax import Zero

W = normal(0, 4, 2)


def error(w, x):
    return jnp.sum(jnp.tanh(x @ w) ** 2)


def after_other_terms(w, x, mask):
    total = 0.1 * jnp.sum(w**2) + jnp.mean((x @ w)[:, 0], where=mask > 0)
    for i in range(len(x)):
        total += 0.5 * error(w, x[i])
        total -= jnp.sin(jnp.take(x, i, 0) @ w).sum()
    return total + 0.3 * jnp.abs(w).sum()


def masked_mean(w, x, mask):
    total = count = 0
    for row, weight in zip(x, mask, strict=True):
        total += weight * error(w, row)
        count += weight
    return total / count


def of_pairs(w, x, _):
    return sum(jax.nn.softplus(error(w, x[i]) - error(w, x[i + 1])) for i in range(0, len(x), 2))


LOOPS = {
    "sum": lambda w, x, _: sum(error(w, row) for row in x),
    "mean": lambda w, x, _: sum(error(w, row) for row in x) / len(x),
    "size in each term": lambda w, x, _: sum(error(w, row) / len(x) for row in x),
    "size before the loop": lambda w, x, _: sum(jnp.square(x @ w).sum(1) / len(x)),
    "size in a call": lambda w, x, _: sum(jax.jit(lambda r: error(w, r) / len(x))(r) for r in x),
    "size as an argument": lambda w, x, _: jax.jit(lambda x, n: sum(error(w, r) / n for r in x))(
        x, len(x)
    ),
    "total on the right": lambda w, x, _: functools.reduce(lambda t, r: error(w, r) + t, x, 0.0),
    "root": lambda w, x, _: jnp.sqrt(sum(jnp.square(x @ w).sum(1))),
    "after other terms": jax.jit(after_other_terms),
    "masked mean": masked_mean,
    "over a count": lambda w, x, mask: sum(error(w, row) / mask.sum() for row in x),
    "a mean and a sum": lambda w, x, _: sum(error(w, r) / len(x) + (r @ w).sum() for r in x),
    "picked in a call": lambda w, x, _: sum(
        jax.jit(lambda x, i: error(w, x[i]))(x, i) for i in range(len(x))
    ),
    "pairs": of_pairs,
    "one chunk in each": lambda w, x, _: sum(error(w, x[i : i + 4]) for i in range(0, len(x), 4)),
    "one chunk in each, joined": lambda w, x, _: jnp.concatenate(
        [jnp.tanh(x[i : i + 4] @ w) ** 2 for i in range(0, len(x), 4)]
    ).sum(),
    "one piece in each": lambda w, x, _: sum(error(w, y) for y in jnp.split(x, len(x) // 4)),
    "stacked": lambda w, x, _: jnp.array([error(w, row) for row in x]).sum(),
    "stacked and masked": lambda w, x, m: jnp.stack([r @ w for r in x]).sum(1).mean(where=m > 0),
    "size in a stack": lambda w, x, _: jnp.stack([error(w, row) / len(x) for row in x]).sum(),
}


def moving_averages(w, x):
    return list(itertools.accumulate((error(w, row) for row in x), lambda a, b: 0.5 * a + b))


BY_POSITION = {
    "moving averages": lambda w, x, _: sum(moving_averages(w, x)),
    "stacked moving averages": lambda w, x, _: jnp.stack(moving_averages(w, x)).sum(),
    "last moving average": lambda w, x, _: moving_averages(w, x)[-1],
    "by number": lambda w, x, _: sum((i + 1.0) * error(w, row) for i, row in enumerate(x)),
    "from the end": lambda w, x, _: sum(0.9 ** (len(x) - i) * error(w, r) for i, r in enumerate(x)),
    "by number in a call": lambda w, x, _: sum(
        jax.jit(lambda i, row: i * error(w, row))(i, row) for i, row in enumerate(x)
    ),
}


def in_two_parts_and_whole(loss, rows=8):
    zero, batch = (
        Zero(3, mesh(data=min(rows // 2, 2))),
        (normal(1, rows, 4), np.float32(np.arange(rows) < 0.7 * rows)),
    )
    grad_fn = zero.value_and_grad(lambda w, batch: loss(w, *batch), microbatches=2)
    result = jax.jit(grad_fn)(zero.shard(W), zero.shard_batch(batch))
    return result, jax.jit(jax.value_and_grad(loss))(W, *batch)


@pytest.mark.parametrize("name", LOOPS)
def test_it_is_that_of_the_whole_batch(name):
    assert_close(*in_two_parts_and_whole(LOOPS[name]))


@pytest.mark.long
def test_so_is_a_stack_that_jax_joins_in_several_steps():
    assert_close(*in_two_parts_and_whole(LOOPS["stacked"], rows=40))


@pytest.mark.parametrize("name", BY_POSITION)
@pytest.mark.parametrize("rows", [2, 8])
def test_terms_that_depend_on_their_position(name, rows):
    assert_close(*in_two_parts_and_whole(BY_POSITION[name], rows))


@pytest.mark.parametrize("join", [lambda xs: sum(map(jnp.sum, xs)), jnp.concatenate])
def test_chunks_that_are_cut_elsewhere_though_their_number_divides(join):
    def loss(w, x, _):
        return join([jnp.tanh(x[i : i + 3] @ w) for i in range(0, len(x), 3)]).sum()

    assert_close(*in_two_parts_and_whole(loss, rows=16))
