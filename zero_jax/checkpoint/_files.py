"""The files of a checkpoint: whether all are there in full, and that they reach the disk."""

import contextlib
import errno
import os
import pathlib
import shutil
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from etils import epath

from zero_jax._core import disk

# Local files go through pathlib. etils takes /gs/… for a bucket and brackets for a pattern, and
# cannot give the size of a file whose owner has no name.
Location: TypeAlias = pathlib.Path | epath.Path

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def locate(path: disk.PathLike) -> Location:
    if not disk.is_url(path):
        return disk.resolved(path)
    if not (url := disk.text(path)).startswith("gs://"):
        raise ValueError(
            f"{url!r} is a URL that a checkpoint cannot have. Pass a local path or one that "
            "starts with gs://, or mount the bucket."
        )
    return epath.Path(url)


def is_local(path: Location) -> bool:
    return isinstance(path, pathlib.Path)


def sizes(root: Location, within: str = "") -> Iterator[tuple[str, int]]:
    """Yields the path from `root` and the size of every file."""
    for child in sorted((root / within).iterdir()):
        name = f"{within}/{child.name}".lstrip("/")
        yield from sizes(root, name) if child.is_dir() else [(name, _size(child))]


def verify(root: Location, saved: Mapping[str, int], share: slice = slice(None)) -> None:
    """Checks that files are there in full. Checksums are checked as the arrays are read."""
    for name in sorted(saved)[share]:
        if not (root / name).exists():
            raise damaged(root / name, "is missing")
        if (size := _size(root / name)) != saved[name]:
            cause = "is truncated" if size < saved[name] else "has grown"
            raise damaged(root / name, f"{cause}: it has {size} bytes, not {saved[name]}")


def _size(file: Location) -> int:
    return file.stat().st_size if isinstance(file, pathlib.Path) else file.stat().length


def remove(directory: Location) -> None:
    """Frees what it can. Whatever stays is in nobody's way, and the next save tries again."""
    if isinstance(directory, pathlib.Path):
        shutil.rmtree(directory, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            directory.rmtree()


def damaged(file: Location, cause: str) -> ValueError:
    return ValueError(
        f"The checkpoint is damaged: {file} {cause}. Copy the checkpoint again if it is a copy, or "
        "restore an earlier one."
    )


def not_saved(error: Exception, path: Location) -> OSError:
    """The error for a failed save. TensorStore's is a `ValueError`, with the cause in its text."""
    code = next((code for code in _NO_ROOM if os.strerror(code) in str(error)), None)
    outcome = f"The checkpoint was not saved to {path}, and earlier ones are untouched"
    if code is None:
        explained = OSError(f"{outcome}: {error}")
    else:
        fix = "Free some space or choose another disk, and save again"
        explained = OSError(code, f"{os.strerror(code)}. {outcome}. {fix}.")
    explained.__cause__ = error
    return explained


def flush(path: Location) -> None:
    """Waits until a local path is on the disk. A bucket has stored whatever it has accepted."""
    if is_local(path):
        disk.flush(path)
