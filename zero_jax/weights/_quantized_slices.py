"""Quantizes a weight as it is read from a file, a few million entries at a time."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from zero_jax._core.quantized import BLOCK, FORMATS, Quantized
from zero_jax._core.stored import array_of, with_array
from zero_jax.weights import _codes
from zero_jax.weights._headers import Header
from zero_jax.weights._names import Arrangement
from zero_jax.weights._slices import Box, assemble, read_box

_PIECE = 2**20


def like_for(arrangement: Arrangement, format: str) -> Quantized:
    """The `like` of a leaf's codes and scales. Those of a NumPy array are NumPy's too."""
    leaf = arrangement.leaf
    like = _codes.described(leaf.value, format, arrangement.layer_axis)
    if not isinstance(leaf.array, np.ndarray):
        return like
    return jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), like)


def read_quantized(
    like: Quantized, arrangement: Arrangement, headers: Mapping[str, Header]
) -> Quantized:
    """Scales and codes each take a pass over the tensor, and so may be laid out in any way."""

    def finite_scales(x: np.ndarray) -> np.ndarray:
        scales = _codes.scales_of(x, like.axis)
        if not np.isfinite(scales).all():
            raise ValueError(
                f"The tensor for {arrangement.leaf.name!r} has infinite or NaN values, and cannot "
                "be quantized. Check the file."
            )
        return scales

    def read(part: Any, per_entry: int, encode: Callable[[np.ndarray], np.ndarray]) -> Any:
        def read_part(box: Box) -> np.ndarray:
            found = np.zeros(tuple(map(len, box)), part.dtype)
            for piece in _pieces(box, per_entry, like, arrangement):
                values = encode(read_box(piece, like.dtype, arrangement, headers))
                starts = [x.start for x in piece]
                starts[like.axis] //= per_entry
                _paste(values, starts, found, box)
            return found

        return with_array(part, assemble(array_of(part), read_part))

    scales = read(like.scales, BLOCK, finite_scales)
    to_codes = functools.partial(_codes.codes_of, axis=like.axis, format=like.format)
    codes = read(like.codes, FORMATS[like.format].per_byte, to_codes)
    return Quantized(codes, scales, like.format, like.axis, like.length)


def _pieces(box: Box, per_entry: int, like: Quantized, arrangement: Arrangement) -> Iterator[Box]:
    """Covers the whole blocks of the weight from which a box of its codes or scales is made."""
    edges, axis = [(x.start, x.stop) for x in box], like.axis % like.ndim
    start, stop = (x * per_entry for x in edges[axis])
    edges[axis] = start // BLOCK * BLOCK, -(-stop // BLOCK) * BLOCK
    whole = [range(a, min(b, n)) for (a, b), n in zip(edges, like.shape, strict=True)]
    if not all(whole):
        return
    steps = list(map(len, whole))
    for dim in arrangement.order:  # The outermost first, so that a piece is one run of the file.
        least = BLOCK if dim == axis else 1
        fitting = _PIECE * steps[dim] // math.prod(steps)
        steps[dim] = min(steps[dim], max(fitting // least, 1) * least)
    cuts = ([x[i : i + n] for i in range(0, len(x), n)] for x, n in zip(whole, steps, strict=True))
    yield from itertools.product(*cuts)


def _paste(values: np.ndarray, starts: list[int], target: np.ndarray, box: Box) -> None:
    """Copies the entries that two parts of one array have in common."""
    sources, targets = [], []
    for start, size, own in zip(starts, values.shape, box, strict=True):
        low = max(start, own.start)
        high = max(min(start + size, own.stop), low)
        sources.append(slice(low - start, high - start))
        targets.append(slice(low - own.start, high - own.start))
    target[tuple(targets)] = values[tuple(sources)]
