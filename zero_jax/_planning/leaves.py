"""How each array that a step takes lies on the mesh, and why any is replicated."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from zero_jax._core.disk_array import DiskArray
from zero_jax._core.mesh import as_names
from zero_jax._core.trees import ArraysOf, Graphs, Leaf, PyTree, Role, is_inexact
from zero_jax._sharding.layout import Partitioner


@dataclasses.dataclass(frozen=True)
class LeafReport:
    """One array among a step's arguments.

    Attributes:
      name: Its path, from the argument's name on.
      role: "param", "optimizer" or "other".
      shape: Its shape as it is stored, with any padding.
      dtype: The name of its dtype.
      spec: The mesh axes that divide each dimension.
      bytes: Its size on each device.
      offloaded: Whether those bytes are in host memory, or on disk.
      why_whole: Why ZeRO's axes do not divide it, or None if they do.
    """

    name: str
    role: str
    shape: tuple[int, ...]
    dtype: str
    spec: tuple[tuple[str, ...], ...]
    bytes: int
    offloaded: bool
    why_whole: str | None


def may_be_params(tree: PyTree) -> bool:
    return any(is_inexact(x.value) and x.shape for x in ArraysOf(Graphs(tree).pure).leaves)


def describe(
    partitioner: Partitioner, name: str, tree: PyTree, first: bool
) -> Iterator[LeafReport]:
    """Describes one argument. Bare arrays are taken for params only in the `first`."""
    for leaf in ArraysOf(Graphs(tree).pure).leaves:
        array: Any = leaf.array
        sharding = getattr(array, "sharding", None)
        placed = isinstance(sharding, jax.NamedSharding)
        spec = tuple(map(as_names, array.sharding.spec)) if placed else ()
        shard = array.sharding.shard_shape(array.shape) if placed else np.shape(array)
        role = "optimizer" if leaf.role is Role.OPTIMIZER else "other"
        if leaf.role in (Role.PARAM, Role.COLLECTION, Role.QUANTIZED) and (
            first or leaf.box is not None
        ):
            role = "param"
        divided = any(axis in partitioner.axes.shard for axes in spec for axis in axes)
        yield LeafReport(
            "/".join(map(str, (name, *leaf.path))),
            role,
            tuple(array.shape),
            str(array.dtype),
            spec + ((),) * (len(array.shape) - len(spec)),
            math.prod(shard) * array.dtype.itemsize,
            isinstance(array, DiskArray) or getattr(sharding, "memory_kind", None) == "pinned_host",
            None if divided else _why_whole(partitioner, leaf, role),
        )


def _why_whole(partitioner: Partitioner, leaf: Leaf, role: str) -> str:
    devices = partitioner.axes.size(partitioner.axes.shard)
    if devices == 1:
        return "shard_axes has one device"
    if not leaf.shape:
        return "a scalar"
    if role == "other":
        return "not a param" if leaf.role is Role.BUFFER else "not placed by zero.shard_batch"
    if partitioner.stage < (3 if role == "param" else 1):
        return f"stage {partitioner.stage}"
    if math.prod(leaf.shape) < partitioner.min_size:
        return f"below min_size={partitioner.min_size}"
    if role == "optimizer" and not is_inexact(leaf.value):
        return "a counter"
    state = partitioner.state(leaf)
    if state.dim is None:
        return f"too small for {devices} devices"
    if role == "param" and partitioner.stored(leaf).dim is None:
        return f"{devices} divides no dimension; use pad=True"
    return "not placed by zero.shard" if role == "param" else "not made by zero.optimizer"
