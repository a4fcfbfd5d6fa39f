"""Follows the order of the rows through operations that rearrange them.

A dimension may run through the batch several times, as one does that joins two arrays of rows, or
flattens `[time, rows]`. A micro-batch then holds a piece of each *run*, and not one block.
"""

import math
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from zero_jax._grad.microbatches.alignment import Alignment
from zero_jax._grad.microbatches.facts import UNORDERED
from zero_jax._jaxpr.interpret import shape_of
from zero_jax._jaxpr.subjaxprs import name_of

# The param with the dimensions along which an operation relates its entries to each other.
_ALONG = {
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "top_k"), "axis"),
    "sort": "dimension",
    "rev": "dimensions",
}


class Order(NamedTuple):
    """How many runs a result has, and whether the operation relates rows to each other."""

    runs: int | None
    relates_rows: bool = False


def order_after(eqn: JaxprEqn, runs: int | None, alignment: Alignment) -> Order:
    """The order of an equation's result, given that of its operands."""
    name, params = name_of(eqn), eqn.params
    if runs is None or not (dims := alignment.row_dims(eqn, 0)):
        return Order(runs)
    before, after, dim = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0]), dims[0]
    if name in _ALONG:
        along = params.get(_ALONG[name], len(before) - 1)
        if dim in (along if isinstance(along, tuple) else [along]):
            return Order(UNORDERED, True)
    elif name == "reshape" and (moved := alignment.row_dims(eqn)):
        return _divided(runs * math.prod(before[:dim]), math.prod(after[: moved[0]]))
    elif name in ("concatenate", "pad", "tile") and after[dim] != before[dim]:
        is_even = name == "concatenate" and len(set(map(shape_of, eqn.invars))) == 1
        return Order(runs * len(eqn.invars) if is_even else UNORDERED)
    elif name in ("slice", "split"):
        # Every second row is the same rows in any micro-batch, and the second half is not.
        taken = after[dim] * (params.get("strides") or [1] * len(before))[dim]
        return _divided(runs * min(taken, before[dim]), before[dim])
    return Order(runs)


def _divided(runs: int, by: int) -> Order:
    """Cutting a run in two puts other rows together in a micro-batch than in the whole batch."""
    return Order(UNORDERED, True) if by == 0 or runs % by else Order(runs // by)
