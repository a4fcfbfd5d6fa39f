"""A small GPT in ordinary Flax. Nothing here knows about ZeRO or devices."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax


@dataclasses.dataclass(frozen=True)
class Config:
    vocabulary: int
    layers: int
    width: int
    heads: int = 4
    dtype: Any = jnp.bfloat16
    scan: bool = True
    remat: bool = False


class Block(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        width, heads, dtype = self.config.width, self.config.heads, self.config.dtype

        def dense(features: int, name: str) -> nn.Dense:
            return nn.Dense(features, use_bias=False, dtype=dtype, name=name)

        qkv = dense(3 * width, "qkv")(nn.RMSNorm(dtype=dtype)(x))
        query, key, value = jnp.split(qkv.reshape(*x.shape[:2], 3 * heads, -1), 3, axis=2)
        mask = nn.make_causal_mask(x[..., 0], dtype=bool)
        attended = nn.dot_product_attention(rotate(query), rotate(key), value, mask=mask)
        x += dense(width, "out")(attended.reshape(x.shape))
        hidden = nn.gelu(dense(4 * width, "up")(nn.RMSNorm(dtype=dtype)(x)))
        return x + dense(width, "down")(hidden), None


def rotate(x: jax.Array) -> jax.Array:
    """Rotary position embedding of `[batch, length, heads, size]`."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 1000.0 ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)


class GPT(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        config = self.config
        embed = nn.Embed(config.vocabulary, config.width, dtype=config.dtype)
        x, block = embed(tokens), nn.remat(Block) if config.remat else Block
        if config.scan:
            stack = nn.scan(
                block,
                variable_axes={"params": 0},
                split_rngs={"params": True},
                length=config.layers,
            )
            x, _ = stack(config, name="blocks")(x, None)
        else:
            for _ in range(config.layers):
                x, _ = block(config)(x, None)
        return embed.attend(nn.RMSNorm(dtype=config.dtype)(x)).astype(jnp.float32)

    @nn.nowrap
    def loss(self, params: Any, tokens: jax.Array) -> jax.Array:
        """The mean cross-entropy, in nats, of each token given those before it."""
        logits = self.apply(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    @nn.nowrap
    def sample(self, params: Any, window: jax.Array, key: jax.Array, length: int) -> jax.Array:
        """Continues each row of `window` by `length` tokens."""

        def step(window: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            logits = jnp.asarray(self.apply(params, window))[:, -1]
            token = jax.random.categorical(key, logits / 0.7)
            return jnp.concatenate([window[:, 1:], token[:, None]], axis=1), token

        return jax.lax.scan(step, window, jax.random.split(key, length))[1].T
