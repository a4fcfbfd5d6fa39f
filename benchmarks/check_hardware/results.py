"""What the checks found, as JSON and as a Markdown table."""

import dataclasses
import json
import pathlib
from typing import Any, Literal

from check_hardware.machine import Machine

Status = Literal["passed", "timed", "skipped", "failed", "not run"]


@dataclasses.dataclass(frozen=True)
class Result:
    """Of one check. "failed" and "not run", which is for lack of time, fail the whole run."""

    status: Status
    summary: str
    figures: dict[str, Any] = dataclasses.field(default_factory=dict)
    log: str = ""
    seconds: float = 0

    @classmethod
    def judged(cls, passed: bool, summary: str, figures: dict[str, Any]) -> "Result":
        return cls("passed" if passed else "failed", summary, figures)


@dataclasses.dataclass
class Report:
    revision: str
    machine: Machine | None = None
    results: dict[str, Result] = dataclasses.field(default_factory=dict)

    @property
    def ok(self) -> bool:
        statuses = {result.status for result in self.results.values()}
        return bool(statuses) and not statuses & {"failed", "not run"}

    @property
    def headline(self) -> str:
        if (machine := self.machine) is None:
            return "JAX did not start."
        if machine.is_cpu:
            return (
                f"No GPU or TPU was used. This is a small run on {machine.count} simulated CPU "
                "device(s), and says nothing about accelerators."
            )
        return f"Run on {machine.count} x {machine.kind}, and measured in {machine.dtype}."

    def write(self, path: pathlib.Path) -> None:
        """Replaces the file in one step, so that it is whole whenever the run ends."""
        fields = {"ok": self.ok, "headline": self.headline} | dataclasses.asdict(self)
        strict = json.loads(json.dumps(fields), parse_constant=str)  # JSON has no NaN.
        draft = path.with_name(f"{path.name}.partial")
        draft.write_text(json.dumps(strict, indent=2) + "\n")
        draft.replace(path)

    def table(self) -> str:
        software = {"zero_jax": self.revision} | (self.machine.software if self.machine else {})
        rows = [("Check", "Result", "Seconds", "Details")] + [
            (name, x.status, f"{x.seconds:.0f}", x.summary.replace("|", "/"))
            for name, x in self.results.items()
        ]
        widths = [max(len(row[i]) for row in rows) for i in range(3)] + [0]
        lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
        statuses = [x.status for x in self.results.values()]
        counts = ", ".join(f"{statuses.count(x)} {x}" for x in dict.fromkeys(statuses))
        return "\n".join(
            [
                self.headline,
                ", ".join(f"{name} {value}" for name, value in software.items()),
                "",
                lines[0],
                "|---|---|---|---|",
                *lines[1:],
                "",
                f"{'OK' if self.ok else 'FAILED'}: {counts}.",
            ]
        )
