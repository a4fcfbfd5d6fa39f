"""One process of a contender. It reads a count of steps on each line, and answers in JSON."""

import ctypes
import importlib
import json
import os
import sys
import time
from pathlib import Path
from typing import NamedTuple, Protocol

from side_by_side.problem import Entry, Problem


class Place(NamedTuple):
    """Where a process runs, and how it meets the others."""

    platform: str
    rank: int
    processes: int
    port: int
    folder: str


class Trainer(Protocol):
    version: str

    def load(self, step: int) -> None:
        """Puts a step's batch on the devices."""

    def step(self) -> float:
        """Trains on the batch, waits for the new weights, and returns the loss."""

    def device_peak(self) -> int | None:
        """The most bytes that an accelerator has held."""


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # The libraries print.
    module, problem, entry, place = json.loads(sys.argv[1])
    place = Place(*place)
    if place.platform == "cpu":
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[place.rank % len(cores)]})
    library = importlib.import_module(f"side_by_side.{module}")
    imported = _status("VmRSS")
    trainer: Trainer = library.trainer(Problem(**problem), Entry(*entry), place)
    done = 0
    for line in sys.stdin:  # It ends with the parent.
        Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
        seconds, losses = [], []
        for _ in range(int(line)):
            trainer.load(done)
            start = time.perf_counter()
            losses.append(trainer.step())
            seconds.append(time.perf_counter() - start)
            done += 1
            if done == 1:  # Returns what compiling left behind, where the C library can.
                getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
        peak = trainer.device_peak() or _status("VmHWM") - imported
        answer = {"seconds": seconds, "losses": losses, "peak": peak, "version": trainer.version}
        print(json.dumps(answer), file=answers)
    os._exit(0)  # The others may be gone already, so there is no orderly shutdown to wait for.


def _status(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


if __name__ == "__main__":
    main()
