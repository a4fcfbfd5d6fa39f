"""The examples' Llama with no thought for memory, and the edits that an expert would make to it."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import llama
import optax

EDITS = ("remat", "loss", "attention")
TILE = 512
LLAMA_3_8B = llama.Config(
    128256,
    32,
    4096,
    14336,
    32,
    8,
    128,
    tuple(5e5 ** (-i / 64) for i in range(64)),
    1e-5,
    tied=False,
    dtype=jnp.bfloat16,
)


def shapes(config: llama.Config) -> Any:
    init = llama.Llama(config).init
    return jax.eval_shape(init, jax.random.key(0), jnp.zeros((1, 1), int))["params"]


def loss(config: llama.Config, edits: Collection[str], params: Any, tokens: jax.Array) -> jax.Array:
    params = jax.tree.map(lambda w: w.astype(config.dtype), params)
    embedding = params["embed_tokens"]["embedding"]
    layer: Any = functools.partial(_layer, config, "attention" in edits)
    layer = jax.checkpoint(layer, prevent_cse=False) if "remat" in edits else layer
    x, _ = jax.lax.scan(layer, embedding[tokens[:, :-1]], params["layers"])
    head = embedding.T if config.tied else params["lm_head"]["kernel"]

    def losses(x: jax.Array, labels: jax.Array) -> jax.Array:
        logits = (x @ head).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels)

    run = functools.partial(_by_tiles, losses) if "loss" in edits else losses
    return run(_norm(config, params["norm"], x), tokens[:, 1:]).mean()


def _layer(
    config: llama.Config, is_tiled: bool, x: jax.Array, weights: Any
) -> tuple[jax.Array, None]:
    attention, mlp = (
        {k: w["kernel"] for k, w in weights[name].items()} for name in ("self_attn", "mlp")
    )
    h = _norm(config, weights["input_layernorm"], x)
    q, k, v = (
        (h @ attention[f"{n}_proj"]).reshape(*x.shape[:2], -1, config.head_size) for n in "qkv"
    )
    q, k = (llama.rotate(a, config.frequencies) for a in (q, k))
    k, v = (jnp.repeat(a, config.heads // config.key_value_heads, 2) for a in (k, v))

    def attend(q: jax.Array, positions: jax.Array) -> jax.Array:
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) * config.head_size**-0.5
        is_past = positions[0, :, None] >= jnp.arange(k.shape[1])
        shares = jax.nn.softmax(jnp.where(is_past, scores, -1e30))
        return jnp.einsum("bhqk,bkhd->bqhd", shares.astype(v.dtype), v)

    run = functools.partial(_by_tiles, attend) if is_tiled else attend
    x += run(q, jnp.arange(x.shape[1])[None]).reshape(*x.shape[:2], -1) @ attention["o_proj"]
    h = _norm(config, weights["post_attention_layernorm"], x)
    return x + (jax.nn.silu(h @ mlp["gate_proj"]) * (h @ mlp["up_proj"])) @ mlp["down_proj"], None


def _norm(config: llama.Config, weights: Any, x: jax.Array) -> jax.Array:
    return llama.norm(config, "norm").apply({"params": weights}, x)  # type: ignore[return-value]


def _by_tiles(fn: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """Maps `fn` over runs of positions, and recomputes each in the backward pass."""
    runs = [x.reshape(len(x), -1, TILE, *x.shape[2:]).swapaxes(0, 1) for x in arrays]
    results = jax.lax.map(jax.checkpoint(lambda xs: fn(*xs)), runs).swapaxes(0, 1)
    return results.reshape(len(results), -1, *results.shape[3:])
