"""A Llama-style model in ordinary Flax, scanned with remat, for the benchmarks to compile."""

import dataclasses
import pathlib
import sys
from collections.abc import Callable
from typing import Any

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from gpt import rotate

DTYPE = jnp.bfloat16
HEAD_SIZE = 128


@dataclasses.dataclass(frozen=True)
class Config:
    """`pin` is applied to every activation. Only the hand-annotated baseline gives one."""

    layers: int
    width: int
    hidden: int
    key_heads: int
    vocabulary: int = 32000
    pin: Callable[[jax.Array], jax.Array] = lambda x: x


SIZES = {
    "1B": Config(16, 2048, 5504, 16),
    "7B": Config(32, 4096, 11008, 32),
    "70B": Config(80, 8192, 28672, 8),
}


class Block(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        config = self.config

        def dense(x: jax.Array, features: int, name: str) -> jax.Array:
            return config.pin(nn.Dense(features, use_bias=False, dtype=DTYPE, name=name)(x))

        def heads(x: jax.Array, features: int, name: str) -> jax.Array:
            return dense(x, features, name).reshape(*x.shape[:2], -1, HEAD_SIZE)

        normed = nn.RMSNorm(dtype=DTYPE)(config.pin(x))
        query = rotate(heads(normed, config.width, "query"))
        key = rotate(heads(normed, config.key_heads * HEAD_SIZE, "key"))
        value = heads(normed, config.key_heads * HEAD_SIZE, "value")
        attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += dense(attended.reshape(x.shape), config.width, "out")
        normed = nn.RMSNorm(dtype=DTYPE)(x)
        gated = nn.silu(dense(normed, config.hidden, "gate")) * dense(normed, config.hidden, "up")
        return config.pin(x + dense(gated, config.width, "down")), None


class Llama(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        config = self.config
        x = config.pin(nn.Embed(config.vocabulary, config.width, dtype=DTYPE)(tokens))
        stack = nn.scan(
            nn.remat(Block, prevent_cse=False),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=config.layers,
        )
        x, _ = stack(config, name="blocks")(x, None)
        head = nn.Dense(config.vocabulary, use_bias=False, dtype=DTYPE, name="head")
        return config.pin(head(nn.RMSNorm(dtype=DTYPE)(x))).astype(jnp.float32)

    @nn.nowrap
    def loss(self, params: Any, tokens: jax.Array) -> jax.Array:
        logits = self.apply(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
