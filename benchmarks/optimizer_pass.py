"""Times the optimizer's pass on one device, beside a plain pass over the same bytes."""

import argparse
import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
import optax
from side_by_side.problem import Problem

import zero_jax


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    weights = Problem(args.layers, args.width, args.width * 11 // 4).weights()
    zero = zero_jax.Zero(3, jax.sharding.Mesh(jax.devices()[:1], ("data",)))
    chain = optax.chain(zero_jax.clip_by_global_norm(1.0), optax.adamw(3e-4))
    tx = zero.optimizer(chain, loss_scale=1024.0)

    def update(params: Any, state: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def stream(params: Any, state: Any, grads: Any) -> Any:
        """Reads each gradient once, and reads and writes each param, master and moment once."""
        return jax.tree.map(jnp.add, params, grads), jax.tree.map(
            lambda x: x + 1 if x.ndim else x, state
        )

    grads, compiled, arrays = zero.shard(weights, jnp.bfloat16), {}, {}
    for fn in (update, stream):
        params = zero.shard(weights, jnp.bfloat16)
        arrays[fn] = params, tx.init(params)
        compiled[fn] = jax.jit(fn, donate_argnums=(0, 1)).lower(*arrays[fn], grads).compile()
    seconds: dict[Any, list[float]] = {fn: [] for fn in compiled}
    for _ in range(args.rounds):
        for fn, run in compiled.items():
            start = time.perf_counter()
            arrays[fn] = jax.block_until_ready(run(*arrays[fn], grads))
            seconds[fn].append(time.perf_counter() - start)

    ours, plain = (statistics.median(seconds[fn]) for fn in (update, stream))
    state = sum(x.nbytes for x in jax.tree.leaves(arrays[update][1]))
    memory: Any = compiled[update].memory_analysis()
    extra = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    count = sum(x.size for x in weights.values())
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {count / 1e6:.0f}M weights")
    print(
        f"optimizer {1e3 * ours:.1f} ms, streaming {1e3 * plain:.1f} ms: {ours / plain:.2f} times"
    )
    print(f"memory beside the arguments: {extra / state:.3f} of the state")


if __name__ == "__main__":
    main()
