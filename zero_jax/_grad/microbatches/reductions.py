"""Reads how a loss reduces its rows, and decides how to compute its whole version."""

import abc
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from zero_jax._grad.microbatches import pairs, totals
from zero_jax._grad.microbatches.actions import Action, How
from zero_jax._grad.microbatches.alignment import Alignment, Extent
from zero_jax._grad.microbatches.facts import (
    BY_POSITION,
    COPIES,
    UNORDERED,
    Fact,
    Form,
    Path,
    Reduction,
    blamed,
    joined,
    located,
    plain,
    pooled,
    title,
    without_rows,
)
from zero_jax._grad.microbatches.hidden_sums import HiddenSums
from zero_jax._grad.microbatches.python_loops import PythonLoops
from zero_jax._grad.microbatches.row_constants import RowConstants, is_cut_from_table
from zero_jax._grad.microbatches.row_indices import has_whole_labels, names_rows, reads_neighbour
from zero_jax._grad.microbatches.row_loops import Carries
from zero_jax._grad.microbatches.row_order import Order, order_after
from zero_jax._grad.microbatches.row_picks import Pick, pick_of
from zero_jax._jaxpr.analysis import Analysis
from zero_jax._jaxpr.compat import has_side_effects
from zero_jax._jaxpr.interpret import has_derivative, is_integer, shape_of
from zero_jax._jaxpr.primitives import (
    ELEMENTWISE,
    MATMULS,
    REDUCTIONS,
    named,
    operation_of,
)
from zero_jax._jaxpr.rewrite import Atom
from zero_jax._jaxpr.subjaxprs import (
    CALLS,
    Body,
    Construct,
    bodies,
    can_retrace,
    construct_of,
)

_PER_ROW = ELEMENTWISE | REDUCTIONS | COPIES | named("dot_general dynamic_slice gather pad")
# Each level of totals that are made from totals takes another pass.
_MAX_LEVEL = 4


class Scope(Analysis[Fact]):
    """The analysis of one jaxpr, at one place where it is called.

    Attributes:
      actions: For each equation with a result that has a whole version, how to compute it.
      inner: The scopes of each equation's bodies.
      rules: The scopes of the backward passes of custom derivatives, or None if they fail.
      kept_apart: The values, in any scope, for which all uses get the micro-batch's own: reductions
        that give a layer statistics as BatchNorm's do, and constants that fit no order of the rows.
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
        self._picks: dict[JaxprEqn, Pick | None] = {}
        self._hidden_sums = HiddenSums(self.alignment, self._loops)
        self._constants: RowConstants = RowConstants(
            self.alignment, kept_apart, (caller[0]._constants, caller[1]) if caller else None
        )
        self._level = 0  # That of the totals which decide whether this scope runs.

    def analyze(self, facts: list[Fact]) -> list[Fact]:
        """Returns the facts about the outputs, once all of `kept_apart` are known."""
        while True:
            known, outputs = len(self.kept_apart), self.run(self.jaxpr, list(facts))
            if len(self.kept_apart) == known:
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

    def picks(self, outputs: Sequence[Atom]) -> Iterator[Pick]:
        """Those that lead to some outputs, each blamed on a line of the user's code."""
        for eqn in sorted(self.alignment.behind(outputs, past_rows=True), key=self.path_of):
            yield from filter(None, [self._picks.get(eqn)])
            for scope in self.inner.get(eqn, ()):
                for pick in scope.picks(scope.jaxpr.jaxpr.outvars):
                    yield pick._replace(eqn=blamed(pick.eqn, eqn))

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
        read = [self._loops.operand(eqn, i, fact) for i, fact in enumerate(facts)]
        action = Action(How.REPEAT, [fact.has_whole for fact in read], [], constants)
        if bodies(eqn) and eqn in self.alignment.eqns:
            results = [located(fact, eqn) for fact in self._nested(eqn, read, action)]
        else:
            results = self._leaf(eqn, read, action)
        results = [self._loops.result(eqn, fact) for fact in results]
        results = [self._hidden_sums.follow(eqn, facts, fact) for fact in results]
        # In a rule, nothing that is made of a cotangent is known early enough to be a count.
        action.results = [
            fact._replace(varies=fact.varies and (self._in_rule or has_derivative(eqn, i)))
            for i, fact in enumerate(results)
        ]
        inner = (scope._constants for scope in self.inner.get(eqn, ()))
        self._constants.record(eqn, self.path_of(eqn), inner)
        self.actions.pop(eqn, None)
        if any(fact.has_whole for fact in results):
            self.actions[eqn] = action
        return action.results

    def _read_constants(self, eqn: JaxprEqn, facts: list[Fact]) -> dict[int, Any]:
        """Sets the facts about operands that are constants, and returns their whole values."""
        constants = {}
        for i, atom in enumerate(eqn.invars):
            if position := self._loops.position(eqn, i):
                facts[i] = position
            elif found := self._constants.given(eqn, i):
                facts[i], constants[i] = found
            elif self._loops.holds(eqn) and facts[i].rows and self._constants.is_weighting(atom):
                facts[i] = facts[i]._replace(by_position=eqn)
        for i in range(0 if self._loops.holds(eqn) or self._per_device else len(facts)):
            if found := self._constants.met(eqn, i, facts):
                facts[i], constants[i] = found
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
        if has_pairs:
            fact = self._per_row(eqn, facts, action)._replace(pairs=has_pairs, form=Form.NONE)
        elif Extent.OTHER in extents:
            fact = given.apart(eqn)._replace(rows=True, pooled=False)
        elif op is lax.iota_p and extents[0]:
            action.how, fact = How.OFFSET, self._row_numbers(eqn)
        elif any(extents) and pairs.are_made_in_loop(eqn, facts, self.alignment):
            fact = given.apart(eqn)
        elif any(extents) or given.in_row_loop:
            fact = self._per_row(eqn, facts, action)
            fact = fact._replace(form=totals.form_after(eqn, facts, self.alignment))
        elif op is lax.slice_p and facts[0].form is Form.COPIES:
            fact = pooled(given)
        elif given.rows:
            combine = totals.combiner(eqn, facts, self.alignment)
            if combine and given.mixed and op is lax.slice_p and title(given.mixed) == "cumsum":
                given = given._replace(mixed=None)
            is_valid = combine is jnp.sum or (combine is not None and not given.varies)
            is_valid &= op is lax.reduce_sum_p or not (given.is_estimate and given.varies)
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

    def _add_term(self, eqn: JaxprEqn, facts: list[Fact], action: Action) -> Fact:
        """The fact about the total to which a Python loop adds the term of a row."""
        total = self.alignment.row_terms[eqn]
        term = facts[1 - total]._replace(in_row_loop=False)
        if term.pooled:  # Such as the total of an inner loop.
            return joined([facts[total], term]).apart(eqn)
        return without_rows(eqn, [facts[total], self._reduce(eqn, 0, term, action, jnp.sum, total)])

    def _row_numbers(self, iota: JaxprEqn) -> Fact:
        if self._per_device or self.alignment.row_dims(iota) != [iota.params["dimension"]]:
            return Fact(rows=True, reads_position=True)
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
        if fact.separate or level > _MAX_LEVEL or path in self.kept_apart:
            return pooled(fact.apart(eqn))
        reduction = Reduction(path, level, fact.varies, not fact.has_whole)
        action.reductions[result] = reduction, combine, start
        return pooled(fact)._replace(has_whole=True, reductions=fact.reductions | {reduction})

    def _per_row(self, eqn: JaxprEqn, facts: list[Fact], action: Action) -> Fact:
        """The fact about a result with rows. It reads a count's total, but no estimate."""
        op, given = operation_of(eqn), joined(facts)
        order = order_after(eqn, given.runs, self.alignment)
        self._picks[eqn] = pick_of(eqn, facts, self.alignment)
        if reads_neighbour(eqn, facts, self.alignment):
            order = Order(UNORDERED, True)
        is_layer = (
            op in MATMULS
            and not self._in_rule
            and any(
                not (fact.rows or fact.pooled) and len(shape_of(atom)) > 1
                for fact, atom in zip(facts, eqn.invars, strict=True)
            )
        )

        is_padded = Extent.PADDED in map(self.alignment.extent, eqn.outvars)

        def read(i: int, fact: Fact) -> Fact:
            # A loss may be copied to each row, as `psum` under `vmap` does, and then averaged.
            if fact.is_estimate and fact.varies and op is not lax.broadcast_in_dim_p:
                return fact.apart(eqn)
            # Integers may be indices into the micro-batch's own rows, or sizes of their groups.
            columns = names_rows(eqn, i, self.alignment)
            is_own = any(columns) if columns else op not in _PER_ROW
            if (
                is_own
                and not all(columns)
                and has_whole_labels(eqn, action, self.alignment, self.actions)
            ):
                is_own, action.own_columns = False, columns
            if is_integer(eqn.invars[i]) and (is_own or given.mixed):
                mixed = fact.mixed or (eqn if fact.reductions or fact.wraps_around else None)
                return fact.own()._replace(mixed=mixed, extensive=False)
            if fact.positional and fact.runs is None and has_derivative(eqn):
                return fact._replace(by_position=eqn)  # It counts the iterations of a Python loop.
            if fact.positional and order.runs == UNORDERED:
                # The first so many of `nonzero`'s results are those that the micro-batch has.
                is_count = fact.reductions or is_integer(eqn.outvars[0])
                return fact.own() if is_count else fact.apart(eqn)
            if fact.in_pieces and order.relates_rows and op in named("reshape slice split"):
                return fact.own()  # The constants were meant for these pieces.
            if op is lax.concatenate_p and is_padded and fact.varies and not fact.rows:
                return fact.apart(eqn)  # Each micro-batch would count it again.
            paths = [x.path for x in fact.reductions if not x.for_rule] if is_layer else []
            if paths and not fact.extensive:
                self.kept_apart.update(paths)
                return fact.apart(eqn)
            return fact

        is_grouped = not given.in_row_loop and pairs.groups_by_data(eqn, self.alignment)
        facts = [read(i, fact) for i, fact in enumerate(facts)]
        action.reads, fact = [x.has_whole for x in facts], joined(facts)
        wraps_around = op is lax.rem_p and fact.reads_position and facts[1].has_whole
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
        if is_layer and not fact.extensive:
            fact = fact._replace(separate=None, unread=None, linear_since=None)
        return fact.own()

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
        is_call = construct in CALLS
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
        results = [self._chosen(eqn, fact, index) for fact in self.through(eqn, facts).results]
        results = results if is_call else [plain(x, eqn) for x in results]
        if carries and not in_row_loop:
            results = [
                self._after_row_loop(eqn, carries, i, x, action) for i, x in enumerate(results)
            ]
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
