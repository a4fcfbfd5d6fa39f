"""JAX's transformations work around `zero.apply` as around the function itself."""

import hlo
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, mesh, normal
from jax import lax
from jax.experimental import checkify

from zero_jax import Zero
from zero_jax._jaxpr.compat import has_new_remat

ZERO = Zero(3, mesh(data=2))
PARAMS = {"stack": normal(0, 2, 8, 8, scale=0.4), "b": normal(1, 8)}
X = normal(2, 4, 8)


def model(p, x):
    h, _ = lax.scan(lambda h, w: (h + jax.nn.relu(h @ w), None), x, p["stack"])
    return jnp.sin(h + p["b"]).mean()


def checked(fn):
    return lambda *args: checkify.checkify(fn, checkify.float_checks)(*args)[1]


def along(fn, x):
    return jax.jvp(fn, (x,), (jax.tree.map(jnp.cos, x),))


TRANSFORMS = {
    "jvp": lambda f: lambda p, x: along(lambda p: f(p, x), p),
    "jvp of grad": lambda f: lambda p, x: along(jax.jit(lambda p: jax.grad(f)(p, x)), p),
    "grad of jvp": lambda f: jax.grad(lambda p, x: along(lambda x: f(p, x), x)[1]),
    "hessian": lambda f: lambda p, x: jax.hessian(lambda b: f(p | {"b": b}, x))(p["b"]),
    "checkify of grad": lambda f: checked(jax.grad(f)),
    "checkify of remat": lambda f: checked(
        jax.grad(jax.checkpoint(f, policy=jax.checkpoint_policies.dots_saveable))
    ),
    "checkify of vmap": lambda f: lambda p, x: checked(jax.vmap(f, (None, 0)))(p, x[None]),
}


def check(transform, zero=ZERO):
    actual = jax.jit(transform(zero.apply(model)))(zero.shard(PARAMS), zero.shard_batch(X))
    assert_close(actual, jax.jit(transform(model))(PARAMS, X))


@pytest.mark.parametrize(
    "name",
    [x if x.endswith("of grad") else pytest.param(x, marks=pytest.mark.long) for x in TRANSFORMS],
)
def test_a_transformation_around_apply(name):
    check(TRANSFORMS[name])


@pytest.mark.long
@pytest.mark.parametrize("name", ["jvp of grad", "checkify of grad"])
@pytest.mark.parametrize("zero", [Zero(3, mesh(True, data=2)), Zero(1, mesh(data=2))], ids=str)
def test_with_other_settings(name, zero):
    check(TRANSFORMS[name], zero)


@pytest.mark.long
def test_forward_mode_over_value_and_grad():
    def product(grad_fn, p, x):
        return jax.jit(lambda p, x: along(lambda p: grad_fn(p, x), p))(p, x)

    grad_fn = ZERO.value_and_grad(model, microbatches=2)
    actual = product(grad_fn, ZERO.shard(PARAMS), ZERO.shard_batch(X))
    assert_close(actual, product(jax.value_and_grad(model), PARAMS, X))


@pytest.mark.parametrize(
    ("loss", "checks", "message"),
    [
        (lambda p, x: jnp.sqrt(0 * x @ p["b"]).sum(), checkify.float_checks, "nan|by zero"),
        (lambda p, x: p["b"][(99 * x).astype(int)].sum(), checkify.index_checks, "out-of-bounds"),
    ],
    ids=["backward", "index"],
)
def test_checkify_finds_errors_under_an_outer_grad(loss, checks, message):
    error, _ = jax.jit(checkify.checkify(jax.grad(ZERO.apply(loss)), checks))(PARAMS, X)
    with pytest.raises(checkify.JaxRuntimeError, match=message):
        error.throw()


def test_what_has_no_derivative_stays_out_of_an_outer_grad():
    def fn(p, x):
        return model(p, x), jnp.sqrt(0 * p["b"]), lax.stop_gradient(x @ p["b"])

    def gradient(fn):
        def loss(p):
            value, _, detached = fn(p, X)
            return value * jax.pure_callback(np.tanh, detached, detached).sum()

        return jax.jit(jax.grad(loss))(PARAMS)

    assert_close(gradient(Zero(3, mesh(data=1)).apply(fn)), gradient(fn))


@pytest.mark.parametrize(
    "layer",
    [lambda h, w: jnp.tanh(h @ w), lambda h, w: jnp.abs(h @ w) ** 1.5],
    ids=["smooth", "with an infinite second derivative"],
)
def test_an_outer_grad_of_the_value_alone(layer):
    def loss(stack, x):
        return lax.scan(lambda h, w: (layer(h, w), None), x, stack)[0].mean()

    stack, x = PARAMS["stack"], X * (np.arange(4) > 0)[:, None]
    actual = jax.jit(jax.grad(lambda p: ZERO.value_and_grad(loss)(p, x)[0]))(ZERO.shard(stack))
    assert np.isfinite(actual).all()
    assert_close(actual, jax.grad(loss)(stack, x))


@pytest.mark.skipif(has_new_remat(), reason="It saves only what has a name.")
def test_the_policy_of_an_outer_remat_sees_the_matmuls():
    def matmuls(policy):
        fn = jax.checkpoint(ZERO.apply(lambda w, x: jnp.sin(x @ w).sum()), policy=policy)
        lowered = jax.jit(jax.value_and_grad(fn)).lower(PARAMS["stack"][0], X)
        return lowered.compile(hlo.LEAN).as_text().count(" dot(")

    assert (matmuls(jax.checkpoint_policies.dots_saveable), matmuls(None)) == (2, 3)


def test_an_outer_scan_keeps_no_weights_for_each_iteration():
    def loss(w, xs):
        return lax.map(lambda x: ZERO.apply(lambda w, x: jnp.sin(x @ w).sum())(w, x), xs).sum()

    w, xs = ZERO.shard(normal(0, 256, 256)), normal(1, 32, 2, 256)
    compiled = jax.jit(jax.grad(loss)).lower(w, xs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 6 * w.nbytes


@pytest.mark.parametrize(
    ("offload", "parts", "mode"),
    [
        ("optimizer", 1, "reverse"),
        pytest.param("optimizer", 2, "reverse", marks=pytest.mark.long),
        pytest.param("optimizer", 2, "forward", marks=pytest.mark.long),
        pytest.param("all", 2, "reverse", marks=pytest.mark.long),
        pytest.param("all", 1, "forward", marks=pytest.mark.long),
    ],
)
def test_derivatives_of_gradients_that_are_offloaded(offload, parts, mode):
    def derivative(grad_fn, p):
        def size(x):
            return jnp.sum(grad_fn(p, x)[1]["stack"] ** 2)

        return jax.jit(jax.grad(size) if mode == "reverse" else lambda x: along(size, x))(X)

    zero = Zero(3, mesh(data=2), offload=offload)
    actual = derivative(zero.value_and_grad(model, microbatches=parts), zero.shard(PARAMS))
    assert_close(actual, derivative(jax.value_and_grad(model), PARAMS))
