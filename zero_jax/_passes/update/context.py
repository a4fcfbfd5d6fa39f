"""What the passes over an optimizer's update know of it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from zero_jax._sharding.layout import Layout


class Offloaded(NamedTuple):
    """Where the arrays of a program lie, some of which are offloaded.

    Attributes:
      inputs: The layout of each offloaded input, by position.
      outputs: The layout of every output.
      overwrites: For an output, the input whose memory it may take.
      slice_size: The most elements of an array that are on the device at once.
    """

    inputs: Mapping[int, Layout]
    outputs: Sequence[Layout]
    overwrites: Mapping[int, int]
    slice_size: int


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
    offloaded: Offloaded | None = None
