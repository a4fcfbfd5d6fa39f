"""The values that a program can have been handed as the loss scale."""

import collections
import functools
import math
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from zero_jax._core.trees import has_tracers

MARK = "zero_loss_scale"  # The `checkpoint_name` of a scale that a trace has read.
_RECENT = 8  # Several optimizers may have their scales read before any is used.


class KnownScales:
    """An optimizer's first scale, and those that its updates or any other code have seen since."""

    def __init__(self, first: float, is_dynamic: bool):
        self.first, self._is_dynamic, self.has_been_read = first, is_dynamic, False
        self._on_host: collections.deque[Any] = collections.deque(maxlen=_RECENT)
        # That of the last update to be traced, or None if its trace did not show it.
        self.current: float | None = first
        _watchers.add(self)

    def values(self) -> set[float]:
        return {self.first, *filter(None, [self.current, *map(value_of, tuple(self._on_host))])}

    def include_number(self, number: float) -> bool:
        """Whether a constant passes for the scale, or for a fixed one over a small count."""
        if is_among(number, self.values()):
            return True
        is_large = not self._is_dynamic and math.sqrt(self.first) <= number <= self.first
        return is_large and _is_whole(self.first / number)

    def include(self, argument: Any) -> bool:
        """Whether a program's argument passes for the scale. It is None if it cannot be seen."""
        if (value := value_of(argument)) is None or value == math.inf:
            return True
        # What was read may have been donated since, or be in an nnx Variable.
        is_lost = None in (self.current, *map(value_of, tuple(self._on_host)))
        return self.include_number(value) or (is_lost and self._may_have_reached(value))

    def resemble(self, argument: Any) -> bool:
        """Whether it may be an earlier program's result, or stand in for the scale in a warm-up."""
        value = value_of(argument) or 0
        is_possible = self._may_have_reached(value) or self.may_be_over_count(value)
        return value in (0, 1) or is_possible or self.include(value)

    def may_be_over_count(self, value: float) -> bool:
        is_read = bool(self._on_host) and value > 0 and value != 1
        return is_read and any(_is_whole(x / value) for x in self.values())

    def _may_have_reached(self, value: float) -> bool:
        """A dynamic scale only halves and doubles."""
        mantissas = 0.5, math.frexp(self.first)[0]
        is_possible = value >= 1 and math.frexp(value)[0] in mantissas
        return self._is_dynamic and self.has_been_read and is_possible


_watchers: weakref.WeakSet[KnownScales] = weakref.WeakSet()


def read(scale: Any) -> Any:
    """Returns a state's scale to the user's code, such that the check can recognize it later."""
    for known in list(_watchers):
        known.has_been_read = True
        if not has_tracers(scale):
            known._on_host.append(scale)  # Not its value, which would wait for the device.
    return checkpoint_name(scale, MARK) if isinstance(scale, jax.core.Tracer) else scale


def _is_whole(count: float) -> bool:
    return math.isclose(count, round(count), rel_tol=1e-6)


def is_among(value: float, scales: set[float]) -> bool:
    """Whether a number is one of `scales`, which may have been cast to 16 bits."""
    return any(map(functools.partial(math.isclose, value, rel_tol=2**-8), scales))


def value_of(scalar: Any) -> float | None:
    """None if it is traced, or is not a real number that this process has."""
    if not _is_at_hand(scalar) or np.shape(scalar):
        return None
    dtype = getattr(scalar, "dtype", type(scalar))
    if not (jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)):
        return None
    # Read by NumPy, since an operation of JAX's would be lowered, and so announced.
    with jax.transfer_guard_device_to_host("allow"):
        return float(np.asarray(scalar))


def _is_at_hand(value: Any) -> bool:
    if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer):
        return not value.is_deleted() and value.is_fully_replicated
    return isinstance(value, int | float | np.ndarray | np.generic)
