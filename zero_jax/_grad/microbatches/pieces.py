"""Follows rows that are cut into a fixed number of pieces, as a chunked loss does.

A piece holds other rows in a micro-batch than in the whole batch. That does no harm while all
pieces are treated alike, until they are joined again or summed.
"""

from collections.abc import Sequence

from jax import lax
from jax.extend.core import JaxprEqn

from zero_jax._grad.microbatches.alignment import Alignment
from zero_jax._grad.microbatches.facts import ADDITIVE, Fact, Pieces
from zero_jax._grad.microbatches.piece_loops import PieceLoops
from zero_jax._grad.microbatches.row_loops import only_sums
from zero_jax._grad.microbatches.row_order import order_after
from zero_jax._jaxpr.factors import Cut, factor_of
from zero_jax._jaxpr.interpret import shape_of
from zero_jax._jaxpr.primitives import POINTWISE, named, operation_of
from zero_jax._jaxpr.rewrite import Atom
from zero_jax._jaxpr.subjaxprs import PortKind, bodies


def cut_by(eqn: JaxprEqn, fact: Fact, alignment: Alignment, loops: PieceLoops) -> Pieces | None:
    """For a Python loop's cut of the rows, or their reshape to `[pieces, rows, ...]`."""
    if eqn in loops.cuts and fact.runs in (None, 1) and not fact.pieces:
        return Pieces(eqn, None)
    if operation_of(eqn) is not lax.reshape_p or eqn.params["dimensions"] or fact.runs != 1:
        return None
    is_cut = alignment.row_dims(eqn, 0) == [0] and alignment.row_dims(eqn) == [1]
    return Pieces(eqn, 0) if is_cut and not fact.pieces else None


def follow(
    eqn: JaxprEqn, facts: Sequence[Fact], result: Fact, alignment: Alignment, loops: PieceLoops
) -> Fact:
    """Completes the fact about a result of an equation that has no body."""
    if not (cut := {i: x.pieces for i, x in enumerate(facts) if x.pieces}):
        return result
    (i, pieces), op = next(iter(cut.items())), operation_of(eqn)
    result = result._replace(pieces=None)
    lost = result if result.interacts else result.losing(pieces.cause)
    totals = [j for j in cut if not facts[j].rows]
    is_scaled = len(totals) == 1 and (op is lax.mul_p or (op, i) == (lax.div_p, 0))
    if eqn not in alignment.eqns or (totals and (result.rows or not (op in ADDITIVE or is_scaled))):
        return lost
    if eqn in loops.joins:
        return result._replace(runs=1) if result.rows else result
    if pieces.dim is None:
        return result._replace(pieces=pieces)
    dims = pieces.dim, alignment.row_dims(eqn, 0), alignment.row_dims(eqn)
    if op is lax.reshape_p and dims == (0, [1], [0]) and not eqn.params["dimensions"]:
        return result._replace(runs=1)
    factor = factor_of(eqn, i, Cut(pieces.dim), shape_of(eqn.invars[i])[pieces.dim])
    if factor is None or any(x and x[1:] != (1, 1) for x in factor.cuts):
        return lost
    for j, (atom, place) in enumerate(zip(eqn.invars, factor.operands, strict=True)):
        dim = place and place.dim
        if (
            dim != cut[j].dim
            if j in cut
            else not (dim is None or _is_uniform(atom, dim, alignment))
        ):
            return lost
    if place := factor.results[0]:
        return result._replace(pieces=pieces._replace(dim=place.dim))
    return result if op in named("dot_general reduce_sum") and not result.rows else lost


def entering(scan: JaxprEqn, facts: Sequence[Fact]) -> tuple[Pieces | None, list[Fact]]:
    """The pieces that a scan runs through, if any, and the facts about its operands."""
    sliced = [i for i, role in bodies(scan)[0].inputs if role is PortKind.SLICED]
    cut = [x for i in sliced if (x := facts[i].pieces) and x.dim == 0]
    is_alike = len(cut) == len(sliced) and bool(cut) and only_sums(scan)

    def entered(i: int, fact: Fact) -> Fact:
        if not (pieces := fact.pieces) or pieces.dim is None or i not in sliced:
            return fact
        if pieces.dim or is_alike:
            return fact._replace(pieces=pieces._replace(dim=pieces.dim - 1 if pieces.dim else None))
        return fact._replace(pieces=None).losing(pieces.cause)

    return cut[0] if is_alike else None, [entered(i, x) for i, x in enumerate(facts)]


def leaving(scan: JaxprEqn, through: Pieces | None, results: Sequence[Fact]) -> list[Fact]:
    """The facts about a scan's results, given the pieces that it has run `through`."""

    def left(fact: Fact, is_stacked: bool) -> Fact:
        if not (pieces := fact.pieces):
            return fact
        if pieces.dim is not None or not through:
            dim = pieces.dim if pieces.dim is None else pieces.dim + is_stacked
            return fact._replace(pieces=pieces._replace(dim=dim))
        if is_stacked:
            return fact._replace(pieces=through)
        summed = fact._replace(pieces=None)
        return summed.losing(pieces.cause) if fact.rows else summed

    roles = (role is PortKind.SLICED for _, role in bodies(scan)[0].outputs)
    return list(map(left, results, roles))


def runs_of_copies(eqn: JaxprEqn, alignment: Alignment) -> int | None:
    """For values that have each been copied to all rows and are joined, as in `repeat(w, n)`."""
    op, dims = operation_of(eqn), alignment.row_dims(eqn, 0) if eqn.invars else []
    if op is lax.concatenate_p and dims == [eqn.params["dimension"]]:
        is_even = len(set(map(shape_of, eqn.invars))) == 1
        return len(eqn.invars) if is_even and len(set(map(id, eqn.invars))) > 1 else None
    if op is not lax.reshape_p or not dims:
        return None
    runs = order_after(eqn, 1, alignment).runs
    differ = not all(_is_uniform(eqn.invars[0], dim, alignment) for dim in range(dims[0]))
    return runs if differ and runs != 1 else None


def _is_uniform(atom: Atom, dim: int, alignment: Alignment) -> bool:
    if shape_of(atom)[dim : dim + 1] in ((), (1,)):
        return True
    if (eqn := alignment.producer(atom)) is None:
        return False
    if operation_of(eqn) is lax.broadcast_in_dim_p:
        dims = eqn.params["broadcast_dimensions"]
        return dim not in dims or _is_uniform(eqn.invars[0], dims.index(dim), alignment)
    return operation_of(eqn) in POINTWISE and all(
        _is_uniform(x, dim, alignment) for x in eqn.invars
    )
