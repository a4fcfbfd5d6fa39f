"""Bounds on the entries of a value, from interval arithmetic on the equations that make it.

They tell which scores a mask hides without making the mask, which may have 10^12 entries.
"""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from zero_jax._jaxpr.dimensions import dimension_map
from zero_jax._jaxpr.interpret import aval_of, shape_of
from zero_jax._jaxpr.primitives import HINTS, Operation, named, operation_of
from zero_jax._jaxpr.rewrite import Atom
from zero_jax._passes.activations.program import Program

# What a model that masks with -1e9 takes for granted about the product of a query and a key.
LARGEST_PRODUCT = 1e8
_DEEPEST = 40
_SAME_VALUES = HINTS | named(
    "broadcast_in_dim convert_element_type pvary reshape squeeze stop_gradient transpose"
)


class Range(NamedTuple):
    """From `low` to `high`, both included. As arrays, they are many ranges at once."""

    low: Any
    high: Any


_ANY = Range(-np.inf, np.inf)


def bounds(
    program: Program, atom: Atom, indices: Mapping[int, Range], product: JaxprEqn | None = None
) -> Range:
    """Bounds the entries whose indices lie in those ranges. Other dimensions are taken whole.

    `product` is the matmul of queries and keys, the only one that is taken to be bounded.
    """
    ranges = list(indices.values())

    @functools.cache
    def of_variable(var: Var, dims: tuple[int | None, ...], depth: int) -> Range:
        own = {dim: x for dim, x in zip(dims, ranges, strict=True) if dim is not None}
        if var not in program.producer or depth > _DEEPEST:
            return _ANY
        eqn = program.producer[var].eqn
        if eqn.primitive is lax.iota_p:
            dim = eqn.params["dimension"]
            return own.get(dim, Range(0, shape_of(var)[dim] - 1))
        if eqn is product:
            is_float = jnp.issubdtype(aval_of(var).dtype, jnp.floating)
            return Range(-LARGEST_PRODUCT, LARGEST_PRODUCT) if is_float else _ANY
        if (rule := _RULES.get(operation_of(eqn))) is None:
            return _ANY
        return rule(*(of(x, _sources(eqn, i, dims), depth + 1) for i, x in enumerate(eqn.invars)))

    def of(atom: Atom, dims: tuple[int | None, ...], depth: int) -> Range:
        if isinstance(atom, Literal):
            return _in_dtype(_of_literal(atom), aval_of(atom).dtype)
        return _in_dtype(of_variable(atom, dims, depth), aval_of(atom).dtype)

    with np.errstate(all="ignore"):
        return of(atom, tuple(indices), 0)


def _sources(eqn: JaxprEqn, operand: int, dims: tuple[int | None, ...]) -> tuple[int | None, ...]:
    """An operand that is broadcast along a dimension, or reshaped across it, is taken whole."""
    targets = dimension_map(eqn, operand)
    shape, result = shape_of(eqn.invars[operand]), shape_of(eqn.outvars[0])
    found = {to: d for d, to in enumerate(targets) if to is not None and shape[d] == result[to]}
    return tuple(None if dim is None else found.get(dim) for dim in dims)


def _of_literal(literal: Literal) -> Range:
    is_real = _is_real(aval_of(literal).dtype) and not shape_of(literal)
    return Range(literal.val, literal.val) if is_real else _ANY


def _is_real(dtype: Any) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))


def _in_dtype(x: Range, dtype: Any) -> Range:
    """Rounding keeps the order of numbers. An integer that overflows could be any."""
    if not _is_real(dtype):
        return _ANY
    low, high = (np.asarray(end, np.float64) for end in x)
    if jnp.issubdtype(dtype, jnp.bool_):
        return Range(1.0 * ((low > 0) | (high < 0)), 1.0 * ((low != 0) | (high != 0)))
    if jnp.issubdtype(dtype, jnp.floating):
        low, high = (end.astype(dtype).astype(np.float64) for end in (low, high))
        is_valid, widest = low <= high, _ANY
    else:
        low, high = np.trunc(low), np.trunc(high)
        widest = Range(float(jnp.iinfo(dtype).min), float(jnp.iinfo(dtype).max))
        is_valid = (low >= max(widest.low, -(2**53))) & (high <= min(widest.high, 2**53))
    return Range(np.where(is_valid, low, widest.low), np.where(is_valid, high, widest.high))


def _at_corners(fn: Callable[..., Any]) -> Callable[..., Range]:
    """For a function that is monotonic in each operand while the others are fixed."""

    def rule(*operands: Range) -> Range:
        values = [1.0 * fn(*corner) for corner in itertools.product(*operands)]
        return Range(functools.reduce(np.minimum, values), functools.reduce(np.maximum, values))

    return rule


def _quotient(a: Range, b: Range) -> Range:
    has_zero, found = (b.low <= 0) & (b.high >= 0), _at_corners(np.divide)(a, b)
    return Range(np.where(has_zero, -np.inf, found.low), np.where(has_zero, np.inf, found.high))


def _magnitude(a: Range) -> Range:
    return Range(np.maximum(np.maximum(a.low, -a.high), 0), np.maximum(-a.low, a.high))


def _equal(a: Range, b: Range) -> Range:
    is_certain = (a.low == b.high) & (a.high == b.low)
    return Range(1.0 * is_certain, 1.0 * ((a.low <= b.high) & (b.low <= a.high)))


def _negation(a: Range) -> Range:
    return Range(1 - a.high, 1 - a.low)


def _selection(which: Range, *cases: Range) -> Range:
    low, high = np.inf, -np.inf
    for i, case in enumerate(cases):
        may_be = (which.low <= i) & (i <= which.high)
        low = np.where(may_be, np.minimum(low, case.low), low)
        high = np.where(may_be, np.maximum(high, case.high), high)
    return Range(low, high)


def _on_bits(fn: Callable[..., Any]) -> Callable[[Range, Range], Range]:
    def rule(a: Range, b: Range) -> Range:
        are_bits = (np.minimum(a.low, b.low) >= 0) & (np.maximum(a.high, b.high) <= 1)
        low, high = _at_corners(fn)(a, b)
        return Range(np.where(are_bits, low, -np.inf), np.where(are_bits, high, np.inf))

    return rule


_RULES: dict[Operation, Callable[..., Range]] = {
    **dict.fromkeys(_SAME_VALUES, lambda x, *_: x),
    lax.abs_p: _magnitude,
    lax.add_p: _at_corners(np.add),
    lax.and_p: _on_bits(np.minimum),
    lax.div_p: _quotient,
    lax.eq_p: _equal,
    lax.ge_p: _at_corners(np.greater_equal),
    lax.gt_p: _at_corners(np.greater),
    lax.le_p: _at_corners(np.less_equal),
    lax.lt_p: _at_corners(np.less),
    lax.max_p: _at_corners(np.maximum),
    lax.min_p: _at_corners(np.minimum),
    lax.mul_p: _at_corners(np.multiply),
    lax.ne_p: lambda a, b: _negation(_equal(a, b)),
    lax.neg_p: _at_corners(np.negative),
    lax.or_p: _on_bits(np.maximum),
    lax.select_n_p: _selection,
    lax.sqrt_p: _at_corners(np.sqrt),
    lax.sub_p: _at_corners(np.subtract),
    lax.tanh_p: _at_corners(np.tanh),
}
