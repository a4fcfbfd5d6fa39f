"""Compiles the gradient of a 32-layer GPT at stage 3, and prints its temporaries on each device.

It compiles for 8 H100s with XLA's defaults, which needs the `gpu-compiler` extra and no GPU. Each
device has one row of 4 tokens, so that activations are small. Nothing is run.
"""

import pathlib
import sys
from typing import Any

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import jax
import jax.numpy as jnp
from gpt import GPT, Config

import zero_jax
from zero_jax._planning import targets


def share_of_weights(zero: zero_jax.Zero, model: GPT, value_and_grad: Any) -> float:
    tokens = zero.shard_batch(jax.ShapeDtypeStruct((8, 5), jnp.int32))
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), jnp.zeros((1, 4), jnp.int32)))
    params = zero.shard(shapes, dtype=model.config.dtype)
    compiled: Any = jax.jit(value_and_grad(model.loss)).lower(params, tokens).compile()
    weights = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(params))
    return compiled.memory_analysis().temp_size_in_bytes / weights


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    zero = zero_jax.Zero(3, targets.named("8xH100").mesh(), activation_memory=None)
    print(f"jax {jax.__version__}, temporaries / all weights, compiled and not run")
    for scan, dtype in [(False, jnp.float32), (True, jnp.float32), (True, jnp.bfloat16)]:
        model = GPT(Config(256, layers=32, width=512, dtype=dtype, scan=scan))
        ours, plain = (
            share_of_weights(zero, model, x) for x in (zero.value_and_grad, jax.value_and_grad)
        )
        label = f"{'scanned' if scan else 'looped':>8}{jnp.dtype(dtype).name:>10}"
        print(f"{label}{ours:>8.3f}, and {plain:.3f} under plain jit", flush=True)


if __name__ == "__main__":
    main()
