"""Chooses what to recompute, tile and offload: the fewest FLOPs again, within the budget."""

import bisect
import collections
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from jax.extend.core import Var

from zero_jax._jaxpr.primitives import MATMULS, operation_of
from zero_jax._passes.activations.costs import Choice, Costs, Tiling
from zero_jax._passes.activations.nesting import group_size
from zero_jax._passes.activations.outline import Block, Outline
from zero_jax._passes.activations.program import Node
from zero_jax._passes.activations.regions import Region
from zero_jax._passes.activations.spare import weights_to_keep
from zero_jax._passes.activations.tile_sizes import FLOPS_A_BYTE, TileSizes

# The shares of the budget that a tile may take. The last is for when nothing else fits.
_USUAL, _SMALL = (1 / 3, 1 / 8, 1 / 32), (1 / 256,)
NEAR = 1.05  # To the least memory. The last few percent would cost much time.
_HALVINGS = 8  # Of the budget, down to the smallest share.
_ONE_LAYER = 3  # The matmuls of a gated MLP.


def search(costs: Costs, budget: int) -> tuple[Costs, Choice]:
    """A region that spans layers, as all of a ResNet is, may do better as blocks."""
    models = [costs]
    if any(region.depth > _ONE_LAYER for region in costs.outline.regions):
        models.append(Costs(Outline(costs.operations, _ONE_LAYER)))

    def rank(found: tuple[Costs, Choice]) -> tuple[float, ...]:
        peak, total = found[0].of(found[1])
        return max(peak.bytes, budget), total.host, total.recomputed

    return min(((x, _Search(x).within(budget)) for x in models), key=rank)


class _Search:
    """Searches one program's choices."""

    def __init__(self, costs: Costs):
        self._costs, self._context, self._tiles = costs, costs.operations.context, TileSizes(costs)
        self._times = {x: n for scope, n in costs.program.root.runs() for x in scope.nodes}
        self._allowance = 0  # By how much the gradients, and they alone, may pass the budget.

    def within(self, budget: int) -> Choice:
        """The cheapest choice that fits, or else one that needs about the least memory."""
        choice = self._cheapest(budget)
        if self._size(choice) <= budget:
            return choice
        relaxed = int(NEAR * self._size(choice))
        self._allowance = relaxed - budget if self._context.is_strict else 0
        return min(self._cheapest(relaxed), choice, key=lambda x: max(self._size(x), relaxed))

    def _cheapest(self, budget: int) -> Choice:
        tried: list[Choice] = []
        for shares in (_USUAL, _SMALL):
            tried += (choices := list(self._choices(budget, shares)))
            if fitting := [x for x in choices if self._size(x) <= budget]:
                filled = (self._filled(self._widened(x, budget), budget) for x in fitting)
                return min(
                    filled, key=lambda x: self._price(x) - FLOPS_A_BYTE * self._kept(x, budget)
                )
        if self._context.axes.backend.separate_host_memory:
            tried += (choices := [x._replace(offloads=True) for x in tried])
            if fitting := [x for x in choices if self._size(x) <= budget]:
                best = min(fitting, key=lambda x: (self._costs.of(x).total.host, self._price(x)))
                return self._widened(best, budget)
        elif nested := self._nested():  # It costs a forward pass, where offloading costs none.
            tried += (choices := [x._replace(nested=nested) for x in tried])
            if fitting := [x for x in choices if self._size(x) <= budget]:
                return self._widened(min(fitting, key=self._price), budget)
        return min(tried, key=self._size)

    def _nested(self) -> dict[Node, int]:
        nodes, operations = self._costs.program.root.nodes, self._costs.operations
        return {x: size for x in nodes if (size := group_size(x, operations))}

    def _size(self, choice: Choice) -> int:
        size = self._costs.of(choice).peak.bytes
        if not self._allowance:
            return size
        return max(size, self._costs.of(choice, with_gradients=False).peak.bytes + self._allowance)

    def _price(self, choice: Choice) -> float:
        """In FLOPs. Smaller tiles leave room to save more, but each reads the region's weights."""
        idle = itertools.starmap(self._idle, choice.tilings.items())
        return self._costs.of(choice).total.recomputed + sum(idle)

    def _idle(self, region: Region, tiling: Tiling) -> float:
        """Reading goes on beside the matmuls, so only what outlasts them counts."""
        work = sum(x.flops + x.backward + x.recomputed for x in self._costs.tiled(region, tiling))
        return self._times[region.nodes[0]] * max(self._tiles.traffic(tiling) - work, 0)

    def _widened(self, choice: Choice, budget: int) -> Choice:
        """Enlarges the tiles that wait for memory, worst first. Not all are there at the peak."""
        alike = collections.defaultdict(list)
        for region, tiling in choice.tilings.items():
            alike[self._idle(region, tiling)].append(region)
        for idle in sorted(filter(None, alike), reverse=True):
            for room in (budget >> i for i in range(1, _HALVINGS)):
                wider = {x: self._tiles.best(x, room) or choice.tilings[x] for x in alike[idle]}
                if any(self._idle(*x) >= idle for x in wider.items()):
                    continue
                if (
                    self._size(option := choice._replace(tilings={**choice.tilings, **wider}))
                    <= budget
                ):
                    choice = option
                    break
        return choice

    def _kept(self, choice: Choice, budget: int) -> int:
        """The bytes of the weights that would have room to be gathered only once."""
        kept = weights_to_keep(self._costs.operations, budget - self._size(choice))
        return sum(self._context.weights[i].whole for i in kept.positions)

    def _choices(self, budget: int, shares: Sequence[float]) -> Iterator[Choice]:
        """Choices that save nothing but the inputs of checkpoints, with the fewest tiles first."""
        doublings = (max(self._costs.outline.longest, 1) - 1).bit_length() + 1
        spans, seen = [0, *(2**i for i in range(doublings) if self._context.has_backward)], set()
        for room in (max(int(share * budget), 1) for share in shares):
            levels = sorted({x for x in self._tiles.inside.values() if x > room}, reverse=True)
            for level in [math.inf, *levels]:
                tilings = {
                    region: tiling
                    for region, size in self._tiles.inside.items()
                    if size >= level and (tiling := self._tiles.best(region, room))
                }
                key = tuple((x, *(loop.size for loop in y.loops)) for x, y in tilings.items())
                if key not in seen:
                    seen.add(key)
                    yield from (Choice(tilings, span) for span in spans)

    def _filled(self, choice: Choice, budget: int) -> Choice:
        """Saves what costs the most to recompute for its size, as far as the budget goes."""
        has_weights = False
        for worth, values in self._worth_saving(choice):
            # Such a result is made about as fast as it is read, so the weights come first.
            if worth < FLOPS_A_BYTE and not has_weights:
                budget, has_weights = budget - self._kept(choice, budget), True
            size = functools.partial(self._size_saving, choice, values)
            count = len(values)
            if size(count) > budget:
                count = bisect.bisect(range(1, count), budget, key=size)
            choice = choice._replace(saved=choice.saved.union(values[:count]))
        return choice

    def _size_saving(self, choice: Choice, values: Sequence[Var], count: int) -> int:
        return self._size(choice._replace(saved=choice.saved.union(values[:count])))

    def _worth_saving(self, choice: Choice) -> list[tuple[float, list[Var]]]:
        """The results of matmuls and loops within blocks, in classes of equal FLOPs a byte."""
        costs, worth = self._costs, {}
        scopes = (scope for scope, _ in costs.program.root.runs())
        parts = (part for scope in scopes for part in costs.outline.parts(scope, choice.span))
        for step in (
            x for p in parts if isinstance(p, Block) for x in costs.steps(p.units, choice)
        ):
            size = sum(step.writes.values())
            for var in step.writes if size and not step.is_fusible else ():
                is_matmul = operation_of(costs.program.producer[var].eqn) in MATMULS
                if is_matmul or step.flops > 2 * size:
                    worth[var] = round(step.flops / size, 3), -size
        ranked = sorted(worth, key=worth.__getitem__, reverse=True)
        return [
            (key[0], list(values)) for key, values in itertools.groupby(ranked, worth.__getitem__)
        ]
