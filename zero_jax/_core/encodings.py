"""Recognizes the arrays that together encode a frozen weight, and says how to shard them alike."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from zero_jax._core.padding import Shape
from zero_jax._core.quantized import BLOCK, Quantized
from zero_jax._core.stored import is_stored

# The fields of Qwix's `QArray`. An nnx module's state has them as keys, without the class.
_QWIX_FIELDS = {"qvalue", "scale", "zero_point"}


class Encoding(NamedTuple):
    """What the codes and the scales of one weight have in common.

    Attributes:
      shape: The weight's shape.
      blocks: For each of its dimensions, how many entries share a scale.
      node: The weight, unless it is one of Qwix's.
    """

    shape: Shape
    blocks: Shape
    node: Quantized | None = None

    @property
    def is_decoded(self) -> bool:
        """Whether the library decodes it. Otherwise the model does."""
        return self.node is not None

    def dim_to_shard(self, dim: int, count: int) -> int:
        """`dim`, or if `count` shards of it would cut blocks, the longest with none to cut."""
        if self.blocks[dim] == 1 or self.shape[dim] % (count * self.blocks[dim]) == 0:
            return dim
        uncut = [d for d, block in enumerate(self.blocks) if block == 1]
        return max(uncut, key=lambda d: (self.shape[d], d), default=dim)


def encoding_of(node: Any, children: Sequence[tuple[Any, Any]]) -> Encoding | None:
    """Returns None for any other node, and for one that holds no arrays, as in a mask."""
    if isinstance(node, Quantized):
        if not (rank := len(getattr(node.codes, "shape", ()))) >= -node.axis:
            return None
        blocks = tuple(BLOCK if dim == node.axis % rank else 1 for dim in range(rank))
        return Encoding(node.shape, blocks, node)
    fields: Mapping[Any, Any] = dict(children)
    if not {"qvalue", "scale"} <= fields.keys() <= _QWIX_FIELDS:
        return None
    codes, scales = _shape_in(fields["qvalue"]), _shape_in(fields["scale"])
    if not codes or len(codes) != len(scales) or 0 in scales:
        return None
    blocks = tuple(max(n // m, 1) for n, m in zip(codes, scales, strict=True))
    return Encoding(codes, blocks)


def _shape_in(box: Any) -> Shape:
    arrays = jax.tree.leaves(box, is_leaf=is_stored)
    return tuple(getattr(arrays[0], "shape", ())) if len(arrays) == 1 else ()
