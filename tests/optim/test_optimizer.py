"""`zero.optimizer`: its numbers, its layouts, and the program that it compiles to."""

import flax.serialization
import hlo
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import (
    STAGES,
    assert_close,
    assert_same_bits,
    device_bytes,
    layout,
    mesh,
    normal,
    optimize,
    train_step,
    whole_bytes,
)

import zero_jax
from zero_jax import Zero, clip_by_global_norm, master_params, metrics

BF16 = jnp.bfloat16
every_stage = pytest.mark.parametrize("stage", STAGES)


def tree(seed, dtype=BF16):
    shapes = {"kernel": (64, 32), "bias": (32,), "gain": ()}
    return {
        name: normal([seed, len(shape)], *shape).astype(dtype) for name, shape in shapes.items()
    }


def as_float(tree, dtype=np.float32):
    return jax.tree.map(lambda x: np.asarray(x).astype(dtype), tree)


def norm(tree):
    return np.sqrt(sum(np.sum(x**2) for x in jax.tree.leaves(as_float(tree, np.float64))))


def clipped_adam(clip=clip_by_global_norm):
    return optax.chain(clip(1.0), optax.adamw(optax.linear_schedule(1e-2, 1e-3, 10)))


@every_stage
@pytest.mark.parametrize("dtype", [BF16, jnp.float16, jnp.float32])
def test_matches_optax_in_float32(stage, dtype):
    zero, grads = Zero(stage), [tree(seed, dtype) for seed in (1, 2, 3)]
    params, state = optimize(zero.optimizer(clipped_adam()), zero.shard(tree(0, dtype)), grads)
    expected, expected_state = optimize(
        clipped_adam(optax.clip_by_global_norm), as_float(tree(0, dtype)), as_float(grads)
    )
    masters = master_params(state, params)
    assert_close(masters, expected, rtol=1e-6)
    assert_close(state.inner[1], expected_state[1], rtol=1e-6)
    assert_same_bits(params, as_float(masters, dtype))
    assert metrics(state).resynced == 0


@every_stage
def test_clipping_moves_the_masters_by_the_limit(stage):
    zero = Zero(stage)
    grads = as_float(jax.tree.map(lambda g: g * (10 / norm(tree(1))), as_float(tree(1))), BF16)
    tx = zero.optimizer(optax.chain(clip_by_global_norm(1.0), optax.sgd(1.0)))
    params, state = optimize(tx, zero.shard(tree(0)), [grads])
    moved = jax.tree.map(np.subtract, as_float(master_params(state, params)), as_float(tree(0)))
    assert norm(moved) == pytest.approx(1, rel=1e-5)
    assert metrics(state).grad_norm.dtype == jnp.float32
    assert float(metrics(state).grad_norm) == pytest.approx(norm(grads), rel=1e-5)


@every_stage
@pytest.mark.parametrize("offload", [None, "optimizer"])
def test_parameter_groups_share_one_norm(stage, offload):
    def grouped(clip):
        labels = {"kernel": "slow", "bias": "fast", "gain": "fast"}
        groups = optax.partition({"slow": optax.sgd(0.1), "fast": optax.sgd(1.0, 0.9)}, labels)
        return optax.chain(clip(1.0), groups)

    zero, grads = Zero(stage, offload=offload), [tree(1), tree(2)]
    params, state = optimize(
        zero.optimizer(grouped(clip_by_global_norm)), zero.shard(tree(0)), grads
    )
    expected, _ = optimize(grouped(optax.clip_by_global_norm), as_float(tree(0)), as_float(grads))
    assert_close(master_params(state, params), expected, rtol=1e-6)
    (on_every_device,) = {
        float(shard.data) for shard in metrics(state).grad_norm.addressable_shards
    }
    assert on_every_device == pytest.approx(norm(grads[1]), rel=1e-5)


@every_stage
@pytest.mark.parametrize("shape", [{"data": 4, "model": 2}, {"data": 2, "model": 4}])
def test_norm_counts_each_element_once_on_any_mesh(stage, shape):
    specs = lambda path, _: jax.P(None, "model") if path == ("kernel",) else None  # noqa: E731
    zero = Zero(stage, mesh(**shape), model_specs=specs, min_size=64)
    params, grads = zero.shard(tree(0)), zero.shard(tree(1))
    assert params["bias"].is_fully_replicated
    assert "model" in params["kernel"].sharding.spec
    for tx in (zero.optimizer(optax.sgd(1.0)), clip_by_global_norm(1.0)):
        _, state = optimize(tx, params, [grads])
        assert float(metrics(state).grad_norm) == pytest.approx(norm(grads), rel=1e-5)


@every_stage
@pytest.mark.parametrize("poison", [np.inf, np.nan, 1e20])
def test_one_bad_entry_skips_the_step_everywhere(stage, poison):
    zero, bad = Zero(stage), tree(2)
    bad["kernel"][-1, -1] = poison
    start = tree(0)
    tx = zero.optimizer(clipped_adam())
    before, after = (
        optimize(tx, zero.shard(start), grads) for grads in ([tree(1)], [tree(1), bad])
    )
    assert_same_bits(
        (after[0], after[1].master, after[1].inner), (before[0], before[1].master, before[1].inner)
    )
    assert metrics(after[1]).skipped == 1

    resumed, state = optimize(tx, zero.shard(start), [tree(1), bad, tree(3)])
    assert_same_bits(resumed, optimize(tx, zero.shard(start), [tree(1), tree(3)])[0])
    assert (metrics(state).skipped, state.inner[1][0].count) == (1, 2)


@pytest.mark.parametrize(("poison", "check"), [(np.inf, np.isposinf), (np.nan, np.isnan)])
def test_every_step_skipped_is_visible(poison, check):
    zero, start = Zero(2), tree(0)
    start["bias"][:2] = [0.0, -0.0]
    bad = jax.tree.map(lambda g: np.full_like(g, poison), start)
    params, state = optimize(zero.optimizer(clipped_adam()), zero.shard(start), [bad] * 4)
    assert metrics(state).skipped == 4
    assert check(metrics(state).grad_norm)
    assert_same_bits(params, start)


@every_stage
def test_small_steps_add_up_in_the_master(stage):
    zero, ones = Zero(stage), np.ones(8, BF16)
    params, state = optimize(zero.optimizer(optax.sgd(1e-4)), zero.shard(ones), [ones] * 100)
    np.testing.assert_allclose(master_params(state, params), 0.99, rtol=1e-5)
    assert_same_bits(params, np.full(8, 0.99, BF16))


@pytest.mark.parametrize("inject", [False, True])
def test_moments_and_hyperparameters_are_float32(inject):
    zero = Zero(3)
    adamw = optax.inject_hyperparams(optax.adamw) if inject else optax.adamw
    _, state = optimize(zero.optimizer(adamw(1e-3, b2=0.999)), zero.shard(tree(0)), [tree(1)])
    assert {x.dtype.name for x in jax.tree.leaves(state.inner)} == {"float32", "int32"}
    expected = jax.tree.map(lambda g: (1 - np.float32(0.999)) * g**2, as_float(tree(1)))
    assert_close(optax.tree.get(state.inner, "nu"), expected, rtol=2e-5)
    if inject:
        assert state.inner.hyperparams["b2"] == np.float32(0.999)


@every_stage
@pytest.mark.parametrize("explicit", [False, True])
def test_state_is_born_sharded(stage, explicit):
    zero = Zero(stage, mesh(explicit))
    params, tx = zero.shard(tree(0)), zero.optimizer(optax.adam(1e-3))
    eager = tx.init(params)
    assert layout(jax.jit(tx.init)(params)) == layout(eager)
    assert device_bytes(eager) == pytest.approx(
        6 * whole_bytes(params) / (8 if stage else 1), rel=0.03
    )
    assert hlo.temporaries(hlo.compile_lean(tx.init, params)) < device_bytes(eager)


def test_state_is_born_sharded_in_nnx_optimizer():
    zero = Zero(1)
    model = zero.shard(nnx.Linear(64, 64, rngs=nnx.Rngs(0)), BF16)
    optimizer = nnx.Optimizer(model, zero.optimizer(optax.adam(1e-3)), wrt=nnx.Param)
    assert device_bytes(optimizer) == pytest.approx(6 * whole_bytes(model) / 8, rel=0.03)
    optimizer.update(model, nnx.state(model))
    assert metrics(optimizer).grad_norm > 0
    assert master_params(optimizer, model)["kernel"].dtype == jnp.float32


def test_nnx_state_with_a_mask_of_variables():
    zero = Zero(3)
    params = zero.shard(
        nnx.state(nnx.Linear(8, 8, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0)))
    )
    decay = optax.add_decayed_weights(-1.0, mask=jax.tree.map(lambda p: p.ndim > 1, params))
    new, _ = optimize(zero.optimizer(decay), params, [optax.tree.zeros_like(params)])
    np.testing.assert_array_equal(new["kernel"][...], 0)
    np.testing.assert_array_equal(new["bias"][...], 1)


@every_stage
@pytest.mark.parametrize("explicit", [False, True])
def test_layouts_hold_and_the_step_compiles_once(stage, explicit):
    zero = Zero(stage, mesh(explicit))
    tx = zero.optimizer(optax.inject_hyperparams(optax.adam)(1e-2))
    loss = lambda p, x: jnp.mean((x @ p["kernel"] + p["bias"]) ** 2) * p["gain"]  # noqa: E731
    # On an Auto mesh the optimizer alone is enough, with JAX's own gradient.
    grad_fn = (zero if explicit else jax).value_and_grad(loss)
    step = jax.jit(train_step(grad_fn, tx), donate_argnums=(0, 1))
    params = zero.shard(tree(0))
    state = tx.init(params)
    first = layout((params, state))
    for seed in range(3):
        params, state, _ = jax.block_until_ready(
            step(params, state, zero.shard_batch(normal(seed, 16, 64)))
        )
        assert layout((params, state)) == first
    assert step._cache_size() == 1


@every_stage
def test_plain_jax_gradients_match_one_device(stage):
    zero, batch = Zero(stage), normal(1, 16, 64)
    grad_fn = jax.value_and_grad(lambda p, x: jnp.mean(jnp.tanh(x @ p["kernel"] / 8 + p["bias"])))
    start, tx = tree(0, np.float32), optax.sgd(1.0)
    expected, _, _ = train_step(grad_fn, tx)(start, tx.init(start), batch)
    params, tx = zero.shard(start), zero.optimizer(tx)
    actual, _, _ = jax.jit(train_step(grad_fn, tx))(
        params, tx.init(params), zero.shard_batch(batch)
    )
    moved = lambda end: jax.tree.map(np.subtract, start, jax.device_get(end))  # noqa: E731
    assert_close(moved(actual), moved(expected))


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize(("dtype", "wire"), [(BF16, "u16"), (jnp.float32, "f32")])
def test_compiled_update(stage, dtype, wire):
    zero = Zero(stage)
    params = zero.shard({f"w{i}": jax.ShapeDtypeStruct((64, 32), dtype) for i in range(6)})
    tx = zero.optimizer(clipped_adam())
    state = jax.jit(tx.init).eval_shape(params)

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    compiled = jax.jit(step).lower(params, zero.shard(state), Zero(3).shard(params)).compile()
    # The weights, in their own dtype, are all that is gathered.
    assert hlo.traffic(compiled) == (
        {} if stage == 3 else {("all-gather", wire): whole_bytes(params)}
    )
    # One all-reduce carries the norm, and the count of resynced masters if there are any.
    scalars = [c for c in hlo.collectives(compiled) if c.kind == "all-reduce"]
    assert [(c.dtype, c.elements) for c in scalars] == [("f32", 1)] * (2 if dtype == BF16 else 1)
    text = compiled.as_text()
    assert text.count(" all-reduce(") == 1
    assert not any(word in text for word in ("callback", "outfeed", " send(", "conditional("))


def test_works_inside_a_chain():
    zero, grads = Zero(2), [tree(1, np.float32), tree(2, np.float32)]
    tx = optax.chain(
        optax.scale(0.5), clip_by_global_norm(3.0), zero.optimizer(optax.sgd(0.1, 0.9))
    )
    params, state = optimize(tx, zero.shard(tree(0)), grads)
    assert layout(state) == layout(tx.init(params))
    reference = optax.chain(optax.scale(0.5), optax.clip_by_global_norm(3.0), optax.sgd(0.1, 0.9))
    assert_close(master_params(state, params), optimize(reference, as_float(tree(0)), grads)[0])
    assert float(metrics(state).grad_norm) == pytest.approx(norm(grads[1]) / 2, rel=1e-5)


def test_a_clip_after_another_link_measures_its_own_gradients():
    zero = Zero(3)
    tx = zero.optimizer(optax.chain(optax.scale(100.0), clip_by_global_norm(1.0)))
    params = zero.shard(tree(0, np.float32))
    updates, state = tx.update(tree(1), tx.init(params), params)
    assert norm(updates) == pytest.approx(1, rel=1e-5)
    assert float(metrics(state).grad_norm) == pytest.approx(norm(tree(1)), rel=1e-5)


def test_updates_that_another_program_changes_are_counted_and_reported():
    zero = Zero(1)
    tx, params = zero.optimizer(optax.sgd(0.1)), zero.shard(tree(0))
    state, update = tx.init(params), jax.jit(tx.update)
    for seed in range(1, 6):
        updates, state = jax.block_until_ready(update(tree(seed), state, params))
        params = optax.apply_updates(params, optax.tree.scale(0.5, updates))
    with pytest.warns(UserWarning, match=r"Move it inside: zero\.optimizer"):
        assert metrics(state).resynced > 0.8 * 64 * 32


@every_stage
def test_weights_loaded_after_init_win(stage):
    zero = Zero(stage)
    tx = zero.optimizer(optax.sgd(0.1))
    state, loaded = tx.init(zero.shard(tree(0))), zero.shard(tree(5))
    assert_same_bits(master_params(state, loaded), as_float(loaded))
    updates, state = tx.update(tree(1), state, loaded)
    expected = jax.tree.map(lambda p, g: p - 0.1 * g, as_float(loaded), as_float(tree(1)))
    assert_close(master_params(state, optax.apply_updates(loaded, updates)), expected, rtol=1e-6)
    assert metrics(state).resynced == sum(np.sum(tree(0)[k] != tree(5)[k]) for k in loaded)


def test_seeded_masters_keep_the_low_bits():
    zero, pretrained = Zero(3), tree(0, np.float32)
    params, tx = zero.shard(pretrained, BF16), zero.optimizer(optax.sgd(0.1))
    for seed in (zero_jax.seed_masters, jax.jit(zero_jax.seed_masters)):
        state = seed(tx.init(params), pretrained)
        assert layout(state) == layout(tx.init(params))
        _, state = tx.update(optax.tree.zeros_like(pretrained), state, params)
        assert_same_bits(master_params(state, params), pretrained)


def test_state_survives_flax_serialization():
    zero = Zero(3)
    tx = zero.optimizer(clipped_adam())
    params, state = optimize(tx, zero.shard(tree(0)), [tree(1)])
    stored = flax.serialization.to_bytes(zero.unshard(state))
    restored = zero.shard(flax.serialization.from_bytes(tx.init(params), stored))
    assert layout(restored) == layout(state)
    assert_same_bits(restored, state)


@pytest.mark.parametrize("wrap", [lambda tx: Zero(3).optimizer(tx), zero_jax.master_weights])
class TestBadInput:
    @pytest.fixture
    def update(self, wrap):
        tx = wrap(optax.adam(1e-3))
        state = tx.init(tree(0))
        return lambda grads, *params: tx.update(grads, state, *params)

    def test_no_params(self, update):
        with pytest.raises(
            ValueError, match=r"params=None.*tx\.update\(grads, opt_state, params\)"
        ):
            update(tree(1))

    def test_missing_gradient(self, update):
        with pytest.raises(ValueError, match="'bias' is in the params but not in the gradients"):
            update({"kernel": tree(1)["kernel"], "gain": 1.0}, tree(0))

    def test_gradient_of_another_shape(self, update):
        with pytest.raises(
            ValueError, match=r"'bias' has shape \(1,\) in the gradients, \(32,\) in"
        ):
            update(tree(1) | {"bias": np.ones(1, BF16)}, tree(0))

    @pytest.mark.parametrize(
        "change",
        [{"new": np.ones(8, BF16)}, {"bias": np.ones(8, BF16)}, {"bias": np.ones(32, np.float32)}],
    )
    def test_state_of_other_params(self, update, change):
        with pytest.raises(ValueError, match=rf"{next(iter(change))}'.*`(tx\.)?init`"):
            update(tree(1) | change, tree(0) | change)

    def test_not_a_transform(self, wrap):
        with pytest.raises(TypeError, match=r"Expected an optax transform.*optax\.adamw\(3e-4\)"):
            wrap(optax.adam)


def test_each_weight_adds_no_call_and_few_constraints_for_the_partitioner():
    zero = Zero(3)
    tx = zero.optimizer(optax.chain(clip_by_global_norm(1.0), optax.adamw(0.1)))

    def counts(weights):
        params = zero.shard([jax.ShapeDtypeStruct((64, 64), jnp.bfloat16)] * weights)
        state = zero.shard(jax.eval_shape(tx.init, params))
        text = jax.jit(tx.update).lower(params, state, params).as_text()
        return np.array([text.count("call @"), text.count("sharding_constraint")])

    # On the param, its gradient and its update, the new master and the two new moments.
    np.testing.assert_array_equal(counts(3) - counts(2), [0, 6])
