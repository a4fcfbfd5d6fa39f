"""What a host is, and the meshes that follow from where devices lie."""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

HOST_AXES = ("host", "device")


def host_mesh(devices: Sequence[Any] | None = None) -> Mesh:
    """Returns a mesh with the Auto axes `"host"`, over the slow interconnect, and `"device"`.

    On GPUs a host is a machine, even one with a process for each GPU. On several TPU slices it is
    a slice. Otherwise it is a process. Call `jax.distributed.initialize` first.

    Args:
      devices: The devices to use, as many from every host. By default, all of them.

    Examples:
      >>> mesh = zero_jax.host_mesh()
      >>> dict(mesh.shape)  # One process with 8 devices.
      {'host': 1, 'device': 8}
      >>> across_hosts = zero_jax.Zero(3, mesh, shard_axes=("host", "device"))
      >>> within_hosts = zero_jax.Zero(3, mesh, shard_axes="device", replica_axes="host")
    """
    devices = jax.devices() if devices is None else devices
    if not len(devices):
        raise ValueError("devices is empty. Pass some of `jax.devices()`, or None for them all.")
    hosts = by_host(devices)
    counts = [len(row) for row in hosts]
    if len(set(counts)) > 1:
        raise ValueError(
            f"The hosts have {counts} devices, and a two-level mesh needs as many on each. Pass "
            f"{min(counts)} of each host's as `devices`, or use the default mesh of `Zero`, which "
            "has one level and takes them all."
        )
    return Mesh(np.array(hosts), HOST_AXES)


def default_mesh() -> Mesh:
    """Every device on one Auto axis. Unlike `jax.make_mesh`, it takes several slices."""
    rings = [
        mesh_utils.create_device_mesh((len(devices),), devices, allow_split_physical_axes=True)
        for devices in by_slice(jax.devices())
    ]
    return Mesh(np.concatenate(rings), ("data",))


def by_host(devices: Iterable[Any]) -> list[list[Any]]:
    """Groups devices by host, as `host_mesh` defines it, keeping those of a process together."""
    devices = sorted(devices, key=lambda device: device.process_index)
    platform, slices = devices[0].platform, by_slice(devices)
    # A lone TPU slice still has hosts.
    if _slice_of(devices[0]) is not None and (
        platform == "gpu" or (platform == "tpu" and len(slices) > 1)
    ):
        return slices
    return _grouped(devices, lambda device: device.process_index)


def by_slice(devices: Iterable[Any]) -> list[list[Any]]:
    """Groups the devices that a fast interconnect joins: a TPU slice, or the GPUs of a machine."""
    return _grouped(devices, _slice_of)


def _slice_of(device: Any) -> int | None:
    return getattr(device, "slice_index", None)


def _grouped(devices: Iterable[Any], key: Callable[[Any], Any]) -> list[list[Any]]:
    groups = collections.defaultdict(list)
    for device in devices:
        groups[key(device)].append(device)
    return list(groups.values())
