"""Devices that are not there, for the real compilers to compile for."""

import functools
import importlib.util

import numpy as np
import pytest
from jax.experimental import topologies
from jax.sharding import Mesh

TPUS = {"v4": "v4:2x2x1", "v5e": "v5e:2x4", "v5p": "v5p:2x2x2", "v6e": "v6e:2x4"}
TARGETS = (*TPUS, "h100")

# The figures of an H100 SXM. A process can compile for only one model of GPU.
_H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  memory_bandwidth: 3352000000000 l2_cache_size: 52428800 device_memory_size: 80000000000
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 }
}
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
"""


def devices(target):
    """Eight devices, or a skip that names the missing compiler."""
    package = "jax_cuda13_plugin" if target == "h100" else "libtpu"
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"not compiled for {target}: {package} is not installed")
    return _devices(target)


@functools.cache
def _devices(target):
    if target == "h100":
        topology = topologies.get_topology_desc(
            platform="cuda", target_config=_H100, topology="1x1x8"
        )
    else:
        topology = topologies.get_topology_desc(platform="tpu", topology_name=TPUS[target])
    return np.array(topology.devices)


def mesh(target, **sizes):
    sizes = sizes or {"data": 8}
    shape = tuple(sizes.values())
    return Mesh(devices(target)[: np.prod(shape)].reshape(shape), tuple(sizes))
