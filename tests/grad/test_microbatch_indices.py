"""An index that names a row is the micro-batch's own, and any other is the whole batch's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import mesh
from jax import lax
from jax.scipy.ndimage import map_coordinates
from microbatch_rules import (
    BATCH,
    PARAMS,
    ROWS,
    check,
    errors,
    in_each_shard,
    mean_of_parts,
    rule_and_result,
)

from zero_jax import Zero, report


def of_scores(loss):
    """Gives `loss` two scores for each row, the rows' numbers, and a label from the data."""
    return lambda p, b: loss(
        jnp.sin(b["x"] @ p["w"]), jnp.arange(len(b["x"])), b["mask"].astype(int)
    )


def halves(i):
    return jnp.repeat(jnp.arange(2), len(i) // 2)


def loop(term):
    return of_scores(lambda s, i, y: lax.fori_loop(0, len(s), lambda i, t: t + term(s, i), 0.0))


def masked_mean(values, mask):
    return jnp.sum(values * mask[:, None]) / mask.sum()


def over_pairs(s, i, y):
    step = lambda i, _: (i + 2, i * s[i] @ s[i + 1])  # noqa: E731
    return lax.scan(step, 0, length=len(s) // 2)[1].sum()


EXACT = {
    "labels from the data": of_scores(lambda s, i, y: s[i, y].sum()),
    "flat labels": of_scores(lambda s, i, y: s.ravel()[2 * i + y].sum()),
    "labels by position": of_scores(lambda s, i, y: s[i, (i < 5).astype(int)].sum()),
    "labels by half": of_scores(lambda s, i, y: s[i, halves(i)].sum()),
    "numpy labels": of_scores(
        lambda s, i, y: s[np.arange(len(s)), np.repeat([0, 1], len(s) // 2)].sum()
    ),
    "labels of both": of_scores(lambda s, i, y: s[i, jnp.where(i < 5, 0, y)].sum()),
    "two columns": of_scores(lambda s, i, y: jnp.stack([s, s**2], 1)[i, halves(i), y].sum()),
    "two runs": of_scores(
        lambda s, i, y: jnp.concatenate([s, s**2])[
            jnp.arange(2 * len(s)), jnp.repeat(jnp.arange(2), len(s))
        ].sum()
    ),
    "scatter": of_scores(lambda s, i, y: s.at[i, (i < 5).astype(int)].set(1).sum()),
    "subtracted": of_scores(lambda s, i, y: jnp.sum(s.at[i, (i < 5).astype(int)].subtract(1) ** 2)),
    "one-hot by scatter": of_scores(
        lambda s, i, y: jnp.sum(s * jnp.zeros(s.shape).at[i, halves(i)].set(1))
    ),
    "mapped scatter": of_scores(
        lambda s, i, y: jax.vmap(lambda row, i: row.at[i // 9].set(0))(s, i).sum()
    ),
    "loop": loop(lambda s, i: s[i, i // 8]),
    "loop within the row": loop(lambda s, i: s[i].take(i // 8)),
    "loop from an offset of zero": loop(lambda s, i: i * s[i + 0].sum()),
    "loop over pairs": of_scores(over_pairs),
    "mapped with a remainder": of_scores(
        lambda s, i, y: lax.map(lambda i: s[i, y[i]], i, batch_size=3).sum()
    ),
    "each row twice": of_scores(lambda s, i, y: s[jnp.tile(i, 2)].sum()),
    "partners": of_scores(lambda s, i, y: masked_mean(s * s[i ^ 1], i < 11)),
    "time major": of_scores(lambda s, i, y: s.T.ravel()[i[:, None] + len(s) * jnp.arange(2)].sum()),
    "labels in a shard": in_each_shard(of_scores(lambda s, i, y: s[i, y].sum())),
    "trace in a shard": in_each_shard(of_scores(lambda s, i, y: jnp.trace(s @ s.T))),
    "diagonal in a shard": in_each_shard(of_scores(lambda s, i, y: (s @ s.T)[i, i].sum())),
}


@pytest.mark.parametrize("name", EXACT)
def test_the_loss_is_that_of_the_whole_batch(name):
    rule, result = rule_and_result(EXACT[name])
    check(result, EXACT[name])
    assert rule.startswith("The loss is reduced over the whole batch")


@pytest.mark.parametrize("name", ["labels by position", "labels of both", "scatter", "loop"])
@pytest.mark.parametrize(
    ("zero", "parts"),
    [(Zero(0, mesh(data=1)), ROWS), (Zero(1, mesh(True, data=4)), 2)],
    ids=["one row", "explicit"],
)
@pytest.mark.long
def test_on_other_meshes(name, zero, parts):
    check(rule_and_result(EXACT[name], zero, parts)[1], EXACT[name])


def next_in_a_loop(s, i):
    return jnp.where(i < len(s) - 1, jnp.sum((s[i] - s[i + 1]) ** 2), 0) / (len(s) - 1)


INTERACTING = {
    "previous": of_scores(lambda s, i, y: jnp.mean((s - s[i - 1]) ** 2)),
    "next": of_scores(lambda s, i, y: jnp.mean(s * s.take(i + 1, 0, mode="clip"))),
    "written to the next": of_scores(lambda s, i, y: jnp.mean(s * s.at[i + 1].set(s))),
    "mirrored": of_scores(lambda s, i, y: jnp.mean(s * s[len(s) - 1 - i])),
    "first": of_scores(lambda s, i, y: jnp.mean(s * s[0 * i])),
    "rotated by the data": of_scores(lambda s, i, y: jnp.mean(s * s[(i + y) % len(s)])),
    "named by the data": of_scores(lambda s, i, y: jnp.mean(s * s[y])),
}


@pytest.mark.parametrize("name", INTERACTING)
def test_rows_of_other_micro_batches_are_reported_as_interacting(name):
    rule, result = rule_and_result(INTERACTING[name])
    check(result, mean_of_parts(INTERACTING[name]))
    assert "ows interact in" in rule and f"{__file__}:" in rule


def next_token(s, i, y):
    gaps = s.ravel() - s.take(jnp.arange(s.size) + 1, mode="clip")
    return gaps.reshape(s.shape)[:, 0] ** 2 @ jnp.linspace(0, 1, len(s))


ACROSS = {
    "next token": of_scores(next_token),
    "interpolated": of_scores(lambda s, i, y: jnp.sum(i * map_coordinates(s, [i, y / 2], order=1))),
    "padded rows": of_scores(lambda s, i, y: masked_mean(s[jnp.minimum(i, 12)], i < 13)),
    "previous row's label": of_scores(lambda s, i, y: s[i - 1, y].mean()),
    "previous by position": of_scores(lambda s, i, y: jnp.mean(i * s[i - 1, 0])),
    "steps by position": of_scores(lambda s, i, y: jnp.mean(i * (s - s[i - 1])[:, 0] ** 2)),
    "moved by the data": of_scores(lambda s, i, y: s.take(i + y, 0, mode="clip").sum()),
    "next in a loop": loop(next_in_a_loop),
}


@pytest.mark.parametrize("name", ACROSS)
def test_they_are_reached_if_they_are_masked_or_only_added_or_weighted_by_position(name):
    check(rule_and_result(ACROSS[name])[1], ACROSS[name])


def test_an_index_that_only_aux_reads_is_not_reported():
    def loss(p, b):
        e = errors(p, b["x"])
        return e.sum(), e[jnp.arange(len(e)) - 1]

    zero = Zero(0, mesh(data=1))
    step = zero.value_and_grad(loss, has_aux=True, microbatches=2)
    (rule,) = report(zero, step, zero.shard(PARAMS), BATCH).accumulation
    assert rule.startswith("The loss is reduced over the whole batch")
