"""Stores each gradient as it appears, and those of a scan's layers from within the scan.

As traced, a gradient is stored after the backward pass. Its *tail* is what happens to it until then
that can be done a layer at a time: casts, padding, and the sum with earlier micro-batches.
"""

import collections
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from zero_jax._jaxpr import compat
from zero_jax._jaxpr.graph import Graph
from zero_jax._jaxpr.interpret import aval_of, bind_with_source, evaluate, run_equations, shape_of
from zero_jax._jaxpr.primitives import ELEMENTWISE, HINTS, operation_of
from zero_jax._jaxpr.rewrite import Region, Writer, rewrite_bodies, variables
from zero_jax._jaxpr.subjaxprs import Construct, construct_of, containing, scan_options
from zero_jax._passes.offload.moves import (
    is_fetch,
    is_on_host,
    is_store,
    layer_of,
    retrace_into,
    with_moves_inlined,
    without_dead_code,
)


class _Tail(NamedTuple):
    """Equations that end in a store, and the values that they read."""

    eqns: list[JaxprEqn]
    reads: list[Var]

    @property
    def result(self) -> Var:
        return self.eqns[-1].outvars[0]


def store_gradients(program: ClosedJaxpr, in_place: bool) -> ClosedJaxpr:
    """With `in_place`, a scan adds its gradients to the stack of sums, and makes no new stack."""
    region = with_moves_inlined(without_dead_code(program))
    graph, writer = Graph(region.eqns), Writer()
    readers = collections.Counter(x for eqn in region.eqns for x in variables(eqn.invars))
    readers.update(variables(region.results))
    tails: dict[int, list[_Tail]] = collections.defaultdict(list)
    for store in _returned_stores(region, graph):
        eqns, reads = graph.backward_slice(store.invars, _is_by_layer)
        last = max(map(graph.defined_at, reads), default=-1)
        if last >= 0:
            tails[last].append(_Tail([*eqns, store], reads))
    moved = {tail.eqns[-1] for found in tails.values() for tail in found}
    for i, eqn in enumerate(region.eqns):
        within = [tail for tail in tails.get(i, ()) if _fits_within(eqn, tail)]
        if within:
            sums = [_sum_to_overwrite(x, readers) if in_place else None for x in within]
            _write_scan(writer, eqn, within, sums)
        elif eqn not in moved:
            writer.add(eqn)
        for tail in (x for x in tails.get(i, ()) if x not in within):
            writer.replace([tail.result], writer.copy(Region(tail.eqns, [tail.result]), {}))
    stored = without_dead_code(writer.region(region.results).as_body_of(program))
    inner = functools.partial(store_gradients, in_place=in_place)
    return rewrite_bodies(stored, inner, containing(is_store))


def _returned_stores(region: Region, graph: Graph) -> list[JaxprEqn]:
    results = filter(is_on_host, variables(region.results))
    _, sources = graph.backward_slice(results, lambda eqn: operation_of(eqn) in HINTS)
    producers = (graph.producer.get(var) for var in sources)
    return [eqn for eqn in producers if eqn and is_store(eqn)]


def _is_by_layer(eqn: JaxprEqn) -> bool:
    """Whether each entry of the result's first dimension needs only that entry of the operands."""
    op, params, shape = operation_of(eqn), eqn.params, shape_of(eqn.outvars[0])
    if op is lax.broadcast_in_dim_p:
        return not shape_of(eqn.invars[0])
    if op is lax.pad_p:
        return bool(shape) and not any(params["padding_config"][0])
    if op is lax.slice_p:
        return shape[:1] == shape_of(eqn.invars[0])[:1]
    if op in ELEMENTWISE or op in HINTS or is_fetch(eqn):
        return all(shape_of(x) in ((), shape) for x in eqn.invars)
    return False


def _fits_within(eqn: JaxprEqn, tail: _Tail) -> bool:
    """Whether a tail takes stacks from a scan, whose layers every device holds a part of."""
    # A TPU cannot slice a matrix of host memory by rows.
    if construct_of(eqn) is not Construct.SCAN or len(shape_of(tail.result)) < 3:
        return False
    carries = eqn.outvars[: compat.scan_arity(eqn)[1]]
    shardings = (x for step in tail.eqns for x in step.params.values())
    specs = (x.spec for x in shardings if isinstance(x, jax.NamedSharding))
    return not any(x in carries for x in tail.reads) and not any(any(x[:1]) for x in specs)


def _sum_to_overwrite(tail: _Tail, readers: collections.Counter[Var]) -> Var | None:
    """An offloaded stack of the result's type that only the tail reads."""
    alike = (x for x in tail.reads if aval_of(x) == aval_of(tail.result))
    return next((x for x in alike if readers[x] == 1), None)


def _write_scan(writer: Writer, eqn: JaxprEqn, tails: list[_Tail], sums: list[Var | None]) -> None:
    (n_consts, n_carry), options = compat.scan_arity(eqn), scan_options(eqn)
    reads = list(dict.fromkeys(x for tail in tails for x in tail.reads if x not in eqn.outvars))

    def run(*operands: Any) -> list[Any]:
        given = dict(zip(reads, operands[len(eqn.invars) :], strict=True))
        consts, init = operands[:n_consts], operands[n_consts : n_consts + n_carry]
        stacks = [x for x in reads if shape_of(x) and x not in sums]

        def step(carry: Any, xs: Any) -> Any:
            (state, totals), (index, own, layers) = carry, xs
            results = evaluate(eqn.params["jaxpr"], [*consts, *state, *own])
            values = dict(zip(eqn.outvars[n_carry:], results[n_carry:], strict=True))
            values |= zip(stacks, layers, strict=True)
            values |= {sums[i]: layer_of(x, index) for i, x in totals.items()}
            stored = {i: _on_layer(tail, given, values) for i, tail in enumerate(tails)}
            totals = {
                i: lax.dynamic_update_index_in_dim(
                    x, stored.pop(i), index, 0, allow_negative_indices=False
                )
                for i, x in totals.items()
            }
            return (results[:n_carry], totals), (results[n_carry:], stored)

        totals = {i: given[var] for i, var in enumerate(sums) if var is not None}
        xs = operands[n_consts + n_carry : len(eqn.invars)], [given[x] for x in stacks]
        (state, totals), (ys, stored) = lax.scan(
            step, (list(init), totals), (jnp.arange(options["length"]), *xs), **options
        )
        return [*state, *ys, *(x for _, x in sorted((stored | totals).items()))]

    results = retrace_into(writer, eqn, run, [*eqn.invars, *reads])
    writer.replace([*eqn.outvars, *(tail.result for tail in tails)], results)


def _on_layer(tail: _Tail, scalars: dict[Var, Any], layers: dict[Any, Any]) -> jax.Array:
    """Runs a tail on one layer, as a stack of one, for which its sharding constraints hold."""
    env = {x: scalars[x] for x in tail.reads if not shape_of(x)}
    lifted = {x: layers[x] for x in tail.reads if shape_of(x)}

    def step(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        if is_fetch(eqn):  # Nothing is reshaped on the host.
            return [bind_with_source(eqn, operands)[0][None]]
        if is_store(eqn):
            return bind_with_source(eqn, [operands[0][0]])
        if is_on_host(eqn.outvars[0]):
            return operands
        sizes = {"shape", "limit_indices"} & eqn.params.keys()
        params = {name: (1, *eqn.params[name][1:]) for name in sizes if eqn.params[name]}
        return bind_with_source(eqn.replace(params=eqn.params | params), operands)

    env |= {x: layer if is_on_host(x) else layer[None] for x, layer in lifted.items()}
    return run_equations(tail.eqns, env, [tail.result], step)[0]
