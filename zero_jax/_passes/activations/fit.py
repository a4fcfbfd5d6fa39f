"""The pass `fit_activations`, which recomputes, tiles and offloads until a budget is met."""

import dataclasses
import functools
from collections.abc import Hashable

import jax
from jax.extend.core import ClosedJaxpr

from zero_jax._jaxpr.interpret import evaluate
from zero_jax._jaxpr.notes import annotate
from zero_jax._passes.activations.bands import Banded
from zero_jax._passes.activations.context import ActivationContext
from zero_jax._passes.activations.costs import Choice, Costs
from zero_jax._passes.activations.emit import Emitter
from zero_jax._passes.activations.operations import Operations
from zero_jax._passes.activations.outline import Outline
from zero_jax._passes.activations.program import Program
from zero_jax._passes.activations.search import search
from zero_jax._passes.activations.spare import KeptWeights, weights_to_keep
from zero_jax._passes.activations.summary import summarize

# The compiler cannot pack buffers without gaps.
_PACKED = 0.9


def fit_activations(jaxpr: ClosedJaxpr, context: ActivationContext) -> ClosedJaxpr:
    """Leaves a program that fits as it is. Either way, its outputs carry an `Activations`."""
    if not jaxpr.out_avals:
        return jaxpr
    if context.budget is None:
        reread = tuple(i for i, x in context.weights.items() if x.is_reread and x.whole)
        return _annotated(jaxpr, None, KeptWeights(reread)) if reread else jaxpr
    costs = _costs(jaxpr, context)
    choice, target, as_written = Choice(), int(_PACKED * context.budget), costs.of(Choice())
    if as_written.peak.bytes + context.reserved > context.budget:
        jaxpr, costs, choice = _searched(jaxpr, costs, max(target - context.reserved, 0))
    summary = summarize(costs, choice, context.budget, as_written)
    if context.is_strict and not summary.fits:
        raise ValueError(
            f"{summary.shortfall()} Raise activation_memory, or use fewer rows or more "
            "micro-batches."
        )

    kept = weights_to_keep(costs.operations, target - summary.estimate)
    size = sum(context.weights[i].whole for i in kept.positions)
    summary = dataclasses.replace(summary, kept=size, estimate=summary.estimate + size)
    return _annotated(jaxpr, None if choice == Choice() else Emitter(costs, choice), summary, kept)


def _searched(jaxpr: ClosedJaxpr, costs: Costs, budget: int) -> tuple[ClosedJaxpr, Costs, Choice]:
    """Bands save FLOPs, but each has its own copy of its keys, for which there may be no room."""
    context, found = costs.operations.context, []

    def rank(option: tuple[ClosedJaxpr, Costs, Choice]) -> tuple[int, int]:
        peak, total = option[1].of(option[2])
        return max(peak.bytes, budget), total.host

    # Next to Ulysses' all-to-alls, the partitioner would gather what the bands slice.
    is_whole = context.axes.size(context.axes.sequence) == 1
    if is_whole and (banded := Banded(costs.program, context.axes)).plans:
        rewritten = jax.make_jaxpr(banded)(*jaxpr.in_avals)
        found.append((rewritten, *search(_costs(rewritten, context), budget)))
    if not found or rank(found[0]) > (budget, 0):
        found.append((jaxpr, *search(costs, budget)))
    return min(found, key=rank)


def _costs(jaxpr: ClosedJaxpr, context: ActivationContext) -> Costs:
    return Costs(Outline(Operations(Program(jaxpr, context.facts, context.has_aux), context)))


def _annotated(jaxpr: ClosedJaxpr, emitter: Emitter | None, *notes: Hashable) -> ClosedJaxpr:
    def run(*args: jax.Array) -> list[jax.Array]:
        first, *rest = emitter(*args) if emitter else evaluate(jaxpr, args)
        return [functools.reduce(annotate, notes, first), *rest]

    return jax.make_jaxpr(run)(*jaxpr.in_avals)
