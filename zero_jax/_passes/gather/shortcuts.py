"""Two uses that do better than a gather of the weight and a reduce-scatter of its gradient."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from zero_jax._passes.gather.lazy import cast, is_lazy
from zero_jax._passes.gather.reader import Reader
from zero_jax._passes.gather.specs import Use
from zero_jax._passes.gather.vjp import Form
from zero_jax._sharding.collectives import scatter_rows

Shortcut = Callable[[Reader, Use, Sequence[Any]], jax.Array]

_FLOATS = (jnp.bfloat16, jnp.float16, jnp.float32)


def shortcut_for(reader: Reader, use: Use, operands: Sequence[Any]) -> Shortcut | None:
    """Both need one evenly sharded weight that meets an array of rows, on a mesh for ZeRO alone."""
    axes, weights = reader.axes, [x for x in operands if is_lazy(x)]
    storage = weights[0].step.storage if len(weights) == 1 and len(operands) == 2 else None
    if storage is None or storage.layout.dim is None or not storage.layout.even:
        return None
    cuts = {is_lazy(x): sum(c.entries, ()) for x, c in zip(operands, use.operands, strict=True)}
    if cuts[True] or not axes.size(cuts[False]) == axes.size(axes.shard) == axes.mesh.size:
        return None
    if storage.partial:
        return None
    link, layout = storage.link, storage.layout
    dtype, wide = weights[0].step.dtype, reader.reduce_dtype
    if use.op.primitive.name == "dot_general" and axes.on_tpu and not link.grad_format(layout):
        # At the default precision, a TPU multiplies float32 operands as bfloat16.
        free = (dtype, wide) == (jnp.bfloat16, jnp.float32) and not dict(use.op.params)["precision"]
        return _global_product if dtype == wide or free else None
    is_stored = storage.value_layout.dim == 0 and storage.secondary is None
    if is_stored and is_lazy(operands[0]) and dtype in _FLOATS:
        # Rows travel exactly, so it takes fewer of them to beat a quantized table.
        share = 8 if link.weight_format(layout) or link.grad_format(layout) else 2
        return _lookup_in_shards if _takes_few_rows(use, share) else None
    return None


def _global_product(reader: Reader, use: Use, operands: Sequence[Any]) -> jax.Array:
    """Runs a product on the whole batch, and leaves its gradient's sum to the partitioner.

    A TPU waits for a reduce-scatter. Given this product, its compiler instead passes partial sums
    around a ring, each while it multiplies the next.
    """
    axes, wide = reader.axes, reader.reduce_dtype
    pairs = list(zip(operands, use.operands, strict=True))
    types = [jax.ShapeDtypeStruct(c.shape, (x.step if is_lazy(x) else x).dtype) for x, c in pairs]
    dtype = jax.eval_shape(lambda *xs: use.op(*xs), *types)[0].dtype
    operands = [
        cast(x, wide) or x if is_lazy(x) else axes.constrain(x, axes.spec(c.entries))
        for x, c in pairs
    ]
    product = use.op.updated(preferred_element_type=jnp.promote_types(dtype, wide))
    (result,) = product(*reader.evaluate(operands, Form.WHOLE))
    return axes.constrain(result, axes.spec(use.result.entries)).astype(dtype)


def _takes_few_rows(use: Use, share: int) -> bool:
    """Whether a use is an embedding with `share` rows or more for each token of the batch."""
    if use.op.primitive.name != "gather":
        return False
    params, (table, indices) = dict(use.op.params), use.operands
    rank = len(indices.shape) - 1
    offsets = tuple(range(rank, rank + len(table.shape) - 1))
    return (
        params["dimension_numbers"] == lax.GatherDimensionNumbers(offsets, (0,), (0,))
        and tuple(params["slice_sizes"]) == (1, *table.shape[1:])
        and not any(map(jax.export.is_symbolic_dim, indices.shape))
        and share * math.prod(indices.shape) <= table.shape[0]
    )


def _lookup_in_shards(reader: Reader, use: Use, operands: Sequence[Any]) -> jax.Array:
    """Each device looks the whole batch up in its shard, so that rows travel and not the table."""
    axes, (table, indices), params = reader.axes, operands, dict(use.op.params)
    dtype, size = table.step.dtype, table.step.shape[0]
    cuts = [(dim, names) for dim, names in enumerate(use.operands[1].entries) if names]

    def local(shard: jax.Array, own: jax.Array) -> jax.Array:
        limit = min(size - 1, jnp.iinfo(own.dtype).max)
        rows = jnp.clip(own, 0, limit).astype(int)
        within = jnp.expand_dims(
            own == rows.astype(own.dtype), range(own.ndim, len(use.result.shape))
        )
        for dim, names in cuts:
            rows = lax.all_gather(rows, names, axis=dim, tiled=True)
        rows -= lax.axis_index(axes.order) * len(shard)
        found = shard.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        for dim, names in cuts:  # All terms but one are zero, so this sum is exact.
            found = scatter_rows(found.astype(dtype), dim, names, axes)
        if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            return jnp.where(within, found, params["fill_value"])
        # With no mode, JAX reads the nearest row for an index out of range, and does not train it.
        trains = params["mode"] == lax.GatherScatterMode.CLIP
        return found if trains else jnp.where(within, found, lax.stop_gradient(found))

    wide = cast(table, jnp.promote_types(dtype, reader.reduce_dtype)) or table
    in_specs = table.step.storage.layout.spec, axes.spec(use.operands[1].entries[:-1])
    per_device = axes.per_device(local, in_specs, axes.spec(use.result.entries))
    return per_device(*reader.evaluate([wide], Form.SHARDS), indices[..., 0]).astype(dtype)
