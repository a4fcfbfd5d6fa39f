"""Meshes, comparisons and measurements that the tests share."""

import collections
import math

import jax
import numpy as np
import optax
from jax.sharding import AxisType

STAGES = (0, 1, 2, 3)


def mesh(explicit=False, **sizes):
    sizes = sizes or {"data": 8}
    types = (AxisType.Explicit if explicit else AxisType.Auto,) * len(sizes)
    devices = jax.devices()[: math.prod(sizes.values())]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=devices)


def normal(seed, *shape, scale=1.0):
    return np.random.default_rng(seed).normal(scale=scale, size=shape).astype(np.float32)


def assert_close(actual, expected, rtol=1e-5):
    """Holds each leaf's L2 error to `rtol` of its norm.

    A leaf that should be zero, such as the gradient of a key bias in attention, is rounding noise
    on any device, so no leaf's norm counts as less than a hundredth of the whole tree's.
    """
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    pairs = [(path, np.asarray(a, np.float64), np.asarray(e, np.float64)) for (path, a), e in pairs]
    floor = math.hypot(*(np.linalg.norm(e) for _, _, e in pairs)) / 100
    assert floor > 0, "the reference is all zeros"
    for path, a, e in pairs:
        assert a.shape == e.shape, jax.tree_util.keystr(path)
        error = np.linalg.norm(a - e) / max(np.linalg.norm(e), floor)
        assert error <= rtol, f"{jax.tree_util.keystr(path)} is off by {error:.2e}"


def assert_same_bits(actual, expected):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, e = np.asarray(a), np.asarray(e)
        assert (a.dtype, a.shape, a.tobytes()) == (e.dtype, e.shape, e.tobytes())


def device_bytes(tree):
    """The bytes in the real buffers of the fullest device."""
    totals = collections.Counter()
    for x in jax.tree.leaves(tree):
        for shard in x.addressable_shards:
            totals[shard.device] += shard.data.nbytes
    return max(totals.values())


def whole_bytes(tree):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def layout(tree):
    return [(x.shape, x.dtype, x.sharding) for x in jax.tree.leaves(tree)]


def train_step(grad_fn, tx):
    def step(params, opt_state, *args):
        loss, grads = grad_fn(params, *args)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    return step


def optimize(tx, params, gradients, **extra_args):
    """Applies each of `gradients` in turn, and returns the params and the state."""

    @jax.jit
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params, **extra_args)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for grads in gradients:
        params, state = jax.block_until_ready(step(params, state, grads))
    return params, state
