"""The known models of accelerator, and the memory of a mesh's devices."""

import functools
import math
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from zero_jax._core.rendezvous import first_to_say

_GIB = 2**30
_FLAT = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_CUBIC = (
    "2x2x1",
    "2x2x2",
    "2x2x4",
    "2x4x4",
    "4x4x4",
    "4x4x8",
    "4x8x8",
    "8x8x8",
    "8x8x16",
    "8x16x16",
)


class Tpu(NamedTuple):
    """A generation of TPU. Cloud names count `cores`, of which older chips have two."""

    memory: int
    cores: int
    topologies: tuple[str, ...]

    @property
    def slices(self) -> dict[int, str]:
        return {math.prod(map(int, shape.split("x"))): shape for shape in self.topologies}


class Gpu(NamedTuple):
    """A model of GPU, with what XLA's cost model asks about it."""

    memory: int
    description: str
    major: int
    cores: int
    gigahertz: float
    bandwidth: float
    l2_mib: int


# A TPU's memory is what its runtime leaves to programs.
TPUS = {
    "v4": Tpu(int(30.75 * _GIB), 2, _CUBIC),
    "v5e": Tpu(int(15.75 * _GIB), 1, _FLAT),
    "v5p": Tpu(95 * _GIB, 2, _CUBIC),
    "v6e": Tpu(int(31.25 * _GIB), 1, _FLAT),
}
GPUS = {
    "A100": Gpu(80 * 10**9, "NVIDIA A100-SXM4-80GB", 8, 108, 1.41, 2.039e12, 40),
    "H100": Gpu(80 * 10**9, "NVIDIA H100 80GB HBM3", 9, 132, 1.98, 3.352e12, 50),
    "H200": Gpu(141 * 10**9, "NVIDIA H200", 9, 132, 1.98, 4.8e12, 50),
    "B200": Gpu(180 * 10**9, "NVIDIA B200", 10, 148, 1.965, 7.7e12, 126),
}


_KINDS = {gpu.description: gpu.memory for gpu in GPUS.values()} | {
    f"TPU {kind}": TPUS[chip].memory
    for kind, chip in {
        "v4": "v4",
        "v5 lite": "v5e",
        "v5": "v5p",
        "v5p": "v5p",
        "v6 lite": "v6e",
    }.items()
}
# What the allocator reports varies by a few MiB with the driver. A program should not.
_STEP = 2**28


@functools.cache
def memory_of(mesh: Mesh) -> int | None:
    """The bytes that JAX may use on each device, the same in every process. None for CPUs."""
    first = mesh.devices.flat[0]
    if first.platform == "cpu":
        return None
    try:
        limits = [(device.memory_stats() or {}).get("bytes_limit") for device in mesh.local_devices]
    except jax.errors.JaxRuntimeError:  # The devices are only compiled for.
        limits = []
    if not limits or None in limits:
        return _KINDS.get(first.device_kind)
    limit = min(limits) // _STEP * _STEP  # type: ignore[type-var, operator]
    return int(first_to_say(f"memory/{first.id}", str(limit))) if mesh.is_multi_process else limit
