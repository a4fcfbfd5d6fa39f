"""Which inputs of a program meet in its matmuls and lookups, and how often."""

import collections
import functools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from zero_jax._jaxpr.analysis import Analysis
from zero_jax._jaxpr.dimensions import sharding_map
from zero_jax._jaxpr.interpret import shape_of
from zero_jax._jaxpr.primitives import MATMULS, operation_of
from zero_jax._jaxpr.subjaxprs import Body, Construct, construct_of

# Taken for a loop whose length is only known as it runs.
_MANY = 1000


class Operand(NamedTuple):
    """One side of a matmul or a lookup, in terms of the program's inputs.

    Attributes:
      made_of: Those that it is made of, or none if an earlier matmul or lookup had a part in it.
      rows: Those whose first dimension it has, and passes on to the result.
    """

    made_of: frozenset[int]
    rows: frozenset[int]


class Read(NamedTuple):
    """A matmul or a lookup, and how many times it runs."""

    eqn: JaxprEqn
    operands: tuple[Operand, ...]
    times: int


def reads_of(
    program: ClosedJaxpr, weights: Collection[int], followed: Collection[int] = ()
) -> list[Read]:
    """Follows the first dimension of some inputs. A product of `weights` alone is made of them."""
    analysis, inputs = _Reads(frozenset(weights)), range(len(program.in_avals))
    analysis.run(
        program, [_Fact(frozenset([i]), frozenset([(i, 0)] * (i in followed))) for i in inputs]
    )
    return list(analysis.found.values())


def reread(program: ClosedJaxpr, weights: Collection[int]) -> set[int]:
    """The weights that are read more than twice, as in sampling, and with them all vectors."""
    counts = times_read(program, weights)
    repeated = {i for i, count in counts.items() if count > 2.5}
    return repeated and repeated | {i for i in weights if i not in counts}


def times_read(program: ClosedJaxpr, weights: Collection[int]) -> dict[int, float]:
    """How many times over the matmuls and lookups read each weight that they do."""
    shapes = list(map(shape_of, program.jaxpr.invars))
    counts: dict[int, float] = collections.defaultdict(float)
    for eqn, operands, times in reads_of(program, weights):
        for operand, atom in zip(operands, eqn.invars, strict=False):
            if read := operand.made_of.intersection(weights):
                share = math.prod(shape_of(atom)) / max(math.prod(shapes[i]) or 1 for i in read)
                counts.update({i: counts[i] + times * min(share, 1) for i in read})
    return dict(counts)


class _Fact(NamedTuple):
    made_of: frozenset[int] | None = frozenset()  # None for an activation.
    dims: frozenset[tuple[int, int]] = frozenset()  # An input, and where its first dimension is.

    def moved(self, targets: Sequence[int | None]) -> "_Fact":
        pairs = ((i, targets[dim]) for i, dim in self.dims)
        return self._replace(dims=frozenset((i, dim) for i, dim in pairs if dim is not None))


class _Reads(Analysis[_Fact]):
    def __init__(self, weights: frozenset[int]):
        self._weights = weights
        self._within: tuple[JaxprEqn, ...] = ()
        self.found: dict[Sequence[JaxprEqn], Read] = {}  # A loop's body is run more than once.

    def constant(self) -> _Fact:
        return _Fact()

    def join(self, a: _Fact, b: _Fact) -> _Fact:
        made_of = None if a.made_of is None or b.made_of is None else a.made_of | b.made_of
        return _Fact(made_of, a.dims | b.dims)

    def run_body(self, eqn: JaxprEqn, index: int, body: Body, facts: list[_Fact]) -> list[_Fact]:
        outer, self._within = self._within, (*self._within, eqn)
        results = self.run(body.jaxpr, facts)
        self._within = outer
        return results

    def enters(self, eqn: JaxprEqn, facts: list[_Fact]) -> bool:
        return any(x.made_of or x.dims for x in facts)

    def sliced(self, scan: JaxprEqn, fact: _Fact) -> _Fact:
        return fact._replace(dims=frozenset((i, dim - 1) for i, dim in fact.dims if dim))

    def stacked(self, scan: JaxprEqn, fact: _Fact) -> _Fact:
        return fact._replace(dims=frozenset((i, dim + 1) for i, dim in fact.dims))

    def transfer(self, eqn: JaxprEqn, facts: list[_Fact]) -> list[_Fact]:
        moved = [
            [x.moved(sharding_map(eqn, i, out)) if x.dims else x for i, x in enumerate(facts)]
            for out in range(len(eqn.outvars))
        ]
        results = [functools.reduce(self.join, parts, _Fact()) for parts in moved]
        if operation_of(eqn) not in MATMULS and eqn.primitive is not lax.gather_p:
            return results
        is_slice = eqn.primitive is lax.gather_p and facts[1] == _Fact()
        if is_slice or all(x.made_of and x.made_of <= self._weights for x in facts):
            return results
        operands = (
            Operand(x.made_of or frozenset(), frozenset(dict(x.dims))) for x in moved[0][:2]
        )
        times = math.prod(map(_trips, self._within))
        self.found[*self._within, eqn] = Read(eqn, tuple(operands), times)
        return [results[0]._replace(made_of=None)]


def _trips(eqn: JaxprEqn) -> int:
    if construct_of(eqn) is Construct.SCAN:
        return length if isinstance(length := eqn.params["length"], int) else _MANY
    return _MANY if construct_of(eqn) is Construct.WHILE else 1
