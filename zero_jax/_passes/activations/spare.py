"""Spends spare memory on weights that are gathered once for the whole step, as at stage 2."""

import math
from typing import NamedTuple

from jax.extend.core import ClosedJaxpr

from zero_jax._jaxpr.interpret import aval_of
from zero_jax._jaxpr.notes import note_p
from zero_jax._jaxpr.primitives import MATMULS, operation_of
from zero_jax._passes.activations.operations import Operations


class KeptWeights(NamedTuple):
    """The note that tells the caller which inputs to gather before the program runs."""

    positions: tuple[int, ...]


def kept_weights(fitted: ClosedJaxpr) -> tuple[int, ...]:
    """Reads the note on a fitted program's first output."""
    notes = (eqn.params["note"] for eqn in fitted.eqns[-1:] if eqn.primitive is note_p)
    return next((x.positions for x in notes if isinstance(x, KeptWeights)), ())


def weights_to_keep(operations: Operations, spare: int) -> KeptWeights:
    """Takes those that matmuls would gather more bytes of. A lookup may send only its rows."""
    context, program = operations.context, operations.program
    # How many times its own size.
    sent = {i: math.inf for i, x in context.weights.items() if x.is_reread}
    for scope, _ in program.root.runs() if context.has_backward else ():
        matmuls = (node for node in scope.nodes if operation_of(node.eqn) in MATMULS)
        for var in (x for node in matmuls for x in node.reads):
            for i in program.facts[var].weights:
                stored = aval_of(program.root.inputs[i]).dtype.itemsize  # type: ignore[arg-type]
                sent[i] = 2 * context.repeats * min(aval_of(var).dtype.itemsize, stored) / stored
    # Under "auto" the device may hold what this call knows nothing of, such as averaged weights.
    spare //= 1 if context.is_strict else 2
    kept = []
    for i in sorted(sent, key=lambda i: -context.weights[i].whole):
        if sent[i] > 1 and 0 < context.weights[i].whole <= spare:
            spare -= context.weights[i].whole
            kept.append(i)
    return KeptWeights(tuple(kept))
