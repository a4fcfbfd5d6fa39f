"""Turns Hugging Face Accelerate's config for DeepSpeed into the config that DeepSpeed would get."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

from zero_jax._deepspeed import auto, keys, kinds
from zero_jax._deepspeed.section import Section, convert

NEEDS_TYPE = (
    "This looks like a config of Accelerate's, but has no distributed_type at the top. Pass the "
    "whole file, with `distributed_type: DEEPSPEED` and the settings under `deepspeed_config:`."
)
_SIGNS = ("compute_environment", "distributed_type", "zero_stage")
_SIGN_IN_YAML = re.compile(
    rf"^[ \t]*[\"']?({'|'.join(_SIGNS)})[\"']?\s*:|^deepspeed_config:\s*\n +\w", re.MULTILINE
)
_STARTS_AS_JSON = re.compile(r"(?:\s*#.*\n)*+\s*[{/]")

_DEVICE = kinds.choice(["none", "cpu", "nvme"])
# Each key of `deepspeed_config` that has an effect: its kind, and where DeepSpeed has it.
_SETTINGS: dict[str, tuple[kinds.Kind, str]] = {
    "zero_stage": (kinds.integer(0, 3), "zero_optimization.stage"),
    "gradient_accumulation_steps": (kinds.integer(1), "gradient_accumulation_steps"),
    "gradient_clipping": (kinds.number, "gradient_clipping"),
    "offload_optimizer_device": (_DEVICE, "zero_optimization.offload_optimizer.device"),
    "offload_param_device": (_DEVICE, "zero_optimization.offload_param.device"),
    "offload_optimizer_nvme_path": (kinds.folder, "zero_optimization.offload_optimizer.nvme_path"),
    "offload_param_nvme_path": (kinds.folder, "zero_optimization.offload_param.nvme_path"),
}
# Without a JSON file, these are left to the training script.
_OPEN = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "gradient_clipping",
)
_DEFAULT_STAGE = 2

_LAUNCHER = "It concerns Accelerate's launcher. Start processes with jax.distributed.initialize."
_IGNORED = {
    **keys.each(
        _LAUNCHER,
        "compute_environment machine_rank num_machines main_process_ip main_process_port "
        "rdzv_backend same_network main_training_function enable_cpu_affinity mpirun_config "
        "tpu_name tpu_zone tpu_use_cluster tpu_use_sudo tpu_vm tpu_env command_file commands",
    ),
    **keys.each("JAX finds the devices. To choose among them, pass mesh=.", "gpu_ids use_cpu"),
    **keys.each(
        "It only concerns PyTorch.", "debug downcast_bf16 dynamo_backend dynamo_config ipex_config"
    ),
    **keys.each(
        "As in Accelerate, it has no effect with DeepSpeed.", "fsdp_config megatron_lm_config"
    ),
    "fp8_config": "As in Accelerate, it has no effect unless mixed_precision is fp8.",
}
_DEEPSPEED_IGNORED = {
    **keys.each(
        _LAUNCHER,
        "deepspeed_multinode_launcher deepspeed_hostfile deepspeed_exclusion_filter "
        "deepspeed_inclusion_filter",
    ),
    "zero3_init_flag": "zero.init and weights.load always make the weights in shards.",
    "zero3_save_16bit_model": "weights.save exports the weights at any time, in any dtype.",
    "deepspeed_moe_layer_cls_names": keys.ZERO_IGNORED["leaf_module"],
}
_INSTEAD = {
    "FSDP": "Zero(stage=3) does what FSDP does, and docs/deepspeed.md has its options.",
    "MEGATRON_LM": 'Use Zero(stage=1), and shard the model over a mesh axis named "model".',
}
_PARALLELISM = {
    "tp": 'Remove it, and shard the model over a mesh axis named "model".',
    "cp": "Remove it, and give Zero sequence_axes.",
    "sp": "Remove it, and give Zero sequence_axes.",
}


@dataclasses.dataclass(frozen=True)
class Launch:
    """What Accelerate's config says beside DeepSpeed's values.

    Attributes:
      ignored: The reason for each of its keys that has no effect.
      names: Its name for each of DeepSpeed's keys that it has set.
      processes: Its `num_processes`, if it has one.
    """

    ignored: dict[str, str]
    names: dict[str, str]
    processes: int | None

    def all_ignored(self, of_deepspeed: Mapping[str, str], devices: int) -> dict[str, str]:
        """Adds the keys that DeepSpeed's reader has ignored, named as the user wrote them."""
        ignored = self.ignored | {
            self.names.get(key) or self.names.get(f"{key}.device", key): reason
            for key, reason in of_deepspeed.items()
        }
        if self.processes not in (None, devices):
            ignored["num_processes"] = (
                f"The mesh decides: the batch is split {devices} ways, not {self.processes}. To "
                "keep the global batch, give train_batch_size."
            )
        return ignored


def is_yaml(text: str) -> bool:
    return bool(_SIGN_IN_YAML.search(text)) and not _STARTS_AS_JSON.match(text)


def is_config(values: Mapping[str, Any]) -> bool:
    """Some trainers add such keys to DeepSpeed's own, which is then still DeepSpeed's."""
    return "zero_optimization" not in values and any(key in values for key in _SIGNS)


def translate(
    values: Mapping[str, Any], load: Callable[[str], dict[str, Any]]
) -> tuple[dict[str, Any], Launch]:
    """Returns DeepSpeed's config and the rest. `load` reads the file that `values` may name."""
    root = Section(values, auto.Keywords({}), {})
    _check_is_for_deepspeed(root)
    own = root.section("deepspeed_config")
    given = {key: value for key in _SETTINGS if (value := _setting(own, key)) is not None}
    file, dtype = _path(own, "deepspeed_config_file"), _mixed_precision(root)
    processes = _number_of_processes(root)
    _refuse_parallelism(root)
    _refuse_deepspeeds_own_keys(own)
    own.ignore_all(_DEEPSPEED_IGNORED)
    root.ignore_all(_IGNORED)
    elsewhere = own.names()
    own.close(elsewhere=root.names())
    root.close(elsewhere=elsewhere)

    config: dict[str, Any]
    if file is None:
        config = dict.fromkeys(_OPEN, "auto") | {x: {"enabled": "auto"} for x in ("bf16", "fp16")}
        given.setdefault("zero_stage", _DEFAULT_STAGE)
    else:
        config = load(str(file))
    names = {_SETTINGS[key][1]: own.name(key) for key in given}
    for key, value in given.items():
        kind, place = _SETTINGS[key]
        _fill(config, place, kind, value, own.name(key))
    if "zero_optimization" not in config:
        raise ValueError(f"{file} has no zero_optimization, which Accelerate needs too. Add it.")
    _fill_precision(config, root, dtype)
    return config, Launch(root.ignored, names, processes)


def _check_is_for_deepspeed(root: Section) -> None:
    if "distributed_type" not in root:
        raise ValueError(NEEDS_TYPE)
    kind = _word(root.raw("distributed_type")).upper()
    if kind == "DEEPSPEED":
        return
    advice = _INSTEAD.get(kind, "It shards nothing, as with Zero(stage=0).")
    if root.raw("deepspeed_config") or auto.closest(kind, ["DEEPSPEED"], cutoff=0.7):
        advice = "To use its deepspeed_config, set `distributed_type: DEEPSPEED`."
    raise ValueError(
        f"This config of Accelerate's is not for DeepSpeed: its distributed_type is {kind}. "
        + advice
    )


def _word(value: Any) -> str:
    """YAML reads a `no` without quotes as false."""
    return "no" if value is False else str(value).strip()


def _setting(section: Section, key: str) -> Any:
    kind = _SETTINGS[key][0]
    value = _path(section, key) if kind is kinds.folder else section.raw(key)
    return (
        value if value is None or auto.is_auto(value) else convert(value, kind, section.name(key))
    )


def _path(section: Section, key: str) -> Any:
    """Accelerate writes `none` for a path that is not set."""
    value = section.raw(key)
    return None if str(value).strip().lower() in ("none", "") else value


def _mixed_precision(root: Section) -> str | None:
    if (key := root.spelling("mixed_precision", "fp16")) not in root:
        return None
    if key == "fp16":  # The oldest form.
        return "fp16" if convert(root.raw(key), kinds.flag, key) else "no"
    if (word := _word(root.raw(key))).lower() == "fp8":
        raise root.refuse(key, "Make it bf16, and build the model with Flax's fp8 layers.")
    return convert(word, kinds.choice(["no", "bf16", "fp16"]), key)


def _number_of_processes(root: Section) -> int | None:
    count = root.get("num_processes", kinds.integer(-1), -1, fill=-1)  # -1 leaves it open.
    return count if count > 0 else None


def _refuse_parallelism(root: Section) -> None:
    section = root.section("parallelism_config")
    for kind, advice in _PARALLELISM.items():
        for key in (f"parallelism_config_{kind}_size", f"{kind}_size"):
            if section.get(key, kinds.integer(0), 1, fill=1) > 1:
                raise section.refuse(key, advice)
    root.ignore("parallelism_config", "It asks only for data parallelism, which the mesh gives.")


def _refuse_deepspeeds_own_keys(own: Section) -> None:
    """Accelerate passes over them without a word, which their author cannot have meant."""
    for key in (key for key in own.unread() if key in keys.READ):
        if not auto.is_auto(own.raw(key)):
            raise ValueError(
                f"{own.name(key)} is a key of DeepSpeed's, which Accelerate does not pass on. Move "
                "it to a JSON file, and name that as deepspeed_config.deepspeed_config_file."
            )
        own.ignore(key, "As in Accelerate, it has no effect here.")


def _fill(config: dict[str, Any], place: str, kind: kinds.Kind, value: Any, name: str) -> None:
    """Sets a key of DeepSpeed's that is absent or "auto". Any other must agree."""
    *parents, key = place.split(".")
    for parent in parents:
        if config.get(parent) is None:
            config[parent] = {}
        if not isinstance(config := config[parent], dict):
            raise ValueError(f"{name} cannot be set: in the JSON file, {parent} is not an object.")
    if (found := config.get(key)) is None or auto.is_auto(found):
        config[key] = value
    elif not auto.is_auto(value) and convert(found, kind, place) != value:
        raise ValueError(
            f"{name} makes {place} {value!r}, but the file that deepspeed_config_file names has "
            f"{found!r}. Keep one of the two."
        )


def _fill_precision(config: dict[str, Any], root: Section, dtype: str | None) -> None:
    for kind in ("bf16", "fp16") if dtype else ():
        name = "bfloat16" if kind == "bf16" and "bfloat16" in config else kind
        section = config.get(name)
        found = section.get("enabled") if isinstance(section, dict) else None
        is_set = found is not None and not auto.is_auto(found)
        if dtype == "no" and is_set and convert(found, kinds.flag, f"{name}.enabled"):
            root.ignore("mixed_precision", f"As in Accelerate, {name}.enabled overrules a `no`.")
        else:
            _fill(config, f"{name}.enabled", kinds.flag, kind == dtype, "mixed_precision")
