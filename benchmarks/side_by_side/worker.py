"""One process of a contender. It reads a count of steps on each line, and answers in JSON."""

import dataclasses
import importlib
import json
import math
import os
import sys
import time
from typing import NamedTuple, Protocol, TextIO

from side_by_side import memory
from side_by_side.problem import PEERS, Entry, Problem
from side_by_side.real_problem import RealProblem, Savings


class Job(NamedTuple):
    """What a contender trains. The real model has `savings`, and a `cap` on a process's bytes."""

    problem: Problem | RealProblem
    entry: Entry
    savings: Savings | None = None
    cap: int | None = None

    def encoded(self) -> str:
        return json.dumps([dataclasses.asdict(self.problem), *self[1:]])

    @classmethod
    def decoded(cls, text: str) -> "Job":
        problem, entry, savings, cap = json.loads(text)
        if savings is None:
            return cls(Problem(**problem), Entry(*entry), None, cap)
        return cls(RealProblem(**problem), Entry(*entry), Savings(*savings), cap)


class Place(NamedTuple):
    """Where a process runs, how it meets the others, and the bytes that its imports take."""

    platform: str
    rank: int
    processes: int
    port: int
    folder: str
    imported: int = 0

    def held(self) -> int:
        memory.trim()
        return memory.resident() - self.imported


class Trainer(Protocol):
    version: str
    budget: int  # For activations, or 0 if it has none.

    def load(self, step: int) -> None:
        """Puts a step's batch on the devices."""

    def step(self) -> float:
        """Trains on the batch, waits for the new weights, and returns the loss."""

    def device_peak(self) -> int | None:
        """The most bytes that an accelerator has held."""


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # The libraries print.
    try:
        serve(Job.decoded(sys.argv[1]), Place(*json.loads(sys.argv[2])), answers)
    except Exception as error:
        # PyTorch and JAX each have their own error for a full accelerator.
        if not isinstance(error, MemoryError) and "out of memory" not in str(error).lower():
            raise
        print(json.dumps({"peak": math.inf}), file=answers)
        sys.stdin.read()  # If it ended now, the others would fail first.
    os._exit(0)  # The others may be gone already, so there is no orderly shutdown to wait for.


def serve(job: Job, place: Place, answers: TextIO) -> None:
    if place.platform == "cpu":
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[place.rank % len(cores)]})
    in_jax = "with_jax" if isinstance(job.problem, Problem) else "with_budget"
    module = "with_torch" if job.entry.contender in PEERS else in_jax
    library = importlib.import_module(f"side_by_side.{module}")
    place = place._replace(imported=memory.resident())
    print(json.dumps({"imported": place.imported}), file=answers)
    start = time.perf_counter()
    trainer: Trainer = library.trainer(job, place)
    memory.trim()
    setup, done = time.perf_counter() - start, 0
    for line in sys.stdin:  # It ends with the parent.
        if done:
            memory.forget_peak()
        seconds, losses = [], []
        for _ in range(int(line)):
            trainer.load(done)
            start = time.perf_counter()
            losses.append(trainer.step())
            seconds.append(time.perf_counter() - start)
            done += 1
            if done == 1:
                memory.trim()
        answer = {
            "seconds": seconds,
            "losses": losses,
            "peak": trainer.device_peak() or memory.peak() - place.imported,
            "version": trainer.version,
            "setup": setup,
            "budget": trainer.budget,
        }
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    main()
