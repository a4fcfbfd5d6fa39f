"""Rows that are only moved, cut or weighted give the whole batch's loss. Those that meet do not."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, normal
from jax import lax
from microbatch_rules import in_each_shard, mean_of_parts, rule_and_result

ROWS, TOKENS, WIDTH, CLASSES = 16, 6, 8, 5
RNG = np.random.default_rng(0)
PARAMS = {"w": normal(0, WIDTH, WIDTH, scale=0.5), "head": normal(1, WIDTH, CLASSES, scale=0.5)}
BATCH = {
    "x": normal(2, ROWS, TOKENS, WIDTH),
    "y": RNG.integers(CLASSES, size=(ROWS, TOKENS), dtype=np.int32),
    "mask": np.float32(RNG.random((ROWS, TOKENS)) < np.linspace(0.9, 0.3, ROWS)[:, None]),
}
entropy = optax.softmax_cross_entropy_with_integer_labels


def hidden(p, x):
    return jnp.tanh(x @ p["w"])


def logits(p, x):
    return hidden(p, x) @ p["head"]


def errors(p, b):
    return entropy(logits(p, b["x"]), b["y"]).mean(1)


def masked(values, mask):
    return (values * mask).sum() / mask.sum()


def numbers(x):
    return jnp.arange(len(x))


def of(reduce):
    return lambda p, b: reduce(errors(p, b), b["mask"].mean(1) + 0.1)


def of_some(index, reduce=jnp.mean):
    return lambda p, b: reduce(errors(p, jax.tree.map(lambda x: x[index(len(x))], b)))


def of_tokens(loss):
    def flat(p, b):
        return loss(p, *(b[k].reshape(-1, *b[k].shape[2:]) for k in ("x", "y", "mask")))

    return flat


def by_position(e):
    return jnp.mean(numbers(e) * e)


def with_experts(p, x, y):
    h = hidden(p, x)
    for _ in range(2):
        expert = jnp.argmax(h[:, :2], -1)
        order, sizes = jnp.argsort(expert), jnp.bincount(expert, length=2)
        h += lax.ragged_dot(h[order], jnp.stack([p["w"], -p["w"]]), sizes)[jnp.argsort(order)]
    return entropy(h @ p["head"], y)


def with_fused_entropy(p, b):
    fused = jax.custom_vjp(lambda x, y: entropy(x, y))
    fused.defvjp(lambda x, y: jax.vjp(lambda x: entropy(x, y), x), lambda f, g: (*f(g), None))
    return fused(logits(p, b["x"][:, 0]), (numbers(b["x"]) < 5).astype(int)).sum()


def against_the_group(p, b):
    groups, rewards = b["y"][:, 0], b["x"][:, 0, 0]
    totals = jax.ops.segment_sum(rewards, groups, len(groups) // 2)
    return jnp.mean(errors(p, b) * (rewards - totals[groups]))


def with_two_towers(p, b):
    first, second = jnp.split(b["x"], 2)
    return entropy(jnp.concatenate([logits(p, first), 2 * logits(p, second)]), b["y"]).mean()


ON_ALL_ROWS = {
    "inputs but the first": of_some(lambda n: slice(1, None), jnp.sum),
    "first input": of_some(lambda n: slice(1)),
    "half of the inputs": of_some(lambda n: slice(n // 2)),
    "previous input by position": of_some(lambda n: jnp.arange(n) - 1, by_position),
    "reversed inputs by position": of_some(lambda n: slice(None, None, -1), by_position),
    "first input cleared": lambda p, b: errors(p, b | {"x": b["x"].at[0].set(0)}).sum(),
    "inputs over a triangle": lambda p, b: errors(
        p, b | {"x": b["x"] / jnp.tri(len(b["x"])).sum(1)[:, None, None]}
    ).sum(),
    "two towers": with_two_towers,
    "squares but the first": of(lambda e, m: masked(e[1:] ** 2, m[1:])),
    "two halves": of(lambda e, m: e[: len(e) // 2].mean() + 3 * e[len(e) // 2 :].mean()),
    "two halves by reshape": of(lambda e, m: e.reshape(2, -1).mean(1) @ np.float32([1, 3])),
    "first half by reshape": of(lambda e, m: e.reshape(2, -1)[0].sum()),
    "masked mean of each half": of(
        lambda e, m: jax.vmap(masked)(e.reshape(2, -1), m.reshape(2, -1)).sum()
    ),
    "logsumexp undone": of(lambda e, m: jnp.exp(jax.nn.logsumexp(e / 100))),
    "rolled by position": of(lambda e, m: by_position(jnp.roll(e, 1) ** 2)),
    "running sums": of(lambda e, m: jnp.cumsum(e).sum()),
    "permutation matrix": of(lambda e, m: by_position(jnp.sin(jnp.eye(len(e))[::-1] @ e))),
    "fixed buffer": of(lambda e, m: jnp.square(jnp.zeros(32).at[: len(e)].set(e)).sum()),
    "padding that is not zero": of(lambda e, m: jnp.exp(jnp.pad(e, (0, 2))).mean()),
    "padding in front": of(lambda e, m: jnp.concatenate([jnp.ones(2), e]).sum()),
    "repeat": of(lambda e, m: jnp.repeat(e, 2, total_repeat_length=2 * len(e)).sum()),
    "tiled index": of(lambda e, m: e[jnp.tile(numbers(e), 2)] @ jnp.arange(2.0 * len(e))),
    "traced linspace": lambda p, b: errors(p, b) @ jnp.linspace(p["w"][0, 0], 1, len(b["x"])),
    "linspace in a shard": in_each_shard(of(lambda e, m: e @ jnp.linspace(0, 1, len(e)))),
    "positions in a shard": in_each_shard(of(lambda e, m: by_position(e))),
    "rows that the batch names": lambda p, b: entropy(
        hidden(p, b["x"])[3 * b["y"][:, 0]] @ p["head"], b["y"]
    ).mean(),
    "every third": of(lambda e, m: e[::3].sum()),
    "first cleared": of(lambda e, m: e.at[0].set(0).sum()),
    "half tripled": of(lambda e, m: e.at[: len(e) // 2].multiply(3).sum()),
    "dynamic slice": of(lambda e, m: lax.dynamic_slice_in_dim(e, 1, len(e) // 2).sum()),
    "convolution": of(lambda e, m: jnp.convolve(e, np.float32([1, 2, 3]), "same").sum()),
    "rows as a kernel": of(
        lambda e, m: lax.conv(jnp.ones((1, 1, 5)), e[None, None], (1,), "SAME").sum()
    ),
    "moving average": of(lambda e, m: lax.scan(lambda c, x: (0.9 * c + x,) * 2, 0.0, e)[1].sum()),
    "labels by position in a custom derivative": with_fused_entropy,
    "against the group": against_the_group,
    "half after experts": of_tokens(lambda p, x, y, m: with_experts(p, x, y)[: len(x) // 2].sum()),
}


def in_three_pieces(reduce):
    def loss(p, x, y, mask):
        pieces = [z.reshape(3, -1, *z.shape[1:]) for z in (hidden(p, x), y, mask)]
        return reduce(lambda z: entropy(z[0] @ p["head"], z[1]) * z[2], pieces) / mask.sum()

    return of_tokens(loss)


def in_padded_chunks(pad):
    def loss(p, x, y, mask):
        def chunk(z):
            return jnp.where(z[1] != -100, entropy(z[0] @ p["head"], z[1].clip(0)), 0).sum()

        filled = (hidden(p, x), 0), (jnp.where(mask > 0, y, -100), -100)
        h, y = (pad(z, -len(z) % 20, fill).reshape(-1, 20, *z.shape[1:]) for z, fill in filled)
        return lax.map(chunk, (h, y)).sum() / (y >= 0).sum()

    return of_tokens(loss)


def over_split_tokens(join, term=lambda i, e, m: e * m):
    def loss(p, x, y, mask):
        pieces = zip(*(jnp.split(z, 3) for z in (hidden(p, x), y, mask)), strict=True)
        return join([term(i, entropy(h @ p["head"], y), m) for i, (h, y, m) in enumerate(pieces)])

    return of_tokens(loss)


def with_slices_in_the_model(p, x, y, mask):
    size = len(x) // 3
    h = [jax.nn.relu(jax.checkpoint(hidden)(p, x[i * size : (i + 1) * size])) for i in range(3)]
    return masked(entropy(jnp.concatenate(h) @ p["head"], y), mask)


def with_a_pipeline(p, b):
    def stages(w, x):
        first, received, outputs = lax.axis_index("stage") == 0, 0, []
        for piece in [*jnp.split(x, 2), 0]:
            outputs.append(jnp.tanh(jnp.where(first, piece, received) @ w[0]))
            received = lax.ppermute(outputs[-1], "stage", [(0, 1), (1, 0)])
        return jnp.concatenate(outputs[1:])

    weights = jnp.stack([p["w"], -p["w"]])
    h = jax.vmap(stages, (0, None), axis_name="stage")(weights[:, None], hidden(p, b["x"]))[1]
    return masked(entropy(h @ p["head"], b["y"]), b["mask"])


def with_pieces_in_the_model(p, x, y, mask):
    h = lax.map(lambda x: hidden(p, x), x.reshape(3, -1, WIDTH)).reshape(x.shape)
    return masked(entropy(h @ p["head"], y), mask)


def sorted_and_back(p, b):
    order = jnp.argsort(b["mask"].sum(1))
    return errors(p, jax.tree.map(lambda x: x[order], b))[jnp.argsort(order)]


def shifted_over_all_tokens(error):
    def loss(p, x, y, mask):
        return masked(error(p, hidden(p, x), y), (mask * (numbers(x) % TOKENS > 0))[1:])

    return of_tokens(loss)


def with_a_clipped_gradient(p, b):
    clip = jax.custom_vjp(lambda w: w)
    clip.defvjp(lambda w: (w, None), lambda _, g: (g.clip(-0.02, 0.02),))
    return errors(p | {"w": clip(p["w"])}, b).mean()


ON_ALL_ROWS |= {
    "learned discount": lambda p, b: (
        errors(p, b) @ jnp.cumprod(jnp.full(len(b["x"]), jax.nn.sigmoid(p["w"][0, 0])))
    ),
    "sorted table": lambda p, b: errors(p, b) @ jnp.sort(p["w"].ravel()[: len(b["x"])]),
    "sorted and back": lambda p, b: sorted_and_back(p, b) @ jnp.arange(len(b["x"]), dtype=float),
    "sorted and back under linspace": lambda p, b: jnp.sum(
        sorted_and_back(p, b) * jnp.linspace(1, 2, len(b["x"]))
    ),
    "next token": shifted_over_all_tokens(lambda p, h, y: entropy(h[:-1] @ p["head"], y[1:])),
    "next state": shifted_over_all_tokens(lambda p, h, y: jnp.square(h[:-1] - h[1:]).sum(1)),
    "next row predicted": lambda p, b: jnp.mean((hidden(p, b["x"][:-1]) - b["x"][1:]) ** 2),
    "logsumexp": of(lambda e, m: jax.nn.logsumexp(e)),
    "less the largest": of(lambda e, m: jnp.sum(jnp.log(jnp.exp(e - e.max())) + e.max())),
    "a weight for each half": lambda p, b: hidden(
        p, b["x"][:, 0] * jnp.repeat(p["w"][:2], len(b["x"]) // 2, 0)
    ).sum(),
    "clipped gradient of a weight": with_a_clipped_gradient,
    "split and weighted": over_split_tokens(
        lambda es: sum(map(jnp.sum, es)), lambda i, e, m: i * e
    ),
    "split and one left out": over_split_tokens(lambda es: sum(e.sum() for e in es[1:])),
    "split and one subtracted": over_split_tokens(
        lambda es: es[0].sum() + es[1].sum() - es[2].sum()
    ),
    "split into masked means": over_split_tokens(sum, lambda i, e, m: masked(e, m + 0.1)),
    "split and swapped": over_split_tokens(lambda es: by_position(jnp.concatenate(es[::-1]))),
}


def with_uneven_runs(p, b):
    rows, h = len(b["x"]), logits(p, jnp.concatenate([b["x"][:, 0], b["x"].reshape(-1, WIDTH)]))
    return entropy(h[:rows], b["y"][:, 0]).sum() + by_position(jnp.sin(h[rows:, 0]))


def over_edges(p, b):
    ends, h = (b["y"] + numbers(b["y"])[:, None] * TOKENS).ravel(), b["x"].reshape(-1, WIDTH)
    return logits(p, jax.ops.segment_sum(hidden(p, h)[ends], ends, len(h))).sum()


IN_MICROBATCHES = {
    "above the median": of(lambda e, m: jnp.sum(e * (m > jnp.median(m)))),
    "sorted triangle": of(lambda e, m: e @ jnp.sort(jnp.tri(len(e)).sum(1))),
    "uneven runs": with_uneven_runs,
    "edges within each row": over_edges,
    "first row's factors": lambda p, b: errors(p, b | {"x": b["x"] * b["x"][0]}).sum(),
    "diagonal of labels": lambda p, b: jnp.trace(logits(p, b["x"][:, 0])[:, b["y"][:, 0]]),
    "diagonal of a softplus": lambda p, b: of_views(
        lambda a, c: jnp.trace(jax.nn.softplus(a @ c.T))
    )(p, b),
    "labels rolled over all tokens": of_tokens(
        lambda p, x, y, m: masked(entropy(logits(p, x), jnp.roll(y, -1)), jnp.roll(m, -1))
    ),
    "the same as an index": of_tokens(
        lambda p, x, y, m: masked(logits(p, x)[numbers(x), jnp.roll(y, -1)], m)
    ),
    "count but the first": of(lambda e, m: e.sum() / m[1:].sum()),
    "mask without the first": of(lambda e, m: masked(e, m.at[0].set(0))),
    "running counts": of(lambda e, m: e @ jnp.cumsum(m)),
    "triangle": of(lambda e, m: masked(e, jnp.tri(len(e)).sum(1))),
    "padded and cut back": of(lambda e, m: masked(jnp.cos(jnp.pad(e, (0, 3)))[: len(e)], m)),
    "scan over pieces": in_three_pieces(
        lambda f, xs: lax.scan(lambda c, x: (c + f(x).sum(), None), 0.0, xs)[0]
    ),
    "map over pieces": in_three_pieces(lambda f, xs: lax.map(jax.checkpoint(f), xs).sum()),
    "split and added": over_split_tokens(lambda es: sum(e.sum() for e in es)),
    "split and joined": over_split_tokens(lambda es: by_position(jnp.concatenate(es))),
    "slices in the model": of_tokens(with_slices_in_the_model),
    "pipeline": with_a_pipeline,
    "pieces in the model": of_tokens(with_pieces_in_the_model),
    "chunks filled by pad": in_padded_chunks(
        lambda x, n, fill: jnp.pad(x, [(0, n)] + [(0, 0)] * (x.ndim - 1), constant_values=fill)
    ),
    "chunks filled by concatenate": in_padded_chunks(
        lambda x, n, fill: jnp.concatenate([x, jnp.full((n, *x.shape[1:]), fill, x.dtype)])
    ),
    "experts": of_tokens(lambda p, x, y, m: masked(with_experts(p, x, y), m)),
    "positions after experts": of_tokens(lambda p, x, y, m: by_position(with_experts(p, x, y))),
    "shuffled": of_some(lambda n: jax.random.permutation(jax.random.key(0), n), jnp.sum),
}


def of_views(loss):
    return lambda p, b: loss(hidden(p, b["x"][:, 0]), hidden(p, b["x"][:, 1]))


def normalized(h):
    return (h - h.mean(0)) / jnp.sqrt(h.var(0) + 1e-3)


def with_mixup(other):
    def loss(p, b):
        scores = logits(p, 0.7 * b["x"] + 0.3 * other(b["x"]))
        return 0.7 * entropy(scores, b["y"]).mean() + 0.3 * entropy(scores, other(b["y"])).mean()

    return loss


def off_the_diagonal(a, b):
    return masked((a @ b.T) ** 2, 1 - jnp.eye(len(a)))


def against_frozen_views(a, b):
    scores = a @ lax.stop_gradient(b).T
    return jax.nn.logsumexp(scores, 1).mean() - scores[numbers(a), numbers(a)].mean()


def until_the_norm_is_reached(e, m):
    steps = lax.while_loop(lambda k: jnp.linalg.norm(k * m) < 20, lambda k: k + 1, 0.0)
    return steps * e.mean()


SEPARATE = {
    "loop that stops by a norm": of(until_the_norm_is_reached),
    "contrastive sum": of_views(lambda a, b: entropy(a @ b.T, numbers(a)).sum()),
    "one-hot targets": of_views(
        lambda a, b: optax.softmax_cross_entropy(a @ b.T, jnp.eye(len(a))).mean()
    ),
    "frozen views": of_views(against_frozen_views),
    "mapped over rows": of_views(
        lambda a, b: lax.map(lambda x: entropy(b @ x[0], x[1]), (a, numbers(a))).mean()
    ),
    "python loop": of_views(lambda a, b: sum(jax.nn.logsumexp(b @ x) for x in a) / len(a)),
    "sigmoid": of_views(
        lambda a, b: jax.nn.softplus((1 - 2 * jnp.eye(len(a))) * (a @ b.T)).sum() / len(a)
    ),
    "ntxent": of_views(
        lambda a, b: optax.losses.ntxent(jnp.concatenate([a, b]), jnp.tile(numbers(a), 2))
    ),
    "off the diagonal": of_views(off_the_diagonal),
    "nearest": of_views(lambda a, b: jnp.abs(a[:, None] - b).sum(-1).min(1).mean()),
    "rolled negatives": of_views(lambda a, b: jnp.mean((a - jnp.roll(b, 1, 0)) ** 2)),
    "reversed negatives": of_views(lambda a, b: jax.nn.softplus((a * b[::-1]).sum(1)).mean()),
    "correlation": of_views(lambda a, b: jnp.sum((normalized(a).T @ normalized(b) / len(a)) ** 2)),
    "gathered views": in_each_shard(
        of_views(lambda a, b: jax.nn.logsumexp(a @ lax.all_gather(b, "data", tiled=True).T))
    ),
    "variance": of(lambda e, m: e.var()),
    "risk sets": of(lambda e, m: lax.cumlogsumexp(e[jnp.argsort(m)]).mean()),
    "mixup with the reverse": with_mixup(lambda x: x[::-1]),
    "mixup with the neighbour": with_mixup(lambda x: jnp.roll(x, 1, 0)),
    "mixup at random": with_mixup(lambda x: jax.random.permutation(jax.random.key(0), x)),
    "cutmix": lambda p, b: errors(p, b | {"x": b["x"].at[:, :2].set(b["x"][::-1, :2])}).mean(),
    "contrastive after batch norm": lambda p, b: of_views(
        lambda a, c: entropy(
            (normalized(a) @ p["w"]) @ (normalized(c) @ p["w"]).T, numbers(a)
        ).mean()
    )(p, b),
}


@pytest.mark.long
@pytest.mark.parametrize("name", ON_ALL_ROWS | IN_MICROBATCHES)
def test_the_loss_is_that_of_the_whole_batch(name):
    loss = (ON_ALL_ROWS | IN_MICROBATCHES)[name]
    rule, result = rule_and_result(loss, params=PARAMS, batch=BATCH)
    assert_close(result, jax.jit(jax.value_and_grad(loss))(PARAMS, BATCH))
    assert ("on all rows at once" in rule) == (name in ON_ALL_ROWS)


@pytest.mark.long
@pytest.mark.parametrize("name", SEPARATE)
def test_where_rows_meet_the_parts_stay_separate(name):
    rule, result = rule_and_result(SEPARATE[name], params=PARAMS, batch=BATCH)
    assert_close(result, jax.jit(jax.value_and_grad(mean_of_parts(SEPARATE[name])))(PARAMS, BATCH))
    assert "ows interact in" in rule
