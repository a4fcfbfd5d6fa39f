"""Starts a contender's processes, which then wait for their turns."""

import dataclasses
import json
import os
import select
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from side_by_side.problem import DEEPSPEED, PEERS, Entry, Problem

_ROOT = Path(__file__).parents[2]
_PATIENCE_SECONDS = 1800
_ON_CPU = {
    "JAX_PLATFORMS": "cpu",
    "OMP_NUM_THREADS": "1",
    # Huge pages speed up every contender, since each step maps fresh memory.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


class Machine(NamedTuple):
    platform: str
    devices: int
    name: str


class Turn(NamedTuple):
    """Some steps. Times and the peak are the worst process's, and losses are the mean."""

    seconds: list[float]
    losses: list[float]
    peak: int
    version: str


class Team:
    def __init__(self, python: str, problem: Problem, entry: Entry, machine: Machine):
        peer = entry.contender in PEERS
        # One JAX process drives all of a machine's accelerators.
        count = machine.devices if peer or machine.platform == "cpu" else 1
        self.entry, self.folder = entry, tempfile.TemporaryDirectory()
        self.log = Path(self.folder.name, "log")
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        job = ["with_torch" if peer else "with_jax", dataclasses.asdict(problem), entry]
        places = [(machine.platform, rank, count, port, self.folder.name) for rank in range(count)]
        with self.log.open("w") as log:
            self.processes = [
                subprocess.Popen(
                    [python, "-m", "side_by_side.worker", json.dumps([*job, place])],
                    env=_environment(python, entry, machine, rank, count, port, self.folder.name),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                )
                for rank, place in enumerate(places)
            ]

    def take(self, steps: int) -> Turn:
        for process in self.processes:
            print(steps, file=process.stdin, flush=True)
        answers, waiting = [], [process.stdout for process in self.processes if process.stdout]
        while waiting:
            ready = select.select(waiting, [], [], _PATIENCE_SECONDS)[0]
            if not ready or not (line := ready[0].readline()):
                raise RuntimeError(
                    f"{self.entry.contender} stopped:\n{self.log.read_text()[-4000:]}"
                )
            answers.append(json.loads(line))
            waiting.remove(ready[0])
        return Turn(
            np.max([answer["seconds"] for answer in answers], axis=0).tolist(),
            np.mean([answer["losses"] for answer in answers], axis=0).tolist(),
            max(answer["peak"] for answer in answers),
            answers[0]["version"],
        )

    def close(self) -> None:
        for process in reversed(self.processes):
            process.kill()
            process.communicate()
        self.folder.cleanup()


def _environment(
    python: str, entry: Entry, machine: Machine, rank: int, count: int, port: int, folder: str
) -> dict[str, str]:
    paths = [_ROOT, _ROOT / "benchmarks", _ROOT / "examples"]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PATH": os.pathsep.join([str(Path(python).parent), os.environ["PATH"]]),  # ninja
        "TORCHINDUCTOR_CACHE_DIR": folder,  # A cold cache, as JAX has.
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_SIZE"), str(count)),
    }
    if entry.contender == DEEPSPEED:
        environment["DS_ACCELERATOR"] = "cpu" if machine.platform == "cpu" else "cuda"
    if machine.platform == "cpu":
        environment |= _ON_CPU
    return environment
