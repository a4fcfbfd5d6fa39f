"""Marks in a traced program what fell back from gather at use, for reports and profiles."""

import contextlib
import dataclasses
import enum
import json
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr

from zero_jax._jaxpr.subjaxprs import inner_jaxprs
from zero_jax._passes.gather.lazy import matrices, names_in

AT_USE = "zero_at_use"
_FALLBACK = "zero_fallback"


class Effect(enum.Enum):
    GATHERED = "gathered whole, and the compiler sums the gradient"
    COMPUTED = "computed ahead of its use, in a layout that the compiler chooses"


@dataclasses.dataclass(frozen=True)
class Fallback:
    """A use of weights that is left to the compiler.

    Attributes:
      weights: Their paths within the params.
      operation: What consumes them.
      effect: What happens instead.
    """

    weights: tuple[str, ...]
    operation: str
    effect: str


def fallback(operands: Sequence[Any], operation: str, effect: Effect) -> Any:
    """A scope that says so. Unlike a log, it is still there when JAX reuses a trace.

    A vector that is computed ahead costs too little to mention.
    """
    if effect is Effect.COMPUTED and not matrices(operands):
        return contextlib.nullcontext()
    return jax.named_scope(_FALLBACK + json.dumps([names_in(operands), operation, effect.name]))


def fallbacks_in(jaxpr: ClosedJaxpr) -> list[Fallback]:
    marks = (
        name.removeprefix(_FALLBACK) for name in scopes_in(jaxpr) if name.startswith(_FALLBACK)
    )
    fields = map(json.loads, marks)
    return [Fallback(tuple(names), op, Effect[effect].value) for names, op, effect in fields]


def gathers_at_use(jaxpr: ClosedJaxpr) -> bool:
    return AT_USE in scopes_in(jaxpr)


def scopes_in(closed: ClosedJaxpr) -> list[str]:
    """The named scopes of a program, at any depth."""
    seen: set[int] = set()

    def visit(jaxpr: Jaxpr) -> Iterator[str]:
        if id(jaxpr) not in seen:
            seen.add(id(jaxpr))
            for eqn in jaxpr.eqns:
                yield from (scope.name for scope in eqn.source_info.name_stack.stack)
                for inner in inner_jaxprs(eqn):
                    yield from visit(inner)

    return list(dict.fromkeys(visit(closed.jaxpr)))
