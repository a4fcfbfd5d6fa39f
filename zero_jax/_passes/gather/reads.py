"""Which inputs of a program meet in its matmuls and lookups, and how often."""

import collections
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from zero_jax._jaxpr.analysis import Analysis
from zero_jax._jaxpr.interpret import shape_of
from zero_jax._jaxpr.primitives import MATMULS, operation_of
from zero_jax._jaxpr.subjaxprs import Body, Construct, construct_of

# The inputs that a value is made of, or None if a matmul or a lookup has had a part in it.
Origin = frozenset[int] | None

# Taken for a loop whose length is only known as it runs.
_MANY = 1000


class Read(NamedTuple):
    """A matmul or a lookup, the origins of its two operands, and how many times it runs."""

    eqn: JaxprEqn
    operands: tuple[Origin, Origin]
    times: int


def reads_of(program: ClosedJaxpr, weights: Collection[int]) -> list[Read]:
    """A product of `weights` alone, as of LoRA's two factors, is itself taken for weights."""
    analysis = _Reads(frozenset(weights))
    analysis.run(program, [frozenset([i]) for i in range(len(program.in_avals))])
    return list(analysis.found.values())


def reread(program: ClosedJaxpr, weights: Collection[int]) -> set[int]:
    """The weights that are read more than twice, as in sampling, and with them all vectors."""
    shapes = list(map(shape_of, program.jaxpr.invars))
    counts: dict[int, float] = collections.defaultdict(float)
    for eqn, operands, times in reads_of(program, weights):
        for origin, atom in zip(operands, eqn.invars, strict=False):
            if read := (origin or frozenset()).intersection(weights):
                share = math.prod(shape_of(atom)) / max(math.prod(shapes[i]) or 1 for i in read)
                counts.update({i: counts[i] + times * min(share, 1) for i in read})
    repeated = {i for i, count in counts.items() if count > 2.5}
    return repeated and repeated | {i for i in weights if i not in counts}


class _Reads(Analysis[Origin]):
    def __init__(self, weights: frozenset[int]):
        self._weights = weights
        self._within: tuple[JaxprEqn, ...] = ()
        self.found: dict[Sequence[JaxprEqn], Read] = {}  # A loop's body is run more than once.

    def constant(self) -> Origin:
        return frozenset()

    def join(self, a: Origin, b: Origin) -> Origin:
        return None if a is None or b is None else a | b

    def run_body(self, eqn: JaxprEqn, index: int, body: Body, facts: list[Origin]) -> list[Origin]:
        outer, self._within = self._within, (*self._within, eqn)
        results = self.run(body.jaxpr, facts)
        self._within = outer
        return results

    def enters(self, eqn: JaxprEqn, facts: list[Origin]) -> bool:
        return any(facts)

    def transfer(self, eqn: JaxprEqn, facts: list[Origin]) -> list[Origin]:
        origin = None if None in facts else frozenset().union(*facts)  # type: ignore[arg-type]
        is_product = operation_of(eqn) in MATMULS or eqn.primitive is lax.gather_p
        # A lookup at fixed places is a slice.
        if eqn.primitive is lax.gather_p and facts[1] == frozenset():
            is_product = False
        if is_product and not (all(facts) and origin and origin <= self._weights):
            times = math.prod(map(_trips, self._within))
            self.found[*self._within, eqn] = Read(eqn, (facts[0], facts[1]), times)
            origin = None
        return [origin] * len(eqn.outvars)


def _trips(eqn: JaxprEqn) -> int:
    if construct_of(eqn) is Construct.SCAN:
        return length if isinstance(length := eqn.params["length"], int) else _MANY
    return _MANY if construct_of(eqn) is Construct.WHILE else 1
