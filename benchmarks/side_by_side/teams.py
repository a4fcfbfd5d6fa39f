"""Starts a contender's processes, which then wait for their turns."""

import json
import os
import select
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from side_by_side import memory
from side_by_side.problem import DEEPSPEED, PEERS
from side_by_side.worker import Job

_ROOT = Path(__file__).parents[2]
_PATIENCE_SECONDS, _WATCH_SECONDS = 1800, 0.1
_ON_CPU = {"JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1"}
# Huge pages speed up every contender, since each step maps fresh memory. The caches of small chunks
# would keep freed arrays from merging, and each thread's own arena would keep the others from
# reusing them, so that a peak would be mostly holes.
_MALLOC = "hugetlb=1", "tcache_count=0", "mxfast=0", "arena_max=1"
_HEAPS = {
    "usual": (),
    "kept": ("mmap_max=0", f"trim_threshold={2**40}"),
    "returned": (f"mmap_threshold={2**20}",),
}


class Machine(NamedTuple):
    platform: str
    devices: int
    name: str

    def room(self) -> int:
        """The most that a process can be given. An accelerator's allocator refuses by itself."""
        return int(0.8 * memory.available()) // self.devices if self.platform == "cpu" else 2**50


class Turn(NamedTuple):
    """Some steps. Times and the peak are the worst process's, and losses are the mean."""

    seconds: list[float]
    losses: list[float]
    peak: int
    version: str
    setup: float = 0.0
    budget: int = 0


class OverCapError(Exception):
    """A process took more memory than its cap, or refused to start within it."""


class Team:
    def __init__(self, python: str, job: Job, machine: Machine, cache: str | None = None):
        """With no folder as `cache`, PyTorch's compiler starts cold, as JAX's does."""
        peer = job.entry.contender in PEERS
        # One JAX process drives all of a machine's accelerators.
        count = machine.devices if peer or machine.platform == "cpu" else 1
        self.job, self.machine, self.folder = job, machine, tempfile.TemporaryDirectory()
        cache = cache or self.folder.name
        self.log = Path(self.folder.name, "log")
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        places = [(machine.platform, rank, count, port, self.folder.name) for rank in range(count)]
        with self.log.open("w") as log:
            self.processes = [
                subprocess.Popen(
                    [python, "-m", "side_by_side.worker", job.encoded(), json.dumps(place)],
                    env=_environment(python, job, machine, rank, count, port, cache),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                )
                for rank, place in enumerate(places)
            ]

        self.imported: list[int] = []

    def take(self, steps: int) -> Turn:
        """Raises `OverCapError` as soon as a process passes the cap."""
        if not self.imported:
            self.imported = [answer["imported"] for answer in self._answers()]
        for process in self.processes:
            print(steps, file=process.stdin, flush=True)
        answers = self._answers()
        return Turn(
            np.max([answer["seconds"] for answer in answers], axis=0).tolist(),
            np.mean([answer["losses"] for answer in answers], axis=0).tolist(),
            max(answer["peak"] for answer in answers),
            answers[0]["version"],
            max(answer["setup"] for answer in answers),
            answers[0]["budget"],
        )

    def _answers(self) -> list[dict[str, Any]]:
        pipes = [process.stdout for process in self.processes if process.stdout]
        answers: dict[Any, dict[str, Any]] = {}
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while waiting := [pipe for pipe in pipes if pipe not in answers]:
            ready = select.select(waiting, [], [], _WATCH_SECONDS)[0]
            lines = {pipe: pipe.readline() for pipe in ready}
            answers |= {pipe: json.loads(line) for pipe, line in lines.items() if line}
            self._check([answer.get("peak", 0) for answer in answers.values()])
            if not all(lines.values()) or time.monotonic() > deadline:
                name, log = self.job.entry.contender, self.log.read_text()[-4000:]
                raise RuntimeError(f"{name} stopped:\n{log}")
        return [answers[pipe] for pipe in pipes]

    def _check(self, peaks: list[float]) -> None:
        if self.machine.platform == "cpu":
            pairs = zip(self.processes, self.imported, strict=False)
            peaks += [memory.peak(process.pid) - imported for process, imported in pairs]
        if self.job.cap is not None and max(peaks, default=0) > self.job.cap:
            raise OverCapError(self.job.entry.contender)

    def close(self) -> None:
        for process in reversed(self.processes):
            process.kill()
            process.communicate()
        self.folder.cleanup()


def _environment(
    python: str, job: Job, machine: Machine, rank: int, count: int, port: int, cache: str
) -> dict[str, str]:
    paths = [_ROOT, _ROOT / "benchmarks", _ROOT / "examples"]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PATH": os.pathsep.join([str(Path(python).parent), os.environ["PATH"]]),  # ninja
        "TORCHINDUCTOR_CACHE_DIR": cache,
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_SIZE"), str(count)),
    }
    if job.entry.contender == DEEPSPEED or (job.entry.contender in PEERS and job.savings):
        environment["DS_ACCELERATOR"] = "cpu" if machine.platform == "cpu" else "cuda"
    if machine.platform == "cpu":
        heap = job.savings.heap if job.savings else "usual"
        malloc = _MALLOC + _HEAPS[heap]
        if heap == "returned":
            # XLA's matmuls queue tasks for other threads. With none, those pile up for a step.
            environment["PJRT_NPROC"] = "2"
        environment |= _ON_CPU | {"GLIBC_TUNABLES": ":".join(f"glibc.malloc.{x}" for x in malloc)}
    return environment
