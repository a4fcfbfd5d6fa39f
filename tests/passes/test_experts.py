"""Mixtures of experts by `ragged_dot`: one device's numbers, at the traffic of the weights."""

import backends
import experts
import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, mesh, normal, whole_bytes

import zero_jax
from zero_jax import Zero

PARAMS, X = experts.params(), normal(9, 8, 6, experts.WIDTH)
ZERO = Zero(3, mesh(data=4))


def check(zero, layer, params=PARAMS, strict=True):
    loss = experts.loss_of(layer)
    step = jax.jit(zero.value_and_grad(loss))
    args = zero.shard(params), zero.shard_batch(X)
    assert_close(step(*args), jax.jit(jax.value_and_grad(loss))(params, X), 2e-5)
    return zero_jax.report(zero, step, *args, strict=strict)


def models_sent(report, params=PARAMS):
    return sum(report.traffic.values()) / (3 / 4 * whole_bytes(params))


@pytest.mark.parametrize(
    "layer",
    [
        pytest.param(x, marks=[pytest.mark.long] * (i > 1), id=x.__name__)
        for i, x in enumerate(experts.LOCAL)
    ],
)
def test_tokens_stay_on_their_devices(layer):
    """One gather and one reduction, since the last layer stays gathered for its backward pass."""
    assert models_sent(check(ZERO, layer)) == pytest.approx(2, rel=0.01)


@pytest.mark.long
def test_the_traffic_is_the_same_for_any_number_of_tokens():
    step = jax.jit(ZERO.value_and_grad(experts.loss_of(experts.by_one_hot)))
    shapes = (jax.ShapeDtypeStruct((8, n, experts.WIDTH), jnp.float32) for n in (6, 600))
    few, many = (
        zero_jax.report(ZERO, step, ZERO.shard(PARAMS), ZERO.shard_batch(x)) for x in shapes
    )
    assert few.traffic == many.traffic


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.long] * (i > 0)) for i, x in enumerate(experts.GLOBAL)],
)
def test_what_depends_on_the_order_of_all_tokens_sees_it(name):
    fallbacks = check(ZERO, experts.GLOBAL[name], strict=False).fallbacks
    assert any("ragged_dot" in x.operation for x in fallbacks)


def scanned(stack, x):
    layer = jax.checkpoint(lambda x, p: (x + jax.jit(experts.by_one_hot)(p, x) / 4, None))
    return jax.lax.scan(layer, x, stack)[0]


@pytest.mark.long
def test_layers_under_scan_remat_and_jit():
    stack = jax.tree.map(lambda w: jnp.stack([w, -w]), PARAMS)
    assert models_sent(check(ZERO, scanned, stack), stack) == pytest.approx(3, rel=0.01)


@pytest.mark.long
@pytest.mark.parametrize(
    "zero",
    [
        Zero(0, mesh(data=4)),
        Zero(3, mesh(data=1), offload="all"),
        Zero(3, mesh(explicit=True, data=4)),
        Zero(3, mesh(data=2, seq=2), shard_axes=("data", "seq"), sequence_axes="seq"),
        Zero(3, mesh(host=2, data=2), shard_axes="data", replica_axes="host"),
        Zero(3, mesh(data=4), activation_memory=270_000),
        backends.on("tpu", ZERO),
    ],
    ids=["stage 0", "offload", "explicit", "sequence", "hybrid", "budget", "tpu"],
)
def test_other_settings(zero):
    check(zero, experts.by_one_hot)


@pytest.mark.long
def test_microbatches():
    def loss(p, x):
        return jnp.mean(experts.by_custom_sort(p, x) ** 2)

    step = jax.jit(ZERO.value_and_grad(loss, microbatches=2))
    actual = step(ZERO.shard(PARAMS), ZERO.shard_batch(X))
    assert_close(actual, jax.jit(jax.value_and_grad(loss))(PARAMS, X), 2e-5)
