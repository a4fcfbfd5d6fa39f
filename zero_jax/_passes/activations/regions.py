"""Finds the regions of a scope whose inside is larger than their edges, and their axes.

Large values tie equations together. With attention's scores as the measure of large, that gives the
two matmuls and all between them. With less, it gives the logits and the loss, and then the MLP.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from jax import lax
from jax.extend.core import JaxprEqn, Var

from zero_jax._core.mesh import Axes
from zero_jax._jaxpr.factors import Cut
from zero_jax._jaxpr.interpret import shape_of
from zero_jax._jaxpr.primitives import MATMULS, POINTWISE, named, operation_of
from zero_jax._jaxpr.rewrite import variables
from zero_jax._jaxpr.slicing import Axis, cuts_in, has_backward_rule
from zero_jax._passes.activations.facts import elements
from zero_jax._passes.activations.program import Node, Program, Scope
from zero_jax._passes.activations.tiles import Stages

# Each loop computes again what the last did. A softmax over tiled keys takes three.
_MOST_LOOPS = 3
_LOSS = 8  # A loss is at least this many times as small as what it is made of.
_ENTRYWISE = POINTWISE | named("squeeze")


@dataclasses.dataclass(eq=False)
class Region:
    """Equations that can run as one, since nothing outside lies between two of them.

    Attributes:
      nodes: In order.
      writes: What they define for the rest of the scope.
      axes: Along each of these, their largest values are never needed whole.
    """

    nodes: list[Node]
    writes: list[Var]
    axes: list[Axis] = dataclasses.field(default_factory=list)

    is_pinned = is_copy = is_fusible = False

    @property
    def depth(self) -> int:
        return sum(operation_of(x.eqn) in MATMULS and not x.is_copy for x in self.nodes)

    @functools.cached_property
    def reads(self) -> list[Var]:
        own = {x for node in self.nodes for x in node.writes}
        return list(dict.fromkeys(x for node in self.nodes for x in node.reads if x not in own))


Unit = Node | Region


class Finder:
    """Finds the regions of one scope."""

    def __init__(self, program: Program, scope: Scope, axes: Axes):
        self._program, self._scope, self._axes = program, scope, axes
        self._position = {node: i for i, node in enumerate(scope.nodes)}
        self._results = set(variables(scope.results))
        self._readers: dict[Var, list[Node]] = collections.defaultdict(list)
        for node in scope.nodes:
            for var in node.reads:
                self._readers[var].append(node)

    def to_tile(self, depth: float) -> list[Region]:
        found: list[Region] = []
        taken: set[Node] = set()
        sizes = {node: self._largest(node) for node in self._scope.nodes if not node.is_copy}
        tried: set[frozenset[Node]] = set()
        for limit in sorted(set(sizes.values()) - {0}, reverse=True):
            large = [node for node, size in sizes.items() if size >= limit]
            for core in self.components(large, lambda x: self._size(x) >= limit):  # noqa: B023
                if core in tried or not taken.isdisjoint(core):
                    continue
                tried.add(core)
                region, inside = self.closed(core), max(map(sizes.__getitem__, core))
                if region is None or region.depth > depth or not taken.isdisjoint(region.nodes):
                    continue
                if inside >= sum(map(self._size, (*region.reads, *region.writes))):
                    region = self._with_tail(region, taken)
                    region.axes = self.axes_of(region, lambda x: self._size(x) >= inside)  # noqa: B023
                if region.axes:
                    found.append(region)
                    taken.update(region.nodes)
        return found

    def _with_tail(self, region: Region, taken: set[Node]) -> Region:
        """Adds what follows a loss entry by entry, such as a z-loss, so that tiles finish it."""
        largest = max(map(self._size, region.reads), default=0)
        if any(_LOSS * self._size(x) > largest for x in region.writes):
            return region
        members, made = set(region.nodes), {x for node in region.nodes for x in node.writes}
        for node in self._scope.nodes[self._position[region.nodes[0]] :]:
            reads = [x for x in node.reads if shape_of(x) or x in made]
            is_tail = reads and made.issuperset(reads) and operation_of(node.eqn) in _ENTRYWISE
            if is_tail and node not in taken and not node.is_copy:
                members.add(node)
                made.update(node.writes)
        extended = self.closed(members)
        return extended if extended and taken.isdisjoint(extended.nodes) else region

    def components(
        self, nodes: Sequence[Node], ties: Callable[[Var], bool]
    ) -> Iterator[frozenset[Node]]:
        """The groups of `nodes` that are joined by values which one defines and another reads."""
        left = dict.fromkeys(nodes)
        for first in nodes:
            group = [first] if first in left else []
            left.pop(first, None)
            for node in group:
                for var in filter(ties, (*node.reads, *node.writes)):
                    if (producer := self._producer(var)) is not None:
                        joined = [x for x in (producer, *self._readers[var]) if x in left]
                        group += [x for x in joined if left.pop(x, True) is None]
            if group:
                yield frozenset(group)

    def closed(self, core: Iterable[Node]) -> Region | None:
        """Adds what lies between the nodes, and what was made anew for them."""
        members = set(core)
        positions = [self._position[node] for node in members]
        span = self._scope.nodes[min(positions) : max(positions) + 1]
        after = set(members)
        for node in span:
            if any(self._producer(x) in after for x in node.reads):
                after.add(node)
        waiting = list(members)
        while waiting:
            for node in filter(None, map(self._producer, waiting.pop().reads)):
                if node not in members and (node.is_copy or node in after):
                    members.add(node)
                    waiting.append(node)
        if any(node.is_pinned for node in span) or any(node.is_open for node in members):
            return None
        nodes = sorted(members, key=self._position.__getitem__)
        writes = [
            x
            for node in nodes
            for x in node.writes
            if x in self._results or not members.issuperset(self._readers[x])
        ]
        return Region(nodes, writes)

    def axes_of(self, region: Region, is_large: Callable[[Var], bool]) -> list[Axis]:
        """The axes along which no large value is needed whole, and no weight is cut."""
        eqns, edges = [node.eqn for node in region.nodes], set(region.reads)
        large = [x for node in region.nodes for x in node.writes if is_large(x)]
        found: list[Axis] = []
        seen: set[tuple[Var, Cut]] = set()
        for var in large or region.writes:
            for dim, size in enumerate(shape_of(var)):
                # A tile has some of each device's entries.
                devices = self._axes.size(self._program.facts[var].axes_of(dim))
                cut = Cut(dim, 1 if size % devices else devices)
                if size // cut.outer < 2 or (var, cut) in seen:
                    continue
                axis = self._program.slicer.follow(
                    eqns, [(var, cut)], size // cut.outer, edges.__contains__
                )
                seen.update(x for pair in axis.factors.items() for x in cuts_in(*pair))
                stages = Stages(eqns, axis)
                is_cut = all(self._program.producer[x].eqn in axis.factors for x in large)
                is_cut &= not any(map(is_large, stages.leaving(region.writes)))
                if (
                    axis.factors
                    and is_cut
                    and self._allows(axis, stages.loops(region.writes).values())
                ):
                    found.append(axis)
        return found

    def _allows(self, axis: Axis, loops: Collection[tuple[list[JaxprEqn], list[Var]]]) -> bool:
        # A backward rule need not be linear, so it must see its whole cotangent at once.
        rules = [eqn for body, _ in loops for eqn in body if has_backward_rule(eqn)]
        if len(loops) > _MOST_LOOPS or len(rules) > len(set(rules)):
            return False
        for eqn, factor in axis.factors.items():
            if any(self._program.facts[x].weights for x, _ in cuts_in(eqn, factor)):
                return False
            # Equal maxima share their gradient evenly, and a maximum of maxima would not.
            is_extreme = factor.reduces and eqn.primitive in (lax.reduce_max_p, lax.reduce_min_p)
            if is_extreme and self._program.is_active(eqn.outvars[0]):
                return False
        return True

    def _producer(self, var: Var) -> Node | None:
        node = self._program.producer.get(var)
        return node if node in self._position else None

    def _size(self, var: Var) -> int:
        return 0 if self._program.facts[var].weights else elements(var)

    def _largest(self, node: Node) -> int:
        inner = (self._largest(x) for s in node.scopes if not node.is_open for x in s.nodes)
        return max([*map(self._size, (*node.reads, *node.writes)), *inner], default=0)


def in_units(nodes: Sequence[Node], regions: Sequence[Region]) -> list[Unit]:
    """Orders the regions and the remaining nodes. A region that would have to wait is dissolved."""
    units: list[Unit] = list(nodes)
    for region in regions:
        members = set(region.nodes)
        positions = [i for i, unit in enumerate(units) if unit in members]
        first, last = positions[0], positions[-1] + 1
        before, after, pending = [], [], set(region.writes)
        for unit in units[first:last]:
            if unit not in members and pending.isdisjoint(unit.reads):
                before.append(unit)
            elif unit not in members:
                after.append(unit)
                pending.update(unit.writes)
        if pending.isdisjoint(region.reads):
            units[first:last] = [*before, region, *after]
    return units
