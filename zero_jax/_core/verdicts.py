"""Matches up the calls that the processes have posted in one round of a rendezvous."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

Facts = Mapping[str, str]


class Conflict(NamedTuple):
    """A fact, two processes, and what each says of it."""

    fact: str
    processes: tuple[int, int]
    values: tuple[str, str]

    def __str__(self) -> str:
        pairs = zip(self.values, self.processes, strict=True)
        return " and ".join(f"{value} in process {process}" for value, process in pairs)


class Post(NamedTuple):
    """A call as the other processes see it. With no `caller`, it has been taken back."""

    facts: Facts
    main: bool
    overdue: bool
    caller: int | None


# The position and the caller of a call from each process, and what they disagree on.
_Outcome = tuple[list[int], list[int | None], Conflict | None]


def judge(posts: Mapping[int, Sequence[Post]]) -> list[_Outcome]:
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


def all_have_threads(posts: Mapping[int, Sequence[Post]]) -> bool:
    """Whether each process has a call from another thread than its main one."""
    return all(any(not x.main and x.caller is not None for x in own) for own in posts.values())


def _matches(call: Post, waiting: Mapping[int, Mapping[int, Post]]) -> list[int] | None:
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
