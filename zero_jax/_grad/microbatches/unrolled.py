"""Finds a Python loop over the rows, which leaves more terms in the whole batch's program."""

import collections
from collections.abc import Hashable, Iterable, Mapping, Sequence

from jax.extend.core import JaxprEqn, Var

from zero_jax._jaxpr.frames import expression_of
from zero_jax._jaxpr.graph import Graph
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


def terms(additions: list[JaxprEqn], side: int) -> list[list[Atom]]:
    """What each expression of a loop adds to the total, which is its operand `side`."""
    found = collections.defaultdict(list)
    for eqn in additions:
        found[expression_of(eqn)].append(eqn.invars[1 - side])
    return list(found.values())


def are_independent(
    loops: Sequence[Sequence[Atom]], micro: Sequence[JaxprEqn], whole: Sequence[JaxprEqn]
) -> bool:
    """Whether the terms of the whole batch's loops share no iteration, as moving averages do."""
    counts = [collections.Counter(map(place_of, eqns)) for eqns in (micro, whole)]
    in_loops, graph = counts[1] - counts[0], Graph(whole)

    def behind(atom: Atom) -> set[JaxprEqn]:
        return set(graph.backward_slice([atom], lambda x: operation_of(x) not in JOINS)[0])

    shared = (eqn for x in loops if len(x) > 1 for eqn in behind(x[0]) & behind(x[-1]))
    return not any(place_of(eqn) in in_loops for eqn in shared)


def place_of(eqn: JaxprEqn) -> Hashable:
    """What the equations have in common that one expression makes in each iteration."""
    return expression_of(eqn), operation_of(eqn), len(eqn.invars)


def by_place(eqns: Iterable[JaxprEqn]) -> dict[Hashable, list[JaxprEqn]]:
    groups = collections.defaultdict(list)
    for eqn in eqns:
        groups[place_of(eqn)].append(eqn)
    return groups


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
