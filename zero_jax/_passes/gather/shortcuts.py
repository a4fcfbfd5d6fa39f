"""Two uses that do better than a gather of the weight and a reduce-scatter of its gradient."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from zero_jax._passes.gather.lazy import cast, is_lazy
from zero_jax._passes.gather.reader import Reader
from zero_jax._passes.gather.specs import ConsumerSpec
from zero_jax._passes.gather.vjp import GatherMode
from zero_jax._sharding.collectives import scatter_rows

Shortcut = Callable[[Reader, ConsumerSpec, Sequence[Any]], jax.Array]

_FLOATS = (jnp.bfloat16, jnp.float16, jnp.float32)


def shortcut_for(
    reader: Reader, consumer: ConsumerSpec, operands: Sequence[Any]
) -> Shortcut | None:
    """Both need one evenly sharded weight that meets an array of rows, on a mesh for ZeRO alone."""
    axes, weights = reader.axes, [x for x in operands if is_lazy(x)]
    storage = weights[0].op.storage if len(weights) == 1 and len(operands) == 2 else None
    if storage is None or storage.layout.dim is None or not storage.layout.even:
        return None
    splits = {
        is_lazy(x): sum(c.entries, ()) for x, c in zip(operands, consumer.operands, strict=True)
    }
    if splits[True] or not axes.size(splits[False]) == axes.size(axes.shard) == axes.mesh.size:
        return None
    if storage.unreduced:
        return None
    comm, layout = storage.comm, storage.layout
    dtype, wide = weights[0].op.dtype, reader.reduce_dtype
    is_matmul = consumer.op.primitive is lax.dot_general_p
    if is_matmul and axes.backend.overlaps_matmul_reductions and not comm.grad_format(layout):
        # At the default precision, a TPU multiplies float32 operands as bfloat16.
        free = (dtype, wide) == (jnp.bfloat16, jnp.float32) and not dict(consumer.op.params)[
            "precision"
        ]
        return _global_matmul if dtype == wide or free else None
    is_by_rows = storage.value_layout.dim == 0 and storage.secondary is None
    if is_by_rows and is_lazy(operands[0]) and dtype in _FLOATS:
        # Rows travel exactly, so it takes fewer of them to beat a quantized table.
        share = 8 if comm.weight_format(layout) or comm.grad_format(layout) else 2
        return _lookup_in_shards if _takes_few_rows(consumer, share) else None
    return None


def _global_matmul(reader: Reader, consumer: ConsumerSpec, operands: Sequence[Any]) -> jax.Array:
    """Runs a matmul on the whole batch, and leaves its gradient's reduction to the partitioner."""
    axes, wide = reader.axes, reader.reduce_dtype
    pairs = list(zip(operands, consumer.operands, strict=True))
    types = [jax.ShapeDtypeStruct(c.shape, (x.op if is_lazy(x) else x).dtype) for x, c in pairs]
    dtype = jax.eval_shape(lambda *xs: consumer.op(*xs), *types)[0].dtype
    operands = [
        cast(x, wide) or x if is_lazy(x) else axes.constrain(x, axes.spec(c.entries))
        for x, c in pairs
    ]
    matmul = consumer.op.updated(preferred_element_type=jnp.promote_types(dtype, wide))
    (result,) = matmul(*reader.evaluate(operands, GatherMode.REPLICATED))
    return axes.constrain(result, axes.spec(consumer.result.entries)).astype(dtype)


def _takes_few_rows(consumer: ConsumerSpec, share: int) -> bool:
    """Whether a use is an embedding with `share` rows or more for each token of the batch."""
    if consumer.op.primitive is not lax.gather_p:
        return False
    params, (table, indices) = dict(consumer.op.params), consumer.operands
    rank = len(indices.shape) - 1
    offsets = tuple(range(rank, rank + len(table.shape) - 1))
    return (
        params["dimension_numbers"] == lax.GatherDimensionNumbers(offsets, (0,), (0,))
        and tuple(params["slice_sizes"]) == (1, *table.shape[1:])
        and not any(map(jax.export.is_symbolic_dim, indices.shape))
        and share * math.prod(indices.shape) <= table.shape[0]
    )


def _lookup_in_shards(reader: Reader, consumer: ConsumerSpec, operands: Sequence[Any]) -> jax.Array:
    """Each device looks the whole batch up in its shard, so that rows travel and not the table."""
    axes, (table, indices), params = reader.axes, operands, dict(consumer.op.params)
    dtype, size = table.op.dtype, table.op.shape[0]
    splits = [(dim, names) for dim, names in enumerate(consumer.operands[1].entries) if names]

    def local(shard: jax.Array, own: jax.Array) -> jax.Array:
        limit = min(size - 1, jnp.iinfo(own.dtype).max)
        rows = jnp.clip(own, 0, limit).astype(int)
        within = jnp.expand_dims(
            own == rows.astype(own.dtype), range(own.ndim, len(consumer.result.shape))
        )
        for dim, names in splits:
            rows = lax.all_gather(rows, names, axis=dim, tiled=True)
        rows -= lax.axis_index(axes.order) * len(shard)
        found = shard.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        for dim, names in splits:  # All terms but one are zero, so this sum is exact.
            found = scatter_rows(found.astype(dtype), dim, names, axes)
        if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            return jnp.where(within, found, params["fill_value"])
        # With no mode, JAX reads the nearest row for an index out of range, and does not train it.
        trains = params["mode"] == lax.GatherScatterMode.CLIP
        return found if trains else jnp.where(within, found, lax.stop_gradient(found))

    wide = cast(table, jnp.promote_types(dtype, reader.reduce_dtype)) or table
    in_specs = table.op.storage.layout.spec, axes.spec(consumer.operands[1].entries[:-1])
    per_device = axes.per_device(local, in_specs, axes.spec(consumer.result.entries))
    return per_device(*reader.evaluate([wide], GatherMode.SHARDED), indices[..., 0]).astype(dtype)
