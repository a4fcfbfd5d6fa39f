"""Whatever is done to meet a budget, the numbers are those of one device."""

import random

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import on
from budgets import LEAST, fitted, summary_of, trace, with_share
from flax import nnx
from helpers import assert_close, mesh, normal
from long_models import ATTENTIONS, LOSSES, Model, problem

from zero_jax import Zero

long = pytest.mark.long


def case(*args, marks=(), **options):
    model = Model(*args, **options)
    return pytest.param(model, id=f"{model.attention}, {model.loss}", marks=marks)


@pytest.mark.parametrize(
    "model",
    [
        case("grouped_in_a_window", "shifted_after_the_head"),
        case("by_einsum", "integer_labels", scan=False, marks=long),
        case("capped_with_dropout", "one_hot_sum", remat=True, marks=long),
        case("of_flax", "flat_and_indexed", marks=long),
        case("with_heads_merged", "integer_labels", marks=long),
    ],
)
def test_each_spelling_is_tiled_with_the_same_dropout(model):
    loss, params, batch = problem(model, length=97)  # A prime, so that no tile divides it.
    zero = Zero(3, mesh(data=4), activation_memory=LEAST)
    result, summary = fitted(zero, loss, params, batch)
    assert_close(result, jax.jit(jax.value_and_grad(loss))(params, batch))
    tiled = " ".join(x.type for x in summary.tiled)
    assert tiled.count("97") >= 2 and "200]" in tiled
    assert summary.estimate < summary.as_written / 3


@long
def test_random_budgets_and_options_match_one_device(slow_draw):
    rng = random.Random(slow_draw)
    model = Model(
        rng.choice(list(ATTENTIONS)),
        rng.choice(list(LOSSES)),
        layers=1 + (scan := rng.random() < 0.7),
        scan=scan,
        remat=rng.choice([False, False, True]),
    )
    stage, devices = rng.choice([0, 1, 2, 3, 3]), rng.randint(1, 4)
    loss, params, batch = problem(
        model, devices * rng.randint(1, 2), rng.randint(40, 100), slow_draw
    )
    offload = rng.choice([None, None, "all"]) if stage == 3 else None
    zero = Zero(stage, mesh(rng.random() < 0.3, data=devices), offload=offload)
    zero = with_share(
        on(("cpu", "gpu", "tpu")[slow_draw % 3], zero), rng.uniform(0, 1) ** 2, loss, params, batch
    )
    with jax.enable_checks():
        result, summary = fitted(zero, loss, params, batch)
    assert summary.estimate < summary.as_written
    assert_close(result, jax.jit(jax.value_and_grad(loss))(params, batch))


def mlp(params, x):
    for up, down in params:
        x += jnp.tanh(x @ up) @ down
    return jnp.mean(jnp.sin(x))


PARAMS = [(normal(i, 8, 64, scale=0.3), normal(9 + i, 64, 8, scale=0.3)) for i in range(3)]
DEEP = [(up / 2, down / 2) for up, down in 3 * PARAMS]
X = normal(0, 8, 50, 8)


@pytest.mark.parametrize(
    ("scan", "offload"),
    [
        (True, None),
        (True, "all"),
        pytest.param(False, None, marks=long),
        pytest.param(False, "all", marks=long),
    ],
)
def test_offloaded_activations(scan, offload):
    def scanned(stacks, x):
        x, _ = jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w[0]) @ w[1], None), x, stacks)
        return jnp.mean(jnp.sin(x))

    loss, params = (scanned, jax.tree.map(lambda *x: np.stack(x), *DEEP)) if scan else (mlp, DEEP)
    zero = on("gpu", Zero(3, mesh(data=2), offload=offload, activation_memory=LEAST))
    result, summary = fitted(zero, loss, params, X)
    assert [x.type for x in summary.offloaded] == ["float32[8, 50, 8]"]
    assert_close(result, jax.value_and_grad(loss)(params, X))


def test_tiles_and_offload_are_lowered_for_tpus():
    zero = on("tpu", Zero(3, mesh(data=2), activation_memory=LEAST))
    traced, _ = trace(zero, mlp, DEEP, X)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert summary_of(traced).tiled and "pinned_host" in text


@pytest.mark.parametrize("stage", [pytest.param(1, marks=long), 3])
def test_micro_batches_are_fitted(stage):
    zero = Zero(stage, mesh(data=2), activation_memory=LEAST)
    result, summary = fitted(zero, mlp, PARAMS, X, microbatches=2)
    assert {x.type for x in summary.tiled} == {"float32[4, 50, 64]"}
    assert_close(result, jax.value_and_grad(mlp)(PARAMS, X))


def test_apply_is_fitted_again_for_a_callers_gradient():
    zero = with_share(Zero(3, mesh(data=2)), 0.6, mlp, PARAMS, X)
    args = zero.shard(PARAMS), zero.shard_batch(X)
    forward = summary_of(jax.jit(zero.apply(mlp)).trace(*args))
    assert forward.as_written <= forward.budget
    traced = jax.jit(jax.grad(zero.apply(mlp), (0, 1))).trace(*args)
    assert summary_of(traced).estimate <= forward.budget < summary_of(traced).as_written
    assert_close(traced.lower().compile()(*args), jax.grad(mlp, (0, 1))(PARAMS, X))


@pytest.mark.long
def test_a_program_with_explicit_types():
    def loss(params, x):
        x = jax.sharding.reshard(x, jax.P("data")).reshape(-1, 8)
        return mlp(params, x)

    zero = Zero(3, mesh(True, data=2), activation_memory=LEAST)
    result, summary = fitted(zero, loss, PARAMS, X)
    assert summary.tiled
    assert_close(result, jax.value_and_grad(mlp)(PARAMS, X))


class Normalized(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.BatchNorm(1, momentum=0.9, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(*sizes, rngs=rngs) for sizes in [(1, 64), (64, 1)] * 3])
        self.dropout = nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, x):
        x = self.norm(x)
        for layer in self.layers:
            x = self.dropout(jnp.tanh(layer(x)))
        return jnp.mean(x**2), x


@pytest.mark.long
def test_statistics_and_random_streams_advance_once():
    x = np.arange(8, dtype=np.float32)[:, None]
    zero, plain = Zero(3, mesh(data=2), activation_memory=LEAST), Normalized(nnx.Rngs(0))
    model = zero.shard(Normalized(nnx.Rngs(0)))
    step = nnx.jit(zero.value_and_grad(Normalized.__call__, has_aux=True))
    assert summary_of(step.trace(model, zero.shard_batch(x))).extra_flops > 0
    result = step(model, zero.shard_batch(x))
    assert_close(result, nnx.value_and_grad(Normalized.__call__, has_aux=True)(plain, x))
    np.testing.assert_allclose(model.norm.mean[...], 0.35, rtol=1e-6)
    assert model.dropout.rngs.count[...] == plain.dropout.rngs.count[...] == 6


def test_tiles_with_no_label_that_counts():
    labels = np.int32([[0, -1, -1, -1, 1, 2, 3, -1, -1, -1, -1, -1]])

    def loss(params, labels):
        logits = params["hidden"][jnp.arange(12)[None] + 0 * labels] @ params["head"]
        losses = -jnp.sum(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, 40), -1)
        return losses.sum() / jnp.sum(labels >= 0)

    params = {"hidden": np.zeros((12, 4), np.float32), "head": np.eye(4, 40, dtype=np.float32)}
    zero = Zero(3, mesh(data=1), activation_memory=LEAST)
    (value, grads), summary = fitted(zero, loss, params, labels)
    assert summary.tiled
    np.testing.assert_allclose(value, np.log(40), rtol=1e-6)
    expected = (labels[0, :, None] >= 0) * (1 / 40 - (labels[0, :, None] == np.arange(4))) / 4
    np.testing.assert_allclose(grads["hidden"], expected, atol=1e-7)


def test_gradients_add_up_over_tiles_in_float32():
    """In bfloat16, a sum stops growing at 256 of its terms."""

    def loss(keys, queries):
        keys = (keys * queries[:, :1].sum()).astype(jnp.bfloat16)  # An activation, and no weight.
        return jnp.tanh(queries.astype(jnp.bfloat16) @ keys).sum(dtype=jnp.float32)

    keys, queries = np.zeros((2, 600), np.float32), np.ones((1024, 2), np.float32)
    zero = Zero(0, mesh(data=1), activation_memory=LEAST)
    (_, grads), summary = fitted(zero, loss, keys, queries)
    assert summary.tiled
    np.testing.assert_array_equal(grads, 1024 * 1024)


@long
def test_flaxs_attention_layers():
    class Linen(nn.Module):
        @nn.compact
        def __call__(self, x):
            attention = nn.MultiHeadDotProductAttention(
                2, dropout_rate=0.2, broadcast_dropout=False
            )
            return jnp.sin(
                attention(x, mask=nn.make_causal_mask(x[..., 0]), deterministic=False)
            ).mean()

    def linen_loss(params, x):
        return Linen().apply(params, x, rngs=jax.random.key(2))

    def nnx_loss(layer, x):
        return jnp.sin(layer(x, mask=nnx.make_causal_mask(x[..., 0]))).mean()

    zero = Zero(3, mesh(data=2), activation_memory=LEAST)
    layer = nnx.MultiHeadAttention(2, 8, decode=False, keep_rngs=False, rngs=nnx.Rngs(0))
    for loss, params, plain in [
        (linen_loss, jax.jit(Linen().init)(jax.random.key(0), X), jax.value_and_grad),
        (nnx_loss, layer, nnx.value_and_grad),
    ]:
        result, summary = fitted(zero, loss, params, X)
        assert [x.type.count("50") for x in summary.tiled] == [2]
        assert_close(result, jax.jit(plain(loss))(params, X))
