"""The real compilers accept each kernel, alone and in a training step. Nothing is run."""

import collections
import functools
import math
import re

import jax
import jax.numpy as jnp
import optax
import pytest
import targets
from gpt import GPT, Config
from helpers import train_step
from jax import P

from pallas_kernels import dequantize, quantize, quantized_all_gather
from zero_jax import Zero

CASES = [
    ("int8", (2048, 2176), jnp.bfloat16),
    ("int4", (2048, 4096), jnp.float32),
    ("fp8", (512, 1024), jnp.bfloat16),
    ("int4", (1001,), jnp.float16),
    ("int8", (128, 48), jnp.float32),
    ("fp8", (), jnp.bfloat16),
]
KERNELS = [(target, "tpu") for target in targets.TPUS] + [("h100", "gpu")]


def compiled_on(target, fn, *types):
    """Compiles `fn` for each device's own arrays."""
    mesh = targets.mesh(target)
    sharding = jax.NamedSharding(mesh, P("data"))
    args = [jax.ShapeDtypeStruct((8, *shape), dtype, sharding=sharding) for shape, dtype in types]

    def local(*args):
        return jax.tree.map(lambda y: y[None], fn(*(x[0] for x in args)))

    each = jax.shard_map(local, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    return jax.jit(each).lower(*args).compile()


def kernels(compiled):
    """Counts the kernels in a program by name."""
    lines = compiled.as_text().splitlines()
    calls = [line for line in lines if re.search('call_target="(tpu_custom|mosaic_gpu)', line)]
    names = (re.search(r"[%/](quantize|dequantize|ring_gather)\b", line)[1] for line in calls)
    return collections.Counter(names)


@pytest.mark.parametrize(("target", "implementation"), KERNELS)
def test_quantize_and_dequantize(target, implementation):
    def round_trips(*arrays):
        for (format, _, _), x in zip(CASES, arrays, strict=True):
            for seed in (None,) if format == "fp8" else (None, 3):
                q = quantize(x, format, seed=seed, implementation=implementation)
                yield dequantize(q, implementation=implementation)

    compiled = compiled_on(target, lambda *xs: list(round_trips(*xs)), *(c[1:] for c in CASES))
    assert kernels(compiled) == {"quantize": 10, "dequantize": 10}


@pytest.mark.parametrize("target", targets.TPUS)
def test_ring(target):
    def gathers(*arrays):
        return [
            quantized_all_gather(
                x, "data", format, axis=-(i % 2), tiled=bool(x.ndim), implementation="tpu_ring"
            )
            for i, ((format, _, _), x) in enumerate(zip(CASES, arrays, strict=True))
        ]

    compiled = compiled_on(target, gathers, *(case[1:] for case in CASES))
    assert kernels(compiled) == {"quantize": 6, "ring_gather": 6}
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize(
    ("target", "choice"), KERNELS + [(target, "tpu_ring") for target in targets.TPUS]
)
def test_training_step(target, choice):
    zero = Zero(
        3,
        targets.mesh(target, host=2, device=4),
        shard_axes=("host", "device"),
        secondary_axes="device",
        quantize_weights="int8",
        quantize_grads="int4",
        kernels=choice,
    )
    model, tokens = GPT(Config(128, 2, 128, remat=True)), jax.ShapeDtypeStruct((8, 17), jnp.int32)
    params = zero.shard(jax.eval_shape(model.init, jax.random.key(0), tokens), jnp.bfloat16)
    tx = zero.optimizer(optax.adamw(1e-3))
    args = params, zero.shard(jax.eval_shape(tx.init, params)), zero.shard_batch(tokens)
    compiled = jax.jit(train_step(zero.value_and_grad(model.loss), tx)).lower(*args).compile()
    # Six uses of matrices, each quantized once, and its gradient in two hops. The four in a
    # layer are gathered twice.
    expected = collections.Counter(quantize=6 + 12, dequantize=12)
    expected["ring_gather" if choice == "tpu_ring" else "dequantize"] += 10
    assert kernels(compiled) == expected


@pytest.mark.parametrize(("target", "kernel"), KERNELS)
class TestAuto:
    """`auto` takes a kernel exactly where it saves a pass or a buffer."""

    def test_quantize_reads_its_input_once(self, target, kernel):
        def readers(implementation):
            fn = functools.partial(quantize, format="int8", implementation=implementation)
            compiled = compiled_on(target, fn, ((8192, 8192), jnp.bfloat16))
            return kernels(compiled), passes_over(compiled, 8192**2)

        assert readers("auto") == readers(kernel) == ({"quantize": 1}, 1)
        assert readers("reference")[1] >= 2

    @pytest.mark.parametrize(("format", "rows"), [("int8", 2048), ("int4", 2048), ("int8", 2000)])
    def test_dequantize_needs_the_least_memory(self, target, kernel, format, rows):
        def product(implementation):
            def fn(x, w):
                q = quantize(w, format).all_gather("data")
                return x @ dequantize(q, implementation=implementation)

            types = ((128, 8 * rows), jnp.bfloat16), ((rows, 8192), jnp.bfloat16)
            return compiled_on(target, fn, *types)

        plain, by_kernel = (
            product(name).memory_analysis().temp_size_in_bytes for name in ("reference", kernel)
        )
        saves_a_buffer = plain - by_kernel > 8 * rows * 8192 / 2
        assert kernels(product("auto"))["dequantize"] == saves_a_buffer


def passes_over(compiled, size):
    """How many operations of the entry computation read or write an array of `size` elements."""
    entry = compiled.as_text().split("ENTRY")[1].splitlines()[1:]
    defined = [re.match(r"\s*(?:ROOT )?(%\S+) = (.*?) ([\w-]+)\((.*?)\)", line) for line in entry]
    defined = [match for match in defined if match]
    large = {
        name
        for name, type, _, _ in (match.groups() for match in defined)
        for dims in re.findall(r"\[([\d,]+)\]", type)
        if math.prod(map(int, dims.split(","))) >= size
    }
    return sum(
        match[3] in ("fusion", "custom-call", "copy", "reshape")
        and bool(large & {match[1], *re.findall(r"%[\w.-]+", match[4])})
        for match in defined
    )


@pytest.mark.parametrize("target", ["v5e", "h100"])
def test_auto_leaves_a_sharded_array_to_xla(target):
    sharding = jax.NamedSharding(targets.mesh(target), P("data"))
    x = jax.ShapeDtypeStruct((1024, 256), jnp.bfloat16, sharding=sharding)
    assert not kernels(jax.jit(lambda x: dequantize(quantize(x, "int8"))).lower(x).compile())
