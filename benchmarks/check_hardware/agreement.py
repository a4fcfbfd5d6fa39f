"""Holds training and the kernels on the devices to plain JAX and optax on one CPU device."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import kernels
import numpy as np
import optax
from side_by_side.problem import Problem

import zero_jax
from check_hardware import workload
from check_hardware.machine import Machine
from check_hardware.results import Result
from zero_jax._grad.budget import DeviceMemory
from zero_jax._jaxpr.subjaxprs import notes_in
from zero_jax._passes.activations.summary import Activations

PROBLEM = Problem(layers=2, width=256, hidden=512, vocabulary=512, rows=2, length=32)
STEPS, MAX_NORM = 3, 0.5
# Relative L2 errors. TF32 would miss the first, so float32 matmuls run at full precision.
EXACT, ROUNDED = 3e-4, 5e-2


def optimizer(clip: Callable[[float], Any]) -> optax.GradientTransformation:
    # So large an epsilon keeps Adam from blowing up the rounding of gradients near zero.
    return optax.chain(clip(MAX_NORM), optax.adamw(1e-2, eps=1e-2))


def observed(history: Any, masters: Any, start: Any, moments: Any) -> dict[str, Any]:
    """`history` has the loss and the gradient's norm of each step."""
    losses, norms = np.array(history).T
    changes = jax.tree.map(np.subtract, masters, start)
    return {"losses": losses, "gradient norms": norms, "updates": changes, "moments": moments}


def on_the_cpu(loss_fn: Callable[..., Any], start: Any, devices: int) -> dict[str, Any]:
    tx = optimizer(optax.clip_by_global_norm)

    @jax.jit
    def step(params: Any, state: Any, tokens: jax.Array) -> Any:
        loss, grads = jax.value_and_grad(loss_fn)(params, tokens)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, (loss, optax.tree.norm(grads))

    cpu, history = jax.devices("cpu")[0], []
    with jax.default_device(cpu):
        params = jax.device_put(start, cpu)
        state = jax.device_put(tx.init(params), cpu)
        for i in range(STEPS):
            params, state, figures = step(params, state, workload.tokens(PROBLEM, devices, i))
            history.append(figures)
    history, params, state = jax.device_get((history, params, state))
    return observed(history, params, start, optax.tree.get(state, "mu"))


@functools.cache
def _reference(devices: int) -> dict[str, Any]:
    return on_the_cpu(workload.model(PROBLEM, "float32").loss, workload.weights(PROBLEM), devices)


def program(zero: zero_jax.Zero, dtype: str, microbatches: int) -> tuple[Any, Any]:
    """Returns the function that makes the optimizer's state, and the step."""
    tx = zero.optimizer(optimizer(zero_jax.clip_by_global_norm))
    grad_fn = zero.value_and_grad(workload.model(PROBLEM, dtype).loss, microbatches=microbatches)

    def step(params: Any, state: Any, tokens: jax.Array) -> Any:
        with jax.default_matmul_precision("highest" if dtype == "float32" else None):
            loss, grads = grad_fn(params, tokens)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    return tx.init, jax.jit(step, donate_argnums=(0, 1))


def _errors(actual: dict[str, Any], expected: dict[str, Any]) -> dict[str, float]:
    """For each quantity, the relative error of its worst array."""

    def error(a: np.ndarray, e: np.ndarray) -> float:
        return float(np.linalg.norm(np.subtract(a, e, dtype=np.float64)) / np.linalg.norm(e))

    each = jax.tree.map(error, actual, expected)
    return {name: float(np.max(jax.tree.leaves(x))) for name, x in each.items()}  # Keeps a NaN.


def training(
    machine: Machine, setting: workload.Setting, dtype: str = "float32", microbatches: int = 1
) -> Result:
    if dtype not in ("float32", machine.dtype):
        return Result("skipped", f"{machine.kind} has no {dtype} matmuls")
    zero = zero_jax.Zero(**setting, pad=setting["stage"] == 3)
    limit = EXACT if dtype == "float32" and not zero.quantize_weights else ROUNDED
    params = zero.shard(workload.weights(PROBLEM), dtype)
    return compared(machine, zero, *program(zero, dtype, microbatches), params, limit)


def on_the_devices(
    machine: Machine, zero: zero_jax.Zero, init: Any, step: Any, params: Any
) -> tuple[Any, Any, list[tuple[float, float]]]:
    state, history = init(params), []
    for i in range(STEPS):
        tokens = zero.shard_batch(workload.tokens(PROBLEM, machine.count, i))
        params, state, loss = jax.block_until_ready(step(params, state, tokens))
        history.append((float(loss), float(zero_jax.metrics(state).grad_norm)))
    return params, state, history


def compared(
    machine: Machine, zero: zero_jax.Zero, init: Any, step: Any, params: Any, limit: float
) -> Result:
    params, state, history = on_the_devices(machine, zero, init, step, params)
    state, params = zero.unshard((state, params))
    masters, moments = zero_jax.master_params(state, params), optax.tree.get(state.inner, "mu")
    actual = observed(history, masters, workload.weights(PROBLEM), moments)
    return judged(actual, _reference(machine.count), limit)


def judged(actual: dict[str, Any], expected: dict[str, Any], limit: float) -> Result:
    errors = _errors(actual, expected)
    name, worst = list(errors.items())[np.argmax(list(errors.values()))]
    summary = f"error {worst:.1e} in the {name}, limit {limit:.0e}"
    return Result.judged(worst <= limit, summary, errors | {"limit": limit})


def budget(machine: Machine) -> Result:
    """Holds a gradient whose activations are tiled and offloaded to the one as written."""
    problem = dataclasses.replace(
        PROBLEM, layers=8, width=128, hidden=512, rows=1, length=255 if machine.is_cpu else 1023
    )
    loss_fn, tokens = (
        workload.model(problem, "float32").loss,
        workload.tokens(problem, machine.count),
    )
    zero = zero_jax.Zero(3, activation_memory=DeviceMemory(1))  # type: ignore[arg-type]
    args = zero.shard(workload.weights(problem)), zero.shard_batch(tokens)
    with jax.default_matmul_precision("highest"):
        traced = jax.jit(zero.value_and_grad(loss_fn)).trace(*args)
        actual = zero.unshard(traced.lower().compile()(*args))
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(
            jax.jit(jax.value_and_grad(loss_fn))(workload.weights(problem), tokens)
        )
    (summary,), error = (
        notes_in(traced.jaxpr, Activations),
        _errors({"": actual}, {"": expected})[""],
    )
    text = f"error {error:.1e}, limit {EXACT:.0e}. {summary.changes()}"
    return Result.judged(error <= EXACT and bool(summary.tiled), text, {"error": error})


def codec(machine: Machine, format: str, implementation: str) -> Result:
    kernels.check_codec(format, implementation, machine.dtype)
    return Result("passed", "quantize and dequantize give the CPU's values")


def gather(machine: Machine, implementation: str) -> Result:
    for format in kernels.FORMATS:
        kernels.check_gather(kernels.all_devices(), format, implementation)
    return Result("passed", f"{machine.count} devices get the CPU's values in every format")
