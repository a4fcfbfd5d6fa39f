"""Slices a quantized weight before it is decoded, so that a stack is decoded a layer at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from zero_jax._core.quantized import dequantize_p, resized
from zero_jax._jaxpr.dimensions import dimension_map
from zero_jax._jaxpr.interpret import aval_of, shape_of
from zero_jax._jaxpr.primitives import ELEMENTWISE, named, operation, operation_of
from zero_jax._passes.gather import lazy
from zero_jax._passes.gather.lazy import Lazy, is_lazy

_REARRANGING = named("dynamic_slice reshape slice split squeeze transpose unstack")
# The params of those that give a size for each dimension of the result.
_SIZES = ("limit_indices", "new_sizes", "slice_sizes")


def rearranged(eqn: JaxprEqn, operands: Sequence[Any], *, uneven: bool) -> list[Lazy] | None:
    """Applies an equation to the codes and the scales, unless it would cut into their blocks."""
    chain = _chain(operands[0]) if operation_of(eqn) in _REARRANGING else []
    if not chain or any(map(is_lazy, operands[1:])):
        return None
    axis, before, after = _axis(chain), shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
    target = dimension_map(eqn, 0)[axis]
    if target is None or after[target] != before[axis]:
        return None

    def moved(array: Lazy) -> list[Lazy]:
        size, dtype = array.op.shape[axis], array.op.dtype

        def retyped(var: Any, dim: int) -> Var:
            return Var(aval_of(var).update(shape=resized(shape_of(var), dim, size), dtype=dtype))

        own = eqn.replace(
            invars=[retyped(eqn.invars[0], axis), *eqn.invars[1:]],
            outvars=[retyped(var, target) for var in eqn.outvars],
            params={
                k: resized(v, target, size) if k in _SIZES else v for k, v in eqn.params.items()
            },
        )
        return lazy.derive(own, [array, *operands[1:]], uneven=uneven)

    outputs = zip(eqn.outvars, *map(moved, chain[0].operands), strict=True)
    return [_rebuilt(chain, xs, shape_of(var), target - len(after)) for var, *xs in outputs]


def by_layer(
    x: Lazy, of_stack: Callable[[Lazy], tuple[Any, Callable[[Any], Lazy]]]
) -> tuple[Any, Callable[[Any], Lazy]] | None:
    """For a decoded stack, what to scan over and how to decode one slice of that.

    `of_stack` gives the same two things for the codes, and for the scales.
    """
    chain = _chain(x)
    if not chain or _axis(chain) == -len(x.op.shape):
        return None
    stacks, wraps = zip(*map(of_stack, chain[0].operands), strict=True)

    def layer(slices: Sequence[Any]) -> Lazy:
        arrays = [wrap(part) for wrap, part in zip(wraps, slices, strict=True)]
        return _rebuilt(chain, arrays, x.op.shape[1:], _axis(chain))

    return stacks, layer


def _chain(x: Any) -> list[Lazy]:
    """A decoding and the casts or arithmetic with scalars that lead from it to `x`, or nothing."""
    if not is_lazy(x) or x.op.call is None:
        return []
    if x.op.call.primitive is dequantize_p:
        return [x] if all(map(is_lazy, x.operands)) else []
    arrays = [y for y in x.operands if is_lazy(y) or jnp.ndim(y)]
    if operation(x.op.call.primitive) not in ELEMENTWISE - {lax.copy_p} or len(arrays) != 1:
        return []
    return [*earlier, x] if (earlier := _chain(arrays[0])) else []


def _axis(chain: Sequence[Lazy]) -> int:
    assert chain[0].op.call
    return dict(chain[0].op.call.params)["axis"]


def _rebuilt(
    chain: Sequence[Lazy], arrays: Sequence[Lazy], shape: tuple[int, ...], axis: int
) -> Lazy:
    first = chain[0].op
    assert first.call
    node = Lazy(first._replace(shape=shape, call=first.call.updated(axis=axis)), tuple(arrays))
    for step in chain[1:]:
        operands = tuple(node if is_lazy(x) else x for x in step.operands)
        node = Lazy(step.op._replace(shape=shape), operands)
    return node
