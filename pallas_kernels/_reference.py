"""Quantization in plain JAX, for any device. Every backend has these two functions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import _formats
from pallas_kernels._formats import BLOCK, Format


def quantize(
    blocks: jax.Array, format: Format, seed: jax.Array | None, interpret: Any = False
) -> tuple[jax.Array, jax.Array]:
    """Returns the values and scales of `[groups, BLOCK, columns]`."""
    x = blocks.astype(jnp.float64 if blocks.dtype == jnp.float64 else jnp.float32)
    scales = _formats.scale_of(_formats.magnitude(x).max(axis=1, keepdims=True), format)
    noise = None
    if seed is not None:
        groups, rows, columns = (jax.lax.broadcasted_iota(jnp.int32, x.shape, i) for i in range(3))
        noise = _formats.noise_of(x, (groups * BLOCK + rows) * x.shape[2] + columns, seed[0])
    codes = _formats.codes_of(x * (1 / scales), format, noise)
    if format.packed:
        codes = _formats.pack(codes[:, : format.rows], codes[:, format.rows :])
    return codes.astype(format.dtype), scales


def dequantize(
    values: jax.Array, scales: jax.Array, format: Format, dtype: np.dtype, interpret: Any = False
) -> jax.Array:
    """Returns `[groups, BLOCK, columns]` in `dtype`."""
    if format.packed:
        # One broadcast expression, which XLA fuses where it would store two halves.
        shifts = jnp.array([4, 0], jnp.int8)[:, None, None]
        values = jax.lax.collapse((values[:, None] << shifts) >> 4, 1, 3)
    return (values.astype(scales.dtype) * scales).astype(dtype)
