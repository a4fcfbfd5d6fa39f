"""`quantize` and `dequantize`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from pallas_kernels import _dispatch
from pallas_kernels._blocks import Blocking
from pallas_kernels._formats import FORMATS, format_named, spread_seed
from pallas_kernels._quantized import Quantized, from_groups, in_groups


def quantize(
    x: ArrayLike,
    format: str,
    *,
    seed: ArrayLike | None = None,
    implementation: str = "auto",
    interpret: Any = False,
) -> Quantized:
    """Quantizes an array in blocks of 128 elements, each with a scale of its own.

    The work is done in float32, or in float64 for that dtype. A block with a NaN or an infinity
    comes back non-finite throughout. The result has no derivative.

    Args:
      x: A floating-point array of any shape. One that is sharded over Explicit axes is gathered
        first, so quantize shards within `shard_map`.
      format: `"int8"`, `"int4"` or `"fp8"` (e4m3fn).
      seed: A 32-bit integer makes the integer formats round up or down at random, without bias.
        By default they round to the nearest code.
      implementation: `"auto"`, `"reference"` (plain JAX), `"tpu"` or `"gpu"`. One that is named
        runs or raises.
      interpret: True, or Pallas's interpreter parameters, to run the named kernel on the CPU.

    Examples:
      >>> q = pallas_kernels.quantize(jnp.ones((256, 512), jnp.bfloat16), "int4")
      >>> q.nbytes / (256 * 512)
      0.53125
      >>> x = pallas_kernels.dequantize(q)
      >>> x.shape, x.dtype.name
      ((256, 512), 'bfloat16')
    """
    x = _off_explicit_axes(floating(x))
    return quantize_parts(x, Blocking(x.shape), format, seed, implementation, interpret)


def dequantize(q: Quantized, *, implementation: str = "auto", interpret: Any = False) -> jax.Array:
    """Returns the array that `q` stands for, with the shape and dtype that it had.

    Args:
      q: A result of `quantize`.
      implementation: As for `quantize`.
      interpret: As for `quantize`.
    """
    if not isinstance(q, Quantized):
        raise TypeError(f"dequantize takes a result of quantize, got a {type(q).__name__}.")
    q = jax.tree.map(jnp.asarray, q)
    backend = _dispatch.for_dequantize(q, implementation, interpret)
    blocks = backend.dequantize(*in_groups(q), FORMATS[q.format], q.dtype, interpret)
    return q._blocking.from_blocks(blocks)


def quantize_parts(
    x: jax.Array,
    blocking: Blocking,
    format: str,
    seed: ArrayLike | None,
    implementation: str,
    interpret: Any,
) -> Quantized:
    spec = format_named(format)
    if seed is not None and not spec.is_integer:
        raise ValueError(f'{format} rounds only to nearest. Drop seed, or use "int8" or "int4".')
    blocks = blocking.to_blocks(lax.stop_gradient(x))
    backend = _dispatch.for_quantize(blocks, implementation, interpret)
    seed = None if seed is None else spread_seed(checked_seed(seed))
    values, scales = backend.quantize(blocks, spec, seed, interpret)
    return from_groups(values, scales, format, x.dtype, blocking)


def floating(x: ArrayLike) -> jax.Array:
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating) or x.dtype.itemsize < 2:
        raise TypeError(
            f"Only floats of 16 bits or more can be quantized, got {x.dtype}. Cast the array, or "
            "send it as it is."
        )
    return x


def checked_seed(seed: Any) -> jax.Array:
    seed = np.uint32(seed % 2**32) if isinstance(seed, int) else seed
    if np.shape(seed) != () or not jnp.issubdtype(jnp.result_type(seed), jnp.integer):
        raise TypeError(
            f"seed must be one integer, got {seed!r}. Make one from a key with jax.random.bits."
        )
    return jnp.asarray(seed).astype(jnp.int32)


def _off_explicit_axes(x: jax.Array) -> jax.Array:
    """Explicit types cannot follow an array into its blocks."""
    if not any(jax.typeof(x).sharding.spec):
        return x
    sharding: Any = jax.typeof(x).sharding if isinstance(x, jax.core.Tracer) else x.sharding
    return jax.sharding.reshard(x, sharding.update(spec=jax.P()))
