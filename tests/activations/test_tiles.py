"""What may run in tiles, and what may not."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from budgets import LEAST, fitted, summary_of, trace, with_share
from helpers import assert_close, mesh, normal
from jax import lax

from zero_jax import Zero
from zero_jax._jaxpr.factors import Cut
from zero_jax._jaxpr.interpret import bind, interpret
from zero_jax._jaxpr.slicing import Axis, Slice, Slicer
from zero_jax._passes.activations.spellings import flat_index

A, INDICES = normal(0, 4, 6, 4), np.int32([[3, 0, 5], [1, 1, 2], [0, 4, 4], [2, 5, 0]])
OPERATIONS = {
    "broadcast": lambda a: a[:, :1] * a,
    "bitcast": lambda a: lax.bitcast_convert_type(a, jnp.uint8),
    "iota": lambda a: lax.broadcasted_iota(np.int32, a.shape, 1),
    "concatenate": lambda a: jnp.concatenate([a, -a], 1),
    "convolution": lambda a: lax.conv(a, normal(1, 2, 6, 2), (1,), "SAME"),
    "cumsum": lambda a: lax.cumsum(a, 1, reverse=True),
    "dot": lambda a: jnp.einsum("bij,bkj->bik", a, a),
    "dynamic": lambda a: lax.dynamic_update_slice(
        a, lax.dynamic_slice(a, (1, 2, 3), (4, 2, 4)), (1, 1, 1)
    ),
    "gather": lambda a: (a[:, INDICES], jnp.take_along_axis(a, INDICES[..., None], 1, mode="clip")),
    "pad": lambda a: lax.pad(a, 1.0, [(0, 0, 0), (1, -1, 0), (0, 0, 1)]),
    "reduce": lambda a: (a.max(1), a.sum((0, 2)), lax.argmin(a, 0, np.int32)),
    "reshape": lambda a: (a.reshape(24, 4), a.reshape(2, 2, 24), a.reshape(6, 16), a.T),
    "reverse": lambda a: (a[::-1], a[:, 1:5:2], lax.sort(a, 1), lax.top_k(a, 2)),
    "scatter": lambda a: (
        a.at[:, INDICES[0]].set(a[:, :3]),
        jax.vmap(lambda x, i: x.at[i].add(x[:3]))(a, INDICES),
    ),
    "split": lambda a: (jnp.split(a, 2, 1), jnp.stack(jnp.unstack(a), 2)),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_factor_gives_a_slice_of_the_results(name):
    closed, slicer, checked = jax.make_jaxpr(OPERATIONS[name])(A), Slicer(), []

    def take(x, cut, length):
        if cut is None:
            return x
        parts = np.reshape(x, (*x.shape[: cut.dim], cut.outer, length, cut.inner, -1))
        return np.take(parts, [length - 1], cut.dim + 1).reshape(cut.resized(x.shape, 1))

    def check(eqn, operands):
        results = bind(eqn, operands)
        for position, x in enumerate([*operands, *results]):
            for dim, length in enumerate(np.shape(x)):
                factor = length > 1 and slicer.factor(eqn, position, Cut(dim), length)
                if factor and not factor.reduces and factor not in checked[-6:]:
                    own = [
                        take(*pair, length) for pair in zip(operands, factor.operands, strict=True)
                    ]
                    found = slicer.bind(eqn, own, [Slice(Axis(length, {eqn: factor}), 1)])
                    for part, whole, cut in zip(found, results, factor.results, strict=True):
                        np.testing.assert_allclose(part, take(whole, cut, length), atol=1e-5)
                    checked.append(factor)
        return results

    interpret(closed, [A], check)
    assert checked


@jax.custom_vjp
def clipped_by_entry(x):
    return x


@jax.custom_vjp
def clipped_by_norm(x):
    return x


@jax.custom_vjp
def scaled(x, scale):
    return x * scale


@jax.custom_vjp
def penalized(x, rate):
    return x


@jax.custom_vjp
def with_a_setting(x, rate):
    return x


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


@jax.custom_jvp
def centered_tangent(x):
    return x


clipped_by_entry.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))
clipped_by_norm.defvjp(lambda x: (x, None), lambda _, g: (g / jnp.linalg.norm(g),))
scaled.defvjp(lambda x, s: (x * s, (x, s)), lambda r, g: (2 * g * r[1], jnp.sum(g * r[0])))
penalized.defvjp(lambda x, r: (2 * x, (x, r)), lambda s, g: (g + s[1] * s[0], jnp.sum(s[0] ** 2)))
with_a_setting.defvjp(lambda x, r: (x, r), lambda r, g: (g * r, None))
straight_through.defjvp(lambda x, t: (straight_through(*x), *t))
centered_tangent.defjvp(lambda x, t: (*x, t[0] - t[0].mean()))


def normalized(h):
    return (h - h.mean((0, 1))) / h.std((0, 1))


MIDDLES = {
    "a custom_vjp": (lambda h, x: clipped_by_entry(h), True),
    "a custom_vjp with a shared operand": (lambda h, x: scaled(h, x.mean()), True),
    "a gradient for a cotangent of zero": (lambda h, x: penalized(h, 0.3), True),
    "the same for a shared operand": (lambda h, x: penalized(h, x.mean()), True),
    "a shared operand with no gradient": (lambda h, x: with_a_setting(h, 0.3), True),
    "a checkpoint": (lambda h, x: jax.checkpoint(jax.nn.softmax)(h * jnp.tri(61, 64)), True),
    "a clip before statistics": (lambda h, x: normalized(clipped_by_entry(h)), False),
    "a custom_jvp": (lambda h, x: straight_through(h), True),
    "statistics over the rows": (lambda h, x: normalized(h), True),
    "a rule that mixes rows": (lambda h, x: clipped_by_norm(h), False),
    "a tangent that mixes rows": (lambda h, x: centered_tangent(h), False),
    "a maximum with ties": (lambda h, x: h * jnp.minimum(h, 0.5).max(), False),
    "a sum along the rows": (lambda h, x: h.reshape(-1, 64).cumsum(0).reshape(h.shape) / 30, False),
}


@pytest.mark.parametrize("name", MIDDLES)
def test_only_what_treats_rows_separately_is_tiled(name):
    middle, is_tiled = MIDDLES[name]

    def loss(params, x):
        x = x * params[0]
        return jnp.sin(jnp.tanh(middle(x @ params[1], x)) @ params[2]).sum()

    params, x = (normal(0, 4), normal(1, 4, 64), normal(2, 64, 4, scale=0.2)), normal(3, 2, 61, 4)
    result, summary = fitted(Zero(3, mesh(data=2), activation_memory=LEAST), loss, params, x)
    assert bool(summary.tiled) == is_tiled
    assert_close(result, jax.jit(jax.value_and_grad(loss))(params, x))


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def picked(logits, labels):
    return -jax.nn.log_softmax(logits)[jnp.arange(len(labels)), labels]


def with_a_one_hot_bias(logits, table):
    buckets = jnp.minimum(abs(jnp.arange(64)[:, None] - jnp.arange(96)), 3)
    return logits + jax.nn.one_hot(buckets, 4) @ table


HEADS = {
    "a maximum in aux": lambda z, y, w: (cross_entropy(z, y), z.max()),
    "shifted and trimmed": lambda z, y, w: (cross_entropy(z[:, 40:-1, :90], y[:, 41:]), 0.0),
    "indexed under vmap": lambda z, y, w: (jax.vmap(picked)(z, y).mean(), 0.0),
    "a one-hot bias": lambda z, y, w: (cross_entropy(with_a_one_hot_bias(z, w[:, 0]), y), 0.0),
}


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.long
def test_the_logits_are_tiled(name):
    def loss(w, batch):
        return HEADS[name](batch[0] @ w, batch[1], w)

    w, batch = normal(0, 4, 96), (normal(1, 2, 64, 4), np.arange(128).reshape(2, 64) % 90)
    zero = Zero(3, mesh(data=2), activation_memory=LEAST)
    result, summary = fitted(zero, loss, w, batch, has_aux=True)
    assert summary.tiled
    assert_close(result, jax.jit(jax.value_and_grad(loss, has_aux=True))(w, batch))


@pytest.mark.long
def test_64_bit_dropout_is_drawn_in_tiles():
    def loss(w, x):
        return jnp.sin(x @ w * jax.random.bernoulli(jax.random.key(0), 0.5, (2, 61, 64))).sum()

    with jax.enable_x64():
        w, x = normal(0, 4, 64), normal(1, 2, 61, 4)
        result, summary = fitted(Zero(3, mesh(data=2), activation_memory=LEAST), loss, w, x)
        assert summary.tiled
        assert_close(result, jax.value_and_grad(loss)(w, x))


@pytest.mark.parametrize("norm", [normalized, jnp.tanh])
@pytest.mark.long
def test_a_network_of_equal_layers_is_checkpointed_by_layer(norm):
    def loss(weights, x):
        x = x @ weights[0]
        for w in weights[1:]:
            x += jnp.sin(norm(x @ w))
        return x.mean()

    weights, x = [normal(0, 2, 32), *(normal(i, 32, 32) for i in range(8))], normal(1, 2, 512, 2)
    zero = with_share(Zero(0, mesh(data=2)), 0.8, loss, weights, x)
    summary = summary_of(trace(zero, loss, weights, x)[0])
    assert summary.estimate < summary.as_written and not summary.tiled
    assert summary.extra_flops < 1 / 3  # A whole forward pass.


@pytest.mark.long
def test_learned_queries_attend_a_tile_of_keys_at_a_time():
    def loss(params, x):
        keys = jnp.tanh(x * params["scale"])
        shares = jax.nn.softmax(jnp.einsum("qd,bkd->bqk", params["queries"], keys))
        return jnp.sin(shares @ keys).sum()

    params, x = {"scale": normal(0, 2), "queries": normal(1, 32, 2)}, normal(2, 2, 1009, 2)
    result, summary = fitted(Zero(3, mesh(data=2), activation_memory=LEAST), loss, params, x)
    assert "of 1009" in summary.tiled[0].note and summary.estimate < summary.as_written / 3
    assert_close(result, jax.jit(jax.value_and_grad(loss))(params, x))


def test_tiles_stop_growing_at_8_gib():
    def loss(w, x):
        q = x @ w
        return jnp.sum(jax.nn.softmax(q @ q.T) @ q)

    zero = Zero(3, mesh(data=1), activation_memory=60 * 2**30)
    summary = summary_of(trace(zero, loss, normal(0, 8, 8), np.zeros((2**17, 8), np.float32))[0])
    assert summary.tiled and 2**32 < summary.estimate < 1.1 * 2**33


def test_the_index_of_a_random_number_may_pass_32_bits():
    shape, corner = (3, 70001, 65537), np.s_[:, -2:, -3:]
    high, low = jax.jit(lambda: [jnp.broadcast_to(x, shape)[corner] for x in flat_index(shape)])()
    grid = np.ix_(*(np.arange(n)[part] for n, part in zip(shape, corner, strict=True)))
    index = np.int64(high) * 2**32 + np.int64(low)
    np.testing.assert_array_equal(index, np.ravel_multi_index(np.broadcast_arrays(*grid), shape))


@pytest.mark.long
def test_side_effects_run_once():
    calls = []

    def loss(params, x):
        for w in params:
            h = jnp.tanh(x @ w)
            jax.debug.callback(lambda: calls.append(1))
            x = jnp.sin(jnp.tanh(jnp.cos(h @ w.T) @ w) @ w.T)
        return x.sum()

    params, x = [normal(i, 4, 64, scale=0.2) for i in range(2)], normal(3, 2, 61, 4)
    result, summary = fitted(Zero(0, mesh(data=1), activation_memory=LEAST), loss, params, x)
    jax.effects_barrier()
    assert len(calls) == 2 and summary.tiled
    assert_close(result, jax.value_and_grad(loss)(params, x))
