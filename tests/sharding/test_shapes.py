"""Any shape on any number of devices, with padding that never shows."""

import hlo
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import (
    assert_close,
    assert_same_bits,
    device_bytes,
    layout,
    mesh,
    normal,
    train_step,
    whole_bytes,
)

import zero_jax
from zero_jax import Zero, master_params, metrics

PARAMS = {
    "embed": normal(0, 17, 13),
    "stack": normal(1, 2, 13, 13, scale=0.3),
    "scalar": np.float32(0.5),
    "one": normal(2, 1),
    "three": normal(3, 3),
    "empty": np.zeros((0, 13), np.float32),
    "order": np.arange(13, dtype=np.int32)[::-1],
}


def loss(p, ids):
    x = p["embed"][ids][:, p["order"]] * p["scalar"] + p["one"] + p["empty"].sum(0)
    x, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, p["stack"])
    return jnp.mean(jnp.sin(x @ p["embed"].T)) + jnp.mean(x[:, :3] * p["three"])


def whole_matrix_optimizer(clip):
    # Padding would change Adafactor's means and root-mean-squares.
    return optax.chain(clip(0.1), optax.adafactor(0.05, min_dim_size_to_factor=8, momentum=0.9))


@pytest.mark.filterwarnings("ignore:These weights stay whole")
@pytest.mark.parametrize(
    ("devices", "stage", "pad", "explicit"),
    [
        (3, 3, True, False),
        (5, 3, True, True),
        (6, 3, False, False),
        (7, 3, True, False),
        (5, 2, False, False),
        (7, 1, False, True),
        (3, 0, False, False),
    ],
)
@pytest.mark.long
def test_odd_shapes_train_as_on_one_device(devices, stage, pad, explicit):
    zero, ids = Zero(stage, mesh(explicit, data=devices), pad=pad), np.arange(2 * devices) * 5 % 17
    tx = zero.optimizer(whole_matrix_optimizer(zero_jax.clip_by_global_norm))
    params = zero.shard(PARAMS)
    state, step = tx.init(params), jax.jit(train_step(zero.value_and_grad(loss), tx))
    first = layout((params, state))

    expected = {name: x for name, x in PARAMS.items() if name != "order"}
    reference = whole_matrix_optimizer(optax.clip_by_global_norm)
    grad_fn = jax.jit(jax.value_and_grad(lambda p, ids: loss(p | {"order": PARAMS["order"]}, ids)))
    expected_state, expected_step = (
        reference.init(expected),
        jax.jit(train_step(grad_fn, reference)),
    )
    for _ in range(2):
        norm = optax.tree.norm(grad_fn(expected, ids)[1])
        expected, expected_state, _ = expected_step(expected, expected_state, ids)
        params, state, _ = jax.block_until_ready(step(params, state, zero.shard_batch(ids)))
        assert_close(metrics(state).grad_norm, norm)

    assert layout((params, state)) == first
    for exported in (zero.unshard(params), zero.unshard(master_params(state, params))):
        assert_same_bits(exported.pop("order"), PARAMS["order"])
        assert_close(exported, expected)
    assert_close(zero.unshard(state).inner[1], expected_state[1])


@pytest.mark.parametrize("shape", [(17, 16), (17, 13)])
def test_padded_leaves_take_about_a_fifth_on_five_devices(shape):
    zero = Zero(3, mesh(data=5), pad=True)
    params = zero.shard(normal(0, *shape), jnp.bfloat16)
    state = zero.optimizer(optax.adam(1e-3)).init(params)
    share = min(-(-size // 5) / size for size in shape)
    assert share < 0.24
    assert device_bytes(params) == pytest.approx(2 * np.prod(shape) * share)
    assert device_bytes((state.master, state.inner[0].mu, state.inner[0].nu)) == pytest.approx(
        12 * np.prod(shape) * share
    )


@pytest.mark.parametrize("stage", [2, 3])
def test_padding_adds_no_other_collectives(stage):
    zero = Zero(stage, mesh(data=5), pad=stage == 3)
    params = zero.shard({"w": normal(0, 4, 67, 67)}, jnp.bfloat16)
    tx = zero.optimizer(optax.adam(1e-3))
    layers = lambda p, x: jax.lax.scan(lambda x, w: (x @ w, None), x, p["w"])[0].sum()  # noqa: E731
    step = jax.jit(train_step(zero.value_and_grad(layers), tx))
    traffic = hlo.traffic(
        step.lower(params, tx.init(params), zero.shard_batch(normal(1, 5, 67))).compile()
    )
    padded = 4 * 70 * 67
    assert traffic == {
        ("all-gather", "u16"): 2 * padded * (stage - 1),
        ("reduce-scatter", "f32"): 4 * padded // 5,
    }


def test_a_padded_nnx_model():
    zero, task = Zero(3, mesh(data=3), pad=True), models.NNX["rnn"]
    reference, batch = nnx.jit(task.init)(), task.batch(0, rows=6)
    model = zero.init(task.init)
    assert device_bytes(model) < 0.36 * whole_bytes(reference)

    @nnx.jit(static_argnums=0)
    def step(library, model, optimizer):
        optimizer.update(model, library.value_and_grad(task.loss)(model, batch)[1])

    step(zero, model, nnx.Optimizer(model, zero.optimizer(optax.sgd(1.0)), wrt=nnx.Param))
    step(nnx, reference, nnx.Optimizer(reference, optax.sgd(1.0), wrt=nnx.Param))
    assert_close(nnx.state(zero.unshard(model), nnx.Param), nnx.state(reference, nnx.Param))
