"""Runs a function under a budget, and reads what was done to meet it."""

import dataclasses

import jax

from zero_jax._grad.budget import DeviceMemory
from zero_jax._jaxpr.subjaxprs import notes_in
from zero_jax._passes.activations.summary import Activations

# "auto" on a device with no room, which gets the least memory that can be reached.
LEAST = DeviceMemory(1)


def summary_of(traced):
    return max(
        notes_in(getattr(traced, "traced", traced).jaxpr, Activations), key=lambda x: x.as_written
    )


def trace(zero, loss, params, batch, **options):
    args = zero.shard(params), zero.shard_batch(batch)
    return jax.jit(zero.value_and_grad(loss, **options)).trace(*args), args


def fitted(zero, loss, params, batch, **options):
    """Returns the loss and the gradients, and the summary."""
    traced, args = trace(zero, loss, params, batch, **options)
    return traced.lower().compile()(*args), summary_of(traced)


def with_share(zero, share, loss, params, batch):
    """With that share of the memory that the function takes as written, or the least it can."""

    def summary(budget):
        return summary_of(
            trace(dataclasses.replace(zero, activation_memory=budget), loss, params, batch)[0]
        )

    least = summary(LEAST)
    budget = max(int(share * least.as_written), int(1.1 * least.estimate))
    return dataclasses.replace(zero, activation_memory=budget)
