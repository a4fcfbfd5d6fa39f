"""Every key of a DeepSpeed config is used, listed as ignored, or refused."""

import copy
import dataclasses
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, mesh, normal

import zero_jax
from zero_jax._deepspeed import read_settings

TOTAL, ROWS, STEPS = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
)
BF16, FP16 = {"bf16": {"enabled": True}}, {"fp16": {"enabled": True}}
CPU, NVME = {"device": "cpu"}, {"device": "nvme", "nvme_path": "/fast"}
ON_DISK = {"offload": "disk", "offload_dir": pathlib.Path("/fast")}


def load(config=None, **options):
    return zero_jax.from_deepspeed({ROWS: 2} | (config or {}), **options)


def zero(stage=3, **keys):
    return {"zero_optimization": {"stage": stage, **keys}}


def optimizer(name="AdamW", **params):
    return {"optimizer": {"type": name, "params": params}}


def scheduler(name, **params):
    return {"scheduler": {"type": name, "params": params}}


def all_auto():
    return {
        **dict.fromkeys([TOTAL, ROWS, STEPS, "gradient_clipping"], "auto"),
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto"},
        **optimizer(**dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")),
        **scheduler(
            "WarmupDecayLR",
            **dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps"], "auto"),
            total_num_steps="auto",
        ),
        **zero(reduce_bucket_size="auto", stage3_param_persistence_threshold="auto"),
    }


@pytest.mark.parametrize(
    ("config", "keywords", "expected"),
    [
        ({TOTAL: 48, ROWS: 2, STEPS: 3}, {}, (48, 3)),
        ({TOTAL: 48, ROWS: 2}, {}, (48, 3)),
        ({TOTAL: 48, STEPS: 3}, {}, (48, 3)),
        ({ROWS: 2, STEPS: 3}, {}, (48, 3)),
        ({TOTAL: 48}, {}, (48, 1)),
        ({ROWS: 2}, {}, (16, 1)),
        ({TOTAL: 48, ROWS: 2, STEPS: "auto"}, {}, (48, 3)),
        ({TOTAL: "auto", ROWS: "auto", STEPS: 3}, {TOTAL: 48}, (48, 3)),
        ({TOTAL: "auto", ROWS: "auto", STEPS: "auto"}, {ROWS: 2, STEPS: 3}, (48, 3)),
        ({TOTAL: "auto", ROWS: "auto", STEPS: "auto"}, {}, (64, 1)),
        ({TOTAL: "auto"}, {ROWS: 2}, (16, 1)),
        ({}, {TOTAL: 48}, (48, 1)),
    ],
)
def test_batch_sizes(config, keywords, expected):
    setup = zero_jax.from_deepspeed(config, **keywords)
    assert (setup.batch_size, setup.microbatches) == expected
    assert not setup.ignored


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({TOTAL: 32, ROWS: 2, STEPS: 3}, f"{TOTAL} is 32, {ROWS} is 2, {STEPS} is 3.*make it 48"),
        ({TOTAL: 16, ROWS: 16}, "make it 128.*a mesh with 1 data-parallel device"),
        ({TOTAL: 20}, f"do not fit 8 data-parallel devices: {TOTAL} is 20"),
        ({STEPS: 2}, f"pass: {ROWS}="),
    ],
)
def test_batch_sizes_that_do_not_fit(config, message):
    with pytest.raises(ValueError, match=message):
        zero_jax.from_deepspeed(config)


def test_settings_for_devices_that_are_not_present():
    config = {TOTAL: 4096, ROWS: 2, **zero(mics_shard_size=64, zero_hpz_partition_size=8)}
    settings = read_settings(config, 512)
    assert settings.batch.microbatches == 4
    assert (settings.sharding.shard_size, settings.sharding.secondary_size) == (64, 8)


@pytest.mark.parametrize(
    ("config", "options", "ignored"),
    [
        ({}, {"stage": 0, "offload": None, "pad": False}, []),
        ({"zero_optimization": True}, {"stage": 1}, []),
        (zero(), {"stage": 3, "min_size": 0, "pad": True}, []),
        (zero(2, offload_optimizer=CPU), {"offload": "optimizer"}, []),
        (zero(2, cpu_offload=True), {"offload": "optimizer"}, []),
        (zero(offload_optimizer=CPU, offload_param=CPU), {"offload": "all"}, []),
        (zero(cpu_offload=True, cpu_offload_param=True), {"offload": "all"}, []),
        (zero(offload_optimizer={"device": "none"}, offload_param=None), {"offload": None}, []),
        (zero(cpu_offload=False, offload_param=CPU), {"offload": "all"}, ["cpu_offload"]),
        (zero(2, offload_param=CPU), {"offload": None}, ["offload_param"]),
        (zero(0, offload_optimizer=CPU), {"offload": None}, ["offload_optimizer"]),
        (zero(offload_optimizer=NVME, offload_param=NVME | {"nvme_path": "/fast/"}), ON_DISK, []),
        (zero(offload_optimizer={"device": "nvme"}, offload_param=NVME), ON_DISK, []),
        (zero(2, offload_optimizer=NVME), ON_DISK, []),
        (zero(offload_optimizer=NVME, offload_param=CPU), ON_DISK, ["offload_param"]),
        (zero(cpu_offload=True, offload_param=NVME), ON_DISK, ["cpu_offload"]),
        (
            zero(offload_optimizer=NVME, offload_param=NVME | {"nvme_path": "/other"}),
            ON_DISK,
            ["offload_param.nvme_path"],
        ),
        (
            zero(offload_optimizer=NVME | {"buffer_count": 4, "buffer_size": 1e8}),
            ON_DISK,
            ["offload_optimizer.buffer_count", "offload_optimizer.buffer_size"],
        ),
        (
            zero(offload_optimizer=NVME | CPU),
            {"offload": "optimizer", "offload_dir": None},
            ["offload_optimizer.nvme_path"],
        ),
        (
            zero(2, offload_optimizer=CPU, offload_param=NVME),
            {"offload": "optimizer", "offload_dir": None},
            ["offload_param", "offload_param.nvme_path"],
        ),
        (zero(2, param_persistence_threshold=64), {"min_size": 0}, ["param_persistence_threshold"]),
        (
            zero(param_persistence_threshold=64, model_persistence_threshold=1e6),
            {"min_size": 0},
            ["param_persistence_threshold"],
        ),
        (zero(zero_quantized_weights=True), {"quantize_weights": "int8"}, []),
        (zero(zero_quantized_gradients=True), {"quantize_grads": "int4"}, []),
        (
            zero(2, zero_quantized_gradients=True),
            {"quantize_grads": None},
            ["zero_quantized_gradients"],
        ),
        (zero(zero_hpz_partition_size=1, mics_shard_size=-1), {"secondary_axes": ()}, []),
        (zero(zero_hpz_partition_size=8), {"secondary_axes": ()}, ["zero_hpz_partition_size"]),
        (zero(2, mics_shard_size=4), {"replica_axes": ()}, ["mics_shard_size"]),
    ],
)
def test_zero_optimization(config, options, ignored):
    setup = load(config)
    assert {name: getattr(setup.zero, name) for name in options} == options
    assert list(setup.ignored) == [f"zero_optimization.{key}" for key in ignored]


@pytest.mark.parametrize("prefix", ["", "stage3_"])
def test_params_up_to_the_persistence_threshold_stay_whole(prefix):
    setup = load(zero(**{f"{prefix}param_persistence_threshold": 64}))
    specs = setup.zero.specs({"at": np.ones(64), "above": np.ones(65)}).params
    assert specs == {"at": jax.P(), "above": jax.P("data")}


def ranks(zero, axes):
    """The groups of devices that differ only along `axes`."""
    names = zero.mesh.axis_names
    ids = np.moveaxis(zero.mesh.device_ids, [names.index(a) for a in axes], range(-len(axes), 0))
    return sorted(ids.reshape(-1, np.prod([zero.mesh.shape[a] for a in axes], dtype=int)).tolist())


@pytest.mark.parametrize(
    "sizes", [None, {"data": 8}, {"host": 2, "chip": 4}, {"a": 2, "b": 2, "c": 2}]
)
@pytest.mark.parametrize(("mics", "hpz"), [(4, 1), (-1, 2), (4, 2), (1, 1)])
def test_mics_and_hpz_group_consecutive_devices(sizes, mics, hpz):
    config = zero(mics_shard_size=mics, zero_hpz_partition_size=hpz)
    setup = load(config, mesh=sizes and mesh(**sizes))
    consecutive = np.arange(8)
    assert setup.batch_size == 16
    assert (
        ranks(setup.zero, setup.zero.shard_axes)
        == consecutive.reshape(-1, mics if mics > 0 else 8).tolist()
    )
    assert ranks(setup.zero, setup.zero.secondary_axes) == consecutive.reshape(-1, hpz).tolist()
    assert {*setup.zero.shard_axes, *setup.zero.replica_axes} == set(setup.zero.mesh.axis_names)


def test_a_mesh_whose_axes_fit_is_kept():
    hosts = mesh(explicit=True, host=2, chip=4)
    with jax.set_mesh(hosts):
        made = load(zero(zero_hpz_partition_size=4)).zero
        with pytest.raises(ValueError, match=r"sizes \(4, 2\), but jax.set_mesh"):
            load(zero(zero_hpz_partition_size=2))
    assert (made.mesh, made.shard_axes, made.secondary_axes) == (hosts, ("host", "chip"), ("chip",))


def test_quantized_gradients_are_summed_within_each_host_first():
    fields = ["id", "process_index", "platform", "device_kind"]
    device = dataclasses.make_dataclass("Device", fields, frozen=True)
    devices = np.array([device(i, i // 3, "cpu", "cpu") for i in range(6)])
    made = load(zero(zero_quantized_gradients=True), mesh=jax.sharding.Mesh(devices, "data")).zero
    assert ranks(made, made.shard_axes[1:]) == [[0, 1, 2], [3, 4, 5]]
    assert made.secondary_axes == ()


def test_a_model_axis_does_not_split_the_batch():
    setup = load(zero(mics_shard_size=2), mesh=mesh(model=2, data=4))
    assert setup.batch_size == 2 * 4
    assert ranks(setup.zero, setup.zero.shard_axes) == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert ranks(setup.zero, ["model"]) == [[0, 4], [1, 5], [2, 6], [3, 7]]
    with pytest.raises(ValueError, match="all taken to be tensor-parallel"):
        load(mesh=mesh(model=8))


def test_the_optimizer_follows_a_replaced_zero():
    setup = load(optimizer("SGD", momentum=0.9))
    sharded = dataclasses.replace(setup, zero=zero_jax.Zero(1))
    for made, spec in [(setup, jax.P()), (sharded, jax.P("data"))]:
        state = made.tx.init(np.ones(64, np.float32))
        assert optax.tree.get(state.inner, "trace").sharding.spec == spec


@pytest.mark.parametrize("device", ["none", "nvme"])
def test_a_step_takes_the_mean_of_micro_batches_and_scales_the_loss(device, tmp_path):
    config = {STEPS: 2, "gradient_clipping": 0, **optimizer("SGD", lr=0.5)}
    config |= {"fp16": {"enabled": True, "loss_scale": 2**20}, **dtypes(sent="fp32")}
    config |= zero(offload_optimizer={"device": device, "nvme_path": str(tmp_path)})
    setup = load(config, mesh=mesh(data=2))
    x, mask = normal(0, 8, 16), np.array([1, 1, 1, 1, 1, 0, 0, 0], np.float32)

    def loss(w, batch):  # Unscaled, its gradient would underflow in float16.
        return 1e-8 * jnp.sum((batch[0] @ w).astype(jnp.float32) * batch[1]) / batch[1].sum()

    step = setup.zero.step(loss, setup.tx, microbatches=setup.microbatches)
    w = setup.zero.shard(np.zeros(16, np.float32), setup.param_dtype)
    batch = setup.zero.shard_batch((x.astype(np.float16), mask))
    w, state, _ = step(w, step.init(w), batch)
    assert any(file.is_file() for file in tmp_path.rglob("*")) == (device == "nvme")
    masters = zero_jax.master_params(*setup.zero.unshard((state, w)))
    assert_close(masters, -0.5e-8 * (x[:4].mean(0) + x[4]) / 2, rtol=2e-3)


def dtypes(sent=None, kept=None):
    return {"communication_data_type": sent, "data_types": {"grad_accum_dtype": kept}}


@pytest.mark.parametrize(
    ("config", "params", "gradients", "ignored"),
    [
        ({}, "float32", "float32", []),
        (BF16, "bfloat16", "bfloat16", []),
        ({"bfloat16": {"enabled": True}}, "bfloat16", "bfloat16", []),
        (FP16, "float16", "float16", []),
        (BF16 | dtypes(sent="fp32") | {STEPS: 2}, "bfloat16", "float32", []),
        (BF16 | dtypes(kept="float32"), "bfloat16", "float32", []),
        (dtypes(sent="bf16"), "float32", "bfloat16", []),
        (dtypes(sent="bf16") | {STEPS: 2}, "float32", "float32", ["communication_data_type"]),
        (BF16 | dtypes("fp32", "bf16"), "bfloat16", "float32", ["data_types.grad_accum_dtype"]),
    ],
)
def test_dtypes(config, params, gradients, ignored):
    setup = load(config)
    assert (setup.param_dtype, setup.zero.reduce_dtype) == (jnp.dtype(params), jnp.dtype(gradients))
    assert list(setup.ignored) == ignored


def test_loss_scales():
    def scale(**keys):
        return read_settings({ROWS: 1, "fp16": {"enabled": True, **keys}}, 8).precision.loss_scale

    assert scale() == scale(loss_scale="auto") == zero_jax.DynamicLossScale()
    assert scale(loss_scale=128) == 128
    assert scale(enabled=False, loss_scale=128) is None
    assert scale(
        initial_scale_power=5,
        loss_scale_window=7,
        hysteresis=3,
        consecutive_hysteresis=True,
        min_loss_scale=4,
    ) == zero_jax.DynamicLossScale(
        initial=32, window=7, hysteresis=3, consecutive_hysteresis=True, minimum=4
    )


def test_auto_values_come_from_keywords():
    config = all_auto()
    before = copy.deepcopy(config)
    adam = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-6, "weight_decay": 0.1}
    warmup = {"warmup_min_lr": 0.001, "warmup_num_steps": 10, "total_num_steps": 100}
    top = {ROWS: 4, STEPS: 2, "gradient_clipping": 0.3}
    filled = read_settings(config, 8, adam | warmup | top | {"bf16": True, "hidden_size": 64})
    written = {
        **top,
        **BF16,
        **optimizer(**adam),
        **scheduler("WarmupDecayLR", **warmup, warmup_max_lr=0.01),
        **zero(reduce_bucket_size=4096, stage3_param_persistence_threshold=640),
    }
    assert filled == read_settings(written, 8)
    assert config == before


def test_auto_values_default_as_in_transformers():
    filled = read_settings(all_auto(), 8, {"total_num_steps": 100})
    written = {
        ROWS: 8,
        **optimizer(lr=5e-5),
        **scheduler("WarmupDecayLR", warmup_max_lr=5e-5, warmup_num_steps=0, total_num_steps=100),
        **zero(),
    }
    assert dataclasses.replace(filled, ignored={}) == read_settings(written, 8)
    assert "hidden_size=" in filled.ignored["zero_optimization.stage3_param_persistence_threshold"]


def test_one_error_lists_all_that_is_still_needed():
    config = all_auto() | zero("auto", offload_optimizer={"device": "auto"})
    with pytest.raises(ValueError, match=r"stage=.*offload_optimizer=.*total_num_steps=.*lr=5e-05"):
        zero_jax.from_deepspeed(config)
    setup = zero_jax.from_deepspeed(config, stage=2, offload_optimizer="cpu", total_num_steps=9)
    assert (setup.zero.stage, setup.zero.offload) == (2, "optimizer")
    setup = load(zero(offload_param={"device": "auto"}), offload_param="nvme", nvme_path="/fast")
    assert (setup.zero.offload_dir, setup.ignored) == (pathlib.Path("/fast"), {})


def test_keywords_that_fill_nothing():
    setup = load(optimizer(lr=0.5), lr=0.1, total_num_steps=9, bf16=None)
    assert (setup.schedule(0), list(setup.ignored)) == (0.5, ["lr=", "total_num_steps="])
    for wrong, right in [("learning_rate", "lr"), ("total_steps", "total_num_steps")]:
        with pytest.raises(TypeError, match=f"'{wrong}'. Did you mean '{right}'"):
            zero_jax.from_deepspeed(all_auto(), **{wrong: 1})
    with pytest.raises(ValueError, match="lr= must be a number of at least 0, got -1"):
        zero_jax.from_deepspeed(all_auto(), lr=-1)


@pytest.mark.parametrize(
    ("config", "key", "reason"),
    [
        (zero(allgather_bucket_size=5e8), "zero_optimization.allgather_bucket_size", "XLA"),
        (zero(stage3_max_live_parameters=0), "zero_optimization.stage3_max_live_parameters", "XLA"),
        (
            zero(offload_param={"pin_memory": True}),
            "zero_optimization.offload_param.pin_memory",
            "pinned",
        ),
        (zero(offload_param=NVME) | {"aio": {"queue_depth": 8}}, "aio", "own NVMe driver"),
        ({"steps_per_print": 10}, "steps_per_print", "Logging"),
        ({"steps_per_prnt": 10}, "steps_per_prnt", "Did you mean steps_per_print"),
        (zero(3) | {"stage": 2}, "stage", "Did you mean zero_optimization.stage"),
        ({"gradient_checkpointing": True}, "gradient_checkpointing", "no such key"),
        ({"activation_checkpointing": {"profile": True}}, "activation_checkpointing", "_memory"),
        ({"amp": {"enabled": False, "opt_level": "O1"}}, "amp", "switched off"),
        (
            {"compression_training": {"a": {"enabled": False}, "b": 8}},
            "compression_training",
            "off",
        ),
        ({"fp16": {"enabled": False, "hysteresis": 2}}, "fp16.hysteresis", "fp16.enabled is false"),
        ({"fp16": {"enabled": True, "loss_scale": 8, "hysteresis": 2}}, "fp16.hysteresis", "fixed"),
        (optimizer(adam_w_mode=False), "optimizer.params.adam_w_mode", "only has an effect"),
        (optimizer(lr=1) | scheduler("LRRangeTest"), "optimizer.params.lr", "overwrites"),
        (
            optimizer("SGD")
            | scheduler("OneCycle", cycle_min_lr=0, cycle_max_lr=1, cycle_min_mom=0.5),
            "scheduler.params.cycle_min_mom",
            "momentum of SGD is not cycled",
        ),
    ],
)
def test_ignored(config, key, reason):
    ignored = load(config).ignored
    assert list(ignored) == [key]
    assert reason in ignored[key]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (zero(offload_param={"device": "nvme"}), "nvme_path= .for .*offload_param.nvme_path"),
        (zero(offload_param=NVME | {"nvme_path": 1}), "nvme_path must be the path of a folder"),
        (zero(offload_param=NVME | {"nvme_path": "gs://a"}), "nvme_path must be .* a local disk"),
        (zero(offload_optimizer=NVME | {"ratio": 0.5}), "ratio is 0.5, which is not supported"),
        (zero(offload_optimizer=CPU | {"ratio": 0.5}), "ratio is 0.5, which is not supported"),
        (zero(zenflow={}), "zenflow.*not supported"),
        (zero(zero_quantized_nontrainable_weights=True), "nontrainable_weights is True"),
        (zero(zeropp_loco_param={"err_beta": 0.8}), "no error feedback"),
        (zero(cpu_offload=True, offload_optimizer=CPU), "offload_optimizer and .*cpu_offload"),
        (zero(zero_hpz_partition_size=3), "does not divide the 8 devices.*1, 2, 4, 8"),
        (zero(mics_shard_size=2, zero_hpz_partition_size=4), "does not divide the 2 devices"),
        (zero(4), "stage must be a whole number from 0 to 3, got 4"),
        (zero(True), "stage must be a whole number"),
        ({"zero_optimization": 2}, "zero_optimization must be an object"),
        (BF16 | FP16, "bf16.enabled and fp16.enabled are both true"),
        ({"bf16": {"enabled": "maybe"}}, "bf16.enabled must be true or false"),
        ({"bf16": {"enabled": True, "bf16_optimizer_states": True}}, "always float32"),
        ({"fp16": {"enabled": True, "min_loss_scale": 0}}, "min_loss_scale is 0"),
        ({"data_types": {"param_dtype": "bf16"}}, "make the params float32"),
        (dtypes(sent="int8"), "communication_data_type must be one of fp32"),
        ({"gradient_clipping": float("nan")}, "gradient_clipping must be a number"),
        ({"gradient_clipping": None}, "gradient_clipping is null"),
        ({STEPS: 1.5}, "whole number of at least 1, got 1.5"),
        ({"gradient_allreduce_op": "sum"}, "multiply your loss"),
        ({"torch_autocast": {"enabled": True}}, "torch_autocast.*not supported"),
        ({"data_efficiency": {"sampling": {"enabled": True}}}, "data_efficiency.*not supported"),
        ({"tensor_parallel": {"autotp_size": 2}}, 'mesh axis named "model"'),
        (optimizer("OneBitAdam"), "one of Adam, AdamW.*pass optimizer="),
        ({"optimizer": {"params": {}}}, "needs a type"),
        (optimizer(max_grad_norm=1.0), "Use gradient_clipping"),
        (optimizer(amsgrad=True), "amsgrad is True"),
        (optimizer(betas=[0.9, 1]), "betas must be two numbers"),
        (optimizer("SGD", nesterov=True), "momentum above 0"),
        (scheduler("WarmupLR", warmup_type="cosine"), "one of log, linear"),
        (scheduler("LRRangeTest", last_batch_iteration=9), "last_batch_iteration is 9"),
        (scheduler("OneCycle"), "cycle_min_lr=.*cycle_max_lr="),
        (scheduler("WarmupCosineLR", total_num_steps=9), "pass: lr="),
    ],
)
def test_refused(config, message):
    with pytest.raises(ValueError, match=message):
        load(config)


@pytest.mark.parametrize(
    ("config", "meant"),
    [
        ({"gradient_cliping": 0}, "gradient_clipping"),
        ({"zero_optimisation": {"stage": 3}}, "zero_optimization"),
        ({"BF16": {"enabled": True}}, "bf16"),
        (zero(ofload_param=CPU), "offload_param"),
        (zero(overlap_com=True), "overlap_comm"),
        (zero(offload_param={"devise": "cpu"}), "device"),
        ({"fp16": {"enable": True}}, "enabled"),
        ({"optimizer": {"type": "Adam", "parms": {}}}, "params"),
        ({"optimizer": {"typ": "Adam"}}, "type"),
        (optimizer(weightdecay=0.1), "weight_decay"),
        (optimizer(learning_rate=0.1), "lr"),
        (optimizer("Lyon"), "Lion"),
        (scheduler("WarmupDecay"), "WarmupDecayLR"),
        (scheduler("WarmupLR", warmup_steps=5), "warmup_num_steps"),
    ],
)
def test_a_misspelling_gets_a_suggestion(config, meant):
    with pytest.raises(ValueError, match=rf"Did you mean {meant}\?"):
        load(config)
