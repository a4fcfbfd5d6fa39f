"""How a load or an export gets on with other threads and processes."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax

from zero_jax._core.processes import together
from zero_jax._core.trees import Leaf, has_devices

# Held through each load and export, so that none sees the files of another half done.
LOCK = threading.RLock()


def spans_processes(leaves: Sequence[Leaf]) -> bool:
    arrays = jax.tree.leaves([leaf.value for leaf in leaves])
    if any(isinstance(x, jax.core.Tracer) for x in arrays):
        raise TypeError("Weights are read and written by the host, so call this outside `jit`.")
    return any(has_devices(x) and not x.sharding.is_fully_addressable for x in arrays)


def failing_together(leaves: Sequence[Leaf]) -> Callable[[], Any]:
    """Returns a context that raises in every process that holds `leaves`, if it does in one."""
    return together if spans_processes(leaves) else contextlib.nullcontext
