"""`Quantized`: codes, scales, and what it takes to make an array of them again."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels._blocks import Blocking
from pallas_kernels._device import DeviceInfo
from pallas_kernels._formats import FORMATS

AxisName = str | tuple[str, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """A quantized array, as `quantize` makes them. It is a pytree with two leaves.

    Attributes:
      values: The codes, `[groups * 128, columns]`. int4 packs two rows into one.
      scales: One for each column of each group of rows, `[groups, columns]`.
      format: `"int8"`, `"int4"` or `"fp8"`.
      dtype: The dtype of the original array.
    """

    values: jax.Array
    scales: jax.Array
    format: str = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    _blocking: Blocking = dataclasses.field(metadata={"static": True}, repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the original array."""
        return self._blocking.shape

    @property
    def nbytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in (self.values, self.scales))

    def all_gather(self, axis_name: AxisName, *, axis: int = 0) -> "Quantized":
        """Within `shard_map`, joins every device's array along `axis`, and keeps it quantized."""
        joined = gathered_blocking(self, axis_name, axis)
        return moved(
            self, lambda x: lax.all_gather(x, axis_name, axis=joined.joined_on, tiled=True), joined
        )


def from_groups(
    values: jax.Array, scales: jax.Array, format: str, dtype: np.dtype, blocking: Blocking
) -> Quantized:
    """Stores matrices, since XLA fuses dequantization into a matmul only from those."""
    return Quantized(lax.collapse(values, 0, 2), scales[:, 0], format, dtype, blocking)


def in_groups(q: Quantized) -> tuple[jax.Array, jax.Array]:
    """The values and scales as backends take them: `[groups, rows, columns]`."""
    groups, columns = q.scales.shape
    return q.values.reshape(groups, FORMATS[q.format].rows, columns), q.scales[:, None]


def gathered_blocking(q: Quantized, axis_name: AxisName, axis: int) -> Blocking:
    blocking, axis = q._blocking, checked_axis(axis, len(q.shape))
    if blocking.parts > 1 and blocking.axis != axis:
        raise ValueError(
            f"This array was gathered along axis {blocking.axis}, so it cannot be gathered along "
            f"axis {axis} while it is quantized. Dequantize it first."
        )
    return Blocking(blocking.part, blocking.parts * lax.axis_size(axis_name), axis)


def moved(
    q: Quantized, collective: Callable[[jax.Array], jax.Array], blocking: Blocking
) -> Quantized:
    # XLA's CPU backend would widen fp8. On a TPU the bitcast would be a pass of its own.
    wire = jnp.int8 if DeviceInfo.of(q.values).kind == "cpu" else q.values.dtype
    values = collective(lax.bitcast_convert_type(q.values, wire))
    values = lax.bitcast_convert_type(values, q.values.dtype)
    return Quantized(values, collective(q.scales), q.format, q.dtype, blocking)


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis={axis} is not one of the {rank} dimensions of the result.")
    return axis % rank
