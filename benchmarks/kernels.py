"""Times the kernels against plain XLA and a memory copy, on whatever device is present.

A rate is the bytes that an operation must read and write, over its time. Each kernel is first
checked against plain JAX on the CPU.
"""

import argparse
import dataclasses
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
from pallas_kernels import Quantized, dequantize, quantize, quantized_all_gather

FORMATS = ("int8", "int4", "fp8")
SHAPES = ((1024, 1024), (1001,))  # To check: whole blocks, and an array that is padded and folded.
TARGET = 0.85
CALLS = 10  # Queued together, so that the device never waits for Python.


class WrongNumbers(Exception):
    """A result is not what it should be."""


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


def codec(format: str, implementation: str) -> tuple[Any, Any]:
    pack = jax.jit(functools.partial(quantize, format=format, implementation=implementation))
    return pack, jax.jit(functools.partial(dequantize, implementation=implementation))


def gather(mesh: jax.sharding.Mesh, format: str | None, implementation: str = "auto") -> Any:
    """Returns every device's gathered array, one below the other. With no format it is exact."""

    def local(x: jax.Array) -> jax.Array:
        if format is None:
            return jax.lax.all_gather(x, "data", tiled=True)
        return quantized_all_gather(x, "data", format, tiled=True, implementation=implementation)

    return jax.jit(jax.shard_map(local, mesh=mesh, in_specs=P("data"), out_specs=P("data")))


def _on_cpu(fn: Callable[..., Any], x: Any, **options: Any) -> Any:
    cpu = jax.devices("cpu")[0]
    with jax.default_device(cpu):
        return jax.device_get(fn(jax.device_put(jax.device_get(x), cpu), **options))


def _require(name: str, right: np.ndarray, but_for: float = 0) -> None:
    if (wrong := 1 - right.mean()) > but_for:
        raise WrongNumbers(f"{name} differs from the CPU's in {wrong:.2%} of {right.shape}.")


def _as_near(x: np.ndarray, actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """At a tie either code is right, and which is taken depends on the last bit of a division."""
    return abs(actual - x) <= abs(expected - x) + 1e-5 * abs(x)


def check_codec(format: str, implementation: str, dtype: Any) -> None:
    pack, unpack = codec(format, implementation)
    plain_pack, plain_unpack = codec(format, "reference")

    def decoded(q: Quantized) -> np.ndarray:
        return _on_cpu(plain_unpack, dataclasses.replace(q, dtype=np.dtype(np.float32)))

    for shape in SHAPES:
        x = np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype)
        q = _on_cpu(plain_pack, x)
        _require("quantize", _as_near(x.astype(np.float32), decoded(pack(x)), decoded(q)))
        actual, expected = np.asarray(unpack(q), np.float32), decoded(q)
        _require("dequantize", np.isclose(actual, expected, float(jnp.finfo(dtype).eps), 0))
        if format != "fp8":  # All backends draw the same noise, with which ties are rare.
            actual, expected = decoded(pack(x, seed=3)), decoded(_on_cpu(plain_pack, x, seed=3))
            _require("random rounding", np.isclose(actual, expected, 1e-5, 0), but_for=2e-3)


def check_gather(mesh: jax.sharding.Mesh, format: str, implementation: str) -> None:
    shards = np.random.default_rng(0).standard_normal((mesh.size, 256, 512), np.float32)
    pack, unpack = codec(format, "reference")
    expected = np.stack([_on_cpu(unpack, _on_cpu(pack, x)) for x in shards])
    x = jax.device_put(np.concatenate(shards), jax.NamedSharding(mesh, P("data")))
    actual = np.asarray(gather(mesh, format, implementation)(x)).reshape(-1, *shards.shape)
    _require("The gather", _as_near(shards, actual, expected))


def matrix(size: int, dtype: Any) -> jax.Array:
    return jax.random.normal(jax.random.key(0), (size, size), dtype)


def copy_rate(x: jax.Array, repeats: int) -> float:
    return 2 * x.nbytes / seconds(jax.jit(jnp.copy), x, repeats)


def codec_rates(x: jax.Array, format: str, implementation: str, repeats: int) -> dict[str, float]:
    pack, unpack = codec(format, implementation)
    q = pack(x)
    return {
        "quantize": (x.nbytes + q.nbytes) / seconds(pack, x, repeats),
        "dequantize": (x.nbytes + q.nbytes) / seconds(unpack, q, repeats),
    }


def gather_seconds(
    mesh: jax.sharding.Mesh, x: jax.Array, format: str | None, implementation: str, repeats: int
) -> float:
    shards = jax.device_put(x[: len(x) - len(x) % mesh.size], jax.NamedSharding(mesh, P("data")))
    return seconds(gather(mesh, format, implementation), shards, repeats)


def all_devices() -> jax.sharding.Mesh:
    return jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))


def print_codecs(x: jax.Array, implementations: list[str], repeats: int) -> None:
    copy = copy_rate(x, repeats)
    print(f"\n{'operation':28}{'GB/s':>9}{'of copy':>9}   target: {TARGET:.0%}")
    print(f"{'copy':28}{copy / 1e9:>9.1f}{1:>9.0%}")
    for format in FORMATS:
        for name in implementations:
            check_codec(format, name, x.dtype)
            for operation, rate in codec_rates(x, format, name, repeats).items():
                verdict = "" if name == "reference" or rate >= TARGET * copy else "   missed"
                label = f"{operation} {format} {name}"
                print(f"{label:28}{rate / 1e9:>9.1f}{rate / copy:>9.0%}{verdict}", flush=True)


def print_gathers(x: jax.Array, implementations: list[str], repeats: int) -> None:
    mesh = all_devices()
    exact = gather_seconds(mesh, x, None, "auto", repeats)
    print(f"\n{f'gather on {mesh.size} devices':28}{'µs':>10}{'speed-up':>9}")
    print(f"{'bfloat16':28}{1e6 * exact:>10.0f}{1:>9.2f}")
    for format in FORMATS:
        for name in implementations:
            check_gather(mesh, format, name)
            taken = gather_seconds(mesh, x, format, name, repeats)
            print(f"{f'{format} {name}':28}{1e6 * taken:>10.0f}{exact / taken:>9.2f}", flush=True)


def keep_the_cpu() -> None:
    """Has JAX start its CPU backend too, where `JAX_PLATFORMS` names only an accelerator."""
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, help="of the square matrix; default: 8192, CPU 2048")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--ring", action="store_true", help="time the TPU ring too")
    args = parser.parse_args()
    keep_the_cpu()
    size = (2048 if jax.default_backend() == "cpu" else 8192) if args.size is None else args.size
    if size < jax.device_count() or args.repeats < 1:
        parser.error("--size must be at least the number of devices, and --repeats at least 1")

    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {size} x {size} in bfloat16")
    x = matrix(size, jnp.bfloat16)
    implementations = runnable("reference", "tpu", "gpu")
    ring = runnable("tpu_ring") if args.ring else []
    print_codecs(x, implementations, args.repeats)
    if jax.device_count() > 1:
        print_gathers(x, implementations + ring, args.repeats)
    else:
        print("\nskipped: the gathers need more than one device")


if __name__ == "__main__":
    main()
