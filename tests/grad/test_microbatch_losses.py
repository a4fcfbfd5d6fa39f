"""However a loss reduces its rows, micro-batches give the whole batch's loss and gradient."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_close, mesh, normal
from jax import lax
from jax.experimental import io_callback
from jax.experimental import pallas as pl

import zero_jax
from zero_jax import Zero

ROWS, TOKENS, CLASSES, PARTS = 16, 6, 5, 4
PARAMS = {"w": normal(0, 8, CLASSES, scale=0.5), "s": np.float32(0.3)}
MASK = np.random.default_rng(1).random((ROWS, TOKENS)) < np.linspace(0.9, 0.2, ROWS)[:, None]
MASK[4:8] = False  # One micro-batch is all padding.
BATCH = {
    "x": normal(2, ROWS, TOKENS, 8),
    "y": np.random.default_rng(3).integers(CLASSES, size=(ROWS, TOKENS), dtype=np.int32),
    "mask": MASK.astype(np.float32),
}
MESH = mesh(data=2)


def errors(p, b):
    return optax.softmax_cross_entropy_with_integer_labels(b["x"] @ p["w"], b["y"])


def masked(values, mask):
    return (values * mask).sum() / mask.sum()


def over_named_rows(e, m):
    count = lax.pmax(m.sum(), "rows") + lax.pmin(m.sum(), "rows") + lax.pmean(m.sum(), "rows")
    return lax.psum((e * m).sum(), "rows") / count


def by_token(b):
    return jax.tree.map(lambda x: x.swapaxes(0, 1), b)


def in_chunks(b):
    return jax.tree.map(lambda x: x.reshape(-1, 3, *x.shape[2:]), b)


def scan_of_sums(p, b, chunks):
    def step(carry, chunk):
        return (
            carry[0] + (errors(p, chunk) * chunk["mask"]).sum(),
            carry[1] + chunk["mask"].sum(),
        ), None

    (total, count), _ = lax.scan(jax.checkpoint(step), (0.0, 0.0), chunks(b))
    return total / count


def scan_of_means(p, b):
    step = lambda total, chunk: (total + masked(errors(p, chunk), chunk["mask"]), None)  # noqa: E731
    return lax.scan(step, 1.0, by_token(b))[0]


def loop_over_rows(p, b):
    def add(i, total):
        row = jax.tree.map(lambda x: x[i], b)
        return total + (errors(p, row) * row["mask"]).sum() / b["mask"].sum()

    return lax.fori_loop(0, len(b["x"]), add, 2.0)


def with_own_gradient(reduce):
    @jax.custom_vjp
    def fused(values, mask):
        return reduce(values, mask)

    def backward(residuals, g):
        return 2 * g * jax.grad(reduce)(*residuals), None

    fused.defvjp(lambda *args: (fused(*args), args), backward)
    return lambda p, b: fused(errors(p, b), b["mask"])


def with_the_size_in_the_rule(e, m):
    scale = jax.custom_vjp(lambda e: e)
    scale.defvjp(lambda e: (e, None), lambda _, g: (g / len(g),))
    return scale(e).sum()


def with_a_count_in_the_rule(e, m):
    scale = jax.custom_vjp(lambda e, m: e)
    scale.defvjp(lambda e, m: (e, m), lambda m, g: (g * m / m.sum(), None))
    return scale(e, m).sum()


def with_tangent(rule, fn=lambda e, m: e, kind="jvp"):
    """Gives `fn(e, m)` the derivative `rule(tangent, m)`."""
    if kind == "jvp":
        custom = jax.custom_jvp(fn)
        custom.defjvp(lambda xs, dots: (fn(*xs), rule(dots[0], xs[1])))
        return custom
    custom = jax.custom_vjp(fn)
    custom.defvjp(
        lambda *xs: (fn(*xs), xs),
        lambda xs, g: (*jax.vjp(lambda t: rule(t, xs[1]), xs[0])[1](g), None),
    )
    return custom


def over_the_count(x, mask):
    return x / mask.sum()


def with_a_count_in_rules_before_a_layer(p, b):
    scaled = with_tangent(over_the_count)
    x = with_tangent(jnp.divide, kind="vjp")(b["x"] * p["s"], b["mask"].sum())
    return errors({"w": scaled(p["w"], b["mask"])}, b | {"x": scaled(x, b["mask"]) + x}).sum()


def with_a_count_and_a_clip_in_the_rule(p, b):
    def backward(saved, g):
        w, x, mask = saved
        g = jnp.clip(g / mask.sum(), -0.005, 0.005)
        return jnp.einsum("btd,btc->dc", x, g) + 0.1 * w, g @ w.T, None

    layer = jax.custom_vjp(lambda w, x, mask: x @ w)
    layer.defvjp(lambda *xs: (layer(*xs), xs), backward)
    return jnp.sin(layer(p["w"], b["x"] * p["s"], b["mask"])).sum()


def with_a_rule_that_calls_its_function(e, m):
    weigh = jax.custom_vjp(lambda e, m: e * (m / m.sum(0)))
    weigh.defvjp(lambda e, m: (weigh(e, m), m), lambda m, g: (2 * weigh(g, m), None))
    return weigh(e, m).sum()


def with_a_fused_head(p, b):
    def head(w, x, b):
        weights = b["mask"] / b["mask"].mean()
        return jnp.mean(errors({"w": w}, b | {"x": x}) * weights) + penalty({"w": w})

    fused = jax.custom_vjp(head)
    fused.defvjp(
        jax.value_and_grad(head, (0, 1)),
        lambda grads, g: (2 * g * grads[0], 3 * g * grads[1], None),
    )
    return fused(p["w"], jnp.tanh(b["x"] * p["s"]), b)


def with_count_as_operand(p, b):
    mean = jax.custom_vjp(lambda values, count: values.sum() / count)
    mean.defvjp(lambda *xs: (mean(*xs), xs), lambda xs, g: (jnp.full_like(xs[0], g / xs[1]), None))
    return mean(errors(p, b) * b["mask"], b["mask"].sum())


def with_decay_in_the_rule(p, b):
    decay = jax.custom_vjp(lambda w: w)
    decay.defvjp(lambda w: (w, w), lambda w, g: (g + 0.1 * w,))
    return masked(errors(p | {"w": decay(p["w"])}, b), b["mask"])


def with_a_loss_attached(p, b):
    attach = jax.custom_vjp(lambda values, _: values)
    attach.defvjp(lambda values, _: (values, None), lambda _, g: (g, jnp.ones(())))
    return masked(attach(errors(p, b), jnp.mean((b["x"] @ p["w"]) ** 2)), b["mask"])


def in_padded_chunks(p, b):
    def chunks(x):
        x = x.reshape(-1, *x.shape[2:])
        return jnp.pad(x, [(0, -len(x) % 32)] + [(0, 0)] * (x.ndim - 1)).reshape(
            -1, 32, *x.shape[1:]
        )

    return scan_of_sums(p, b, lambda b: jax.tree.map(chunks, b))


def over_a_size_that_is_known_early(e, m):
    with jax.ensure_compile_time_eval():
        size = jnp.prod(jnp.array(e.shape))
    return e.sum() / size


def chosen_and_rejected(p, b):
    scores = jnp.tanh(jnp.concatenate([b["x"][:, 0], b["x"][:, 1]]) @ p["w"]).sum(-1)
    return masked(jax.nn.softplus(scores[: len(b["x"])] - scores[len(b["x"]) :]), b["mask"][:, 0])


def by_position(p, b):
    steps = jnp.arange(len(b["x"])) * 100 // len(b["x"])
    x = b["x"] * jnp.linspace(0.1, 0.9, 100)[steps][:, None, None]
    return jnp.mean(errors(p, b | {"x": x}) * steps[:, None])


def by_device(p, b):
    def local(values, mask):
        return lax.psum((values * mask).sum(), "data") / lax.psum(mask.sum(), "data")

    split = jax.shard_map(local, mesh=MESH, in_specs=jax.P("data"), out_specs=jax.P())
    return split(errors(p, b), b["mask"])


def picked_by_row(p, b):
    logits = jax.nn.log_softmax(b["x"][:, 0] @ p["w"])
    return -masked(logits[jnp.arange(len(logits)), b["y"][:, 0]], b["mask"][:, 0])


def by_class(p, b):
    def sums(x):
        return jax.ops.segment_sum(x.ravel(), b["y"].ravel(), CLASSES)

    return jnp.mean(sums(errors(p, b) * b["mask"]) / jnp.maximum(sums(b["mask"]), 1))


def mapped(size):
    def loss(p, b):
        def token(args):
            e = jax.jit(errors)(p, args)
            return e * args["mask"] / b["mask"].sum(), e / len(b["x"])

        tokens = b | {"x": jnp.tanh(b["x"] * p["s"])}
        tokens = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tokens)
        return sum(map(jnp.sum, lax.map(token, tokens, batch_size=size)))

    return loss


def padded_if_needed(p, b):
    """Of 96 tokens in chunks of 16, only a micro-batch's 24 leave a remainder."""
    b = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), b)
    if extra := -len(b["x"]) % 16:
        b = jax.tree.map(lambda x: jnp.pad(x, [(0, extra)] + [(0, 0)] * (x.ndim - 1)), b)
    return scan_of_sums(p, jax.tree.map(lambda x: x.reshape(-1, 16, *x.shape[1:]), b), lambda b: b)


def padded_for_a_layer(p, b):
    x = b["x"].reshape(-1, 8)
    h = (jnp.pad(x, ((0, -len(x) % 16), (0, 0))) @ p["w"])[: len(x)]
    return masked(jnp.tanh(h).sum(1), b["mask"].ravel())


def pairs(rows, dtype=float):
    return jax.nn.one_hot(jnp.arange(rows) // 2, rows // 2, dtype=dtype)


def penalty(p):
    return 0.1 * jnp.sum(p["w"] ** 2)


def of(reduce):
    return lambda p, b: reduce(errors(p, b), b["mask"])


def real_and_fake(p, b):
    scores = (jnp.concatenate([b["x"][:, 0], b["x"][:, 1]]) @ p["w"]).sum(-1)
    return optax.sigmoid_binary_cross_entropy(scores, jnp.arange(len(scores)) < len(b["x"])).mean()


LINEAR = {
    "mean": of(lambda e, m: e.mean()),
    "sum": of(lambda e, m: e.sum()),
    "mean of sums": of(lambda e, m: e.sum(1).mean()),
    "sum of means": of(lambda e, m: e.mean(1).sum()),
    "sum of column means": of(lambda e, m: e.mean(0).sum()),
    "over len": of(lambda e, m: e.sum() / len(e)),
    "over len first": of(lambda e, m: (e / len(e)).sum()),
    "over len before a square": of(lambda e, m: jnp.sum((e / np.sqrt(len(e))) ** 2)),
    "over a fixed number": of(lambda e, m: e.sum() / (ROWS // PARTS)),
    "numpy weights": of(lambda e, m: np.full(len(e), 1 / len(e), np.float32) @ e.sum(1)),
    "masked mean": of(masked),
    "times the inverse": of(lambda e, m: (e * m).sum() * (1 / (m.sum() + 1e-8))),
    "where=": of(lambda e, m: jnp.mean(e, where=m > 0)),
    "average": of(lambda e, m: jnp.average(e, weights=m)),
    "ratio of means": of(lambda e, m: (e * m).mean() / m.mean()),
    "vdot": of(lambda e, m: jnp.vdot(e, m) / jnp.count_nonzero(m)),
    "einsum": of(lambda e, m: jnp.einsum("bt,bt->", e, m) / jnp.maximum(m.sum(), 1)),
    "weights first": of(lambda e, m: jnp.sum(e * (m / m.sum()))),
    "weights twice": of(lambda e, m: masked(e, m / m.sum())),
    "guarded": of(lambda e, m: jnp.where(m.any(), masked(e, m), 0)),
    "by column": of(lambda e, m: jnp.mean((e * m).sum(0) / m.sum(0))),
    "by row": of(lambda e, m: masked((e * m).sum(1) / m.sum(1).clip(1), m.any(1))),
    "first rows": of(lambda e, m: masked(e.sum(1), jnp.arange(len(e)) < 11)),
    "advantages": of(lambda e, m: jnp.mean(e * (m - m.mean()) / m.std())),
    "stacked terms": of(
        lambda e, m: jnp.stack([masked(e, m), e.mean(), e.sum()]) @ jnp.arange(3.0)
    ),
    "jit": jax.jit(of(masked)),
    "remat": jax.checkpoint(of(masked)),
    "cond": of(lambda e, m: lax.cond(m.sum() > 0, masked, lambda *_: 7.0, e, m)),
    "vmap": lambda p, b: jax.vmap(errors, (None, 0))(p, b).sum(),
    "collectives under vmap": of(jax.vmap(over_named_rows, out_axes=None, axis_name="rows")),
    "map": lambda p, b: masked(lax.map(lambda row: errors(p, row), b), b["mask"]),
    "map with a remainder": mapped(7),
    "map with a remainder in micro-batches only": mapped(16),
    "map in chunks larger than a micro-batch": mapped(50),
    "pairs by one-hot": of(lambda e, m: masked(jnp.sin(pairs(len(e)).T @ e), pairs(len(e)).T @ m)),
    "pairs by where": of(
        lambda e, m: jnp.sin(jnp.where(pairs(len(e), bool), e[:, :1], 0).sum(0)).sum()
    ),
    "pairs by numpy": of(
        lambda e, m: jnp.sin(np.kron(np.eye(len(e) // 2), [1, -1]) / len(e) @ e).sum()
    ),
    "pairs by segment": of(
        lambda e, m: jnp.sin(jax.ops.segment_sum(e, jnp.arange(len(e)) // 2, len(e) // 2)).sum()
    ),
    "scan over tokens": lambda p, b: scan_of_sums(p, b, by_token),
    "scan over chunks": lambda p, b: scan_of_sums(p, b, in_chunks),
    "scan of means": scan_of_means,
    "loop over rows": loop_over_rows,
    "custom sum": with_own_gradient(lambda e, m: (e * m).sum()),
    "custom mean": with_own_gradient(masked),
    "custom guarded mean": with_own_gradient(lambda e, m: (e * m).sum() / m.sum().clip(1)),
    "custom two terms": with_own_gradient(
        lambda e, m: ((e * m).sum() + (e * e * m).sum()) / m.sum()
    ),
    "custom with its count": with_count_as_operand,
    "custom weights first": with_own_gradient(lambda e, m: jnp.sum(e * (m / m.sum()))),
    "custom weights by column": of(with_a_rule_that_calls_its_function),
    "custom head": with_a_fused_head,
    "size in a rule": of(with_the_size_in_the_rule),
    "count in a rule": of(with_a_count_in_the_rule),
    "size in a forward rule": of(lambda e, m: with_tangent(lambda t, _: t / len(t))(e, m).sum()),
    "size in the rule of a row": of(
        lambda e, m: lax.map(lambda x: with_tangent(lambda t, _: t / len(e))(*x), (e, m)).sum()
    ),
    "count in rules before a layer": with_a_count_in_rules_before_a_layer,
    "count and a clip in a rule": with_a_count_and_a_clip_in_the_rule,
    "sum with the rule of a mean": of(with_tangent(masked, lambda e, m: (e * m).sum())),
    "mean with the rule of a sum": of(with_tangent(lambda t, m: t.sum(), masked, "vjp")),
    "root of the count in a rule": of(
        with_tangent(lambda t, m: (t * m).sum() / jnp.sqrt(m.sum()), masked, "vjp")
    ),
    "decay in a rule": with_decay_in_the_rule,
    "loss attached by a rule": with_a_loss_attached,
    "padded if needed": padded_if_needed,
    "padded for a layer": padded_for_a_layer,
    "with an empty slice": of(lambda e, m: jnp.concatenate([e[:, :0], e], 1).sum()),
    "padded chunks": in_padded_chunks,
    "size known early": of(over_a_size_that_is_known_early),
    "chosen and rejected": chosen_and_rejected,
    "by position": by_position,
    "labels by position in two halves": real_and_fake,
    "time major constants": of(
        lambda e, m: jnp.mean(e.T.ravel() * np.repeat(range(TOKENS), len(e)))
    ),
    "weights before a matrix": of(lambda e, m: jnp.sum(e * m / m.sum() @ normal(4, TOKENS, 3))),
    "weights along tokens": of(lambda e, m: jnp.sum(e * jnp.flip(m / m.sum(), 1).at[:, 0].set(0))),
    "shard_map": by_device,
    "picked by row": picked_by_row,
    "by class": by_class,
    "sum and penalty": lambda p, b: errors(p, b).sum() + penalty(p),
    "masked mean and penalty": lambda p, b: masked(errors(p, b), b["mask"]) + penalty(p),
    "penalty in each row": lambda p, b: jnp.sum(errors(p, b) + penalty(p)),
    "penalty over the count": lambda p, b: (errors(p, b).sum() + penalty(p)) / b["mask"].sum(),
    "learned scale": lambda p, b: jnp.exp(-p["s"]) * masked(errors(p, b), b["mask"]) + p["s"],
    "psum in each row": of(lambda e, m: jax.vmap(over_named_rows, axis_name="rows")(e, m).mean()),
    "last of a running sum": of(lambda e, m: jnp.cumsum(e * m)[-1] / jnp.cumsum(m, 0)[-1].sum()),
    "first copy of a psum": of(lambda e, m: jax.vmap(over_named_rows, axis_name="rows")(e, m)[0]),
    "one window": of(
        lambda e, m: lax.reduce_window(e, 0.0, lax.add, e.shape, (1, 1), "VALID").sum()
    ),
    "lax.reduce": of(lambda e, m: lax.reduce(e, 0.0, lambda a, b: a + b, (0, 1))),
    "correlation": of(lambda e, m: jnp.correlate(e.ravel(), m.ravel(), "valid")[0]),
    "trace": of(lambda e, m: jnp.trace(e @ m.T) / m.sum()),
    "diagonal": lambda p, b: masked(jnp.diag(jnp.tanh(similarities(p, b))), b["mask"][:, 0]),
    "trace of distances": of(lambda e, m: jnp.trace(jnp.square(e[:, None] - m).sum(-1))),
    "penalty alone": lambda p, b: penalty(p),
}
# These need the model's own results first.
NONLINEAR = {
    "root": of(lambda e, m: jnp.sqrt(masked(e, m))),
    "custom root": with_own_gradient(lambda e, m: jnp.sqrt(masked(e, m))),
    "count in the rule of a sum": of(lambda e, m: with_tangent(over_the_count)(e.sum(), m)),
    "rule that divides by the loss": of(
        lambda e, m: with_tangent(jnp.divide)(e.mean(), lax.stop_gradient(e.mean()) + 0 * e.sum())
    ),
    "norm": of(lambda e, m: jnp.linalg.norm(e) ** 2 / e.size),
    "nanmean": of(lambda e, m: jnp.nanmean(jnp.where(m > 0, e, jnp.nan))),
    "hard examples": of(lambda e, m: masked(e, e > 1.5)),
    "product of means": of(lambda e, m: jnp.sum(e.mean(0) * (e**2).mean(0))),
}


def rule_and_result(zero, loss, parts=PARTS, batch=BATCH):
    step = jax.jit(zero.value_and_grad(loss, microbatches=parts))
    args = zero.shard(PARAMS), zero.shard_batch(batch)
    (rule,) = zero_jax.report(zero, step, *args).accumulation
    return rule, step(*args)


def check(result, expected):
    assert_close(result[0], expected[0])
    assert_close(result[1], expected[1])


@pytest.mark.parametrize("name", LINEAR | NONLINEAR)
@pytest.mark.long
def test_a_loss_is_that_of_the_whole_batch(name):
    loss = (LINEAR | NONLINEAR)[name]
    rule, result = rule_and_result(Zero(3, MESH), loss)
    check(result, jax.jit(jax.value_and_grad(loss))(PARAMS, BATCH))
    assert rule.startswith("The loss is reduced over the whole batch")
    assert ("forward pass runs 2 times" in rule) == (name in NONLINEAR)


@pytest.mark.parametrize(
    "name", ["mean", "where=", "einsum", "weights first", "first rows", "picked by row", "norm"]
)
@pytest.mark.parametrize(
    ("zero", "parts"),
    [(Zero(0, mesh(data=1)), ROWS), (Zero(1, mesh(True, data=4)), 2)],
    ids=["one row", "explicit"],
)
@pytest.mark.long
def test_on_other_meshes(name, zero, parts):
    loss = (LINEAR | NONLINEAR)[name]
    check(rule_and_result(zero, loss, parts)[1], jax.jit(jax.value_and_grad(loss))(PARAMS, BATCH))


def test_copies_of_a_mean_may_be_summed_again():
    loss = of(lambda e, m: jnp.sqrt(jnp.full(len(e), masked(e, m)).sum()))
    check(rule_and_result(Zero(3, MESH), loss)[1], jax.value_and_grad(loss)(PARAMS, BATCH))


def test_a_model_with_explicit_types():
    def loss(p, b):
        logits = jnp.einsum("btd,dc->btc", b["x"], p["w"], out_sharding=jax.P("data"))
        return masked(jnp.sum(logits**2, -1), b["mask"])

    zero = Zero(3, mesh(True, data=2))
    with jax.set_mesh(zero.mesh):
        result = rule_and_result(zero, loss)[1]
        expected = jax.value_and_grad(loss)(PARAMS, zero.shard_batch(BATCH))
    check(result, expected)


def normalized(h):
    return (h - h.mean(0)) / h.std(0)


def similarities(p, b):
    return (b["x"][:, 0] @ p["w"]) @ (b["x"][:, 1] @ p["w"]).T


def contrastive(p, b):
    scores = similarities(p, b)
    return optax.softmax_cross_entropy_with_integer_labels(scores, jnp.arange(len(scores))).mean()


def reconstruction(p, b):
    x = b["x"] - b["x"].mean(0)
    return jnp.mean((x @ p["w"] @ p["w"].T - x) ** 2)


INTERACTING = {
    "centred input and target": reconstruction,
    "softmax before a matrix": of(
        lambda e, m: jnp.sum(e * jax.nn.softmax(e, 0) @ normal(4, TOKENS, 3))
    ),
    "next row": of(lambda e, m: jnp.mean(e * e[(jnp.arange(len(e)) + 1) % len(e)])),
    "hardest quarter": of(lambda e, m: lax.top_k(e.ravel(), e.size // 4)[0].mean()),
    "batch norm": lambda p, b: jnp.mean(jnp.tanh(normalized(b["x"] @ p["w"]) + 1)),
    "batch norm of the input": lambda p, b: jnp.mean(jnp.tanh(normalized(b["x"]) @ p["w"] + 1)),
    "contrastive": contrastive,
    "mean of pairs": lambda p, b: jnp.tanh(similarities(p, b)).mean(1).mean(),
    "pairs over len": lambda p, b: jnp.tanh(similarities(p, b)).sum() / len(b["x"]),
    "softmax over rows": of(lambda e, m: jnp.sum(e * jax.nn.softmax(e, 0))),
    "copies times rows": of(lambda e, m: jnp.full(len(e), e.mean()) @ e[:, 0] / len(e)),
    "sum of pairs": lambda p, b: similarities(p, b).sum(),
    "diagonal of a softmax": lambda p, b: jnp.trace(jax.nn.log_softmax(similarities(p, b))),
    "beside the diagonal": lambda p, b: jnp.diag(similarities(p, b), 1).sum(),
    "contrastive, row by row": lambda p, b: sum(
        jax.nn.logsumexp(row) - row[i] for i, row in enumerate(similarities(p, b))
    ),
    "median": of(lambda e, m: jnp.median(e)),
    "sum of squared steps": of(lambda e, m: jnp.sum(jnp.diff(e, axis=0) ** 2)),
    "maximum": of(lambda e, m: e.max()),
    "neighbours": of(lambda e, m: jnp.mean(jnp.diff(e, axis=0) ** 2)),
    "halves": of(lambda e, m: jnp.mean(jnp.tanh(jnp.subtract(*jnp.split(e, 2))))),
    "running sum": of(lambda e, m: jnp.mean(jnp.cumsum(e, 0) ** 2)),
}


def mean_of_parts(loss):
    def part(i):
        return jax.tree.map(lambda x: np.split(x, PARTS)[i], BATCH)

    return lambda p: sum(loss(p, part(i)) for i in range(PARTS)) / PARTS


@pytest.mark.parametrize("name", INTERACTING)
def test_where_rows_interact_the_parts_stay_separate(name):
    rule, result = rule_and_result(Zero(3, MESH), INTERACTING[name])
    check(result, jax.jit(jax.value_and_grad(mean_of_parts(INTERACTING[name])))(PARAMS))
    assert "ows interact in" in rule
    assert f"{__file__}:" in rule or "optax" in rule


GROUPED = {
    "halves by reshape": of(lambda e, m: jnp.mean(jnp.tanh(jnp.subtract(*e.reshape(2, -1))))),
    "halves by one-hot": of(lambda e, m: jnp.sin(jnp.tile(jnp.eye(len(e) // 2), (1, 2)) @ e).sum()),
    "groups that the data names": lambda p, b: jnp.mean(
        jnp.sin(jax.ops.segment_sum(errors(p, b), b["y"][:, 0], len(b["y"]) // 2))
    ),
}


@pytest.mark.parametrize("name", GROUPED)
def test_groups_may_span_micro_batches(name):
    expected = jax.jit(jax.value_and_grad(GROUPED[name]))(PARAMS, BATCH)
    check(rule_and_result(Zero(3, MESH), GROUPED[name])[1], expected)


def in_a_kernel(e, divisor=1):
    def kernel(x, out):
        out[...] = x[...].sum() / divisor

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct((), e.dtype), interpret=True)(e)


def in_a_while_loop(e, divisor=1):
    def add(carry):
        return carry[0] + 1, carry[1] + e[carry[0]].sum() / divisor

    return lax.while_loop(lambda carry: carry[0] < len(e), add, (0, 0.0))[1]


def fused(total):
    return lambda e, n=1: with_tangent(lambda t, _: t.sum() / n, lambda e, _: total(e, n))(e, 0.0)


def in_chunks_of_three(e):
    return [jnp.sin(e[i : i + 3]) for i in range(0, len(e), 3)]


HIDDEN_SUMS = {
    "kernel": fused(in_a_kernel),
    "while loop": fused(in_a_while_loop),
    "logarithm of a product": lambda e: jnp.log(jnp.prod(1 + e / 100)),
    "first row and the rest": lambda e: e[0].sum() + e[1:].sum(),
    "the same of each row's largest": lambda e: (
        (top := lax.top_k(e, 2)[0])[0, 0] + top[1:, 0].sum()
    ),
    "last of a scan": lambda e: lax.scan(lambda c, x: (c + x.sum(),) * 2, 0.0, e)[1][-1],
    "associative scan": lambda e: lax.associative_scan(jnp.add, e)[-1].sum(),
    "fft": lambda e: jnp.fft.fft(e.ravel())[0].real,
    "set row by row": lambda e: functools.reduce(
        lambda out, i: out.at[i].set(jnp.sin(e[i]).sum()), range(len(e)), jnp.zeros(len(e))
    ).sum(),
    "padded to one block": lambda e: jnp.sin(jnp.pad(e, ((0, 32 - len(e)), (0, 0)))).sum(),
    "uneven chunks": lambda e: sum(x.sum() for x in in_chunks_of_three(e)),
    "uneven chunks, joined": lambda e: jnp.square(jnp.concatenate(in_chunks_of_three(e))).sum(),
}


@pytest.mark.parametrize("name", HIDDEN_SUMS)
@pytest.mark.parametrize(
    "divisor",
    [jnp.sum, *(pytest.param(x, marks=pytest.mark.long) for x in (len, lambda m: 1))],
    ids=["masked mean", "mean", "sum"],
)
def test_a_sum_that_cannot_be_read_is_that_of_the_whole_batch(name, divisor):
    loss = of(lambda e, m: HIDDEN_SUMS[name](e * m) / divisor(m))
    check(rule_and_result(Zero(3, MESH), loss)[1], jax.jit(jax.value_and_grad(loss))(PARAMS, BATCH))


@pytest.mark.parametrize("total", [in_a_kernel, in_a_while_loop])
def test_so_is_a_mean_that_is_taken_within_it(total):
    loss = of(lambda e, m: fused(total)(e, len(e)))
    check(rule_and_result(Zero(3, MESH), loss)[1], jax.jit(jax.value_and_grad(loss))(PARAMS, BATCH))


def test_and_one_in_a_branch_that_depends_on_the_size():
    def loss(p, b):
        mean = of(lambda e, m: e.mean())
        return (jax.checkpoint(mean) if len(b["x"]) > ROWS // PARTS else mean)(p, b)

    check(rule_and_result(Zero(3, MESH), loss)[1], jax.jit(jax.value_and_grad(loss))(PARAMS, BATCH))


def test_a_penalty_that_is_joined_to_the_rows_counts_once():
    def loss(p, b):
        return jnp.append(errors(p, b), penalty(p)).sum()

    check(rule_and_result(Zero(3, MESH), loss)[1], jax.jit(jax.value_and_grad(loss))(PARAMS, BATCH))


def test_a_masked_mean_over_the_tokens_that_nonzero_picks():
    def loss(p, b):
        b = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), b)
        (kept,), count = jnp.nonzero(b["mask"], size=len(b["x"])), b["mask"].sum()
        e = errors(p, jax.tree.map(lambda x: x[kept], b))
        return jnp.where(jnp.arange(len(e)) < count, e, 0).sum() / count

    check(rule_and_result(Zero(3, MESH), loss)[1], jax.jit(jax.value_and_grad(loss))(PARAMS, BATCH))


def test_a_rule_may_centre_its_cotangents_over_the_rows():
    def loss(p, b):
        centre = with_tangent(lambda t, _: t - t.mean(0))
        return jnp.sin(centre(errors(p, b), b["mask"])).mean()

    check(rule_and_result(Zero(3, MESH), loss)[1], jax.jit(jax.value_and_grad(loss))(PARAMS, BATCH))


def test_a_fused_loss_whose_rule_counts_as_it_does_runs_once():
    def matmuls(parts):
        loss = with_own_gradient(lambda e, m: masked(e @ np.eye(TOKENS), m))
        step = jax.jit(Zero(0, mesh(data=1)).value_and_grad(loss, microbatches=parts))
        return step.lower(PARAMS, BATCH).as_text().count("stablehlo.dot_general")

    assert matmuls(PARTS) == matmuls(1)


def test_a_masked_mean_beside_a_contrastive_term_is_still_whole():
    rule, result = rule_and_result(Zero(3, MESH), lambda p, b: contrastive(p, b) + of(masked)(p, b))
    expected = jax.value_and_grad(lambda p: mean_of_parts(contrastive)(p) + of(masked)(p, BATCH))
    check(result, jax.jit(expected)(PARAMS))
    assert "The other terms are reduced over the whole batch" in rule


def test_a_masked_mean_after_batch_norm_counts_all_tokens():
    def with_statistics_of(parts):
        def loss(p, b):
            h = [normalized(x * p["s"] + x**2) for x in jnp.split(b["x"], parts)]
            return of(masked)(p, b | {"x": jnp.concatenate(h)})

        return loss

    rule, result = rule_and_result(Zero(3, MESH), with_statistics_of(1))
    check(result, jax.jit(jax.value_and_grad(with_statistics_of(PARTS)))(PARAMS, BATCH))
    assert "micro-batches sees only its own. The loss is then reduced over the whole batch" in rule


def test_a_function_that_is_written_for_one_micro_batch():
    loss = of(lambda e, m: e.reshape(ROWS // PARTS, TOKENS).mean())
    rule, result = rule_and_result(Zero(3, MESH), loss)
    check(result, jax.value_and_grad(mean_of_parts(loss))(PARAMS))
    assert "fails on all rows" in rule


def test_deepspeed_takes_the_mean_of_the_parts():
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": PARTS}
    loss = LINEAR["sum"]
    result = rule_and_result(zero_jax.from_deepspeed(config, mesh=MESH).zero, loss)[1]
    check(result, jax.value_and_grad(mean_of_parts(loss))(PARAMS))


def test_aux_is_each_micro_batch_s_own():
    def loss(p, b):
        count = b["mask"].sum()
        value = (errors(p, b) * b["mask"]).sum() / jnp.maximum(count, 1)
        return value, (value, count)

    zero = Zero(3, MESH)
    step = jax.jit(zero.value_and_grad(loss, has_aux=True, microbatches=PARTS))
    (value, (values, counts)), _ = step(zero.shard(PARAMS), zero.shard_batch(BATCH))
    np.testing.assert_array_equal(counts, MASK.reshape(PARTS, -1).sum(1))
    assert_close(values @ counts / counts.sum(), value)


@pytest.mark.parametrize("stream", [False, True])
def test_a_random_mask_is_counted_as_it_is_drawn(stream):
    def loss(p, b, source):
        mask = jax.random.bernoulli(source() if stream else source, 0.3, b["y"].shape)
        return masked(errors(p, b), mask), mask

    zero, source = Zero(3, MESH), nnx.Rngs(0) if stream else jax.random.key(0)
    step = nnx.jit(zero.value_and_grad(loss, has_aux=True, microbatches=PARTS))
    (value, masks), grads = step(zero.shard(PARAMS), zero.shard_batch(BATCH), source)
    batch = BATCH | {"mask": np.reshape(masks, (ROWS, TOKENS))}
    check((value, grads), jax.value_and_grad(of(masked))(PARAMS, batch))
    assert len(np.unique(np.sum(masks, (1, 2)))) > 1


def test_counting_first_repeats_no_side_effect():
    seen = []

    @jax.jit
    def loss(p, b):
        value = masked(errors(p, b), b["mask"])
        jax.debug.callback(seen.append, b["mask"].sum())
        value += io_callback(
            lambda _: seen.append(-1) or np.float32(0), jax.ShapeDtypeStruct((), np.float32), b["y"]
        )
        return value

    zero = Zero(3, mesh(data=1))
    check(rule_and_result(zero, loss)[1], jax.value_and_grad(of(masked))(PARAMS, BATCH))
    jax.effects_barrier()
    assert sorted(seen) == [-1] * PARTS + sorted(MASK.reshape(PARTS, -1).sum(1))


@pytest.mark.parametrize("name", ["masked mean", "root"])
def test_second_derivatives(name):
    def second(grad_fn):
        return jax.jit(jax.grad(lambda p: jnp.sum(grad_fn(p, BATCH)[1]["w"] ** 2)))(PARAMS)

    loss = (LINEAR | NONLINEAR)[name]
    actual = second(Zero(3, MESH).value_and_grad(loss, microbatches=PARTS))
    assert_close(actual, second(jax.value_and_grad(loss)))
