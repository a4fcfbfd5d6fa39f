"""Given a sequence axis, attention as it is written gets Ulysses' all-to-alls."""

import hlo
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from budgets import LEAST, summary_of, trace
from helpers import assert_close, mesh, normal, whole_bytes
from long_models import ATTENTIONS

from zero_jax import Zero

SHAPES = {"embed": (24, 16), "q": (16, 4, 4), "k": (16, 4, 4), "v": (16, 4, 4), "head": (16, 24)}
PARAMS = {name: normal(i, *shape, scale=0.4) for i, (name, shape) in enumerate(SHAPES.items())}
TOKENS = np.random.default_rng(0).integers(24, size=(2, 129), dtype=np.int32)


def sequence_parallel(budget="auto", explicit=False):
    axes = {"shard_axes": ("data", "seq"), "sequence_axes": "seq"}
    return Zero(3, mesh(explicit, data=2, seq=4), activation_memory=budget, **axes)


def loss_with(attention):
    def loss(params, tokens):
        x = params["embed"][tokens[:, :-1]]
        qkv = (jnp.einsum("btd,dhk->bthk", x, params[name]) for name in "qkv")
        x += attention(*qkv, jax.random.key(0)).reshape(x.shape)
        return optax.softmax_cross_entropy_with_integer_labels(
            x @ params["head"], tokens[:, 1:]
        ).mean()

    return loss


@pytest.mark.parametrize(
    ("name", "budget", "explicit"),
    [
        ("by_einsum", LEAST, False),
        pytest.param("capped_with_dropout", "auto", True, marks=pytest.mark.long),
        pytest.param("of_flax", "auto", False, marks=pytest.mark.long),
    ],
)
def test_each_device_attends_for_its_heads(name, budget, explicit):
    loss = loss_with(ATTENTIONS[name])
    traced, args = trace(sequence_parallel(budget, explicit), loss, PARAMS, TOKENS)
    step = traced.lower().compile()
    assert_close(step(*args), jax.jit(jax.value_and_grad(loss))(PARAMS, TOKENS))
    traffic, own = hlo.traffic(step), 128 * 16 * 4 // 4
    # Queries, keys, values and the result, forward and backward.
    assert traffic["all-to-all", "f32"] == 8 * own
    assert traffic["all-gather", "f32"] <= 2 * whole_bytes(PARAMS)
    assert budget == "auto" or summary_of(traced).tiled


@pytest.mark.long
def test_fewer_key_heads_than_devices():
    def attention(q, k, v, _):
        return jax.nn.dot_product_attention(q, k[:, :, :1], v[:, :, :1], is_causal=True)

    traced, args = trace(sequence_parallel(), loss_with(attention), PARAMS, TOKENS)
    step = traced.lower().compile()
    assert_close(step(*args), jax.jit(jax.value_and_grad(loss_with(attention)))(PARAMS, TOKENS))
    assert hlo.traffic(step)["all-to-all", "f32"] >= 4 * 128 * 16


@pytest.mark.long
@pytest.mark.parametrize("shared", [4, 2])
def test_keys_travel_before_they_are_repeated_if_the_devices_divide_them(shared):
    def attention(q, k, v, key):
        k, v = (jnp.repeat(x[:, :, :shared], 16 // shared, 2) for x in (k, v))
        return (
            ATTENTIONS["by_einsum"](jnp.tile(q, (1, 1, 4, 1)) * q[:, :, :1], k, v, key)
            .sum(2)
            .repeat(4, 2)
        )

    traced, args = trace(sequence_parallel(), loss_with(attention), PARAMS, TOKENS)
    step, head = traced.lower().compile(), 128 * 4 * 4 // 4
    assert_close(step(*args), jax.jit(jax.value_and_grad(loss_with(attention)))(PARAMS, TOKENS))
    traffic = hlo.traffic(step)
    assert traffic["all-to-all", "f32"] == 4 * head * (16 + (4 if shared == 4 else 16))
    assert traffic["all-gather", "f32"] <= 2 * whole_bytes(PARAMS)


@pytest.mark.long
def test_heads_that_tensor_parallelism_divides_too():
    def specs(path, shape):
        return jax.P(None, "model") if len(shape) == 3 else None

    axes = {"shard_axes": ("data", "seq"), "sequence_axes": "seq", "model_specs": specs}
    loss = loss_with(ATTENTIONS["by_einsum"])
    traced, args = trace(Zero(3, mesh(data=2, seq=2, model=2), **axes), loss, PARAMS, TOKENS)
    step = traced.lower().compile()
    assert_close(step(*args), jax.jit(jax.value_and_grad(loss))(PARAMS, TOKENS))
    assert hlo.traffic(step)["all-to-all", "f32"] == 8 * 128 * 16 * 4 // 4


@pytest.mark.long
def test_attention_within_ulysses_is_tiled():
    zero = sequence_parallel(LEAST)
    attention = zero.ulysses(jax.nn.dot_product_attention)
    traced, args = trace(zero, loss_with(lambda q, k, v, _: attention(q, k, v)), PARAMS, TOKENS)
    plain = loss_with(lambda q, k, v, _: jax.nn.dot_product_attention(q, k, v))
    assert any(x.type.count("128") == 2 for x in summary_of(traced).tiled)
    assert_close(traced.lower().compile()(*args), jax.value_and_grad(plain)(PARAMS, TOKENS))


@pytest.mark.parametrize("length", [16, 17])
def test_no_label_is_lost_between_shards(length):
    def loss(w, tokens):
        return jnp.sum(w[tokens[:, :-1]] * tokens[:, 1:])

    tokens = np.tile(np.arange(10, 10 + length, dtype=np.int32), (2, 1))
    traced, args = trace(sequence_parallel(), loss, np.ones(32, np.float32), tokens)
    _, grads = traced.lower().compile()(*args)
    np.testing.assert_array_equal(np.flatnonzero(grads), tokens[0, :-1])
    np.testing.assert_array_equal(np.asarray(grads)[tokens[0, :-1]], 2 * tokens[0, 1:])
