"""Along which dimensions a primitive, given slices of its operands, computes slices of its results.

Unlike those of `dimensions`, these rules are proofs: a program is cut up on their word.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.extend.core import JaxprEqn

from zero_jax._jaxpr.dimensions import DimensionMap, dimension_map, divisible_dims
from zero_jax._jaxpr.interpret import shape_of
from zero_jax._jaxpr.primitives import POINTWISE, REDUCTIONS, Operation, named, operation_of

Shape = tuple[int, ...]


class Cut(NamedTuple):
    """Where an axis of length `n` lies in an array: `dim`, seen as `[outer, n, inner]`."""

    dim: int
    outer: int = 1
    inner: int = 1

    def resized(self, shape: Sequence[int], length: int) -> Shape:
        return (*shape[: self.dim], self.outer * length * self.inner, *shape[self.dim + 1 :])


class Factor(NamedTuple):
    """One index of an equation's loop nest, as in an einsum: where each array has it, if at all."""

    operands: tuple[Cut | None, ...]
    results: tuple[Cut | None, ...]

    @property
    def cuts(self) -> tuple[Cut | None, ...]:
        return self.operands + self.results

    @property
    def reduces(self) -> bool:
        return any(self.operands) and not any(self.results)


def factor_of(eqn: JaxprEqn, position: int, cut: Cut, length: int) -> Factor | None:
    """The factor that is `cut` in one of `[*eqn.invars, *eqn.outvars]`, if there is one."""
    n_operands = len(eqn.invars)
    if eqn.primitive is lax.reshape_p:
        return _of_reshape(eqn, position, cut, length)
    for dims in _factors(eqn):
        if dims[position] == cut.dim:
            cuts = [None if dim is None else cut._replace(dim=dim) for dim in dims]
            return Factor(tuple(cuts[:n_operands]), tuple(cuts[n_operands:]))
    return None


def resized_params(eqn: JaxprEqn, operand: Shape, result: Shape) -> dict[str, Any]:
    """An equation's params for new shapes of its first operand and result, along its factors."""
    params = dict(eqn.params)
    if eqn.primitive in (lax.broadcast_in_dim_p, lax.iota_p):
        params["shape"] = result
    elif eqn.primitive is lax.reshape_p:
        params["new_sizes"] = result
    for name in {"limit_indices", "slice_sizes"} & params.keys():
        triples = zip(params[name], shape_of(eqn.invars[0]), operand, strict=True)
        params[name] = tuple(new if size == old else size for size, old, new in triples)
    return params


def _of_reshape(eqn: JaxprEqn, position: int, cut: Cut, length: int) -> Factor | None:
    shapes = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
    before, other = math.prod(shapes[position][: cut.dim]) * cut.outer, shapes[1 - position]
    for dim, size in enumerate(other if eqn.params["dimensions"] is None and all(other) else ()):
        outer, rest = divmod(before, math.prod(other[:dim]))
        if outer and not rest and size % (outer * length) == 0:
            found = Cut(dim, outer, size // (outer * length))
            return Factor((found,), (cut,)) if position else Factor((cut,), (found,))
    return None


def _factors(eqn: JaxprEqn) -> Iterable[DimensionMap]:
    """For each factor, its dimension in each operand and then in each result."""
    op = operation_of(eqn)
    if op in _SCATTERS:
        yield from _of_scatter(eqn)
    elif op in _PARALLEL:
        maps = [dimension_map(eqn, i) for i in range(len(eqn.invars))]
        for dim in _PARALLEL[op](eqn):
            sources = [targets.index(dim) if dim in targets else None for targets in maps]
            yield sources + [dim] * len(eqn.outvars)
    if eqn.primitive is lax.dot_general_p:
        yield from ([*pair, None] for pair in zip(*eqn.params["dimension_numbers"][0], strict=True))
    elif op in COMBINED:
        yield from ([axis, None] for axis in eqn.params["axes"])


def _all(eqn: JaxprEqn) -> range:
    return range(len(shape_of(eqn.outvars[0])))


def _but(param: str) -> Callable[[JaxprEqn], list[int]]:
    def dims(eqn: JaxprEqn) -> list[int]:
        given = eqn.params.get(param, -1)
        taken = [d % len(_all(eqn)) for d in (given if isinstance(given, tuple) else [given])]
        return [dim for dim in _all(eqn) if dim not in taken]

    return dims


def _whole_in(operand: int) -> Callable[[JaxprEqn], list[int]]:
    def dims(eqn: JaxprEqn) -> list[int]:
        shape, result = shape_of(eqn.invars[operand]), shape_of(eqn.outvars[0])
        return [dim for dim in _all(eqn) if shape[dim] == result[dim]]

    return dims


def _unpadded(eqn: JaxprEqn) -> list[int]:
    return [dim for dim, padding in enumerate(eqn.params["padding_config"]) if not any(padding)]


def _of_gather(eqn: JaxprEqn) -> list[int]:
    numbers = eqn.params["dimension_numbers"]
    kept = (d for i, d in enumerate(dimension_map(eqn, 0)) if i not in numbers.start_index_map)
    return [*divisible_dims(eqn), *(d for d in kept if d is not None and d in numbers.offset_dims)]


def _of_scatter(eqn: JaxprEqn) -> Iterable[DimensionMap]:
    numbers = eqn.params["dimension_numbers"]
    shape, _, updates = map(shape_of, eqn.invars)
    scattered = [d for d in range(len(updates)) if d not in numbers.update_window_dims]
    batching = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
    for dim, of_indices in zip(*batching, strict=True):
        yield [dim, of_indices, scattered[of_indices], dim]
    windows = (d for d in _all(eqn) if d not in (*numbers.inserted_window_dims, *batching[0]))
    for dim, of_updates in zip(windows, numbers.update_window_dims, strict=True):
        if shape[dim] == updates[of_updates] and dim not in numbers.scatter_dims_to_operand_dims:
            yield [dim, None, of_updates, dim]


def _of_convolution(eqn: JaxprEqn) -> list[int]:
    is_plain = eqn.params["batch_group_count"] == 1
    return [eqn.params["dimension_numbers"].out_spec[0]] if is_plain else []


# The reductions whose results on slices combine by the same reduction.
COMBINED = named("reduce_and reduce_max reduce_min reduce_or reduce_sum")
_SCATTERS = frozenset({lax.scatter_p, lax.scatter_add_p})
_PARALLEL: dict[Operation, Callable[[JaxprEqn], Iterable[int]]] = {
    **dict.fromkeys(POINTWISE | REDUCTIONS, _all),
    **dict.fromkeys(named("broadcast_in_dim dot_general squeeze transpose unstack"), _all),
    **dict.fromkeys(named("cumlogsumexp cummax cummin cumprod cumsum split stack"), _but("axis")),
    lax.bitcast_convert_type_p: lambda eqn: _all(eqn)[: len(shape_of(eqn.invars[0]))],
    lax.top_k_p: _but("axis"),
    lax.concatenate_p: _but("dimension"),
    lax.iota_p: _but("dimension"),
    lax.sort_p: _but("dimension"),
    lax.rev_p: _but("dimensions"),
    lax.slice_p: _whole_in(0),
    lax.dynamic_slice_p: _whole_in(0),
    lax.dynamic_update_slice_p: _whole_in(1),
    lax.pad_p: _unpadded,
    lax.gather_p: _of_gather,
    lax.conv_general_dilated_p: _of_convolution,
}
