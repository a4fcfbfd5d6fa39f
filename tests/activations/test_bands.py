"""Attention skips the scores that its mask is proven to hide, and no others."""

import flax.linen as nn
import hlo
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from budgets import LEAST, fitted, summary_of, trace, with_share
from helpers import assert_close, mesh, normal
from jax import lax

from zero_jax import Zero
from zero_jax._jaxpr.subjaxprs import equations_in
from zero_jax._passes.activations import bands, fit
from zero_jax._passes.activations.attention import Matcher
from zero_jax._passes.activations.bounds import Range, bounds
from zero_jax._passes.activations.facts import Facts
from zero_jax._passes.activations.program import Program

LENGTH = 45
PARAMS, X = normal(0, 3, 4, 8), normal(1, 2, LENGTH, 4)


@pytest.fixture(autouse=True)
def thin_bands(monkeypatch):
    monkeypatch.setattr(bands, "_ALIGNMENT", 4)
    monkeypatch.setattr(bands, "_THINNEST", 15)


def distance(length=LENGTH):
    return jnp.arange(length)[:, None] - jnp.arange(length)


def textbook(mask, after=lambda shares: shares):
    def attend(q, k, v):
        scores = mask(jnp.einsum("bqhd,bkhd->bhqk", q, k) / jnp.sqrt(4.0), q[:, None, :, 0, 0])
        shares = after(jax.nn.softmax(scores.astype(jnp.float32)))
        return jnp.einsum("bhqk,bkhd->bqhd", shares.astype(v.dtype), v)

    return attend


def causal(scores, data=None):
    return jnp.where(distance(scores.shape[-1]) >= 0, scores, -1e30)


def of_flax(q, k, v):
    mask, key = nn.make_causal_mask(q[..., 0, 0]), jax.random.key(0)
    return nn.dot_product_attention(
        q, k, v, mask=mask, dropout_rng=key, dropout_rate=0.2, deterministic=False
    )


def grouped_in_a_window(q, k, v):
    k, v = k[:, :, :1], v[:, :, :1]
    return jax.nn.dot_product_attention(q, k, v, mask=distance() < 7, is_causal=True)


def softmax_with(numerator=lambda x: x, denominator=lambda x: x, axis=-1):
    def attend(q, k, v):
        scores = causal(jnp.einsum("bqhd,bkhd->bhqk", q, k))
        powers = jnp.exp(scores - scores.max(-1, keepdims=True))
        shares = numerator(powers) / denominator(powers.sum(axis, keepdims=True))
        return jnp.einsum("bhqk,bkhd->bqhd", shares, v)

    return attend


def with_entropy(q, k, v):
    shares = jax.nn.softmax(causal(jnp.einsum("bqhd,bkhd->bhqk", q, k)))
    return jnp.einsum("bhqk,bkhd->bqhd", shares, v) + jnp.cos(shares).mean()


SKIPPED = {
    "causal": textbook(causal),
    "grouped, in a window": grouped_in_a_window,
    "flax, with dropout": of_flax,
    "an added mask": textbook(lambda s, _: s + jnp.where(distance() < 0, -jnp.inf, 0)),
    "capped, with a slope": textbook(lambda s, _: causal(jnp.tanh(s) - 0.1 * abs(distance()))),
    "a fill of -1e9": textbook(lambda s, _: jnp.where(distance() > 0, -1e9, s)),
    "a softmax by hand": softmax_with(),
    "zeros for a query with no key": textbook(
        lambda s, _: jnp.where(distance() > 0, s, -jnp.inf),
        lambda shares: jnp.where(distance() > 0, shares, 0),
    ),
}
KEPT = {
    "no mask": textbook(lambda s, _: s),
    "a mild mask": textbook(lambda s, _: jnp.where(distance() >= 0, s, -3.0)),
    "a query that sees no key": textbook(lambda s, _: jnp.where(distance() > 40, s, -1e30)),
    "padding that may hide all": textbook(
        lambda s, x: causal(jnp.where(x[:, :, None] > 0.5, s, -1e30))
    ),
    "smoothed shares": textbook(causal, lambda shares: shares + 0.01),
    "shares that are replaced": textbook(causal, lambda p: jnp.where(distance() == -30, 0.5, p)),
    "padding that a matmul makes": textbook(
        lambda s, x: (
            s
            + jnp.where(distance() < 0, -1e9, 0)
            + jnp.einsum(
                "bhq,k->bhqk", jnp.ones_like(x), jnp.where(jnp.arange(LENGTH) < 30, -1e9, 0)
            )
        )
    ),
    "another reader": with_entropy,
    "a fixed total": softmax_with(denominator=lax.stop_gradient),
    "fixed powers": softmax_with(numerator=lax.stop_gradient),
    "a total over the queries": softmax_with(axis=-2),
}


def loss_with(attend, dtype=jnp.float32):
    def loss(params, x):
        q, k, v = ((x @ w).reshape(*x.shape[:2], 2, 4).astype(dtype) for w in params)
        return jnp.sin(attend(q, k, v).astype(jnp.float32)).mean()

    return loss


def is_banded(traced):
    eqns = equations_in(traced.jaxpr.jaxpr)
    return any(eqn.params.get("note") == bands.BANDED for eqn in eqns)


def nearly_enough(loss, explicit=False, share=0.9):
    """A budget under which the function must change, and bands have room."""
    return with_share(Zero(3, mesh(explicit, data=2)), share, loss, PARAMS, X)


def check(attend, skips, explicit=False):
    loss = loss_with(attend)
    traced, args = trace(nearly_enough(loss, explicit), loss, PARAMS, X)
    assert is_banded(traced) == skips
    assert_close(traced.lower().compile()(*args), jax.jit(jax.value_and_grad(loss))(PARAMS, X))


def cases(table, quick):
    return [pytest.param(x, marks=() if x in quick else pytest.mark.long) for x in table]


@pytest.mark.parametrize("name", cases(SKIPPED, ["causal", "zeros for a query with no key"]))
def test_hidden_scores_are_skipped(name):
    check(SKIPPED[name], skips=True)


@pytest.mark.parametrize("name", cases(KEPT, ["padding that may hide all"]))
def test_scores_that_may_count_are_kept(name):
    check(KEPT[name], skips=False)


def test_repeated_keys_run_in_bands_on_each_devices_rows():
    def attend(q, k, v):
        k, v = (jnp.repeat(x[:, :, :1], 2, 2) for x in (k, v))
        return SKIPPED["causal"](q, k, v)

    loss = loss_with(attend)
    traced, args = trace(nearly_enough(loss, share=0.3), loss, PARAMS, X)
    step = traced.lower().compile()
    assert is_banded(traced) and summary_of(traced).tiled
    assert hlo.traffic(step)["all-gather", "f32"] <= 2 * PARAMS.nbytes
    assert_close(step(*args), jax.jit(jax.value_and_grad(loss))(PARAMS, X))


@pytest.mark.parametrize(
    ("fill", "spared"), [(-1e30, 3), pytest.param(-3.0, 0, marks=pytest.mark.long)]
)
def test_derivatives_are_masked_only_if_hidden_scores_may_count(fill, spared, monkeypatch):
    def masks(scores, _):  # The first makes three bands.
        hides = (distance() == 3) if fill > -1e9 else (distance() < 0)
        return jnp.where(hides, fill, causal(scores))

    def selections():
        traced, _ = trace(zero, loss, PARAMS, X)
        return traced.lower().as_text().count("stablehlo.select")

    check(textbook(masks), skips=True)
    zero = nearly_enough(loss := loss_with(textbook(masks)))
    fewer = selections()
    monkeypatch.setattr(Matcher, "_mask", lambda *_: None)
    jax.clear_caches()
    assert selections() - fewer == spared


def test_two_softmaxes_may_meet_in_one_matmul():
    def attend(q, k, v):
        a, b = (jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", x, k)) for x in (q, v))
        return jnp.einsum("bhqk,bkhd->bqhd", a * b, v)

    check(attend, skips=False)


def test_a_softmax_in_the_users_shard_map_runs_as_written():
    zero = Zero(3, mesh(data=2), activation_memory="1GiB")
    rows = jax.P("data")
    loss = loss_with(
        jax.shard_map(SKIPPED["causal"], mesh=zero.mesh, in_specs=rows, out_specs=rows)
    )
    expected = jax.jit(jax.value_and_grad(loss_with(SKIPPED["causal"])))(PARAMS, X)
    assert_close(fitted(zero, loss, PARAMS, X)[0], expected)


def test_a_mask_in_the_users_shard_map_may_be_sliced():
    def shifted(q, k, v):
        return jnp.tril(jnp.einsum("bqhd,bkhd->bhqk", q, k + v) / 100)[:, :, 1:]

    zero, rows = Zero(3, mesh(data=2), activation_memory="1GiB"), jax.P("data")
    loss = loss_with(jax.shard_map(shifted, mesh=zero.mesh, in_specs=rows, out_specs=rows))
    expected = jax.jit(jax.value_and_grad(loss_with(shifted)))(PARAMS, X)
    assert_close(fitted(zero, loss, PARAMS, X)[0], expected)


@pytest.mark.long
def test_bands_run_on_explicit_axes():
    check(SKIPPED["causal"], True, explicit=True)


def test_bands_give_way_where_they_have_no_room():
    zero = Zero(3, mesh(data=2), activation_memory=LEAST)
    assert not is_banded(trace(zero, loss_with(SKIPPED["causal"]), PARAMS, X)[0])


def test_the_summary_counts_what_is_skipped():
    losses = map(loss_with, (KEPT["a mild mask"], SKIPPED["causal"]))
    whole, half = (summary_of(trace(nearly_enough(x, share=0.6), x, PARAMS, X)[0]) for x in losses)
    assert half.extra_flops < 0 < whole.extra_flops
    assert "fewer FLOPs" in half.changes() and "more FLOPs" in whole.changes()


@pytest.mark.long
def test_sums_that_float16_cannot_hold_are_divided_first():
    attend = KEPT["no mask"]
    loss = loss_with(lambda q, k, v: attend(0 * q, k, 0 * v + 4096) / 4096, jnp.float16)
    (value, _), _ = fitted(nearly_enough(loss), loss, PARAMS, X)
    np.testing.assert_allclose(value, np.sin(1), rtol=1e-3)


@pytest.mark.long
def test_bands_do_not_cut_a_layer_in_two(monkeypatch):
    def loss(params, x):
        for _ in range(3):
            h = jnp.tanh(x)
            q, k, v = ((h @ w).reshape(*x.shape[:2], 2, 4) for w in params)
            x += SKIPPED["causal"](q, k, v).reshape(x.shape) @ params[0]
        return x.mean()

    layers, search = [], fit.search

    def recorded(costs, budget):
        layers.append(costs.outline.longest)
        return search(costs, budget)

    monkeypatch.setattr(fit, "search", recorded)
    trace(
        Zero(0, mesh(data=2), activation_memory=LEAST),
        loss,
        normal(0, 3, 8, 8),
        normal(1, 2, 60, 8),
    )
    banded, whole = layers
    assert banded == whole


VALUES = {
    "tril": lambda: jnp.tril(jnp.ones((12, 12)), -2),
    "blocks": lambda: lax.div(distance(12), 3) * -2 == jnp.arange(12) - 7,
    "overflow": lambda: (distance(12) * 20).astype(jnp.int8) > 0,
    "a pole": lambda: 1 / (distance(12) - 0.5),
    "a window": lambda: (abs(distance(12)) < 3) & (distance(12) != 1) | (distance(12).T > 9),
    "integer bits": lambda: distance(12) & 5 | 2,
    "rounding": lambda: (256.0 + distance(12)).astype(jnp.bfloat16) > 256,
    "reshaped": lambda: distance(12).reshape(6, 24).T.reshape(12, 12) <= 0,
    "infinite": lambda: jnp.maximum(jnp.where(distance(12) > 0, -jnp.inf, 1) * 2, -5),
}


@pytest.mark.parametrize("name", VALUES)
def test_bounds_hold_in_every_block(name):
    closed = jax.make_jaxpr(lambda _: VALUES[name]())(0.0)
    program, values = Program(closed, [Facts()]), np.float64(jax.jit(VALUES[name])())
    for size in (1, 3, 12):
        starts = np.arange(0, 12, size)
        rows, columns = (Range(x, x + size - 1) for x in (starts[:, None], starts))
        low, high = bounds(program, program.root.results[0], {0: rows, 1: columns})
        blocks = values.reshape(len(starts), size, len(starts), size)
        assert np.all(low <= blocks.min((1, 3))) and np.all(blocks.max((1, 3)) <= high)
        if size == 1 and name in ("tril", "a window", "rounding", "infinite"):
            np.testing.assert_array_equal(low, high)
