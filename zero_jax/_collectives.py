"""The collectives that ZeRO places itself. All are called in Auto mode.

*Copies* of an array have one more leading dimension, with one entry for each data-parallel
device. They let a global program speak of per-device values: a gathered weight, or the part of its
gradient that one device's rows gave.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from zero_jax._layout import Layout
from zero_jax._mesh import Axes
from zero_jax._padding import pad_to, trim_to


def copies_shape(layout: Layout) -> tuple[int, ...]:
    return (layout.axes.size(layout.axes.data), *layout.shape)


def copies_spec(layout: Layout) -> PartitionSpec:
    return layout.axes.spec([layout.axes.data, *layout.model])


def gather(x: jax.Array, layout: Layout, *, copies: bool = False) -> jax.Array:
    """All-gathers the shards of `x` in its own dtype, as a whole array or as copies."""
    axes, dim = layout.axes, layout.dim

    def local(shard: jax.Array) -> jax.Array:
        if dim is not None:
            shard = _move(
                lambda x: lax.all_gather(x, axes.shard, axis=dim, tiled=True), shard, axes
            )
            if not layout.even:
                shard = lax.slice_in_dim(shard, 0, layout.shape[dim], axis=dim)
        return shard[None] if copies else shard

    out_spec = copies_spec(layout) if copies else layout.whole().spec
    with jax.named_scope("zero_gather"):
        return axes.per_device(local, layout.spec, out_spec)(pad_to(x, layout.padded_shape))


def reduce_copies(copies: jax.Array, layout: Layout, dtype: DTypeLike) -> jax.Array:
    """Sums copies in `dtype`: a reduce-scatter to `layout`, or an all-reduce if that is whole."""
    axes, dim = layout.axes, layout.dim

    def local(part: jax.Array) -> jax.Array:
        part = part[0].astype(dtype)
        if dim is None:
            return lax.psum(part, axes.data)
        if not layout.even:
            part = pad_to(part, _with_size(part.shape, dim, layout.padded_shape[dim]))
        shard = _reduce_scatter(part, dim, axes)
        return lax.psum(shard, axes.replica) if axes.replica else shard

    with jax.named_scope("zero_reduce"):
        summed = axes.per_device(local, copies_spec(layout), layout.spec)(copies)
        return axes.constrain(trim_to(summed, layout.shape), layout.spec)


def total(arrays: Sequence[jax.Array], layouts: Sequence[Layout], axes: Axes) -> jax.Array:
    """Sums every element of every array once, in float32, with one all-reduce of a scalar."""

    def local(shards: list[jax.Array]) -> jax.Array:
        result = jnp.zeros((), jnp.float32)
        for shard, layout in zip(shards, layouts, strict=True):
            used = {name for names in layout.entries for name in names}
            repeated = tuple(name for name in axes.mesh.axis_names if name not in used)
            part = jnp.sum(shard, dtype=jnp.float32)
            result += jnp.where(lax.axis_index(repeated) == 0, part, 0) if repeated else part
        return lax.psum(result, axes.mesh.axis_names)

    padded = [pad_to(x, layout.padded_shape) for x, layout in zip(arrays, layouts, strict=True)]
    return axes.per_device(local, ([layout.spec for layout in layouts],), jax.P())(padded)


def _reduce_scatter(part: jax.Array, dim: int, axes: Axes) -> jax.Array:
    if not _is_widened(part, axes):
        return lax.psum_scatter(part, axes.shard, scatter_dimension=dim, tiled=True)
    # An all-to-all needs no arithmetic, so it can keep the narrow dtype on the wire.
    count = axes.size(axes.shard)
    pieces = part.reshape(
        *part.shape[:dim], count, part.shape[dim] // count, *part.shape[dim + 1 :]
    )
    pieces = _move(lambda x: lax.all_to_all(x, axes.shard, dim, dim), pieces, axes)
    return pieces.astype(jnp.float32).sum(dim).astype(part.dtype)


def _is_widened(x: jax.Array, axes: Axes) -> bool:
    """Whether the backend would send `x` in a wider dtype, as XLA does with bfloat16 on CPU."""
    return axes.on_cpu and jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize == 2


def _move(collective: Callable[[jax.Array], jax.Array], x: jax.Array, axes: Axes) -> jax.Array:
    if not _is_widened(x, axes):
        return collective(x)
    return lax.bitcast_convert_type(collective(lax.bitcast_convert_type(x, jnp.uint16)), x.dtype)


def _with_size(shape: tuple[int, ...], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])
