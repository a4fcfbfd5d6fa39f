"""Which leaves go to disk, and copying them there a piece at a time."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from zero_jax._core.disk_array import AbstractDiskArray, DiskArray, zeros_like
from zero_jax._core.disk_boxes import Box, overlap, shape_of
from zero_jax._core.memory import Tier
from zero_jax._core.padding import pad_to
from zero_jax._core.trees import Leaf, is_typed_key
from zero_jax._sharding.layout import Layout, Partitioner


def destinations(
    partitioner: Partitioner, leaves: Sequence[Leaf], plans: Sequence[tuple[Layout, Any]]
) -> dict[int, AbstractDiskArray]:
    """The types of the leaves that belong on disk, by position."""
    found, folder = {}, partitioner.offload_dir
    for i, (leaf, (layout, dtype)) in enumerate(zip(leaves, plans, strict=True)):
        if folder is not None and layout.is_offloaded and not is_typed_key(leaf.array):
            dtype = jax.dtypes.canonicalize_dtype(leaf.array.dtype if dtype is None else dtype)
            found[i] = AbstractDiskArray(layout.padded_shape, dtype, layout.sharding, folder)
    return found


def created(types: Mapping[int, AbstractDiskArray]) -> dict[int, DiskArray]:
    """Makes all before any is filled, so that a lack of room shows at once."""
    # Under `jax.eval_shape` there are no values to write.
    if not types or isinstance(jax.device_put(0), jax.core.Tracer):
        return {}
    return {i: zeros_like(x) for i, x in types.items()}


def can_copy(x: Any) -> bool:
    """Whether this process can read any part of `x` without its devices or the other processes."""
    if isinstance(x, DiskArray):
        return x.sharding.is_fully_addressable or x.sharding.is_fully_replicated
    return isinstance(x, np.ndarray)


def copy(x: np.ndarray | DiskArray, shape: tuple[int, ...], target: DiskArray) -> DiskArray:
    """Copies the first `shape` of `x`. The rest of the target is padding."""

    def read(box: Box) -> np.ndarray:
        true = overlap(box, tuple(slice(0, size) for size in shape))
        part = x.read(true) if isinstance(x, DiskArray) else x[true]
        part = part.astype(jax.dtypes.canonicalize_dtype(x.dtype), copy=False)
        return pad_to(part.astype(target.dtype, copy=False), shape_of(box))

    return target.fill(read)


def on_device(layout: Layout) -> Layout:
    return dataclasses.replace(layout, tier=Tier.DEVICE)
