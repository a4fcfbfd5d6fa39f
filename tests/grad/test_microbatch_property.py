"""Any chain of operations in which no two rows meet gives the whole batch's loss."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, mesh, normal
from jax import lax

from zero_jax import Zero

PARAMS = {"first": normal(0, 3, 3), "second": normal(1, 3, 3)}
BATCH = {"x": normal(2, 24, 3), "mask": np.abs(normal(3, 24, 3)) + 0.1}


def numbers(x):
    return jnp.arange(len(x))


def padded(x, before, after, **options):
    return jnp.pad(x, ((before, after), (0, 0)), **options)


def in_halves(fn):
    return lambda x: fn(x.reshape(2, -1, 3)).reshape(x.shape)


def counted(x, **options):
    return lax.scan(lambda count, row: (count + 1, count * row / 9), 1.0, x, **options)[1]


# These are done to the mask too.
MOVES = [
    *(lambda x, s=s: x[s] for s in np.s_[1:, :-1, ::2, 1::2, ::4, ::-1]),
    lambda x: x[: len(x) // 2],
    lambda x: x[len(x) // 2 :],
    lambda x: jnp.roll(x, 1),
    lambda x: jnp.roll(x, -2, 0),
    lambda x: jnp.tile(x, (2, 1)),
    lambda x: jnp.repeat(x, 2, 0),
    lambda x: jnp.resize(x, (len(x) + 3, 3)),
    lambda x: jnp.concatenate([x, jnp.repeat(x, 2, 0)]),
    lambda x: jnp.concatenate(jnp.split(x, 2)[::-1]),
    lambda x: jnp.concatenate([x, jnp.zeros((-len(x) % 16, 3))]),
    lambda x: jnp.concatenate([jnp.ones((2, 3)), x]),
    lambda x: jnp.stack([x, x * x]).reshape(-1, 3),
    lambda x: jnp.stack([jnp.sin(row) for row in x]),
    lambda x: padded(x, 0, 2, constant_values=0.3),
    lambda x: padded(x, 0, 2, mode="edge"),
    lambda x: padded(x, 1, 0),
    lambda x: padded(x, 0, len(x)),
    lambda x: padded(x, 0, -len(x) % 16),
    lambda x: jnp.cos(padded(x, 0, 3))[: len(x)],
    lambda x: lax.pad(x, 0.0, ((1, -1, 0), (0, 0, 0))),
    lambda x: x[numbers(x) - 1],
    lambda x: x[numbers(x) ^ 1],
    lambda x: x[numbers(x) // 2],
    lambda x: x.at[0].set(0.5),
    lambda x: x.at[-1].multiply(2),
    lambda x: jnp.zeros(x.shape).at[numbers(x)[::-1]].set(x),
    lambda x: lax.dynamic_slice_in_dim(x, 1, len(x) // 2),
    lambda x: lax.dynamic_update_slice_in_dim(jnp.ones((2 * len(x), 3)), x, 1, 0),
    lambda x: jnp.eye(len(x))[::-1] @ x,
    lambda x: np.eye(len(x))[::-1] @ x,
    lambda x: jnp.concatenate([jnp.sin(y) for y in jnp.split(x, 2)]),
    lambda x: jnp.concatenate([i * y for i, y in enumerate(jnp.split(x, 2))]),
    lambda x: jnp.sin(jnp.concatenate([x, jnp.repeat(x, 2, 0)]))[len(x) :],
    lambda x: x.T.reshape(x.shape),
    lambda x: x.reshape(-1, 2, 3).swapaxes(0, 1).reshape(x.shape),
    in_halves(lambda x: x.swapaxes(0, 1)),
    in_halves(lambda x: x[::-1]),
    in_halves(lambda x: lax.map(jnp.sin, x)),
    in_halves(lambda x: x * np.float32([1, 2])[:, None, None]),
    in_halves(counted),
    lambda x: lax.map(jnp.sin, x, batch_size=4),
    lambda x: lax.fori_loop(0, len(x), lambda i, y: y.at[i].set(jnp.sin(x[i])), jnp.zeros(x.shape)),
]
CHANGES = [
    lambda x: x * (numbers(x)[:, None] % 5),
    lambda x: x * jnp.linspace(0, 1, len(x))[:, None],
    lambda x: x * np.cos(np.arange(len(x)))[:, None],
    lambda x: x * jnp.tri(len(x)).mean(1, keepdims=True),
    lambda x: jnp.where(numbers(x)[:, None] < len(x) // 2, x, 0.1),
    lambda x: x / len(x),
    functools.partial(counted, reverse=True),
    jax.nn.softmax,
]
ENDS = [
    lambda x, mask: (x * mask).sum(),
    lambda x, mask: x.mean(),
    lambda x, mask: (x * mask).sum() / mask.sum(),
    lambda x, mask: x.sum(1) @ jnp.linspace(1, 2, len(x)),
    lambda x, mask: x.sum(1) @ jnp.arange(len(x), dtype=float),
    lambda x, mask: jnp.sqrt(jnp.mean(x * x)),
    lambda x, mask: jnp.cumsum(x, 0).sum(),
]
PLACES = [
    *[lambda fn, x: fn(x)] * 3,
    lambda fn, x: jax.jit(lambda x: fn(x))(x),
    lambda fn, x: jax.checkpoint(lambda x: fn(x))(x),
    lambda fn, x: lax.cond(x.size > 0, lambda x: fn(x), lambda x: 2 * fn(x), x),
]


def random_loss(rng):
    steps = list(rng.choice(MOVES + CHANGES, rng.integers(1, 4)))
    layer, place, end = rng.integers(len(steps) + 1), rng.choice(PLACES), rng.choice(ENDS)

    def loss(p, b):
        x, mask = jnp.tanh(b["x"] @ p["first"]), b["mask"]
        for i, step in enumerate([*steps, jnp.asarray]):
            x = place(step, jnp.tanh(x @ p["second"]) if i == layer else x)
            mask = jnp.abs(step(mask)) + 0.1 if step in MOVES else mask
        return end(x, mask)

    return loss


def fits(loss):
    """An odd number of rows has no halves."""
    try:
        for rows in (6, 24):
            jax.eval_shape(loss, PARAMS, jax.tree.map(lambda x, n=rows: x[:n], BATCH))
    except (TypeError, ValueError):
        return False
    return True


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(x, marks=pytest.mark.long) for x in range(4, 80))]
)
def test_it_is_that_of_the_whole_batch(seed):
    rng = np.random.default_rng(seed)
    loss = next(filter(fits, iter(lambda: random_loss(rng), None)))
    result = jax.jit(Zero(0, mesh(data=1)).value_and_grad(loss, microbatches=4))(PARAMS, BATCH)
    assert_close(result, jax.jit(jax.value_and_grad(loss))(PARAMS, BATCH))
