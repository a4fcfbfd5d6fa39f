"""The tables of the real model."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from side_by_side.problem import OURS
from side_by_side.real_problem import RealProblem, Savings
from side_by_side.results import row
from side_by_side.runs import Longest, Run
from side_by_side.teams import Machine

MIB = 2**20
# The makers' dense TFLOPs in bf16, by JAX's name for a device.
PEAK_TFLOPS = {
    "NVIDIA L4": 121,
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H200": 989,
    "NVIDIA B200": 2250,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v5p": 459,
    "TPU v6 lite": 918,
}


def described(name: str, savings: Savings) -> str:
    if name == OURS:
        lean = ", heap returned, scheduled for memory" * (savings.heap == "returned")
        return f"as written, {savings.reserve // MIB} MiB in reserve{lean}"
    tiled = [x for x, on in (("loss", savings.tiles_loss), ("MLP", savings.tiles_mlp)) if on]
    parts = [f"{savings.checkpointed} layers checkpointed", *(f"tiled {x}" for x in tiled)]
    parts += ["weights kept"] * (not savings.reshards)
    return ", ".join(parts + [f"heap {savings.heap}"] * (savings.heap != "usual"))


def speeds(
    best: Mapping[str, Run | None],
    runs: Mapping[str, Sequence[Run]],
    problem: RealProblem,
    machine: Machine,
    dtype: str,
) -> Iterator[str]:
    """Markdown. The time to the first step's end is from the imports on, with a cold cache."""
    peak = PEAK_TFLOPS.get(machine.name) if dtype == "bfloat16" else None
    header = ["", "Tokens a second", "Seconds a step", "MFU" if peak else "GFLOPs a device"]
    header += ["Peak MiB", "First step, s", "Last loss", "Loss error", "Settings"]
    yield row(header)
    yield "|---" * len(header) + "|"
    for name, run in best.items():
        if run is None:
            yield row([name, "Does not fit", *[""] * (len(header) - 2)])
            continue
        turn, rate = run.turn, problem.rows * problem.length / run.seconds
        cold, reference = turn if name == OURS else runs[name][0].turn, next(iter(runs.values()))[0]
        flops = rate * problem.flops_a_token()
        cells = [
            f"{rate * problem.devices:.0f}",
            f"{run.seconds:.3f} ({min(turn.seconds[1:]):.3f}-{max(turn.seconds[1:]):.3f})",
            f"{flops / peak / 1e12:.1%}" if peak else f"{flops / 1e9:.0f}",
            f"{turn.peak // MIB}",
            f"{cold.setup + cold.seconds[0]:.0f}",
            f"{turn.losses[-1]:.4f}",
            f"{np.max(np.abs(np.divide(turn.losses, reference.turn.losses) - 1)):.0e}",
            f"a budget of {turn.budget // MIB} MiB"
            if turn.budget
            else described(name, run.savings),
        ]
        yield row([name, *cells])
    yield from _ratio("speed", {name: 1 / run.seconds for name, run in best.items() if run})


def lengths(found: Mapping[str, Longest | None]) -> Iterator[str]:
    yield row(["", "Longest that ran", "Its peak, MiB", "Shortest that was stopped"])
    yield "|---" * 4 + "|"
    for name, x in found.items():
        if x is None:
            yield row([name, "Does not fit", "", ""])
        else:
            stopped = f"{x.stopped}" if x.stopped < math.inf else "None was"
            yield row([name, f"{x.ran}", f"{x.peaks[x.ran] // MIB}", stopped])
    if any(x and x.stopped == math.inf for x in found.values()):
        yield "\nNot all have been stopped, so the longest is not known. Pass more --tries."
    else:
        yield from _ratio("longest row", {name: x.ran for name, x in found.items() if x})


def _ratio(what: str, figures: Mapping[str, float]) -> Iterator[str]:
    if OURS in figures and len(figures) > 1:
        ratios = (
            f"{figures[OURS] / x:.2f} times {name}" for name, x in figures.items() if name != OURS
        )
        yield f"\n{OURS}: {what} is {', '.join(ratios)}"
