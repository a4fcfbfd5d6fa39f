"""Recognizes the operations that total the rows."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from zero_jax._grad.microbatches.alignment import Alignment
from zero_jax._grad.microbatches.facts import Fact, Form
from zero_jax._grad.microbatches.row_order import order_after
from zero_jax._jaxpr.interpret import is_integer, shape_of
from zero_jax._jaxpr.primitives import COMBINERS, HINTS, MATMULS, named, operation_of

RANKING = named("cumlogsumexp cummax cummin cumprod sort top_k")
_KEEPS_FORM = HINTS | named("convert_element_type")


def combiner(eqn: JaxprEqn, facts: list[Fact], alignment: Alignment) -> Callable[..., Any] | None:
    """For an equation that leaves no rows: how the micro-batches' results give the batch's."""
    op, both = operation_of(eqn), (eqn, alignment.eqns[eqn])
    if op is lax.slice_p:
        dims = alignment.row_dims(eqn, 0)
        is_last = all(
            x.params["start_indices"][dim] == shape_of(x.invars[0])[dim] - 1
            for x in both
            for dim in dims
        )
        is_sum = is_last and facts[0].form is Form.RUNNING_SUM
    elif op is lax.reduce_window_sum_p:
        is_sum = all(_is_one_window(x, dim) for x in both for dim in alignment.row_dims(eqn, 0))
    elif op is lax.conv_general_dilated_p:
        is_sum = all(x.rows for x in facts) and not np.any([x.params["padding"] for x in both])
    elif op is lax.reduce_p:
        is_sum = [operation_of(x) for x in eqn.params["jaxpr"].eqns] == [lax.add_p]
        is_sum &= isinstance(start := eqn.invars[-1], Literal) and not np.any(start.val)
    else:
        return COMBINERS.get(op)
    return jnp.sum if is_sum else None


def form_after(eqn: JaxprEqn, facts: list[Fact], alignment: Alignment) -> Form:
    """For an equation whose result has rows."""
    op = operation_of(eqn)
    if op is lax.cumsum_p and alignment.row_dims(eqn, 0) == [eqn.params["axis"]]:
        return Form.NONE if eqn.params["reverse"] else Form.RUNNING_SUM
    if op in RANKING and order_after(eqn, 1, alignment).relates_rows:
        return Form.RANKED
    if op not in MATMULS and any(x.form is Form.RANKED for x in facts):
        return Form.RANKED
    if is_integer(eqn.outvars[0]) and _names_neighbour(eqn, facts):
        return Form.NEIGHBOUR
    if op is lax.broadcast_in_dim_p and not facts[0].rows:
        return Form.COPIES
    return facts[0].form if op in _KEEPS_FORM else Form.NONE


def _names_neighbour(eqn: JaxprEqn, facts: list[Fact]) -> bool:
    """As `i + 1` and `n - 1 - i` do. A product is rather where a chunk starts."""
    op, forms = operation_of(eqn), [x.form for x in facts]
    if op is lax.sub_p and Form.INDEX in forms:
        return not all(x.rows for x in facts)
    if op is lax.add_p and Form.INDEX in forms:  # Indexing adds the size, in case `i` is negative.
        pairs = zip(eqn.invars, facts, strict=True)
        return any(isinstance(x, Literal) and x.val and not fact.has_whole for x, fact in pairs)
    return op is not lax.mul_p and Form.NEIGHBOUR in forms


def _is_one_window(eqn: JaxprEqn, dim: int) -> bool:
    size, params = shape_of(eqn.invars[0])[dim], eqn.params
    return params["window_dimensions"][dim] == size and not any(params["padding"][dim])
