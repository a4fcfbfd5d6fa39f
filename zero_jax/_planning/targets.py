"""Hardware to plan for: the devices present, or others that a compiler can stand in for."""

import contextlib
import dataclasses
import importlib.util
import math
import os
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils, topologies
from jax.sharding import Mesh

from zero_jax._core.chips import (
    DEFAULT_SHARE,
    GPUS,
    TPUS,
    Gpu,
    gpu_share,
    local_memory,
    share_variable,
)
from zero_jax._core.hosts import HOST_AXES, by_host, by_slice, host_mesh

_GPUS_IN_A_HOST = 8
_GIB = 2**30
# Each GPU has its own pool of pinned memory. Gaps and staging buffers take some of it.
_POOL_VARIABLE, _POOL_GIB, _POOL_MARGIN = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", 64, 1.25
_ALIASES = {
    "v5litepod": "v5e",
    "v7x": "tpu7x",
    "a100-80gb": "A100",
    "3090": "RTX3090",
    "4090": "RTX4090",
}
# For each compute capability, a core's threads, KiB of shared memory and floating-point units.
_CORES = {
    (7, 5): (1024, 64, 64),
    (8, 0): (2048, 164, 64),
    (8, 6): (1536, 100, 128),
    (8, 9): (1536, 100, 128),
    (9, 0): (2048, 228, 128),
    (10, 0): (2048, 228, 128),
}


@dataclasses.dataclass(frozen=True)
class Target:
    """The hardware that a plan is for.

    Attributes:
      name: Its name in a plan, such as "8xH100".
      sizes: The mesh: "data", or "host" and "device" if hosts have a slower interconnect.
      memory: The bytes that JAX may use on each device, if known.
      chip: A key of `TPUS` or `GPUS`, or None for the devices present.
      hosts: How many equal hosts it has, or 1 if the mesh need not tell hosts apart.
      platform: That of its devices, or "" if only their count is known.
      share: The share of a known GPU that `memory` is, if it is one.
      host_memory: The bytes of host memory for each device. By default a large server's.
    """

    name: str
    sizes: dict[str, int]
    memory: int | None
    chip: str | None = None
    hosts: int = 1
    platform: str = ""
    share: float | None = None
    host_memory: int = 256 * _GIB

    def with_sizes(self, sizes: dict[str, int]) -> "Target":
        return dataclasses.replace(self, sizes=sizes)

    @property
    def count(self) -> int:
        return math.prod(self.sizes.values())

    def with_memory(self, memory: int | None, host_memory: int | None) -> "Target":
        """Replaces those that are given."""
        target = self if memory is None else dataclasses.replace(self, memory=memory, share=None)
        if memory and self.platform == "cpu":  # It stands for another machine.
            host_memory = host_memory or Target.host_memory
        return dataclasses.replace(target, host_memory=host_memory or self.host_memory)

    @property
    def raised(self) -> "Target | None":
        """The same GPUs with as large a share for JAX as is safe, if that is more."""
        gpu = next((gpu for gpu in GPUS.values() if gpu.description == self.device_kind), None)
        if gpu is None or self.share is None or self.share >= gpu.most_share:
            return None
        return dataclasses.replace(self, memory=gpu.usable(gpu.most_share), share=gpu.most_share)

    def environment(self, offloaded: int) -> dict[str, str]:
        """The variables that give each device its `memory`, and let it pin so many bytes."""
        variables, pool = {}, math.ceil(offloaded * _POOL_MARGIN / _GIB)
        if self.share not in (None, DEFAULT_SHARE):
            variables[share_variable()] = str(self.share)
        if self.platform == "gpu" and pool > _POOL_GIB:
            variables[_POOL_VARIABLE] = str(pool)
        return variables

    @property
    def missing_compiler(self) -> str | None:
        """The extra to install, if this machine cannot compile for the target."""
        if self.chip in TPUS:
            return None if importlib.util.find_spec("libtpu") else "tpu"
        plugins = (importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (13, 12))
        return "gpu-compiler" if self.chip in GPUS and not any(plugins) else None

    @property
    def device_kind(self) -> str:
        if self.chip is None:
            return jax.local_devices()[0].device_kind if self.platform else ""
        if self.chip in GPUS:
            return GPUS[self.chip].description
        return "TPU7x" if self.chip == "tpu7x" else f"TPU {self.chip}"

    def stand_in(self) -> Mesh:
        """A mesh of the right shape, on which layouts can be worked out and nothing else."""
        grid = np.full(tuple(self.sizes.values()), jax.local_devices()[0], object)
        return Mesh(grid, tuple(self.sizes))

    def mesh(self) -> Mesh:
        """A mesh of the target's devices, to compile for. Call it within `offline`."""
        devices, shape = self._devices(), tuple(self.sizes.values())
        if self.hosts > 1:
            grid = host_mesh(devices).devices.reshape(shape)
        else:  # Neighbours on the mesh should be so on a TPU's torus.
            grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
        return Mesh(grid, tuple(self.sizes))

    @property
    def mesh_code(self) -> str | None:
        """An expression that builds `mesh` on the target, or None if the default mesh serves.

        `jax.make_mesh` would refuse several machines, and most shapes on a large TPU slice.
        """
        names, shape = tuple(self.sizes), tuple(self.sizes.values())
        if names == ("data",):
            return None
        if self.hosts == 1:
            create = "jax.experimental.mesh_utils.create_device_mesh"
            grid = f"{create}({shape}, allow_split_physical_axes=True)"
        elif names == HOST_AXES and shape[0] == self.hosts:
            return "zero_jax.host_mesh()"
        else:
            grid = f"zero_jax.host_mesh().devices.reshape({shape})"
        return f"jax.sharding.Mesh({grid}, {names})".replace("'", '"')

    def _devices(self) -> list[Any]:
        if self.chip is None:
            return jax.devices()
        if self.chip in GPUS:
            options = {"target_config": _gpu_config(GPUS[self.chip])}
            options["topology"] = f"1x{self.hosts}x{self.count // self.hosts}"
            return topologies.get_topology_desc(platform="cuda", **options).devices
        tpu = TPUS[self.chip]
        extra: dict[str, Any] = {"chip_config_name": "megacore"} if tpu.cores > tpu.devices else {}
        if self.count == tpu.devices:
            extra["chips_per_host_bounds"] = (1, 1, 1)
        name = f"{self.chip}:{tpu.slices[self.count // tpu.devices]}"
        return topologies.get_topology_desc(name, platform="tpu", **extra).devices


def named(name: str) -> Target:
    """Reads a name such as "v5e-256", "256xv5p" or "8xH100"."""
    chips = {chip.lower(): chip for chip in (*TPUS, *GPUS)} | _ALIASES
    text = re.sub(r"\s", "", name.lower()) if isinstance(name, str) else ""
    cloud = re.fullmatch(r"(?P<chip>(?:v|tpu)\w+)-(?P<count>\d{1,7})", text)
    match = cloud or re.fullmatch(r"(?:(?P<count>\d{1,7})[x\u00d7])?(?P<chip>[\w-]+)", text)
    if not match or match["chip"] not in chips:
        raise ValueError(
            f"Unknown target {name!r}. The known ones are {', '.join(f'{c}-N' for c in TPUS)}, as "
            f"Cloud TPU names them, and {', '.join(f'Nx{c}' for c in (*GPUS, *TPUS))} for N chips."
        )
    chip, count = chips[match["chip"]], int(match["count"] or 1)
    if chip in GPUS:
        hosts, rest = divmod(count, _GPUS_IN_A_HOST)
        if not count or (hosts and rest):
            raise ValueError(f"{name!r} must have 1 to 8 GPUs, or whole hosts of 8.")
        sizes = {"host": hosts, "device": _GPUS_IN_A_HOST} if hosts > 1 else {"data": count}
        memory = GPUS[chip].usable(share := gpu_share())
        return Target(f"{count}x{chip}", sizes, memory, chip, max(hosts, 1), "gpu", share)
    tpu = TPUS[chip]
    counts = {chips * (tpu.cores if cloud else 1): chips for chips in tpu.slices}
    if count not in counts:
        known = ", ".join(f"{chip}-{n}" if cloud else f"{n}x{chip}" for n in counts)
        raise ValueError(f"Unknown target {name!r}. The known slices of {chip} are {known}.")
    sizes = {"data": counts[count] * tpu.devices}
    return Target(f"{chip}-{counts[count] * tpu.cores}", sizes, tpu.memory, chip, platform="tpu")


def present() -> Target:
    devices, local = jax.devices(), jax.local_devices()
    hosts, first = by_host(devices), local[0]
    target = Target(
        f"{len(devices)}x{first.device_kind}",
        {"data": len(devices)},
        local_memory(),
        platform=first.platform,
        share=gpu_share() if first.platform == "gpu" else None,
    )
    if hasattr(os, "sysconf"):
        each = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // len(local)
        # Simulated devices share the machine's memory.
        target = dataclasses.replace(target, memory=target.memory or each, host_memory=each)
    # The hosts of one TPU slice have as fast an interconnect between them as within each.
    one_slice = first.platform == "tpu" and len(by_slice(devices)) == 1
    if one_slice or len(set(map(len, hosts))) > 1:
        return target
    if 1 < len(hosts) < len(devices):
        target = target.with_sizes({"host": len(hosts), "device": len(hosts[0])})
    return dataclasses.replace(target, hosts=len(hosts))


@contextlib.contextmanager
def offline() -> Iterator[None]:
    """Keeps libtpu from asking a cloud metadata server which TPU this machine is.

    A machine with a TPU is left alone, since its runtime needs the answer.
    """
    wanted = {"TPU_SKIP_MDS_QUERY": "1", "ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}
    before = {} if _has_tpu() else {name: os.environ.get(name) for name in wanted}
    os.environ.update({name: wanted[name] for name in before})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _has_tpu() -> bool:
    # Google's other PCI devices, such as its network card, get neither of these nodes.
    if not any(pathlib.Path(node).exists() for node in ("/dev/accel0", "/dev/vfio/0")):
        return False
    vendors = pathlib.Path("/sys/bus/pci/devices").glob("*/vendor")
    return any(vendor.read_text().strip() == "0x1ae0" for vendor in vendors)


def _gpu_config(gpu: Gpu) -> str:
    (major, minor), (threads, shared_kib, fpus) = gpu.capability, _CORES[gpu.capability]
    reserved_kib = int(major >= 8)
    return f"""
    gpu_device_info {{
      threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: {threads}
      block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
      registers_per_core_limit: 65536 registers_per_block_limit: 65536
      shared_memory_per_block: 49152 shared_memory_per_core: {shared_kib * 1024}
      shared_memory_per_block_optin: {(shared_kib - reserved_kib) * 1024}
      core_count: {gpu.cores} fpus_per_core: {fpus} clock_rate_ghz: {gpu.gigahertz}
      memory_bandwidth: {int(gpu.bandwidth)} l2_cache_size: {gpu.l2_mib * 2**20}
      device_memory_size: {gpu.memory} cuda_compute_capability {{ major: {major} minor: {minor} }}
    }}
    platform_name: "CUDA" device_description_str: "{gpu.description}"
    """
