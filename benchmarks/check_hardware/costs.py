"""Measures the memory and the time of a step, and the time of the kernels."""

import functools
import gc
from collections.abc import Callable
from typing import Any

import jax
import kernels
import numpy as np
from side_by_side import with_jax

import zero_jax
from check_hardware import workload
from check_hardware.machine import Machine
from check_hardware.results import Result

MIB = 2**20
# The allocator rounds sizes up and leaves gaps, and libraries take some scratch space.
SHARE, SLACK = 0.15, 64 * MIB
REPEATS = 5


def with_zero(zero: zero_jax.Zero, loss_fn: Any) -> tuple[Any, Any]:
    step = zero.step(loss_fn, zero.optimizer(with_jax.clipped_adamw()))
    return step.init, step


def plain_jit(zero: zero_jax.Zero, loss_fn: Any) -> tuple[Any, Any]:
    init, step = with_jax.plain_jit(zero, loss_fn)
    return init, jax.jit(step, donate_argnums=(0, 1))


@functools.cache
def program(machine: Machine, zero: zero_jax.Zero, build: Any) -> tuple[Any, Any]:
    """The `init` of the optimizer and the step of one of those two contenders."""
    return build(zero, workload.model(machine.problem, machine.dtype).loss)


class Training:
    """A contender's arrays, and its step, which is compiled before it first runs."""

    def __init__(self, machine: Machine, setting: workload.Setting, build: Any):
        problem, dtype = machine.problem, machine.dtype
        zero = zero_jax.Zero(**setting, reduce_dtype=dtype)
        init, self.jitted = program(machine, zero, build)
        self.params = zero.shard(workload.weights(problem), dtype)
        self.state = jax.block_until_ready(init(self.params))
        self.tokens = zero.shard_batch(workload.tokens(problem, machine.count))
        self.jitted.lower(self.params, self.state, self.tokens).compile()
        self.losses: list[jax.Array] = []

    def step(self, _: None = None) -> jax.Array:
        self.params, self.state, loss = self.jitted(self.params, self.state, self.tokens)
        self.losses.append(loss)
        return loss

    def resident_bytes(self) -> int:
        """Of the params and the optimizer's state, on one device."""
        arrays = jax.tree.leaves((self.params, self.state))
        resident = [x for x in arrays if x.sharding.memory_kind != "pinned_host"]
        return sum(x.addressable_shards[0].data.nbytes for x in resident)


def planned(machine: Machine, setting: workload.Setting, target: str | None = None) -> Any:
    problem, dtype = machine.problem, machine.dtype
    found = zero_jax.plan(
        workload.shapes(problem),
        workload.model(problem, dtype).loss,
        with_jax.clipped_adamw(),
        target,
        batch=workload.tokens(problem, machine.count),
        dtype=dtype,
        settings=[setting | {"reduce_dtype": dtype}],
    )
    return found.candidates[0]


def allocator() -> dict[str, int]:
    gc.collect()
    return jax.devices()[0].memory_stats() or {}


def peak_of(step: Callable[[], Any], others: int) -> int:
    """The allocator's peak cannot be reset, and compiling or an earlier check may have set it.

    So ballast fills the device up to that mark, and the step then sets a new one.
    """
    before = allocator()
    gap = np.zeros((before["peak_bytes_in_use"] - before["bytes_in_use"]) // 4 + 1, np.float32)
    ballast = jax.block_until_ready(jax.device_put(gap, jax.devices()[0]))
    others += allocator()["bytes_in_use"] - before["bytes_in_use"]
    jax.block_until_ready(step())
    after = allocator()
    ballast.delete()
    # A TPU keeps a program's temporaries in a reservation, apart from the arrays.
    return after["peak_bytes_in_use"] + after.get("peak_bytes_reserved", 0) - others


def memory(machine: Machine, setting: workload.Setting) -> Result:
    plan = planned(machine, setting)
    others = allocator().get("bytes_in_use")
    training = Training(machine, setting, with_zero)
    peak = None if others is None else peak_of(training.step, others)
    state, planned_state = training.resident_bytes(), plan.parts["params"] + plan.parts["optimizer"]

    agrees = abs(state - planned_state) <= 0.01 * planned_state + 1024
    summary = f"state {state / MIB:,.1f} MiB, planned {planned_state / MIB:,.1f}; "
    if peak is None:
        summary += "the allocator reports no peak"
    else:
        agrees &= abs(peak - plan.peak) <= SHARE * plan.peak + SLACK
        summary += f"peak {peak / MIB:,.0f} MiB, planned {plan.peak / MIB:,.0f}"
    figures = {"state": state, "peak": peak, "planned": plan.parts, "allocator": allocator()}
    return Result.judged(agrees, summary, figures)


def _timed(machine: Machine, setting: workload.Setting, build: Any) -> tuple[float, float]:
    """Returns the seconds of a step, and the loss after one update."""
    training = Training(machine, setting, build)
    return kernels.seconds(training.step, None, 3), float(training.losses[1])


def step_time(machine: Machine, setting: workload.Setting) -> Result:
    ours, loss = _timed(machine, setting, with_zero)
    plain, plain_loss = _timed(machine, setting | {"offload": None}, plain_jit)
    figures = {"seconds": ours, "plain_seconds": plain, "loss": loss, "plain_loss": plain_loss}
    if not abs(loss - plain_loss) <= 0.01 * plain_loss:
        return Result("failed", f"loss {loss:.3f}, and {plain_loss:.3f} with plain jit", figures)
    summary = f"{1e3 * ours:,.1f} ms, {ours / plain:.2f} times plain jit's {1e3 * plain:,.1f}"
    return Result("timed", summary, figures)


def codec_time(machine: Machine, format: str, implementation: str) -> Result:
    x = kernels.matrix(machine.matrix_size, machine.dtype)
    copy, rates = (
        kernels.copy_rate(x, REPEATS),
        kernels.codec_rates(x, format, implementation, REPEATS),
    )
    shares = ", ".join(f"{name} {rate / copy:.0%}" for name, rate in rates.items())
    figures = {f"{name}_bytes_per_second": x for name, x in (rates | {"copy": copy}).items()}
    return Result("timed", f"{shares} of a copy's {copy / 1e9:,.1f} GB/s", figures)


def gather_time(machine: Machine, implementation: str) -> Result:
    mesh, x = kernels.all_devices(), kernels.matrix(min(machine.matrix_size, 8192), machine.dtype)
    exact, int8 = (
        kernels.gather_seconds(mesh, x, f, implementation, REPEATS) for f in (None, "int8")
    )
    summary = f"{1e3 * int8:,.2f} ms in int8, and {1e3 * exact:,.2f} in {machine.dtype}"
    return Result("timed", summary, {"seconds": int8, "exact_seconds": exact})
