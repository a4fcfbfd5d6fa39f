"""Reads `bf16`, `fp16` and the dtypes of gradients."""

import dataclasses
from typing import Any

from zero_jax._deepspeed import keys, kinds
from zero_jax._deepspeed.section import Section
from zero_jax._optim.loss_scaling import DynamicLossScale, LossScale

_DYNAMIC: dict[str, tuple[kinds.Kind, Any]] = {
    "initial_scale_power": (kinds.integer(0, 127), 16),
    "loss_scale_window": (kinds.integer(1), 1000),
    "hysteresis": (kinds.integer(0), 2),
    "consecutive_hysteresis": (kinds.flag, False),
    "min_loss_scale": (kinds.number, 1.0),
}


@dataclasses.dataclass(frozen=True)
class Precision:
    """The names of the dtypes of params and of the gradients' reduction, and the loss scale."""

    param_dtype: str
    reduce_dtype: str
    loss_scale: LossScale


def read(root: Section, microbatches: int) -> Precision:
    bf16, fp16 = root.section(root.spelling("bf16", "bfloat16")), root.section("fp16")
    in_bf16 = bf16.get("enabled", kinds.flag, False, keyword="bf16")
    in_fp16 = fp16.get("enabled", kinds.flag, False, keyword="fp16")
    if in_bf16 and in_fp16:
        raise ValueError(f"{bf16.name('enabled')} and fp16.enabled are both true. Choose one.")
    param_dtype = "bfloat16" if in_bf16 else "float16" if in_fp16 else "float32"
    loss_scale = _loss_scale(fp16, in_fp16)
    for section, on, ignored, refused in [
        (bf16, in_bf16, keys.BF16_IGNORED, keys.BF16_REFUSED),
        (fp16, in_fp16, keys.FP16_IGNORED, keys.FP16_REFUSED),
    ]:
        section.ignore_all(ignored)
        if on:
            section.refuse_all(refused)
        else:
            section.ignore_all(dict.fromkeys(refused, f"{section.name('enabled')} is false."))
        section.close()

    types = root.section("data_types")
    if types.get("param_dtype", kinds.dtype, param_dtype, fill=param_dtype) != param_dtype:
        raise ValueError(
            f"data_types.param_dtype is {types.raw('param_dtype')!r}, but the bf16 and fp16 "
            f"sections make the params {param_dtype}. Make them agree, or remove param_dtype."
        )
    if types.get("buffer_dtype", kinds.dtype, "float32", fill="float32") != "float32":
        raise types.refuse("buffer_dtype", "Batch statistics are never cast. Remove it.")
    types.refuse_all(keys.DATA_TYPES_REFUSED)
    reduce_dtype = _reduce_dtype(root, types, param_dtype, microbatches)
    types.close()
    return Precision(param_dtype, reduce_dtype, loss_scale)


def _loss_scale(fp16: Section, enabled: bool) -> LossScale:
    if not enabled:
        fp16.ignore_all(dict.fromkeys(["loss_scale", *_DYNAMIC], "fp16.enabled is false."))
        return None
    if fixed := fp16.get("loss_scale", kinds.number, 0, fill=0):
        fp16.ignore_all(dict.fromkeys(_DYNAMIC, "fp16.loss_scale is fixed."))
        return fixed
    power, window, hysteresis, consecutive, minimum = (
        fp16.get(key, kind, default, fill=default) for key, (kind, default) in _DYNAMIC.items()
    )
    if not 0 < minimum <= 2**power:
        raise ValueError(
            f"fp16.min_loss_scale is {minimum:g}, but must be above 0 and at most the first scale, "
            f"which fp16.initial_scale_power makes {2**power}."
        )
    return DynamicLossScale(
        initial=2.0**power,
        window=window,
        hysteresis=max(hysteresis, 1),  # To DeepSpeed, 0 and 1 both mean at once.
        consecutive_hysteresis=consecutive,
        minimum=minimum,
    )


def _reduce_dtype(root: Section, types: Section, param_dtype: str, microbatches: int) -> str:
    """DeepSpeed sends in one dtype and accumulates in another. Here one must be enough for both."""
    places = [(root, "communication_data_type"), (types, "grad_accum_dtype")]
    sent, kept = (section.get(key, kinds.dtype, "", fill="") for section, key in places)
    if sent and not kept and microbatches == 1:
        return sent  # Nothing accumulates.
    if (sent or param_dtype) == (kept or param_dtype):
        return sent or param_dtype
    for (section, key), dtype in zip(places, (sent, kept), strict=True):
        if dtype not in ("", "float32"):
            section.ignore(key, "Gradients are sent and accumulated in one dtype, here float32.")
    return "float32"
