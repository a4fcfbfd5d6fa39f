"""Reads ahead of the devices and writes behind them, within a bound on the bytes in between.

Other threads do the work, and one Python thread gives the orders.
"""

import collections
import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from zero_jax._core.disk_array import DiskArray
from zero_jax._core.disk_boxes import shape_of
from zero_jax._core.disk_shard import Pending
from zero_jax._core.memory import Tier
from zero_jax._driver.tasks import File, Read, Transfer, Write

# For each process. The last transfer to start may go beyond them.
READ_AHEAD_BYTES = 128 * 2**20
WRITE_BEHIND_BYTES = 128 * 2**20


class Streams:
    """The transfers of one call.

    Args:
      reads: All that will be asked for, in order, with the number of writes that each must follow.
      array_of: The array that holds an outermost file.
    """

    def __init__(self, reads: Sequence[tuple[Read, int]], array_of: Callable[[File], DiskArray]):
        self._array_of = array_of
        self._to_read = collections.deque(reads)
        self._reading: collections.deque[list[Pending[np.ndarray]]] = collections.deque()
        self._to_write: collections.deque[tuple[Write, list[Any]]] = collections.deque()
        self._writing: collections.deque[tuple[list[Pending[None]], int]] = collections.deque()
        self._ahead = self._behind = self._written = 0

    def read(self, task: Read) -> jax.Array:
        """The result of the next read."""
        if not self._reading:
            while self._written < self._to_read[0][1]:
                self._finish_write()
            self._start_read()
        self.advance()
        array, shape = self._array(task), task.slot.type.shape
        sharding: Any = task.file.sharding
        if task.slot.type.memory_space == Tier.HOST.value:
            sharding = sharding.with_memory_kind("pinned_host")
        parts = [pending.result().reshape(shape_of(task.box)) for pending in self._reading[0]]
        self._reading.popleft()
        self._ahead -= self._size(task)
        # Slices cannot be hashed before Python 3.12.
        indices = sharding.addressable_devices_indices_map(shape)
        at = {str(indices[on[0]]): part for on, part in zip(array.devices, parts, strict=True)}
        return jax.make_array_from_callback(shape, sharding, lambda index: at[str(index)])

    def write(self, task: Write, x: jax.Array) -> None:
        """Queues an array that may not have been computed yet."""
        if not task.file.is_sharded_as(x.sharding):
            x = jax.device_put(x, task.file.sharding)
        data = {shard.device: shard.data for shard in x.addressable_shards}
        shards = [data[devices[0]] for devices in self._array(task).devices]
        for shard in shards:
            shard.copy_to_host_async()
        self._to_write.append((task, shards))
        self._behind += self._size(task)

    def advance(self) -> None:
        """Starts all that can start without waiting."""
        while self._to_write and all(shard.is_ready() for shard in self._to_write[0][1]):
            self._start_write()
        while self._writing and all(pending.done() for pending in self._writing[0][0]):
            self._finish_write()
        while (
            self._to_read
            and self._ahead < READ_AHEAD_BYTES
            and self._to_read[0][1] <= self._written
        ):
            self._start_read()

    def make_room(self) -> None:
        """Waits until the disk has caught up with the devices."""
        self.advance()
        while self._behind > WRITE_BEHIND_BYTES:
            self._finish_write()
            self.advance()

    def finish(self) -> None:
        while self._to_write:
            self._start_write()
        while self._writing:
            self._finish_write()

    def abandon(self) -> None:
        """Starts nothing more, and waits for what is under way."""
        started: list[Any] = [*self._reading, *(pendings for pendings, _ in self._writing)]
        for pending in itertools.chain(*started):
            with contextlib.suppress(OSError):
                pending.result()

    def _start_read(self) -> None:
        task, _ = self._to_read.popleft()
        box = task.file.locate(task.box)
        self._reading.append([shard.read(box) for shard in self._array(task).shards])
        self._ahead += self._size(task)

    def _start_write(self) -> None:
        task, parts = self._to_write.popleft()
        box = task.file.locate(task.box)
        pairs = zip(self._array(task).shards, parts, strict=True)
        self._writing.append(([shard.write(x, box) for shard, x in pairs], self._size(task)))

    def _finish_write(self) -> None:
        if not self._writing:
            self._start_write()
        for pending in self._writing[0][0]:
            pending.result()
        self._behind -= self._writing.popleft()[1]
        self._written += 1

    def _array(self, task: Transfer) -> DiskArray:
        return self._array_of(task.file.outermost)

    def _size(self, task: Transfer) -> int:
        count = len(self._array(task).shards)
        return count * math.prod(shape_of(task.box)) * task.file.dtype.itemsize
