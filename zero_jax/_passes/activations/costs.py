"""Estimates a program's temporaries and FLOPs under a choice, with nothing traced or compiled."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from zero_jax._jaxpr.interpret import shape_of
from zero_jax._jaxpr.primitives import MATMULS, operation_of
from zero_jax._jaxpr.rewrite import variables
from zero_jax._jaxpr.slicing import Slice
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
from zero_jax._passes.activations.operations import Operations
from zero_jax._passes.activations.outline import Block, Outline, nodes_of
from zero_jax._passes.activations.program import Node, Scope
from zero_jax._passes.activations.regions import Region, Unit
from zero_jax._passes.activations.relay import Relay
from zero_jax._passes.activations.tile_costs import relay_of, saved_maxima, tiled_steps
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
      nested: For each `scan` that runs in checkpointed groups, the iterations in each.
    """

    tilings: Mapping[Region, Tiling] = {}
    span: int = 0
    saved: frozenset[Var] = frozenset()
    offloads: bool = False
    nested: Mapping[Node, int] = {}


class Estimate(NamedTuple):
    peak: Peak
    total: Cost


class Costs:
    """The cost model of one program."""

    def __init__(self, outline: Outline):
        self.outline, self.operations, self.program = outline, outline.operations, outline.program
        self.tiled, self.relay = functools.cache(self._tiled), functools.cache(self._relay)
        self._insides: dict[object, tuple[list[Cost], Buffers]] = {}
        self._checkpoints: dict[object, Cost] = {}
        self._may_offload = set(_offloading_nodes(self.program.root))

    def of(self, choice: Choice, with_gradients: bool = True) -> Estimate:
        root, weights = self.program.root, self.operations.context.weights
        steps = self.steps(self.outline.parts(root, choice.span), choice)
        gradients = {i: weight.gradient * with_gradients for i, weight in weights.items()}
        # An update needs all gradients at once, and an empty first step is where they all are.
        everything = Cost({}, {}, {}, {}, weights=frozenset(weights))
        if steps and not self.operations.context.axes.backend.schedules_by_barriers:
            # Whatever needs no cotangent may then start at once: the zeros of each gradient, a
            # gather, and a recomputation.
            early = [_early(x) for x in steps]
            i = max(range(len(steps)), key=lambda i: sum(early[i].values()))
            rest = {key: n for key, n in steps[i].scratch.items() if key not in early[i]}
            steps[i] = steps[i]._replace(scratch=rest)
            steps.append(everything._replace(is_fusible=True))
            everything = everything._replace(saved=early[i])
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

    def offloaded(self, checkpoint: Block | Node) -> list[Var]:
        """What a checkpoint sends to the host, under a choice that offloads."""
        node = next(nodes_of(checkpoint.units)) if isinstance(checkpoint, Block) else checkpoint
        return self.boundary(checkpoint.reads) if node in self._may_offload else []

    def holds_weights(self, units: Sequence[Unit]) -> bool:
        """Whether a checkpoint is one layer, which keeps its weights from recomputation on."""
        nodes = [node for node in nodes_of(units) if not node.is_copy]
        readers = [node for node in nodes if any(map(self.operations.is_weight, node.reads))]
        matmuls = sum(operation_of(node.eqn) in MATMULS for node in readers)
        return matmuls <= MATRICES_IN_A_LAYER and not any(node.is_open for node in readers)

    def steps(
        self, parts: Sequence[Unit | Block], choice: Choice, is_stacked: bool = False
    ) -> list[Cost]:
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

    def _node(self, node: Node, choice: Choice, is_stacked: bool) -> Cost:
        construct, operations = construct_of(node.eqn), self.operations
        if construct is Construct.SCAN:
            cost = self._scan(node, choice)
        elif not node.is_open:
            return self._closed(node, is_stacked, operations)
        elif construct is Construct.REMAT:
            units, results = self.outline.units(node.scopes[0]), variables(node.scopes[0].results)
            cost = self._checkpoint(node, units, results, self.outline.by_policy, choice)
        else:
            cost = self._branches(node, choice, is_stacked)
        reruns = construct is not Construct.REMAT and any(
            map(operations.has_cotangent, node.writes)
        )
        reads, writes = operations.cotangents(node.reads), operations.values(node.writes)
        return cost._replace(reads=reads, writes=writes, reruns=reruns or cost.reruns)

    def _closed(self, node: Node, is_stacked: bool, operations: Operations) -> Cost:
        """An equation that runs as it is, with whatever its body takes."""
        own = operations.cost(node, is_stacked)
        if not node.scopes or node.is_fusible:
            return own
        inner = self._branches(node, Choice(), is_stacked)
        share = min((operations.scale.get(x, 1) for x in node.writes), default=1)
        # JAX does not differentiate these bodies.
        is_opaque = construct_of(node.eqn) in (Construct.CUSTOM_VJP, Construct.WHILE)
        held = inner.scratch if is_opaque else inner.scratch | inner.saved
        scratch = added(own.scratch, {key: int(n * share) for key, n in held.items()})
        return own._replace(
            scratch=scratch, flops=share * inner.flops, backward=share * inner.backward
        )

    def _branches(self, node: Node, choice: Choice, is_stacked: bool) -> Cost:
        """JAX saves for all branches of a `cond`, and runs one."""
        found = [self._body(scope, choice, is_stacked) for scope in node.scopes]
        steps = [step for own, _ in found for step in own]
        saved, fullest = all_saved(steps), max((peak for _, peak in found), key=lambda x: x.bytes)
        scratch = {key: n for key, n in fullest.buffers.items() if key not in saved}
        return combined(steps, 1 / len(found))._replace(saved=saved, scratch=scratch)

    def _body(self, scope: Scope, choice: Choice, is_stacked: bool) -> tuple[list[Cost], Peak]:
        steps = self.steps(self.outline.parts(scope, choice.span), choice, is_stacked)
        return steps, peak_of(steps, variables(scope.results))

    def _scan(self, node: Node, choice: Choice) -> Cost:
        (scope,), length, size = node.scopes, node.eqn.params["length"], self.operations.size
        steps, peak = self._body(scope, choice, True)
        ports = list(zip(scope.inputs, bodies(node.eqn)[0].inputs, strict=True))
        stacks = {x: node.eqn.invars[at.position] for x, at in ports if at.role is PortKind.SLICED}
        depth = max((self.program.depth[x] for x in scope.inputs if x), default=0)
        saved: Buffers = {}
        stacked: Buffers = {}  # By one iteration.
        for (var, role), n in all_saved(steps).items():
            if var in stacks:
                saved |= self.operations.kept(variables([stacks[var]]))
            elif var in scope.captured or self.program.depth[var] < depth:
                saved[var, role] = n
            else:
                stacked[var, Role.STACKED] = stacked.get((var, Role.STACKED), 0) + n
        scratch = {key: n for key, n in peak.buffers.items() if key not in saved}
        sums = {(x, Role.COPY): n for x, n in self.operations.cotangents(scope.captured).items()}
        carry = {(x, Role.COPY): size(x) for x, at in ports if x and at.role is PortKind.CARRY}
        held = self.operations.gathers(self.operations.held_by(node, scope.captured))
        weights = self.operations.weights_in(node.reads)
        total, group = combined(steps, length), choice.nested.get(node, 0)
        scratch = added(scratch, sums, carry, held, {key: n * group for key, n in stacked.items()})
        if group:
            saved |= {(x, Role.STACKED): n * (length // group) for (x, _), n in carry.items()}
            total = total._replace(recomputed=total.recomputed + total.flops)
        else:
            saved |= {key: n * length for key, n in stacked.items()}
        return total._replace(saved=saved, scratch=scratch, weights=weights)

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
            steps = self.steps(units, choice)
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
        total = combined(steps)._replace(
            saved=saved,
            reads=reads,
            scratch=scratch,
            needs=owner.reads,
            reruns=bool(kept),
            starts_early=True,
        )
        host = 0
        for var in self.offloaded(owner) if offloads else ():
            host += (size := saved.pop((var, Role.SAVED), 0))
            scratch[var, Role.COPY] = 2 * size  # The next layer's is on its way.
        return total._replace(
            recomputed=total.recomputed + sum(x.flops for x in again), host=total.host + host
        )

    def _tiled(self, region: Region, tiling: Tiling) -> list[Cost]:
        nodes = {node.eqn: node for node in region.nodes}

        def cost_of(eqn: JaxprEqn, operations: Operations) -> Cost:
            return self._closed(nodes[eqn], False, operations)

        eqns, loops = list(nodes), tiling.loops
        maxima = saved_maxima(eqns, loops, self.operations)
        steps = tiled_steps(eqns, region.writes, loops, self.operations, cost_of, maxima)
        if self.relay(region, tiling):  # Its forward pass runs only within its backward pass.
            return [x._replace(recomputed=0) for x in steps]
        return steps

    def _relay(self, region: Region, tiling: Tiling) -> Relay | None:
        is_last = region in self.outline.last and len(tiling.loops) == 1
        return relay_of(region, tiling.loops[0].axis, self.operations) if is_last else None


def _offloading_nodes(scope: Scope, is_in_loop: bool = False) -> Iterator[Node]:
    """XLA can neither return host arrays from a branch, nor stack an inner loop's stacks there."""
    for node in scope.nodes:
        yield node
        construct = construct_of(node.eqn)
        is_loop = construct is Construct.SCAN
        if construct is not Construct.COND and not (is_loop and is_in_loop):
            for inner in node.scopes:
                yield from _offloading_nodes(inner, is_in_loop or is_loop)


def _early(step: Cost) -> Buffers:
    return {
        key: n for key, n in step.scratch.items() if step.starts_early or key[1] is Role.GATHERED
    }
