"""The `zero-jax` command."""

import argparse
import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any, NoReturn

from zero_jax._core.chips import GPUS
from zero_jax._core.quantized import FORMATS
from zero_jax._core.units import BYTES, COUNTS, quantity
from zero_jax._deepspeed import Settings, read_settings
from zero_jax._deepspeed.files import load
from zero_jax._planning import adapters, counts, formula, plans, targets
from zero_jax._planning.candidates import Candidate, Setting, usual_settings
from zero_jax._planning.recipes import Loop, Options
from zero_jax._planning.weight_files import weight_shapes

_DTYPES = ("bfloat16", "float16", "float32")
_MOMENTS = {"Lion": 1, "Adagrad": 1, "Muon": 1}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {' '.join(message.split())}\n")


def main(argv: Sequence[str] | None = None) -> None:
    parser = _Parser(prog="zero-jax", description="ZeRO for JAX.")
    about = "Shows which settings fit, by formula. For activations too, call zero_jax.plan."
    command = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "plan", help=about, description=about
    )
    add_plan_arguments(command)
    args = parser.parse_args(argv)
    try:
        plan = _plan(args)
    except (ValueError, OSError) as error:
        command.error(str(error))
    print(plan.to_json() if args.json else plan)


def add_plan_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", help="a count such as 7.5B, or a safetensors file or folder")
    where = command.add_mutually_exclusive_group(required=True)
    where.add_argument("--devices", type=int, metavar="N", help="how many devices")
    where.add_argument("--target", metavar="NAME", help="such as v5e-256, 8xH100 or 1xT4")
    add = command.add_argument
    add("--memory", help="that JAX may use on each device, such as 80GB; default: the target's")
    add("--host-memory", metavar="MEMORY", help="for each device; default: 256GiB")
    add("--lora", type=int, metavar="RANK", help="freeze the weights, and train adapters")
    add("--quantize", choices=list(FORMATS), help="the format of the frozen weights")
    add("--deepspeed", metavar="CONFIG", help="a DeepSpeed config, or Accelerate's for DeepSpeed")
    add("--dtype", choices=_DTYPES, help="of the weights; default: bfloat16, or float16 for a T4")
    add("--reduce-dtype", choices=_DTYPES, help="of gradients; default: float32")
    add("--json", action="store_true", help="print JSON")


def _plan(args: argparse.Namespace) -> plans.Plan:
    target, source, rank = _target(args), _weights(args.model), _rank(args)
    lacks_bf16 = target.chip in GPUS and GPUS[target.chip].capability < (8, 0)
    dtype = args.dtype or ("float16" if lacks_bf16 else "bfloat16")
    reduce_dtype, moments, passes = args.reduce_dtype, 2, 1
    own: dict[str, Any] = {}
    if args.deepspeed is not None:
        config = _read_config(args, target.count)
        target, own = _setting_of(config, target)
        dtype, reduce_dtype = config.precision.param_dtype, config.precision.reduce_dtype
        moments, passes = _moments(config), config.batch.microbatches
    sizes = [source] if isinstance(source, int) else list(map(math.prod, source.values()))
    model = counts.of(source, dtype, moments, rank, args.quantize)
    shared = {} if reduce_dtype in (None, "float32") else {"reduce_dtype": reduce_dtype}
    scale = {"loss_scale": "dynamic"} if dtype == "float16" else {}
    step = ({"microbatches": passes} if passes > 1 else {}) | ({"wrt": "lora"} if rank else {})
    loop = Loop(dtype, args.quantize, scale, step, adds_adapters=bool(rank))

    def candidate(asked: Options) -> Candidate:
        replicated = sum(size for size in sizes if size < asked.get("min_size", 0))
        setting = Setting.of(asked, target.sizes, **shared)
        return setting.by_formula(model._replace(whole=replicated), target, loop)

    candidates = list(map(candidate, usual_settings(target.sizes)))
    if own:
        first = dataclasses.replace(candidate(own), note="This is the config's setting.")
        candidates = [first, *(c for c in candidates if c.name != first.name)]
    weights = f"{args.quantize or dtype} weights"
    if rank:
        assumed = " in a model shaped like Llama 3" * isinstance(source, int)
        weights = f"frozen {weights}, {model.trainable:,.0f} of adapters{assumed}"
    note = (
        f"By formula, for {weights}, {reduce_dtype or 'float32'} gradients and {moments} "
        "float32 moments. Activations come on top: zero_jax.plan compiles your step to find them."
    )
    if dtype == "bfloat16" and lacks_bf16:
        note += f" A {target.chip} has no bfloat16 matmul, so --dtype float16 suits it better."
    plan = plans.of(target, sum(sizes), candidates, note)
    return adapters.advised(plan, target, source, dtype, rank, args.quantize, adapters.FLAGS)


def _rank(args: argparse.Namespace) -> int:
    if args.quantize and args.lora is None:
        raise ValueError("Quantized weights are frozen. Add --lora with a rank, such as 16.")
    return 0 if args.lora is None else formula.count(args.lora, "--lora")


def _target(args: argparse.Namespace) -> targets.Target:
    if args.target is None:
        count = formula.count(args.devices, "--devices")
        target = targets.Target(f"{count} device{'s' * (count > 1)}", {"data": count}, None)
    else:
        target = targets.named(args.target)
    memory, host = _bytes(args.memory, "--memory"), _bytes(args.host_memory, "--host-memory")
    return target.with_memory(memory, host)


def _bytes(text: str | None, flag: str) -> int | None:
    if text is None:
        return None
    found = quantity(text, BYTES)
    if found is None or found < BYTES["mb"]:  # "80B" is a count of weights, or a slip for "80GB".
        raise ValueError(f"{flag} must be a size from 1MB up, such as 80GB or 16GiB, got {text!r}.")
    return int(found)


def _weights(model: str) -> counts.Shapes | int:
    """The shape of each weight in a file, or else the one count."""
    count = quantity(model, COUNTS)
    is_path = os.sep in model or model.endswith((".safetensors", ".json"))
    if os.path.exists(model) or (count is None and is_path):
        return weight_shapes(model)
    if count is None or not 1 <= count <= 10**18 or count % 1:
        raise ValueError(
            f"{model!r} is neither a whole, positive count of weights nor a file. Pass a count "
            "such as 7.5B, 350M or 7.5e9, or a safetensors file or folder."
        )
    return int(count)


def _read_config(args: argparse.Namespace, devices: int) -> Settings:
    """Fills each "auto" that has no default and no bearing on memory with any valid value."""
    dtype = args.dtype or "bfloat16"
    keywords = {"bf16": dtype == "bfloat16", "fp16": dtype == "float16"}
    schedule = {"lr": 1e-3, "warmup_max_lr": 1e-3, "total_num_steps": 10**9}
    values, _ = load(args.deepspeed)
    if not {"train_batch_size", "train_micro_batch_size_per_gpu"} & set(values):
        values["train_micro_batch_size_per_gpu"] = 1
    config = read_settings(values, devices, keywords | schedule)
    for flag, given, actual in [
        ("--dtype", args.dtype, config.precision.param_dtype),
        ("--reduce-dtype", args.reduce_dtype, config.precision.reduce_dtype),
    ]:
        if given not in (None, actual):
            raise ValueError(f"{flag} is {given}, but the config says {actual}. Drop {flag}.")
    return config


def _setting_of(config: Settings, target: targets.Target) -> tuple[targets.Target, dict[str, Any]]:
    """Returns the config's options of `Zero`, and the target with the mesh that they need."""
    sharding = config.sharding
    names = ("offload", "offload_dir", "min_size", "quantize_weights", "quantize_grads")
    setting = {"stage": sharding.stage} | {n: v for n in names if (v := getattr(sharding, n))}
    replicas, fast = target.count // sharding.shard_size, sharding.secondary_size or 1
    groups = {"replica": replicas, "data": sharding.shard_size // fast, "secondary": fast}
    groups = {role: size for role, size in groups.items() if size > 1 or role == "data"}
    axes = dict(zip(groups, groups, strict=True))
    if list(groups.values()) == list(target.sizes.values()):
        axes = dict(zip(groups, target.sizes, strict=True))
    elif len(groups) > 1:
        target = target.with_sizes(groups)
    return target, setting | {f"{role}_axes": axes[role] for role in groups if role != "data"}


def _moments(config: Settings) -> int:
    """A config with no optimizer is taken to use Adam."""
    if config.optimizer is None:
        return 2
    if config.optimizer.name == "SGD":
        return int(bool(config.optimizer.params["momentum"]))
    return _MOMENTS.get(config.optimizer.name, 2)
