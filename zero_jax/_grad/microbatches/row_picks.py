"""Finds an index that names the rows of another micro-batch.

`x[arange(n) ^ 1]` picks the same rows with micro-batches as without. `x[arange(n) - 1]` does not,
and an index that comes with the batch may pick any.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from zero_jax._grad.microbatches.alignment import Alignment
from zero_jax._grad.microbatches.facts import UNORDERED, Fact
from zero_jax._grad.microbatches.recipes import Recipe, now
from zero_jax._grad.microbatches.row_indices import join_of, names_rows
from zero_jax._jaxpr.interpret import shape_of

# A larger index would take the host too long to check.
_MAX_SIZE = 2**26


class Pick(NamedTuple):
    """A gather or a scatter that has an index into `size` rows, which come in `runs`.

    `numbers` gives the micro-batch's and the whole batch's. None if they are not known.
    """

    size: int
    runs: int
    numbers: Recipe | None


def pick_of(
    eqn: JaxprEqn, facts: Sequence[Fact], alignment: Alignment, known: Mapping[Any, Fact]
) -> Pick | None:
    """`known` has the facts about the other values of the equation's jaxpr."""
    if "dimension_numbers" not in eqn.params or sum(columns := names_rows(eqn, 1, alignment)) != 1:
        return None
    index, dims = facts[1], alignment.row_dims(eqn, 0)
    if not (index.rows and len(dims) == 1) or index.in_row_loop:
        return None
    pick = Pick(shape_of(eqn.invars[0])[dims[0]], facts[0].runs or 1, None)
    if facts[0].runs == UNORDERED:
        return None if facts[0].interacts else pick
    source, operand, column = eqn, 1, columns.index(True)
    if join := join_of(eqn, alignment):  # The other columns may come with the batch.
        source, operand, column = join, column, 0
    own, whole = (alignment.recipe(source, operand, whole=side) for side in (False, True))
    if not own:
        atom = source.invars[operand]
        index = known.get(atom, index) if isinstance(atom, Var) else index
        # The data may choose among a row's own entries, as in `arange(n) * length + positions`.
        is_within = index.first is None or index.is_strided
        return None if index.reads_position and is_within else pick
    if not whole:
        return None
    if alignment.count * math.prod(shape_of(source.invars[operand])) > _MAX_SIZE:
        return pick
    first = alignment.row_dims(source, operand)[:1]

    def numbers() -> list[jax.Array]:
        return [jnp.moveaxis(x()[..., column], first, range(len(first))) for x in (own, whole)]

    return pick._replace(numbers=numbers)


def cross(picks: Sequence[Pick], count: int) -> list[bool]:
    """Whether each may name a row of another micro-batch. One program computes all indices."""
    found = now(lambda: [x.numbers and x.numbers() for x in picks]) if picks else []
    return [not _agree(pick, numbers, count) for pick, numbers in zip(picks, found, strict=True)]


def _agree(pick: Pick, numbers: Sequence[np.ndarray], count: int) -> bool:
    """Whether each micro-batch's own row numbers name the rows that the whole batch's do."""
    own, whole = (x.ravel().astype(int) for x in numbers)
    piece = pick.size // pick.runs
    if whole.size != count * own.size or not piece:
        return True  # Padded rows and chunks have rules of their own.
    is_inside = (whole >= 0) & (whole < count * pick.size)
    run, row = np.divmod(own, piece)
    meant = (run * count + np.arange(count)[:, None]) * piece + row
    meant = np.where((own >= 0) & (own < pick.size), meant, -1)

    def in_runs_of(length: int) -> bool:
        in_order = meant.reshape(count, -1, length).swapaxes(0, 1).ravel()
        return np.array_equal(in_order, np.where(is_inside, whole, -1))

    # The index may run through the batch several times. A run's first piece names the first part.
    first_piece = int(np.argmax(is_inside & (whole // piece % count > 0)))
    return any(in_runs_of(x) for x in {own.size, first_piece} if x and own.size % x == 0)
