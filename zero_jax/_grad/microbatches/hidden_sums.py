"""Tells rows that interact from a sum over rows that has not been recognized.

Both leave each micro-batch a value of its own. The mean of those is what the first should give, but
it would divide the second by their number, so such a loss is refused.
"""

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from zero_jax._grad.microbatches.alignment import Alignment
from zero_jax._grad.microbatches.facts import ADDITIVE, Fact, Form
from zero_jax._grad.microbatches.totals import RANKING
from zero_jax._jaxpr.interpret import is_integer
from zero_jax._jaxpr.primitives import ELEMENTWISE, MATMULS, REDUCTIONS, named, operation_of
from zero_jax._jaxpr.subjaxprs import bodies, equations_in, inner_jaxprs

_OPAQUE = "custom_partitioning", "ffi_call", "io_callback", "pallas_call", "pure_callback", "while"
_NONLINEAR = (ELEMENTWISE | REDUCTIONS | RANKING) - (ADDITIVE | named("complex conj imag real"))


def follow(eqn: JaxprEqn, facts: list[Fact], result: Fact, alignment: Alignment) -> Fact:
    """Adds to the fact about a result whether it may be such a sum."""
    if not (result.separate and result.varies):
        return result
    if _scales_by_size(eqn, facts):
        return result._replace(unread=None, linear_since=None)
    if not any(x.rows or x.pooled for x in facts):
        return result
    is_matched, is_opaque = eqn in alignment.eqns, eqn.primitive.name in _OPAQUE
    if is_matched and is_opaque and _numbers_in(eqn) != _numbers_in(alignment.eqns[eqn]):
        return result._replace(linear_since=None)  # The batch's size is in it, as in a mean.
    if not is_matched or is_opaque or eqn in alignment.row_terms or eqn in alignment.uneven_sums:
        return result._replace(unread=result.unread or eqn)
    if _is_nonlinear(eqn, facts):
        return result._replace(linear_since=None)
    have_met = any(x.separate or x.pairs or x.form is Form.RANKED for x in facts)
    return result if have_met or bodies(eqn) else result._replace(linear_since=eqn)


def _scales_by_size(eqn: JaxprEqn, facts: list[Fact]) -> bool:
    """Whether it turns a sum into a plain mean, which the mean of the micro-batches gets right."""
    return operation_of(eqn) in named("div mul") and any(
        x.has_whole and not (x.reductions or x.varies or x.positional) for x in facts
    )


def _is_nonlinear(eqn: JaxprEqn, facts: list[Fact]) -> bool:
    op, of_rows = operation_of(eqn), [x.varies and (x.rows or x.pooled) for x in facts]
    if op is lax.mul_p or op in MATMULS:
        return sum(of_rows) > 1
    return of_rows[1] if op is lax.div_p else op in _NONLINEAR


def _numbers_in(eqn: JaxprEqn) -> set[bytes]:
    atoms = (x for body in inner_jaxprs(eqn) for y in equations_in(body) for x in y.invars)
    return {
        np.asarray(x.val).tobytes() for x in atoms if isinstance(x, Literal) and not is_integer(x)
    }
