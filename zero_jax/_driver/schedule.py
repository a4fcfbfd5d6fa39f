"""Collects tasks, and has each value brought into the form in which it is needed."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding

from zero_jax._core.disk_boxes import Box, shape_of, tiles
from zero_jax._core.disk_shard import piece_shape
from zero_jax._core.memory import Tier, move, to_device
from zero_jax._driver.programs import Program, plain, plain_type
from zero_jax._driver.stages import of_layer, of_row
from zero_jax._driver.tasks import File, Launch, Read, Slot, Task, Write


@dataclasses.dataclass(eq=False)
class Stack:
    """A loop's results, which are joined only if something other than a loop reads them."""

    type: Any
    layers: "list[Value]"
    joined: Slot | None = None


Value = Slot | File | Stack


def pieces_of(shard_shape: Sequence[int]) -> list[Box]:
    """Those of a `DiskArray`."""
    return tiles(tuple(shard_shape), piece_shape(tuple(shard_shape)))


def _piece_type(file: File, box: Box) -> Any:
    """The type of the array whose shards are one box of each of a file's."""
    counts = (whole // part for whole, part in zip(file.shape, file.shard_shape, strict=True))
    return plain_type([n * size for n, size in zip(counts, shape_of(box), strict=True)], file.dtype)


class Schedule:
    def __init__(self, mesh: Mesh):
        self.mesh = mesh
        self.tasks: list[Task] = []
        self.arguments: set[File] = set()
        self.constants: dict[Slot, Any] = {}
        self._programs: dict[Hashable, Program] = {}
        self._shared: dict[Hashable, Slot] = {}

    def program(self, key: Hashable, make: Callable[[], Program]) -> Program:
        if key not in self._programs:
            self._programs[key] = make()
        return self._programs[key]

    def launch(self, program: Program, inputs: Sequence[Slot]) -> list[Slot]:
        self.tasks.append(Launch(program, list(inputs), list(map(Slot, program.out_types))))
        return self.tasks[-1].outputs  # type: ignore[union-attr]

    def apply(
        self,
        fn: Callable[..., jax.Array],
        inputs: Sequence[Slot],
        out_type: Any,
        sharding: NamedSharding | None = None,
    ) -> Slot:
        """Launches `fn(out_type, *inputs)`."""
        types = tuple(x.type for x in inputs)

        def make() -> Program:
            return Program(lambda *xs: [fn(out_type, *xs)], types, self.mesh, [sharding])

        return self.launch(self.program((fn, types, out_type, sharding), make), inputs)[0]

    def constant(self, value: Any, dtype: Any) -> Slot:
        """A small array, on the mesh like those that programs return, or they would recompile."""
        value = np.asarray(value, dtype)
        if (key := (value.dtype, value.shape, value.tobytes())) not in self._shared:
            slot = self._shared[key] = Slot(plain_type(value.shape, dtype))
            replicated = NamedSharding(self.mesh, jax.P())
            self.constants[slot] = (
                value
                if dtype == jax.dtypes.float0
                else jax.make_array_from_callback(value.shape, replicated, lambda _: value)
            )
        return self._shared[key]

    def zeros(self, out_type: Any, sharding: NamedSharding | None = None) -> Slot:
        return self.apply(_zeros, [], out_type, sharding)

    def copy(self, slot: Slot, sharding: NamedSharding | None) -> Slot:
        """Costs nothing where the slot is donated, and already has that sharding."""
        return self.apply(_moved, [slot], slot.type, sharding)

    def read(self, file: File, box: Box) -> Slot:
        self.tasks.append(Read(file, box, Slot(_piece_type(file, box))))
        return self.tasks[-1].slot  # type: ignore[union-attr]

    def in_memory(self, value: Value, tier: Tier = Tier.DEVICE) -> Slot:
        if isinstance(value, File):
            slot = Slot(plain_type(value.shape, value.dtype, tier))
            self.tasks.append(Read(value, _whole(value), slot))
            return slot
        if isinstance(value, Stack):
            if value.joined is None:
                layers = list(map(self.in_memory, value.layers))
                out_type = plain(value.type, tier)
                value.joined = self.apply(_stacked if layers else _zeros, layers, out_type)
            value = value.joined
        if value.type.memory_space == tier.value:
            return value
        return self.apply(_moved, [value], plain(value.type, tier))

    def on_disk(self, value: Value, sharding: NamedSharding) -> File:
        """A file is returned as it is, however it is sharded."""
        if isinstance(value, File):
            return value
        file = File(value.type.shape, value.type.dtype, sharding)
        self.fill(file, value)
        return file

    def fill(self, file: File, value: Value) -> None:
        if isinstance(value, Stack) and _has_whole_layers(file):
            for i, layer in enumerate(value.layers):
                self._place(layer, _layer_of(file, i))
        elif isinstance(value, File) and value.is_sharded_as(file.sharding):
            for box in pieces_of(file.shard_shape):
                self.tasks.append(Write(file, box, self.read(value, box)))
        else:
            self.tasks.append(Write(file, _whole(file), self.in_memory(value)))

    def layer(self, value: Value, index: int) -> Value:
        """One entry of what `by_layers` returned."""
        if isinstance(value, Stack):
            return value.layers[index]
        if isinstance(value, File):
            return _layer_of(value, index)
        out_type = plain_type(value.type.shape[1:], value.type.dtype, Tier(value.type.memory_space))
        return self.apply(_entry, [value, self.constant(index, np.int32)], out_type)

    def row(self, value: Value, index: int, out_type: Any) -> Value:
        if isinstance(value, File) and _has_whole_layers(value):
            return _row_of(value, index)
        return self.apply(_entry, [self.in_memory(value), self.constant(index, np.int32)], out_type)

    def join(self, rows: Sequence[Value], out_type: Any, sharding: NamedSharding | None) -> Value:
        """The result is on disk if it has a `sharding` that allows."""
        file = sharding and File(out_type.shape, out_type.dtype, sharding)
        if not file or not _has_whole_layers(file):
            return self.apply(_stacked, list(map(self.in_memory, rows)), out_type)
        for i, row in enumerate(rows):
            self._place(row, _row_of(file, i))
        return file

    def by_layers(self, value: Value) -> Value:
        """Fetches a file whose layers lie on different devices."""
        is_split = isinstance(value, File) and not _has_whole_layers(value)
        return self.in_memory(value) if is_split else value

    def _place(self, value: Value, place: File) -> None:
        if (
            isinstance(value, File)
            and value.within is None
            and value not in self.arguments
            and value.is_sharded_as(place.sharding)
        ):
            value.within = place.within  # So it was written there in the first place.
        else:
            self.fill(place, value)


def _layer_of(stack: File, index: int) -> File:
    return File(stack.shape[1:], stack.dtype, of_layer(stack.sharding), (stack, index))


def _row_of(stack: File, index: int) -> File:
    return File((1, *stack.shape[1:]), stack.dtype, of_row(stack.sharding), (stack, index))


def _whole(file: File) -> Box:
    return tuple(slice(0, size) for size in file.shard_shape)


def _has_whole_layers(file: File) -> bool:
    return file.shard_shape[0] == file.shape[0]


def _zeros(out_type: Any) -> jax.Array:
    return _moved(out_type, jnp.zeros(out_type.shape, out_type.dtype))


def _moved(out_type: Any, x: jax.Array) -> jax.Array:
    return move(x, Tier(out_type.memory_space))


def _stacked(out_type: Any, *layers: jax.Array) -> jax.Array:
    return _moved(out_type, jnp.stack(layers).reshape(out_type.shape))


def _entry(out_type: Any, stack: jax.Array, index: jax.Array) -> jax.Array:
    # XLA slices host memory only on the way to a device.
    entry = to_device(lax.dynamic_slice_in_dim(stack, index, 1, allow_negative_indices=False))
    return _moved(out_type, entry.reshape(out_type.shape))
