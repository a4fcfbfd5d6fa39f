"""What `merge_shard_maps` takes into a `shard_map`, and that the rest stays right."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, mesh, normal
from jax import lax
from jax.extend.core import check_jaxpr, jaxpr_as_fun

from zero_jax import Zero, _passes
from zero_jax._jaxpr.reshapes import with_single_reshapes
from zero_jax._jaxpr.rewrite import Region

AXES = Zero(3, mesh(a=2, b=4), shard_axes=("a", "b"))._axes
X, TABLE = normal(0, 8, 8, 6), normal(1, 8, 6)
ROWS, GRID = jax.P(("a", "b")), jax.P("a", "b")

LOCAL = {
    "pointwise": lambda x: jnp.where(x > 0, x * TABLE, 2.0),
    "split rows": lambda x: x.reshape(8, 8, 2, 3).transpose(3, 0, 2, 1),
    "a broadcast that permutes": lambda x: lax.broadcast_in_dim(x, (8, 6, 8), (0, 2, 1)),
    "reduction": lambda x: x - x.max(-1, keepdims=True),
    "batched matmul": lambda x: jnp.einsum("abi,abj->abij", x, x),
    "slice": lambda x: jnp.concatenate([x[..., 3:], -x[..., :1]], -1),
    "positions": lambda x: x + lax.broadcasted_iota(x.dtype, x.shape, 0),
}
MIXING = {
    "sum": lambda x: x / x.sum(0),
    "all pairs": lambda x: jnp.einsum("abi,cbi->ac", x, x),
    "two layouts": lambda x: x + x.swapaxes(0, 1),
    "cumsum": lambda x: jnp.cumsum(x, 0),
    "shift": lambda x: x[1:] - x[:-1],
    "reverse": lambda x: x[::-1],
    "sort": lambda x: jnp.sort(x, 0),
    "rows last": lambda x: x.transpose(2, 0, 1).reshape(48, 8) * 2,
    "pick": lambda x: x[np.array([3, 1, 7, 0, 0, 2, 5, 4])],
    "random": lambda x: x * jax.random.normal(jax.random.key(0), x.shape),
}


def merged(fn, spec):
    first, last = (AXES.per_device(f, spec, spec) for f in (jnp.sin, jnp.cos))
    before = jax.make_jaxpr(lambda x: jax.tree.map(jnp.negative, (fn(y := first(x)), last(y))))(X)
    after = _passes.merge_shard_maps(before, AXES)
    check_jaxpr(after.jaxpr)
    assert_close(jax.jit(jaxpr_as_fun(after))(X), [-fn(np.sin(X)), -np.cos(np.sin(X))])
    return after.jaxpr


@pytest.mark.parametrize("spec", [ROWS, GRID], ids=str)
@pytest.mark.parametrize("name", LOCAL)
def test_work_on_a_devices_own_part_joins(name, spec):
    jaxpr = merged(LOCAL[name], spec)
    assert [x.primitive.name for x in jaxpr.eqns[-3:]] == ["shard_map", "neg", "neg"]
    assert sum(x.primitive.name == "shard_map" for x in jaxpr.eqns) == 1


@pytest.mark.parametrize("name", MIXING)
def test_the_rest_is_left_to_the_partitioner(name):
    merged(MIXING[name], GRID)


def test_a_constraint_to_another_layout_stays():
    def fn(x):
        return AXES.constrain(AXES.constrain(x, ROWS) + 1, GRID) * 2

    kept = [x for x in merged(fn, ROWS).eqns if x.primitive is lax.sharding_constraint_p]
    assert [x.params["sharding"].spec for x in kept] == [GRID]


def test_a_deep_model_has_at_most_a_shard_map_for_each_layer():
    def loss(layers, x):
        for scale, w in layers:
            x = x + jax.nn.gelu(jax.nn.standardize(x) * scale @ w)
        return jnp.mean(x**2)

    zero = Zero(3)
    layers = zero.shard([(np.ones(16, np.float32), normal(0, 16, 16))] * 12)
    lowered = jax.jit(zero.value_and_grad(loss)).lower(layers, zero.shard_batch(normal(1, 8, 16)))
    assert 0 < lowered.as_text().count("sdy.manual_computation") <= 12


def test_equal_equations_keep_their_own_names():
    def fn(x):
        for name in "ab":
            with jax.named_scope(name):
                x = jnp.tanh(x)
        return x

    joined = merged(fn, ROWS).eqns[0]
    inner = (x for x in joined.params["jaxpr"].eqns if x.primitive is lax.tanh_p)
    assert [str(x.source_info.name_stack) for x in inner] == ["a", "b"]


def test_a_callers_branches_may_end_in_different_layouts():
    zero, w, x = Zero(3), normal(0, 8, 8), normal(1, 8, 8)
    models = [lambda w, x: jax.nn.relu(x @ w), lambda w, x: lax.stop_gradient(jnp.tanh(x @ w).T)]
    choose = jax.jit(lambda i, *args: lax.switch(i, list(map(zero.apply, models)), *args))
    for i, model in enumerate(models):
        assert_close(choose(i, zero.shard(w), zero.shard_batch(x)), model(w, x))


def test_a_chain_of_reshapes_becomes_one():
    def fn(x):
        flat = x.reshape(8, 1, 48).swapaxes(0, 1)[None].squeeze((0, 1))
        return flat.reshape(8, 8, 6), flat.T.reshape(-1)

    before = jax.make_jaxpr(fn)(X)
    after = with_single_reshapes(Region.of(before)).as_body_of(before)
    assert [x.primitive.name for x in after.eqns] == ["reshape", "transpose", "reshape"]
    assert_close(jaxpr_as_fun(after)(X), list(fn(X)))


def test_reshapes_that_undo_each_other_around_a_barrier_go():
    def fn(x):
        held, other = lax.optimization_barrier((x[None], x.reshape(64, 6)))
        return jnp.sin(held.squeeze(0)), other

    before = jax.make_jaxpr(fn)(X)
    after = with_single_reshapes(Region.of(before)).as_body_of(before)
    check_jaxpr(after.jaxpr)
    assert [x.primitive.name for x in after.eqns] == ["reshape", "optimization_barrier", "sin"]
    assert_close(jaxpr_as_fun(after)(X), list(fn(X)))


@pytest.mark.skipif(not hasattr(jax, "Inline"), reason="older JAX inlines only by tracing again")
def test_no_function_but_main_takes_all_the_weights():
    zero = Zero(3)
    tx, weights = zero.optimizer(optax.sgd(0.1)), zero.shard([normal(0, 16, 16)] * 8)

    def step(weights, state, x):
        grads = zero.value_and_grad(lambda w, x: functools.reduce(jnp.dot, w, x).sum())(weights, x)
        return tx.update(grads[1], state, weights)

    lowered = jax.jit(step).lower(weights, tx.init(weights), zero.shard_batch(normal(1, 8, 16)))
    functions = [line for line in lowered.as_text().splitlines() if "func.func" in line]
    assert sum(line.count("%arg") >= len(weights) for line in functions) == 1
