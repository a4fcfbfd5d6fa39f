"""Float32 master weights behind low-precision params."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from zero_jax._core.mesh import on_mesh_of
from zero_jax._core.trees import (
    Leaf,
    PyTree,
    check_same_leaves,
    flatten,
    flatten_arrays,
    is_inexact,
)
from zero_jax._optim.chain_check import check_comes_last
from zero_jax._optim.checks import (
    are_alike,
    are_per_example,
    check_transform,
    differentiated,
    params_to_init,
    params_to_update,
    without_frozen,
)
from zero_jax._optim.clipping import GlobalSum, needs_master, plain_sum, widen
from zero_jax._optim.rescale_check import RescaleCheck
from zero_jax._optim.state import MasterWeightsState

_NONE = optax.MaskedNode()
# For each shape, and not for each weight. Inlined, since a call costs the partitioner time.
_traced_once = functools.partial(jax.jit, inline=True)


def master_weights(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Runs `tx` in float32 on master copies of bfloat16 and float16 params.

    `tx` sees float32 params and gradients, so its moments and hyperparameters are float32 too.
    The updates are float32, and `optax.apply_updates` turns each param into its master, rounded.
    The bare arrays of a module get updates of their own dtype, so that `param + update` does too.
    Float32 params are their own masters, and integer params are frozen.

    A param that no longer equals its rounded master was changed elsewhere, say by loading weights,
    and replaces the master. `metrics` counts the replacements. To change the updates, by hand or by
    a transformation chained after this one, would lose the masters' precision, and is refused.

    Args:
      tx: The transformation to run in float32.

    Returns:
      An optax transformation whose `update` needs `params`.

    Examples:
      >>> tx = zero_jax.master_weights(optax.sgd(1e-4))
      >>> params = jnp.ones((), jnp.bfloat16)
      >>> updates, state = tx.update(jnp.ones_like(params), tx.init(params), params)
      >>> params = optax.apply_updates(params, updates)
      >>> print(params, zero_jax.master_params(state, params))
      1 0.9999
    """
    tx, check_rescale = with_masters(tx, plain_sum), RescaleCheck("master_weights")

    def update(grads: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any) -> Any:
        check_comes_last(state, params, "master_weights")
        updates, new = tx.update(without_frozen(grads, params), state, params, **extra_args)
        return check_rescale(state, params, updates, new), new

    return optax.GradientTransformationExtraArgs(tx.init, update)


def with_masters(
    tx: optax.GradientTransformation, global_sum: GlobalSum
) -> optax.GradientTransformationExtraArgs:
    """`master_weights`, with `global_sum` counting the replaced elements."""
    tx = optax.with_extra_args_support(check_transform(tx))

    def init(params: PyTree) -> MasterWeightsState:
        params = jax.tree.map(jnp.asarray, params_to_init(params))
        master = jax.tree.map(lambda p: widen(p) if needs_master(p) else _NONE, params)
        # Widened anew: some optimizers keep the params, and one buffer cannot be donated twice.
        inner = tx.init(jax.tree.map(lambda p: widen(p) if is_inexact(p) else _NONE, params))
        return MasterWeightsState(
            inner, master, *on_mesh_of(params, (jnp.float32(0), jnp.int32(0)))
        )

    def update(
        grads: PyTree, state: MasterWeightsState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, MasterWeightsState]:
        params = params_to_update(grads, params)
        leaves = flatten(params)[0]
        _check_dtypes(leaves)
        check_masters(state.master, params)
        visible, treedef = flatten_arrays(jax.tree.map(jnp.asarray, params))
        kept = treedef.flatten_up_to(state.master)
        synced = [_sync(p, m) for p, m in zip(visible, kept, strict=True)]
        masters = [x.master for x in synced]
        wide_grads = jax.tree.map(
            lambda p, g: _as(g, _master_dtype(p)) if is_inexact(p) else _NONE,
            differentiated(grads, treedef.unflatten(visible)),
            grads,
        )
        steps, inner = tx.update(wide_grads, state.inner, treedef.unflatten(masters), **extra_args)
        if not are_alike(grads, params) and are_per_example(grads, params):
            _check_examples_are_combined(steps, treedef.unflatten(masters))
        # Libraries of such modules add an update with a bare `+`, which takes the wider dtype.
        narrow = [leaf.is_attribute for leaf in leaves]
        steps = treedef.flatten_up_to(steps)
        moves = [_move(*x) for x in zip(visible, synced, steps, narrow, strict=True)]
        stale = [x.is_stale for x in synced if x.is_stale is not None]
        resynced = global_sum(stale) if any(map(needs_master, visible)) else jnp.float32(0)
        return treedef.unflatten(update for update, _ in moves), MasterWeightsState(
            inner=inner,
            master=treedef.unflatten(master for _, master in moves),
            resynced=resynced,
            resync_streak=jnp.where(resynced > 0, optax.safe_increment(state.resync_streak), 0),
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _master_dtype(param: jax.Array) -> Any:
    return jnp.float32 if needs_master(param) else param.dtype


def current_master(param: jax.Array, master: Any) -> Any:
    """The weight that the optimizer works on. The param wins where the two disagree."""
    if not needs_master(param):
        return param if is_inexact(param) else _NONE
    return _resynced(param, master).master


def check_masters(master: PyTree, params: PyTree) -> None:
    """Raises unless `master` was made for a tree with the shapes and dtypes of `params`."""
    low = jax.tree.map(lambda p: p if needs_master(p) else _NONE, params)
    if are_alike(master, low):
        return None
    have = {leaf.path for leaf in flatten(master)[0]}
    leaves = flatten(params)[0]
    expected = {leaf.path for leaf in leaves if needs_master(leaf.value)}
    fix = "Call `tx.init` on the params that you train, after any cast."
    if have == expected:
        return check_same_leaves(master, "the master weights", low, "the params", fix)
    odd: Leaf | None = next((x for x in leaves if (x.path in have) != (x.path in expected)), None)
    if odd is None:
        return check_same_leaves(master, "the master weights", params, "the params", fix)
    raise ValueError(
        f"The param {odd.name!r} is {jnp.result_type(odd.value)}, but the optimizer state has "
        f"{'a' if odd.path in have else 'no'} master weight for it. {fix}"
    )


def _check_dtypes(params: list[Leaf]) -> None:
    """JAX adds nothing wider to an 8-bit float, and an 8-bit update can miss its target."""
    for leaf in params:
        if needs_master(leaf.value) and leaf.value.dtype.itemsize < 2:
            raise TypeError(
                f"The param {leaf.name!r} is {leaf.value.dtype}, to which no float32 update can "
                "be added. Store it in bfloat16 and let the layer cast it, or freeze it with "
                "`optax.partition` outside this optimizer."
            )


def _check_examples_are_combined(steps: PyTree, masters: PyTree) -> None:
    fix = "Pass gradients without the leading dimension, or a transform that sums over it."
    check_same_leaves(steps, "the updates", masters, "the params", fix)


class _Synced(NamedTuple):
    """A param in float32, the weight that the optimizer works on, and where the param has won."""

    wide: Any
    master: Any
    is_stale: Any


def _sync(param: jax.Array, master: Any) -> _Synced:
    if needs_master(param):
        return _resynced(param, master)
    if is_inexact(param):
        return _Synced(param, param, _nowhere(param))
    return _Synced(param, _NONE, None)


@_traced_once
def _resynced(param: jax.Array, master: jax.Array) -> _Synced:
    wide = widen(param)
    is_stale = _round(master, param.dtype) != wide
    return _Synced(wide, lax.select(is_stale, wide, master), is_stale)


@_traced_once
def _nowhere(param: jax.Array) -> jax.Array:
    return jnp.zeros_like(param, bool)


def _move(param: jax.Array, synced: _Synced, step: Any, narrow: bool) -> tuple[jax.Array, Any]:
    """Returns the update that takes a param to its new, rounded master, and that master."""
    if synced.master is _NONE:
        return jnp.zeros_like(param), _NONE
    if not needs_master(param):
        return _as(step, param.dtype), _NONE
    if narrow:
        return _narrow_move(param.dtype, synced.wide, synced.master, _as(step, jnp.float32))
    master = _stepped(param.dtype, synced.wide, synced.master, _as(step, jnp.float32))
    return _distance(param.dtype, synced.wide, master), master


@functools.partial(_traced_once, static_argnums=0)
def _distance(dtype: Any, param: jax.Array, master: jax.Array) -> jax.Array:
    """A call of its own, so that `read_new_state` can hand it the master as that is stored."""
    return _round(master, dtype) - param


@functools.partial(_traced_once, static_argnums=0)
def _stepped(dtype: Any, param: jax.Array, master: jax.Array, step: jax.Array) -> jax.Array:
    master = master + step
    target = _round(master, dtype)
    # A weight that lands very near zero can miss by a float32 rounding error. The master follows
    # it, so that the next step does not mistake the difference for a change made elsewhere.
    landed = _round(param + (target - param), dtype)
    return lax.select(landed == target, master, landed)


@functools.partial(_traced_once, static_argnums=0)
def _narrow_move(
    dtype: Any, param: jax.Array, master: jax.Array, step: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Rounding leaves the update exact, unless the weight halves, doubles or changes its sign."""
    master = master + step
    target = _round(master, dtype)
    update = _round(target - param, dtype)
    landed = _round(param + update, dtype)
    return update.astype(dtype), lax.select(landed == target, master, landed)


def _round(x: jax.Array, dtype: Any) -> jax.Array:
    """Rounds float32 to the values of `dtype`. XLA may drop a pair of casts as excess precision."""
    info = jnp.finfo(dtype)
    rounded = lax.reduce_precision(x, info.nexp, info.nmant)
    if info.nexp == 8:
        return rounded
    tiniest = float(info.smallest_subnormal)  # `reduce_precision` would flush these to zero.
    return jnp.where(jnp.abs(x) < float(info.tiny), jnp.round(x / tiniest) * tiniest, rounded)


def _as(x: Any, dtype: Any) -> jax.Array:
    """Casts, but keeps the very same object if it can, so that a known norm is recognized."""
    return x if getattr(x, "dtype", None) == dtype else jnp.asarray(x).astype(dtype)
