"""How many bytes a collective sends over each mesh axis."""

from collections.abc import Iterable, Mapping


def sent(kind: str, nbytes: float, sizes: Mapping[str, int]) -> dict[str, float]:
    """The bytes that a device sends, if the collective is routed at its best.

    A gather or a reduction then does most of its work on the fast axes. An all-to-all cannot.

    Args:
      kind: XLA's name for the collective.
      nbytes: The bytes of the gathered array, or of one device's operand.
      sizes: How many of the devices lie along each axis, slowest first.
    """
    result, share = {}, nbytes * (2 if kind == "all-reduce" else 1)
    for axis in sizes if kind == "all-to-all" else reversed(list(sizes)):
        result[axis] = share * (sizes[axis] - 1) / sizes[axis]
        share /= sizes[axis]
    return result


def sum_by_axis(traffic: Iterable[Mapping[str, float]], axes: Iterable[str]) -> dict[str, int]:
    """Adds up the bytes that several collectives send over each of `axes`."""
    each = list(traffic)
    return {axis: round(sum(x.get(axis, 0) for x in each)) for axis in axes}
