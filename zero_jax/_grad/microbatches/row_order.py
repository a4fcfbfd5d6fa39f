"""Follows the order of the rows through operations that rearrange them.

A dimension may run through the batch several times, as one does that joins two arrays of rows, or
flattens `[time, rows]`. A micro-batch then holds a piece of each *run*, and not one block.
"""

import math
from typing import NamedTuple

from jax import lax
from jax.extend.core import JaxprEqn

from zero_jax._grad.microbatches.alignment import Alignment
from zero_jax._grad.microbatches.facts import UNORDERED
from zero_jax._jaxpr.interpret import shape_of
from zero_jax._jaxpr.primitives import named, operation_of

# The param with the dimensions along which an operation relates its entries to each other.
_ALONG = {
    **dict.fromkeys(named("cumlogsumexp cummax cummin cumprod cumsum top_k"), "axis"),
    lax.sort_p: "dimension",
    lax.rev_p: "dimensions",
}


class Order(NamedTuple):
    """How many runs a result has, and whether the operation relates rows to each other."""

    runs: int | None
    relates_rows: bool = False


def order_after(eqn: JaxprEqn, runs: int | None, alignment: Alignment) -> Order:
    """The order of an equation's result, given that of its operands."""
    op, params = operation_of(eqn), eqn.params
    if runs is None or eqn in alignment.seams or not (dims := alignment.row_dims(eqn, 0)):
        return Order(runs)
    before, after, dim = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0]), dims[0]
    if op == "Nonzero":
        return Order(UNORDERED, True)
    if op in _ALONG:
        along = params.get(_ALONG[op], len(before) - 1)
        if dim in (along if isinstance(along, tuple) else [along]):
            return Order(UNORDERED, True)
    elif op is lax.reshape_p and (moved := alignment.row_dims(eqn)):
        return _divided(runs * math.prod(before[:dim]), math.prod(after[: moved[0]]))
    elif op in named("concatenate pad tile") and after[dim] != before[dim]:
        is_even = op is lax.concatenate_p and len(set(map(shape_of, eqn.invars))) == 1
        return Order(runs * len(eqn.invars) if is_even else UNORDERED)
    elif op in named("slice split"):
        # Every second row is the same rows in any micro-batch, and the second half is not.
        taken = after[dim] * (params.get("strides") or [1] * len(before))[dim]
        return _divided(runs * min(taken, before[dim]), before[dim])
    return Order(runs)


def _divided(runs: int, by: int) -> Order:
    """Cutting a run in two puts other rows together in a micro-batch than in the whole batch."""
    return Order(UNORDERED, True) if by == 0 or runs % by else Order(runs // by)
