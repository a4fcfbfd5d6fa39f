"""A tiled loss makes its logits once, unless its gradient depends on its value."""

import jax
import jax.numpy as jnp
import optax
import pytest
from backends import on
from budgets import LEAST, summary_of, trace
from helpers import assert_close, mesh, normal
from jax import lax

from zero_jax import Zero
from zero_jax._jaxpr.interpret import shape_of
from zero_jax._jaxpr.subjaxprs import equations_in

VOCABULARY = 300
PARAMS = {"w": normal(0, 8, 8, scale=0.3), "head": normal(1, 8, VOCABULARY)}
X = normal(2, 4, 67, 8)
long = pytest.mark.long


def logits(params, x):
    return jnp.tanh(x @ params["w"]) @ params["head"]


def losses(params, x, z=None):
    labels = jnp.abs(x[..., 0] * 50).astype(int) % VOCABULARY
    z = logits(params, x) if z is None else z
    return optax.softmax_cross_entropy_with_integer_labels(z, labels)


def mean(params, x):
    return losses(params, x).mean(), ()


def masked(params, x):
    each, mask = losses(params, x), x[..., 1] > 0
    return (each * mask).sum() / mask.sum() + jnp.sum(params["w"] ** 2), each


def with_metrics(params, x):
    loss = losses(params, x, z := logits(params, x)).mean()
    return loss, (jnp.exp(loss), jnp.sqrt(jnp.sum(0 * z, -1)))  # Its derivative would be a NaN.


def with_z_loss(params, x):
    loss = losses(params, x, z := logits(params, x)).mean()
    return loss + 1e-2 * jnp.mean(jax.nn.logsumexp(z, -1) ** 2), jnp.mean(z**2)


def with_a_learned_term(params, x):
    return losses(params, x).mean() + params["w"][0, 0], ()


def with_accuracy(params, x):
    return losses(params, x, z := logits(params, x)).mean(), z.argmax(-1)


def squared(params, x):
    return losses(params, x).mean() ** 2, ()


def weighted_by_itself(params, x):
    each = losses(params, x)
    return jnp.mean(each * lax.stop_gradient(jax.nn.sigmoid(each))), ()


def times_logits_are_made(traced):
    (call,) = (x for x in equations_in(traced.jaxpr.jaxpr) if "optimized" in x.params)
    program = call.params["optimized"] or call.params["jaxpr"]
    matmuls = (x for x in equations_in(program.jaxpr) if x.primitive is lax.dot_general_p)
    return sum(
        shape_of(x.invars[0])[-1] == 8 and shape_of(x.outvars[0])[-1] == VOCABULARY for x in matmuls
    )


def least(stage=3, explicit=False, **options):
    return Zero(stage, mesh(explicit, data=2), activation_memory=LEAST, **options)


def check(loss, zero, **options):
    traced, args = trace(zero, loss, PARAMS, X, has_aux=True, **options)
    expected = jax.jit(jax.value_and_grad(loss, has_aux=True))(PARAMS, X)
    assert summary_of(traced).tiled
    assert_close(traced.lower().compile()(*args), expected)
    return traced


@pytest.mark.parametrize(
    ("loss", "count"),
    [
        (masked, 1),
        (with_metrics, 1),
        (squared, 2),
        (with_a_learned_term, 1),
        pytest.param(with_z_loss, 1, marks=long),
        pytest.param(with_accuracy, 2, marks=long),
        pytest.param(weighted_by_itself, 2, marks=long),
    ],
)
def test_logits_are_made_once_if_the_gradient_needs_no_loss(loss, count):
    traced = check(loss, least())
    assert times_logits_are_made(traced) == count
    assert (summary_of(traced).extra_flops < 0.1) == (count == 1)


@long
@pytest.mark.parametrize(
    ("zero", "microbatches"),
    [
        (lambda: Zero(0, mesh(data=1), activation_memory="400KiB"), 1),
        (lambda: least(1), 2),
        (lambda: least(explicit=True), 1),
        (lambda: on("gpu", least(offload="all")), 2),
    ],
)
def test_it_holds_for_other_options(zero, microbatches):
    assert times_logits_are_made(check(mean, zero(), microbatches=microbatches)) == 1


@long
def test_an_outer_transformation_sees_the_same_function():
    zero = least()

    def transformed(value_and_grad, apply):
        def penalty(params, x):
            value, grads = value_and_grad(lambda *args: mean(*args)[0])(params, x)
            return value + jnp.sum(grads["w"] ** 2)

        def run(params, x):
            scaled = jax.vmap(lambda a: penalty(params, a * x))(jnp.array([1.0, 0.5]))
            along = jax.jvp(lambda p: penalty(p, x), (params,), (params,))
            applied = jax.grad(lambda p: apply(mean)(p, x)[0] ** 2)(params)
            return scaled, along, jax.grad(penalty)(params, x), applied

        return jax.jit(run)

    found = transformed(zero.value_and_grad, zero.apply)(zero.shard(PARAMS), zero.shard_batch(X))
    assert_close(found, transformed(jax.value_and_grad, lambda f: f)(PARAMS, X))


def test_a_metric_keeps_its_derivative():
    def derivatives(value_and_grad):
        def metric(params, x):
            return value_and_grad(with_z_loss, has_aux=True)(params, x)[0][1]

        def both(params, x):
            return jax.grad(metric)(params, x), jax.jvp(
                lambda p: metric(p, x), (params,), (params,)
            )

        return jax.jit(both)

    zero = least()
    found = derivatives(zero.value_and_grad)(zero.shard(PARAMS), zero.shard_batch(X))
    assert_close(found, derivatives(jax.value_and_grad)(PARAMS, X))
