"""Restores an array into the files of `offload="disk"`."""

import math
from collections.abc import Callable

import numpy as np

from zero_jax._core.disk_array import DiskArray
from zero_jax._core.disk_boxes import Box, Shape, shape_of, shifted, tiles
from zero_jax._core.disk_shard import DiskShard, read_across
from zero_jax.checkpoint import _blocks

Reader = Callable[[Box], np.ndarray]

# How many times over a chunk may be read before a detour over the disk is the cheaper way.
_MAX_REREADS = 4


def fill(target: DiskArray, read: Reader, chunk: Shape) -> None:
    """Fills `target` from an array that can only be read in whole chunks."""
    piece = shape_of(target.pieces[0])
    spans = map(min, chunk, target.shards[0].shape)
    rereads = math.prod(max(span / size, 1) for span, size in zip(spans, piece, strict=True))
    target.fill(read if rereads <= _MAX_REREADS else _copied_in_bands(target, read, chunk))


def _copied_in_bands(target: DiskArray, read: Reader, chunk: Shape) -> Reader:
    """Reads each chunk once, though it crosses many pieces, such as all layers of a stack."""
    shard = target.shards[0]
    shard.folder.check_room(len(target.shards) * math.prod(shard.shape) * target.dtype.itemsize)
    bands = []
    for index in target.indices:
        for tile in tiles(shard.shape, _blocks.band_shape(shard.shape, chunk)):
            box = shifted(tile, [x.start for x in index])
            bands.append((box, DiskShard(shard.folder, shape_of(box), target.dtype)))
            bands[-1][1].write(read(box)).result()
    return lambda box: read_across(bands, box, target.dtype)
