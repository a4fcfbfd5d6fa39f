"""The record of what a program leaves to the compiler in place of gathering it at use."""

import dataclasses
import enum
from typing import NamedTuple


class Effect(enum.Enum):
    GATHERED = "gathered whole, and the compiler sums the gradient"
    COMPUTED = "computed ahead of its use, in a layout that the compiler chooses"


@dataclasses.dataclass(frozen=True)
class Fallback:
    """A use of weights that is left to the compiler.

    Attributes:
      weights: Their paths within the params.
      operation: What consumes them.
      effect: What happens instead.
    """

    weights: tuple[str, ...]
    operation: str
    effect: str


class GatheredAtUse(NamedTuple):
    """The note on each output of `gather_at_use`. Without one, no weight is known to be so.

    Attributes:
      fallbacks: The uses that are left to the compiler.
      frozen: The bytes of the weights that came from a later argument or a closure.
    """

    fallbacks: tuple[Fallback, ...]
    frozen: int = 0
