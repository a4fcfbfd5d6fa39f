"""How many bytes a collective sends over each mesh axis."""

import collections
from collections.abc import Iterable, Mapping


def sent(kind: str, whole: float, sizes: Mapping[str, int]) -> dict[str, float]:
    """The bytes that a device sends, if the collective is routed at its best.

    A gather or a sum then does most of its work on the fast axes. An all-to-all cannot.

    Args:
      kind: XLA's name for the collective.
      whole: The bytes of the gathered array, or of one device's operand.
      sizes: How many of the devices lie along each axis, slowest first.
    """
    result, share = {}, whole * (2 if kind == "all-reduce" else 1)
    for axis in sizes if kind == "all-to-all" else reversed(list(sizes)):
        result[axis] = share * (sizes[axis] - 1) / sizes[axis]
        share /= sizes[axis]
    return result


def total(parts: Iterable[Mapping[str, float]], axes: Iterable[str]) -> dict[str, int]:
    sums: dict[str, float] = collections.defaultdict(float)
    for part in parts:
        for axis, count in part.items():
            sums[axis] += count
    return {axis: round(sums[axis]) for axis in axes}
