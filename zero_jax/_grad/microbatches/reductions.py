"""Reads how a loss reduces its rows, and decides how to compute its whole version."""

import abc
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from zero_jax._grad.microbatches import interactions, padding, pairs, pieces, totals
from zero_jax._grad.microbatches.actions import Action, How
from zero_jax._grad.microbatches.alignment import Alignment, Extent
from zero_jax._grad.microbatches.facts import (
    BY_POSITION,
    UNORDERED,
    Fact,
    Form,
    Interaction,
    Path,
    Reduction,
    joined,
    located,
    plain,
    pooled,
    title,
    without_rows,
)
from zero_jax._grad.microbatches.per_row import PerRow, runs_differ
from zero_jax._grad.microbatches.piece_loops import PieceLoops
from zero_jax._grad.microbatches.python_loops import PythonLoops
from zero_jax._grad.microbatches.row_constants import RowConstants, is_cut_from_table
from zero_jax._grad.microbatches.row_loops import Carries
from zero_jax._grad.microbatches.row_picks import Pick, cross
from zero_jax._grad.microbatches.supplies import supplied
from zero_jax._jaxpr.analysis import Analysis
from zero_jax._jaxpr.compat import has_side_effects
from zero_jax._jaxpr.interpret import aval_of, has_derivative, is_ref
from zero_jax._jaxpr.primitives import operation_of
from zero_jax._jaxpr.rewrite import Atom, variables
from zero_jax._jaxpr.subjaxprs import (
    CALLS,
    Body,
    Construct,
    bodies,
    can_retrace,
    construct_of,
)

# Each level of totals that are made from totals takes another pass.
_MAX_LEVEL = 4


class Scope(Analysis[Fact]):
    """The analysis of one jaxpr, at one place where it is called.

    Attributes:
      actions: For each equation with a result that has a whole version, how to compute it.
      inner: The scopes of each equation's bodies.
      facts: Those about the results of its equations.
      batch: The inputs from which values may be `supplied`, by their position from the end.
      rules: The scopes of the backward passes of custom derivatives, or None if they fail.
      kept_apart: The values, in any scope, for which all uses get the micro-batch's own: reductions
        that give a layer statistics as BatchNorm's do, constants that fit no order of the rows, and
        what an index picks from other micro-batches.
    """

    def __init__(
        self,
        jaxpr: ClosedJaxpr,
        whole: ClosedJaxpr | None,
        count: int,
        kept_apart: set[Path],
        path: Path = (),
        caller: "tuple[Scope, JaxprEqn] | None" = None,
    ):
        self.jaxpr, self.count, self.kept_apart, self.path = jaxpr, count, kept_apart, path
        outer = (caller[0].alignment, caller[1]) if caller else None
        self.alignment: Alignment = Alignment(jaxpr, whole, count, outer)
        self.actions: dict[JaxprEqn, Action] = {}
        self.inner: dict[JaxprEqn, list[Scope]] = {}
        self._position = {eqn: i for i, eqn in enumerate(jaxpr.jaxpr.eqns)}
        self.rules: dict[JaxprEqn, Scope | None] = {}
        self._outer = caller[0] if caller else None
        self._per_device: bool = caller is not None and (
            caller[0]._per_device or construct_of(caller[1]) is Construct.SHARD_MAP
        )
        self._in_rule: bool = caller is not None and caller[0]._in_rule
        self._loops = PythonLoops(self.alignment)
        self.facts: dict[Var, Fact] = {}
        self.batch: Collection[int] = caller[0].batch if caller else ()
        self._constants: RowConstants = RowConstants(
            self.alignment, kept_apart, (caller[0]._constants, caller[1]) if caller else None
        )
        self._piece_loops = PieceLoops(self.alignment, jaxpr.jaxpr.outvars)
        self._per_row = PerRow(
            self.alignment, self._piece_loops, kept_apart, self.facts, self.actions
        )
        self._written: set[Var] = set()
        self._level = 0  # That of the totals which decide whether this scope runs.

    def analyze(self, facts: list[Fact]) -> Fact:
        """Returns the fact about the loss, once all of `kept_apart` are known."""
        checked: set[Path] = set()
        while True:
            known, (loss, *_) = len(self.kept_apart), self.run(self.jaxpr, list(facts))
            picks = {x: y for x, y in self.picks(self.jaxpr.jaxpr.outvars[:1]) if x not in checked}
            checked.update(picks)
            self.kept_apart.update(itertools.compress(picks, cross([*picks.values()], self.count)))
            if len(self.kept_apart) == known:
                return loss

    def path_of(self, eqn: JaxprEqn) -> Path:
        return (*self.path, self._position[eqn])

    def walk(self) -> Iterator[tuple[JaxprEqn, Action]]:
        for eqn, action in self.actions.items():
            yield eqn, action
            for scope in self.inner.get(eqn, ()):
                yield from scope.walk()
            if action.how is How.DERIVE and (rule := self.rules.get(eqn)):
                yield from rule.walk()

    def picks(self, outputs: Sequence[Atom]) -> Iterator[tuple[Path, Pick]]:
        """Those with a constant index that lead to some outputs."""
        for eqn in sorted(self.alignment.behind(outputs, past_rows=True), key=self.path_of):
            if (pick := self._per_row.picks.get(eqn)) and pick.numbers:
                yield self.path_of(eqn), pick
            for scope in self.inner.get(eqn, ()):
                yield from scope.picks(scope.jaxpr.jaxpr.outvars)

    def constant(self) -> Fact:
        return Fact()

    def join(self, a: Fact, b: Fact) -> Fact:
        return joined([a, b])

    def sliced(self, scan: JaxprEqn, fact: Fact) -> Fact:
        return fact._replace(rows=True, in_row_loop=True) if self._loops_over_rows(scan) else fact

    def run_body(self, eqn: JaxprEqn, index: int, body: Body, facts: list[Fact]) -> list[Fact]:
        return self.inner[eqn][index].run(body.jaxpr, facts)

    def step(self, eqn: JaxprEqn, facts: list[Fact]) -> list[Fact]:
        constants = self._read_constants(eqn, facts)
        facts = [padding.operand(eqn, i, x, self.alignment) for i, x in enumerate(facts)]
        read = [self._loops.operand(eqn, i, fact) for i, fact in enumerate(facts)]
        read = self._through_refs(eqn, read)
        action = Action(How.REPEAT, [fact.has_whole for fact in read], [], constants)
        if bodies(eqn) and eqn in self.alignment.eqns:
            results = [
                interactions.settled(located(fact, eqn)) for fact in self._nested(eqn, read, action)
            ]
        else:
            if self.batch and not (self._per_device or self._in_rule):
                found = supplied(eqn, read, self.alignment, self.batch)
                read, action.supplied = [found.get(i, x) for i, x in enumerate(read)], list(found)
            results = self._leaf(eqn, read, action)
            results = [padding.follow(eqn, read, x, self.alignment) for x in results]
            results = [
                pieces.follow(eqn, read, x, self.alignment, self._piece_loops) for x in results
            ]
            results = [
                interactions.follow(eqn, i, read, x, self.alignment) for i, x in enumerate(results)
            ]
        results = [self._loops.result(eqn, fact) for fact in results]
        if self._loops.is_uneven(eqn):
            results = [x if x.interacts else x.losing(eqn) for x in results]
        # In a rule, nothing that is made of a cotangent is known early enough to be a count.
        action.results = [
            fact._replace(varies=fact.varies and (self._in_rule or has_derivative(eqn, i)))
            for i, fact in enumerate(results)
        ]
        self.facts.update(zip(eqn.outvars, action.results, strict=True))
        inner = (scope._constants for scope in self.inner.get(eqn, ()))
        self._constants.record(eqn, self.path_of(eqn), inner)
        self.actions.pop(eqn, None)
        if any(fact.has_whole for fact in results):
            self.actions[eqn] = action
        return action.results

    def _through_refs(self, eqn: JaxprEqn, facts: list[Fact]) -> list[Fact]:
        """A total that is kept in a mutable array of the function's own cannot be followed."""
        refs = [x for x in variables(eqn.invars) if is_ref(x.aval) and self.alignment.producer(x)]
        if any(x.first for x in facts):
            self._written.update(x for x in refs if self.alignment.extent(x) is Extent.FIXED)
        pairs = zip(eqn.invars, facts, strict=True)
        return [x.losing(eqn) if var in refs and var in self._written else x for var, x in pairs]

    def _read_constants(self, eqn: JaxprEqn, facts: list[Fact]) -> dict[int, Any]:
        """Sets the facts about operands that are constants, and returns their whole values."""
        constants = {}
        for i, atom in enumerate(eqn.invars):
            if position := self._loops.position(eqn, i):
                facts[i] = position
            elif found := self._constants.given(eqn, i):
                facts[i], constants[i] = found
            elif self._loops.holds(eqn) and facts[i].rows and self._constants.is_weighting(atom):
                facts[i] = facts[i].losing(eqn)
        for i in range(0 if self._loops.holds(eqn) else len(facts)):
            if found := self._constants.met(eqn, i, facts):
                # A device has other rows in a micro-batch than in the whole batch.
                is_own = self._per_device and found[1] is not None
                facts[i], constants[i] = (facts[i].losing(eqn), None) if is_own else found
        return {i: x for i, x in constants.items() if x is not None}

    def transfer(self, eqn: JaxprEqn, facts: list[Fact]) -> list[Fact]:
        return [joined(facts)] * len(eqn.outvars)

    def _leaf(self, eqn: JaxprEqn, facts: list[Fact], action: Action) -> list[Fact]:
        facts, has_pairs = pairs.follow(eqn, facts, self.alignment, action.constants)
        op, action.reads = operation_of(eqn), [x.has_whole for x in facts]
        given = joined(facts)._replace(form=Form.NONE)
        extents = [self.alignment.extent(var) for var in eqn.outvars]
        if eqn in self.alignment.row_terms and extents == [Extent.FIXED]:
            return [self._add_term(eqn, facts, action)]
        if eqn in self.alignment.paddings:
            return [given._replace(runs=given.runs and UNORDERED)]
        if self._loops.only_moves(eqn):
            return [given] * len(extents)
        if not self._per_device and is_cut_from_table(eqn, given, self.alignment):
            action.how = How.SHIFT
            return [joined([given, BY_POSITION])]
        if eqn not in self.alignment.eqns:
            fact = given.apart(eqn) if given.has_whole or given.rows else given
            return [
                pooled(fact) if x is Extent.FIXED else fact._replace(rows=fact.rows or bool(x))
                for x in extents
            ]
        per_row = functools.partial(
            self._per_row.result, eqn, self.path_of(eqn), facts, action, self._in_rule
        )
        if has_pairs:
            fact = per_row()._replace(pairs=has_pairs, form=Form.NONE)
        elif Extent.OTHER in extents:
            fact = given.apart(eqn)._replace(rows=True, pooled=False)
        elif op is lax.iota_p and extents[0]:
            action.how, fact = How.OFFSET, self._row_numbers(eqn)
        elif any(extents) and pairs.are_made_in_loop(eqn, facts, self.alignment):
            fact = given.apart(eqn)
        elif any(extents) or given.in_row_loop:
            fact = per_row()._replace(form=totals.form_after(eqn, facts, self.alignment))
        elif op is lax.slice_p and facts[0].form is Form.COPIES:
            fact = pooled(given)
        elif given.rows:
            fact = self._total(eqn, facts, given, action)
        else:
            fact = without_rows(eqn, facts)
        fact = fact.apart(eqn) if fact.has_whole and has_side_effects(eqn) else fact
        return [
            fact if extent or fact.in_row_loop or not fact.rows else pooled(fact.apart(eqn))
            for extent in extents
        ]

    def _total(self, eqn: JaxprEqn, facts: list[Fact], given: Fact, action: Action) -> Fact:
        """The fact about a result that has no rows, of operands that have some."""
        op, combine = operation_of(eqn), totals.combiner(eqn, facts, self.alignment)
        if combine and given.mixed and op is lax.slice_p and title(given.mixed) == "cumsum":
            given = given._replace(mixed=None).found()
        given = given._replace(fill=padding.fill_after(eqn, facts))
        extents = map(self.alignment.extent, variables(eqn.invars))
        is_valid = (
            (combine is jnp.sum or (combine is not None and not given.varies))
            and (op is lax.reduce_sum_p or not (given.is_estimate and given.varies))
            and not (given.runs == UNORDERED and runs_differ(eqn, facts, by_position=True))
            and (given.fill == 0 or Extent.PADDED not in extents)
            and not any(map(self.alignment.is_remainder, eqn.invars))
            and not any(fact.pooled for fact in facts)
        )
        if not is_valid:
            return pooled(given.apart(eqn))
        return self._reduce(eqn, 0, given, action, combine, 0 if op is lax.scatter_add_p else None)

    def _add_term(self, eqn: JaxprEqn, facts: list[Fact], action: Action) -> Fact:
        """The fact about the total to which a Python loop adds the term of a row."""
        total = self.alignment.row_terms[eqn]
        term = facts[1 - total]._replace(in_row_loop=False)
        if term.pooled:  # Such as the total of an inner loop.
            return joined([facts[total], term]).apart(eqn)
        return without_rows(eqn, [facts[total], self._reduce(eqn, 0, term, action, jnp.sum, total)])

    def _row_numbers(self, iota: JaxprEqn) -> Fact:
        is_along_rows = self.alignment.row_dims(iota) == [iota.params["dimension"]]
        if self._per_device or not is_along_rows:
            fact = Fact(rows=True, reads_position=is_along_rows)
            return fact.losing(iota) if is_along_rows else fact
        is_padded = self.alignment.extent(iota.outvars[0]) is Extent.PADDED
        return Fact(rows=True).apart(iota) if is_padded else BY_POSITION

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
        if path in self.kept_apart:
            return pooled(fact.apart(eqn))._replace(curved=True)
        if fact.separate or level > _MAX_LEVEL or (fact.padding and fact.fill != 0):
            return pooled(fact.apart(eqn))
        reduction = Reduction(path, level, fact.varies, not fact.has_whole)
        action.reductions[result] = reduction, combine, start
        return pooled(fact)._replace(has_whole=True, reductions=fact.reductions | {reduction})

    def _nested(self, eqn: JaxprEqn, facts: list[Fact], action: Action) -> list[Fact]:
        construct, found = construct_of(eqn), bodies(eqn)
        if eqn not in self.inner:
            wholes = [body.jaxpr for body in bodies(self.alignment.eqns[eqn])]
            self.inner[eqn] = [
                type(self)(
                    body.jaxpr,
                    whole,
                    self.count,
                    self.kept_apart,
                    (*self.path_of(eqn), i),
                    (self, eqn),
                )
                for i, (body, whole) in enumerate(
                    zip(found, wholes + [None] * len(found), strict=False)
                )
            ]
        is_call = construct in CALLS | {Construct.CUSTOM_JVP}
        # `jnp.diagonal` has a branch for each platform.
        facts = facts if is_call or construct is Construct.COND else [plain(x, eqn) for x in facts]
        index = facts[0] if construct is Construct.COND else Fact()
        for scope in self.inner[eqn]:
            scope._level = max(self._level, index.level)
        in_row_loop = any(fact.in_row_loop for fact in facts)
        carries = None
        if self._loops_over_rows(eqn):
            carries = Carries(eqn, facts, self.alignment, in_row_loop or self._per_device)
            facts, action.counters = carries.at_start(facts), carries.counters
        if construct is Construct.SCAN:
            through, facts = pieces.entering(eqn, facts)
        results = [self._chosen(eqn, fact, index) for fact in self.through(eqn, facts).results]
        if construct is Construct.SCAN:
            results = pieces.leaving(eqn, through, results)
        results = results if is_call else [plain(x, eqn) for x in results]
        if construct is Construct.WHILE and self.inner[eqn][1]._reads_total():
            stop = Fact(mixed=eqn, interacts=Interaction.IN_LOSS)
            results = [joined([x, stop]) for x in results]
        if carries and not in_row_loop:
            results = [
                self._after_row_loop(eqn, carries, i, x, action) for i, x in enumerate(results)
            ]
        if can_retrace(eqn) or construct is Construct.SHARD_MAP:
            action.how = How.ENTER
            return results
        return self._opaque(eqn, facts, results, action)

    def _reads_total(self) -> bool:
        """Whether a loop's condition asks more than if any row, or each, is to go on."""
        totals = (var for var, fact in self.facts.items() if fact.pooled)
        return any(jnp.issubdtype(aval_of(var).dtype, jnp.inexact) for var in totals)

    def _chosen(self, eqn: JaxprEqn, result: Fact, index: Fact) -> Fact:
        """Adds to a result of `cond` what follows from its index."""
        fact = self.join(result, index)._replace(fill=result.fill)
        if index.separate and fact.rows:
            return result._replace(mixed=fact.mixed)
        fact = fact._replace(pooled=fact.pooled and not fact.rows)
        return fact.apart(eqn) if index.separate else fact

    def _loops_over_rows(self, eqn: JaxprEqn) -> bool:
        is_scan = construct_of(eqn) is Construct.SCAN
        return is_scan and self.alignment.eqns[eqn].params["length"] != eqn.params["length"]

    def _after_row_loop(
        self, eqn: JaxprEqn, carries: Carries, result: int, fact: Fact, action: Action
    ) -> Fact:
        fact = fact._replace(in_row_loop=False)
        extent = self.alignment.extent(eqn.outvars[result])
        if extent is not Extent.FIXED:
            return fact.apart(eqn) if extent is Extent.OTHER else fact
        start = carries.starts[result]
        if found := carries.unless_summed(start, fact):
            return found
        return self._reduce(eqn, result, fact, action, jnp.sum, start)

    @abc.abstractmethod
    def _opaque(
        self, eqn: JaxprEqn, facts: list[Fact], results: list[Fact], action: Action
    ) -> list[Fact]:
        """For a custom derivative, or any other equation that must run as it is."""
