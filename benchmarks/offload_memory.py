"""Compiles `zero.step` for one GPU with each offload, and prints its memory.

It needs the `gpu-compiler` extra and no accelerator. Nothing is run. It fails unless Llama fits.
"""

import argparse
import functools
import multiprocessing
import os
import pathlib
import sys
from typing import Any, NamedTuple

os.environ.update(JAX_PLATFORMS="cpu", TF_CPP_MIN_LOG_LEVEL="3")  # XLA logs what does not fit.
sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import jax
import jax.numpy as jnp
import optax
import textbook
from gpt import GPT, Config

import zero_jax
from zero_jax._planning import targets

GIB = 2**30


class Case(NamedTuple):
    """Llama 3 8B, or a GPT that is 2048 wide. It has one row of `tokens`."""

    model: str
    layers: int
    tokens: int
    target: str
    offload: str | None


CASES = {
    "gpt": [
        Case("scanned", layers, 256, "1xH100", offload)
        for offload in (None, "optimizer", "all")
        for layers in (8, 32)
    ],
    "unrolled": [Case("unrolled", layers, 256, "1xH100", "all") for layers in (4, 8)],
    "llama": [
        Case("Llama", 32, 2048, "1xRTX4090", "all"),
        Case("Llama", 32, 2**19, "1xH100", "all"),
    ],
}


def problem(case: Case) -> tuple[Any, Any]:
    """The loss, and the shapes of the params."""
    if case.model == "Llama":
        config = textbook.LLAMA_3_8B
        return functools.partial(textbook.loss, config, ()), textbook.shapes(config)
    is_scanned = case.model == "scanned"
    model = GPT(Config(50257, case.layers, 2048, heads=16, scan=is_scanned, remat=True))
    return model.loss, jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 8), int))


def measure(case: Case) -> bool:
    target, (loss, shapes) = targets.named(case.target), problem(case)
    zero = zero_jax.Zero(3, target.mesh(), offload=case.offload)
    tx = zero.optimizer(optax.chain(zero_jax.clip_by_global_norm(1.0), optax.adamw(1e-4)))
    step, params = zero.step(loss, tx), zero.shard(shapes, jnp.bfloat16)
    tokens = zero.shard_batch(jax.ShapeDtypeStruct((1, case.tokens + 1), jnp.int32))
    memory = zero_jax.report(zero, step, params, step.init(params), tokens).memory
    assert target.memory
    sizes = target.memory, memory.peak, memory.host + memory.host_temporaries
    print(
        f"{case.model:9}{case.layers:7}{case.tokens:8} {case.target:10}{case.offload or '-':10}"
        + "".join(f"{n / GIB:9.2f}" for n in sizes),
        flush=True,
    )
    return memory.peak <= target.memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    if extra := targets.named("1xH100").missing_compiler:
        parser.error(f"It needs the `{extra}` extra.")

    print(f"jax {jax.__version__}, stage 3, bf16 and clipped AdamW, GiB, compiled and not run")
    print(f"model     layers  tokens {'target':10}{'offload':10}   usable     peak     host")
    # XLA compiles for one kind of GPU in a process.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        fits = pool.map(measure, [x for name in args.cases for x in CASES[name]], chunksize=1)
    sys.exit(not all(fits))


if __name__ == "__main__":
    main()
