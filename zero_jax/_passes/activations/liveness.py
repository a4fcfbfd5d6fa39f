"""Adds up the memory and the FLOPs of steps that run in order, and then backward.

A cotangent lives just where its value does, so one sweep serves both passes. At each step the
device holds what the steps so far have saved, the values or cotangents that span it, and scratch.
"""

import enum
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from jax.extend.core import Var


class Role(enum.Enum):
    """Why a buffer is there."""

    SAVED = "saved for the backward pass"
    DERIVATIVE = "its derivative, saved"
    STACKED = "saved in every iteration"
    LIVE = "in use"
    COPY = "copied"
    GATHERED = "gathered"
    GRADIENT = "its whole gradient"


# The bytes on a device that each variable takes in each role.
Buffers = dict[tuple[Var, Role], int]


class Cost(NamedTuple):
    """What one step costs a device.

    Attributes:
      reads: The bytes that each operand's cotangent takes, or 0.
      writes: The bytes that each result or its cotangent takes.
      saved: What it keeps from the forward pass for the backward pass.
      scratch: What it needs only while it runs.
      flops: Of its forward pass.
      backward: The FLOPs of its backward pass as written.
      recomputed: Those that the backward pass repeats.
      host: The bytes that it saves in host memory.
      weights: Those that it reads.
      is_fusible: Whether it runs within its reader.
      needs: The operands and results that its backward pass reads.
      reruns: Whether that reads anything else of it, so that a checkpoint runs it again.
      starts_early: Whether its scratch can be filled before its cotangents are known.
    """

    reads: dict[Var, int]
    writes: dict[Var, int]
    saved: Buffers
    scratch: Buffers
    flops: float = 0
    backward: float = 0
    recomputed: float = 0
    host: int = 0
    weights: frozenset[int] = frozenset()
    is_fusible: bool = False
    needs: Sequence[Var] = ()
    reruns: bool = False
    starts_early: bool = False


class Peak(NamedTuple):
    """What a device holds at the fullest step."""

    buffers: Buffers
    gradients: int

    @property
    def bytes(self) -> int:
        return sum(self.buffers.values()) + self.gradients


def peak_of(
    steps: Sequence[Cost], results: Iterable[Var], gradients: Mapping[int, int] | None = None
) -> Peak:
    """Finds the fullest step. A weight's gradient is there from its last reader back."""
    last = {var: i for i, step in enumerate(steps) for var in step.reads}
    last |= dict.fromkeys(results, len(steps))
    defined = {var for step in steps for var in step.writes}
    born = {var: (0, n) for step in steps for var, n in step.reads.items() if var not in defined}
    born |= {x: (i, n) for i, step in enumerate(steps) for x, n in step.writes.items() if x in last}
    first_saved = {
        key: (i, n) for i in reversed(range(len(steps))) for key, n in steps[i].saved.items()
    }
    last_use = {w: i for i, step in enumerate(steps) for w in step.weights} if gradients else {}

    change = [0] * (len(steps) + 2)
    spans = [(i, last[var], n) for var, (i, n) in born.items()]
    spans += [(i, len(steps), n) for i, n in first_saved.values()]
    spans += [(0, i, gradients[w]) for w, i in last_use.items()] if gradients else []
    for start, end, n in spans:
        change[start] += n
        change[end + 1] -= n
    totals = zip(itertools.accumulate(change), steps, strict=False)
    levels = [(not x.is_fusible, n + sum(x.scratch.values())) for n, x in totals]
    if not levels:
        return Peak({}, 0)
    at = levels.index(max(levels))
    buffers = {key: n for key, (i, n) in first_saved.items() if i <= at}
    buffers |= {(x, Role.LIVE): n for x, (i, n) in born.items() if i <= at <= last[x] and n}
    held = sum(gradients[w] for w, i in last_use.items() if at <= i) if gradients else 0
    return Peak(added(buffers, steps[at].scratch), held)


def added(*buffers: Buffers) -> Buffers:
    total: Buffers = {}
    for key, n in itertools.chain.from_iterable(x.items() for x in buffers):
        total[key] = total.get(key, 0) + n
    return total


def all_saved(steps: Iterable[Cost]) -> Buffers:
    return {key: n for step in steps for key, n in step.saved.items()}


def recomputation(steps: Sequence[Cost], kept: Collection[Var]) -> tuple[list[Var], list[Cost]]:
    """Under a checkpoint that saves `kept`: the values that stay, and the steps that run again."""
    needed: dict[Var, None] = {}
    again = []
    for step in reversed(steps):
        needed |= dict.fromkeys(step.needs)
        remade = [var for var in step.writes if var in needed and var not in kept]
        if remade or step.reruns:
            again.append(step)
            needed |= dict.fromkeys(step.reads)
        for var in remade:
            del needed[var]
    return list(needed), again


def combined(steps: Sequence[Cost], times: float = 1) -> Cost:
    """The totals of steps that run `times`, as one step."""
    return Cost(
        {},
        {},
        {},
        {},
        times * sum(x.flops for x in steps),
        times * sum(x.backward for x in steps),
        times * sum(x.recomputed for x in steps),
        int(times * sum(x.host for x in steps)),
        frozenset().union(*(x.weights for x in steps)),
    )
