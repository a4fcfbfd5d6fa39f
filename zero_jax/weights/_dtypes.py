"""The dtypes of stored tensors, and casts that lose no more than low bits."""

import jax.numpy as jnp
import numpy as np

BY_CODE = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(jnp.bfloat16),
    "C64": np.dtype(np.complex64),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(jnp.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(jnp.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(jnp.float8_e8m0fnu),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
CODES = {dtype: code for code, dtype in BY_CODE.items()}


def writable(dtype: np.dtype) -> np.dtype:
    """A narrow dtype that a file cannot have gives way to one that holds its values exactly."""
    if dtype in CODES or dtype.itemsize != 1:
        return dtype.newbyteorder("=") if dtype.byteorder == ">" else dtype
    kinds = {jnp.signedinteger: "I8", jnp.unsignedinteger: "U8", jnp.floating: "BF16"}
    return next((BY_CODE[code] for k, code in kinds.items() if jnp.issubdtype(dtype, k)), dtype)


def can_fill(stored: np.dtype, leaf: np.dtype) -> bool:
    if _is_narrow_float(stored):  # Without their scales, these are not a wider leaf's weights.
        return stored == leaf
    kinds = (jnp.floating, jnp.complexfloating, jnp.integer, jnp.bool_)
    return any(jnp.issubdtype(stored, kind) and jnp.issubdtype(leaf, kind) for kind in kinds)


def cast(x: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """Casts within one kind of number, and refuses to overflow."""
    if x.dtype == dtype:
        return x
    if jnp.issubdtype(dtype, jnp.integer):
        result, limits = x.astype(dtype), jnp.iinfo(dtype)
        overflowed = x.size > 0 and not limits.min <= int(x.min()) <= int(x.max()) <= limits.max
    else:
        with np.errstate(over="ignore", invalid="ignore"):
            # By way of float32, so that a param is exactly its rounded master.
            narrows = x.dtype == np.float64 and dtype.itemsize < 8
            wide = x.astype(np.float32) if narrows or _is_narrow_float(x.dtype) else x
            result = wide.astype(dtype, copy=False)
            overflowed = _overflowed(x, result)
    if overflowed:
        raise ValueError(
            f"{name!r} has {x.dtype} values beyond the range of {dtype}. Choose a dtype with a "
            "wider range."
        )
    return result


def _overflowed(x: np.ndarray, result: np.ndarray) -> bool:
    info = jnp.finfo(result.dtype)
    if _is_narrow_float(result.dtype):  # Some have no infinity, NaN or sign to tell by.
        error = {"rtol": float(info.eps) / 2, "atol": float(info.smallest_subnormal)}
        close = np.isclose(result.astype(np.float32), x.astype(np.float32), equal_nan=True, **error)
        return not close.all()
    narrower = info.nexp < jnp.finfo(x.dtype).nexp
    return narrower and bool(np.any(np.isfinite(x) & ~np.isfinite(result)))


def _is_narrow_float(dtype: np.dtype) -> bool:
    return dtype.itemsize == 1 and jnp.issubdtype(dtype, jnp.floating)
