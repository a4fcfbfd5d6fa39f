"""Checks what lets one device train a larger model: `zero.step`, offload, the disk and QLoRA."""

import dataclasses
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import llama
import numpy as np
import optax
from side_by_side.problem import Problem

import zero_jax
from check_hardware import agreement, costs, workload
from check_hardware.agreement import PROBLEM
from check_hardware.machine import Machine
from check_hardware.results import Result
from zero_jax._core.quantized import is_quantized

RANK, DEPTHS = 8, (4, 16)
OFFLOAD_ALL: workload.Setting = {"stage": 3, "offload": "all", "activation_memory": None}


def without_tf32(loss_fn: Callable[..., Any]) -> Callable[..., Any]:
    return jax.default_matmul_precision("highest")(loss_fn)


def step_of(zero: zero_jax.Zero, model: llama.Llama, **options: Any) -> Any:
    tx = zero.optimizer(agreement.optimizer(zero_jax.clip_by_global_norm))
    return zero.step(without_tf32(model.loss), tx, **options)


def training(machine: Machine, setting: workload.Setting, microbatches: int = 1) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        offload_dir = folder if setting.get("offload") == "disk" else None
        zero = zero_jax.Zero(**setting, offload_dir=offload_dir, pad=True)
        step = step_of(zero, workload.model(PROBLEM, "float32"), microbatches=microbatches)
        params = zero.shard(workload.weights(PROBLEM))
        return agreement.compared(machine, zero, step.init, step, params, agreement.EXACT)


def adapted() -> tuple[llama.Llama, Any]:
    """A model with adapters, and values for them that give both matrices a gradient."""
    config = dataclasses.replace(workload.model(PROBLEM, "float32").config, lora_rank=RANK)
    model, random = llama.Llama(config), np.random.default_rng(1)
    shapes = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 1), int))["lora"]
    return model, jax.tree.map(lambda x: 0.05 * random.standard_normal(x.shape, x.dtype), shapes)


def qlora(machine: Machine, format: str, setting: workload.Setting) -> Result:
    """The reference trains the same adapters on the base that the CPU decodes."""
    (model, adapters), zero = adapted(), zero_jax.Zero(**setting, pad=True)
    with jax.default_device(jax.devices("cpu")[0]):
        base = jax.device_get(zero_jax.weights.quantize(workload.weights(PROBLEM), format))
        decoded = jax.tree.map(np.asarray, base, is_leaf=is_quantized)
    expected = agreement.on_the_cpu(
        lambda lora, tokens: model.loss(decoded | {"lora": lora}, tokens), adapters, machine.count
    )
    step, params = step_of(zero, model, wrt="lora"), zero.shard(base | {"lora": adapters})
    params, state, history = agreement.on_the_devices(machine, zero, step.init, step, params)
    moments = optax.tree.get(zero.unshard(state).inner, "mu")["lora"]
    actual = agreement.observed(history, zero.unshard(params["lora"]), adapters, moments)
    return agreement.judged(actual, expected, agreement.EXACT)


def problem_at(machine: Machine, layers: int) -> Problem:
    """Its rows are short, since the inputs of the layers stay on the device."""
    return dataclasses.replace(machine.problem, layers=layers, rows=1, length=128)


def offloaded_step(zero: zero_jax.Zero, problem: Problem, dtype: str) -> Any:
    return costs.with_zero(zero, workload.model(problem, dtype).loss)[1]


def most_growth(machine: Machine) -> int:
    """Half of the added layers' weights. To hold them, or their gradients, would take more."""
    shallow, deep = (jax.tree.leaves(workload.shapes(problem_at(machine, n))) for n in DEPTHS)
    added = sum(x.size for x in deep) - sum(x.size for x in shallow)
    return added * jax.numpy.dtype(machine.dtype).itemsize // 2


def _peak(machine: Machine, layers: int) -> int:
    others, problem = costs.allocator()["bytes_in_use"], problem_at(machine, layers)
    zero = zero_jax.Zero(mesh=jax.sharding.Mesh(jax.devices()[:1], "data"), **OFFLOAD_ALL)
    step, tokens = offloaded_step(zero, problem, machine.dtype), workload.tokens(problem, 1)
    params = zero.shard(workload.weights(problem), machine.dtype)
    carried, tokens = [params, step.init(params)], zero.shard_batch(tokens)

    def take() -> jax.Array:
        *carried[:], loss = jax.block_until_ready(step(*carried, tokens))
        return loss

    take()  # Compiles.
    return costs.peak_of(take, others)


def depth(machine: Machine) -> Result:
    if "peak_bytes_in_use" not in costs.allocator():
        return Result("skipped", "the allocator reports no peak")
    (shallow, deep), limit = (_peak(machine, n) for n in DEPTHS), most_growth(machine)
    summary = (
        f"peak {shallow / costs.MIB:,.0f} MiB with {DEPTHS[0]} layers, {deep / costs.MIB:,.0f} "
        f"with {DEPTHS[1]}; it may grow by {limit / costs.MIB:,.0f}"
    )
    figures = {"peaks": dict(zip(DEPTHS, (shallow, deep), strict=True)), "most_growth": limit}
    return Result.judged(deep - shallow <= limit, summary, figures)
