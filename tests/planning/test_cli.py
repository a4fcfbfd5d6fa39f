"""`zero-jax plan`."""

import json
import math
import re
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from zero_jax import estimate
from zero_jax._cli import main


@pytest.fixture
def plan(capsys):
    def run(*args):
        main(["plan", *map(str, args), "--json"])
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    "count", ["7.5B", "7.5e9", "7500m", "7,500,000,000", "7_500_000_000", ".0075 T"]
)
def test_counts(plan, count):
    found = plan(count, "--devices", 64, "--reduce-dtype", "bfloat16")
    peaks = [candidate["peak"] for candidate in found["candidates"][:4]]
    assert peaks == [120e9, 31.40625e9, 16.640625e9, 1.875e9]
    assert (found["n_params"], found["recommended"]) == (7.5e9, None)


@pytest.mark.parametrize(
    ("where", "code"),
    [
        (["--target", "v5e-256"], "zero_jax.Zero(stage=2)"),
        (["--target", "v5e-8"], 'zero_jax.Zero(stage=3, offload="optimizer")'),
        (["--devices", 64, "--memory", "80GB"], "zero_jax.Zero(stage=1)"),
        (["--target", "v5e-256", "--memory", "8 GiB"], "zero_jax.Zero(stage=3)"),
    ],
)
def test_recommendations(plan, where, code):
    assert plan("8B", *where)["recommended"]["code"] == code


def test_safetensors_with_a_deepspeed_config(plan, tmp_path):
    tensors = {"w": np.ones((512, 512), np.float16), "b": np.ones(512, np.float32)}
    save_file(tensors | {"positions": np.arange(99)}, tmp_path / "model.safetensors")
    config = {
        "gradient_accumulation_steps": 4,
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "Lion", "params": {"lr": "auto"}},
        "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto"}},
        "zero_optimization": {
            "stage": 3,
            "stage3_param_persistence_threshold": 1000,
            "zero_hpz_partition_size": 8,
            "zero_quantized_weights": True,
        },
    }
    (tmp_path / "ds.json").write_text(json.dumps(config))
    found = plan(tmp_path, "--target", "32xH100", "--deepspeed", tmp_path / "ds.json")
    options = {"secondary_size": 8, "quantize_weights": "int8", "whole": 512, "microbatches": 4}
    expected, own = estimate(513 * 512, 32, 3, moments=1, **options), found["candidates"][0]
    assert (own["peak"], own["traffic"]["host"]) == (expected.total, expected.traffic["data"])
    assert own["options"]["secondary_axes"] == "device"
    assert plan(tmp_path / "model.safetensors", "--devices", 1)["n_params"] == 513 * 512


def write_header(file, tensors):
    """Takes "F16 64 8" for each tensor, since NumPy lacks some of the dtypes."""
    header, end = {}, 0
    for name, text in {"embed.weight": "BF16 4096 64", **tensors}.items():
        dtype, *shape = text.split()
        shape = list(map(int, shape))
        start, end = end, end + math.prod(shape) * int(re.search(r"\d+", dtype)[0]) // 8
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + bytes(end))


# One layer of 64 by 64 weights, as each format stores it.
PACKED = {
    "GPTQ": ({"q.qweight": "I32 8 64", "q.scales": "F16 1 64", "q.g_idx": "I32 64"}, "GPTQ"),
    "AWQ": ({"q.qweight": "I32 64 8", "q.qzeros": "I32 1 8", "q.scales": "F16 1 64"}, "AWQ"),
    "nf4": ({"q.weight": "U8 2048 1", "q.weight.absmax": "F32 64"}, "bitsandbytes"),
    "nf4 within bfloat16": (
        {"q.weight": "BF16 1024 1", "q.weight.quant_state.bitsandbytes__nf4": "U8 80"},
        "bitsandbytes",
    ),
    "LLM.int8": ({"q.weight": "I8 64 64", "q.SCB": "F32 64"}, "bitsandbytes"),
    "MLX": ({"q.weight": "U32 64 8", "q.scales": "F16 64 1", "q.biases": "F16 64 1"}, "U32 codes"),
    "W4A16": ({"q.weight_packed": "I32 64 8", "q.weight_scale": "F16 64 1"}, "compressed-tensors"),
    "W8A8": ({"q.weight": "I8 64 64", "q.weight_scale": "F16 64 1"}, "I8 codes"),
    "2:4 sparse": ({"q.compressed": "BF16 64 32", "q.bitmask": "U8 64 8"}, "compressed-tensors"),
    "mxfp4": (
        {"e.up_blocks": "U8 2 32 2 16", "e.up_scales": "U8 2 32 2"},
        "'e.up_blocks' holds U8",
    ),
    "nvfp4": ({"q.weight": "U8 64 32", "q.weight_scale": "F8_E4M3 64 4"}, "U8 codes"),
    "HQQ": ({"q.W_q": "U8 32 64", "q.scale": "F16 64 1"}, "HQQ"),
    "HQQ within float16": ({"q.W_q": "F16 32 32", "q.scale": "F16 64 1"}, "HQQ"),
    "flat": ({"q.weight": "U8 2048", "q.scale": "F16 64"}, "U8 codes"),
    "unknown": ({"q.a": "I16 512 64", "q.b": "F16 64"}, "'q.a' holds I16"),
}
COUNTED = {
    "fp8": {"q.weight": "F8_E4M3 64 64"},
    "fp8 in blocks": {"q.weight": "F8_E4M3 64 64", "q.weight_scale_inv": "F32 2 2"},
    "fp8 by rows": {"q.weight": "F8_E5M2 64 64", "q.weight_scale": "F32 64 1", "k_scale": "F32"},
    "fp4": {"q.weight": "F4 64 64", "q.scale": "F8_E8M0 64 2"},
    "a norm's scale": {"q.kernel": "F32 63 64", "norm.scale": "F32 64"},
    "indices": {"q.weight": "F16 64 64", "position_ids": "I32 1 512", "a.index": "I32 49 49"},
    "masks": {"q.weight": "F16 64 64", "0.bias": "F32 1 1 256 256", "1.bias": "U8 1 1 256 256"},
}


@pytest.mark.parametrize("format", PACKED)
def test_packed_weights_are_refused_by_cause(plan, tmp_path, capsys, format):
    tensors, cause = PACKED[format]
    write_header(tmp_path / "model.safetensors", tensors)
    with pytest.raises(SystemExit):
        plan(tmp_path, "--devices", 8)
    assert re.search(rf"is quantized \(.*{cause}.*Pass that count", capsys.readouterr().err)


@pytest.mark.parametrize("format", COUNTED)
def test_scales_indices_and_masks_are_no_weights(plan, tmp_path, format):
    write_header(tmp_path / "model.safetensors", COUNTED[format])
    assert plan(tmp_path, "--devices", 8)["n_params"] == 4096 * 64 + 64 * 64


def write_matrices(file, names):
    save_file({name: np.ones((8, 8), np.float16) for name in names.split()}, file)


PEFT = " ".join(f"base_model.model.{x}.lora_{y}.weight" for x in "qk" for y in "AB")
ADAPTERS = {
    "PEFT": PEFT,
    "with a head and embeddings": f"{PEFT} base_model.model.lm_head.weight "
    "base_model.model.embed.base_layer.weight base_model.model.embed.lora_embedding_A",
    "IA3": "base_model.model.k.ia3_l",
    "LoHa": "base_model.model.k.hada_w1_a base_model.model.k.hada_w1_b",
    "prompt tuning": "prompt_embeddings",
    "MLX or Flax": "layers.0.q.lora_a layers.0.q.lora_b",
    "kohya": "lora_unet_q.lora_down.weight lora_unet_q.lora_up.weight",
    "Diffusers": "unet.attn.to_q_lora.down.weight unet.attn.to_q_lora.up.weight",
}
STATES = {
    "torch": "state.0.exp_avg state.0.exp_avg_sq",
    "optax": "mu/up/kernel nu/up/kernel",
    "Lion": "0/mu/up/kernel",
    "MLX": "up.weight.m up.weight.v",
    "with the model": "params/up/kernel opt_state/0/trace/up/kernel",
}
MODELS = {
    "with its adapter": f"{PEFT} base_model.model.q.base_layer.weight base_model.model.k.weight",
    "with a tree of adapters": "base/up/kernel lora/up/a lora/up/b",
    "split by what trains": "frozen/up/kernel trained/up/lora_a trained/up/lora_b",
    "with low-rank layers": "attn.k.weight attn.w_lora.lora.0.weight attn.w_lora.lora.2.weight",
    "with names like an adapter's": "flora.weight soft.weight average.weight",
    "with names like moments": "mu.weight logvar.weight attn.v.weight 2.m.0.weight",
}


@pytest.fixture
def refusal(plan, capsys):
    def run(path):
        with pytest.raises(SystemExit):
            plan(path, "--devices", 8)
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_is_refused_by_its_tensors(refusal, tmp_path, name):
    write_matrices(tmp_path / "model.safetensors", ADAPTERS[name])
    assert re.search("is an adapter .* its base model.* --lora RANK", refusal(tmp_path))


@pytest.mark.parametrize("file", ["adapter_model.safetensors", "adapter_model.bin"])
def test_a_peft_folder_is_refused_with_its_base_and_rank(refusal, tmp_path, file):
    write_matrices(tmp_path / file, "base_model.model.q.of_a_new_method")
    config = {"base_model_name_or_path": "org/base", "r": 16}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    for path in (tmp_path, *tmp_path.iterdir()):
        assert re.search("is an adapter .* org/base.* --lora 16", refusal(path))


@pytest.mark.parametrize("name", STATES)
def test_an_optimizers_state_is_refused_by_its_tensors(refusal, tmp_path, name):
    write_matrices(tmp_path / "model.safetensors", STATES[name])
    assert re.search("an optimizer's state .* only the model", refusal(tmp_path))


def test_a_model_is_planned_without_the_files_beside_it(plan, refusal, tmp_path):
    write_header(tmp_path / "model.safetensors", {})
    write_matrices(tmp_path / "adapter_model.safetensors", PEFT)
    write_matrices(tmp_path / "optimizer.safetensors", "0 1")
    (tmp_path / "adapter_config.json").write_text("damaged")
    assert plan(tmp_path, "--devices", 8)["n_params"] == 4096 * 64
    assert "is an adapter" in refusal(tmp_path / "adapter_model.safetensors")
    assert "an optimizer's state" in refusal(tmp_path / "optimizer.safetensors")


@pytest.mark.parametrize("name", MODELS)
def test_a_whole_model_is_no_adapter_and_no_state(plan, tmp_path, name):
    write_matrices(tmp_path / "model.safetensors", MODELS[name])
    assert plan(tmp_path, "--devices", 8)["n_params"] == 64 * len(MODELS[name].split())


@pytest.mark.parametrize(
    ("args", "message"),
    [
        *((f"{n} --devices 8", "such as 7.5B") for n in ("7.5", "7,5B", "0", "nan", "1e99", "7X")),
        ("7B --target v9-8", "v5e-N"),
        ("7B --devices 0", "--devices must be"),
        ("7B --devices many", "invalid int"),
        ("7B", "--devices --target is required"),
        ("7B --devices 8 --memory 80", "such as 80GB"),
        ("7B --devices 8 --memory 80B", "from 1MB up"),
        ("7B --devices 8 --memory 16KiB", "from 1MB up"),
        ("7B --devices 8 --host-memory lots", "--host-memory must be a size"),
        ("7B --devices 8 --quantize nf4", "Add --lora"),
        ("7B --devices 8 --lora 8 --quantize int3", "invalid choice"),
        ("7B --devices 8 --lora 0", "--lora must be a whole number"),
        ("embedding.safetensors --devices 8 --lora 8", "no matrix to adapt"),
        ("corrupt.safetensors --devices 8", "truncated or damaged"),
        ("model-00001-of-00004.safetensors --devices 8", "one of a model's 4 files"),
        ("model-00001-of-00004-2.safetensors --devices 8", "one of a model's 4 files"),
        ("config.json --devices 8", "Pass the model's folder"),
        ("7B --devices 8 --deepspeed config.json", "a model's config.json"),
        ("absent.safetensors --devices 8", "does not exist"),
        ("7B --devices 8 --deepspeed absent.json", "absent.json"),
        ("7B --devices 8 --deepspeed fp32.json --dtype bfloat16", "the config says float32"),
    ],
)
def test_errors_are_one_line(args, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corrupt.safetensors").write_bytes(b"\xff" * 8 + b'{"w":')
    write_header(tmp_path / "model-00001-of-00004.safetensors", {})
    write_header(tmp_path / "model-00001-of-00004-2.safetensors", {})
    write_header(tmp_path / "embedding.safetensors", {})
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "fp32.json").write_text('{"train_batch_size": 8}')
    with pytest.raises(SystemExit) as exit:
        main(["plan", *args.split()])
    out, error = capsys.readouterr()
    assert (exit.value.code, out, error.count("\n")) == (2, "", 1)
    assert message in error


def test_the_command_starts_no_backend(tmp_path):
    config = {"zero_optimization": {"stage": 3, "zero_quantized_weights": True}}
    (tmp_path / "ds.json").write_text(json.dumps(config | {"bf16": {"enabled": True}}))
    command = [sys.executable, "-m", "zero_jax", "plan", "7.5B", "--target", "8xH100"]
    command += ["--deepspeed", tmp_path / "ds.json"]
    done = subprocess.run(
        command, env={"JAX_PLATFORMS": "absent"}, capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert 'stage 3, quantize_weights="int8"  ' in done.stdout
    assert 'zero = zero_jax.Zero(stage=1, reduce_dtype="bfloat16")\n' in done.stdout
