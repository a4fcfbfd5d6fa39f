"""Traces a call on a mesh, and tells its weights from its batch."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from zero_jax._core.padding import Shape
from zero_jax._core.trees import Leaf
from zero_jax._grad.frozen import with_frozen_weights
from zero_jax._grad.tracing import Call, Traced, type_of
from zero_jax._passes.gather.batch import BatchDims, seed_batch_dims
from zero_jax._sharding.layout import Layout, Partitioner


def trace(
    partitioner: Partitioner,
    fn: Callable[..., Any],
    call: Call,
    shapes: Mapping[int, Shape] | None = None,
) -> Traced:
    """Traces `fn`, with `shapes` in place of the shapes of some inputs."""
    types = [_weight_type(leaf, partitioner.state(leaf)) for leaf in call.weights.leaves]
    for i, leaf in enumerate(call.leaves[len(types) :], len(types)):
        types.append(type_of(leaf, (shapes or {}).get(i)))
    return with_frozen_weights(partitioner, call.trace(fn, partitioner.axes, types))


def _weight_type(leaf: Leaf, layout: Layout) -> jax.ShapeDtypeStruct:
    """A model sees its weights without ZeRO's sharding."""
    own, mesh = type_of(leaf), layout.axes.mesh
    if not layout.axes.explicit:
        return own
    spec = layout.axes.type_spec(layout.replicated().spec)
    return own.update(sharding=jax.NamedSharding(mesh.abstract_mesh, spec))


def batch_dims_of_inputs(traced: Traced, splits: int) -> list[BatchDims]:
    """Seeds the batch dimensions of the jaxpr's inputs. The batch may be in a closure, too."""
    n_consts, n_weights = len(traced.consts), len(traced.call.weights.leaves)
    scalar = jax.ShapeDtypeStruct((), np.int32)
    types = [
        scalar if i in traced.frozen else t for i, t in enumerate(traced.program.jaxpr.in_avals)
    ]
    remaining = iter(types[n_consts + n_weights :])
    # An nnx Variable is state, not data.
    data = [
        [t if leaf.box is None else scalar for leaf, t in zip(part.leaves, remaining, strict=False)]
        for part in traced.call.arguments
    ]
    *arguments, closure = seed_batch_dims([*data, types[:n_consts]], splits)
    return [*closure, *[{}] * n_weights, *(dims for argument in arguments for dims in argument)]
