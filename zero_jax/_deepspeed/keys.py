"""DeepSpeed's keys that have no counterpart here: why each is ignored, or what to do instead."""


def each(reason: str, keys: str) -> dict[str, str]:
    return dict.fromkeys(keys.split(), reason)


def _stage3(reason: str, keys: str) -> dict[str, str]:
    return {prefix + key: reason for key in keys.split() for prefix in ("", "stage3_")}


def is_comment(key: str) -> bool:
    return key.lstrip("_").lower().startswith(("comment", "#", "//", "$schema"))


NEEDS_STAGE_3 = "As in DeepSpeed, it only has an effect at stage 3."
_COLLECTIVES = "XLA chooses, combines and schedules the collectives."
_CHECKPOINTS = "It concerns DeepSpeed's checkpoints. Use zero_jax.checkpoint."
_PYTORCH = "It only concerns PyTorch or DeepSpeed's engine."
_STREAMING = "It tunes offload. Here state streams through the device from pinned host memory."
_KERNELS = "It picks a PyTorch kernel. XLA compiles the update."
_MASTERS = "Masters and moments are always float32. Remove it."

# The top-level keys that are neither always ignored nor refused.
READ = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "zero_optimization",
    "bf16",
    "bfloat16",
    "fp16",
    "data_types",
    "communication_data_type",
    "gradient_clipping",
    "optimizer",
    "scheduler",
    "gradient_allreduce_op",
    "sequence_parallel_size",
    "tensor_parallel",
)

IGNORED = {
    **each(
        "Logging and profiling are up to your loop. See zero_jax.metrics and jax.profiler.",
        "steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers "
        "flops_profiler comms_logger tensorboard wandb comet csv_monitor",
    ),
    **each(
        "It changes the order of the reduction and the division, and not the mean.",
        "prescale_gradients gradient_predivide_factor",
    ),
    **each(_COLLECTIVES, "disable_allgather allgather_size seq_parallel_communication_data_type"),
    **each(_CHECKPOINTS, "checkpoint datastates nebula"),
    **each(
        _PYTORCH,
        "compile graph_harvesting autotuning hybrid_engine disable_python_gc vocabulary_size "
        "managed_gradient_accumulation use_data_before_expert_parallelism",
    ),
    "zero_allow_untested_optimizer": "Every optimizer works at every stage.",
    "zero_force_ds_cpu_optimizer": "The update always runs on the device.",
    "activation_checkpointing": "Zero's activation_memory decides what is recomputed.",
    "pipeline": "As in DeepSpeed, the model must be written as a pipeline: use jax.shard_map.",
    "dataloader_drop_last": "Loading data is up to your loop.",
    "deterministic_mode": "XLA's flags decide that, such as --xla_gpu_deterministic_ops.",
    "aio": "It tunes DeepSpeed's own NVMe driver, which disk offload does not use here.",
}

REFUSED = {
    **each(
        'Enable "bf16" or "fp16", or keep float32 params and set the dtype of each Flax layer.',
        "amp torch_autocast",
    ),
    **each(
        "Remove it, and choose the data in your own loop.", "curriculum_learning data_efficiency"
    ),
    **each(
        "Remove it, and build that into the model.",
        "compression_training quantize_training quantization weight_quantization eigenvalue "
        "sparse_attention progressive_layer_drop",
    ),
    "sparse_gradients": "Gradients are dense in JAX. Remove it.",
    "elasticity": "Give the batch size. A checkpoint restores on any number of devices.",
    "expert_parallel": 'Remove it, and shard the experts over a mesh axis named "model".',
}

ZERO_IGNORED = {
    **each(
        _COLLECTIVES,
        "reduce_bucket_size allgather_bucket_size overlap_comm reduce_scatter allgather_partitions "
        "use_multi_rank_bucket_allreduce contiguous_gradients parameter_alignment "
        "mics_hierarchical_params_gather",
    ),
    **_stage3(_COLLECTIVES, "use_all_reduce_for_fetch_params allgather_sequential"),
    **_stage3(
        "Each weight is gathered where it is used, and XLA decides how early.",
        "prefetch_bucket_size max_live_parameters max_reuse_distance module_granularity_threshold",
    ),
    "leaf_module": "Each weight is gathered where it is used, also under control flow.",
    **_stage3(
        "zero.unshard gives replicated weights at any time.",
        "gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save",
    ),
    "sub_group_size": "XLA fuses the update, and offload picks its own slices.",
    **each(
        _STREAMING,
        "round_robin_gradients retain_gpu_grad_partition_until_step cpu_offload_use_pin_memory "
        "save_muon_momentum_buffer_in_memory reflow",
    ),
    **each(_CHECKPOINTS, "load_from_fp32_weights elastic_checkpoint pipeline_loading_checkpoint"),
    **each(
        _PYTORCH,
        "ignore_unused_parameters memory_efficient_linear override_module_apply legacy_stage1 "
        "log_trace_cache_warnings enable_sanity_checks",
    ),
    "compute_grad_norm": "The norm is always taken, since it decides whether to skip a step.",
}

ZERO_REFUSED = {
    "zero_quantized_nontrainable_weights": (
        'Remove it, and load the frozen weights with zero_jax.weights.load(..., quantize="int8").'
    ),
    "zeropp_loco_param": "Quantized gradients have no error feedback. Remove it.",
}

_OFFLOAD_TUNING = (
    "pin_memory buffer_count buffer_size max_in_cpu pipeline pipeline_read pipeline_write "
    "fast_init super_offload cpuadam_cores_perc"
)
OFFLOAD_IGNORED = each(_STREAMING, _OFFLOAD_TUNING)
DISK_IGNORED = each(
    "It tunes offload. Here the library sizes its buffers, and always overlaps I/O with compute.",
    _OFFLOAD_TUNING,
)

BF16_IGNORED = {
    **each("A non-finite gradient always skips the step.", "check_grad_overflow check_overflow"),
    "immediate_grad_update": _PYTORCH,
}
BF16_REFUSED = each(_MASTERS, "bf16_master_weights_and_grads bf16_optimizer_states")

FP16_IGNORED = {"auto_cast": "Inputs are not cast. Cast them yourself, or set the layers' dtype."}
FP16_REFUSED = {"fp16_master_weights_and_grads": _MASTERS}

DATA_TYPES_REFUSED = {
    "keep_in_fp32_modules": "Remove it, and give zero.init or zero.shard a rule as dtype=.",
}

OPTIMIZER_IGNORED = each(_KERNELS, "foreach fused capturable differentiable set_grad_none")
OPTIMIZER_REFUSED = {
    "max_grad_norm": "Use gradient_clipping, as DeepSpeed asks too.",
    **each(
        "Remove the optimizer section, and pass an optax transformation as optimizer=.",
        "amsgrad maximize dampening per_head_muon",
    ),
}
