"""A function means under `zero.value_and_grad` what it means under `jax.value_and_grad`."""

import importlib

import flax.linen as nn
import hlo
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_close, mesh, normal, train_step
from jax import lax
from jax.experimental import checkify
from jax.experimental.xla_metadata import set_xla_metadata

import zero_jax
from zero_jax import Zero

MESH = mesh(data=2)
PARAMS = {
    "w": normal(0, 8, 8, scale=0.4),
    "stack": normal(1, 3, 8, 8, scale=0.4),
    "b": normal(2, 8),
}
X = normal(3, 8, 8)


def check(loss, *rest, zero=None, **options):
    zero = zero or Zero(3, MESH)
    grad_fn = jax.jit(zero.value_and_grad(loss, **options))
    value, grads = grad_fn(zero.shard(PARAMS), zero.shard_batch(X), *rest)
    expected = jax.jit(jax.value_and_grad(loss))(PARAMS, X, *rest)
    assert_close(value, expected[0])
    assert_close(grads, expected[1])


def test_a_callback_runs_on_an_explicit_mesh():
    def loss(p, x):
        signs = jax.pure_callback(np.sign, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
        return jnp.tanh(signs @ p["w"]).mean()

    zero = Zero(3, mesh(explicit=True, data=2))
    check(loss, zero=zero)
    # No operand names the devices here.
    found = jax.jit(zero.value_and_grad(loss))(PARAMS, X)
    assert_close(found, jax.value_and_grad(loss)(PARAMS, X))


@pytest.mark.parametrize(
    "branches",
    [
        (lambda p, x: p["w"], lambda p, x: p["w"].T),
        (lambda p, x: jnp.sort(p["w"], 0), lambda p, x: lax.stop_gradient(p["w"]).T),
        (lambda p, x: p["w"].T, lambda p, x: x @ p["w"]),
        (lambda p, x: p["w"] @ x.T, lambda p, x: x @ p["w"]),
        (lambda p, x: p["w"], lambda p, x: p["w"]),
    ],
)
def test_branches_that_return_different_layouts(branches):
    def loss(p, x, i):
        return jnp.tanh(x @ lax.switch(i, branches, p, x) + p["b"]).mean()

    check(loss, jnp.int32(0))
    assert_close(jax.jit(Zero(3, MESH).apply(loss))(PARAMS, X, 1), loss(PARAMS, X, 1))


def decoded(w, x):
    step = lambda state: (state[0] + 1, jnp.tanh(state[1] @ w))  # noqa: E731
    return lax.while_loop(lambda state: state[0] < 2, step, (0, x))[1]


def on_the_host(w, x):
    return jax.pure_callback(np.tanh, x, x @ w)


@pytest.mark.parametrize("consume", [decoded, on_the_host])
@pytest.mark.parametrize(
    "detach",
    [lambda w: lax.stop_gradient(w / jnp.abs(w).max()).T, jnp.sign, lambda w: 0.2 * (w > 0)],
    ids=["stop_gradient", "sign", "comparison"],
)
def test_a_weight_without_a_derivative_reaches_what_has_none(consume, detach):
    check(lambda p, x: jnp.mean((x @ p["w"] - consume(detach(p["w"]), x)) ** 2))


def test_a_reduction_of_one_s_own_across_a_weight_s_shards():
    def loss(p, x):
        parity = lax.reduce_xor((p["w"] > 0).astype(int), (0,))
        return jnp.mean(x * parity * lax.reduce(p["w"], 0.0, lambda a, b: a + b + a * b, (0,)))

    check(loss)


def reversal(strength):
    reverse = jax.custom_vjp(lambda h: h)
    reverse.defvjp(lambda h: (h, None), lambda _, g: (-strength * g,))
    return reverse


def quantizer(step):
    quantize = jax.custom_jvp(lambda h: jnp.round(h / step) * step)
    quantize.defjvp(lambda xs, dots: (quantize(*xs), step * dots[0]))
    return quantize


def clipper(limit):
    @jax.custom_gradient
    def clip(h):
        return h * limit, lambda g: jnp.clip(g, -limit / 500, limit / 500)

    return clip


def in_a_scan(fn):
    return lambda h: lax.scan(lambda h, _: (fn(h), None), h, length=2)[0]


@pytest.mark.parametrize(
    ("rule", "wrap"),
    [
        *((rule, lambda fn: fn) for rule in (reversal, quantizer, clipper)),
        *((rule, jax.checkpoint) for rule in (reversal, quantizer)),
        (reversal, jax.vmap),
        (quantizer, in_a_scan),
    ],
)
def test_custom_derivatives_with_closures(rule, wrap):
    if rule is clipper and jax.__version_info__ < (0, 11) and jax.config.jax_custom_vjp3:
        pytest.skip("`jax.jit` refuses this closure too.")

    def loss(p, x, step):
        from_weights = lax.stop_gradient(jnp.abs(p["w"]).mean())
        h = x @ wrap(rule(step))(p["w"])
        return jnp.tanh(wrap(rule(jnp.minimum(step, 1) + from_weights))(h)).mean()

    check(loss, jnp.float32(0.3))


@pytest.mark.parametrize("parts", [1, 2])
def test_a_mapped_custom_derivative_with_constants_stays_differentiable(parts):
    @jax.custom_vjp
    def layer(x, w):
        return jnp.tanh(x @ w) * np.arange(8, dtype=np.float32)

    layer.defvjp(lambda x, w: jax.vjp(layer.fun, x, w), lambda pull_back, g: pull_back(g))
    mapped = jax.vmap(jax.jit(layer), (0, None))

    for _ in range(2):  # JAX keeps the call's trace, and what it has made of the rule.
        check(lambda p, x: mapped(x, p["w"]).sum(), microbatches=parts)


def test_a_closure_over_the_step_s_own_argument_in_micro_batches():
    def gradient(transform, **options):
        def step(p, x, strength):
            return transform(lambda p, x: reversal(strength)(x @ p["w"]).sum(), **options)(p, x)

        return jax.jit(step)(PARAMS, X, 0.3)

    assert_close(
        gradient(Zero(3, MESH).value_and_grad, microbatches=2), gradient(jax.value_and_grad)
    )


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize(
    "exact", [jax.jit(jnp.transpose), lambda w: jnp.append(w, w, 1), jax.checkpoint(jnp.flip)]
)
def test_a_cast_rounds_only_its_own_use(stage, exact):
    def fn(p, x):
        def step(h, _):
            return h, (h @ p["w"].astype(jnp.bfloat16), h @ exact(p["w"]), p["w"].T)

        return lax.scan(step, x, length=2)[1]

    assert_close(jax.jit(Zero(stage, MESH).apply(fn))(PARAMS, X), fn(PARAMS, X), rtol=1e-6)


@pytest.mark.parametrize(
    "outer", [in_a_scan, lambda f: jax.checkpoint(f, policy=lambda *_, **__: True)]
)
def test_offloaded_weights_that_an_inner_remat_shares(outer):
    def loss(p, x):
        layer = jax.checkpoint(lambda h: jnp.tanh(jnp.tanh(h @ p["w"]) * jnp.sin(p["b"])))
        return outer(layer)(x).mean()

    check(loss, zero=Zero(3, MESH, offload="all"))


def lookup(p, x):
    return p["w"][(x[:, 0] * 9).astype(int)].mean()


def checked_twice(p, x):
    checkify.check(jnp.all(x < 100), "too large")
    h = x @ p["w"]
    checkify.check(jnp.all(h > 0), "not positive")
    return h.mean()


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda p, x: jnp.log(x @ p["w"]).mean(), "nan generated by primitive: log"),
        (lambda p, x: jnp.sqrt(0 * x @ p["w"]).mean(), "nan generated|division by zero"),
        (lookup, "out-of-bounds"),
        (checked_twice, "not positive"),
        (lambda p, x: lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, p["stack"])[0].sum(), None),
    ],
    ids=["forward", "backward", "index", "own", "none"],
)
@pytest.mark.parametrize(
    ("options", "parts"), [({}, 1), ({"offload": "all"}, 2)], ids=["plain", "offloaded parts"]
)
def test_checkify(loss, message, options, parts):
    zero = Zero(3, MESH, **options)
    grad_fn = checkify.checkify(zero.value_and_grad(loss, microbatches=parts), checkify.all_checks)
    error, result = jax.jit(grad_fn)(zero.shard(PARAMS), zero.shard_batch(X))
    if message is None:
        assert error.get() is None
        assert_close(result, jax.value_and_grad(loss)(PARAMS, X))
    else:
        with pytest.raises(checkify.JaxRuntimeError, match=message):
            error.throw()


@pytest.mark.parametrize("options", [{"stage": 1}, {"stage": 3, "offload": "optimizer"}])
def test_checkify_around_a_whole_step(options):
    zero, loss = Zero(mesh=MESH, **options), lambda p, x: jnp.log(x @ p["w"] + 9).mean()
    tx, params = zero.optimizer(optax.adam(0.1)), zero.shard(PARAMS)
    step = train_step(zero.value_and_grad(loss), tx)
    checked = jax.jit(checkify.checkify(step, checkify.float_checks))
    error, (updated, *_) = checked(params, tx.init(params), X)
    assert error.get() is None
    assert_close(updated, jax.jit(step)(params, tx.init(params), X)[0])
    assert "nan generated by primitive: log" in checked(params, tx.init(params), 99 * X)[0].get()


class Sower(nnx.Module):
    def __init__(self):
        self.w, self.calls = nnx.Param(jnp.asarray(PARAMS["w"])), 0

    def __call__(self, x):
        self.calls += 1
        self.sow(nnx.Intermediate, "penalty", jnp.mean((x @ self.w) ** 2))
        return (x @ self.w).mean()


@pytest.mark.parametrize("parts", [1, 2])
def test_what_is_popped_or_set_reaches_the_module(parts):
    def loss(model, x):
        return model(x) + sum(jax.tree.leaves(nnx.pop(model, nnx.Intermediate)))

    def train(grad_fn, model):
        model(X)  # Leaves a penalty, which only the first step may add.
        weight, step = model.w, nnx.jit(grad_fn)
        results = [step(model, X) for _ in range(2)]
        assert (model.calls, hasattr(model, "penalty"), model.w is weight) == (3, False, True)
        return results

    zero = Zero(3, MESH)
    actual = train(zero.value_and_grad(loss, microbatches=parts), zero.shard(Sower()))
    assert_close(actual, train(nnx.value_and_grad(loss), Sower()))


def test_xla_metadata_stays_on_its_operations():
    def loss(p, x):
        with set_xla_metadata(mark="deferred"):
            w = jnp.exp(p["w"])
        with set_xla_metadata(mark="used"):
            x = x @ w
        with set_xla_metadata(mark="looped"):
            return lax.scan(lambda h, w: (h @ w, None), x, p["stack"])[0].sum()

    def marked(grad_fn):
        lines = jax.jit(grad_fn).lower(PARAMS, X).as_text("hlo").splitlines()
        marks, names = ("deferred", "used", "looped"), ("exponential", "dot", "while", "all-gather")
        return {
            (m, n) for x in lines for m in marks for n in names if f'"{m}"' in x and f" {n}(" in x
        }

    expected = marked(jax.value_and_grad(loss))
    assert {("deferred", "exponential"), ("used", "dot"), ("looped", "dot")} <= expected
    assert marked(Zero(3, MESH).value_and_grad(loss)) - {("looped", "all-gather")} == expected


@pytest.mark.parametrize("ambiguous", [False, True])
def test_the_function_s_own_error_is_the_one_raised(ambiguous):
    def loss(p, x):
        # Explicit types cannot say how to shard this product.
        h = x.T @ x if ambiguous else x
        raise KeyError(f"AutoTokenizer has no entry for Auto, given {h.shape}")

    zero = Zero(3, mesh(True, data=2))
    with pytest.raises(KeyError, match="AutoTokenizer") as raised:
        zero.value_and_grad(loss)(zero.shard(PARAMS), zero.shard_batch(X))
    assert not any("zero_jax" in note for note in getattr(raised.value, "__notes__", ()))


@pytest.mark.long
@pytest.mark.parametrize("parts", [1, 2])
def test_no_tracer_outlives_its_trace(parts):
    def loss(p, x):
        return jax.nn.relu(x @ p["w"]).mean(), x

    zero = Zero(3, MESH)
    with jax.checking_leaks():
        result = jax.jit(zero.value_and_grad(loss, has_aux=True, microbatches=parts))(PARAMS, X)
    assert_close(result[1], jax.grad(loss, has_aux=True)(PARAMS, X)[0])


@pytest.mark.parametrize("parts", [1, 2])
def test_a_mutable_array_is_written(parts):
    seen = jax.new_ref(jnp.zeros((), device=jax.NamedSharding(MESH, jax.P())))

    def loss(p, x):
        seen[...] += x.sum()
        return jnp.sum((x @ p["w"]) * (x > 0)) / jnp.sum(x > 0)

    _, grads = jax.jit(Zero(3, MESH).value_and_grad(loss, microbatches=parts))(PARAMS, X)
    assert_close(seen[...], X.sum())
    assert_close(grads, jax.grad(loss)(PARAMS, X))


def test_a_mutable_array_of_the_function_s_own():
    def loss(p, x):
        w = jax.new_ref(p["w"])
        w[0] += 1
        return jnp.tanh(x @ w[...]).mean()

    check(loss)


def test_a_collective_over_the_axis_of_an_outer_vmap():
    def loss(p, x):
        return jnp.mean((x - lax.pmean(x, "i")) @ p["w"] * x)

    def gradients(transform):
        mapped = jax.vmap(transform(loss), (None, 0), axis_name="i")
        return jax.jit(mapped)(PARAMS, np.stack([X, X.T]))

    assert_close(gradients(Zero(3, MESH).value_and_grad), gradients(jax.value_and_grad))


@jax.tree_util.register_pytree_node_class
class Dropout:
    def __init__(self, w, rate):
        self.w, self.rate = w, rate

    def tree_flatten(self):
        return (self.w, self.rate), None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)


def test_a_module_s_python_float_is_a_setting_and_a_bare_one_a_weight():
    def loss(params, x):
        module, scale = params
        return scale * jnp.mean(x @ module.w) * (2 if module.rate > 0 else 1)

    params = Dropout(PARAMS["w"], 0.1), 0.5
    _, (module, scale) = Zero(3, MESH).value_and_grad(loss)(params, X)
    assert module.rate is None
    assert_close(scale, 2 * np.mean(X @ PARAMS["w"]))


def test_weights_are_gathered_at_use_in_a_rematted_scan():
    def loss(p, x):
        layer = jax.checkpoint(lambda h, w: (jax.nn.relu(h @ w) + jnp.ldexp(h, -1), None))
        return lax.scan(layer, x, p["stack"])[0].sum()

    zero = Zero(3, MESH)
    check(loss)
    zero_jax.report(zero, zero.value_and_grad(loss), zero.shard(PARAMS), X, strict=True)


def with_vjp(fn, rule):
    custom = jax.custom_vjp(fn)
    custom.defvjp(lambda x: (custom(x), x), lambda x, g: jax.vjp(rule, x)[1](2 * g))
    return custom


def with_jvp(fn, rule):
    custom = jax.custom_jvp(fn)
    custom.defjvp(lambda xs, ts: (custom(*xs), 2 * jax.jvp(rule, xs, ts)[1]))
    return custom


def with_zeros(fn, rule):
    """Its residuals depend on what is perturbed, and it insists on a symbolic cotangent."""

    def forward(x, other):
        return (fn(x.value), other.value), {other.perturbed: x.value}

    def backward(saved, cotangents):
        assert isinstance(cotangents[1], jax.custom_derivatives.SymbolicZero)
        return *jax.vjp(rule, saved[False])[1](2 * cotangents[0]), None

    custom = jax.custom_vjp(lambda x, other: (fn(x), other))
    custom.defvjp(forward, backward, symbolic_zeros=True)
    return lambda x: custom(x, jnp.ones(3))[0]


AROUND = {
    "flat": lambda fn, x: fn(x),
    "jit": lambda fn, x: jax.jit(fn)(x),
    "remat": lambda fn, x: jax.checkpoint(fn)(x),
    "scan": lambda fn, x: jax.lax.scan(lambda x, _: (fn(x), None), x, length=2)[0],
    "cond": lambda fn, x: jax.lax.cond(x.sum() < 1e9, fn, jnp.sin, x),
    "custom_vjp": lambda fn, x: with_vjp(fn, fn)(x),
    "custom_jvp": lambda fn, x: with_jvp(fn, fn)(x),
    "a backward rule": lambda fn, x: jax.jit(with_vjp(jnp.sin, fn))(x),
    "a forward rule": lambda fn, x: AROUND["scan"](with_jvp(jnp.sin, fn), x),
    "symbolic zeros": lambda fn, x: AROUND["scan"](with_zeros(jnp.sin, fn), x),
    "after a strided slice": lambda fn, x: fn(jnp.repeat(x, 2, 1)[:, ::2]),
    "before a dilation": lambda fn, x: lax.pad(
        fn(x[:, ::2]), 0.0, [(0, 0, 0), (0, 1, 1), (0, 0, 0)]
    ),
    "a longer sequence": lambda fn, x: fn(jnp.concatenate([x, -x], 1))[:, ::2],
}


@pytest.mark.parametrize("around", AROUND)
def test_max_pooling_along_a_sharded_sequence(around):
    def loss(w, x):
        pooled = AROUND[around](lambda x: nn.max_pool(x, (2,), padding="SAME"), x * w)
        return jnp.sum(pooled * normal(2, *x.shape))

    zero = Zero(3, mesh(data=2, seq=2), shard_axes=("data", "seq"), sequence_axes="seq")
    w, x = normal(0, 4), normal(1, 2, 4, 4)
    actual = jax.jit(zero.value_and_grad(loss))(zero.shard(w), zero.shard_batch(x))
    assert_close(actual, jax.value_and_grad(loss)(w, x))


def test_max_pooling_across_rows_under_checkify():
    def loss(p, x):
        return jnp.sum(nn.max_pool(x @ p["w"], (2,), padding="SAME") * X)

    zero = Zero(3, MESH)
    checked = jax.jit(checkify.checkify(zero.value_and_grad(loss)))
    _, result = checked(zero.shard(PARAMS), zero.shard_batch(X))
    assert_close(result, jax.value_and_grad(loss)(PARAMS, X))


def test_max_pooling_across_rows_in_a_rule_with_symbolic_zeros():
    layer = with_zeros(jnp.sin, lambda x: nn.max_pool(x, (2,), padding="SAME"))
    check(lambda p, x: jnp.sum(layer(x @ p["w"]) * X))


@pytest.mark.parametrize(("parts", "cached"), [(1, jax.checkpoint), (2, jax.jit)])
def test_a_rule_with_symbolic_zeros_that_plain_jax_has_traced_before(parts, cached):
    if cached is jax.checkpoint and jax.config.values.get("jax_custom_vjp3"):
        pytest.skip("plain JAX then mixes up the residuals of the two calls")
    importlib.import_module("jax.experimental.pallas")  # Rules are then searched for kernels.
    layer = cached(with_zeros(jnp.sin, jnp.tanh))

    def loss(p, x, key):
        return jnp.mean(layer(x @ layer(p["w"])) ** 2)

    jax.eval_shape(jax.grad(loss), PARAMS, X[: len(X) // parts], None)
    check(loss, jax.random.PRNGKey(0), microbatches=parts)


def test_a_strided_weight_beside_a_pool_is_gathered_at_use():
    def loss(p, x):
        return nn.max_pool((x @ p["w"][:, ::2])[..., None], (2,)).sum()

    zero = Zero(3, MESH)
    check(loss)
    zero_jax.report(zero, zero.value_and_grad(loss), zero.shard(PARAMS), X, strict=True)


def test_max_pooling_within_rows_moves_none():
    def loss(w, x):
        def pool(x):
            return nn.max_pool(x, (2,), (2,))

        return jnp.sum(jnp.sin(with_vjp(pool, pool)(pool(x @ w))))

    zero, w, x = Zero(3, MESH), PARAMS["w"], normal(4, 16, 8, 8)
    args = zero.shard(w), zero.shard_batch(x)
    compiled = jax.jit(zero.value_and_grad(loss)).lower(*args).compile()
    assert_close(compiled(*args), jax.value_and_grad(loss)(w, x))
    assert max(c.elements for c in hlo.collectives(compiled)) <= w.size


def test_a_matmul_of_empty_arrays():
    def loss(w, x):
        return (x[:, None][:, :0] @ w).sum() + (x[:, :0] @ w[:0] + jnp.sin(x @ w)).sum()

    zero, w = Zero(3, MESH), normal(0, 8, 8)
    result = jax.jit(zero.value_and_grad(loss))(zero.shard(w), zero.shard_batch(X))
    assert_close(result, jax.value_and_grad(loss)(w, X))


@pytest.mark.parametrize(("stage", "microbatches"), [(1, 2), (3, 1)])
def test_float64_gradients_are_not_rounded(stage, microbatches):
    def loss(params, x):
        return jnp.tanh(x @ params["w"] + params["b"]).mean()

    with jax.enable_x64():
        zero, params = Zero(stage, MESH), {"w": PARAMS["w"].astype(np.float64), "b": PARAMS["b"]}
        grad_fn = jax.jit(zero.value_and_grad(loss, microbatches=microbatches))
        _, grads = grad_fn(zero.shard(params), zero.shard_batch(X))
        np.testing.assert_allclose(grads["w"], jax.grad(loss)(params, X)["w"], rtol=1e-12)
