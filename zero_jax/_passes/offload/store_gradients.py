"""Stores each gradient as it appears, and those of a stack of layers one layer at a time."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from zero_jax._core.memory import Tier, move
from zero_jax._jaxpr import compat
from zero_jax._jaxpr.graph import Graph
from zero_jax._jaxpr.interpret import aval_of, evaluate, shape_of
from zero_jax._jaxpr.primitives import HINTS, operation_of
from zero_jax._jaxpr.rewrite import Region, Writer, rewrite_bodies, variables
from zero_jax._jaxpr.subjaxprs import Construct, construct_of, containing, scan_options
from zero_jax._passes.offload.indexed_stacks import layer_writes
from zero_jax._passes.offload.moves import (
    is_on_host,
    is_store,
    layer_of,
    retrace_into,
    with_moves_inlined,
    without_dead_code,
)
from zero_jax._passes.offload.tails import Tail


def store_gradients(program: ClosedJaxpr, in_place: bool) -> ClosedJaxpr:
    """With `in_place`, a scan adds its gradients to the stack of sums, and makes no new stack."""
    region = with_moves_inlined(without_dead_code(program))
    graph, writer = Graph(region.eqns), Writer()
    readers = collections.Counter(x for eqn in region.eqns for x in variables(eqn.invars))
    readers.update(variables(region.results))
    # What to write after each position, and what to write into the scan at it.
    after: dict[int, list[Callable[[Writer], None]]] = collections.defaultdict(list)
    within: dict[int, list[Tail]] = collections.defaultdict(list)
    moved = set()
    for store in _returned_stores(region, graph):
        tail = Tail.of(store, graph)
        if (last := max(map(graph.defined_at, tail.reads), default=-1)) < 0:
            continue
        moved.add(store)
        if _fits_within(region.eqns[last], tail):
            within[last].append(tail)
        elif writes := layer_writes(tail, graph, _sum_to_overwrite(tail, readers)):
            for position, write in writes:
                after[position].append(write)
        else:
            after[last].append(functools.partial(_write_whole, tail))
    for i, eqn in enumerate(region.eqns):
        if tails := within.get(i):
            sums = [_sum_to_overwrite(tail, readers) if in_place else None for tail in tails]
            _write_scan(writer, eqn, tails, sums)
        elif eqn not in moved:
            writer.add(eqn)
        for write in after.get(i, ()):
            write(writer)
    stored = without_dead_code(writer.region(region.results).as_body_of(program))
    inner = functools.partial(store_gradients, in_place=in_place)
    return rewrite_bodies(stored, inner, containing(is_store))


def _write_whole(tail: Tail, writer: Writer) -> None:
    writer.replace([tail.result], writer.copy(Region(tail.eqns, [tail.result]), {}))


def _returned_stores(region: Region, graph: Graph) -> list[JaxprEqn]:
    results = filter(is_on_host, variables(region.results))
    _, sources = graph.backward_slice(results, lambda eqn: operation_of(eqn) in HINTS)
    producers = (graph.producer.get(var) for var in sources)
    return [eqn for eqn in producers if eqn and is_store(eqn)]


def _fits_within(eqn: JaxprEqn, tail: Tail) -> bool:
    """Whether a tail takes stacks from a scan, and nothing that is known only after it."""
    if construct_of(eqn) is not Construct.SCAN or not tail.has_layers:
        return False
    return not any(x in tail.reads for x in eqn.outvars[: compat.scan_arity(eqn)[1]])


def _sum_to_overwrite(tail: Tail, readers: collections.Counter[Var]) -> Var | None:
    """An offloaded stack of the result's type that only the tail reads."""
    alike = (x for x in tail.reads if aval_of(x) == aval_of(tail.result))
    return next((x for x in alike if readers[x] == 1), None)


def _write_scan(writer: Writer, eqn: JaxprEqn, tails: list[Tail], sums: list[Var | None]) -> None:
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
            stored = {
                i: move(tail.on_layer(given | values)[0], Tier.HOST) for i, tail in enumerate(tails)
            }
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
