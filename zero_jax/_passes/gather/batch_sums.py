"""Finds the sums over the batch behind a program's results, and has ZeRO reduce them.

Each device adds up its own rows, and the terms are reduce-scattered. All else stays global.
"""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from zero_jax._core.mesh import Axes, Names
from zero_jax._jaxpr import compat
from zero_jax._jaxpr.dimensions import dimension_map
from zero_jax._jaxpr.graph import Graph
from zero_jax._jaxpr.interpret import Op, aval_of, bind, run_equations, shape_of
from zero_jax._jaxpr.primitives import named, operation_of
from zero_jax._jaxpr.rewrite import flattened, variables
from zero_jax._jaxpr.subjaxprs import Construct, bodies, construct_of, scan_options
from zero_jax._passes.gather import batch
from zero_jax._passes.gather.batch import BatchDims
from zero_jax._passes.gather.reader import Reader
from zero_jax._sharding.collectives import per_device_shape, per_device_spec, reduce
from zero_jax._sharding.layout import Layout
from zero_jax._sharding.zeropp import is_matrix

# For some inputs or results of a program, by position, the best layout if one is known.
Layouts = dict[int, Layout | None]


class LeftToCompiler(Exception):
    """A matrix comes from the batch in some other way, as from a kernel."""


class BatchSums:
    """A program, in which the sums behind some results can be taken over."""

    def __init__(self, reader: Reader, program: ClosedJaxpr, dims: Sequence[BatchDims]):
        self._reader, self._program = reader, program
        self._region = flattened(program.jaxpr, lambda _: True)
        self._graph = Graph(self._region.eqns)
        self._dims: dict[Var, BatchDims] = {var: {} for var in program.jaxpr.constvars}
        self._dims.update(zip(program.jaxpr.invars, dims, strict=True))
        run_equations(self._region.eqns, self._dims, (), batch.through, lambda _: {})
        self._sums: dict[JaxprEqn, tuple[tuple[jax.P, ...], Layout | None]] = {}
        self._unreduced: set[JaxprEqn] = set()  # Between a loop's sum and its carry.
        self._loops: dict[JaxprEqn, tuple[BatchSums, dict[int, Layout]]] = {}

    def take_over(self, wanted: Layouts) -> Layouts:
        """Walks back from some results to where the batch ends. Returns the inputs on the way."""
        waiting, seen = [(self._region.results[i], x) for i, x in wanted.items()], dict[Var, Any]()
        while waiting:
            # A layout that comes from a weight's goes before a guess.
            var, layout = waiting.pop(next((i for i, x in enumerate(waiting) if x[1]), 0))
            if isinstance(var, Literal) or var in seen:
                continue
            seen[var] = layout
            if (eqn := self._graph.producer.get(var)) is None:
                continue
            output, best = eqn.outvars.index(var), layout or self._guess(var)
            if not any(self._dims[x] for x in variables(eqn.invars)):
                waiting += [
                    (x, layout and _before(eqn, i, output, layout))
                    for i, x in enumerate(eqn.invars)
                ]
            elif specs := self._divided(eqn):
                self._sums[eqn] = specs, best
            elif construct_of(eqn) is Construct.SCAN and not self._dims[var]:
                self._enter(eqn, output, best)
            elif is_matrix(shape_of(var)):
                raise LeftToCompiler
        inputs = enumerate(self._program.jaxpr.invars)
        return {i: seen[x] for i, x in inputs if x in seen and not self._dims[x]}

    def __call__(self, *args: Any) -> list[Any]:
        names = *self._program.jaxpr.constvars, *self._program.jaxpr.invars
        env = dict(zip(names, (*self._program.consts, *args), strict=True))
        return run_equations(self._region.eqns, env, self._region.results, self._step)

    def _guess(self, var: Var) -> Layout:
        return Layout(self._reader.axes, shape_of(var), ((),) * len(shape_of(var))).sharded()

    def _divided(self, eqn: JaxprEqn) -> tuple[jax.P, ...] | None:
        has_batch = any(self._dims[x] for x in variables(eqn.invars))
        if not has_batch or self._dims[eqn.outvars[0]]:
            return None
        return _divided(eqn, self._dims, self._graph, self._reader.axes)

    def _enter(self, scan: JaxprEqn, output: int, layout: Layout) -> None:
        if scan not in self._loops:
            dims = [self._dims[x] if isinstance(x, Var) else {} for x in scan.invars]
            body = BatchSums(self._reader, bodies(scan)[0].jaxpr, batch.in_loop_body(scan, dims))
            self._loops[scan] = body, {}
        (body, totals), (n_consts, n_carry) = self._loops[scan], compat.scan_arity(scan)
        if output < n_carry and body._accumulates(n_consts + output, output):
            totals[output] = layout
        else:
            body.take_over({output: layout if output < n_carry else None})

    def _accumulates(self, carry: int, output: int) -> bool:
        """Leaves a carry unreduced, if all that a loop's body does is to add one sum to it."""
        atoms = (*self._region.results, *(x for eqn in self._region.eqns for x in eqn.invars))
        readers, total = collections.Counter(variables(atoms)), self._program.jaxpr.invars[carry]

        def producer(atom: Any) -> JaxprEqn | None:
            is_private = isinstance(atom, Var) and readers[atom] == 1
            return self._graph.producer.get(atom) if is_private else None

        add = producer(self._region.results[output])
        if add is None or operation_of(add) not in named("add add_any") or readers[total] != 1:
            return False
        terms = [x for x in add.invars if x is not total]
        if len(terms) != 1 or shape_of(terms[0]) != shape_of(total):
            return False
        chain, eqn = [add], producer(terms[0])
        while eqn and operation_of(eqn) in named("convert_element_type reshape transpose"):
            if not jnp.issubdtype(aval_of(eqn.outvars[0]).dtype, jnp.floating):
                return False
            chain, eqn = [*chain, eqn], producer(eqn.invars[0])
        if eqn is None or not (specs := self._divided(eqn)):
            return False
        self._sums[eqn] = specs, None
        self._unreduced.update(chain)
        return True

    def _step(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        axes = self._reader.axes
        if eqn in self._loops:
            return self._scan(eqn, operands)
        if eqn in self._unreduced:
            if len(operands) == 2:
                return [(operands[0] + operands[1]).astype(self._sum_dtype(eqn.outvars[0]))]
            is_cast = eqn.primitive is lax.convert_element_type_p
            return operands if is_cast else jax.vmap(Op.of(eqn))(*operands)
        if eqn not in self._sums:
            return bind(eqn, operands)
        (specs, layout), (result,) = self._sums[eqn], eqn.outvars
        with axes.auto_mode():
            terms = axes.per_data_device(
                lambda *xs: Op.of(eqn)(*xs)[0][None], specs, axes.spec([axes.data])
            )(*operands)
        return [self._reduced(terms, layout, result) if layout else terms]

    def _scan(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        (body, totals), (n_consts, n_carry) = self._loops[eqn], compat.scan_arity(eqn)
        consts, init = operands[:n_consts], operands[n_consts : n_consts + n_carry]

        def zeros(i: int) -> jax.Array:
            x = jnp.zeros(per_device_shape(totals[i]), self._sum_dtype(eqn.outvars[i]))
            with self._reader.axes.auto_mode():
                return self._reader.axes.constrain(x, per_device_spec(totals[i]))

        def step(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
            results = body(*consts, *carry, *xs)
            return results[:n_carry], results[n_carry:]

        start = [zeros(i) if i in totals else x for i, x in enumerate(init)]
        carry, ys = lax.scan(step, start, operands[n_consts + n_carry :], **scan_options(eqn))
        for i, layout in totals.items():
            carry[i] = init[i] + self._reduced(carry[i], layout, eqn.outvars[i])
        return [*carry, *ys]

    def _sum_dtype(self, var: Var) -> Any:
        return self._reader.grad_dtype(aval_of(var).dtype)

    def _reduced(self, terms: jax.Array, layout: Layout, var: Var) -> jax.Array:
        with self._reader.axes.auto_mode():
            return reduce(terms, layout, self._sum_dtype(var)).astype(aval_of(var).dtype)


def _before(eqn: JaxprEqn, operand: int, output: int, layout: Layout) -> Layout | None:
    """The layout of an operand from which an equation's result in `layout` takes no traffic."""
    shape, targets = shape_of(eqn.invars[operand]), dimension_map(eqn, operand, output)
    is_lost = layout.dim is not None and layout.dim not in targets
    if is_lost or math.prod(shape) != math.prod(layout.shape):
        return None
    kept = [t is not None and shape[d] == layout.shape[t] for d, t in enumerate(targets)]
    model = tuple(layout.model[t] if same else () for t, same in zip(targets, kept, strict=True))  # type: ignore[index]
    dim = None if layout.dim is None else targets.index(layout.dim)
    return Layout(layout.axes, shape, model, dim)


def _divided(
    eqn: JaxprEqn, dims: Mapping[Var, BatchDims], graph: Graph, axes: Axes
) -> tuple[jax.P, ...] | None:
    """Shares out the terms of a sum, by the batch where it can."""
    shapes, contracted = list(map(shape_of, eqn.invars)), _contracted(eqn, graph)
    entries: list[list[Names]] = [[()] * len(shape) for shape in shapes]
    known = [dims.get(x, {}) if isinstance(x, Var) else {} for x in eqn.invars]
    for split, names in enumerate(axes.splits):
        for index in sorted(
            contracted, key=lambda index: all(known[i].get(split) != d for i, d in index.items())
        ):
            if all(shapes[i][d] % axes.size(entries[i][d] + names) == 0 for i, d in index.items()):
                for i, dim in index.items():
                    entries[i][dim] += names
                break
        else:
            return None
    return tuple(map(axes.spec, entries)) if all(map(all, shapes)) else None


def _contracted(eqn: JaxprEqn, graph: Graph) -> list[dict[int, int]]:
    """For each index that an equation sums over, its dimension in each operand that has it."""
    numbers = eqn.params.get("dimension_numbers")
    if not jnp.issubdtype(aval_of(eqn.outvars[0]).dtype, jnp.number):
        return []
    if eqn.primitive is lax.reduce_sum_p:
        return [{0: axis} for axis in eqn.params["axes"]]
    if eqn.primitive is lax.dot_general_p:
        return [
            dict(enumerate(pair)) for pair in zip(*eqn.params["dimension_numbers"][0], strict=True)
        ]
    if eqn.primitive is lax.conv_general_dilated_p and eqn.params["feature_group_count"] == 1:
        return [{0: numbers.lhs_spec[1], 1: numbers.rhs_spec[1]}]  # type: ignore[union-attr]
    if eqn.primitive is lax.scatter_add_p and graph.is_zero(eqn.invars[0]):
        windows, paired = numbers.update_window_dims, numbers.scatter_indices_batching_dims  # type: ignore[union-attr]
        scattered = (d for d in range(len(shape_of(eqn.invars[2]))) if d not in windows)
        return [{1: i, 2: dim} for i, dim in enumerate(scattered) if i not in paired]
    return []
