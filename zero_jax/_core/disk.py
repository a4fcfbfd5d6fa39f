"""What a user's path means, and making what was written there survive a loss of power."""

import contextlib
import errno
import os
import pathlib
import re

PathLike = str | os.PathLike[str]


def text(path: PathLike) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(
            f"path must be a str or a Path, got a {type(path).__name__}. It comes first."
        )
    if not (name := os.fsdecode(path)):
        raise ValueError("path is empty. For the working directory, pass '.'.")
    return name


def is_url(path: PathLike) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", text(path)) is not None


def absolute(path: PathLike) -> pathlib.Path:
    """Keeps links and `..`. A first part `~` is the home directory, unless a file has that name."""
    name = text(path)
    if name.partition("/")[0] == "~" and not os.path.lexists("~"):
        name = os.path.expanduser(name)
    return pathlib.Path(name).absolute()


def resolved(path: PathLike) -> pathlib.Path:
    """Where a path leads now, whatever becomes of its links and of the working directory."""
    path = absolute(path)
    lineage = (path, *path.parents)
    for part in lineage:
        if part.name == "..":
            part.stat()  # `realpath` would step back out of a directory that is not there.
    existing = next(filter(os.path.exists, lineage))
    with contextlib.suppress(OSError):
        # A link in /proc can lead where no other path does, as into a container.
        if existing.samefile(os.path.realpath(existing)):
            return pathlib.Path(os.path.realpath(path))
    return path


def flush(path: os.PathLike[str]) -> None:
    """Waits until a file, or a directory's list of files, is on the disk."""
    try:
        # Windows flushes only what is open for writing, and cannot open a directory.
        descriptor = os.open(path, os.O_RDONLY if os.path.isdir(path) else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Some file systems cannot flush a directory.
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise
