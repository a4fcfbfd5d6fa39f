"""What a region's tiles save and cost. It takes the steps that `Tiler` does."""

from collections.abc import Callable, Collection, Sequence

from jax import lax
from jax.extend.core import JaxprEqn, Var

from zero_jax._jaxpr.rewrite import variables
from zero_jax._jaxpr.slicing import Axis, Slice, cuts_in
from zero_jax._passes.activations.facts import elements, is_floating
from zero_jax._passes.activations.liveness import (
    Buffers,
    Cost,
    Role,
    added,
    combined,
    peak_of,
    recomputation,
)
from zero_jax._passes.activations.operations import Operations
from zero_jax._passes.activations.regions import Region
from zero_jax._passes.activations.relay import Relay
from zero_jax._passes.activations.tiles import Stages

EquationCost = Callable[[JaxprEqn, Operations], Cost]

_SHORTEST_ROW = 32  # Whose maximum is worth saving.


def saved_maxima(eqns: list[JaxprEqn], loops: Sequence[Slice], operations: Operations) -> list[Var]:
    """The shifts of softmaxes, which tiles save as a fused kernel does, to spare a pass.

    A loop that reads a weight saves nothing, since it runs under a checkpoint of its own.
    """
    reads = [x for eqn in eqns for x in variables(eqn.invars)]
    if any(map(operations.is_weight, reads)) or not any(map(operations.has_cotangent, reads)):
        return []
    return [
        eqn.outvars[0]
        for eqn in eqns
        if eqn.primitive is lax.reduce_max_p and not operations.has_cotangent(eqn.outvars[0])
        if all(eqn in x.axis.factors and any(x.axis.factors[eqn].results) for x in loops)
        if elements(eqn.invars[0]) >= _SHORTEST_ROW * elements(eqn.outvars[0])
    ]


def relay_of(region: Region, axis: Axis, operations: Operations) -> Relay | None:
    """How a region's one loop can give its results in the backward pass, if it can."""
    stages = Stages([node.eqn for node in region.nodes], axis)
    (body, results), *others = stages.loops(region.writes).values()
    idle = frozenset(x for x in results if not operations.has_cotangent(x))
    if others or idle == set(results) or not all(map(is_floating, results)):
        return None
    # The backward pass starts without the results, so all that follows must be linear in them.
    made, own = set(results), set(body)
    for node in operations.program.root.nodes:
        if node.eqn not in own and not made.isdisjoint(node.reads):
            made.update(node.writes)
            cost = operations.cost(node, False)
            if cost.reruns or node.is_open or node.is_pinned or not made.isdisjoint(cost.needs):
                return None
    for eqn, i in stages.entering(body):
        (var,) = variables([eqn.invars[i]])
        if axis.factors[eqn].operands[i] and operations.has_cotangent(var):
            return Relay((eqn, i), idle)
    return None


def tiled_steps(
    eqns: list[JaxprEqn],
    wanted: list[Var],
    loops: Sequence[Slice],
    operations: Operations,
    cost_of: EquationCost,
    maxima: Collection[Var],
) -> list[Cost]:
    """A step for each loop, and for each equation that is in none. Tiles save the `maxima`."""
    if not loops:
        return [cost_of(eqn, operations) for eqn in eqns]
    stages, steps = Stages(eqns, loops[0].axis), []
    bodies = stages.loops(wanted)
    for stage, outside in enumerate(stages.outside()):
        steps += [cost_of(eqn, operations) for eqn in outside]
        if stage in bodies:
            steps.append(_loop(stages, *bodies[stage], loops, operations, cost_of, maxima))
    return steps


def _loop(
    stages: Stages,
    body: list[JaxprEqn],
    results: list[Var],
    loops: Sequence[Slice],
    operations: Operations,
    cost_of: EquationCost,
    maxima: Collection[Var],
) -> Cost:
    (length, factors), size = loops[0]
    count, cut = -(-length // size), {var for eqn in body for var, _ in cuts_in(eqn, factors[eqn])}
    steps = tiled_steps(
        body, results, loops[1:], operations.scaled(cut, size / length), cost_of, maxima
    )
    edges = [(eqn.invars[i], factors[eqn].operands[i]) for eqn, i in stages.entering(body)]
    reads: list[Var] = list(dict.fromkeys(x for x, _ in edges))  # type: ignore[misc]
    copies: Buffers = {}
    for var, at in [*edges, *((x, stages.cut_of(x)) for x in results)]:
        assert isinstance(var, Var)
        if operations.is_weight(var):
            continue
        if at:  # Tiles are stacked along a new first dimension, and so are their cotangents.
            copies[var, Role.COPY] = operations.size(var)
        elif var in results:
            copies[var, Role.STACKED] = count * operations.size(var)
        elif operations.has_cotangent(var):
            copies[var, Role.GRADIENT] = max(4 * operations.count(var), operations.size(var))
    tile = {
        key: n
        for key, n in peak_of(steps, results).buffers.items()
        if not operations.is_weight(key[0])
    }
    own = [x for eqn in body for x in eqn.outvars if x in maxima]
    needs = (reads + own) * any(map(operations.has_cotangent, results))
    total = combined(steps, count)
    return total._replace(
        reads=operations.cotangents(reads),
        writes=operations.values(results + own),
        saved=operations.kept(needs),
        needs=needs,
        scratch=added(tile, copies, operations.gathers(reads)),
        recomputed=total.recomputed + count * sum(x.flops for x in recomputation(steps, own)[1]),
    )
