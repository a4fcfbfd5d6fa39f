"""Accelerate's config for DeepSpeed means what the JSON that Accelerate makes of it does."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import optax
import pytest
import yaml
from helpers import assert_close, mesh, normal
from zero_traffic import assert_follows_formula

import zero_jax
from zero_jax import _cli
from zero_jax._deepspeed import read_settings

# With the keys that `accelerate config` writes, which are those of TRL's files.
CLEAN = """\
compute_environment: LOCAL_MACHINE
debug: false
deepspeed_config:
  deepspeed_multinode_launcher: standard
  gradient_accumulation_steps: 2
  gradient_clipping: 0.5
  offload_optimizer_device: cpu
  offload_param_device: none
  zero3_init_flag: true
  zero3_save_16bit_model: false
  zero_stage: 3
distributed_type: DEEPSPEED
downcast_bf16: 'no'
enable_cpu_affinity: false
machine_rank: 0
main_training_function: main
mixed_precision: bf16
num_machines: 1
num_processes: 4
rdzv_backend: static
same_network: true
tpu_env: []
tpu_use_cluster: false
tpu_use_sudo: false
use_cpu: false
"""
JSON = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.5,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}},
}
SHORT = "distributed_type: DEEPSPEED\n"
LINK = SHORT + "deepspeed_config:\n  deepspeed_config_file: ds.json\n"


@pytest.fixture
def write(tmp_path):
    def write(data, linked=None):
        (tmp_path / "ds.json").write_text(json.dumps(linked))
        (tmp_path / "a.yaml").write_bytes(data.encode() if isinstance(data, str) else data)
        return tmp_path / "a.yaml"

    return write


def meaning(config, devices=4, **keywords):
    return dataclasses.replace(read_settings(config, devices, keywords), ignored={})


SAVED = {
    "clean": CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "comments and blank lines": "# Déjà vu\n---\n" + CLEAN.replace("\n", "  # {Mine}\n\n"),
    "quotes": CLEAN.replace(": bf16", ": 'bf16'").replace("stage: 3", 'stage: "3"'),
    "quoted keys": yaml.safe_dump(yaml.safe_load(CLEAN), default_style='"'),
    "letter case": CLEAN.replace("DEEPSPEED", "DeepSpeed").replace(": bf16", ": BF16"),
    "exponent": CLEAN.replace("0.5", "5e-1"),
    "indented": "".join(f"    {line}\n" for line in CLEAN.splitlines()),
    "empty sections": CLEAN + "fsdp_config: {}\nmegatron_lm_config: {}\ndynamo_config:\n",
    "for Intel": CLEAN + "ipex_config:\n  ipex: false\n",
    "unset paths": CLEAN.replace(
        "  zero_stage",
        "  deepspeed_config_file: none\n  offload_param_nvme_path: none\n  zero_stage",
    ),
    "as JSON": json.dumps(yaml.safe_load(CLEAN), indent="\t"),
}


@pytest.mark.parametrize("name", SAVED)
def test_reads_as_the_json_however_it_was_saved(write, name):
    assert meaning(write(SAVED[name])) == meaning(JSON)


def test_a_dict_is_read_too_and_is_not_changed():
    config = yaml.safe_load(CLEAN)
    assert meaning(config) == meaning(JSON)
    assert config == yaml.safe_load(CLEAN)


def test_every_key_has_an_effect_or_a_reason(write):
    config = yaml.safe_load(CLEAN)
    own = config.pop("deepspeed_config")
    used = {"distributed_type", "mixed_precision", "num_processes"}
    unused = ("deepspeed_multinode_launcher", "zero3_init_flag", "zero3_save_16bit_model")
    expected = set(config) - used | {f"deepspeed_config.{key}" for key in unused}
    assert set(read_settings(write(CLEAN), 4).ignored) == expected
    assert len(own) == len(unused) + 5  # The others are in `JSON`.
    assert "split 8 ways, not 4" in read_settings(write(CLEAN), 8).ignored["num_processes"]
    low = CLEAN.replace("stage: 3", "stage: 2").replace("device: none", "device: cpu")
    assert (
        "stage 3" in read_settings(write(low), 4).ignored["deepspeed_config.offload_param_device"]
    )


def test_what_it_leaves_open_is_accelerates_default_or_a_keyword(write):
    found = read_settings(write(SHORT), 4)
    assert (found.sharding.stage, found.max_norm, found.batch.microbatches) == (2, 1.0, 1)
    assert found.precision.param_dtype == "float32"
    keywords = {"gradient_accumulation_steps": 2, "gradient_clipping": 0.5, "bf16": True}
    text = SHORT + "deepspeed_config: {zero_stage: 3, offload_optimizer_device: cpu}"
    assert meaning(write(text), **keywords) == meaning(JSON)
    text = CLEAN.replace("steps: 2", "steps: auto\n  train_batch_size: auto")
    assert read_settings(write(text), 4, {"gradient_accumulation_steps": 5}).batch.microbatches == 5


@pytest.mark.parametrize(
    ("line", "dtype"),
    [
        ("mixed_precision: no", "float32"),
        ("mixed_precision: 'no'", "float32"),
        ("mixed_precision: fp16", "float16"),
        ("fp16: true", "float16"),
    ],
)
def test_precision(write, line, dtype):
    found = read_settings(write(SHORT + line), 4, {"bf16": True})
    assert found.precision.param_dtype == dtype
    assert (found.precision.loss_scale is None) == (dtype == "float32")
    assert "bf16=" in found.ignored


def test_nvme(write):
    text = CLEAN.replace("device: cpu", "device: nvme\n  offload_optimizer_nvme_path: /scratch")
    sharding = read_settings(write(text), 4).sharding
    assert (sharding.offload, sharding.offload_dir) == ("disk", "/scratch")


def test_a_linked_file_is_the_config(write):
    linked = JSON | {"optimizer": {"type": "Lion", "params": {"lr": "auto"}}, "steps_per_print": 1}
    path = write(LINK + "  zero3_init_flag: true\n", linked)
    assert meaning(path, lr=0.1) == meaning(linked, lr=0.1)
    assert set(read_settings(path, 4).ignored) == {
        "deepspeed_config.zero3_init_flag",
        "steps_per_print",
    }


def test_the_yaml_fills_what_a_linked_file_leaves_open(write):
    linked = {
        "train_batch_size": "auto",
        "gradient_accumulation_steps": 2,
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto"},
        "zero_optimization": {"stage": "auto"},
    }
    text = CLEAN.replace("  zero_stage", "  deepspeed_config_file: ds.json\n  zero_stage")
    assert meaning(write(text, linked)) == meaning(JSON)
    found = read_settings(write(LINK + "mixed_precision: 'no'", JSON), 4)
    assert (found.precision.param_dtype, list(found.ignored)) == ("bfloat16", ["mixed_precision"])


def test_a_link_is_followed_from_the_working_directory_first(write, tmp_path, monkeypatch):
    path = write(LINK, JSON)
    (tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path / "run")
    assert read_settings(path, 4).sharding.stage == 3
    (tmp_path / "run/ds.json").write_text(json.dumps(JSON | {"zero_optimization": {"stage": 1}}))
    assert read_settings(path, 4).sharding.stage == 1
    with pytest.raises(ValueError, match=r"deepspeed_config_file is 'gone.json'.*run.gone"):
        read_settings(write(LINK.replace("ds.", "gone.")), 4)


@pytest.mark.parametrize(
    ("text", "linked", "message"),
    [
        (
            LINK + "  zero_stage: 2",
            JSON,
            "zero_stage makes zero_optimization.stage 2, but .* has 3",
        ),
        (LINK + "mixed_precision: fp16", JSON, "mixed_precision makes bf16.enabled False, but"),
        (LINK, {"train_batch_size": 8}, "ds.json has no zero_optimization"),
        (
            LINK + "  zero_stage: 1",
            {"zero_optimization": True},
            "zero_optimization is not an object",
        ),
        (LINK, yaml.safe_load(LINK), r"ds\.json: deepspeed_config_file must name DeepSpeed's"),
        (LINK, [1], r"a\.yaml: .*ds\.json: Line 1 should start an object"),
        (LINK, JSON | {"amp": {"enabled": True}}, "amp is .* not supported"),
    ],
)
def test_a_link_is_refused_by_its_cause(write, text, linked, message):
    with pytest.raises(ValueError, match=message):
        read_settings(write(text, linked), 4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("distributed_type: FSDP\nfsdp_config:\n  fsdp_version: 2", r"is FSDP. Zero\(stage=3\)"),
        ("distributed_type: MULTI_GPU\ndeepspeed_config: {}", r"is MULTI_GPU. .*Zero\(stage=0\)"),
        ("distributed_type: NO", "distributed_type is NO"),
        ("distributed_type: MEGATRON_LM", "is MEGATRON_LM.*a mesh axis"),
        (CLEAN.replace("DEEPSPEED", "MULTI_GPU"), "set `distributed_type: DEEPSPEED`"),
        (CLEAN.replace("distributed_type: DEEPSPEED\n", ""), "no distributed_type"),
        ("launch:\n  " + SHORT, "no distributed_type at the top"),
        (CLEAN.replace(": bf16", ": fp8"), "mixed_precision is 'fp8', which is not supported"),
        (CLEAN.replace(": bf16", ": bfloat"), "mixed_precision must be one of no, bf16, fp16"),
        (CLEAN.replace("stage: 3", "stage: 4"), "deepspeed_config.zero_stage must be .* 0 to 3"),
        (CLEAN.replace("0.5", "0,5"), "deepspeed_config.gradient_clipping must be .* '0,5'"),
        (CLEAN.replace("device: cpu", "device: gpu"), "offload_optimizer_device must be one of"),
        (CLEAN.replace("zero_stage", "zero_stag"), "'deepspeed_config.zero_stag'. .* zero_stage"),
        (CLEAN.replace("  zero_stage", "zero_stage"), "Did you mean deepspeed_config.zero_stage"),
        (CLEAN.replace("mixed_precision", "mixed_precison"), "Did you mean mixed_precision"),
        (LINK.replace("deepspeed_config_file: ds.json", "train_batch_size: 8"), "not pass on"),
        (CLEAN + "parallelism_config: {parallelism_config_sp_size: 2}", "sp_size is 2, which"),
        (CLEAN + "mixed_precision: fp16", "'mixed_precision' is given twice"),
        (SHORT + "deepspeed_config: ds.json", "deepspeed_config must be an object"),
        (CLEAN.replace("  zero_stage", "\tzero_stage"), "Broken YAML on line 11.*not tabs"),
        (CLEAN.replace("  zero_stage", "   zero_stage"), "Broken YAML on line 11"),
        (CLEAN + "---\n" + CLEAN, "Broken YAML on line 26.*another document"),
        (CLEAN.replace(": L", ":\xa0L"), "Broken YAML on line 2.*no-break spaces"),
        (LINK.removeprefix(SHORT), "no distributed_type"),
        (CLEAN + "\0", "Broken YAML.*special characters"),
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
    ],
    ids=lambda x: x[:40] if isinstance(x, str) and "\n" not in x else "",
)
def test_refused_by_its_cause(write, text, message):
    with pytest.raises(ValueError, match=rf"a\.yaml: .*{message}"):
        read_settings(write(text), 4)


@pytest.mark.parametrize("text", [CLEAN, LINK], ids=["alone", "linked"])
def test_plan_prints_what_it_does_for_the_json(write, tmp_path, capsys, text):
    def plan(path):
        _cli.main(["plan", "7B", "--devices", "4", "--memory", "80GB", "--deepspeed", str(path)])
        return capsys.readouterr().out

    assert plan(write(text, JSON)) == plan(tmp_path / "ds.json")


def test_a_step_is_one_devices_and_sends_the_formula(write):
    def loss_fn(params, x):
        return jnp.mean(jnp.tanh(x @ params["a"]) @ params["b"])

    text = (
        CLEAN.replace(": bf16", ": 'no'").replace("steps: 2", "steps: 1").replace("cpu\n", "none\n")
    )
    setup = zero_jax.from_deepspeed(write(text), mesh=mesh(data=4), optimizer=optax.sgd(1.0))
    start, x = {"a": normal(0, 16, 32), "b": normal(1, 32, 8)}, normal(2, setup.batch_size, 16)
    step, params = setup.zero.step(loss_fn, setup.tx), setup.zero.shard(start)
    args = params, step.init(params), setup.zero.shard_batch(x)
    assert_follows_formula(zero_jax.report(setup.zero, step, *args), params, 4)
    grads = jax.grad(loss_fn)(start, x)
    assert optax.tree.norm(grads) > 0.5
    clipped, _ = optax.clip_by_global_norm(0.5).update(grads, None)
    assert_close(jax.tree.map(jnp.subtract, start, step(*args)[0]), clipped)
