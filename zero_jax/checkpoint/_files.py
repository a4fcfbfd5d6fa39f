"""The files of a checkpoint: whether all are there in full, and that they reach the disk."""

import errno
import os
from collections.abc import Iterator, Mapping

import jax
from etils import epath

from zero_jax import _disk

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_local(path: epath.Path) -> bool:
    return "://" not in os.fspath(path)


def sizes(root: epath.Path, within: str = "") -> Iterator[tuple[str, int]]:
    """Yields the path from `root` and the size of every file."""
    for child in sorted((root / within).iterdir()):
        name, status = f"{within}/{child.name}".lstrip("/"), child.stat()
        yield from sizes(root, name) if status.is_directory else [(name, status.length)]


def verify(root: epath.Path, saved: Mapping[str, int]) -> None:
    """Checks this process's share of the files. Checksums are checked as the arrays are read."""
    for name in sorted(saved)[jax.process_index() :: jax.process_count()]:
        if not (root / name).exists():
            raise damaged(root / name, "is missing")
        if (size := (root / name).stat().length) != saved[name]:
            cause = "is truncated" if size < saved[name] else "has grown"
            raise damaged(root / name, f"{cause}: it has {size} bytes, not {saved[name]}")


def damaged(file: epath.Path, cause: str) -> ValueError:
    return ValueError(
        f"The checkpoint is damaged: {file} {cause}. Copy the checkpoint again if it is a copy, or "
        "restore an earlier one."
    )


def not_saved(error: Exception, path: epath.Path) -> OSError:
    """TensorStore reports a failed write as a `ValueError`, with the cause deep in its text."""
    while isinstance(error, OSError) and isinstance(error.__cause__, ValueError):
        error = error.__cause__  # Explained once already, with a temporary path.
    code = next((code for code in _NO_ROOM if os.strerror(code) in str(error)), None)
    outcome = f"The checkpoint was not saved to {path}, and earlier ones are untouched"
    if code is None:
        explained = OSError(f"{outcome}: {error}")
    else:
        fix = "Free some space or choose another disk, and save again"
        explained = OSError(code, f"{os.strerror(code)}. {outcome}. {fix}.")
    explained.__cause__ = error
    return explained


def flush(path: epath.Path) -> None:
    """A bucket has stored whatever it has accepted."""
    if is_local(path):
        _disk.flush(path)
