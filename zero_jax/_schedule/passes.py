"""Runs the passes over a function, and over each loop and branch within it."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, jaxprs_in_params
from jax.interpreters import partial_eval

from zero_jax import _compat
from zero_jax._collectives import GATHER, GATHER_SLOW, REDUCE
from zero_jax._jaxprs import containing, with_bodies
from zero_jax._mesh import Axes, is_on_host
from zero_jax._regions import Region, Writer, flattened, is_barrier
from zero_jax._schedule.prefetch import Prefetcher
from zero_jax._schedule.primitive import scheduled_p
from zero_jax._schedule.products import with_narrow_products
from zero_jax._schedule.scans import Loop
from zero_jax._schedule.streams import Sorter
from zero_jax._schedule.trailing import implicit_in_turn, in_turn
from zero_jax._schedule.transfers import Merger, is_on_mesh, kind_of


def scheduled(fn: Callable[..., Any], axes: Axes, *args: Any) -> Any:
    """Returns `jax.jit(fn)(*args)`, with gathers prefetched and small transfers merged."""
    jitted, operands = jax.jit(fn), jax.tree.leaves(args)
    closed, results = jax.make_jaxpr(jitted, return_shape=True)(*args)
    traced = _compat.consts_as_inputs(closed)
    foreign = containing(lambda eqn: kind_of(eqn) and not is_on_mesh(eqn, axes))
    # A barrier cannot mix host and device arrays, and a reordered effect would show.
    if any(map(is_on_host, operands)) or traced.effects or foreign(traced.jaxpr):
        return jitted(*args)
    rewritten = _Passes(axes, Sorter(traced.jaxpr, axes)).within(traced)
    flat = scheduled_p.bind(*closed.consts, *operands, scheduled=rewritten, traced=traced)
    return jax.tree.unflatten(jax.tree.structure(results), flat)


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
            if not any(map(self._has_transfers, jaxprs_in_params(eqn.params))):
                writer.add(eqn)
            elif eqn.primitive.name == "scan" and not eqn.params["jaxpr"].consts:
                loop = Loop(eqn, self._merger)
                loop.write(writer, self._schedule(eqn.params["jaxpr"], loop.prefetch))
            else:
                writer.add(with_bodies(eqn, lambda body: self._schedule(body).as_body_of(body)))
        return writer.region(region.results)

    def _schedule(
        self, body: ClosedJaxpr, prefetch: Callable[[Prefetcher], Region] = Prefetcher.write
    ) -> Region:
        jaxpr = _compat.consts_as_inputs(body).jaxpr
        # The backward pass of a use repeats its forward pass, most of which nothing reads.
        jaxpr, _ = partial_eval.dce_jaxpr(jaxpr, True, instantiate=True)
        region = flattened(jaxpr, lambda eqn: eqn.primitive.name == "shard_map" or is_barrier(eqn))
        region = region.without_repeated_constraints()
        for kind in (GATHER_SLOW, GATHER):
            for small in (False, True):
                transfers = self._sorter.stream(region, kind, small)
                if transfers.transfers:
                    region = prefetch(Prefetcher(region, transfers, self._merger))
        for small in (False, True):
            region = in_turn(region, self._sorter.stream(region, REDUCE, small), self._merger)
        region = implicit_in_turn(region, self._merger)
        if _compat.widens_bfloat16_products(self._merger.axes.on_cpu):
            region = with_narrow_products(region)
        return self._inner(region)
