"""The sum of all elements of many sharded arrays, as for a global norm. Called in Auto mode."""

import collections
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from zero_jax._core.backend import Backend
from zero_jax._core.mesh import Axes, Names
from zero_jax._core.padding import pad_to
from zero_jax._sharding.collectives import secondary_spec
from zero_jax._sharding.layout import Layout

# Shardy's time is quadratic in the operands of one `shard_map`.
_MOST_OPERANDS = 128
# The sums of shorter rows would take memory and bandwidth worth counting.
_ROW, _SHORTEST_ROW = 1024, 256


def global_sum(arrays: Sequence[jax.Array], layouts: Sequence[Layout], axes: Axes) -> jax.Array:
    """Sums every element of every array once, in float32, with one all-reduce of a scalar."""
    padded = [pad_to(x, layout.padded_shape) for x, layout in zip(arrays, layouts, strict=True)]
    own, parts = secondary_spec(axes), []
    for start in range(0, len(padded), _MOST_OPERANDS):
        some = slice(start, start + _MOST_OPERANDS)
        local = functools.partial(_sum_of_shards, layouts[some], axes)
        parts.append(axes.per_device(local, ([x.spec for x in layouts[some]],), own)(padded[some]))

    def total(parts: list[jax.Array]) -> jax.Array:
        return lax.psum(_added(parts).reshape(()), axes.mesh.axis_names)

    return axes.per_device(total, own, jax.P())(parts)


def _sum_of_shards(layouts: Sequence[Layout], axes: Axes, shards: list[jax.Array]) -> jax.Array:
    """Of the devices that hold the same shard, the first counts it."""
    alike: dict[tuple[Names, tuple[int, ...]], list[jax.Array]] = collections.defaultdict(list)
    for shard, layout in zip(shards, layouts, strict=True):
        used = {name for names in layout.entries for name in names}
        repeated = tuple(name for name in axes.mesh.axis_names if name not in used)
        part = _partial_sums(shard, axes.backend)
        alike[repeated, part.shape].append(part)
    sums = []
    for (repeated, _), parts in alike.items():
        part = _added(parts).sum()
        sums.append(jnp.where(lax.axis_index(repeated) == 0, part, 0) if repeated else part)
    return _added(sums)[None]


def _partial_sums(x: jax.Array, backend: Backend) -> jax.Array:
    """As much of an array's sum as one kernel makes. Arrays of one shape share the next kernel."""
    if backend.widens_narrow_types and x.dtype == bool and x.size:
        # XLA's CPU backend would first store the booleans as floats.
        x = lax.reduce_sum(x.reshape(-1, math.gcd(x.size, 32)).astype(jnp.uint8), [1])
    x, row = lax.convert_element_type(x, jnp.float32), math.gcd(x.size, _ROW)
    if backend.sums_in_two_kernels and x.size and row >= _SHORTEST_ROW:
        return lax.reduce_sum(x.reshape(-1, row), [1])
    return lax.reduce_sum(x, range(x.ndim))


def _added(terms: Sequence[jax.Array]) -> jax.Array:
    """Adds in pairs. XLA fuses a chain one term at a time, and copies it for each."""
    if len(terms) < 2:
        return terms[0] if terms else jnp.zeros((), jnp.float32)
    return lax.add(_added(terms[: len(terms) // 2]), _added(terms[len(terms) // 2 :]))
