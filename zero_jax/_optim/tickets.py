"""Has a compiled program traced again once something that its trace assumed is in doubt.

A compiled update runs no Python, but each call compares the structure of its arguments with the one
that it was traced for. So a state keeps a ticket in its structure, and all tickets are equal unless
one of them has a condition that has failed.
"""

import itertools
from typing import Any, Protocol

import jax

from zero_jax._jaxpr.frames import callers

_DEEPEST = 20  # How many functions may lie between a call of `jit` and the flattening.


class Condition(Protocol):
    def holds(self) -> bool: ...

    def enforce(self) -> None:
        """Raises if it has failed, and the program cannot be traced again."""


class Ticket:
    """The static part of a state, for one call. A trace sets its `condition`."""

    condition: Condition | None = None
    is_used = False

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Ticket):
            return False
        if not all(x.condition.holds() for x in (self, other) if x.condition):
            return False
        # JAX has several caches, and a ticket that has found a program becomes a key in the next.
        self.condition = other.condition = self.condition or other.condition
        return True

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "Ticket()"

    def __reduce__(self) -> tuple[Any, ...]:
        return Ticket, ()


def issue(last: Ticket | None, leaf: Any) -> Ticket:
    """The ticket for flattening a state that holds `leaf`, and had `last` before."""
    if last is None or _is_staged(leaf):
        return last or Ticket()
    # One call flattens its arguments several times: first in C++, unless it is one of `lower`.
    running = {x.f_code.co_name for x in itertools.islice(callers(), _DEEPEST)}
    is_lowering = "_infer_params" in running and not (last.is_used or last.condition)
    return last if is_lowering or running & {"cache_miss", "aot_cache_miss"} else Ticket()


def redeem(ticket: Ticket, leaf: Any) -> Ticket:
    """Notes that a state with `leaf` has been unflattened."""
    if _is_staged(leaf):
        ticket.is_used = True
    elif ticket.condition:
        # A program that is compiled ahead of time does so to describe a mismatch.
        ticket.condition.enforce()
    return ticket


def _is_staged(leaf: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer | jax.stages.ArgInfo) for x in jax.tree.leaves(leaf))
