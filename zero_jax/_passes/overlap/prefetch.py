"""Starts each bucket of gathers when the bucket before it comes into use.

Two buckets are then gathered at a time: one in use and one on its way. A barrier sets the start. It
makes the next shards depend on the activations that the bucket in use is about to meet.
"""

import bisect
import dataclasses
import functools
import itertools
import statistics
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from zero_jax._jaxpr.primitives import IDENTITIES, operation_of
from zero_jax._jaxpr.rewrite import Atom, Region, Writer, inlinable_body, is_barrier
from zero_jax._passes.overlap.buckets import Buckets, Stream, operands_of, results_of, signature
from zero_jax._passes.overlap.dependencies import Activations, is_on_the_way
from zero_jax._sharding.transfers import Kind, kind_of


class Route(NamedTuple):
    """How the operands of some gathers come from the variables `sources`."""

    sources: list[Var]
    region: Region


@dataclasses.dataclass
class Bucket:
    """Gathers that start together, just before the equation `start`."""

    gathers: list[JaxprEqn]
    start: JaxprEqn
    contents: dict[Hashable, JaxprEqn] = dataclasses.field(default_factory=dict)


class Prefetcher:
    """Plans and writes the buckets of one stream in one region."""

    def __init__(self, region: Region, stream: Stream, buckets: Buckets):
        self._region, self._buckets = region, buckets
        self._graph = graph = Activations(region)
        self._position, self._producer = graph.position, graph.producer
        holders = (x for x in region.eqns if buckets.has_collectives_in(x))
        self._loops = [self._position[eqn] for eqn in holders]
        self._identity = functools.cache(self._identity_of)
        self._dependencies = {gather: graph.dependencies(gather) for gather in stream.transfers}
        self._repeats: dict[JaxprEqn, JaxprEqn] = {}
        self.buckets: list[Bucket] = []
        for gather in filter(self._dependencies.get, stream.transfers):
            self._assign(gather, stream)
        self._bucket_of = {gather: x for x in self.buckets for gather in x.gathers}

    def route(self, gathers: Sequence[JaxprEqn], start: JaxprEqn | None = None) -> Route:
        """Traces operands back to what is known at `start`, or as far as can be, past barriers."""
        first = 0 if start is None else self._position[start]
        sources: dict[Var, None] = {}
        steps: dict[JaxprEqn, None] = {}
        seen: set[Var] = set()

        def follow(atom: Atom) -> Atom:
            if not isinstance(atom, Var):
                return atom
            eqn = self._producer.get(atom)
            if eqn is None or self._position[eqn] < first or not is_on_the_way(eqn):
                sources[atom] = None
            elif is_barrier(eqn):
                return follow(eqn.invars[eqn.outvars.index(atom)])
            elif atom not in seen:
                steps[eqn.replace(list(map(follow, eqn.invars)))] = None
                seen.update(eqn.outvars)
            return atom

        results = list(map(follow, operands_of(gathers)))
        return Route(list(sources), Region(list(steps), results))

    def write(self, carried: Sequence[Var] = (), ahead: dict[Var, Var] | None = None) -> Region:
        """Returns the region with its gathers moved.

        In a loop, the first bucket may be given as `carried`. Its gathers then run last, on the
        next iteration's inputs `ahead`, and their results follow the region's own.
        """
        writer, buckets, extra = Writer(), list(self.buckets), []
        starts: dict[JaxprEqn, list[Bucket]] = {}
        if ahead:
            writer.replace(results_of(buckets[0].gathers), carried)
            buckets.append(Bucket(buckets.pop(0).gathers, self._last_start()))
        for bucket in buckets:
            starts.setdefault(bucket.start, []).append(bucket)
        moved = {gather for bucket in buckets for gather in bucket.gathers}
        for eqn in self._region.eqns:
            if is_reduction := kind_of(eqn) is Kind.REDUCE:  # It does not wait for a gather.
                writer.add(eqn)
            for bucket in starts.get(eqn, ()):
                if ahead and bucket is buckets[-1]:
                    extra = self._start(writer, bucket, self.route(bucket.gathers), ahead)
                else:
                    results = self._start(writer, bucket, self.route(bucket.gathers, eqn), {})
                    writer.replace(results_of(bucket.gathers), results)
            if eqn in self._repeats:
                writer.replace(eqn.outvars, self._repeats[eqn].outvars)
            elif eqn not in moved and not is_reduction:
                writer.add(eqn)
        return writer.region([*self._region.results, *extra]).pruned()

    def _last_start(self) -> JaxprEqn:
        """Where to gather for the next iteration.

        After a recomputation a whole layer is in memory. The gather then waits for a later
        reduction, if one has enough work behind it for both, as attention's backward pass is.
        """
        last = self.buckets[-1].gathers[0]
        later = self._region.eqns[self._position[last] :]
        reductions = [x for x in later if kind_of(x) is Kind.REDUCE and self._graph.newest(x)]
        pairs = itertools.pairwise(reductions[1:])
        gaps = {a: self._position[b] - self._position[a] for a, b in pairs}
        best = max(gaps, key=gaps.__getitem__, default=last)
        return best if gaps and gaps[best] > 2 * statistics.median(gaps.values()) else last

    def _start(
        self, writer: Writer, bucket: Bucket, route: Route, ahead: dict[Var, Var]
    ) -> list[Atom]:
        sources: Sequence[Atom] = [ahead.get(var, var) for var in route.sources]
        if ahead or bucket.gathers != [bucket.start] or self._loops_before(bucket.start):
            awaited = self._dependencies.get(bucket.start) or self._graph.newest(bucket.start)
            if self._buckets.axes.backend.combines_collectives:
                before = self._bucket_of.get(bucket.start)
                if before and bucket.start not in bucket.gathers:
                    awaited = [*awaited, *results_of(before.gathers)]
            sources = writer.join(awaited, sources, bucket.start)
        operands = writer.copy(route.region, dict(zip(route.sources, sources, strict=True)))
        return self._buckets.write(writer, bucket.gathers, operands)

    def _assign(self, gather: JaxprEqn, stream: Stream) -> None:
        last, fingerprint = self.buckets[-1] if self.buckets else None, self._fingerprint(gather)
        # The last weights of the forward pass are the first of the backward pass, and still here.
        if last and fingerprint in last.contents:
            self._repeats[gather] = last.contents[fingerprint]
            return
        if not (last and stream.fits(last.gathers, gather) and self._can_start(gather, last.start)):
            start = last.gathers[0] if last and self._can_start(gather, last.gathers[0]) else gather
            self.buckets.append(Bucket([], start))
        self.buckets[-1].gathers.append(gather)
        self.buckets[-1].contents[fingerprint] = gather

    def _can_start(self, gather: JaxprEqn, start: JaxprEqn) -> bool:
        if self._loops_before(gather) != self._loops_before(start):
            return False
        sources = self.route([gather], start).sources
        return all(self._graph.defined_at(var) < self._position[start] for var in sources)

    def _loops_before(self, eqn: JaxprEqn) -> int:
        """No gather starts before a loop that has its own, since both would be held throughout."""
        return bisect.bisect_left(self._loops, self._position[eqn])

    def _fingerprint(self, gather: JaxprEqn) -> Hashable:
        return tuple(map(self._known_as, gather.invars)), signature(gather)

    def _known_as(self, atom: Atom) -> Hashable:
        return self._identity(atom) if isinstance(atom, Var) else (str(atom.val), atom.aval)

    def _identity_of(self, var: Var) -> Hashable:
        """Equal for variables that are the same view of the same array."""
        eqn = self._producer.get(var)
        if eqn is None or not is_on_the_way(eqn) or inlinable_body(eqn):
            return var
        index = eqn.outvars.index(var)
        if is_barrier(eqn) or operation_of(eqn) in IDENTITIES:
            return self._known_as(eqn.invars[index])
        return eqn.primitive, str(eqn.params), index, tuple(map(self._known_as, eqn.invars))
