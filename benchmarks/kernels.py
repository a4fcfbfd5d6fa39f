"""Times the kernels against plain XLA and a memory copy, on whatever device is present.

A rate is the bytes that an operation must read and write, over its time. Each result is first
checked against the reference.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

import pallas_kernels
from pallas_kernels import dequantize, quantize, quantized_all_gather

FORMATS = ("int8", "int4", "fp8")
TARGET = 0.85
CALLS = 10  # Queued together, so that the device never waits for Python.


def seconds(fn: Callable[..., Any], x: Any, repeats: int) -> float:
    """The median time of a call."""

    def once() -> float:
        start = time.perf_counter()
        results = [fn(x) for _ in range(calls)]
        jax.block_until_ready(results)
        return (time.perf_counter() - start) / calls

    calls = 1 if jax.default_backend() == "cpu" else CALLS
    once()
    return statistics.median(once() for _ in range(repeats))


def runnable(*names: str) -> list[str]:
    """The implementations among `names` that this device can run. It says why it drops the rest."""
    kept = []
    for name in names:
        try:
            pallas_kernels.check_implementation(name, jax.devices()[0])
            kept.append(name)
        except ValueError as error:
            print(f"skipped: {str(error).split('. ')[0]}")
    return kept


def check(name: str, actual: jax.Array, expected: jax.Array) -> None:
    """A code at a tie may be its neighbour, so a few elements may differ."""
    if (differing := float(jnp.mean(actual != expected))) > 1e-3:
        raise SystemExit(f"{name} differs from the reference in {differing:.2%} of its elements.")


def one_device(x: jax.Array, implementations: list[str], repeats: int) -> None:
    copy_rate = 2 * x.nbytes / seconds(jax.jit(jnp.copy), x, repeats)
    print(f"\n{'operation':28}{'µs':>10}{'GB/s':>9}{'of copy':>9}   target: {TARGET:.0%}")
    print(f"{'copy':28}{2e6 * x.nbytes / copy_rate:>10.0f}{copy_rate / 1e9:>9.1f}{1:>9.0%}")
    for format in FORMATS:
        q = quantize(x, format, implementation="reference")
        decode = jax.jit(functools.partial(dequantize, implementation="reference"))
        for name in implementations:
            pack = jax.jit(functools.partial(quantize, format=format, implementation=name))
            unpack = jax.jit(functools.partial(dequantize, implementation=name))
            check(f"quantize {format} {name}", decode(pack(x)), decode(q))
            check(f"dequantize {format} {name}", unpack(q), decode(q))
            for operation, fn, operand in [("quantize", pack, x), ("dequantize", unpack, q)]:
                taken = seconds(fn, operand, repeats)
                rate, label = (x.nbytes + q.nbytes) / taken, f"{operation} {format} {name}"
                verdict = "" if name == "reference" or rate >= TARGET * copy_rate else "   missed"
                figures = f"{1e6 * taken:>10.0f}{rate / 1e9:>9.1f}{rate / copy_rate:>9.0%}"
                print(f"{label:28}{figures}{verdict}", flush=True)


def all_devices(x: jax.Array, implementations: list[str], repeats: int) -> None:
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
    shards = jax.device_put(x[: len(x) - len(x) % mesh.size], jax.NamedSharding(mesh, P("data")))

    def on_mesh(gather: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        local = functools.partial(gather, axis_name="data", tiled=True, **options)
        return jax.jit(jax.shard_map(local, mesh=mesh, in_specs=P("data"), out_specs=P("data")))

    exact = seconds(on_mesh(jax.lax.all_gather), shards, repeats)
    print(f"\n{f'gather on {mesh.size} devices':28}{'µs':>10}{'speed-up':>9}")
    print(f"{'bfloat16':28}{1e6 * exact:>10.0f}{1:>9.2f}")
    for format in FORMATS:
        gathers = {
            name: on_mesh(quantized_all_gather, format=format, implementation=name)
            for name in implementations
        }
        for name, gather in gathers.items():
            check(f"gather {format} {name}", gather(shards), gathers["reference"](shards))
            taken = seconds(gather, shards, repeats)
            print(f"{f'{format} {name}':28}{1e6 * taken:>10.0f}{exact / taken:>9.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, help="of the square matrix; default: 8192, CPU 2048")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--ring", action="store_true", help="time the TPU ring too")
    args = parser.parse_args()
    size = (2048 if jax.default_backend() == "cpu" else 8192) if args.size is None else args.size
    if size < jax.device_count() or args.repeats < 1:
        parser.error("--size must be at least the number of devices, and --repeats at least 1")

    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {size} x {size} in bfloat16")
    x = jnp.asarray(np.random.default_rng(0).normal(size=(size, size)), jnp.bfloat16)
    implementations = runnable("reference", "tpu", "gpu")
    ring = runnable("tpu_ring") if args.ring else []
    one_device(x, implementations, args.repeats)
    if jax.device_count() > 1:
        all_devices(x, implementations + ring, args.repeats)
    else:
        print("\nskipped: the gathers need more than one device")


if __name__ == "__main__":
    main()
