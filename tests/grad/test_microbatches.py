"""Gradient accumulation gives the whole batch's numbers, at the promised cost."""

import functools

import flax.linen as nn
import hlo
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import pytest
from flax import nnx
from flax.linen import fp8_ops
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


def micro_batch(x, index, count):
    return np.split(x, count)[index]


@every_stage
@pytest.mark.parametrize("count", [2, 4])
def test_unequal_token_counts(stage, count):
    # Of 4 micro-batches, the first has 10 tokens, the second 100, and the others only padding.
    mask = np.zeros((4, 8, 16), np.float32)
    mask[0, 0, :10], mask[1].flat[:100] = 1, 1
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
@pytest.mark.long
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
    assert traffic.pop(("collective-permute", "f32")) == whole_bytes(x) // 8  # Each row, once.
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


@jax.custom_vjp
def noisy_forward(x, key):
    return x + jax.random.uniform(key)


noisy_forward.defvjp(lambda x, key: (noisy_forward(x, key), None), lambda _, g: (g, None))


def in_a_loop(key):
    def step(carry):
        return carry[0] + 1, carry[1], jax.random.uniform(carry[1])

    return jax.lax.while_loop(lambda carry: carry[0] < 1, step, (0, key, 0.0))[2]


def on_each_device(key):
    return jax.shard_map(jax.random.uniform, mesh=mesh(), in_specs=jax.P(), out_specs=jax.P())(key)


OLD_KEY = jax.random.PRNGKey(0)  # Typed after all, with `jax_enable_custom_prng`.
DRAWS = {
    "custom_vjp": (OLD_KEY, lambda key: noisy_forward(0.0, key)),
    "while_loop": (OLD_KEY, in_a_loop),
    "shard_map": (OLD_KEY, on_each_device),
    "cond": (OLD_KEY, lambda k: jax.lax.cond(True, jax.random.uniform, lambda _: 0.0, k)),
    "reshaped": (
        np.uint32([1, 2, 3, 4]),
        lambda bits: jax.random.uniform(jax.random.wrap_key_data(bits.reshape(2, 2)[1])),
    ),
    "typed rbg": (jax.random.key(0, impl="rbg"), jax.random.uniform),
    "bits of rbg": (
        np.uint32([1, 2, 3, 4]),
        lambda key: jax.random.uniform(jax.random.wrap_key_data(key, impl="rbg")),
    ),
    "closure of a jit": (None, jax.jit(lambda _: jax.random.uniform(OLD_KEY))),
    "plus a number": (
        np.uint32([1, 2]),
        lambda bits: jax.random.uniform(jax.random.wrap_key_data(bits + 1)),
    ),
    "copy of a stream": (nnx.Rngs(0), lambda rngs: jax.random.uniform(nnx.clone(rngs)())),
    "nnx Variable": (nnx.Variable(jax.random.key(0)), lambda key: jax.random.uniform(key[...])),
}


@pytest.mark.parametrize("name", DRAWS)
def test_keys_differ_wherever_they_are_used(name):
    key, draw = DRAWS[name]
    loss = lambda w, x, key: ((x * w).sum(), draw(key))  # noqa: E731
    grad_fn = Zero(3).value_and_grad(loss, has_aux=True, microbatches=4)
    (_, draws), _ = nnx.jit(grad_fn)(np.ones(8, np.float32), normal(0, 32, 8), nnx.clone(key))
    assert len(np.unique(draws)) == 4


def test_a_key_that_only_the_backward_pass_uses():
    noisy = jax.custom_vjp(lambda x, key: x)
    noisy.defvjp(lambda x, key: (x, key), lambda k, g: (g * jax.random.uniform(k, g.shape), None))
    loss = lambda w, x, key: noisy(x @ w, key).sum()  # noqa: E731
    grad_fn = Zero(3).value_and_grad(loss, microbatches=2)
    _, grad = jax.jit(grad_fn)(np.ones(16, np.float32), np.eye(16, dtype=np.float32), OLD_KEY)
    draws = [jax.random.uniform(jax.random.fold_in(OLD_KEY, i), (8,)) for i in range(2)]
    assert_close(grad, np.concatenate(draws))


def test_two_labels_are_rows_and_a_key_beside_them_is_not():
    def loss(w, batch):
        return jnp.mean(batch["x"] * w * batch["y"]), jax.random.uniform(batch["key"])

    batch = {"x": np.float32([1, 10]), "y": np.uint32([3, 5]), "key": OLD_KEY}
    grad_fn = Zero(3, mesh(data=1)).value_and_grad(loss, has_aux=True, microbatches=2)
    (_, draws), grad = jax.jit(grad_fn)(np.float32(1), batch)
    assert grad == 26.5
    assert draws[0] != draws[1]


@pytest.mark.parametrize(
    ("count", "sizes", "shard_axes"),
    [
        (3, {"data": 8}, "data"),
        (4, {"data": 8}, "data"),
        (8, {"data": 4}, "data"),
        (4, {"data": 6}, "data"),
        (6, {"a": 2, "b": 4}, ("b", "a")),
    ],
)
def test_parts_are_consecutive_rows(count, sizes, shard_axes):
    def loss(w, x):
        pairs = jnp.tanh(x @ w).reshape(-1, 2)
        return jnp.mean(jax.nn.softplus(pairs[:, 1] - pairs[:, 0])), x

    zero, w, x = Zero(3, mesh(**sizes), shard_axes=shard_axes), normal(0, 24), normal(1, 96, 24)
    grad_fn = jax.jit(zero.value_and_grad(loss, has_aux=True, microbatches=count))
    (_, rows), grad = grad_fn(zero.shard(w), zero.shard_batch(x))
    np.testing.assert_array_equal(rows, x.reshape(count, -1, 24))
    assert_close(grad, jax.grad(loss, has_aux=True)(w, x)[0])


class Fp8Twice(nn.Module):
    @nn.compact
    def __call__(self, x):
        for op in (nn.Fp8DirectDotGeneralOp, nn.Fp8DotGeneral):
            x = nn.Dense(16, dot_general_cls=op)(x)
        return x


@pytest.mark.parametrize(
    ("stage", "name", "dtype"),
    [
        (3, fp8_ops.OVERWRITE_WITH_GRADIENT, jnp.float32),
        (1, fp8_ops.OVERWRITE_WITH_GRADIENT, jnp.float32),
        (3, "scales", jnp.float32),
        (1, "scales", jnp.float32),
        (2, "scales", fp8_ops.fp32_max_grad),
    ],
)
def test_fp8_statistics_are_those_of_the_whole_batch(stage, name, dtype):
    x = normal(0, 32, 16)
    variables = Fp8Twice().init(jax.random.key(0), x)

    def loss(params, x):
        typed = jax.tree.map(lambda x: jax.lax.convert_element_type(x, dtype), params[name])
        variables = {"params": params["w"], fp8_ops.OVERWRITE_WITH_GRADIENT: typed}
        return jnp.mean(Fp8Twice().apply(variables, x) ** 2)

    params = {"w": variables["params"], name: variables[fp8_ops.OVERWRITE_WITH_GRADIENT]}
    plain, ours = jax.jit(jax.grad(loss)), jax.jit(Zero(stage).value_and_grad(loss, microbatches=4))
    for _ in range(2):  # The second step's scales come from the first one's maxima.
        expected = plain(params, x)
        assert_close(ours(params, x)[1], expected)
        params = params | {name: expected[name]}


def test_numbers_that_only_look_like_a_key_stay_as_they_are():
    grad_fn = Zero(3).value_and_grad(lambda w, x, pair: (x * w).mean() * pair.sum(), microbatches=2)
    _, grad = grad_fn(np.ones(8, np.float32), np.ones((16, 8), np.float32), np.uint32([3, 5]))
    np.testing.assert_array_equal(grad, 1)


def test_a_micro_batch_of_padding_leaves_statistics_alone():
    zero, x, mask = Zero(3), normal(0, 16, 8), np.arange(16) < 8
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
@pytest.mark.long
def test_nnx_state_is_threaded(name, stage):
    zero, task = Zero(stage), models.NNX[name]
    reference, batch = nnx.jit(task.init)(), task.batch(0)
    model = zero.shard(reference)
    _, grads = nnx.jit(zero.value_and_grad(task.loss, microbatches=2))(
        model, zero.shard_batch(batch)
    )
    grad_fn = nnx.jit(nnx.grad(task.loss))
    halves = [{k: micro_batch(x, i, 2) for k, x in batch.items()} for i in range(2)]
    share = tokens(halves[0]) / tokens(batch) if "mask" in batch else 0.5
    parts = [grad_fn(reference, half) for half in halves]
    assert_close(grads, jax.tree.map(lambda a, b: share * a + (1 - share) * b, *parts))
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
