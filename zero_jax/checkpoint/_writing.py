"""Writes this process's shards into an Orbax checkpoint, at their arrays' true shapes."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import tensorstore as ts

from zero_jax._core.disk_array import DiskArray
from zero_jax._core.disk_boxes import shifted, tiles
from zero_jax._core.disk_shard import DiskShard
from zero_jax._core.padding import Shape
from zero_jax._core.processes import is_own, is_primary
from zero_jax._core.trees import is_typed_key
from zero_jax.checkpoint import _blocks, _store
from zero_jax.checkpoint._contents import Contents
from zero_jax.checkpoint._files import Location
from zero_jax.checkpoint._manifest import ArrayType

# An array's key, with a part of its data and where that goes, or with None for its description.
_Block = tuple[str, tuple[_blocks.Index, np.ndarray] | None]
# An array on disk counts as no larger than this, since the host need not have room for it.
_MAX_BYTES_ON_DISK = 1 << 29


@dataclasses.dataclass(frozen=True)
class Shards:
    """The part of an array that this process is to write.

    Attributes:
      shape: The array's true shape.
      dtype: Its dtype on disk.
      chunk: The shape of its chunks on disk.
      data: Each shard, on the host or frozen on disk, after its index in the array.
    """

    shape: Shape
    dtype: np.dtype
    chunk: Shape
    data: Sequence[tuple[_blocks.Index, Any]]

    @property
    def nbytes(self) -> int:
        size = int(np.prod(self.shape)) * self.dtype.itemsize
        return min(size, _MAX_BYTES_ON_DISK) if self.on_disk else size

    @property
    def on_disk(self) -> list[DiskShard]:
        return [data for _, data in self.data if isinstance(data, DiskShard)]


def to_host(contents: Contents) -> dict[str, Shards]:
    """Copies out what this process is to write. After that, the arrays may change."""
    started = {
        _store.key(name, x.dtype): _start_copying(contents.values[name], x.shape, turn)
        for turn, (name, x) in enumerate(contents.manifest.leaves.items())
        if isinstance(x, ArrayType) and x.has_data
    }
    return {
        key: x
        if x.on_disk
        else dataclasses.replace(x, data=[(at, _store.encoded(data)) for at, data in x.data])
        for key, x in started.items()
    }


def check_room(arrays: Iterable[Shards]) -> None:
    """Raises unless steps can overwrite the arrays on disk while their old files are being read."""
    for folder in {shard.folder for x in arrays for shard in x.on_disk}:
        folder.check_room(0, "use `checkpoint.save`, which needs no second copy of them")


def release(arrays: Iterable[Shards]) -> None:
    for shard in (shard for x in arrays for shard in x.on_disk):
        shard.remove()


def write(directory: Location, arrays: Mapping[str, Shards]) -> None:
    """Writes this process's database in one commit, with one batch of blocks in memory at a time.

    A transaction holds all that it is given until it commits. So each batch is committed to a
    scratch database, whose data files are the real ones and whose manifest is in memory, and the
    one real transaction holds only references into those files.
    """
    with _store.opened(directory) as store:
        database = store.database(jax.process_index())
        with ts.Transaction(atomic=True) as commit:
            target = store.open(database).with_transaction(commit)
            limit = _blocks.batch_bytes((x.nbytes for x in arrays.values()), share=16)
            for number, batch in enumerate(_blocks.group_by_size(_blocks_to_write(arrays), limit)):
                scratch = database | {"manifest": f"memory://{number}/"}
                _write_batch(store, scratch, arrays, batch)
                store.open(scratch).experimental_copy_range_to(target).result()


def merge(directory: Location, keys: Iterable[str]) -> None:
    """Joins the databases of all processes into the one that readers open."""
    with _store.opened(directory) as store:
        store.join(range(jax.process_count())).commit_sync()
    _store.describe(directory, keys)


def _start_copying(x: Any, shape: Shape, turn: int) -> Shards:
    if is_typed_key(x):
        x = jax.random.key_data(x)
        shape += x.shape[len(shape) :]
    data: list[tuple[_blocks.Index, Any]]
    if isinstance(x, DiskArray):
        shard, data = x.shards[0].shape, _frozen(x, turn)
    elif not isinstance(x, jax.Array) or (is_own(x) and jax.process_count() > 1):
        shard, data = x.shape, [((), np.array(x))] if is_primary() else []
    else:
        shard = x.sharding.shard_shape(x.shape)
        # The devices that repeat a shard take turns, from one array to the next.
        replicas = x.sharding.num_devices * int(np.prod(shard)) // x.size
        data = [(s.index, s.data) for s in x.addressable_shards if s.replica_id == turn % replicas]
        for _, array in data:
            array.copy_to_host_async()
    chunk = _blocks.chunk_shape(shape, shard, x.dtype.itemsize)
    return Shards(shape, _store.stored_dtype(x.dtype), chunk, data)


def _frozen(x: DiskArray, turn: int) -> list[tuple[_blocks.Index, DiskShard]]:
    """The processes that repeat a shard take turns, from one array to the next."""
    places: Any = x.sharding.devices_indices_map(x.shape)
    mine = []
    for index, shard, devices in zip(x.indices, x.shards, x.devices, strict=True):
        holders = sorted({d.process_index for d, at in places.items() if at == places[devices[0]]})
        # Of an array that each process has for itself, the first one's is saved.
        writer = 0 if x.sharding.is_fully_addressable else holders[turn % len(holders)]
        if writer == jax.process_index():
            mine.append((index, shard.frozen()))
    return mine


def _in_memory(array: Shards) -> Iterator[tuple[_blocks.Index, Any]]:
    """Yields each shard, or one that is on disk band by band."""
    for index, data in array.data:
        if not isinstance(data, DiskShard):
            yield index, data
            continue
        for band in tiles(data.shape, _blocks.band_shape(data.shape, array.chunk)):
            found = data.read(band).result()
            yield shifted(band, [x.start for x in index]), _store.encoded(found)


def _blocks_to_write(arrays: Mapping[str, Shards]) -> Iterator[tuple[_Block, int]]:
    for key, array in arrays.items():
        if is_primary():
            yield (key, None), 0
        for index, data in _in_memory(array):
            for in_array, in_shard in _blocks.blocks(index, array.shape, array.chunk):
                block = data[(*in_shard, ...)]
                yield (key, (in_array, block)), block.nbytes


def _write_batch(
    store: _store.Store,
    database: _store.Spec,
    arrays: Mapping[str, Shards],
    batch: Sequence[_Block],
) -> None:
    with ts.Transaction(atomic=True) as transaction:
        for key, blocks in itertools.groupby(batch, key=lambda block: block[0]):
            array = arrays[key]
            spec = _store.array(database, key, array.shape, array.chunk, array.dtype)
            options: dict[str, Any] = {"context": store.context, "transaction": transaction}
            target = ts.open(spec, open=True, assume_metadata=True, **options).result()
            for _, block in blocks:
                if block is None:
                    ts.open(spec, create=True, **options).result()
                else:
                    index, data = block
                    write = target[index].write(data, can_reference_source_data_indefinitely=True)
                    write.copy.result()
