"""Divides arrays into blocks, so that only a few are on their way to or from the disk at a time.

Orbax's own handlers hold a second copy of all that they write in one commit, and read whole shards.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import orbax.checkpoint as ocp
import tensorstore as ts

from zero_jax._core.padding import Shape

Index = tuple[slice, ...]
T = TypeVar("T")

# A shard of a new layout reads whole chunks, so small ones keep it from reading much more.
_CHUNK_BYTES = 1 << 20
# A chunk lies within about this many consecutive elements, since offload to disk goes in order.
_SPAN = 1 << 22


def chunk_shape(shape: Shape, shard: Shape, itemsize: int) -> Shape:
    """A shape that tiles each shard, so that no two processes write to one chunk."""
    chunk = [min(size, part) for size, part in zip(shape, shard, strict=True)]

    def divisor(dim: int) -> int:
        if shard[dim] >= shape[dim]:
            return 2  # The last chunk of an undivided dimension may be short.
        return next(n for n in itertools.count(2) if chunk[dim] % n == 0)

    for dim in range(len(chunk)):
        while chunk[dim] > 1 and math.prod(chunk) > _SPAN:
            if math.prod(chunk) // divisor(dim) * itemsize < _CHUNK_BYTES:
                break  # A prime number of short rows.
            chunk[dim] = -(-chunk[dim] // divisor(dim))
        if chunk[dim] > 1:
            break
    while math.prod(chunk) * itemsize > _CHUNK_BYTES:
        dims = (dim for dim, size in enumerate(chunk) if size > 1)
        dim = min(dims, key=lambda dim: (divisor(dim), -chunk[dim]))
        chunk[dim] = -(-chunk[dim] // divisor(dim))
    return tuple(chunk)


def band_shape(shard: Shape, chunk: Shape) -> Shape:
    """Whole chunks to read from a shard on disk at once, along its last dimensions first."""
    band = list(chunk)
    for dim in reversed(range(len(band))):
        band[dim] *= max(min(-(-shard[dim] // chunk[dim]), _SPAN // math.prod(band)), 1)
        if band[dim] < shard[dim]:
            break
    return tuple(band)


def blocks(shard: Index, shape: Shape, chunk: Shape) -> Iterator[tuple[Index, Index]]:
    """Yields where each chunk meets a shard, as an index into the array and one into the shard.

    What lies beyond `shape` is padding, and belongs to no block.
    """

    def cuts(index: slice, size: int, step: int) -> list[tuple[slice, slice]]:
        start, stop, _ = index.indices(size)
        edges = [start, *range(start - start % step + step, stop, step), stop]
        pairs = (pair for pair in itertools.pairwise(edges) if pair[0] < pair[1])
        return [(slice(a, b), slice(a - start, b - start)) for a, b in pairs]

    index = (*shard, *[slice(None)] * (len(shape) - len(shard)))
    for parts in itertools.product(*map(cuts, index, shape, chunk)):
        yield tuple(part[0] for part in parts), tuple(part[1] for part in parts)


def batch_bytes(sizes: Iterable[int], share: int) -> int:
    """One `share`-th of the largest array, which leaves room for copies and for `malloc`."""
    return max(_CHUNK_BYTES, max(sizes, default=0) // share)


def context() -> ts.Context:
    """Few threads, since `malloc` keeps what each has freed for that thread alone."""
    return ocp.type_handlers.get_ts_context(
        file_io_concurrency_limit=8, data_copy_concurrency_limit=4
    )


def group_by_size(items: Iterable[tuple[T, int]], limit: int) -> Iterator[Sequence[T]]:
    """Groups items, each given with its size, into batches whose sizes add up to about `limit`."""
    batch, filled = [], 0
    for item, size in items:
        batch.append(item)
        filled += size
        if filled >= limit:
            yield batch
            batch, filled = [], 0
    if batch:
        yield batch
