"""Every TPU kernel lowers to Mosaic, which needs no libtpu. Nothing is compiled or run."""

import collections
import inspect
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from pallas_kernels import dequantize, quantize, quantized_all_gather

CASES = [
    ("int8", (2048, 2176), jnp.bfloat16),
    ("int4", (2048, 4096), jnp.float32),
    ("fp8", (512, 1024), jnp.bfloat16),
    ("int4", (1001,), jnp.float16),
]


def kernels(fn, shape, dtype):
    """Lowers `fn` for each of 8 v5e chips, and counts its kernels by name."""
    fields = {"device_kind": "TPU v5 lite", "num_cores": 1, "platform": "tpu"}
    chip = AbstractDevice(*(fields[x] for x in inspect.signature(AbstractDevice).parameters))
    mesh = AbstractMesh((8,), ("data",), abstract_device=chip)
    x = jax.ShapeDtypeStruct((8, *shape), dtype, sharding=jax.NamedSharding(mesh, jax.P("data")))
    each = jax.shard_map(
        lambda x: fn(x[0])[None], mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data")
    )
    with jax.sharding.use_abstract_mesh(mesh):
        text = jax.jit(each).trace(x).lower(lowering_platforms=("tpu",)).as_text()
    return collections.Counter(re.findall(r'@tpu_custom_call.*kernel_name = "(\w+)"', text))


@pytest.mark.parametrize(("format", "shape", "dtype"), CASES)
def test_quantize_and_dequantize(format, shape, dtype):
    def round_trip(x):
        q = quantize(x, format, seed=None if format == "fp8" else 3, implementation="tpu")
        return dequantize(q, implementation="tpu")

    assert kernels(round_trip, shape, dtype) == {"quantize": 1, "dequantize": 1}


@pytest.mark.parametrize(("format", "shape", "dtype"), CASES)
def test_ring(format, shape, dtype):
    def gather(x):
        return quantized_all_gather(x, "data", format, tiled=True, implementation="tpu_ring")

    assert kernels(gather, shape, dtype) == {"quantize": 1, "ring_gather": 1}
