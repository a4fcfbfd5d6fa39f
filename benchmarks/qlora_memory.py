"""Compiles a step of QLoRA on Llama 3 8B and 70B for small GPUs, and lowers the first for a TPU.

It needs the `gpu-compiler` extra and no accelerator. Nothing is run. It fails unless all fit.
"""

import argparse
import dataclasses
import multiprocessing
import os
import pathlib
import sys
from typing import Any, NamedTuple

os.environ.update(JAX_PLATFORMS="cpu", TF_CPP_MIN_LOG_LEVEL="3")  # XLA logs what does not fit.
sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import jax
import jax.numpy as jnp
import llama
import optax
import textbook

import zero_jax
from zero_jax._core.backend import BACKENDS
from zero_jax._grad.budget import DeviceMemory
from zero_jax._jaxpr.subjaxprs import notes_in
from zero_jax._passes.activations.summary import Activations
from zero_jax._planning import targets

GIB, RANK = 2**30, 16
MODELS = {
    "8B": textbook.LLAMA_3_8B,
    "70B": dataclasses.replace(textbook.LLAMA_3_8B, layers=80, width=8192, hidden=28672, heads=64),
}


class Case(NamedTuple):
    """Each device has one row of `tokens`. `share` is the part of its memory that JAX may use."""

    model: str
    tokens: int
    target: str
    dtype: str = "bfloat16"
    share: float = 0.75
    offload: str | None = None


CASES = {
    "t4": Case("8B", 4096, "1xT4", "float16"),
    "pair": Case("70B", 2048, "2xRTX4090", share=0.95, offload="optimizer"),
    "pair-offloaded": Case("70B", 2048, "2xRTX4090", offload="all"),
}


def step_for(
    zero: zero_jax.Zero, config: llama.Config, tokens: int, dtype: Any
) -> tuple[Any, tuple[Any, ...]]:
    """The example's model with an NF4 base and AdamW. Returns the step and abstract arguments."""
    model = llama.Llama(dataclasses.replace(config, lora_rank=RANK, dtype=jnp.dtype(dtype)))
    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 1), int))
    params = zero_jax.weights.quantize(zero.shard(shapes, dtype), "nf4")
    tx = zero.optimizer(optax.adamw(1e-4), loss_scale="dynamic" if dtype == "float16" else None)
    step = zero.step(model.loss, tx, wrt="lora")
    batch = zero.shard_batch(jax.ShapeDtypeStruct((zero.mesh.size, tokens + 1), jnp.int32))
    return step, (params, step.init(params), batch)


def measure(case: Case) -> bool:
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(case.share)
    target = targets.named(case.target)
    zero = zero_jax.Zero(3, target.mesh(), offload=case.offload)
    step, args = step_for(zero, MODELS[case.model], case.tokens, case.dtype)
    found = zero_jax.report(zero, step, *args, strict=True)
    memory = found.memory
    assert target.memory
    host = memory.host + memory.host_temporaries
    sizes = target.memory, memory.peak, memory.temporaries, host, sum(found.traffic.values())
    print(
        f"{case.model:6}{case.tokens:6} {case.target:10}{case.share:6.0%} {case.offload or '':10}"
        + "".join(f"{n / GIB:12.2f}" for n in sizes),
        flush=True,
    )
    return memory.peak <= target.memory


def lower_for_tpu(case: Case) -> None:
    """Lowers the program that a TPU gets, on a stand-in. Without libtpu, memory is estimated."""

    class ForTpu(zero_jax.Zero):
        _backend = BACKENDS["tpu"]

    memory = targets.named(case.target).memory
    assert memory
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("data",))
    zero = ForTpu(3, mesh, activation_memory=DeviceMemory(memory))  # type: ignore[arg-type]
    step, args = step_for(zero, MODELS[case.model], case.tokens, case.dtype)
    traced = step.trace(*args)
    traced.lower(lowering_platforms=("tpu",))
    (fitted,) = notes_in(traced.jaxpr, Activations)
    held = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(args))
    print(
        f"{case.model} with {case.tokens} tokens lowers for {case.target}: arguments of "
        f"{held / GIB:.2f} and estimated temporaries of {fitted.estimate / GIB:.2f}, in "
        f"{memory / GIB:.2f}"
    )
    assert held + fitted.estimate < memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    if extra := targets.named("1xT4").missing_compiler:
        parser.error(f"It needs the `{extra}` extra.")

    print(f"jax {jax.__version__}, NF4, LoRA of rank {RANK}, GiB on each GPU, compiled and not run")
    columns = "".join(f"{x:>12}" for x in ("usable", "peak", "temporaries", "host", "sent"))
    print(f"model tokens {'target':10} share {'offload':10}{columns}", flush=True)
    # XLA compiles for one kind of GPU in a process.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        fits = pool.map(measure, [CASES[name] for name in args.cases], chunksize=1)
    lower_for_tpu(Case("8B", 4096, "v5e-1"))
    sys.exit(not all(fits))


if __name__ == "__main__":
    main()
