"""The collectives that ZeRO places itself. All are called in Auto mode.

A *per-device* array has one more leading dimension, with an entry for each data-parallel device.
It lets a global program speak of a gathered weight, or of the unreduced gradient that one device's
rows gave.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

import pallas_kernels
from pallas_kernels._collectives import psum_scatter
from zero_jax._core.mesh import Axes, Names
from zero_jax._core.padding import pad_to, trim_to
from zero_jax._core.trees import PyTree
from zero_jax._sharding.layout import Layout
from zero_jax._sharding.transfers import Kind, Transfer, bind_transfers
from zero_jax._sharding.zeropp import EXACT, CommConfig


def per_device_shape(layout: Layout) -> tuple[int, ...]:
    return (layout.axes.size(layout.axes.data), *layout.shape)


def per_device_spec(layout: Layout) -> PartitionSpec:
    return layout.axes.spec([layout.axes.data, *layout.model])


def secondary_spec(axes: Axes) -> PartitionSpec:
    """A spec that stacks each device's own array along axis 0, for that device alone to read."""
    return axes.spec([axes.mesh.axis_names])


def gather(
    x: jax.Array, layout: Layout, *, per_device: bool = False, comm: CommConfig = EXACT
) -> jax.Array:
    """All-gathers the shards of `x`, to a replicated array or to a per-device one."""

    def local(shard: jax.Array) -> jax.Array:
        return _last_hop(shard, layout, layout.axes.order, comm, per_device)

    transfer = Transfer(
        Kind.REPLICATED if layout.dim is None else Kind.GATHER, layout, comm, per_device
    )
    fn = layout.axes.per_device(local, layout.spec, _gathered_spec(layout, per_device))
    return bind_transfers([transfer], fn, pad_to(x, layout.padded_shape))


def gather_slow(x: jax.Array, layout: Layout, comm: CommConfig) -> PyTree:
    """Gathers over the slow axes only. Returns the secondary shards as they came off the wire."""
    axes, dim, format = layout.axes, layout.dim, comm.weight_format(layout)
    assert dim is not None

    def local(shard: jax.Array) -> PyTree:
        if format:
            quantized = pallas_kernels.quantize(shard, format, implementation=comm.kernels)
            return _with_codes_as(quantized.all_gather(axes.slow, axis=dim), jnp.int8)
        return lax.all_gather(_to_wire(shard, axes), axes.slow, axis=dim, tiled=True)

    fn = axes.per_device(local, layout.spec, secondary_spec(axes))
    transfer = Transfer(Kind.GATHER_SLOW, layout, comm)
    return bind_transfers([transfer], fn, pad_to(x, layout.padded_shape))


def gather_fast(
    secondary: PyTree, layout: Layout, dtype: DTypeLike, *, per_device: bool, comm: CommConfig
) -> jax.Array:
    """Finishes the gather that `gather_slow` began on an array of `dtype`."""
    axes, format = layout.axes, comm.weight_format(layout)

    def local(shard: PyTree) -> jax.Array:
        if format == "fp8":
            shard = _with_codes_as(shard, jnp.float8_e4m3fn)
        elif format is None:
            shard = lax.bitcast_convert_type(shard, dtype)
        return _last_hop(shard, layout, axes.fast, comm, per_device)

    fn = axes.per_device(local, secondary_spec(axes), _gathered_spec(layout, per_device))
    kind = Kind.GATHER if axes.fast else Kind.REPLICATED
    transfer = Transfer(kind, layout, comm, per_device, jnp.dtype(dtype))
    return bind_transfers([transfer], fn, secondary)


def rounding_seeds(weight: jax.Array, spec: PartitionSpec, axes: Axes) -> jax.Array:
    """A checksum of each device's part of a weight.

    It seeds the rounding of the weight's gradient, which so differs in each step with no key.
    """

    def local(x: jax.Array) -> jax.Array:
        bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
        return bits.sum(dtype=jnp.uint32)[None]

    return axes.per_device(local, spec, secondary_spec(axes))(lax.stop_gradient(weight))


def reduce(
    unreduced: jax.Array,
    layout: Layout,
    dtype: DTypeLike,
    comm: CommConfig = EXACT,
    seeds: jax.Array | None = None,
) -> jax.Array:
    """Reduce-scatters a per-device gradient in `dtype`, or all-reduces it for a replicated layout.

    Quantized gradients need `rounding_seeds`, and are summed in float32.
    """
    axes, dim, format = layout.axes, layout.dim, comm.grad_format(layout)

    def local(part: jax.Array, seed: jax.Array) -> jax.Array:
        if dim is None:
            return lax.psum(part[0].astype(dtype), axes.data)
        part = part[0]
        if not layout.even:
            part = pad_to(part, _with_size(part.shape, dim, layout.padded_shape[dim]))
        if format:
            shard = _quantized_sum(part, dim, axes, format, comm.kernels, seed[0]).astype(dtype)
        else:
            shard = _reduce_scatter(part.astype(dtype), dim, axes.order, axes)
        return lax.psum(shard, axes.replica) if axes.replica else shard

    fn = axes.per_device(local, (per_device_spec(layout), secondary_spec(axes)), layout.spec)
    transfer = Transfer(Kind.REDUCE, layout, comm, dtype=jnp.dtype(dtype))
    summed = bind_transfers([transfer], fn, unreduced, seeds)
    return axes.constrain(trim_to(summed, layout.shape), layout.spec)


def reduce_implicitly(gradient: jax.Array, layout: Layout) -> jax.Array:
    """Has the partitioner reduce the gradient of a replicated weight to `layout`."""
    constrain = functools.partial(layout.axes.constrain, spec=layout.spec)
    return bind_transfers([Transfer(Kind.IMPLICIT_REDUCE, layout)], constrain, gradient)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def scatter_rows(x: jax.Array, dim: int, over: Names, axes: Axes) -> jax.Array:
    """Within `per_device`, a reduce-scatter that keeps its dtype on the wire in both passes."""
    return _reduce_scatter(x, dim, over, axes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _gather_rows(x: jax.Array, dim: int, over: Names, axes: Axes) -> jax.Array:
    return _move(lambda x: lax.all_gather(x, over, axis=dim, tiled=True), x, axes)


scatter_rows.defvjp(
    lambda *args: (scatter_rows(*args), None), lambda *args: (_gather_rows(args[-1], *args[:3]),)
)
_gather_rows.defvjp(
    lambda *args: (_gather_rows(*args), None), lambda *args: (scatter_rows(args[-1], *args[:3]),)
)


def _gathered_spec(layout: Layout, per_device: bool) -> PartitionSpec:
    return per_device_spec(layout) if per_device else layout.replicated().spec


def _with_codes_as(q: pallas_kernels.Quantized, dtype: DTypeLike) -> pallas_kernels.Quantized:
    """`remat` may round the floats that it saves by IEEE's rules, under which 448 overflows fp8."""
    return dataclasses.replace(q, values=lax.bitcast_convert_type(q.values, dtype))


def _last_hop(
    shard: Any, layout: Layout, over: Names, comm: CommConfig, per_device: bool
) -> jax.Array:
    dim, format = layout.dim, comm.weight_format(layout)
    if dim is not None:
        if format:
            shard = pallas_kernels.quantized_all_gather(
                shard, over, format, axis=dim, tiled=True, implementation=comm.kernels
            )
        elif over:
            shard = _move(
                lambda x: lax.all_gather(x, over, axis=dim, tiled=True), shard, layout.axes
            )
        if not layout.even:
            shard = lax.slice_in_dim(shard, 0, layout.shape[dim], axis=dim)
    return shard[None] if per_device else shard


def _quantized_sum(
    part: jax.Array, dim: int, axes: Axes, format: str, kernels: str, seed: jax.Array
) -> jax.Array:
    """Sums over the fast axes first, so that only that sum crosses the slow ones."""
    for over in (axes.fast, axes.slow):
        if axes.size(over) > 1:
            part = pallas_kernels.quantized_psum_scatter(
                part,
                over,
                format,
                scatter_dimension=dim,
                tiled=True,
                seed=seed,
                implementation=kernels,
            )
    return part


def _reduce_scatter(part: jax.Array, dim: int, over: Names, axes: Axes) -> jax.Array:
    if not _is_widened(part, axes):
        return psum_scatter(part, over, dim)
    # An all-to-all needs no arithmetic, so it can keep the narrow dtype on the wire.
    count = axes.size(over)
    pieces = part.reshape(
        *part.shape[:dim], count, part.shape[dim] // count, *part.shape[dim + 1 :]
    )
    pieces = _move(lambda x: lax.all_to_all(x, over, dim, dim), pieces, axes)
    return pieces.astype(jnp.promote_types(part.dtype, jnp.float32)).sum(dim).astype(part.dtype)


def _is_widened(x: jax.Array, axes: Axes) -> bool:
    """Whether the backend would send `x` in a wider dtype, as XLA does with bfloat16 on CPU."""
    return (
        axes.backend.widens_narrow_types
        and jnp.issubdtype(x.dtype, jnp.floating)
        and x.dtype.itemsize == 2
    )


def _move(collective: Callable[[jax.Array], jax.Array], x: jax.Array, axes: Axes) -> jax.Array:
    if not _is_widened(x, axes):
        return collective(x)
    return lax.bitcast_convert_type(collective(lax.bitcast_convert_type(x, jnp.uint16)), x.dtype)


def _to_wire(x: jax.Array, axes: Axes) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.uint16) if _is_widened(x, axes) else x


def _with_size(shape: tuple[int, ...], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])
