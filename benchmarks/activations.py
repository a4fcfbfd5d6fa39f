"""Compiles a step of Llama 3 8B for 8 H100s at each length: as written, by hand, and under budgets.

It needs the `gpu-compiler` extra and no accelerator. Nothing is run. It takes about ten minutes.
"""

import argparse
import functools
import os
import pathlib
import sys
import time
from typing import Any

os.environ.update(JAX_PLATFORMS="cpu", TF_CPP_MIN_LOG_LEVEL="3")  # XLA logs what does not fit.
sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import jax
import jax.numpy as jnp
import optax
import textbook

import zero_jax
from zero_jax._planning import targets
from zero_jax._planning.jobs import Job, Training

GIB, TARGET = 2**30, "8xH100"
# The budgets to ask for, at each length.
REQUESTS = {2048: "8GiB", 8192: "10GiB", 32768: "20GiB", 131072: "32GiB"}


def measure(
    length: int, edits: Any, budget: Any, one_row: bool = False
) -> tuple[zero_jax.Report, float]:
    """With a row for each GPU, or `one_row` over them all. Also returns the CPU seconds."""
    mesh, config = targets.named(TARGET).mesh(), textbook.LLAMA_3_8B
    zero = zero_jax.Zero(3, mesh, sequence_axes="data" if one_row else (), activation_memory=budget)
    tokens = jax.ShapeDtypeStruct((1 if one_row else mesh.size, length + 1), jnp.int32)
    loss = functools.partial(textbook.loss, config, edits)
    job = Job.of(
        textbook.shapes(config), tokens, (), Training(loss, optax.adamw(1e-4), {}), jnp.bfloat16
    )
    step, args = job.step(zero)
    jax.clear_caches()
    start = time.process_time()
    return zero_jax.report(zero, step, *args), time.process_time() - start


def show(length: int, name: str, found: zero_jax.Report, seconds: float) -> float:
    sizes = found.memory.peak, found.memory.temporaries, sum(found.traffic.values())
    line = f"{length:>9,} {name:22}" + "".join(f"{n / GIB:12,.1f}" for n in sizes)
    line += f"{seconds:9.0f}"
    for x in found.activations:
        host = sum(tensor.bytes for tensor in x.offloaded)
        line += f"{x.budget / GIB:9.1f}{x.estimate / GIB:9.1f}{host / GIB:7.0f}{x.extra_flops:7.0%}"
    print(line, flush=True)
    return found.memory.peak / GIB


def plot(lengths: list[int], peaks: dict[str, list[float]], path: pathlib.Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": ""})
    figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
    for name, values in peaks.items():
        ax.loglog(lengths, values, "o-" if "budget" in name else "o--", label=name)
    ax.axhline(targets.named(TARGET).memory / GIB, color="black", linewidth=1, label="an H100")  # type: ignore[operator]
    ax.minorticks_off()
    ax.set_xticks(lengths, [f"{n // 1024}K" for n in lengths])
    ax.set_yticks(ticks := [16, 32, 64, 128, 256, 512], map(str, ticks))
    ax.set(xlabel="Tokens in each GPU's row", ylabel="Peak GiB on each GPU", ylim=(14, 600))
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", nargs="*", type=int, choices=REQUESTS, default=list(REQUESTS))
    parser.add_argument("--plot", type=pathlib.Path, help="the file to draw the peaks in")
    args = parser.parse_args()
    if extra := targets.named(TARGET).missing_compiler:
        parser.error(f"It needs the `{extra}` extra.")

    print(f"jax {jax.__version__}, stage 3 and AdamW, GiB on each GPU, compiled and not run")
    measured = "".join(f"{name:>12}" for name in ("peak", "temporaries", "sent"))
    print(f"{'tokens':>9} {'':22}{measured}  seconds   budget estimate   host  FLOPs")
    peaks: dict[str, list[float]] = {}
    for length in args.lengths:
        variants = {
            "as written": ((), None),
            "remat by hand": (("remat",), None),
            "and tiles by hand": (textbook.EDITS, None),
            "the default budget": ((), "auto"),
            "a small budget": ((), REQUESTS[length]),
        }
        for name, (edits, budget) in variants.items():
            peaks.setdefault(name, []).append(show(length, name, *measure(length, edits, budget)))
    show(2**20, "one row over all", *measure(2**20, (), "auto", one_row=True))
    if args.plot:
        plot(args.lengths, peaks, args.plot)


if __name__ == "__main__":
    main()
