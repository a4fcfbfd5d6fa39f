"""The real compilers keep to a budget. Nothing is run."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import pytest
import targets
import textbook

from zero_jax import Zero, report

CONFIG = dataclasses.replace(
    textbook.LLAMA_3_8B,
    layers=16,
    width=1024,
    hidden=3584,
    heads=8,
    key_value_heads=2,
    vocabulary=32000,
)
GIB = 2**30


def step(chip, length, rows=8, **options):
    zero = Zero(3, targets.mesh(chip), **options)
    params = zero.shard(textbook.shapes(CONFIG), jnp.bfloat16)
    tokens = zero.shard_batch(jax.ShapeDtypeStruct((rows, length + 1), jnp.int32))
    return (
        zero,
        jax.jit(zero.value_and_grad(functools.partial(textbook.loss, CONFIG, ()))),
        params,
        tokens,
    )


@pytest.mark.parametrize("chip", ["v5e", "h100"])
def test_what_does_not_fit_as_written_fits_by_default(chip):
    found = report(*step(chip, 16384), strict=True)
    (summary,), memory = found.activations, targets.need(f"8x{chip}").memory
    assert summary.as_written > 2 * memory > 2 * found.memory.peak
    assert 0.5 * summary.estimate < found.memory.temporaries <= 1.1 * summary.budget


def test_activations_wait_on_the_host_and_come_back_beside_a_layer():
    zero, grad_fn, *args = step("h100", 65536, activation_memory=3 * GIB)
    compiled = grad_fn.lower(*args).compile()
    boundaries = CONFIG.layers * 65536 * CONFIG.width * 2
    assert compiled.memory_analysis().host_temp_size_in_bytes == boundaries
    assert compiled.memory_analysis().temp_size_in_bytes <= 1.1 * zero.activation_memory
    between = re.findall(
        r"%dynamic-slice-start\S* = (.*?)%dynamic-slice-done", compiled.as_text(), re.S
    )
    assert any(" while(" in x or "gemm" in x for x in between)


def test_one_row_over_all_devices():
    found = report(*step("h100", 2**17, rows=1, sequence_axes="data", activation_memory=2 * GIB))
    assert found.memory.temporaries <= 1.1 * 2 * GIB
    sent = {
        kind: sum(x.bytes for x in found.collectives if x.kind == kind)
        for kind in ("all-gather", "all-to-all")
    }
    weights = sum(2 * x.size for x in jax.tree.leaves(textbook.shapes(CONFIG)))
    assert sent["all-gather"] <= 2 * weights < sent["all-to-all"]
