"""Tells rows that interact from rows of which the analysis has only lost track.

Both leave a micro-batch a value of its own. That is what the first should give, and it would be
wrong for the second. So such a value counts as *lost* until different rows are seen to meet in a
way that is not linear: in a function of their *blend*, in a ranking, or in a trained layer. To take
an interaction for a loss of track costs only memory, since the `tail` then gives the exact result.
"""

from collections.abc import Sequence
from fractions import Fraction

from jax import lax
from jax.extend.core import JaxprEqn

from zero_jax._grad.microbatches.alignment import Alignment, Extent
from zero_jax._grad.microbatches.facts import ADDITIVE, Fact, First, Form, Interaction, joined
from zero_jax._grad.microbatches.pairs import are_made_in_loop
from zero_jax._grad.microbatches.row_indices import names_rows
from zero_jax._grad.microbatches.row_order import spanned_dims
from zero_jax._jaxpr.interpret import shape_of
from zero_jax._jaxpr.primitives import ELEMENTWISE, MATMULS, REDUCTIONS, named, operation_of
from zero_jax._jaxpr.subjaxprs import equations_in, inner_jaxprs

_NONLINEAR = (ELEMENTWISE | REDUCTIONS) - (ADDITIVE | named("complex conj imag real stop_gradient"))
_PRODUCTS = MATMULS | named("div gather mul select_n")
_CUTS = named("dynamic_slice reshape slice split squeeze")
_MOVES = _CUTS | named("concatenate dynamic_update_slice scatter stack")
_LOOSE = {First.PICKED, First.UNKNOWN}


def is_layer(eqn: JaxprEqn, facts: Sequence[Fact]) -> bool:
    """Whether it multiplies by a matrix that is not made of the batch."""
    return operation_of(eqn) in MATMULS and any(
        not (fact.rows or fact.pooled) and len(shape_of(atom)) > 1
        for fact, atom in zip(facts, eqn.invars, strict=True)
    )


def follow(
    eqn: JaxprEqn, index: int, facts: Sequence[Fact], result: Fact, alignment: Alignment
) -> Fact:
    """Completes the fact about result `index` of an equation that has no body."""
    op, given = operation_of(eqn), joined(facts)
    result = result._replace(first=_first(eqn, index, facts, result, alignment))
    result = _blended(eqn, facts, _lost(eqn, facts, result, alignment), alignment)
    # A callback sees one micro-batch at a time, and may not be called again on all rows.
    is_called_back = eqn.primitive.name == "io_callback"
    if result.form is Form.RANKED or is_called_back or _takes_extreme(eqn, facts, result):
        result = result._replace(curved=True)
    elif result.rows and is_layer(eqn, facts):
        is_trained = any(x.varies and not x.rows for x in facts)
        result = result._replace(curved=result.curved or (result.blended and is_trained))
        # What comes before a layer may be code that cannot be read, such as a kernel's padding.
        result = result if result.separate or result.is_misplaced else result.found()
    result = settled(result)
    if result.interacts and result.rows and not result.separate and is_layer(eqn, facts):
        return result._replace(interacts=Interaction.IN_MODEL)
    if op is lax.exp_p and given.pooled and given.separate and _has_maximum(given.separate):
        return result.losing(eqn)  # It undoes a `logsumexp`, which leaves a sum.
    # Positions are the whole batch's, and a picked row does not have its own.
    meets_position = op in ELEMENTWISE | MATMULS and any(x.positional for x in facts)
    is_picked = result.first is First.PICKED and result.varies
    return result.losing(eqn) if meets_position and is_picked else result


def settled(fact: Fact) -> Fact:
    """Notes that rows interact, once a curved value is the micro-batch's own."""
    if fact.curved and fact.mixed:
        return fact.found()._replace(interacts=Interaction.IN_LOSS, blended=False, curved=False)
    if fact.mixed or fact.pairs or fact.form is Form.COPIES:
        return fact
    return fact._replace(blended=False, curved=False)


def _lost(eqn: JaxprEqn, facts: Sequence[Fact], result: Fact, alignment: Alignment) -> Fact:
    given, op = joined(facts), operation_of(eqn)
    if interacting := [x for x in facts if x.interacts and (x.rows or op not in ADDITIVE)]:
        # What meets them is the micro-batch's own as well.
        main = joined(interacting)
        is_new = bool(result.separate) and not given.separate and len(interacting) == len(facts)
        is_new |= result.lost is eqn and main.interacts is Interaction.IN_MODEL
        lost = main.lost or (eqn if is_new else None)
        return result._replace(lost=lost, is_misplaced=main.is_misplaced)
    if not result.lost or given.is_misplaced:
        return result
    is_padding = op in named("concatenate dynamic_update_slice pad") and bool(given.first)
    is_padding = is_padding or (
        op is lax.iota_p and alignment.extent(eqn.outvars[0]) is Extent.PADDED
    )
    is_harmless = result.separate is eqn and (is_padding or eqn not in alignment.eqns)
    return result._replace(is_misplaced=False) if is_harmless else result


def _blended(eqn: JaxprEqn, facts: Sequence[Fact], result: Fact, alignment: Alignment) -> Fact:
    op, data = operation_of(eqn), [x for x in facts if x.first]
    rows = [x for x in data if x.rows]
    is_spread = result.rows and op not in _MOVES and any(x.pooled and x.varies for x in data)
    is_outer = any(map(alignment.is_square, eqn.outvars)) or are_made_in_loop(eqn, facts, alignment)
    have_met = len(rows) > 1 and op in ELEMENTWISE | _PRODUCTS and (is_outer or _are_shifted(rows))
    dims = alignment.row_dims(eqn, 0) if rows and eqn in alignment.eqns else []
    is_running = op is not lax.rev_p and any(x in spanned_dims(eqn) for x in dims)
    result = result._replace(blended=result.blended or is_spread or have_met or is_running)
    if not (result.blended and any(x.varies for x in rows)):
        return result
    is_curved = (have_met and op in _PRODUCTS) or _is_nonlinear(eqn, facts)
    return result._replace(curved=result.curved or is_curved)


def _are_shifted(rows: Sequence[Fact]) -> bool:
    """Whether operands begin with different rows, which thereby interact."""
    firsts, results = {x.first for x in rows} - {First.UNKNOWN}, [x for x in rows if x.varies]
    if len(results) != 1:
        return len(firsts) > 1
    # Labels can be taken from the whole batch, and they may come in the order of an index.
    return len(firsts) > 1 and results[0].lost is not None and First.PICKED not in firsts


def _takes_extreme(eqn: JaxprEqn, facts: Sequence[Fact], result: Fact) -> bool:
    op = operation_of(eqn)
    is_extreme = op in named("reduce_max reduce_min") and facts[0].varies
    return (is_extreme or op in named("argmax argmin top_k")) and facts[0].rows and not result.rows


def _first(
    eqn: JaxprEqn, index: int, facts: Sequence[Fact], result: Fact, alignment: Alignment
) -> First | Fraction | None:
    """The row of the batch with which a result begins."""
    op = operation_of(eqn)
    if not any(x.first for x in facts):
        return None
    is_padded = op in named("dynamic_update_slice pad") and result.separate
    if is_padded or eqn not in alignment.eqns or not (result.rows or op is lax.slice_p):
        return First.UNKNOWN
    if result.mixed and facts[0].rows:
        indices = (x for i, x in enumerate(facts) if any(names_rows(eqn, i, alignment)))
        if any(x.mixed or not joined(facts).mixed for x in indices):
            return First.PICKED
        if start := _start(eqn, index, alignment):
            return start if facts[0].first is First.FIRST else First.UNKNOWN
    if op is lax.concatenate_p:
        return facts[0].first or First.UNKNOWN
    known = {x.first for x in facts if x.first and x.rows}
    return known.pop() if len(known) == 1 else min(known & _LOOSE or {First.UNKNOWN})


def _start(eqn: JaxprEqn, index: int, alignment: Alignment) -> Fraction:
    """How far into its operand's rows a result begins."""
    op, params = operation_of(eqn), eqn.params
    for dim in alignment.row_dims(eqn, 0)[:1]:
        size = shape_of(eqn.invars[0])[dim] or 1
        if op is lax.slice_p:
            return Fraction(params["start_indices"][dim], size)
        if op is lax.split_p and params["axis"] == dim:
            return Fraction(int(sum(params["sizes"][:index])), size)
        if op is lax.rev_p and dim in params["dimensions"]:
            return Fraction(1)
    return Fraction(0)


def _has_maximum(eqn: JaxprEqn) -> bool:
    inner = (x for body in inner_jaxprs(eqn) for x in equations_in(body))
    return any(operation_of(x) is lax.reduce_max_p for x in (eqn, *inner))


def _is_nonlinear(eqn: JaxprEqn, facts: Sequence[Fact]) -> bool:
    op, of_rows = operation_of(eqn), [x.varies and (x.rows or x.pooled) for x in facts]
    if op is lax.mul_p or op in MATMULS:
        return sum(of_rows) > 1
    return of_rows[1] if op is lax.div_p else op in _NONLINEAR
