"""A mesh that tells the links between hosts from those within one."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh


def host_mesh(devices: Sequence[Any] | None = None) -> Mesh:
    """Returns a mesh with two Auto axes: `"host"` over the slow links, `"device"` over the fast.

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
    return Mesh(
        np.array(by_host(jax.devices() if devices is None else devices)), ("host", "device")
    )


def by_host(devices: Sequence[Any]) -> list[list[Any]]:
    """Arranges devices in a row for each host, keeping those of a process together."""
    if not len(devices):
        raise ValueError("devices is empty. Pass some of `jax.devices()`, or None for them all.")
    # JAX numbers the groups of devices that fast links join. A lone TPU slice still has hosts.
    slices = {getattr(device, "slice_index", None) for device in devices}
    platform = devices[0].platform
    by_slice = None not in slices and (platform == "gpu" or (platform == "tpu" and len(slices) > 1))
    hosts = collections.defaultdict(list)
    for device in sorted(devices, key=lambda device: device.process_index):
        hosts[device.slice_index if by_slice else device.process_index].append(device)
    counts = [len(row) for row in hosts.values()]
    if len(set(counts)) > 1:
        raise ValueError(
            f"The hosts have {counts} devices, and a two-level mesh needs as many on each. Pass "
            f"{min(counts)} of each host's as `devices`, or use the default mesh of `Zero`, which "
            "has one level and takes them all."
        )
    return list(hosts.values())
