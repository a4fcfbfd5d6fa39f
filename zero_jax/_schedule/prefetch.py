"""Starts each bucket of gathers when the bucket before it comes into use.

Two buckets are then whole at a time: one in use and one on its way. A barrier sets the start. It
joins the next shards to the *anchor*, the activations that the bucket in use is about to meet.
"""

import dataclasses
import functools
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var

from zero_jax._jaxprs import MOVEMENT, aval_of, shape_of
from zero_jax._schedule.regions import Atom, Region, Writer, inlinable_body, is_barrier, variables
from zero_jax._schedule.transfers import Merger, Stream, kind_of, operands_of, results_of, size_of

# What gather at use does to a shard on its way to the gather. It is done again at an earlier start.
_ON_THE_WAY = (MOVEMENT - {"concatenate", "stack"}) | {
    *("bitcast_convert_type", "convert_element_type", "copy", "name", "pad"),
    *("reduce_precision", "reshard", "sharding_constraint"),
}


class Route(NamedTuple):
    """How the operands of some gathers come from the variables `sources`."""

    sources: list[Var]
    region: Region


@dataclasses.dataclass
class Bucket:
    """Gathers that start together, just before the equation `start`."""

    gathers: list[JaxprEqn]
    start: JaxprEqn


class Prefetcher:
    """Plans and writes the buckets of one stream in one region."""

    def __init__(self, region: Region, stream: Stream, merger: Merger):
        self._region, self._merger = region, merger
        self._position = {eqn: i for i, eqn in enumerate(region.eqns)}
        self._producer = {var: eqn for eqn in region.eqns for var in eqn.outvars}
        self._identity = functools.cache(self._identity_of)
        self._anchors = self._find_anchors(stream.transfers)
        self._repeats: dict[JaxprEqn, JaxprEqn] = {}
        self.buckets: list[Bucket] = []
        for gather in filter(self._anchors.get, stream.transfers):
            self._assign(gather, stream.capacity)

    def route(self, gathers: Sequence[JaxprEqn], start: JaxprEqn | None = None) -> Route:
        """Traces operands back to what is known at `start`, or as far as can be, past barriers."""
        first = 0 if start is None else self._position[start]
        sources: dict[Var, None] = {}
        steps: dict[JaxprEqn, None] = {}
        copies: dict[Var, Atom] = {}

        def follow(atom: Atom) -> Atom:
            if not isinstance(atom, Var):
                return atom
            eqn = self._producer.get(atom)
            if eqn is None or self._position[eqn] < first or not _is_on_the_way(eqn):
                sources[atom] = None
            elif is_barrier(eqn):
                return follow(eqn.invars[eqn.outvars.index(atom)])
            elif atom not in copies:
                steps[eqn.replace(list(map(follow, eqn.invars)))] = None
                copies.update(zip(eqn.outvars, eqn.outvars, strict=True))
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
            buckets.append(Bucket(buckets.pop(0).gathers, self.buckets[-1].gathers[0]))
        for bucket in buckets:
            starts.setdefault(bucket.start, []).append(bucket)
        moved = {gather for bucket in buckets for gather in bucket.gathers}
        for eqn in self._region.eqns:
            for bucket in starts.get(eqn, ()):
                if ahead and bucket is buckets[-1]:
                    extra = self._start(writer, bucket, self.route(bucket.gathers), ahead)
                else:
                    results = self._start(writer, bucket, self.route(bucket.gathers, eqn), {})
                    writer.replace(results_of(bucket.gathers), results)
            if eqn in self._repeats:
                writer.replace(eqn.outvars, self._repeats[eqn].outvars)
            elif eqn not in moved:
                writer.add(eqn)
        return writer.region([*self._region.results, *extra]).pruned()

    def _start(self, writer: Writer, bucket: Bucket, route: Route, ahead: dict[Var, Var]) -> list[Atom]:
        anchor = variables(map(writer.current, self._anchors[bucket.start]))
        sources: Sequence[Atom] = [ahead.get(var, var) for var in route.sources]
        if ahead or bucket.gathers != [bucket.start]:
            anchor = list(dict.fromkeys(anchor))
            tied = writer.barrier([*anchor, *sources], bucket.start)
            writer.replace(anchor, tied[: len(anchor)])
            sources = tied[len(anchor) :]
        operands = writer.copy(route.region, dict(zip(route.sources, sources, strict=True)))
        return self._merger.write(writer, bucket.gathers, operands)

    def _assign(self, gather: JaxprEqn, capacity: float) -> None:
        if not self.buckets:
            self.buckets.append(Bucket([gather], gather))
            return
        last = self.buckets[-1]
        # The last weights of the forward pass are the first of the backward pass, and still whole.
        for earlier in last.gathers:
            if self._fingerprint(earlier) == self._fingerprint(gather):
                self._repeats[gather] = earlier
                return
        fits = sum(map(size_of, [*last.gathers, gather])) <= capacity
        if fits and self._can_start(gather, last.start):
            last.gathers.append(gather)
        else:
            early = self._can_start(gather, last.gathers[0])
            self.buckets.append(Bucket([gather], last.gathers[0] if early else gather))

    def _can_start(self, gather: JaxprEqn, start: JaxprEqn) -> bool:
        sources = self.route([gather], start).sources
        return all(self._defined_at(var) < self._position[start] for var in sources)

    def _defined_at(self, var: Var) -> int:
        return self._position[self._producer[var]] if var in self._producer else -1

    def _fingerprint(self, gather: JaxprEqn) -> Hashable:
        return tuple(map(self._known_as, gather.invars)), self._merger.signature(gather)

    def _known_as(self, atom: Atom) -> Hashable:
        return self._identity(atom) if isinstance(atom, Var) else (str(atom.val), atom.aval)

    def _identity_of(self, var: Var) -> Hashable:
        """Equal for variables that are the same view of the same array."""
        eqn = self._producer.get(var)
        if eqn is None or not _is_on_the_way(eqn) or inlinable_body(eqn):
            return var
        index = eqn.outvars.index(var)
        if is_barrier(eqn) or eqn.primitive.name in _IDENTITIES:
            return self._known_as(eqn.invars[index])
        return eqn.primitive, str(eqn.params), index, tuple(map(self._known_as, eqn.invars))

    def _find_anchors(self, gathers: Collection[JaxprEqn]) -> dict[JaxprEqn, list[Var]]:
        """For each gather, the activations that it already waited for, and those that it meets."""
        last_read = {var: i for eqn, i in self._position.items() for var in variables(eqn.invars)}
        met: dict[JaxprEqn, list[Var]] = {}
        made_of: dict[Var, set[JaxprEqn]] = {}  # For expressions of gathered weights alone.
        for eqn in self._region.eqns:
            operands = variables(eqn.invars)
            weights = {x for var in operands for x in made_of.get(var, ()) if x not in met}
            others = [var for var in operands if var not in made_of and _can_anchor(var)]
            if kind_of(eqn):
                made_of.update(dict.fromkeys(eqn.outvars, weights | {eqn}))
            elif others:
                met.update(dict.fromkeys(weights, others))
            elif any(var in made_of for var in operands):
                made_of.update(dict.fromkeys(eqn.outvars, weights))

        def latest(candidates: Sequence[Var], gather: JaxprEqn) -> list[Var]:
            here = self._position[gather]
            live = [x for x in candidates if self._defined_at(x) < here < last_read.get(x, -1)]
            return sorted(filter(_can_anchor, live), key=self._defined_at)[-1:]

        shards = {var for x in self._region.eqns if kind_of(x) for var, _ in self._behind(x)}
        anchors = {}
        for gather in gathers:
            barriers = [eqn for _, eqn in self._behind(gather) if eqn and is_barrier(eqn)][:1]
            waited = [var for eqn in barriers for var in eqn.outvars if var not in shards]
            anchors[gather] = latest(waited, gather) + latest(met.get(gather, []), gather)
        return anchors

    def _behind(self, eqn: JaxprEqn) -> list[tuple[Var, JaxprEqn | None]]:
        """The chain of variables that leads to a transfer's first operand, nearest first."""
        chain, atom = [], eqn.invars[0]
        while isinstance(atom, Var):
            producer = self._producer.get(atom)
            chain.append((atom, producer))
            if producer is None or not _is_on_the_way(producer):
                break
            atom = producer.invars[producer.outvars.index(atom) if is_barrier(producer) else 0]
        return chain


_IDENTITIES = ("copy", "name", "reshard", "sharding_constraint", "stop_gradient")


def _is_on_the_way(eqn: JaxprEqn) -> bool:
    if (body := inlinable_body(eqn)) is not None:
        return bool(eqn.invars) and all(map(_is_on_the_way, body.eqns))
    return is_barrier(eqn) or eqn.primitive.name in _ON_THE_WAY


def _can_anchor(var: Var) -> bool:
    return bool(shape_of(var)) and aval_of(var).size > 0 and aval_of(var).dtype != jax.dtypes.float0
