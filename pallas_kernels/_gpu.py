"""Single-pass quantize and dequantize for Hopper and later GPUs, in Mosaic GPU.

Each thread block takes one group of 128 columns. A warp reads whole rows of it, four neighbouring
elements to a thread, so every access is contiguous.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import _compat, _formats
from pallas_kernels._blocks import LANES, pad_columns
from pallas_kernels._formats import BLOCK, Format

_HALF = BLOCK // 2
_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((4, LANES), (4,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
)


def quantize(
    blocks: jax.Array, format: Format, seed: jax.Array | None, interpret: Any
) -> tuple[jax.Array, jax.Array]:
    columns, blocks = blocks.shape[2], pad_columns(blocks)
    groups, _, padded = blocks.shape
    outputs = (
        _compat.output((groups, format.rows, padded), format.dtype, blocks),
        _compat.output((groups, 1, padded), jnp.float32, blocks),
    )
    body = functools.partial(_quantize_tile, format, columns)
    seeds = [] if seed is None else [seed]
    values, scales = _launch("quantize", body, outputs, interpret, blocks, *seeds)
    return values[..., :columns], scales[..., :columns]


def dequantize(
    values: jax.Array, scales: jax.Array, format: Format, dtype: np.dtype, interpret: Any
) -> jax.Array:
    columns, values, scales = values.shape[2], pad_columns(values), pad_columns(scales)
    output = _compat.output((len(values), BLOCK, values.shape[2]), dtype, values)
    body = functools.partial(_dequantize_tile, format)
    return _launch("dequantize", body, output, interpret, values, scales)[..., :columns]


def _launch(name: str, body: Any, outputs: Any, interpret: Any, *operands: jax.Array) -> Any:
    groups, _, columns = operands[0].shape
    kernel = plgpu.kernel(
        body,
        out_type=outputs,
        grid=(groups * (columns // LANES),),  # Only one dimension of a grid may exceed 65,535.
        grid_names=("tile",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
        interpret=_compat.gpu_interpreter(interpret),
    )
    with jax.named_scope(name):
        return kernel(*operands)


def _own_tile(ref: Any) -> tuple[jax.Array, jax.Array]:
    """This thread block's group, and its first column."""
    tile, across = lax.axis_index("tile"), jnp.int32(ref.shape[2] // LANES)
    return lax.div(tile, across), lax.rem(tile, across) * LANES


def _quantize_tile(format: Format, columns: int, x_ref: Any, *refs: Any) -> None:
    *seed_ref, values_ref, scales_ref = refs
    group, first_column = _own_tile(x_ref)
    lanes = pl.ds(first_column, LANES)
    halves = [
        _compat.gpu_load(x_ref.at[group, pl.ds(row, _HALF), lanes], _LAYOUT) for row in (0, _HALF)
    ]
    largest = jnp.maximum(*(_formats.magnitude(x.astype(jnp.float32)) for x in halves))
    scales = _formats.scale_of(largest.max(axis=0), format)
    scales_ref[group, 0, lanes] = scales
    inverse = _down_the_rows(1 / scales)

    def codes(x: jax.Array, first_row: int) -> jax.Array:
        x, noise = x.astype(jnp.float32), None
        if seed_ref:
            row, column = (
                plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, x.shape, i), _LAYOUT)
                for i in range(2)
            )
            position = (group * BLOCK + first_row + row) * columns + first_column + column
            noise = _formats.noise_of(x, position, seed_ref[0][0])
        return _formats.codes_of(x * inverse, format, noise)

    if format.packed:
        packed = _formats.pack(codes(halves[0], 0), codes(halves[1], _HALF))
        values_ref[group, :, lanes] = packed.astype(format.dtype)
    else:
        for x, row in zip(halves, (0, _HALF), strict=True):
            values_ref[group, pl.ds(row, _HALF), lanes] = codes(x, row).astype(format.dtype)


def _dequantize_tile(format: Format, values_ref: Any, scales_ref: Any, out_ref: Any) -> None:
    group, first_column = _own_tile(values_ref)
    lanes = pl.ds(first_column, LANES)
    scales = _down_the_rows(_compat.gpu_load(scales_ref.at[group, 0, lanes], _LAYOUT.reduce(0)))
    stored = [
        _compat.gpu_load(values_ref.at[group, pl.ds(row, _HALF), lanes], _LAYOUT)
        for row in range(0, format.rows, _HALF)
    ]
    halves = _formats.unpack(stored[0]) if format.packed else stored
    for codes, row in zip(halves, (0, _HALF), strict=True):
        decoded = codes.astype(jnp.float32) * scales
        out_ref[group, pl.ds(row, _HALF), lanes] = decoded.astype(out_ref.dtype)


def _down_the_rows(row: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(row, (_HALF, LANES), (1,))
