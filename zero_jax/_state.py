"""The states of the library's optax transforms. All are NamedTuples of plain arrays."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from zero_jax._padding import trim_to
from zero_jax._trees import PyTree, strip_variables


class ClipByGlobalNormState(NamedTuple):
    """State of `clip_by_global_norm`: the last norm, before clipping."""

    grad_norm: jax.Array


class MasterWeightsState(NamedTuple):
    """State of `master_weights`.

    Attributes:
      inner: The wrapped transform's state.
      master: A float32 copy of each low-precision weight, and `optax.MaskedNode()` for the rest.
      resynced: How many master elements the last step replaced with the visible weight.
      resync_streak: How many steps in a row have replaced some.
    """

    inner: optax.OptState
    master: PyTree
    resynced: jax.Array
    resync_streak: jax.Array


class LossScaleState(NamedTuple):
    """State of a loss scale.

    Attributes:
      scale: What the next loss is to be multiplied by.
      patience: How many more overflows it takes to halve the scale.
      clean_steps: Steps since the last overflow.
      at_floor: Whether the last step overflowed when the scale could fall no further.
    """

    scale: jax.Array
    patience: jax.Array
    clean_steps: jax.Array
    at_floor: jax.Array


class SkipNonfiniteState(NamedTuple):
    """State of `skip_nonfinite`.

    Attributes:
      inner: The wrapped transform's state.
      grad_norm: The last gradient's norm, without the loss scale.
      skipped: How many steps have been skipped.
      loss_scale: The state of the loss scale, or None without one.
    """

    inner: optax.OptState
    grad_norm: jax.Array
    skipped: jax.Array
    loss_scale: LossScaleState | None


class ZeroState(NamedTuple):
    """State of `zero.optimizer`: the fields of its parts, with `inner` as your transform's state.

    Attributes:
      inner: The state of your transform.
      master: The float32 copy of each two-byte weight.
      sizes: The true size of every dimension of every array in `inner` and `master`, in order.
        A dimension that the device count does not divide is stored with zero padding.
    """

    inner: optax.OptState
    master: PyTree
    resynced: jax.Array
    resync_streak: jax.Array
    grad_norm: jax.Array
    skipped: jax.Array
    loss_scale: LossScaleState | None
    sizes: jax.Array


def record_sizes(inner: PyTree, master: PyTree) -> np.ndarray:
    sizes = [size for x in jax.tree.leaves((inner, master)) for size in np.shape(x)]
    return np.array([*sizes, 0], np.int32)  # Never empty, since Orbax cannot store that.


def true_shapes(state: ZeroState) -> Iterator[tuple[int, ...]]:
    """Yields the true shape of each array in `inner` and then `master`. Not for use under `jit`."""
    sizes = iter(np.asarray(strip_variables(state.sizes)).tolist())
    for x in jax.tree.leaves((state.inner, state.master)):
        yield tuple(next(sizes) for _ in x.shape)


def without_padding(tree: PyTree, keep: Callable[[Any], bool] = lambda _: False) -> PyTree:
    """Trims the arrays of every `ZeroState` in a tree, but for states whose `sizes` pass `keep`."""

    def is_state(x: Any) -> bool:
        return isinstance(x, ZeroState)

    def trim(state: Any) -> Any:
        if not is_state(state) or keep(strip_variables(state.sizes)):
            return state
        shapes = true_shapes(state)
        inner, master = jax.tree.map(
            lambda x: trim_to(x, next(shapes)), (state.inner, state.master)
        )
        return state._replace(inner=inner, master=master)

    return jax.tree.map(trim, tree, is_leaf=is_state)
