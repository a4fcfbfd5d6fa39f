"""Says what LoRA and QLoRA would take, to one whose devices cannot hold the whole state."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from zero_jax._core.units import size
from zero_jax._planning import counts
from zero_jax._planning.candidates import ON_DISK, Setting
from zero_jax._planning.plans import Plan
from zero_jax._planning.recipes import Loop, Options
from zero_jax._planning.targets import Target

_RANK = 16
_WAYS: list[tuple[Options, str]] = [
    ({"stage": 3}, "no offload"),
    ({"stage": 3, "offload": "all"}, 'offload="all"'),
    (ON_DISK, 'offload="disk"'),
]
# How to ask for each, by the format of the base.
FLAGS = {None: "--lora {rank}", "nf4": "--lora {rank} --quantize nf4"}
KEYWORDS = {
    None: 'LoRA of rank {rank} (wrt="lora")',
    "nf4": "LoRA of rank {rank} on a 4-bit base (weights.quantize)",
}


def advised(
    plan: Plan,
    target: Target,
    source: counts.Shapes | int,
    dtype: Any,
    rank: int,
    format: str | None,
    spellings: Mapping[str | None, str],
) -> Plan:
    """`rank` and `format` are those that the plan is for already, if any."""
    if plan.memory is None or plan._fits_without_offload or format in ("int4", "nf4"):
        return plan
    formats, rank = ["nf4"] if rank else [None, "nf4"], rank or _RANK
    try:
        models = {x: counts.of(source, dtype, 2, rank, x) for x in formats}
    except counts.NoMatrices:
        return plan
    for options, how in _WAYS:
        setting = Setting.of(options, target.sizes)
        tried = {x: setting.by_formula(model, target, Loop()) for x, model in models.items()}
        found = [
            f"{spellings[x].format(rank=rank)} holds {size(candidate.peak)}"
            + (f" and offloads {size(n)}" if (n := candidate.host + candidate.disk) else "")
            for x, candidate in tried.items()
            if candidate.fits
        ]
        if found:
            advice = f"With {how}, and before activations, {', and '.join(found)} on each device."
            return dataclasses.replace(plan, advice=advice)
    return plan
