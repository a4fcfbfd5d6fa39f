"""QLoRA as the GPU's compiler sees it: a layer is decoded at a time, and only codes travel."""

import dataclasses
import functools

import hlo
import jax
import jax.numpy as jnp
import pytest
import qlora_memory
import quantization
import targets

import zero_jax

LAYERS, WIDTH, HIDDEN = 8, 1024, 4096
MATRIX = 2 * WIDTH * HIDDEN  # The bytes of one, decoded.


def test_a_llama_on_two_gpus_holds_and_sends_four_bits_a_weight():
    sizes = {"vocabulary": 512, "layers": LAYERS, "width": WIDTH, "hidden": HIDDEN}
    config = dataclasses.replace(qlora_memory.MODELS["8B"], **sizes, heads=8, key_value_heads=8)
    zero = zero_jax.Zero(3, targets.mesh("H100", data=2), activation_memory=None)
    step, args = qlora_memory.step_for(zero, config, 128, "float16")
    compiled, count = step.lower(*args).compile(), LAYERS * WIDTH * (4 * WIDTH + 3 * HIDDEN)
    base = jax.tree.leaves(args[0]["params"]["layers"])
    assert sum(x.size * x.dtype.itemsize for x in base) / count == pytest.approx(4.25 / 8, rel=0.01)
    assert hlo.temporaries(compiled) < 2 * count / 4
    # The forward pass, its recomputation and the backward pass. One in 16-bit floats would be 2.
    assert 0.5 < sum(hlo.traffic(compiled).values()) / count < 2


def test_one_gpu_does_not_decode_unrolled_layers_ahead_or_keep_them():
    zero = zero_jax.Zero(3, targets.mesh("H100", data=1), activation_memory=None)
    shape = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.float16)
    base = {"up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH), "gain": (WIDTH,)}
    lora = {"a": (WIDTH, 8), "b": (8, HIDDEN)}
    params = {
        name: {key: shape((LAYERS, *x)) for key, x in part.items()}
        for name, part in {"base": base, "lora": lora}.items()
    }
    grad = zero.value_and_grad(quantization.unrolled, wrt="lora")
    args = zero.shard(zero_jax.weights.quantize(params, "nf4")), zero.shard_batch(shape((8, WIDTH)))
    compiled = jax.jit(lambda *xs: grad(*xs)[1]["lora"]).lower(*args).compile()
    assert hlo.temporaries(compiled) < 4 * MATRIX  # Of 16.
