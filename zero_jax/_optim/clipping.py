"""The global norm, and clipping by it."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from zero_jax._core.mesh import on_mesh_of
from zero_jax._core.trees import PyTree, is_inexact
from zero_jax._optim.state import ClipByGlobalNormState

# Sums all elements of one array for each floating-point leaf of the params, in float32.
GlobalSum = Callable[[Sequence[jax.Array]], jax.Array]


def plain_sum(arrays: Sequence[jax.Array]) -> jax.Array:
    """A `GlobalSum` that needs no mesh. The compiler sums sharded arrays from their shards."""
    return sum((jnp.sum(x, dtype=jnp.float32) for x in arrays), jnp.zeros((), jnp.float32))


def needs_master(param: Any) -> bool:
    return is_inexact(param) and param.dtype.itemsize < 4


def widen(x: jax.Array) -> jax.Array:
    """Casts to float32 what is narrower, and returns the very same object otherwise."""
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


def inexact_leaves(tree: PyTree) -> list[jax.Array]:
    return [x for x in jax.tree.leaves(tree) if is_inexact(x)]


def global_norm(grads: PyTree, global_sum: GlobalSum = plain_sum) -> jax.Array:
    return jnp.sqrt(
        global_sum(
            [
                jnp.square(jnp.abs(x) if jnp.iscomplexobj(x) else widen(x))
                for x in inexact_leaves(grads)
            ]
        )
    )


class Measured(NamedTuple):
    """Gradients whose norm is known, each being one of `scaled` times `unscale`."""

    grads: list[jax.Array]
    norm: jax.Array
    scaled: list[jax.Array]
    unscale: jax.Array | float


def with_known_norm(state: PyTree, measured: Measured) -> PyTree:
    """Passes a norm to the clips within, which use it if they get those very gradients.

    The compiler does not merge the all-reduces of two equal norms, and an extra argument would
    reach every transformation in between, which need not accept it.
    """

    def is_clip(x: Any) -> bool:
        return isinstance(x, ClipByGlobalNormState)

    def inform(x: Any) -> Any:
        if is_clip(x):
            x = x._replace()
            x._measured = measured
        return x

    return jax.tree.map(inform, state, is_leaf=is_clip)


def _measure(grads: PyTree, known: Measured | None) -> Measured:
    leaves = inexact_leaves(grads)
    if known and len(known.grads) == len(leaves) and all(map(operator.is_, known.grads, leaves)):
        return known
    return Measured(leaves, global_norm(leaves), leaves, 1.0)


def clip_by_global_norm(max_norm: float | jax.Array) -> optax.GradientTransformation:
    """Scales gradients down so that their global L2 norm is at most `max_norm`.

    Unlike `optax.clip_by_global_norm`, this sums in float32 whatever the gradients' dtype, and
    keeps the norm for `metrics`. As the first transformation inside `zero.optimizer` or
    `skip_nonfinite` it reuses their norm, and removes the loss scale in the same multiplication.

    Args:
      max_norm: The largest norm to let through.

    Returns:
      An optax transformation. Each gradient keeps its dtype.

    Examples:
      >>> tx = zero_jax.clip_by_global_norm(1.0)
      >>> grads = jnp.array([3.0, 4.0])
      >>> clipped, state = tx.update(grads, tx.init(grads))
      >>> print(clipped, zero_jax.metrics(state).grad_norm)
      [0.6 0.8] 5.0
    """
    if not isinstance(max_norm, jax.core.Tracer) and not _is_positive(max_norm):
        raise ValueError(
            f"max_norm must be a positive number, got {max_norm!r}. To turn clipping off, leave "
            "it out."
        )

    def init(params: PyTree) -> ClipByGlobalNormState:
        return ClipByGlobalNormState(on_mesh_of(params, jnp.float32(0)))

    def update(
        grads: PyTree, state: ClipByGlobalNormState, params: PyTree = None
    ) -> tuple[PyTree, ClipByGlobalNormState]:
        measured = _measure(grads, state._measured)
        limit = jnp.asarray(max_norm, jnp.float32)
        factor = jnp.where(measured.norm <= limit, 1.0, limit / measured.norm) * measured.unscale
        scaled = iter(measured.scaled)

        def clip(grad: Any) -> Any:
            return multiply(next(scaled), factor).astype(grad.dtype) if is_inexact(grad) else grad

        return jax.tree.map(clip, grads), ClipByGlobalNormState(measured.norm)

    return optax.GradientTransformation(init, update)


def multiply(x: jax.Array, factor: jax.Array) -> jax.Array:
    """Multiplies in at least float32."""
    wide = widen(x)
    return wide * factor.astype(wide.dtype)


def _is_positive(number: Any) -> bool:
    try:
        return not math.isnan(number) and number > 0
    except TypeError:
        return False
