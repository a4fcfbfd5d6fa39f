"""Compiles the gradient of a 32-layer GPT at stage 3, and prints its temporaries on each device.

It uses 8 simulated CPU devices and one row of 4 tokens on each, so that activations are small.
"""

import pathlib
import sys
from typing import Any

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import jax
import jax.numpy as jnp
from gpt import GPT, Config

import zero_jax

# The CPU's default scheduler hoists every gather, and drops barriers before it schedules.
LEAN: dict[str, Any] = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_disable_hlo_passes": "cse_barrier_expander",
}


def share_of_weights(zero: zero_jax.Zero, model: GPT) -> float:
    tokens = zero.shard_batch(jax.ShapeDtypeStruct((8, 5), jnp.int32))
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), jnp.zeros((1, 4), jnp.int32)))
    params = zero.shard(shapes, dtype=model.config.dtype)
    compiled: Any = jax.jit(zero.value_and_grad(model.loss)).lower(params, tokens).compile(LEAN)
    weights = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(params))
    return compiled.memory_analysis().temp_size_in_bytes / weights


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    zero = zero_jax.Zero(stage=3)
    print(f"jax {jax.__version__}, temporaries / whole weights, compiled and not run")
    for scan, dtype in [(False, jnp.float32), (True, jnp.float32), (True, jnp.bfloat16)]:
        model = GPT(Config(256, layers=32, width=512, dtype=dtype, scan=scan))
        share = share_of_weights(zero, model)
        print(
            f"{'scanned' if scan else 'looped':>8}{jnp.dtype(dtype).name:>10}{share:>8.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
