"""How a call reads one leaf of the params."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from zero_jax._passes.gather.lazy import Storage
from zero_jax._sharding.layout import Layout


class Weight(NamedTuple):
    """What is known about one leaf of the params.

    Attributes:
      storage: How the program reads it.
      stored: Its layout between steps.
      gradient: The layout of its gradient.
      stored_like: Its abstract value, if it is a stored weight such as a `Padded`.
      is_buffer: Counters, keys and running statistics are replicated, and cheaper as plain arrays.
      is_statistic: Whether its "gradient" is its next value, which must not be rounded.
    """

    storage: Storage
    stored: Layout
    gradient: Layout
    stored_like: Any
    is_buffer: bool
    is_statistic: bool

    @property
    def is_trainable(self) -> bool:
        return not self.is_buffer and jnp.issubdtype(self.storage.wire, jnp.inexact)
