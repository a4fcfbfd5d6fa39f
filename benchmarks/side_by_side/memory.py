"""A process's resident memory, as Linux counts it."""

import ctypes
from pathlib import Path


def resident() -> int:
    return _status("self", "VmRSS")


def peak(process: int | str = "self") -> int:
    return _status(process, "VmHWM")


def available() -> int:
    return 1024 * int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0])


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def trim() -> None:
    """Returns what loading or compiling has left behind, where the C library can."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def _status(process: int | str, field: str) -> int:
    """A process that has ended has no such field."""
    words = Path(f"/proc/{process}/status").read_text().partition(f"{field}:")[2].split()
    return 1024 * int(words[0]) if words else 0
