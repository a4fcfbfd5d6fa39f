"""Static and dynamic loss scales, for float16."""

import dataclasses
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp

from zero_jax._optim.state import LossScaleState


@dataclasses.dataclass(frozen=True, kw_only=True)
class DynamicLossScale:
    """A loss scale that halves on overflow and doubles after a run of clean steps.

    The rule and the defaults are DeepSpeed's.

    Attributes:
      initial: The first scale.
      window: The scale doubles after clean step `window + 1`, `2 * window + 1` and so on, counted
        from the last overflow.
      hysteresis: The scale halves on this many-th overflow since it last doubled, and on each one
        after that.
      consecutive_hysteresis: Whether any clean step restarts that count.
      minimum: The floor. An overflow there sets `metrics(opt_state).loss_scale_at_floor`.
    """

    initial: float = 2.0**16
    window: int = 1000
    hysteresis: int = 2
    consecutive_hysteresis: bool = False
    minimum: float = 1.0

    def __post_init__(self) -> None:
        _check_scale(self.initial, "initial")
        _check_scale(self.minimum, "minimum")
        for name in ("window", "hysteresis"):
            value = getattr(self, name)
            if not isinstance(value, numbers.Integral) or value < 1:
                raise ValueError(f"{name} must be an integer of at least 1, got {value!r}.")
        if self.initial < self.minimum:
            raise ValueError(
                f"initial={self.initial} is below minimum={self.minimum}. Raise the first or "
                "lower the second."
            )


LossScale = float | DynamicLossScale | None


def resolve(loss_scale: Any) -> LossScale:
    if isinstance(loss_scale, str) and loss_scale == "dynamic":
        return DynamicLossScale()
    if loss_scale is not None and not isinstance(loss_scale, DynamicLossScale):
        _check_scale(loss_scale, "loss_scale", ', "dynamic", a DynamicLossScale or None')
    return loss_scale


def start(rule: LossScale) -> LossScaleState | None:
    if rule is None:
        return None
    scale, patience = (
        (rule.initial, rule.hysteresis) if isinstance(rule, DynamicLossScale) else (rule, 1)
    )
    return LossScaleState(jnp.float32(scale), jnp.int32(patience), jnp.int32(0), jnp.bool_(False))


def advance(rule: LossScale, state: LossScaleState | None, clean: jax.Array) -> Any:
    """Returns the state after a step that was `clean` or overflowed."""
    if state is None or not isinstance(rule, DynamicLossScale):
        return state
    halves = ~clean & (state.patience <= 1)
    doubles = clean & (state.clean_steps > 0) & (state.clean_steps % rule.window == 0)
    scale = jnp.where(halves, jnp.maximum(state._current / 2, rule.minimum), state._current)
    scale = jnp.where(doubles & jnp.isfinite(scale * 2), scale * 2, scale)
    refills = clean if rule.consecutive_hysteresis else doubles
    patience = jnp.where(clean, state.patience, jnp.maximum(state.patience - 1, 1))
    return LossScaleState(
        scale=scale,
        patience=jnp.where(refills, rule.hysteresis, patience),
        clean_steps=jnp.where(clean, state.clean_steps + 1, 0),
        at_floor=halves & (state._current <= rule.minimum),
    )


def _check_scale(value: Any, name: str, alternatives: str = "") -> None:
    if type(value) is bool or not isinstance(value, numbers.Real) or not 0 < value < math.inf:  # type: ignore[operator]
        raise ValueError(f"{name} must be a positive, finite number{alternatives}, got {value!r}.")
