"""Runs recorded from DeepSpeed itself replay through `from_deepspeed`.

`data/deepspeed/README.md` describes the recordings, and where the tolerances come from.
"""

import functools
import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import mesh

import zero_jax

DATA = pathlib.Path(__file__).parents[1] / "data/deepspeed"
CASES = sorted(path.stem for path in DATA.glob("cases/*.json"))
SCHEDULERS = json.loads((DATA / "schedulers.json").read_text())
TOLERANCES = {
    "float32": {"loss": 2e-5, "grad_norm": 3e-5, "update": 5e-5, "weights": 2e-5},
    "bfloat16": {"loss": 1e-2, "grad_norm": 2e-2, "update": 5e-2},
}

# Compiling is most of a replay. jax 0.10 has an older code generator that takes a third as long.
OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else None
jit = functools.partial(jax.jit, compiler_options=OPTIONS)


def load_weights(path):
    """PyTorch's kernels are (outputs, inputs). Muon tells the two apart, so they become Flax's."""
    with np.load(path) as file:
        return {name: x.T if name.endswith(("w1", "w2")) else x for name, x in file.items()}


def rms(x):
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6)).astype(x.dtype)


def loss_fn(w, batch):
    """The loss with each row times its factor, which may poison it, and the loss without."""
    tokens, factors = batch
    x = w["embed.weight"][tokens[:, :-1]]
    for i in range(2):
        g, w1, b1, w2 = (w[f"blocks.{i}.{name}"] for name in ("g", "w1", "b1", "w2"))
        x += jnp.tanh((rms(x) * g) @ w1 + b1) @ w2
    logits = ((rms(x) * w["final_g"]) @ w["embed.weight"].T).astype(jnp.float32)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
    return jnp.mean(losses * factors[:, None]), jnp.mean(losses)


@functools.cache
def gradient(zero, microbatches):
    """Compiled once for all the cases that differ only in their optimizer."""
    return jit(zero.value_and_grad(loss_fn, has_aux=True, microbatches=microbatches))


apply_updates = jit(optax.apply_updates)


def replay(case, devices):
    config = case["ds_config"] | {"train_micro_batch_size_per_gpu": 8 // devices}
    setup = zero_jax.from_deepspeed(config, mesh=mesh(data=devices))
    zero, parts = setup.zero, setup.microbatches
    assert (zero.stage, setup.batch_size) == (config["zero_optimization"]["stage"], 8 * parts)
    params = zero.shard(load_weights(DATA / "tiny_init.npz"), dtype=setup.param_dtype)
    state, update = setup.tx.init(params), jit(setup.tx.update)
    with np.load(DATA / "tiny_tokens.npz") as file:
        all_tokens = file["tokens"]

    log, skips = [], 0
    for step in range(len(case["steps"]["loss"])):
        tokens = all_tokens[step * parts : (step + 1) * parts].reshape(parts, devices, -1, 13)
        factors = np.ones(tokens.shape[:3], np.float32)
        factors[0, -1] = np.inf if step in case["poisoned_steps"] else 1
        batch = zero.shard_batch((tokens.reshape(-1, 13), factors.ravel()))

        (_, losses), grads = jax.block_until_ready(gradient(zero, parts)(params, batch))
        updates, state = jax.block_until_ready(update(grads, state, params))
        params = apply_updates(params, updates)
        metrics = jax.device_get(zero_jax.metrics(state))
        log.append(
            {
                "loss": np.asarray(losses).mean(),
                "grad_norm": metrics.grad_norm,
                "updates": step - skips,
                "loss_scale": metrics.loss_scale,
                "skipped": metrics.skipped > skips,
            }
        )
        skips = int(metrics.skipped)
    masters = zero_jax.master_params(*zero.unshard((state, params)))
    steps = {key: np.array([entry[key] for entry in log]) for key in log[0]}
    return steps | {"lr": jax.jit(setup.schedule)(steps["updates"])}, masters


def check(name, devices):
    case = json.loads((DATA / f"cases/{name}.json").read_text())
    steps, masters = replay(case, devices)
    expected = {key: np.array(values, float) for key, values in case["steps"].items()}
    applied = expected["skipped"] == 0

    np.testing.assert_array_equal(steps["skipped"], expected["skipped"])
    np.testing.assert_array_equal(steps["loss_scale"], expected["loss_scale"])
    np.testing.assert_array_equal(np.isfinite(steps["grad_norm"]), applied)
    np.testing.assert_allclose(steps["lr"], expected["lr"], rtol=1e-6, atol=1e-9)

    final, initial = load_weights(DATA / f"cases/{name}.npz"), load_weights(DATA / "tiny_init.npz")
    ours, theirs, start = (
        np.concatenate([tree[key].ravel() for key in initial]).astype(np.float64)
        for tree in (masters, final, initial)
    )
    errors = {
        "loss": np.abs(steps["loss"] / expected["loss"] - 1).max(),
        "grad_norm": np.abs(steps["grad_norm"] / expected["grad_norm"] - 1)[applied].max(),
        "update": np.linalg.norm(ours - theirs) / np.linalg.norm(theirs - start),
        "weights": np.abs(ours - theirs).max(),
    }
    print(name, devices, *(f"{key} {error:.1e}" for key, error in errors.items()))
    for key, tolerance in TOLERANCES["bfloat16" if "bf16" in name else "float32"].items():
        assert errors[key] <= tolerance, key


@pytest.mark.parametrize("name", CASES)
@pytest.mark.long
def test_on_two_devices(name):
    check(name, 2)


@pytest.mark.parametrize(
    ("name", "devices"),
    [
        ("skip_fp32_stage3", 4),
        ("fp32_sgd_accum4", 8),
        ("bf16_stage2", 8),
    ],
)
@pytest.mark.long
def test_on_more_devices(name, devices):
    check(name, devices)


def test_no_recording_is_missing():
    assert len(CASES) == 34


@pytest.mark.parametrize("name", SCHEDULERS)
def test_scheduler(name):
    run = SCHEDULERS[name]
    optimizer = {"type": "Adam", "params": {"lr": run["optimizer_lr"]}}
    config = {"train_batch_size": 8, "optimizer": optimizer, "scheduler": run["scheduler"]}
    rates = jax.jit(zero_jax.from_deepspeed(config).schedule)(np.arange(run["steps"]))
    np.testing.assert_allclose(rates, run["lr"], rtol=1e-6, atol=1e-9)
