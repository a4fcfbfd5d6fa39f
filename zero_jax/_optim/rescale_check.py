"""Refuses a loop whose own code changes the rounded updates before it adds them.

Under `jit` the program tells. Outside it only the next params do, and those may have been edited on
purpose. So a loop is refused if, from its start, one factor on the updates explains all they do.
"""

import weakref
from typing import Any, NamedTuple

import jax
import numpy as np

from zero_jax._core.trees import Leaf, Path, PyTree, flatten
from zero_jax._optim.chain_check import rounded_paths
from zero_jax._optim.rounded_updates import changed_by_hand, marked

_SAMPLED_LEAVES, _SAMPLED_ELEMENTS = 16, 2**14
# Once may be a return to the weights of the step before.
_STRIKES = 2
# Weights that stay at zero admit no larger factor. They are masked or projected.
_LEAST_FACTOR = 2.0**-20


class _Sample(NamedTuple):
    """The first elements of a param and of its update, and the array that the param was."""

    source: Any
    param: np.ndarray
    update: np.ndarray


class RescaleCheck:
    """The check of one optimizer, which is called `name` in errors. It only ever raises."""

    def __init__(self, name: str):
        self._name, self._strikes = name, 0
        self._last_counter: Any = lambda: None  # By which the state that was returned is known.
        self._samples: dict[Path, _Sample] = {}  # Empty once the loop is cleared.

    def __call__(self, state: PyTree, params: PyTree, updates: PyTree, new_state: PyTree) -> PyTree:
        """Returns the `updates` that came with `new_state`."""
        if not (rounded := set(rounded_paths(params))):
            return updates
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((updates, new_state))):
            return marked(updates, rounded, self._name)
        weights = {leaf.path: leaf.array for leaf in flatten(params)[0]}
        if self._last_counter() is not state.resynced:
            self._strikes, is_suspect = 0, True
        else:
            is_suspect = bool(self._samples) and self._is_still_suspect(weights)
        leaves = [leaf for leaf in flatten(updates)[0] if is_suspect and leaf.path in rounded]
        self._samples = _sample(leaves, weights)
        self._last_counter = weakref.ref(jax.tree.leaves(new_state.resynced)[0])
        return updates

    def _is_still_suspect(self, weights: dict[Path, Any]) -> bool:
        steps = {
            path: (old.param, old.update, _head(weights[path]))
            for path, old in self._samples.items()
            if old.source() is not weights[path]
        }
        if not (missed := _misses(steps, 1)):
            return not _misses(steps, 0.5)  # Half of a step may land by rounding to even.
        factor = _common_factor(steps)
        # The factor is known only to within rounding, which may turn a few ties.
        if not factor > _LEAST_FACTOR or _misses(steps, factor) > missed // 100:
            return False
        self._strikes += 1
        if self._strikes >= _STRIKES:
            raise changed_by_hand(next(iter(steps)), self._name)
        return True


# For each weight: its value, its update and its next value.
_Steps = dict[Path, tuple[np.ndarray, np.ndarray, np.ndarray]]


def _sample(updates: list[Leaf], weights: dict[Path, Any]) -> dict[Path, _Sample]:
    # Processes that looked at their own shards would not agree.
    local = [x for x in updates if x.array.is_fully_addressable and x.array.size]
    return {
        x.path: _Sample(weakref.ref(weights[x.path]), _head(weights[x.path]), _head(x.array))
        for x in sorted(local, key=lambda x: x.array.size)[:_SAMPLED_LEAVES]
        if isinstance(weights[x.path], jax.Array | np.ndarray)
    }


def _head(x: Any) -> np.ndarray:
    with jax.transfer_guard_device_to_host("allow"):
        return np.asarray(x).ravel()[:_SAMPLED_ELEMENTS].copy()


@np.errstate(all="ignore")
def _misses(steps: _Steps, factor: float) -> int:
    """How many weights are not where `factor` times their updates would have taken them."""
    return sum(
        int(np.sum((old + np.float32(factor) * update).astype(new.dtype) != new))
        for old, update, new in steps.values()
    )


@np.errstate(all="ignore")
def _common_factor(steps: _Steps) -> float:
    """The middle of the positive factors that take every weight to its next value, if any do."""
    low, high = 0.0, np.inf
    for old, update, new in steps.values():
        old, update, new = (x[update != 0] for x in (old, update, new))
        beside = np.nextafter(new, np.array([[-np.inf], [np.inf]], new.dtype))
        ties = (beside.astype(float) + new.astype(float)) / 2
        lows, highs = np.sort((ties - old.astype(float)) / update, axis=0)
        low, high = lows.max(initial=low), highs.min(initial=high)
    return (low + high) / 2
