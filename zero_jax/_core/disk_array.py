"""A sharded array that is kept in files."""

import math
import pathlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from zero_jax._core import disk
from zero_jax._core.disk_boxes import Box, Shape, overlap, shape_of, shifted, tiles
from zero_jax._core.disk_folder import Folder
from zero_jax._core.disk_shard import DiskShard, piece_shape, read_across


class DiskArray:
    """An array in files, as `Zero(offload="disk")` makes them. Only `zero.step` computes on one.

    `zero.unshard` or `np.asarray` reads it, and `checkpoint.save` and `weights.save` take it.

    Attributes:
      shape: The shape of the whole array.
      dtype: Its dtype.
      sharding: How it is divided among devices once it is read.
      offload_dir: The folder within which its files are.
    """

    def __init__(
        self, shape: Shape, dtype: Any, sharding: jax.NamedSharding, shards: Sequence[DiskShard]
    ):
        self.shape, self.dtype, self.sharding = tuple(shape), np.dtype(dtype), sharding
        self.offload_dir = shards[0].folder.parent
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

    def abstract(self) -> "AbstractDiskArray":
        return AbstractDiskArray(self.shape, self.dtype, self.sharding, self.offload_dir)

    def fill(self, read: Callable[[Box], np.ndarray]) -> "DiskArray":
        """Overwrites it a piece at a time, with what `read` gives for parts of the whole."""
        for shard, index in zip(self.shards, self.indices, strict=True):
            for piece in self.pieces:
                data = read(shifted(piece, [part.start for part in index]))
                shard.wait()  # One piece is written while the next is made.
                shard.write(data, piece)
            shard.wait()
        return self

    def write(self, x: jax.Array, region: Box = ()) -> "DiskArray":
        """Overwrites the same region of each shard with an array that is sharded alike."""
        data = {shard.device: shard.data for shard in x.addressable_shards}
        for shard, devices in zip(self.shards, self.devices, strict=True):
            shard.write(data[devices[0]], region).result()
        return self

    def read(self, box: Box) -> np.ndarray:
        """Reads part of the whole array, which must lie in this process's shards."""
        held = sum(math.prod(shape_of(overlap(box, index))) for index in self.indices)
        if held < math.prod(shape_of(box)):
            raise RuntimeError(
                f"Other processes hold parts of {self!r}. Call `zero.unshard` in all of them."
            )
        return read_across(zip(self.indices, self.shards, strict=True), box, self.dtype)

    def to_device(self, region: Box = ()) -> jax.Array:
        """Reads the same region of each shard into its devices' own memory."""
        arrays = []
        for shard, devices in zip(self.shards, self.devices, strict=True):
            data = shard.read(region).result()
            arrays += jax.block_until_ready([jax.device_put(data, device) for device in devices])
        sizes = zip(self.shape, self.shards[0].shape, arrays[0].shape, strict=True)
        shape = tuple(whole * part // (shard or 1) for whole, shard, part in sizes)
        sharding = jax.NamedSharding(self.sharding.mesh, self.sharding.spec)
        return jax.make_array_from_single_device_arrays(shape, sharding, arrays, dtype=self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        whole = self.read(tuple(slice(0, size) for size in self.shape))
        return whole if dtype is None else whole.astype(dtype, copy=False)

    def __repr__(self) -> str:
        return f"DiskArray({self.dtype}{list(self.shape)})"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"{self!r} is in files that go when it does. Copy it with `zero.shard`, or keep it "
            "with `checkpoint.save`."
        )

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        # No TypeError, which `jit` would replace with advice about static arguments.
        raise ValueError(
            f"{self!r} is in files, where JAX cannot compute on it. Pass it as an argument, and "
            "not in a closure, to a `zero.step(loss_fn, tx)`. For anything else, bring it back "
            'with `shard` of a `Zero` without offload="disk", or to the host with `zero.unshard`.'
        )

    # `jit` and `jnp.zeros_like` only look for the first two.
    __jax_array__ = aval = real = T = property(_refuse)
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse
    __matmul__ = __rmatmul__ = __pow__ = __neg__ = __getitem__ = astype = reshape = _refuse


class AbstractDiskArray(jax.ShapeDtypeStruct):
    """The type of a `DiskArray`. What is loaded or restored like it goes to `offload_dir`."""

    def __init__(
        self, shape: Shape, dtype: Any, sharding: jax.NamedSharding, offload_dir: pathlib.Path
    ):
        super().__init__(shape, dtype, sharding=sharding)
        self.offload_dir = offload_dir

    def update(self, **changes: Any) -> jax.ShapeDtypeStruct:
        new = super().update(**changes)
        if not isinstance(new.sharding, jax.NamedSharding):
            return new
        return AbstractDiskArray(new.shape, new.dtype, new.sharding, self.offload_dir)


def is_on_disk(x: Any) -> bool:
    """Whether `x` is a `DiskArray`, or the type of one."""
    return isinstance(x, DiskArray | AbstractDiskArray)


def zeros_like(x: DiskArray | AbstractDiskArray) -> DiskArray:
    return DiskArray.zeros(x.shape, x.dtype, x.sharding, x.offload_dir)


def in_memory(x: Any) -> Any:
    """Reads a `DiskArray` onto its devices, and returns anything else as it is."""
    return x.to_device() if isinstance(x, DiskArray) else x


def _placement(shape: Shape, sharding: jax.NamedSharding) -> list[tuple[Box, list[Any]]]:
    """Each distinct shard of this process, in the order of the array, with its devices."""
    groups: dict[tuple[tuple[int, int], ...], list[Any]] = {}
    for device, index in sharding.addressable_devices_indices_map(tuple(shape)).items():
        edges = tuple(x.indices(size)[:2] for x, size in zip(index or (), shape, strict=True))
        groups.setdefault(edges, []).append(device)
    return [(tuple(slice(*x) for x in edges), groups[edges]) for edges in sorted(groups)]
