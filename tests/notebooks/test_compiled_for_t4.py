"""Each notebook's step, and the examples', for Colab's free GPU: compiled, and not run.

It needs the `gpu-compiler` extra and no GPU. Pass `-rP` to see the figures.
"""

import argparse
import dataclasses
import functools

import dpo
import jax
import jax.numpy as jnp
import llama
import llama_config
import numpy as np
import packing
import pytest
import training_options
from cells import FINETUNE, LONG, PLUS_PLUS, STAGES, replaced, sources
from compiling import define_smollm2, on_chips, usual_compiler  # noqa: F401
from tiny_llama import SETTINGS

import zero_jax
from zero_jax._planning import targets

T4 = targets.named("1xT4")
pytestmark = pytest.mark.skipif(
    bool(T4.missing_compiler),
    reason="not compiled for a T4: the `gpu-compiler` extra is not installed",
)


def compiled_size(step, *args):
    """The bytes that a step takes on the device."""
    compiled = step.lower(*args).compile()
    assert {x.device_kind for x in jax.tree.leaves(compiled.output_shardings)[0].device_set} == {
        "Tesla T4"
    }
    memory = compiled.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    size = memory.argument_size_in_bytes + memory.temp_size_in_bytes + results
    print(f"{size / 2**30:.2f} GiB of {T4.memory / 2**30:.2f}")
    return size


def tokens(zero, *shape):
    return zero.shard_batch(jax.ShapeDtypeStruct(shape, jnp.int32))


@pytest.mark.parametrize(("target", "offload"), [("1xT4", "optimizer"), ("2xT4", None)])
def test_stages(target, offload):
    cells, names = on_chips(STAGES, target)
    plain = cells["plain"].partition("def train_plain")[0]
    exec(plain.partition("\n")[2], names)  # Its first line would set the precision for good.
    # The loop up to its first step, on shapes.
    loop = cells["loop"].partition("    losses = []")[0] + "    return step, params, opt_state"
    loop = replaced(
        loop,
        "zero.init(model.init, jax.random.key(0), inputs[0])",
        "zero.shard(jax.eval_shape(model.init, jax.random.key(0), inputs[0]))",
    )
    exec(replaced(loop, "tx.init(params)", "zero.shard(jax.eval_shape(tx.init, params))"), names)
    zero = zero_jax.Zero(3, jax.sharding.Mesh(names["chips"], ("data",)), offload=offload)
    batch = zero.shard_batch(jax.eval_shape(lambda: names["batches"][0]))
    with jax.default_matmul_precision("highest"):
        assert compiled_size(*names["train"](zero), batch) < T4.memory


@pytest.mark.parametrize(("lora", "quantize", "size"), [(0, None, "360M"), (8, "nf4", "1.7B")])
def test_finetune_fits_in_float16(lora, quantize, size):
    cells, names = on_chips(FINETUNE, "1xT4")
    choices = replaced(cells["choices"], "LORA = 0", f"LORA = {lora}")
    exec(replaced(choices, "QUANTIZE = None", f"QUANTIZE = {quantize!r}"), names)
    assert size in names["MODEL"] and names["DTYPE"] == jnp.float16
    define_smollm2(size, cells, names)
    exec(cells["plan"].partition("\n")[0], names)
    load = cells["load"].splitlines()
    starts = ("zero = ", "like = ", "tx = ", "step = ")
    exec("\n".join(line for line in load if line.startswith(starts)), names)
    zero, step, like = names["zero"], names["step"], names["like"]
    batch = tokens(zero, names["ROWS"], names["CONTEXT"] + 1)
    assert compiled_size(step, like, step.init(like), batch) < T4.memory


def test_zero_plus_plus():
    """On one T4 the notebook trains on the CPU, and only times plain JAX on the GPU."""
    cells, names = on_chips(PLUS_PLUS, "8xT4")
    names["rng"] = np.random.default_rng(0)
    exec(cells["model"] + "\n" + cells["kernels"], names)
    zero, batches, one = list(names["zeros"].values())[-1], names["batches"], names["one"]
    tx, step = names["make_step"](zero)
    shapes = jax.eval_shape(names["Model"]().init, jax.random.key(0), batches[0, :, :-1])
    params, batch = zero.shard(shapes, jnp.bfloat16), jax.eval_shape(lambda: batches[0])
    args = params, zero.shard(jax.eval_shape(tx.init, params)), zero.shard_batch(batch)
    assert compiled_size(step, *args) < T4.memory

    assert not names["can_run"]("gpu", one[0])
    sharding = jax.NamedSharding(jax.sharding.Mesh(one, ("data",)), jax.P("data"))
    x = jax.ShapeDtypeStruct((1024, 1024), jnp.bfloat16, sharding=sharding)
    round_trip = functools.partial(names["round_trip"], implementation="reference")
    every_format = names["on"](one, lambda x: [round_trip(x, f) for f in ("int8", "fp8", "int4")])
    assert compiled_size(every_format, x) < T4.memory


def test_long_sequences():
    cells, names = sources(LONG), {"found": list(T4.mesh().devices)}
    exec(replaced(cells["devices"], "jax.devices()[:1]", "found"), names)
    exec(replaced(cells["model"], "jax.jit(Model().init)(", "jax.eval_shape(Model().init, "), names)
    exec(cells["lengths"].partition("reports = ")[0], names)
    found = names["report"](names["LENGTHS"][-1], names["BUDGET"])
    assert found.activations[0].tiled and found.memory.temporaries < 256 * 2**20


def test_the_examples_choose_a_dtype_that_compiles():
    """DPO's step has the packed rows and the optimizer of `finetune.py` too."""
    zero = zero_jax.Zero(3, T4.mesh(), pad=True)
    dtype = training_options.dtype_for(zero.mesh.devices.flat[0])
    config = llama_config.parse(SETTINGS | {"model_type": "mistral", "sliding_window": 8})
    model = llama.Llama(dataclasses.replace(config, dtype=dtype, biases=True, head_norms=True))
    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 1), int))["params"]
    tx = training_options.optimizer(zero, argparse.Namespace(learning_rate=1e-4, dtype=dtype))
    step = zero.step(functools.partial(dpo.loss, model, 0.1), tx)
    rows = zero.shard_batch(jax.eval_shape(lambda: packing.arrays([[]] * 4, 33)))
    params = zero.shard(shapes, dtype)
    assert compiled_size(step, params, step.init(params), rows, params) < T4.memory
