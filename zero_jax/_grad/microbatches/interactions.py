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
from zero_jax._grad.microbatches.facts import (
    ADDITIVE,
    COPIES,
    Fact,
    First,
    Form,
    Interaction,
    joined,
)
from zero_jax._grad.microbatches.pairs import are_made_in_loop
from zero_jax._grad.microbatches.row_indices import names_rows
from zero_jax._grad.microbatches.row_order import spanned_dims
from zero_jax._grad.microbatches.totals import RANKING
from zero_jax._jaxpr.interpret import shape_of
from zero_jax._jaxpr.primitives import ELEMENTWISE, MATMULS, REDUCTIONS, named, operation_of

_NONLINEAR = (ELEMENTWISE | REDUCTIONS) - (ADDITIVE | named("complex conj imag real stop_gradient"))
_PRODUCTS = MATMULS | named("div gather mul select_n")
_CUTS = named("dynamic_slice reshape slice split squeeze")
_PASTES = named("concatenate dynamic_update_slice scatter")
_MOVES = _CUTS | _PASTES | named("stack")
_KEEPS_MAXIMUM = COPIES | named("max select_n stop_gradient")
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
    op = operation_of(eqn)
    if op in named("add sub") and result.rows and any(map(_is_maximum, facts)):
        # It keeps an exponential in range, and cancels out.
        facts = [Fact().losing(eqn) if _is_maximum(x) else x for x in facts]
        result = result.losing(eqn)._replace(interacts=joined(facts).interacts)
    result = result._replace(first=_first(eqn, index, facts, result, alignment))
    result = _blended(eqn, facts, _lost(eqn, facts, result, alignment), alignment)
    if result.pooled:
        is_largest = op is lax.reduce_max_p and _takes_extreme(eqn, facts, result)
        is_kept = op in _KEEPS_MAXIMUM and any(map(_is_maximum, facts))
        result = result._replace(form=Form.MAXIMUM if is_largest or is_kept else Form.NONE)
    if eqn.primitive.name == "random_bits":
        is_padded = alignment.extent(eqn.outvars[0]) is Extent.PADDED
        result = (result.apart(eqn) if is_padded else result)._replace(is_drawn=True)
    if _is_own_by_nature(eqn) or _ranks_rows(eqn, facts, result):
        result = result._replace(curved=True)
    elif result.rows and is_layer(eqn, facts):
        is_trained = any(x.varies and not x.rows for x in facts)
        result = result._replace(curved=result.curved or (result.blended and is_trained))
        # What comes before a layer may be code that cannot be read, such as a kernel's padding.
        result = result if result.separate or result.is_misplaced else result.found()
    result = settled(result)
    is_noise = result.is_drawn and not (result.first or result.varies or result.lost)
    if is_noise and result.separate and alignment.extent(eqn.outvars[index]) is Extent.ROWS:
        # However it was drawn, each row now has its random numbers.
        return Fact(rows=True, is_drawn=True)
    if result.interacts and result.rows and not result.separate and is_layer(eqn, facts):
        return result._replace(interacts=Interaction.IN_MODEL)
    # A mask by position may hide where shifted rows meet, as it hides the ends of sequences.
    is_shifted = any(x.first is First.PICKED and x.varies for x in facts)
    meets_position = any(x.reads_position and not (x.varies or x.interacts) for x in facts)
    is_masked = op in ELEMENTWISE | MATMULS and meets_position and is_shifted
    return result.losing(eqn) if is_masked else result


def settled(fact: Fact) -> Fact:
    """Notes that rows interact, once a curved value is the micro-batch's own."""
    if fact.curved and fact.mixed and not fact.pairs:
        where = Interaction.IN_LOSS if fact.varies else max(fact.interacts, Interaction.IN_MODEL)
        return fact.found()._replace(interacts=where, blended=False, curved=False)
    if fact.mixed or fact.pairs or fact.form is Form.COPIES:
        return fact
    return fact._replace(blended=False, curved=False)


def _is_own_by_nature(eqn: JaxprEqn) -> bool:
    """A callback may not be repeated, and any draw will do."""
    return eqn.primitive.name in ("io_callback", "random_bits")


def _ranks_rows(eqn: JaxprEqn, facts: Sequence[Fact], result: Fact) -> bool:
    """To sort constants or weights, or to take their running product, is only to arrange them."""
    op = operation_of(eqn)
    is_ranking = (result.form is Form.RANKED and op in RANKING) or op == "Nonzero"
    is_of_rows = result.first is not None or result.is_drawn
    return is_of_rows and (is_ranking or _takes_extreme(eqn, facts, result))


def _lost(eqn: JaxprEqn, facts: Sequence[Fact], result: Fact, alignment: Alignment) -> Fact:
    given, op = joined(facts), operation_of(eqn)
    if interacting := [x for x in facts if x.interacts and (x.rows or op not in ADDITIVE)]:
        # What meets them is the micro-batch's own as well.
        main = joined(interacting)
        is_new = bool(result.separate) and not given.separate and len(interacting) == len(facts)
        # A loss may cut up the results of such a model, as it may any other's.
        is_later = main.interacts is Interaction.IN_MODEL and all(x.varies for x in interacting)
        if is_later and not main.separate:
            is_new |= result.lost is eqn
            main = joined([main, *(x for x in facts if x.lost and not x.first)])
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
    is_pasted = op in _PASTES and not result.in_row_loop and not _joins_rows(eqn, alignment)
    is_shifted = (op in ELEMENTWISE | _PRODUCTS or is_pasted) and _are_shifted(rows)
    have_met = is_shifted or (is_outer and len(rows) > 1 and op in ELEMENTWISE | _PRODUCTS)
    result = result._replace(first=First.PICKED) if is_shifted else result
    dims = alignment.row_dims(eqn, 0) if rows and eqn in alignment.eqns else []
    is_running = op is not lax.rev_p and any(x in spanned_dims(eqn) for x in dims)
    result = result._replace(blended=result.blended or is_spread or have_met or is_running)
    if not (result.blended and any(x.varies for x in rows)):
        return result
    is_curved = (have_met and op in _PRODUCTS) or _is_nonlinear(eqn, facts)
    return result._replace(curved=result.curved or is_curved)


def _are_shifted(rows: Sequence[Fact]) -> bool:
    """Whether operands begin with different rows. Labels can be taken from the whole batch."""
    firsts = {x.first for x in rows} - {First.UNKNOWN}
    return len(firsts) > 1 and sum(x.varies for x in rows) != 1


def _joins_rows(eqn: JaxprEqn, alignment: Alignment) -> bool:
    return eqn not in alignment.eqns or eqn.params.get("dimension") in alignment.row_dims(eqn)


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
        indices = [x for i, x in enumerate(facts) if any(names_rows(eqn, i, alignment))]
        if any(x.interacts for x in indices):
            return First.UNKNOWN
        if any(x.mixed or not joined(facts).mixed for x in indices):
            return First.PICKED
        if start := _start(eqn, index, alignment):
            return start if facts[0].first is First.FIRST else First.UNKNOWN
    if op is lax.concatenate_p and _joins_rows(eqn, alignment):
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


def _is_maximum(fact: Fact) -> bool:
    """Whether it is the largest entry of all rows, and nothing has been computed from that."""
    return fact.pooled and fact.form is Form.MAXIMUM


def _is_nonlinear(eqn: JaxprEqn, facts: Sequence[Fact]) -> bool:
    op, of_rows = operation_of(eqn), [x.varies and (x.rows or x.pooled) for x in facts]
    if op is lax.mul_p or op in MATMULS:
        return sum(of_rows) > 1
    return of_rows[1] if op is lax.div_p else op in _NONLINEAR
