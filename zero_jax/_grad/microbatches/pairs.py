"""Follows matrices that have rows along two dimensions, but relate only those of one micro-batch.

A one-hot matrix that sums adjacent rows is one. The whole batch's is zero outside the *blocks* on
its diagonal, one for each micro-batch, so a sum along it needs no other micro-batch's rows. Nor
does the diagonal of a matrix of similarities.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from zero_jax._grad.microbatches.alignment import Alignment
from zero_jax._grad.microbatches.facts import SCATTERS, Fact, Pairs
from zero_jax._grad.microbatches.recipes import Recipe, now
from zero_jax._grad.microbatches.row_indices import names_rows
from zero_jax._jaxpr.primitives import ELEMENTWISE, HINTS, REDUCTIONS, named, operation_of

_SUMS = named("dot_general reduce_sum")
_COPIES = HINTS | named("broadcast_in_dim convert_element_type stop_gradient transpose")


def follow(
    eqn: JaxprEqn, facts: list[Fact], alignment: Alignment, constants: dict[int, Any]
) -> tuple[list[Fact], Pairs]:
    """Returns the facts about an equation's operands, and what its result is if it has pairs.

    An operand with pairs is the micro-batch's own, unless the equation keeps within its blocks.
    `constants` gets the whole batch's matrix where its blocks are not the micro-batch's.
    """
    op, found = operation_of(eqn), list(facts)
    known: dict[int, Any] = {}
    is_followed = eqn in alignment.eqns and all(
        x.runs in (None, 1) and not (x.in_row_loop or (x.separate and x.varies)) for x in facts
    )
    if is_followed and op in _SUMS | named("div mul select_n"):
        for i, fact in enumerate(facts):
            is_unknown = fact.separate or (fact.pairs is Pairs.PIECE and not fact.varies)
            if is_unknown and (matrix := _blocks(eqn, i, alignment)):
                found[i] = Fact(rows=True, has_whole=matrix[0] is not None, pairs=Pairs.BLOCKS)
                known |= {} if matrix[0] is None else {i: matrix[0]}
    result = _result(eqn, found, alignment) if is_followed else None
    if result is None:
        return [x.apart(eqn) if x.pairs else x for x in facts], Pairs.NONE
    constants |= known
    return [x._replace(pairs=Pairs.NONE) for x in found], result


def groups_by_data(eqn: JaxprEqn, alignment: Alignment) -> bool:
    """Whether a scatter sends rows to groups that any other micro-batch's rows may belong to."""
    if operation_of(eqn) not in SCATTERS - {lax.scatter_p}:
        return False
    indexed = list(eqn.params["dimension_numbers"].scatter_dims_to_operand_dims)
    return indexed == alignment.row_dims(eqn) and not alignment.recipe(eqn, 1, whole=True)


def are_made_in_loop(eqn: JaxprEqn, facts: Sequence[Fact], alignment: Alignment) -> bool:
    """Whether an iteration of a loop over rows combines its row with all of them."""
    kinds = {
        (fact.in_row_loop, bool(alignment.extent(x)))
        for x, fact in zip(eqn.invars, facts, strict=True)
        if isinstance(x, Var) and fact.runs is not None and not fact.positional
    }
    return {(True, False), (False, True)} <= kinds


def _result(eqn: JaxprEqn, facts: list[Fact], alignment: Alignment) -> Pairs | None:
    op = operation_of(eqn)
    if op in _COPIES:
        if len(dims := alignment.row_dims(eqn)) != 2 or not alignment.is_square(eqn.outvars[0]):
            return None
        is_spread = op is lax.broadcast_in_dim_p and not facts[0].separate
        return facts[0].pairs or (Pairs.PIECE if is_spread and not facts[0].pooled else None)
    if op is lax.gather_p and not any(x.pairs or x.separate for x in facts):
        is_outer = alignment.is_square(eqn.outvars[0]) and not any(names_rows(eqn, 1, alignment))
        return Pairs.PIECE if is_outer else None
    if op is lax.gather_p:
        return Pairs.NONE if facts[0].pairs and _takes_diagonal(eqn, alignment) else None
    blocks = [i for i, fact in enumerate(facts) if fact.pairs is Pairs.BLOCKS]
    if any(fact.separate for fact in facts):
        return None
    if not blocks:
        # An entry that is made of its own two rows alone is the same in any batch that has both.
        is_outer = op is lax.dot_general_p and not any(x.pairs for x in facts)
        is_own = is_outer or op in ELEMENTWISE | REDUCTIONS
        return Pairs.PIECE if is_own and alignment.is_square(eqn.outvars[0]) else None
    if len(dims := alignment.row_dims(eqn)) > 2:
        return None
    if op is lax.dot_general_p:
        other = 1 - blocks[0]
        (contracted, batch) = (pair[other] for pair in eqn.params["dimension_numbers"])
        is_within = set(alignment.row_dims(eqn, other)) <= {*contracted, *batch}
    elif op is lax.select_n_p:
        is_within = blocks[0] == 0 and _is_zero(alignment.recipe(eqn, 1, whole=False))
    else:
        is_within = op in (lax.mul_p, lax.reduce_sum_p) or (op is lax.div_p and blocks[0] == 0)
    return (Pairs.BLOCKS if len(dims) == 2 else Pairs.NONE) if is_within else None


def _takes_diagonal(gather: JaxprEqn, alignment: Alignment) -> bool:
    indexed = list(gather.params["dimension_numbers"].start_index_map)
    recipes = [alignment.recipe(gather, 1, whole=side) for side in (False, True)]
    if indexed != alignment.row_dims(gather, 0) or not all(recipes):
        return False
    pairs = (np.reshape(now(recipe), (-1, 2)) for recipe in filter(None, recipes))
    return all(np.all(x == np.arange(len(x))[:, None]) for x in pairs)


def _blocks(eqn: JaxprEqn, operand: int, alignment: Alignment) -> tuple[Any] | None:
    """Tests a constant operand. Holds its whole value if that is more than a repeat of its own."""
    dims, atom = alignment.row_dims(eqn, operand), eqn.invars[operand]
    if len(dims) != 2 or not alignment.is_square(atom):
        return None
    own, whole = (alignment.recipe(eqn, operand, whole=side) for side in (False, True))
    if own is None or whole is None:
        return None

    def compare() -> tuple[jax.Array, jax.Array]:
        block, matrix = (jnp.moveaxis(recipe(), dims, (0, 1)) for recipe in (own, whole))
        rows, columns = block.shape[:2]
        matrix = matrix.reshape(-1, rows, matrix.shape[1] // columns, *block.shape[1:])
        is_inside = jnp.equal(*(lax.broadcasted_iota(int, matrix.shape, dim) for dim in (0, 2)))
        return jnp.all(is_inside | (matrix == 0)), jnp.all(~is_inside | (matrix == block[:, None]))

    is_diagonal, repeats = now(compare)
    return (None if repeats else now(whole),) if is_diagonal else None


def _is_zero(recipe: Recipe | None) -> bool:
    return recipe is not None and not now(lambda: jnp.any(recipe()))
