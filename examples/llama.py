"""Llama, Mistral, Qwen2 and Qwen3 in ordinary Flax. Nothing here knows about ZeRO or devices.

A row may hold several documents, whose `positions` each start at 0. None sees another.
LoRA adapters (Hu et al., arXiv:2106.09685) live in a collection of their own, "lora".
"""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

Maybe = jax.Array | None


@dataclasses.dataclass(frozen=True)
class Config:
    vocabulary: int
    layers: int
    width: int
    hidden: int
    heads: int
    key_value_heads: int
    head_size: int
    frequencies: tuple[float, ...]  # Of the rotary embedding, one for each pair in a head.
    epsilon: float
    tied: bool
    lora_rank: int = 0
    dtype: Any = jnp.float32  # The one that every device has.
    padding: int | None = None  # A token whose embedding learns nothing from being looked up.
    biases: bool = False  # On queries, keys and values, as in Qwen2.
    head_norms: bool = False  # On queries and keys, as in Qwen3.
    windows: tuple[int, ...] = ()  # How many tokens a query sees in each layer, as in Mistral.


class Linear(nn.Module):
    features: int
    config: Config
    has_bias: bool = False

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        rank, dtype, init = self.config.lora_rank, self.config.dtype, nn.initializers.lecun_normal()
        y = x @ self.param("kernel", init, (x.shape[-1], self.features)).astype(dtype)
        if self.has_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(dtype)
        if not rank:
            return y
        a = self.variable("lora", "a", lambda: init(self.make_rng("params"), (x.shape[-1], rank)))
        b = self.variable("lora", "b", jnp.zeros, (rank, self.features))
        return y + x @ a.value.astype(dtype) @ b.value.astype(dtype)


class Attention(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: jax.Array, window: Maybe, positions: Maybe) -> jax.Array:
        config = self.config

        def project(name: str, heads: int) -> jax.Array:
            y = Linear(heads * config.head_size, config, config.biases, name=name)(x)
            return y.reshape(*x.shape[:2], heads, config.head_size)

        query = project("q_proj", config.heads)
        key, value = (project(name, config.key_value_heads) for name in ("k_proj", "v_proj"))
        if config.head_norms:
            query, key = norm(config, "q_norm")(query), norm(config, "k_norm")(key)
        query, key = (rotate(y, config.frequencies, positions) for y in (query, key))
        mask = within_reach(x.shape[1], window, positions)
        attended = jax.nn.dot_product_attention(query, key, value, mask=mask, is_causal=True)
        return Linear(config.width, config, name="o_proj")(attended.reshape(*x.shape[:2], -1))


def within_reach(length: int, window: Maybe, positions: Maybe) -> Maybe:
    """Whether a key is in a query's window, and in its document. None if nothing limits it."""
    distance = jnp.arange(length)[:, None] - jnp.arange(length)
    if positions is None:
        return None if window is None else distance < window
    reach = positions + 1 if window is None else jnp.minimum(positions + 1, window)
    return distance < reach[:, None, :, None]


def rotate(x: jax.Array, frequencies: tuple[float, ...], positions: Maybe = None) -> jax.Array:
    """Rotary position embedding of `[batch, length, heads, size]`."""
    positions = jnp.arange(x.shape[1]) if positions is None else positions
    angles = positions[..., None, None] * np.array(frequencies, np.float32)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)


class MLP(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        gate = Linear(self.config.hidden, self.config, name="gate_proj")(x)
        up = Linear(self.config.hidden, self.config, name="up_proj")(x)
        return Linear(self.config.width, self.config, name="down_proj")(nn.silu(gate) * up)


def norm(config: Config, name: str) -> nn.RMSNorm:
    return nn.RMSNorm(config.epsilon, config.dtype, name=name)


class Block(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: jax.Array, window: Maybe, positions: Maybe = None) -> tuple[Any, None]:
        config, attention = self.config, Attention(self.config, name="self_attn")
        x += attention(norm(config, "input_layernorm")(x), window, positions)
        return x + MLP(config, name="mlp")(norm(config, "post_attention_layernorm")(x)), None


class Llama(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, tokens: jax.Array, positions: Maybe = None) -> jax.Array:
        config = self.config
        embed = nn.Embed(config.vocabulary, config.width, config.dtype, name="embed_tokens")
        stack = nn.scan(
            nn.remat(Block, prevent_cse=False),
            variable_axes={"params": 0, "lora": 0},
            split_rngs={"params": True},
            in_axes=(0, nn.broadcast),
            length=config.layers,
        )
        x = embed(tokens)
        if config.padding is not None:
            x = jnp.where(tokens[..., None] == config.padding, jax.lax.stop_gradient(x), x)
        windows = jnp.array(config.windows) if config.windows else None
        x, _ = stack(config, name="layers")(x, windows, positions)
        x = norm(config, "norm")(x)
        if config.tied:
            return embed.attend(x).astype(jnp.float32)
        head = nn.Dense(config.vocabulary, use_bias=False, dtype=config.dtype, name="lm_head")
        return head(x).astype(jnp.float32)

    @nn.nowrap
    def loss(self, variables: Any, tokens: jax.Array) -> jax.Array:
        """The mean cross-entropy, in nats, of each token given those before it."""
        logits = self.apply(variables, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    @nn.nowrap
    def token_losses(self, variables: Any, rows: dict[str, jax.Array]) -> jax.Array:
        """The cross-entropy of each token of packed rows but the first. 0 if it is no target."""
        tokens = rows["tokens"]
        logits = self.apply(variables, tokens[:, :-1], rows["positions"][:, :-1])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return jnp.where(rows["is_target"][:, 1:], losses, 0)
