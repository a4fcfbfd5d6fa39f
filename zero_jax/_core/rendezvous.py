"""Checks that the processes make the same calls, before a collective would hang or mix them up.

It goes through the key-value store of `jax.distributed`. So it waits for no device, and any thread
may use it, where collectives from two threads would be launched in no agreed order.

The processes meet in rounds. In each, every process posts the calls that its threads are waiting
in, and the last to arrive matches them up and posts the verdict. Each also says when one of its
threads has ended, so that the threads which used to meet it do not wait for it.

A thread that is idle cannot be told from one that is slow. So a background call does not wait long
for either, but stays posted, and a process that comes late is checked against it.
"""

import atexit
import collections
import contextlib
import dataclasses
import json
import os
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax

from zero_jax._core.verdicts import Conflict, Facts, Post, all_have_threads, judge

# The fact that names the call itself.
CALL = "call"
# Background threads take turns in any order, so a call's match may be still to come. Calls conflict
# once they have waited for this many seconds. After three times as long one goes on regardless.
_PATIENCE = 20.0
# How long a background call waits while some process has made none.
_GRACE = 5.0
# How often, in seconds, a waiting thread asks whether those that it has met have ended.
_CHECK_EVERY = 1.0
_POLL_MS = 1000
_WORK_MS = 6 * 60 * 60 * 1000  # A process that dies is noticed long before.
_TIMES: collections.Counter[str] = collections.Counter()


def meet(processes: Collection[int], facts: Facts) -> Conflict | None:
    """Waits until each of `processes` has called this, and returns what they disagree on, if any.

    A fact is compared among the processes that state it. Main threads meet each other, and so do
    the other threads.
    """
    if len(processes) < 2 or not jax.distributed.is_initialized():
        return None
    group = tuple(sorted(processes))
    conflict = _MEETINGS.setdefault(group, _Meeting(group)).attend(facts)
    if conflict and conflict.fact == CALL:
        raise RuntimeError(
            f"The processes are out of step: it is {conflict}. Make every call in every process, "
            "in the same order, and give each process as many batches."
        )
    return conflict


def first_to_say(name: str, value: str) -> str:
    """Returns the value of whichever process came first with this name. It waits for no other."""
    key, store = f"zero_jax/first/{name}", _store()
    if store.key_value_increment(f"{key}/count", 1) == 1:
        store.key_value_set(f"{key}/value", value)
    return store.blocking_key_value_get(f"{key}/value", 60_000)


@contextlib.contextmanager
def once(name: str, result: Callable[[], str]) -> Iterator[bool]:
    """Yields whether to do a piece of work that any of the processes may be about to do.

    They take turns, and one is spared if it finds the `result` that another has left. It waits for
    no process that has not begun.
    """
    _TIMES[name] += 1
    me, store = str(jax.process_index()), _store()
    for turn in range(jax.process_count()):
        key = f"zero_jax/once/{name}/{_TIMES[name]}/{turn}"
        if first_to_say(key, me) == me:
            break
        if json.loads(store.blocking_key_value_get(key, _WORK_MS)) == result():
            yield False
            return
    left = None
    try:
        yield True
        left = result()
    finally:
        store.key_value_set(key, json.dumps(left))


@dataclasses.dataclass(eq=False)
class _Caller:
    """A thread's number, and for each process those of the threads that it has met there."""

    number: int
    met: dict[int, set[int]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(set)
    )
    matched_at: float = 0.0  # When the latest call that has found its match was made.


@dataclasses.dataclass(eq=False)
class _Call:
    facts: Facts
    caller: _Caller
    thread: threading.Thread = dataclasses.field(default_factory=threading.current_thread)
    start: float = dataclasses.field(default_factory=time.monotonic)
    settled: threading.Event = dataclasses.field(default_factory=threading.Event)
    conflict: Conflict | None = None
    has_gone_on: bool = False

    def post(self, patience: float) -> Post:
        waited = time.monotonic() - self.start
        is_main = self.thread is threading.main_thread()
        return Post(self.facts, is_main, waited > patience, self.caller.number)


class _Meeting:
    """This process's side of the rounds among some processes."""

    def __init__(self, processes: tuple[int, ...]):
        self._processes = processes
        self._prefix = f"zero_jax/{zlib.crc32(repr(processes).encode())}"
        # Whichever thread holds it speaks for all. Reentrant, so that a signal handler can save.
        self._lock = threading.RLock()
        self._calls: list[_Call] = []
        self._posted: list[_Call] | None = None
        self._round = 0
        self._left = False
        self._local = threading.local()
        self._roster_lock = threading.RLock()
        self._started = 0
        self._alive: set[int] = set()
        self._all_had_threads_at = 0.0
        self._has_deputy = False

    def attend(self, facts: Facts) -> Conflict | None:
        call, next_check = _Call(facts, self._caller()), time.monotonic() + _CHECK_EVERY
        self._calls.append(call)
        is_main = call.thread is threading.main_thread()
        while not (call.settled.is_set() or self._left):
            if not is_main and self._has_waited_enough(call):
                self._go_on(call)
                break
            if not is_main and time.monotonic() > next_check:
                if self._is_deserted(call.caller):
                    break
                next_check = time.monotonic() + _CHECK_EVERY
            self._take_turn(call)
        return call.conflict

    def _take_turn(self, call: _Call) -> None:
        if not self._lock.acquire(blocking=False):
            call.settled.wait(0.005)
            return
        try:
            if not (call.settled.is_set() or self._left):
                self._advance()
        finally:
            self._lock.release()

    def _has_waited_enough(self, call: _Call) -> bool:
        """A thread that is ahead already does not wait again, or each of its batches would."""
        if any(x.has_gone_on and x.caller is call.caller for x in list(self._calls)):
            return True
        now = time.monotonic()
        alone = now - max(call.start, self._all_had_threads_at)
        return alone > _GRACE or now - call.start > 3 * _PATIENCE

    def _go_on(self, call: _Call) -> None:
        """Leaves a call to a thread that takes part in the rounds for it."""
        with self._roster_lock:
            call.has_gone_on, is_needed, self._has_deputy = True, not self._has_deputy, True
        if is_needed:
            threading.Thread(target=self._deputize, name="zero_jax rendezvous", daemon=True).start()

    def _deputize(self) -> None:
        while not self._left and jax.distributed.is_initialized():
            with self._roster_lock:
                left = next((x for x in list(self._calls) if x.has_gone_on), None)
                self._has_deputy = left is not None
            if left is None:
                return
            try:
                self._take_turn(left)
            except jax.errors.JaxRuntimeError:  # The store is gone, as the next call will find.
                return
            time.sleep(0.005)  # So that `leave` gets the lock.

    def leave(self) -> None:
        """Tells the others that no further call will come, and waits for no answer."""
        self._left = True
        with self._lock:
            self._round += self._posted is not None
            self._post([Post({CALL: "the end of the program"}, True, False, -1)])
        self._publish(None)

    def _caller(self) -> _Caller:
        if not hasattr(self._local, "caller"):
            with self._roster_lock:
                self._local.caller, self._started = _Caller(self._started), self._started + 1
                self._alive.add(number := self._local.caller.number)
            # A thread's locals are dropped as it ends, before any `join` returns.
            self._local.token = token = threading.Event()
            weakref.finalize(token, self._end, number, os.getpid()).atexit = False  # type: ignore[misc]
        return self._local.caller

    def _end(self, number: int, pid: int) -> None:
        """Says that a thread has ended, and keeps its last call from matching a new thread's."""
        # A data loader's forked worker drops the locals of all other threads.
        if pid != os.getpid() or self._left or not jax.distributed.is_initialized():
            return
        with self._roster_lock:
            self._alive.remove(number)
            self._publish([self._started, sorted(self._alive)])
        is_posted = any(call.caller.number == number for call in self._posted or ())
        if is_posted and self._lock.acquire(timeout=_CHECK_EVERY):
            try:
                if self._posted is not None and not self._left:
                    self._set_posts(self._posts(self._posted))
            finally:
                self._lock.release()

    def _posts(self, calls: list[_Call]) -> list[Post]:
        posts = ((call.post(_PATIENCE), self._is_withdrawn(call)) for call in calls)
        return [
            post._replace(caller=None) if is_withdrawn else post for post, is_withdrawn in posts
        ]

    def _publish(self, roster: Any) -> None:
        """Posts how many threads have called and which still run, or None once none will."""
        key = f"{self._prefix}/threads/{jax.process_index()}"
        with self._roster_lock:
            _store().key_value_set(key, json.dumps(roster), allow_overwrite=True)

    def _is_deserted(self, caller: _Caller) -> bool:
        """Whether some process has ended, or all of its threads that `caller` has met."""
        for process, roster in _by_process(f"{self._prefix}/threads").items():
            if roster is None:
                return True
            (started, alive), met = roster, caller.met[process]
            if met and max(met) < started and met.isdisjoint(alive):
                return True
        return False

    def _is_withdrawn(self, call: _Call) -> bool:
        """Whether a call's thread has had a later one matched, or has ended."""
        is_awaited = call.has_gone_on and time.monotonic() - call.start < 3 * _PATIENCE
        has_ended = call.caller.number not in self._alive
        return call.start < call.caller.matched_at or (has_ended and not is_awaited)

    def _advance(self) -> None:
        """Joins the current round, and applies its verdict if that comes soon."""
        if self._posted is None:
            for call in filter(self._is_withdrawn, list(self._calls)):
                self._calls.remove(call)
            self._posted = list(self._calls)
            self._post(self._posts(self._posted))
        posted = self._posted
        try:
            verdict = _store().blocking_key_value_get(self._key("verdict"), _POLL_MS)
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
            return
        if self._posted is not posted:  # A signal handler has ended this round.
            return
        outcomes, had_threads = json.loads(verdict)
        if had_threads:
            self._all_had_threads_at = time.monotonic()
        for positions, callers, conflict in outcomes:
            call = posted[positions[self._processes.index(jax.process_index())]]
            call.conflict = conflict and Conflict(*conflict)
            for process, number in zip(self._processes, callers, strict=True):
                call.caller.met[process].add(number)
            call.caller.matched_at = max(call.caller.matched_at, call.start)
            self._calls.remove(call)
            call.settled.set()
        self._round, self._posted = self._round + 1, None
        if not outcomes:
            time.sleep(0.01)

    def _post(self, posts: list[Post]) -> None:
        store = _store()
        self._set_posts(posts)
        if store.key_value_increment(self._key("arrived"), 1) < len(self._processes):
            return
        posted = _by_process(self._key("calls"))
        everyones = {p: [Post(*post) for post in posted[p]] for p in self._processes}
        verdict = judge(everyones), all_have_threads(everyones)
        store.key_value_set(self._key("verdict"), json.dumps(verdict))
        store.key_value_delete(self._key(back=1))

    def _set_posts(self, posts: list[Post]) -> None:
        key = self._key(f"calls/{jax.process_index()}")
        _store().key_value_set(key, json.dumps(posts), allow_overwrite=True)

    def _key(self, name: str = "", back: int = 0) -> str:
        return f"{self._prefix}/{self._round - back}/{name}"


def _by_process(directory: str) -> dict[int, Any]:
    entries = _store().key_value_dir_get(directory)
    return {int(key.rpartition("/")[2]): json.loads(value) for key, value in entries}


def _store() -> Any:
    import orbax.checkpoint as ocp  # Slow to import. JAX itself does not give the store out.

    return ocp.multihost.get_jax_distributed_client()


_MEETINGS: dict[tuple[int, ...], _Meeting] = {}


@atexit.register  # On import, so that it runs after the program's handlers and before JAX's.
def _leave() -> None:
    if jax.distributed.is_initialized():
        for meeting in list(_MEETINGS.values()):
            meeting.leave()
