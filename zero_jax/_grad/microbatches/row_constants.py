"""Finds the whole batch's version of weights and masks that depend only on a row's position.

Row numbers can be followed through arithmetic. `linspace`, `ones(n).at[-1].set(0)` or a
concatenation *arrange* constants along the rows, in a way that cannot. Such an array is computed
for the whole batch, and cut up in the order of the rows that it meets.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from zero_jax._grad.microbatches.alignment import PASS_CONSTANTS, Alignment, Extent
from zero_jax._grad.microbatches.facts import BY_POSITION, SCATTERS, UNORDERED, Fact, Path, joined
from zero_jax._grad.microbatches.recipes import now
from zero_jax._grad.microbatches.row_indices import joins_columns, names_rows
from zero_jax._grad.microbatches.row_order import order_after
from zero_jax._jaxpr.interpret import has_derivative, is_integer, shape_of
from zero_jax._jaxpr.primitives import ELEMENTWISE, named, operation_of
from zero_jax._jaxpr.rewrite import Atom, variables
from zero_jax._jaxpr.subjaxprs import bodies, construct_of

_CUTS = named("dynamic_slice slice")
_UPDATES = SCATTERS | {lax.dynamic_update_slice_p}
# Larger arrays, such as attention masks, would take the host long to compute for the whole batch.
_MAX_SIZE = 2**23


class RowConstants:
    """The values of one jaxpr that are made of constants alone.

    `kept_apart` gets the arrangements that meet rows in no known order. The sum of such a mask must
    then be the micro-batch's own too.
    """

    def __init__(
        self,
        alignment: Alignment,
        kept_apart: set[Path],
        caller: "tuple[RowConstants, JaxprEqn] | None",
    ):
        self._alignment, self._kept_apart, self._caller = alignment, kept_apart, caller
        self._made: dict[Var, frozenset[Path]] = {}
        self._settled: set[tuple[JaxprEqn, int]] = set()
        self._found: dict[tuple[int, int | None, bool], tuple[Fact, Any] | None] = {}

    def record(self, eqn: JaxprEqn, path: Path, inner: Iterable["RowConstants"]) -> None:
        """Notes the results of an equation, if all of its operands are constants."""
        found = list(map(self._arrangements, eqn.invars))
        is_constant = None not in found and all(map(self._is_plain_array, eqn.outvars))
        if not is_constant or any((eqn, i) in self._settled for i in range(len(found))):
            return
        found += [x for body in inner for x in body._made.values()]
        found += [frozenset([path])] if self._arranges(eqn) else []
        self._made |= dict.fromkeys(eqn.outvars, frozenset().union(*filter(None, found)))

    def given(self, eqn: JaxprEqn, operand: int) -> tuple[Fact, Any] | None:
        """The fact about a literal or a NumPy array that depends on the size, and its value."""
        if (found := self._alignment.constant(eqn, operand)) is None:
            return None
        value, extent = found
        if extent > Extent.ROWS:
            return Fact(rows=True).apart(eqn), None
        if extent and np.any(np.asarray(value) != np.ravel(value)[0]):
            return BY_POSITION._replace(is_strided=True), value
        return Fact(rows=bool(extent), has_whole=True), value

    def met(self, eqn: JaxprEqn, operand: int, facts: Sequence[Fact]) -> tuple[Fact, Any] | None:
        """The fact about a constant that meets other values, and its whole value if it needs one.

        That is in the order of the micro-batches. None leaves the operand to the other rules.
        """
        alignment, atom, fact = self._alignment, eqn.invars[operand], facts[operand]
        arrangements = self._arrangements(atom)
        if arrangements is None or not (arrangements or fact.positional):
            return None
        if eqn not in alignment.eqns or self._may_be_index(eqn, operand):
            return None
        others = [i for i, x in enumerate(eqn.invars) if self._arrangements(x) is None]
        grows = not others and any(map(_is_large, alignment.eqns[eqn].outvars))
        if not (others or grows or eqn in alignment.seams):
            return None
        sizes = self._row_sizes(eqn, operand)
        met = joined([facts[i] for i in others if sizes & self._row_sizes(eqn, i)])
        if not arrangements and met.runs in (None, UNORDERED, fact.runs):
            return None
        is_ordered = not (met.separate or met.runs == UNORDERED or arrangements & self._kept_apart)
        key = id(alignment.eqns[eqn].invars[operand]), met.runs, grows  # A literal has no hash.
        if is_ordered and key not in self._found:
            self._found[key] = self._compute(eqn, operand, met.runs, grows)
        if not (is_ordered and self._found[key]):
            self._kept_apart |= arrangements
            self._settled.discard((eqn, operand))
            return fact.losing(eqn), None
        self._settled.add((eqn, operand))
        return self._found[key]

    def is_weighting(self, atom: Atom) -> bool:
        return bool(self._arrangements(atom)) and not is_integer(atom)

    def _arrangements(self, atom: Atom) -> frozenset[Path] | None:
        """Those that a constant has been through. None for any other value."""
        if isinstance(atom, Literal) or self._alignment.is_given(atom):
            return frozenset() if self._is_plain_array(atom) else None
        if atom in self._made or self._caller is None:
            return self._made.get(atom)
        outer, call = self._caller
        if (i := self._inputs.get(atom)) is None:
            return None
        found = outer._arrangements(call.invars[i])
        return frozenset() if (call, i) in outer._settled else found

    @functools.cached_property
    def _inputs(self) -> dict[Var, int]:
        assert self._caller is not None
        if construct_of(call := self._caller[1]) not in PASS_CONSTANTS:
            return {}
        ports = bodies(call)[0].inputs
        return {x: port.position for x, port in zip(self._alignment.inputs, ports, strict=True)}

    def _is_plain_array(self, atom: Atom) -> bool:
        """Random numbers and matrices over pairs of rows have rules of their own."""
        dtype = getattr(atom.aval, "dtype", jax.dtypes.extended)
        return not (jnp.issubdtype(dtype, jax.dtypes.extended) or self._alignment.is_square(atom))

    def _arranges(self, eqn: JaxprEqn) -> bool:
        alignment, op = self._alignment, operation_of(eqn)
        extents = set(map(alignment.extent, eqn.outvars)) - {None}
        if eqn not in alignment.eqns or not extents <= {Extent.FIXED, Extent.ROWS}:
            return bool(extents - {Extent.FIXED})
        if bodies(eqn) or not eqn.invars:
            return False
        if op in _UPDATES:
            update = 1 if op is lax.dynamic_update_slice_p else 2
            return self._row_sizes(eqn, 0) != self._row_sizes(eqn, update)
        is_cut = op in _CUTS and not self._row_sizes(eqn, 0)
        return (is_cut and Extent.ROWS in extents) or order_after(eqn, 1, alignment).runs != 1

    def _may_be_index(self, eqn: JaxprEqn, operand: int) -> bool:
        has_labels = not all(names_rows(eqn, operand, self._alignment))
        is_value = has_labels or joins_columns(eqn) or operation_of(eqn) in ELEMENTWISE
        return is_integer(eqn.invars[operand]) and not is_value

    def _row_sizes(self, eqn: JaxprEqn, operand: int) -> set[int]:
        return {shape_of(eqn.invars[operand])[x] for x in self._alignment.row_dims(eqn, operand)}

    def _compute(
        self, eqn: JaxprEqn, operand: int, runs: int | None, grows: bool
    ) -> tuple[Fact, Any] | None:
        alignment = self._alignment
        other, dims = alignment.eqns[eqn].invars[operand], alignment.row_dims(eqn, operand)[:1]
        shape = shape_of(eqn.invars[operand])
        is_even = shape_of(other) == tuple(
            x * alignment.count ** (i in dims) for i, x in enumerate(shape)
        )
        if not is_even or _is_large(other) or any(shape[x] % (runs or 1) for x in dims):
            return None
        own, whole = (alignment.recipe(eqn, operand, whole=side) for side in (False, True))
        if not (own and whole):
            return None
        values = now(lambda: (own(), whole()))
        if dims:
            return _by_position(values[0], values[1], dims[0], runs, grows)
        return (Fact(), None) if np.array_equal(*values) else (Fact(has_whole=True), values[1])


def is_cut_from_table(eqn: JaxprEqn, operands: Fact, alignment: Alignment) -> bool:
    """As `weights[:len(x)]` is. Tracing leaves the whole batch's slice out if it takes all."""
    if operation_of(eqn) not in _CUTS or operands.rows or operands.pooled:
        return False
    is_table = has_derivative(eqn) and not any(map(alignment.extent, variables(eqn.invars)))
    table, result = (math.prod(shape_of(x)) for x in (eqn.invars[0], eqn.outvars[0]))
    is_table &= eqn in alignment.eqns or table == alignment.count * result
    return is_table and alignment.extent(eqn.outvars[0]) is Extent.ROWS


def _is_large(atom: Atom) -> bool:
    return math.prod(shape_of(atom)) > _MAX_SIZE


def _by_position(own: Any, whole: Any, dim: int, runs: int | None, grows: bool) -> tuple[Fact, Any]:
    """If no rows are met, the order is the one in which each micro-batch's own value is right."""
    size = own.shape[dim]

    def in_order(runs: int) -> Any:
        parts = whole.reshape(*whole.shape[:dim], runs, -1, size // runs, *whole.shape[dim + 1 :])
        return parts.swapaxes(dim, dim + 1).reshape(whole.shape)

    def fits(runs: int) -> bool:
        parts = np.split(in_order(runs), whole.shape[dim] // size, dim)
        return all(np.array_equal(own, part) for part in parts)

    if fits(runs or 1):
        return Fact(rows=True, runs=runs), None
    pieces = next((x for x in range(2, size + 1) if size % x == 0 and fits(x)), None)
    if pieces and grows:  # As the biases of attention heads do. Both versions would be costly.
        return Fact(rows=True, runs=pieces), None
    runs = runs or pieces or 1
    return BY_POSITION._replace(runs=runs, in_pieces=bool(pieces), is_strided=True), in_order(runs)
