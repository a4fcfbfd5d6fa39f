"""How an array of any shape becomes blocks: the columns of `[groups, BLOCK, columns]`."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels._formats import BLOCK

LANES = 128


class Blocking(NamedTuple):
    """The blocks of `parts` equal arrays that are joined along `axis`. No block spans two parts.

    If a part's rows divide into blocks, they stay where they are, and a TPU can dequantize them
    within a matmul. Any other part is flattened, and folded into at most `LANES` columns.

    Attributes:
      part: The shape of one part.
      parts: How many there are.
      axis: The dimension along which they are joined.
    """

    part: tuple[int, ...]
    parts: int = 1
    axis: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(n * self.parts if i == self.axis else n for i, n in enumerate(self.part))

    @property
    def by_rows(self) -> bool:
        return len(self.part) > 1 and math.prod(self.part[:-1]) % BLOCK == 0

    @property
    def joined_on(self) -> int:
        """Whether the parts' blocks lie below (0) or beside (1) each other."""
        return 1 if self.by_rows and self.axis == len(self.part) - 1 else 0

    @property
    def in_place(self) -> bool:
        """Whether the blocks are the array itself, with its rows grouped."""
        return self.by_rows and (self.parts == 1 or self.axis in (0, len(self.part) - 1))

    @property
    def _part_blocks(self) -> tuple[int, int, int]:
        if self.by_rows:
            return math.prod(self.part[:-1]) // BLOCK, BLOCK, self.part[-1]
        blocks = -(-math.prod(self.part) // BLOCK)
        groups = max(1, -(-blocks // LANES))
        return groups, BLOCK, -(-blocks // groups)

    def to_blocks(self, x: jax.Array) -> jax.Array:
        groups, _, columns = self._part_blocks
        if self.joined_on == 1:
            return x.reshape(groups, BLOCK, self.parts * columns)
        if self.parts > 1:
            split = (*self.part[: self.axis], self.parts, *self.part[self.axis :])
            x = jnp.moveaxis(x.reshape(split), self.axis, 0)
        size = math.prod(self.part)
        if padding := groups * BLOCK * columns - size:
            x = jnp.pad(x.reshape(self.parts, size), [(0, 0), (0, padding)])
        return x.reshape(self.parts * groups, BLOCK, columns)

    def from_blocks(self, blocks: jax.Array) -> jax.Array:
        size = math.prod(self.part)
        if blocks.size > self.parts * size:
            blocks = blocks.reshape(self.parts, -1)[:, :size]
        if self.parts > 1 and self.joined_on == 0:
            blocks = jnp.moveaxis(blocks.reshape(self.parts, *self.part), 0, self.axis)
        return blocks.reshape(self.shape)


def pad_columns(blocks: jax.Array) -> jax.Array:
    """Pads blocks, values or scales to whole lanes, for the kernels that cannot mask an edge."""
    padding = -blocks.shape[-1] % LANES
    return jnp.pad(blocks, [(0, 0), (0, 0), (0, padding)]) if padding else blocks
