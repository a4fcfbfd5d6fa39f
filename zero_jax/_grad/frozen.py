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
from zero_jax._jaxpr.composite import scheduled_p
from zero_jax._jaxpr.interpret import shape_of
from zero_jax._jaxpr.subjaxprs import containing
from zero_jax._passes.gather.reads import reads_of
from zero_jax._sharding.layout import Layout, Partitioner


def _is_surely_weight(leaf: Leaf) -> bool:
    is_placed = is_stored(leaf.value) or leaf.role is Role.QUANTIZED or is_offloaded(leaf.array)
    return is_placed and leaf.role is not Role.BUFFER


def with_frozen_weights(partitioner: Partitioner, traced: Traced) -> Traced:
    """Notes in a traced call which of its other inputs are weights, and how each is laid out."""
    is_sharded = partitioner.stage == 3 and partitioner.axes.size(partitioner.axes.shard) > 1
    # A function that calls `zero.apply` itself has said which are its other weights.
    is_nested = containing(lambda eqn: eqn.primitive is scheduled_p)
    guesses = is_sharded and not (traced.program.typed or is_nested(traced.program.jaxpr.jaxpr))
    traced = traced.with_constants_lifted(_is_sharded) if guesses else traced
    closure = [Leaf(("closure", i), x, Role.PARAM) for i, x in enumerate(traced.consts)]
    groups = [closure, traced.call.weights.leaves, *(x.leaves for x in traced.call.arguments)]
    leaves = [leaf for group in groups for leaf in group]
    first, end = len(closure), len(closure) + len(groups[1])
    found = {i for i in range(end, len(leaves)) if _is_surely_weight(leaves[i])}
    if guesses:
        found |= _by_use(traced, leaves, [g for g, group in enumerate(groups) for _ in group])
    layouts = {i: _layout(partitioner, leaves[i], groups[1]) for i in sorted(found)}
    changed = {first + i for i in traced.program.replaces.values()}
    invars = traced.program.jaxpr.jaxpr.invars
    frozen = {
        i: (leaves[i], layout)
        for i, layout in layouts.items()
        if layout.dim is not None or _is_surely_weight(leaves[i])
        if i not in changed and shape_of(invars[i]) == layout.shape
    }
    return dataclasses.replace(traced, frozen=frozen)


def _by_use(traced: Traced, leaves: Sequence[Leaf], groups: Sequence[int]) -> set[int]:
    """Takes for data whatever is in doubt. `groups` is 0 for the closure, 1 for the params, etc."""
    params = {i for i, group in enumerate(groups) if group == 1}
    able = {i for i, x in enumerate(leaves) if i not in params and _may_be_weight(x)}
    weights = {i for i in able if isinstance(leaves[i].box, nnx.Param) or leaves[i].encoding}
    others = {i for i, x in enumerate(leaves) if x.shape and i not in params | weights}
    followed = {i for i in others if len(leaves[i].shape) > 1 or i not in able}
    if len(followed) < 2 or not followed & able:
        return weights
    reads = reads_of(traced.program.jaxpr, params, followed)
    pairs = [(x.eqn, x.operands[i], x.operands[1 - i]) for x in reads for i in _weight_sides(x.eqn)]
    # The batch is what brings its rows to a param.
    data = {i for _, own, other in pairs if own.made_of & params for i in other.rows}
    sizes, batches = {leaves[i].shape[0] for i in data}, {groups[i] for i in data} - {0}
    with_rows = {i for i in followed if leaves[i].shape[0] in sizes}
    data |= {i for i in with_rows if groups[i] in batches}
    for eqn, own, other in pairs:
        if other.rows & with_rows and not own.rows & with_rows and not _is_batched(eqn):
            weights |= own.made_of & followed & able - data
    # The rest of a model: its vectors, and its matrices that happen to have as many rows.
    models, shapes = {groups[i] for i in weights}, {leaves[i].shape for i in params}
    return weights | {
        i
        for i in able - data
        if groups[i] in models
        if leaves[i].shape in shapes or (groups[i] and groups[i] not in batches)
    }


def _weight_sides(eqn: JaxprEqn) -> tuple[int, ...]:
    if eqn.primitive is lax.dot_general_p:
        return 0, 1
    return (0,) if eqn.primitive is lax.gather_p else (1,)


def _is_batched(eqn: JaxprEqn) -> bool:
    """As attention to a cache is, and a lookup in each example's own array."""
    numbers = eqn.params.get("dimension_numbers")
    if eqn.primitive is lax.dot_general_p:
        return bool(eqn.params["dimension_numbers"][1][0])
    return bool(getattr(numbers, "operand_batching_dims", ()))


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
