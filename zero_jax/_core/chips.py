"""The known models of accelerator, and the memory of a mesh's devices."""

import contextlib
import functools
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from zero_jax._core.rendezvous import first_to_say

_MIB, _GIB = 2**20, 2**30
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
    """A generation of TPU. Cloud names count `cores`, and JAX sees a chip as `devices`."""

    memory: int
    cores: int
    topologies: tuple[str, ...]
    devices: int = 1

    @property
    def slices(self) -> dict[int, str]:
        """The topology for each count of chips."""
        return {math.prod(map(int, shape.split("x"))): shape for shape in self.topologies}


class Gpu(NamedTuple):
    """A model of GPU, with what XLA's cost model asks about it."""

    memory: int
    description: str
    capability: tuple[int, int]
    cores: int
    gigahertz: float
    bandwidth: float
    l2_mib: int

    def usable(self, share: float) -> int:
        """What `memory_of` finds when JAX takes that share of the memory."""
        return _rounded(int(self.memory * share))

    @property
    def most_share(self) -> float:
        """CUDA and NCCL allocate outside JAX's share, so a twentieth and a GiB are left to them."""
        return min(95, 100 * (self.memory - _GIB) // self.memory) / 100


# A TPU's memory is what its runtime leaves to programs.
TPUS = {
    "v4": Tpu(int(30.75 * _GIB), 2, _CUBIC),
    "v5e": Tpu(int(15.75 * _GIB), 1, _FLAT),
    "v5p": Tpu(95 * _GIB, 2, _CUBIC),
    "v6e": Tpu(int(31.25 * _GIB), 1, _FLAT),
    "tpu7x": Tpu(int(94.75 * _GIB), 2, ("1x1x1", *_CUBIC), devices=2),
}
# From the A100s on, a GPU's memory is that in XLA's target configs. XLA has none for the others,
# whose memory is what CUDA reports under Linux.
GPUS = {
    "T4": Gpu(14_912 * _MIB, "Tesla T4", (7, 5), 40, 1.59, 0.32e12, 4),
    "L4": Gpu(22_518 * _MIB, "NVIDIA L4", (8, 9), 58, 2.04, 0.3e12, 48),
    "A10G": Gpu(22_587 * _MIB, "NVIDIA A10G", (8, 6), 80, 1.71, 0.6e12, 6),
    "RTX3090": Gpu(24_238 * _MIB, "NVIDIA GeForce RTX 3090", (8, 6), 82, 1.695, 0.936e12, 6),
    "RTX4090": Gpu(24_081 * _MIB, "NVIDIA GeForce RTX 4090", (8, 9), 128, 2.52, 1.008e12, 72),
    "A100-40GB": Gpu(42_298_834_944, "NVIDIA A100-SXM4-40GB", (8, 0), 108, 1.41, 1.555e12, 40),
    "A100": Gpu(85_100_068_864, "NVIDIA A100-SXM4-80GB", (8, 0), 108, 1.41, 2.039e12, 40),
    "H100": Gpu(84_942_979_072, "NVIDIA H100 80GB HBM3", (9, 0), 132, 1.98, 3.352e12, 50),
    "H200": Gpu(151_397_597_184, "NVIDIA H200", (9, 0), 132, 1.98, 4.8e12, 50),
    "B200": Gpu(191_502_876_672, "NVIDIA B200", (10, 0), 148, 1.965, 7.7e12, 126),
}
_TPU_KINDS = {
    "TPU v4": "v4",
    "TPU v5 lite": "v5e",
    "TPU v5": "v5p",
    "TPU v5p": "v5p",
    "TPU v6 lite": "v6e",
    "TPU7x": "tpu7x",
}

DEFAULT_SHARE = 0.75


def share_variable() -> str:
    """The variable for JAX's share of a GPU. It has two names, and JAX refuses both at once."""
    newer = "XLA_CLIENT_MEM_FRACTION"
    return newer if os.environ.get(newer) else "XLA_PYTHON_CLIENT_MEM_FRACTION"


def gpu_share() -> float:
    """The share of a GPU's memory that JAX would take in this environment."""
    name = share_variable()
    text = os.environ.get(name) or str(DEFAULT_SHARE)
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ValueError(f"{name} must be a share of a GPU's memory such as 0.9, got {text!r}.")


def memory_of(mesh: Mesh) -> int | None:
    """The bytes that JAX may use on each device, the same in every process. None for CPUs."""
    first = mesh.devices.flat[0]
    if first.platform == "cpu":
        return None
    return _allocators_limit(mesh) or _listed_memory(first)


def local_memory() -> int | None:
    """As `memory_of`, for this process's devices and without a word to the others."""
    first, *_ = devices = jax.local_devices()
    return None if first.platform == "cpu" else _least_limit(devices) or _listed_memory(first)


def _listed_memory(device: Any) -> int | None:
    if device.device_kind in _TPU_KINDS:
        return TPUS[_TPU_KINDS[device.device_kind]].memory
    gpu = next((gpu for gpu in GPUS.values() if gpu.description == device.device_kind), None)
    return gpu.usable(gpu_share()) if gpu else None


@functools.cache
def _allocators_limit(mesh: Mesh) -> int | None:
    limit, first = _least_limit(mesh.local_devices), mesh.devices.flat[0]
    if limit is None or not mesh.is_multi_process:
        return limit
    return int(first_to_say(f"memory/{first.id}", str(limit)))


def _least_limit(devices: Sequence[Any]) -> int | None:
    try:
        limits: list[Any] = [(device.memory_stats() or {}).get("bytes_limit") for device in devices]
    except jax.errors.JaxRuntimeError:  # The devices are only compiled for.
        return None
    return None if not limits or None in limits else _rounded(min(limits))


def _rounded(limit: int) -> int:
    """What the allocator reports varies by a few MiB with the driver. A program should not."""
    return limit - limit % (256 * _MIB)
