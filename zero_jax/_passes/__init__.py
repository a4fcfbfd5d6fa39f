"""The passes that turn one device's program into ZeRO's, in the order in which they run.

A pass is a function `(jaxpr, context) -> jaxpr`. The passes of one list share a type of context.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, check_jaxpr

from zero_jax._passes.activations.fit import fit_activations
from zero_jax._passes.activations.relay import read_relayed
from zero_jax._passes.activations.ulysses import split_attention_by_heads
from zero_jax._passes.experts.within_devices import route_within_devices
from zero_jax._passes.gather.at_use import gather_at_use
from zero_jax._passes.kernels.on_rows import kernels_on_rows
from zero_jax._passes.offload.pacing import pace_stores, prefetch_weights
from zero_jax._passes.offload.prefetch_activations import prefetch_activations
from zero_jax._passes.offload.store_gradients import store_gradients
from zero_jax._passes.overlap.delay_reduce import (
    bucket_gathers,
    bucket_reductions,
    order_implicit_reductions,
)
from zero_jax._passes.overlap.inline import drop_repeated_constraints, inline_calls
from zero_jax._passes.overlap.scan_prefetch import prefetch_gathers
from zero_jax._passes.regions.merge import merge_shard_maps
from zero_jax._passes.update.in_place import read_new_state
from zero_jax._passes.update.offload import stream_offloaded_state
from zero_jax._passes.update.scalars import isolate_scalars
from zero_jax._passes.update.shard_matmuls import shard_matmuls

Context = TypeVar("Context")

# On the user's function, before it is differentiated.
EXPERTS = (route_within_devices,)
ACTIVATIONS = (split_attention_by_heads, fit_activations)
MODEL = (kernels_on_rows, gather_at_use)
# On the forward and backward passes together, when the order of all uses of weights is known.
# They drop custom derivatives, and never change a value.
LOSSES = (read_relayed,)
ACTIVATION_OFFLOAD = (prefetch_activations,)
GRADIENT_OFFLOAD = (store_gradients,)
WEIGHT_OFFLOAD = (prefetch_weights,)
OVERLAP = (
    inline_calls,
    drop_repeated_constraints,
    prefetch_gathers,
    bucket_reductions,
    order_implicit_reductions,
)
AFTER_OVERLAP = (pace_stores,)
# Last, since no other pass looks into a `shard_map`.
REGIONS = (merge_shard_maps,)
# On the optimizer's update, traced as if all of its state were on the device.
UPDATE = (read_new_state, shard_matmuls, stream_offloaded_state)
# On what makes a new state.
INIT = (shard_matmuls, stream_offloaded_state)
# On an update that streams nothing.
UPDATE_FUSION = (isolate_scalars,)
# On such an update, whose gathers only return the new params.
UPDATE_OVERLAP = (inline_calls, drop_repeated_constraints, bucket_gathers)


def run(
    passes: Sequence[Callable[[ClosedJaxpr, Context], ClosedJaxpr]],
    program: ClosedJaxpr,
    context: Context,
) -> ClosedJaxpr:
    """Runs passes in turn. Under `jax.enable_checks`, it type-checks the result of each."""
    config: Any = jax.config
    for rewrite in passes:
        program = rewrite(program, context)
        if config.jax_enable_checks:
            check_jaxpr(program.jaxpr)
    return program
