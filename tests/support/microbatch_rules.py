"""A small problem on which to compare micro-batches with the whole batch."""

import jax
import jax.numpy as jnp
import numpy as np
from helpers import assert_close, mesh, normal

import zero_jax
from zero_jax import Zero

ROWS, PARTS = 16, 4
PARAMS = {"w": normal(0, 4, 2), "table": normal(1, 20), "discount": np.float32(0.9)}
BATCH = {
    "x": normal(2, ROWS, 4),
    "mask": np.float32([1, 0, 1, 1, 0, 0, 0, 0, 1, 1, 1, 0] + [1] * 4),
}


def errors(p, x):
    return jnp.sum(jnp.tanh(x @ p["w"]) ** 2, -1)


def in_each_shard(loss):
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P()}
    return jax.shard_map(lambda p, b: jax.lax.psum(loss(p, b), "data"), mesh=mesh(data=2), **specs)


def rule_and_result(loss, zero=None, parts=PARTS, params=PARAMS, batch=BATCH):
    zero = zero or Zero(3, mesh(data=2))
    step = jax.jit(zero.value_and_grad(loss, microbatches=parts))
    args = zero.shard(params), zero.shard_batch(batch)
    (rule,) = zero_jax.report(zero, step, *args).accumulation
    return rule, step(*args)


def check(result, loss):
    value, grads = jax.jit(jax.value_and_grad(loss))(PARAMS, BATCH)
    assert_close(result[0], value)
    assert_close(result[1], grads)


def mean_of_parts(loss):
    def mean(p, b):
        parts = jax.tree.map(lambda x: x.reshape(PARTS, -1, *x.shape[1:]), b)
        return jax.vmap(loss, (None, 0))(p, parts).mean()

    return mean
