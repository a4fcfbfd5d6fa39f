"""A tree as a checkpoint sees it: leaves by name, with their true shapes."""

import dataclasses
import enum
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
import optax

from zero_jax._core.disk_array import DiskArray
from zero_jax._core.padding import Shape
from zero_jax._core.quantized import is_quantized
from zero_jax._core.stored import with_array
from zero_jax._core.trees import (
    Graphs,
    Leaf,
    Path,
    PyTree,
    children,
    flatten,
    has_devices,
    is_array,
    is_numeric,
    is_variable,
    path_name,
    strip_variables,
)
from zero_jax._optim.belonging import stored_shapes
from zero_jax._optim.state import ZeroState
from zero_jax.checkpoint import _store
from zero_jax.checkpoint._manifest import ArrayType, Manifest, Value


class Contents:
    """The leaves of a tree to save, or of one to restore into.

    Attributes:
      values: Each leaf by name. An array is as it lies in memory, with any padding.
      manifest: Their description.
      maybe_padded: The names of optimizer state whose true shape the tree does not tell. The
        manifest has their padded shapes.
    """

    def __init__(self, tree: PyTree):
        self._graphs = Graphs(tree)
        self._all, self._treedef = flatten(self._graphs.pure)
        leaves = [leaf for leaf in self._all if not _is_code(leaf)]
        self._leaves = {_name(leaf.path): leaf for leaf in leaves}
        if len(self._leaves) < len(leaves):
            twice = next(x for x in leaves if self._leaves[_name(x.path)] is not x)
            raise ValueError(f"Two leaves have the path {twice.name!r}. Rename one.")
        self.values = {name: _checked(leaf) for name, leaf in self._leaves.items()}
        shapes = _state_shapes(tree)
        self.maybe_padded = {
            name
            for state in _hidden_states(leaves, shapes)
            for name, leaf in self._leaves.items()
            if leaf.path[: len(state)] == state
        }
        self.manifest = Manifest(
            {name: _describe(leaf, shapes) for name, leaf in self._leaves.items()},
            dict(_transformations(self._graphs.pure, ())),
            classes=dict(_classes(tree, ())),
            adam_rules=dict(_rules(tree, ())),
        )

    def check_can_be_saved(self) -> None:
        if not self.values:
            raise ValueError("The tree has no leaves to save.")
        for name, x in self.values.items():
            if isinstance(x, jax.ShapeDtypeStruct):
                raise TypeError(f"{name!r} is a ShapeDtypeStruct, which has no data to save.")
            if isinstance(x, jax.Array | DiskArray) and x.is_deleted():
                raise ValueError(
                    f"{name!r} has been deleted, most likely by donating it to a step. Save what "
                    "the step returned."
                )
        if self.maybe_padded:
            raise ValueError(
                f"The optimizer state around {min(self.maybe_padded)!r} has been turned into "
                "dictionaries, which hides its padding. Save the state or the nnx.Optimizer "
                "itself, not its `nnx.state` or `to_state_dict`."
            )

    def rebuild(self, values: Mapping[str, Any]) -> PyTree:
        """Returns a new tree like the original, with these values."""
        leaves = [
            leaf.value if _is_code(leaf) else with_array(leaf.value, values[_name(leaf.path)])
            for leaf in self._all
        ]
        return self._graphs.merge(self._treedef.unflatten(leaves))[0]


def placement(x: Any) -> jax.sharding.Sharding | None:
    """The devices that a leaf has been put on. `jit` moves an array without any to the mesh."""
    if isinstance(x, jax.Array):
        return x.sharding if x.committed else None
    return x.sharding if has_devices(x) else None


def _name(path: Path) -> str:
    """Escapes keys, so that `{"a/b": x}` and `{"a": {"b": x}}` differ."""
    keys = (str(key).replace("%", "%25").replace("/", "%2F") or "%" for key in path)
    return path_name(tuple(keys))


def _is_code(leaf: Leaf) -> bool:
    """Such as a module's activation function. Like a static field, it comes from `like`."""
    if not leaf.is_attribute or is_numeric(x := leaf.value):
        return False
    is_marker = type(x).__bases__ == (object,) and getattr(x, "__dict__", None) == {}
    return callable(x) or is_marker or isinstance(x, np.dtype | enum.Enum)


def _checked(leaf: Leaf) -> Any:
    x = leaf.array
    if isinstance(x, jax.core.Tracer):
        raise TypeError(f"{leaf.name!r} is being traced. Save and restore outside `jit`.")
    if not is_numeric(x) and type(x) not in (bool, str):
        raise TypeError(
            f"{leaf.name!r} is a {type(x).__name__}. A checkpoint holds arrays of numbers, Python "
            "numbers and strings, and pickles nothing. Convert this leaf, or leave it out."
        )
    if is_array(x) and not _store.can_hold(x.dtype):
        raise TypeError(
            f"{leaf.name!r} has dtype {x.dtype}, which a checkpoint cannot hold. Convert it to "
            "one of JAX's."
        )
    return x


def _describe(leaf: Leaf, shapes: Mapping[int, Shape]) -> ArrayType | Value:
    if not is_array(leaf.value):
        return leaf.value
    return ArrayType(shapes.get(id(leaf.value), leaf.shape), str(leaf.value.dtype))


def _zero_states(tree: PyTree) -> list[ZeroState]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, ZeroState))
    return [node for node in nodes if isinstance(node, ZeroState)]


def _state_shapes(tree: PyTree) -> dict[int, Shape]:
    """The true shapes in each `ZeroState`, by `id`, since nnx dissolves one within a module."""
    shapes: dict[int, Shape] = {}
    for state in _zero_states(tree):
        sizes, leaves = strip_variables(state.sizes), flatten(state)[0]
        if known := stored_shapes(state):
            shapes |= {id(leaf.value): known[leaf.path] for leaf in leaves if leaf.path in known}
            shapes[id(sizes)] = sizes.shape
    return shapes


def _hidden_states(leaves: list[Leaf], shapes: Mapping[int, Shape]) -> Iterator[Path]:
    """Yields the paths of the parts of a `ZeroState` that may have padding not told by `shapes`."""
    paths = {leaf.path for leaf in leaves}
    for sizes in leaves:
        root, key = sizes.path[:-1], sizes.path[-1:]
        if key != ("sizes",) or (*root, "resync_streak") not in paths or id(sizes.value) in shapes:
            continue
        parts = [(*root, "inner"), (*root, "master")]
        dims = sum(sum(x.shape) for x in leaves if x.path[: len(root) + 1] in parts)
        if not _is_readable(sizes.value) or np.asarray(sizes.value).sum() != dims:
            yield from parts


def _is_readable(x: Any) -> bool:
    if isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct):
        return False
    return not (isinstance(x, jax.Array) and x.is_deleted())


def _transformations(node: PyTree, path: Path) -> Iterator[tuple[str, str]]:
    """Yields the states of optax's transformations. AdaBelief's arrays look just like Adam's."""
    is_optax = type(node).__module__.partition(".")[0] in ("optax", "zero_jax")
    if is_optax and isinstance(node, tuple) and not isinstance(node, optax.MaskedNode):
        # Optax has renamed states without fields from one release to the next.
        yield _name(path), type(node).__name__ if len(node) else "EmptyState"
    for key, child in children(node) or ():
        yield from _transformations(child, (*path, key))


def _classes(node: PyTree, path: Path, is_optax: bool = False) -> Iterator[tuple[str, str]]:
    """Yields the states of users' own transformations, and all states within nnx modules."""
    if is_quantized(node):  # Two 4-bit codes share a byte, so the arrays do not tell the length.
        yield _name(path), f"Quantized(length={node.length})"
    is_named_tuple = isinstance(node, tuple) and hasattr(node, "_fields")
    # One that holds a `ZeroState` is the user's state of training, whose name does not matter.
    may_be_state = is_named_tuple and len(node) and not _zero_states(tuple(node))
    if may_be_state or (is_optax and dataclasses.is_dataclass(node)):
        yield _name(path), type(node).__name__
    for key, child in children(node) or ():
        in_chain = (
            key == "inner" if isinstance(node, ZeroState) else is_optax and type(node) is tuple
        )
        yield from _classes(child, path if is_variable(node) else (*path, key), in_chain)


def _rules(node: PyTree, path: Path) -> Iterator[tuple[str, tuple[str, ...]]]:
    if isinstance(node, ZeroState):
        if rules := node._static.rules:
            yield _name(path), rules
        return
    for key, child in children(node) or ():
        yield from _rules(child, (*path, key))
