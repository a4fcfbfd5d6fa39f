"""Runs checks in another process, so that a crash or a hang costs only the check that it hit.

One such process lives at a time, and this one starts no backend: a TPU admits a single process,
and the first on a GPU takes most of its memory.
"""

import dataclasses
import faulthandler
import multiprocessing
import os
import pathlib
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from check_hardware.machine import Machine
from check_hardware.results import Result, Status

LONGEST = 120  # Seconds for one check.
_TO_END = 5  # Seconds for a process to let go of its devices.
_LOG_TAIL = 8000


class Check(NamedTuple):
    """Something to run in the worker.

    Attributes:
      run: It must be picklable.
      fresh: Whether it needs a process in which nothing has run yet.
      optional: Whether the whole run can pass if there is no time for it.
    """

    name: str
    run: Callable[[], Result]
    fresh: bool = False
    optional: bool = False


class Failure(Exception):
    """A call in the worker raised, crashed or took too long."""

    def __init__(self, result: Result):
        self.result = result


class Worker:
    """A process that holds the devices. It starts when needed, and again after any failure."""

    def __init__(self, deadline: float):
        self._deadline = deadline - _TO_END
        self._process: Any = None
        self._folder = tempfile.TemporaryDirectory()
        self._log = pathlib.Path(self._folder.name, "log")

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: Any) -> None:
        self._stop()
        self._folder.cleanup()

    def start(self) -> Machine:
        self._stop()
        self._log.touch()
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._log))
        process.start()
        self._process = process
        theirs.close()
        return self._call(Machine.present)

    def run(self, checks: Sequence[Check]) -> Iterator[tuple[str, Result]]:
        """Leaves out the checks for which there is no time."""
        for check in checks:
            if (start := time.monotonic()) >= self._deadline:
                return
            try:
                if check.fresh or self._process is None:
                    self._restart()
                result = self._call(check.run)
            except Failure as failure:
                result = failure.result
            yield check.name, dataclasses.replace(result, seconds=time.monotonic() - start)

    def _restart(self) -> None:
        try:
            self.start()
        except Failure:  # The driver may not yet have taken the devices back from the last process.
            time.sleep(min(_TO_END, self._seconds_left()))
            self.start()

    def _seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def _call(self, fn: Callable[[], Any]) -> Any:
        limit, logged = min(LONGEST, self._seconds_left()), self._log.stat().st_size
        status: Status = "failed"
        try:
            self._pipe.send(fn)
            if self._pipe.poll(limit):
                error, value = self._pipe.recv()
                if not error:
                    return value
            else:
                self._process.kill()
                error = f"stopped after {limit:.0f} s: it may hang"
                if limit < LONGEST:
                    status, error = "not run", "stopped when the time was up"
        except (EOFError, OSError):
            self._process.join(_TO_END)
            error = f"the process crashed with exit code {self._process.exitcode}"
        self._stop()  # An error on a GPU can spoil all that follows in its process.
        log = self._log.read_bytes()[logged:].decode(errors="replace")
        raise Failure(Result(status, error, log=log[-_LOG_TAIL:]))

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            self._pipe.close()
            process.join(_TO_END)
            process.kill()
            process.join(_TO_END)


def _serve(pipe: Connection, log: pathlib.Path) -> None:
    with log.open("ab") as file:
        for stream in (1, 2):  # Those of XLA and the drivers too.
            os.dup2(file.fileno(), stream)
    faulthandler.enable()
    while True:
        try:
            fn = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((None, fn()))
        except Exception as error:
            traceback.print_exc()
            first_line = str(error).strip().partition("\n")[0]
            pipe.send((f"{type(error).__name__}: {first_line}"[:200], None))
