"""The primitive `zero_sliced`: an elementwise function of offloaded arrays, a slice at a time.

Its `jaxpr` is a loop in which each device fetches a slice of its shards, computes, and stores the
results in place. Its `function` says the same with no loop, so any other slices will do as well.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr

from zero_jax._core.memory import Tier, move, tier_of, to_device
from zero_jax._jaxpr import compat
from zero_jax._jaxpr.composite import Composite
from zero_jax._jaxpr.interpret import Op, interpret
from zero_jax._sharding.layout import Layout

sliced_p = Composite("zero_sliced")

# The most elements in a slice: enough to fill the bus, and little of a device's memory.
SLICE = 2**22
# TPUs store the last two dimensions in tiles, which a slice of host memory must not split.
_TILE_ROWS, _TILE_ELEMENTS = 16, 1024


class Elementwise(NamedTuple):
    """A function of scalars, and of arrays that have one layout and its padded shape.

    Attributes:
      jaxpr: Takes one element of each operand. Returns one of each result, and then a term of
        each sum. Results are zero in the padding, and sums leave it out.
      layout: The layout of the arrays among the operands and results.
      tiers: The memory of each result.
      targets: For each result, the operand that it may overwrite, or None.
    """

    jaxpr: ClosedJaxpr
    layout: Layout
    tiers: tuple[Tier, ...]
    targets: tuple[int | None, ...]

    def __repr__(self) -> str:
        return f"Elementwise({self.layout.shape}, {self.layout.spec})"

    def on_slices(
        self, operands: Sequence[jax.Array], shape: tuple[int, ...], valid: Any = None
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """The results and sums for slices of `shape`, with `valid` false in any padding."""
        # Not under the mesh that it was traced with, since this may be within a `shard_map`.
        run: Any = functools.partial(interpret, self.jaxpr, step=lambda x, args: Op.of(x)(*args))
        axes = [0 if x.ndim else None for x in operands]
        for size in reversed(shape):
            run = jax.vmap(run, [axes], axis_size=size)
        values = run(list(operands))
        if valid is not None:
            values = [jnp.where(valid, x, np.zeros((), x.dtype)) for x in values]
        n = len(self.tiers)
        return values[:n], [x.sum(dtype=x.dtype) for x in values[n:]]


def sliced(function: Elementwise, operands: Sequence[Any], size: int = SLICE) -> list[jax.Array]:
    """Returns the results and then the sums, with slices of about `size` elements. In Auto mode."""
    layout = function.layout
    in_specs = tuple(layout.spec if jnp.ndim(x) else jax.P() for x in operands)
    n_sums = len(function.jaxpr.out_avals) - len(function.tiers)
    out_specs = [layout.spec] * len(function.tiers) + [jax.P()] * n_sums
    run = layout.axes.per_device(functools.partial(_on_shards, function, size), in_specs, out_specs)
    traced = jax.make_jaxpr(run)(*operands)
    assert not traced.consts
    return sliced_p.bind(*operands, jaxpr=compat.closed(traced.jaxpr), function=function)


def zeros(layout: Layout, dtype: np.dtype) -> jax.Array:
    """Offloaded zeros, which are never whole on a device. In Auto mode."""
    fill = jax.make_jaxpr(lambda: jnp.zeros((), dtype))()
    return sliced(Elementwise(fill, layout, (layout.tier,), (None,)), [])[0]


def shard_shape(layout: Layout) -> tuple[int, ...]:
    return layout.axes.sharding(layout.spec).shard_shape(layout.padded_shape)


def _on_shards(function: Elementwise, size: int, *operands: jax.Array) -> list[jax.Array]:
    layout, types, n = function.layout, function.jaxpr.out_avals, len(function.tiers)
    shape = shard_shape(layout)
    dim, length = _slicing(shape, size)

    def step(first: int, count: int, rows: int, i: Any, carry: Any) -> Any:
        """Slice `i`, where each leading entry has `count` slices of `rows` from row `first`."""
        (buffers, sums), part = carry, (*[1] * dim, rows, *shape[dim + 1 :])
        *leading, run = jnp.unravel_index(i, (*shape[:dim], count))
        start = [*leading, first + run * rows, *[jnp.zeros_like(run)] * (len(shape) - dim - 1)]
        current = dict(enumerate(operands)) | dict(zip(function.targets, buffers, strict=True))
        slices = [
            to_device(lax.dynamic_slice(current[at], start, part, allow_negative_indices=False))
            if x.ndim
            else x
            for at, x in enumerate(operands)
        ]
        results, terms = function.on_slices(slices, part, _valid(layout, shape, start, part))
        return [
            lax.dynamic_update_slice(x, move(new, tier_of(x)), start, allow_negative_indices=False)
            for x, new in zip(buffers, results, strict=True)
        ], [x + term for x, term in zip(sums, terms, strict=True)]

    sums = [jnp.zeros((), x.dtype) for x in types[n:]]
    if math.prod(shape) <= size:
        valid = _valid(layout, shape, [0] * len(shape), shape)
        results, sums = function.on_slices(list(map(to_device, operands)), shape, valid)
        buffers = list(map(move, results, function.tiers))
    else:
        buffers = [
            _unwritten(shape, x.dtype, tier) if target is None else operands[target]
            for x, tier, target in zip(types, function.tiers, function.targets, strict=False)
        ]
        whole, rest = divmod(shape[dim], length)
        for first, count, rows in ((0, whole, length), (whole * length, 1, rest)):
            if rows:
                body = functools.partial(step, first, count, rows)
                trips = math.prod(shape[:dim]) * count
                buffers, sums = lax.fori_loop(0, trips, body, (buffers, sums))
    names = sum(layout.entries, ())
    return [*buffers, *(lax.psum(sums, names) if names else sums)]


def _slicing(shape: tuple[int, ...], size: int) -> tuple[int, int]:
    """The dimension and length of contiguous slices, which take one entry of each earlier one."""
    if len(shape) == 1:
        return 0, min(max(size // _TILE_ELEMENTS, 1) * _TILE_ELEMENTS, shape[0])
    last = len(shape) - 2
    dim = next((d for d in range(last) if math.prod(shape[d + 1 :]) <= size), last)
    unit = _TILE_ROWS if dim == last else 1
    most = min(max(size // max(math.prod(shape[dim + 1 :]), 1) // unit, 1) * unit, shape[dim])
    # A remainder takes a second loop to compile.
    dividing = (n for n in range(most, most // 2, -unit) if shape[dim] % n == 0)
    return dim, next(dividing, most)


def _valid(
    layout: Layout, shard: tuple[int, ...], start: Sequence[Any], part: tuple[int, ...]
) -> jax.Array | None:
    """Which elements of a slice of this device's shard are no padding, or None if all are."""
    if layout.even:
        return None
    dim = int(np.argmax(np.not_equal(layout.shape, layout.padded_shape)))
    first = lax.axis_index(layout.entries[dim]) * shard[dim] + start[dim]
    return first + lax.broadcasted_iota(jnp.int32, part, dim) < layout.shape[dim]


def _unwritten(shape: tuple[int, ...], dtype: np.dtype, tier: Tier) -> jax.Array:
    """XLA allocates it on the host and fills nothing, since slices are written into it."""
    return move(jnp.zeros(shape, dtype), tier)
