"""Puts off a Ctrl-C that would leave the state half overwritten."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Interrupts:
    """One that is put off waits for the next call, when the caller has the results of this one."""

    def __init__(self) -> None:
        self._is_pending = False

    def deliver(self) -> None:
        if self._is_pending:
            self._is_pending = False
            signal.raise_signal(signal.SIGINT)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """A second one takes effect at once, since the disk may have stopped answering."""
        handler = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(handler):
            yield
            return

        def note(*args: Any) -> None:
            self._is_pending = not self._is_pending
            if not self._is_pending:
                handler(*args)

        signal.signal(signal.SIGINT, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, handler)
