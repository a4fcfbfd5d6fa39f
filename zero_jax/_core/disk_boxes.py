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


def tiles_met(box: Box, tile: Shape) -> list[tuple[Shape, Box, Box]]:
    """The number of each tile that meets a box, and where: in the array, and in the box."""
    spans = (range(x.start // n, -(-x.stop // n)) for x, n in zip(box, tile, strict=True))
    found = []
    for number in itertools.product(*spans) if all(shape_of(box)) else ():
        whole = tuple(slice(i * n, (i + 1) * n) for i, n in zip(number, tile, strict=True))
        common = overlap(box, whole)
        found.append((number, common, shifted(common, [-x.start for x in box])))
    return found
