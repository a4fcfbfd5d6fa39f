"""Prefetches in each region, and has an iteration of a scan gather the next one's first bucket."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from zero_jax._jaxpr import compat
from zero_jax._jaxpr.rewrite import Region, Writer, types_of
from zero_jax._jaxpr.subjaxprs import (
    Construct,
    construct_of,
    scan_options,
    with_bodies,
)
from zero_jax._passes.overlap.buckets import Buckets, results_of
from zero_jax._passes.overlap.prefetch import Prefetcher
from zero_jax._sharding.transfers import Kind

# The last iteration gathers a bucket for nothing. In a shorter scan that is too large a share.
_MIN_LENGTH = 8


def prefetch_gathers(program: ClosedJaxpr, buckets: Buckets) -> ClosedJaxpr:
    """Merges gathers into buckets, and starts each when the one before it comes into use."""
    return _prefetched(program, buckets).as_body_of(program)


def _prefetched(
    body: ClosedJaxpr, buckets: Buckets, write: Callable[[Prefetcher], Region] = Prefetcher.write
) -> Region:
    region, writer = Region.of(body), Writer()
    for kind, small in itertools.product((Kind.GATHER_SLOW, Kind.GATHER), (False, True)):
        if (stream := buckets.stream(region, kind, small)).transfers:
            region = write(Prefetcher(region, stream, buckets))
    for eqn in region.eqns:
        if not buckets.has_collectives_in(eqn):
            writer.add(eqn)
        elif construct_of(eqn) is Construct.SCAN and not eqn.params["jaxpr"].consts:
            scan = _PipelinedScan(eqn, buckets)
            scan.write(writer, _prefetched(eqn.params["jaxpr"], buckets, scan.prefetch))
        else:
            writer.add(with_bodies(eqn, lambda inner: prefetch_gathers(inner, buckets)))
    return writer.region(region.results)


class _PipelinedScan:
    """A scan whose body is being rewritten, and may come to carry gathered weights."""

    def __init__(self, eqn: JaxprEqn, buckets: Buckets):
        self._eqn, self._buckets = eqn, buckets
        self._inputs = eqn.params["jaxpr"].jaxpr.invars
        self._n_consts, self._n_carry = compat.scan_arity(eqn)
        self._stacked = self._inputs[self._n_consts + self._n_carry :]
        self._ahead: dict[Var, Var] = {}
        self._carried: list[Var] = []
        self._first: list[Region] = []  # What gathers for the first iteration.

    def prefetch(self, prefetcher: Prefetcher) -> Region:
        """Writes the body, with the first bucket moved into the iteration before if that pays."""
        is_short = self._eqn.params["length"] < _MIN_LENGTH
        if is_short or not self._buckets.axes.backend.async_collectives:
            return prefetcher.write()
        gathers = prefetcher.buckets[0].gathers if prefetcher.buckets else []
        route = prefetcher.route(gathers)
        layers = [var for var in route.sources if var not in self._inputs[: self._n_consts]]
        if not layers or not set(layers) <= set(self._stacked):
            return prefetcher.write()
        writer = Writer()
        operands = writer.copy(route.region, {})
        self._first.append(writer.region(self._buckets.write(writer, gathers, operands)))
        self._ahead = {var: Var(var.aval) for var in layers} | self._ahead
        carried = [Var(var.aval) for var in results_of(gathers)]
        self._carried += carried
        return prefetcher.write(carried, self._ahead)

    def write(self, writer: Writer, body: Region) -> None:
        """Adds the scan, given its body with the gathers moved."""
        eqn, n_consts, n_carry = self._eqn, self._n_consts, self._n_carry
        if not self._carried:
            return writer.add(with_bodies(eqn, body.as_body_of))
        options = scan_options(eqn)
        last, n_results = options["length"] - 1, len(eqn.outvars)

        def scan(*operands: Any) -> list[Any]:
            given = dict(zip(self._inputs, operands, strict=True))
            consts = {var: given[var] for var in self._inputs[:n_consts]}

            def layer(var: Var, index: Any) -> jax.Array:
                return lax.dynamic_index_in_dim(
                    given[var], index, keepdims=False, allow_negative_indices=False
                )

            def step(carry: Any, xs: Any) -> Any:
                (state, weights), (slices, following) = carry, xs
                env = dict(zip(self._inputs[n_consts:], [*state, *slices], strict=True)) | consts
                env |= zip(self._carried, weights, strict=True)
                env |= {ahead: layer(var, following) for var, ahead in self._ahead.items()}
                results = body.evaluate(env)
                return [results[:n_carry], results[n_results:]], results[n_carry:n_results]

            first = {var: layer(var, last if options["reverse"] else 0) for var in self._ahead}
            weights = [x for region in self._first for x in region.evaluate(consts | first)]
            following = jnp.clip(jnp.arange(last + 1) + (-1 if options["reverse"] else 1), 0, last)
            state, stacks = operands[n_consts : n_consts + n_carry], operands[n_consts + n_carry :]
            carry, ys = lax.scan(step, [list(state), weights], (stacks, following), **options)
            return [*carry[0], *ys]

        with eqn.ctx.manager:
            traced = jax.make_jaxpr(scan)(*types_of(eqn.invars))
        writer.replace(eqn.outvars, writer.call(traced, eqn.invars, eqn))
