"""One suite for every backend of `pallas_kernels`. The kernels are interpreted, on the CPU."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same_bits, mesh, normal
from hlo import collectives
from jax import P
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels import dequantize, quantize, quantized_all_gather, quantized_psum_scatter

FORMATS = ("int8", "int4", "fp8")
LIMITS = {"int8": 127, "int4": 7, "fp8": 448}
no_gpu_interpreter = pytest.mark.skipif(
    jax.__version_info__ < (0, 11), reason="not interpreted: the GPU interpreter needs jax 0.11"
)
GPU = pytest.param("gpu", marks=no_gpu_interpreter)


def options_of(name):
    if name == "reference":
        return {"implementation": name}
    if name == "tpu":
        return {"implementation": name, "interpret": pltpu.InterpretParams(detect_races=True)}
    return {"implementation": name, "interpret": True}


@pytest.fixture(params=["reference", "tpu", GPU])
def backend(request):
    return options_of(request.param)


def round_trip(x, format, seed=None, **options):
    def run(x, seed):
        q = quantize(x, format, seed=seed, **options)
        return q, dequantize(q, **options)

    return jax.block_until_ready(jax.jit(run)(x, seed))


def largest_in_block(x):
    """For each element, the largest magnitude in its block, by the rule in the docs."""
    size = np.abs(np.asarray(x, np.float64))
    if size.ndim > 1 and (size.size // size.shape[-1]) % 128 == 0:
        blocks = size.reshape(-1, 128, size.shape[-1])
    else:
        groups = -(-size.size // 128**2)
        columns = -(-size.size // (128 * groups))
        blocks = np.pad(size.ravel(), (0, groups * 128 * columns - size.size))
        blocks = blocks.reshape(groups, 128, columns)
    largest = np.broadcast_to(blocks.max(axis=1, keepdims=True), blocks.shape)
    return largest.ravel()[: size.size].reshape(size.shape)


def assert_within_half_a_step(actual, x, format, largest=None):
    assert (actual.shape, actual.dtype) == (x.shape, x.dtype)
    exact = np.asarray(x, np.float64)
    step = (largest_in_block(x) if largest is None else largest) / LIMITS[format]
    if format == "fp8":  # Three bits of mantissa, and subnormals below 2**-6.
        step = np.maximum(np.abs(exact) / 8, step * 2**-9)
    rounding = (np.abs(exact) + step) * (float(jnp.finfo(x.dtype).eps) / 2 + 2**-21)
    assert np.all(np.abs(np.asarray(actual, np.float64) - exact) <= step / 2 + rounding)


def assert_matches_reference(q, x, seed=None):
    """Backends may divide differently, so a code at a tie may be its neighbour."""
    expected, y = round_trip(x, q.format, seed, implementation="reference")
    np.testing.assert_allclose(q.scales, expected.scales, rtol=2**-22)
    assert (q.values.dtype, q.values.shape) == (expected.values.dtype, expected.values.shape)
    assert np.mean(np.asarray(dequantize(q) != y)) < 1e-3


@pytest.mark.parametrize(
    ("format", "dtype", "shape"),
    [
        ("int8", jnp.bfloat16, (256, 256)),
        ("int8", jnp.float16, (1001,)),
        ("int8", jnp.float32, (32,)),
        ("int4", jnp.bfloat16, (2, 64, 130)),
        ("int4", jnp.float32, ()),
        ("fp8", jnp.bfloat16, (17, 1001)),
        ("fp8", jnp.float32, (128, 3)),
    ],
)
def test_round_trip(backend, format, dtype, shape):
    x = jnp.asarray(normal(0, *shape) * np.exp(normal(1, *shape[-1:], scale=2)), dtype)
    q, y = round_trip(x, format, **backend)
    assert (q.shape, q.dtype, q.format) == (shape, dtype, format)
    assert_within_half_a_step(y, x, format)
    assert_matches_reference(q, x)


@pytest.mark.parametrize("shape", [(3 * 128, 1100), (17 * 128, 8)], ids=["wide", "deep"])
def test_tpu_tiles_with_ragged_edges(shape):
    x = jnp.asarray(normal(0, *shape))
    q, y = round_trip(x, "int4", 5, **options_of("tpu"))
    assert_matches_reference(q, x, 5)
    assert_same_bits(y, dequantize(q))


@pytest.mark.parametrize("format", FORMATS)
def test_extreme_and_non_finite_blocks(backend, format):
    x = normal(0, 128, 8) * np.float32([1e5, 1e-9, 0, 1e30, 1e-30, 1, 1, 1])
    x[3, 5], x[70, 6], x[127, 7] = np.nan, np.inf, -np.inf
    x = jnp.asarray(x, jnp.bfloat16)
    _, y = round_trip(x, format, **backend)
    assert_within_half_a_step(y[:, :5], x[:, :5], format)
    assert not np.asarray(y[:, 2]).any()
    assert not np.isfinite(np.asarray(y[:, 5:], np.float32)).any()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32])
def test_the_largest_float_stays_finite(format, dtype):
    x = jnp.array([1, -1, 0.5], dtype) * jnp.finfo(dtype).max
    assert_within_half_a_step(round_trip(x, format)[1], x, format)


def test_empty_array(backend):
    for shape in [(0,), (0, 4), (128, 0)]:
        assert round_trip(jnp.zeros(shape), "int4", **backend)[1].shape == shape


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_an_array_on_explicit_axes(wrap):
    x = jnp.asarray(normal(0, 64, 64))
    sharded = jax.device_put(x, jax.NamedSharding(mesh(explicit=True), P("data")))
    assert_within_half_a_step(wrap(lambda x: dequantize(quantize(x, "int4")))(sharded), x, "int4")


def test_float64_keeps_its_range():
    with jax.enable_x64():
        x = jnp.asarray(normal(0, 200).astype(np.float64) * 1e200)
        assert_within_half_a_step(round_trip(x, "int8")[1], x, "int8")
        with pytest.raises(ValueError, match="compute in float32"):
            quantize(x, "int8", **options_of("tpu"))


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_random_rounding_matches_the_reference(backend, format):
    x = jnp.asarray(normal(0, 256, 130), jnp.bfloat16)
    assert_matches_reference(round_trip(x, format, 7, **backend)[0], x, 7)


def test_random_rounding_is_unbiased_and_independent():
    x = jnp.full((128, 4), 0.3).at[0].set(7).at[1].set(0)  # The step is 1.
    draws = np.asarray(jax.vmap(lambda s: round_trip(x, "int4", s)[1])(jnp.arange(2000)))
    assert not draws[:, 1].any()
    ups = draws[:, 2:].reshape(2000, -1)
    np.testing.assert_allclose(np.unique(ups), [0, 1], atol=1e-6)
    deviation = np.sqrt(0.3 * 0.7)
    assert abs(ups.mean() - 0.3) < 4 * deviation / np.sqrt(ups.size)
    assert np.abs(ups.mean(axis=0) - 0.3).max() < 5 * deviation / np.sqrt(2000)
    # Noise shared by the elements of one draw would make their mean vary far more.
    assert 0.9 < ups.mean(axis=1).std() * np.sqrt(ups.shape[1]) / deviation < 1.1


def on_devices(fn, devices, out_specs=None, **sizes):
    axes = P(tuple(sizes) or "data")
    on = mesh(**sizes or {"data": devices})
    return jax.jit(jax.shard_map(fn, mesh=on, in_specs=axes, out_specs=out_specs or axes))


def shards_of(devices, shape, dtype=jnp.bfloat16):
    """Each device's shard has a scale of its own, so a block that mixed two would be seen."""
    sizes = 10.0 ** np.arange(devices).reshape(-1, *[1] * len(shape)) / 100
    return jnp.asarray(normal(0, devices, *shape) * sizes, dtype)


def gathered(shards, format, axis_name="data", sizes=None, **options):
    """What each device ends with."""

    def gather(x):
        return quantized_all_gather(x[0], axis_name, format, **options)[None]

    return jax.block_until_ready(on_devices(gather, len(shards), **sizes or {})(shards))


def expected_gather(shards, format, axis):
    return jnp.concatenate([round_trip(x, format)[1] for x in shards], axis)


@pytest.mark.parametrize(
    ("devices", "shape", "axis", "format", "dtype"),
    [
        (3, (32,), 0, "int8", jnp.float16),
        (6, (1001,), 0, "int8", jnp.float32),
        (8, (128, 24), 0, "int4", jnp.bfloat16),
        (8, (128, 24), 1, "fp8", jnp.bfloat16),
        (3, (4, 32, 5), 1, "int8", jnp.bfloat16),
        (6, (7, 33), -1, "int4", jnp.float32),
    ],
)
def test_all_gather(devices, shape, axis, format, dtype):
    shards = shards_of(devices, shape, dtype)
    results = gathered(shards, format, axis=axis, tiled=True)
    largest = np.concatenate([largest_in_block(x) for x in shards], axis)
    assert_within_half_a_step(results[0], jnp.concatenate(list(shards), axis), format, largest)
    assert_same_bits(list(results), [results[0]] * devices)


@pytest.mark.parametrize("name", ["tpu", GPU])
def test_all_gather_with_kernels(name):
    shards = shards_of(2, (128, 24))
    results = gathered(shards, "int4", axis=1, tiled=True, **options_of(name))
    assert_same_bits(list(results), [expected_gather(shards, "int4", 1)] * 2)


def test_all_gather_stacks_by_default():
    shards = shards_of(4, (5, 3))
    largest = np.stack([largest_in_block(x) for x in shards], 1)
    assert_within_half_a_step(
        gathered(shards, "int8", axis=1)[0], jnp.stack(list(shards), 1), "int8", largest
    )


@pytest.mark.parametrize(("format", "bytes_each"), [("int8", 1), ("int4", 0.5), ("fp8", 1)])
def test_only_codes_and_scales_travel(format, bytes_each):
    gather = on_devices(lambda x: quantized_all_gather(x, "data", format, tiled=True), 8)
    moved = collectives(gather.lower(jnp.zeros((1024, 64), jnp.bfloat16)).compile())
    size = 1024 * 64
    assert {c.dtype: c.bytes for c in moved} == {"s8": size * bytes_each, "f32": size * 4 / 128}


def ring(mode):
    interpret = pltpu.InterpretParams(detect_races=True, dma_execution_mode=mode)
    return {"implementation": "tpu_ring", "interpret": interpret, "tiled": True}


@pytest.mark.parametrize("mode", ["eager", "on_wait"])
@pytest.mark.parametrize(
    ("devices", "shape", "axis", "format"),
    [
        (2, (128, 1152), 1, "fp8"),
        (4, (256, 40), 1, "int4"),
        pytest.param(8, (16500,), 0, "int8", marks=pytest.mark.long),
    ],
)
def test_ring(devices, shape, axis, format, mode, capfd):
    shards = shards_of(devices, shape)
    results = gathered(shards, format, axis=axis, **ring(mode))
    assert_same_bits(list(results), [expected_gather(shards, format, axis)] * devices)
    assert "RACE" not in capfd.readouterr().out


@pytest.mark.parametrize(
    ("axis_name", "rings"), [("b", [[0, 1], [2, 3]]), (("b", "a"), [[0, 2, 1, 3]])]
)
@pytest.mark.long
def test_ring_over_some_axes_of_a_mesh(axis_name, rings):
    shards = shards_of(4, (200,))
    results = gathered(shards, "int8", axis_name, {"a": 2, "b": 2}, **ring("eager"))
    for members in map(np.array, rings):
        expected = expected_gather(shards[members], "int8", 0)
        assert_same_bits(list(results[members]), [expected] * len(members))


def test_gather_in_two_steps_stays_quantized():
    def gather(x):
        secondary = quantize(x[0], "int4").all_gather("a", axis=1)
        assert secondary.shape == (5, 14)
        return quantized_all_gather(secondary, "b", "int4", axis=1, tiled=True)[None]

    shards = shards_of(6, (5, 7))
    expected = expected_gather(shards[np.array([0, 3, 1, 4, 2, 5])], "int4", 1)
    assert_same_bits(on_devices(gather, 6, a=2, b=3)(shards)[0], expected)


def test_gradient_of_the_gather_is_one_exact_reduce_scatter():
    def loss(w, x):
        return (quantized_all_gather(w, "data", "int4", tiled=True) * x).sum()[None]

    w, x = normal(0, 16, 8), normal(1, 8 * 16, 8)
    gradient = jax.jit(jax.grad(lambda w, x: on_devices(loss, 8)(w, x).sum()))
    np.testing.assert_allclose(gradient(w, x), x.reshape(8, 16, 8).sum(0), atol=1e-5)
    assert [c.kind for c in collectives(gradient.lower(w, x).compile())] == ["reduce-scatter"]


@pytest.mark.parametrize(
    ("devices", "shape", "axis", "format"),
    [(8, (128, 64), 1, "int4"), (3, (33, 5), 0, "int8"), (2, (4, 64, 3), 1, "fp8")],
)
def test_psum_scatter(devices, shape, axis, format):
    def scatter(x):
        return quantized_psum_scatter(x[0], "data", format, scatter_dimension=axis, tiled=True)[
            None
        ]

    terms = jnp.asarray(normal(0, devices, *shape), jnp.bfloat16)
    results = on_devices(scatter, devices)(terms)
    assert results.dtype == jnp.float32
    for i, parts in enumerate(np.split(np.asarray(terms, np.float32), devices, axis + 1)):
        expected = sum(np.asarray(round_trip(x, format)[1], np.float64) for x in parts)
        np.testing.assert_allclose(results[i], expected, atol=1e-5)


def test_psum_scatter_rounds_independently_on_each_device():
    term = jnp.full((8, 128, 32), 0.5).at[:, 0].set(7)
    scatter = on_devices(lambda x: quantized_psum_scatter(x, "data", "int4", seed=1)[None], 8)
    sums = np.asarray(scatter(jnp.tile(term, (8, 1, 1))))[:, 1:]
    assert (sums.mean(), sums.var()) == pytest.approx((4, 2), abs=0.06)  # Eight fair coins.


def test_gradient_of_the_sum_is_a_gather():
    scatter = on_devices(lambda x: quantized_psum_scatter(x, "data", "int4", tiled=True), 4)
    weights = normal(1, 8, 3)
    gradient = jax.grad(lambda x: (scatter(x) * weights).sum())(normal(0, 32, 3))
    assert_same_bits(gradient, np.tile(weights, (4, 1)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: quantize(x, "int3"), ValueError, "'int8', 'int4', 'fp8', got 'int3'"),
        (lambda x: quantize(x.astype(int), "int8"), TypeError, "Only floats"),
        (lambda x: quantize(x, "fp8", seed=0), ValueError, "Drop seed"),
        (lambda x: quantize(x, "int8", seed=jax.random.key(0)), TypeError, "jax.random.bits"),
        (lambda x: quantize(x, "int8", implementation="triton"), ValueError, "'tpu_ring', 'gpu'"),
        (lambda x: quantize(x, "int8", implementation="tpu"), ValueError, "need a TPU.*'cpu'"),
        (lambda x: quantize(x, "int8", interpret=True), ValueError, "names none"),
        (lambda x: dequantize(quantize(x, "int8"), implementation="gpu"), ValueError, "Hopper"),
        (dequantize, TypeError, "a result of quantize"),
        (
            lambda x: quantized_all_gather(x, "data", "int8", implementation="tpu_ring"),
            ValueError,
            "need a TPU",
        ),
        (lambda x: quantized_all_gather(x, "data", "int8", axis=3), ValueError, "axis=3"),
        (
            lambda x: quantized_all_gather(quantize(x, "int8"), "data", "int4", tiled=True),
            ValueError,
            "format='int8'",
        ),
        (
            lambda x: quantize(x, "int8").all_gather("data").all_gather("data", axis=1),
            ValueError,
            "gathered along axis 0",
        ),
        (
            lambda x: quantized_psum_scatter(x, "data", "int8", tiled=True),
            ValueError,
            "a multiple of 2",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        on_devices(call, 2).trace(jnp.ones((6, 4)))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_named_kernel_raises_without_a_mesh_too(wrap):
    with pytest.raises(ValueError, match="need a TPU"):
        wrap(functools.partial(quantize, format="int8", implementation="tpu"))(jnp.ones(4))


def test_package_stands_alone():
    check = "import sys, pallas_kernels; assert not {'zero_jax', 'flax'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True, timeout=120)
