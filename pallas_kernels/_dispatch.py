"""Which backend runs: the one that was named, or the one that the compilers' output favours."""

import importlib
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import _compat
from pallas_kernels._blocks import LANES
from pallas_kernels._device import DeviceInfo
from pallas_kernels._quantized import Quantized

IMPLEMENTATIONS = ("auto", "reference", "tpu", "tpu_ring", "gpu")


def check_implementation(implementation: str, device: Any) -> None:
    """Raises a `ValueError` unless `device` can run `implementation`, before anything is traced."""
    _check_name(implementation)
    _check_device(implementation, DeviceInfo(device.device_kind))


def for_quantize(blocks: jax.Array, implementation: str, interpret: Any) -> ModuleType:
    """XLA reads the input twice, for the scales and for the codes. The kernels read it once."""
    if name := named(implementation, blocks, blocks.dtype, interpret):
        return _module(name)
    backend = _available(blocks, blocks.dtype)
    # Converting float16 for a TPU, or padding for a GPU, would cost the pass that was saved.
    costs_a_pass = blocks.dtype == jnp.float16 if backend == "tpu" else blocks.shape[2] % LANES
    return _module(backend if backend and not costs_a_pass else "reference")


def for_dequantize(q: Quantized, implementation: str, interpret: Any) -> ModuleType:
    """XLA needs one pass, or none of its own, unless a TPU must also rearrange the blocks."""
    if name := named(implementation, q.values, q.dtype, interpret):
        return _module(name)
    xla_is_lean = q._blocking.in_place and not _compat.TPU_EXPANDS_SCALES
    on_tpu = _available(q.values, q.dtype) == "tpu"
    return _module("tpu" if on_tpu and not xla_is_lean else "reference")


def named(implementation: str, x: jax.Array, dtype: Any, interpret: Any) -> str | None:
    """Returns the implementation if it can run on `x`, or None if the choice is left open."""
    _check_name(implementation)
    if implementation in ("auto", "reference"):
        if interpret:
            raise ValueError(
                f"interpret runs a kernel, and implementation={implementation!r} names none. "
                'Pass implementation="tpu", "tpu_ring" or "gpu", or drop interpret.'
            )
        return None if implementation == "auto" else implementation
    if dtype == jnp.float64:
        raise ValueError(
            f'The {implementation!r} kernels compute in float32. Use implementation="reference" '
            "for float64."
        )
    if not interpret:
        _check_device(implementation, DeviceInfo.of(x))
    return implementation if x.size else "reference"  # An empty grid cannot be launched.


def _available(x: jax.Array, dtype: Any) -> str | None:
    device = DeviceInfo.of(x)
    return device.backend if device.local and x.size and dtype != jnp.float64 else None


def _module(name: str) -> ModuleType:
    """Imports a backend on first use, since Pallas is slow to import."""
    return importlib.import_module(f"pallas_kernels._{name.removesuffix('_ring')}")


def _check_name(implementation: Any) -> None:
    if not isinstance(implementation, str) or implementation not in IMPLEMENTATIONS:
        raise ValueError(
            f"The implementation must be one of {', '.join(map(repr, IMPLEMENTATIONS))}, got "
            f"{implementation!r}."
        )


def _check_device(implementation: str, device: DeviceInfo) -> None:
    if implementation.removesuffix("_ring") not in ("auto", "reference", device.backend):
        needs = "an NVIDIA GPU from Hopper on" if implementation == "gpu" else "a TPU"
        raise ValueError(
            f"The {implementation!r} kernels need {needs}, and the device is {device.kind!r}. "
            'Use "auto", which picks what the device can run.'
        )
