"""Whether an optimizer's state that is being stored or restored belongs to the params beside it.

Nothing links the two in a tree, so the params are found by their paths. A tree may hold several
models with the same paths, and the state has to fit only one of them.
"""

import collections
import re
from collections.abc import Iterator, Mapping

import jax
import optax

from zero_jax._core.padding import Shape
from zero_jax._core.trees import (
    PyTree,
    Role,
    Shapes,
    children,
    flatten,
    is_inexact,
    path_name,
    shapes_of,
    strip_variables,
)
from zero_jax._optim.state import MasterWeightsState, ZeroState, known_shapes

# As strings, since nnx numbers a list's items one way in a module and another in its state.
_Path = tuple[str, ...]
# Listed, since a save must not be refused for a rule that a later optax adds.
_MIRRORING = re.compile(
    r"optax\.contrib\._(acprop|ademamix|cocob|dadapt_adamw|dog|madgrad|mechanic|momo|muon|prodigy"
    r"|reduce_on_plateau|sam|schedule_free|sophia)"
)


def check_belongs(opt_state: PyTree, params: PyTree) -> None:
    """Raises if `params` holds a model with a state's paths, but none with its shapes too."""
    states = [x for x in jax.tree.leaves(opt_state, is_leaf=_has_masters) if _has_masters(x)]
    if not states:
        return
    weights = {
        tuple(map(str, leaf.path)): leaf.shape
        for leaf in flatten(params)[0]
        if leaf.role is not Role.OPTIMIZER and is_inexact(leaf.value)
    }
    for state in states:
        shapes = _shapes_of_params(state)
        causes = [_mismatch(root, weights, shapes) for root in _roots(weights, shapes)]
        if causes and all(causes):
            raise ValueError(
                f"The optimizer state does not belong to the params: {causes[0]}. Pass the state "
                "that `tx.init` made for these params, or leave one of the two out."
            )


def stored_shapes(state: ZeroState) -> Shapes:
    """As `known_shapes`, but also of a state that has been donated, zeroed or stacked."""
    sizes = strip_variables(state.sizes)
    stack = sizes.shape[:-1]
    is_deleted = isinstance(sizes, jax.Array) and sizes.is_deleted()
    if stack or is_deleted:
        state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[len(stack) :], x.dtype), state)
    return {path: stack + shape for path, shape in known_shapes(state).items()}


def _has_masters(x: PyTree) -> bool:
    return isinstance(x, ZeroState | MasterWeightsState)


def _shapes_of_params(state: ZeroState | MasterWeightsState) -> dict[_Path, list[Shape]]:
    """The true shapes of the arrays that a state keeps for each param: its master, or moments."""
    if isinstance(state, ZeroState):
        true = stored_shapes(state)
    else:
        true = shapes_of({"inner": state.inner, "master": state.master})
    arrays = {tuple(map(str, path)): shape for path, shape in true.items()}
    marked = jax.tree.map(
        lambda _: 0, state.master, is_leaf=lambda x: isinstance(x, optax.MaskedNode)
    )
    paths = {tuple(map(str, leaf.path)) for leaf in flatten(marked)[0]}
    shapes = collections.defaultdict(list)
    if _mirrors_params(state.inner):
        for path, shape in arrays.items():
            owner = next((path[i:] for i in range(1, len(path) + 1) if path[i:] in paths), None)
            if owner is not None and path[0] == "inner":
                shapes[owner].append(shape)
    return shapes | {path[1:]: [shape] for path, shape in arrays.items() if path[0] == "master"}


def _mirrors_params(node: PyTree) -> bool:
    """Optax's own moments have a param's shape, or another rank. GaLore's, say, are smaller."""
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        module = type(node).__module__
        is_core = module.startswith(("optax.", "zero_jax.")) and "contrib" not in module
        if not is_core and not _MIRRORING.fullmatch(module):
            return False
    return all(_mirrors_params(child) for _, child in children(node) or ())


def _roots(weights: Mapping[_Path, Shape], shapes: Mapping[_Path, list[Shape]]) -> Iterator[_Path]:
    """Yields each subtree that has all of a state's paths."""
    if not shapes:
        return
    first = next(iter(shapes))
    for path in weights:
        root = path[: len(path) - len(first)]
        # Any array has the path of params that are one bare array.
        named = bool(first) or root[-1:] in ((), ("params",))
        if (
            named
            and (*root, *first) == path
            and all((*root, *below) in weights for below in shapes)
        ):
            yield root


def _mismatch(
    root: _Path, weights: Mapping[_Path, Shape], shapes: Mapping[_Path, list[Shape]]
) -> str | None:
    for path, kept in shapes.items():
        shape = weights[(*root, *path)]
        alike = [other for other in kept if len(other) == len(shape)]
        if alike and shape not in alike:
            return f"it is for shape {alike[0]} where {path_name((*root, *path))!r} has {shape}"
    return None
