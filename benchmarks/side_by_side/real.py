"""The contest on the real model: speed under two caps on memory, and the longest row.

The peers set the caps. Under the roomy one each fits with no checkpoints. The tight one is what the
larger needs when it checkpoints every layer. zero_jax gets what a cap leaves as its budget.
"""

import argparse
import contextlib
import dataclasses
import functools
import math
import sys
import tempfile
from pathlib import Path

from side_by_side import real_results, results, source
from side_by_side.problem import FSDP2, OURS, PEERS, Entry
from side_by_side.progress import say
from side_by_side.real_problem import RealProblem, Savings
from side_by_side.real_results import MIB, described
from side_by_side.runs import Longest, Run, fastest, fewest_checkpoints
from side_by_side.teams import Machine, OverCapError, Team
from side_by_side.worker import Job

_MARGIN, _CAP_UNIT = 1.05, 64 * MIB  # A peak varies by a few percent from run to run.
# What the compiled program and the matmuls' workspaces take. More is left if it is too little.
_RESERVES = 128 * MIB, 256 * MIB, 512 * MIB


class Contest:
    """Runs contenders one at a time, and keeps the runs that fit."""

    def __init__(
        self, problem: RealProblem, machine: Machine, scratch: Path, args: argparse.Namespace
    ):
        self.problem, self.machine, self.scratch, self.args = problem, machine, scratch, args
        self.runs: dict[str, list[Run]] = {}
        self.lean = Savings(problem.layers, reshards=True, tiles_loss=True)

    def attempt(
        self, name: str, savings: Savings, cap: int | None, length: int | None = None
    ) -> Run | None:
        """With a `length`, it takes one step. None if it was stopped."""
        problem = dataclasses.replace(self.problem, length=length or self.problem.length)
        under = f"under {cap // MIB} MiB" if cap else "with no cap"
        say(f"{name}, {problem.length} tokens {under}: {described(name, savings)}")
        # Only a contender's first run finds the cache of PyTorch's compiler cold.
        python = self.args.peer_python if name in PEERS else sys.executable
        job = Job(problem, Entry(name, 3, self.args.dtypes[0]), savings, cap or self.machine.room())
        with contextlib.closing(Team(python, job, self.machine, str(self.scratch / name))) as team:
            try:
                turn = team.take(1 if length else 1 + self.args.real_steps)
            except OverCapError:
                say("    It does not fit")
                return None
        steps = ", ".join(f"{x:.1f}" for x in turn.seconds)
        losses = ", ".join(f"{x:.5f}" for x in turn.losses)
        say(f"    Steps of {steps} s, a peak of {turn.peak // MIB} MiB, and losses of {losses}")
        if not length:
            self.runs.setdefault(name, []).append(Run(savings, turn))
        return Run(savings, turn)

    def extremes(self, peer: str) -> tuple[Run, Run] | None:
        """A peer at its fastest and at its leanest, stopped only if the machine is full."""
        fast = self.attempt(peer, Savings(heap="kept"), None)
        lean = self.attempt(peer, self.lean, None)
        return (fast or lean, lean) if lean else None

    def peer_under(self, peer: str, fast: Run, lean: Run, cap: int) -> Run | None:
        savings = fewest_checkpoints(fast, lean, cap)
        if savings and not self.attempt(peer, savings, cap):
            halfway = (savings.checkpointed + self.problem.layers + 1) // 2
            if halfway < self.problem.layers:
                self.attempt(peer, savings._replace(checkpointed=halfway), cap)
        return fastest(self.runs[peer], cap)

    def ours_under(self, cap: int) -> Run | None:
        runs = (self.attempt(OURS, Savings(reserve=x), cap) for x in _RESERVES)
        return next(filter(None, runs), None)

    def longest(self, name: str, tight: Run, cap: int) -> Longest:
        # Within its own stage 3, DeepSpeed's tiled MLP raised the peak at these lengths.
        savings = tight.savings if name == OURS else self.lean._replace(tiles_mlp=name == FSDP2)

        def peak_at(length: int) -> int | None:
            run = self.attempt(name, savings._replace(heap="returned"), cap, length)
            return run.turn.peak if run else None

        length = self.problem.length
        found = Longest({length: min(x.turn.peak for x in self.runs[name])})
        found.search(peak_at, cap, 2 * length, max(length // 2, 1), self.args.tries)
        return found


def run(
    contenders: list[str], machine: Machine, folder: Path, args: argparse.Namespace
) -> tuple[set[str], list[str]]:
    """Prints the tables. Returns the versions, and whose losses disagree."""
    with tempfile.TemporaryDirectory() as name:
        scratch, dtype = Path(name), args.dtypes[0]
        problem = source.problem_of(folder, scratch, machine.devices, args.real_rows, args.tokens)
        contest = Contest(problem, machine, scratch, args)
        peers = {x: found for x in contenders if x in PEERS and (found := contest.extremes(x))}
        if not peers and not args.caps:
            print("The real model is left out: with no peer to set its caps, it needs --caps.")
            return set(), []
        needs = ([pair[i].turn.peak for pair in peers.values()] for i in range(2))
        caps = [MIB * x for x in args.caps] if args.caps else [_cap_for(max(x)) for x in needs]
        show = functools.partial(print, "", sep="\n", end="\n\n", flush=True)
        for label, cap in zip(("roomy", "tight"), caps, strict=True):
            best = {OURS: contest.ours_under(cap)} if OURS in contenders else {}
            best |= {x: contest.peer_under(x, *pair, cap) for x, pair in peers.items()}
            title = f"The real model, stage 3, {dtype}, under a {label} cap of {cap // MIB} MiB"
            show(title, "", *real_results.speeds(best, contest.runs, problem, machine, dtype))
        if args.tries:
            lengths = {x: contest.longest(x, run, cap) if run else None for x, run in best.items()}
            show(f"The longest row under {cap // MIB} MiB", "", *real_results.lengths(lengths))
    records = {
        f"{name} ({described(name, run.savings)}, run {i + 1})": results.Record(
            version=run.turn.version, losses=run.turn.losses
        )
        for name, runs in contest.runs.items()
        for i, run in enumerate(runs)
    }
    return {x.version for x in records.values()}, results.disagreements(records, dtype)


def _cap_for(peak: int) -> int:
    return math.ceil(_MARGIN * peak / _CAP_UNIT) * _CAP_UNIT
