"""The options that `zero.value_and_grad` has from JAX: `argnums`, `holomorphic` and `allow_int`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from zero_jax._core.disk_array import DiskArray
from zero_jax._core.trees import Graphs, Leaf, is_inexact


def check_not_in_files(arrays: Sequence[Any]) -> None:
    if any(isinstance(x, DiskArray) for x in arrays):
        raise TypeError(
            'With offload="disk" the gradients are in files too, and only `zero.step` '
            "can take them. Use `step = zero.step(loss_fn, tx)`."
        )


def with_float0(grads: Sequence[Any], weights: Sequence[Leaf]) -> list[Any]:
    """Gives integers, booleans and keys the gradient that JAX gives them."""
    return [
        gradient if is_inexact(x.value) or x.encoding else np.zeros(x.shape, jax.dtypes.float0)
        for gradient, x in zip(grads, weights, strict=True)
    ]


def through_apply(applied: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """JAX's own `value_and_grad` of what `zero.apply` made, or that of nnx given its objects."""

    @functools.wraps(applied)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        graphs = Graphs((args, kwargs))
        check_not_in_files(jax.tree.leaves(graphs.pure))
        transform: Any = nnx.value_and_grad if graphs.objects else jax.value_and_grad
        # nnx would want each keyword to be a named parameter.
        return transform(lambda *args: applied(*args, **kwargs), **options)(*args)

    return differentiated
