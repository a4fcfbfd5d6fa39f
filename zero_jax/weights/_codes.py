"""Turns one weight into codes and scales: their shapes, their layout and their values."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zero_jax._core.disk_array import AbstractDiskArray, is_on_disk
from zero_jax._core.encodings import encoding_of
from zero_jax._core.memory import to_device
from zero_jax._core.mesh import Axes, as_names
from zero_jax._core.padding import Padded, Shape, pad_to
from zero_jax._core.quantized import BLOCK, FORMATS, Quantized, resized
from zero_jax._core.stored import array_of, decode, is_stored, with_array


def described(weight: Any, format: str, layer_axis: int | None = None) -> Quantized:
    """What a weight becomes, with abstract arrays that lie as `zero.shard` would put them."""
    shape = tuple(weight.shape)
    axis = _block_axis(shape, layer_axis)

    def part(per_entry: int, dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(resized(shape, axis, -(-shape[axis] // per_entry)), dtype)

    codes, scales = part(FORMATS[format].per_byte, np.uint8), part(BLOCK, weight.dtype)
    plain, array = Quantized(codes, scales, format, axis, shape[axis]), array_of(weight)
    sharding = None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding):
        on_one = sharding if sharding is not None and sharding.num_devices == 1 else None
        return jax.tree.map(lambda x: x.update(sharding=on_one), plain)
    axes, encoding = Axes(sharding.mesh, ()), encoding_of(plain, ())  # type: ignore[arg-type]
    assert encoding
    entries = [*map(as_names, sharding.spec), *[()] * (len(shape) - len(sharding.spec))]
    moved, entries[axis] = entries[axis], ()
    entries[encoding.dim_to_shard(axis, axes.size(moved))] += moved

    def placed(x: jax.ShapeDtypeStruct) -> Any:
        counts = map(axes.size, entries)
        padded = tuple(-(-size // n) * n for size, n in zip(x.shape, counts, strict=True))
        at = sharding.update(spec=axes.spec(entries))
        if is_on_disk(array):
            own: Any = AbstractDiskArray(padded, x.dtype, at, array.offload_dir)
        else:
            own = x.update(shape=padded, sharding=at)
        return own if padded == x.shape else Padded(own, x.shape)

    return jax.tree.map(placed, plain)


def _block_axis(shape: Shape, layer_axis: int | None) -> int:
    """A kernel's inputs, unless another axis needs fewer scales. A stack's layers stay apart."""
    layer_axis = 0 if layer_axis is None and len(shape) > 2 else layer_axis
    axes = [dim - len(shape) for dim in range(len(shape)) if dim != layer_axis]
    return min(axes, key=lambda x: (-(-shape[x] // BLOCK) / shape[x], x != -2, -x))


def scales_of(x: Any, axis: int) -> Any:
    """The largest magnitude in each block of a NumPy or a JAX array."""
    return abs(_blocks(x, axis)).max(axis).astype(x.dtype)


def codes_of(x: Any, axis: int, format: str) -> Any:
    """The nearest level to each entry of a NumPy or a JAX array, packed into bytes."""
    form, blocks, xp = FORMATS[format], _blocks(x, axis), np if isinstance(x, np.ndarray) else jnp
    largest = abs(blocks).max(axis, keepdims=True)
    shares = blocks / xp.where(largest == 0, 1, largest)
    if form.levels is None:
        codes = (xp.rint(shares * form.zero) + form.zero).astype(np.uint8)
    else:
        codes, levels = xp.zeros(shares.shape, np.uint8), np.array(form.levels)
        for edge in (levels[1:] + levels[:-1]) / 2:
            codes += shares > float(edge)
    codes = codes.reshape(resized(x.shape, axis, -1))

    def along(part: slice) -> Any:
        return codes[(..., part, *[slice(None)] * (-axis - 1))]

    if form.per_byte == 1:
        return along(slice(x.shape[axis]))
    end = x.shape[axis] + x.shape[axis] % 2
    return along(slice(0, end, 2)) << 4 | along(slice(1, end, 2))


def _blocks(x: Any, axis: int) -> Any:
    """Splits `axis` in two, of which the one within a block then has that index."""
    dim, count = axis % x.ndim, -(-x.shape[axis] // BLOCK)
    wide = x.astype(np.float64 if x.dtype == np.float64 else np.float32)
    whole = pad_to(wide, resized(x.shape, axis, count * BLOCK))
    return whole.reshape(*x.shape[:dim], count, BLOCK, *x.shape[dim + 1 :])


def encoded(weight: Any, like: Quantized) -> Quantized:
    """Quantizes a weight that is in memory, where it lies."""
    array = array_of(weight)
    if isinstance(array, np.ndarray):
        return _encoded(decode(weight), like)
    shardings = jax.tree.map(lambda x: x.sharding, like)
    if isinstance(array, jax.core.Tracer):
        return _encoded(decode(jax.tree.map(to_device, weight)), like)
    leaves, structure = jax.tree.flatten(like)
    return jax.jit(_on_mesh, static_argnums=(1, 2), out_shardings=shardings)(
        weight, structure, tuple(leaves)
    )


def _encoded(x: Any, like: Quantized) -> Quantized:
    def stored(part: Any, values: Any) -> Any:
        return with_array(part, pad_to(values, part.array.shape)) if is_stored(part) else values

    return dataclasses.replace(
        like,
        codes=stored(like.codes, codes_of(x, like.axis, like.format)),
        scales=stored(like.scales, scales_of(x, like.axis)),
    )


def _on_mesh(weight: Any, structure: Any, types: tuple[jax.ShapeDtypeStruct, ...]) -> Quantized:
    like, sharding = jax.tree.unflatten(structure, types), types[0].sharding
    weight = jax.tree.map(to_device, weight)
    if not isinstance(sharding, jax.NamedSharding):
        return _encoded(decode(weight), like)
    axes = Axes(sharding.mesh, ())  # type: ignore[arg-type]
    weight = axes.enter(weight)
    with axes.auto_mode():
        result = _encoded(decode(weight), like)
    return jax.tree.map(functools.partial(axes.leave, spec=sharding.spec), result)
