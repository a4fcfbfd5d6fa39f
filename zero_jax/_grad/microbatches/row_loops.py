"""Tells apart the carries of a `scan` over rows.

A *running sum* is only added to. A *counter*, such as `fori_loop`'s index or a discount, depends on
nothing but the row's position. Through any other that a term reads, the rows interact.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal
from jax.interpreters import partial_eval

from zero_jax._grad.microbatches.alignment import Alignment
from zero_jax._grad.microbatches.facts import BY_POSITION, Fact, First, Form, joined, pooled
from zero_jax._grad.microbatches.unrolled import producer_of
from zero_jax._jaxpr import compat
from zero_jax._jaxpr.analysis import Analysis, Sources, forwarded
from zero_jax._jaxpr.graph import Graph
from zero_jax._jaxpr.interpret import Step, aval_of, evaluate, interpret, touches_refs
from zero_jax._jaxpr.primitives import named, operation_of
from zero_jax._jaxpr.subjaxprs import (
    CALLS,
    Body,
    Construct,
    PortKind,
    bodies,
    construct_of,
    containing,
)

_OTHER_USE = 2


class _RunningSum(Analysis[int]):
    """Counts how often a value has one carry added to it, up to `_OTHER_USE`."""

    def constant(self) -> int:
        return 0

    def join(self, a: int, b: int) -> int:
        return a if a == b else _OTHER_USE

    def transfer(self, eqn: JaxprEqn, facts: list[int]) -> list[int]:
        op = operation_of(eqn)
        if op is lax.select_n_p and not facts[0]:
            return [facts[1] if len(set(facts[1:])) == 1 else _OTHER_USE]
        is_sum = op in named("add add_any convert_element_type") or (
            op in named("scatter-add scatter-sub sub") and not any(facts[1:])
        )
        return [min(sum(facts) * (1 if is_sum else _OTHER_USE), _OTHER_USE)] * len(eqn.outvars)


class _Reads(Sources):
    """It enters only what `dce_jaxpr` can cut down to some of its results."""

    def enters(self, eqn: JaxprEqn, facts: list[frozenset[Any]]) -> bool:
        return construct_of(eqn) in CALLS | {Construct.COND, Construct.SCAN}

    def step(self, eqn: JaxprEqn, facts: list[frozenset[Any]]) -> list[frozenset[Any]]:
        index = facts[0] if construct_of(eqn) is Construct.COND else frozenset()
        return [x | index for x in super().step(eqn, facts)]


class Carries:
    """Those of one loop, each named by the position of the operand that it starts from.

    Attributes:
      starts: All of them, in the order of the results.
      counters: The counters that another result reads, if they can count through the whole batch.
    """

    def __init__(self, scan: JaxprEqn, facts: list[Fact], alignment: Alignment, is_nested: bool):
        self._scan, (self._body,) = scan, bodies(scan)
        inputs = self._body.inputs
        self.starts = [i for i, role in inputs if role is PortKind.CARRY]
        outputs = _Reads().run(self._body.jaxpr, [frozenset([i]) for i, _ in inputs])
        self._reads = dict(zip(self.starts, outputs, strict=False))
        sources = forwarded(self._body.jaxpr)
        shared = {
            i
            for own, i in enumerate(self.starts)
            if sources[own] != i and any(i in reads for k, reads in enumerate(outputs) if k != own)
        }
        self._states = shared & self._made_of(
            i for i, role in inputs if role is PortKind.SLICED or facts[i].rows or facts[i].pooled
        )
        # Keys differ between micro-batches already.
        keys = self._made_of(i for i in self.starts if _may_be_key(aval_of(scan.invars[i]).dtype))
        # A loop over neighbours, say, has more iterations than its micro-batches have together.
        self._surplus = alignment.eqns[scan].params["length"]
        self._surplus -= alignment.count * scan.params["length"]
        is_own = (
            is_nested
            or self._states
            or self._surplus
            or containing(touches_refs)(self._body.jaxpr.jaxpr)
        )
        self.counters = [] if is_own else sorted(shared - keys)

    def at_start(self, facts: list[Fact]) -> list[Fact]:
        """The facts about the operands, as the body gets them."""

        def carried(i: int, fact: Fact) -> Fact:
            if i in self.counters:
                form = Form.INDEX if self._is_index(i) else Form.NONE
                fact = joined([fact, BY_POSITION, Fact(form=form)])
            if i in self._states:
                fact = fact._replace(mixed=fact.mixed or self._scan, blended=True)
                fact = fact._replace(first=First.UNKNOWN).losing(self._scan)
            fill = 0.0 if self._is_running_sum(i) else None  # What the padding adds to it.
            return fact._replace(rows=True, in_row_loop=True, fill=fill)

        return [carried(i, x) if i in self.starts else x for i, x in enumerate(facts)]

    def unless_summed(self, start: int, fact: Fact) -> Fact | None:
        """The fact about a carry's last value. None for a sum over all rows."""
        if start in self.counters:
            return pooled(fact)._replace(pooled=False, has_whole=True)
        if self._is_running_sum(start) and self._surplus <= 0:
            return None
        last = pooled(fact.apart(self._scan))
        return last.found() if fact.interacts else last

    def _made_of(self, operands: Iterable[int]) -> set[int]:
        found = set(operands)
        for _ in self.starts:
            found |= {i for i, reads in self._reads.items() if reads & found}
        return found

    def _is_index(self, start: int) -> bool:
        """Whether a counter goes 0, 1, 2, as that of `fori_loop` does."""
        jaxpr = self._body.jaxpr.jaxpr
        step = producer_of(jaxpr.outvars[self.starts.index(start)], Graph(jaxpr.eqns).producer)
        atoms = [self._scan.invars[start], *(step.invars if step else ())]
        numbers = [x.val for x in atoms if isinstance(x, Literal)]
        return step is not None and step.primitive is lax.add_p and numbers == [0, 1]

    def _is_running_sum(self, start: int) -> bool:
        return _uses(self._body, start)[self.starts.index(start)] == 1


def only_sums(scan: JaxprEqn) -> bool:
    """Whether each carry is passed on as it is, or is a running sum that nothing else reads."""
    (body,) = bodies(scan)
    starts, sources = (
        [i for i, role in body.inputs if role is PortKind.CARRY],
        forwarded(body.jaxpr),
    )
    return all(
        sources[own] == i or _uses(body, i) == [int(k == own) for k in range(len(sources))]
        for own, i in enumerate(starts)
    )


def _uses(body: Body, start: int) -> list[int]:
    return _RunningSum().run(body.jaxpr, [int(i == start) for i, _ in body.inputs])


def count_through(
    whole: JaxprEqn, operands: Sequence[Any], counters: Sequence[int], count: int, quietly: Step
) -> tuple[Mapping[int, Any], Mapping[int, Any]]:
    """The counters of the whole batch's loop where it enters each micro-batch, and where it ends.

    `quietly` runs an equation without its side effects, which would keep all of the body alive.
    """
    (body,) = bodies(whole)
    starts = [i for i, role in body.inputs if role is PortKind.CARRY]

    def advance(*args: Any) -> list[Any]:
        results = interpret(body.jaxpr, args, quietly)
        return [results[starts.index(i)] for i in counters]

    program = jax.make_jaxpr(advance)(*body.jaxpr.in_avals)
    jaxpr, used = partial_eval.dce_jaxpr(compat.consts_as_inputs(program).jaxpr, True)

    def row(values: dict[int, Any], _: None) -> tuple[dict[int, Any], None]:
        args = [*program.consts, *(values.get(i, x) for i, x in enumerate(operands))]
        results = evaluate(compat.closed(jaxpr), list(itertools.compress(args, used)))
        return dict(zip(counters, results, strict=True)), None

    def microbatch(values: dict[int, Any], _: None) -> tuple[dict[int, Any], dict[int, Any]]:
        return lax.scan(row, values, length=whole.params["length"] // count)[0], values

    start = {i: operands[i] for i in counters}
    last, first = lax.scan(microbatch, start, length=count, reverse=whole.params["reverse"])
    return first, last


def _may_be_key(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key) or dtype == jnp.uint32
