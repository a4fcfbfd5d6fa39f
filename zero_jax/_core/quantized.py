"""Frozen weights that are kept as integer codes, and the primitive that decodes them."""

import dataclasses
import functools
from typing import Any, NamedTuple

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from zero_jax._core.padding import Shape, pad_to
from zero_jax._core.stored import decode

BLOCK = 64


class Format(NamedTuple):
    """A code stands for its level times the largest magnitude in its block.

    Attributes:
      bits: The size of a code.
      levels: What each code stands for, or None if they are evenly spaced from -1 to 1.
    """

    bits: int
    levels: tuple[float, ...] | None = None

    @property
    def per_byte(self) -> int:
        return 8 // self.bits

    @property
    def zero(self) -> int:
        """The code of 0. Of evenly spaced levels, as many lie on each side."""
        return 2 ** (self.bits - 1) - 1


# QLoRA (Dettmers et al., arXiv:2305.14314), Appendix E.
_NORMAL_FLOAT = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
FORMATS = {"int8": Format(8), "int4": Format(4), "nf4": Format(4, _NORMAL_FLOAT)}


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """A frozen weight as integer codes, with a scale for each block of 64 along one axis.

    A function under `zero.step`, `zero.value_and_grad` or `zero.apply` sees the decoded weight in
    its place, if it is in the first argument. Elsewhere, `jnp.asarray` and `np.asarray` decode it.

    Attributes:
      codes: `uint8`, with the weight's rank. A byte holds two 4-bit codes, neighbours along `axis`,
        of which the first is in the high bits.
      scales: The largest magnitude in each block, in the weight's dtype.
      format: "int8", "int4" or "nf4".
      axis: The axis along which blocks lie, counted from the last, which is -1.
      length: The weight's size along that axis. The last block may be short.
    """

    codes: Any
    scales: Any
    format: str
    axis: int
    length: int

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, int, int]]:
        arrays = [(jax.tree_util.DictKey(key), x) for key, x in arrays_of(self).items()]
        return arrays, (self.format, self.axis, self.length)

    @classmethod
    def tree_unflatten(cls, static: tuple[str, int, int], arrays: tuple[Any, Any]) -> "Quantized":
        return cls(arrays[0], arrays[1], *static)

    @property
    def shape(self) -> Shape:
        return resized(self.codes.shape, self.axis, self.length)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.scales.dtype

    def __jax_array__(self) -> jax.Array:
        codes, scales = decode(self.codes), decode(self.scales)
        if codes.dtype != np.uint8:
            raise TypeError(
                f"The codes of a quantized weight have been cast to {codes.dtype}. Leave "
                "`weights.Quantized` nodes out of a `jax.tree.map`, or cast with `zero.shard`."
            )
        params = {"format": self.format, "axis": self.axis, "length": self.length}
        return dequantize_p.bind(codes, scales, **params)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(jax.tree.map(np.asarray, self).__jax_array__(), dtype)

    def __getitem__(self, index: Any) -> jax.Array:
        """nnx reads a Variable as `variable[...]`."""
        return self.__jax_array__()[index]

    __iter__ = None


def arrays_of(x: Quantized) -> dict[str, Any]:
    """The key of the codes names their format, so that no checkpoint is restored as another."""
    return {f"{x.format}_codes": x.codes, "scales": x.scales}


def _restored(like: Quantized, state: dict[str, Any]) -> Quantized:
    codes, scales = flax.serialization.from_state_dict(arrays_of(like), state).values()
    return dataclasses.replace(like, codes=codes, scales=scales)


flax.serialization.register_serialization_state(
    Quantized, lambda x: flax.serialization.to_state_dict(arrays_of(x)), _restored
)


def is_quantized(x: Any) -> bool:
    return isinstance(x, Quantized)


def dequantize_all(tree: Any) -> Any:
    return jax.tree.map(
        lambda x: x.__jax_array__() if is_quantized(x) else x, tree, is_leaf=is_quantized
    )


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return tuple(size if dim == axis % len(shape) else n for dim, n in enumerate(shape))


@functools.partial(jax.jit, static_argnames=("format", "axis", "length"), inline=True)
def _dequantize(
    codes: jax.Array, scales: jax.Array, *, format: str, axis: int, length: int
) -> jax.Array:
    """Only broadcasts and elementwise operations, which every compiler makes one loop of."""
    form, wide = FORMATS[format], jnp.promote_types(scales.dtype, jnp.float32)
    axis, blocks = axis % codes.ndim, scales.shape[axis]
    before, after = codes.shape[:axis], codes.shape[axis + 1 :]
    codes = pad_to(codes, (*before, blocks * BLOCK // form.per_byte, *after))
    if form.per_byte == 2:
        shifts = np.array([4, 0], np.uint8).reshape(2, *[1] * len(after))
        codes = (jnp.expand_dims(codes, axis + 1) >> shifts) & 15
    codes = codes.reshape(*before, blocks, BLOCK, *after)
    if form.levels is None:
        levels = (codes.astype(wide) - form.zero) * (1 / form.zero)
    else:
        levels = _look_up(form.levels, codes, wide)
    weight = (levels * jnp.expand_dims(scales, axis + 1).astype(wide)).astype(scales.dtype)
    return lax.slice_in_dim(weight.reshape(*before, blocks * BLOCK, *after), 0, length, axis=axis)


def _look_up(table: tuple[float, ...], codes: jax.Array, dtype: Any) -> jax.Array:
    """A tree of selects, one level for each bit, since a TPU has no vector gather."""
    values: list[Any] = [np.asarray(x, dtype) for x in table]
    for bit in range(len(table).bit_length() - 1):
        is_set = (codes & (1 << bit)) != 0
        values = [jnp.where(is_set, b, a) for a, b in zip(values[::2], values[1::2], strict=True)]
    return values[0]


def _abstract_eval(codes: Any, scales: Any, *, format: str, axis: int, length: int) -> Any:
    return codes.update(shape=resized(codes.shape, axis, length), dtype=scales.dtype)


def _batch(args: list[Any], dims: list[int | None], **params: Any) -> tuple[jax.Array, int]:
    size = next(x.shape[dim] for x, dim in zip(args, dims, strict=True) if dim is not None)
    args = [batching.bdim_at_front(x, dim, size) for x, dim in zip(args, dims, strict=True)]
    return dequantize_p.bind(*args, **params), 0


# One equation, so that passes can tell a decoded weight from an activation, and slice it by layers.
dequantize_p = Primitive("zero_dequantize")
dequantize_p.def_impl(_dequantize)
dequantize_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(dequantize_p, mlir.lower_fun(_dequantize, multiple_results=False))
ad.defjvp(dequantize_p, None, None)
batching.primitive_batchers[dequantize_p] = _batch
