"""Which device a computation is for, as far as tracing can tell."""

import re
from typing import NamedTuple

import jax

# For a GPU that is only compiled for, the name is all there is to go by.
_HOPPER_OR_LATER = re.compile(r"\bG?[HB]\d{2,3}\b")


class DeviceInfo(NamedTuple):
    """Where an array will be computed.

    Attributes:
      kind: The device's `device_kind`.
      local: Whether the code is known to see one device's data. No kernel can be partitioned.
    """

    kind: str
    local: bool = True

    @classmethod
    def of(cls, x: jax.Array) -> "DeviceInfo":
        mesh = jax.sharding.get_abstract_mesh()
        mesh = jax.typeof(x).sharding.mesh if mesh.empty else mesh
        if not mesh.empty and mesh.abstract_device is not None:
            return cls(mesh.abstract_device.device_kind, mesh.size == 1 or mesh.are_all_axes_manual)
        if not isinstance(x, jax.core.Tracer):
            return cls(next(iter(x.devices())).device_kind, len(x.devices()) == 1)
        # Under `jit`, a tracer does not say where it will be. This is where a new array would be.
        with jax.ensure_compile_time_eval():
            (device,) = jax.device_put(0).devices()
        return cls(device.device_kind, jax.device_count(device.platform) == 1)

    @property
    def backend(self) -> str | None:
        """The kernels that this device can run."""
        if self.kind.startswith("TPU"):
            return "tpu"
        if not self.kind.startswith("NVIDIA"):
            return None
        for device in jax.local_devices():
            if device.device_kind == self.kind:
                return "gpu" if float(device.compute_capability) >= 9 else None
        return "gpu" if _HOPPER_OR_LATER.search(self.kind) else None
