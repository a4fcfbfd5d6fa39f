"""`activation_memory`: what a call may spend on temporaries, and what its weights take of that."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from zero_jax._core.chips import memory_of
from zero_jax._grad.tracing import Program
from zero_jax._grad.weight import Weight
from zero_jax._passes.activations.context import ActivationContext, WeightBytes
from zero_jax._passes.activations.facts import Facts, itemsize, sharded_as
from zero_jax._passes.gather.batch import BatchDims
from zero_jax._sharding.layout import Layout, Partitioner

# Of what the model state leaves, the rest is for the estimate's error and the allocator's gaps.
_SHARE = 0.9


class DeviceMemory(NamedTuple):
    """`"auto"`, for a device with so many bytes."""

    bytes: int


class Budget(NamedTuple):
    """The bytes that were asked for, or else those of a device, if either is known."""

    explicit: int | None = None
    device: int | None = None
    is_strict: bool = False

    @classmethod
    def of(cls, option: Any, mesh: Mesh) -> "Budget | None":
        if isinstance(option, DeviceMemory):
            return cls(device=option.bytes)
        if option == "auto":
            return cls(device=memory_of(mesh))
        return None if option is None else cls(explicit=option, is_strict=True)

    @property
    def has_limit(self) -> bool:
        return self != Budget()


def activation_context(
    budget: Budget,
    partitioner: Partitioner,
    program: Program,
    weights: Sequence[Weight],
    batch_dims: Sequence[BatchDims],
    reduce_dtype: np.dtype,
    chosen: Sequence[int],
    repeats: int,
    unreduced: bool,
) -> ActivationContext:
    """Describes a call that differentiates the weights `chosen`, in `repeats` micro-batches."""
    axes, first, types = partitioner.axes, program.n_consts, program.jaxpr.in_avals
    facts = [
        Facts(
            tuple((name, dim) for split, dim in dims.items() for name in axes.splits[split]),
            frozenset([dims[1]] if 1 in dims else []),
            is_data=True,
        )
        for dims in batch_dims
    ]
    sizes, trained, changed = {}, set(chosen), set(program.replaces.values())
    for i, weight in enumerate(weights):
        storage, whole = weight.storage, weight.gradient.replicated()
        if weight.is_buffer:
            continue
        facts[first + i] = Facts(
            sharded_as(whole.spec), weights=frozenset([first + i]), varies=i in trained
        )
        is_sharded = storage.value_layout.dim is not None
        # Gathered whole, a quantized stack would be rounded in other blocks.
        may_keep = is_sharded and not (
            weight.stored.is_offloaded or storage.comm.weights or i in changed
        )
        sizes[first + i] = WeightBytes(
            is_sharded or weight.stored.is_offloaded,
            _count(whole if unreduced else weight.gradient)
            * reduce_dtype.itemsize
            * (i in trained),
            _count(whole) * storage.wire.itemsize * may_keep,
        )
    limit = budget.explicit
    if budget.device is not None:
        others = [*range(first), *range(first + len(weights), len(types))]
        left = budget.device - sum(
            _bytes(types[i])
            // axes.size(tuple(dict(facts[i].sharded)))
            * (repeats if facts[i].sharded else 1)
            for i in others
        )
        left -= sum(
            _count(x.stored) * x.storage.wire.itemsize for x in weights if not x.stored.is_offloaded
        )
        state = _optimizer_bytes(partitioner, [weights[i] for i in chosen] or weights)
        # A state that cannot be there is not: the model is only served, or its optimizer is small.
        limit = max(int(_SHARE * (left - state * (state < left))), 0)
    sums = sum(x.gradient for x in sizes.values()) * (repeats > 1)
    return ActivationContext(
        axes, facts, sizes, reduce_dtype, limit, budget.is_strict, bool(chosen), sums, repeats
    )


def _optimizer_bytes(partitioner: Partitioner, weights: Sequence[Weight]) -> int:
    """Adam's two float32 moments, and a master for each narrower weight."""
    each = (
        _count(x.gradient) * (8 + 4 * (x.storage.wire.itemsize < 4))
        for x in weights
        if x.is_trainable
    )
    return 0 if partitioner.offload else sum(each)


def _count(layout: Layout) -> int:
    """The elements on one device."""
    return math.prod(layout.padded_shape) // layout.axes.size(sum(layout.entries, ()))


def _bytes(aval: Any) -> int:
    return math.prod(getattr(aval, "shape", ())) * itemsize(aval)
