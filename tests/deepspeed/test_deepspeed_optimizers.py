"""Optimizers that no recording covers, against float64 NumPy, and the user's own."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, mesh, normal, optimize, train_step

import zero_jax


def load(config, **options):
    return zero_jax.from_deepspeed({"train_batch_size": 8} | config, mesh=mesh(data=2), **options)


def run(name, params, weights, gradients):
    optimizer = {"type": name, "params": params}
    setup = load({"optimizer": optimizer, "gradient_clipping": 0, "zero_optimization": True})
    return optimize(setup.tx, setup.zero.shard(weights), gradients)[0]


def moved(new, old):
    return jax.tree.map(lambda a, b: np.asarray(a, np.float64) - b, new, old)


def moments(gradients, b1=0.9, b2=0.999):
    mu = nu = 0
    for g in np.float64(gradients):
        mu, nu = b1 * mu + (1 - b1) * g, b2 * nu + (1 - b2) * g**2
        yield mu, nu


@pytest.mark.parametrize("plain", [True, False])
def test_lamb(plain):
    """DeepSpeed's Lamb runs only on CUDA. This is the arithmetic of its kernel."""
    # The trust ratio is free, at its upper bound, at its lower bound, and at first undefined.
    weights = [normal(0, 8, scale=scale) for scale in (1, 30, 1e-3, 0)]
    gradients = [[normal(step, 8)] * 4 for step in (1, 2, 3)]
    params = {"lr": 0.5, "betas": [0.8, 0.9], "eps": 0.01, "weight_decay": 0.01}
    params |= {} if plain else {"bias_correction": False, "eps_inside_sqrt": True, "max_coeff": 3}

    def expected(w):
        for t, (mu, nu) in enumerate(moments([g[0] for g in gradients], 0.8, 0.9), 1):
            update = mu / (np.sqrt(nu) + 0.01 if plain else np.sqrt(nu + 0.01)) + 0.01 * w
            ratio = np.clip(np.linalg.norm(w) / np.linalg.norm(update), 0.01, 10 if plain else 3)
            rate = 0.5 * (np.sqrt(1 - 0.9**t) / (1 - 0.8**t) if plain else 1)
            w = w - rate * (ratio if w.any() else 1) * update
        return w

    for actual, w in zip(run("LAMB", params, weights, gradients), weights, strict=True):
        assert_close(moved(actual, w), expected(np.float64(w)) - w)


def test_adam_without_bias_correction():
    w, gradients = normal(0, 8), [normal(step, 8) for step in (1, 2)]
    actual = run("Adam", {"lr": 0.1, "bias_correction": False}, w, gradients)
    expected = sum(-0.1 * mu / (np.sqrt(nu) + 1e-8) for mu, nu in moments(gradients))
    assert_close(moved(actual, w), expected)


def test_torch_adam_brings_pytorchs_default_decay():
    actual = run("AdamW", {"lr": 1, "torch_adam": True}, np.ones(8), [np.zeros(8)])
    np.testing.assert_allclose(actual, 0.99, rtol=1e-6)


def test_muon_on_stacks_and_convolutions():
    shapes = {"stack": (2, 4, 6), "conv": (2, 1, 2, 8), "scale": (2, 4), "lm_head": (4, 6)}
    weights = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    grads = {name: normal(1, *shape) for name, shape in shapes.items()}

    def orthogonal(g):
        """Newton-Schulz is a polynomial in the singular values."""
        u, s, vt = np.linalg.svd(np.float64(g) / np.linalg.norm(g), full_matrices=False)
        for _ in range(5):
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        return (u * s) @ vt * np.sqrt(g.shape[1] / g.shape[0])

    expected = {
        "stack": -0.02 * np.stack([orthogonal(g) for g in grads["stack"]]),
        "conv": -0.02 * orthogonal(grads["conv"].reshape(4, 8)).reshape(shapes["conv"]),
        **{name: -3e-4 * np.sign(grads[name]) for name in ("scale", "lm_head")},
    }
    assert_close(run("muon", {}, weights, [grads]), expected)


WARMUP = {"scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 0.5, "warmup_max_lr": 1}}}


@pytest.mark.parametrize(
    ("config", "options", "rate", "ignored"),
    [
        ({}, {"optimizer": optax.sgd(0.25)}, 0.25, []),
        ({}, {"optimizer": optax.sgd, "lr": 0.125}, 0.125, []),
        (WARMUP, {"optimizer": optax.sgd}, 0.5, []),
        ({"optimizer": {"type": "Adam"}}, {"optimizer": optax.sgd}, 1e-3, ["optimizer"]),
    ],
)
def test_the_users_optimizer_gets_clipped_gradients(config, options, rate, ignored):
    setup = load(config, **options)
    weights, _ = optimize(setup.tx, np.zeros(2, np.float32), [np.float32([3, 4])])
    np.testing.assert_allclose(weights, -rate * np.array([0.6, 0.8]), rtol=1e-6)
    assert list(setup.ignored) == ignored


def test_without_an_optimizer_only_tx_is_an_error():
    setup = load({"zero_optimization": {"stage": 2}})
    assert (setup.zero.stage, setup.schedule) == (2, None)
    assert "microbatches=1" in repr(setup)
    assert load(WARMUP).schedule(0) == 0.5
    with pytest.raises(ValueError, match=r"no \"optimizer\" section.*optimizer=optax"):
        _ = setup.tx


def test_an_optimizer_that_cannot_follow_the_config():
    cycle = {"scheduler": {"type": "OneCycle", "params": {"cycle_min_lr": 0, "cycle_max_lr": 1}}}
    with pytest.raises(ValueError, match="already built"):
        load(WARMUP, optimizer=optax.sgd(0.1))
    with pytest.raises(ValueError, match="cycle_momentum to false"):
        load(cycle, optimizer=optax.adam)
    with pytest.raises(ValueError, match="Pass lr="):
        load({}, optimizer=optax.adam)
    with pytest.raises(TypeError, match="Expected an optax transform"):
        load({}, optimizer="adam")


def test_float16_with_offload_mics_and_zero_plus_plus_takes_sgds_step():
    config = {
        "train_batch_size": 16,
        "gradient_clipping": 0,
        "fp16": {"enabled": True, "initial_scale_power": 8},
        "optimizer": {"type": "SGD", "params": {"lr": 0.5}},
        "zero_optimization": {
            "stage": 3,
            "offload_optimizer": {"device": "cpu"},
            "mics_shard_size": 4,
            "zero_hpz_partition_size": 2,
            "zero_quantized_weights": True,
        },
    }
    setup = zero_jax.from_deepspeed(config)
    w, x = np.float16(normal(0, 17, 33)), np.float16(normal(1, 16, 17))
    params = setup.zero.shard(w, dtype=setup.param_dtype)
    state = setup.tx.init(params)

    def loss(w, x, scale):
        return jnp.mean((x @ w).astype(jnp.float32) ** 2) * scale

    step = jax.jit(train_step(setup.zero.value_and_grad(loss), setup.tx))
    scale = zero_jax.metrics(state).loss_scale
    params, state, _ = step(params, state, setup.zero.shard_batch(x), scale)

    assert scale == 256
    wide = np.float64(x)
    # An int8 weight is within 1/254 of its block's largest, which is about 3 deviations.
    assert_close(
        moved(zero_jax.master_params(*setup.zero.unshard((state, params))), w),
        -wide.T @ wide @ w / (16 * 33),
        rtol=3 / 254,
    )
