"""What was measured of each contender, the check of its losses, and the tables."""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np

from side_by_side.problem import ALONE, KEPT, OURS, PEERS, PLAIN, QUANTIZED
from side_by_side.teams import Turn

# Rounding makes runs drift apart, so only the first steps are compared.
COMPARED_STEPS = 10
TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-3, QUANTIZED: 1e-2}


@dataclasses.dataclass
class Record:
    """One contender's turns. Times and bytes are for each link, with None for full speed."""

    first_step: float = 0.0
    peak: int = 0
    version: str = ""
    losses: list[float] = dataclasses.field(default_factory=list)
    seconds: dict[float | None, list[float]] = dataclasses.field(default_factory=dict)
    wire: list[float] = dataclasses.field(default_factory=list)

    def warm_up(self, turn: Turn) -> None:
        if not self.losses:
            self.first_step, self.version, self.losses = turn.seconds[0], turn.version, turn.losses

    def add(self, link: float | None, turn: Turn, wire: int | None) -> None:
        self.seconds.setdefault(link, []).extend(turn.seconds)
        self.peak = max(self.peak, turn.peak)
        self.wire += [] if wire is None else [wire / len(turn.seconds)]

    def median(self, link: float | None) -> float:
        return float(np.median(self.seconds[link]))


def loss_errors(records: Mapping[str, Record]) -> dict[str, float]:
    """The worst relative distance from plain `jit`, or else from the first contender."""
    trained = {name: np.array(x.losses) for name, x in records.items() if name != ALONE}
    reference = trained.get(PLAIN, next(iter(trained.values()), np.ones(0)))
    others = {name: x for name, x in trained.items() if x is not reference}
    return {name: float(np.max(np.abs(x / reference - 1))) for name, x in others.items()}


def disagreements(records: Mapping[str, Record], dtype: str) -> list[str]:
    errors = loss_errors(records)
    return [x for x in errors if not errors[x] <= TOLERANCES.get(x, TOLERANCES[dtype])]


def table(records: Mapping[str, Record]) -> Iterator[str]:
    """Markdown. Seconds are the median, and in brackets the quartiles."""
    links, errors = list(next(iter(records.values())).seconds), loss_errors(records)
    names = ["Full speed" if link is None else f"{link:g} Gbit/s" for link in links]
    header = ["", *names, "MB a step", "Peak MiB", "Compile, s", "Last loss", "Loss error"]
    yield row(header)
    yield "|---" * len(header) + "|"
    for name, x in records.items():
        spreads = (np.percentile(x.seconds[link], [50, 25, 75]) for link in links)
        times = ["{:.3f} ({:.3f}-{:.3f})".format(*spread) for spread in spreads]
        wire = f"{np.median(x.wire) / 1e6:.0f}" if x.wire else ""
        losses = [
            "" if name == ALONE else f"{x.losses[-1]:.4f}",
            f"{errors[name]:.0e}" if name in errors else "",
        ]
        compiling = f"{x.first_step - x.median(links[0]):.0f}"
        yield row([name, *times, wire, f"{x.peak / 2**20:.0f}", compiling, *losses])
    yield ""
    for link, label in zip(links, names, strict=True):
        for ours in (name for name in (OURS, KEPT, QUANTIZED) if name in records):
            ratios = [
                f"{records[rival].median(link) / records[ours].median(link):.2f} times {rival}"
                for rival in (*PEERS, PLAIN, ALONE)
                if rival in records
            ]
            if ratios:
                yield f"{label}, {ours}: speed is {', '.join(ratios)}"


def row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"
