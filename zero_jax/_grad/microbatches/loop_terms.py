"""Tells what the terms of a Python loop over the rows depend on, one equation at a time."""

import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from zero_jax._grad.microbatches.alignment import Alignment
from zero_jax._grad.microbatches.facts import Fact
from zero_jax._grad.microbatches.unrolled import JOINS
from zero_jax._jaxpr.interpret import aval_of, is_integer
from zero_jax._jaxpr.primitives import named, operation_of
from zero_jax._jaxpr.subjaxprs import bodies

_INDEXING = named("dynamic_slice gather slice split unstack")


class Reads(enum.IntEnum):
    """What a term depends on."""

    ROWS = 0  # Its own, so the terms of all micro-batches are those of the whole batch.
    SIZE = 1  # Also their number, as if to take a mean, or rows that interact.
    BATCH = 2  # Also a total over the batch, or its position there.


def reads_of(
    eqn: JaxprEqn, facts: list[Fact], constants: dict[int, Any], alignment: Alignment
) -> Reads:
    """`constants` are the whole batch's values of those operands that have another there."""
    op = operation_of(eqn)

    def of(i: int, fact: Fact) -> Reads:
        atom = eqn.invars[i]
        if fact.reductions or fact.positional:
            return Reads.BATCH
        if i in constants:
            if _is_size(alignment.value(eqn, i), constants[i], alignment.count):
                return Reads.SIZE
            return Reads.ROWS if is_integer(atom) else Reads.BATCH  # An index, or a key's seed.
        if isinstance(atom, Var) and alignment.extent(atom):
            is_pooled = fact.separate or not (
                op in _INDEXING or bodies(eqn) or alignment.takes_piece(eqn, i)
            )
            return Reads.SIZE if fact.has_whole or is_pooled else Reads.ROWS
        # The size may have been computed elsewhere, or have passed for an index.
        is_input = isinstance(atom, Var) and alignment.is_input(atom) and _is_float(atom)
        is_cast = (
            op is lax.convert_element_type_p and is_integer(atom) and _is_float(eqn.outvars[0])
        )
        return Reads.SIZE if fact.has_whole and (is_input or is_cast) else Reads.ROWS

    # The constants of an equation with no counterpart may differ unseen.
    is_unknown = eqn not in alignment.eqns and op not in _INDEXING | JOINS
    return max([Reads.SIZE if is_unknown else Reads.ROWS, *map(of, range(len(facts)), facts)])


def picks_rows(eqn: JaxprEqn) -> bool:
    """`jnp.take` is a call, which reads the size only to check its index."""
    return operation_of(eqn) in _INDEXING or eqn.params.get("name") == "_take"


def _is_size(own: Any, whole: Any, count: int) -> bool:
    if isinstance(own, jax.core.Tracer) or isinstance(whole, jax.core.Tracer):
        return True  # An outer trace has computed it, and only the size differs there.
    ratios = count, 1 / count
    return not np.ndim(own) and any(np.isclose(whole, np.asarray(own) * x) for x in ratios)


def _is_float(var: Var) -> bool:
    return jnp.issubdtype(aval_of(var).dtype, jnp.floating)
