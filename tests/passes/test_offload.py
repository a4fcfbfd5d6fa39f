"""State in pinned host memory gives the same numbers. Run on simulated devices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, assert_same_bits, layout, mesh, normal, train_step

import zero_jax
from zero_jax import Zero, master_params, metrics

# The first two are large enough to be streamed in slices.
PARAMS = {
    "stack": normal(0, 4, 256, 256, scale=0.05),
    "table": normal(1, 1024, 256),
    "odd": normal(2, 17, 13),
    "bias": normal(3, 256),
    "gain": np.float32(2),
}
OPTIMIZERS = {"adamw": optax.adamw(0.01), "sgd": optax.sgd(0.1, 0.9), "lamb": optax.lamb(0.01)}


def loss(p, batch):
    x = p["table"][batch["ids"]] * batch["scale"] + p["bias"]
    x, _ = jax.lax.scan(jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None)), x, p["stack"])
    return jnp.mean(jnp.sin(x[:, :17] @ p["odd"])) * p["gain"]


def train(zero, name, microbatches):
    """Takes a step, skips one, and takes another."""
    tx = zero.optimizer(optax.chain(zero_jax.clip_by_global_norm(0.1), OPTIMIZERS[name]))
    params = zero.shard(PARAMS, jnp.bfloat16)
    state = jax.block_until_ready(zero_jax.seed_masters(tx.init(params), PARAMS))
    grad_fn = zero.value_and_grad(loss, microbatches=microbatches)
    step, first, norms = (
        jax.jit(train_step(grad_fn, tx), donate_argnums=(0, 1)),
        layout((params, state)),
        [],
    )
    for scale in (1, np.nan, 2):
        batch = zero.shard_batch({"ids": np.arange(32) * 31, "scale": np.float32(scale)})
        params, state, _ = jax.block_until_ready(step(params, state, batch))
        norms.append(metrics(state).grad_norm)
    assert layout((params, state)) == first
    assert step._cache_size() == 1
    assert metrics(state).skipped == 1
    return params, state, norms[::2]


def memory_kinds(tree):
    return {x.sharding.memory_kind for x in jax.tree.leaves(tree) if x.ndim}


@pytest.mark.parametrize(
    ("stage", "offload", "name", "microbatches", "explicit"),
    [
        (0, "optimizer", "sgd", 1, False),
        (1, "optimizer", "adamw", 2, False),
        (2, "optimizer", "lamb", 1, True),
        (3, "optimizer", "adamw", 4, False),
        (3, "all", "sgd", 2, False),
        (3, "all", "adamw", 1, True),
    ],
)
@pytest.mark.long
def test_same_numbers_clipping_and_skipping(stage, offload, name, microbatches, explicit):
    options = {"stage": stage, "mesh": mesh(explicit), "pad": stage == 3}
    zero, plain = Zero(offload=offload, **options), Zero(**options)
    params, state, norms = train(zero, name, microbatches)
    assert memory_kinds((state.master, state.inner)) == {"pinned_host"}
    assert memory_kinds(params) == {"pinned_host" if offload == "all" else "device"}

    expected_params, expected_state, expected_norms = train(plain, name, microbatches)
    assert min(norms) > 0.1
    assert_close(norms, expected_norms)
    assert_close(
        zero.unshard(master_params(state, params)),
        plain.unshard(master_params(expected_state, expected_params)),
    )
    assert_close(zero.unshard(state).inner, plain.unshard(expected_state).inner)


def test_params_are_born_on_the_host_and_state_returns_there():
    zero = Zero(3, offload="all")
    params = zero.init(lambda: {"w": jnp.ones((16, 8))}, dtype=jnp.bfloat16)
    state = zero.optimizer(optax.adam(0.1)).init(params)
    assert memory_kinds(params) == {"pinned_host"}
    abstract = zero.shard(jax.eval_shape(lambda: jnp.ones((16, 8))), jnp.bfloat16)
    assert (abstract.sharding, jax.typeof(abstract)) == (
        params["w"].sharding,
        jax.typeof(params["w"]),
    )
    restored = zero.shard(zero.unshard((params, state)))
    assert layout(restored) == layout((params, state))
    assert_same_bits(restored, (params, state))
    grads = jax.jit(jax.grad(zero.apply(lambda p, x: (x @ p["w"]).sum())))(
        params, jnp.ones((8, 16))
    )
    np.testing.assert_array_equal(grads["w"], 8)


def test_streamed_masters_notice_loaded_weights():
    zero = Zero(2, offload="optimizer")
    tx = zero.optimizer(optax.sgd(0.1))
    state, loaded = (
        tx.init(zero.shard(PARAMS["stack"], jnp.bfloat16)),
        zero.shard(np.full((4, 256, 256), 9, jnp.bfloat16)),
    )
    compiled = jax.jit(tx.update).lower(loaded, state, loaded).compile()
    assert " while(" in compiled.as_text()
    _, state = compiled(loaded, state, loaded)
    assert metrics(state).resynced == loaded.size
    np.testing.assert_allclose(state.master, 8.1, rtol=1e-6)


def test_an_offloaded_base_can_be_frozen_and_its_state_placed_again():
    zero = Zero(3, offload="all")
    params = zero.shard({"base": np.ones((16, 8), jnp.bfloat16), "bias": np.zeros(8, np.float32)})
    groups = {"base": optax.identity(), "bias": zero.optimizer(optax.sgd(1.0, 0.9))}
    tx = optax.partition(groups, {name: name for name in groups})
    params, state = zero.shard((params, tx.init(params)))
    grad_fn = zero.value_and_grad(lambda p, x: (x @ p["base"] + p["bias"]).sum(), wrt="bias")
    new, _, _ = jax.jit(train_step(grad_fn, tx))(params, state, np.ones((8, 16), np.float32))
    assert layout(new) == layout(params)
    assert_same_bits(
        new, {"base": np.ones((16, 8), jnp.bfloat16), "bias": np.full(8, -8, np.float32)}
    )
