"""Storage, compute and communication dtypes stay apart, and sums lose nothing."""

import chex
import hlo
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import STAGES, assert_close, assert_same_bits, normal, train_step

from zero_jax import Zero, master_params

BF16 = jnp.bfloat16
every_stage = pytest.mark.parametrize("stage", STAGES)

# Each gives the weight the gradient x[i] on device i.
CONSUMERS = {
    "matmul": lambda w, x: x @ w,
    "scale": lambda w, x: x * w[0],
    "bias": lambda w, x: (jnp.zeros_like(x) + w[0]) * x,
    "lookup": lambda w, x: w[jnp.zeros(x.shape[0], int) * x[:, 0].astype(int)] * x,
    "convolution": lambda w, x: jax.lax.conv(x[:, :, None], w[:, :, None], (1,), "VALID"),
}


@every_stage
@pytest.mark.parametrize("consumer", CONSUMERS)
def test_bfloat16_gradients_are_summed_in_float32(stage, consumer):
    zero = Zero(stage)
    x = np.ones((8, 8), np.float32)
    x[0, 0], x[:, 1], x[:, 2] = 256, 1e5, 1e-9
    x = x.astype(BF16)

    def loss(w, x):
        return CONSUMERS[consumer](w, x).astype(jnp.float32).sum() / 8

    _, grad = jax.jit(zero.value_and_grad(loss))(
        zero.shard(np.ones((8, 8), BF16)), zero.shard_batch(x)
    )
    mean = np.asarray(grad)[:, 0] if consumer == "matmul" else np.asarray(grad)[0]
    assert grad.dtype == jnp.float32
    assert mean[:3].tolist() == [32.875, float(x[0, 1]), float(x[0, 2])]


@every_stage
def test_tied_embedding_has_one_master_and_both_uses(stage):
    zero = Zero(stage)

    def loss(params, batch):
        table = params["embed"]
        looked_up, logits = table[batch["ids"]] * batch["big"], batch["small"] @ table.T
        return looked_up.astype(jnp.float32).sum() + logits.astype(jnp.float32).sum()

    small = np.zeros((8, 8), BF16)
    small[:3] = 1
    batch = {"ids": np.zeros(8, np.int32), "big": np.full((8, 8), 256, BF16), "small": small}
    params = zero.shard({"embed": np.ones((16, 8), BF16)})
    _, grads = jax.jit(zero.value_and_grad(loss))(params, zero.shard_batch(batch))
    # bfloat16 has no 2051.
    np.testing.assert_array_equal(np.asarray(grads["embed"])[:, 0], [8 * 256 + 3] + [3] * 15)
    state = zero.optimizer(optax.adam(1.0)).init(params)
    assert [x.shape for x in jax.tree.leaves((state.master, state.inner)) if x.ndim] == [
        (16, 8)
    ] * 3


@every_stage
@pytest.mark.parametrize(("stored", "summed"), [(BF16, jnp.float32), (jnp.float32, BF16)])
def test_storage_and_reduction_dtypes_are_independent(stage, stored, summed):
    def loss(params, x):
        return jnp.mean(jnp.tanh(x @ params["a"] + params["b"]) @ params["c"]) ** 2

    zero, x = Zero(stage, reduce_dtype=summed), normal(3, 16, 32)
    start = {"a": normal(0, 32, 16, scale=0.2), "b": normal(1, 16), "c": normal(2, 16, 8)}
    params, tx = zero.shard(start, stored), zero.optimizer(optax.sgd(0.1))
    _, grads = jax.jit(zero.value_and_grad(loss))(params, zero.shard_batch(x))
    assert {g.dtype for g in grads.values()} == {jnp.dtype(summed)}
    expected = jax.grad(loss)(jax.tree.map(lambda p: p.astype(stored).astype(p.dtype), start), x)
    # The model computes in float32, so only a bfloat16 sum rounds: by 2**-9 before and after it.
    assert_close(grads, expected, rtol=2**-8 if summed == BF16 else 1e-5)

    step = (
        jax.jit(train_step(zero.value_and_grad(loss), tx))
        .lower(params, tx.init(params), x)
        .compile()
    )
    assert hlo.temporaries(step) > 0
    chex.assert_trees_all_equal_dtypes(step(params, tx.init(params), x)[0], params)


@every_stage
def test_a_float32_table_reaches_the_model_bit_for_bit(stage):
    zero, start = Zero(stage), {"w": normal(0, 16, 16), "rotary": normal(1, 8, 16)}
    params = zero.shard(start, lambda path, _: None if path == ("rotary",) else BF16)
    seen = jax.jit(zero.apply(lambda p, x: (x * p["rotary"], x.astype(BF16) @ p["w"])))(
        params, np.ones((8, 16), np.float32)
    )
    assert_same_bits(seen[0], start["rotary"])
    assert seen[1].dtype == BF16


@every_stage
@pytest.mark.parametrize("size", [4095, 4096, 4097])
def test_a_size_threshold_never_changes_the_result(stage, size):
    # A leaf at the threshold, two that sum to it, and one far above it.
    shapes = [(64, 64), (64, 32), (32, 64), (64, 256)]
    start, x = [normal(i, *shape, scale=0.2) for i, shape in enumerate(shapes)], normal(9, 16, 64)

    def loss(params, x):
        for w in params:
            x = jnp.tanh(x @ w)
        return jnp.mean(x**2)

    zero = Zero(stage, min_size=size)
    _, grads = jax.jit(zero.value_and_grad(loss))(zero.shard(start), zero.shard_batch(x))
    assert_close(grads, jax.grad(loss)(start, x))
    assert [g.is_fully_replicated for g in grads] == [
        stage == 0 or np.prod(s) < size for s in shapes
    ]


@every_stage
def test_frozen_bfloat16_base_with_float32_adapters(stage):
    def loss(params, x):
        return jnp.mean((x @ params["base"] + x @ params["lora"]["a"] @ params["lora"]["b"]) ** 2)

    zero, x = Zero(stage), normal(3, 16, 64)
    start = {
        "base": normal(0, 64, 64).astype(BF16),
        "lora": {"a": normal(1, 64, 8), "b": normal(2, 8, 64)},
    }
    groups = {"lora": zero.optimizer(optax.adamw(0.01)), "base": optax.set_to_zero()}
    tx = optax.partition(groups, {"base": "base", "lora": "lora"})
    params = zero.shard(start)
    state, batch = tx.init(params), zero.shard_batch(x)
    step = (
        jax.jit(train_step(zero.value_and_grad(loss, wrt="lora"), tx))
        .lower(params, state, batch)
        .compile()
    )
    params, state, _ = step(params, state, batch)

    assert_same_bits(params["base"], start["base"])
    assert (64, 64) not in [x.shape for x in jax.tree.leaves(state)]
    grad_fn, adamw = (
        jax.value_and_grad(lambda lora: loss(start | {"lora": lora}, x)),
        optax.adamw(0.01),
    )
    expected, _, _ = train_step(grad_fn, adamw)(start["lora"], adamw.init(start["lora"]))
    assert_close(master_params(state, params)["lora"], expected)
    chex.assert_trees_all_equal_dtypes(params, start)
    # Only the adapters' gradients are summed, and the base travels as it is stored.
    traffic = hlo.traffic(step)
    summed = traffic.get(("all-reduce", "f32"), 0) + 8 * traffic.get(("reduce-scatter", "f32"), 0)
    assert summed == 2 * 64 * 8 * 4
    assert traffic.get(("all-gather", "u16"), 0) == (64 * 64 * 2 if stage == 3 else 0)
