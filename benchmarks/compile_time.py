"""Times tracing and compiling a step of unrolled layers, beside plain `jit`. Nothing is run.

Each measurement has a process of its own, so that no cache is warm but the one that `--warm` fills.
"""

import argparse
import concurrent.futures
import multiprocessing
import os
import pathlib
import statistics
import sys
import tempfile
import time

# Without these, libtpu asks a cloud metadata server which TPU it is on.
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import jax
import jax.numpy as jnp
from arguments import whole_number
from flax import traverse_util
from side_by_side import with_jax
from side_by_side.problem import Problem

import zero_jax
from zero_jax._planning import targets

VARIANTS = {"zero_jax": with_jax.with_zero, "plain jit": with_jax.plain_jit}


def measure(
    variant: str, layers: int, target: str | None, cache: str | None
) -> tuple[float, float]:
    """Returns the CPU seconds of tracing and lowering, and of compiling."""
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_num_cpu_devices", 2)
    problem, mesh = Problem(layers), targets.named(target).mesh() if target else None
    zero = zero_jax.Zero(3, mesh, reduce_dtype=jnp.bfloat16, activation_memory=None)
    init, step = VARIANTS[variant](zero, with_jax.loss_of(problem, "bfloat16"))
    shapes = {name: jax.ShapeDtypeStruct(x, jnp.bfloat16) for name, x in problem.shapes().items()}
    params = zero.shard(traverse_util.unflatten_dict(shapes, sep="/"))
    tokens = jax.ShapeDtypeStruct((problem.rows * zero.mesh.size, problem.length + 1), jnp.int32)
    args = params, zero.shard(jax.eval_shape(init, params)), zero.shard_batch(tokens)
    start = time.process_time()
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(*args)
    traced = time.process_time()
    lowered.compile()
    return traced - start, time.process_time() - traced


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", type=whole_number(1), default=[32])
    parser.add_argument("--target", help="such as v5e-8 or 8xH100; the default is two CPU devices")
    parser.add_argument("--rounds", type=whole_number(1), default=3)
    parser.add_argument("--warm", action="store_true", help="time a start with a persistent cache")
    args = parser.parse_args()
    print(f"jax {jax.__version__} for {args.target or 'the CPU'}: medians, in CPU seconds")
    context, ours = multiprocessing.get_context("spawn"), []
    with (
        concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
        tempfile.TemporaryDirectory() as folder,
    ):
        for layers in args.layers:
            runs: dict[str, list[tuple[float, float]]] = {variant: [] for variant in VARIANTS}
            job = layers, args.target, folder if args.warm else None
            for variant in list(VARIANTS) * (args.warm + args.rounds):
                runs[variant].append(pool.submit(measure, variant, *job).result())
            totals = []
            for variant, times in runs.items():
                trace, build = map(statistics.median, zip(*times[args.warm :], strict=True))
                totals.append(trace + build)
                print(f"{layers:4} layers, {variant:10} trace {trace:6.1f}  compile {build:6.1f}")
            ours.append(totals[0])
            ratios = f"{totals[0] / totals[1]:.2f} times as long as plain jit"
            if len(ours) > 1:
                ratios += f", and {ours[-1] / ours[0]:.1f} times as long as {args.layers[0]} layers"
            print(f"{len(Problem(layers).shapes()):4} leaves: zero_jax takes {ratios}", flush=True)


if __name__ == "__main__":
    main()
