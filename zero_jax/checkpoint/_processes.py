"""Keeps the processes of a run in step, so that none waits for one that has failed."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

_MESSAGE_BYTES = 1 << 14
# The errors that callers may want to tell apart, most specific first.
_KINDS = (FileExistsError, FileNotFoundError, OSError, TypeError, ValueError, RuntimeError)


def is_primary() -> bool:
    return jax.process_index() == 0


def from_each(value: Any) -> list[Any]:
    """Returns every process's small JSON value. It is a collective, for the main thread."""
    if jax.process_count() == 1:
        return [value]
    message = np.frombuffer(json.dumps(value).encode().ljust(_MESSAGE_BYTES), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(message)]


def shared(error: Exception | None) -> Exception | None:
    """Returns the error of the last process that has one, if any has.

    The first process reports on the others' work, so its error may be a mere result of theirs.
    """
    reports = from_each(None if error is None else _report(error))
    process = max((i for i, report in enumerate(reports) if report), default=None)
    if process is None or reports[process] == reports[jax.process_index()]:
        return error
    kind, code, text = reports[process]
    message = f"In process {process}: {text}"
    theirs = OSError(code, message) if code else _KINDS[kind](message)
    theirs.__context__ = error
    return theirs


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Waits for every process to leave the block, and raises in all if it raised in any."""
    error = None
    try:
        yield
    except Exception as caught:
        error = caught
    if error := shared(error):
        raise error


def _report(error: Exception) -> list[Any]:
    kind = next((i for i, kind in enumerate(_KINDS) if isinstance(error, kind)), -1)
    code, text = getattr(error, "errno", None), str(error)
    text = text.removeprefix(f"[Errno {code}] ")
    return [kind, code, text[: _MESSAGE_BYTES // 16]]  # JSON takes up to 12 bytes a character.
