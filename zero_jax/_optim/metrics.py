"""Reads and seeds an optimizer's state, wherever in a chain the library's transformations are."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from zero_jax._core.disk_array import DiskArray, in_memory, zeros_like
from zero_jax._core.memory import move, tier_of, to_device
from zero_jax._core.mesh import retyped
from zero_jax._core.padding import pad_to, trim_to
from zero_jax._core.processes import put
from zero_jax._core.stored import decode
from zero_jax._core.trees import (
    Leaf,
    Path,
    PyTree,
    children,
    flatten,
    is_inexact,
    numbers_as_arrays,
    path_name,
    strip_variables,
)
from zero_jax._optim.clipping import needs_master
from zero_jax._optim.master_weights import current_master
from zero_jax._optim.state import (
    ClipByGlobalNormState,
    MasterWeightsState,
    SkipNonfiniteState,
    ZeroState,
    known_shapes,
)

# Loading weights resyncs once. This many steps in a row means that something does it every step.
_SUSPICIOUS_STREAK = 3


class Metrics(NamedTuple):
    """What the last optimizer step saw. Every field is a scalar array.

    Attributes:
      grad_norm: The float32 global norm, without the loss scale and before clipping. It is inf or
        NaN after a skipped step, and 0 before the first. None if nothing measures it.
      skipped: How many steps have been skipped so far.
      loss_scale: What to multiply the next loss by. It is 1 without a loss scale.
      resynced: How many master elements the last step replaced because their param had been
        changed elsewhere, as a float.
      loss_scale_at_floor: Whether the last step overflowed at a dynamic scale's minimum.
    """

    grad_norm: Any
    skipped: jax.Array
    loss_scale: jax.Array
    resynced: jax.Array
    loss_scale_at_floor: jax.Array


def metrics(opt_state: PyTree) -> Metrics:
    """Returns the gradient norm and the counters in an optimizer's state.

    It works under `jit`, and never waits for the device. Outside `jit` it warns if the masters
    are being replaced at every step, as when the loop itself changes the updates.

    Args:
      opt_state: The state of a chain with `zero.optimizer` or any of its parts in it, or a
        `TrainState` or `nnx.Optimizer` that holds one.
    """
    kinds = (ZeroState, SkipNonfiniteState, MasterWeightsState, ClipByGlobalNormState)
    found = _require(strip_variables(opt_state), kinds, "zero.optimizer or one of its parts")
    guards = [(path, x) for path, x in found if isinstance(x, ZeroState | SkipNonfiniteState)]
    if len(guards) > 1:
        raise ValueError(
            f"This state holds {len(guards)} optimizers, each with its own norm and skips: "
            f"{[path_name(path) for path, _ in guards]}. Pass the state of one, or put the groups "
            "inside a single zero.optimizer."
        )
    masters = [x for _, x in found if hasattr(x, "master")]
    for state in masters:
        _warn_if_always_resynced(state.resync_streak)
    guard = guards[0][1] if guards else None
    scale = guard.loss_scale if guard else None
    if scale and isinstance(found[0][1], ClipByGlobalNormState):
        raise ValueError(
            "A clip comes before the loss scale is removed, so it would clip scaled gradients. "
            "Move it inside: zero.optimizer(optax.chain(clip, ...), loss_scale=...)."
        )
    return Metrics(
        # The first in the chain has seen the gradients before any clip.
        grad_norm=next((x.grad_norm for _, x in found if hasattr(x, "grad_norm")), None),
        skipped=guard.skipped if guard else jnp.int32(0),
        loss_scale=scale.scale if scale else jnp.float32(1),
        resynced=sum((x.resynced for x in masters[1:]), masters[0].resynced)
        if masters
        else jnp.float32(0),
        loss_scale_at_floor=scale.at_floor if scale else jnp.bool_(False),
    )


def master_params(opt_state: PyTree, params: PyTree) -> PyTree:
    """Returns the weights in full precision, with the structure and true shapes of `params`.

    Args:
      opt_state: The state of a chain with `zero.optimizer` or `master_weights` in it, or a
        `TrainState` or `nnx.Optimizer` that holds one.
      params: The current params. For an nnx module, the result is the state of its `nnx.Param`s
        and of any other Variables that have masters.

    Returns:
      Each weight's master, still sharded. A weight without one, such as a frozen one, is cast to
      float32. `zero.unshard` brings the result to the host.
    """
    leaves, treedef = flatten(_as_tree(params, opt_state))
    masters = find_masters(opt_state, leaves, "params")

    def full_precision(leaf: Leaf) -> Any:
        if not is_inexact(leaf.value):
            return leaf.value
        param = to_device(in_memory(leaf.array))
        if leaf.path in masters and needs_master(param):
            master = to_device(in_memory(masters[leaf.path].value))
            if master.shape != param.shape:
                param, master = trim_to(param, leaf.shape), trim_to(master, leaf.shape)
            param = current_master(retyped(param, jax.typeof(master).sharding.spec), master)
        param = trim_to(param, leaf.shape)
        return param.astype(jnp.float32) if needs_master(param) else param

    return treedef.unflatten(map(full_precision, leaves))


def seed_masters(opt_state: PyTree, weights: PyTree) -> PyTree:
    """Returns `opt_state` with its masters set from full-precision weights.

    `tx.init` can only copy the masters from the params, which have lost a pretrained model's low
    bits in the cast to bfloat16. This puts them back. `weights.load_masters` does so from a file.

    Args:
      opt_state: The state of a chain with `zero.optimizer` or `master_weights` in it.
      weights: The weights from which the params were cast, on the host or on devices. Where one
        does not round to its param, the next step goes on from the param.

    Examples:
      >>> pretrained = {"w": np.float32([1.001])}
      >>> params = zero.shard(pretrained, dtype=jnp.bfloat16)
      >>> state = zero_jax.seed_masters(zero.optimizer(optax.sgd(0.1)).init(params), pretrained)
      >>> print(params["w"], zero_jax.master_params(state, params)["w"])
      [1] [1.001]
    """
    leaves = flatten(_as_tree(weights, opt_state))[0]
    masters = find_masters(opt_state, leaves, "weights")
    by_path = {masters[leaf.path].path: leaf for leaf in leaves if leaf.path in masters}

    def seeded(old: Leaf) -> Any:
        new = numbers_as_arrays(by_path[old.path].value)
        new = pad_to(decode(jax.tree.map(lambda x: to_device(in_memory(x)), new)), old.shape)
        if not isinstance(old.value, jax.core.Tracer):
            sharding = old.value.sharding
            new = put(new, sharding.with_memory_kind("device"))
            if isinstance(old.value, DiskArray):
                return zeros_like(old.value).write(new.astype(jnp.float32))
            return jax.device_put(new.astype(jnp.float32, copy=True), sharding)
        # A tracer hides its sharding, but the compiler passes it on to whatever reads it.
        new = retyped(new.astype(jnp.float32), jax.typeof(old.value).sharding.spec)
        new = jnp.where(jnp.isnan(new), to_device(old.value), new)
        return move(new, tier_of(old.value))

    return replace_masters(opt_state, seeded)


def replace_masters(opt_state: PyTree, new: Callable[[Leaf], jax.Array]) -> PyTree:
    """Returns `opt_state` with `new(master)` in place of each master."""

    def has_masters(node: Any) -> bool:
        return isinstance(node, ZeroState | MasterWeightsState)

    def replace(node: Any) -> Any:
        if not has_masters(node):
            return node
        masters, treedef = flatten(node.master)
        return node._replace(master=treedef.unflatten(map(new, masters)))

    return jax.tree.map(replace, opt_state, is_leaf=has_masters)


def _as_tree(params: PyTree, opt_state: PyTree) -> PyTree:
    """Of a module, the `nnx.Param`s and whatever else has a master."""
    if not isinstance(params, nnx.Module):
        return params
    states = _find(opt_state, (), (ZeroState, MasterWeightsState))
    paths = {leaf.path for _, state in states for leaf in flatten(state.master)[0]}
    return nnx.state(params, nnx.Any(nnx.Param, lambda path, _: path in paths))


def find_masters(opt_state: PyTree, weights: list[Leaf], name: str) -> dict[Path, Leaf]:
    """Returns every master by the path of its leaf in `weights`, which must have one."""
    states = _require(
        opt_state, (ZeroState, MasterWeightsState), "zero.optimizer or master_weights"
    )
    shapes, masters = {leaf.path: leaf.shape for leaf in weights}, {}
    for _, state in states:
        leaves = flatten(state.master)[0]
        # Of linen's variables, an optimizer often sees only this one collection.
        root = () if any(leaf.path in shapes for leaf in leaves) else ("params",)
        for leaf, expected in zip(leaves, _master_shapes(state, leaves), strict=True):
            shape = shapes.get((*root, *leaf.path))
            if shape is None or (expected is not None and shape != expected):
                raise ValueError(
                    f"The optimizer has a master of shape {expected or leaf.shape} for "
                    f"{leaf.name!r}, but `{name}` has "
                    f"{'no such leaf' if shape is None else f'shape {shape} there'}. Pass a tree "
                    "like the one that `tx.init` was given."
                )
            masters[(*root, *leaf.path)] = leaf
    return masters


def _master_shapes(state: Any, masters: list[Leaf]) -> Sequence[tuple[int, ...] | None]:
    """The masters' true shapes, or None where they are not known."""
    if not isinstance(state, ZeroState):
        return [leaf.shape for leaf in masters]
    known = known_shapes(state)
    return [known.get(("master", *leaf.path)) for leaf in masters]


def _require(tree: PyTree, kinds: tuple[type, ...], made_by: str) -> list[tuple[Path, Any]]:
    found = list(_find(tree, (), kinds))
    if not found:
        raise ValueError(
            f"This {type(tree).__name__} holds no state of {made_by}. Pass the optimizer's state, "
            "and build the optimizer as `zero.optimizer(tx)`."
        )
    return found


def _find(node: PyTree, path: Path, kinds: tuple[type, ...]) -> Iterator[tuple[Path, Any]]:
    if isinstance(node, kinds):
        yield path, node
    for key, child in children(node) or ():
        yield from _find(child, (*path, key), kinds)


def _warn_if_always_resynced(streak: Any) -> None:
    if isinstance(streak, jax.core.Tracer | jax.ShapeDtypeStruct):
        return
    if hasattr(streak, "is_ready") and not streak.is_ready():
        return
    if int(streak) >= _SUSPICIOUS_STREAK:
        warnings.warn(
            "The params keep differing from their float32 masters, so small updates are being "
            "lost. Something changes the updates or the params after zero.optimizer at every step. "
            "Move it inside: zero.optimizer(optax.chain(..., that_link)).",
            stacklevel=3,
        )
