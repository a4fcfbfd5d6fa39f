"""Chooses what to recompute, tile and offload: the fewest FLOPs again, within the budget."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from jax.extend.core import Var

from zero_jax._jaxpr.factors import Factor
from zero_jax._jaxpr.primitives import operation_of
from zero_jax._jaxpr.slicing import Axis, Slice
from zero_jax._passes.activations.costs import Choice, Costs, Tiling
from zero_jax._passes.activations.facts import elements
from zero_jax._passes.activations.liveness import Role, peak_of
from zero_jax._passes.activations.operations import MATMULS
from zero_jax._passes.activations.outline import Block
from zero_jax._passes.activations.regions import Region
from zero_jax._passes.activations.tiles import Stages

# The shares of the budget that a tile may take. The last are for when nothing else fits.
_USUAL, _SMALL = (1 / 8, 1 / 32), (1 / 256,)
# An accelerator does this many FLOPs while it moves a byte, and while it starts an iteration.
_FLOPS_A_BYTE, _FLOPS_AN_ITERATION = 200, 2e10
# Tiles are a multiple of this long, if they can be, as matmul units are.
_ALIGNMENTS = (128, 8, 1)


class Search:
    """Searches one program's choices."""

    def __init__(self, costs: Costs):
        self._costs, self._outline = costs, costs.outline
        self._tiling = functools.cache(self._best_tiling)
        self._picks: dict[object, tuple[tuple[int, int], ...]] = {}
        self._inside = {region: self._peak_within(region) for region in self._outline.regions}
        self._size = functools.partial(lambda choice: costs.of(choice).peak.bytes)

    def within(self, budget: int) -> Choice:
        """The cheapest choice that fits, or else one that needs about the least memory."""
        can_offload = self._costs.operations.context.axes.backend.offloads_activations
        tried: list[Choice] = []
        rounds = [(_USUAL, False), (_SMALL, False)] + [(_USUAL + _SMALL, True)] * can_offload
        for shares, offloads in rounds:
            choices = [x._replace(offloads=offloads) for x in self._choices(budget, shares)]
            fitting = [x for x in choices if self._size(x) <= budget]
            if (
                fitting and offloads
            ):  # What is spare then is worth less than the traffic to the host.
                return min(fitting, key=lambda x: (self._costs.of(x).total.host, self._price(x)))
            if fitting:
                return min((self._filled(x, budget) for x in fitting), key=self._price)
            tried += choices
        least = min(tried, key=self._size)
        # Tiles that suit so small a budget cost much time, and save next to nothing.
        relaxed = int(1.05 * self._size(least))
        return self.within(relaxed) if budget < relaxed / 2 and budget >= 0 else least

    def _price(self, choice: Choice) -> float:
        return self._costs.of(choice).total.recomputed

    def _choices(self, budget: int, shares: Sequence[float]) -> Iterator[Choice]:
        """Choices that save nothing but the inputs of checkpoints, with the fewest tiles first."""
        has_backward = self._costs.operations.context.has_backward
        doublings = (
            range((max(self._outline.longest, 1) - 1).bit_length() + 1) if has_backward else ()
        )
        seen = set()
        for share in shares:
            room = max(int(share * budget), 1)
            levels = sorted({size for size in self._inside.values() if size > room}, reverse=True)
            for level in [math.inf, *levels]:
                tilings = {
                    region: tiling
                    for region, size in self._inside.items()
                    if size >= level and (tiling := self._tiling(region, room))
                }
                key = tuple((x, *(loop.size for loop in y.loops)) for x, y in tilings.items())
                if key not in seen:
                    seen.add(key)
                    yield from (Choice(tilings, span) for span in [0, *(2**i for i in doublings)])

    def _filled(self, choice: Choice, budget: int) -> Choice:
        """Saves what costs the most to recompute for its size, as far as the budget goes."""
        for values in self._worth_saving(choice):

            def saving(count: int, choice: Choice = choice, values: list[Var] = values) -> Choice:
                return choice._replace(saved=choice.saved.union(values[:count]))

            if self._size(saving(len(values))) <= budget:
                choice = saving(len(values))
            else:
                counts = range(1, len(values))
                choice = saving(bisect.bisect(counts, budget, key=lambda n: self._size(saving(n))))
        return choice

    def _worth_saving(self, choice: Choice) -> list[list[Var]]:
        """The results of matmuls and loops within blocks, in classes of equal worth."""
        operations, worth = self._costs.operations, {}
        for scope, _ in self._costs.program.root.runs():
            for block in self._outline.parts(scope, choice.span):
                for step in (
                    self._costs.inside(block.units, choice) if isinstance(block, Block) else ()
                ):
                    size = sum(step.writes.values())
                    for var in step.writes if size and not step.is_fusible else ():
                        node = self._costs.program.producer[var]
                        if operation_of(node.eqn) in MATMULS or step.flops > 2 * size:
                            worth[var] = round(step.flops / size, 3), -operations.size(var)
        ranked = sorted(worth, key=worth.__getitem__, reverse=True)
        return [list(values) for _, values in itertools.groupby(ranked, worth.__getitem__)]

    def _peak_within(self, region: Region, tiling: Tiling | None = None) -> int:
        """The memory of the values that are larger than the region's edges."""
        steps = self._costs.inside([region], Choice({region: tiling} if tiling else {}))
        is_weight = self._costs.operations.is_weight
        edge = max(elements(x) for x in (*region.reads, *region.writes) if not is_weight(x))
        buffers = peak_of(steps, region.writes).buffers
        return sum(
            n
            for (x, role), n in buffers.items()
            if role is Role.STACKED or (elements(x) > edge and not is_weight(x))
        )

    def _best_tiling(self, region: Region, room: int) -> Tiling | None:
        # Equal layers have equal regions.
        kind = (
            room,
            tuple((node.eqn.primitive, *(x.aval for x in node.writes)) for node in region.nodes),
            tuple(x.length for x in region.axes),
        )
        if kind not in self._picks:
            room = max(room, self._whole_bytes(region) // 4)  # Smaller tiles would save little.
            options = list(self._options(region, room))
            ranks = {
                pick: self._rank(region, self._tiling_of(region, pick), room) for pick in options
            }
            self._picks[kind] = min(options, key=ranks.__getitem__, default=())
        return self._tiling_of(region, self._picks[kind]) if self._picks[kind] else None

    def _whole_bytes(self, region: Region) -> int:
        """Of what no tiles shrink: the region's edges and its weights."""
        operations = self._costs.operations
        reads = [x for node in region.nodes if not node.is_copy for x in node.reads]
        edges = operations.values([*region.reads, *region.writes])
        return sum(operations.gathers(reads).values()) + sum(edges.values())

    def _options(self, region: Region, room: int) -> Iterator[tuple[tuple[int, int], ...]]:
        """Each axis, and each pair of them, with the largest tiles that have room."""
        share = room / self._inside[region]
        for i, axis in enumerate(region.axes if share < 1 else ()):
            yield ((i, _tile_size(axis.length, share)),)
            for j, inner in enumerate(region.axes if share * axis.length < 2 else ()):
                if _are_apart(axis, inner):
                    yield (i, 1), (j, _tile_size(inner.length, min(share * axis.length, 1) / 2))

    def _tiling_of(self, region: Region, pick: Sequence[tuple[int, int]]) -> Tiling:
        outer, *inner = (Slice(region.axes[i], size) for i, size in pick)
        for loop in inner:
            # A mask that all heads share is made in the inner loop, so it is in the outer one too.
            repeated = {
                eqn: Factor((None,) * len(eqn.invars), (None,) * len(eqn.outvars))
                for eqn in loop.axis.factors
            }
            factors: Mapping = repeated | outer.axis.factors
            outer = Slice(Axis(outer.axis.length, dict(factors)), outer.size)
        return Tiling(outer, *inner)

    def _rank(self, region: Region, tiling: Tiling, room: int) -> tuple[float, ...]:
        """Tilings that have room come first, then those that need one loop, then the fastest."""
        steps, operations = self._costs.tiled(region, tiling), self._costs.operations
        time = sum(step.flops + step.recomputed for step in steps)
        eqns = [node.eqn for node in region.nodes]
        stages = sum(len(Stages(eqns, x.axis).loops(region.writes)) - 1 for x in tiling.loops)
        iterations, sizes = 1, {x: float(operations.size(x)) for n in region.nodes for x in n.reads}
        for (length, factors), size in tiling.loops:
            iterations *= -(-length // size)
            whole = {
                x
                for eqn, factor in factors.items()
                if any(factor.operands)
                for x, cut in zip(eqn.invars, factor.operands, strict=True)
                if not cut and isinstance(x, Var)
            }
            # Each tile reads what is whole, twice, and adds to its gradient.
            time += iterations * (
                _FLOPS_AN_ITERATION + 6 * _FLOPS_A_BYTE * sum(map(sizes.__getitem__, whole))
            )
            cut = {
                x
                for eqn, factor in factors.items()
                for x, at in zip(eqn.invars, factor.operands, strict=True)
                if at and isinstance(x, Var)
            }
            sizes |= {x: sizes[x] * size / length for x in cut}
        return max(self._peak_within(region, tiling), 1.1 * room), stages, time


def _tile_size(length: int, share: float) -> int:
    """At most `share` of the length, and a divisor of it if one is near."""
    limit = max(int(length * share), 1)
    unit = next(x for x in _ALIGNMENTS if x <= limit)
    divisors = (n for n in range(limit // unit * unit, limit // 2, -unit) if length % n == 0)
    count = -(-length // (limit // unit * unit))
    return next(divisors, -(-length // (count * unit)) * unit)


def _are_apart(a: Axis, b: Axis) -> bool:
    """Whether no dimension has both, so that one's tiles can be tiled along the other."""
    return not any(
        x and y and x.dim == y.dim
        for eqn in a.factors.keys() & b.factors.keys()
        for x, y in zip(sum(a.factors[eqn], ()), sum(b.factors[eqn], ()), strict=True)
    )
