"""Checks that the optax transformations share, or that checkpoints and weights do."""

from collections.abc import Sequence
from typing import Any

import jax
import optax

from zero_jax._core.stored import is_stored
from zero_jax._core.trees import (
    PyTree,
    check_same_leaves,
    first_mismatch,
    flatten,
    flatten_arrays,
    has_devices,
    is_array,
    is_inexact,
    is_numeric,
    is_typed_key,
    shapes_of,
)
from zero_jax._optim.state import ZeroState, known_shapes
from zero_jax._sharding.layout import Layout


def check_transform(tx: Any) -> optax.GradientTransformation:
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(
            f"Expected an optax transform, got {tx!r}. Pass one that is already built, such as "
            "`optax.adamw(3e-4)`."
        )
    return tx


def params_to_init(params: PyTree) -> PyTree:
    """Puts None for the functions and settings of modules, as their gradients have it.

    A tree of nothing but numbers is left alone, since `jit` may yet make arrays of them.
    """
    leaves, treedef = flatten(params)
    if all(is_numeric(x.value) for x in leaves if x.is_attribute):
        return params
    return treedef.unflatten(
        None if x.is_attribute and not is_array(x.value) else x.value for x in leaves
    )


def without_frozen(grads: PyTree, params: PyTree) -> PyTree:
    """Drops the zeros of integers that `params` leaves out, and of keys, which cannot be added."""
    absent = _paths_of_none(params)

    def kept(path: Any, grad: Any) -> Any:
        is_frozen = is_array(grad) and not is_inexact(grad)
        return None if is_frozen and (path in absent or is_typed_key(grad)) else grad

    return jax.tree.map_with_path(kept, grads)


def _paths_of_none(tree: PyTree) -> set[Any]:
    leaves = jax.tree.leaves_with_path(tree, is_leaf=lambda x: x is None)
    return {path for path, leaf in leaves if leaf is None}


def params_to_update(grads: PyTree, params: PyTree) -> PyTree:
    """Returns `params` with None where `grads` has None, or raises if the two do not match."""
    if params is None:
        raise ValueError(
            "`update` got params=None, but master weights need the current params. Call "
            "`tx.update(grads, opt_state, params)`."
        )
    # Equinox's loops pass the whole model, with its settings and functions, as the params.
    if absent := _paths_of_none(grads):
        params = jax.tree.map_with_path(lambda path, p: None if path in absent else p, params)
    fix = "Pass the gradients of the very tree that you pass as params."
    if not are_alike(grads, params) and not are_per_example(grads, params):
        check_same_leaves(grads, "the gradients", differentiated(grads, params), "the params", fix)
    return params


def are_alike(a: PyTree, b: PyTree) -> bool:
    """Whether two trees have one structure and equal shapes. It is faster than to compare paths."""
    (xs, x_def), (ys, y_def) = (flatten_arrays(tree, is_leaf=is_stored) for tree in (a, b))
    return x_def == y_def and all(
        getattr(x, "shape", ()) == getattr(y, "shape", ()) for x, y in zip(xs, ys, strict=True)
    )


def differentiated(grads: PyTree, params: PyTree) -> PyTree:
    """The part of the params that has gradients. `optax.lookahead` takes those of the fast ones."""
    if isinstance(params, optax.LookaheadParams) and not isinstance(grads, optax.LookaheadParams):
        return params.fast
    return params


def are_per_example(grads: PyTree, params: PyTree) -> bool:
    """Whether every gradient has a leading dimension of examples, as DP-SGD takes them."""
    rows = {path: shape[1:] if shape else None for path, shape in shapes_of(grads).items()}
    return bool(rows) and rows == shapes_of(differentiated(grads, params))


def state_mismatch(state: ZeroState, expected: ZeroState, layouts: Sequence[Layout]) -> str | None:
    """Describes how `state` differs from `expected`, padded for `layouts` or not at all."""
    shapes, true = shapes_of(state), shapes_of(expected)
    wanted = {
        path: layout.shape if shapes.get(path) == layout.shape else layout.padded_shape
        for path, layout in zip(true, layouts, strict=True)
    }
    # An array that the user has resized is no longer the one whose size was recorded.
    devices = layouts[0].axes.mesh.size
    recorded = {
        path: shape
        for path, shape in known_shapes(state).items()
        if all(
            0 <= padded - size < devices for padded, size in zip(shapes[path], shape, strict=True)
        )
    }
    return first_mismatch(
        {path: true.get(path, shape) for path, shape in shapes.items()} | recorded,
        "this state",
        true,
        "a new one",
    ) or first_mismatch(shapes, "this state", wanted, "a new one")


def widened_param(state: ZeroState, params: PyTree) -> str | None:
    """Describes a param that has a master in `state`, and is too wide to need one."""
    masters = shapes_of(state.master)
    for x in flatten(params)[0]:
        if x.path in masters and is_inexact(x.value) and x.value.dtype.itemsize >= 4:
            return f"{x.name!r} had a 16-bit dtype at `init`, and is now {x.value.dtype}"
    return None


def state_refusal(cause: str) -> ValueError:
    return ValueError(
        f"The optimizer state does not match the params: {cause}. Call this optimizer's `init` "
        "on the params that you train, after any cast. Add updates with `optax.apply_updates`, "
        "which keeps the params' dtypes, as `param + update` may not."
    )


def check_has_layout(like: Any, name: str) -> None:
    """Raises if an abstract leaf that is to be read could go on any of several devices."""
    if isinstance(like, jax.ShapeDtypeStruct) and not has_devices(like) and jax.device_count() > 1:
        raise ValueError(
            f"`like` does not say on which devices {name!r} belongs. Give an abstract tree its "
            "layout with `zero.shard(like)`."
        )
