"""Reads `scheduler`, and builds the optax schedule that gives DeepSpeed's rates.

A schedule takes the number of updates applied so far. DeepSpeed's schedulers count from -1.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from zero_jax._deepspeed import kinds
from zero_jax._deepspeed.optimizers import Optimizer
from zero_jax._deepspeed.section import REQUIRED, Section

Params = dict[str, Any]

_STEPS, _POSITIVE = kinds.integer(0, 2**31 - 1), kinds.integer(1, 2**31 - 1)
_WARMUP = {
    "warmup_num_steps": (_STEPS, 1000),
    "warmup_type": (kinds.choice(["log", "linear"]), "log"),
}
_MOMENTUM = {
    "cycle_momentum": (kinds.flag, True),
    "cycle_min_mom": (kinds.fraction, 0.8),
    "cycle_max_mom": (kinds.fraction, 0.9),
    "decay_mom_rate": (kinds.number, 0.0),
}
# Each scheduler's params, with their kinds and DeepSpeed's defaults.
_PARAMS: dict[str, dict[str, tuple[kinds.Kind, Any]]] = {
    "WarmupLR": {
        **_WARMUP,
        "warmup_min_lr": (kinds.number, 0.0),
        "warmup_max_lr": (kinds.number, None),
    },
    "WarmupDecayLR": {
        **_WARMUP,
        "total_num_steps": (_POSITIVE, REQUIRED),
        "warmup_min_lr": (kinds.number, 0.0),
        "warmup_max_lr": (kinds.number, 1e-3),
    },
    "WarmupCosineLR": {
        **_WARMUP,
        "total_num_steps": (_POSITIVE, REQUIRED),
        "warmup_min_ratio": (kinds.number, 0.0),
        "cos_min_ratio": (kinds.number, 1e-4),
    },
    "OneCycle": {
        "cycle_min_lr": (kinds.number, REQUIRED),
        "cycle_max_lr": (kinds.number, REQUIRED),
        "cycle_first_step_size": (_POSITIVE, 2000),
        "cycle_second_step_size": (_STEPS, None),
        "cycle_first_stair_count": (_STEPS, 0),
        "cycle_second_stair_count": (_STEPS, None),
        "decay_step_size": (_STEPS, 0),
        "decay_lr_rate": (kinds.number, 0.0),
        **_MOMENTUM,
    },
    "LRRangeTest": {
        "lr_range_test_min_lr": (kinds.number, 1e-3),
        "lr_range_test_step_size": (_POSITIVE, 2000),
        "lr_range_test_step_rate": (kinds.number, 1.0),
        "lr_range_test_staircase": (kinds.flag, False),
    },
}


@dataclasses.dataclass(frozen=True)
class Scheduler:
    """A scheduler's name and all of its params. None stands for a default that follows others."""

    name: str
    params: Params

    @property
    def cycles_momentum(self) -> bool:
        return bool(self.params.get("cycle_momentum"))


def read(root: Section, optimizer: Optimizer | None) -> tuple[Scheduler | None, float | None]:
    """Returns the scheduler, and the rate of the optimizer or else of the keyword `lr`."""
    section = root.section("scheduler")
    lr = optimizer.params["lr"] if optimizer else None
    of_optimizer = root.section("optimizer").section("params")  # Empty if there is none.
    if not section:
        if not optimizer and "lr" in root.keywords.given:
            lr = of_optimizer.get("lr", kinds.number)
        return None, lr
    name = section.type(_PARAMS, "remove the section and pass optimizer= with a schedule")
    given = section.section("params")
    section.close()
    if given.get("last_batch_iteration", kinds.integer(-1), -1, fill=-1) != -1:
        advice = "Remove it. A restored optimizer state brings its place in the schedule along."
        raise given.refuse("last_batch_iteration", advice)

    # To Transformers, a warmup_max_lr of "auto" means the learning rate, wherever that is given.
    keywords, has_lr = root.keywords.given, "lr" in of_optimizer
    peak: dict[str, Any] = {}
    if "warmup_max_lr" not in keywords:
        peak = {"fill": lr} if has_lr or (optimizer and "lr" not in keywords) else {"keyword": "lr"}
    params = {
        key: given.get(key, kind, default, **(peak if key == "warmup_max_lr" else {}))
        for key, (kind, default) in _PARAMS[name].items()
    }
    follows_lr = name == "WarmupCosineLR" or (name == "WarmupLR" and "warmup_max_lr" not in given)
    if follows_lr and not optimizer:
        lr = of_optimizer.get("lr", kinds.number)
    if optimizer and not follows_lr:
        for key, param in [("lr", "lr"), ("muon_lr", "lr"), ("adam_lr", "adam_lr")]:
            if optimizer.params.get(param) != params.get("warmup_max_lr"):
                of_optimizer.ignore(key, f"As in DeepSpeed, {name} overwrites it.")
    if name == "OneCycle":
        _read_momentum(of_optimizer, given, params, optimizer)
    given.close()
    return Scheduler(name, params), lr


def _read_momentum(
    of_optimizer: Section, given: Section, params: Params, optimizer: Optimizer | None
) -> None:
    """Turns off OneCycle's momentum for an optimizer without betas, and notes the unused keys."""
    if optimizer and ("betas" not in optimizer.params or optimizer.name == "Muon"):
        params["cycle_momentum"] = False
        reason = f"As in DeepSpeed, the momentum of {optimizer.name} is not cycled."
        given.ignore_all(dict.fromkeys(_MOMENTUM, reason))
    elif not params["cycle_momentum"]:
        given.ignore_all(dict.fromkeys(list(_MOMENTUM)[1:], "cycle_momentum is false."))
    else:
        of_optimizer.ignore("betas", "As in DeepSpeed, OneCycle overwrites them.")


def rate(scheduler: Scheduler | None, lr: Any) -> optax.Schedule:
    """The schedule for weights whose optimizer has the rate `lr`."""
    if scheduler is None:
        return optax.constant_schedule(lr)
    formula = {
        "WarmupLR": _warmup,
        "WarmupDecayLR": _warmup,
        "WarmupCosineLR": _cosine,
        "OneCycle": _one_cycle,
        "LRRangeTest": _range_test,
    }[scheduler.name]
    return lambda count: formula(scheduler.params, lr, jnp.asarray(count))


def momentum(scheduler: Scheduler | None) -> optax.Schedule | None:
    """The schedule of the first beta, if there is one."""
    if scheduler is None or not scheduler.cycles_momentum:
        return None
    return functools.partial(_cycled_momentum, scheduler.params)


def _ramp(p: Params, index: jax.Array) -> tuple[jax.Array, int]:
    """How far the warm-up has come, from 0 to 1, and its length."""
    length, index = max(2, p["warmup_num_steps"]), jnp.maximum(index, 0)
    ramp = jnp.log1p(index) / math.log(length) if p["warmup_type"] == "log" else index / length
    return ramp, length


def _warmup(p: Params, lr: float, count: jax.Array) -> jax.Array:
    index, low = count - 1, p["warmup_min_lr"]
    high = lr if p["warmup_max_lr"] is None else p["warmup_max_lr"]
    ramp, length = _ramp(p, index)
    after: Any = 1
    if last := p.get("total_num_steps"):
        after = jnp.maximum(0, (last - index) / max(1, last - length))
    return low + (high - low) * jnp.where(index < length, ramp, after)


def _cosine(p: Params, lr: float, count: jax.Array) -> jax.Array:
    index, start, end = count - 1, p["warmup_min_ratio"], p["cos_min_ratio"]
    ramp, length = _ramp(p, index)
    span = max(1, p["total_num_steps"] - length)
    # (1 + cos(pi * progress)) / 2, in a form that keeps its float32 digits as it nears zero.
    wave = jnp.sin(math.pi / 2 * jnp.maximum(0, span - (count - length)) / span) ** 2
    ratio = jnp.where(index < length, start + (1 - start) * ramp, end + (1 - end) * wave)
    return lr * jnp.where(index < 0, 0, ratio)


def _cycle(p: Params, count: jax.Array) -> tuple[jax.Array, Any]:
    """The height in the cycle, from 0 to 1 and back, and how many decay periods have followed."""

    def height(steps: jax.Array, length: int, stairs: int) -> jax.Array:
        steps, length = jnp.clip(steps, 0, length), max(1, length)
        return steps * stairs // length / stairs if stairs else steps / length

    up, up_stairs = p["cycle_first_step_size"], p["cycle_first_stair_count"]
    down, down_stairs = p["cycle_second_step_size"], p["cycle_second_stair_count"]
    down = up if down is None else down
    left = up + down - count
    rising = height(count, up, up_stairs)
    falling = height(left, down, up_stairs if down_stairs is None else down_stairs)
    periods = jnp.maximum(0, -left) / p["decay_step_size"] if p["decay_step_size"] else 0
    return jnp.where((count <= up) & (left > 0), rising, falling), periods


def _one_cycle(p: Params, _: float, count: jax.Array) -> jax.Array:
    height, periods = _cycle(p, count)
    low, high = p["cycle_min_lr"], p["cycle_max_lr"]
    return (low + (high - low) * height) / (1 + p["decay_lr_rate"] * periods)


def _cycled_momentum(p: Params, count: jax.Array) -> jax.Array:
    height, periods = _cycle(p, count)
    low, high = p["cycle_min_mom"], p["cycle_max_mom"]
    cycled = (high - (high - low) * height) * (1 + p["decay_mom_rate"] * periods)
    return jnp.where(count == 0, low, cycled)  # The first update alone has the low value.


def _range_test(p: Params, _: float, count: jax.Array) -> jax.Array:
    size = p["lr_range_test_step_size"]
    periods = count // size if p["lr_range_test_staircase"] else count / size
    return p["lr_range_test_min_lr"] * (1 + p["lr_range_test_step_rate"] * periods)
