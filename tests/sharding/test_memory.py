"""What is stored and what is sent, from real buffers and from compiled programs."""

import dataclasses

import hlo
import jax
import jax.numpy as jnp
import models
import optax
import pytest
from helpers import STAGES, device_bytes, train_step, whole_bytes
from jax import lax

from zero_jax import Zero

BF16, F32 = jnp.bfloat16, jnp.float32
WIDTH = 256


def transformer(zero, stored=None, **options):
    """Returns a loss, and abstract params and a batch for it."""
    task = models.linen_text(models.Transformer(dropout=0.0, **options))
    params = zero.shard(jax.eval_shape(task.init)["params"], stored)
    return (
        lambda p, b: task.loss(p, b, {}, jax.random.key(0))[0],
        params,
        zero.shard_batch(task.batch(0, 8)),
    )


def zeros(abstract):
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), abstract)


def count(params):
    return sum(x.size for x in jax.tree.leaves(params))


@pytest.mark.parametrize("stage", STAGES)
def test_model_state_is_what_the_paper_says(stage):
    zero = Zero(stage, reduce_dtype=BF16)
    loss, params, batch = transformer(zero, BF16, width=64, scan=True, dtype=BF16)
    params = zeros(params)
    state = zero.optimizer(optax.adam(1e-3)).init(params)
    _, grads = jax.jit(zero.value_and_grad(loss))(params, batch)
    per_param = [16, 4 + 12 / 8, 2 + 14 / 8, 16 / 8][stage]
    assert whole_bytes((params, grads, state)) >= 16 * count(params)
    assert device_bytes((params, grads, state)) <= 1.03 * per_param * count(params)


@pytest.mark.parametrize("options", [{}, {"scan": True}, {"scan": True, "remat": True}], ids=str)
@pytest.mark.long
def test_32_transformer_layers_need_little_beyond_their_shards(options):
    zero = Zero(3)
    loss, params, batch = transformer(zero, layers=32, width=WIDTH, **options)
    compiled = hlo.compile_lean(zero.value_and_grad(loss), params, batch)
    assert hlo.temporaries(compiled) < whole_bytes(params) / 4


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("summed", [F32, BF16])
@pytest.mark.long
def test_traffic_of_a_bfloat16_step(stage, summed):
    zero = Zero(stage, reduce_dtype=summed)
    loss, params, batch = transformer(zero, BF16, scan=True, remat=True, dtype=BF16)
    tx = zero.optimizer(optax.adam(1e-3))
    state = zero.shard(jax.eval_shape(tx.init, params))
    compiled = (
        jax.jit(train_step(zero.value_and_grad(loss), tx)).lower(params, state, batch).compile()
    )
    traffic = hlo.traffic(compiled)

    # The tied embedding is used twice. On the CPU, two-byte floats travel as u16.
    n, used = count(params), count(params) + models.VOCAB * models.WIDTH
    gathered = traffic.pop(("all-gather", "u16"), 0)
    if stage == 3:
        matrices = sum(x.size for x in jax.tree.leaves(params) if x.ndim > 2)
        assert 2 * (used + matrices) < gathered <= 2 * 2 * used
    else:
        assert gathered == (2 * n if stage else 0)
    if stage == 0:
        assert set(traffic) == {("all-reduce", "f32")}
        assert 4 * n <= traffic["all-reduce", "f32"] <= 4 * used
    elif summed == F32:
        assert traffic == {("reduce-scatter", "f32"): 4 * used // 8}
    else:
        assert traffic == {("all-to-all", "u16"): 2 * used}


@pytest.mark.parametrize("options", [{"layers": 1}, {"scan": True, "remat": True}], ids=str)
def test_a_models_own_cast_runs_before_the_gather(options):
    zero = Zero(3)
    loss, params, batch = transformer(zero, dtype=BF16, **options)
    traffic = hlo.traffic(jax.jit(zero.value_and_grad(loss)).lower(params, batch).compile())
    # Flax may keep only LayerNorm's weights in float32.
    norms = sum(x.size for path, x in jax.tree.leaves_with_path(params) if "LayerNorm" in str(path))
    assert traffic.get(("all-gather", "f32"), 0) <= 2 * 4 * norms
    assert traffic["all-gather", "u16"] > 2 * (count(params) - norms)


def test_a_recurrent_cell_is_gathered_once_for_all_time_steps():
    zero, task = Zero(3), models.linen_text(models.Recurrent(dtype=BF16))
    params = zero.shard(jax.eval_shape(task.init)["params"])
    grad_fn = zero.value_and_grad(task.loss, has_aux=True)
    compiled = (
        jax.jit(grad_fn)
        .lower(params, zero.shard_batch(task.batch(0)), {}, jax.random.key(0))
        .compile()
    )
    traffic = hlo.traffic(compiled)
    assert set(traffic) == {("all-gather", "u16"), ("reduce-scatter", "f32")}
    assert traffic["all-gather", "u16"] <= 2 * 2 * count(params)
    assert traffic["reduce-scatter", "f32"] == 4 * count(params) // 8


def test_a_conv_net_moves_no_activations():
    zero, task = Zero(3), models.LINEN["conv"]
    stats = zero.shard(jax.eval_shape(task.init))
    params, grad_fn = stats.pop("params"), zero.value_and_grad(task.loss, has_aux=True)
    traffic = hlo.traffic(
        jax.jit(grad_fn).lower(params, zero.shard_batch(task.batch(0)), stats, None).compile()
    )
    assert traffic.pop(("all-gather", "f32")) <= 2 * whole_bytes(params)
    assert traffic.pop(("reduce-scatter", "f32")) == whole_bytes(params) // 8
    # What remains is a few sums for each of the 8 channels of the 2 BatchNorms.
    assert list(traffic) == [("all-reduce", "f32")]
    assert traffic["all-reduce", "f32"] <= 2 * 8 * 4 * 6


def dense(x, w):
    return jnp.tanh(x @ w)


def looped(layer):
    def forward(weights, x):
        for w in weights:
            x = layer(x, w)
        return x

    return forward


def scanned(layer):
    return lambda stack, x: lax.scan(lambda x, w: (layer(x, w), None), x, stack)[0]


@jax.custom_vjp
def custom_matmul(x, w):
    return x @ w


custom_matmul.defvjp(lambda x, w: (x @ w, (x, w)), lambda xw, g: (g @ xw[1].T, xw[0].T @ g))


def recurrent(x, w):
    return lax.scan(lambda h, _: (dense(h, w), None), x, length=3)[0]


def experts(x, w):
    gates = jax.nn.softmax(x[:, :4])
    hidden = jnp.einsum(
        "ebd,edf->ebf", gates.T[:, :, None] * x[:, : WIDTH // 4], w.reshape(4, -1, WIDTH)
    )
    return jnp.tanh(hidden.sum(0))


def with_l2(weights, x):
    return looped(dense)(weights, x) + sum(jnp.sum(w**2) for w in weights)


def decode(weights, x):
    step = lambda state: (state[0] + 1, looped(dense)(weights, state[1]))  # noqa: E731
    return lax.while_loop(lambda state: (state[0] < 9) & (state[1].sum() < 1e9), step, (0, x))[1]


def remat(policy):
    return jax.checkpoint(dense, policy=getattr(jax.checkpoint_policies, policy))


# For each pattern: the forward pass, whether it takes one stack, and the gathers of each weight.
PATTERNS = {
    "loop": (looped(dense), False, 2),
    "jit": (looped(jax.jit(dense)), False, 2),
    "remat": (looped(jax.checkpoint(dense)), False, 2),
    "remat of everything": (jax.checkpoint(looped(dense)), False, 3),
    "remat that saves everything": (looped(remat("everything_saveable")), False, 2),
    "scan": (scanned(dense), True, 2),
    "scan of remat": (scanned(jax.checkpoint(dense)), True, 2),
    "scan of remat that saves dots": (scanned(remat("dots_saveable")), True, 2),
    "remat of scan": (jax.checkpoint(scanned(dense)), True, 3),
    "fori_loop": (lambda s, x: lax.fori_loop(0, len(s), lambda i, x: dense(x, s[i]), x), True, 2),
    "weight norm": (looped(lambda x, w: dense(x, w / jnp.linalg.norm(w, axis=0))), False, 2),
    "l2 term": (with_l2, False, 2),
    "cond": (looped(lambda x, w: lax.cond(x.sum() > 0, dense, lambda x, _: x, x, w)), False, 2),
    "custom_vjp": (looped(lambda x, w: jnp.tanh(custom_matmul(x, w))), False, 2),
    "recurrent layers": (scanned(recurrent), True, 2),
    "whole model in a scan": (
        lambda ws, x: scanned(lambda x, _: looped(dense)(ws, x))(jnp.ones(2), x),
        False,
        4,
    ),
    "experts": (looped(experts), False, 2),
    "decoding": (decode, False, 1),
}


def compile_pattern(forward, stacked, layers, differentiate=None, dtype=F32):
    zero = Zero(3)
    matrix = jax.ShapeDtypeStruct((WIDTH, WIDTH), dtype)
    weights = zero.shard(
        matrix.update(shape=(layers, *matrix.shape)) if stacked else [matrix] * layers
    )
    x = zero.shard_batch(jax.ShapeDtypeStruct((8, WIDTH), dtype))
    loss = lambda weights, x: forward(weights, x).sum()  # noqa: E731
    if forward is decode:  # With room, it would gather once.
        zero = dataclasses.replace(zero, activation_memory=None)
    transform = differentiate or (Zero.apply if forward is decode else Zero.value_and_grad)
    return hlo.compile_lean(transform(zero, loss), weights, x), whole_bytes(weights)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.long
def test_patterns_gather_at_use(pattern):
    forward, stacked, gathers = PATTERNS[pattern]
    compiled, size = compile_pattern(forward, stacked, 32)
    assert hlo.temporaries(compiled) < size / 4
    # A loop may spare two: its first layer's input needs no gradient, and its last is still whole.
    assert 32 * gathers - hlo.traffic(compiled)["all-gather", "f32"] / (size / 32) in (0, 1, 2)


def test_stacking_before_a_scan_costs_only_copies_of_the_shards():
    compiled, size = compile_pattern(lambda ws, x: scanned(dense)(jnp.stack(ws), x), False, 32)
    stacked_shards_and_gradients = 2 * size / 8
    assert hlo.temporaries(compiled) < stacked_shards_and_gradients + 2 * size / 32


@pytest.mark.parametrize("pattern", ["loop", "scan"])
def test_gathered_weights_do_not_grow_with_depth(pattern):
    shallow, deep = (
        hlo.temporaries(compile_pattern(*PATTERNS[pattern][:2], n)[0]) for n in (4, 16)
    )
    assert deep - shallow < WIDTH * WIDTH * 4


@pytest.mark.parametrize("pattern", ["loop", "scan"])
def test_bfloat16_weights_stay_under_a_quarter_too(pattern):
    if pattern == "scan" and jax.__version_info__ < (0, 11):
        pytest.skip("before jax 0.11, the CPU slices bfloat16 from a float32 copy of the shards")
    compiled, size = compile_pattern(*PATTERNS[pattern][:2], 32, dtype=BF16)
    assert hlo.temporaries(compiled) < size / 4


@pytest.mark.parametrize("pattern", ["loop", "scan"])
def test_jax_grad_of_apply_gathers_at_use(pattern):
    compiled, size = compile_pattern(
        *PATTERNS[pattern][:2], 32, lambda zero, f: jax.grad(zero.apply(f))
    )
    assert hlo.temporaries(compiled) < size / 4
    assert hlo.traffic(compiled)["reduce-scatter", "f32"] == size // 8


def test_the_measure_sees_weights_that_are_kept():
    def plain(zero, loss):
        whole = jax.NamedSharding(zero.mesh, jax.P())
        return jax.grad(lambda ws, x: loss(lax.with_sharding_constraint(ws, whole), x))

    compiled, size = compile_pattern(looped(dense), False, 32, plain)
    assert hlo.temporaries(compiled) > size * 0.9
