"""Gradient accumulation as a scan over micro-batches."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from zero_jax._batches import batch_entries, check_batch_divides
from zero_jax._collectives import reduce_copies
from zero_jax._execution import Execution
from zero_jax._gather import Reader, Storage, seeds_for
from zero_jax._keys import find_keys, fold_in
from zero_jax._mesh import Axes
from zero_jax._tracing import Call
from zero_jax._trees import PyTree, is_inexact, is_key, is_variable


@dataclasses.dataclass(frozen=True)
class Split:
    """How a call's batch divides.

    Attributes:
      count: The number of micro-batches.
      shapes: For each input that is divided, its shape in one micro-batch.
    """

    count: int
    shapes: dict[int, tuple[int, ...]]

    @classmethod
    def of(cls, call: Call, axes: Axes, count: int) -> "Split":
        """Checks that the argument after the params divides over devices and micro-batches."""
        first = len(call.weights.leaves)
        batch = call.arguments[0].leaves if call.arguments else []
        data = [
            (i, leaf)
            for i, leaf in enumerate(call.leaves[first:], first)
            if leaf.shape and not is_key(leaf.value) and not is_variable(leaf.box)
        ]
        rows = {i: leaf for i, leaf in data if i < first + len(batch)}
        devices = axes.size(axes.splits[0])
        if count == 1:
            # Any argument may be the batch. It is an error only if none of them can be.
            if all(leaf.shape[0] % devices for _, leaf in data):
                for leaf in rows.values():
                    if len(leaf.shape) > 1:
                        check_batch_divides(leaf, axes)
            return cls(1, {})
        if not rows:
            raise ValueError(
                f"microbatches={count} needs a batch to divide, but the argument after the params "
                "has no array with rows. Call the function as fn(params, batch, *rest)."
            )
        sizes = {leaf.shape[0]: leaf.name for leaf in rows.values()}
        if len(sizes) > 1:
            raise ValueError(
                f"With microbatches={count}, every array in the batch must have the same number "
                f"of rows, got { ({name: size for size, name in sizes.items()}) }. Pass what is "
                "not divided as a further argument."
            )
        for leaf in rows.values():
            check_batch_divides(leaf, axes, microbatches=count)
        for leaf in (leaf for i, leaf in data if i not in rows and leaf.shape[0] in sizes):
            warnings.warn(
                f"An argument after the batch has shape {leaf.shape}, with as many rows as the "
                "batch, but only the batch is divided into micro-batches. If it has an entry for "
                "each example, put it in the batch: fn(params, (x, y)).",
                stacklevel=3,
            )
        return cls(count, {i: (x.shape[0] // count, *x.shape[1:]) for i, x in rows.items()})


def accumulate(
    execution: Execution,
    split: Split,
    weight: Callable[[PyTree], Any] | None,
    inputs: list[Any],
    consts: list[Any],
    chosen: Sequence[int],
) -> tuple[dict[int, Any], dict[int, jax.Array]]:
    """As `execution.backward`, for the weighted mean over micro-batches."""
    reader, program = execution.reader, execution.program
    partial = execution.partitioner.stage < 2
    storages = {i: dataclasses.replace(execution.storages[i], partial=partial) for i in chosen}
    batches = {i: _divide(execution, inputs[i], split.count) for i in split.shapes}
    replaces = program.replaces
    const_keys, keys = find_keys(program, split.shapes)

    def step(carry: Any, xs: Any) -> tuple[Any, dict[int, Any]]:
        (loss, sums, state), (index, share, batch) = carry, xs
        fresh = {i: fold_in(inputs[i], index) for i in keys}
        args = [(batch | state | fresh).get(i, x) for i, x in enumerate(inputs)]
        closure = [fold_in(c, index) if i in const_keys else c for i, c in enumerate(consts)]
        outputs, grads = execution.backward(
            args, closure, chosen, scale=share, partial=partial, varying=list(batch)
        )
        # A micro-batch of padding alone has the loss 0/0, and multiplying by zero keeps a NaN.
        counts = share != 0
        loss += jnp.where(counts, share * outputs.pop(0).astype(loss.dtype), 0)
        sums = {i: sums[i] + jnp.where(counts, grads[i], 0) for i in chosen}
        state = {i: _next_state(outputs.pop(o), state[i], counts) for o, i in replaces.items()}
        return (loss, sums, state), outputs

    loss_dtype = program.result.leaves[0].value.dtype
    sum_dtype = jnp.float64 if loss_dtype == jnp.float64 else jnp.float32
    shares = _shares(execution, split, weight, inputs, batches).astype(sum_dtype)
    init = (
        jnp.zeros((), sum_dtype),
        {i: reader.blank_handle(storage) for i, storage in storages.items()},
        {i: inputs[i] for i in replaces.values()},
    )
    (loss, grads, state), stacked = lax.scan(step, init, (jnp.arange(split.count), shares, batches))
    if partial:
        grads = {i: _summed(reader, storages[i], inputs[i], grads[i]) for i in grads}
    return {0: loss.astype(loss_dtype)} | stacked | {
        o: state[i] for o, i in replaces.items()
    }, grads


def _summed(reader: Reader, storage: Storage, weight: jax.Array, copies: jax.Array) -> jax.Array:
    def reduce(weight: jax.Array, copies: jax.Array) -> list[jax.Array]:
        seeds = seeds_for(storage, weight)
        return [reduce_copies(copies, storage.layout, copies.dtype, storage.link, seeds)]

    return reader.in_auto_mode(reduce, [weight, copies], [storage.layout.spec])[0]


def _divide(execution: Execution, x: jax.Array, count: int) -> jax.Array:
    """Stacks micro-batches, each made of the next few rows of every device, so nothing moves."""
    reader, axes = execution.reader, execution.reader.axes
    entries = batch_entries(x.ndim, axes)

    def stack(x: jax.Array) -> list[jax.Array]:
        by_device = x.reshape(axes.size(entries[0]), count, -1, *x.shape[1:]).swapaxes(0, 1)
        stacked = by_device.reshape(count, -1, *x.shape[1:])
        return [axes.constrain(stacked, axes.spec([(), *entries]))]

    return reader.in_auto_mode(stack, [x], [jax.P(None, *jax.typeof(x).sharding.spec)])[0]


def _shares(
    execution: Execution,
    split: Split,
    weight: Callable[[PyTree], Any] | None,
    inputs: list[Any],
    batches: dict[int, jax.Array],
) -> jax.Array:
    """Each micro-batch's share of the mean. They are known up front, for one small all-reduce."""
    if weight is None:
        return jnp.ones(split.count) / split.count
    call = execution.program.call
    batch = call.arguments[0]

    def weigh(rows: dict[int, jax.Array]) -> jax.Array:
        positions = range(len(call.weights.leaves), len(call.weights.leaves) + len(batch.leaves))
        result = jnp.asarray(
            weight(batch.rebuild([rows.get(i, inputs[i]) for i in positions])), float
        )
        if result.shape != ():
            raise TypeError(
                f"weight must return one number for a micro-batch, got shape {result.shape}. "
                "Sum it, as in `lambda b: b['mask'].sum()`."
            )
        return result

    weights = jax.vmap(weigh)(batches)
    return jnp.where(weights == 0, 0, weights / weights.sum())


def _next_state(new: jax.Array, old: jax.Array, counts: jax.Array) -> jax.Array:
    """Statistics ignore a micro-batch that does not count. Random streams always advance."""
    return jnp.where(counts, new.astype(old.dtype), old) if is_inexact(old) else new
