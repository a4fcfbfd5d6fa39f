"""The dtypes of stored tensors, and casts that lose no more than low bits."""

import jax.numpy as jnp
import numpy as np

# Eight-bit floats are absent: without their scales, they are not the weights.
BY_CODE = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(jnp.bfloat16),
    "C64": np.dtype(np.complex64),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
CODES = {dtype: code for code, dtype in BY_CODE.items()}


def same_kind(a: np.dtype, b: np.dtype) -> bool:
    kinds = (jnp.floating, jnp.complexfloating, jnp.integer, jnp.bool_)
    return any(jnp.issubdtype(a, kind) and jnp.issubdtype(b, kind) for kind in kinds)


def cast(x: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """Casts within one kind of number, and refuses to overflow."""
    if x.dtype == dtype:
        return x
    if jnp.issubdtype(dtype, jnp.integer):
        result = x.astype(dtype)
        overflowed = bool(np.any(result != x))
    else:
        with np.errstate(over="ignore", invalid="ignore"):
            # By way of float32, so that a param is exactly its rounded master.
            result = (x.astype(np.float32) if x.dtype == np.float64 else x).astype(
                dtype, copy=False
            )
            narrower = jnp.finfo(dtype).nexp < jnp.finfo(x.dtype).nexp
            overflowed = narrower and bool(np.any(np.isfinite(x) & ~np.isfinite(result)))
    if overflowed:
        raise ValueError(
            f"{name!r} has {x.dtype} values beyond the range of {dtype}. Choose a dtype with a "
            "wider range."
        )
    return result
