"""Sorts, looks up and multiplies rows in blocks, of which each device has one.

Indices count over all blocks, and never point out of their own.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from zero_jax._core.mesh import Axes
from zero_jax._jaxpr.dimensions import RAGGED_BLOCKS
from zero_jax._jaxpr.interpret import Op

_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Blocks:
    def __init__(self, axes: Axes):
        self.count, self._axes = axes.size(axes.data), axes

    def holds(self, indices: np.ndarray, rows: int) -> bool:
        """Whether each block of `indices` points into the same block of so many rows."""
        if rows % self.count or not rows:
            return False
        owners = indices.reshape(self.count, -1) // (rows // self.count)
        return bool(np.all(owners == np.arange(self.count)[:, None]))

    def top_k(self, eqn: JaxprEqn, x: jax.Array) -> list[jax.Array]:
        """XLA's partitioner would gather the operand."""
        rows, spec = x.reshape(-1, x.shape[-1]), self._axes.spec([sum(self._axes.splits, ())])
        local = self._axes.per_data_device(Op.of(eqn).updated(axis=1), spec, spec)
        return [y.reshape(*x.shape[:-1], y.shape[-1]) for y in local(rows)]

    def argsort(self, keys: jax.Array, dtype: Any) -> jax.Array:
        order = jnp.argsort(self._split(keys), axis=1).astype(dtype)
        return (order + self._starts(len(keys), dtype)).ravel()

    def bincount(self, keys: jax.Array, length: int) -> jax.Array:
        return jax.vmap(lambda x: jnp.bincount(x, length=length))(self._split(keys))

    def overlaps(self, sizes: jax.Array, rows: int) -> jax.Array:
        """How many rows each block has of each group, if the groups lie one after another."""
        ends = jnp.cumsum(sizes.astype(int)) - self._starts(rows, int)
        return jnp.diff(jnp.clip(ends, 0, rows // self.count), axis=1, prepend=0)

    def take(self, x: jax.Array, indices: jax.Array, unique: bool = True) -> jax.Array:
        def take(x: jax.Array, own: jax.Array) -> jax.Array:
            return x.at[own].get(unique_indices=unique, **_IN_BOUNDS)

        rows = jax.vmap(take)(self._split(x), self._own(indices, len(x)))
        return rows.reshape(indices.size, *x.shape[1:])

    def put(self, x: jax.Array, indices: jax.Array, rows: jax.Array, *, adds: bool) -> jax.Array:
        def put(x: jax.Array, own: jax.Array, rows: jax.Array) -> jax.Array:
            if adds:
                return x.at[own].add(rows, **_IN_BOUNDS)
            return x.at[own].set(rows, unique_indices=True, **_IN_BOUNDS)

        blocks = self._split(x), self._own(indices, len(x)), self._split(rows)
        return jax.vmap(put)(*blocks).reshape(x.shape)

    def ragged_dot(self, eqn: JaxprEqn, x: jax.Array, w: Any, sizes: jax.Array) -> jax.Array:
        """Runs a `ragged_dot` with group sizes for each block."""
        op = Op.of(eqn).updated(ragged_dot_dimension_numbers=RAGGED_BLOCKS)
        (y,) = op(self._split(x), w, lax.convert_element_type(sizes, jnp.int32))
        return y.reshape(len(x), y.shape[-1])

    def _split(self, x: jax.Array) -> jax.Array:
        return x.reshape(self.count, len(x) // self.count, *x.shape[1:])

    def _starts(self, rows: int, dtype: Any) -> jax.Array:
        return jnp.arange(self.count, dtype=dtype)[:, None] * (rows // self.count)

    def _own(self, indices: jax.Array, rows: int) -> jax.Array:
        return self._split(indices.ravel()) - self._starts(rows, indices.dtype)
