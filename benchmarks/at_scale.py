"""Compiles a Llama-style step at stage 3 for real targets, beside two forms of plain `jit`.

It needs the `compilers` extra and no accelerator. Nothing is run. Each compile takes minutes.
"""

import argparse
import contextlib
import os
import pathlib
import sys
from typing import Any, NamedTuple

# Without these, libtpu asks a cloud metadata server which TPU it is on.
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from llama import Config, Llama
from matmul_flops import matmul_flops

import zero_jax
from zero_jax._planning import targets

# Layers, width, the MLP's width, and the heads for keys and values.
SIZES = {"1B": (16, 2048, 5504, 16), "7B": (32, 4096, 11008, 32), "70B": (80, 8192, 28672, 8)}
CASES = {"1B": "v5e-8", "7B": "v5e-256", "7B-gpu": "8xH100", "70B": "256xv5p"}
# Without a budget, stage 3 keeps no gathered weight, as the last two keep none under `remat`.
OPTIONS: dict[str, dict[str, Any]] = {
    "zero_jax": {},
    "auto": {"activation_memory": "auto"},
    "zero++": {"quantize_weights": "int8", "quantize_grads": "int4"},
}
VARIANTS = (*OPTIONS, "plain", "annotated")
TOKENS, VOCABULARY, HEAD_SIZE = 1024, 32000, 128


def llama(size: str) -> Llama:
    layers, width, hidden, key_heads = SIZES[size]
    frequencies = tuple(1e4 ** (-2 * i / HEAD_SIZE) for i in range(HEAD_SIZE // 2))
    heads = width // HEAD_SIZE, key_heads, HEAD_SIZE
    sizes = VOCABULARY, layers, width, hidden, *heads
    return Llama(Config(*sizes, frequencies, 1e-5, tied=False, dtype=jnp.bfloat16))


def annotations(mesh: jax.sharding.Mesh) -> contextlib.AbstractContextManager[None]:
    """Constrains every layer's output to be split by rows, as an expert would by hand."""
    rows = jax.NamedSharding(mesh, jax.P(mesh.axis_names))

    def constrain(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        result = method(*args, **kwargs)
        is_layer = context.method_name == "__call__"
        return jax.lax.with_sharding_constraint(result, rows) if is_layer else result

    return nn.intercept_methods(constrain)


class Figures(NamedTuple):
    report: zero_jax.Report
    flops: int


def measure(size: str, target: str, variant: str, flags: dict[str, Any]) -> Figures:
    """All variants have the same sharded params and optimizer, and sum gradients in bfloat16."""
    mesh, model = targets.named(target).mesh(), llama(size)
    options: dict[str, Any] = {"reduce_dtype": jnp.bfloat16, "activation_memory": None}
    options |= OPTIONS.get(variant, {})
    zero = zero_jax.Zero(3, mesh, shard_axes=mesh.axis_names, **options)
    tokens = jax.ShapeDtypeStruct((mesh.size, TOKENS + 1), jnp.int32)
    params = zero.shard(jax.eval_shape(model.init, jax.random.key(0), tokens), jnp.bfloat16)
    transform: Any = zero.value_and_grad if variant in OPTIONS else jax.value_and_grad
    tx = zero.optimizer(optax.chain(zero_jax.clip_by_global_norm(1.0), optax.adamw(1e-3)))

    def step(params: Any, opt_state: Any, tokens: jax.Array) -> tuple[Any, Any, jax.Array]:
        with annotations(mesh) if variant == "annotated" else contextlib.nullcontext():
            loss, grads = transform(model.loss)(params, tokens)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    args = params, zero.shard(jax.eval_shape(tx.init, params)), zero.shard_batch(tokens)
    jitted = jax.jit(step, donate_argnums=(0, 1), compiler_options=flags)
    report = zero_jax.report(zero, jitted, *args)
    return Figures(report, matmul_flops(jitted.lower(*args).compile().as_text() or ""))


def flag(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    return name, int(value) if value.isdecimal() else {"": True, "false": False, "true": True}.get(
        value, value
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--flags", nargs="+", type=flag, default=[], metavar="NAME[=VALUE]")
    args = parser.parse_args()

    print(f"jax {jax.__version__}, {TOKENS} tokens a chip, GiB on each chip, compiled and not run")
    print(f"{'':26}{'peak':>8}{'temporary':>11}{'sent':>9}{'overlap':>9}{'TFLOPs':>9}")
    for case in args.cases:
        size, target, peaks = case.partition("-")[0], CASES[case], {}
        if extra := targets.named(target).missing_compiler:
            print(f"{size} on {target}: skipped, since the `{extra}` extra is not installed")
            continue
        for variant in args.variants:
            label = f"{size} on {target}, {variant}"
            try:
                found, flops = measure(size, target, variant, dict(args.flags))
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                print(f"{label:26}{str(error).splitlines()[0]}", flush=True)
                continue
            peaks[variant] = found.memory.peak
            sizes = (peaks[variant], found.memory.temporaries, sum(found.traffic.values()))
            peak, temporary, sent = (count / 2**30 for count in sizes)
            figures = f"{peak:8.3f}{temporary:11.3f}{sent:9.2f}{found.overlap:9.0%}"
            print(f"{label:26}{figures}{flops / 1e12:9.2f}", flush=True)
        others = [peak for variant, peak in peaks.items() if variant not in OPTIONS]
        if others and "zero_jax" in peaks:
            ratio = peaks["zero_jax"] / min(others)
            print(f"  zero_jax needs {ratio:.4f} times the better of plain and annotated")


if __name__ == "__main__":
    main()
