"""Sequence parallelism: all-to-all, attention over a share of the heads, all-to-all."""

import functools

import flax.linen as nn
import hlo
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import STAGES, assert_close, device_bytes, mesh, normal, whole_bytes

from zero_jax import Zero

X = normal(0, 4, 16, 32)
CAUSAL = functools.partial(jax.nn.dot_product_attention, is_causal=True)


def sequence_parallel(stage, explicit=False):
    return Zero(
        stage, mesh(explicit, data=2, seq=4), shard_axes=("data", "seq"), sequence_axes="seq"
    )


def grouped_query_loss(attention, params, x):
    query, key, value = (
        jnp.einsum("btd,dhk->bthk", x + params["positions"], params[n]) for n in "qkv"
    )
    return jnp.mean(jnp.sin(attention(query, key, value).reshape(x.shape) @ params["out"]))


@pytest.mark.parametrize(("stage", "shared_heads"), list(zip(STAGES, (8, 4, 1, 2), strict=True)))
def test_grouped_query_attention(stage, shared_heads):
    shapes = {
        "q": (32, 8, 4),
        "k": (32, shared_heads, 4),
        "v": (32, shared_heads, 4),
        "out": (32, 32),
        "positions": (16, 32),
    }
    start = {name: normal(i, *shape, scale=0.2) for i, (name, shape) in enumerate(shapes.items())}
    zero, seen = sequence_parallel(stage, explicit=stage == 2), []

    def attention(query, key, value):
        seen.append(query.shape)
        return CAUSAL(query, key, value)

    args = zero.shard(start), zero.shard_batch(X)
    grad_fn = zero.value_and_grad(functools.partial(grouped_query_loss, zero.ulysses(attention)))
    compiled = jax.jit(grad_fn).lower(*args).compile()
    _, grads = compiled(*args)
    assert_close(grads, jax.grad(functools.partial(grouped_query_loss, CAUSAL))(start, X))
    assert seen == [(2, 16, 2, 4)]
    assert device_bytes(args[1]) == X.nbytes // 8
    assert device_bytes(grads) == whole_bytes(start) // (8 if stage else 1)
    traffic = hlo.traffic(compiled)
    # Query and result, and key and value with a head for each device, forward and backward.
    assert traffic["all-to-all", "f32"] == 2 * 2 * (X.nbytes // 8) * (8 + max(shared_heads, 4)) // 8
    assert traffic.get(("all-gather", "f32"), 0) <= 2 * whole_bytes(start) * (stage == 3)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_as_a_flax_attention_fn_with_a_mask(dropout):
    def loss(attention_fn, params, x, key):
        mask = nn.combine_masks(
            nn.make_causal_mask(x[..., 0]), nn.make_attention_mask(x[..., 0] < 9, x[..., 0] < 1)
        )
        return jnp.sin(
            layer(attention_fn).apply(params, x, mask=mask, rngs={"dropout": key})
        ).mean()

    def layer(attention_fn):
        options = {"dropout_rate": dropout, "broadcast_dropout": False, "deterministic": False}
        return nn.MultiHeadDotProductAttention(4, attention_fn=attention_fn, **options)

    zero, key = sequence_parallel(3), jax.random.key(0)
    parallel = zero.ulysses(nn.dot_product_attention)
    params = zero.init(layer(parallel).init, key, X[:1, :3])
    _, grads = jax.jit(zero.value_and_grad(functools.partial(loss, parallel)))(
        params, zero.shard_batch(X), key
    )
    expected = jax.jit(jax.grad(functools.partial(loss, nn.dot_product_attention)))
    assert_close(grads, expected(zero.unshard(params), X, key))


@pytest.mark.parametrize(
    "extra",
    [
        {"bias": normal(1, 1, 8, 16, 16)},
        {"bias": normal(1, 8, 16, 16)},
        {"mask": np.tri(16, dtype=bool)},
        {"key_value_seq_lengths": np.array([3, 16, 9, 1], np.int32)},
    ],
    ids=["bias", "bias without a batch", "mask", "lengths"],
)
def test_further_arguments_reach_their_rows_and_heads(extra):
    qkv = [normal(i, 4, 16, 8, 4) for i in range(3)]
    parallel = sequence_parallel(3).ulysses(jax.nn.dot_product_attention)
    assert_close(jax.jit(parallel)(*qkv, **extra), jax.nn.dot_product_attention(*qkv, **extra))


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_a_key_that_is_bound_into_the_function_draws_as_on_one_device(make_key):
    qkv = [normal(i, 4, 16, 8, 4) for i in range(3)]
    attention = functools.partial(
        nn.dot_product_attention, dropout_rng=make_key(0), dropout_rate=0.5, broadcast_dropout=False
    )
    assert_close(jax.jit(sequence_parallel(3).ulysses(attention))(*qkv), attention(*qkv))


def test_bad_input():
    attention = sequence_parallel(3).ulysses(CAUSAL)
    with pytest.raises(ValueError, match="cannot divide 6 attention heads among the 4 devices"):
        attention(*[np.ones((2, 8, 6, 4))] * 3)
    with pytest.raises(ValueError, match="got 8, 3 and 3"):
        attention(np.ones((2, 8, 8, 4)), *[np.ones((2, 8, 3, 4))] * 2)
    with pytest.raises(ValueError, match=r"\[batch, length, heads, size\]"):
        attention(X, X, X)
    with pytest.raises(ValueError, match="needs a mesh axis that splits the sequence"):
        Zero(3).ulysses(CAUSAL)
    with pytest.raises(ValueError, match=r"has 6 positions.*4 devices"):
        sequence_parallel(3).shard_batch(np.ones((2, 6)))
