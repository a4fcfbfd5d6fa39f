"""Lays out the optimizer state within a tree, and checks it against the params beside it."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from zero_jax._core.disk_array import DiskArray, in_memory
from zero_jax._core.memory import Tier
from zero_jax._core.stored import is_stored
from zero_jax._core.trees import Leaf, Path, PyTree, Role, is_nnx_object, strip_variables
from zero_jax._optim.belonging import check_belongs
from zero_jax._optim.clipping import needs_master
from zero_jax._optim.state import (
    ZeroState,
    is_zero_state,
    true_shapes,
    with_model_specs,
    with_static_sizes,
    without_padding,
)
from zero_jax._optim.unsharded import true_types
from zero_jax._sharding.layout import Layout, Partitioner, find_owners


def recording_sizes(tree: PyTree) -> PyTree:
    """Makes true shapes known under `jit` again, which Flax's serialization undoes."""
    return _map_states(with_static_sizes, tree)


def recording_model_specs(tree: PyTree, layouts: Sequence[tuple[Leaf, Layout]]) -> PyTree:
    """Tells each state the layouts that it now has, unless `jit` hid those that it came with."""
    own = [(leaf.path, layout) for leaf, layout in layouts if leaf.role is Role.OPTIMIZER]
    is_traced = any(isinstance(leaf.array, jax.core.Tracer) for leaf, _ in layouts)
    return tree if is_traced else _map_states(lambda state: with_model_specs(state, own), tree)


def trimmed(tree: PyTree, keep: Callable[[Any], bool] = lambda _: False) -> PyTree:
    """As `without_padding`. An array on disk that has padding to lose is read first."""

    def load(state: ZeroState) -> ZeroState:
        if keep(strip_variables(state.sizes)):
            return state
        shapes = true_shapes(state)
        inner, master = jax.tree.map(
            lambda x: x if x.shape == next(shapes) else in_memory(x), (state.inner, state.master)
        )
        return state._replace(inner=inner, master=master)

    return without_padding(_map_states(load, tree), keep)


def _map_states(fn: Callable[[ZeroState], ZeroState], tree: PyTree) -> PyTree:
    def is_leaf(x: Any) -> bool:  # Mapping over a module would untie its shared weights.
        return is_nnx_object(x) or is_zero_state(x)

    return jax.tree.map(lambda x: fn(x) if is_zero_state(x) else x, tree, is_leaf=is_leaf)


def check_states_belong(tree: PyTree, pure: PyTree) -> None:
    """Raises if a state in `tree` is for other shapes than the params in `pure`, its arrays."""
    states = list(filter(is_zero_state, jax.tree.leaves(tree, is_leaf=is_zero_state)))
    states = jax.tree.map(lambda x: x.abstract() if isinstance(x, DiskArray) else x, states)
    check_belongs(true_types(states), pure)


def state_layouts(
    partitioner: Partitioner, leaves: Sequence[Leaf], dtypes: Sequence[Any]
) -> list[Layout]:
    """The layouts of the optimizer state among `leaves`, which are to be cast to `dtypes`."""
    param_dtypes = [d for d, leaf in zip(dtypes, leaves, strict=True) if leaf.role is Role.PARAM]
    state = [leaf for leaf in leaves if leaf.role is Role.OPTIMIZER]
    params = [leaf for leaf in leaves if leaf.role is Role.PARAM]
    # The optimizer knows the params by their paths within whatever holds both.
    levels = zip(*(leaf.path for leaf in params), strict=False)
    root = len(list(itertools.takewhile(lambda keys: len(set(keys)) == 1, levels)))
    owners = [(leaf.path[root:], partitioner.state(leaf)) for leaf in params]
    _check_masters_stay_valid(params, param_dtypes, state, owners)
    return _usable_layouts(partitioner, state, owners)


def _usable_layouts(
    partitioner: Partitioner, state: Sequence[Leaf], owners: Sequence[tuple[Path, Layout]]
) -> list[Layout]:
    """Only `zero.optimizer` can trim its state, and fetch it from the host.

    What surrounds it, such as the accumulator of `optax.MultiSteps`, lies as the gradients do.
    """
    # Told by a field and not by its class, which nnx dissolves within a module.
    roots = {leaf.path[:-1] for leaf in state if leaf.path[-1:] == ("sizes",)}

    def usable(leaf: Leaf, layout: Layout) -> Layout:
        if any(leaf.path[: len(root)] == root for root in roots):
            return layout
        layout = dataclasses.replace(layout, tier=Tier.DEVICE)
        return layout if is_stored(leaf.value) else layout.unpadded()

    return list(map(usable, state, partitioner.optimizer_state(state, owners)))


def _check_masters_stay_valid(
    params: Sequence[Leaf], dtypes: Sequence[Any], state: Sequence[Leaf], owners: Sequence[Any]
) -> None:
    """Whether a weight has a master was settled by its dtype when `tx.init` saw it."""
    if not any(leaf.path[-1:] == ("resync_streak",) for leaf in state):
        return
    for i in sorted({i for i in find_owners(state, owners) if i is not None}):
        if dtypes[i] is not None and (dtypes[i].itemsize < 4) != needs_master(params[i].value):
            raise ValueError(
                f"dtype would cast {params[i].name!r} from {params[i].value.dtype} to {dtypes[i]}, "
                "but the optimizer state beside it was made for the old dtype. Cast the params "
                "first, with `zero.shard(params, dtype)`, and then call `tx.init`."
            )
