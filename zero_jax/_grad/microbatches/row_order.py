"""Follows the order of the rows through operations that rearrange them.

A dimension may run through the batch several times, as one does that joins two arrays of rows, or
flattens `[time, rows]`. A micro-batch then holds a piece of each *run*, and not one block.
"""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from jax import lax
from jax.extend.core import JaxprEqn, Primitive

from zero_jax._grad.microbatches.alignment import Alignment
from zero_jax._grad.microbatches.facts import UNORDERED, Fact
from zero_jax._jaxpr.interpret import shape_of
from zero_jax._jaxpr.primitives import named, operation_of

# The param with the dimensions along which an operation relates its entries to each other.
_ALONG = {
    **dict.fromkeys(named("cumlogsumexp cummax cummin cumprod cumsum top_k"), "axis"),
    lax.sort_p: "dimension",
    lax.rev_p: "dimensions",
}
# What each of these params is for a dimension that a window leaves alone.
_PLAIN_WINDOW = {"window_dimensions": 1, "window_strides": 1, "padding": (0, 0), "base_dilation": 1}
_OF_MATRICES = frozenset(x for x in vars(lax.linalg).values() if isinstance(x, Primitive))


class Order(NamedTuple):
    """A result's runs, whether the operation relates rows, and where uneven runs end."""

    runs: int | None
    relates_rows: bool = False
    joints: tuple[Fraction, ...] = ()


def order_after(eqn: JaxprEqn, runs: int | None, alignment: Alignment) -> Order:
    """The order of an equation's result, given that of its operands."""
    op, params = operation_of(eqn), eqn.params
    if op is lax.conv_general_dilated_p and runs is not None:
        window = params["dimension_numbers"].rhs_spec[2:]
        if any(x in window for x in alignment.row_dims(eqn, 1)):
            return Order(UNORDERED, True)
    if not eqn.invars or eqn in alignment.seams or not (dims := alignment.row_dims(eqn, 0)):
        return Order(runs)
    before, after, dim = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0]), dims[0]
    padding = params["padding_config"][dim] if op is lax.pad_p else (0, 0, 0)
    # These give even copies of one value a place among the rows, as a discount's `cumprod` does.
    if op == "Nonzero" or dim in spanned_dims(eqn) or min(padding) < 0 or padding[0] > 0:
        return Order(UNORDERED, True)
    if runs is None:
        return Order(runs)
    if op is lax.reshape_p and (moved := alignment.row_dims(eqn)):
        order = params["dimensions"] or range(len(before))
        ahead = math.prod(before[x] for x in order[: order.index(dim)])
        behind = math.prod(after[: moved[0]])
        return _divided(runs * ahead, behind) if runs else Order(UNORDERED, behind > ahead)
    if any(padding):
        return Order(UNORDERED)
    if op in named("concatenate tile") and after[dim] != before[dim]:
        is_even = len(set(map(shape_of, eqn.invars))) == 1
        return Order(runs * after[dim] // before[dim] if is_even else UNORDERED)
    if op in named("slice split"):
        # Every second row is the same rows in any micro-batch, and the second half is not.
        stride = (params.get("strides") or [1] * len(before))[dim]
        both = eqn, alignment.eqns[eqn]
        if all(shape_of(x.outvars[0])[dim:][:1] == shape_of(x.invars[0])[dim:][:1] for x in both):
            return Order(runs)
        if runs == UNORDERED or before[dim] // runs % stride:
            return Order(UNORDERED, True)
        starts = [params["start_indices"][dim] // stride * stride] if op is lax.slice_p else []
        sizes = [min(shape_of(x)[dim] * stride, before[dim]) for x in eqn.outvars]
        orders = [_divided(runs * x, before[dim]) for x in sizes + starts]
        if any(x.relates_rows for x in orders):
            return Order(UNORDERED, True)
        return orders[0] if len(set(sizes)) == 1 else Order(UNORDERED)
    return Order(runs)


def uneven_order_after(eqn: JaxprEqn, facts: Sequence[Fact], alignment: Alignment) -> Order | None:
    """For arrays with different numbers of entries for each row, joined or taken apart again."""
    op, params = operation_of(eqn), eqn.params
    if op not in named("concatenate slice split") or len(dims := alignment.row_dims(eqn)) != 1:
        return None
    (dim,), ends = dims, [x.joints or _even(x.runs or 0) for x in facts]
    sizes, size = [shape_of(x)[dim] for x in eqn.invars], shape_of(eqn.outvars[0])[dim]
    if not (all(ends) and all(sizes) and size) or eqn in alignment.seams:
        return None
    if op is lax.concatenate_p:
        if params["dimension"] != dim:
            return None
        starts = itertools.accumulate(sizes, initial=0)
        return _ending_at(
            [(a + x * n) / size for a, n, xs in zip(starts, sizes, ends, strict=False) for x in xs]
        )
    if not facts[0].joints or params.get("strides") or size == sizes[0]:
        return None
    first = params["start_indices"][dim] if op is lax.slice_p else 0
    places = {Fraction(0), *(x * sizes[0] for x in ends[0])}
    cuts = list(itertools.accumulate((shape_of(x)[dim] for x in eqn.outvars), initial=first))
    if not places.issuperset(cuts):
        return None
    pieces = [
        _ending_at(sorted((x - a) / (b - a) for x in places if a < x <= b))
        for a, b in itertools.pairwise(cuts)
    ]
    return pieces[0] if len(set(pieces)) == 1 else Order(UNORDERED)


def _even(runs: int) -> tuple[Fraction, ...]:
    return tuple(Fraction(i + 1, runs) for i in range(runs))


def _ending_at(ends: Sequence[Fraction]) -> Order:
    is_even = tuple(ends) == _even(len(ends))
    return Order(len(ends)) if is_even else Order(UNORDERED, False, tuple(ends))


def spanned_dims(eqn: JaxprEqn) -> Sequence[int]:
    """The dimensions of the first operand along which an operation relates entries."""
    op, params, dims = operation_of(eqn), eqn.params, range(len(shape_of(eqn.invars[0])))
    if op in _ALONG:
        along = params.get(_ALONG[op], len(dims) - 1)
        return along if isinstance(along, tuple) else [along]
    if op is lax.conv_general_dilated_p:
        return params["dimension_numbers"].lhs_spec[2:]
    if op is lax.fft_p or op in _OF_MATRICES:
        return dims[-len(params.get("fft_lengths", "ij")) :]
    if "window_dimensions" in params:
        plain = [(params[name], x) for name, x in _PLAIN_WINDOW.items() if name in params]
        return [dim for dim in dims if any(given[dim] != x for given, x in plain)]
    return ()


def _divided(runs: int, by: int) -> Order:
    """Cutting a run in two puts other rows together in a micro-batch than in the whole batch."""
    return Order(UNORDERED, True) if by == 0 or runs % by else Order(runs // by)
