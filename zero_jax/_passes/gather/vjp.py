"""The derivative rules of a read: the value is gathered, and the gradient goes to the handle."""

import dataclasses
import enum
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from zero_jax._core.padding import pad_to
from zero_jax._passes.gather.lazy import Storage
from zero_jax._sharding.collectives import (
    SUMMED,
    copies_shape,
    copies_spec,
    gather,
    gather_fast,
    reduce_copies,
    rounding_seeds,
    secondary_spec,
)


class Form(enum.Enum):
    """The form in which a consumer wants a weight."""

    COPIES = enum.auto()  # One copy a device. Their gradients are summed here.
    WHOLE = enum.auto()  # Gathered. The compiler sums the gradient.
    SHARDS = enum.auto()  # As stored. The compiler does whatever the consumer needs.


def handle_spec(storage: Storage) -> PartitionSpec:
    return copies_spec(storage.layout) if storage.partial else storage.layout.spec


@jax.custom_jvp
def primal_only(x: jax.Array) -> jax.Array:
    """Stops the innermost derivative, which goes through a handle, and lets outer ones pass."""
    return x


@functools.partial(primal_only.defjvp, symbolic_zeros=True)
def _primal_only_jvp(primals: tuple[jax.Array], _: Any) -> tuple[jax.Array, Any]:
    return primals[0], jax.custom_derivatives.zero_from_primal(primals[0], symbolic_zeros=True)


def read(
    storage: Storage,
    form: Form,
    dtype: np.dtype,
    reduce_dtype: np.dtype,
    value: jax.Array,
    handle: jax.Array | None,
    secondary: Any,
) -> jax.Array:
    """Returns `value` in `form` and `dtype`. Its gradient is summed into that of `handle`.

    Given the value's `secondary` shards, it gathers those instead.
    """
    if handle is None:
        storage, handle = dataclasses.replace(storage, partial=False), value
    layout, link, axes, grad_dtype = storage.layout, storage.link, storage.layout.axes, handle.dtype
    copies = form is Form.COPIES
    sums = copies and not storage.partial

    @jax.custom_vjp
    def read_once(value: jax.Array, handle: jax.Array, secondary: Any) -> jax.Array:
        if secondary is not None:
            value = gather_fast(secondary, layout, value.dtype, copies=copies, link=link)
        elif form is not Form.SHARDS:
            value = gather(value, storage.value_layout, copies=copies, link=link)
        return value.astype(dtype)

    def forward(value: jax.Array, handle: jax.Array, secondary: Any) -> tuple[jax.Array, Any]:
        seeds = seeds_for(storage, value, secondary) if sums else None
        # Staying one call lets a checkpoint policy see it, and gives higher derivatives a path.
        return read(storage, form, dtype, reduce_dtype, value, None, secondary), seeds

    def backward(seeds: Any, gradient: jax.Array) -> tuple[None, jax.Array, None]:
        with axes.auto_mode():
            if sums:
                real = jnp.issubdtype(gradient.dtype, jnp.floating)
                sum_dtype = reduce_dtype if real else grad_dtype
                gradient = reduce_copies(gradient, layout, sum_dtype, link, seeds)
            elif not copies and storage.partial:
                first = lax.broadcasted_iota(jnp.int32, copies_shape(layout), 0) == 0
                gradient = jnp.where(first, gradient[None], 0)
            elif form is Form.WHOLE:
                with jax.named_scope(SUMMED):
                    gradient = axes.constrain(gradient.astype(grad_dtype), layout.spec)
            return None, axes.constrain(gradient.astype(grad_dtype), handle_spec(storage)), None

    read_once.defvjp(forward, backward)
    return read_once(value, handle, secondary)


def seeds_for(storage: Storage, value: jax.Array, secondary: Any = None) -> jax.Array | None:
    """What `reduce_copies` needs to round a weight's gradient, if it does."""
    layout, axes = storage.layout, storage.layout.axes
    if not storage.link.grad_format(layout):
        return None
    if secondary is not None:  # The backward pass keeps these, and not the value.
        return rounding_seeds(jax.tree.leaves(secondary)[0], secondary_spec(axes), axes)
    return rounding_seeds(pad_to(value, layout.padded_shape), layout.spec, axes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def spread(storage: Storage, handle: jax.Array, seeds: jax.Array | None) -> jax.Array:
    """Turns a handle into copies, whose gradients are summed when they flow back through it."""
    layout = storage.layout
    return layout.axes.constrain(jnp.zeros(copies_shape(layout), handle.dtype), copies_spec(layout))


def _spread_backward(storage: Storage, seeds: Any, copies: jax.Array) -> tuple[jax.Array, None]:
    with storage.layout.axes.auto_mode():
        return reduce_copies(copies, storage.layout, copies.dtype, storage.link, seeds), None


spread.defvjp(lambda *args: (spread(*args), args[2]), _spread_backward)
