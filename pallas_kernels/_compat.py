"""Every difference in Pallas between the supported JAX versions."""

from typing import Any

import jax

_BEFORE_0_11 = jax.__version_info__ < (0, 11)

# The TPU compiler of those versions dequantizes through a float32 array of the full size.
TPU_EXPANDS_SCALES = _BEFORE_0_11


def output(shape: tuple[int, ...], dtype: Any, like: jax.Array) -> jax.ShapeDtypeStruct:
    """The type of a kernel's result, which varies over the same mesh axes as `like`."""
    return jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=jax.typeof(like).manual_axis_type)


def gpu_load(ref: Any, layout: Any) -> jax.Array:
    """Reads global memory straight into registers."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    index: tuple[Any, ...] = ((),) if _BEFORE_0_11 else ()
    return plgpu.load(ref, *index, layout=layout, optimized=False)


def gpu_interpreter(interpret: Any) -> Any:
    from jax.experimental.pallas import mosaic_gpu as plgpu

    if interpret and _BEFORE_0_11:
        raise NotImplementedError(
            f"jax {jax.__version__} cannot interpret the GPU kernels. Upgrade to 0.11.2 or later."
        )
    return plgpu.InterpretGPUParams() if interpret is True else interpret or None
