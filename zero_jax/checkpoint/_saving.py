"""One save, from its start to the moment when every process knows how it ended."""

import concurrent.futures.thread  # noqa: F401 (its hook must be registered before the one below)
import contextlib
import itertools
import logging
import os
import threading
from typing import ClassVar

import jax
import orbax.checkpoint as ocp
from etils import epath

from zero_jax._processes import from_each, is_primary, shared, together
from zero_jax._trees import PyTree
from zero_jax.checkpoint import _destination, _files
from zero_jax.checkpoint._handler import Handler, Save, Snapshot

# Orbax gives up after ten minutes, which a large state on a slow disk can need.
_TIMEOUT_SECONDS = 6 * 60 * 60

_numbers = itertools.count()


class PendingSave:
    """A save that goes on in the background."""

    _unawaited: ClassVar["PendingSave | None"] = None

    def __init__(self, path: epath.Path, tree: PyTree, overwrite: bool):
        wait_for_last()
        if len(set(paths := from_each(os.fspath(path)))) > 1:
            raise ValueError(
                f"The processes passed different paths: {sorted(set(paths))[:2]}. Pass one, on a "
                "file system that they all share."
            )
        snapshot, in_place = Snapshot.of(tree), False
        with together():
            if is_primary():
                in_place = _destination.prepare(path, overwrite)
        self._path, self._in_place = path, from_each(in_place)[0]
        self._error: Exception | None = None
        self._barrier: str | None = f"zero_jax_save_{next(_numbers)}"
        options = ocp.AsyncOptions(_TIMEOUT_SECONDS, barrier_sync_fn=self._wait_for_writers)
        # Naming the processes keeps Orbax's barriers off the devices, where they need equal hosts.
        everyone = ocp.options.MultiprocessingOptions(
            active_processes=set(range(jax.process_count()))
        )
        checkpointer = ocp.AsyncCheckpointer(
            Handler(), async_options=options, multiprocessing_options=everyone
        )
        checkpointer.save(_destination.target(path, self._in_place), args=Save(snapshot))
        self._thread = threading.Thread(target=self._finish, args=(checkpointer,))
        self._thread.start()
        PendingSave._unawaited = self

    def result(self) -> None:
        """Waits for the checkpoint, or raises why there is none. Every process must call it."""
        self._thread.join()
        if PendingSave._unawaited is self:
            PendingSave._unawaited = None
            try:
                self._error = shared(self._error)
            except Exception as lost:  # Another process has died.
                self._error = self._error or lost
        if self._error is not None:
            raise self._error

    def _wait_for_writers(
        self, *, key: str = "", timeout_ms: int = 1000 * _TIMEOUT_SECONDS
    ) -> None:
        """Orbax's barrier before the commit. `result` stands in for the one after it."""
        barrier, self._barrier = self._barrier, None
        if barrier is not None:
            ocp.multihost.get_barrier_sync_fn()(key=barrier, timeout_ms=timeout_ms)

    def _finish(self, checkpointer: ocp.AsyncCheckpointer) -> None:
        try:
            checkpointer.close()
            if is_primary():
                _destination.commit(self._path, self._in_place)
        except Exception as error:
            self._error = _files.not_saved(error, self._path)
            logging.getLogger("zero_jax").error("%s", self._error)  # In case nobody asks.
            self._wait_for_writers()  # Or the others would wait for this one until they time out.
            if is_primary():
                with contextlib.suppress(OSError):
                    _destination.discard(self._path, self._in_place)


def wait_for_last() -> None:
    if PendingSave._unawaited is not None:
        PendingSave._unawaited.result()


def _finish_before_exit() -> None:
    if PendingSave._unawaited is not None:
        PendingSave._unawaited._thread.join()  # Not `result`: the other processes may have ended.


# Python shuts its thread pools down before it waits for threads or calls `atexit` functions, and
# Orbax needs them to finish. These hooks come earlier still, the last registered first.
threading._register_atexit(_finish_before_exit)  # type: ignore[attr-defined]
