"""Checks that the optax transforms share, or that checkpoints and weights do."""

from collections.abc import Sequence
from typing import Any

import jax
import optax

from zero_jax._layout import Layout
from zero_jax._trees import PyTree, check_same_leaves, first_mismatch, has_devices, shapes_of


def check_transform(tx: Any) -> optax.GradientTransformation:
    if not (callable(getattr(tx, "init", None)) and callable(getattr(tx, "update", None))):
        raise TypeError(
            f"Expected an optax transform, got {tx!r}. Pass one that is already built, such as "
            "`optax.adamw(3e-4)`."
        )
    return tx


def check_update_arguments(grads: PyTree, params: PyTree) -> None:
    if params is None:
        raise ValueError(
            "`update` got params=None, but master weights need the current params. Call "
            "`tx.update(grads, opt_state, params)`."
        )
    fix = "Pass the gradients of the very tree that you pass as params."
    check_same_leaves(grads, "the gradients", params, "the params", fix)


def check_state(state: PyTree, expected: PyTree, layouts: Sequence[Layout]) -> None:
    """Raises unless `state` has the leaves of `expected`, padded for `layouts` or not at all."""
    shapes = shapes_of(state)
    wanted = {
        path: layout.shape if shapes.get(path) == layout.shape else layout.padded_shape
        for path, layout in zip(shapes_of(expected), layouts, strict=True)
    }
    if cause := first_mismatch(shapes, "this state", wanted, "a new one"):
        raise ValueError(
            f"The optimizer state does not match the params: {cause}. Call this optimizer's `init` "
            "on the params that you train, after any cast."
        )


def check_has_layout(like: Any, name: str) -> None:
    """Raises if an abstract leaf that is to be read could go on any of several devices."""
    if isinstance(like, jax.ShapeDtypeStruct) and not has_devices(like) and jax.device_count() > 1:
        raise ValueError(
            f"`like` does not say on which devices {name!r} belongs. Give an abstract tree its "
            "layout with `zero.shard(like)`."
        )
