"""Reads how a loss reduces its rows, and decides how to compute its whole version."""

import dataclasses
import enum
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from zero_jax._grad.microbatches import pairs
from zero_jax._grad.microbatches.alignment import Alignment, Extent
from zero_jax._grad.microbatches.derivatives import rules_differ
from zero_jax._grad.microbatches.facts import (
    COPIES,
    UNORDERED,
    Fact,
    Path,
    Reduction,
    joined,
    located,
    pooled,
    without_rows,
)
from zero_jax._grad.microbatches.row_order import order_after
from zero_jax._jaxpr.analysis import Analysis
from zero_jax._jaxpr.backward import backward_pass, differentiable
from zero_jax._jaxpr.compat import has_side_effects
from zero_jax._jaxpr.interpret import shape_of
from zero_jax._jaxpr.primitives import ELEMENTWISE, REDUCTIONS, Operation, named, operation_of
from zero_jax._jaxpr.subjaxprs import (
    CALLS,
    CUSTOM_DERIVATIVES,
    Body,
    Construct,
    PortKind,
    bodies,
    can_retrace,
    construct_of,
)

# How the results of a reduction over each micro-batch's rows give that over all rows.
_COMBINERS: dict[Operation, Any] = {
    lax.reduce_sum_p: jnp.sum,
    lax.dot_general_p: jnp.sum,
    lax.scatter_add_p: jnp.sum,
    lax.reduce_max_p: jnp.max,
    lax.reduce_min_p: jnp.min,
    lax.reduce_or_p: jnp.any,
    lax.reduce_and_p: jnp.all,
}
_LAYERS = named("dot_general conv_general_dilated ragged_dot ragged_dot_general")
_PER_ROW = ELEMENTWISE | REDUCTIONS | COPIES | named("dot_general gather pad")
# Each level of totals that are made from totals takes another pass.
_MAX_LEVEL = 4
_BY_POSITION = Fact(rows=True, runs=1, has_whole=True, positional=True)


class How(enum.Enum):
    """How the whole versions of an equation's results are computed."""

    REPEAT = enum.auto()  # By the same equation, on the whole versions of its operands.
    OFFSET = enum.auto()  # Row numbers count from the micro-batch's first row.
    ENTER = enum.auto()  # Within its bodies.
    RESCALE = enum.auto()  # By the factor that its body gives, since its own rule must run.
    DERIVE = enum.auto()  # Within its body, and its derivative within its rule.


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
      rows: For `DERIVE`, which of its operands and then of its results have rows.
    """

    how: How
    reads: list[bool]
    results: list[Fact]
    constants: dict[int, Any] = dataclasses.field(default_factory=dict)
    reductions: dict[int, tuple[Reduction, Any, int | None]] = dataclasses.field(
        default_factory=dict
    )
    rows: list[bool] = dataclasses.field(default_factory=list)


class Scope(Analysis[Fact]):
    """The analysis of one jaxpr, at one place where it is called.

    Attributes:
      actions: For each equation with a result that has a whole version, how to compute it.
      inner: The scopes of each equation's bodies.
      rules: The scopes of the backward passes of custom derivatives, or None if they fail.
      in_layers: The reductions, in any scope, that give a layer statistics as BatchNorm's do. All
        their uses get the micro-batch's own.
    """

    def __init__(
        self,
        jaxpr: ClosedJaxpr,
        whole: ClosedJaxpr | None,
        count: int,
        in_layers: set[Path],
        path: Path = (),
        caller: "tuple[Scope, JaxprEqn] | None" = None,
    ):
        self.jaxpr, self.count, self.in_layers, self.path = jaxpr, count, in_layers, path
        outer = (caller[0].alignment, caller[1]) if caller else None
        self.alignment: Alignment = Alignment(jaxpr, whole, count, outer)
        self.actions: dict[JaxprEqn, Action] = {}
        self.inner: dict[JaxprEqn, list[Scope]] = {}
        self._position = {eqn: i for i, eqn in enumerate(jaxpr.jaxpr.eqns)}
        self.rules: dict[JaxprEqn, Scope | None] = {}
        self._backward: dict[JaxprEqn, list[ClosedJaxpr | None]] = {}
        self._per_device: bool = caller is not None and (
            caller[0]._per_device or construct_of(caller[1]) is Construct.SHARD_MAP
        )
        self._in_rule: bool = caller is not None and caller[0]._in_rule
        self._level = 0  # That of the totals which decide whether this scope runs.

    def analyze(self, facts: list[Fact]) -> list[Fact]:
        """Returns the facts about the outputs, once all of `in_layers` are known."""
        while True:
            known, outputs = len(self.in_layers), self.run(self.jaxpr, list(facts))
            if len(self.in_layers) == known:
                return outputs

    def path_of(self, eqn: JaxprEqn) -> Path:
        return (*self.path, self._position[eqn])

    def walk(self) -> Iterator[tuple[JaxprEqn, Action]]:
        for eqn, action in self.actions.items():
            yield eqn, action
            for scope in self.inner.get(eqn, ()):
                yield from scope.walk()
            if action.how is How.DERIVE and (rule := self.rules.get(eqn)):
                yield from rule.walk()

    def constant(self) -> Fact:
        return Fact()

    def join(self, a: Fact, b: Fact) -> Fact:
        return joined([a, b])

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
            if extent > Extent.ROWS:
                facts[i] = Fact(rows=True).apart(eqn)
            elif extent and np.any(np.asarray(value) != np.ravel(value)[0]):
                facts[i], constants[i] = _BY_POSITION, value
            else:
                facts[i], constants[i] = Fact(rows=bool(extent), has_whole=True), value
        action = Action(How.REPEAT, [fact.has_whole for fact in facts], [], constants)
        if bodies(eqn) and eqn in self.alignment.eqns:
            results = [located(fact, eqn) for fact in self._nested(eqn, facts, action)]
        else:
            results = self._leaf(eqn, facts, action)
        # In a rule, nothing that is made of a cotangent is known early enough to be a count.
        action.results = [
            fact._replace(varies=fact.varies and (self._in_rule or _can_vary(eqn, var)))
            for fact, var in zip(results, eqn.outvars, strict=True)
        ]
        self.actions.pop(eqn, None)
        if any(fact.has_whole for fact in results):
            self.actions[eqn] = action
        return action.results

    def transfer(self, eqn: JaxprEqn, facts: list[Fact]) -> list[Fact]:
        return [joined(facts)] * len(eqn.outvars)

    def _leaf(self, eqn: JaxprEqn, facts: list[Fact], action: Action) -> list[Fact]:
        facts, has_pairs = pairs.follow(eqn, facts, self.alignment, action.constants)
        op, given, action.reads = operation_of(eqn), joined(facts), [x.has_whole for x in facts]
        extents = [self.alignment.extent(var) for var in eqn.outvars]
        if eqn not in self.alignment.eqns:
            fact = given.apart(eqn) if given.has_whole or given.rows else given
            return [
                pooled(fact) if x is Extent.FIXED else fact._replace(rows=fact.rows or bool(x))
                for x in extents
            ]
        if has_pairs:
            fact = self._per_row(eqn, facts, action)._replace(pairs=has_pairs)
        elif Extent.OTHER in extents:
            fact = given.apart(eqn)._replace(rows=True, pooled=False)
        elif op is lax.iota_p and extents[0]:
            action.how, fact = How.OFFSET, self._row_numbers(eqn)
        elif any(extents) or given.in_row_loop:
            fact = self._per_row(eqn, facts, action)
        elif given.rows:
            combine = _COMBINERS.get(op)
            is_valid = combine is jnp.sum or (combine is not None and not given.varies)
            is_chunk = any(map(self.alignment.is_remainder, eqn.invars))
            if not is_valid or is_chunk or any(fact.pooled for fact in facts):
                return [pooled(given.apart(eqn))] * len(extents)
            fact = self._reduce(
                eqn, 0, given, action, combine, 0 if op is lax.scatter_add_p else None
            )
        else:
            fact = without_rows(eqn, facts)
        fact = fact.apart(eqn) if fact.has_whole and has_side_effects(eqn) else fact
        return [
            fact if extent or fact.in_row_loop or not fact.rows else pooled(fact.apart(eqn))
            for extent in extents
        ]

    def _row_numbers(self, iota: JaxprEqn) -> Fact:
        if self._per_device or self.alignment.row_dims(iota) != [iota.params["dimension"]]:
            return Fact(rows=True)
        is_padded = self.alignment.extent(iota.outvars[0]) is Extent.PADDED
        return Fact(rows=True).apart(iota) if is_padded else _BY_POSITION

    def _reduce(
        self,
        eqn: JaxprEqn,
        result: int,
        fact: Fact,
        action: Action,
        combine: Any,
        start: int | None,
    ) -> Fact:
        level, path = max(fact.level, self._level) + 1, (*self.path_of(eqn), result)
        fact = fact._replace(extensive=combine is jnp.sum)
        if fact.separate or level > _MAX_LEVEL or path in self.in_layers:
            return pooled(fact.apart(eqn))
        reduction = Reduction(path, level, fact.varies, not fact.has_whole)
        action.reductions[result] = reduction, combine, start
        return pooled(fact)._replace(has_whole=True, reductions=fact.reductions | {reduction})

    def _per_row(self, eqn: JaxprEqn, facts: list[Fact], action: Action) -> Fact:
        """The fact about a result with rows. It reads a count's total, but no estimate."""
        op, given = operation_of(eqn), joined(facts)
        order = order_after(eqn, given.runs, self.alignment)
        is_layer = (
            op in _LAYERS
            and not self._in_rule
            and any(
                not (fact.rows or fact.pooled) and len(shape_of(atom)) > 1
                for fact, atom in zip(facts, eqn.invars, strict=True)
            )
        )

        def read(i: int, fact: Fact) -> Fact:
            if fact.is_estimate and fact.varies:
                return fact.apart(eqn)
            # Integers may be indices into the micro-batch's own rows, or sizes of their groups.
            is_index = i > 0 and op in named("gather dynamic_slice") and facts[0].rows
            if _is_integer(eqn.invars[i]) and (is_index or given.mixed or op not in _PER_ROW):
                mixed = fact.mixed or (eqn if fact.reductions or fact.wraps_around else None)
                return fact.own()._replace(mixed=mixed, extensive=False)
            if fact.positional and order.runs == UNORDERED:
                return fact.own() if _is_integer(eqn.outvars[0]) else fact.apart(eqn)
            if is_layer and fact.reductions and not fact.extensive:
                self.in_layers.update(reduction.path for reduction in fact.reductions)
                return fact.apart(eqn)
            return fact

        is_grouped = not given.in_row_loop and pairs.groups_by_data(eqn, self.alignment)
        facts = [read(i, fact) for i, fact in enumerate(facts)]
        action.reads, fact = [x.has_whole for x in facts], joined(facts)
        wraps_around = op is lax.rem_p and fact.positional and facts[1].has_whole
        fact = fact._replace(
            rows=True,
            runs=order.runs,
            pooled=False,
            positional=fact.positional and all(x.positional or x.runs is None for x in facts),
            wraps_around=fact.wraps_around or wraps_around,
            mixed=fact.mixed or (eqn if order.relates_rows or is_grouped else None),
        )
        if not fact.separate:
            return fact
        # A layer's input may be normalized by the micro-batch's means. A sum would set its scale.
        return fact.own()._replace(separate=None) if is_layer and not fact.extensive else fact.own()

    def _nested(self, eqn: JaxprEqn, facts: list[Fact], action: Action) -> list[Fact]:
        construct, found = construct_of(eqn), bodies(eqn)
        if eqn not in self.inner:
            wholes = [body.jaxpr for body in bodies(self.alignment.eqns[eqn])]
            self.inner[eqn] = [
                Scope(
                    body.jaxpr,
                    whole,
                    self.count,
                    self.in_layers,
                    (*self.path_of(eqn), i),
                    (self, eqn),
                )
                for i, (body, whole) in enumerate(
                    zip(found, wholes + [None] * len(found), strict=False)
                )
            ]
        keeps_pairs = construct in CALLS
        facts = [x.apart(eqn) if x.pairs and not keeps_pairs else x for x in facts]
        index = facts[0] if construct is Construct.COND else Fact()
        for scope in self.inner[eqn]:
            scope._level = max(self._level, index.level)
        in_row_loop = any(fact.in_row_loop for fact in facts)
        if self._loops_over_rows(eqn):
            facts = [
                self.sliced(eqn, fact) if role is PortKind.CARRY else fact
                for fact, (_, role) in zip(facts, found[0].inputs, strict=True)
            ]
        results = [self._chosen(eqn, fact, index) for fact in self.through(eqn, facts).results]
        results = [x.apart(eqn) if x.pairs and not keeps_pairs else x for x in results]
        if self._loops_over_rows(eqn) and not in_row_loop:
            results = [self._after_row_loop(eqn, i, fact, action) for i, fact in enumerate(results)]
        if can_retrace(eqn) or construct is Construct.SHARD_MAP:
            action.how = How.ENTER
            return results
        return self._opaque(eqn, facts, results, action)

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
        start = [i for i, role in body.inputs if role is PortKind.CARRY][result]
        if not _is_running_sum(body.jaxpr, start, result):
            return pooled(fact.apart(eqn))
        return self._reduce(eqn, result, fact, action, jnp.sum, start)

    def _opaque(
        self, eqn: JaxprEqn, facts: list[Fact], results: list[Fact], action: Action
    ) -> list[Fact]:
        """For a custom derivative, or any other equation that must run as it is."""
        action.reads = [
            reads and not (shape_of(atom) and _is_integer(atom))
            for reads, atom in zip(action.reads, eqn.invars, strict=True)
        ]
        given = joined(
            [x if reads else x.own() for x, reads in zip(facts, action.reads, strict=True)]
        )
        inside = [found for scope in self.inner[eqn] for _, found in scope.walk()]
        is_plain = not any(x.constants or x.reductions or x.how is How.OFFSET for x in inside)
        if has_side_effects(eqn) or (
            not is_plain and (given.is_estimate or len(self.inner[eqn]) > 1)
        ):
            return [fact.apart(eqn) if fact.has_whole else fact for fact in results]
        if is_plain:
            is_custom = construct_of(eqn) is Construct.CUSTOM_VJP and given.varies
            if not is_custom or self._in_rule or any(x.separate for x in results):
                return results
            differ = rules_differ(*self._backward_passes(eqn))
            if not given.is_estimate and (found := self._derived(eqn, facts, action, differ)):
                return found
            return [x.apart(eqn)._replace(extensive=True) for x in results] if differ else results

        def rescaled(i: int, inner: Fact) -> Fact:
            fact = inner._replace(
                has_whole=inner.has_whole or given.has_whole,
                reductions=inner.counts | given.reductions,
                nonlinear=inner.nonlinear or given.nonlinear,
            )
            if inner.separate:
                return inner.own()
            if not (inner.has_whole and inner.varies):
                return fact._replace(reductions=fact.reductions | inner.reductions)
            sums = inner.reductions - inner.counts
            if (
                not sums
                or inner.nonlinear
                or inner.mixes_scales
                or not all(x.is_plain for x in sums)
            ):
                return fact.apart(eqn)
            return self._reduce(eqn, i, fact, action, jnp.sum, None)._replace(
                extensive=inner.extensive
            )

        # It runs on the whole versions of its operands, so its body adds only its own factors.
        action.how, self.inner[eqn][0]._level = How.RESCALE, max(self._level, given.level)
        inner = self.through(eqn, [x.own() for x in facts]).results
        results = [rescaled(i, fact) for i, fact in enumerate(inner)]
        if any(x.separate for x in results) and not any(x.separate for x in inner):
            return self._derived(eqn, facts, action, True) or results
        return results

    def _derived(
        self, eqn: JaxprEqn, facts: list[Fact], action: Action, is_needed: bool
    ) -> list[Fact] | None:
        """Follows a custom derivative's rule as well as its body, if the rows stay apart in it.

        Unless that `is_needed`, it does so only for a rule that scales rows by a count.
        """
        given = joined([x if r else x.own() for x, r in zip(facts, action.reads, strict=True)])
        if construct_of(eqn) not in CUSTOM_DERIVATIVES or given.in_row_loop:
            return None
        level, own = max(self._level, given.level), [x.own() for x in facts]
        # Within a rule only values are needed.
        grads = [] if self._in_rule else self._gradients(eqn, own, level)
        if grads is None or not (is_needed or any(x.rows and x.counts for x in grads)):
            return None
        counts = given.reductions.union(*(x.counts for x in grads))
        self.inner[eqn][0]._level = level
        results = self.through(eqn, own).results
        action.how, action.reductions = How.DERIVE, {}
        action.rows = [x.rows for x in (*facts, *results)]
        return [
            joined([x, Fact(has_whole=True, reductions=counts, mixed=joined(grads).mixed)])
            if x.varies or x.has_whole or given.has_whole
            else x
            for x in results
        ]

    def _gradients(self, eqn: JaxprEqn, facts: list[Fact], level: int) -> list[Fact] | None:
        """The facts about the cotangents that a rule gives, if their mean is the whole batch's."""
        if (rule := self._rule(eqn)) is None:
            return None
        rule._level = level
        cotangents = [Fact(rows=bool(self.alignment.extent(x)), varies=True) for x in eqn.outvars]
        # Where estimates will not do, the sums of operands are taken first, as counts are.
        for operands in (facts, [x._replace(varies=False) for x in facts]):
            results = rule.run(rule.jaxpr, operands + cotangents)
            grads = [results[i] for i in differentiable(eqn) if facts[i].varies]
            if not any(x.separate or x.nonlinear for x in grads):
                return grads
        return None

    def _rule(self, eqn: JaxprEqn) -> "Scope | None":
        if eqn not in self.rules:
            own, whole = self._backward_passes(eqn)
            self.rules[eqn] = None
            if own and whole and not has_side_effects(own):
                path = *self.path_of(eqn), len(self.inner[eqn])
                rule = Scope(own, whole, self.count, self.in_layers, path, (self, eqn))
                rule._in_rule, self.rules[eqn] = True, rule
        return self.rules[eqn]

    def _backward_passes(self, eqn: JaxprEqn) -> list[ClosedJaxpr | None]:
        if eqn not in self._backward:
            self._backward[eqn] = [backward_pass(x) for x in (eqn, self.alignment.eqns[eqn])]
        return self._backward[eqn]


def _is_integer(atom: Any) -> bool:
    return jnp.issubdtype(getattr(atom.aval, "dtype", jnp.bool_), jnp.integer)


def _can_vary(eqn: JaxprEqn, result: Var) -> bool:
    dtype = getattr(result.aval, "dtype", jnp.bool_)
    return jnp.issubdtype(dtype, jnp.inexact) and eqn.primitive is not lax.stop_gradient_p


class _RunningSum(Analysis[int]):
    """Counts how often a value has one carry added to it. Any other use of it counts as two."""

    def constant(self) -> int:
        return 0

    def join(self, a: int, b: int) -> int:
        return a if a == b else 2

    def transfer(self, eqn: JaxprEqn, facts: list[int]) -> list[int]:
        op = operation_of(eqn)
        is_sum = op in named("add convert_element_type") or (op is lax.sub_p and not facts[1])
        return [min(sum(facts) * (1 if is_sum else 2), 2)] * len(eqn.outvars)


def _is_running_sum(body: ClosedJaxpr, carry: int, result: int) -> bool:
    return (
        _RunningSum().run(body, [int(i == carry) for i in range(len(body.in_avals))])[result] == 1
    )
