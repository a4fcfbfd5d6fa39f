"""Estimates a program's temporaries and FLOPs under a choice, with nothing traced or compiled."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from zero_jax._jaxpr.interpret import shape_of
from zero_jax._jaxpr.primitives import operation_of
from zero_jax._jaxpr.rewrite import variables
from zero_jax._jaxpr.slicing import Slice, cuts_in
from zero_jax._jaxpr.subjaxprs import Construct, PortKind, bodies, construct_of
from zero_jax._passes.activations.liveness import (
    Buffers,
    Cost,
    Peak,
    Role,
    added,
    all_saved,
    combined,
    peak_of,
    recomputation,
)
from zero_jax._passes.activations.operations import MATMULS, Operations
from zero_jax._passes.activations.outline import Block, Outline, nodes_of
from zero_jax._passes.activations.program import Node, Scope
from zero_jax._passes.activations.regions import Region, Unit
from zero_jax._passes.activations.tiles import Stages
from zero_jax._passes.policy import MATRICES_IN_A_LAYER


class Tiling:
    """The loops over a region's tiles, outermost first."""

    def __init__(self, *loops: Slice):
        self.loops = loops


class Choice(NamedTuple):
    """What to do to a program. The default is nothing.

    Attributes:
      tilings: For each region that runs in tiles.
      span: How many layers each checkpoint has, or 0 for no checkpoints.
      saved: What those save, beside their inputs.
      offloads: Whether the inputs of checkpoints, the user's too, wait in host memory.
    """

    tilings: Mapping[Region, Tiling] = {}
    span: int = 0
    saved: frozenset[Var] = frozenset()
    offloads: bool = False


class Estimate(NamedTuple):
    peak: Peak
    total: Cost


class Costs:
    """The cost model of one program."""

    def __init__(self, outline: Outline):
        self.outline, self.operations, self.program = outline, outline.operations, outline.program
        self.tiled = functools.cache(self._tiled)
        self._insides: dict[object, tuple[list[Cost], Buffers]] = {}
        self._checkpoints: dict[object, Cost] = {}

    def of(self, choice: Choice) -> Estimate:
        root, weights = self.program.root, self.operations.context.weights
        steps = self._steps(self.outline.parts(root, choice.span), choice, False)
        gradients = {i: weight.gradient for i, weight in weights.items()}
        # An update needs all gradients at once, and an empty first step is where they all are.
        everything = Cost({}, {}, {}, {}, weights=frozenset(weights))
        return Estimate(
            peak_of([everything, *steps], variables(root.results), gradients), combined(steps)
        )

    def boundary(self, reads: Sequence[Var]) -> list[Var]:
        """The inputs of a checkpoint that come from the layer before, and can be offloaded."""
        depth = max((self.program.depth[x] for x in reads), default=0)
        return [
            x
            for x, size in self.operations.cotangents(list(reads)).items()
            if size and self.program.depth[x] == depth and len(shape_of(x)) > 1
        ]

    def holds_weights(self, units: Sequence[Unit]) -> bool:
        """Whether a checkpoint is one layer, which keeps its weights from recomputation on."""
        nodes = [node for node in nodes_of(units) if not node.is_copy]
        readers = [node for node in nodes if any(map(self.operations.is_weight, node.reads))]
        matmuls = sum(operation_of(node.eqn) in MATMULS for node in readers)
        return matmuls <= MATRICES_IN_A_LAYER and not any(node.is_open for node in readers)

    def inside(self, units: Sequence[Unit], choice: Choice) -> list[Cost]:
        return self._steps(units, choice, False)

    def _steps(self, parts: Sequence[Unit | Block], choice: Choice, is_stacked: bool) -> list[Cost]:
        steps = []
        for part in parts:
            if isinstance(part, Block):
                steps.append(self._checkpoint(part, part.units, part.writes, choice.saved, choice))
            elif isinstance(part, Node):
                steps.append(self._node(part, choice, is_stacked))
            elif part in choice.tilings:
                steps += self.tiled(part, choice.tilings[part])
            else:
                steps += [self._node(node, choice, is_stacked) for node in part.nodes]
        return steps

    def _node(
        self, node: Node, choice: Choice, is_stacked: bool, operations: Operations | None = None
    ) -> Cost:
        operations, construct = operations or self.operations, construct_of(node.eqn)
        if not node.scopes or node.is_fusible:
            return operations.cost(node, is_stacked)
        edges = {
            "reads": operations.cotangents(node.reads),
            "writes": operations.values(node.writes),
        }
        differentiated = any(map(operations.has_cotangent, node.writes))
        if construct is Construct.REMAT and node.is_open:
            (scope,) = node.scopes
            results = variables(scope.results)
            return self._checkpoint(
                node, self.outline.units(scope), results, self.outline.by_policy, choice
            )._replace(**edges)
        if construct is Construct.SCAN:
            return self._scan(node, choice)._replace(**edges, reruns=differentiated)
        branches = [self._body(node, x, choice, is_stacked, operations) for x in node.scopes]
        fullest = max((peak for _, peak in branches), key=lambda x: x.bytes).buffers
        total = combined([step for steps, _ in branches for step in steps], 1 / len(branches))
        if node.is_open:
            saved = all_saved(step for steps, _ in branches for step in steps)
            scratch = {key: n for key, n in fullest.items() if key not in saved}
            return total._replace(saved=saved, scratch=scratch, **edges, reruns=differentiated)
        own = operations.cost(node, is_stacked)
        share = min((operations.scale.get(x, 1) for x in node.writes), default=1)
        scratch = added(own.scratch, {key: int(n * share) for key, n in fullest.items()})
        return own._replace(
            scratch=scratch, flops=share * total.flops, backward=share * total.backward
        )

    def _body(
        self,
        node: Node,
        scope: Scope,
        choice: Choice,
        is_stacked: bool,
        operations: Operations | None = None,
    ) -> tuple[list[Cost], Peak]:
        parts = self.outline.parts(scope, choice.span) if node.is_open else scope.nodes
        steps = self._steps(parts, choice, is_stacked)
        if construct_of(node.eqn) in (Construct.CUSTOM_VJP, Construct.WHILE):
            steps = [step._replace(saved={}) for step in steps]  # JAX does not differentiate it.
        return steps, peak_of(steps, variables(scope.results))

    def _scan(self, node: Node, choice: Choice) -> Cost:
        (scope,), length, size = node.scopes, node.eqn.params["length"], self.operations.size
        steps, peak = self._body(node, scope, choice, True)
        ports = list(zip(scope.inputs, bodies(node.eqn)[0].inputs, strict=True))
        stacks = {x: node.eqn.invars[at.position] for x, at in ports if at.role is PortKind.SLICED}
        depth = max((self.program.depth[x] for x in scope.inputs if x), default=0)
        saved: Buffers = {}
        for (var, role), n in all_saved(steps).items():
            if var in stacks:
                saved |= self.operations.kept(variables([stacks[var]]))
            elif var in scope.captured or self.program.depth[var] < depth:
                saved[var, role] = n
            else:
                saved[var, Role.STACKED] = saved.get((var, Role.STACKED), 0) + n * length
        scratch = {key: n for key, n in peak.buffers.items() if key not in saved}
        sums = {(x, Role.COPY): n for x, n in self.operations.cotangents(scope.captured).items()}
        carry = {(x, Role.COPY): size(x) for x, at in ports if x and at.role is PortKind.CARRY}
        held = self.operations.gathers(scope.captured)
        weights = self.operations.weights_in(node.reads)
        return combined(
            steps, length, saved=saved, scratch=added(scratch, sums, carry, held), weights=weights
        )

    def _checkpoint(
        self,
        owner: Block | Node,
        units: Sequence[Unit],
        results: list[Var],
        kept: Collection[Var],
        choice: Choice,
    ) -> Cost:
        has_loops = any(isinstance(x, Node) and x.is_open for x in units)
        tilings = tuple(choice.tilings.get(x) for x in units if isinstance(x, Region))
        # What a loop costs depends on more of the choice.
        key = object() if has_loops else (owner, tilings)
        if key not in self._insides:
            steps = self.inside(units, choice)
            self._insides[key] = steps, peak_of(steps, results).buffers
        steps, peak = self._insides[key]
        kept = frozenset(x for step in steps for x in step.writes if x in kept)
        if (key, kept, choice.offloads) not in self._checkpoints:
            cost = self._recomputed(owner, units, steps, peak, kept, choice.offloads)
            self._checkpoints[key, kept, choice.offloads] = cost._replace(
                writes=self.operations.values(results)
            )
        return self._checkpoints[key, kept, choice.offloads]

    def _recomputed(
        self,
        owner: Block | Node,
        units: Sequence[Unit],
        steps: list[Cost],
        peak: Buffers,
        kept: Collection[Var],
        offloads: bool,
    ) -> Cost:
        operations = self.operations
        stay, again = recomputation(steps, kept)
        saved, reads = operations.kept(stay), operations.cotangents(owner.reads)
        # The caller counts the cotangents of the inputs.
        scratch = {
            (x, role): n
            for (x, role), n in peak.items()
            if (x, role) not in saved and not (x in reads and role is Role.LIVE)
        }
        if self.holds_weights(units):
            weights = [x for step in again if not step.is_fusible for x in step.reads]
            held = operations.gathers(weights).items()
            scratch = {key: n for key, n in held if key[1] is Role.GATHERED} | scratch
        total = combined(
            steps, saved=saved, reads=reads, scratch=scratch, needs=owner.reads, reruns=bool(kept)
        )
        host = 0
        for var in self.boundary(owner.reads) if offloads else ():
            host += (size := saved.pop((var, Role.SAVED), 0))
            scratch[var, Role.COPY] = 2 * size  # The next layer's is on its way.
        return total._replace(
            recomputed=total.recomputed + sum(x.flops for x in again), host=total.host + host
        )

    def _tiled(self, region: Region, tiling: Tiling) -> list[Cost]:
        eqns = [node.eqn for node in region.nodes]
        return self._loops(eqns, region.writes, tiling.loops, self.operations)

    def _loops(
        self,
        eqns: list[JaxprEqn],
        wanted: list[Var],
        loops: Sequence[Slice],
        operations: Operations,
    ) -> list[Cost]:
        def plain(eqn: JaxprEqn) -> Cost:
            return self._node(self.program.producer[eqn.outvars[0]], Choice(), False, operations)

        if not loops:
            return list(map(plain, eqns))
        stages, steps = Stages(eqns, loops[0].axis), []
        found = stages.loops(wanted)
        for stage in range(max(stages.of.values()) + 1):
            steps += [
                plain(x) for x in eqns if stages.of[x] == stage and x not in loops[0].axis.factors
            ]
            if stage in found:
                steps.append(self._loop(stages, *found[stage], loops, operations))
        return steps

    def _loop(
        self,
        stages: Stages,
        body: list[JaxprEqn],
        results: list[Var],
        loops: Sequence[Slice],
        operations: Operations,
    ) -> Cost:
        (length, factors), size = loops[0]
        count, scale = -(-length // size), dict(operations.scale)
        for var in {var for eqn in body for var, _ in cuts_in(eqn, factors[eqn])}:
            scale[var] = scale.get(var, 1) * size / length
        steps = self._loops(
            body, results, loops[1:], Operations(self.program, operations.context, scale)
        )
        uses = {
            (x, factors[eqn].operands[i]): None
            for eqn in body
            for i, x in enumerate(eqn.invars)
            if isinstance(x, Var) and not stages.stays((eqn, i))
        }
        reads = list(dict.fromkeys(x for x, _ in uses))
        scratch = {
            k: n
            for k, n in peak_of(steps, results).buffers.items()
            if not operations.is_weight(k[0])
        }
        copies: Buffers = {}
        for var, cut in [*uses, *((x, stages.cut_of(x)) for x in results)]:
            if operations.is_weight(var):
                continue
            if cut:  # Tiles are stacked along a new first dimension, and so are their cotangents.
                copies[var, Role.COPY] = operations.size(var)
            elif var in results:
                copies[var, Role.STACKED] = count * operations.size(var)
            elif operations.has_cotangent(var):
                copies[var, Role.GRADIENT] = max(4 * operations.count(var), operations.size(var))
        total, differentiated = combined(steps, count), any(map(operations.has_cotangent, results))
        again = sum(step.flops for step in recomputation(steps, ())[1])
        return total._replace(
            reads=operations.cotangents(reads),
            writes=operations.values(results),
            saved=operations.kept(reads) if differentiated else {},
            needs=reads if differentiated else (),
            scratch=added(scratch, copies, operations.gathers(reads)),
            recomputed=total.recomputed + count * again,
        )
