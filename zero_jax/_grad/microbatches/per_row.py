"""Decides which version of its operands an equation reads, if its result has rows."""

from collections.abc import Mapping, Sequence

from jax import lax
from jax.extend.core import JaxprEqn, Var

from zero_jax._grad.microbatches import padding, pairs, pieces
from zero_jax._grad.microbatches.actions import Action
from zero_jax._grad.microbatches.alignment import Alignment, Extent
from zero_jax._grad.microbatches.facts import COPIES, UNORDERED, Fact, Path, joined
from zero_jax._grad.microbatches.interactions import is_layer
from zero_jax._grad.microbatches.piece_loops import PieceLoops
from zero_jax._grad.microbatches.row_indices import (
    has_whole_labels,
    names_fixed_rows,
    names_rows,
    reads_neighbour,
)
from zero_jax._grad.microbatches.row_order import Order, order_after, uneven_order_after
from zero_jax._grad.microbatches.row_picks import Pick, pick_of
from zero_jax._jaxpr.interpret import has_derivative, is_integer
from zero_jax._jaxpr.primitives import (
    ELEMENTWISE,
    MATMULS,
    POINTWISE,
    REDUCTIONS,
    named,
    operation_of,
)

_TAKES_VALUES = POINTWISE | REDUCTIONS | COPIES | named("dot_general dynamic_slice gather pad")


class PerRow:
    """The equations of one jaxpr. It shares what it is given with that jaxpr's `Scope`.

    Attributes:
      picks: The indices into rows that they have.
    """

    def __init__(
        self,
        alignment: Alignment,
        loops: PieceLoops,
        kept_apart: set[Path],
        facts: Mapping[Var, Fact],
        actions: Mapping[JaxprEqn, Action],
    ):
        self._alignment, self._loops, self._kept_apart = alignment, loops, kept_apart
        self._facts, self._actions = facts, actions
        self.picks: dict[JaxprEqn, Pick | None] = {}

    def result(
        self, eqn: JaxprEqn, path: Path, facts: list[Fact], action: Action, in_rule: bool
    ) -> Fact:
        """The fact about the result. It reads a count's total, but no estimate."""
        op, given, alignment = operation_of(eqn), joined(facts), self._alignment
        order = self._order(eqn, facts)
        cut = pieces.cut_by(eqn, given, alignment, self._loops) if order.relates_rows else None
        pick = self.picks[eqn] = pick_of(eqn, facts, alignment, self._facts)
        if pick and (pick.numbers is None or path in self._kept_apart):
            order = Order(order.runs, True)
        elif pick and facts[1].lost and alignment.extent(eqn.outvars[0]) is Extent.ROWS:
            facts[1] = Fact(rows=True, runs=facts[1].runs)  # Its numbers will be checked.
        has_weights = is_layer(eqn, facts) and not in_rule
        is_grouped = not given.in_row_loop and pairs.groups_by_data(eqn, alignment)
        is_grouped = is_grouped and not facts[1].is_strided
        facts = [
            self._as_index(eqn, i, x, given, action)
            or self._as_value(eqn, x, order, has_weights, bool(given.mixed))
            for i, x in enumerate(facts)
        ]
        action.reads, fact = [x.has_whole for x in facts], joined(facts)
        wraps_around = op is lax.rem_p and fact.reads_position and facts[1].has_whole
        fact = fact._replace(
            rows=True,
            runs=order.runs,
            joints=order.joints,
            is_strided=fact.is_strided or (op is lax.mul_p and fact.positional),
            pooled=False,
            positional=fact.positional and all(x.positional or x.runs is None for x in facts),
            wraps_around=fact.wraps_around or wraps_around,
            pieces=cut or fact.pieces,
        )
        if (order.relates_rows and not cut) or is_grouped or runs_differ(eqn, facts):
            fact = fact._replace(mixed=fact.mixed or eqn).losing(eqn)
        if not fact.separate:
            return fact
        # A layer's input may be normalized by the micro-batch's means. A sum would set its scale.
        return (fact._replace(separate=None) if has_weights and not fact.extensive else fact).own()

    def _order(self, eqn: JaxprEqn, facts: Sequence[Fact]) -> Order:
        alignment = self._alignment
        if reads_neighbour(eqn, facts, alignment) or names_fixed_rows(eqn, facts, alignment):
            return Order(UNORDERED, True)
        # Tokens that were sorted by expert are back in order where they meet the residual stream.
        known = [x for x in facts if x.runs and x.first]
        is_back = operation_of(eqn) is lax.add_p and all(x.runs or x.interacts for x in facts)
        given = joined(known if is_back and known else facts)
        if uneven := uneven_order_after(eqn, facts, alignment):
            return uneven
        if given.runs is None and (runs := pieces.runs_of_copies(eqn, alignment)):
            return Order(runs)
        order = order_after(eqn, given.runs, alignment)
        if given.joints and order_after(eqn, 1, alignment) == Order(1):
            order = order._replace(joints=given.joints)
        return (
            Order(order.runs) if facts and padding.is_cut_off(eqn, facts[0], alignment) else order
        )

    def _as_index(
        self, eqn: JaxprEqn, operand: int, fact: Fact, given: Fact, action: Action
    ) -> Fact | None:
        """Integers may be indices into the micro-batch's own rows, or sizes of their groups."""
        columns = names_rows(eqn, operand, self._alignment)
        is_value = operation_of(eqn) in _TAKES_VALUES or eqn.primitive.name.startswith("random_")
        is_own = any(columns) if columns else not is_value
        has_labels = is_own and not all(columns)
        if has_labels and has_whole_labels(eqn, action, self._alignment, self._actions):
            is_own, action.own_columns = False, columns
        if not (is_integer(eqn.invars[operand]) and (is_own or given.mixed)):
            return None
        mixed = fact.mixed or (eqn if fact.reductions or fact.wraps_around else None)
        own = fact.own()._replace(mixed=mixed, extensive=False)
        is_lost = fact.wraps_around or (fact.positional and not any(columns))
        return own.losing(eqn) if is_lost and fact.has_whole else own

    def _as_value(
        self, eqn: JaxprEqn, fact: Fact, order: Order, has_weights: bool, is_mixed: bool
    ) -> Fact:
        op = operation_of(eqn)
        # A loss may be copied to each row, as `psum` under `vmap` does, and then averaged.
        if fact.is_estimate and fact.varies and op is not lax.broadcast_in_dim_p:
            return fact.apart(eqn)
        if fact.positional and fact.runs is None and has_derivative(eqn):
            return fact.losing(eqn)  # It counts the iterations of a Python loop.
        if fact.positional and order.runs == UNORDERED:
            # The first so many of `nonzero`'s results are those that the micro-batch has.
            if fact.reductions and is_mixed:
                return fact.own()
            return fact.own().losing(eqn) if is_integer(eqn.outvars[0]) else fact.apart(eqn)
        if fact.in_pieces and order.relates_rows and op in named("reshape slice split"):
            return fact.own().losing(eqn)  # The constants may be meant for these pieces.
        is_padded = Extent.PADDED in map(self._alignment.extent, eqn.outvars)
        if op is lax.concatenate_p and is_padded and fact.varies and not fact.rows:
            return fact.apart(eqn)  # Each micro-batch would count it again.
        paths = [x.path for x in fact.reductions if not x.for_rule] if has_weights else []
        if paths and not fact.extensive:
            self._kept_apart.update(paths)
            return fact.apart(eqn)
        return fact


def runs_differ(eqn: JaxprEqn, facts: Sequence[Fact], by_position: bool = False) -> bool:
    """Whether entries of different rows meet, or with `by_position` a row and another's number."""
    if operation_of(eqn) not in ELEMENTWISE | MATMULS:
        return False
    is_unplaced = by_position and any(x.positional for x in facts)
    return is_unplaced or len({x.runs or x.joints for x in facts if not x.positional} - {()}) > 1
