"""How weights and gradients cross the interconnect: the options of ZeRO++."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np

from zero_jax._sharding.layout import Layout

# Two blocks. Padding to a whole block would undo the saving on a smaller shard.
_MIN_QUANTIZED_SHARD = 256


@dataclasses.dataclass(frozen=True)
class CommConfig:
    """How one weight and its gradient travel.

    Attributes:
      weights: The format in which it is gathered, or None for its own dtype (qwZ).
      grads: The format in which its gradient is reduced, or None to reduce it exactly (qgZ).
      secondary: Whether the backward pass gathers over the fast axes alone (hpZ).
      kernels: The `implementation` for `pallas_kernels`.
    """

    weights: str | None = None
    grads: str | None = None
    secondary: bool = False
    kernels: str = "auto"

    def for_leaf(self, shape: tuple[int, ...], dtype: np.dtype) -> "CommConfig":
        """Leaves a vector, or what is not a wide float, exact however the model reshapes it."""
        if is_matrix(shape) and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1:
            return self
        return self.unquantized()

    def unquantized(self) -> "CommConfig":
        return dataclasses.replace(self, weights=None, grads=None)

    def weight_format(self, layout: Layout) -> str | None:
        return self.weights if _is_worth_quantizing(layout) else None

    def grad_format(self, layout: Layout) -> str | None:
        return self.grads if _is_worth_quantizing(layout) else None

    def keeps_secondary(self, layout: Layout) -> bool:
        return self.secondary and layout.dim is not None and layout.axes.size(layout.axes.slow) > 1


EXACT = CommConfig()


def is_matrix(shape: tuple[int, ...]) -> bool:
    return sum(size > 1 for size in shape) > 1


def _is_worth_quantizing(layout: Layout) -> bool:
    shards = math.prod(map(layout.axes.size, layout.entries))
    large = math.prod(layout.shape) >= _MIN_QUANTIZED_SHARD * shards
    return layout.dim is not None and is_matrix(layout.shape) and large
