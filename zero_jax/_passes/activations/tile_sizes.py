"""Chooses the axes along which to tile a region, and the size of the tiles."""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence

from jax import lax
from jax.extend.core import Var

from zero_jax._jaxpr.factors import Factor
from zero_jax._jaxpr.slicing import Axis, Slice, cuts_in, has_backward_rule
from zero_jax._passes.activations.costs import Choice, Costs, Tiling
from zero_jax._passes.activations.facts import elements, is_floating
from zero_jax._passes.activations.liveness import Role, peak_of
from zero_jax._passes.activations.regions import Region
from zero_jax._passes.activations.tiles import Stages

# An accelerator does this many FLOPs while it moves a byte, and while it starts an iteration.
FLOPS_A_BYTE, _FLOPS_AN_ITERATION = 200, 2e10
# Tiles are a multiple of one of these long, the first if they can be, as matmul units are.
_ALIGNMENTS = (128, 8, 1)
# Larger tiles are no faster, and at 2**31 elements a GPU's fused softmax spills its registers.
_LARGEST = 2**33

# For each loop, the position of its axis among the region's, and the size of its tiles.
Pick = tuple[tuple[int, int], ...]


class TileSizes:
    """The tilings of one program's regions.

    Attributes:
      inside: For each region, the memory that tiles can shrink.
    """

    def __init__(self, costs: Costs):
        self._costs, self._operations = costs, costs.operations
        self._picks: dict[object, Pick] = {}
        self.inside = {region: self._inside(region) for region in costs.outline.regions}
        self.best = functools.cache(self._best)
        self.traffic = functools.cache(self._traffic)

    def _best(self, region: Region, room: int) -> Tiling | None:
        """The fastest tiling whose tiles take about `room` bytes, or None if it needs none."""
        # Equal layers have equal regions.
        types = tuple(x.aval for node in region.nodes for x in node.writes)
        axes = ((x.length, self._may_pad(x), *x.factors.values()) for x in region.axes)
        rules = (has_backward_rule(node.eqn) for node in region.nodes)
        kind = room, types, tuple(axes), tuple(rules)
        if kind not in self._picks:
            least = self._whole_bytes(region) // 4  # Smaller tiles would save little.
            room = max(min(room, _LARGEST), least)
            self._picks[kind] = min(
                self._options(region, room),
                key=lambda pick: self._rank(region, _tiling(region, pick), room),
                default=(),
            )
        return _tiling(region, self._picks[kind]) if self._picks[kind] else None

    def _inside(self, region: Region, tiling: Tiling | None = None) -> int:
        steps = self._costs.steps([region], Choice({region: tiling} if tiling else {}))
        is_weight = self._operations.is_weight
        edges = (elements(x) for x in (*region.reads, *region.writes) if not is_weight(x))
        edge = max(edges, default=0)
        return sum(
            n
            for (x, role), n in peak_of(steps, region.writes).buffers.items()
            if role is Role.STACKED or (elements(x) > edge and not is_weight(x))
        )

    def _whole_bytes(self, region: Region) -> int:
        """Of what no tiles shrink: the region's edges and its weights."""
        reads = [x for node in region.nodes if not node.is_copy for x in node.reads]
        edges = self._operations.values([*region.reads, *region.writes])
        return sum(self._operations.gathers(reads).values()) + sum(edges.values())

    def _options(self, region: Region, room: int) -> Iterator[Pick]:
        """Each axis, and each pair of them, with the largest tiles that may have room."""
        share = room / max(self.inside[region], 1)
        for i, outer in enumerate(region.axes if share < 1 else ()):
            yield ((i, self._tile_size(outer, share)),)
            for j, inner in enumerate(region.axes if share * outer.length < 2 else ()):
                # What all of the outer tiles share, such as a mask, may need the half.
                for left in (share * outer.length, share * outer.length / 2):
                    if left < 1 and _can_nest(outer, inner):
                        yield (i, 1), (j, self._tile_size(inner, left))

    def _tile_size(self, axis: Axis, share: float) -> int:
        """At most `share` of the length, and a divisor of it if one is near."""
        length, limit = axis.length, max(int(axis.length * share), 1)
        if not self._may_pad(axis):
            return next(n for n in range(limit, 0, -1) if length % n == 0)
        unit = next(x for x in _ALIGNMENTS if x <= limit)
        divisors = (n for n in range(limit // unit * unit, limit // 2, -unit) if length % n == 0)
        count = -(-length // (limit // unit * unit))
        return next(divisors, -(-length // (count * unit)) * unit)

    def _may_pad(self, axis: Axis) -> bool:
        """What padding adds to a backward rule's sum over the rows could not be taken out."""
        program = self._costs.program
        return not any(
            not cut
            and isinstance(x, Var)
            and is_floating(x)
            and (program.facts[x].is_data or program.facts[x].weights)
            for eqn, factor in axis.factors.items()
            if has_backward_rule(eqn)
            for x, cut in zip(eqn.invars, factor.operands, strict=True)
        )

    def _rank(self, region: Region, tiling: Tiling, room: int) -> tuple[float, ...]:
        """In this order: tiles that have room, one loop, full matmuls, and the least time."""
        eqns = [node.eqn for node in region.nodes]
        stages = sum(len(Stages(eqns, x.axis).loops(region.writes)) - 1 for x in tiling.loops)
        time = sum(step.flops + step.recomputed for step in self._costs.tiled(region, tiling))
        counts = (-(-axis.length // size) for axis, size in tiling.loops)
        time += _FLOPS_AN_ITERATION * sum(itertools.accumulate(counts, operator.mul))
        is_thin = any(map(_is_thin, tiling.loops))
        size = max(self._inside(region, tiling), 1.1 * room)
        return size, stages, is_thin, time + self.traffic(tiling)

    def _traffic(self, tiling: Tiling) -> float:
        """The FLOPs that take as long as each tile's reading what is whole, and adding to it."""
        time, iterations, operations = 0, 1, self._operations
        for (length, factors), size in tiling.loops:
            whole = {
                x
                for eqn, factor in factors.items()
                for x, cut in zip(eqn.invars, factor.operands, strict=True)
                if any(factor.operands) and not cut and isinstance(x, Var)
            }
            iterations *= -(-length // size)
            # Each tile reads what is whole, twice, and adds to its gradient.
            moved = 6 * sum(map(operations.size, whole))
            time += iterations * FLOPS_A_BYTE * moved
            cut = {x for pair in factors.items() for x, _ in cuts_in(*pair)}
            operations = operations.scaled(cut, size / length)
        return time


def _is_thin(loop: Slice) -> bool:
    """A few rows of a matmul leave its unit idle. A few of a batch of matmuls do not."""
    return loop.size < _ALIGNMENTS[0] <= loop.axis.length and any(
        eqn.primitive is lax.dot_general_p and any(factor.cuts) and not all(factor.cuts)
        for eqn, factor in loop.axis.factors.items()
    )


def _tiling(region: Region, pick: Sequence[tuple[int, int]]) -> Tiling:
    outer, *inner = (Slice(region.axes[i], size) for i, size in pick)
    # A mask that all heads share is made in the inner loop, so it is in the outer one too.
    repeated = {
        eqn: Factor((None,) * len(eqn.invars), (None,) * len(eqn.outvars))
        for loop in inner
        for eqn in loop.axis.factors
    }
    return Tiling(Slice(Axis(outer.axis.length, repeated | outer.axis.factors), outer.size), *inner)


def _can_nest(outer: Axis, inner: Axis) -> bool:
    """Whether no dimension has both, and no backward rule would run again in each outer tile."""
    return not any(map(has_backward_rule, inner.factors.keys() - outer.factors.keys())) and not any(
        x and y and x.dim == y.dim
        for eqn in outer.factors.keys() & inner.factors.keys()
        for x, y in zip(outer.factors[eqn].cuts, inner.factors[eqn].cuts, strict=True)
    )
