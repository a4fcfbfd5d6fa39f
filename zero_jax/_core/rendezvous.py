"""Checks that the processes make the same calls, before a collective would hang or mix them up.

It goes through the key-value store of `jax.distributed`. So it waits for no device, and any thread
may use it, where collectives from two threads would be launched in no agreed order.

The processes meet in rounds. In each, every process posts the calls that its threads are waiting
in, and the last to arrive matches them up and posts the verdict. Each also says when one of its
threads has ended, so that the threads which used to meet it do not wait for it.
"""

import atexit
import collections
import dataclasses
import json
import os
import threading
import time
import weakref
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax

Facts = Mapping[str, str]

# The fact that names the call itself.
CALL = "call"
# Background threads take turns in any order, so a call's match may be still to come. Calls conflict
# once they have waited for this many seconds. After three times as long one goes on unchecked,
# since the other process's thread may be idle for good.
_PATIENCE = 20.0
# How often, in seconds, a waiting thread asks whether those that it has met have ended.
_CHECK_EVERY = 1.0
_POLL_MS = 1000


class Conflict(NamedTuple):
    """A fact, two processes, and what each says of it."""

    fact: str
    processes: tuple[int, int]
    values: tuple[str, str]

    def __str__(self) -> str:
        pairs = zip(self.values, self.processes, strict=True)
        return " and ".join(f"{value} in process {process}" for value, process in pairs)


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


class _Post(NamedTuple):
    """A call as the other processes see it. With no `caller`, it has been taken back."""

    facts: Facts
    main: bool
    overdue: bool
    caller: int | None


@dataclasses.dataclass(eq=False)
class _Caller:
    """A thread's number, and for each process those of the threads that it has met there."""

    number: int
    met: dict[int, set[int]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(set)
    )


@dataclasses.dataclass(eq=False)
class _Call:
    facts: Facts
    caller: _Caller
    thread: threading.Thread = dataclasses.field(default_factory=threading.current_thread)
    start: float = dataclasses.field(default_factory=time.monotonic)
    settled: threading.Event = dataclasses.field(default_factory=threading.Event)
    conflict: Conflict | None = None

    def post(self, patience: float) -> _Post:
        waited = time.monotonic() - self.start
        is_main = self.thread is threading.main_thread()
        return _Post(self.facts, is_main, waited > patience, self.caller.number)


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

    def attend(self, facts: Facts) -> Conflict | None:
        call, next_check = _Call(facts, self._caller()), time.monotonic() + _CHECK_EVERY
        self._calls.append(call)
        while not (call.settled.is_set() or self._left):
            post = call.post(3 * _PATIENCE)
            if post.overdue and not post.main:
                break  # It stays in the list, for a process that is only late.
            if not post.main and time.monotonic() > next_check:
                if self._is_deserted(call.caller):
                    break
                next_check = time.monotonic() + _CHECK_EVERY
            if not self._lock.acquire(blocking=False):
                call.settled.wait(0.005)
                continue
            try:
                if not (call.settled.is_set() or self._left):
                    self._advance()
            finally:
                self._lock.release()
        return call.conflict

    def leave(self) -> None:
        """Tells the others that no further call will come, and waits for no answer."""
        self._left = True
        with self._lock:
            self._round += self._posted is not None
            self._post([_Post({CALL: "the end of the program"}, True, False, -1)])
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

    def _posts(self, calls: list[_Call]) -> list[_Post]:
        posts = (call.post(_PATIENCE) for call in calls)
        return [x if x.caller in self._alive else x._replace(caller=None) for x in posts]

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

    def _advance(self) -> None:
        """Joins the current round, and applies its verdict if that comes soon."""
        if self._posted is None:
            for call in [
                call for call in list(self._calls) if call.caller.number not in self._alive
            ]:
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
        outcomes = json.loads(verdict)
        for positions, callers, conflict in outcomes:
            call = posted[positions[self._processes.index(jax.process_index())]]
            call.conflict = conflict and Conflict(*conflict)
            for process, number in zip(self._processes, callers, strict=True):
                call.caller.met[process].add(number)
            self._calls.remove(call)
            call.settled.set()
        self._round, self._posted = self._round + 1, None
        if not outcomes:
            time.sleep(0.01)

    def _post(self, posts: list[_Post]) -> None:
        store = _store()
        self._set_posts(posts)
        if store.key_value_increment(self._key("arrived"), 1) < len(self._processes):
            return
        posted = _by_process(self._key("calls"))
        everyones = {p: [_Post(*post) for post in posted[p]] for p in self._processes}
        store.key_value_set(self._key("verdict"), json.dumps(_judge(everyones)))
        store.key_value_delete(self._key(back=1))

    def _set_posts(self, posts: list[_Post]) -> None:
        key = self._key(f"calls/{jax.process_index()}")
        _store().key_value_set(key, json.dumps(posts), allow_overwrite=True)

    def _key(self, name: str = "", back: int = 0) -> str:
        return f"{self._prefix}/{self._round - back}/{name}"


def _by_process(directory: str) -> dict[int, Any]:
    entries = _store().key_value_dir_get(directory)
    return {int(key.rpartition("/")[2]): json.loads(value) for key, value in entries}


# The position and the caller of a call from each process, and what they disagree on.
_Outcome = tuple[list[int], list[int | None], Conflict | None]


def _judge(posts: Mapping[int, Sequence[_Post]]) -> list[_Outcome]:
    """Finds sets of a call from each process that agree, or never will."""
    waiting = {
        process: {i: call for i, call in enumerate(calls) if call.caller is not None}
        for process, calls in posts.items()
    }
    outcomes: list[_Outcome] = []

    def settle(positions: list[int], conflict: Conflict | None) -> None:
        pairs = zip(waiting.values(), positions, strict=True)
        outcomes.append((positions, [calls.pop(i).caller for calls, i in pairs], conflict))

    for call in list(next(iter(waiting.values())).values()):
        if positions := _matches(call, waiting):
            settle(positions, None)
    for main in (True, False):
        stuck = {
            process: [i for i, x in calls.items() if x.main == main and (main or x.overdue)]
            for process, calls in waiting.items()
        }
        if all(stuck.values()):
            facts = {process: waiting[process][own[0]].facts for process, own in stuck.items()}
            settle([own[0] for own in stuck.values()], _conflict(facts))
    return outcomes


def _matches(call: _Post, waiting: Mapping[int, Mapping[int, _Post]]) -> list[int] | None:
    """The position of each process's oldest call that agrees with `call` and with the others."""
    known, positions = dict(call.facts), []
    for calls in waiting.values():
        for i, other in calls.items():
            if other.main == call.main and all(
                known.get(k, v) == v for k, v in other.facts.items()
            ):
                known.update(other.facts)
                positions.append(i)
                break
        else:
            return None
    return positions


def _conflict(facts: Mapping[int, Facts]) -> Conflict | None:
    first: dict[str, tuple[int, str]] = {}
    for process, own in facts.items():
        for fact, value in own.items():
            other, theirs = first.setdefault(fact, (process, value))
            if theirs != value:
                return Conflict(fact, (other, process), (theirs, value))
    return None


def _store() -> Any:
    import orbax.checkpoint as ocp  # Slow to import. JAX itself does not give the store out.

    return ocp.multihost.get_jax_distributed_client()


_MEETINGS: dict[tuple[int, ...], _Meeting] = {}


@atexit.register  # On import, so that it runs after the program's handlers and before JAX's.
def _leave() -> None:
    if jax.distributed.is_initialized():
        for meeting in list(_MEETINGS.values()):
            meeting.leave()
