"""The optimizer's parts as optax links of their own, with no mesh."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_close, assert_same_bits, normal, optimize

from zero_jax import (
    clip_by_global_norm,
    master_params,
    master_weights,
    metrics,
    seed_masters,
    skip_nonfinite,
)


@pytest.fixture(autouse=True)
def strict_promotion():
    """Any cast between bfloat16 and float32 must be one that the library wrote."""
    with jax.numpy_dtype_promotion("strict"):
        yield


def apply(params, updates):
    with jax.numpy_dtype_promotion("standard"):
        return optax.apply_updates(params, updates)


@pytest.mark.parametrize("size", [0.0, 0.01, 100.0])
def test_clip_matches_optax(size):
    grads = {"a": normal(0, 5, 3) * size, "b": normal(1, 7) * size}
    tx = clip_by_global_norm(2.0)
    clipped, _ = tx.update(grads, tx.init(grads))
    chex.assert_trees_all_close(
        clipped, optax.clip_by_global_norm(2.0).update(grads, ())[0], rtol=1e-6
    )


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_clip_sums_in_float32_and_keeps_dtypes(dtype):
    grads = {"big": jnp.full(10_000, 300, dtype), "count": jnp.arange(3)}
    tx = clip_by_global_norm(100.0)
    clipped, state = tx.update(grads, tx.init(grads))
    assert float(metrics(state).grad_norm) == pytest.approx(30_000, rel=1e-6)
    assert_same_bits(clipped, {"big": jnp.ones(10_000, dtype), "count": jnp.arange(3)})


def test_clip_limit_can_be_injected():
    tx = optax.inject_hyperparams(clip_by_global_norm)(max_norm=2.5)
    np.testing.assert_allclose(optimize(tx, jnp.zeros(2), [jnp.array([3.0, 4.0])])[0], [1.5, 2])


@pytest.mark.parametrize("limit", [0, -1.0, float("nan"), None, "1"])
def test_bad_clip_limit(limit):
    with pytest.raises(ValueError, match=r"max_norm must be a positive number.*leave it out"):
        clip_by_global_norm(limit)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_params_are_always_their_rounded_masters(dtype):
    # Magnitudes reach float16's subnormals, and some steps cancel their weight almost exactly.
    rng = np.random.default_rng(0)
    start = (normal(0, 20_000) * 10 ** rng.uniform(-8, 2, 20_000)).astype(dtype)
    grads = start.astype(np.float32) * (
        1 - np.float32(10) ** rng.uniform(-8, 1, 20_000).astype(np.float32)
    )
    tx = master_weights(optax.sgd(1.0))
    params, state = jnp.asarray(start), tx.init(start)
    for _ in range(2):
        updates, state = jax.jit(tx.update)(grads, state, params)
        params = apply(params, updates)
        np.testing.assert_array_equal(params, state.master.astype(dtype))
        assert metrics(state).resynced == 0
    expected = start.astype(np.float64) - 2 * grads.astype(np.float64)
    assert np.all(
        np.abs(np.asarray(state.master) - expected)
        <= 1e-6 * np.abs(start.astype(np.float64)) + 1e-6 * np.abs(grads)
    )


def test_only_low_precision_weights_have_masters_and_integers_are_frozen():
    params = {"low": jnp.ones(4, jnp.bfloat16), "full": jnp.ones(4), "ids": jnp.arange(4)}
    grads = jax.grad(lambda p: p["low"].sum().astype(float) + p["full"].sum(), allow_int=True)(
        params
    )
    tx = skip_nonfinite(master_weights(optax.sgd(0.5, momentum=0.9)))
    updates, state = tx.update(grads, tx.init(params), params)
    assert len(jax.tree.leaves(state.inner.master)) == 1
    assert len(jax.tree.leaves(state.inner.inner[0].trace)) == 2
    new = apply(params, updates)
    chex.assert_trees_all_equal_dtypes(new, params)
    assert_close(new, {"low": np.full(4, 0.5), "full": np.full(4, 0.5), "ids": np.arange(4)})


def test_parts_work_in_nnx_optimizer():
    model = nnx.Linear(4, 4, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    model.bias = nnx.Param(jnp.zeros(4))
    tx = skip_nonfinite(master_weights(optax.chain(clip_by_global_norm(1.0), optax.sgd(1.0))))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    with jax.numpy_dtype_promotion("standard"):
        optimizer.update(model, optax.tree.ones_like(nnx.state(model)))
    assert float(metrics(optimizer.opt_state).grad_norm) == pytest.approx(20**0.5)
    np.testing.assert_allclose(model.bias[...], -(20**-0.5), rtol=1e-6)


def test_metrics_under_jit_and_before_the_first_step():
    state = skip_nonfinite(optax.sgd(1.0)).init(jnp.ones(2))
    assert tuple(jax.jit(metrics)(state)) == (0, 0, 1, 0, False)


def test_readers_refuse_what_they_cannot_read():
    params = {"w": jnp.ones(2, jnp.bfloat16)}
    with pytest.raises(ValueError, match=r"holds no state of zero\.optimizer"):
        metrics(optax.adam(1.0).init(params))
    with pytest.raises(ValueError, match="holds 2 optimizers"):
        metrics(optax.chain(*[skip_nonfinite(optax.identity())] * 2).init(params))
    state = master_weights(optax.sgd(1.0)).init(params)
    with pytest.raises(ValueError, match="for 'w', but `params` has no such leaf"):
        master_params(state, {"model": params})
    assert master_params(state, {"params": params})["params"]["w"].dtype == jnp.float32
    with pytest.raises(ValueError, match=r"for 'w', but `weights` has shape \(3,\)"):
        seed_masters(state, {"w": jnp.ones(3)})
    with pytest.raises(ValueError, match=r"for 'w', but `weights` has shape \(1,\)"):
        seed_masters(state, {"w": jnp.ones(1)})


def test_a_wrapper_may_branch_on_the_state_of_a_clip():
    clip = clip_by_global_norm(1.0)

    def update(grads, state, params=None):
        count, inner = state
        grads, inner = jax.lax.cond(count > 0, clip.update, lambda *same: same, grads, inner)
        return grads, (count + 1, inner)

    tx = skip_nonfinite(optax.GradientTransformation(lambda p: (0, clip.init(p)), update))
    params, state = optimize(tx, jnp.zeros(2), [jnp.array([3.0, 4.0])] * 2)
    np.testing.assert_allclose(params, [3.6, 4.8], rtol=1e-6)
    assert state.inner[1].grad_norm == 5
