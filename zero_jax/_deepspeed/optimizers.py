"""Reads `optimizer`, and builds the optax transformation that does what DeepSpeed's does."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import optax

from zero_jax._deepspeed import keys, kinds, transformations
from zero_jax._deepspeed.section import Section

_KINDS: dict[str, kinds.Kind] = {
    "betas": kinds.betas,
    "momentum": kinds.fraction,
    **dict.fromkeys(["adam_w_mode", "bias_correction", "eps_inside_sqrt", "nesterov"], kinds.flag),
}
_ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "bias_correction": True}
# Each optimizer's params, apart from `weight_decay`, with DeepSpeed's defaults.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "Adam": _ADAM | {"adam_w_mode": True},
    "AdamW": _ADAM | {"adam_w_mode": True},
    "Lamb": _ADAM | {"eps_inside_sqrt": False, "min_coeff": 0.01, "max_coeff": 10.0},
    "Lion": {"lr": 1e-3, "betas": (0.9, 0.999)},
    "Adagrad": {"lr": 1e-2, "lr_decay": 0.0, "initial_accumulator_value": 0.0, "eps": 1e-10},
    "SGD": {"lr": 1e-3, "momentum": 0.0, "nesterov": False},
    "Muon": {"momentum": 0.95, "betas": (0.9, 0.95), "eps": 1e-10, "adam_w_mode": True},
}


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """An optimizer's name, as DeepSpeed's docs spell it, and all of its params."""

    name: str
    params: dict[str, Any]


def read(root: Section) -> Optimizer | None:
    section = root.section("optimizer")
    if not section:
        return None
    name = section.type(_DEFAULTS, "remove the section and pass optimizer=")
    section.ignore_all({"legacy_fusion": "XLA fuses the update."})
    given = section.section("params")
    section.close()
    given.ignore_all(keys.OPTIMIZER_IGNORED)
    given.refuse_all(keys.OPTIMIZER_REFUSED)
    params = {
        key: given.get(key, _KINDS.get(key, kinds.number), default)
        for key, default in _DEFAULTS[name].items()
    }
    decay = _read_adam(given, name, params) if "adam_w_mode" in params else 0.0
    params["weight_decay"] = given.get("weight_decay", kinds.number, decay)
    if name == "Muon":
        _read_muon(given, params)
    if params.get("nesterov") and params["momentum"] == 0:
        raise ValueError("optimizer.params.nesterov needs optimizer.params.momentum above 0.")
    given.close()
    return Optimizer(name, params)


def _read_adam(given: Section, name: str, params: dict[str, Any]) -> float:
    """Reads the keys that Adam, AdamW and Muon share, and returns the default weight decay."""
    if name == "AdamW" and params["adam_w_mode"] is False:
        given.ignore("adam_w_mode", 'As in DeepSpeed, it only has an effect on "Adam".')
        params["adam_w_mode"] = True
    if given.get("fp32_optimizer_states", kinds.flag, True) is False:
        raise given.refuse("fp32_optimizer_states", "Moments are always float32. Remove it.")
    from_torch = given.get("torch_adam", kinds.flag, False)
    if from_torch and params["adam_w_mode"] and name != "Muon" and "weight_decay" not in given:
        return 0.01  # PyTorch's default.
    given.ignore_all({"torch_adam": keys.OPTIMIZER_IGNORED["fused"]})
    return 0.0


def _read_muon(given: Section, params: dict[str, Any]) -> None:
    given.ignore_all({"ns_method": "Both methods are the same iteration, which runs in float32."})
    shared = given.get("lr", kinds.number, None)
    for name, key, default in [("lr", "muon_lr", 0.02), ("adam_lr", "adam_lr", 3e-4)]:
        params[name] = given.get(key, kinds.number, default if shared is None else shared)
    if "muon_lr" in given and "adam_lr" in given:
        given.ignore("lr", "muon_lr and adam_lr take its place.")


def build(
    optimizer: Optimizer,
    schedule_from: Callable[[float], optax.Schedule],
    momentum: optax.Schedule | None,
) -> optax.GradientTransformation:
    """Returns the optimizer as an optax chain.

    Args:
      optimizer: The config's optimizer.
      schedule_from: Gives the schedule for a group of weights from that group's own rate.
      momentum: The schedule of the first beta, if OneCycle cycles it.
    """
    name, p = optimizer.name, optimizer.params
    rate = schedule_from(p["lr"])
    decay = optax.add_decayed_weights(p["weight_decay"])

    def with_betas(scale_by: Callable[..., Any]) -> optax.GradientTransformation:
        if momentum is None:
            return scale_by(*p["betas"])
        # OneCycle overwrites the second beta as well, always with this value.
        return optax.inject_hyperparams(lambda b1: scale_by(b1, 0.99))(momentum)

    if name == "Muon":
        adam = Optimizer("Adam", p | {"lr": p["adam_lr"], "bias_correction": True})
        muon = optax.chain(
            transformations.scale_by_muon(p["momentum"]), decay, optax.scale_by_learning_rate(rate)
        )
        groups = {"muon": muon, "adam": build(adam, schedule_from, None)}
        return optax.partition(groups, transformations.muon_labels)
    if name == "SGD":
        chain = [decay, *([optax.trace(p["momentum"], p["nesterov"])] if p["momentum"] else [])]
    elif name == "Adagrad":
        chain = [
            decay,
            transformations.scale_by_adagrad(p["initial_accumulator_value"], p["eps"]),
            optax.scale_by_schedule(lambda count: 1 / (1 + p["lr_decay"] * count)),
        ]
    elif name == "Lion":
        chain = [with_betas(optax.scale_by_lion), decay]
    elif name == "Lamb":
        options = {key: value for key, value in p.items() if key not in ("lr", "betas")}
        chain = [with_betas(functools.partial(transformations.scale_by_lamb, **options))]
    else:
        scale = optax.scale_by_adam if p["bias_correction"] else transformations.scale_by_moments
        moments = with_betas(functools.partial(scale, eps=p["eps"]))
        chain = [moments, decay] if p["adam_w_mode"] else [decay, moments]
    return optax.chain(*chain, optax.scale_by_learning_rate(rate))
