"""`zero-jax plan`."""

import json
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


@pytest.mark.parametrize(
    ("args", "message"),
    [
        *((f"{n} --devices 8", "such as 7.5B") for n in ("7.5", "7,5B", "0", "nan", "1e99", "7X")),
        ("7B --target v9-8", "v5e-N"),
        ("7B --devices 0", "--devices must be"),
        ("7B --devices many", "invalid int"),
        ("7B", "--devices --target is required"),
        ("7B --devices 8 --memory 80", "such as 80GB"),
        ("corrupt.safetensors --devices 8", "truncated or damaged"),
        ("absent.safetensors --devices 8", "does not exist"),
        ("7B --devices 8 --deepspeed absent.json", "absent.json"),
        ("7B --devices 8 --deepspeed fp32.json --dtype bfloat16", "the config says float32"),
    ],
)
def test_errors_are_one_line(args, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corrupt.safetensors").write_bytes(b"\xff" * 8 + b'{"w":')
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
    assert done.stdout.endswith('zero = zero_jax.Zero(stage=1, reduce_dtype="bfloat16")\n')
