"""Takes from the whole batch the labels, masks and weights whose rows the analysis has lost.

They need no model, so each micro-batch computes them as the whole batch's program does, and keeps
its own rows. The model's results then need not be collected for a `tail`.
"""

from collections.abc import Collection, Sequence

from jax import lax
from jax.extend.core import JaxprEqn, Var

from zero_jax._grad.microbatches.alignment import Alignment, Extent
from zero_jax._grad.microbatches.facts import Fact, First
from zero_jax._grad.microbatches.interactions import is_layer
from zero_jax._grad.microbatches.row_indices import names_rows
from zero_jax._jaxpr.interpret import is_integer, shape_of
from zero_jax._jaxpr.primitives import ELEMENTWISE, operation_of


def supplied(
    eqn: JaxprEqn, facts: Sequence[Fact], alignment: Alignment, batch: Collection[int]
) -> dict[int, Fact]:
    """The operands that can be supplied from the inputs `batch`, and the facts about them."""
    lost = [
        i for i, x in enumerate(facts) if (x.lost or (x.interacts and x.first)) and not x.varies
    ]
    # Inputs may meet what has no rows, such as the first one's positions. Other rows would mix in.
    meets_inputs = not any(facts[i].rows or facts[i].interacts for i in lost)
    results = [
        i
        for i, x in enumerate(facts)
        if (x.varies and (x.rows or x.pooled)) or (meets_inputs and x.rows and x.first)
    ]
    if not (lost and results and eqn in alignment.eqns) or is_layer(eqn, facts):
        return {}
    if any(
        facts[i].mixed or facts[i].in_row_loop or facts[i].runs not in (None, 1) for i in results
    ):
        return {}
    sizes = {shape_of(eqn.invars[i])[x] for i in results for x in alignment.row_dims(eqn, i)}
    found = {}
    for i in lost:
        atom, op = eqn.invars[i], operation_of(eqn)
        has_labels = op is lax.gather_p and not all(names_rows(eqn, i, alignment) or [True])
        if not isinstance(atom, Var) or not (
            op in ELEMENTWISE or has_labels or not is_integer(atom)
        ):
            continue
        own = [shape_of(atom)[x] for x in alignment.row_dims(eqn, i)]
        fits = alignment.extent(atom) is Extent.ROWS and len(own) == 1 and own[0] in sizes
        if (fits or not own) and alignment.recipe(eqn, i, whole=True, batch=dict.fromkeys(batch)):
            first = facts[i].first and (First.FIRST if fits else First.UNKNOWN)
            found[i] = Fact(rows=fits, runs=1 if fits else None, has_whole=True, first=first)
    return found
