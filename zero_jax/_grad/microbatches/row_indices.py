"""Tells the indices that name rows from those that name anything else, such as a class.

The first must count the micro-batch's own rows, and the second are the whole batch's.
`x[arange(n) ^ 1]` picks the same rows with micro-batches as without. `x[arange(n) - 1]` does not,
and an index that comes with the batch may pick any.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from zero_jax._grad.microbatches.actions import Action
from zero_jax._grad.microbatches.alignment import Alignment, Extent
from zero_jax._grad.microbatches.facts import UNORDERED, Fact, Form, joined
from zero_jax._grad.microbatches.recipes import now
from zero_jax._jaxpr.interpret import shape_of
from zero_jax._jaxpr.primitives import named, operation_of

_SCATTERS = named("scatter scatter-add scatter-max scatter-min scatter-mul")
_FIRST_START = {lax.dynamic_slice_p: 1, lax.dynamic_update_slice_p: 2}


def names_rows(eqn: JaxprEqn, operand: int, alignment: Alignment) -> list[bool]:
    """For each column of an index, whether it names a row. Empty for any other operand."""
    op = operation_of(eqn)
    if op is lax.gather_p and operand == 1:
        dims = eqn.params["dimension_numbers"].start_index_map
    elif op in _SCATTERS and operand == 1:
        dims = eqn.params["dimension_numbers"].scatter_dims_to_operand_dims
    elif operand >= (first := _FIRST_START.get(eqn.primitive, len(eqn.invars))):
        dims = [operand - first]
    else:
        return []
    return [dim in alignment.row_dims(eqn, 0) for dim in dims]


def joins_columns(eqn: JaxprEqn) -> bool:
    """As `x[rows, labels]` does, to make one index."""
    column = (*shape_of(eqn.outvars[0])[:-1], 1) if eqn.primitive is lax.concatenate_p else None
    return bool(column) and all(shape_of(x) == column for x in eqn.invars)


class RowIndices:
    """The indices of one jaxpr."""

    def __init__(self, alignment: Alignment, actions: Mapping[JaxprEqn, Action]):
        self._alignment, self._actions = alignment, actions
        self._found: dict[JaxprEqn, list[np.ndarray] | None] = {}

    def has_labels(self, eqn: JaxprEqn, operand: int, action: Action) -> bool:
        """Whether an index has columns that may need their whole version."""
        columns = names_rows(eqn, operand, self._alignment)
        if not any(columns) or all(columns):
            return not any(columns)
        if operand in action.constants or (join := self._join(eqn, operand)) is None:
            return True
        reads = self._actions[join].reads if join in self._actions else []
        return any(x and not is_row for x, is_row in zip(reads, columns, strict=False))

    def reach_across(self, eqn: JaxprEqn, facts: Sequence[Fact]) -> bool:
        """Whether an equation reads rows that another micro-batch has."""
        if operation_of(eqn) not in named("dynamic_slice gather"):
            return False
        alignment, rows = self._alignment, facts[0]
        found = [x for i, x in enumerate(facts) if any(names_rows(eqn, i, alignment))]
        if not (found and rows.rows):
            return False
        index, dims = joined(found), alignment.row_dims(eqn, 0)
        if index.in_row_loop or rows.runs == UNORDERED or eqn.primitive is not lax.gather_p:
            return any(x.form is Form.NEIGHBOUR for x in found)
        if len(dims) != 1 or alignment.extent(eqn.invars[0]) is not Extent.ROWS:  # type: ignore[arg-type]
            return False
        if eqn not in self._found:
            self._found[eqn] = self._row_numbers(eqn)
        if (values := self._found[eqn]) is None:
            return index.rows and not index.reads_position
        own, whole = values
        size, runs = shape_of(eqn.invars[0])[dims[0]], rows.runs or 1
        return not any(self._agree(own, whole, size, runs, x) for x in {1, runs, index.runs or 1})

    def _join(self, eqn: JaxprEqn, operand: int) -> JaxprEqn | None:
        join = self._alignment.producer(eqn.invars[operand])
        return join if join and join in self._alignment.eqns and joins_columns(join) else None

    def _row_numbers(self, gather: JaxprEqn) -> list[np.ndarray] | None:
        """The micro-batch's and the whole batch's, if they are constants."""
        alignment = self._alignment
        eqn, operand, column = gather, 1, names_rows(gather, 1, alignment).index(True)
        if join := self._join(gather, 1):  # The other columns may come with the batch.
            eqn, operand, column = join, column, 0
        own, whole = (alignment.recipe(eqn, operand, whole=side) for side in (False, True))
        if not (own and whole):
            return None
        dims = alignment.row_dims(eqn, operand)
        values = now(lambda: (own(), whole()))
        return [np.moveaxis(x[..., column], dims, range(len(dims))) for x in values]

    def _agree(
        self, own: np.ndarray, whole: np.ndarray, size: int, runs: int, index_runs: int
    ) -> bool:
        """Whether each micro-batch's own row numbers name the rows that the whole batch's do."""
        count = self._alignment.count
        if whole.size != count * own.size or own.size % index_runs or size % runs:
            return False
        own, whole = own.reshape(index_runs, 1, -1), whole.reshape(index_runs, count, -1)
        run, row = np.divmod(own.astype(int), size // runs)
        meant = (run * count + np.arange(count)[:, None]) * (size // runs) + row
        is_outside = (whole < 0) | (whole >= count * size)
        return bool(np.all(np.where((own < 0) | (own >= size), is_outside, meant == whole)))
