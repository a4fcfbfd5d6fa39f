"""Mixtures of experts that sort their tokens, in the ways in which models spell that."""

import jax
import jax.numpy as jnp
from helpers import normal
from jax import lax

EXPERTS, WIDTH, HIDDEN, K = 4, 32, 48, 2


def params():
    shapes = {
        "router": (WIDTH, EXPERTS),
        "up": (EXPERTS, 2, HIDDEN, WIDTH),
        "down": (EXPERTS, HIDDEN, WIDTH),
        "scale": (EXPERTS,),
    }
    return {name: normal(i, *shape, scale=0.3) for i, (name, shape) in enumerate(shapes.items())}


def route(p, x):
    gates, choices = lax.top_k(jax.nn.softmax(x @ p["router"]), K)
    return gates / gates.sum(-1, keepdims=True), choices


def in_tiles(rows, w, sizes):
    padded = lax.pad(rows, 0.0, [(0, -len(rows) % 35, 0), (0, 0, 0)])
    return lax.ragged_dot(padded, w, sizes)[: len(rows)]


def mlp(p, rows, sizes, matmul=lax.ragged_dot):
    up = p["up"].transpose(0, 3, 1, 2).reshape(EXPERTS, WIDTH, 2 * HIDDEN)
    both = matmul(rows, up, sizes).reshape(len(rows), 2, HIDDEN)
    return matmul(jax.nn.relu(both[:, 0]) * jax.nn.gelu(both[:, 1]), p["down"], sizes)


def combined(rows, gates):
    return jnp.einsum("btkd,btk->btd", rows.reshape(*gates.shape, WIDTH), gates)


def by_one_hot(p, x, route=route):
    """Tokens by a repeated range, counts by `one_hot`, and a scale by `repeat`, as in Gemma."""
    gates, choices = route(p, x)
    tokens, order = x.reshape(-1, WIDTH), choices.ravel().argsort()
    sizes = jax.nn.one_hot(choices, EXPERTS, dtype=jnp.int32).sum((0, 1, 2))
    rows = mlp(p, tokens[jnp.repeat(jnp.arange(len(tokens)), K)[order], :], sizes)
    experts = jnp.repeat(jnp.arange(EXPERTS), sizes, total_repeat_length=len(rows))
    return combined((rows * p["scale"][experts, None])[order.argsort()], gates)


@jax.custom_vjp
def permuted(x, order):
    return x[order, ...]


permuted.defvjp(
    lambda x, order: (permuted(x, order), order),
    lambda order, g: (permuted(g, jnp.argsort(order)), None),
)


def by_custom_sort(p, x, permuted=permuted):
    """Repeated tokens, `bincount`, padded rows and a sort with its own rule, as in MaxText."""
    gates, choices = route(p, x)
    order, tokens = jnp.argsort(jnp.ravel(choices)), jnp.repeat(x.reshape(-1, WIDTH), K, axis=0)
    sizes = jnp.bincount(jnp.ravel(choices), length=EXPERTS)
    rows = mlp(p, permuted(tokens, order), sizes, in_tiles)
    return combined(permuted(rows, jnp.argsort(order)), gates)


def by_segment_sum(p, x):
    gates, choices = route(p, x)
    tokens, choices = x.reshape(-1, WIDTH), choices.reshape(-1)
    order = jnp.argsort(choices)
    rows = jnp.take(tokens, order // K, axis=0)
    rows = mlp(p, rows, jnp.bincount(choices[order], length=EXPERTS))
    rows *= (gates.reshape(-1)[order] * p["scale"][choices[order]])[:, None]
    return jax.ops.segment_sum(rows, order // K, len(tokens)).reshape(x.shape)


def by_scatter(p, x):
    """Some tokens go to no expert, as padding does."""
    gates, choices = route(p, x)
    choices = jnp.where(x[..., :1] > 1, EXPERTS, choices).ravel()
    experts, order = lax.sort_key_val(choices, jnp.arange(len(choices)))
    sizes = jnp.bincount(choices, length=EXPERTS + 1)[:EXPERTS]
    rows = mlp(p, x.reshape(-1, WIDTH)[order // K], sizes)
    rows = jnp.where(experts[:, None] < EXPERTS, rows, 0)
    inverse = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)))
    return combined(rows[inverse] + jnp.zeros_like(rows).at[order].set(rows**2), gates)


def never_unsorted(p, x):
    choices = route(p, x)[1][..., 0].ravel()
    rows = x.reshape(-1, WIDTH)[jnp.argsort(choices)]
    return jnp.mean(mlp(p, rows, jnp.bincount(choices, length=EXPERTS)) ** 2, axis=0)


LOCAL = [by_one_hot, by_custom_sort, by_segment_sum, by_scatter, never_unsorted]


def with_a_twist(twist, mlp=mlp):
    """`twist(rows, sizes, order)` does what depends on the order of all tokens."""

    def layer(p, x):
        choices = route(p, x)[1][..., 0].ravel()
        order, sizes = jnp.argsort(choices), jnp.bincount(choices, length=EXPERTS)
        rows, sizes, order = twist(x.reshape(-1, WIDTH)[order], sizes, order)
        return mlp(p, rows, sizes)[jnp.argsort(order)]

    return layer


@jax.custom_vjp
def halving(x, order):
    return x[order]


halving.defvjp(
    lambda x, order: (x[order], order), lambda order, g: (g[jnp.argsort(order)] / 2, None)
)


def route_with_padding(p, x):
    gates, choices = route(p, x)
    return gates, jnp.where(x[..., :1] > 1, -1, choices)


GLOBAL = {
    "capacity": with_a_twist(lambda x, n, order: (x, jnp.minimum(n, len(x) // EXPERTS), order)),
    "dropout": with_a_twist(
        lambda x, n, order: (x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape), n, order)
    ),
    "positions": with_a_twist(lambda x, n, order: (x + jnp.arange(len(x))[:, None] / 99, n, order)),
    "running sum": with_a_twist(lambda x, n, order: (jnp.cumsum(x, 0) / 9, n, order)),
    "other counts": with_a_twist(lambda x, n, order: (x, n[::-1], order)),
    "another inverse": with_a_twist(lambda x, n, order: (x, n, jnp.roll(order, 1))),
    "a neighbour": with_a_twist(lambda x, n, order: (x + x[(order + 1) % len(x)], n, order)),
    "tokens that are not counted": lambda p, x: by_one_hot(p, x, route_with_padding),
    "experts under remat": lambda p, x: with_a_twist(lambda *xs: xs, jax.checkpoint(mlp))(p, x),
    "another derivative": lambda p, x: by_custom_sort(p, x, halving),
}


def loss_of(layer):
    def loss(p, x):
        y = layer(p, x)
        return jnp.mean((y - (x.reshape(y.shape) if y.ndim > 1 else 1)) ** 2)

    return loss
