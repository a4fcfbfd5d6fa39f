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
    if (
        context.axes.size(context.axes.sequence) == 1
        or jax.sharding.get_abstract_mesh().explicit_axes
    ):
        return jaxpr  # Explicit types say how attention is divided.
    replay = _ByHeads(Program(jaxpr, context.facts), context)
    return jax.make_jaxpr(replay)(*jaxpr.in_avals) if replay.heads else jaxpr


class _ByHeads(Replay):
    def __init__(self, program: Program, context: ActivationContext):
        super().__init__(program)
        self._axes, self._units = context.axes, {}
        self.heads: dict[Region, dict[Var, Cut]] = {}
        for scope, _ in program.root.runs():
            finder = Finder(program, scope, context.axes)
            pairwise = [
                x for x in scope.nodes if any(map(self._is_pairwise, (*x.reads, *x.writes)))
            ]
            cores = finder.components([x for x in pairwise if not x.is_copy], self._is_pairwise)
            regions = []
            for region in filter(None, map(finder.closed, cores)):
                if cuts := self._find_heads(region, finder.axes_of(region, self._is_scores)):
                    self.heads[region] = cuts
                    regions.append(region)
            self._units[scope] = in_units(scope.nodes, regions)

    def parts(self, scope: Scope) -> Sequence[Any]:
        return self._units[scope]

    def region(self, region: Region, env: Env) -> list[Any]:
        cuts, inner = self.heads[region], {x: env[x] for x in region.reads}
        for var in filter(self._is_divided, region.reads):
            inner[var] = self._by_heads(var, self._by_positions(var, env[var]), cuts.get(var))
        for node in region.nodes:
            self.run([node], inner)
            for var in filter(cuts.__contains__, node.writes):
                inner[var] = self._by_heads(var, inner[var], cuts[var])
        return [self._by_positions(x, inner[x]) if x in cuts else inner[x] for x in region.writes]

    def _is_divided(self, var: Var) -> bool:
        facts = self.program.facts[var]
        return dict(facts.sharded).get(self._axes.sequence[0]) in facts.positions

    def _is_pairwise(self, var: Var) -> bool:
        return len(self.program.facts[var].positions) > 1

    def _is_scores(self, var: Var) -> bool:
        producer = self.program.producer.get(var)
        return self._is_pairwise(var) and not (producer and producer.is_copy)

    def _find_heads(self, region: Region, found: Sequence[Axis]) -> dict[Var, Cut]:
        """The cuts along the axis that has the most of the region's values, if one will do."""
        devices, options = self._axes.size(self._axes.sequence), []
        for axis in found if any(map(self._is_divided, region.reads)) else ():
            cuts = dict(x for pair in axis.factors.items() for x in cuts_in(*pair))
            is_free = all(
                cut.outer == 1
                and cut.dim not in self.program.facts[x].positions
                and not self.program.facts[x].axes_of(cut.dim)
                for x, cut in cuts.items()
            )
            if (
                is_free
                and axis.length % devices == 0
                and not any(x.reduces for x in axis.factors.values())
            ):
                options.append(cuts)
        return max(options, key=len, default={})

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
        dims = range(len(shape_of(var)))
        entries = [tuple(name for name, at in sharded.items() if at == dim) for dim in dims]
        return self._axes.constrain(x, self._axes.spec(entries))
