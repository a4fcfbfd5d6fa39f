"""Fetches offloaded activations a layer ahead of the backward pass."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from zero_jax._core.memory import Tier, to_device
from zero_jax._jaxpr import compat
from zero_jax._jaxpr.graph import Graph
from zero_jax._jaxpr.interpret import aval_of, evaluate
from zero_jax._jaxpr.rewrite import Atom, Writer, flattened, is_barrier, types_of
from zero_jax._jaxpr.subjaxprs import (
    Construct,
    construct_of,
    containing,
    inner_jaxprs,
    scan_options,
    with_bodies,
)


def prefetch_activations(program: ClosedJaxpr, context: None = None) -> ClosedJaxpr:
    """A checkpoint would fetch its input when its cotangent is there, and then wait for it."""
    region, writer = flattened(program.jaxpr, _moves), Writer()
    graph = Graph(region.eqns)
    # Each fetch trades its own checkpoint's barrier for that of the checkpoint before.
    waits: dict[JaxprEqn, list[tuple[JaxprEqn, Atom]]] = {}
    for eqn in filter(_is_fetch, region.eqns):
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
    if not any(map(containing(_moves), inner_jaxprs(eqn))):
        return writer.add(eqn)
    is_scan = construct_of(eqn) is Construct.SCAN
    operands = range(sum(compat.scan_arity(eqn)), len(eqn.invars)) if is_scan else ()
    if not (stacks := [i for i in operands if _is_activation(eqn.invars[i], graph)]):
        return writer.add(with_bodies(eqn, prefetch_activations))
    with eqn.ctx.manager:
        traced = jax.make_jaxpr(functools.partial(_pipelined, eqn, stacks))(*types_of(eqn.invars))
    writer.replace(eqn.outvars, writer.call(traced, eqn.invars, eqn))


def _pipelined(eqn: JaxprEqn, stacks: list[int], *operands: Any) -> list[Any]:
    """Runs a scan in which each iteration fetches the next one's slices of `stacks`."""
    (n_consts, n_carry), options, body = (
        compat.scan_arity(eqn),
        scan_options(eqn),
        eqn.params["jaxpr"],
    )
    body, last = flattened(body.jaxpr, _moves).as_body_of(body), options["length"] - 1

    def fetch(index: Any) -> dict[int, jax.Array]:
        take = functools.partial(
            lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False
        )
        return {i: to_device(take(operands[i], index)) for i in stacks}

    def step(carry: Any, xs: Any) -> Any:
        (state, fetched), (slices, following) = carry, xs
        layer = [x for _, x in sorted((slices | fetched).items())]
        results = evaluate(body, [*operands[:n_consts], *state, *layer])
        return (results[:n_carry], fetch(following)), results[n_carry:]

    first, end = last if options["reverse"] else 0, n_consts + n_carry
    following = jnp.clip(jnp.arange(last + 1) + (-1 if options["reverse"] else 1), 0, last)
    others = {i: operands[i] for i in range(end, len(operands)) if i not in stacks}
    init = list(operands[n_consts:end]), fetch(first)
    (state, _), ys = lax.scan(step, init, (others, following), **options)
    return [*state, *ys]


def _is_on_host(atom: Atom) -> bool:
    return getattr(aval_of(atom), "memory_space", None) == Tier.HOST.value


def _moves(eqn: JaxprEqn) -> bool:
    return eqn.primitive is lax.device_put_p and any(map(_is_on_host, (*eqn.invars, *eqn.outvars)))


def _is_fetch(eqn: JaxprEqn) -> bool:
    return _moves(eqn) and len(eqn.invars) == 1 and not _is_on_host(eqn.outvars[0])


def _is_activation(atom: Atom, graph: Graph) -> bool:
    """Whether the program itself has put it on the host, where an offloaded weight starts out."""
    eqn = graph.producer.get(atom) if isinstance(atom, Var) and _is_on_host(atom) else None
    return eqn is not None and (_moves(eqn) or construct_of(eqn) is Construct.SCAN)
