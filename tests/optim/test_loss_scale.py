"""Static and dynamic loss scales, against a recording of DeepSpeed 0.20.3's scaler."""

import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import STAGES, assert_close, normal

from zero_jax import DynamicLossScale, Zero, clip_by_global_norm, master_params, metrics

RECORDED = json.loads(
    (pathlib.Path(__file__).parents[1] / "data/deepspeed_loss_scaler.json").read_text()
)


def scale_for(fp16):
    if fp16.get("loss_scale"):
        return fp16["loss_scale"]
    return DynamicLossScale(
        initial=2.0 ** fp16.get("initial_scale_power", 16),
        window=fp16.get("loss_scale_window", 1000),
        hysteresis=fp16.get("hysteresis", 2),
        consecutive_hysteresis=fp16.get("consecutive_hysteresis", False),
        minimum=fp16.get("min_loss_scale", 1),
    )


@pytest.mark.parametrize("name", RECORDED)
def test_follows_deepspeed(name):
    case, zero = RECORDED[name], Zero(2)
    tx = zero.optimizer(optax.sgd(1.0), loss_scale=scale_for(case["fp16"]))
    params = zero.shard(np.zeros(8, np.float32))
    state, used, after = tx.init(params), [], []
    for step, overflow in enumerate(case["overflow"]):
        used.append(float(metrics(state).loss_scale))
        updates, state = tx.update(
            np.full(8, np.inf if overflow else used[-1], np.float32), state, params
        )
        # Also on the step where the scale grows, which DeepSpeed divides by the new scale.
        np.testing.assert_array_equal(updates, 0 if overflow else -1)
        # Where DeepSpeed raises, training goes on and the floor shows.
        assert metrics(state).loss_scale_at_floor == (step == case["raises_at"])
        if step == case["raises_at"]:
            break
        after.append(float(metrics(state).loss_scale))
    assert after == case["scale_after"]
    assert used[: len(case["scale_used"])] == case["scale_used"]


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("loss_scale", [2.0**14, "dynamic"])
def test_float16_gradients_that_would_underflow(stage, loss_scale):
    def loss(w, x, scale=1.0):
        return jnp.mean(jnp.tanh(x @ w).astype(jnp.float32)) * 1e-5 * scale

    def sgd(clip):
        return optax.chain(clip(1e-7), optax.sgd(1e6))

    zero = Zero(stage)
    start, x = normal(0, 16, 32, scale=0.1).astype(np.float16), normal(1, 16, 16).astype(np.float16)
    params, tx = zero.shard(start), zero.optimizer(sgd(clip_by_global_norm), loss_scale=loss_scale)

    @jax.jit
    def step(params, state, x):
        _, grads = zero.value_and_grad(loss)(params, x, metrics(state).loss_scale)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params, state = step(params, tx.init(params), zero.shard_batch(x))
    grads = jax.grad(loss)(start.astype(np.float32), x.astype(np.float32))
    reference = sgd(optax.clip_by_global_norm)
    expected, _ = reference.update(grads, reference.init(grads))
    # float16 rounds by 2**-11 at each of a few operations. Unscaled, these gradients are all zero.
    assert_close(master_params(state, params) - start, expected, rtol=2**-9)
    assert_close(metrics(state).grad_norm, optax.tree.norm(grads), rtol=2**-9)
    assert not np.any(jax.grad(loss)(start, x))


def test_unscaling_and_clipping_are_one_multiplication():
    zero = Zero(1)
    tx = zero.optimizer(clip_by_global_norm(1.0), loss_scale="dynamic")
    params = zero.shard(np.zeros((8 * 7, 13), np.float32))
    text = jax.jit(tx.update).lower(params, tx.init(params), params).compile().as_text()
    multiplications = [line for line in text.splitlines() if "f32[7,13]{1,0} multiply(" in line]
    assert len(multiplications) == 2  # The other one squares the gradient, for the one norm.


@pytest.mark.parametrize("value", [0, -2.0, float("inf"), "auto", True])
def test_bad_scale(value):
    with pytest.raises(ValueError, match=rf"loss_scale must be a positive.*got {value!r}"):
        Zero(1).optimizer(optax.sgd(1.0), loss_scale=value)


@pytest.mark.parametrize(
    "options", [{"window": 0}, {"hysteresis": 1.5}, {"initial": 0.5}, {"minimum": 0}]
)
def test_bad_dynamic_scale(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        DynamicLossScale(**options)


def test_a_clip_of_scaled_gradients_is_refused():
    tx = optax.chain(clip_by_global_norm(1.0), Zero(1).optimizer(optax.sgd(1.0), loss_scale=8.0))
    with pytest.raises(ValueError, match=r"would clip scaled gradients\. Move it inside"):
        metrics(tx.init(np.ones(8, np.float32)))
