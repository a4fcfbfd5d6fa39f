"""LoRA adapters in PEFT's layout: their names, their config, and their sum with a base."""

import collections
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import safetensors

from zero_jax._core.disk import PathLike
from zero_jax._core.padding import Shape
from zero_jax.weights._headers import local_path, read_headers
from zero_jax.weights._writer import Entry

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_NAME = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# Settings under which an adapter is more than `alpha / r * B @ A`, though its tensors look alike.
_VARIANTS = """alora_invocation_tokens alpha_pattern arrow_config kasa_config layer_replication
    rank_pattern use_bdlora use_dora use_qalora""".split()  # noqa: SIM905
# Other initializers, such as PiSSA, take the first adapter out of the base, and PEFT adds more.
_PLAIN_INITIALIZERS = ("none", "true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


def config_for(shapes: Mapping[str, Shape], alpha: float, base_model: str | None) -> dict[str, Any]:
    rank, modules = _rank_and_modules(shapes)
    return {
        "peft_type": "LORA",
        "base_model_name_or_path": base_model,
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": modules,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }


def _rank_and_modules(shapes: Mapping[str, Shape]) -> tuple[int, list[str]]:
    pairs: dict[str, dict[str, Shape]] = collections.defaultdict(dict)
    for name, shape in shapes.items():
        if not (match := _NAME.fullmatch(name)) or len(shape) != 2:
            raise ValueError(
                f"{name!r}, of shape {shape}, is no matrix of a LoRA adapter. PEFT calls those "
                "'base_model.model.<module>.lora_A.weight' and '...lora_B.weight'. Have `names` "
                "give such names, and None for every other leaf."
            )
        pairs[match[1]][match[2]] = shape
    ranks = set()
    for module, pair in pairs.items():
        if len(pair) < 2:
            raise ValueError(f"{module!r} has only lora_{min(pair)}. An adapter needs A and B.")
        (rank, inputs), (outputs, other) = pair["A"], pair["B"]
        if rank != other or rank > max(inputs, outputs):
            raise ValueError(
                f"{module!r} has lora_A {pair['A']} and lora_B {pair['B']}, but PEFT's are "
                "[rank, inputs] and [outputs, rank]. Transpose them with Tensor(name, axes)."
            )
        ranks.add(rank)
    if len(ranks) > 1:
        raise ValueError(f"The adapters have the ranks {sorted(ranks)}. Give them all one rank.")
    return ranks.pop(), list(pairs)


def merger(
    path: PathLike | None, entries: Iterable[Entry]
) -> Callable[[str, np.ndarray], np.ndarray]:
    """Checks that an adapter fits these tensors, and returns a function that adds it to one."""
    if path is None:
        return lambda _, tensor: tensor
    folder = local_path(path)
    config, headers = _read_config(folder / CONFIG_FILE), read_headers(folder / WEIGHTS_FILE)
    rank, modules = _rank_and_modules({name: x.shape for name, x in headers.items()})
    scale = config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
    is_transposed, shapes = config.get("fan_in_fan_out"), {x.name: x.shape for x in entries}
    factors = {
        f"{module}.weight": [f"base_model.model.{module}.lora_{x}.weight" for x in "BA"]
        for module in modules
    }
    for name, (b, a) in factors.items():
        shape = (headers[b].shape[0], headers[a].shape[1])[:: -1 if is_transposed else 1]
        if shapes.get(name) != shape:
            has = f"it has shape {shapes[name]}" if name in shapes else "there is no such tensor"
            raise ValueError(
                f"The adapter in {folder} adds {shape} to {name!r}, but {has}. Pass the base that "
                "it was trained on, with `names` that give the tensors PyTorch's names and axes."
            )

    def merged(name: str, tensor: np.ndarray) -> np.ndarray:
        if name not in factors:
            return tensor
        with safetensors.safe_open(folder / WEIGHTS_FILE, "numpy") as file:
            b, a = (file.get_tensor(x).astype(np.float32) for x in factors[name])
        update = (scale * b) @ a
        return (update.T if is_transposed else update) + tensor

    return merged


def _read_config(file: Any) -> dict[str, Any]:
    if not file.exists():
        raise FileNotFoundError(f"{file} does not exist. Pass the folder of a PEFT adapter.")
    try:
        config = json.loads(file.read_bytes())
        is_lora = config["peft_type"] == "LORA" and math.isfinite(config["lora_alpha"])
    except (ValueError, KeyError, TypeError):
        is_lora = False
    if not is_lora:
        raise ValueError(f"{file} is not the config of a LoRA adapter, or is damaged.")
    variants = [name for name in _VARIANTS if config.get(name)]
    if str(config.get("init_lora_weights")).lower() not in _PLAIN_INITIALIZERS:
        variants.append("init_lora_weights")
    if variants:
        raise ValueError(
            f"{file} sets {variants[0]}, and only plain LoRA is merged here. Use PEFT's "
            "`merge_and_unload`."
        )
    return config
