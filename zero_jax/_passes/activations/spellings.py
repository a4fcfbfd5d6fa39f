"""Other spellings of the operations that hide which entry of a result comes from where."""

import concurrent.futures
import functools
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, primitives

from zero_jax._jaxpr import compat
from zero_jax._jaxpr.interpret import aval_of, bind, interpret, shape_of
from zero_jax._jaxpr.rewrite import Atom
from zero_jax._jaxpr.subjaxprs import Construct, bodies, construct_of

Producer = Callable[[Atom], JaxprEqn | None]


def respelled(eqn: JaxprEqn, producer: Producer) -> Callable[..., Any] | None:
    """A function of the equation's operands that gives its very result, and has factors."""
    if eqn.primitive is lax.iota_p and len(eqn.params["shape"]) > 1:
        return functools.partial(_iota, **eqn.params)
    if eqn.primitive is primitives.random_bits_p and _is_positional(eqn):
        return functools.partial(_random_bits, eqn.params["bit_width"], eqn.params["shape"])
    if eqn.primitive is lax.slice_p and len(dims := _sliced_dims(eqn)) > 1:
        return functools.partial(_slice_by_dims, eqn, dims)
    if eqn.primitive is lax.gather_p and (counted := _counted_indices(eqn, producer)):
        return functools.partial(_batched_gather, eqn, counted)
    if construct_of(eqn) is Construct.CUSTOM_JVP and _is_softmax(eqn):
        return lambda *operands: interpret(bodies(eqn)[0].jaxpr, operands, _with_fixed_maximum)
    return None


def _is_softmax(eqn: JaxprEqn) -> bool:
    """Whether it is JAX's own, whose rule is no other than the derivative of its body."""
    source = next((body.jaxpr.jaxpr.debug_info.func_src_info for body in bodies(eqn)), "")
    return source.startswith(f"_softmax at {os.path.dirname(jax.__file__)}")


def _with_fixed_maximum(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    """A softmax does not depend on its shift. As separate equations, it can be tiled by keys."""
    results = bind(eqn, operands)
    return lax.stop_gradient(results) if eqn.primitive is lax.reduce_max_p else results


def _sliced_dims(eqn: JaxprEqn) -> list[int]:
    pairs = zip(shape_of(eqn.invars[0]), shape_of(eqn.outvars[0]), strict=True)
    return [dim for dim, (before, after) in enumerate(pairs) if before != after]


def _slice_by_dims(eqn: JaxprEqn, dims: list[int], x: jax.Array) -> jax.Array:
    starts, limits, strides = (
        eqn.params[name] for name in ("start_indices", "limit_indices", "strides")
    )
    for dim in dims:
        x = lax.slice_in_dim(x, starts[dim], limits[dim], strides[dim] if strides else 1, dim)
    return x


def _iota(*, dtype: Any, shape: tuple[int, ...], dimension: int, sharding: Any) -> jax.Array:
    """A vector of positions, which a tile can take its own of."""
    positions = lax.iota(dtype, shape[dimension])
    return lax.broadcast_in_dim(positions, shape, (dimension,), out_sharding=sharding)


def _is_positional(eqn: JaxprEqn) -> bool:
    if aval_of(eqn.invars[0]).dtype != jax.random.key_dtype("threefry2x32"):
        return False
    is_plain = len(eqn.outvars) == 1 and not any(aval_of(eqn.outvars[0]).sharding.spec)
    if not is_plain or len(eqn.params["shape"]) < 2:
        return False
    return compat.is_threefry_partitionable(eqn) and _draws_as_jax_does()


@functools.cache
def _draws_as_jax_does() -> bool:
    """A release of JAX may change its bits, and dropout must not change with the budget."""

    def agree() -> jax.Array:
        key = jax.random.key(1, impl="threefry2x32")
        return (_random_bits(32, (2, 3), key) == jax.random.bits(key, (2, 3), np.uint32)).all()

    # In a thread of its own, it is outside the caller's trace and mesh.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: bool(jax.jit(agree)())).result()


def _random_bits(bit_width: int, shape: tuple[int, ...], keys: jax.Array) -> jax.Array:
    """Threefry hashes each entry's flat index, so a tile can draw its part of the whole array."""
    full, words = (*keys.shape, *shape), jax.random.key_data(keys)
    key = (lax.broadcast_in_dim(words[..., i], full, range(keys.ndim)) for i in range(2))
    index = (jnp.broadcast_to(word, full) for word in flat_index(shape))
    first, second = primitives.threefry2x32_p.bind(*key, *index)
    if bit_width == 64:
        return first.astype(np.uint64) << 32 | second.astype(np.uint64)
    return (first ^ second).astype(f"uint{bit_width}")


def flat_index(shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """The high and low 32 bits of each entry's index in row-major order."""
    high = low = jnp.zeros((), jnp.uint32)
    for dim, size in enumerate(shape):
        stride, others = math.prod(shape[dim + 1 :]), [d for d in range(len(shape)) if d != dim]
        if math.prod(shape) <= 2**32:
            low += jnp.expand_dims(lax.iota(np.uint32, size) * np.uint32(stride % 2**32), others)
            continue
        terms = np.expand_dims(np.arange(size, dtype=np.uint64) * np.uint64(stride), others)
        low += terms.astype(np.uint32)
        high += (terms >> np.uint64(32)).astype(np.uint32) + (low < terms.astype(np.uint32))
    return high, low


def _counted_indices(eqn: JaxprEqn, producer: Producer) -> dict[int, int]:
    """In `x[arange(n), labels]`, the indices that only count, and the dimension of each."""
    numbers, joined = eqn.params["dimension_numbers"], producer(eqn.invars[1])
    shape, indices = map(shape_of, eqn.invars)
    if joined is None or joined.primitive is not lax.concatenate_p:
        return {}
    if joined.params["dimension"] != len(indices) - 1 or len(joined.invars) != indices[-1]:
        return {}
    counted: dict[int, int] = {}
    for i, dim in enumerate(numbers.start_index_map):
        along = _counts_along(joined.invars[i], producer)
        is_whole = along is not None and indices[along] == shape[dim] > 1
        if (
            is_whole
            and dim in numbers.collapsed_slice_dims
            and along not in (*counted.values(), *numbers.start_indices_batching_dims)
        ):
            counted[i] = along  # type: ignore[assignment]
    return counted if len(counted) < indices[-1] else {}


def _counts_along(atom: Atom, producer: Producer) -> int | None:
    """The dimension along which an array is 0, 1, 2 and so on, whatever the other indices."""
    eqn = producer(atom)
    if eqn is None:
        return None
    if eqn.primitive is lax.iota_p:
        return eqn.params["dimension"] if aval_of(atom).dtype.itemsize >= 4 else None
    if eqn.primitive is lax.broadcast_in_dim_p:
        if (dim := _counts_along(eqn.invars[0], producer)) is None:
            return None
        target = eqn.params["broadcast_dimensions"][dim]
        return target if shape_of(atom)[target] == shape_of(eqn.invars[0])[dim] else None
    if eqn.primitive is lax.select_n_p and (test := producer(eqn.invars[0])):
        # NumPy's indexing wraps negative indices, of which a count has none.
        is_sign = test.primitive is lax.lt_p and test.invars[0] is eqn.invars[1]
        if is_sign and isinstance(test.invars[1], Literal) and test.invars[1].val == 0:
            return _counts_along(eqn.invars[1], producer)
    return None


def _batched_gather(
    eqn: JaxprEqn, counted: dict[int, int], operand: jax.Array, indices: jax.Array
) -> jax.Array:
    numbers = eqn.params["dimension_numbers"]
    others = [i for i in range(indices.shape[-1]) if i not in counted]
    old = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    batching = dict(
        sorted([*old, *((numbers.start_index_map[i], at) for i, at in counted.items())])
    )
    batched = lax.GatherDimensionNumbers(
        numbers.offset_dims,
        tuple(dim for dim in numbers.collapsed_slice_dims if dim not in batching),
        tuple(numbers.start_index_map[i] for i in others),
        tuple(batching),
        tuple(batching.values()),
    )
    indices = jnp.concatenate([indices[..., i : i + 1] for i in others], -1)
    params = {"dimension_numbers": batched, "indices_are_sorted": False, "unique_indices": False}
    return lax.gather_p.bind(operand, indices, **eqn.params | params)
