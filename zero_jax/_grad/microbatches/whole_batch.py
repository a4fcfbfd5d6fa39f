"""Rewrites a micro-batch's program so that the mean of its losses is the whole batch's loss.

Only the loss changes. The program still computes each value as written, for `aux` and for state,
and beside it the whole version that `reductions` has found for it.
"""

import dataclasses
import functools
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.interpreters.ad import zeros_like_aval

from zero_jax._core.trees import is_inexact
from zero_jax._grad.microbatches.actions import Action, How
from zero_jax._grad.microbatches.derivatives import added_to
from zero_jax._grad.microbatches.facts import Path, Reduction
from zero_jax._grad.microbatches.reductions import Scope
from zero_jax._grad.microbatches.row_loops import count_through
from zero_jax._jaxpr import compat
from zero_jax._jaxpr.backward import differentiable
from zero_jax._jaxpr.interpret import (
    aval_of,
    bind,
    interpret,
    reinterpret,
    shape_of,
    source_of,
    touches_refs,
)
from zero_jax._jaxpr.notes import annotate
from zero_jax._jaxpr.subjaxprs import (
    Construct,
    PortKind,
    bodies,
    can_retrace,
    construct_of,
    retrace,
    shard_map_like,
)

ByPath = dict[Path, jax.Array]


class LeftOut(NamedTuple):
    """The note on the zeros that stand for the results of a side effect in a quiet pass."""


def quietly(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    """Runs an equation without its side effects."""
    if not compat.has_side_effects(eqn):
        return bind(eqn, operands)
    if can_retrace(eqn):
        return reinterpret(eqn, operands, quietly)
    if touches_refs(eqn):  # A quiet pass is given copies of mutable arrays.
        return bind(eqn, operands)
    return [annotate(zeros_like_aval(var.aval), LeftOut()) for var in eqn.outvars]


class Pair(NamedTuple):
    """A value as the micro-batch's program computes it, and its whole version if it has one."""

    own: Any
    whole: Any = None

    @property
    def best(self) -> Any:
        return self.own if self.whole is None else self.whole

    def having(self, has_whole: bool) -> "Pair":
        return Pair(self.own, self.best if has_whole else None)


@dataclasses.dataclass(frozen=True)
class Rewriter:
    """Evaluates a program with its whole versions.

    Attributes:
      index: Which micro-batch this is.
      batch: The whole batch's inputs, by their position from the end.
      wanted: The reductions whose results to return, so that their totals can be taken.
      quiet: Whether to leave out prints, checks and other side effects.
      unit: Whether each differentiated sum counts as 1, which leaves the factor that scales it.
    """

    index: Any
    batch: Mapping[int, Any] | None = None
    wanted: Container[Path] = ()
    quiet: bool = False
    unit: bool = False

    def run(self, scope: Scope, args: Sequence[Pair], totals: ByPath) -> tuple[list[Pair], ByPath]:
        """Returns a scope's outputs, and this micro-batch's results of the wanted reductions."""
        partials: ByPath = {}

        def step(eqn: JaxprEqn, operands: list[Pair]) -> list[Pair]:
            with source_of(eqn):
                if (action := scope.actions.get(eqn)) is None:
                    return list(map(Pair, self._as_written(eqn, [x.own for x in operands])))
                results, found = self._act(scope, eqn, action, operands, totals)
                partials.update(found)
                return [
                    x.having(fact.has_whole)
                    for x, fact in zip(results, action.results, strict=True)
                ]

        return interpret(scope.jaxpr, args, step, Pair), partials

    def _as_written(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        return quietly(eqn, operands) if self.quiet else bind(eqn, operands)

    def _act(
        self, scope: Scope, eqn: JaxprEqn, action: Action, operands: list[Pair], totals: ByPath
    ) -> tuple[list[Pair], ByPath]:
        recipes = {
            i: scope.alignment.recipe(eqn, i, whole=True, batch=self.batch) for i in action.supplied
        }
        for i, value in (action.constants | {i: f() for i, f in recipes.items() if f}).items():
            operands[i] = Pair(operands[i].own, self._own_rows(value, shape_of(eqn.invars[i])))
        operands = [x.having(reads) for x, reads in zip(operands, action.reads, strict=True)]
        if action.own_columns:
            own, whole = operands[1].own, operands[1].best
            is_own = np.reshape(action.own_columns, (1,) * (np.ndim(own) - 1) + (-1,))
            operands[1] = Pair(own, jnp.where(is_own, own, whole))
        path = scope.path_of(eqn)
        inner = {key: x for key, x in totals.items() if key[: len(path)] == path != key[:-1]}
        results, partials = self._compute(scope, eqn, action, operands, inner)
        for i, (reduction, _, start) in action.reductions.items():
            # What a sum starts from must count once.
            base = None if start is None else operands[start].best
            partial = results[i].best if base is None else results[i].best - base
            if reduction.path in self.wanted:
                partials[reduction.path] = partial
            if self.unit and reduction.varies:
                results[i] = Pair(jnp.ones_like(partial))
                continue
            whole = _over_all_rows(reduction, partial, totals.get(reduction.path), scope.count)
            results[i] = Pair(results[i].own, whole if base is None else base + whole)
        return results, partials

    def _compute(
        self, scope: Scope, eqn: JaxprEqn, action: Action, operands: list[Pair], totals: ByPath
    ) -> tuple[list[Pair], ByPath]:
        if action.counters:
            return self._counted(scope, eqn, action, operands, totals)
        if action.how is How.ENTER:
            with eqn.ctx.manager:
                return self._enter(scope.inner[eqn], eqn, action, operands, totals)
        own = self._as_written(eqn, [x.own for x in operands])
        partials: ByPath = {}
        if action.how is How.OFFSET:
            rows = own[0].shape[eqn.params["dimension"]]
            whole = [own[0] + (self.index * rows).astype(own[0].dtype)]
        elif action.how is How.SHIFT:
            other, args = scope.alignment.eqns.get(eqn), [x.best for x in operands]
            (table,) = bind(other, args) if other else args[:1]
            whole = [self._own_rows(table, own[0].shape)]
        elif action.how is How.RESCALE:
            whole, partials = self._rescaled(scope.inner[eqn][0], eqn, action, operands, totals)
        elif action.how is How.DERIVE:
            whole, partials = self._derived(scope, eqn, action, [x.best for x in operands], totals)
        else:
            whole = bind(eqn, [x.best for x in operands]) if any(action.reads) else own
        return list(map(Pair, own, whole)), partials

    def _counted(
        self, scope: Scope, eqn: JaxprEqn, action: Action, operands: list[Pair], totals: ByPath
    ) -> tuple[list[Pair], ByPath]:
        """A loop over rows, whose counters go on from where the micro-batches before left them."""
        whole, args = scope.alignment.eqns[eqn], [x.best for x in operands]
        first, last = count_through(whole, args, action.counters, scope.count, quietly)
        operands = [
            Pair(x.own, first[i][self.index]) if i in first else x for i, x in enumerate(operands)
        ]
        with eqn.ctx.manager:
            results, partials = self._enter(scope.inner[eqn], eqn, action, operands, totals)
        offset, _ = compat.scan_arity(eqn)
        return [Pair(x.own, last.get(i, x.whole)) for i, x in enumerate(results, offset)], partials

    def _rescaled(
        self, body: Scope, eqn: JaxprEqn, action: Action, operands: list[Pair], totals: ByPath
    ) -> tuple[list[Any], ByPath]:
        """A custom derivative's body is read only for its counts. Nothing else in it is needed."""
        args = [x.best for x in operands]
        rewriter = dataclasses.replace(self, quiet=True, unit=True)
        units, partials = rewriter.run(body, list(map(Pair, lax.stop_gradient(args))), totals)
        pairs = zip(bind(eqn, args), units, strict=True)
        results = [x if unit.whole is None else unit.whole for x, unit in pairs]
        is_valid = {i: jnp.isfinite(units[i].own) & (units[i].own != 0) for i in action.reductions}

        def sums() -> dict[int, Any]:
            called = bind(eqn, args)
            return {
                i: jnp.where(is_valid[i], called[i] * (units[i].best / units[i].own), 0)
                for i in is_valid
            }

        def zeros() -> dict[int, Any]:
            return {i: zeros_like_aval(eqn.outvars[i].aval) for i in is_valid}

        # With nothing to count, the call divides by zero, and so would its rule.
        found = lax.cond(jnp.any(jnp.array([x.any() for x in is_valid.values()])), sums, zeros)
        return [found.get(i, x) for i, x in enumerate(results)], partials

    def _derived(
        self, scope: Scope, eqn: JaxprEqn, action: Action, args: list[Any], totals: ByPath
    ) -> tuple[list[Any], ByPath]:
        """Runs a custom derivative's body, and later its rule, with the whole batch's counts."""
        rewriter = dataclasses.replace(self, quiet=True)
        results, partials = rewriter.run(
            scope.inner[eqn][0], list(map(Pair, lax.stop_gradient(args))), totals
        )
        values = [x.best for x in results]
        if (rule := scope.rules.get(eqn)) is None:
            return values, partials
        if self.wanted:
            zeros = list(map(zeros_like_aval, rule.jaxpr.in_avals[len(args) :]))
            partials |= rewriter.run(rule, list(map(Pair, args + zeros)), totals)[1]

        def backward(saved: Any, cotangents: list[Any]) -> tuple[Any, ...]:
            args, index, totals = saved
            grads = _whole_gradients(Rewriter(index), rule, eqn, action, args, cotangents, totals)
            return None, ([grads.get(i) for i in range(len(args))], None, None)

        call = jax.custom_vjp(lambda values, _: values)
        call.defvjp(lambda values, saved: (call(values, saved), saved), backward)
        return call(values, (args, self.index, totals)), partials

    def _enter(
        self,
        scopes: list[Scope],
        eqn: JaxprEqn,
        action: Action,
        operands: list[Pair],
        totals: ByPath,
    ) -> tuple[list[Pair], ByPath]:
        construct, (first, *_) = construct_of(eqn), bodies(eqn)
        has_whole = [fact.has_whole for fact in action.results]

        def run(i: int, args: list[Pair], totals: ByPath) -> tuple[list[Pair], ByPath]:
            results, partials = self.run(scopes[i], args, totals)
            return list(map(Pair.having, results, has_whole)), partials

        if construct is Construct.SHARD_MAP:
            return self._shard_map(scopes[0], eqn, functools.partial(run, 0), operands, totals)
        if construct is Construct.COND:
            return self._cond(scopes, eqn, action, operands, totals)
        carries = [i for i, role in first.inputs if role is PortKind.CARRY]
        for i, needs_whole in zip(carries, has_whole, strict=False):
            operands[i] = operands[i].having(needs_whole)
        results, partials = retrace(eqn, operands, run, totals)
        return results, partials or {}

    def _cond(
        self,
        scopes: list[Scope],
        eqn: JaxprEqn,
        action: Action,
        operands: list[Pair],
        totals: ByPath,
    ) -> tuple[list[Pair], ByPath]:
        index, *args = operands
        # If the whole batch takes another branch, the micro-batch's own runs as well.
        rewriter = dataclasses.replace(self, quiet=self.quiet or index.whole is not None)
        types: dict[Path, Any] = {}
        for scope in scopes:
            if any(
                x[0].path in self.wanted for _, a in scope.walk() for x in a.reductions.values()
            ):
                types |= jax.eval_shape(functools.partial(rewriter.run, scope), args, totals)[1]

        def run(i: int, args: list[Pair], totals: ByPath) -> tuple[list[Pair], ByPath]:
            results, partials = rewriter.run(scopes[i], args, totals)
            results = [
                x.having(fact.has_whole) for x, fact in zip(results, action.results, strict=True)
            ]
            return results, jax.tree.map(jnp.zeros_like, types) | partials

        results, partials = retrace(eqn, [index.best, *args], run, totals)
        if index.whole is None:
            return results, partials
        own = self._as_written(eqn, [x.own for x in operands])
        return [Pair(x, result.whole) for x, result in zip(own, results, strict=True)], partials

    def _shard_map(
        self, scope: Scope, eqn: JaxprEqn, run: Any, operands: list[Pair], totals: ByPath
    ) -> tuple[list[Pair], ByPath]:
        """Each device's result of a reduction has its own total, along a new first dimension."""
        specs = {
            reduction.path: jax.P(compat.varying_axes(eqn, aval_of(inner.outvars[i])) or None)
            for inner, action in scope.walk()
            for i, (reduction, *_) in action.reductions.items()
        }

        def local(operands: list[Pair], totals: ByPath) -> tuple[list[Pair], ByPath]:
            results, partials = run(operands, {path: x[0] for path, x in totals.items()})
            return results, {path: x[None] for path, x in partials.items()}

        in_specs = list(eqn.params["in_specs"]), {path: specs[path] for path in totals}
        out_specs = list(eqn.params["out_specs"]), {p: specs[p] for p in specs if p in self.wanted}
        return shard_map_like(eqn, local, in_specs, out_specs)(operands, totals)

    def _own_rows(self, value: Any, shape: tuple[int, ...]) -> Any:
        """This micro-batch's slice of a constant of the whole batch."""
        for dim, (size, whole) in enumerate(zip(shape, np.shape(value), strict=False)):
            if size != whole:
                value = lax.dynamic_slice_in_dim(value, self.index * size, size, dim)
        return value


def _whole_gradients(
    rewriter: Rewriter,
    rule: Scope,
    eqn: JaxprEqn,
    action: Action,
    args: list[Any],
    cotangents: list[Any],
    totals: ByPath,
) -> dict[int, Any]:
    """Runs a rule on the whole batch's cotangents, since it may clip them.

    Those of rows are the whole batch's already. Any other is one micro-batch's share.
    """

    def run(cotangents: list[Any]) -> list[Any]:
        with eqn.ctx.manager:
            grads, _ = rewriter.run(rule, list(map(Pair, args + cotangents)), totals)
        return [x.best for x in grads]

    pairs = zip(cotangents, action.rows[len(args) :], strict=True)
    grads = run([x * rule.count if is_inexact(x) and not rows else x for x, rows in pairs])
    shared = {i for i in differentiable(eqn) if not action.rows[i]}
    found = {i: grads[i] / rule.count if i in shared else grads[i] for i in differentiable(eqn)}
    if added := added_to(
        rule.jaxpr, shared
    ):  # What a rule adds by itself has been shared out already.
        own = run([jnp.zeros_like(x) if is_inexact(x) else x for x in cotangents])
        found |= {i: found[i] + own[i] * (1 - 1 / rule.count) for i in added}
    return found


def _over_all_rows(reduction: Reduction, partial: jax.Array, total: Any, count: int) -> jax.Array:
    if not reduction.varies:
        return (
            partial if total is None else total
        )  # Until its pass, nothing that is needed reads it.
    return partial * count if total is None else _with_derivative_of(total, partial * count)


@jax.custom_jvp
def _with_derivative_of(value: jax.Array, estimate: jax.Array) -> jax.Array:
    return value


_with_derivative_of.defjvp(lambda primals, tangents: (primals[0], tangents[1]))
