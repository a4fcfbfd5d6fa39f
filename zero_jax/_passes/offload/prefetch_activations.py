"""Fetches offloaded activations a layer ahead of the backward pass."""

import itertools

from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from zero_jax._jaxpr import compat
from zero_jax._jaxpr.graph import Graph
from zero_jax._jaxpr.rewrite import Atom, Writer, flattened, is_barrier
from zero_jax._jaxpr.subjaxprs import (
    Construct,
    construct_of,
    containing,
    inner_jaxprs,
    with_bodies,
)
from zero_jax._passes.offload.moves import is_fetch, is_move, is_on_host, write_pipelined


def prefetch_activations(program: ClosedJaxpr, context: None = None) -> ClosedJaxpr:
    """A checkpoint would fetch its input when its cotangent is there, and then wait for it."""
    region, writer = flattened(program.jaxpr, is_move), Writer()
    graph = Graph(region.eqns)
    # Each fetch trades its own checkpoint's barrier for that of the checkpoint before.
    waits: dict[JaxprEqn, list[tuple[JaxprEqn, Atom]]] = {}
    for eqn in filter(is_fetch, region.eqns):
        barrier = graph.producer.get(eqn.invars[0])  # type: ignore[arg-type]
        if barrier and is_barrier(barrier):
            source = barrier.invars[barrier.outvars.index(eqn.invars[0])]  # type: ignore[arg-type]
            if _is_activation(source, graph):
                waits.setdefault(barrier, []).append((eqn, source))
    barriers = sorted(waits, key=graph.position.__getitem__)
    earlier = {
        at: [x for x in waits[own] if graph.defined_at(x[1]) < graph.position[at]]  # type: ignore[arg-type]
        for at, own in itertools.pairwise(barriers)
    }
    moved = {fetch for fetches in earlier.values() for fetch, _ in fetches}
    for eqn in region.eqns:
        if fetches := earlier.get(eqn):
            held = writer.barrier([*eqn.invars, *(source for _, source in fetches)], eqn)
            writer.replace(eqn.outvars, held[: len(eqn.outvars)])
            for (fetch, _), source in zip(fetches, held[len(eqn.outvars) :], strict=True):
                writer.add(fetch.replace([source]))
        elif eqn not in moved:
            _write(writer, eqn, graph)
    return writer.region(region.results).pruned().as_body_of(program)


def _write(writer: Writer, eqn: JaxprEqn, graph: Graph) -> None:
    if not any(map(containing(is_move), inner_jaxprs(eqn))):
        return writer.add(eqn)
    is_scan = construct_of(eqn) is Construct.SCAN
    operands = range(sum(compat.scan_arity(eqn)), len(eqn.invars)) if is_scan else ()
    if not (stacks := [i for i in operands if _is_activation(eqn.invars[i], graph)]):
        return writer.add(with_bodies(eqn, prefetch_activations))
    write_pipelined(writer, eqn, stacks)


def _is_activation(atom: Atom, graph: Graph) -> bool:
    """Whether the program itself has put it on the host, where an offloaded weight starts out."""
    eqn = graph.producer.get(atom) if isinstance(atom, Var) and is_on_host(atom) else None
    return eqn is not None and (is_move(eqn) or construct_of(eqn) is Construct.SCAN)
