"""Writes and reads a checkpoint's arrays with Orbax, shard by shard."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from etils import epath

from zero_jax._padding import Shape, pad_to
from zero_jax._processes import is_own, put
from zero_jax._trees import is_array, is_typed_key
from zero_jax.checkpoint._contents import Contents
from zero_jax.checkpoint._manifest import ArrayType, Manifest

# A shard of a new layout reads whole chunks, so small ones keep it from reading much more.
_CHUNK_BYTES = 1 << 20
# Below this many bytes in flight, the disk would be left idle.
_MIN_BYTES_IN_FLIGHT = 4 << 20


def to_store(contents: Contents) -> dict[str, Any]:
    """The arrays that have data, in the forms that Orbax takes."""

    def storable(x: Any) -> Any:
        x = jax.random.key_data(x) if is_typed_key(x) else x
        # Orbax refuses an array that each of several processes has for itself, such as a new key.
        to_host = isinstance(x, np.generic) or (is_own(x) and jax.process_count() > 1)
        return np.asarray(x) if to_host else x

    return {name: storable(x) for name, x in contents.values.items() if is_array(x) and x.size}


async def start_writing(directory: epath.Path, arrays: Mapping[str, Any]) -> Sequence[ocp.Future]:
    """Copies this process's shards to the host, and starts to write them."""
    shards = [x.addressable_data(0) for x in arrays.values() if _has_shards_here(x)]
    options = dict.fromkeys(arrays, ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
    handler = _handler(max((shard.nbytes for shard in shards), default=0))
    return await handler.async_save(directory, args=ocp.args.PyTreeSave(arrays, options)) or []


def finish_writing(directory: epath.Path, padded: Mapping[str, Shape]) -> None:
    """Joins the processes' parts, and cuts the `padded` arrays down to their true shapes."""
    _handler(0).finalize(directory)
    context, transaction = ocp.type_handlers.get_ts_context(), ts.Transaction()
    for name, shape in padded.items():
        info = ocp.type_handlers.ParamInfo(
            name=name, parent_dir=directory, use_zarr3=True, ts_context=context
        )
        spec = ocp.type_handlers.get_json_tspec_read(info, use_ocdbt=True)
        store = ts.open(spec, open=True, context=context, transaction=transaction).result()
        store.resize(exclusive_max=shape, resize_metadata_only=True).result()
    transaction.commit_sync()


def read(directory: epath.Path, saved: Manifest, like: Contents) -> dict[str, Any]:
    """Returns the value of each leaf of `like`, placed as that leaf is."""
    types = {name: x for name in like.values if isinstance(x := saved.leaves[name], ArrayType)}
    wanted = {name: like.values[name] for name, x in types.items() if math.prod(x.shape)}
    options = {name: _how_to_read(x) for name, x in wanted.items()}
    values = {}
    if wanted:
        stored = _handler(0).metadata(directory)
        handler = _handler(max(_largest_read(stored[name], x) for name, x in options.items()))
        args = ocp.args.PyTreeRestore(dict.fromkeys(wanted, 0), options, partial_restore=True)
        values = handler.restore(directory, args=args)
    for name, x in like.values.items():
        if name not in wanted:
            values[name] = np.zeros(x.shape, x.dtype) if name in types else saved.leaves[name]
    return {name: _as_like(values[name], x) for name, x in like.values.items()}


def _handler(largest_request: int) -> ocp.PyTreeCheckpointHandler:
    # By default Orbax has 96 GB in flight, which is a second copy of all but the largest states.
    gigabytes: Any = (largest_request + _MIN_BYTES_IN_FLIGHT) / 1e9
    arrays = ocp.type_handlers.ArrayHandler(
        enable_write_sharding_file=False, min_slice_bytes_for_replica_parallel=_CHUNK_BYTES
    )
    return ocp.PyTreeCheckpointHandler(
        save_concurrent_gb=gigabytes,
        restore_concurrent_gb=gigabytes,
        use_zarr3=True,
        use_compression=False,  # Trained weights hardly shrink, and it would copy them.
        type_handler_registry=ocp.type_handlers.create_type_handler_registry(
            (jax.Array, arrays), (np.ndarray, ocp.type_handlers.NumpyHandler())
        ),
    )


def _has_shards_here(x: Any) -> bool:
    return isinstance(x, jax.Array) and bool(x.sharding.addressable_devices)


def _largest_read(stored: ocp.metadata.ArrayMetadata, how: ocp.RestoreArgs) -> int:
    """The bytes in the chunks that one shard touches, for which Orbax's limit must have room."""
    if not isinstance(how, ocp.ArrayRestoreArgs):
        return 0

    def span(index: slice, size: int, chunk: int) -> int:
        start, stop, _ = index.indices(size)
        return (-(-stop // chunk) - start // chunk) * chunk

    shards = how.sharding.addressable_devices_indices_map(how.global_shape).values()
    sizes = (math.prod(map(span, x, stored.shape, stored.storage.chunk_shape)) for x in shards)
    return max(sizes, default=0) * stored.dtype.itemsize


def _sharding(like: Any) -> jax.sharding.Sharding | None:
    """An array that was never placed must stay so, or `jit` would not move it to the mesh."""
    if isinstance(like, jax.Array):
        return like.sharding if like.committed else None
    sharding = getattr(like, "sharding", None)
    return None if isinstance(getattr(sharding, "mesh", 0), jax.sharding.AbstractMesh) else sharding


def _how_to_read(like: Any) -> ocp.RestoreArgs:
    if _sharding(like) is None or _is_weak_scalar(like):
        return ocp.RestoreArgs(restore_type=np.ndarray)
    shape = like.shape
    if is_typed_key(like):
        shape += jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct((), like.dtype)).shape
    # Without `strict`, what lies beyond the stored shape reads as zeros, which is the padding.
    return ocp.ArrayRestoreArgs(
        restore_type=jax.Array, sharding=like.sharding, global_shape=shape, strict=False
    )


def _is_weak_scalar(like: Any) -> bool:
    return not like.shape and getattr(like, "weak_type", False)


def _as_like(x: Any, like: Any) -> Any:
    if not is_array(like):
        return x.item() if is_array(x) else x
    if is_typed_key(like):
        data = x if isinstance(x, jax.Array) else jnp.asarray(x)
        return jax.random.wrap_key_data(data, dtype=like.dtype)
    if isinstance(x, jax.Array):
        return x
    x = pad_to(np.asarray(x, like.dtype), like.shape)
    if isinstance(like, np.ndarray | np.generic):
        return x if isinstance(like, np.ndarray) else x[()]
    x, sharding = x.item() if _is_weak_scalar(like) else x, _sharding(like)
    return jax.device_put(x) if sharding is None else put(x, sharding)
