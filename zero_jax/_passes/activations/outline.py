"""Where a program can be cut: its regions to tile, and its blocks to recompute."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from jax.ad_checkpoint import Recompute
from jax.extend.core import Var

from zero_jax._jaxpr.primitives import MATMULS, operation_of
from zero_jax._jaxpr.rewrite import types_of, variables
from zero_jax._jaxpr.subjaxprs import Construct, construct_of, params_of
from zero_jax._passes.activations.operations import Operations
from zero_jax._passes.activations.program import Node, Scope
from zero_jax._passes.activations.regions import Finder, Region, Unit, in_units


@dataclasses.dataclass(eq=False)
class Block:
    """Consecutive units under one checkpoint."""

    units: Sequence[Unit]
    writes: list[Var]

    @functools.cached_property
    def reads(self) -> list[Var]:
        own = {x for unit in self.units for x in unit.writes}
        return list(dict.fromkeys(x for unit in self.units for x in unit.reads if x not in own))


class Outline:
    """The units of each scope. No region has more than `depth` matmuls in it.

    Attributes:
      regions: All that can be tiled.
      by_policy: What the user's own checkpoint policies save.
      longest: The most layers that one block could span.
      last: The units at the end, which are never in a block.
    """

    def __init__(self, operations: Operations, depth: float = math.inf):
        self._depth = depth
        self.operations, self.program = operations, operations.program
        self.regions: list[Region] = []
        self.by_policy: set[Var] = set()
        self.longest = 0
        self._units: dict[Scope, list[Unit]] = {}
        self._runs: dict[Scope, list[Unit | list[list[Unit]]]] = {}
        self.parts = functools.cache(self._parts)
        self._add(self.program.root, may_checkpoint=True, is_free=True, policy=None)
        ends = (run[-1] for run in self._runs[self.program.root][-1:] if isinstance(run, list))
        self.last = set(next(ends, ()))

    def _parts(self, scope: Scope, span: int) -> Sequence[Unit | Block]:
        """A scope's units, with every `span` layers as a block if that is not 0."""
        if not span or scope not in self._runs:
            return self.units(scope)
        groups: list[Any] = []
        for run in self._runs[scope]:
            if isinstance(run, list):
                groups += ([*itertools.chain(*run[i : i + span])] for i in range(0, len(run), span))
            else:
                groups.append(run)
        if scope is self.program.root and groups and isinstance(groups[-1], list):
            groups[-1:] = self._apart_from_loss(groups[-1])
        parts: list[Unit | Block] = []
        needed = set(variables(scope.results))
        for group in reversed(groups):
            units = group if isinstance(group, list) else [group]
            writes = [x for unit in units for x in unit.writes]
            is_last = scope is self.program.root and not parts  # Its backward pass comes next.
            if units is group and not is_last and any(map(self.operations.has_cotangent, writes)):
                parts.append(Block(units, [x for x in writes if x in needed]))
            else:
                parts += units[::-1]
            needed.update(x for unit in units for x in unit.reads)
        return parts[::-1]

    def _apart_from_loss(self, last: list[Unit]) -> list[list[Unit]]:
        """The last block is not recomputed, but a norm before it would be stored in float32."""
        at = next((i for i, unit in enumerate(last) if _is_heavy(unit)), 0)
        is_stored = not self.operations.context.axes.backend.fuses_again
        return [last[:at], last[at:]] if is_stored and isinstance(last[at], Region) else [last]

    def _add(self, scope: Scope, may_checkpoint: bool, is_free: bool, policy: Any) -> None:
        """`is_free` says that no block is around the scope, so its loops may have their own."""
        if policy is not None:
            self.by_policy.update(x for n in scope.nodes if _saves(policy, n) for x in n.writes)
        regions = [
            region
            for region in Finder(self.program, scope, self.operations.context.axes).to_tile(
                self._depth
            )
            if all(
                x in region.writes or x not in self.by_policy
                for n in region.nodes
                for x in n.writes
            )
        ]
        self._units[scope] = units = in_units(scope.nodes, regions)
        self.regions += [unit for unit in units if isinstance(unit, Region)]
        alone = {node for node in scope.nodes if self._stands_alone(node, scope)}
        for node in scope.nodes:
            is_remat, frees = construct_of(node.eqn) is Construct.REMAT, is_free and node in alone
            for inner in node.scopes:
                if node.is_open:
                    own = params_of(node.eqn)["policy"] if is_remat else policy
                    self._add(inner, frees and not is_remat and own is None, frees, own)
        if may_checkpoint:
            self._runs[scope] = []
            for is_alone, group in itertools.groupby(units, alone.__contains__):
                run = list(group)
                layers = [] if is_alone else self._layers(run, scope)
                self._runs[scope] += run if is_alone else [layers]
                self.longest = max(self.longest, len(layers))

    def units(self, scope: Scope) -> Sequence[Unit]:
        return self._units.get(scope, scope.nodes)

    def _stands_alone(self, node: Node, scope: Scope) -> bool:
        """Whether a checkpoint around it would be wrong, or recompute a whole stack at once."""
        construct = construct_of(node.eqn)
        if node.is_pinned or (node.is_open and construct is Construct.REMAT):
            return True
        if node.is_open and construct is Construct.SCAN:
            loops = [x for x in scope.nodes if construct_of(x.eqn) is Construct.SCAN]
            stacked = variables(x for x in node.scopes[0].inputs if x)
            if any(map(self.operations.is_weight, stacked)) or (
                scope is self.program.root and len(loops) == 1
            ):
                return True
        return any(self._stands_alone(x, inner) for inner in node.scopes for x in inner.nodes)

    def _layers(self, run: list[Unit], scope: Scope) -> list[list[Unit]]:
        """Cuts between matmuls, where less is alive than between those before and after."""
        last = {x: i for i, unit in enumerate(run) for x in unit.reads}
        own = set(run)
        outside = [x for unit in self._units[scope] if unit not in own for x in unit.reads]
        last |= dict.fromkeys([*outside, *variables(scope.results)], len(run))
        change = [0] * (len(run) + 1)
        defined = {x: i for i, unit in enumerate(run) for x in unit.writes}
        within_bands: set[int] = set()
        for var, end in last.items():
            if not self.operations.is_weight(var):
                change[defined.get(var, 0)] += self.operations.size(var)
                change[end] -= self.operations.size(var)
            if var in defined and self.program.producer[var].is_banded:
                within_bands.update(range(defined[var], end))
        # After a copy comes its reader.
        alive = [
            math.inf if x.is_copy else n
            for x, n in zip(run, itertools.accumulate(change), strict=False)
        ]
        heavy = [i for i, unit in enumerate(run) if _is_heavy(unit)]
        gaps = [min(range(a, b), key=alive.__getitem__) for a, b in itertools.pairwise(heavy)]
        gaps = [i for i in gaps if i not in within_bands]
        levels = [math.inf, *(alive[i] for i in gaps), math.inf]
        cuts = [at + 1 for i, at in enumerate(gaps) if levels[i] >= levels[i + 1] <= levels[i + 2]]
        return [run[a:b] for a, b in itertools.pairwise([0, *cuts, len(run)])]


def nodes_of(units: Sequence[Unit]) -> Iterator[Node]:
    for unit in units:
        yield from unit.nodes if isinstance(unit, Region) else [unit]


def _is_heavy(unit: Unit) -> bool:
    if isinstance(unit, Region):
        return True
    is_matmul = operation_of(unit.eqn) in MATMULS and not unit.is_copy
    return is_matmul or (bool(unit.scopes) and not unit.is_fusible)


def _saves(policy: Any, node: Node) -> bool:
    eqn = node.eqn
    if node.scopes or node.is_copy:
        return False
    primitive = operation_of(eqn)
    primitive = eqn.primitive if isinstance(primitive, str) else primitive
    verdict = policy(primitive, *types_of(eqn.invars), **params_of(eqn))
    return verdict is not Recompute and verdict is not False
