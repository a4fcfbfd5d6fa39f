"""What the analysis of a loss tells its rewriting to do at each equation."""

import dataclasses
import enum
from typing import Any

from zero_jax._grad.microbatches.facts import Fact, Reduction


class How(enum.Enum):
    """How the whole versions of an equation's results are computed."""

    REPEAT = enum.auto()  # By the same equation, on the whole versions of its operands.
    OFFSET = enum.auto()  # Row numbers count from the micro-batch's first row.
    SHIFT = enum.auto()  # So does a slice that takes an entry for each row from a table.
    ENTER = enum.auto()  # Within its bodies.
    RESCALE = enum.auto()  # By the factor that its body gives, since its own rule must run.
    DERIVE = enum.auto()  # Within its body, and its derivative within its rule.


@dataclasses.dataclass
class Action:
    """What to do at one equation.

    Attributes:
      how: How its results' whole versions are computed, before any reduction.
      reads: The operands whose whole version it reads.
      results: The facts about its results.
      constants: The whole batch's values of operands that are constants.
      supplied: The operands that are computed from the whole batch's inputs.
      reductions: The results that are reduced over micro-batches, each with its function, and the
        operand that holds what it starts from.
      rows: For `DERIVE`, which cotangents of its operands and then of its results have rows.
      own_columns: For a gather or a scatter, the columns of its index that name rows.
      counters: For a loop over rows, the operands that its counters start from.
    """

    how: How
    reads: list[bool]
    results: list[Fact]
    constants: dict[int, Any] = dataclasses.field(default_factory=dict)
    supplied: list[int] = dataclasses.field(default_factory=list)
    reductions: dict[int, tuple[Reduction, Any, int | None]] = dataclasses.field(
        default_factory=dict
    )
    rows: list[bool] = dataclasses.field(default_factory=list)
    own_columns: list[bool] = dataclasses.field(default_factory=list)
    counters: list[int] = dataclasses.field(default_factory=list)
