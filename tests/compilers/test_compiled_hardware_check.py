"""What `make check-hardware` runs on H100s compiles for them, at its size. Nothing is run."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import kernels
import pytest
import targets
from check_hardware import agreement, costs, one_chip, workload
from check_hardware.__main__ import SETTINGS
from check_hardware.machine import Machine

from zero_jax import Zero, report

H100 = Machine("gpu", "NVIDIA H100 80GB HBM3", 1, 60 * 2**30, kernels="gpu")
QUANTIZED = {"stage": 3, "quantize_weights": "int8", "quantize_grads": "int8", "kernels": "gpu"}


def mesh(count):
    return targets.need(f"{count}xH100").mesh()


def compiled(zero, problem, dtype, init, step):
    params = zero.shard(workload.shapes(problem), dtype)
    state = zero.shard(jax.eval_shape(init, params))
    tokens = workload.tokens(problem, zero.mesh.size)
    batch = zero.shard_batch(jax.ShapeDtypeStruct(tokens.shape, tokens.dtype))
    return step.lower(params, state, batch).compile()


@pytest.mark.parametrize(
    ("count", "setting"), [(1, SETTINGS["offload all"]), (8, QUANTIZED)], ids=["offload", "ZeRO++"]
)
def test_float32_is_compared_without_tf32(count, setting):
    zero = Zero(mesh=mesh(count), **setting, pad=True)
    program = agreement.program(zero, "float32", 1)
    lines = compiled(zero, agreement.PROBLEM, "float32", *program).as_text().splitlines()
    matmuls = [line for line in lines if re.search(r' dot\(|call_target="__cublas', line)]
    assert len(matmuls) > 10
    assert [line for line in matmuls if "highest" not in line.lower()] == []


@pytest.mark.parametrize(("count", "name"), [(1, "offload optimizer"), (8, "stage 3")])
def test_the_measured_step_is_the_planned_one(count, name):
    machine = dataclasses.replace(H100, count=count)
    zero = Zero(mesh=mesh(count), **SETTINGS[name], reduce_dtype=machine.dtype)
    program = costs.program(machine, zero, costs.with_zero)
    stats = compiled(zero, machine.problem, machine.dtype, *program).memory_analysis()
    plan = costs.planned(machine, SETTINGS[name], f"{count}xH100")
    assert stats.argument_size_in_bytes + stats.temp_size_in_bytes == pytest.approx(plan.peak, 0.02)
    assert 4 * costs.SLACK < plan.peak < 4 * 2**30


def test_the_peak_under_offload_stays_within_its_limit_at_both_depths():
    zero, peaks = Zero(mesh=mesh(1), **one_chip.OFFLOAD_ALL), []
    for layers in one_chip.DEPTHS:
        problem = one_chip.problem_at(H100, layers)
        step = one_chip.offloaded_step(zero, problem, H100.dtype)
        params = zero.shard(workload.shapes(problem), H100.dtype)
        batch = zero.shard_batch(jax.ShapeDtypeStruct((1, problem.length + 1), jnp.int32))
        peaks.append(report(zero, step, params, step.init(params), batch).memory.peak)
    assert peaks[1] - peaks[0] < one_chip.most_growth(H100) / 2


@pytest.mark.parametrize("format", kernels.FORMATS)
def test_the_kernels(format):
    one, eight = (jax.NamedSharding(mesh(count), jax.P()) for count in (1, 8))
    pack, unpack = kernels.codec(format, "gpu")
    for shape in (*kernels.SHAPES, (H100.matrix_size,) * 2):
        x = jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=one)
        packed = pack.lower(x, seed=None if format == "fp8" else 3).compile()
        assert "mosaic_gpu" in packed.as_text()
        assert "mosaic_gpu" in unpack.lower(packed.out_info).compile().as_text()
    shards = jax.ShapeDtypeStruct(
        (2048, 512), jnp.float32, sharding=eight.update(spec=jax.P("data"))
    )
    assert (
        "mosaic_gpu" in kernels.gather(eight.mesh, format, "gpu").lower(shards).compile().as_text()
    )
