"""How a call reads one weight."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from zero_jax._core.stored import is_stored
from zero_jax._core.trees import Leaf, Role
from zero_jax._grad.tracing import type_of
from zero_jax._grad.wrt import is_statistic
from zero_jax._passes.gather.lazy import Storage
from zero_jax._sharding.layout import Layout
from zero_jax._sharding.zeropp import CommConfig


class Weight(NamedTuple):
    """What is known about one weight.

    Attributes:
      storage: How the program reads it.
      stored: Its layout between steps.
      gradient: The layout of its gradient.
      stored_like: Its abstract value, if it is a stored weight such as a `Padded`.
      is_buffer: Counters, keys and running statistics are replicated, and cheaper as plain arrays.
      is_statistic: Whether its "gradient" is its next value, which must not be rounded.
      is_frozen: Whether it lies outside the params, as a teacher's weights do.
    """

    storage: Storage
    stored: Layout
    gradient: Layout
    stored_like: Any
    is_buffer: bool
    is_statistic: bool
    is_frozen: bool = False

    @classmethod
    def of(
        cls, leaf: Leaf, gradient: Layout, stored: Layout, comm: CommConfig, typed: bool
    ) -> "Weight":
        dtype = type_of(leaf).dtype
        storage = Storage(
            gradient.unpadded() if typed else gradient,
            dtype,
            replicated=stored.dim is None,
            comm=comm.for_leaf(gradient.shape, dtype),
            names=(leaf.name,),
        )
        like = jax.tree.map(jax.typeof, leaf.value) if is_stored(leaf.value) else None
        is_buffer = leaf.role is Role.BUFFER or is_statistic(leaf)
        return cls(storage, stored, gradient, like, is_buffer, is_statistic(leaf))

    @property
    def is_trainable(self) -> bool:
        return not self.is_buffer and jnp.issubdtype(self.storage.wire, jnp.inexact)
