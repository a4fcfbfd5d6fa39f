"""Reads how a loss reduces its rows, and decides how to compute its whole version."""

import dataclasses
import enum
import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from zero_jax._compat import has_side_effects
from zero_jax._dataflow import Analysis
from zero_jax._gather import REDUCTIONS
from zero_jax._jaxprs import ELEMENTWISE, aval_of, shape_of
from zero_jax._microbatches.alignment import Alignment, Extent
from zero_jax._microbatches.facts import (
    COPIES,
    Fact,
    Path,
    Reduction,
    located,
    pooled,
    without_rows,
)
from zero_jax._subjaxprs import Body, Construct, Role, bodies, can_retrace, construct_of, name_of

# How the results of a reduction over each micro-batch's rows give that over all rows.
_COMBINERS = {
    "reduce_sum": jnp.sum,
    "dot_general": jnp.sum,
    "scatter-add": jnp.sum,
    "reduce_max": jnp.max,
    "reduce_min": jnp.min,
    "reduce_or": jnp.any,
    "reduce_and": jnp.all,
}
_LAYERS = frozenset({"dot_general", "conv_general_dilated", "ragged_dot", "ragged_dot_general"})
_PER_ROW = ELEMENTWISE | REDUCTIONS | COPIES | {"dot_general", "gather", "pad"}
# The param with the dimensions along which an operation relates its entries to each other.
_ALONG = {
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"), "axis"),
    "sort": "dimension",
    "rev": "dimensions",
}
# Each level of totals that are made from totals takes another pass.
_MAX_LEVEL = 4


class How(enum.Enum):
    """How the whole versions of an equation's results are computed."""

    REPEAT = enum.auto()  # By the same equation, on the whole versions of its operands.
    OFFSET = enum.auto()  # Row numbers count from the micro-batch's first row.
    ENTER = enum.auto()  # Within its bodies.
    RESCALE = enum.auto()  # By the factor that its body gives, since its own rule must run.


@dataclasses.dataclass
class Action:
    """What to do at one equation.

    Attributes:
      how: How its results' whole versions are computed, before any reduction.
      reads: The operands whose whole version it reads.
      results: The facts about its results.
      constants: The whole batch's values of operands that are constants.
      reductions: The results that are reduced over micro-batches, each with its function, and the
        operand that holds what it starts from.
    """

    how: How
    reads: list[bool]
    results: list[Fact]
    constants: dict[int, Any] = dataclasses.field(default_factory=dict)
    reductions: dict[int, tuple[Reduction, Any, int | None]] = dataclasses.field(
        default_factory=dict
    )


class Scope(Analysis[Fact]):
    """The analysis of one jaxpr, at one place where it is called.

    Attributes:
      actions: For each equation with a result that has a whole version, how to compute it.
      inner: The scopes of each equation's bodies.
    """

    def __init__(
        self,
        jaxpr: ClosedJaxpr,
        whole: ClosedJaxpr | None,
        count: int,
        path: Path = (),
        per_device: bool = False,
    ):
        self.jaxpr, self.count, self.path = jaxpr, count, path
        self.alignment = Alignment(jaxpr, whole, count)
        self.actions: dict[JaxprEqn, Action] = {}
        self.inner: dict[JaxprEqn, list[Scope]] = {}
        self._position = {eqn: i for i, eqn in enumerate(jaxpr.jaxpr.eqns)}
        self._per_device = per_device
        self._level = 0  # That of the totals which decide whether this scope runs.

    def path_of(self, eqn: JaxprEqn) -> Path:
        return (*self.path, self._position[eqn])

    def walk(self) -> Iterator[tuple[JaxprEqn, Action]]:
        for eqn, action in self.actions.items():
            yield eqn, action
            for scope in self.inner.get(eqn, ()):
                yield from scope.walk()

    def constant(self) -> Fact:
        return Fact()

    def join(self, a: Fact, b: Fact) -> Fact:
        either = Fact._make(x or y for x, y in zip(a, b, strict=True))
        return either._replace(reductions=a.reductions | b.reductions)

    def sliced(self, scan: JaxprEqn, fact: Fact) -> Fact:
        return fact._replace(rows=True, in_row_loop=True) if self._loops_over_rows(scan) else fact

    def run_body(self, eqn: JaxprEqn, index: int, body: Body, facts: list[Fact]) -> list[Fact]:
        return self.inner[eqn][index].run(body.jaxpr, facts)

    def step(self, eqn: JaxprEqn, facts: list[Fact]) -> list[Fact]:
        constants = {}
        for i in range(len(facts)):
            if (found := self.alignment.constant(eqn, i)) is None:
                continue
            value, extent = found
            if extent is Extent.OTHER:
                facts[i] = Fact(rows=True).apart(eqn)
            else:
                facts[i], constants[i] = Fact(rows=bool(extent), has_whole=True), value
        action = Action(How.REPEAT, [fact.has_whole for fact in facts], [], constants)
        if bodies(eqn) and eqn in self.alignment.eqns:
            results = [located(fact, eqn) for fact in self._nested(eqn, facts, action)]
        else:
            results = self._leaf(eqn, facts, action)
        action.results = [
            fact._replace(varies=fact.varies and _can_vary(eqn, var))
            for fact, var in zip(results, eqn.outvars, strict=True)
        ]
        self.actions.pop(eqn, None)
        if any(fact.has_whole for fact in results):
            self.actions[eqn] = action
        return action.results

    def transfer(self, eqn: JaxprEqn, facts: list[Fact]) -> list[Fact]:
        return [functools.reduce(self.join, facts, Fact())] * len(eqn.outvars)

    def _leaf(self, eqn: JaxprEqn, facts: list[Fact], action: Action) -> list[Fact]:
        joined = functools.reduce(self.join, facts, Fact())
        extents = [self.alignment.extent(var) or Extent.FIXED for var in eqn.outvars]
        if eqn not in self.alignment.eqns:
            is_lost = joined.has_whole or (joined.rows and not all(extents))
            fact = joined.apart(eqn) if is_lost else joined
            results = [fact._replace(rows=fact.rows or bool(extent)) for extent in extents]
            return [
                pooled(fact) if self.alignment.extent(var) is Extent.FIXED else fact
                for fact, var in zip(results, eqn.outvars, strict=True)
            ]
        if Extent.OTHER in extents:
            fact = joined.apart(eqn)._replace(rows=True, pooled=False)
        elif any(extents) or joined.in_row_loop:
            fact = self._per_row(eqn, facts, action)
        elif joined.rows:
            combine, start = (
                _COMBINERS.get(name_of(eqn)),
                0 if name_of(eqn) == "scatter-add" else None,
            )
            is_valid = combine is jnp.sum or (combine is not None and not joined.varies)
            if not is_valid or any(fact.pooled for fact in facts):
                return [pooled(joined.apart(eqn))] * len(extents)
            fact = self._reduce(eqn, 0, joined, action, combine, start)
        else:
            fact = without_rows(eqn, facts, joined)
        fact = fact.apart(eqn) if fact.has_whole and has_side_effects(eqn) else fact
        return [
            fact if extent or fact.in_row_loop or not fact.rows else pooled(fact.apart(eqn))
            for extent in extents
        ]

    def _reduce(
        self,
        eqn: JaxprEqn,
        result: int,
        fact: Fact,
        action: Action,
        combine: Any,
        start: int | None,
    ) -> Fact:
        level = max(fact.level, self._level) + 1
        if fact.separate or level > _MAX_LEVEL:
            return pooled(fact.apart(eqn))
        reduction = Reduction((*self.path_of(eqn), result), level, fact.varies, not fact.has_whole)
        action.reductions[result] = reduction, combine, start
        return pooled(fact)._replace(
            pooled=True, has_whole=True, reductions=fact.reductions | {reduction}
        )

    def _per_row(self, eqn: JaxprEqn, facts: list[Fact], action: Action) -> Fact:
        """The fact about a result with rows. It reads a count's total, but no estimate."""
        name = name_of(eqn)
        if name == "iota":
            action.how = How.OFFSET
            counts_rows = self.alignment.row_dims(eqn) == [eqn.params["dimension"]]
            return Fact(rows=True, has_whole=counts_rows and not self._per_device)
        is_layer = name in _LAYERS and any(
            not (fact.rows or fact.pooled) and len(shape_of(atom)) > 1
            for fact, atom in zip(facts, eqn.invars, strict=True)
        )
        is_mixed = any(fact.mixed for fact in facts)

        def read(i: int, fact: Fact) -> Fact:
            is_integer = jnp.issubdtype(aval_of(eqn.invars[i]).dtype, jnp.integer)
            is_index = i > 0 and name in ("gather", "dynamic_slice")
            if fact.is_estimate and fact.varies:
                return fact.apart(eqn)
            if name in _PER_ROW and not (is_layer or (is_integer and (is_index or is_mixed))):
                return fact
            if not fact.reductions:
                return fact.own() if is_integer else fact
            return fact.own()._replace(mixed=fact.mixed or eqn) if is_integer else fact.apart(eqn)

        facts = [read(i, fact) for i, fact in enumerate(facts)]
        action.reads = [fact.has_whole for fact in facts]
        fact = functools.reduce(self.join, facts, Fact())._replace(rows=True, pooled=False)
        if self._relates_rows(eqn):
            fact = fact._replace(mixed=fact.mixed or eqn)
        if not fact.separate:
            return fact
        # After a layer, a statistic of the micro-batch no longer sets the scale of the loss.
        return fact.own()._replace(separate=None) if is_layer else fact.own()

    def _relates_rows(self, eqn: JaxprEqn) -> bool:
        name, params = name_of(eqn), eqn.params
        if name not in (*_ALONG, "slice", "split"):
            return False
        dims = self.alignment.row_dims(eqn, 0)
        if name in _ALONG:
            along = params[_ALONG[name]]
            return not set(dims).isdisjoint(along if isinstance(along, tuple) else [along])
        # Every second row is the same rows in any micro-batch, and the second half is not.
        strides = params.get("strides") or [1] * len(shape_of(eqn.invars[0]))
        before, after = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
        return any(after[dim] * strides[dim] < before[dim] for dim in dims)

    def _nested(self, eqn: JaxprEqn, facts: list[Fact], action: Action) -> list[Fact]:
        construct, found = construct_of(eqn), bodies(eqn)
        if eqn not in self.inner:
            wholes = [body.jaxpr for body in bodies(self.alignment.eqns[eqn])]
            per_device = self._per_device or construct is Construct.SHARD_MAP
            self.inner[eqn] = [
                Scope(body.jaxpr, whole, self.count, (*self.path_of(eqn), i), per_device)
                for i, (body, whole) in enumerate(
                    zip(found, wholes + [None] * len(found), strict=False)
                )
            ]
        index = facts[0] if construct is Construct.COND else Fact()
        for scope in self.inner[eqn]:
            scope._level = max(self._level, index.level)
        in_row_loop = any(fact.in_row_loop for fact in facts)
        if self._loops_over_rows(eqn):
            facts = [
                self.sliced(eqn, fact) if role is Role.CARRY else fact
                for fact, (_, role) in zip(facts, found[0].inputs, strict=True)
            ]
        results = [self._chosen(eqn, fact, index) for fact in self.through(eqn, facts).results]
        if self._loops_over_rows(eqn) and not in_row_loop:
            results = [self._after_row_loop(eqn, i, fact, action) for i, fact in enumerate(results)]
        if can_retrace(eqn) or construct is Construct.SHARD_MAP:
            action.how = How.ENTER
            return results
        return self._opaque(eqn, results, action)

    def _chosen(self, eqn: JaxprEqn, result: Fact, index: Fact) -> Fact:
        """Adds to a result of `cond` what follows from its index."""
        fact = self.join(result, index)
        if index.separate and fact.rows:
            return result._replace(mixed=fact.mixed)
        fact = fact._replace(pooled=fact.pooled and not fact.rows)
        return fact.apart(eqn) if index.separate else fact

    def _loops_over_rows(self, eqn: JaxprEqn) -> bool:
        is_scan = construct_of(eqn) is Construct.SCAN
        return is_scan and self.alignment.eqns[eqn].params["length"] != eqn.params["length"]

    def _after_row_loop(self, eqn: JaxprEqn, result: int, fact: Fact, action: Action) -> Fact:
        fact, (body,) = fact._replace(in_row_loop=False), bodies(eqn)
        extent = self.alignment.extent(eqn.outvars[result])
        if extent is not Extent.FIXED:
            return fact.apart(eqn) if extent is Extent.OTHER else fact
        start = [i for i, role in body.inputs if role is Role.CARRY][result]
        if not _is_running_sum(body.jaxpr, start, result):
            return pooled(fact.apart(eqn))
        return self._reduce(eqn, result, fact, action, jnp.sum, start)

    def _opaque(self, eqn: JaxprEqn, results: list[Fact], action: Action) -> list[Fact]:
        """For a custom derivative, or any other equation that must run as it is."""
        inside = [found for scope in self.inner[eqn] for _, found in scope.walk()]
        if not any(x.constants or x.reductions or x.how is How.OFFSET for x in inside):
            avals = map(aval_of, eqn.invars)
            action.reads = [
                reads and not (shape_of(atom) and jnp.issubdtype(aval.dtype, jnp.integer))
                for reads, atom, aval in zip(action.reads, eqn.invars, avals, strict=True)
            ]
            return [
                fact.apart(eqn) if fact.has_whole and has_side_effects(eqn) else fact
                for fact in results
            ]
        action.how, path = How.RESCALE, self.path_of(eqn)

        def rescaled(i: int, fact: Fact) -> Fact:
            if not fact.has_whole or (len(self.inner[eqn]) == 1 and not fact.varies):
                return fact
            sums = [x for x in fact.reductions if x.varies]
            is_one_sum = len(sums) == 1 and sums[0].is_plain and sums[0].path[: len(path)] == path
            if not is_one_sum or fact.nonlinear or fact.offset or len(self.inner[eqn]) > 1:
                return fact.apart(eqn)
            counts = fact._replace(reductions=fact.reductions - set(sums))
            return self._reduce(eqn, i, counts, action, jnp.sum, None)

        if construct_of(eqn) is Construct.WHILE:
            return [fact.apart(eqn) if fact.has_whole else fact for fact in results]
        return [rescaled(i, fact) for i, fact in enumerate(results)]


def _can_vary(eqn: JaxprEqn, result: Var) -> bool:
    dtype = getattr(result.aval, "dtype", jnp.bool_)
    return jnp.issubdtype(dtype, jnp.inexact) and eqn.primitive.name != "stop_gradient"


class _RunningSum(Analysis[int]):
    """Counts how often a value has one carry added to it. Any other use of it counts as two."""

    def constant(self) -> int:
        return 0

    def join(self, a: int, b: int) -> int:
        return a if a == b else 2

    def transfer(self, eqn: JaxprEqn, facts: list[int]) -> list[int]:
        name = name_of(eqn)
        is_sum = name in ("add", "convert_element_type") or (name == "sub" and not facts[1])
        return [min(sum(facts) * (1 if is_sum else 2), 2)] * len(eqn.outvars)


def _is_running_sum(body: ClosedJaxpr, carry: int, result: int) -> bool:
    return (
        _RunningSum().run(body, [int(i == carry) for i in range(len(body.in_avals))])[result] == 1
    )
