"""Follows rows that are padded, as they are to fill whole chunks.

Micro-batches have more padding between them than the whole batch has. So a sum may include it only
where it is zero, which is found by following the value that it was filled with.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from zero_jax._grad.microbatches.alignment import Alignment, Extent
from zero_jax._grad.microbatches.facts import COPIES, Fact, Padding
from zero_jax._jaxpr.interpret import aval_of, shape_of
from zero_jax._jaxpr.primitives import Operation, named, operation_of

_FOLDED: dict[Operation, Callable[..., Any]] = {
    **{
        getattr(lax, f"{x}_p"): getattr(operator, x)
        for x in ["add", "eq", "ge", "gt", "le", "lt", "mul", "ne", "neg", "sub"]
    },
    lax.and_p: np.logical_and,
    lax.not_p: np.logical_not,
    lax.or_p: np.logical_or,
    lax.max_p: max,
    lax.min_p: min,
}
_KEEP_ZEROS = named("abs integer_pow reduce_max reduce_or reduce_sum sqrt square")
_PRODUCTS = named("and dot_general mul")


def operand(eqn: JaxprEqn, position: int, fact: Fact, alignment: Alignment) -> Fact:
    """Adds what a constant would fill padding with."""
    atom, is_padded = eqn.invars[position], Extent.PADDED in map(alignment.extent, eqn.outvars)
    if isinstance(atom, Literal):
        is_number = not shape_of(atom) and np.isrealobj(atom.val) and np.isfinite(atom.val)
        return fact._replace(fill=float(atom.val)) if is_number and not fact.has_whole else fact
    is_filler = position and operation_of(eqn) is lax.concatenate_p and is_padded
    return Fact(fill=fact.fill) if is_filler and fact.fill is not None and not fact.first else fact


def is_cut_off(eqn: JaxprEqn, fact: Fact, alignment: Alignment) -> bool:
    """Whether an equation takes the rows that were there before the padding."""
    if not fact.padding or operation_of(eqn) is not lax.slice_p:
        return False
    if eqn in alignment.paddings:
        return True
    dims, size = alignment.row_dims(eqn, 0), shape_of(eqn.outvars[0])
    is_first = not any(eqn.params["start_indices"][x] for x in dims) and not eqn.params["strides"]
    is_all = len(dims) == 1 and size[dims[0]] % fact.padding.size == 0
    return is_first and is_all and alignment.extent(eqn.outvars[0]) is Extent.ROWS


def follow(eqn: JaxprEqn, facts: Sequence[Fact], result: Fact, alignment: Alignment) -> Fact:
    """Completes the fact about a result of an equation that has no body."""
    op, is_known = operation_of(eqn), eqn in alignment.eqns or eqn in alignment.paddings
    if not (facts and is_known):
        return result._replace(fill=None)
    if is_cut_off(eqn, facts[0], alignment):
        assert facts[0].padding
        return result._replace(padding=None, fill=None, runs=facts[0].padding.runs)
    is_pad = op in named("concatenate pad") or eqn in alignment.paddings
    has_rows = [x.rows and (x.fill is None or (i == 0 and is_pad)) for i, x in enumerate(facts)]
    if alignment.extent(eqn.outvars[0]) is Extent.PADDED and any(has_rows) and not result.padding:
        sizes = zip(shape_of(eqn.invars[0]), shape_of(eqn.outvars[0]), strict=False)
        size = next((own for own, padded in sizes if own != padded), None)
        if not (size and is_pad) or any(has_rows[1:]):
            return result.losing(eqn)
        fill = facts[1].fill if len(facts) == 2 else None
        return result._replace(padding=Padding(size, facts[0].runs), fill=fill)
    if result.pooled and not result.in_row_loop:
        return result._replace(padding=None, fill=None)
    return result._replace(fill=fill_after(eqn, facts))


def fill_after(eqn: JaxprEqn, facts: Sequence[Fact]) -> float | None:
    op, fills = operation_of(eqn), [x.fill for x in facts]
    if op is lax.select_n_p:
        return None if fills[0] is None else fills[1 + int(fills[0])]
    if (op in _PRODUCTS and 0 in fills) or (op is lax.div_p and fills[0] == 0):
        return 0.0
    if op in _KEEP_ZEROS:
        return 0.0 if fills == [0] else None
    if None in fills:
        return None
    if op in COPIES | {lax.stop_gradient_p} and len(set(fills)) == 1:
        return float(np.asarray(fills[0]).astype(aval_of(eqn.outvars[0]).dtype).real)
    return float(_FOLDED[op](*fills)) if op in _FOLDED else None
