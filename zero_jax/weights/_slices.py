"""Builds a sharded array from a file, reading only the slices that this process holds."""

import collections
import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import safetensors

from zero_jax._core.disk_array import is_on_disk, zeros_like
from zero_jax._core.padding import trim_to
from zero_jax._core.trees import has_devices
from zero_jax.weights._dtypes import BY_CODE, cast
from zero_jax.weights._headers import Header
from zero_jax.weights._names import Arrangement

Box = tuple[range, ...]


def read_like(like: Any, arrangement: Arrangement, headers: Mapping[str, Header]) -> Any:
    """Reads a leaf with the dtype, sharding and padding of the bare array `like`."""
    return assemble(like, lambda box: read_box(box, like.dtype, arrangement, headers))


def assemble(like: Any, read: Callable[[Box], np.ndarray]) -> Any:
    """Makes an array that lies as `like` does, from a function that reads any part of it."""
    if is_on_disk(like):
        return zeros_like(like).fill(lambda box: read(tuple(range(x.start, x.stop) for x in box)))
    if not has_devices(like):
        array = read(tuple(map(range, like.shape)))
        return jax.device_put(array) if isinstance(like, jax.ShapeDtypeStruct) else array
    sharding, holders = like.sharding, collections.defaultdict(list)
    for device, index in sharding.addressable_devices_indices_map(like.shape).items():
        box = tuple(range(size)[part] for size, part in zip(like.shape, index, strict=True))
        holders[box].append(
            jax.sharding.make_single_device_sharding(device, memory_kind=sharding.memory_kind)
        )
    shards = []
    for box, devices in holders.items():
        shard = read(box)
        # Awaited, or host copies would pile up behind their transfers.
        shards += jax.block_until_ready([jax.device_put(shard, device) for device in devices])
    return jax.make_array_from_single_device_arrays(like.shape, sharding, shards, dtype=like.dtype)


def read_box(
    box: Box, dtype: np.dtype, arrangement: Arrangement, headers: Mapping[str, Header]
) -> np.ndarray:
    shard = np.zeros(tuple(map(len, box)), dtype)
    # What lies beyond the true shape is padding, and stays zero.
    sizes = zip(box, arrangement.leaf.shape, strict=True)
    box = tuple(range(part.start, min(part.stop, size)) for part, size in sizes)
    if not all(box):
        return shard
    view = trim_to(shard, tuple(map(len, box))).transpose(arrangement.order)
    if arrangement.layer_axis is None:
        view, layers = view[None], range(1)
    else:
        layers = box[arrangement.layer_axis]
    for i, layer in enumerate(layers):
        name = arrangement.names[layer]
        values = _read_slice(headers[name], name, box, arrangement)
        for other in arrangement.tied:
            copy = _read_slice(headers[other], other, box, arrangement)
            if not np.array_equal(values, copy, equal_nan=True):
                raise ValueError(
                    f"{other!r} differs from {name!r} in {headers[other].file}, so they were not "
                    f"tied in the model that was saved. Untie {arrangement.leaf.name!r}, and give "
                    "each tensor a leaf."
                )
        view[i] = cast(values, dtype, name)
        del values  # Before the next layer is read.
    return shard


def _read_slice(header: Header, name: str, box: Box, arrangement: Arrangement) -> np.ndarray:
    """Reads one tensor's part of `box`, with its merged dimensions split again."""
    on_disk, unmerged, wanted = [], [], []
    for group in arrangement.groups:
        if not group:
            on_disk.append(slice(0, 1))
            continue
        # Of merged axes, only the outermost is a plain range in the file.
        outer, inner = box[group[0]], [arrangement.leaf.shape[axis] for axis in group[1:]]
        on_disk.append(slice(outer.start * math.prod(inner), outer.stop * math.prod(inner)))
        unmerged += [len(outer), *inner]
        wanted += [slice(None), *(slice(box[axis].start, box[axis].stop) for axis in group[1:])]
    return _read_range(header, name, tuple(on_disk)).reshape(unmerged)[(*wanted, ...)]


def _read_range(header: Header, name: str, index: tuple[slice, ...]) -> Any:
    """Opens the file for each read, since its pages stay resident until it is closed."""
    if not header.dtype.startswith("F8"):
        with safetensors.safe_open(header.file, "numpy") as tensors:
            return tensors.get_slice(name)[index]
    with header.file.open("rb") as stream:  # The library has no NumPy dtype for these.
        tensors = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        start = stream.tell() + tensors[name]["data_offsets"][0]
        mapped = np.memmap(stream, np.uint8, "r", start, header.shape)
        return np.array(mapped[index]).view(BY_CODE[header.dtype])
