"""Finds the weights that a function takes from a later argument or from its closure.

Under `jit` an array does not show how it is sharded, so they are told from data by their use. A
wrong guess costs traffic and never changes a result.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx
from jax import lax
from jax.extend.core import JaxprEqn

from zero_jax._core.memory import Tier, is_offloaded
from zero_jax._core.mesh import as_names
from zero_jax._core.stored import is_stored
from zero_jax._core.trees import Leaf, Role, is_inexact
from zero_jax._grad.tracing import Traced
from zero_jax._jaxpr.interpret import shape_of
from zero_jax._passes.gather.reads import Origin, Read, reads_of
from zero_jax._sharding.layout import Layout, Partitioner


def is_surely_weight(leaf: Leaf) -> bool:
    is_placed = is_stored(leaf.value) or leaf.role is Role.QUANTIZED or is_offloaded(leaf.array)
    return is_placed and leaf.role is not Role.BUFFER


def with_frozen_weights(partitioner: Partitioner, traced: Traced) -> Traced:
    """Notes in a traced call which of its other inputs are weights, and how each is laid out."""
    is_sharded = partitioner.stage == 3 and partitioner.axes.size(partitioner.axes.shard) > 1
    guesses = is_sharded and not traced.program.typed
    traced = traced.with_constants_lifted(_is_sharded) if guesses else traced
    closure = [Leaf(("closure", i), x, Role.PARAM) for i, x in enumerate(traced.consts)]
    groups = [closure, traced.call.weights.leaves, *(x.leaves for x in traced.call.arguments)]
    leaves = [leaf for group in groups for leaf in group]
    first, end = len(closure), len(closure) + len(groups[1])
    found = {i for i in range(end, len(leaves)) if is_surely_weight(leaves[i])}
    if guesses:
        found |= _by_use(traced, leaves, [g for g, group in enumerate(groups) for _ in group])
    layouts = {i: _layout(partitioner, leaves[i], groups[1]) for i in sorted(found)}
    changed = {first + i for i in traced.program.replaces.values()}
    invars = traced.program.jaxpr.jaxpr.invars
    frozen = {
        i: (leaves[i], layout)
        for i, layout in layouts.items()
        if layout.dim is not None or is_surely_weight(leaves[i])
        if i not in changed and shape_of(invars[i]) == layout.shape
    }
    return dataclasses.replace(traced, frozen=frozen)


def _by_use(traced: Traced, leaves: Sequence[Leaf], groups: Sequence[int]) -> set[int]:
    """`groups` has 0 for each leaf of the closure, 1 for the params, and so on."""
    params = {i for i, group in enumerate(groups) if group == 1}
    able = {i for i, x in enumerate(leaves) if i not in params and _may_be_weight(x)}
    if not any(len(leaves[i].shape) > 1 for i in able):
        return set()
    reads = reads_of(traced.program.jaxpr, params)
    certain = {i for i, x in enumerate(leaves) if isinstance(x.box, nnx.Param) or x.encoding}
    data = set().union(*(_data_of(read, params) for read in reads)) - certain - params
    for read in reads:  # What is left is the first layer of a model that only has frozen weights.
        sides = [x for x in read.operands if x and not x & (params | data)]
        if len(sides) == 2:
            data |= min(sides, key=lambda x: (bool(x & certain), min(groups[i] or 9 for i in x)))
    data = {i for i in data if len(leaves[i].shape) > 1 or not is_inexact(leaves[i].array)}
    rows = {leaves[i].shape[:1] for i in data}
    batches = {groups[i] for i in data} - {0}
    shapes = {leaves[i].shape for i in params}
    weights = certain & able
    for eqn, operands, _ in reads:
        for position, origin in enumerate(operands):
            for i in (origin or frozenset()) & able - data:
                # With a row for each example, it may be the edges of a graph, or cached keys.
                is_data = leaves[i].shape[:1] in rows and leaves[i].shape not in shapes
                is_data &= groups[i] in batches or _may_take_data(eqn, position)
                if len(leaves[i].shape) > 1 and not is_data:
                    weights.add(i)
    models = {groups[i] for i in weights}
    return weights | {
        i
        for i in able - data
        if groups[i] in models
        if leaves[i].shape in shapes or (groups[i] and groups[i] not in batches)
    }


def _data_of(read: Read, params: set[int]) -> frozenset[int]:
    """The inputs that meet a weight, as indices, as an image or as the other factor."""
    (left, right), none = read.operands, frozenset[int]()

    def is_param(origin: Origin) -> bool:
        return bool(origin) and origin <= params  # type: ignore[operator]

    if read.eqn.primitive is lax.gather_p:
        return right or none
    if read.eqn.primitive is not lax.dot_general_p or is_param(right):
        return left or none
    return right or none if is_param(left) else none


def _may_take_data(eqn: JaxprEqn, position: int) -> bool:
    is_dot = eqn.primitive is lax.dot_general_p
    return is_dot and (position == 0 or bool(eqn.params["dimension_numbers"][1][0]))


def _may_be_weight(leaf: Leaf) -> bool:
    return leaf.role is not Role.BUFFER and bool(leaf.shape) and is_inexact(leaf.array)


def _layout(partitioner: Partitioner, leaf: Leaf, params: Sequence[Leaf]) -> Layout:
    """As the array shows, or else as `zero.shard` would lay out the param that is most like it."""

    def likeness(param: Leaf) -> int:
        pairs = zip(reversed(param.path), reversed(leaf.path), strict=False)
        return next((i for i, (a, b) in enumerate(pairs) if a != b), len(param.path))

    alike = [x for x in params if x.shape == leaf.shape and x.encoding == leaf.encoding]
    if param := max(alike, key=likeness, default=None):
        layout = partitioner.stored(dataclasses.replace(param, value=leaf.value))
    else:  # The user's rules may know only the paths of the params.
        layout = dataclasses.replace(partitioner, model_specs=None, shard_dims=None).stored(leaf)
    if sharding := _sharding(leaf.array):
        shard = set(partitioner.axes.shard)
        dims = (dim for dim, entry in enumerate(sharding.spec) if shard & set(as_names(entry)))
        layout = dataclasses.replace(layout, dim=next(dims, None))
    elif not isinstance(leaf.array, jax.core.Tracer):
        layout = layout.replicated()
    return dataclasses.replace(layout, tier=Tier.HOST if is_offloaded(leaf.array) else Tier.DEVICE)


def _sharding(x: Any) -> jax.NamedSharding | None:
    is_concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    return x.sharding if is_concrete and isinstance(x.sharding, jax.NamedSharding) else None


def _is_sharded(x: Any) -> bool:
    return _sharding(x) is not None and not x.is_fully_replicated
