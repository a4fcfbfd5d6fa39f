"""The pass `split_attention_by_heads`, which gives any attention Ulysses' all-to-alls.

Attention is whatever has two dimensions that run over the sequence. Its heads are an axis that no
equation within it mixes. So with the edges divided by heads in place of positions, each device
attends over whole sequences with no further traffic (Jacobs et al., arXiv:2309.14509).
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Var

from zero_jax._jaxpr.factors import Cut
from zero_jax._jaxpr.interpret import shape_of
from zero_jax._jaxpr.slicing import Axis, cuts_in
from zero_jax._passes.activations.context import ActivationContext
from zero_jax._passes.activations.emit import Env, Replay
from zero_jax._passes.activations.program import Program, Scope
from zero_jax._passes.activations.regions import Finder, Region, in_units


def split_attention_by_heads(jaxpr: ClosedJaxpr, context: ActivationContext) -> ClosedJaxpr:
    """Without heads that the devices can share out, the compiler gathers the keys and values."""
    is_typed = jax.sharding.get_abstract_mesh().explicit_axes  # Types say how it is divided.
    if is_typed or context.axes.size(context.axes.sequence) == 1:
        return jaxpr
    replay = _ByHeads(Program(jaxpr, context.facts), context)
    return jax.make_jaxpr(replay)(*jaxpr.in_avals) if replay.heads else jaxpr


class _ByHeads(Replay):
    def __init__(self, program: Program, context: ActivationContext):
        super().__init__(program)
        self._axes, self._units = context.axes, {}
        self.heads: dict[Region, Axis] = {}
        for scope, _ in program.root.runs():
            finder = Finder(program, scope, context.axes)
            pairwise = [
                x for x in scope.nodes if any(map(self._is_pairwise, (*x.reads, *x.writes)))
            ]
            cores = finder.components([x for x in pairwise if not x.is_copy], self._is_pairwise)
            regions = []
            for region in filter(None, map(finder.closed, cores)):
                if heads := self._find_heads(region, finder.axes_of(region, self._is_scores)):
                    self.heads[region] = heads
                    regions.append(region)
            self._units[scope] = in_units(scope.nodes, regions)

    def parts(self, scope: Scope) -> Sequence[Any]:
        return self._units[scope]

    def region(self, region: Region, env: Env) -> list[Any]:
        factors, inner = self.heads[region].factors, {x: env[x] for x in region.reads}
        by_heads: dict[Var, Any] = {}
        for node in region.nodes:
            if (factor := factors.get(node.eqn)) is None:
                self.run([node], inner)
                continue
            for var, cut in zip(node.eqn.invars, factor.operands, strict=True):
                if isinstance(var, Var) and var not in by_heads and self._is_divided(var):
                    by_heads[var] = self._by_heads(var, self._by_positions(var, inner[var]), cut)
            results = self.part(node, inner | by_heads)
            for var, x, cut in zip(node.writes, results, factor.results, strict=True):
                by_heads[var] = inner[var] = self._by_heads(var, x, cut)
        return [
            self._by_positions(x, inner[x]) if x in by_heads else inner[x] for x in region.writes
        ]

    def _is_divided(self, var: Var) -> bool:
        facts = self.program.facts[var]
        return dict(facts.sharded).get(self._axes.sequence[0]) in facts.positions

    def _is_pairwise(self, var: Var) -> bool:
        return len(self.program.facts[var].positions) > 1

    def _is_scores(self, var: Var) -> bool:
        producer = self.program.producer.get(var)
        return self._is_pairwise(var) and not (producer and producer.is_copy)

    def _find_heads(self, region: Region, found: Sequence[Axis]) -> Axis | None:
        """The axis with an entry for each device that runs through the most equations, if any."""
        devices, options = self._axes.size(self._axes.sequence), []
        eqns, is_edge = [node.eqn for node in region.nodes], set(region.reads).__contains__
        for axis in found if any(map(self._is_divided, region.reads)) else ():
            cuts = [x for pair in axis.factors.items() for x in cuts_in(*pair)]
            if axis.length % devices or any(x.reduces for x in axis.factors.values()):
                continue
            if all(self._is_free(var, cut) for var, cut in cuts):
                # So coarse an axis runs on through the groups of heads that share their keys.
                seeds = [
                    (x, cut._replace(inner=cut.inner * axis.length // devices)) for x, cut in cuts
                ]
                options.append(self.program.slicer.follow(eqns, seeds, devices, is_edge))
        return max(options, key=lambda x: len(x.factors), default=None)

    def _is_free(self, var: Var, cut: Cut) -> bool:
        """Whether the sequence's axes can divide it, after any of tensor parallelism."""
        facts = self.program.facts[var]
        taken = facts.axes_of(cut.dim)
        is_rows = cut.dim in facts.positions or any(name in self._axes.data for name in taken)
        return not is_rows and cut.outer == self._axes.size(taken)

    def _by_heads(self, var: Var, x: Any, cut: Cut | None) -> Any:
        """What all heads share is whole on each device."""
        sharded = {k: v for k, v in self.program.facts[var].sharded if k not in self._axes.sequence}
        heads = dict.fromkeys(self._axes.sequence, cut.dim) if cut else {}
        return self._constrained(var, x, sharded | heads)

    def _by_positions(self, var: Var, x: Any) -> Any:
        """Stated on both sides, the change is one all-to-all each way."""
        facts = self.program.facts[var]
        positions = (
            dict.fromkeys(self._axes.sequence, min(facts.positions)) if facts.positions else {}
        )
        return self._constrained(var, x, positions | dict(facts.sharded))

    def _constrained(self, var: Var, x: Any, sharded: dict[str, int]) -> Any:
        def entry(dim: int) -> Any:
            names = tuple(name for name, at in sharded.items() if at == dim)
            is_known = dim in self.program.facts[var].positions or not self._axes.model
            return names or (None if is_known else jax.P.UNCONSTRAINED)

        return self._axes.constrain(x, jax.P(*map(entry, range(len(shape_of(var))))))
