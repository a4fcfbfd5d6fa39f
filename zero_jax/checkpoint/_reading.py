"""Reads from an Orbax checkpoint the shards that this process is to hold."""

import collections
import contextlib
import math
import mmap
import re
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore as ts

from zero_jax._core.disk_array import DiskArray, is_on_disk, zeros_like
from zero_jax._core.disk_boxes import Box, shape_of
from zero_jax._core.padding import Shape
from zero_jax._core.processes import put, together
from zero_jax._core.trees import PyTree, is_array, is_typed_key
from zero_jax.checkpoint import _blocks, _files, _manifest, _store, _to_disk
from zero_jax.checkpoint._contents import Contents, placement
from zero_jax.checkpoint._files import Location
from zero_jax.checkpoint._manifest import ArrayType, Manifest
from zero_jax.checkpoint._matching import check_fits

_LARGE_BYTES = 1 << 18
_CHECKED_AT_ONCE = 4
_BYTES_FOR_DISK = 1 << 22  # More at once would stay in the heaps of TensorStore's threads.


def restore(directory: Location, tree: PyTree, partial: bool) -> PyTree:
    with together():
        saved, like = _manifest.read(directory), Contents(tree)
        check_fits(directory, saved, like, partial)
        share = slice(jax.process_index(), None, jax.process_count())
        _files.verify(directory / saved.directory, saved.files, share)
    with together(), _store.opened(directory / saved.directory) as store:
        if "manifest.ocdbt" not in saved.files:  # Saves under a path with brackets may lack it.
            found = (re.fullmatch(r"ocdbt\.process_(\d+)/manifest\.ocdbt", x) for x in saved.files)
            store.join(int(match[1]) for match in found if match)
        return like.rebuild(_read(store, saved, like))


def check_opens(directory: Location, saved: Manifest) -> None:
    """Raises unless every chunk of every array is listed, and the last of each can be read."""
    with _store.opened(directory / saved.directory) as store:
        opening = _start_opening(store, saved, saved.leaves)
        for batch in _blocks.group_by_size(((name, 1) for name in opening), _CHECKED_AT_ONCE):
            arrays = {name: opening[name].result() for name in batch}
            reads = [x[tuple(size - 1 for size in x.shape)].read() for x in arrays.values()]
            for (name, x), read in zip(arrays.items(), reads, strict=True):
                read.result()
                if not x.storage_statistics(query_fully_stored=True).result().fully_stored:
                    raise ValueError(f"Some of {name!r} was not written.")


def _start_opening(
    store: _store.Store, saved: Manifest, names: Iterable[str]
) -> dict[str, ts.Future]:
    return {
        name: store.read(_store.key(name, x.dtype))
        for name in names
        if isinstance(x := saved.leaves[name], ArrayType) and x.has_data
    }


def _read(store: _store.Store, saved: Manifest, like: Contents) -> dict[str, Any]:
    """Returns the value of each leaf of `like`, placed as that leaf is."""
    sizes = {
        name: x.size * x.dtype.itemsize if is_array(x) else 0 for name, x in like.values.items()
    }
    # All are made first, so that a lack of room shows at once.
    on_disk = {name: zeros_like(x) for name, x in like.values.items() if is_on_disk(x)}
    limit = _blocks.batch_bytes((n for name, n in sizes.items() if name not in on_disk), share=32)
    arrays, values = _start_opening(store, saved, like.values), {}
    # The largest come first, while there is most room for the buffer that a shard passes through.
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        x = like.values[name]
        found: Any = saved.leaves[name]
        if name in arrays:
            with _explained(store, name):
                array = arrays[name].result()
            _check_key_fits(name, array, x)
            with _explained(store, name):
                if name in on_disk:
                    _read_to_disk(array, on_disk[name])
                else:
                    found = _read_array(array, found, x, limit)
        elif isinstance(found, ArrayType):
            found = np.zeros(_data_type(x).shape, _data_type(x).dtype)
        values[name] = on_disk[name] if name in on_disk else _as_like(found, x)
    return values


@contextlib.contextmanager
def _explained(store: _store.Store, name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        cause = str(error).partition(" [source locations")[0]
        raise _files.damaged(store.directory, f"cannot give {name!r} ({cause})") from error


def _read_array(store: ts.TensorStore, saved: ArrayType, like: Any, limit: int) -> Any:
    """Returns an array on the devices of `like`, or on the host if it has none or is a scalar."""
    sharding, shape = placement(like), _data_type(like).shape if is_array(like) else ()
    dtype = store.dtype.numpy_dtype if _store.is_native(saved.dtype) else jnp.dtype(saved.dtype)
    if sharding is None or _is_weak_scalar(like):
        return _read_shard(store, (), shape, limit).view(dtype)
    devices = collections.defaultdict(list)
    indices: Any = sharding.addressable_devices_indices_map(shape)
    for device, index in indices.items():
        devices[tuple(part.start for part in index)].append(device)
    shards = []
    for same in devices.values():
        data = _read_shard(store, indices[same[0]], sharding.shard_shape(shape), limit).view(dtype)
        places = [
            jax.sharding.make_single_device_sharding(device, memory_kind=sharding.memory_kind)
            for device in same
        ]
        # Waiting frees this buffer before the next one is filled.
        shards += jax.block_until_ready([jax.device_put(data, place) for place in places])
        del data
    return jax.make_array_from_single_device_arrays(shape, sharding, shards, dtype=dtype)


def _read_to_disk(store: ts.TensorStore, target: DiskArray) -> None:
    def read(box: Box) -> np.ndarray:
        return _read_shard(store, box, shape_of(box), _BYTES_FOR_DISK).view(target.dtype)

    _to_disk.fill(target, read, store.chunk_layout.read_chunk.shape)  # type: ignore[arg-type]


def _read_shard(
    store: ts.TensorStore, index: _blocks.Index, shape: Shape, limit: int
) -> np.ndarray:
    shard = _zeros(shape, store.dtype.numpy_dtype)  # What no block covers is the padding.
    chunk: Any = store.chunk_layout.read_chunk.shape or ()
    size = math.prod(chunk) * shard.itemsize
    blocks = ((block, size) for block in _blocks.blocks(index, store.shape, chunk))
    for batch in _blocks.group_by_size(blocks, limit):
        reads = collections.deque((at, store[in_array].read()) for in_array, at in batch)
        while reads:
            at, block = reads.popleft()
            shard[at] = block.result()
    return shard


def _check_key_fits(name: str, store: ts.TensorStore, like: Any) -> None:
    """Implementations that users define share one name of a dtype, unless they are given tags."""
    if is_array(like) and store.shape[like.ndim :] != _data_type(like).shape[like.ndim :]:
        raise ValueError(
            f"{name!r} is a random key of another implementation in the checkpoint than in `like`. "
            "Make `like` with the `impl` that was saved."
        )


def _zeros(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Takes a large buffer straight from the system, since `malloc` would keep it once freed."""
    size = math.prod(shape) * dtype.itemsize
    if size < _LARGE_BYTES:
        return np.zeros(shape, dtype)
    return np.ndarray(shape, dtype, mmap.mmap(-1, size, access=mmap.ACCESS_COPY))


def _data_type(like: Any) -> Any:
    if not is_typed_key(like):
        return like
    return jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(like.shape, like.dtype))


def _is_weak_scalar(like: Any) -> bool:
    return not like.shape and getattr(like, "weak_type", False)


def _as_like(x: Any, like: Any) -> Any:
    if not is_array(like):
        return x.item() if is_array(x) else x
    if is_typed_key(like):
        return jax.random.wrap_key_data(jnp.asarray(x), dtype=like.dtype)
    if isinstance(x, jax.Array):
        return x
    x = np.asarray(x, like.dtype)
    if isinstance(like, np.ndarray | np.generic):
        return x if isinstance(like, np.ndarray) else x[()]
    x, sharding = x.item() if _is_weak_scalar(like) else x, placement(like)
    return jax.device_put(x) if sharding is None else put(x, sharding)
