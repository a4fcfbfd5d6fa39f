"""Runs the passes over a function, and over each loop and branch within it."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr
from jax.interpreters import partial_eval

from zero_jax._core.mesh import Axes, is_on_host
from zero_jax._jaxpr import compat
from zero_jax._jaxpr.interpret import evaluate, touches_refs
from zero_jax._jaxpr.rewrite import Region, Writer, flattened, is_barrier
from zero_jax._jaxpr.subjaxprs import Construct, construct_of, containing, inner_jaxprs, with_bodies
from zero_jax._passes.overlap.buckets import Sorter
from zero_jax._passes.overlap.delay_reduce import implicit_in_turn, in_turn
from zero_jax._passes.overlap.prefetch import Prefetcher
from zero_jax._passes.overlap.products import with_narrow_products
from zero_jax._passes.overlap.scan_prefetch import Loop
from zero_jax._passes.overlap.transfers import Merger, is_on_mesh, kind_of
from zero_jax._passes.scheduled import call
from zero_jax._sharding.collectives import GATHER, GATHER_SLOW, REDUCE


def scheduled(
    fn: Callable[..., Any], axes: Axes, *args: Any, for_checkify: Callable[..., Any]
) -> Any:
    """Returns `jax.jit(fn)(*args)`, with gathers prefetched and small transfers merged.

    `for_checkify` is the same function with no `shard_map` in it.
    """
    jitted, (leaves, structure) = jax.jit(fn), jax.tree.flatten(args)
    closed, results = jax.make_jaxpr(jitted, return_shape=True)(*args)
    traced = rewritten = compat.consts_as_inputs(closed)
    has_refs = traced.effects and containing(touches_refs)(traced.jaxpr)
    if has_refs or any(map(compat.names_axes, traced.effects)):
        return jitted(*args)  # JAX must see its writes, and its collectives over a `vmap`'s axis.
    foreign = containing(lambda eqn: kind_of(eqn) and not is_on_mesh(eqn, axes))
    # A barrier cannot mix host and device arrays, and a reordered effect would show.
    if not (any(map(is_on_host, leaves)) or traced.effects):
        lowered = _without_hijax(traced)
        if not foreign(lowered.jaxpr):
            rewritten = _Passes(axes, Sorter(lowered.jaxpr, axes)).within(lowered)

    def flat(*operands: Any) -> list[Any]:
        return jax.tree.leaves(
            for_checkify(*jax.tree.unflatten(structure, operands[len(closed.consts) :]))
        )

    operands = [*closed.consts, *leaves]
    outputs = call(operands, scheduled=rewritten, traced=traced, for_checkify=flat)
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


def _without_hijax(program: ClosedJaxpr) -> ClosedJaxpr:
    """Expands hijax operations to primitives, so that the passes see the collectives in them."""
    if not program.jaxpr.is_high:
        return program
    return jax.jit(lambda *args: evaluate(program, args)).trace(*program.in_avals).lojax.jaxpr


def with_shared_gathers(program: ClosedJaxpr, axes: Axes) -> ClosedJaxpr:
    """Merges the small gathers of a program that only returns what it gathers."""
    region, merger = flattened(program.jaxpr, kind_of).without_repeated_constraints(), Merger(axes)
    sorter = Sorter(program.jaxpr, axes)
    for small in (False, True):
        region = in_turn(region, sorter.stream(region, GATHER, small), merger)
    return region.as_body_of(program)


class _Passes:
    def __init__(self, axes: Axes, sorter: Sorter):
        self._merger, self._sorter = Merger(axes), sorter
        self._has_transfers = containing(kind_of)

    def within(self, program: ClosedJaxpr) -> ClosedJaxpr:
        """Rewrites the bodies in a program, and leaves its own equations where they are."""
        return self._inner(Region(program.jaxpr.eqns, program.jaxpr.outvars)).as_body_of(program)

    def _inner(self, region: Region) -> Region:
        writer = Writer()
        for eqn in region.eqns:
            if not any(map(self._has_transfers, inner_jaxprs(eqn))):
                writer.add(eqn)
            elif construct_of(eqn) is Construct.SCAN and not eqn.params["jaxpr"].consts:
                loop = Loop(eqn, self._merger)
                loop.write(writer, self._schedule(eqn.params["jaxpr"], loop.prefetch))
            else:
                writer.add(with_bodies(eqn, lambda body: self._schedule(body).as_body_of(body)))
        return writer.region(region.results)

    def _schedule(
        self, body: ClosedJaxpr, prefetch: Callable[[Prefetcher], Region] = Prefetcher.write
    ) -> Region:
        jaxpr = compat.consts_as_inputs(body).jaxpr
        # The backward pass of a use repeats its forward pass, most of which nothing reads.
        jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, True, instantiate=True)
        region = flattened(
            jaxpr, lambda eqn: construct_of(eqn) is Construct.SHARD_MAP or is_barrier(eqn)
        )
        region = region.without_repeated_constraints()
        for kind in (GATHER_SLOW, GATHER):
            for small in (False, True):
                transfers = self._sorter.stream(region, kind, small)
                if transfers.transfers:
                    region = prefetch(Prefetcher(region, transfers, self._merger))
        for small in (False, True):
            region = in_turn(region, self._sorter.stream(region, REDUCE, small), self._merger)
        region = implicit_in_turn(region, self._merger)
        if compat.widens_bfloat16_products(self._merger.axes.on_cpu):
            region = with_narrow_products(region)
        return self._inner(region)
