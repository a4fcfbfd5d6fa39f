"""Single runs of the real model under a cap, and the searches that are made of them."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from side_by_side.real_problem import Savings
from side_by_side.teams import Turn

# Sparing a tenth of the layers saves about a fortieth of a step, which is less than the noise.
_WORTH_A_RUN = 0.9


class Run(NamedTuple):
    """Some steps that stayed within their cap."""

    savings: Savings
    turn: Turn

    @property
    def seconds(self) -> float:
        """The first step compiles, so it does not count."""
        return float(np.median(self.turn.seconds[1:]))


def fastest(runs: Iterable[Run], cap: int) -> Run | None:
    return min((x for x in runs if x.turn.peak <= cap), key=lambda x: x.seconds, default=None)


def fewest_checkpoints(fast: Run, lean: Run, cap: int) -> Savings | None:
    """A setting between two others that should just fit, unless one of those is near enough."""
    layers, saved = lean.savings.checkpointed, fast.turn.peak - lean.turn.peak
    if not lean.turn.peak <= cap < fast.turn.peak:
        return None
    count = layers - math.floor(layers * (cap - lean.turn.peak) / saved)
    return lean.savings._replace(checkpointed=count) if count <= _WORTH_A_RUN * layers else None


@dataclasses.dataclass
class Longest:
    """What is known about the longest row that runs under a cap.

    Attributes:
      peaks: For each length that has taken a whole step.
      stopped: The shortest length that has passed the cap.
    """

    peaks: dict[int, int]
    stopped: float = math.inf

    @property
    def ran(self) -> int:
        return max(self.peaks, default=0)

    def search(
        self, peak_at: Callable[[int], int | None], cap: int, guess: int, unit: int, tries: int
    ) -> None:
        """Tries multiples of `unit`. `peak_at` takes a step, or gives None if it was stopped."""
        for _ in range(tries):
            low = self.ran // unit + 1
            length = unit * int(min(max(guess // unit, low), (self.stopped - 1) / unit))
            if length <= self.ran:
                return
            if (peak := peak_at(length)) is None:
                self.stopped = length
            else:
                self.peaks[length] = peak
            guess = self._guess(cap)

    def _guess(self, cap: int) -> int:
        """Memory grows about linearly with the length, unless a budget holds it level."""
        if self.stopped < math.inf:
            return int(self.ran + self.stopped) // 2
        (short, low), *_, (long, high) = sorted(self.peaks.items()) * 2
        slope = (high - low) / max(long - short, 1)
        return min(long + int((cap - high) / slope), 2 * long) if slope > 0 else 2 * long
