"""Checks and normalizes the options of `Zero`."""

import decimal
import math
import numbers
import os
import pathlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

import pallas_kernels
from zero_jax._core.backend import BACKENDS
from zero_jax._core.hosts import by_slice, default_mesh
from zero_jax._core.mesh import Axes, Names, as_names
from zero_jax._core.units import BYTES, quantity
from zero_jax._grad.budget import DeviceMemory
from zero_jax._sharding.layout import Partitioner
from zero_jax._sharding.zeropp import CommConfig

# Gradients are rounded at random, which only the integer formats can do.
_FORMATS = {"quantize_weights": ("int8", "int4", "fp8"), "quantize_grads": ("int8", "int4")}


def stage(value: Any) -> int:
    if not _is_integer(value) or not 0 <= value <= 3:
        raise ValueError(
            f"stage must be 0, 1, 2 or 3, got {value!r}. Use 1 to shard optimizer state, 2 to "
            "shard gradients too, and 3 to shard params too."
        )
    return int(value)


def mesh(value: Any) -> Mesh:
    if value is None and not jax.sharding.get_abstract_mesh().empty:
        return jax.sharding.get_mesh()  # Under `jax.set_mesh`, no other mesh would work.
    if value is None:
        return default_mesh()
    if not isinstance(value, Mesh) or value.empty or value.manual_axes:
        raise TypeError(
            f"mesh must be a jax.sharding.Mesh with Auto or Explicit axes, got {value!r}. Make one "
            "with jax.make_mesh, or pass None to use every device."
        )
    return value


def names(value: Any, option: str) -> Names:
    if not isinstance(value, str | tuple | list):
        raise TypeError(f"{option} must be a mesh axis's name or a tuple of names, got {value!r}.")
    return as_names(value)


def rule(value: Any, option: str) -> Any:
    if value is not None and not callable(value):
        raise TypeError(f"{option} must be a function of (path, shape) or None, got {value!r}.")
    return value


def reduce_dtype(value: Any) -> np.dtype:
    allowed = ["bfloat16", "float16", "float32"] + ["float64"] * jax.config.jax_enable_x64  # type: ignore[attr-defined]
    try:
        if value is not None and jnp.dtype(value).name in allowed:
            return jnp.dtype(value)
    except TypeError:
        pass
    raise ValueError(f"reduce_dtype must be one of {', '.join(allowed)}, got {value!r}.")


def format(value: Any, option: str) -> str | None:
    if value is not None and not (isinstance(value, str) and value in _FORMATS[option]):
        choices = ", ".join(map(repr, _FORMATS[option]))
        raise ValueError(f"{option} must be None or one of {choices}, got {value!r}.")
    return value


def min_size(value: Any) -> int:
    if not _is_integer(value) or value < 0:
        raise ValueError(
            f"min_size must be a whole number of elements, got {value!r}. Use 0 to shard them all."
        )
    return int(value)


def offload_dir(value: Any, offload: Any) -> pathlib.Path | None:
    if value is None and offload != "disk":
        return None
    if offload != "disk":
        raise ValueError(
            f'offload_dir is where offload="disk" keeps its files, but offload={offload!r}. Set '
            'offload="disk", or drop offload_dir.'
        )
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "://" in str(value):
        raise ValueError(
            f'offload="disk" needs a folder on a local disk as offload_dir, got {value!r}.'
        )
    return pathlib.Path(value).expanduser().absolute()


def activation_memory(value: Any) -> Any:
    if (
        value is None
        or isinstance(value, DeviceMemory)
        or (isinstance(value, str) and value == "auto")
    ):
        return value
    found: Any = quantity(value, BYTES) if isinstance(value, str) else value
    is_number = isinstance(found, numbers.Real | decimal.Decimal) and not isinstance(found, bool)
    # So small a number was meant as a share or as gigabytes.
    if not is_number or not 1024 <= found < math.inf:
        raise ValueError(
            'activation_memory must be "auto", a size such as "20GiB", a number of bytes from '
            f"1024 up, or None for the function as written, got {value!r}."
        )
    return int(found)


def check_axes(axes: Axes) -> None:
    options = {
        "shard_axes": axes.shard,
        "replica_axes": axes.replica,
        "sequence_axes": axes.sequence,
    }
    for option, chosen in options.items():
        for name in chosen:
            if name not in axes.mesh.axis_names:
                raise ValueError(
                    f"{option} names {name!r}, but the mesh has the axes {axes.mesh.axis_names}. "
                    f"Set {option} to some of those, or pass a mesh with that axis."
                )
            if chosen.count(name) > 1 or axes.data.count(name) > 1:
                raise ValueError(
                    f"The axis {name!r} is named twice in shard_axes={axes.shard}, "
                    f"replica_axes={axes.replica} or sequence_axes={axes.sequence}. An axis either "
                    "shards or replicates, so name it once."
                )
            if name not in axes.data:
                raise ValueError(
                    f"sequence_axes names {name!r}, whose devices see different data. Add it to "
                    "shard_axes or replica_axes too."
                )
    if not axes.shard:
        raise ValueError(
            f"shard_axes is empty. Name one or more of {axes.mesh.axis_names}, and use stage=0 to "
            "shard nothing."
        )
    _check_compilation_cache(axes)


def _check_compilation_cache(axes: Axes) -> None:
    """Only the first process writes entries, and on the CPU the others do not find them."""
    config: Any = jax.config
    is_on = config.jax_enable_compilation_cache and config.jax_compilation_cache_dir
    over_gloo = axes.backend == BACKENDS["cpu"] and jax.distributed.is_initialized()
    if is_on and over_gloo and axes.mesh.is_multi_process:
        raise ValueError(
            "JAX's persistent compilation cache is on. With several processes on CPU devices it "
            "saves no time, and a run that finds it warm can hang. Unset "
            "jax_compilation_cache_dir, or set jax_enable_compilation_cache to False."
        )


def check_combinations(options: Partitioner) -> None:
    """Refuses an option that would have no effect."""
    axes = options.axes
    if not isinstance(options.pad, bool):
        raise TypeError(f"pad must be True or False, got {options.pad!r}.")
    if options.pad and options.stage < 3:
        raise ValueError(
            f"pad=True shards params, which stage {options.stage} keeps whole. Use stage=3, or "
            "drop pad: optimizer state is padded anyway."
        )
    if options.model_specs and not axes.model:
        raise ValueError(
            f"model_specs needs a mesh axis for tensor parallelism, but all of "
            f"{axes.mesh.axis_names} split the batch. Add an axis to the mesh, or drop model_specs."
        )


def check_stage_allows(stage: int, offload: Any, comm: CommConfig) -> None:
    """Refuses an option that acts on something which the stage does not shard."""
    if offload not in (None, "optimizer", "all", "disk"):
        raise ValueError(f'offload must be None, "optimizer", "all" or "disk", got {offload!r}.')
    if offload == "all" and stage < 3:
        raise ValueError(
            f'offload="all" moves shards of the params, which stage {stage} keeps whole. '
            'Use stage=3, or offload="optimizer".'
        )
    for option, value in {
        "quantize_weights": comm.weights,
        "secondary_axes": comm.secondary,
    }.items():
        if value and stage < 3:
            raise ValueError(
                f"{option} changes how weights are gathered at use, and stage {stage} keeps them "
                f"whole. Use stage=3, or drop {option}."
            )
    if comm.grads and stage == 0:
        raise ValueError(
            "quantize_grads changes the reduce-scatter of gradients, and stage 0 has none. Use "
            "stage 1 or higher, or drop quantize_grads."
        )


def check_comm(comm: CommConfig, axes: Axes) -> None:
    """Refuses an option of ZeRO++ that could not run on the mesh, or would have no effect."""
    if comm.secondary and (not axes.slow or axes.slow + axes.fast != axes.shard):
        raise ValueError(
            f"secondary_axes={axes.fast} must be the last of shard_axes={axes.shard}, and not all "
            'of them. List the slowest axis first, as in shard_axes=("host", "device"), '
            'secondary_axes="device".'
        )
    if comm.kernels != "auto":
        pallas_kernels.check_implementation(comm.kernels, axes.mesh.devices.flat[0])
    if comm.kernels != "auto" and not (comm.weights or comm.grads):
        raise ValueError(
            f"kernels={comm.kernels!r} chooses how to quantize, and nothing is quantized. Set "
            "quantize_weights or quantize_grads, or drop kernels."
        )
    if comm.kernels == "tpu_ring" and _crosses_slices(
        axes, axes.fast if comm.secondary else axes.shard
    ):
        raise ValueError(
            'kernels="tpu_ring" cannot reach another TPU slice. Set secondary_axes to the axes '
            'within a slice, or use "tpu".'
        )
    if comm.kernels == "tpu_ring" and not comm.weights:
        raise ValueError(
            'kernels="tpu_ring" gathers quantized weights. Set quantize_weights, or use "tpu".'
        )


def _crosses_slices(axes: Axes, names: Names) -> bool:
    ring = tuple(slice(None if name in names else 1) for name in axes.mesh.axis_names)
    return len(by_slice(axes.mesh.devices[ring].flat)) > 1


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)
