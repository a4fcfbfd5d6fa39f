"""The folder of its own that each process keeps within an `offload_dir`.

A process holds a lock on its folder's `owner` file for as long as it lives. The system releases the
lock however the process ends, which is how a later run knows that it may remove the folder.
"""

import atexit
import contextlib
import itertools
import os
import pathlib
import re
import secrets
import shutil
import socket
import tempfile
import threading
import weakref
from collections.abc import Iterator

from zero_jax._core import disk

_NAME = re.compile(r"zero_jax-offload-[0-9a-f]{16}")
_OWNER = "owner"

# Reentrant, since the garbage collector may release a folder at any allocation.
_lock = threading.RLock()
_folders: "weakref.WeakValueDictionary[pathlib.Path, Folder]" = weakref.WeakValueDictionary()
_all: "weakref.WeakSet[Folder]" = weakref.WeakSet()


class Folder:
    """Exists for as long as something refers to it, and no longer than the process.

    Attributes:
      parent: The `offload_dir`.
      path: The folder.
      alias: The same for TensorStore, which takes only some paths literally.
      promises: How many more bytes each directory in it may come to take.
    """

    def __init__(self, parent: pathlib.Path):
        self.parent, self.path = parent, parent / f"zero_jax-offload-{secrets.token_hex(8)}"
        self.pid, self._numbers = os.getpid(), itertools.count()
        self.promises: dict[pathlib.Path, int] = {}
        with self.explaining("Cannot make files"):
            parent.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(parent)
            self.path.mkdir(mode=0o700)
            descriptor = os.open(self.path / _OWNER, os.O_RDWR | os.O_CREAT, 0o600)
            self.alias = self.path if _is_plain(self.path) else _link_to(self.path)
            self._remove = weakref.finalize(
                self, _remove, self.path, self.alias, descriptor, self.pid
            )
            self._remove.atexit = False
            _all.add(self)
            # Signed only once it is locked, so that nobody takes a new folder for an abandoned one.
            if _try_lock(descriptor, wait=True):
                os.write(descriptor, _signature())

    @classmethod
    def within(cls, offload_dir: disk.PathLike) -> "Folder":
        """This process's folder."""
        parent = disk.resolved(offload_dir)
        with _lock:
            folder = _folders.get(parent)
            if folder is None or folder.pid != os.getpid() or not folder.path.exists():
                folder = _folders[parent] = cls(parent)
            return folder

    def new_name(self) -> str:
        return str(next(self._numbers))

    def check_room(self, size: int, fix: str = "choose a folder on a larger disk") -> None:
        """Raises unless the disk has room for `size` bytes, and for what is already promised."""
        with self.explaining("Cannot make files"):
            free = shutil.disk_usage(self.path).free
        needed = size + sum(self.promises.copy().values())
        if needed > free:
            raise OSError(
                f"offload_dir {str(self.parent)!r} has {free:,} bytes free, and the arrays need "
                f"{needed:,} more. Free some space there, or {fix}."
            )

    def failure(self, what: str, cause: object) -> OSError:
        return OSError(
            f"{what} in offload_dir {str(self.parent)!r}: {cause}. It must be a writable folder "
            "with room to spare, from which nothing else removes files."
        )

    @contextlib.contextmanager
    def explaining(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self.failure(what, error.strerror or error) from error


def _is_plain(path: pathlib.Path) -> bool:
    name = path.as_posix()
    is_utf8 = os.fsencode(name) == name.encode(errors="replace")
    return is_utf8 and not re.search(r"\\|\.__lock/|/\.\./", name)


def _link_to(path: pathlib.Path) -> pathlib.Path:
    (link := pathlib.Path(tempfile.gettempdir(), f"{path.name}-link")).symlink_to(path)
    return link


def _signature() -> bytes:
    """Names the host, since the locks of some network file systems do not reach other hosts."""
    return f"zero_jax offload on {socket.gethostname()}\n".encode()


def _try_lock(descriptor: int, wait: bool) -> bool:
    try:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except (ImportError, OSError):  # It is taken, or this system has no locks.
        return False
    return True


def _remove_abandoned(parent: pathlib.Path) -> None:
    for path in parent.iterdir():
        if not _NAME.fullmatch(path.name) or path.is_symlink():
            continue
        with contextlib.suppress(OSError), open(path / _OWNER, "r+b") as owner:
            if _try_lock(owner.fileno(), wait=False) and owner.read() == _signature():
                _clear(path)


def _clear(path: pathlib.Path) -> None:
    """Removes `owner` last, so that if this is cut short a later run can finish."""
    for child in path.iterdir():
        if child.name != _OWNER:
            shutil.rmtree(child)
    shutil.rmtree(path)


def _remove(path: pathlib.Path, alias: pathlib.Path, descriptor: int, pid: int) -> None:
    if pid == os.getpid():  # A forked child leaves its parent's files alone.
        with contextlib.suppress(OSError):
            if alias != path:
                alias.unlink(missing_ok=True)
            _clear(path)
    os.close(descriptor)


@atexit.register
def _remove_all() -> None:
    """Registered on import, so that it runs after an `atexit` function that saves a checkpoint."""
    for folder in list(_all):
        if found := folder._remove.detach():  # Finalizers no longer run by now.
            _remove(*found[2])
