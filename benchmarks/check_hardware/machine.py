"""The devices present, and the sizes of problem that suit them."""

import dataclasses
import importlib.metadata
import os
import platform
import re

import jax
import kernels
from side_by_side.problem import Problem

import pallas_kernels

_PACKAGES = re.compile("jax(lib)?$|jax-|flax|optax|libtpu|numpy|nvidia-(nccl|cudnn|cuda-runtime)")
_VARIABLES = re.compile("XLA_(FLAGS|PYTHON_CLIENT_|CLIENT_|PJRT_)|JAX_PLATFORMS|LIBTPU_INIT_ARGS")


@dataclasses.dataclass(frozen=True)
class Machine:
    """What the checks and a bug report need to know.

    Attributes:
      memory: The bytes that JAX may use on each device, if its allocator says.
      dtype: bfloat16, or float32 for a GPU that cannot multiply in that.
      kernels: The implementation of `pallas_kernels` that the devices can run, if any.
    """

    platform: str
    kind: str
    count: int
    memory: int | None = None
    dtype: str = "bfloat16"
    kernels: str | None = None
    software: dict[str, str] = dataclasses.field(default_factory=dict, compare=False)

    @classmethod
    def present(cls) -> "Machine":
        """Starts JAX's backends, which takes a TPU until the process ends."""
        kernels.keep_the_cpu()
        if "JAX_NUM_CPU_DEVICES" not in os.environ:
            jax.config.update("jax_num_cpu_devices", 4)
        os.environ.setdefault("PJRT_NPROC", "32")  # Simulated devices can hang with fewer threads.
        if jax.process_count() > 1:
            raise RuntimeError("These devices span several hosts. Run the checks on a single host.")
        device = jax.devices()[0]
        return cls.of(device, jax.device_count(), (device.memory_stats() or {}).get("bytes_limit"))

    @classmethod
    def of(cls, device: jax.Device, count: int, memory: int | None) -> "Machine":
        before_ampere = re.fullmatch(r"[1-7]\.\d+", str(getattr(device, "compute_capability", "")))
        dtype = "float32" if before_ampere else "bfloat16"
        own = device.platform if _can_run(device) else None
        return cls(device.platform, device.device_kind, count, memory, dtype, own, _software())

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def is_roomy(self) -> bool:
        return (self.memory or 0) >= 28 * 2**30

    @property
    def problem(self) -> Problem:
        """To measure. On an accelerator it has 120M weights, and fits in 4 GiB."""
        if self.is_cpu:
            return Problem(layers=2, width=128, hidden=256, vocabulary=256, rows=2, length=16)
        return Problem(layers=8, width=1024, hidden=2816, vocabulary=8192, rows=2, length=1024)

    @property
    def matrix_size(self) -> int:
        """To time the kernels on: well beyond the caches and the cost of a launch."""
        return 1024 if self.is_cpu else 16384 if self.is_roomy else 8192


def _can_run(device: jax.Device) -> bool:
    try:
        pallas_kernels.check_implementation(device.platform, device)
    except ValueError:
        return False
    return True


def _software() -> dict[str, str]:
    installed = {
        (x.name or "").replace("_", "-"): x.version for x in importlib.metadata.distributions()
    }
    return {
        "python": platform.python_version(),
        **{name: version for name, version in sorted(installed.items()) if _PACKAGES.match(name)},
        **{name: value for name, value in os.environ.items() if _VARIABLES.match(name)},
    }
