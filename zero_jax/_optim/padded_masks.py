"""Lets a transformation use masks and labels that were made by mapping over padded params.

Such a tree has a `Padded` node around the flag of each padded weight, so optax can match it only
with params that have those nodes too. Rules that read paths, on the other hand, expect none. A
transformation is therefore given bare arrays, and the nodes only if it cannot work without them.
"""

from collections.abc import Callable
from typing import Any

import jax
import optax

from zero_jax._core.padding import Padded
from zero_jax._core.stored import decode_all, is_stored, with_array
from zero_jax._core.trees import PyTree
from zero_jax._optim.checks import differentiated


def accepting_padded_masks(
    tx: optax.GradientTransformation, stored: PyTree
) -> optax.GradientTransformation:
    """Adapts `tx` to the params `stored`. Its arguments and its state have their true shapes."""
    if not any(map(is_stored, jax.tree.leaves(stored, is_leaf=is_stored))):
        return tx
    tx = optax.with_extra_args_support(tx)

    def init(params: PyTree) -> PyTree:
        return _either(lambda: tx.init(params), lambda: decode_all(tx.init(_boxed(stored, params))))

    def update(grads: PyTree, state: PyTree, params: PyTree, **extra_args: Any) -> Any:
        def with_nodes() -> tuple[PyTree, PyTree]:
            boxed = _boxed(stored, params)
            updates, new = tx.update(
                _boxed(differentiated(grads, stored), grads),
                _with_structure_of(jax.eval_shape(lambda: tx.init(boxed)), state),
                boxed,
                **extra_args,
            )
            return _with_structure_of(params, updates), _with_structure_of(state, new)

        return _either(lambda: tx.update(grads, state, params, **extra_args), with_nodes)

    return optax.GradientTransformationExtraArgs(init, update)


def _either(bare: Callable[[], Any], with_nodes: Callable[[], Any]) -> Any:
    try:
        return bare()
    except (TypeError, ValueError) as error:
        if Padded.__name__ not in str(error):
            raise
    return with_nodes()


def _boxed(stored: PyTree, tree: PyTree) -> PyTree:
    return jax.tree.map(with_array, stored, tree, is_leaf=is_stored)


def _with_structure_of(like: PyTree, tree: PyTree) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(tree))
