"""Lets the processes of a job fail together, so that none is left waiting for another."""

import contextlib
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils

from zero_jax._trees import Leaf

_MESSAGE_BYTES = 1024


def spans_processes(leaves: Sequence[Leaf]) -> bool:
    arrays = jax.tree.leaves([leaf.value for leaf in leaves])
    if any(isinstance(x, jax.core.Tracer) for x in arrays):
        raise TypeError("Weights are read and written by the host, so call this outside `jit`.")
    shardings = (getattr(x, "sharding", None) for x in arrays)
    return any(sharding and not sharding.is_fully_addressable for sharding in shardings)


@contextlib.contextmanager
def failing_together(leaves: Sequence[Leaf]) -> Iterator[None]:
    """If the block raises in one of the processes that hold `leaves`, it raises in all."""
    if not spans_processes(leaves):
        yield
        return
    try:
        yield
    except Exception as error:
        _exchange(f"{type(error).__name__}: {error}")
        raise
    for process, message in enumerate(_exchange("")):
        if message:
            raise RuntimeError(f"Process {process} failed with {message}")


def _exchange(message: str) -> list[str]:
    padded = message.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
    rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    return [row.tobytes().decode(errors="ignore").strip() for row in rows]
