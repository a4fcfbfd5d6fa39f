"""Rectangular parts of an array, as tuples of slices whose start and stop are both given."""

import itertools
from collections.abc import Sequence

Shape = tuple[int, ...]
Box = tuple[slice, ...]


def tiles(shape: Shape, tile: Shape) -> list[Box]:
    cuts = [
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape, tile, strict=True)
    ]
    return list(itertools.product(*cuts))


def shape_of(box: Box) -> Shape:
    return tuple(part.stop - part.start for part in box)


def shifted(box: Box, offsets: Sequence[int]) -> Box:
    return tuple(slice(x.start + n, x.stop + n) for x, n in zip(box, offsets, strict=True))


def overlap(a: Box, b: Box) -> Box:
    edges = ((max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True))
    return tuple(slice(start, max(start, stop)) for start, stop in edges)
