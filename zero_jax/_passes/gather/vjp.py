"""The derivative rules of a read: the value is gathered, and the gradient goes to the sink."""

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
    gather,
    gather_fast,
    per_device_shape,
    per_device_spec,
    reduce,
    reduce_implicitly,
    rounding_seeds,
    secondary_spec,
)


class GatherMode(enum.Enum):
    """How a consumer wants a weight gathered."""

    PER_DEVICE = enum.auto()  # One copy a device. Their gradients are reduced here.
    REPLICATED = enum.auto()  # Gathered. The compiler reduces the gradient.
    SHARDED = enum.auto()  # As stored. The compiler does whatever the consumer needs.


def sink_spec(storage: Storage) -> PartitionSpec:
    return per_device_spec(storage.layout) if storage.unreduced else storage.layout.spec


@jax.custom_jvp
def primal_only(x: jax.Array) -> jax.Array:
    """Stops the innermost derivative, which goes through a sink, and lets outer ones pass."""
    return x


@functools.partial(primal_only.defjvp, symbolic_zeros=True)
def _primal_only_jvp(primals: tuple[jax.Array], _: Any) -> tuple[jax.Array, Any]:
    return primals[0], jax.custom_derivatives.zero_from_primal(primals[0], symbolic_zeros=True)


def read(
    storage: Storage,
    mode: GatherMode,
    dtype: np.dtype,
    reduce_dtype: np.dtype,
    value: jax.Array,
    sink: jax.Array | None,
    secondary: Any,
) -> jax.Array:
    """Returns `value` in `mode` and `dtype`. Its gradient is reduced into that of `sink`.

    Given the value's `secondary` shards, it gathers those instead.
    """
    if sink is None:
        storage, sink = dataclasses.replace(storage, unreduced=False), value
    layout, comm, axes, grad_dtype = storage.layout, storage.comm, storage.layout.axes, sink.dtype
    per_device = mode is GatherMode.PER_DEVICE
    reduces = per_device and not storage.unreduced

    @jax.custom_vjp
    def read_once(value: jax.Array, sink: jax.Array, secondary: Any) -> jax.Array:
        if secondary is not None:
            value = gather_fast(secondary, layout, value.dtype, per_device=per_device, comm=comm)
        elif mode is not GatherMode.SHARDED:
            value = gather(value, storage.value_layout, per_device=per_device, comm=comm)
        return value.astype(dtype)

    def forward(value: jax.Array, sink: jax.Array, secondary: Any) -> tuple[jax.Array, Any]:
        seeds = seeds_for(storage, value, secondary) if reduces else None
        # Staying one call lets a checkpoint policy see it, and gives higher derivatives a path.
        return read(storage, mode, dtype, reduce_dtype, value, None, secondary), seeds

    def backward(seeds: Any, gradient: jax.Array) -> tuple[None, jax.Array, None]:
        with axes.auto_mode():
            if reduces:
                real = jnp.issubdtype(gradient.dtype, jnp.floating)
                sum_dtype = reduce_dtype if real else grad_dtype
                gradient = reduce(gradient, layout, sum_dtype, comm, seeds)
            elif not per_device and storage.unreduced:
                first = lax.broadcasted_iota(jnp.int32, per_device_shape(layout), 0) == 0
                gradient = jnp.where(first, gradient[None], 0)
            elif mode is GatherMode.REPLICATED:
                return None, reduce_implicitly(gradient.astype(grad_dtype), layout), None
            return None, axes.constrain(gradient.astype(grad_dtype), sink_spec(storage)), None

    read_once.defvjp(forward, backward)
    return read_once(value, sink, secondary)


def seeds_for(storage: Storage, value: jax.Array, secondary: Any = None) -> jax.Array | None:
    """What `reduce` needs to round a weight's gradient, if it does."""
    layout, axes = storage.layout, storage.layout.axes
    if not storage.comm.grad_format(layout):
        return None
    if secondary is not None:  # The backward pass keeps these, and not the value.
        return rounding_seeds(jax.tree.leaves(secondary)[0], secondary_spec(axes), axes)
    return rounding_seeds(pad_to(value, layout.padded_shape), layout.spec, axes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def unreduced_sink(storage: Storage, sink: jax.Array, seeds: jax.Array | None) -> jax.Array:
    """Makes a per-device sink, whose gradient is reduced as it flows back into `sink`."""
    layout = storage.layout
    return layout.axes.constrain(
        jnp.zeros(per_device_shape(layout), sink.dtype), per_device_spec(layout)
    )


def _unreduced_sink_backward(
    storage: Storage, seeds: Any, per_device: jax.Array
) -> tuple[jax.Array, None]:
    with storage.layout.axes.auto_mode():
        return reduce(per_device, storage.layout, per_device.dtype, storage.comm, seeds), None


unreduced_sink.defvjp(lambda *args: (unreduced_sink(*args), args[2]), _unreduced_sink_backward)
