"""Makes what was written survive a loss of power."""

import errno
import os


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
