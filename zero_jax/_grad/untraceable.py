"""Stages a function whose Python reads its arrays' values, as eager `jax.grad` allows.

It runs once, operation by operation. What is staged is its results and their derivative there.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from zero_jax._core.trees import is_inexact


def linearized(
    fn: Callable[..., list[Any]], values: Sequence[Any], n_weights: int
) -> Callable[..., list[Any]]:
    """What `fn` is at `values`, to first order in the first `n_weights` of them."""
    varying = [i for i in range(n_weights) if is_inexact(values[i])]

    def of_weights(*weights: Any) -> list[Any]:
        given = dict(zip(varying, weights, strict=True))
        return fn(*(given.get(i, x) for i, x in enumerate(values)))

    results, derivative = jax.linearize(of_weights, *(values[i] for i in varying))

    def staged(*arrays: jax.Array) -> list[Any]:
        changes = derivative(*(arrays[i] - jax.lax.stop_gradient(arrays[i]) for i in varying))
        pairs = zip(results, changes, strict=True)
        return [x + _only_tangent(change) if is_inexact(x) else x for x, change in pairs]

    return staged


@jax.custom_jvp
def _only_tangent(x: jax.Array) -> jax.Array:
    """Zero, even where an infinite derivative has made NaN of `x`."""
    return jnp.zeros_like(x)


_only_tangent.defjvps(lambda tangent, *_: tangent)
