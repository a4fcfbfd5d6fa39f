"""A `custom_vjp` that consumes weights keeps its rule, and has ZeRO reduce their gradients."""

import hlo
import jax
import jax.numpy as jnp
import pytest
from helpers import assert_close, mesh, normal

import zero_jax
from zero_jax import Zero

ZERO = Zero(3, mesh(data=4))
PARAMS = {"w": normal(0, 32, 64, scale=0.2), "b": normal(1, 64)}
X = normal(2, 8, 4, 32)


def with_rule(fn, change=lambda grads: grads):
    call = jax.custom_vjp(fn)
    call.defvjp(lambda *xs: (fn(*xs), xs), lambda xs, g: change(jax.vjp(fn, *xs)[1](g)))
    return call


def dense(x, w, b):
    return jnp.tanh(x @ w + b)


def clipped(grads):
    """Not linear, so it must see the sum over all devices."""
    return grads[0], *(g / jnp.maximum(1e-3, jnp.linalg.norm(g)) for g in grads[1:])


@jax.custom_vjp
def matmul(a, b):
    return a @ b


matmul.defvjp(lambda a, b: (a @ b, (a, b)), lambda xs, g: (matmul(g, xs[1].T), matmul(xs[0].T, g)))


def convolve(x, w):
    numbers = "NWC", "WIO", "NWC"
    return jax.lax.conv_general_dilated(x, w[None], [1], "SAME", dimension_numbers=numbers)


@jax.custom_vjp
def rounded(w):
    return jnp.round(w / jnp.abs(w).max() * 7) * jnp.abs(w).max() / 7


rounded.defvjp(lambda w: (rounded(w), None), lambda _, g: (jnp.clip(g, -1e-3, 1e-3),))


def by_token(x, w):
    return jax.lax.map(lambda x: x @ w, x.swapaxes(0, 1))


def by_columns(x, w):
    return jax.lax.map(lambda w: x @ w, w.reshape(32, 2, 32).swapaxes(0, 1))


def fused(x, w):
    """A loss that takes its gradients in the forward pass."""
    fn = jax.custom_vjp(lambda x, w: jnp.sum(by_token(x, w) ** 2) / 999)
    fn.defvjp(jax.value_and_grad(fn.fun, (0, 1)), lambda grads, g: tuple(g * x for x in grads))
    return fn(x, w)


MODELS = {
    "loop over tokens": lambda p, x: with_rule(by_token)(x, p["w"]) + p["b"],
    "loop over columns": lambda p, x: with_rule(by_columns)(x, p["w"]) + p["b"].sum(),
    "fused loss": lambda p, x: fused(x, p["w"]) + p["b"].sum(),
    "dense": lambda p, x: with_rule(dense)(x, p["w"], p["b"]),
    "clipped": lambda p, x: with_rule(dense, clipped)(x, p["w"], p["b"]),
    "recursive": lambda p, x: matmul(x.reshape(-1, 32), p["w"]) + p["b"],
    "transposed": lambda p, x: with_rule(lambda x, w: x @ w.T)(x, p["w"].T) + p["b"],
    "convolution": lambda p, x: with_rule(convolve)(x, p["w"]) + p["b"],
    "lookup": lambda p, x: with_rule(lambda w, i: w[i])(p["w"], x.argmax(-1)) + p["b"],
    "straight through": lambda p, x: dense(x, rounded(p["w"]), p["b"]),
}


def loss_of(name):
    return lambda p, x: jnp.mean((MODELS[name](p, x).astype(jnp.float32) - 1) ** 2)


@pytest.mark.parametrize("name", MODELS)
def test_gradients_are_scattered_and_nothing_falls_back(name):
    step, args = (
        jax.jit(ZERO.value_and_grad(loss_of(name))),
        (ZERO.shard(PARAMS), ZERO.shard_batch(X)),
    )
    assert_close(step(*args), jax.value_and_grad(loss_of(name))(PARAMS, X))
    report = zero_jax.report(ZERO, step, *args, strict=True)
    assert report.traffic["data"] <= 3.02 * 3 / 4 * (PARAMS["w"].nbytes + PARAMS["b"].nbytes)
    assert sum(c.bytes for c in report.collectives if c.kind == "all-reduce") < 32  # Scalars.


def test_the_sum_over_devices_is_in_float32():
    params, x = ZERO.shard(PARAMS, jnp.bfloat16), ZERO.shard_batch(X.astype(jnp.bfloat16))
    compiled = jax.jit(ZERO.value_and_grad(loss_of("dense"))).lower(params, x).compile()
    assert hlo.traffic(compiled)["reduce-scatter", "f32"] == (32 * 64 + 64) * 4 / 4


def test_a_gradient_that_comes_from_a_branch_is_reported():
    def either(x, w):
        return jax.lax.cond(x.sum() > 0, lambda: x @ w, lambda: -x @ w)

    def loss(w, x):
        return jnp.mean(with_rule(either)(x, w) ** 2)

    step, args = jax.jit(ZERO.value_and_grad(loss)), (ZERO.shard(PARAMS["w"]), ZERO.shard_batch(X))
    assert_close(step(*args), jax.value_and_grad(loss)(PARAMS["w"], X))
    assert len(zero_jax.report(ZERO, step, *args).fallbacks) == 1


@pytest.mark.long
@pytest.mark.parametrize(
    "zero",
    [
        Zero(1, mesh(data=4)),
        Zero(
            3, mesh(explicit=True, data=2, seq=2), shard_axes=("data", "seq"), sequence_axes="seq"
        ),
    ],
    ids=["stage 1", "sequence"],
)
def test_microbatches_and_a_second_derivative(zero):
    def penalized(p, x):
        return jnp.sum(jax.grad(loss_of("recursive"), 1)(p, x) ** 2) + loss_of("dense")(p, x)

    args = zero.shard(PARAMS), zero.shard_batch(X)
    actual = jax.jit(zero.value_and_grad(penalized))(*args)
    assert_close(actual, jax.value_and_grad(penalized)(PARAMS, X))
    actual = jax.jit(zero.value_and_grad(loss_of("dense"), microbatches=2))(*args)
    assert_close(actual, jax.value_and_grad(loss_of("dense"))(PARAMS, X))

    def size(grad_fn):
        return jax.jit(jax.grad(lambda p, x: jnp.sum(grad_fn(p, x)[1]["w"] ** 2), 1))

    expected = size(jax.value_and_grad(loss_of("recursive")))(PARAMS, X)
    assert_close(size(zero.value_and_grad(loss_of("recursive")))(*args), expected)


def test_a_weight_in_the_closure_of_a_rule_is_refused_as_by_jax():
    def loss(p, x):
        fn = jax.custom_vjp(lambda x, b: x @ p["w"] + b)
        fn.defvjp(lambda x, b: (fn(x, b), None), lambda _, g: (None, g.sum((0, 1))))
        return fn(x, p["b"]).sum()

    for differentiate in (jax.value_and_grad, ZERO.value_and_grad):
        with pytest.raises(Exception, match=r"(?i)closed.over|tracer"):
            differentiate(jax.jit(loss))(PARAMS, X)
