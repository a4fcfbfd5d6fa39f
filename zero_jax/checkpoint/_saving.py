"""One save, from its start to the moment when every process knows how it ended."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from typing import ClassVar

from zero_jax._core import disk
from zero_jax._core.processes import from_each, is_primary, shared, together
from zero_jax._core.trees import PyTree
from zero_jax.checkpoint import _files
from zero_jax.checkpoint._destination import Destination, prepare
from zero_jax.checkpoint._files import Location
from zero_jax.checkpoint._snapshot import Snapshot

# Reentrant, so that a signal handler can save.
_lock = threading.RLock()


@contextlib.contextmanager
def exclusive_call(call: str, path: disk.PathLike) -> Iterator[Location]:
    """Waits for other threads' calls and for the last save, and yields where `path` leads."""
    location, error, names = None, None, []
    try:  # Before the wait, during which another thread may change the working directory.
        location = _files.locate(path)
        written = os.fspath(location if disk.is_url(path) else disk.absolute(path))
        names = [written, os.fspath(location)]
    except Exception as caught:
        error = caught
    with _lock:
        if PendingSave._unawaited is not None:
            PendingSave._unawaited.result()
        if error := shared(error):
            raise error
        _check_same_call(call, names)
        assert location is not None
        yield location


def _check_same_call(call: str, names: list[str]) -> None:
    calls, written, resolved = map(set, zip(*from_each([call, *names]), strict=True))
    if len(calls) > 1:
        raise ValueError(
            "Some processes are saving while others restore. Make the calls in the same order in "
            "all of them, as by making them from one thread."
        )
    # A shared disk may be mounted at another place on each host, behind the same symlink.
    if call == "save" and len(written) > 1 and len(resolved) > 1:
        raise ValueError(
            f"The processes passed different paths: {sorted(written)[:2]}. Pass one, on a file "
            "system that they all share."
        )


class PendingSave:
    """A save that goes on in the background."""

    _unawaited: ClassVar["PendingSave | None"] = None

    def __init__(self, path: Location, tree: PyTree, overwrite: bool, in_background: bool):
        snapshot, in_place = Snapshot.of(tree, in_background), False
        with together():
            if is_primary():
                in_place = prepare(path, overwrite)
        destination = Destination(path, from_each(in_place)[0], snapshot.manifest.directory)
        self._error: Exception | None = None
        self._ended = threading.Event()  # An interrupted `join` can take a thread for ended.
        # Python waits at exit for a thread that is no daemon.
        self._thread = threading.Thread(
            target=self._write, args=(snapshot, destination), name="zero_jax save", daemon=False
        )
        try:
            self._thread.start()
        except RuntimeError:  # No thread can start in an `atexit` function.
            self._thread.run()
        PendingSave._unawaited = self

    def result(self) -> None:
        """Waits for the checkpoint, or raises why there is none. Every process must call it."""
        with _lock:
            self._ended.wait()
            if self._thread.is_alive():
                self._thread.join()
            if PendingSave._unawaited is self:
                PendingSave._unawaited = None
                try:
                    self._error = shared(self._error)
                except Exception as lost:  # Another process has died.
                    self._error = self._error or lost
        if self._error is not None:
            raise self._error

    def _write(self, snapshot: Snapshot, destination: Destination) -> None:
        try:
            snapshot.write(destination.staging)
            if is_primary():
                destination.commit()
        except Exception as error:
            self._error = _files.not_saved(error, destination.path)
            logging.getLogger("zero_jax").error("%s", self._error)  # In case nobody asks.
            if is_primary():
                with contextlib.suppress(OSError):
                    destination.discard()
        finally:
            self._ended.set()
