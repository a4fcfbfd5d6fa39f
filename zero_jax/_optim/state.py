"""The states of the library's optax transforms. All are NamedTuples of plain arrays."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from zero_jax._core.padding import trim_to
from zero_jax._core.trees import Path, PyTree, flatten, strip_variables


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


class _Static:
    """A state's `sizes` and rules, as part of its structure. What is not known matches anything."""

    def __init__(self, sizes: tuple[int, ...] | None = None, rules: tuple[str, ...] | None = None):
        self.sizes, self.rules = sizes, rules

    def __repr__(self) -> str:
        return f"sizes={self.sizes}, rules={self.rules}"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Static):
            return NotImplemented
        pairs = (self.sizes, other.sizes), (self.rules, other.rules)
        return all(a is None or b is None or a == b for a, b in pairs)

    def __hash__(self) -> int:
        return 0


class ZeroState(
    NamedTuple(
        "ZeroState",
        [
            ("inner", optax.OptState),
            ("master", PyTree),
            ("resynced", jax.Array),
            ("resync_streak", jax.Array),
            ("grad_norm", jax.Array),
            ("skipped", jax.Array),
            ("loss_scale", LossScaleState | None),
            ("sizes", jax.Array),
        ],
    )
):
    """State of `zero.optimizer`: the fields of its parts, with `inner` as your transform's state.

    Attributes:
      inner: The state of your transform.
      master: The float32 copy of each two-byte weight.
      sizes: The true size of every dimension of every array in `inner` and `master`, in order.
        A dimension that the device count does not divide is stored with zero padding.
    """

    # 50 rows and 53 may both be padded to 56, and `jit` hides the values of `sizes`.
    _static = _Static()


def _flatten_with_keys(state: ZeroState) -> tuple[list[Any], _Static]:
    keys = map(jax.tree_util.GetAttrKey, state._fields)
    return list(zip(keys, state, strict=True)), state._static


def _unflatten(static: _Static, fields: Iterable[Any]) -> ZeroState:
    state = ZeroState(*fields)
    state._static = static
    return state


jax.tree_util.register_pytree_with_keys(
    ZeroState, _flatten_with_keys, _unflatten, lambda state: (tuple(state), state._static)
)


def record_sizes(inner: PyTree, master: PyTree) -> np.ndarray:
    sizes = [size for x in jax.tree.leaves((inner, master)) for size in np.shape(x)]
    return np.array([*sizes, 0], np.int32)  # Never empty, since Orbax cannot store that.


def with_static_sizes(state: ZeroState, sizes: np.ndarray | None = None) -> ZeroState:
    """Returns a state whose true shapes are known under `jit`: `sizes`, or else its own."""
    known = _sizes(state) if sizes is None else tuple(sizes.tolist())
    # `optax.tree_map_params` matches a state with one that was made for no arrays at all.
    return _unflatten(_Static(known if known != (0,) else None, rules_of(state)), state)


def rules_of(state: ZeroState) -> tuple[str, ...] | None:
    """Which of Adam's look-alikes the state is for, such as "scale_by_yogi". None if unknown."""
    return state._static.rules


def with_rules(state: ZeroState, rules: tuple[str, ...] | None) -> ZeroState:
    return _unflatten(_Static(state._static.sizes, rules), state)


def _sizes(state: ZeroState) -> tuple[int, ...] | None:
    sizes = strip_variables(state.sizes)
    if isinstance(sizes, jax.core.Tracer | jax.ShapeDtypeStruct) or np.ndim(sizes) != 1:
        return state._static.sizes
    # `zeros_like` of a state zeroes its sizes too.
    return tuple(np.asarray(sizes).tolist()) if np.asarray(sizes).any() else state._static.sizes


def true_shapes(state: ZeroState) -> Iterator[tuple[int, ...]]:
    """Yields the true shape of each array in `inner` and then `master`. Not for use under `jit`."""
    sizes = iter(np.asarray(strip_variables(state.sizes)).tolist())
    for x in jax.tree.leaves((state.inner, state.master)):
        yield tuple(next(sizes) for _ in x.shape)


def known_shapes(state: ZeroState) -> dict[Path, tuple[int, ...]]:
    """The true shapes in `inner` and `master` by path, also under `jit`. Empty if they are lost."""
    leaves = [leaf for leaf in flatten(state)[0] if leaf.path[0] in ("inner", "master")]
    sizes = _sizes(state)
    if sizes is None or len(sizes) != sum(len(leaf.shape) for leaf in leaves) + 1:
        return {}
    remaining = iter(sizes)
    return {leaf.path: tuple(next(remaining) for _ in leaf.shape) for leaf in leaves}


def is_zero_state(x: Any) -> bool:
    return isinstance(x, ZeroState)


def without_padding(tree: PyTree, keep: Callable[[Any], bool] = lambda _: False) -> PyTree:
    """Trims the arrays of every `ZeroState` in a tree, but for states whose `sizes` pass `keep`."""

    def trim(state: Any) -> Any:
        if not is_zero_state(state) or keep(strip_variables(state.sizes)):
            return state
        shapes = true_shapes(state)
        inner, master = jax.tree.map(
            lambda x: trim_to(x, next(shapes)), (state.inner, state.master)
        )
        return with_rules(state._replace(inner=inner, master=master), rules_of(state))

    return jax.tree.map(trim, tree, is_leaf=is_zero_state)
