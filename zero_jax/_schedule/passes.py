"""Runs the passes over a function, and over each loop and branch within it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr
from jax.interpreters import partial_eval

from zero_jax import _compat
from zero_jax._collectives import GATHER, GATHER_SLOW, REDUCE
from zero_jax._jaxprs import containing, evaluate
from zero_jax._mesh import Axes, is_on_host
from zero_jax._regions import Region, Writer, flattened, is_barrier
from zero_jax._schedule.prefetch import Prefetcher
from zero_jax._schedule.products import with_narrow_products
from zero_jax._schedule.scans import Loop
from zero_jax._schedule.streams import Sorter
from zero_jax._schedule.trailing import implicit_in_turn, in_turn
from zero_jax._schedule.transfers import Merger, kind_of

_BODIES = {"jit": "jaxpr", "scan": "jaxpr", "while": "body_jaxpr", "cond": "branches"}


def scheduled(fn: Callable[..., Any], axes: Axes, *args: Any) -> Any:
    """Returns `jax.jit(fn)(*args)`, with gathers prefetched and small transfers merged.

    A derivative of the result is taken from `fn` as it is, since the passes drop custom ones.
    """
    jitted, operands = jax.jit(fn), jax.tree.leaves(args)
    # A barrier cannot mix host and device arrays, and a reordered effect would show.
    if any(map(is_on_host, operands)) or (traced := jitted.trace(*args)).jaxpr.effects:
        return jitted(*args)
    plain = jax.make_jaxpr(jitted)(*args)
    rewritten = _Passes(axes, Sorter(plain.jaxpr, axes)).within(plain)
    operands = [*plain.consts, *operands]

    def run(program: ClosedJaxpr, *operands: Any) -> list[Any]:
        return evaluate(_compat.consts_as_inputs(program), operands)

    def derivative(primals: Any, tangents: Any) -> Any:
        varied = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

        def partly(some: dict[int, Any]) -> list[Any]:
            return run(plain, *(some.get(i, x) for i, x in enumerate(primals)))

        return jax.jvp(partly, ({i: primals[i] for i in varied},), (varied,))

    call = jax.custom_jvp(functools.partial(run, rewritten))
    call.defjvp(derivative, symbolic_zeros=True)
    return jax.tree.unflatten(traced.out_tree, call(*operands))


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
            name = _BODIES.get(eqn.primitive.name)
            bodies = jax.tree.leaves(eqn.params[name]) if name else []
            if not name or not any(self._has_transfers(body.jaxpr) for body in bodies):
                writer.add(eqn)
            elif eqn.primitive.name == "scan" and not bodies[0].consts:
                loop = Loop(eqn, self._merger)
                body = self._schedule(bodies[0], loop.prefetch)
                if loop.carries_weights:
                    loop.write(writer, body)
                else:
                    writer.add(eqn.replace(params=eqn.params | {name: body.as_body_of(bodies[0])}))
            else:
                rewritten = jax.tree.map(
                    lambda x: self._schedule(x).as_body_of(x), eqn.params[name]
                )
                writer.add(eqn.replace(params=eqn.params | {name: rewritten}))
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
