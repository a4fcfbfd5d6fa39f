"""Skips a step whose gradient has no finite norm, and removes the loss scale."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from zero_jax._core.mesh import on_mesh_of
from zero_jax._core.trees import PyTree, flatten_arrays, is_inexact
from zero_jax._optim import loss_scaling
from zero_jax._optim.checks import check_transform
from zero_jax._optim.clipping import (
    Measured,
    global_norm,
    inexact_leaves,
    multiply,
    with_known_norm,
)
from zero_jax._optim.discards import Discards, discards_of
from zero_jax._optim.scale_check import ScaleCheck
from zero_jax._optim.state import SkipNonfiniteState


def skip_nonfinite(
    tx: optax.GradientTransformation,
    *,
    loss_scale: float | str | loss_scaling.DynamicLossScale | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Leaves the weights and the state of `tx` as they are when the gradient norm is not finite.

    The test is on the float32 norm and not on each element, because finite gradients of 1e20
    already make Adam's second moment infinite. All devices see one norm, so all skip together.

    Args:
      tx: The transformation to guard.
      loss_scale: A number, `"dynamic"` or a `DynamicLossScale`. Multiply the loss by
        `metrics(opt_state).loss_scale`, and `tx` gets the gradients divided by it, in float32.

    Returns:
      An optax transformation. `metrics` reads the norm and the number of skips from its state.

    Examples:
      >>> tx = zero_jax.skip_nonfinite(optax.sgd(0.1))
      >>> updates, state = tx.update(jnp.array([1.0, jnp.nan]), tx.init(jnp.zeros(2)))
      >>> print(updates, zero_jax.metrics(state).skipped)
      [-0. -0.] 1
    """
    rule = loss_scaling.resolve(loss_scale)
    tx, check_scale = guard(tx, rule, plain_norm), ScaleCheck(rule, "skip_nonfinite")

    def update(grads: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any) -> Any:
        state, grads = check_scale(state, grads, params)
        return tx.update(grads, state, params, **extra_args)

    return optax.GradientTransformationExtraArgs(tx.init, update)


def guard(
    tx: optax.GradientTransformation,
    rule: loss_scaling.LossScale,
    norm_of: Callable[[PyTree, Discards], jax.Array],
) -> optax.GradientTransformationExtraArgs:
    """`skip_nonfinite`, with `norm_of` measuring the gradients."""
    tx = optax.with_extra_args_support(check_transform(tx))

    def init(params: PyTree) -> SkipNonfiniteState:
        counters = jnp.float32(0), jnp.int32(0), loss_scaling.start(rule)
        return SkipNonfiniteState(tx.init(params), *on_mesh_of(params, counters))

    def update(
        grads: PyTree, state: SkipNonfiniteState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, SkipNonfiniteState]:
        discards = discards_of(
            lambda g: tx.update(g, state.inner, params, **extra_args), grads, state.inner
        )
        if state.loss_scale is not None:  # A NaN may be all that shows an overflow.
            discards = Discards(discards.whole)
        scaled, norm = inexact_leaves(grads), norm_of(grads, discards)
        unscale: Any = 1.0
        if state.loss_scale is not None:
            unscale = 1 / state.loss_scale._current
            norm *= unscale
            grads = jax.tree.map(lambda g: multiply(g, unscale) if is_inexact(g) else g, grads)
        clean = jnp.isfinite(norm)
        informed = with_known_norm(
            state.inner, Measured(inexact_leaves(grads), norm, scaled, unscale)
        )
        updates, inner = tx.update(grads, informed, params, **extra_args)
        kept = state.inner
        if not _can_stand_for(kept, inner):
            # A state that takes its form in the first step must take it in a skipped one too.
            kept = tx.update(optax.tree.zeros_like(grads), kept, params, **extra_args)[1]
            kept = _keeping_what_fits(state.inner, kept)

        updates = jax.tree.map(lambda u: _only_if(clean, u) if is_inexact(u) else u, updates)
        return updates, SkipNonfiniteState(
            inner=jax.tree.map(lambda new, old: _choose(clean, new, old), inner, kept),
            grad_norm=norm,
            skipped=jnp.where(clean, state.skipped, optax.safe_increment(state.skipped)),
            loss_scale=loss_scaling.advance(rule, state.loss_scale, clean),
        )

    return optax.GradientTransformationExtraArgs(init, update)


def plain_norm(grads: PyTree, discards: Discards) -> jax.Array:
    return global_norm(discards.applied(grads))


@jax.jit(inline=True)  # Traced for each shape. A call would cost the partitioner time.
def _only_if(clean: jax.Array, update: jax.Array) -> jax.Array:
    """Adding -0.0 leaves every weight bit for bit as it was; 0.0 would turn -0.0 into 0.0."""
    return lax.select(clean, update, lax.full_like(update, -0.0))


def _can_stand_for(old: PyTree, new: PyTree) -> bool:
    (before, old_def), (after, new_def) = flatten_arrays(old), flatten_arrays(new)
    pairs = zip(before, after, strict=True)
    return old_def == new_def and all(jnp.shape(x) in ((), jnp.shape(y)) for x, y in pairs)


def _keeping_what_fits(old: PyTree, new: PyTree) -> PyTree:
    """Returns `new`, with the leaves of `old` wherever that has the same path and shape."""
    before = {(path, jnp.shape(x)): x for path, x in jax.tree.leaves_with_path(old)}
    return jax.tree.map_with_path(lambda path, x: before.get((path, jnp.shape(x)), x), new)


def _choose(clean: jax.Array, new: Any, old: Any) -> jax.Array:
    """The result has the dtype that the transformation gave it, as it would have with no guard."""
    new, old = jnp.asarray(new), jnp.asarray(old)
    if new.dtype != old.dtype and not jax.typeof(new).weak_type:
        old = old.astype(new.dtype)
    if jax.typeof(new) != jax.typeof(old):
        return jnp.where(clean, new, old)
    return lax.select(clean, new, old)  # Not in a `jit` of its own, so `read_new_state` finds it.
