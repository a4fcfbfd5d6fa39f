"""Reduces the gradients that the backward rule of a `custom_vjp` computes for its weights.

The rule stays a global program, since it may clip or rescale what it has summed. Only its sums over
the batch change: each device adds up its own rows, and ZeRO reduce-scatters the terms.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from zero_jax._core.mesh import Axes, Names
from zero_jax._jaxpr.backward import is_fragile, vjp_of
from zero_jax._jaxpr.dimensions import dimension_map
from zero_jax._jaxpr.graph import Graph
from zero_jax._jaxpr.interpret import Op, aval_of, bind, evaluate, run_equations, shape_of
from zero_jax._jaxpr.rewrite import Region, flattened, types_of, variables
from zero_jax._passes.gather import batch
from zero_jax._passes.gather.batch import BatchDims
from zero_jax._passes.gather.reader import Reader
from zero_jax._sharding.collectives import reduce
from zero_jax._sharding.layout import Layout
from zero_jax._sharding.zeropp import is_matrix


class _Sum(NamedTuple):
    """An equation that sums over the batch: how its operands are divided, and its result."""

    specs: tuple[jax.P, ...]
    layout: Layout


def with_reduced_gradients(
    reader: Reader, eqn: JaxprEqn, dims: list[BatchDims], layouts: Mapping[int, Layout]
) -> Callable[..., list[Any]] | None:
    """The call as a function of its operands, of which those with `layouts` are trained weights.

    Returns None if a matrix's gradient comes from the batch in some other way, as from a kernel.
    """
    if is_fragile(eqn) or eqn.effects or reader.typed:
        return None
    try:
        with eqn.ctx.manager:
            trace: Any = functools.partial(jax.make_jaxpr, return_shape=True)
            forward, (_, pull_back) = trace(functools.partial(vjp_of, eqn))(types_of(eqn.invars))
            cotangents = [aval.to_tangent_aval() for aval in types_of(eqn.outvars)]
            backward, grads = trace(lambda pull, cts: pull(cts)[0])(pull_back, cotangents)
    except Exception:  # The rule may never be needed. If it is, the call as written raises this.
        return None
    count, positions = len(eqn.outvars), sorted(grads)
    known = batch.batch_dims_of_outputs(forward, dims)
    region = flattened(backward.jaxpr, lambda _: True)
    wanted = [
        (x, layouts[i]) for i, x in zip(positions, region.results, strict=True) if i in layouts
    ]
    inputs = dict(zip(backward.jaxpr.invars, known[count:] + known[:count], strict=True))
    inputs |= {var: {} for var in backward.jaxpr.constvars}
    if (sums := _sums(region, inputs, wanted, reader.axes)) is None:
        return None
    pull = _reducing(reader, backward, region, sums)

    def run_forward(*operands: Any) -> tuple[list[Any], list[Any]]:
        results = evaluate(forward, operands)
        return results[:count], results[count:]

    def run_backward(residuals: list[Any], cotangents: list[Any]) -> tuple[Any, ...]:
        found = dict(zip(positions, pull(*residuals, *cotangents), strict=True))
        return tuple(map(found.get, range(len(eqn.invars))))

    call = jax.custom_vjp(lambda *operands: bind(eqn, operands))
    call.defvjp(run_forward, run_backward)
    return call


def _reducing(
    reader: Reader, rule: ClosedJaxpr, region: Region, sums: Mapping[JaxprEqn, _Sum]
) -> Callable[..., list[Any]]:
    def step(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        if eqn not in sums:
            return bind(eqn, operands)
        (specs, layout), axes, dtype = sums[eqn], reader.axes, aval_of(eqn.outvars[0]).dtype
        with axes.auto_mode():
            terms = axes.per_data_device(
                lambda *xs: Op.of(eqn)(*xs)[0][None], specs, axes.spec([axes.data])
            )(*operands)
            return [reduce(terms, layout, reader.grad_dtype(dtype)).astype(dtype)]

    @jax.custom_jvp
    def pull(*args: Any) -> list[Any]:
        names = *rule.jaxpr.constvars, *rule.jaxpr.invars
        env = dict(zip(names, (*rule.consts, *args), strict=True))
        return run_equations(region.eqns, env, region.results, step)

    # Inlining has dropped the custom derivatives that the rule calls.
    pull.defjvp(lambda primals, dots: jax.jvp(lambda *xs: evaluate(rule, xs), primals, dots))
    return pull


def _sums(
    region: Region,
    dims: dict[Var, BatchDims],
    gradients: Sequence[tuple[Any, Layout]],
    axes: Axes,
) -> dict[JaxprEqn, _Sum] | None:
    """Walks back from each gradient to the equations at which the batch ends."""
    graph, sums, seen = Graph(region.eqns), {}, set()
    run_equations(region.eqns, dims, (), batch.through, lambda _: {})
    waiting: list[tuple[Any, Layout | None]] = list(gradients)
    while waiting:
        # A layout that comes from a weight's goes before a guess.
        var, layout = waiting.pop(next((i for i, x in enumerate(waiting) if x[1]), 0))
        if isinstance(var, Literal) or (eqn := graph.producer.get(var)) is None or eqn in seen:
            continue
        seen.add(eqn)
        if not any(dims.get(x) for x in variables(eqn.invars)):
            output = eqn.outvars.index(var)
            waiting += [
                (x, layout and _before(eqn, i, output, layout)) for i, x in enumerate(eqn.invars)
            ]
        elif not dims[var] and (specs := _divided(eqn, dims, graph, axes)):
            guess = Layout(axes, shape_of(var), ((),) * len(shape_of(var))).sharded()
            sums[eqn] = _Sum(specs, layout or guess)
        elif is_matrix(shape_of(var)):
            return None
    return sums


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
    if eqn.primitive is lax.scatter_add_p and _is_zero(eqn.invars[0], graph):
        windows, paired = numbers.update_window_dims, numbers.scatter_indices_batching_dims  # type: ignore[union-attr]
        scattered = (d for d in range(len(shape_of(eqn.invars[2]))) if d not in windows)
        return [{1: i, 2: dim} for i, dim in enumerate(scattered) if i not in paired]
    return []


def _is_zero(atom: Any, graph: Graph) -> bool:
    if isinstance(atom, Literal):
        return not shape_of(atom) and bool(atom.val == 0)
    eqn = graph.producer.get(atom)
    return (
        eqn is not None
        and eqn.primitive is lax.broadcast_in_dim_p
        and _is_zero(eqn.invars[0], graph)
    )
