"""A sharded array that is kept in files."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from zero_jax._core import disk
from zero_jax._core.disk_folder import Folder
from zero_jax._core.disk_shard import Box, DiskShard, Shape, piece_shape, tiles


class DiskArray:
    """An array in files, as `Zero(offload="disk")` makes them. Only `zero.step` computes on one.

    `zero.unshard` or `np.asarray` reads it, and `checkpoint.save` and `weights.save` take it.

    Attributes:
      shape: The shape of the whole array.
      dtype: Its dtype.
      sharding: How it is divided among devices once it is read.
    """

    def __init__(
        self, shape: Shape, dtype: Any, sharding: jax.NamedSharding, shards: Sequence[DiskShard]
    ):
        self.shape, self.dtype, self.sharding = tuple(shape), np.dtype(dtype), sharding
        self._shards: tuple[DiskShard, ...] | None = tuple(shards)

    @classmethod
    def zeros(
        cls, shape: Shape, dtype: Any, sharding: jax.NamedSharding, offload_dir: disk.PathLike
    ) -> "DiskArray":
        """Writes nothing yet, but raises if the disk could not hold the array."""
        folder, dtype = Folder.within(offload_dir), np.dtype(dtype)
        shard, count = sharding.shard_shape(tuple(shape)), len(_placement(shape, sharding))
        folder.check_room(count * math.prod(shard) * dtype.itemsize)
        return cls(shape, dtype, sharding, [DiskShard(folder, shard, dtype) for _ in range(count)])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def shards(self) -> tuple[DiskShard, ...]:
        """This process's shards, each once however many of its devices repeat it."""
        if self._shards is None:
            raise RuntimeError(
                f"{self!r} has been deleted. A step takes over the params and the state that it "
                "is given: use those that it returned, or if it failed, restore a checkpoint."
            )
        return self._shards

    @property
    def indices(self) -> list[Box]:
        """Where each of `shards` lies in the whole array."""
        return [index for index, _ in _placement(self.shape, self.sharding)]

    @property
    def devices(self) -> list[list[Any]]:
        """This process's devices that each of `shards` belongs on."""
        return [devices for _, devices in _placement(self.shape, self.sharding)]

    @property
    def pieces(self) -> list[Box]:
        """Consecutive regions that cover a shard. They depend on its shape alone."""
        shard = self.sharding.shard_shape(self.shape)
        return tiles(shard, piece_shape(shard))

    def donate(self) -> "DiskArray":
        """Deletes this array for its holders, and returns a new one that has its files."""
        heir = DiskArray(self.shape, self.dtype, self.sharding, self.shards)
        self._shards = None
        return heir

    def delete(self) -> None:
        shards, self._shards = self._shards or (), None
        for shard in shards:
            shard.remove()

    def is_deleted(self) -> bool:
        return self._shards is None

    def block_until_ready(self) -> "DiskArray":
        for shard in self.shards:
            shard.wait()
        return self

    def write(self, x: jax.Array) -> "DiskArray":
        """Overwrites all of it with an array that is sharded alike."""
        data = {shard.device: shard.data for shard in x.addressable_shards}
        for shard, devices in zip(self.shards, self.devices, strict=True):
            shard.write(data[devices[0]]).result()
        return self

    def to_device(self) -> jax.Array:
        """Reads all of it into its devices' own memory."""
        reads = [shard.read() for shard in self.shards]
        arrays = [
            jax.device_put(read.result(), device)
            for read, devices in zip(reads, self.devices, strict=True)
            for device in devices
        ]
        sharding = jax.NamedSharding(self.sharding.mesh, self.sharding.spec)
        return jax.make_array_from_single_device_arrays(
            self.shape, sharding, arrays, dtype=self.dtype
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if sum(math.prod(shard.shape) for shard in self.shards) < self.size:
            raise RuntimeError(
                f"Other processes hold parts of {self!r}. Call `zero.unshard` in all of them."
            )
        whole = np.empty(self.shape, self.dtype)
        for shard, index in zip(self.shards, self.indices, strict=True):
            for piece in self.pieces:
                whole[(*index, ...)][piece] = shard.read(piece).result()
        return whole if dtype is None else whole.astype(dtype, copy=False)

    def __repr__(self) -> str:
        return f"DiskArray({self.dtype}{list(self.shape)})"


def _placement(shape: Shape, sharding: jax.NamedSharding) -> list[tuple[Box, list[Any]]]:
    """Each distinct shard of this process, in the order of the array, with its devices."""
    groups: dict[tuple[tuple[int, int], ...], list[Any]] = {}
    for device, index in sharding.addressable_devices_indices_map(tuple(shape)).items():
        edges = tuple(x.indices(size)[:2] for x, size in zip(index or (), shape, strict=True))
        groups.setdefault(edges, []).append(device)
    return [(tuple(slice(*x) for x in edges), groups[edges]) for edges in sorted(groups)]
