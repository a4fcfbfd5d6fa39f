"""Reading the trees that users hand over: paths, roles, Flax's boxes and nnx's graphs."""

import copy
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT

from zero_jax._core.disk_array import DiskArray
from zero_jax._core.encodings import Encoding, encoding_of
from zero_jax._core.padding import Padded
from zero_jax._core.quantized import Quantized, is_quantized
from zero_jax._core.stored import array_of, is_stored

PyTree = Any
Path = tuple[str | int, ...]
Shapes = Mapping[Path, tuple[int, ...]]

# linen's collections of running statistics. Its fp8 layers keep their scales in the second.
_STATISTICS = ("batch_stats", OVERWRITE_WITH_GRADIENT)


class Role(enum.Enum):
    """What a leaf is to ZeRO."""

    PARAM = enum.auto()  # Sharded at stage 3, and cast to the requested dtype.
    COLLECTION = enum.auto()  # Beside a "params" entry: sharded like it, cast only by a rule.
    QUANTIZED = enum.auto()  # Codes and scales: sharded like a param, never cast or trained.
    OPTIMIZER = enum.auto()  # Sharded from stage 1, never cast.
    BUFFER = enum.auto()  # Batch statistics, random streams, caches: replicated, never cast.


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One leaf of a tree. A stored weight counts as a leaf.

    Attributes:
      path: Keys from the root, without those of Flax's boxes.
      value: The leaf itself.
      role: What it is to ZeRO.
      box: The `nnx.Variable` or `nn.Partitioned` around it, if any.
      in_module: Whether it lies within an object such as an Equinox module, and not only within
        dicts, lists, tuples and a training state.
      is_field: Whether its parent is an object or a named tuple.
      encoding: Of codes and scales, what they encode.
    """

    path: Path
    value: Any
    role: Role
    box: Any = None
    in_module: bool = False
    is_field: bool = False
    encoding: Encoding | None = None

    @property
    def is_setting(self) -> bool:
        """Whether it is a module's Python number, such as a dropout rate, and so no weight."""
        return self.is_attribute and is_number(self.value)

    @property
    def is_attribute(self) -> bool:
        """Whether a module holds it bare, with no box to tell a weight from anything else."""
        return self.in_module and self.box is None

    @property
    def name(self) -> str:
        return path_name(self.path)

    @property
    def shape(self) -> tuple[int, ...]:
        is_class = isinstance(self.value, type)  # `np.float32` has a `shape`, for its instances.
        return () if is_class else tuple(getattr(self.value, "shape", ()))

    @property
    def array(self) -> Any:
        """The value as it lies in memory: of a stored or quantized weight, its first array."""
        return array_of(self.value.codes if is_quantized(self.value) else self.value)

    @property
    def for_rules(self) -> Any:
        """What a user's `(path, leaf)` rule sees: the Variable, as nnx's filters do."""
        return self.box if isinstance(self.box, nnx.Variable) else self.value


def path_name(path: Path) -> str:
    return "/".join(map(str, path)) or "<root>"


def is_array(x: Any) -> bool:
    kinds = jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct | DiskArray
    return isinstance(x, kinds) or is_stored(x)


def is_number(x: Any) -> bool:
    return type(x) in (int, float)


def is_numeric(x: Any) -> bool:
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind not in "OSU"
    return is_array(x) or is_number(x)


def is_inexact(x: Any) -> bool:
    return is_array(x) and jnp.issubdtype(x.dtype, jnp.inexact)


def is_floating(x: Any) -> bool:
    return is_array(x) and jnp.issubdtype(x.dtype, jnp.floating)


def is_typed_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_key(x: Any) -> bool:
    """Whether `x` looks like one random key, typed or as made by `jax.random.PRNGKey`."""
    if is_typed_key(x):
        return x.ndim == 0
    return x.dtype == np.uint32 and x.shape == (2,)


def has_devices(x: Any) -> bool:
    """Whether an array, real or abstract, has a sharding over real devices."""
    sharding = getattr(x, "sharding", None)
    mesh = getattr(sharding, "mesh", None)
    return sharding is not None and not isinstance(mesh, jax.sharding.AbstractMesh)


def is_variable(x: Any) -> bool:
    return isinstance(x, nnx.Variable)


def is_nnx_object(x: Any) -> bool:
    """An optimizer counts as a pytree, so that its state keeps its NamedTuples."""
    return isinstance(x, nnx.Pytree | nnx.Variable) and not isinstance(x, nnx.Optimizer)


def children(node: PyTree) -> list[tuple[str | int, PyTree]] | None:
    """Returns a node's keys and children, or None for a leaf."""
    pairs = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    if is_stored(node) or (pairs and pairs[0][1] is node):
        return None
    return [(plain_key(key), child) for (key,), child in pairs]


def plain_key(key: Any) -> str | int:
    return next(getattr(key, name) for name in ("key", "name", "idx") if hasattr(key, name))


def flatten_arrays(tree: PyTree, is_leaf: Any = None) -> tuple[list[Any], Any]:
    """`jax.tree.flatten`, whose own annotation hides the structure's methods from type checkers."""
    return jax.tree.flatten(tree, is_leaf=is_leaf)


def flatten(tree: PyTree) -> tuple[list[Leaf], Any]:
    """Returns the leaves of a pytree with their paths and roles, and its structure."""
    return list(_walk(Leaf((), tree, Role.PARAM))), jax.tree.structure(tree, is_leaf=is_stored)


def numbers_as_arrays(
    tree: PyTree, kinds: tuple[type, ...] = (int, float), make: Callable[[Any], Any] = jnp.asarray
) -> PyTree:
    """Makes an array of each Python number of these `kinds`, unless it is a module's setting."""
    leaves, treedef = flatten(tree)
    return treedef.unflatten(
        make(x.value) if type(x.value) in kinds and not x.is_setting else x.value for x in leaves
    )


def _walk(at: Leaf) -> Iterator[Leaf]:
    """Yields the leaves of a subtree, which is described as if it were a leaf itself."""
    node, below = at.value, children(at.value)
    if below is None:
        if at.encoding and at.role in (Role.PARAM, Role.COLLECTION):
            yield dataclasses.replace(at, role=Role.QUANTIZED)
        else:
            yield dataclasses.replace(at, encoding=None) if at.encoding else at
        return
    role = _role_within(node, at.role)
    if isinstance(node, nnx.Variable | nn.meta.AxisMetadata):
        for _, child in below:
            yield from _walk(dataclasses.replace(at, value=child, role=role, box=node))
        return
    in_module = role is not Role.OPTIMIZER and (at.in_module or _is_module(node))
    has_fields = hasattr(node, "_fields") or not isinstance(node, Mapping | list | tuple)
    has_params = "params" not in at.path and any(key == "params" for key, _ in below)
    encoding = encoding_of(node, below)
    for key, child in below:
        child_role = role
        if role in (Role.PARAM, Role.COLLECTION) and key in _STATISTICS:
            child_role = Role.BUFFER
        elif role is Role.PARAM and has_params and key != "params":
            child_role = Role.COLLECTION
        path = (*at.path, key)
        yield from _walk(Leaf(path, child, child_role, at.box, in_module, has_fields, encoding))


def _is_module(node: PyTree) -> bool:
    if isinstance(node, Mapping | list | tuple):
        return False
    # What holds an optimizer's state is a training state, and its numbers are counters.
    return not any(map(_is_optimizer_state, jax.tree.leaves(node, is_leaf=_is_optimizer_state)))


def _is_optimizer_state(node: PyTree) -> bool:
    if isinstance(node, optax.LookaheadParams | optax.MaskedNode | Padded | Quantized):
        return False
    package = type(node).__module__.partition(".")[0]
    return package in ("optax", "zero_jax") or isinstance(node, nnx.OptState)


def _role_within(node: PyTree, role: Role) -> Role:
    if role is Role.OPTIMIZER or _is_optimizer_state(node):
        return Role.OPTIMIZER
    if is_variable(node):
        return Role.PARAM if isinstance(node, nnx.Param) else Role.BUFFER
    # Among Variables, a bare array is an attribute of a module, not a weight.
    if isinstance(node, nnx.State | nnx.Pytree) and any(
        map(is_variable, jax.tree.leaves(node, is_leaf=is_variable))
    ):
        return Role.BUFFER
    return role


def has_tracers(tree: PyTree) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def strip_variables(tree: PyTree) -> PyTree:
    """Replaces each `nnx.Variable` by what it holds, which a subclass's `get_value` may alter."""
    return jax.tree.map(
        lambda x: x.get_raw_value() if is_variable(x) else x, tree, is_leaf=is_variable
    )


def shapes_of(tree: PyTree) -> Shapes:
    return {leaf.path: leaf.shape for leaf in flatten(tree)[0]}


def first_mismatch(shapes: Shapes, name: str, expected: Shapes, like_name: str) -> str | None:
    """Describes a leaf that only one of two trees has, or else one whose shapes differ."""
    for path in (*expected, *shapes):
        if path not in shapes:
            return f"{path_name(path)!r} is in {like_name} but not in {name}"
        if path not in expected:
            return f"{path_name(path)!r} is in {name} but not in {like_name}"
    for path, shape in expected.items():
        if shapes[path] != shape:
            return f"{path_name(path)!r} has shape {shapes[path]} in {name}, {shape} in {like_name}"
    return None


def check_same_leaves(tree: PyTree, name: str, like: PyTree, like_name: str, fix: str) -> None:
    """Raises unless two trees have the same paths and shapes, naming the first difference."""
    if cause := first_mismatch(shapes_of(tree), name, shapes_of(like), like_name):
        raise ValueError(f"The trees of {name} and {like_name} do not match: {cause}. {fix}")


class ArraysOf:
    """The array leaves of a tree, apart from its structure and its other leaves."""

    def __init__(self, tree: PyTree, is_traced: Callable[[Any], bool] = is_array):
        self._all, self._treedef = flatten(tree)
        self._positions = [i for i, leaf in enumerate(self._all) if is_traced(leaf.value)]
        self.leaves = [self._all[i] for i in self._positions]

    def rebuild(self, arrays: Sequence[Any]) -> PyTree:
        replaced = dict(zip(self._positions, arrays, strict=True))
        values = [replaced.get(i, leaf.value) for i, leaf in enumerate(self._all)]
        return self._treedef.unflatten(values)


class Graphs:
    """A tree whose nnx objects are replaced by their state, keeping shared references.

    Attributes:
      objects: The modules and Variables found in the tree.
      pure: The tree with an `nnx.State` in place of each module.
    """

    def __init__(self, tree: PyTree):
        parts, self._treedef = flatten_arrays(
            tree, is_leaf=lambda x: is_nnx_object(x) or is_stored(x) or is_quantized(x)
        )
        self._positions = [i for i, part in enumerate(parts) if is_nnx_object(part)]
        self.objects = [parts[i] for i in self._positions]
        self._graphdef, state = nnx.split(self.objects, graph=True)
        states = [state.get(i, nnx.State({})) for i in range(len(self.objects))]
        self.pure = self._with(parts, states)

    def merge(self, pure: PyTree, merge: Any = None) -> tuple[PyTree, list[Any]]:
        """Builds the tree anew from one shaped like `pure`. Also returns its new objects."""
        parts = self._treedef.flatten_up_to(pure)
        states = {i: parts[position] for i, position in enumerate(self._positions)}
        merge = merge or functools.partial(nnx.merge, copy=True)
        objects = merge(self._graphdef, nnx.State(_raw(states)))
        return self._with(parts, objects), objects

    def detached(self, pure: PyTree) -> Self:
        """A copy for `merge`, which has another `pure` and keeps none of the objects alive."""
        other = copy.copy(self)
        other.objects, other.pure = [], pure
        return other

    def _with(self, parts: Sequence[Any], objects: Sequence[Any]) -> PyTree:
        replaced = dict(zip(self._positions, objects, strict=True))
        return self._treedef.unflatten([replaced.get(i, part) for i, part in enumerate(parts)])


def _raw(states: Mapping[int, Any]) -> dict[int, Any]:
    return {i: s.raw_mapping if isinstance(s, nnx.State) else s for i, s in states.items()}
