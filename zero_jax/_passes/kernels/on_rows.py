"""The pass `kernels_on_rows`, which puts each Pallas kernel of a model under `shard_map`."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from zero_jax._core.mesh import Axes
from zero_jax._jaxpr import compat
from zero_jax._jaxpr.analysis import Analysis
from zero_jax._jaxpr.interpret import bind, evaluate, interpret, is_ref, source_of, touches_refs
from zero_jax._jaxpr.subjaxprs import (
    CUSTOM_DERIVATIVES,
    Construct,
    bodies,
    can_retrace,
    construct_of,
    rebuild,
    retrace,
)
from zero_jax._passes.gather.at_use import GatherContext
from zero_jax._passes.gather.batch import BatchAnalysis
from zero_jax._passes.kernels import placement
from zero_jax._passes.kernels.find import Finder, may_have_kernels
from zero_jax._passes.kernels.grid import UnprovenError
from zero_jax._passes.kernels.placement import Cut, Rows
from zero_jax._passes.kernels.refusal import Site, refuse


def kernels_on_rows(program: ClosedJaxpr, context: GatherContext) -> ClosedJaxpr:
    """Has each kernel, and each kernel of a derivative rule, run on the device's own rows."""
    axes, finder = context.reader.axes, Finder()
    # Under Explicit types, JAX itself admits no kernel on sharded arrays.
    if not may_have_kernels() or axes.mesh.size == 1 or context.reader.typed:
        return program
    if not finder.in_jaxpr(program.jaxpr):
        return program
    return _Rewriter(axes, finder).jaxpr((), program, [x or None for x in context.batch_dims])[0]


class _RowAnalysis(Analysis[Rows]):
    """Follows the batch as gather at use does, and also through kernels."""

    def __init__(self, axes: Axes):
        self._axes, self._batch = axes, BatchAnalysis()

    def constant(self) -> Rows:
        return None

    def join(self, a: Rows, b: Rows) -> Rows:
        return b if a is None else self._batch.join(a, b or {})

    def transfer(self, eqn: JaxprEqn, facts: list[Rows]) -> list[Rows]:
        if all(dims is None for dims in facts):
            return [None] * len(eqn.outvars)
        if cuts := _cuts(eqn, facts, self._axes)[0]:
            return [*placement.rows_of_results(eqn, cuts)]
        return [*self._batch.transfer(eqn, [dims or {} for dims in facts])]

    def enters(self, eqn: JaxprEqn, facts: list[Rows]) -> bool:
        return construct_of(eqn) is not Construct.SHARD_MAP and any(x is not None for x in facts)

    def sliced(self, scan: JaxprEqn, fact: Rows) -> Rows:
        return fact and self._batch.sliced(scan, fact)

    def stacked(self, scan: JaxprEqn, fact: Rows) -> Rows:
        return fact and self._batch.stacked(scan, fact)


def _cuts(eqn: JaxprEqn, rows: Sequence[Rows], axes: Axes) -> tuple[list[Cut], str | None]:
    """How the devices share out a kernel, or else why they cannot."""
    if eqn.primitive.name != "pallas_call" or touches_refs(eqn):
        return [], "it has no block specs that say which rows each step reads"
    try:
        return placement.choose_cuts(eqn, rows, axes), None
    except UnprovenError as error:
        return [], str(error)


class _Value(NamedTuple):
    data: Any
    rows: Rows


class _Rewriter:
    """Rewrites jaxprs. Its methods take `sites`, the equations around what they rewrite."""

    def __init__(self, axes: Axes, finder: Finder):
        self._axes, self._finder, self._analysis = axes, finder, _RowAnalysis(axes)
        self._done: dict[Any, tuple[ClosedJaxpr, list[Rows]]] = {}

    def jaxpr(
        self, sites: Sequence[Site], closed: ClosedJaxpr, rows: Sequence[Rows]
    ) -> tuple[ClosedJaxpr, list[Rows]]:
        """Returns the new jaxpr, and the rows of its outputs."""
        key = closed.jaxpr, *map(id, closed.consts), repr(list(rows))
        results: list[Rows] = []

        def run(*args: Any) -> list[Any]:
            step = functools.partial(self._step, sites)
            values = interpret(
                closed, list(map(_Value, args, rows)), step, lambda x: _Value(x, None)
            )
            results.extend(x.rows for x in values)
            return [x.data for x in values]

        if key not in self._done:
            self._done[key] = jax.make_jaxpr(run)(*closed.in_avals), results
        return self._done[key]

    def _step(self, sites: Sequence[Site], eqn: JaxprEqn, values: list[_Value]) -> list[_Value]:
        operands, rows = [x.data for x in values], [x.rows for x in values]
        if eqn.primitive.name == "remat_opt":  # A forward rule, under `optimize_remat=True`.
            rule, known = self.jaxpr(sites, eqn.params["fwd_jaxpr"], rows)
            return list(map(_Value, evaluate(rule, operands), known))
        site = Site(eqn, rows, self._analysis.step(eqn, rows))
        with source_of(eqn), eqn.ctx.manager:
            if not self._finder.in_equation(eqn):
                results = bind(eqn, operands)
            elif bodies(eqn):
                results = self._enter([*sites, site], operands)
            else:
                results = self._kernel([*sites, site], operands)
        return list(map(_Value, results, site.results))

    def _enter(self, sites: Sequence[Site], operands: list[Any]) -> list[Any]:
        (eqn, rows, _), rewrite = sites[-1], functools.partial(self.jaxpr, sites)
        if construct_of(eqn) in CUSTOM_DERIVATIVES:
            if touches_refs(eqn):
                return self._kernel(sites, operands)
            return self._finder.rules(eqn).call(rewrite, operands, rows)
        found, settled = bodies(eqn), self._analysis.through(eqn, rows).inputs
        known = dict(enumerate(rows))
        known.update(zip((port.position for port in found[0].inputs), settled, strict=True))
        new = [rewrite(body.jaxpr, [known[i] for i, _ in body.inputs])[0] for body in found]
        if compat.hijax_operation(eqn) is None:
            return bind(rebuild(eqn, new), operands)
        if can_retrace(eqn):
            return retrace(eqn, operands, lambda i, args, _: (evaluate(new[i], args), None))[0]
        return self._kernel(sites, operands)

    def _kernel(self, sites: Sequence[Site], operands: list[Any]) -> list[Any]:
        """Runs a kernel, or an opaque equation that holds some."""
        eqn, rows, _ = sites[-1]
        cuts, reason = _cuts(eqn, rows, self._axes)
        # An interpreted kernel becomes plain operations, which the compiler can partition.
        is_interpreted = all(x.params.get("interpret") for x in self._finder.kernels(eqn))
        if cuts or not (reason or is_interpreted):
            return placement.run(eqn, cuts, self._axes, operands)
        if reason and not is_interpreted:
            for i, has_rows in enumerate(placement.has_rows(eqn, rows, self._axes)):
                if has_rows and not is_ref(eqn.invars[i].aval):
                    operands[i] = refuse(operands[i], reason, sites, self._axes)
                    break
        return bind(eqn, operands)
