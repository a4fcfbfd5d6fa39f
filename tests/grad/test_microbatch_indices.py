"""An index that names a row is the micro-batch's own, and any other is the whole batch's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import mesh
from jax import lax
from microbatch_rules import ROWS, check, errors, mean_of_parts, rule_and_result

from zero_jax import Zero


def of_scores(loss):
    """Gives `loss` two scores for each row, the rows' numbers, and a label from the data."""
    return lambda p, b: loss(
        jnp.sin(b["x"] @ p["w"]), jnp.arange(len(b["x"])), b["mask"].astype(int)
    )


def halves(i):
    return jnp.repeat(jnp.arange(2), len(i) // 2)


def loop(term):
    return of_scores(lambda s, i, y: lax.fori_loop(0, len(s), lambda i, t: t + term(s, i), 0.0))


def in_each_shard(loss):
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P()}
    return jax.shard_map(lambda p, b: lax.psum(loss(p, b), "data"), mesh=mesh(data=2), **specs)


def masked_mean(values, mask):
    return jnp.sum(values * mask[:, None]) / mask.sum()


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
    "one-hot by scatter": of_scores(
        lambda s, i, y: jnp.sum(s * jnp.zeros(s.shape).at[i, halves(i)].set(1))
    ),
    "mapped scatter": of_scores(
        lambda s, i, y: jax.vmap(lambda row, i: row.at[i // 9].set(0))(s, i).sum()
    ),
    "loop": loop(lambda s, i: s[i, i // 8]),
    "loop within the row": loop(lambda s, i: s[i].take(i // 8)),
    "loop from an offset of zero": loop(lambda s, i: i * s[i + 0].sum()),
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


def previous_input(p, b):
    i = jnp.arange(len(b["x"]))
    return jnp.where(i > 0, errors(p, b["x"] - b["x"][i - 1]), 0).mean()


def next_in_a_loop(s, i):
    return jnp.where(i < len(s) - 1, jnp.sum((s[i] - s[i + 1]) ** 2), 0) / (len(s) - 1)


INTERACTING = {
    "previous": of_scores(lambda s, i, y: masked_mean((s - s[i - 1]) ** 2, i > 0)),
    "previous input": previous_input,
    "previous row's label": of_scores(lambda s, i, y: s[i - 1, y].mean()),
    "next": of_scores(
        lambda s, i, y: masked_mean(s * s.take(i + 1, 0, mode="clip"), i < len(s) - 1)
    ),
    "next in a loop": loop(next_in_a_loop),
    "mirrored": of_scores(lambda s, i, y: jnp.mean(s * s[len(s) - 1 - i])),
    "first": of_scores(lambda s, i, y: jnp.mean(s * s[0 * i])),
    "named by the data": of_scores(lambda s, i, y: jnp.mean(s * s[y])),
}


@pytest.mark.parametrize("name", INTERACTING)
def test_rows_of_other_micro_batches_are_reported_as_interacting(name):
    rule, result = rule_and_result(INTERACTING[name])
    check(result, mean_of_parts(INTERACTING[name]))
    assert "ows interact in" in rule


def test_the_next_token_is_exact_where_a_mask_keeps_it_within_its_row():
    def loss(p, b):
        tokens, i = b["x"].ravel(), jnp.arange(b["x"].size)
        gaps = jnp.sin(p["discount"] * tokens) - jnp.take(tokens, i + 1, mode="clip")
        return jnp.where(i % 4 < 3, gaps**2, 0).sum()

    check(rule_and_result(loss)[1], loss)


def test_mirrored_rows_with_weights_by_position_are_refused():
    with pytest.raises(ValueError, match=r"cannot tell how .* combines the rows"):
        rule_and_result(of_scores(lambda s, i, y: jnp.sum(s[len(s) - 1 - i, 0] * i)))
