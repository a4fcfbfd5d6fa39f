"""Measures what each ZeRO stage stores on a device, beside the formula of the ZeRO paper."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from gpt import GPT

import zero_jax

FORMULAS = ("16Ψ", "4Ψ + 12Ψ/N", "2Ψ + 14Ψ/N", "16Ψ/N")


def paper_bytes(stage: int, count: int, devices: int) -> float:
    """Bytes on a device for bf16 weights and gradients with Adam (arXiv:1910.02054, Figure 1)."""
    sharded = (0, 12, 14, 16)[stage]
    return count * (16 - sharded + sharded / devices)


def device_bytes(tree: Any) -> int:
    """Bytes in the buffers of the fullest device."""
    totals: collections.Counter[Any] = collections.Counter()
    for array in jax.tree.leaves(tree):
        for shard in array.addressable_shards:
            totals[shard.device] += shard.data.nbytes
    return max(totals.values())


def measure(stage: int, model: GPT, weights: Any, tokens: np.ndarray) -> list[int]:
    """Returns the bytes of real params, gradients and optimizer state at one stage."""
    zero = zero_jax.Zero(stage, reduce_dtype=jnp.bfloat16, pad=stage == 3)
    params = zero.shard(weights, dtype=jnp.bfloat16)
    _, grads = jax.jit(zero.value_and_grad(model.loss))(params, zero.shard_batch(tokens))
    opt_state = zero.optimizer(optax.adam(1e-3)).init(params)
    return [device_bytes(tree) for tree in jax.block_until_ready((params, grads, opt_state))]


def print_table(model: GPT, weights: Any, tokens: np.ndarray) -> None:
    count, devices = sum(x.size for x in jax.tree.leaves(weights)), jax.device_count()
    print(f"Bytes per device, for Ψ = {count:,} and N = {devices} (bf16 gradients, Adam)")
    columns = ("params", "gradients", "optimizer", "measured", "paper")
    print("stage" + "".join(f"{name:>13}" for name in columns))
    for stage, formula in enumerate(FORMULAS):
        parts = measure(stage, model, weights, tokens)
        row = (*parts, sum(parts), round(paper_bytes(stage, count, devices)))
        print(f"{stage:>5}" + "".join(f"{size:>13,}" for size in row) + f" = {formula}", flush=True)
    if devices > 1:
        print("Stage 1 is below the paper's figure because its finished gradients are sharded too.")
