"""Checks that the optax transforms share."""

from typing import Any

import optax

from zero_jax._trees import PyTree, check_same_leaves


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
