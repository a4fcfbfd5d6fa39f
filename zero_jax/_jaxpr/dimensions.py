"""Where each dimension of an operand ends up in a primitive's output.

One table serves three questions: which dimension of a value is the batch, whether an operation
can run on a weight's shards, and how to divide an operation among devices. A wrong or missing
answer costs traffic, never correctness.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from zero_jax._jaxpr.interpret import shape_of
from zero_jax._jaxpr.primitives import ELEMENTWISE, REDUCTIONS, Operation, named, operation_of

DimensionMap = list[int | None]

# `[rows, k]` by `[groups, k, n]`, and the same with a leading dimension of blocks for the rows.
RAGGED_ROWS = lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), (0,), (0,))
RAGGED_BLOCKS = lax.RaggedDotDimensionNumbers((((2,), (1,)), ((), ())), (1,), (0,))


class DimensionRule(NamedTuple):
    """How a primitive treats dimensions. With `divisible`, it can consume a weight by rows.

    Attributes:
      targets: Given an operand's position, the output dimension that each of its own becomes.
      divisible: The output dimensions along which the equation, given slices, computes a slice.
    """

    targets: Callable[[JaxprEqn, int], Sequence[int | None]]
    divisible: Callable[[JaxprEqn], Iterable[int | None]] = lambda _: ()


def dimension_map(eqn: JaxprEqn, operand: int, output: int = 0) -> DimensionMap:
    """For each dimension of an operand, the output dimension that it becomes, if any."""
    shape, result = shape_of(eqn.invars[operand]), shape_of(eqn.outvars[output])
    if eqn.primitive is lax.reshape_p:
        return _reshape(shape, result) if eqn.params["dimensions"] is None else [None] * len(shape)
    targets = _RULES.get(operation_of(eqn), _DEFAULT).targets(eqn, operand)
    return [
        target if target is not None and result[target : target + 1] == (size,) else None
        for target, size in zip(targets, shape, strict=True)
    ]


def sharding_map(eqn: JaxprEqn, operand: int, output: int = 0) -> DimensionMap:
    """As `dimension_map`, but a sequence stays one when labels are shifted along it."""
    targets = dimension_map(eqn, operand, output)
    if operation_of(eqn) not in named("concatenate dynamic_slice pad slice") or len(targets) < 2:
        return targets
    sizes = zip(shape_of(eqn.invars[operand]), shape_of(eqn.outvars[output]), strict=True)
    return [
        dim if dim and _differ_by_one(size, result) else target
        for dim, (target, (size, result)) in enumerate(zip(targets, sizes, strict=True))
    ]


def divisible_dims(eqn: JaxprEqn) -> list[int]:
    dims = _RULES.get(operation_of(eqn), _DEFAULT).divisible(eqn)
    return [dim for dim in dims if dim is not None]


def is_plain_ragged_dot(eqn: JaxprEqn) -> bool:
    """Whether it is what `lax.ragged_dot` makes."""
    return _is_ragged(eqn, RAGGED_ROWS, [2, 3, 1])


def _is_ragged(eqn: JaxprEqn, numbers: Any, ranks: list[int]) -> bool:
    has_ranks = [len(shape_of(x)) for x in eqn.invars] == ranks
    is_whole = has_ranks and eqn.params.get("group_offset") is None
    return is_whole and eqn.params.get("ragged_dot_dimension_numbers") == numbers


def _ragged_dot(eqn: JaxprEqn, operand: int) -> Sequence[int | None]:
    if _is_ragged(eqn, RAGGED_BLOCKS, [3, 3, 2]):
        return ([0, 1, None], [None, None, 2], [0, None])[operand]
    if is_plain_ragged_dot(eqn):
        return ([0, None], [None, None, 1], [None])[operand]
    return _dims(eqn, operand)


def _differ_by_one(a: int, b: int) -> bool:
    return 1 not in (a, b) and a - b in (1, -1)


def _dims(eqn: JaxprEqn, operand: int) -> range:
    return range(len(shape_of(eqn.invars[operand])))


def _outputs_but(eqn: JaxprEqn, *dims: int) -> list[int]:
    return [dim for dim in range(len(shape_of(eqn.outvars[0]))) if dim not in dims]


def _dropping(param: str) -> DimensionRule:
    """The rule of a primitive that removes the dimensions in one of its params."""

    def targets(eqn: JaxprEqn, operand: int) -> DimensionMap:
        gone = jax.tree.leaves(eqn.params[param])
        return [None if d in gone else d - sum(g < d for g in gone) for d in _dims(eqn, operand)]

    return DimensionRule(targets)


def _convolution(eqn: JaxprEqn, operand: int) -> DimensionMap:
    numbers = eqn.params["dimension_numbers"]
    has_batch = operand == 0 and eqn.params["batch_group_count"] == 1
    batch = {numbers.lhs_spec[0]: numbers.out_spec[0]} if has_batch else {}
    return [batch.get(dim) for dim in _dims(eqn, operand)]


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
    return [targets.get(dim) for dim in _dims(eqn, operand)]


def _gather(eqn: JaxprEqn, operand: int) -> DimensionMap:
    numbers = eqn.params["dimension_numbers"]
    from_indices = _outputs_but(eqn, *numbers.offset_dims)
    if operand == 1:
        return [*from_indices, None]
    dims = _dims(eqn, 0)
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    targets = dict(zip((d for d in dims if d not in dropped), numbers.offset_dims, strict=True))
    batching = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    targets |= {dim: from_indices[index_dim] for dim, index_dim in batching}
    return [targets.get(dim) for dim in dims]


_DEFAULT = DimensionRule(_dims)
_RULES: dict[Operation, DimensionRule] = {
    **dict.fromkeys(ELEMENTWISE, DimensionRule(_dims, _outputs_but)),
    **dict.fromkeys(REDUCTIONS, _dropping("axes")),
    lax.dot_general_p: DimensionRule(_dot, _outputs_but),
    "ragged_dot_general": DimensionRule(
        _ragged_dot, lambda eqn: [0] * _is_ragged(eqn, RAGGED_BLOCKS, [3, 3, 2])
    ),
    lax.conv_general_dilated_p: DimensionRule(_convolution, lambda eqn: dimension_map(eqn, 0)),
    lax.gather_p: DimensionRule(
        _gather, lambda eqn: _outputs_but(eqn, *eqn.params["dimension_numbers"].offset_dims)
    ),
    lax.concatenate_p: DimensionRule(_dims, lambda eqn: _outputs_but(eqn, eqn.params["dimension"])),
    lax.stack_p: DimensionRule(
        lambda eqn, i: [dim + (dim >= eqn.params["axis"]) for dim in _dims(eqn, i)],
        lambda eqn: _outputs_but(eqn, eqn.params["axis"]),
    ),
    lax.broadcast_in_dim_p: DimensionRule(lambda eqn, _: eqn.params["broadcast_dimensions"]),
    lax.transpose_p: DimensionRule(
        lambda eqn, i: list(map(list(eqn.params["permutation"]).index, _dims(eqn, i)))
    ),
    lax.unstack_p: _dropping("axis"),
    lax.squeeze_p: _dropping("dimensions"),
}
