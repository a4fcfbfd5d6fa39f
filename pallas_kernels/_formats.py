"""The number formats, and the elementwise arithmetic that every backend shares."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# Elements that share a scale. At 128, float32 scales add 3% to int8 and 6% to int4.
BLOCK = 128


class Format(NamedTuple):
    """A format on the wire.

    Attributes:
      dtype: The dtype of the stored values.
      limit: The code of a block's largest magnitude.
      rows: The stored rows of a block. With half of `BLOCK`, row `r` is in the low four bits and
        row `r + rows` in the high four.
    """

    dtype: Any
    limit: int
    rows: int

    @property
    def packed(self) -> bool:
        return self.rows < BLOCK

    @property
    def is_integer(self) -> bool:
        return self.dtype == jnp.int8


FORMATS = {
    "int8": Format(jnp.int8, 127, BLOCK),
    "int4": Format(jnp.int8, 7, BLOCK // 2),
    "fp8": Format(jnp.float8_e4m3fn, 448, BLOCK),
}


def format_named(name: Any) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(map(repr, FORMATS))}, got {name!r}.")
    return FORMATS[name]


def magnitude(x: jax.Array) -> jax.Array:
    """`abs(x)` with NaN as infinity, since a hardware maximum may drop a NaN."""
    size = jnp.abs(x)
    return lax.select(size < np.inf, size, jnp.full_like(size, np.inf))


def scale_of(largest: jax.Array, format: Format) -> jax.Array:
    """The step of a block. It is infinite if the block is not finite, and so is all it decodes."""
    # Rounded down, so that the largest float does not decode to infinity.
    reciprocal = np.nextafter(largest.dtype.type(1 / format.limit), largest.dtype.type(0))
    return jnp.maximum(largest * reciprocal, jnp.finfo(largest.dtype).tiny)


def codes_of(steps: jax.Array, format: Format, noise: jax.Array | None) -> jax.Array:
    """Rounds values that were divided by their scale: to int32 codes, or to the fp8 dtype."""
    if format.is_integer:
        steps = jnp.round(steps if noise is None else steps + noise.astype(steps.dtype))
    # Converting NaN to an integer is undefined. The infinite scale stands for it.
    steps = lax.select(jnp.abs(steps) < np.inf, steps, jnp.zeros_like(steps))
    steps = jnp.minimum(jnp.maximum(steps, -format.limit), format.limit)
    return steps.astype(jnp.int32 if format.is_integer else format.dtype)


def pack(low: jax.Array, high: jax.Array) -> jax.Array:
    return (low & 15) | (high << 4)


def unpack(packed: jax.Array) -> tuple[jax.Array, jax.Array]:
    wide = packed.astype(jnp.int32)
    return (wide << 28) >> 28, wide >> 4


def noise_of(x: jax.Array, position: jax.Array, seed: jax.Array) -> jax.Array:
    """Uniform noise within (-1/2, 1/2): a hash, so that every backend draws the same.

    The element is hashed too, so one seed gives unrelated noise to different arrays.
    """
    bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32)
    hashed = _mix(_mix(position ^ seed) ^ bits)
    return ((hashed & 0xFFFF).astype(jnp.float32) - 32767.5) * 2.0**-16


def spread_seed(seed: jax.Array) -> jax.Array:
    """Hashes a seed, so that neighbouring seeds do not merely swap the positions' noise."""
    return _mix(seed.astype(jnp.int32)).reshape(1)


def _mix(h: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer on signed integers, the only kind that every backend has."""
    h = (h ^ ((h >> 16) & 0xFFFF)) * np.int32(0x85EBCA6B - 2**32)
    h = (h ^ ((h >> 13) & 0x7FFFF)) * np.int32(0xC2B2AE35 - 2**32)
    return h ^ ((h >> 16) & 0xFFFF)
