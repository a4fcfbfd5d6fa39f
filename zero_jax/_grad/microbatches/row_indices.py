"""Tells the indices that name rows from those that name anything else, such as a class.

The first must count the micro-batch's own rows, and the second are the whole batch's.
"""

from collections.abc import Mapping, Sequence

from jax import lax
from jax.extend.core import JaxprEqn

from zero_jax._grad.microbatches.actions import Action
from zero_jax._grad.microbatches.alignment import Alignment
from zero_jax._grad.microbatches.facts import SCATTERS, Fact, Form
from zero_jax._jaxpr.interpret import shape_of

_FIRST_START = {lax.dynamic_slice_p: 1, lax.dynamic_update_slice_p: 2}


def names_rows(eqn: JaxprEqn, operand: int, alignment: Alignment) -> list[bool]:
    """For each column of an index, whether it names a row. Empty for any other operand."""
    if eqn.primitive is lax.gather_p and operand == 1:
        dims = eqn.params["dimension_numbers"].start_index_map
    elif eqn.primitive in SCATTERS and operand == 1:
        dims = eqn.params["dimension_numbers"].scatter_dims_to_operand_dims
    elif operand >= (first := _FIRST_START.get(eqn.primitive, len(eqn.invars))):
        dims = [operand - first]
    else:
        return []
    return [dim in alignment.row_dims(eqn, 0) for dim in dims]


def reads_neighbour(eqn: JaxprEqn, facts: Sequence[Fact], alignment: Alignment) -> bool:
    """Whether an iteration of a loop over the rows reads another one's, as `x[i + 1]` does."""
    if eqn.primitive not in (lax.dynamic_slice_p, lax.gather_p) or not facts[0].runs:
        return False
    indices = (i for i, fact in enumerate(facts) if fact.form is Form.NEIGHBOUR)
    return any(any(names_rows(eqn, i, alignment)) for i in indices)


def names_fixed_rows(eqn: JaxprEqn, facts: Sequence[Fact], alignment: Alignment) -> bool:
    """Whether it reads or writes rows at a place that is the same in each micro-batch."""
    if eqn.primitive in _FIRST_START:
        window = eqn.invars[1] if eqn.primitive is lax.dynamic_update_slice_p else eqn.outvars[0]
        sizes = zip(shape_of(window), shape_of(eqn.invars[0]), strict=True)
        partial = {dim for dim, (size, whole) in enumerate(sizes) if size != whole}
        is_named = not partial.isdisjoint(alignment.row_dims(eqn, 0))
        return is_named and not any(x.rows for x in facts[_FIRST_START[eqn.primitive] :])
    return len(facts) > 1 and any(names_rows(eqn, 1, alignment)) and not facts[1].rows


def joins_columns(eqn: JaxprEqn) -> bool:
    """As `x[rows, labels]` does, to make one index."""
    column = (*shape_of(eqn.outvars[0])[:-1], 1) if eqn.primitive is lax.concatenate_p else None
    return bool(column) and all(shape_of(x) == column for x in eqn.invars)


def join_of(eqn: JaxprEqn, alignment: Alignment) -> JaxprEqn | None:
    """The equation that makes the index of a gather or a scatter from its columns."""
    join = alignment.producer(eqn.invars[1])
    return join if join and join in alignment.eqns and joins_columns(join) else None


def has_whole_labels(
    eqn: JaxprEqn, action: Action, alignment: Alignment, actions: Mapping[JaxprEqn, Action]
) -> bool:
    """Whether the columns of an index that name no rows may have a whole version."""
    if 1 in action.constants or 1 in action.supplied or (join := join_of(eqn, alignment)) is None:
        return True
    pairs = (
        zip(actions[join].reads, names_rows(eqn, 1, alignment), strict=True)
        if join in actions
        else ()
    )
    return any(has_whole and not is_row for has_whole, is_row in pairs)
