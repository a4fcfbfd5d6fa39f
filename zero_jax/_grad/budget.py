"""`activation_memory`: what a call may spend on temporaries, and what its weights take of that."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from zero_jax._core.chips import memory_of
from zero_jax._core.mesh import Axes
from zero_jax._grad.tracing import Program
from zero_jax._grad.weight import Weight
from zero_jax._passes.activations.context import ActivationContext, WeightBytes
from zero_jax._passes.activations.facts import Facts, elements, itemsize, sharded_as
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
    weights: Mapping[int, Weight],
    batch_dims: Sequence[BatchDims],
    reduce_dtype: np.dtype,
    chosen: Sequence[int],
    repeats: int,
    unreduced: bool,
    stores: bool,
    reread: Collection[int],
) -> ActivationContext:
    """Describes a call that differentiates the weights `chosen`, in `repeats` micro-batches.

    With `stores`, gradients leave the device as they appear. Weights go by their position.
    """
    axes, first = partitioner.axes, program.n_consts
    facts = [_data_facts(axes, dims) for dims in batch_dims]
    limit, is_sure = budget.explicit, True
    if budget.device is not None:
        left = budget.device - _argument_bytes(axes, program, weights, facts, repeats)
        trained = [weights[i] for i in chosen] or [x for x in weights.values() if not x.is_frozen]
        state = _optimizer_bytes(partitioner, trained)
        # A state that cannot be there is not: the model is only served, or its optimizer is small.
        is_sure = state < left
        limit = max(int(_SHARE * (left - state * is_sure)), 0)
    sizes, changed, ahead = {}, {first + i for i in program.replaces.values()}, 0
    # An embedding and a head. Any other matrix is gone before the next but one.
    matrices = (i for i in chosen if len(weights[i].gradient.shape) <= 2)
    largest = sorted(matrices, key=lambda i: _count(weights[i].gradient))[-2:]
    for i, weight in weights.items():
        if weight.is_buffer:
            continue
        storage, whole, varies = weight.storage, weight.gradient.replicated(), i in chosen
        facts[i] = Facts(sharded_as(whole.spec), weights=frozenset([i]), varies=varies)
        is_sharded, is_offloaded = storage.value_layout.dim is not None, weight.stored.is_offloaded
        # Gathered whole, a quantized stack would be rounded in other blocks.
        may_keep = i in reread or (is_sure and is_sharded and not is_offloaded)
        may_keep &= not (storage.comm.weights or i in changed)
        gradient = _count(whole if unreduced else weight.gradient) * reduce_dtype.itemsize
        layers = whole.shape[0] if len(whole.shape) > 2 else 0
        if stores and i not in largest:
            gradient = gradient // layers if layers else 0
        if is_offloaded and layers:
            ahead += _count(weight.stored) * storage.wire.itemsize // layers
        is_copied = is_sharded or is_offloaded or storage.wire == np.uint8  # Codes are decoded.
        kept = _count(whole) * storage.wire.itemsize
        is_plain = not (is_offloaded or stores or storage.wire == np.uint8)
        regroups = is_plain and weight.gradient.dim != 0
        sizes[i] = WeightBytes(is_copied, gradient * varies, kept * may_keep, i in reread, regroups)
    sums = sum(x.gradient for x in sizes.values()) * (repeats > 1)
    return ActivationContext(
        axes,
        facts,
        sizes,
        reduce_dtype,
        limit,
        budget.is_strict,
        bool(chosen),
        sums + ahead,
        repeats,
    )


def _data_facts(axes: Axes, dims: BatchDims) -> Facts:
    sharded = tuple((name, dim) for split, dim in dims.items() for name in axes.splits[split])
    return Facts(sharded, frozenset([dims[1]] if 1 in dims else []), is_data=True)


def _argument_bytes(
    axes: Axes,
    program: Program,
    weights: Mapping[int, Weight],
    facts: Sequence[Facts],
    repeats: int,
) -> int:
    """What the params, the whole batch and the call's other arrays take of a device."""
    total = sum(
        _count(x.stored) * x.storage.wire.itemsize
        for x in weights.values()
        if not x.stored.is_offloaded
    )
    for i, (var, known) in enumerate(zip(program.jaxpr.jaxpr.invars, facts, strict=True)):
        if i not in weights:
            share = repeats / axes.size(tuple(dict(known.sharded))) if known.sharded else 1
            total += int(share * elements(var) * itemsize(var.aval))
    return total


def _optimizer_bytes(partitioner: Partitioner, weights: Sequence[Weight]) -> int:
    """Adam's two float32 moments, and a master for each narrower weight."""
    trained = [x for x in weights if x.is_trainable and not partitioner.offload]
    return sum(_count(x.gradient) * (8 + 4 * (x.storage.wire.itemsize < 4)) for x in trained)


def _count(layout: Layout) -> int:
    """The elements on one device."""
    return math.prod(layout.padded_shape) // layout.axes.size(sum(layout.entries, ()))
