"""Gradient accumulation gives the whole batch's numbers, at the promised cost."""

import functools

import hlo
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import STAGES, assert_close, mesh, normal, train_step, whole_bytes

from zero_jax import Zero, metrics

every_stage = pytest.mark.parametrize("stage", STAGES)
PARAMS = {"w": normal(0, 16, 32, scale=0.3), "b": normal(1, 32)}
TRANSFORMER = models.linen_text(models.Transformer(scan=True, remat=True, dropout=0.0))


def masked_mean(params, batch):
    errors = jnp.sum(jnp.tanh(batch["x"] @ params["w"] + params["b"]) ** 2, -1)
    return jnp.sum(errors * batch["mask"]) / jnp.sum(batch["mask"])


def tokens(batch):
    return batch["mask"].sum()


def micro_batch(x, index, count, devices=8):
    """The rows of one micro-batch: the next few of every device."""
    return x.reshape(devices, count, -1, *x.shape[1:])[:, index].reshape(-1, *x.shape[1:])


@every_stage
@pytest.mark.parametrize("count", [2, 4])
def test_unequal_token_counts(stage, count):
    # Of 4 micro-batches, the first has 10 tokens, the second 100, and the others only padding.
    mask = np.zeros((8, 4, 16), np.float32)
    mask[0, 0, :10], mask[1:, 1].flat[:100] = 1, 1
    batch = {"x": normal(2, 32, 16, 16), "mask": mask.reshape(32, 16)}
    assert tokens(batch) == 110
    zero = Zero(stage)
    grad_fn = jax.jit(zero.value_and_grad(masked_mean, microbatches=count, weight=tokens))
    loss, grads = grad_fn(zero.shard(PARAMS), zero.shard_batch(batch))
    expected = jax.value_and_grad(masked_mean)(PARAMS, batch)
    assert_close(loss, expected[0])
    assert_close(grads, expected[1])


@every_stage
@pytest.mark.parametrize(("count", "offload"), [(1, "optimizer"), (2, None), (4, "optimizer")])
def test_the_first_step_does_not_depend_on_the_split(stage, count, offload):
    zero, batch = Zero(stage, offload=offload), {"x": normal(2, 32, 16), "mask": np.ones(32)}
    params, tx = zero.shard(PARAMS), zero.optimizer(optax.sgd(1.0, momentum=0.9))
    step = jax.jit(train_step(zero.value_and_grad(masked_mean, microbatches=count), tx))
    params, state, _ = step(params, tx.init(params), zero.shard_batch(batch))
    grads = jax.grad(masked_mean)(PARAMS, batch)
    assert_close(state.inner[0].trace, grads)
    assert_close(metrics(state).grad_norm, optax.tree.norm(grads))
    assert_close(params, jax.tree.map(np.subtract, PARAMS, grads))


@pytest.mark.parametrize(("stage", "explicit"), [(0, False), (1, True), (2, False), (3, True)])
@pytest.mark.long
def test_a_scanned_transformer(stage, explicit):
    task, zero = TRANSFORMER, Zero(stage, mesh(explicit))
    grad_fn = zero.value_and_grad(task.loss, has_aux=True, microbatches=2, weight=tokens)
    params, expected = transformer_on_one_device()
    _, grads = jax.jit(grad_fn)(
        zero.shard(params), zero.shard_batch(task.batch(0)), {}, jax.random.key(0)
    )
    assert_close(grads, expected)


@functools.cache
def transformer_on_one_device():
    task = TRANSFORMER
    params = jax.jit(task.init)()["params"]
    grads, _ = jax.jit(jax.grad(task.loss, has_aux=True))(
        params, task.batch(0), {}, jax.random.key(0)
    )
    return params, grads


@every_stage
def test_512_bfloat16_gradients_of_one_average_to_one(stage):
    zero = Zero(stage)
    loss = lambda w, x: (x * w).astype(jnp.float32).sum(1).mean()  # noqa: E731
    args = (
        zero.shard(np.ones(8, jnp.bfloat16)),
        zero.shard_batch(np.ones((512 * 8, 8), jnp.bfloat16)),
    )
    _, grad = jax.jit(zero.value_and_grad(loss, microbatches=512))(*args)
    np.testing.assert_array_equal(grad, 1)


@every_stage
def test_traffic_and_accumulator(stage):
    def loss(weights, x):
        return functools.reduce(lambda x, w: jnp.tanh(x @ w), weights, x).sum()

    zero = Zero(stage)
    weights = zero.shard([jax.ShapeDtypeStruct((128, 128), jnp.float32)] * 16)
    x, size = zero.shard_batch(jax.ShapeDtypeStruct((32, 128), jnp.float32)), whole_bytes(weights)
    compiled = hlo.compile_lean(zero.value_and_grad(loss, microbatches=4), weights, x)
    traffic = hlo.traffic(compiled)
    # The backward pass still has the last weight, and does not need the first.
    assert traffic.pop(("all-gather", "f32"), 0) == 4 * (16 + 14) * size // 16 * (stage == 3)
    once, each_time = {("reduce-scatter", "f32"): size // 8}, {("reduce-scatter", "f32"): size // 2}
    assert traffic == [{("all-reduce", "f32"): size}, once, each_time, each_time][stage]
    if stage >= 2:
        assert hlo.temporaries(compiled) < 0.4 * size


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_every_micro_batch_has_its_own_keys_and_aux_is_stacked(make_key):
    zero, closed_over = Zero(3), make_key(3)

    def loss(w, batch, keys):
        draws = [jax.random.uniform(k) for k in (batch["key"], keys[1], closed_over)]
        return jnp.mean(batch["x"] * w), (jnp.stack(draws), batch["x"])

    batch = {"x": normal(0, 32, 8), "key": make_key(1)}
    grad_fn = jax.jit(zero.value_and_grad(loss, has_aux=True, microbatches=4))
    (_, (draws, rows)), _ = grad_fn(
        zero.shard(normal(1, 8)), zero.shard_batch(batch), jax.random.split(make_key(2), 3)
    )
    assert np.unique(draws).size == draws.size == 4 * 3
    np.testing.assert_array_equal(rows, [micro_batch(batch["x"], i, 4) for i in range(4)])


def test_numbers_that_only_look_like_a_key_stay_as_they_are():
    grad_fn = Zero(3).value_and_grad(lambda w, x, pair: (x * w).mean() * pair.sum(), microbatches=2)
    _, grad = grad_fn(np.ones(8, np.float32), np.ones((16, 8), np.float32), np.uint32([3, 5]))
    np.testing.assert_array_equal(grad, 1)


def test_a_micro_batch_of_padding_leaves_statistics_alone():
    zero, x, mask = Zero(3), normal(0, 16, 8), np.arange(16) % 2 == 0
    reference = nnx.BatchNorm(8, momentum=0.5, rngs=nnx.Rngs(0))
    model = zero.shard(reference)

    def loss(model, batch):
        return jnp.sum(model(batch["x"], mask=batch["mask"][:, None]) ** 2)

    zero.value_and_grad(loss, microbatches=2, weight=tokens)(model, {"x": x, "mask": mask})
    reference(x[mask])
    assert_close(nnx.state(model, nnx.BatchStat), nnx.state(reference, nnx.BatchStat))


def test_rows_outside_the_batch_draw_a_warning():
    grad_fn = Zero(2).value_and_grad(lambda w, x, mask: w.sum() / mask.sum(), microbatches=2)
    with pytest.warns(UserWarning, match=r"shape \(16,\).*put it in the batch"):
        grad_fn(np.ones(8), np.ones((16, 8)), np.ones(16))


@pytest.mark.parametrize(("name", "stage"), [("conv", 1), ("conv", 3), ("scanned", 2)])
def test_nnx_state_is_threaded(name, stage):
    zero, task = Zero(stage), models.NNX[name]
    reference, batch = nnx.jit(task.init)(), task.batch(0)
    model = zero.shard(reference)
    _, grads = nnx.jit(zero.value_and_grad(task.loss, microbatches=2))(
        model, zero.shard_batch(batch)
    )
    grad_fn = nnx.jit(nnx.grad(task.loss))
    parts = [
        grad_fn(reference, {k: micro_batch(x, i, 2) for k, x in batch.items()}) for i in range(2)
    ]
    assert_close(grads, jax.tree.map(lambda a, b: (a + b) / 2, *parts))
    state = (nnx.BatchStat, nnx.RngCount)
    assert_close(nnx.state(model, nnx.Any(*state)), nnx.state(reference, nnx.Any(*state)))


@pytest.mark.parametrize(
    ("options", "batch", "message"),
    [
        ({"microbatches": 0}, None, "microbatches must be an integer of at least 1, got 0"),
        ({"microbatches": 2.0}, None, "got 2.0"),
        ({"microbatches": 2, "weight": 3}, None, "weight must be a function of a micro-batch"),
        ({"microbatches": 2}, 1.0, r"needs a batch to divide.*fn\(params, batch, \*rest\)"),
        ({"microbatches": 3}, np.ones(16), "16 rows.*8 devices.*times 3 micro-batches.*such as 24"),
        ({"microbatches": 2}, [np.ones(16), np.ones(32)], "same number of rows"),
        ({"microbatches": 2, "weight": lambda b: b}, np.ones(16), r"one number.*shape \(8,\)"),
    ],
)
def test_bad_input(options, batch, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Zero(2).value_and_grad(lambda w, batch: w.sum(), **options)(np.ones(8), batch)
