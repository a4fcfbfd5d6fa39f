"""Says what LoRA and QLoRA would take, to one whose devices cannot hold the whole state."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from zero_jax._core.units import size
from zero_jax._planning import counts
from zero_jax._planning.candidates import Setting
from zero_jax._planning.plans import Plan
from zero_jax._planning.recipes import Loop
from zero_jax._planning.targets import Target

_RANK = 16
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
    found = []
    for other in ["nf4"] if rank else [None, "nf4"]:
        try:
            model = counts.of(source, dtype, 2, rank or _RANK, other)
        except counts.NoMatrices:
            return plan
        best = Setting.of({"stage": 3}, target.sizes).by_formula(model, target, Loop())
        if best.fits:
            found.append(f"{spellings[other].format(rank=rank or _RANK)} holds {size(best.peak)}")
    if not found:
        return plan
    advice = f"With no offload, and before activations, {', and '.join(found)} on each device."
    return dataclasses.replace(plan, advice=advice)
