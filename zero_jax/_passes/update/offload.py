"""Runs an optimizer whose arrays are offloaded, a slice at a time.

The update is traced as if everything were on the device. What is elementwise in offloaded arrays is
then never computed whole: each sum of it, such as a norm, is one pass over their slices, and a last
pass writes a weight's new state in place. Only what another operation needs, such as the momentum
that Muon multiplies, comes to the device, for one weight at a time.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from zero_jax._core.memory import Tier, is_offloaded, move
from zero_jax._core.padding import pad_to, trim_to
from zero_jax._jaxpr.graph import Graph
from zero_jax._jaxpr.interpret import Op, aval_of, run_equations, shape_of
from zero_jax._jaxpr.primitives import ELEMENTWISE, HINTS, operation_of
from zero_jax._jaxpr.rewrite import Atom, variables
from zero_jax._passes.update.context import Offloaded, UpdateContext
from zero_jax._sharding.layout import Layout
from zero_jax._sharding.sliced import SLICE, Elementwise, shard_shape, sliced

# A slice is about this share of all weights, unless that makes a loop of tiny ones.
_SLICE_SHARE, _SMALLEST_SLICE = 1 / 64, 2**14


def slice_size(weights: Iterable[Layout]) -> int:
    """The same for making a state as for updating it.

    If one program did both, XLA would drop zeros that were stored whole and updated in slices.
    """
    share = _SLICE_SHARE * sum(math.prod(shard_shape(layout)) for layout in weights)
    return int(min(max(share, _SMALLEST_SLICE), SLICE))


def stream_offloaded_state(program: ClosedJaxpr, context: UpdateContext) -> ClosedJaxpr:
    """Has a program without calls take and return its offloaded arrays where they are kept."""
    if (offloaded := context.offloaded) is None:
        return program
    return jax.make_jaxpr(lambda *args: _Stream(program, offloaded, args).run())(*context.types)


class _Job(NamedTuple):
    """What a pass over slices is to make of `value`: a sum, an output, or else the array itself."""

    value: Var
    layout: Layout
    total: Var | None = None
    output: int | None = None


class _Stream(Graph):
    """Evaluates a program on demand, so that one weight is finished before the next is begun."""

    def __init__(self, closed: ClosedJaxpr, offloaded: Offloaded, args: Sequence[Any]):
        super().__init__(closed.eqns)
        self._jaxpr = jaxpr = closed.jaxpr
        self._offloaded = offloaded
        self._env = dict(zip(jaxpr.constvars, closed.consts, strict=True))
        inputs = dict(zip(jaxpr.invars, args, strict=True))
        # The values that are elementwise in offloaded arrays.
        self._lazy = {jaxpr.invars[i]: layout for i, layout in offloaded.inputs.items()}
        self._stored = {var: inputs.pop(var) for var in self._lazy}
        self._env |= inputs
        self._outputs: dict[int, Any] = {}
        self._pending: dict[_Job, None] = {}
        self._last: tuple[dict[Any, Any], Any] | None = None
        for eqn in jaxpr.eqns:
            self._note(eqn)
        for i, (atom, layout) in enumerate(zip(jaxpr.outvars, offloaded.outputs, strict=True)):
            # XLA fails on a `shard_map` of empty arrays.
            if isinstance(atom, Var) and 0 not in layout.shape:
                self._note_output(i, atom, layout)
        self._jobs = {job.total or job.value: job for job in self._pending if job.output is None}

    def _note(self, eqn: JaxprEqn) -> None:
        lazy = {x: self._lazy[x] for x in variables(eqn.invars) if x in self._lazy}
        if not lazy:
            return
        # A replicated weight may meet its sharded state.
        layout = max(lazy.values(), key=lambda x: x.dim is not None)
        if _is_total(eqn) and shape_of(eqn.invars[0]) == layout.shape:
            self._pending[_Job(next(iter(lazy)), layout, total=eqn.outvars[0])] = None
            return
        if self._is_sliceable(eqn, layout):
            self._lazy[eqn.outvars[0]] = layout
            lazy = {x: own for x, own in lazy.items() if not _are_alike(own, layout)}
        self._pending.update({_Job(x, own): None for x, own in lazy.items()})

    def _note_output(self, i: int, var: Var, layout: Layout) -> None:
        own = self._lazy.get(var)
        if own and not _are_alike(own, layout):
            self._pending[_Job(var, own)] = None
        elif var in self._stored and layout.is_offloaded:
            self._outputs[i] = self._stored[var]
        elif own or layout.is_offloaded:
            self._pending[_Job(var, layout, output=i)] = None

    def run(self) -> list[Any]:
        for group in self._by_weight():
            for job in group:
                if job in self._pending:
                    self._force(self._expression([job])[1], job.layout)
            self._pass([job for job in group if job in self._pending])
        outvars = self._jaxpr.outvars
        rest = {i: x for i, x in enumerate(outvars) if i not in self._outputs}
        self._force(
            [*rest.values(), *(x for eqn in self._jaxpr.eqns if eqn.effects for x in eqn.invars)]
        )
        unrun = (eqn for eqn in self._jaxpr.eqns if eqn.effects and not self._has_run(eqn))
        for i, x in zip(rest, run_equations(unrun, self._env, rest.values()), strict=True):
            self._outputs[i] = move(x, self._offloaded.outputs[i].tier)
        return [self._outputs[i] for i in range(len(outvars))]

    def _has_run(self, eqn: JaxprEqn) -> bool:
        return any(var in self._env for var in eqn.outvars)

    def _by_weight(self) -> list[list[_Job]]:
        """Groups the jobs that read or overwrite the same offloaded arrays."""
        groups: list[tuple[set[Var], list[_Job]]] = []
        for job in self._pending:
            touched = *self._expression([job])[1], self._target(job)
            roots = {var for var in touched if var and var in self._stored}
            joined = [x for x in groups if x[0] & roots and _are_alike(x[1][0].layout, job.layout)]
            groups = [x for x in groups if all(x is not other for other in joined)]
            jobs = [job for _, jobs in joined for job in jobs]
            groups.append((roots.union(*(x[0] for x in joined)), [*jobs, job]))
        # A group that writes nothing may read what another overwrites.
        return sorted((jobs for _, jobs in groups), key=lambda x: any(map(self._target, x)))

    def _target(self, job: _Job) -> Var | None:
        at = self._offloaded.overwrites.get(job.output)  # type: ignore[arg-type]
        return None if at is None else self._jaxpr.invars[at]

    def _expression(self, jobs: Sequence[_Job]) -> tuple[list[JaxprEqn], list[Var]]:
        """The equations that run on slices, and what they read."""
        layout = jobs[0].layout

        def enters(eqn: JaxprEqn) -> bool:
            if own := self._lazy.get(eqn.outvars[0]):
                return _are_alike(own, layout)
            # A device array, such as a clipped gradient, is cheaper to make slice by slice too.
            return self._is_sliceable(eqn, layout)

        return self.backward_slice([job.value for job in jobs], enters)

    def _is_sliceable(self, eqn: JaxprEqn, layout: Layout) -> bool:
        """Whether an equation is elementwise, or only fills an array or handles its padding."""
        if len(eqn.outvars) != 1 or _is_scalar(eqn.outvars[0]):
            return False
        op, shapes = operation_of(eqn), [shape_of(x) for x in (*eqn.invars[:1], *eqn.outvars)]
        if op in HINTS:
            return shapes[0] in (layout.shape, layout.padded_shape)
        if op is lax.slice_p:
            is_dense = not any(eqn.params["start_indices"]) and eqn.params["strides"] is None
            return is_dense and shapes == [layout.padded_shape, layout.shape]
        if op is lax.pad_p:
            is_stored = any(x is eqn.outvars[0] for x in self._jaxpr.outvars)
            return is_stored and shapes == [layout.shape, layout.padded_shape]
        if op is lax.broadcast_in_dim_p:
            return _is_scalar(eqn.invars[0]) and shapes[1] == layout.shape
        is_alike = all(shape_of(x) == layout.shape or _is_scalar(x) for x in eqn.invars)
        return op in ELEMENTWISE and is_alike and shapes[1] == layout.shape

    def _is_read_in_place(self, var: Var, layout: Layout) -> bool:
        return var in self._stored and _are_alike(self._lazy[var], layout)

    def _force(self, atoms: Iterable[Atom], layout: Layout | None = None) -> None:
        """Computes values on the device, but for those that a pass in `layout` reads in place."""
        wanted = [x for x in variables(atoms) if not (layout and self._is_read_in_place(x, layout))]

        def enters(eqn: JaxprEqn) -> bool:
            return not self._has_run(eqn) and eqn.outvars[0] not in self._jobs

        eqns, roots = self.backward_slice(wanted, enters)
        for job in (self._jobs.get(var) for var in roots):
            if job in self._pending:
                self._force(self._expression([job])[1], job.layout)
                self._pass([job])
        run_equations((eqn for eqn in eqns if not self._has_run(eqn)), self._env)

    def _pass(self, jobs: Sequence[_Job]) -> None:
        """Does jobs whose operands are known, in one loop."""
        if not jobs:
            return
        layout, (eqns, roots) = jobs[0].layout, self._expression(jobs)
        arrays = [job for job in jobs if job.total is None]
        jobs = [*arrays, *(job for job in jobs if job.total)]
        roots = list(dict.fromkeys([*roots, *filter(None, map(self._target, arrays))]))

        def on_elements(*elements: jax.Array) -> list[Any]:
            env = dict(zip(roots, elements, strict=True))
            return run_equations(eqns, env, [job.value for job in jobs], _on_element)

        types = [jax.ShapeDtypeStruct((), aval_of(var).dtype) for var in roots]
        function = Elementwise(
            jax.make_jaxpr(on_elements)(*types),
            layout,
            tuple(Tier.DEVICE if job.output is None else job.layout.tier for job in arrays),
            tuple(var and roots.index(var) for var in map(self._target, arrays)),  # type: ignore[misc]
        )
        self._wait_for_last([var for var in roots if self._is_read_in_place(var, layout)], layout)
        results = sliced(
            function, [self._operand(var, layout) for var in roots], self._offloaded.slice_size
        )
        places = []
        for job, x in zip(jobs, results, strict=True):
            del self._pending[job]
            if job.output is None:
                var = job.total or job.value
                self._env[var] = trim_to(x, shape_of(var))
                places.append((self._env, var))
            else:
                self._outputs[job.output] = x
                places.append((self._outputs, job.output))  # type: ignore[arg-type]
        self._last = max(places, key=lambda at: is_offloaded(at[0][at[1]]))

    def _operand(self, var: Var, layout: Layout) -> jax.Array:
        if self._is_read_in_place(var, layout):
            return self._stored[var]
        x = self._env[var]
        return jnp.reshape(x, ()) if _is_scalar(var) else pad_to(x, layout.padded_shape)

    def _wait_for_last(self, stored: list[Var], layout: Layout) -> None:
        """Starts a pass when the last has ended, or every small array might be fetched at once."""
        if self._last is None or not stored:
            return
        values, key = self._last
        if is_offloaded(values[key]) or layout.axes.backend.barriers_span_memories:
            held = lax.optimization_barrier([values[key], *(self._stored[var] for var in stored)])
            values[key] = held[0]
            self._stored.update(zip(stored, held[1:], strict=True))


def _are_alike(a: Layout, b: Layout) -> bool:
    return (a.shape, a.spec) == (b.shape, b.spec)


def _on_element(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    if operation_of(eqn) not in ELEMENTWISE - HINTS:
        return [jnp.reshape(operands[0], ())]
    return Op.of(eqn)(*(jnp.reshape(x, ()) if jnp.ndim(x) else x for x in operands))


def _is_total(eqn: JaxprEqn) -> bool:
    return eqn.primitive is lax.reduce_sum_p and shape_of(eqn.outvars[0]) == ()


def _is_scalar(atom: Var | Literal) -> bool:
    return math.prod(shape_of(atom)) == 1
