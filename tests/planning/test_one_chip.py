"""What the planner tells one who has a single chip, and that its recipes run."""

import json
import os
import re
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, device_bytes, mesh, normal
from safetensors.numpy import save_file

import zero_jax
from zero_jax import Zero, report, weights
from zero_jax._cli import main
from zero_jax._planning import counts

GIB = 2**30
SHARE, POOL = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
BASE = {"embed": normal(0, 32, 128), "up": normal(1, 128, 256, scale=0.1)}
ADAPTERS = {"a": normal(2, 128, 4, scale=0.1), "b": normal(3, 4, 256, scale=0.1)}
TOKENS = np.arange(16)


def loss_fn(params, tokens):
    base = params.get("params", params)
    x = base["embed"][tokens].astype(jnp.float32)
    y = x @ base["up"].astype(jnp.float32)
    if "lora" in params:
        y += x @ params["lora"]["a"] @ params["lora"]["b"]
    return jnp.mean(jnp.sin(y) ** 2)


@pytest.fixture
def cli(capsys):
    def run(line):
        main(["plan", *line.split()])
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in line else out

    return run


@pytest.fixture
def model_file(tmp_path):
    save_file(BASE, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize(
    ("line", "options", "environment"),
    [
        ("8B --target 1xT4 --lora 16 --quantize nf4", {"stage": 0}, {}),
        ("8B --target v5e-1 --lora 16 --quantize int8", {"stage": 0}, {}),
        ("70B --target 2xRTX4090 --lora 16 --quantize nf4", {"stage": 3}, {SHARE: "0.95"}),
        ("70B --target 1xT4 --lora 16 --quantize nf4", {"offload": "all"}, {}),
        ("3B --target 1xH100", {"stage": 0}, {}),
        ("4B --target 1xH100", {"stage": 0}, {SHARE: "0.95"}),
        ("3B --target 1xL4", {"offload": "optimizer"}, {}),
        ("7B --target 1xH100", {"offload": "optimizer"}, {POOL: "131"}),
        ("8B --target 1xT4", {"offload": "all"}, {POOL: "168"}),
        ("8B --target v5e-1", {"offload": "all"}, {}),
        ("8B --target 1xT4 --host-memory 12GB", {"offload": "disk"}, {}),
        ("70B --target 1xH100", {"offload": "disk"}, {}),
        # Stage 1 would fit in a larger share, but stage 2 needs none.
        ("9B --target 8xH100", {"stage": 2}, {}),
    ],
)
def test_recommendations(cli, line, options, environment):
    best = cli(f"{line} --json")["recommended"]
    assert options.items() <= best["options"].items()
    assert ("offload" in best["options"], best["environment"]) == (
        "offload" in options,
        environment,
    )
    assert best["peak"] <= best["memory"]


@pytest.mark.parametrize("target", ["1xT4", "v5e-1"])
def test_one_who_must_offload_hears_of_qlora(cli, target):
    text = " ".join(cli(f"8B --target {target}").split())
    flags, size = re.search(r"(--lora 16 --quantize nf4) holds (\S+) GiB", text).groups()
    best = cli(f"8B --target {target} {flags} --json")["recommended"]
    assert best["peak"] / GIB == pytest.approx(float(size), abs=0.005)
    assert "Nothing fits" not in text and "--lora" not in cli(f"100M --target {target}")


def test_where_nothing_fits_it_names_what_would(cli):
    text = " ".join(cli("405B --target 1xT4").split())
    assert re.search('Nothing fits. With offload="all".* --lora 16 --quantize nf4 holds', text)
    assert cli("405B --target 1xT4 --lora 16 --quantize nf4 --json")["recommended"]["fits"]


@pytest.mark.parametrize("name", ["model.layers.{}.mlp.w1", "Block_{}/fc1/kernel", "layers/w1"])
def test_two_layers_are_on_the_device_however_they_are_named(name):
    stack = {name: (10, 128, 128)}
    shapes = {name.format(i): (128, 128) for i in range(10)} if "{}" in name else stack
    shapes |= {f"{name}x": shape for name, shape in shapes.items()}
    model = counts.of(shapes, jnp.bfloat16, 2, 4, "nf4")
    assert (model.params_at_once, model.grads_at_once) == pytest.approx((0.2, 0.2), rel=0.2)


def test_a_share_that_is_set_already_counts_and_keeps_its_name(cli, monkeypatch):
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.5")
    found = cli("1B --target 1xH100 --json")
    assert found["memory"] == 39.5 * GIB
    assert found["recommended"]["environment"] == {"XLA_CLIENT_MEM_FRACTION": "0.5"}


def test_a_count_stands_for_llama_3(cli):
    matrices = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    adapters = 32 * 16 * (2 * 8192 + 2 * 5120 + 3 * 18432)
    embeddings = 2 * 128256 * 4096
    best = cli("8030261248 --target L4 --lora 16 --quantize nf4 --json")["recommended"]
    expected = matrices * (1 / 2 + 2 / 64) + 2 * embeddings + 16 * adapters
    assert best["peak"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    "line",
    [
        "8B --target 1xT4",
        "8B --target 1xT4 --host-memory 12GB",
        "70B --target 2xRTX4090 --lora 4 --quantize nf4",
        "3B --target 1xL4 --lora 4 --dtype float16",
    ],
)
def test_the_printed_recipe_trains(cli, line, model_file, monkeypatch):
    recipe = textwrap.dedent(cli(line).partition("(*):\n")[2])
    monkeypatch.chdir(model_file.parent)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    names = {"zero_jax": zero_jax, "loss_fn": loss_fn, "optimizer": optax.sgd(1.0), "batch": TOKENS}
    names |= {"params": BASE, "adapters": ADAPTERS, "path": model_file}
    names["shapes"] = jax.eval_shape(lambda: BASE)
    exec(recipe, names)
    assert cli(f"{line} --json")["recommended"]["environment"].items() <= os.environ.items()

    start = {
        k: x.astype(np.float16 if '"float16"' in recipe else jnp.bfloat16) for k, x in BASE.items()
    }
    if "nf4" in line:
        start["up"] = np.asarray(weights.quantize(start, "nf4")["up"])
    start = jax.tree.map(
        np.float32, {"params": start, "lora": ADAPTERS} if "lora" in line else start
    )
    loss, grads = jax.value_and_grad(loss_fn)(start, TOKENS)
    assert float(names["loss"]) == pytest.approx(float(loss), rel=1e-4)
    if "lora" in line:
        after, start, grads = names["params"]["lora"], start["lora"], grads["lora"]
    else:
        after = zero_jax.master_params(
            *names["zero"].unshard((names["opt_state"], names["params"]))
        )
    assert_close(jax.tree.map(np.subtract, start, names["zero"].unshard(after)), grads, 1e-2)


@pytest.mark.parametrize("format", ["int8", "int4", "nf4", None])
def test_the_formula_counts_the_real_buffers_of_lora(cli, model_file, format):
    zero, flag = Zero(3, mesh(data=2)), f"--quantize {format}" if format else ""
    like = zero.shard(jax.eval_shape(lambda: BASE), jnp.bfloat16)
    params = {
        "params": weights.load(model_file, like, quantize=format),
        "lora": zero.shard(ADAPTERS),
    }
    state = zero.step(loss_fn, zero.optimizer(optax.adam(1.0)), wrt="lora").init(params)
    parts = cli(f"{model_file} --devices 2 --lora 4 {flag} --json")["candidates"][3]["parts"]
    assert parts["params"] == device_bytes(params)
    assert parts["optimizer"] == device_bytes([x for x in jax.tree.leaves(state) if x.ndim == 2])
    assert parts["grads"] == device_bytes(params["lora"])


@pytest.mark.parametrize("offload", [None, "disk"])
def test_a_report_of_a_step_has_no_state_for_a_frozen_base(offload, tmp_path):
    zero = Zero(3, mesh(data=2), offload=offload, offload_dir=offload and tmp_path)
    params = zero.shard({"params": weights.quantize(BASE, "nf4"), "lora": ADAPTERS})
    step = zero.step(loss_fn, zero.optimizer(optax.adam(1.0)), wrt="lora")
    found = report(zero, step, params, step.init(params), zero.shard_batch(TOKENS), strict=True)
    arrays = [x for x in found.leaves if len(x.shape) == 2]
    held = {role: sum(x.bytes for x in arrays if x.role == role) for role in ("param", "optimizer")}
    adapters, base = 4 * 4 * (128 + 256), 4 * 32 * 128 + 128 * 256 * (1 / 2 + 4 / 64)
    assert held == {"param": (base + adapters) / 2, "optimizer": 2 * adapters / 2}
    assert {(x.offloaded, x.why_whole) for x in arrays} == {(bool(offload), None)}
    assert found.memory.host == bool(offload) * sum(held.values())
    assert ("standing for the disk" in " ".join(str(found).split())) == bool(offload)
    with pytest.raises(ValueError, match="Pass the one that made it"):
        report(Zero(1), step, params)
