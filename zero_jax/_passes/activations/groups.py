"""Grouped-query attention without copies: the heads that share a key become rows of one matmul.

Models often `jnp.repeat` their keys and values to the number of query heads. XLA stores those
copies, and sums their gradients in a pass of its own.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from zero_jax._core.mesh import Axes
from zero_jax._jaxpr.factors import Cut, Factor
from zero_jax._jaxpr.interpret import settings, shape_of, source_of
from zero_jax._jaxpr.rewrite import Atom
from zero_jax._jaxpr.slicing import Axis, Slice
from zero_jax._passes.activations.emit import Env, Replay, read
from zero_jax._passes.activations.program import Node, Program, Scope
from zero_jax._passes.activations.tiles import regrouped

_MOST_EQUATIONS = 32  # From the repetition to the matmul.


class Repeat(NamedTuple):
    """An operand of a matmul whose entries come in equal runs along a batch dimension.

    Attributes:
      operand: Its position.
      batch: The position of that dimension among the batch dimensions.
      axis: The index within a run, in each equation from the repetition on, in order.
    """

    operand: int
    batch: int
    axis: Axis


class Grouped(Replay):
    """Runs a program with each repeated operand of a matmul read only once."""

    def __init__(self, program: Program, axes: Axes):
        super().__init__(program)
        self._axes = axes
        self.plans = {
            node: repeat
            for scope, _ in program.root.runs()
            for own in [set(scope.nodes)]
            for node in scope.nodes
            if (repeat := self._repeat(node.eqn, own))
        }

    def parts(self, scope: Scope) -> Sequence[Node]:
        return scope.nodes

    def part(self, part: Node, env: Env) -> list[Any]:
        if part not in self.plans:
            return super().part(part, env)
        eqn, repeat = part.eqn, self.plans[part]
        first: dict[Atom, Any] = {}  # Of each run.
        for step, factor in repeat.axis.factors.items():
            pairs = zip(step.invars, factor.operands, strict=True)
            operands = [first[x] if cut else read(x, env) for x, cut in pairs]
            results = self.program.slicer.bind(step, operands, [Slice(repeat.axis, 1)])
            first.update(zip(step.outvars, results, strict=True))
        other, shared = read(eqn.invars[1 - repeat.operand], env), first[eqn.invars[repeat.operand]]
        with source_of(eqn), settings(eqn.ctx):
            return [_product(eqn, repeat, other, shared)]

    def _repeat(self, eqn: JaxprEqn, own: set[Node]) -> Repeat | None:
        if eqn.primitive is not lax.dot_general_p or eqn.params["out_sharding"] is not None:
            return None
        facts, precision = list(map(self.program.facts_of, eqn.invars)), eqn.params["precision"]
        if any(x.weights for x in facts) or not isinstance(precision, tuple | None):
            return None
        if isinstance(precision, lax.DotAlgorithm):  # It treats the two sides differently.
            return None
        for batch, dims in enumerate(zip(*eqn.params["dimension_numbers"][1], strict=True)):
            size = shape_of(eqn.invars[0])[dims[0]]
            # Heads may have been repeated so that each device gets some.
            devices = max(self._axes.size(x.axes_of(d)) for x, d in zip(facts, dims, strict=True))
            for groups in (n for n in range(devices, size // 2 + 1, devices) if size % n == 0):
                for i in (1, 0):
                    if axis := self._runs(eqn.invars[i], Cut(dims[i], groups), size // groups, own):
                        return Repeat(i, batch, axis)
        return None

    def _runs(self, atom: Atom, cut: Cut, length: int, own: set[Node]) -> Axis | None:
        """The axis of a cut, if it starts nowhere but in broadcasts."""
        factors: dict[JaxprEqn, Factor] = {}
        visits = itertools.count()

        def is_broadcast(atom: Atom, cut: Cut) -> bool:
            if not isinstance(atom, Var) or next(visits) > _MOST_EQUATIONS:
                return False
            node = self.program.producer.get(atom)
            if node is None or node not in own or not node.is_fusible:
                return False
            eqn = node.eqn
            position = len(eqn.invars) + eqn.outvars.index(atom)
            factor = self.program.slicer.factor(eqn, position, cut, length)
            if factor is None or factors.get(eqn, factor) != factor:
                return False
            pairs = zip(eqn.invars, factor.operands, strict=True)
            if eqn not in factors and not all(is_broadcast(x, at) for x, at in pairs if at):
                return False
            factors[eqn] = factor
            return True

        return Axis(length, factors) if is_broadcast(atom, cut) else None


def _product(eqn: JaxprEqn, repeat: Repeat, other: Any, shared: Any) -> Any:
    """The matmul's result, from its other operand and from the first entry of each run."""
    summed, batch = (x[1 - repeat.operand] for x in eqn.params["dimension_numbers"])
    shared_summed, shared_batch = (x[repeat.operand] for x in eqn.params["dimension_numbers"])
    at, n_batch, run = repeat.batch, len(batch), repeat.axis.length
    free = [d for d in range(other.ndim) if d not in (*batch, *summed)]
    n_free, groups = len(free), other.shape[batch[at]] // run
    # The run leads the free dimensions, so that scores keep their order in memory.
    other = regrouped(jnp.transpose(other, [*batch, *free, *summed]), at, 1, [groups, run])
    other = jnp.moveaxis(other, at + 1, n_batch)
    contracted = range(n_batch + 1 + n_free, other.ndim), shared_summed
    if precision := eqn.params["precision"]:
        precision = precision[1 - repeat.operand], precision[repeat.operand]
    result = lax.dot_general(
        other,
        shared,
        (contracted, (range(n_batch), shared_batch)),
        precision,
        eqn.params["preferred_element_type"],
    )
    result = regrouped(jnp.moveaxis(result, n_batch, at + 1), at, 2, [groups * run])
    if repeat.operand:
        return result
    return jnp.moveaxis(result, range(n_batch, n_batch + n_free), range(-n_free, 0))
