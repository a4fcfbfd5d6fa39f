"""The collectives that ZeRO places itself. All are called in Auto mode.

*Copies* of an array have one more leading dimension, with one entry for each data-parallel
device. They let a global program speak of per-device values: a gathered weight, or the part of its
gradient that one device's rows gave.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

import pallas_kernels
from zero_jax._core.mesh import Axes, Names
from zero_jax._core.padding import pad_to, trim_to
from zero_jax._core.trees import PyTree
from zero_jax._sharding.layout import Layout
from zero_jax._sharding.zeropp import EXACT, Link

# The named scopes of transfers, by which profiles show them and `_schedule` finds them.
GATHER, GATHER_SLOW, REDUCE = "zero_gather", "zero_gather_slow", "zero_reduce"
WHOLE = "zero_whole"  # In place of a gather, for a weight that is not sharded.
SUMMED = "zero_summed"  # In place of a reduction, where the partitioner sums the gradient.


def copies_shape(layout: Layout) -> tuple[int, ...]:
    return (layout.axes.size(layout.axes.data), *layout.shape)


def copies_spec(layout: Layout) -> PartitionSpec:
    return layout.axes.spec([layout.axes.data, *layout.model])


def secondary_spec(axes: Axes) -> PartitionSpec:
    """Lays each device's own array below the last one's. Only that device reads it again."""
    return axes.spec([axes.mesh.axis_names])


def gather(x: jax.Array, layout: Layout, *, copies: bool = False, link: Link = EXACT) -> jax.Array:
    """All-gathers the shards of `x` over `link`, as a whole array or as copies."""

    def local(shard: jax.Array) -> jax.Array:
        return _last_hop(shard, layout, layout.axes.order, link, copies)

    with jax.named_scope(WHOLE if layout.dim is None else GATHER):
        per_device = layout.axes.per_device(local, layout.spec, _gathered_spec(layout, copies))
        return per_device(pad_to(x, layout.padded_shape))


def gather_slow(x: jax.Array, layout: Layout, link: Link) -> PyTree:
    """Gathers over the slow axes only. Returns the secondary shards as they came off the wire."""
    axes, dim, format = layout.axes, layout.dim, link.weight_format(layout)
    assert dim is not None

    def local(shard: jax.Array) -> PyTree:
        if format:
            quantized = pallas_kernels.quantize(shard, format, implementation=link.kernels)
            return _with_codes_as(quantized.all_gather(axes.slow, axis=dim), jnp.int8)
        return lax.all_gather(_to_wire(shard, axes), axes.slow, axis=dim, tiled=True)

    with jax.named_scope(GATHER_SLOW):
        per_device = axes.per_device(local, layout.spec, secondary_spec(axes))
        return per_device(pad_to(x, layout.padded_shape))


def gather_fast(
    secondary: PyTree, layout: Layout, dtype: DTypeLike, *, copies: bool, link: Link
) -> jax.Array:
    """Finishes the gather that `gather_slow` began on an array of `dtype`."""
    axes, format = layout.axes, link.weight_format(layout)

    def local(shard: PyTree) -> jax.Array:
        if format == "fp8":
            shard = _with_codes_as(shard, jnp.float8_e4m3fn)
        elif format is None:
            shard = lax.bitcast_convert_type(shard, dtype)
        return _last_hop(shard, layout, axes.fast, link, copies)

    with jax.named_scope(GATHER):
        specs = secondary_spec(axes), _gathered_spec(layout, copies)
        return axes.per_device(local, *specs)(secondary)


def rounding_seeds(weight: jax.Array, spec: PartitionSpec, axes: Axes) -> jax.Array:
    """A checksum of each device's part of a weight.

    It seeds the rounding of the weight's gradient, which so differs in each step with no key.
    """

    def local(x: jax.Array) -> jax.Array:
        bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
        return bits.sum(dtype=jnp.uint32)[None]

    return axes.per_device(local, spec, secondary_spec(axes))(lax.stop_gradient(weight))


def reduce_copies(
    copies: jax.Array,
    layout: Layout,
    dtype: DTypeLike,
    link: Link = EXACT,
    seeds: jax.Array | None = None,
) -> jax.Array:
    """Sums copies in `dtype`: a reduce-scatter to `layout`, or an all-reduce if that is whole.

    A link that quantizes gradients needs `rounding_seeds`, and sums in float32.
    """
    axes, dim, format = layout.axes, layout.dim, link.grad_format(layout)

    def local(part: jax.Array, seed: jax.Array) -> jax.Array:
        if dim is None:
            return lax.psum(part[0].astype(dtype), axes.data)
        part = part[0]
        if not layout.even:
            part = pad_to(part, _with_size(part.shape, dim, layout.padded_shape[dim]))
        if format:
            shard = _quantized_sum(part, dim, axes, format, link.kernels, seed[0]).astype(dtype)
        else:
            shard = _reduce_scatter(part.astype(dtype), dim, axes.order, axes)
        return lax.psum(shard, axes.replica) if axes.replica else shard

    with jax.named_scope(REDUCE):
        in_specs = copies_spec(layout), secondary_spec(axes)
        summed = axes.per_device(local, in_specs, layout.spec)(copies, seeds)
        return axes.constrain(trim_to(summed, layout.shape), layout.spec)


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


def total(arrays: Sequence[jax.Array], layouts: Sequence[Layout], axes: Axes) -> jax.Array:
    """Sums every element of every array once, in float32, with one all-reduce of a scalar."""

    def local(shards: list[jax.Array]) -> jax.Array:
        result = jnp.zeros((), jnp.float32)
        for shard, layout in zip(shards, layouts, strict=True):
            used = {name for names in layout.entries for name in names}
            repeated = tuple(name for name in axes.mesh.axis_names if name not in used)
            part = jnp.sum(_runs(shard) if axes.on_cpu else shard, dtype=jnp.float32)
            result += jnp.where(lax.axis_index(repeated) == 0, part, 0) if repeated else part
        return lax.psum(result, axes.mesh.axis_names)

    padded = [pad_to(x, layout.padded_shape) for x, layout in zip(arrays, layouts, strict=True)]
    return axes.per_device(local, ([layout.spec for layout in layouts],), jax.P())(padded)


def _runs(x: jax.Array) -> jax.Array:
    """Counts booleans in short runs, since XLA's CPU backend would first store them as floats."""
    if x.dtype != bool or not x.size:
        return x
    return x.reshape(-1, math.gcd(x.size, 32)).sum(1, dtype=jnp.uint8)


def _gathered_spec(layout: Layout, copies: bool) -> PartitionSpec:
    return copies_spec(layout) if copies else layout.whole().spec


def _with_codes_as(q: pallas_kernels.Quantized, dtype: DTypeLike) -> pallas_kernels.Quantized:
    """`remat` may round the floats that it saves by IEEE's rules, under which 448 overflows fp8."""
    return dataclasses.replace(q, values=lax.bitcast_convert_type(q.values, dtype))


def _last_hop(shard: Any, layout: Layout, over: Names, link: Link, copies: bool) -> jax.Array:
    dim, format = layout.dim, link.weight_format(layout)
    if dim is not None:
        if format:
            shard = pallas_kernels.quantized_all_gather(
                shard, over, format, axis=dim, tiled=True, implementation=link.kernels
            )
        else:
            shard = _move(
                lambda x: lax.all_gather(x, over, axis=dim, tiled=True), shard, layout.axes
            )
        if not layout.even:
            shard = lax.slice_in_dim(shard, 0, layout.shape[dim], axis=dim)
    return shard[None] if copies else shard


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
    # Gloo's reduce-scatter can return wrong sums (jax-ml/jax#40830), and slows later transfers.
    if not (axes.over_gloo or _is_widened(part, axes)):
        return lax.psum_scatter(part, over, scatter_dimension=dim, tiled=True)
    # An all-to-all needs no arithmetic, so it can keep the narrow dtype on the wire.
    count = axes.size(over)
    pieces = part.reshape(
        *part.shape[:dim], count, part.shape[dim] // count, *part.shape[dim + 1 :]
    )
    pieces = _move(lambda x: lax.all_to_all(x, over, dim, dim), pieces, axes)
    return pieces.astype(jnp.promote_types(part.dtype, jnp.float32)).sum(dim).astype(part.dtype)


def _is_widened(x: jax.Array, axes: Axes) -> bool:
    """Whether the backend would send `x` in a wider dtype, as XLA does with bfloat16 on CPU."""
    return axes.on_cpu and jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize == 2


def _move(collective: Callable[[jax.Array], jax.Array], x: jax.Array, axes: Axes) -> jax.Array:
    if not _is_widened(x, axes):
        return collective(x)
    return lax.bitcast_convert_type(collective(lax.bitcast_convert_type(x, jnp.uint16)), x.dtype)


def _to_wire(x: jax.Array, axes: Axes) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.uint16) if _is_widened(x, axes) else x


def _with_size(shape: tuple[int, ...], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])
