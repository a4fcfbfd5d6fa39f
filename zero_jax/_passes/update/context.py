"""What the passes over an optimizer's update know of it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from zero_jax._sharding.layout import Layout


class Group(NamedTuple):
    """Offloaded arrays of one layout: a weight's master and moments, and perhaps the weight.

    Attributes:
      layout: Their layout.
      arrays: The position of each, among both the program's inputs and its outputs, and whether
        the output may overwrite the input.
    """

    layout: Layout
    arrays: dict[int, bool]


class UpdateContext(NamedTuple):
    """The context of the passes in `UPDATE`.

    Attributes:
      types: The types of the inputs, in the memory in which they are kept.
      grad_norm: The output that is not finite if the step is skipped.
      layout_of: Shards an array by its shape alone.
      offloaded: The arrays to stream through the device.
    """

    types: Sequence[Any]
    grad_norm: int
    layout_of: Callable[[tuple[int, ...]], Layout]
    offloaded: Sequence[Group] = ()
