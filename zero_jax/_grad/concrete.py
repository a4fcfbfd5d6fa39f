"""Finds the NumPy arguments that a function needs as they are, such as the mask in `y[mask]`.

The others stay inputs of the program, so that it is the same whatever their values.
"""

from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

import jax

T = TypeVar("T")


def with_fewest_concrete(trace: Callable[[Collection[int]], T], sizes: Mapping[int, int]) -> T:
    """Returns `trace(concrete)`, with as few as will do of the inputs that `sizes` lists."""
    errors = []
    # The smallest first: a table that a tracer indexes must be traced, and is seldom small.
    for limit in [-1, *sorted(set(sizes.values()))]:
        concrete = {i for i, size in sizes.items() if size <= limit}
        try:
            traced = trace(concrete)
            break
        except Exception as error:
            errors.append(error)
    else:
        # The last is what plain JAX would raise.
        raise errors[-1] if is_about_tracers(errors[0]) else errors[0]
    groups = _halves(sorted(concrete))
    while groups:
        group = groups.pop()
        try:
            traced = trace(concrete.difference(group))
            concrete.difference_update(group)
        except Exception:
            groups += _halves(group)
    return traced


def _halves(group: list[int]) -> list[list[int]]:
    return [group[: len(group) // 2], group[len(group) // 2 :]] if len(group) > 1 else []


def is_about_tracers(error: Exception) -> bool:
    """JAX refuses a traced shape or slice with a plain `TypeError` or `IndexError`."""
    kinds = jax.errors.JAXTypeError | jax.errors.JAXIndexError
    return isinstance(error, kinds) or "Tracer" in str(error)
