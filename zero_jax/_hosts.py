"""A mesh that tells the links between hosts from those within one."""

import collections

import jax
import numpy as np
from jax.sharding import Mesh


def host_mesh() -> Mesh:
    """Returns every device on two Auto axes: `"host"`, one for each process, and `"device"`."""
    by_process = collections.defaultdict(list)
    for device in jax.devices():
        by_process[device.process_index].append(device)
    return Mesh(np.array([by_process[i] for i in sorted(by_process)]), ("host", "device"))
