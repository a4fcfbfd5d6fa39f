"""Runs a step on one long row, as written under a budget, and with the edits for memory by hand.

On a CPU the model is SmolLM2-135M with its pretrained weights, and each contender is a process with
a cap on its memory. On an accelerator it is the first layers of Llama 3 8B, with random weights.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import multiprocessing
import pathlib
import resource
import statistics
import sys
import time
from typing import Any, NamedTuple

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import corpus
import jax
import jax.numpy as jnp
import numpy as np
import textbook
from pretrained import Pretrained

import zero_jax

GIB = 2**30


class Outcome(NamedTuple):
    """Sizes are in bytes. A step that was only compiled has no loss."""

    temporaries: int
    extra_flops: float
    compiling: float
    loss: float = np.nan
    norm: float = np.nan
    seconds: float = np.nan
    peak: float = np.nan


def problem(zero: zero_jax.Zero, args: argparse.Namespace) -> tuple[Any, Any, np.ndarray]:
    if jax.default_backend() == "cpu":
        source = Pretrained.open("HuggingFaceTB/SmolLM2-135M")
        tokens = source.encode(corpus.python_reference())[None, : args.length + 1]
        config = dataclasses.replace(source.config, dtype=jnp.float32)
        return config, source.load(zero, jnp.float32), tokens
    config = dataclasses.replace(textbook.LLAMA_3_8B, layers=args.layers)

    def draw(path: Any, like: Any) -> jax.Array:
        noise = jax.random.normal(jax.random.key(like.size), like.shape, jnp.bfloat16)
        return 0.02 * noise + (path[-1].key == "scale")

    params = zero.init(lambda: jax.tree.map_with_path(draw, textbook.shapes(config)))
    shape = zero.mesh.size, args.length + 1
    return config, params, np.random.default_rng(0).integers(config.vocabulary, size=shape)


def measure(args: argparse.Namespace, edits: Any, budget: Any, runs: bool = True) -> Outcome:
    zero = zero_jax.Zero(3, activation_memory=budget)
    config, params, tokens = problem(zero, args)
    step, start = (
        jax.jit(zero.value_and_grad(functools.partial(textbook.loss, config, edits))),
        time.perf_counter(),
    )
    found = zero_jax.report(zero, step, params, batch := zero.shard_batch(tokens))
    extra = sum(x.extra_flops for x in found.activations)
    outcome = Outcome(found.memory.temporaries, extra, time.perf_counter() - start)
    if not runs:
        return outcome
    is_cpu, times = jax.default_backend() == "cpu", []
    if is_cpu:
        resource.setrlimit(resource.RLIMIT_DATA, (int(args.cap * GIB),) * 2)
    for _ in range(args.steps + (not is_cpu)):  # An accelerator's first step loads its kernels.
        start = time.perf_counter()
        loss, grads = jax.block_until_ready(step(params, batch))
        times.append(time.perf_counter() - start)
        norm = float(jnp.sqrt(sum(jnp.vdot(x, x) for x in jax.tree.leaves(grads))))
        del grads
    stats = jax.devices()[0].memory_stats()
    peak = (
        stats["peak_bytes_in_use"]
        if stats
        else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    )
    return outcome._replace(
        loss=float(loss), norm=norm, seconds=statistics.median(times[-args.steps :]), peak=peak
    )


def in_a_process(name: str, *args: Any) -> Outcome:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        x = pool.submit(measure, *args).result()
    print(
        f"{name:26}{x.temporaries / GIB:12.2f}{x.peak / GIB:7.2f}{x.extra_flops:7.0%}"
        f"{x.compiling:9.1f}{x.seconds:8.2f}{x.loss:10.5f}{x.norm:10.5f}".replace("nan", "   "),
        flush=True,
    )
    return x


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=4096, help="a multiple of 512")
    parser.add_argument("--cap", type=float, default=6, help="GiB of a process, on a CPU")
    parser.add_argument("--layers", type=int, default=8, help="on an accelerator")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--budgets", nargs="*", default=[], help='more to try, such as "auto"')
    args = parser.parse_args()

    print(f"jax {jax.__version__}, {args.length} tokens. Sizes are in GiB, and times in seconds.")
    print(
        f"{'':26}{'temporaries':>12}{'peak':>7}{'FLOPs':>7}{'compile':>9}{'step':>8}{'loss':>10}{'norm':>10}"
    )
    plain = in_a_process("as written, only compiled", args, (), None, False)
    by_hand = in_a_process("edited by hand", args, textbook.EDITS, None)
    ours = in_a_process("as written, equal budget", args, (), by_hand.temporaries)
    for budget in args.budgets:
        in_a_process(f"as written, {budget}", args, (), budget)
    print(
        f"As written: {plain.temporaries / ours.temporaries:.1f} times the temporaries.\n"
        f"A step takes {ours.seconds / by_hand.seconds:.2f} times as long as by hand."
    )


if __name__ == "__main__":
    main()
