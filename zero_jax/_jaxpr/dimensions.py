"""Where each dimension of an operand ends up in a primitive's output.

One table serves three questions: which dimension of a value is the batch, whether an operation
can run on a weight's shards, and how to divide an operation among devices. A wrong or missing
answer costs traffic, never correctness.
"""

import math
from collections.abc import Sequence

from jax.extend.core import JaxprEqn

from zero_jax._jaxpr.interpret import ELEMENTWISE, shape_of

DimensionMap = list[int | None]

REDUCTIONS = frozenset(
    """argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod
    reduce_sum""".split()  # noqa: SIM905
)


def dimension_map(eqn: JaxprEqn, operand: int, output: int = 0) -> DimensionMap:
    """For each dimension of an operand, the output dimension that it becomes, if any."""
    name, params = eqn.primitive.name, eqn.params
    shape, result = shape_of(eqn.invars[operand]), shape_of(eqn.outvars[output])
    rank = len(shape)
    targets: Sequence[int | None]
    if name == "reshape":
        return _reshape(shape, result) if params["dimensions"] is None else [None] * rank
    if name == "dot_general":
        targets = _dot(eqn, operand)
    elif name == "gather":
        targets = _gather(eqn, operand)
    elif name == "conv_general_dilated":
        numbers = params["dimension_numbers"]
        has_batch = operand == 0 and params["batch_group_count"] == 1
        batch = {numbers.lhs_spec[0]: numbers.out_spec[0]} if has_batch else {}
        targets = [batch.get(dim) for dim in range(rank)]
    elif name == "broadcast_in_dim":
        targets = params["broadcast_dimensions"]
    elif name == "transpose":
        targets = [list(params["permutation"]).index(dim) for dim in range(rank)]
    elif name == "stack":
        targets = [dim + (dim >= params["axis"]) for dim in range(rank)]
    elif name == "unstack":
        targets = _without(rank, [params["axis"]])
    elif name == "squeeze":
        targets = _without(rank, params["dimensions"])
    elif name in REDUCTIONS:
        targets = _without(rank, params["axes"])
    else:
        targets = [dim if dim < len(result) else None for dim in range(rank)]
    return [
        target if target is not None and result[target] == size else None
        for target, size in zip(targets, shape, strict=True)
    ]


def divisible_dims(eqn: JaxprEqn) -> list[int]:
    """Output dimensions along which the same equation, given slices, computes a slice."""
    name, params = eqn.primitive.name, eqn.params
    dims = range(len(shape_of(eqn.outvars[0]))) if eqn.outvars else range(0)
    if name in ELEMENTWISE or name == "dot_general":
        return list(dims)
    if name == "conv_general_dilated":
        return [dim for dim in dimension_map(eqn, 0) if dim is not None]
    if name == "gather":
        return [dim for dim in dims if dim not in params["dimension_numbers"].offset_dims]
    if name in ("concatenate", "stack"):
        return [dim for dim in dims if dim != params.get("dimension", params.get("axis"))]
    return []


def _without(rank: int, removed: Sequence[int]) -> DimensionMap:
    return [None if d in removed else d - sum(r < d for r in removed) for d in range(rank)]


def _reshape(shape: Sequence[int], result: Sequence[int]) -> DimensionMap:
    """Matches dimensions that start at the same place in row-major order."""
    starts = {math.prod(result[:dim]): dim for dim, size in enumerate(result) if size > 1}
    targets = [starts.get(math.prod(shape[:d])) if n > 1 else None for d, n in enumerate(shape)]
    if tuple(shape[:1]) == tuple(result[:1]) == (1,):
        targets[0] = 0  # A batch of one row is still a batch.
    return targets


def _dot(eqn: JaxprEqn, operand: int) -> DimensionMap:
    contracted, batch = eqn.params["dimension_numbers"]
    free = [
        [d for d in range(len(shape_of(var))) if d not in contracted[i] and d not in batch[i]]
        for i, var in enumerate(eqn.invars[:2])
    ]
    first_free = len(batch[0]) + operand * len(free[0])
    targets = {dim: i for i, dim in enumerate(batch[operand])}
    targets |= {dim: first_free + i for i, dim in enumerate(free[operand])}
    return [targets.get(dim) for dim in range(len(shape_of(eqn.invars[operand])))]


def _gather(eqn: JaxprEqn, operand: int) -> DimensionMap:
    numbers = eqn.params["dimension_numbers"]
    rank = len(shape_of(eqn.outvars[0]))
    from_indices = [dim for dim in range(rank) if dim not in numbers.offset_dims]
    if operand == 1:
        return [*from_indices, None]
    dims = range(len(shape_of(eqn.invars[0])))
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    targets = dict(zip((d for d in dims if d not in dropped), numbers.offset_dims, strict=True))
    batching = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    targets |= {dim: from_indices[index_dim] for dim, index_dim in batching}
    return [targets.get(dim) for dim in dims]
