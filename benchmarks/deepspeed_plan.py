"""The configs that `record_deepspeed.py` runs unless it is given others."""

from collections.abc import Sequence
from typing import Any

Json = dict[str, Any]

TINY = {
    "seed": 0,
    "vocab": 67,
    "dim": 24,
    "hidden": 41,
    "blocks": 2,
    "world_size": 2,
    "rows": 8,
    "length": 12,
    "steps": 20,
    "max_accum": 4,
    "noise": 0.1,
}
ADAMW = {"lr": 0.01, "betas": [0.9, 0.95], "eps": 1e-8, "weight_decay": 0.1, "torch_adam": True}
CYCLE = {"cycle_min_lr": 0.002, "cycle_max_lr": 0.02, "cycle_first_step_size": 6}
DECAY = {"decay_step_size": 4, "decay_lr_rate": 0.5, "decay_mom_rate": 0.02}


def builtin_plan() -> Json:
    return {
        "problems": {"tiny": TINY},
        "cases": training_runs(),
        "schedulers": schedulers(),
        "loss_scalers": loss_scalers(),
    }


def training_runs() -> Json:
    cases = {}

    def add(
        name: str,
        stage: int,
        accum: int = 1,
        clip: float | None = 0.5,
        opt: tuple[str, Json] = ("AdamW", ADAMW),
        sched: tuple[str, Json] | None = None,
        poison: Sequence[int] = (),
        **extra: Any,
    ) -> None:
        config = {
            "train_micro_batch_size_per_gpu": 4,
            "gradient_accumulation_steps": accum,
            "optimizer": {"type": opt[0], "params": opt[1]},
            "zero_optimization": {"stage": stage},
            **extra,
        }
        if stage:
            config["zero_optimization"]["reduce_bucket_size"] = 2000
        if stage == 3:  # Under the default threshold this model would stay whole on every rank.
            config["zero_optimization"]["stage3_param_persistence_threshold"] = 30
        if clip is not None:
            config["gradient_clipping"] = clip
        if sched:
            config["scheduler"] = {"type": sched[0], "params": sched[1]}
        cases[name] = {"problem": "tiny", "ds_config": config, "poisoned_steps": list(poison)}

    sgd = ("SGD", {"lr": 0.3, "momentum": 0.9})
    untested: Json = {"zero_allow_untested_optimizer": True}
    for stage in range(4):
        add(f"fp32_stage{stage}", stage)
        add(f"fp32_stage{stage}_accum4", stage, accum=4)
    add("fp32_clip_absent", 2, clip=None, opt=sgd, **untested)
    add("fp32_clip_zero", 2, clip=0, opt=sgd, **untested)
    add("fp32_sgd_accum4", 3, accum=4, clip=0.8, opt=sgd, **untested)

    warm = {"warmup_min_lr": 0.001, "warmup_max_lr": 0.02, "warmup_num_steps": 8}
    linear = ("WarmupLR", {**warm, "warmup_type": "linear"})
    cosine: Json = {"total_num_steps": 16, "warmup_num_steps": 5}
    cosine |= {"warmup_min_ratio": 0.1, "cos_min_ratio": 0.05}
    add("sched_warmup_log", 1, sched=("WarmupLR", warm))
    add("sched_warmup_linear", 2, sched=linear)
    add("sched_warmup_decay", 3, accum=2, sched=("WarmupDecayLR", {**warm, "total_num_steps": 17}))
    add("sched_warmup_cosine", 2, sched=("WarmupCosineLR", cosine))
    add("sched_one_cycle", 2, sched=("OneCycle", CYCLE | DECAY))

    adam = {"lr": 0.01, "weight_decay": 0.05}
    add("adam_l2", 2, opt=("Adam", {**adam, "adam_w_mode": False, "torch_adam": True}))
    add("adam_defaults", 2, opt=("Adam", {**adam, "torch_adam": True}))
    add("adam_defaults_fused", 2, opt=("Adam", adam))

    nesterov = {"lr": 0.3, "momentum": 0.8, "nesterov": True, "weight_decay": 0.02}
    adagrad = {"lr": 0.05, "lr_decay": 0.05, "eps": 1e-3, "weight_decay": 0.01}
    muon = {"muon_lr": 0.03, "adam_lr": 0.01, "weight_decay": 0.1, "torch_adam": True}
    add("sgd_nesterov", 2, opt=("SGD", nesterov), **untested)
    add("adagrad", 2, opt=("Adagrad", {**adagrad, "initial_accumulator_value": 1e-5}))
    # DeepSpeed's only Lion for CPUs is the one for offload.
    offload = {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": False}}
    lion = ("Lion", {"lr": 0.003, "weight_decay": 0.3})
    add("lion_offload", 2, opt=lion, zero_optimization=offload)
    add("muon_stage0", 0, opt=("Muon", muon), sched=("WarmupCosineLR", cosine))

    bf16: Json = {"bf16": {"enabled": True}}
    for stage in (1, 2, 3):
        add(f"bf16_stage{stage}", stage, **bf16)
        add(f"bf16_stage{stage}_comm_fp32", stage, communication_data_type="fp32", **bf16)
    # Its updates are too small for bfloat16 weights, so it needs the masters.
    add("bf16_stage2_small_lr", 2, opt=("AdamW", {**ADAMW, "lr": 0.0003}), **bf16)
    add("bf16_stage2_accum4", 2, accum=4, **bf16)
    add("bf16_stage1_accum4_fp32", 1, accum=4, data_types={"grad_accum_dtype": "fp32"}, **bf16)
    add("skip_bf16_stage2", 2, sched=linear, poison=(3, 4, 11), **bf16)
    add("skip_fp32_stage3", 3, sched=linear, poison=(3, 4, 11))
    return cases


def schedulers() -> Json:
    stairs = {"cycle_second_step_size": 9, "cycle_first_stair_count": 2}
    sweep = {"lr_range_test_min_lr": 1e-4, "lr_range_test_step_size": 4}
    sections: dict[str, tuple[str, Json]] = {
        "warmup_defaults": ("WarmupLR", {}),
        "warmup_of_one_step": ("WarmupLR", {"warmup_num_steps": 1, "warmup_type": "linear"}),
        "decay_defaults": ("WarmupDecayLR", {"total_num_steps": 20, "warmup_num_steps": 4}),
        "decay_within_warmup": ("WarmupDecayLR", {"total_num_steps": 5, "warmup_num_steps": 9}),
        "cosine_defaults": ("WarmupCosineLR", {"total_num_steps": 24, "warmup_num_steps": 3}),
        "cycle_defaults": ("OneCycle", {"cycle_min_lr": 0.002, "cycle_max_lr": 0.02}),
        "cycle_then_flat": ("OneCycle", CYCLE),
        "cycle_then_decay": ("OneCycle", CYCLE | DECAY | {"cycle_second_step_size": 3}),
        "cycle_without_descent": ("OneCycle", CYCLE | {"cycle_second_step_size": 0}),
        "cycle_stairs": ("OneCycle", CYCLE | stairs),
        "cycle_other_stairs": ("OneCycle", CYCLE | stairs | {"cycle_second_stair_count": 4}),
        "range_defaults": ("LRRangeTest", {}),
        "range_steep": ("LRRangeTest", sweep | {"lr_range_test_step_rate": 5}),
        "range_stairs": ("LRRangeTest", sweep | {"lr_range_test_staircase": True}),
    }
    return {
        name: {"optimizer_lr": 0.01, "steps": 30, "scheduler": {"type": kind, "params": params}}
        for name, (kind, params) in sections.items()
    }


def loss_scalers() -> Json:
    pattern = "1111000000000010100001000000000110000000"
    fp16 = {"initial_scale_power": 20, "loss_scale_window": 4, "hysteresis": 2}
    floor = {**fp16, "initial_scale_power": 3, "min_loss_scale": 2}
    return {
        "hysteresis2": {"fp16": fp16, "overflow": pattern},
        "hysteresis1": {"fp16": {**fp16, "hysteresis": 1}, "overflow": pattern},
        "consecutive": {"fp16": {**fp16, "consecutive_hysteresis": True}, "overflow": pattern},
        "clean_start": {"fp16": fp16, "overflow": "0" * 14},
        "reaches_floor": {"fp16": floor, "overflow": "1" * 6},
        "static": {"fp16": {"loss_scale": 128}, "overflow": "0011000"},
    }
