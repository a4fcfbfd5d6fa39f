"""Collectives that quantize what they send. Call them within `shard_map`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from pallas_kernels import _dispatch
from pallas_kernels._arrays import checked_seed, dequantize, floating, quantize, quantize_parts
from pallas_kernels._blocks import Blocking
from pallas_kernels._formats import FORMATS
from pallas_kernels._quantized import (
    AxisName,
    Quantized,
    checked_axis,
    gathered_blocking,
    in_groups,
    moved,
)


def quantized_all_gather(
    x: ArrayLike | Quantized,
    axis_name: AxisName,
    format: str,
    *,
    axis: int = 0,
    tiled: bool = False,
    implementation: str = "auto",
    interpret: Any = False,
) -> jax.Array:
    """As `jax.lax.all_gather`, with `x` quantized on the wire.

    Every device gets the same values, for its own shard too. The gradient is that of an exact
    gather, summed in float32.

    Args:
      x: This device's shard. With `tiled=True` it may already be quantized, in `format`.
      axis_name: The mesh axis or axes to gather over.
      format: `"int8"`, `"int4"` or `"fp8"`.
      axis: Where the shards go in the result.
      tiled: Whether to concatenate them along `axis`, or to stack them on a new dimension there.
      implementation: As for `quantize`, or `"tpu_ring"`: one kernel that passes the shards around
        a ring and dequantizes them on the way. `"auto"` never picks it.
      interpret: As for `quantize`.
    """
    if isinstance(x, Quantized):
        if x.format != format or not tiled:
            raise ValueError(
                f"An array that is already quantized needs format={x.format!r} and tiled=True, "
                f"got format={format!r} and tiled={tiled}."
            )
        return _gather(x, axis_name, axis, implementation, interpret)
    x = floating(x)
    if not tiled:
        axis = checked_axis(axis, x.ndim + 1)
        stacked = quantized_all_gather(
            x[None],
            axis_name,
            format,
            tiled=True,
            implementation=implementation,
            interpret=interpret,
        )
        return jnp.moveaxis(stacked, 0, axis)
    axis = checked_axis(axis, x.ndim)

    @jax.custom_vjp
    def gather(x: jax.Array) -> jax.Array:
        q = quantize(x, format, implementation=implementation, interpret=interpret)
        return _gather(q, axis_name, axis, implementation, interpret)

    def backward(_: None, gradient: jax.Array) -> tuple[jax.Array]:
        wide = gradient.astype(_sum_dtype(gradient))
        return (psum_scatter(wide, axis_name, axis).astype(gradient.dtype),)

    gather.defvjp(lambda x: (gather(x), None), backward)
    return gather(_varying(x, axis_name))


def quantized_psum_scatter(
    x: ArrayLike,
    axis_name: AxisName,
    format: str,
    *,
    scatter_dimension: int = 0,
    tiled: bool = False,
    seed: ArrayLike | None = None,
    implementation: str = "auto",
    interpret: Any = False,
) -> jax.Array:
    """As `jax.lax.psum_scatter`, by a quantized all-to-all and a local sum.

    Each term is rounded once, however many devices there are. The sum is computed and returned in
    float32, or in float64 for that dtype. The gradient is that of an exact sum.

    Args:
      x: This device's term.
      axis_name: The mesh axis or axes to sum over.
      format: `"int8"`, `"int4"` or `"fp8"`.
      scatter_dimension: The dimension that the devices divide.
      tiled: Whether that dimension is any multiple of their number. Otherwise it must equal their
        number, and is dropped.
      seed: As for `quantize`. Devices round independently, even with the same seed.
      implementation: As for `quantize`.
      interpret: As for `quantize`.
    """
    x, devices = floating(x), lax.axis_size(axis_name)
    axis, dtype = checked_axis(scatter_dimension, x.ndim), x.dtype
    if x.shape[axis] % devices if tiled else x.shape[axis] != devices:
        raise ValueError(
            f"Dimension {axis} of {x.shape} must be {'a multiple of ' * tiled}{devices}, the "
            f"number of devices on {axis_name!r}. Pad it, or scatter another dimension."
        )
    part = (*x.shape[:axis], x.shape[axis] // devices, *x.shape[axis + 1 :])
    blocking = Blocking(part, devices, axis)
    if seed is not None:
        # Odd, so that no two seeds of one device collide.
        seed = checked_seed(seed) * (2 * devices + 1) + lax.axis_index(axis_name)

    @jax.custom_vjp
    def scatter(x: jax.Array, seed: Any) -> jax.Array:
        q = quantize_parts(x, blocking, format, seed, implementation, interpret)
        on = blocking.joined_on
        q = moved(q, lambda x: lax.all_to_all(x, axis_name, on, on, tiled=True), blocking)
        # XLA fuses plain dequantization into the sum, so `auto` has no use for a kernel here.
        terms = dequantize(
            dataclasses.replace(q, dtype=_sum_dtype(x)),
            implementation="reference" if implementation == "auto" else implementation,
            interpret=interpret,
        )
        return terms.reshape(*part[:axis], devices, *part[axis:]).sum(axis)

    def backward(_: None, gradient: jax.Array) -> tuple[jax.Array, None]:
        return lax.all_gather(gradient.astype(dtype), axis_name, axis=axis, tiled=True), None

    scatter.defvjp(lambda x, seed: (scatter(x, seed), None), backward)
    summed = scatter(_varying(x, axis_name), seed)
    return summed if tiled else summed.squeeze(axis)


def _gather(
    q: Quantized, axis_name: AxisName, axis: int, implementation: str, interpret: Any
) -> jax.Array:
    if _dispatch.named(implementation, q.values, q.dtype, interpret) != "tpu_ring":
        gathered = q.all_gather(axis_name, axis=axis)
        return dequantize(gathered, implementation=implementation, interpret=interpret)
    from pallas_kernels import _tpu_ring

    joined, axes = gathered_blocking(q, axis_name, axis), _names(axis_name)
    blocks = _tpu_ring.gather(
        *in_groups(q), FORMATS[q.format], q.dtype, axes, joined.joined_on, interpret
    )
    return joined.from_blocks(blocks)


def _varying(x: jax.Array, axis_name: AxisName) -> jax.Array:
    """Types `x` as different on each device, as its gradient will be."""
    needed = jax.typeof(lax.axis_index(axis_name)).manual_axis_type.varying
    missing = needed - jax.typeof(x).manual_axis_type.varying
    return lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def _names(axis_name: AxisName) -> tuple[str, ...]:
    return (axis_name,) if isinstance(axis_name, str) else tuple(axis_name)


def _sum_dtype(x: jax.Array) -> Any:
    return jnp.dtype(jnp.float64 if x.dtype == jnp.float64 else jnp.float32)


def psum_scatter(x: jax.Array, axis_name: AxisName, axis: int) -> jax.Array:
    """A tiled `lax.psum_scatter` that is also right between CPU processes."""
    # Gloo's reduce-scatter can return wrong sums (jax-ml/jax#40830), and slows later transfers.
    if jax.distributed.is_initialized() and jax.default_backend() == "cpu":
        count = lax.axis_size(axis_name)
        pieces = x.reshape(*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :])
        return lax.all_to_all(pieces, axis_name, axis, axis).sum(axis)
    return lax.psum_scatter(x, axis_name, scatter_dimension=axis, tiled=True)
