"""One use of a weight: gather it, run its consumer on each device's rows, reduce its gradient."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from zero_jax._core.mesh import Axes, Names
from zero_jax._jaxpr.dimensions import RAGGED_BLOCKS, RAGGED_ROWS, dimension_map, divisible_dims
from zero_jax._jaxpr.interpret import Op, shape_of
from zero_jax._passes.gather.batch import BatchDims
from zero_jax._passes.gather.lazy import Lazy, LazyTreeDef, is_lazy
from zero_jax._passes.gather.reader import Reader
from zero_jax._passes.gather.shortcuts import shortcut_for
from zero_jax._passes.gather.specs import ConsumerSpec, OperandSharding
from zero_jax._passes.gather.vjp import GatherMode


def choose_dims(eqn: JaxprEqn, operands: Sequence[Any], known: BatchDims, axes: Axes) -> BatchDims:
    """Picks the output dimensions to divide an equation along: the batch, or a guess at it."""
    shape, allowed = shape_of(eqn.outvars[0]), divisible_dims(eqn)
    maps = [dimension_map(eqn, i) for i in range(len(operands))]
    in_weights = {
        d for x, targets in zip(operands, maps, strict=True) if is_lazy(x) for d in targets
    }
    guesses = sorted(allowed, key=lambda dim: dim in in_weights)
    remaining, chosen = list(shape), {}
    for split, names in enumerate(axes.splits):
        for dim in [known[split], *guesses] if known.get(split) in allowed else guesses:
            if remaining[dim] and remaining[dim] % axes.size(names) == 0:
                remaining[dim] //= axes.size(names)
                chosen[split] = dim
                break
    return chosen


def shard_by_batch(shape: tuple[int, ...], dims: BatchDims, axes: Axes) -> OperandSharding:
    """Divides an array along its batch dimensions, as far as they divide."""
    entries: list[Names] = [()] * len(shape)
    for split, dim in sorted(dims.items()):
        if shape[dim] % axes.size(entries[dim] + axes.splits[split]) == 0:
            entries[dim] += axes.splits[split]
    return OperandSharding(shape, tuple(entries))


def operand_shardings(eqn: JaxprEqn, result: OperandSharding) -> tuple[OperandSharding, ...]:
    return tuple(
        OperandSharding(
            shape_of(var),
            tuple(() if d is None else result.entries[d] for d in dimension_map(eqn, i)),
        )
        for i, var in enumerate(eqn.invars)
    )


def run(reader: Reader, consumer: ConsumerSpec, operands: Sequence[Any]) -> jax.Array:
    pairs = zip(operands, consumer.operands, strict=True)
    treedef, arrays = LazyTreeDef.of([_unbroadcast(x, c) if is_lazy(x) else x for x, c in pairs])
    return _run(reader, consumer, treedef, arrays)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(
    reader: Reader, consumer: ConsumerSpec, treedef: LazyTreeDef, arrays: list[Any]
) -> jax.Array:
    def in_auto_mode(*arrays: Any) -> list[jax.Array]:
        operands = dataclasses.replace(reader, typed=False).across_slow_axes(treedef.build(arrays))
        return consumer.lifetime.call(lambda *xs: [_consume(reader, consumer, *xs)], operands)

    return reader.in_auto_mode(in_auto_mode, arrays, [consumer.result_type])[0]


def _consume(reader: Reader, consumer: ConsumerSpec, *operands: Any) -> jax.Array:
    axes = reader.axes
    # XLA fails on a `shard_map` whose operands are all empty, as one in the derivative would be.
    is_empty = any(0 in x.shape for x in (*consumer.operands, consumer.result))
    if is_empty or not any(consumer.result.entries):
        return _call(consumer.op, reader.evaluate(operands, GatherMode.REPLICATED))
    if shortcut := shortcut_for(reader, consumer, operands):
        return shortcut(reader, consumer, operands)
    weights = [is_lazy(x) for x in operands]

    def local(*parts: jax.Array) -> jax.Array:
        triples = zip(parts, consumer.operands, weights, strict=True)
        return _call(
            consumer.op, [_own_part(x[0], c, axes) if lazy else x for x, c, lazy in triples]
        )

    in_specs = tuple(
        axes.spec([axes.data] if lazy else c.entries)
        for c, lazy in zip(consumer.operands, weights, strict=True)
    )
    per_device = axes.per_data_device(local, in_specs, axes.spec(consumer.result.entries))
    return per_device(*reader.evaluate(operands, GatherMode.PER_DEVICE))


def _call(op: Op, operands: Sequence[Any]) -> jax.Array:
    """Compilers have their kernels for a `ragged_dot` of one block."""
    if (
        dict(op.params).get("ragged_dot_dimension_numbers") == RAGGED_BLOCKS
        and len(operands[0]) == 1
    ):
        (rows,), weights, (sizes,) = operands
        return op.updated(ragged_dot_dimension_numbers=RAGGED_ROWS)(rows, weights, sizes)[0][None]
    return op(*operands)[0]


def _unbroadcast(node: Lazy, sharding: OperandSharding) -> Lazy:
    """Undoes a broadcast over the batch, so that no device builds other devices' rows."""
    op = node.op
    if op.storage or op.call is None or op.call.primitive is not lax.broadcast_in_dim_p:
        return node
    source = node.operands[0].op.shape
    kept = dict(zip(dict(op.call.params)["broadcast_dimensions"], source, strict=True))
    shape = tuple(
        kept.get(dim, 1) if names else size
        for dim, (size, names) in enumerate(zip(*sharding, strict=True))
    )
    return Lazy(op._replace(shape=shape, call=op.call.updated(shape=shape)), node.operands)


def _own_part(weight: jax.Array, sharding: OperandSharding, axes: Axes) -> jax.Array:
    """This device's slice of a weight that has a dimension in common with the batch."""
    shape = [size // axes.size(names) for size, names in zip(*sharding, strict=True)]
    for dim, size in enumerate(shape):
        if weight.shape[dim] > size:
            start = lax.axis_index(sharding.entries[dim]) * size
            weight = lax.dynamic_slice_in_dim(weight, start, size, axis=dim)
    return jnp.broadcast_to(weight, shape)
