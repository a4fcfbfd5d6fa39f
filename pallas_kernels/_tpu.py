"""Single-pass quantize and dequantize for TPUs, in Mosaic."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels import _compat, _formats
from pallas_kernels._formats import BLOCK, Format

# A tile of this many blocks is 1 MiB in float32. Its buffers fit the 16 MiB of VMEM that every
# generation offers, and each DMA is long enough to hide the cost of a grid step.
_BLOCKS_IN_A_TILE = 2048
# The widest slice of a tile that is computed at once, which bounds the spilled registers.
_MAX_COLUMNS = 1024

_PARALLEL = pltpu.CompilerParams(dimension_semantics=("parallel", "parallel"))


def tile(groups: int, columns: int) -> tuple[int, int]:
    """The groups and columns of one grid step. Columns do not interact, so edges need no mask."""
    width = min(columns, _MAX_COLUMNS)
    return min(groups, _BLOCKS_IN_A_TILE // max(width, 128)), width


def quantize(
    blocks: jax.Array, format: Format, seed: jax.Array | None, interpret: Any
) -> tuple[jax.Array, jax.Array]:
    groups, _, columns = blocks.shape
    grid, spec = _grid(groups, columns)
    seeds = [] if seed is None else [seed]
    return pl.pallas_call(
        functools.partial(_quantize_tile, format, columns),
        out_shape=(
            _compat.output((groups, format.rows, columns), format.dtype, blocks),
            _compat.output((groups, 1, columns), jnp.float32, blocks),
        ),
        grid=grid,
        in_specs=[spec(BLOCK), *(pl.BlockSpec(memory_space=pltpu.SMEM) for _ in seeds)],
        out_specs=(spec(format.rows), spec(1)),
        compiler_params=_PARALLEL,
        interpret=interpreter(interpret),
        name="quantize",
    )(blocks.astype(in_kernel(blocks.dtype)), *seeds)


def dequantize(
    values: jax.Array, scales: jax.Array, format: Format, dtype: np.dtype, interpret: Any
) -> jax.Array:
    groups, _, columns = values.shape
    grid, spec = _grid(groups, columns)
    return pl.pallas_call(
        functools.partial(dequantize_tile, format),
        out_shape=_compat.output((groups, BLOCK, columns), in_kernel(dtype), values),
        grid=grid,
        in_specs=[spec(format.rows), spec(1)],
        out_specs=spec(BLOCK),
        compiler_params=_PARALLEL,
        interpret=interpreter(interpret),
        name="dequantize",
    )(values, scales).astype(dtype)


def in_kernel(dtype: np.dtype) -> Any:
    """TPUs have no float16 vectors, so XLA converts those on the way."""
    return jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32


def interpreter(interpret: Any) -> Any:
    return pltpu.InterpretParams() if interpret is True else interpret


def _grid(groups: int, columns: int) -> tuple[tuple[int, int], Any]:
    depth, width = tile(groups, columns)
    grid = pl.cdiv(groups, depth), pl.cdiv(columns, width)
    return grid, lambda rows: pl.BlockSpec((depth, rows, width), lambda i, j: (i, 0, j))


def _quantize_tile(format: Format, columns: int, x_ref: Any, *refs: Any) -> None:
    *seed_ref, values_ref, scales_ref = refs
    depth, _, width = x_ref.shape
    first_group, first_column = pl.program_id(0) * depth, pl.program_id(1) * width

    @pl.loop(0, depth)
    def each_group(group: jax.Array) -> None:
        x = x_ref[group].astype(jnp.float32)
        scales = _formats.scale_of(_formats.magnitude(x).max(axis=0, keepdims=True), format)
        noise = None
        if seed_ref:
            row, column = (lax.broadcasted_iota(jnp.int32, x.shape, i) for i in range(2))
            position = ((first_group + group) * BLOCK + row) * columns + first_column + column
            noise = _formats.noise_of(x, position, seed_ref[0][0])
        codes = _formats.codes_of(x * (1 / scales), format, noise)
        if format.packed:
            codes = _formats.pack(codes[: format.rows], codes[format.rows :])
        values_ref[group] = codes.astype(format.dtype)
        scales_ref[group] = scales


def dequantize_tile(format: Format, values_ref: Any, scales_ref: Any, out_ref: Any) -> None:
    @pl.loop(0, out_ref.shape[0])
    def _(group: jax.Array) -> None:
        codes = values_ref[group]
        if format.packed:
            codes = jnp.concatenate(_formats.unpack(codes))
        elif format.is_integer:
            codes = codes.astype(jnp.int32)  # Older generations convert only from 32 bits.
        out_ref[group] = (codes.astype(jnp.float32) * scales_ref[group]).astype(out_ref.dtype)
