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
from zero_jax._passes.activations.groups import Grouped
from zero_jax._passes.activations.operations import Operations
from zero_jax._passes.activations.outline import Outline
from zero_jax._passes.activations.program import Program
from zero_jax._passes.activations.search import NEAR, search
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
    context = costs.operations.context

    def needs(costs: Costs, choice: Choice) -> tuple[int, int]:
        peak, total = costs.of(choice)
        return max(peak.bytes, budget), total.host

    # Next to Ulysses' all-to-alls, heads must stay as they are, and the partitioner would gather
    # what the bands slice.
    if context.axes.size(context.axes.sequence) > 1:
        return jaxpr, *search(costs, budget)
    if (grouped := Grouped(costs.program, context.axes)).plans:
        jaxpr = jax.make_jaxpr(grouped)(*jaxpr.in_avals)
        costs = _costs(jaxpr, context)
    if not (banded := Banded(costs.program, context.axes)).plans:
        return jaxpr, *search(costs, budget)
    rewritten = jax.make_jaxpr(banded)(*jaxpr.in_avals)
    in_bands = search(_costs(rewritten, context), budget)
    if needs(*in_bands) > (budget, 0):
        whole = search(costs, budget)
        (size, host), (less, less_host) = needs(*in_bands), needs(*whole)
        # If neither reaches the target, a few percent are not worth half of attention's FLOPs.
        is_near = budget < less and size <= min(NEAR * less, budget / _PACKED) and host <= less_host
        if (size, host) > (less, less_host) and not is_near:
            return jaxpr, *whole
    return rewritten, *in_bands


def _costs(jaxpr: ClosedJaxpr, context: ActivationContext) -> Costs:
    return Costs(Outline(Operations(Program(jaxpr, context.facts, context.has_aux), context)))


def _annotated(jaxpr: ClosedJaxpr, emitter: Emitter | None, *notes: Hashable) -> ClosedJaxpr:
    def run(*args: jax.Array) -> list[jax.Array]:
        first, *rest = emitter(*args) if emitter else evaluate(jaxpr, args)
        return [functools.reduce(annotate, notes, first), *rest]

    return jax.make_jaxpr(run)(*jaxpr.in_avals)
