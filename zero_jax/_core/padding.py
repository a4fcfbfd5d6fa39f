"""Zero padding for dimensions that the device count does not divide."""

import operator
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax

from zero_jax._core.mesh import retyped
from zero_jax._core.stored import decode, encode_like, is_stored

Shape = tuple[int, ...]


@flax.struct.dataclass
class Padded:
    """A stage-3 weight stored with zero padding, as `Zero(pad=True)` makes them.

    `zero.apply`, `zero.value_and_grad`, `zero.optimizer` and `zero.unshard` remove the padding.

    Attributes:
      array: The padded, sharded array.
      shape: The weight's true shape.
    """

    array: jax.Array
    shape: Shape = flax.struct.field(pytree_node=False)

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    # Mapping over the params leaves a mask's flags and labels inside such nodes.
    def __bool__(self) -> bool:
        return bool(self.array)

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Padded):
            return (self.array, self.shape) == (other.array, other.shape)
        return self.array == other


@is_stored.register
def _is_padded(x: Padded) -> bool:
    """Masking or a reduction leaves a node that holds no weight."""
    if isinstance(x.array, optax.MaskedNode | None):
        return False
    stored = getattr(x.array, "shape", x.shape)
    return len(stored) == len(x.shape) and all(map(operator.ge, stored, x.shape))


@decode.register
def _trim(x: Padded) -> Any:
    return trim_to(x.array, x.shape) if is_stored(x) else x


@encode_like.register
def _pad(like: Padded, x: Any) -> Padded:
    return Padded(pad_to(x, like.array.shape), like.shape)


def pad_to(x: Any, shape: Shape) -> Any:
    """Appends zeros until `x` has `shape`. Host arrays stay on the host."""
    if x.shape == shape:
        return x
    widths = [(0, target - size) for size, target in zip(x.shape, shape, strict=True)]
    return (np if isinstance(x, np.ndarray) else jnp).pad(x, widths)


def trim_to(x: Any, shape: Shape) -> Any:
    """Undoes `pad_to`."""
    if x.shape == shape:
        return x
    # Explicit types cannot express uneven shards.
    return retyped(x, jax.P())[tuple(slice(size) for size in shape)]
