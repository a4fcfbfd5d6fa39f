"""Tells the passes over an update which of its arrays are offloaded."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from zero_jax._core.memory import Tier, is_offloaded, tier_of, to_device
from zero_jax._core.trees import Leaf, PyTree, flatten, is_array
from zero_jax._optim.weights import Weight
from zero_jax._passes.update.context import Offloaded, UpdateContext
from zero_jax._passes.update.offload import slice_size
from zero_jax._sharding.layout import Layout, Partitioner


def update_context(
    partitioner: Partitioner,
    weights: tuple[Weight, ...],
    arrays: Sequence[Any],
    inputs: Sequence[Layout],
    outputs: Sequence[Layout],
    overwrites: Mapping[int, int],
) -> tuple[list[Any], UpdateContext]:
    """Describes a program. Of its `arrays`, it fetches those that cannot be streamed."""
    streamed = {
        i: layout
        for i, (x, layout) in enumerate(zip(arrays, inputs, strict=True))
        if partitioner.offload and is_offloaded(x) and x.shape == layout.padded_shape and x.size
    }
    arrays = [x if i in streamed else to_device(x) for i, x in enumerate(arrays)]
    in_place = {
        o: i
        for o, i in overwrites.items()
        if tier_of(arrays[i]) is outputs[o].tier and arrays[i].shape == outputs[o].padded_shape
    }
    offloaded = None
    if partitioner.offload:
        offloaded = Offloaded(streamed, outputs, in_place, slice_size(x.state for x in weights))
    types = list(map(jax.typeof, arrays))
    return arrays, UpdateContext(types, 0, partitioner.by_shape, offloaded)


def device_types(arrays: Sequence[Any]) -> list[Any]:
    return [jax.typeof(x).update(memory_space=Tier.DEVICE.value) for x in arrays]


def with_frozen_zeros(grads: PyTree, params: PyTree) -> PyTree:
    """`value_and_grad` gives an offloaded weight that it leaves out a scalar zero."""
    shapes = {x.path: x for x in flatten(params)[0] if is_offloaded(x.array)}
    leaves, treedef = flatten(grads)

    def expanded(grad: Leaf) -> Any:
        param = shapes.get(grad.path) or shapes.get(grad.path[:-1])  # Within a `Padded`.
        if param is None or not is_array(grad.value) or grad.shape:
            return grad.value
        return jnp.broadcast_to(grad.value, param.array.shape)

    return treedef.unflatten(map(expanded, leaves)) if shapes else grads
