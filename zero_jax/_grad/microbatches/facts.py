"""What is known about each value of a micro-batch's program, in relation to the whole batch's.

A value may have a *whole* version. For a value with rows, that is its slice of what the whole
batch's program computes. For a count it is the total over micro-batches, which an earlier pass
takes. For a sum that is differentiated it is an *estimate*: the micro-batch's sum times their
number. If the loss is linear in its estimates, its mean over micro-batches is exact.
"""

import enum
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from zero_jax._jaxpr.interpret import aval_of
from zero_jax._jaxpr.primitives import HINTS, MOVEMENT, name_of, named, operation_of

COPIES = (
    (MOVEMENT - {lax.stop_gradient_p})
    | HINTS
    | named("convert_element_type device_put optimization_barrier pvary stage tile")
)
ADDITIVE = COPIES | named(
    """add add_any cumsum dynamic_update_slice gather neg pad psum psum_invariant reduce_sum rev
    scatter scatter-add scatter-sub select_n sub"""
)
SCATTERS = named("scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub")
_BILINEAR = named("mul dot_general")

Path = tuple[int, ...]
UNORDERED = 0  # In place of a number of runs.


class Pairs(enum.IntEnum):
    """What is known about a value that has rows along two dimensions (see `pairs`)."""

    NONE = 0
    PIECE = 1  # It is one of the blocks on the diagonal of the whole batch's.
    BLOCKS = 2  # In the whole batch, it is zero for rows of different micro-batches.


class Form(enum.IntEnum):
    """What the rows of a value have in common (see `totals`)."""

    NONE = 0
    COPIES = 1  # They are all the same.
    RUNNING_SUM = 2  # The last is their total.
    RANKED = 3  # They have been compared with each other.
    INDEX = 4  # Each is its own number, which a loop has counted.
    NEIGHBOUR = 5  # Each is the number of another row.
    MAXIMUM = 6  # Only their largest entry is left.


class Interaction(enum.IntEnum):
    """Where rows are known to interact on the way to a value (see `interactions`)."""

    NONE = 0
    IN_MODEL = 1  # A layer has come after it, or it is among the data alone.
    IN_LOSS = 2


class First(enum.IntEnum):
    """The row of the batch with which a value begins. A fraction of the rows names any other."""

    FIRST = 2
    PICKED = 3  # An index has chosen it.
    UNKNOWN = 4


class Pieces(NamedTuple):
    """The equation that has cut the rows, and the pieces' dimension. None in a loop over them."""

    cause: JaxprEqn
    dim: int | None


class Padding(NamedTuple):
    """The size of a dimension of rows before it was padded, and its runs."""

    size: int
    runs: int | None


class Reduction(NamedTuple):
    """One reduction over the rows.

    Attributes:
      path: Where it is: the position of each equation and body around it, and of its result.
      level: The pass that takes its total, from 1. It reads only the totals of earlier ones.
      varies: Whether it is differentiated.
      is_plain: Whether what it reduces has no whole version.
      for_rule: Whether the value at hand reads it only in the rule of a custom derivative.
    """

    path: Path
    level: int
    varies: bool
    is_plain: bool
    for_rule: bool = False


class Fact(NamedTuple):
    """What is known about a value.

    Attributes:
      rows: Whether it belongs to particular rows.
      runs: How many times it runs through the rows (see `row_order`), or None if any order fits.
      joints: Where each of those ends, as a fraction of all, if they differ in length.
      in_row_loop: Whether it does so by differing between the iterations of a loop over rows.
      pairs: Whether it does so along two dimensions, and still is a piece of the whole batch's.
      pieces: Whether they are cut into a fixed number of pieces (see `pieces`).
      padding: Whether they are padded (see `padding`).
      fill: The value of the padding, or of all entries if it is a constant, if that is known.
      form: What one of its rows says about all of them.
      pooled: Whether it has no rows, but is made from some.
      varies: Whether it is differentiated.
      extensive: Whether it is made with a sum over rows that no count has divided.
      has_whole: Whether it has a whole version.
      positional: Whether that is made of row numbers or constants alone.
      reads_position: Whether a row's position has gone into it, with or without its data.
      is_strided: Whether that position was scaled, which leaves room for each row's own entries.
      in_pieces: Whether it reads constants that would be the micro-batch's own, if its rows were
        cut into equal pieces. Signs for two halves are such.
      wraps_around: Whether a position on the way to it was taken modulo the batch's size.
      reductions: Those that it reads.
      nonlinear: Whether that is not linear in its estimates.
      mixes_scales: Whether it adds an estimate to a term with another divisor.
      separate: Where the rows interact in such a way that it is the micro-batch's own.
      mixed: Where the rows interact on the way to it.
      interacts: Whether rows are known to interact on the way to it.
      lost: Where it became the micro-batch's own, if that is not the reason.
      is_misplaced: Whether that may have given a row another result than in the whole batch.
      first: Its first row, or None if it is not made from the batch.
      is_drawn: Whether it is made of random numbers.
      blended: Whether its entries are made of several rows each.
      curved: Whether they are not linear in those.
    """

    rows: bool = False
    runs: int | None = None
    joints: tuple[Fraction, ...] = ()
    in_row_loop: bool = False
    pairs: Pairs = Pairs.NONE
    pieces: Pieces | None = None
    padding: Padding | None = None
    fill: float | None = None
    form: Form = Form.NONE
    pooled: bool = False
    varies: bool = False
    extensive: bool = False
    has_whole: bool = False
    positional: bool = False
    reads_position: bool = False
    is_strided: bool = False
    in_pieces: bool = False
    wraps_around: bool = False
    reductions: frozenset[Reduction] = frozenset()
    nonlinear: bool = False
    mixes_scales: bool = False
    separate: JaxprEqn | None = None
    mixed: JaxprEqn | None = None
    interacts: Interaction = Interaction.NONE
    lost: JaxprEqn | None = None
    is_misplaced: bool = False
    first: First | Fraction | None = None
    is_drawn: bool = False
    blended: bool = False
    curved: bool = False

    @property
    def is_estimate(self) -> bool:
        return any(reduction.varies for reduction in self.reductions)

    @property
    def counts(self) -> frozenset[Reduction]:
        return frozenset(reduction for reduction in self.reductions if not reduction.varies)

    @property
    def level(self) -> int:
        return max((reduction.level for reduction in self.reductions), default=0)

    def own(self) -> "Fact":
        """The same value without its whole version."""
        names = "has_whole", "positional", "in_pieces", "nonlinear", "mixes_scales"
        flags = dict.fromkeys(names, False)
        return self._replace(reductions=frozenset(), **flags)  # type: ignore[arg-type]

    def apart(self, cause: JaxprEqn) -> "Fact":
        fact, cause = (self, self.separate) if self.separate else (self.losing(cause), cause)
        return fact.own()._replace(separate=cause, mixed=self.mixed or cause, pairs=Pairs.NONE)

    def losing(self, cause: JaxprEqn) -> "Fact":
        return self._replace(lost=self.lost or cause, is_misplaced=True)

    def found(self) -> "Fact":
        return self._replace(lost=None, is_misplaced=False)


BY_POSITION = Fact(rows=True, runs=1, has_whole=True, positional=True, reads_position=True)


def joined(facts: Sequence[Fact]) -> Fact:
    """The fact about a value that is made from all of these."""
    if not facts:
        return Fact()
    either = Fact._make(next(filter(None, field), field[0]) for field in zip(*facts, strict=True))
    runs = {fact.runs for fact in facts} - {None}
    fills = {fact.fill for fact in facts}
    return either._replace(
        interacts=max(fact.interacts for fact in facts),
        fill=fills.pop() if len(fills) == 1 else None,
        runs=UNORDERED if len(runs) > 1 else next(iter(runs), None),
        reductions=frozenset().union(*(fact.reductions for fact in facts)),
    )


def without_rows(eqn: JaxprEqn, facts: Sequence[Fact]) -> Fact:
    """The fact about the result of an equation that has no rows on either side."""
    op, fact = operation_of(eqn), joined(facts)

    def is_linear_in(operands: list[bool]) -> bool:
        if op in _BILINEAR or op is lax.div_p:
            return sum(operands) == 1 and (op is not lax.div_p or operands[0])
        return op in ADDITIVE and jnp.issubdtype(aval_of(eqn.outvars[0]).dtype, jnp.inexact)

    from_the_batch = [x.has_whole or bool(x.separate) for x in facts]
    if op is lax.div_p and facts[0].extensive and from_the_batch[1]:
        fact = fact._replace(extensive=False)
    if not fact.has_whole:
        return fact
    # A term that is the micro-batch's own may be added to others. What scales it is its own too.
    if fact.separate and not is_linear_in(from_the_batch):
        return fact.own()
    if not fact.is_estimate:
        return fact
    scales = {(x.is_estimate, x.extensive, x.counts) for x in facts if x.varies}
    return fact._replace(
        nonlinear=fact.nonlinear or not is_linear_in([x.is_estimate for x in facts]),
        mixes_scales=fact.mixes_scales or (op in ADDITIVE and len(scales) > 1),
    )


def pooled(fact: Fact) -> Fact:
    """The fact about a value without rows that is made from one with them."""
    if fact.in_row_loop:
        return fact
    return fact._replace(
        rows=False,
        runs=None,
        joints=(),
        padding=None,
        fill=None,
        positional=False,
        in_pieces=False,
        pooled=fact.rows or fact.pooled,
    )


def plain(fact: Fact, eqn: JaxprEqn) -> Fact:
    """The fact about a value that passes through an equation which follows no pairs or form."""
    return (fact.apart(eqn) if fact.pairs else fact)._replace(form=Form.NONE)


def has_line(eqn: JaxprEqn) -> bool:
    return bool(source_info_util.summarize(eqn.source_info))


def blamed(eqn: JaxprEqn, call: JaxprEqn) -> JaxprEqn:
    """A call, in place of an equation within it that has no line in the user's code."""
    return eqn if has_line(eqn) else call


def located(fact: Fact, call: JaxprEqn) -> Fact:
    causes = {x: getattr(fact, x) for x in ("separate", "mixed", "lost")}
    return fact._replace(**{name: blamed(x, call) for name, x in causes.items() if x})  # type: ignore[arg-type]


def title(eqn: JaxprEqn) -> str:
    return eqn.params.get("name") or name_of(eqn)


def describe(eqn: JaxprEqn) -> str:
    return f"{title(eqn)} at {source_info_util.summarize(eqn.source_info)}"
