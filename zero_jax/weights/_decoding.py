"""Decodes a quantized weight for a file, one tensor at a time."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from zero_jax._core.quantized import Quantized
from zero_jax.weights import _on_device
from zero_jax.weights._names import Arrangement


def tensors(arrangement: Arrangement) -> Iterator[np.ndarray]:
    """Yields each of a weight's tensors on the host, as the model sees it. Only codes travel."""
    weight, layer_axis = arrangement.leaf.value, arrangement.layer_axis
    axis = weight.axis % weight.ndim
    if layer_axis == axis:  # Each block then spans layers.
        layer_axis = None
    kept = [dim for dim in range(weight.ndim) if dim != layer_axis]
    names = arrangement.names if layer_axis is not None else arrangement.names[:1]

    def parts(array: Any) -> Iterator[np.ndarray]:
        leaf = dataclasses.replace(arrangement.leaf, value=array)
        groups = tuple((dim,) for dim in kept)
        return _on_device.tensors(Arrangement(leaf, names, groups, layer_axis), None)

    order = [kept.index(dim) for dim in arrangement.order if dim in kept]
    for codes, scales in zip(parts(weight.codes), parts(weight.scales), strict=True):
        layer = Quantized(codes, scales, weight.format, kept.index(axis) - len(kept), weight.length)
        with jax.set_mesh(None):
            decoded = np.asarray(layer)
        yield from decoded.transpose(order).reshape(-1, *arrangement.tensor_shape)
        del decoded
