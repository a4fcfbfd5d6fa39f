"""A row's position is the one in the whole batch, whether a loop counts it or a constant has it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, mesh, normal
from jax import lax
from microbatch_rules import (
    BATCH,
    PARAMS,
    PARTS,
    ROWS,
    check,
    errors,
    mean_of_parts,
    rule_and_result,
)

from zero_jax import Zero
from zero_jax._grad.microbatches import row_constants

TABLE = np.abs(normal(3, ROWS))

WEIGHTS = {
    "linspace": lambda n: jnp.linspace(0.1, 1, n),
    "reversed": lambda n: jnp.arange(n)[::-1] + 1.0,
    "cumprod": lambda n: jnp.cumprod(jnp.full(n, 0.9)),
    "two halves": lambda n: jnp.concatenate([jnp.ones(n // 2), jnp.zeros(n // 2)]),
    "repeat": lambda n: jnp.repeat(jnp.array([1, 2]), n // 2),
    "without the last": lambda n: jnp.ones(n, bool).at[-3:].set(False),
    "pad": lambda n: jnp.pad(jnp.ones(n - 1), (1, 0)),
    "softplus": lambda n: jax.nn.softplus(jnp.linspace(-1, 1, n)),
    "head of a table": lambda n: jnp.asarray(TABLE)[:n],
    "tail of a table": lambda n: jnp.asarray(TABLE)[-n:],
}


def weighted(weights):
    def loss(p, b):
        w = weights(len(b["x"]))
        return jnp.sum(errors(p, b["x"]) * w) / w.sum()

    return loss


def fori(term):
    def loss(p, b):
        add = lambda i, total: total + term(i, errors(p, b["x"][i]), b)  # noqa: E731
        return lax.fori_loop(0, len(b["x"]), add, 0.5)

    return loss


def scan(step, start, finish=lambda carry: carry, **options):
    def loss(p, b):
        body = lambda carry, row: (step(p, carry, errors(p, row["x"]), row["mask"]), None)  # noqa: E731
        return finish(lax.scan(body, start, b, **options)[0])

    return loss


def discounted(**options):
    step = lambda p, c, e, m: (c[0] + c[1] * e, c[2], c[2] * p["discount"])  # noqa: E731
    return scan(step, (0.0, 1.0, 0.8), lambda c: c[0] / (1 - c[1]), **options)


def real_and_fake(labels):
    def loss(p, b):
        scores = errors(p, jnp.concatenate([b["x"], jnp.sin(b["x"])]))
        return optax.sigmoid_binary_cross_entropy(scores, labels(len(b["x"]))).sum()

    return loss


def classes_by_position(p, b):
    labels = jnp.repeat(jnp.arange(2), len(b["x"]) // 2)
    return optax.softmax_cross_entropy_with_integer_labels(b["x"] @ p["w"], labels).mean()


def with_a_rule(p, b):
    def total(e):
        return e @ jnp.linspace(0, 1, len(e))

    fused = jax.custom_vjp(total)
    fused.defvjp(lambda e: (total(e), e), lambda e, g: (g * jnp.linspace(0, 1, len(e)),))
    return fused(errors(p, b["x"]))


def in_each_shard(p, b):
    def local(p, b):
        labels = lambda n: jnp.concatenate([jnp.ones(n), jnp.zeros(n)])  # noqa: E731
        return lax.psum(real_and_fake(labels)(p, b), "data")

    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P()}
    return jax.shard_map(local, mesh=mesh(data=2), **specs)(p, b)


def by_segment(p, b):
    rows = jnp.arange(len(b["x"]))
    values, segments = jnp.sin(b["x"] @ p["w"]).ravel(), jnp.repeat(rows, 2)
    return lax.map(lambda i: jnp.where(segments == i, values, 0).sum(), rows).sum()


EXACT = {
    **{name: weighted(weights) for name, weights in WEIGHTS.items()},
    "average": lambda p, b: jnp.average(
        errors(p, b["x"]), weights=jnp.logspace(-1, 0, len(b["x"])) * b["mask"]
    ),
    "learned table": lambda p, b: errors(p, b["x"]) @ p["table"][2 : 2 + len(b["x"])],
    "dynamic slice": lambda p, b: (
        errors(p, b["x"]) @ lax.dynamic_slice_in_dim(p["table"], 3, len(b["x"]))
    ),
    "times a weight": lambda p, b: (
        errors(p, b["x"]) @ (p["discount"] * jnp.linspace(0, 1, len(b["x"])))
    ),
    "input of the model": lambda p, b: errors(
        p, b["x"] + jnp.linspace(0, 1, len(b["x"]))[:, None]
    ).mean(),
    "labels of two runs": real_and_fake(lambda n: jnp.concatenate([jnp.ones(n), jnp.zeros(n)])),
    "numpy labels of two runs": real_and_fake(lambda n: np.repeat(np.float32([1, 0]), n)),
    "row numbers of two runs": real_and_fake(lambda n: jnp.arange(2 * n) < n // 2 + 1),
    "time major": lambda p, b: jnp.sin(b["x"] @ p["w"]).T.ravel() @ np.arange(2.0 * len(b["x"])),
    "mapped in chunks": lambda p, b: lax.map(
        lambda x: errors(p, x[0]) * x[1], (b["x"], jnp.linspace(0, 1, len(b["x"]))), batch_size=3
    ).sum(),
    "shard_map": in_each_shard,
    "by segment": by_segment,
    "classes": classes_by_position,
    "custom derivative": with_a_rule,
    "index as a weight": fori(lambda i, e, b: 0.9**i * e),
    "index below a count": fori(lambda i, e, b: jnp.where(i < b["mask"].sum(), e, 0)),
    "index into a table": fori(lambda i, e, b: jnp.asarray(TABLE)[i] * e),
    "index into row constants": fori(lambda i, e, b: jnp.linspace(0, 1, len(b["x"]))[i] * e),
    "learned discount": discounted(),
    "discount in reverse": discounted(reverse=True),
    "counter that divides": scan(
        lambda p, c, e, m: (c[0] + c[1] * e, c[1] + 1), (0.0, 1), lambda c: c[0] / c[1]
    ),
    "sum under where": scan(lambda p, c, e, m: jnp.where(m > 0, c + e, c), 1.0),
    "sums by class": scan(
        lambda p, c, e, m: c.at[m.astype(int)].add(e), jnp.ones(2), lambda c: c[1] - c[0] / 2
    ),
}


@pytest.mark.parametrize("name", EXACT)
def test_the_loss_is_that_of_the_whole_batch(name):
    rule, result = rule_and_result(EXACT[name])
    check(result, EXACT[name])
    assert rule.startswith("The loss is reduced over the whole batch")


@pytest.mark.parametrize(
    "name", ["linspace", "cumprod", "learned table", "labels of two runs", "learned discount"]
)
@pytest.mark.parametrize(
    ("zero", "parts"),
    [(Zero(0, mesh(data=1)), ROWS), (Zero(1, mesh(True, data=4)), 2)],
    ids=["one row", "explicit"],
)
@pytest.mark.long
def test_on_other_meshes(name, zero, parts):
    check(rule_and_result(EXACT[name], zero, parts)[1], EXACT[name])


def test_a_mask_by_position_may_be_cut_into_a_fixed_number_of_chunks():
    def loss(p, b):
        mask = jnp.arange(len(b["x"])) < 13
        return jnp.sum((errors(p, b["x"]) * mask).reshape(2, -1)) / mask.sum()

    check(rule_and_result(loss)[1], loss)


def next_row(p, b):
    mask = jnp.ones(len(b["x"])).at[-1].set(0)
    return jnp.sum(errors(p, b["x"] - jnp.roll(b["x"], -1, 0)) * mask) / mask.sum()


def by_rank(p, b):
    weights = jnp.linspace(0, 1, len(b["x"])) ** 2
    return jnp.sort(errors(p, b["x"])) @ weights / weights.sum()


def recurrent(p, b):
    def step(state, x):
        state = jnp.tanh(state + x @ p["w"])
        return state, state

    return jnp.mean(lax.scan(step, jnp.zeros(2), b["x"])[1] ** 2)


def halves(p, b):
    signs = jnp.repeat(jnp.array([1.0, -1.0]), len(b["x"]) // 2)
    return jax.nn.softplus((errors(p, b["x"]) * signs).reshape(2, -1).sum(0)).mean()


def step_to_neighbour(start):
    def loss(p, b):
        def add(i, total):
            return total + jnp.where(i > 0, errors(p, b["x"][i] - b["x"][i - 1]), 0)

        return lax.fori_loop(start, len(b["x"]), add, 0.0) / (len(b["x"]) - start)

    return loss


def with_each_other_row(p, b):
    h = jnp.tanh(b["x"] @ p["w"])
    add = lambda i, total: total + jnp.exp(h @ h[i]).mean()  # noqa: E731
    return lax.fori_loop(0, len(h), add, 0.0) / len(h)


INTERACTING = {
    "by rank": by_rank,
    "recurrent": recurrent,
    "each other row": with_each_other_row,
}


@pytest.mark.parametrize("name", INTERACTING)
def test_among_rows_that_interact_a_position_is_the_micro_batch_s_own(name):
    rule, result = rule_and_result(INTERACTING[name])
    check(result, mean_of_parts(INTERACTING[name]))
    assert "ows interact in" in rule


def running_mean(weight):
    def step(p, carry, e, m):
        count = carry[1] + weight(m)
        return carry[0] + weight(m) * (e - carry[0]) / jnp.maximum(count, 1), count

    return scan(step, (0.0, 0.0), lambda carry: carry[0])


def counting_down(p, b):
    last = len(b["x"]) - 1
    return lax.fori_loop(0, last + 1, lambda i, t: t + i * errors(p, b["x"][last - i]), 0.0)


def python_loop(p, b):
    weights = jnp.linspace(0, 1, len(b["x"]))
    return sum(w * errors(p, x) for w, x in zip(weights, b["x"], strict=True))


ON_ALL_ROWS = {
    "next row": next_row,
    "running mean": running_mean(lambda m: 1),
    "masked running mean": running_mean(lambda m: m),
    "counting down": counting_down,
    "python loop": python_loop,
    "halves": halves,
    "neighbours": step_to_neighbour(0),
    "neighbours from the second": step_to_neighbour(1),
    "rows like it": lambda p, b: lax.map(
        lambda row: errors(p, row["x"]) / jnp.sum(b["mask"] == row["mask"]), b
    ).mean(),
}


@pytest.mark.parametrize("name", ON_ALL_ROWS)
def test_positions_that_cannot_be_followed_are_the_whole_batch_s_too(name):
    rule, result = rule_and_result(ON_ALL_ROWS[name])
    check(result, ON_ALL_ROWS[name])
    assert "on all rows at once" in rule


def test_so_are_weights_that_are_too_large_for_the_host(monkeypatch):
    monkeypatch.setattr(row_constants, "_MAX_SIZE", ROWS - 1)
    rule, result = rule_and_result(EXACT["cumprod"])
    check(result, EXACT["cumprod"])
    assert "on all rows at once" not in rule


def test_counting_repeats_no_side_effect():
    logged = []

    def term(i, e, b):
        jax.debug.callback(logged.append, e)
        return i * e

    zero = Zero(3, mesh(data=1))
    result = jax.jit(zero.value_and_grad(fori(term), microbatches=PARTS))(zero.shard(PARAMS), BATCH)
    jax.effects_barrier()
    assert_close(np.sort(logged), np.sort(errors(PARAMS, BATCH["x"])))
    check(result, fori(lambda i, e, b: i * e))


def test_weights_that_a_loop_carries_are_not_counted_through():
    def loss(p, b):
        add = jax.checkpoint(lambda c, x: ((c[0], c[1] + errors(c[0], x)), None))
        return lax.scan(add, ({"w": p["w"]}, 0.0), b["x"])[0][1]

    zero = Zero(0, mesh(data=1))
    step = jax.jit(zero.value_and_grad(loss, microbatches=2))
    program = str(step.trace(zero.shard(PARAMS), BATCH).jaxpr)
    assert "f32[4,2]" in program and "f32[2,4,2]" not in program


def test_attention_biases_are_not_computed_for_the_whole_batch(monkeypatch):
    def loss(p, b):
        slopes = jnp.repeat(jnp.array([0.5, 0.25]), len(b["x"]))[:, None, None]
        bias = slopes * jnp.tri(1024)
        return jnp.mean(jnp.sin(jnp.tile(errors(p, b["x"]), 2)[:, None, None] + bias))

    sizes = []
    now = row_constants.now
    monkeypatch.setattr(
        row_constants, "now", lambda f: sizes.append(jax.eval_shape(f)[1].size) or now(f)
    )
    zero = Zero(0, mesh(data=1))
    jax.eval_shape(zero.value_and_grad(loss, microbatches=PARTS), zero.shard(PARAMS), BATCH)
    assert sizes == [2 * ROWS]
