"""Checks that the optax transforms share."""

from collections.abc import Sequence
from typing import Any

import optax

from zero_jax._layout import Layout
from zero_jax._trees import PyTree, check_same_leaves, flatten, path_name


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
    shapes = {leaf.path: leaf.shape for leaf in flatten(state)[0]}
    wanted = {leaf.path: at for leaf, at in zip(flatten(expected)[0], layouts, strict=True)}
    for path in (*(path for path in shapes if path not in wanted), *wanted):
        if path not in shapes or path not in wanted:
            cause = f"it {'lacks' if path in wanted else 'has an extra'} {path_name(path)!r}"
        elif shapes[path] not in (wanted[path].shape, wanted[path].padded_shape):
            cause = f"{path_name(path)!r} has shape {shapes[path]}, not {wanted[path].padded_shape}"
        else:
            continue
        raise ValueError(
            f"The optimizer state does not match the params: {cause}. Call this optimizer's `init` "
            "on the params that you train, after any cast."
        )
