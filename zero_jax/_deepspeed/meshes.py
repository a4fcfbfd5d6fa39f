"""Finds the mesh axes that stand for DeepSpeed's groups of consecutive ranks."""

import itertools
import math

import jax
import numpy as np
from jax.sharding import Mesh

from zero_jax._core.hosts import by_host
from zero_jax._core.mesh import Names
from zero_jax._deepspeed.sharding import Sharding

# The axes that are left to the user's tensor parallelism.
_MODEL_AXES = ("model", "tensor", "tp")


def data_axes(mesh: Mesh) -> Names:
    names = tuple(name for name in mesh.axis_names if name not in _MODEL_AXES)
    if not names:
        raise ValueError(
            f"The mesh's axes {mesh.axis_names} are all taken to be tensor-parallel. Add one to "
            'split the batch, such as "data". Its size may be 1.'
        )
    return names


def size(mesh: Mesh, names: Names) -> int:
    return math.prod(mesh.shape[name] for name in names)


def arrange(mesh: Mesh, sharding: Sharding) -> tuple[Mesh, Names, Names, Names]:
    """Returns a mesh of the same devices, and its replica, shard and secondary axes."""
    groups = (sharding.shard_size, sharding.secondary_size)
    if any(group and _last_axes(mesh, group) is None for group in groups):
        mesh = _regroup(mesh, *groups)
    elif sharding.quantize_grads and len(data_axes(mesh)) == 1 and not _mesh_is_set():
        # Quantized gradients are reduced within each host first, if the axes tell hosts apart.
        local = _ranks_on_a_host(mesh)
        if 1 < local < size(mesh, data_axes(mesh)):
            mesh = _regroup(mesh, sharding.shard_size, local)
    shard, secondary = ((_last_axes(mesh, group) or ()) if group else () for group in groups)
    return mesh, data_axes(mesh)[: -len(shard)], shard, secondary


def _ranks_on_a_host(mesh: Mesh) -> int:
    """How many consecutive data-parallel ranks share each host, or 1 if that varies."""
    ranks = _devices(mesh)
    host_of = {device: i for i, host in enumerate(by_host(ranks.flat)) for device in host}
    runs = {len(list(run)) for _, run in itertools.groupby(ranks[:, 0], host_of.get)}
    return runs.pop() if len(runs) == 1 else 1


def _last_axes(mesh: Mesh, devices: int) -> Names | None:
    """The last data axes that together have this many devices."""
    names = data_axes(mesh)
    suffixes = (names[start:] for start in range(len(names)))
    return next((suffix for suffix in suffixes if size(mesh, suffix) == devices), None)


def _regroup(mesh: Mesh, shard_size: int, inner: int | None) -> Mesh:
    data = data_axes(mesh)
    sizes = {
        "replica": size(mesh, data) // shard_size,
        "data": shard_size // (inner or 1),
        "secondary": inner or 1,
    }
    sizes = {name: count for name, count in sizes.items() if count > 1 or name == "data"}
    if _mesh_is_set():
        raise ValueError(
            f"mics_shard_size or zero_hpz_partition_size needs data axes of sizes "
            f"{tuple(sizes.values())}, but jax.set_mesh has fixed the mesh as {dict(mesh.shape)}. "
            "Set a mesh with such axes, or set the one that from_deepspeed makes, `.zero.mesh`."
        )
    types = dict(zip(mesh.axis_names, mesh.axis_types, strict=True))
    sizes |= {name: count for name, count in mesh.shape.items() if name not in data}
    return Mesh(
        _devices(mesh).reshape(tuple(sizes.values())),
        tuple(sizes),
        axis_types=tuple(types[name if name in _MODEL_AXES else data[0]] for name in sizes),
    )


def _devices(mesh: Mesh) -> np.ndarray:
    """The devices, with a row for each data-parallel rank."""
    data = data_axes(mesh)
    dims = [mesh.axis_names.index(name) for name in data]
    return np.moveaxis(mesh.devices, dims, range(len(dims))).reshape(size(mesh, data), -1)


def _mesh_is_set() -> bool:
    return not jax.sharding.get_abstract_mesh().empty
