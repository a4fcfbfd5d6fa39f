"""Writes this process's shards into an Orbax checkpoint, at their arrays' true shapes."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from etils import epath

from zero_jax._padding import Shape
from zero_jax._processes import is_own, is_primary
from zero_jax._trees import is_typed_key
from zero_jax.checkpoint import _blocks
from zero_jax.checkpoint._contents import Contents
from zero_jax.checkpoint._manifest import ArrayType

# Trained weights hardly shrink, so they are not compressed.
_CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]


@dataclasses.dataclass(frozen=True)
class Shards:
    """The part of an array that this process is to write.

    Attributes:
      shape: The array's true shape.
      dtype: Its dtype.
      chunk: The shape of its chunks on disk.
      data: Each shard, on the host, after its index in the array.
    """

    shape: Shape
    dtype: np.dtype
    chunk: Shape
    data: Sequence[tuple[_blocks.Index, Any]]

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * self.dtype.itemsize


def to_host(contents: Contents) -> dict[str, Shards]:
    """Copies out what this process is to write. After that, the arrays may change."""
    started = {
        name: _start_copying(contents.values[name], x.shape, turn)
        for turn, (name, x) in enumerate(contents.manifest.leaves.items())
        if isinstance(x, ArrayType) and all(x.shape)
    }
    return {
        name: dataclasses.replace(x, data=[(index, np.asarray(data)) for index, data in x.data])
        for name, x in started.items()
    }


async def start(directory: epath.Path, arrays: Mapping[str, Shards]) -> Sequence[ocp.Future]:
    return await _handler().async_save(directory, args=ocp.args.PyTreeSave(arrays)) or []


def finish(directory: epath.Path) -> None:
    """Joins the parts that the processes wrote."""
    _handler().finalize(directory)


def _handler() -> ocp.PyTreeCheckpointHandler:
    # Orbax warns of a registry without `jax.Array`.
    handlers = (Shards, _ShardsHandler()), (jax.Array, ocp.type_handlers.ArrayHandler())
    registry = ocp.type_handlers.create_type_handler_registry(*handlers)
    return ocp.PyTreeCheckpointHandler(use_zarr3=True, type_handler_registry=registry)


def _start_copying(x: Any, shape: Shape, turn: int) -> Shards:
    if is_typed_key(x):
        x = jax.random.key_data(x)
        shape += x.shape[len(shape) :]
    data: list[tuple[_blocks.Index, Any]]
    if not isinstance(x, jax.Array) or (is_own(x) and jax.process_count() > 1):
        shard, data = x.shape, [((), np.array(x))] if is_primary() else []
    else:
        shard = x.sharding.shard_shape(x.shape)
        # The devices that repeat a shard take turns, from one array to the next.
        replicas = x.sharding.num_devices * int(np.prod(shard)) // x.size
        data = [(s.index, s.data) for s in x.addressable_shards if s.replica_id == turn % replicas]
        for _, array in data:
            array.copy_to_host_async()
    return Shards(shape, x.dtype, _blocks.chunk_shape(shape, shard, x.dtype.itemsize), data)


class _ShardsHandler(ocp.type_handlers.NumpyHandler):
    """Stores `Shards` so that Orbax reads them as it does NumPy arrays."""

    async def serialize(
        self, values: Sequence[Shards], infos: Sequence[Any], args: Any = None
    ) -> Sequence[ocp.Future]:
        return [ocp.future.CommitFutureAwaitingContractedSignals(_write(values, infos))]


async def _write(arrays: Sequence[Shards], infos: Sequence[Any]) -> None:
    """Commits one batch at a time, so that no write is still under way after one has failed."""
    specs = list(map(_spec, arrays, infos))
    context = _blocks.context()
    if is_primary():
        async with ts.Transaction(atomic=True) as transaction:
            for spec in specs:
                await ts.open(spec, create=True, context=context, transaction=transaction)

    def blocks() -> Iterator[tuple[tuple[ts.TensorStore, np.ndarray], int]]:
        for array, spec in zip(arrays, specs, strict=True):
            store = ts.open(spec, open=True, assume_metadata=True, context=context).result()
            for index, data in array.data:
                for in_array, in_shard in _blocks.blocks(index, array.shape, array.chunk):
                    yield (store[in_array], data[in_shard]), data[in_shard].nbytes

    limit = _blocks.batch_bytes((x.nbytes for x in arrays), share=16)
    for batch in _blocks.batches(blocks(), limit):
        async with ts.Transaction(atomic=True) as transaction:
            for store, block in batch:
                view = store.with_transaction(transaction)
                await view.write(block, can_reference_source_data_indefinitely=True).copy


def _spec(array: Shards, info: Any) -> dict[str, Any]:
    spec = ocp.type_handlers.get_json_tspec_write(
        info, True, array.shape, array.chunk, array.dtype, process_index=jax.process_index()
    )
    grid = {"name": "regular", "configuration": {"chunk_shape": array.chunk}}
    metadata = {"shape": array.shape, "chunk_grid": grid, "codecs": _CODECS}
    return spec | {"dtype": array.dtype.name, "metadata": metadata}
