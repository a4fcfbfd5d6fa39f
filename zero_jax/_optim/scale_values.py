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
    """An optimizer's first scale, and those that any code has read from a state since."""

    def __init__(self, first: float):
        self.first, self.has_been_read = first, False
        self._on_host: collections.deque[Any] = collections.deque(maxlen=_RECENT)
        _watchers.add(self)

    @property
    def has_left_its_state(self) -> bool:
        """Whether it was read outside any trace, so that a program may take it as an argument."""
        return bool(self._on_host)

    def values(self) -> set[float]:
        return {self.first, *filter(None, map(value_of, tuple(self._on_host)))}

    def include(self, argument: Any) -> bool:
        """Whether a program's argument passes for the scale. It is None if it cannot be seen."""
        if (value := value_of(argument)) is None:
            return self.has_left_its_state
        # What was read may have been donated since, or be in an nnx Variable.
        is_lost = None in map(value_of, tuple(self._on_host))
        return is_lost or value == math.inf or is_among(value, self.values())

    def resemble(self, argument: Any) -> bool:
        """Whether it may be the scale over a count, or stand in for it in a warm-up."""
        value = value_of(argument)
        return not value or value == 1 or self.include(value) or self.may_be_over_count(value)

    def may_be_over_count(self, value: float) -> bool:
        counts = [x / value for x in self.values()] if value > 0 and value != 1 else []
        return self.has_left_its_state and any(
            math.isclose(x, round(x), rel_tol=1e-6) for x in counts
        )


_watchers: weakref.WeakSet[KnownScales] = weakref.WeakSet()


def read(scale: Any) -> Any:
    """Returns a state's scale to the user's code, such that the check can recognize it later."""
    for known in list(_watchers):
        known.has_been_read = True
        if not has_tracers(scale):
            known._on_host.append(scale)  # Not its value, which would wait for the device.
    return checkpoint_name(scale, MARK) if isinstance(scale, jax.core.Tracer) else scale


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
