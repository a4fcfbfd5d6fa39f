"""Tells rows that interact from a sum over rows that has not been recognized.

Both leave each micro-batch a value of its own. The mean of those is what the first should give, but
it would divide the second by their number, so such a loss is refused.
"""

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from zero_jax._grad.microbatches.alignment import Alignment
from zero_jax._grad.microbatches.facts import ADDITIVE, Fact, Form, title
from zero_jax._grad.microbatches.python_loops import PythonLoops
from zero_jax._grad.microbatches.totals import RANKING
from zero_jax._jaxpr.interpret import is_integer
from zero_jax._jaxpr.primitives import ELEMENTWISE, MATMULS, REDUCTIONS, named, operation_of
from zero_jax._jaxpr.subjaxprs import bodies, equations_in, inner_jaxprs

_OPAQUE = "custom_partitioning", "ffi_call", "io_callback", "pallas_call", "pure_callback", "while"
_NONLINEAR = (ELEMENTWISE | REDUCTIONS | RANKING) - (ADDITIVE | named("complex conj imag real"))


class HiddenSums:
    """Those of one jaxpr."""

    def __init__(self, alignment: Alignment, loops: PythonLoops):
        self._alignment, self._loops = alignment, loops

    def follow(self, eqn: JaxprEqn, facts: list[Fact], result: Fact) -> Fact:
        """Adds to the fact about a result whether it may be such a sum."""
        if not result.separate or not any(x.rows or x.pooled for x in facts):
            return result
        if _scales_by_size(eqn, facts) or self._is_own_mean(eqn):
            return result._replace(unread=None, linear_since=None)
        if self._is_unread(eqn, facts, result):
            return result._replace(unread=eqn)
        if not result.varies or _is_nonlinear(eqn, facts):
            return result._replace(linear_since=None)
        have_met = any(x.separate or x.pairs or x.form is Form.RANKED for x in facts)
        return result if have_met or bodies(eqn) else result._replace(linear_since=eqn)

    def _is_own_mean(self, eqn: JaxprEqn) -> bool:
        """Whether code that cannot be read takes a mean by itself."""
        if (other := self._alignment.eqns.get(eqn)) is None:
            return any(map(self._alignment.ends_in_mean, eqn.outvars))
        return eqn.primitive.name in _OPAQUE and _numbers_in(eqn) != _numbers_in(other)

    def _is_unread(self, eqn: JaxprEqn, facts: list[Fact], result: Fact) -> bool:
        if self._loops.is_uneven(eqn):
            return True
        if eqn not in self._alignment.eqns:
            splits_pairs = title(eqn) == "unstack" and any(x.pairs or x.separate for x in facts)
            return not (
                splits_pairs or eqn in self._alignment.paddings or self._loops.only_moves(eqn)
            )
        # Rows that are padded to one block in both programs can no longer be told.
        fills_block = operation_of(eqn) is lax.pad_p and not result.rows
        # The logarithm of a product over the rows is a sum.
        is_product = operation_of(eqn) is lax.reduce_prod_p and not result.rows
        return fills_block or (result.varies and (is_product or eqn.primitive.name in _OPAQUE))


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
