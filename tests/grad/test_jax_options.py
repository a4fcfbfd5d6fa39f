"""`argnums`, `allow_int` and `holomorphic` mean what they mean to `jax.value_and_grad`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, mesh, normal

from zero_jax import Zero, from_deepspeed

ZERO = Zero(3, mesh(data=2))
PARAMS, HEAD, X = {"w": normal(0, 16, 6, scale=0.3)}, {"w": normal(1, 6, 4)}, normal(2, 8, 16)


def loss(p, x, head, *, gain=1):
    y = jnp.tanh(x @ p["w"]) @ head["w"]
    return gain * jnp.sin(y).mean(), y


@pytest.mark.parametrize(
    ("argnums", "options"),
    [((0,), {}), (1, {}), (-1, {}), ((0, 1), {}), ((2, 0), {}), ((0, 1, 2), {"offload": "all"})],
    ids=str,
)
def test_argnums(argnums, options):
    zero = Zero(3, ZERO.mesh, **options)
    grad_fn = jax.jit(zero.value_and_grad(loss, argnums, has_aux=True))
    found = grad_fn(zero.shard(PARAMS), zero.shard_batch(X), zero.shard(HEAD), gain=2.0)
    expected = jax.value_and_grad(loss, argnums, has_aux=True)(PARAMS, X, HEAD, gain=2.0)
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    assert_close(found, expected)


def test_argnums_with_the_zero_of_a_deepspeed_config():
    zero = from_deepspeed({"train_batch_size": 8, "optimizer": {"type": "Adam"}}).zero
    found = jax.jit(zero.value_and_grad(loss, 2, has_aux=True))(zero.shard(PARAMS), X, HEAD)
    assert_close(found, jax.value_and_grad(loss, 2, has_aux=True)(PARAMS, X, HEAD))


def test_argnums_with_a_module():
    def loss(model, x):
        return jnp.sin(model(x)).mean()

    model = nnx.Sequential(nnx.Linear(16, 6, rngs=nnx.Rngs(0)), nnx.BatchNorm(6, rngs=nnx.Rngs(0)))
    sharded = ZERO.shard(model)
    found = nnx.jit(ZERO.value_and_grad(loss, (0, 1)))(sharded, ZERO.shard_batch(X))
    assert_close(found, nnx.jit(nnx.value_and_grad(loss, argnums=(0, 1)))(model, X))
    assert_close(nnx.state(sharded), nnx.state(model))


@pytest.mark.parametrize("options", [{"microbatches": 2}, {"wrt": "w"}])
def test_other_argnums_with_options_that_are_for_the_params(options):
    ZERO.value_and_grad(loss, (0,), **options)
    with pytest.raises(ValueError, match=r"argnums=\(0, 1\).*into the first argument"):
        ZERO.value_and_grad(loss, (0, 1), **options)


@pytest.mark.parametrize(("argnums", "microbatches"), [(0, 1), (0, 2), ((0, 1), 1)], ids=str)
def test_allow_int(argnums, microbatches):
    def loss(p, x):
        return jnp.sin(x @ p["w"])[:, p["order"]].mean()

    params = PARAMS | {"order": np.int32([3, 0, 0, 1])}
    grad_fn = ZERO.value_and_grad(loss, argnums, allow_int=True, microbatches=microbatches)
    found = jax.tree.leaves(jax.jit(grad_fn)(ZERO.shard(params), ZERO.shard_batch(X)))
    expected = jax.tree.leaves(jax.value_and_grad(loss, argnums, allow_int=True)(params, X))
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]
    assert found.pop(1).dtype == expected.pop(1).dtype == jax.dtypes.float0
    assert_close(found, expected)


def test_holomorphic():
    def loss(p, x):
        return jnp.sin(x @ p["w"]).mean()

    params = {"w": PARAMS["w"] * np.complex64(1 + 0.5j)}
    grad_fn = jax.jit(ZERO.value_and_grad(loss, holomorphic=True))
    found = grad_fn(ZERO.shard(params), ZERO.shard_batch(X))
    expected = jax.value_and_grad(loss, holomorphic=True)(params, X)
    for part in (np.real, np.imag):
        assert_close(jax.tree.map(part, found), jax.tree.map(part, expected))
