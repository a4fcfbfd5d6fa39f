"""Finds a Python loop over the rows, which leaves more terms in the whole batch's program."""

import collections
from collections.abc import Mapping

from jax.extend.core import JaxprEqn, Var

from zero_jax._jaxpr.frames import expression_of
from zero_jax._jaxpr.primitives import named, operation_of
from zero_jax._jaxpr.rewrite import Atom

_SUMS = named("add sub"), named("add")
JOINS = named("concatenate stack")

Producers = Mapping[Var, JaxprEqn]


def chain(last: JaxprEqn, side: int, producers: Producers) -> list[JaxprEqn]:
    """The additions to a running total, which is their operand `side`, from the last back."""
    found: list[JaxprEqn] = []
    eqn: JaxprEqn | None = last
    while eqn and operation_of(eqn) in _SUMS[side]:
        found.append(eqn)
        eqn = producer_of(eqn.invars[side], producers)
    return found


def looped(
    ours: list[JaxprEqn], theirs: list[JaxprEqn], count: int
) -> tuple[list[JaxprEqn], list[JaxprEqn]]:
    """In each chain, the additions of those expressions that run `count` times as often."""
    if len(ours) >= len(theirs):
        return [], []
    own, whole = (collections.Counter(map(expression_of, x)) for x in (ours, theirs))
    loop = {x for x in own if whole[x] == count * own[x]}
    if any(own[x] != whole[x] for x in whole.keys() - loop):
        return [], []
    return [x for x in ours if expression_of(x) in loop], [
        x for x in theirs if expression_of(x) in loop
    ]


def pieces(atom: Atom, producers: Producers) -> list[Atom]:
    """What an array is stacked or concatenated from. JAX joins many pieces in several steps."""
    eqn = producer_of(atom, producers)
    if eqn is None or operation_of(eqn) not in JOINS:
        return [atom]

    def is_step(x: Atom) -> bool:
        inner = producer_of(x, producers)
        return inner is not None and expression_of(inner) == expression_of(eqn)

    return [y for x in eqn.invars for y in (pieces(x, producers) if is_step(x) else [x])]


def producer_of(atom: Atom, producers: Producers) -> JaxprEqn | None:
    return producers.get(atom) if isinstance(atom, Var) else None
