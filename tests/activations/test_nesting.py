"""Where nothing can be offloaded, a long stack runs under nested checkpoints."""

import dataclasses

import flax.linen as nn
import hlo
import jax
import jax.numpy as jnp
import pytest
from backends import on
from budgets import LEAST, fitted, summary_of, trace
from helpers import assert_close, mesh, normal, whole_bytes

import zero_jax
from zero_jax import Zero

X = normal(0, 4, 256, 16)
long = pytest.mark.long


def weights(layers):
    return {"w": normal(1, layers, 16, 16, scale=0.1), "shared": normal(2, 16)}


def loss(params, x):
    def layer(carry, inputs):
        (x, total), (w, key) = carry, inputs
        x += jnp.tanh(x @ w + params["shared"]) * jax.random.bernoulli(key, 0.8, x.shape[-1:])
        return (x, total + x[0, 0, 0]), x.mean()

    keys = jax.random.split(jax.random.key(0), len(params["w"]))
    (x, total), means = jax.lax.scan(layer, (x, 0.0), (params["w"], keys))
    return jnp.sin(x).mean() + 0.01 * total + jnp.arange(len(means)) @ means**2


def least(stage=3, explicit=False, **options):
    return Zero(stage, mesh(explicit, data=2), activation_memory=LEAST, **options)


def test_a_deep_stack_holds_few_inputs_and_gathers_a_layer_at_a_time():
    zero, params = least(), weights(64)
    traced, args = trace(zero, loss, params, X)
    step, summary, one_input = traced.lower().compile(), summary_of(traced), X.nbytes // 2
    assert summary.groups == (8,)
    assert hlo.temporaries(step) < 32 * one_input > summary.estimate
    assert hlo.traffic(step)["all-gather", "f32"] < 3.1 * whole_bytes(params)
    zero_jax.report(zero, zero.value_and_grad(loss), *args, strict=True)
    assert_close(step(*args), jax.jit(jax.value_and_grad(loss))(params, X))


@pytest.mark.parametrize(
    ("stage", "explicit", "microbatches"),
    [(1, False, 2), pytest.param(3, True, 1, marks=long), pytest.param(3, False, 2, marks=long)],
)
def test_groups_run_backwards_too(stage, explicit, microbatches):
    def by_rows(params, x):
        x, _ = jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, params, reverse=True)
        return jnp.sin(x).mean()

    params = weights(24)["w"]
    result, summary = fitted(least(stage, explicit), by_rows, params, X, microbatches=microbatches)
    assert summary.groups
    assert_close(result, jax.value_and_grad(by_rows)(params, X))


def test_groups_are_the_last_resort():
    def groups(zero, layers=64):
        return summary_of(trace(zero, loss, weights(layers), X)[0]).groups

    assert not groups(dataclasses.replace(least(), activation_memory=100 * X.nbytes // 2))
    assert not groups(on("gpu", least()))
    assert not groups(least(offload="all"))
    assert not groups(least(), layers=61)


class Normalized(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + jnp.tanh(nn.Dense(16)(nn.BatchNorm(use_running_average=False)(x))) / 4, None


@long
def test_a_scanned_module_keeps_its_statistics():
    axes = {"params": 0, "batch_stats": 0}
    model = nn.scan(Normalized, variable_axes=axes, split_rngs={"params": True}, length=25)()
    variables = model.init(jax.random.key(0), X, None)

    def loss(params, x):
        (y, _), new = model.apply(variables | {"params": params}, x, None, mutable="batch_stats")
        return jnp.sin(y).mean(), new

    zero = least()
    result, summary = fitted(zero, loss, variables["params"], X, has_aux=True)
    assert summary.groups
    assert_close(
        zero.unshard(result), jax.value_and_grad(loss, has_aux=True)(variables["params"], X)
    )
