"""A ring all-gather for TPUs by remote DMA, which dequantizes each shard as the next travels."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels import _compat, _tpu
from pallas_kernels._blocks import LANES, pad_columns
from pallas_kernels._formats import BLOCK, Format

# A chip has too few semaphores to give each step of a large ring its own. So steps take turns with
# this many, and a sender waits for a credit, which says that its next turn's are free again.
_AHEAD = 2


def gather(
    values: jax.Array,
    scales: jax.Array,
    format: Format,
    dtype: np.dtype,
    axes: tuple[str, ...],
    joined_on: int,
    interpret: Any,
) -> jax.Array:
    """Returns the dequantized blocks of the devices on `axes`, joined as `Blocking` says."""
    devices, (groups, _, columns) = lax.axis_size(axes), values.shape
    if columns % LANES == 0:
        return _launch(values, scales, format, dtype, axes, joined_on, interpret)
    # Padding each group to whole lanes could multiply the traffic, so they go side by side.
    values, scales = (
        pad_columns(lax.collapse(x.swapaxes(0, 1), 1)[None]) for x in (values, scales)
    )
    blocks = _launch(values, scales, format, dtype, axes, 0, interpret)
    blocks = blocks[..., : groups * columns].reshape(devices, BLOCK, groups, columns)
    if joined_on:
        return lax.collapse(blocks.swapaxes(0, 2), 2)
    return lax.collapse(blocks.swapaxes(1, 2), 0, 2)


def _launch(
    values: jax.Array,
    scales: jax.Array,
    format: Format,
    dtype: np.dtype,
    axes: tuple[str, ...],
    joined_on: int,
    interpret: Any,
) -> jax.Array:
    devices, shape = lax.axis_size(axes), [len(values), BLOCK, values.shape[2]]
    shape[2 if joined_on else 0] *= devices
    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    kernel = pl.pallas_call(
        functools.partial(_ring, format, axes, joined_on),
        # Each shard has a slot of its own, so a fast neighbour can overwrite nothing.
        out_shape=[
            _compat.output(tuple(shape), _tpu.in_kernel(dtype), values),
            *(_compat.output((devices, *x.shape), x.dtype, x) for x in (values, scales)),
        ],
        in_specs=[pl.BlockSpec(memory_space=pltpu.SMEM), in_hbm, in_hbm],
        out_specs=[in_hbm] * 3,
        scratch_shapes=[
            pltpu.SemaphoreType.DMA((2,)),
            pltpu.SemaphoreType.DMA((_AHEAD, 2)),
            pltpu.SemaphoreType.REGULAR,
        ],
        compiler_params=pltpu.CompilerParams(collective_id=_collective_id(axes)),
        interpret=_tpu.interpreter(interpret),
        name="ring_gather",
    )
    # No collective shows in the compiled program, so this tells its readers where the bytes go.
    with jax.named_scope(f"ring_over[{','.join(axes)}]"):
        blocks, _, _ = kernel(lax.axis_index(axes)[None], values, scales)
    return blocks.astype(dtype)


def _ring(
    format: Format,
    axes: tuple[str, ...],
    joined_on: int,
    place_ref: Any,
    values_ref: Any,
    scales_ref: Any,
    out_ref: Any,
    value_slots: Any,
    scale_slots: Any,
    sent: Any,
    received: Any,
    credits: Any,
) -> None:
    devices, me = lax.axis_size(axes), place_ref[0]
    left, right = _device(axes, me + devices - 1), _device(axes, me + 1)
    slots = value_slots, scale_slots

    def copies(step: Any, owner: jax.Array) -> list[Any]:
        return [
            pltpu.make_async_remote_copy(
                ref.at[owner],
                ref.at[owner],
                sent.at[i],
                received.at[step % _AHEAD, i],
                device_id=right,
            )
            for i, ref in enumerate(slots)
        ]

    pltpu.sync_copy((values_ref, scales_ref), tuple(ref.at[me] for ref in slots))
    # The right neighbour's slots exist only once it has entered the kernel.
    barrier = pltpu.get_barrier_semaphore()
    pl.semaphore_signal(barrier, device_id=left)
    pl.semaphore_wait(barrier)

    @pl.loop(0, devices)
    def _(step: jax.Array) -> None:
        owner = lax.rem(me + devices - step, devices)

        @pl.when(step < devices - 1)
        def _() -> None:
            pl.when(step >= _AHEAD)(lambda: pl.semaphore_wait(credits))
            for copy in copies(step, owner):
                copy.start()

        _dequantize(format, value_slots.at[owner], scale_slots.at[owner], out_ref, owner, joined_on)

        @pl.when(step < devices - 1)
        def _() -> None:
            for copy in copies(step, owner):
                copy.wait_send()
            for copy in copies(step, lax.rem(owner + devices - 1, devices)):
                copy.wait_recv()

        @pl.when(step + _AHEAD < devices - 1)
        def _() -> None:
            pl.semaphore_signal(credits, device_id=left)


def _dequantize(
    format: Format, values_ref: Any, scales_ref: Any, out_ref: Any, owner: jax.Array, joined_on: int
) -> None:
    """Streams one slot through double buffers in VMEM, into its place in the result.

    `pltpu.emit_pipeline` does the same, but asks which TPU it is on, even in the interpreter.
    """
    groups, _, columns = values_ref.shape
    # Tiles must divide a shard, or one would reach into the next shard's place.
    width = LANES * _largest_divisor(columns // LANES, _tpu.tile(groups, columns)[1] // LANES)
    depth = _largest_divisor(groups, _tpu.tile(groups, width)[0])
    across, tiles = columns // width, groups // depth * (columns // width)
    refs, place = (values_ref, scales_ref, out_ref), (owner * groups, owner * columns)

    def stream(buffers: list[Any], done: Any) -> None:
        def copy(which: int, tile: Any) -> Any:
            turn, stores = tile % 2, refs[which] is out_ref
            start = [tile // across * depth, tile % across * width]
            start[joined_on] += place[joined_on] if stores else 0
            lanes = pl.ds(pl.multiple_of(jnp.int32(start[1]), LANES), width)
            hbm, vmem = refs[which].at[pl.ds(start[0], depth), :, lanes], buffers[which].at[turn]
            source, destination = (vmem, hbm) if stores else (hbm, vmem)
            return pltpu.make_async_copy(source, destination, done.at[which, turn])

        def load(tile: Any) -> None:
            copy(0, tile).start()
            copy(1, tile).start()

        load(0)

        @pl.loop(0, tiles)
        def _(tile: jax.Array) -> None:
            pl.when(tile + 1 < tiles)(lambda: load(tile + 1))
            copy(0, tile).wait()
            copy(1, tile).wait()
            pl.when(tile >= 2)(lambda: copy(2, tile - 2).wait())
            _tpu.dequantize_tile(format, *(buffer.at[tile % 2] for buffer in buffers))
            copy(2, tile).start()

        for tile in range(tiles)[-2:]:
            copy(2, tile).wait()

    buffers = [pltpu.VMEM((2, depth, ref.shape[1], width), ref.dtype) for ref in refs]
    pl.run_scoped(stream, buffers, pltpu.SemaphoreType.DMA((3, 2)))


def _largest_divisor(n: int, at_most: int) -> int:
    return next(d for d in range(at_most, 0, -1) if n % d == 0)


def _device(axes: tuple[str, ...], index: jax.Array) -> dict[str, jax.Array]:
    """The mesh coordinates of a place on the ring. Other axes keep this device's."""
    sizes = [lax.axis_size(name) for name in axes]
    return {
        name: lax.rem(lax.div(index, jnp.int32(math.prod(sizes[i + 1 :]))), jnp.int32(sizes[i]))
        for i, name in enumerate(axes)
    }


def _collective_id(axes: tuple[str, ...]) -> int:
    """Rings with different neighbours must not share a barrier semaphore."""
    names = jax.sharding.get_abstract_mesh().axis_names
    return sum((names.index(name) + 1) * (len(names) + 1) ** i for i, name in enumerate(axes))
