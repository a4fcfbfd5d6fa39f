"""Reads `wrt=`: which leaves of the params are differentiated."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from flax import nnx
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT

from zero_jax._core.trees import Leaf, PyTree, flatten, is_inexact, plain_key


def select(params: PyTree, leaves: Sequence[Leaf], wrt: Any) -> list[int]:
    """Returns the positions of the leaves to differentiate."""
    predicate = _default_predicate(params) if wrt is None else _predicate(wrt, leaves)
    chosen = [
        i
        for i, leaf in enumerate(leaves)
        if is_inexact(leaf.value) and not leaf.encoding and predicate(leaf.path, leaf.for_rules)
    ]
    if not chosen:
        names = [leaf.name for leaf in leaves[:5]]
        wanted = "the default, which in a module is nnx.Param" if wrt is None else f"wrt={wrt!r}"
        frozen = " Quantized weights are never trained." * any(x.encoding for x in leaves)
        raise ValueError(
            f"There is nothing to differentiate: no floating-point leaf of the params matches "
            f"{wanted}. Their first paths are {names}. Pass the params as the first argument, "
            "and as wrt a key, a function of (path, leaf), a tree of booleans or an nnx filter."
            + frozen
        )
    return chosen


def is_statistic(leaf: Leaf) -> bool:
    """Whether Flax overwrites a leaf with its gradient, as it does the scales of fp8 layers."""
    return OVERWRITE_WITH_GRADIENT in (*leaf.path, type(leaf.box).__name__)


def _default_predicate(params: PyTree) -> Any:
    """As in `nnx.grad`: a module's `nnx.Param`s, and all that lies outside a module."""
    parts = jax.tree.leaves_with_path(params, is_leaf=lambda x: isinstance(x, nnx.Pytree))
    modules = [tuple(map(plain_key, keys)) for keys, x in parts if isinstance(x, nnx.Pytree)]
    return nnx.Any(nnx.Param, lambda path, _: all(path[: len(x)] != x for x in modules))


def _predicate(wrt: Any, leaves: Sequence[Leaf]) -> Any:
    if isinstance(wrt, str):
        predicate = nnx.Any(nnx.PathContains(wrt), wrt)
        if not any(predicate(leaf.path, leaf.for_rules) for leaf in leaves):
            raise ValueError(
                f"There is nothing to differentiate for wrt={wrt!r}: no path of the params has "
                f"that key. Their first paths are {[leaf.name for leaf in leaves[:5]]}."
            )
        return predicate
    if isinstance(wrt, nnx.DiffState):
        raise TypeError(
            f"wrt takes the filter itself, such as wrt={wrt.filter!r}, not a DiffState."
        )
    if isinstance(wrt, Mapping) or _is_tree_of_booleans(wrt):
        return _mask_predicate(wrt, leaves)
    if isinstance(wrt, list | tuple):
        return nnx.Any(*(_predicate(part, leaves) for part in wrt))
    return nnx.filterlib.to_predicate(wrt)


def _is_tree_of_booleans(wrt: Any) -> bool:
    """One with the structure of a module is callable, and so looks like a predicate."""
    flags = jax.tree.leaves(wrt)
    is_tree = isinstance(wrt, list | tuple) or (flags and flags[0] is not wrt)
    return bool(is_tree) and all(type(x) is bool for x in flags)


def _mask_predicate(mask: PyTree, leaves: Sequence[Leaf]) -> Any:
    """As in `optax.masked`, one boolean may stand for a whole subtree."""
    flags = {leaf.path: leaf.array for leaf in flatten(mask)[0]}

    def flag(leaf: Leaf) -> bool:
        prefixes = (leaf.path[:end] for end in range(len(leaf.path) + 1))
        found = next((flags[prefix] for prefix in prefixes if prefix in flags), None)
        if type(found) is not bool:
            raise ValueError(
                f"wrt has {found!r} for {leaf.name!r}. Give it the structure of the params, with "
                "True or False at every leaf."
            )
        return found

    by_path = {leaf.path: flag(leaf) for leaf in leaves}
    return lambda path, _: by_path[path]
