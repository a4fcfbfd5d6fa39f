"""Reads from an Orbax checkpoint the shards that this process is to hold."""

import collections
import math
import mmap
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from etils import epath

from zero_jax._padding import Shape
from zero_jax._processes import put
from zero_jax._trees import is_array, is_typed_key
from zero_jax.checkpoint import _blocks, _files
from zero_jax.checkpoint._contents import Contents, placement
from zero_jax.checkpoint._manifest import ArrayType, Manifest

_LARGE_BYTES = 1 << 18


def read(directory: epath.Path, saved: Manifest, like: Contents) -> dict[str, Any]:
    """Returns the value of each leaf of `like`, placed as that leaf is."""
    sizes = {
        name: x.size * x.dtype.itemsize if is_array(x) else 0 for name, x in like.values.items()
    }
    limit, context = _blocks.batch_bytes(sizes.values(), share=32), _blocks.context()
    stores = {
        name: _open(directory, name, context)
        for name in like.values
        if isinstance(x := saved.leaves[name], ArrayType) and all(x.shape)
    }
    values = {}
    # The largest come first, while there is most room for the buffer that a shard passes through.
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        x = like.values[name]
        found: Any = saved.leaves[name]
        if name in stores:
            try:
                found = _read_array(stores[name].result(), x, limit)
            except ValueError as error:
                cause = str(error).partition(" [source locations")[0]
                raise _files.damaged(directory, f"cannot give {name!r} ({cause})") from error
        elif isinstance(found, ArrayType):
            found = np.zeros(_data_type(x).shape, _data_type(x).dtype)
        values[name] = _as_like(found, x)
    return values


def _open(directory: epath.Path, name: str, context: ts.Context) -> ts.Future:
    info = ocp.type_handlers.ParamInfo(
        name=name, parent_dir=directory, use_zarr3=True, ts_context=context
    )
    spec = ocp.type_handlers.get_json_tspec_read(info, use_ocdbt=True)
    return ts.open(spec, open=True, read=True, context=context)


def _read_array(store: ts.TensorStore, like: Any, limit: int) -> Any:
    """Returns an array on the devices of `like`, or on the host if it has none or is a scalar."""
    sharding, shape = placement(like), _data_type(like).shape if is_array(like) else ()
    if sharding is None or _is_weak_scalar(like):
        return _read_shard(store, (), shape, limit)
    devices = collections.defaultdict(list)
    indices: Any = sharding.addressable_devices_indices_map(shape)
    for device, index in indices.items():
        devices[tuple(part.start for part in index)].append(device)
    shards = []
    for same in devices.values():
        data = _read_shard(store, indices[same[0]], sharding.shard_shape(shape), limit)
        places = [
            jax.sharding.make_single_device_sharding(device, memory_kind=sharding.memory_kind)
            for device in same
        ]
        # Waiting frees this buffer before the next one is filled.
        shards += jax.block_until_ready([jax.device_put(data, place) for place in places])
        del data
    dtype = store.dtype.numpy_dtype
    return jax.make_array_from_single_device_arrays(shape, sharding, shards, dtype=dtype)


def _read_shard(
    store: ts.TensorStore, index: _blocks.Index, shape: Shape, limit: int
) -> np.ndarray:
    shard = _zeros(shape, store.dtype.numpy_dtype)  # What no block covers is the padding.
    chunk: Any = store.chunk_layout.read_chunk.shape or ()
    size = math.prod(chunk) * shard.itemsize
    blocks = ((block, size) for block in _blocks.blocks(index, store.shape, chunk))
    for batch in _blocks.batches(blocks, limit):
        reads = collections.deque((at, store[in_array].read()) for in_array, at in batch)
        while reads:
            at, block = reads.popleft()
            shard[at] = block.result()
    return shard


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
