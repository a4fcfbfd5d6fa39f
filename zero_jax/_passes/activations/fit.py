"""The pass `fit_activations`, which recomputes, tiles and offloads until a budget is met."""

import dataclasses

import jax
from jax.extend.core import ClosedJaxpr

from zero_jax._jaxpr.interpret import evaluate
from zero_jax._jaxpr.notes import annotate
from zero_jax._passes.activations.context import ActivationContext
from zero_jax._passes.activations.costs import Choice, Costs
from zero_jax._passes.activations.emit import Emitter
from zero_jax._passes.activations.operations import Operations
from zero_jax._passes.activations.outline import Outline
from zero_jax._passes.activations.program import Program
from zero_jax._passes.activations.search import Search
from zero_jax._passes.activations.spare import weights_to_keep
from zero_jax._passes.activations.summary import Activations, summarize

# The compiler cannot pack buffers without gaps.
_PACKED = 0.93


def fit_activations(jaxpr: ClosedJaxpr, context: ActivationContext) -> ClosedJaxpr:
    """Leaves a program that fits as it is. Either way, its outputs carry an `Activations`."""
    if context.budget is None or not jaxpr.out_avals:
        return jaxpr
    costs, choice, summary = choose(jaxpr, context)
    if context.is_strict and not summary.fits:
        raise ValueError(
            f"{summary.shortfall()} Raise activation_memory, or use fewer rows or more "
            "micro-batches."
        )

    kept = weights_to_keep(costs.operations, int(_PACKED * context.budget) - summary.estimate)
    size = sum(context.weights[i].whole for i in kept.positions)
    summary = dataclasses.replace(summary, kept=size, estimate=summary.estimate + size)

    def run(*args: jax.Array) -> list[jax.Array]:
        first, *rest = (
            evaluate(jaxpr, args) if choice == Choice() else Emitter(costs, choice)(*args)
        )
        return [annotate(annotate(first, summary), kept), *rest]

    return jax.make_jaxpr(run)(*jaxpr.in_avals)


def choose(jaxpr: ClosedJaxpr, context: ActivationContext) -> tuple[Costs, Choice, Activations]:
    assert context.budget is not None
    costs = Costs(Outline(Operations(Program(jaxpr, context.facts), context)))
    choice, budget = Choice(), context.budget - context.reserved
    if costs.of(choice).peak.bytes > budget:
        choice = Search(costs).within(max(int(_PACKED * context.budget) - context.reserved, 0))
    return costs, choice, summarize(costs, choice, context.budget)
