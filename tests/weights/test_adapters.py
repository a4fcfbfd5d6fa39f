"""Adapters are written as PEFT stores them, and merged as PEFT would merge them."""

import contextlib
import errno
import json
import os

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, assert_same_bits, mesh, normal
from quantization import rounded
from safetensors.numpy import load_file

from zero_jax import Zero, weights

MODULES = ["layers.0.up", "layers.1.up"]
BASE = {"up": normal(0, 2, 64, 24), "norm": normal(1, 64)}
LORA = {"a": normal(2, 2, 64, 4), "b": normal(3, 2, 4, 24)}


def base_names(path, leaf):
    each = [f"{module}.weight" for module in MODULES]
    return weights.Tensor(each, axes=(2, 1)) if path[-1] == "up" else "norm.weight"


def lora_names(path, leaf, axes=(2, 1)):
    each = [f"base_model.model.{module}.lora_{path[-1].upper()}.weight" for module in MODULES]
    return weights.Tensor(each, axes) if path[-1] in "ab" else None


def configure(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_an_adapter_has_pefts_files_and_loads_again(tmp_path):
    params = Zero(3, mesh(), min_size=0).shard({"base": BASE, "lora": LORA})
    weights.save_adapter(tmp_path, params, names=lora_names, alpha=8, base_model="org/base")
    assert sorted(x.name for x in tmp_path.iterdir()) == [
        "adapter_config.json",
        "adapter_model.safetensors",
    ]
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    expected = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": MODULES}
    assert config.items() >= (expected | {"base_model_name_or_path": "org/base"}).items()
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    assert len(tensors) == 4
    assert_same_bits(tensors["base_model.model.layers.1.up.lora_B.weight"], LORA["b"][1].T)
    assert_same_bits(weights.load(tmp_path, params["lora"], names=lora_names), LORA)
    with pytest.raises(FileExistsError):
        weights.save_adapter(tmp_path, params, names=lora_names, alpha=1)
    assert json.loads((tmp_path / "adapter_config.json").read_text()) == config


@pytest.mark.parametrize("alpha", [4, 32])
@pytest.mark.parametrize("call", ["fsync", "replace"])
@pytest.mark.parametrize("survived", [0, 1, 2])
def test_no_failure_leaves_new_tensors_with_an_old_alpha(
    tmp_path, monkeypatch, alpha, call, survived
):
    weights.save_adapter(tmp_path, LORA, names=lora_names, alpha=4)
    calls = iter([getattr(os, call)] * survived)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(os, call, lambda *args: next(calls, full)(*args))
    new = {name: x + 1 for name, x in LORA.items()}
    with contextlib.suppress(OSError):
        weights.save_adapter(tmp_path, new, names=lora_names, alpha=alpha, overwrite=True)
    is_new = np.array_equal(weights.load(tmp_path, LORA, names=lora_names)["a"], new["a"])
    config = tmp_path / "adapter_config.json"
    if config.exists() or call == "fsync" or alpha == 4:
        assert json.loads(config.read_text())["lora_alpha"] == (alpha if is_new else 4)


def test_an_adapter_leaves_alone_the_config_of_a_pickled_one_and_the_targets_of_links(tmp_path):
    old, linked = tmp_path / "old", tmp_path / "linked.safetensors"
    weights.save_adapter(old, LORA, names=lora_names, alpha=4)
    linked.mkdir()
    for file in old.iterdir():  # As in Hugging Face's cache.
        (linked / file.name).symlink_to(file)
    new = {name: x + 1 for name, x in LORA.items()}
    weights.save_adapter(linked, new, names=lora_names, alpha=8, overwrite=True)
    assert_same_bits(weights.load(linked, LORA, names=lora_names), new)
    assert_same_bits(weights.load(old, LORA, names=lora_names), LORA)

    (old / "adapter_model.safetensors").rename(old / "adapter_model.bin")
    with pytest.raises(FileExistsError, match=r"adapter_config\.json exists"):
        weights.save_adapter(old, new, names=lora_names, alpha=8)


@pytest.mark.parametrize(
    ("format", "changes", "scale"),
    [(None, {}, 1.5), ("nf4", {"use_rslora": True, "init_lora_weights": True}, 3)],
)
def test_an_adapter_is_merged_into_its_base(tmp_path, format, changes, scale):
    weights.save_adapter(tmp_path / "lora", LORA, names=lora_names, alpha=6, dtype=jnp.bfloat16)
    configure(tmp_path / "lora", **changes)
    base = Zero(3, mesh()).shard(weights.quantize(BASE, format) if format else BASE)
    weights.save(tmp_path / "merged", base, names=base_names, adapter=tmp_path / "lora")
    a, b = (LORA[x].astype(jnp.bfloat16).astype(float) for x in "ab")
    up = (rounded(BASE["up"], format) if format else BASE["up"]) + scale * a @ b
    assert_close(weights.load(tmp_path / "merged", BASE, names=base_names), BASE | {"up": up}, 1e-6)


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        (LORA, {"names": None}, "'a', of shape .* is no matrix of a LoRA adapter"),
        ({"a": LORA["a"]}, {}, "'layers.0.up' has only lora_A"),
        (LORA, {"names": lambda *xs: lora_names(*xs, axes=None)}, "Transpose them"),
        (LORA, {"alpha": 0}, "alpha must be a positive number"),
    ],
)
def test_what_peft_would_not_load_is_refused(tmp_path, params, options, message):
    with pytest.raises(ValueError, match=message):
        weights.save_adapter(tmp_path, params, **{"names": lora_names, "alpha": 4} | options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("base", "changes", "message"),
    [
        ({"norm": BASE["norm"]}, {}, "to 'layers.0.up.weight', but there is no such tensor"),
        ({"up": np.ones((2, 24, 64), "f")}, {}, r"adds \(24, 64\) .* has shape \(64, 24\)"),
        (BASE, {"alpha_pattern": {"up": 1}}, "sets alpha_pattern"),
        (BASE, {"kasa_config": {"beta": 1e-4}}, "sets kasa_config"),
        *[
            (BASE, {"init_lora_weights": name}, "sets init_lora_weights")
            for name in ("pissa", "OLoRA", "lora_ga", "astra")
        ],
        (BASE, {"peft_type": "IA3"}, "not the config of a LoRA adapter"),
    ],
)
def test_an_adapter_that_would_merge_wrongly_is_refused(tmp_path, base, changes, message):
    weights.save_adapter(tmp_path / "lora", LORA, names=lora_names, alpha=4)
    configure(tmp_path / "lora", **changes)
    with pytest.raises(ValueError, match=message):
        weights.save(tmp_path / "merged", base, names=base_names, adapter=tmp_path / "lora")
    assert not (tmp_path / "merged").exists()
