"""Keeps the C library from hoarding the buffers that pass to and from the disk.

glibc serves buffers of up to 32 MiB from its heaps, and seldom reuses a freed one for an aligned
request, such as XLA's. A process that streams its state would grow by most of that state.
"""

import ctypes
import functools
import math
import mmap
import pathlib
import sys
from collections.abc import Callable

# Pages that are given back must be faulted in again, so this much growth is let be.
_SLACK_BYTES = 1 << 27
_CHECK_EVERY_BYTES = 1 << 24


class Heap:
    def __init__(self) -> None:
        self._moved, self._least = 0, math.inf

    def moved(self, size: int) -> None:
        """Counts a transfer, and gives free memory back to the system if the process has grown."""
        self._moved += size
        if self._moved < _CHECK_EVERY_BYTES or (trim := _malloc_trim()) is None:
            return
        self._moved, resident = 0, _resident_bytes()
        if resident > self._least + _SLACK_BYTES:
            trim(0)
            self._least = _resident_bytes()
        else:
            self._least = min(self._least, resident)


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    if sys.platform != "linux" or not pathlib.Path("/proc/self/statm").exists():
        return None
    return getattr(ctypes.CDLL(None), "malloc_trim", None)


def _resident_bytes() -> int:
    """Without the files that are mapped for reading."""
    _, resident, shared, *_ = map(int, pathlib.Path("/proc/self/statm").read_bytes().split())
    return (resident - shared) * mmap.PAGESIZE
