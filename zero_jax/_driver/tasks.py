"""The reads, launches and writes that one call of a program comes down to."""

import dataclasses
import math
from typing import Any

import numpy as np
from jax.sharding import NamedSharding

from zero_jax._core.disk_boxes import Box, Shape
from zero_jax._driver.programs import Program


@dataclasses.dataclass(eq=False)
class Slot:
    """An array in memory."""

    type: Any


@dataclasses.dataclass(eq=False)
class File:
    """An array on disk. It is written once, though it may get the space of one that is done with.

    Attributes:
      shape: The shape of the whole array.
      dtype: Its dtype.
      sharding: Its sharding, on the Auto mesh.
      within: The stack of which it is a layer or a row, and its index there.
    """

    shape: Shape
    dtype: np.dtype
    sharding: NamedSharding
    within: "tuple[File, int] | None" = None

    @property
    def shard_shape(self) -> Shape:
        return self.sharding.shard_shape(self.shape)

    @property
    def shard_bytes(self) -> int:
        return math.prod(self.shard_shape) * self.dtype.itemsize

    def is_sharded_as(self, sharding: Any) -> bool:
        return self.sharding.is_equivalent_to(sharding, len(self.shape))

    @property
    def outermost(self) -> "File":
        return self if self.within is None else self.within[0].outermost

    def locate(self, box: Box) -> Box:
        """Where a box of this file's shard lies in that of the outermost."""
        if self.within is None:
            return box
        stack, index = self.within
        is_row = len(self.shape) == len(stack.shape)
        return stack.locate((slice(index, index + 1), *box[is_row:]))


@dataclasses.dataclass(eq=False)
class Transfer:
    """Moves one box of each shard of a file. In memory, the boxes are the shards of one array."""

    file: File
    box: Box
    slot: Slot


class Read(Transfer):
    pass


class Write(Transfer):
    pass


@dataclasses.dataclass(eq=False)
class Launch:
    program: Program
    inputs: list[Slot]
    outputs: list[Slot]
    donated: tuple[int, ...] = ()


Task = Read | Write | Launch
