"""The states of the library's optax transformations. Their leaves are plain arrays."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from zero_jax._core.padding import trim_to
from zero_jax._core.trees import Path, PyTree, flatten, strip_variables
from zero_jax._optim import scale_values, tickets
from zero_jax._sharding.layout import Layout


class ClipByGlobalNormState(NamedTuple("ClipByGlobalNormState", [("grad_norm", jax.Array)])):
    """State of `clip_by_global_norm`: the last norm, before clipping."""

    _measured: Any = None  # Set on a copy for one update, by `with_known_norm`. It is no leaf.


class MasterWeightsState(NamedTuple):
    """State of `master_weights`.

    Attributes:
      inner: The wrapped transformation's state.
      master: A float32 copy of each low-precision weight, and `optax.MaskedNode()` for the rest.
      resynced: How many master elements the last step replaced with the visible weight.
      resync_streak: How many steps in a row have replaced some.
    """

    inner: optax.OptState
    master: PyTree
    resynced: jax.Array
    resync_streak: jax.Array


class LossScaleState(
    NamedTuple(
        "LossScaleState",
        [
            ("scale", jax.Array),
            ("patience", jax.Array),
            ("clean_steps", jax.Array),
            ("at_floor", jax.Array),
        ],
    )
):
    """State of a loss scale.

    Attributes:
      scale: What the next loss is to be multiplied by.
      patience: How many more overflows it takes to halve the scale.
      clean_steps: Steps since the last overflow.
      at_floor: Whether the last step overflowed when the scale could fall no further.
    """

    _ticket: tickets.Ticket | None = None

    @property
    def scale(self) -> jax.Array:  # type: ignore[override]
        return scale_values.read(self[0])

    @property
    def _current(self) -> jax.Array:
        """The scale, for the optimizer's own use, which does not count as a read."""
        return self[0]


def _flatten_scale(state: LossScaleState) -> tuple[list[Any], tickets.Ticket]:
    state._ticket = tickets.issue(state._ticket, state[0])
    keys = map(jax.tree_util.GetAttrKey, state._fields)
    return list(zip(keys, state, strict=True)), state._ticket


def _unflatten_scale(ticket: tickets.Ticket, fields: Iterable[Any]) -> LossScaleState:
    state = LossScaleState(*fields)
    state._ticket = tickets.redeem(ticket, state[0])
    return state


jax.tree_util.register_pytree_with_keys(LossScaleState, _flatten_scale, _unflatten_scale)


class SkipNonfiniteState(NamedTuple):
    """State of `skip_nonfinite`.

    Attributes:
      inner: The wrapped transformation's state.
      grad_norm: The last gradient's norm, without the loss scale.
      skipped: How many steps have been skipped.
      loss_scale: The state of the loss scale, or None without one.
    """

    inner: optax.OptState
    grad_norm: jax.Array
    skipped: jax.Array
    loss_scale: LossScaleState | None


_compared = operator.attrgetter("sizes", "rules", "model_specs")


@dataclasses.dataclass(frozen=True, eq=False)
class _Static:
    """What a `ZeroState` keeps in its pytree structure. None is unknown, and matches anything.

    Attributes:
      sizes: The values of its `sizes`, which `jit` hides. 50 rows and 53 may both be padded to 56.
      rules: Which look-alike each of Adam's states is for, such as "scale_by_yogi", or "".
      model_specs: The path, the shape and the spec of each tensor-parallel weight or moment.
      is_computed: Whether a traced program returned it. Unlike the rest, this is never compared.
    """

    sizes: tuple[int, ...] | None = None
    rules: tuple[str, ...] | None = None
    model_specs: tuple[Any, ...] | None = None
    is_computed: bool = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and all(
            a is None or b is None or a == b
            for a, b in zip(_compared(self), _compared(other), strict=True)
        )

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
    """State of `zero.optimizer`: the fields of its parts, in one named tuple.

    Attributes:
      inner: The state of your transformation.
      master: The float32 copy of each half-precision weight.
      sizes: The true size of every dimension of every array in `inner` and `master`, in order.
        A dimension that the device count does not divide is stored with zero padding.
    """

    _static = _Static()

    def _replace(self, **fields: Any) -> "ZeroState":
        return _unflatten(self._static, super()._replace(**fields))


def _flatten_with_keys(state: ZeroState) -> tuple[list[Any], _Static]:
    keys = map(jax.tree_util.GetAttrKey, state._fields)
    return list(zip(keys, state, strict=True)), _current_static(state)


def _current_static(state: ZeroState) -> _Static:
    """Takes in `sizes` that a restore has put into the structure of another state.

    Flattening is the last that the host sees of a state before `jit` hides its values. It waits for
    a restore, but never for a step. What it misses, `has_foreign_sizes` sees on the device.
    """
    static, sizes = state._static, strip_variables(state.sizes)
    if isinstance(sizes, jax.core.Tracer | jax.ShapeDtypeStruct):
        return dataclasses.replace(static, is_computed=isinstance(sizes, jax.core.Tracer))
    # nnx puts each step's results into the Variables of the first state.
    may_wait = not static.is_computed and sizes is state.sizes
    if not _is_at_hand(sizes, may_wait) or sizes.ndim != 1 or sizes.dtype != np.int32:
        return static
    with jax.transfer_guard_device_to_host("allow"):
        values = tuple(np.asarray(sizes).tolist())
    if values == static.sizes or not any(values):
        return static
    # Mapping over a state may leave any numbers in its `sizes`.
    stored = record_sizes(state.inner, state.master)
    fits = len(values) == len(stored) and (values <= stored).all()
    return dataclasses.replace(static, sizes=values) if fits else static


def _is_at_hand(x: Any, may_wait: bool) -> bool:
    if not hasattr(x, "is_ready"):
        return isinstance(x, np.ndarray)
    is_local = not x.is_deleted() and (x.is_fully_replicated or x.is_fully_addressable)
    return is_local and (may_wait or x.is_ready())


def _unflatten(static: _Static, fields: Iterable[Any]) -> ZeroState:
    state = ZeroState(*fields)
    state._static = static
    return state


jax.tree_util.register_pytree_with_keys(
    ZeroState, _flatten_with_keys, _unflatten, lambda state: (tuple(state), _current_static(state))
)


def with_static(state: ZeroState, **changes: Any) -> ZeroState:
    return _unflatten(dataclasses.replace(state._static, **changes), state)


def record_sizes(inner: PyTree, master: PyTree) -> np.ndarray:
    sizes = [size for x in jax.tree.leaves((inner, master)) for size in np.shape(x)]
    return np.array([*sizes, 0], np.int32)  # Never empty, since Orbax cannot store that.


def has_foreign_sizes(state: ZeroState, padded: Sequence[Any], devices: int) -> Any:
    """Whether a state at its true shapes has the `sizes` of other params, which pad alike.

    Args:
      state: The state, trimmed to the shapes of the params at hand.
      padded: Its arrays as they are stored.
      devices: The number of devices, which is more than any padding.
    """
    sizes, true = strip_variables(state.sizes), record_sizes(state.inner, state.master)
    if sizes.shape != true.shape or sizes.dtype != true.dtype:
        return False
    stored = jax.tree.unflatten(jax.tree.structure(state), padded)
    return _fit(sizes, stored, devices) & (sizes != true).any()


def _fit(sizes: jax.Array, padded: ZeroState, devices: int) -> jax.Array:
    padding = record_sizes(padded.inner, padded.master) - sizes
    return sizes.any() & ((padding >= 0) & (padding < devices)).all()


def keeping_foreign_sizes(new: ZeroState, old: ZeroState, devices: int) -> ZeroState:
    """Leaves in `new`, which is padded, any `sizes` of other params, for a later step to refuse."""
    sizes = strip_variables(old.sizes)
    if sizes.shape != new.sizes.shape or sizes.dtype != new.sizes.dtype:
        return new
    return new._replace(sizes=jnp.where(_fit(sizes, new, devices), sizes, new.sizes))


def with_static_sizes(state: ZeroState, sizes: np.ndarray | None = None) -> ZeroState:
    """Returns a state whose true shapes are known under `jit`: `sizes`, or else its own."""
    known = _sizes(state) if sizes is None else tuple(sizes.tolist())
    # `optax.tree_map_params` matches a state with one that was made for no arrays at all.
    return with_static(state, sizes=known if known != (0,) else None)


def with_model_specs(state: ZeroState, layouts: Iterable[tuple[Path, Layout]]) -> ZeroState:
    """Records tensor-parallel specs for `update`, which may not see them.

    `nnx.Optimizer` drops the params' metadata, and under `jit` an array hides its Auto axes.
    """
    specs = tuple((path, x.shape, x.model) for path, x in layouts if any(x.model))
    return with_static(state, model_specs=specs or None)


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
        return state._replace(inner=inner, master=master)

    return jax.tree.map(trim, tree, is_leaf=is_zero_state)
