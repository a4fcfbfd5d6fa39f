"""Follows tokens from their sort by expert to the sort's inverse, and keeps them on their device.

Between the two, a model treats each row alike, so any order that groups rows by expert would do.
Each value that is in sorted order gets a *twin*, which holds its rows with each device's sorted
apart. Where the model undoes the sort or sums over it, the result is made from the twins. The
model's own values are computed too, so whatever else it does with them stays right. If it does
nothing else, they are dead code.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from zero_jax._jaxpr.dimensions import is_plain_ragged_dot
from zero_jax._jaxpr.factors import Cut
from zero_jax._jaxpr.interpret import aval_of, bind, shape_of
from zero_jax._jaxpr.notes import annotate
from zero_jax._jaxpr.rewrite import Atom, variables
from zero_jax._jaxpr.slicing import Slicer
from zero_jax._passes.experts.blocks import Blocks
from zero_jax._passes.experts.idioms import Idioms, is_by_rows, is_prefix, pads_rows
from zero_jax._passes.gather.fallbacks import Fallback, GatheredAtUse

_ROWS = Cut(0)
_MOVED = Fallback(
    ("experts",),
    "ragged_dot, on rows in an order that depends on all tokens",
    "gathered at use, and the compiler moves the tokens between devices",
)


@dataclasses.dataclass(eq=False)
class Sort:
    """A sort of tokens by expert.

    Attributes:
      keys: Each token's expert.
      order: The twin of the `argsort`.
      experts: The values that hold the keys, sorted or not.
      orders: Those that hold the `argsort`.
      inverses: Those that hold its inverse.
    """

    keys: jax.Array
    order: jax.Array
    experts: set[Var]
    orders: set[Var] = dataclasses.field(default_factory=set)
    inverses: set[Var] = dataclasses.field(default_factory=set)


class Twin(NamedTuple):
    """Its rows lie along `cut`. If it `is_fixed`, each follows from its token's position."""

    array: Any
    sort: Sort
    cut: Cut = _ROWS
    is_fixed: bool = False


class Router:
    """Evaluates the equations of one region of a program, which may sort here or elsewhere."""

    def __init__(self, eqns: Sequence[JaxprEqn], blocks: Blocks, slicer: Slicer, has_sorts: bool):
        self._moves_tokens = has_sorts and blocks.count > 1
        self._idioms, self._blocks, self._slicer = Idioms(eqns), blocks, slicer
        self._twins: dict[Var, Twin] = {}
        self._padded: dict[Var, Twin] = {}  # The twins of their first rows.
        self._stable: dict[Var, Sort] = {}
        self._sorts: list[Sort] = []

    def step(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        twins = [self._twins.get(x) if isinstance(x, Var) else None for x in eqn.invars]
        padded = next((self._padded.get(x) for x in variables(eqn.invars[:1])), None)
        if is_plain_ragged_dot(eqn):
            return self._ragged_dot(eqn, operands, twins[0] or padded)
        results = None
        if self._blocks.count == 1 or eqn.effects:
            pass
        elif pads_rows(eqn) and twins[0] and twins[0].cut == _ROWS:
            self._padded[eqn.outvars[0]] = twins[0]._replace(is_fixed=False)
        elif padded and eqn.primitive is lax.convert_element_type_p:
            self._padded[eqn.outvars[0]] = padded._replace(array=bind(eqn, [padded.array])[0])
        elif padded and is_prefix(eqn) and shape_of(eqn.outvars[0]) == padded.array.shape:
            self._twins[eqn.outvars[0]] = padded
        elif self._idioms.is_argsort(eqn):
            self._argsort(eqn, operands[0])
        elif eqn.primitive is lax.gather_p and is_by_rows(eqn):
            results = self._gather(eqn, operands, twins)
        elif eqn.primitive in (lax.scatter_p, lax.scatter_add_p) and is_by_rows(eqn):
            results = self._scatter(eqn, operands, twins)
        elif any(twins):
            results = self._row_by_row(eqn, operands, twins)
        elif eqn.primitive is lax.top_k_p and self._is_by_token(eqn):
            results = self._blocks.top_k(eqn, operands[0])
        elif self._sorts and (counts := self._idioms.repeats(eqn)) is not None:
            self._repeat(eqn, counts)
        return results or bind(eqn, operands)

    def _argsort(self, eqn: JaxprEqn, keys: jax.Array) -> None:
        source, (experts, order) = self._idioms.source(eqn.invars[0]), eqn.outvars
        if sort := self._sort_with("orders", source):
            sort.inverses.add(order)
            return
        if len(keys) % self._blocks.count or not len(keys) or not isinstance(source, Var):
            return
        # Two stable sorts of one vector are the same permutation.
        is_stable = eqn.params["is_stable"]
        if not (is_stable and (sort := self._stable.get(source))):
            sort = Sort(keys, self._blocks.argsort(keys, aval_of(order).dtype), {source})
            self._sorts.append(sort)
        if is_stable:
            self._stable[source] = sort
        sort.experts.add(experts)
        sort.orders.add(order)
        self._twins[experts] = Twin(self._blocks.take(keys, sort.order), sort)
        self._twins[order] = Twin(sort.order.astype(aval_of(order).dtype), sort, is_fixed=True)

    def _ragged_dot(self, eqn: JaxprEqn, operands: list[Any], rows: Twin | None) -> list[Any]:
        x, w, sizes = operands
        if rows and rows.cut == _ROWS and self._counts(rows.sort, eqn.invars[2]):
            own = self._blocks.bincount(rows.sort.keys, len(sizes))
            twin = self._blocks.ragged_dot(eqn, rows.array, w, own)
            known = self._twins if len(twin) == len(x) else self._padded
            known[eqn.outvars[0]] = Twin(twin, rows.sort)
        if len(x) % self._blocks.count:
            return bind(eqn, operands)
        result = self._blocks.ragged_dot(eqn, x, w, self._blocks.overlaps(sizes, len(x)))
        return [annotate(result, GatheredAtUse((_MOVED,))) if self._moves_tokens else result]

    def _repeat(self, eqn: JaxprEqn, counts: Atom) -> None:
        (result,) = eqn.outvars
        for sort in self._sorts:
            if shape_of(result) == sort.keys.shape and self._counts(sort, counts):
                experts = self._blocks.take(sort.keys, sort.order).astype(aval_of(result).dtype)
                self._twins[result] = Twin(jnp.clip(experts + 1, 1, shape_of(counts)[0]), sort)

    def _gather(self, eqn: JaxprEqn, operands: list[Any], twins: list[Any]) -> list[Any] | None:
        (rows, indices), (result,), idioms = twins, eqn.outvars, self._idioms
        index = idioms.index(eqn.invars[1])
        if rows and rows.cut == _ROWS and isinstance(index, Var) and index in rows.sort.inverses:
            inverse = self._blocks.argsort(rows.sort.order, rows.sort.order.dtype)
            return [self._blocks.take(rows.array, inverse).reshape(shape_of(result))]
        if not indices or (tokens := self._own_tokens(eqn, indices)) is None:
            return self._row_by_row(eqn, operands, twins) if any(twins) else None
        taken = self._blocks.take(operands[0], indices.array, _is_unique(tokens))
        self._twins[result] = Twin(taken, indices.sort, is_fixed=idioms.is_constant(eqn.invars[0]))
        sort: Sort = indices.sort
        if (
            self._sort_with("orders", index)
            is sort
            is self._sort_with("experts", idioms.source(eqn.invars[0]))
        ):
            sort.experts.add(result)
        return None

    def _scatter(self, eqn: JaxprEqn, operands: list[Any], twins: list[Any]) -> list[Any] | None:
        (_, indices, rows), adds = twins, eqn.primitive is lax.scatter_add_p
        if not indices or (tokens := self._own_tokens(eqn, indices)) is None:
            return self._row_by_row(eqn, operands, twins) if any(twins) else None
        if rows and rows.sort is indices.sort and rows.cut == _ROWS:
            if adds or _is_unique(tokens):
                return [self._blocks.put(operands[0], indices.array, rows.array, adds=adds)]
        elif not adds and self._idioms.is_arange(eqn.invars[2]):
            is_order = self._sort_with("orders", self._idioms.index(eqn.invars[1])) is indices.sort
            if is_order and shape_of(eqn.invars[0]) == indices.sort.keys.shape:
                indices.sort.inverses.add(eqn.outvars[0])
        return None

    def _row_by_row(self, eqn: JaxprEqn, operands: list[Any], twins: list[Any]) -> list[Any] | None:
        """Runs on the twins an equation that treats all rows alike, or that reduces them."""
        position, first = next((i, twin) for i, twin in enumerate(twins) if twin)
        factor = self._slicer.factor(eqn, position, first.cut, len(first.sort.keys))
        if factor is None:
            return None
        arrays, fixed = list(operands), list(map(self._idioms.is_constant, eqn.invars))
        for i, (cut, twin) in enumerate(zip(factor.operands, twins, strict=True)):
            if cut and twin and twin.sort is first.sort and twin.cut == cut:
                arrays[i], fixed[i] = twin.array, twin.is_fixed
            elif cut and not self._idioms.is_repeated_along(eqn.invars[i], cut.dim):
                return None
        unsorted = {"indices_are_sorted": False} if "indices_are_sorted" in eqn.params else {}
        results = bind(eqn.replace(params=eqn.params | unsorted), arrays)
        if factor.reduces:
            return results
        for var, cut, array in zip(eqn.outvars, factor.results, results, strict=True):
            if cut:
                self._twins[var] = Twin(array, first.sort, cut, all(fixed))
        return None

    def _is_by_token(self, top_k: JaxprEqn) -> bool:
        *tokens, scores = shape_of(top_k.invars[0])
        is_last, count = top_k.params["axis"] == len(tokens), math.prod(tokens)
        return (
            is_last and count * scores * top_k.params["k"] > 0 and count % self._blocks.count == 0
        )

    def _own_tokens(self, eqn: JaxprEqn, indices: Twin) -> np.ndarray | None:
        """A gather's or a scatter's indices before the sort, if each stays within its device."""
        sort, rows = indices.sort, shape_of(eqn.invars[0])[0]
        if not indices.is_fixed or shape_of(eqn.invars[1]) != (len(sort.keys), 1):
            return None
        unsorted = {var: np.arange(len(sort.keys), dtype=aval_of(var).dtype) for var in sort.orders}
        tokens = self._idioms.compute(eqn.invars[1], unsorted)
        return tokens if self._blocks.holds(tokens, rows) else None

    def _counts(self, sort: Sort, counts: Atom) -> bool:
        return bool(sort.experts.intersection(variables([self._idioms.counted(counts)])))  # type: ignore[list-item]

    def _sort_with(self, field: str, atom: Atom) -> Sort | None:
        sorts = reversed(self._sorts) if isinstance(atom, Var) else ()
        return next((sort for sort in sorts if atom in getattr(sort, field)), None)


def _is_unique(indices: np.ndarray) -> bool:
    return len(np.unique(indices)) == indices.size
