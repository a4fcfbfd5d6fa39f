"""A teacher or a reference is gathered at use, wherever the loss takes it from."""

import functools

import hlo
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_close, mesh, normal, whole_bytes

import zero_jax
from zero_jax import Zero

ZERO = Zero(3, mesh(data=4))
WIDTH, LAYERS = 64, 12


def weights(seed, hidden=WIDTH, layers=LAYERS):
    shapes = {"up": (WIDTH, hidden), "gain": (hidden,), "down": (hidden, WIDTH)}
    return [
        {k: normal((seed, i, j), *x, scale=0.1) for j, (k, x) in enumerate(shapes.items())}
        for i in range(layers)
    ]


def model(layers, x):
    for p in layers:
        x += jnp.tanh(x @ p["up"]) * (1 + p["gain"]) @ p["down"]
    return x


def distil(params, x, teacher):
    return jnp.mean((model(params, x) - model(teacher, x)) ** 2)


STUDENT, TEACHER, X = weights(0, layers=1), weights(1, hidden=96), normal(2, 8, WIDTH)


@functools.cache
def expected():
    return jax.jit(jax.value_and_grad(distil))(STUDENT, X, TEACHER)


def spelled(way, zero, teacher):
    """A function of the params, the batch and the teacher."""
    grad = zero.value_and_grad
    return {
        "argument": grad(distil),
        "before the batch": lambda p, x, t: grad(lambda p, t, x: distil(p, x, t))(p, t, x),
        "closure": lambda p, x, t: grad(lambda p, x: distil(p, x, t))(p, x),
        "closure with the batch": lambda p, x, t: grad(lambda p: distil(p, x, t))(p),
        "constant": lambda p, x, _: grad(lambda p, x: distil(p, x, teacher))(p, x),
    }[way]


@pytest.mark.parametrize(
    "way",
    [
        "argument",
        "closure with the batch",
        "constant",
        pytest.param("before the batch", marks=pytest.mark.long),
        pytest.param("closure", marks=pytest.mark.long),
    ],
)
def test_a_teacher_is_gathered_once_and_a_layer_at_a_time(way):
    args = ZERO.shard(STUDENT), ZERO.shard_batch(X), ZERO.shard(TEACHER)
    step = jax.jit(spelled(way, ZERO, args[2]))
    assert_close(step(*args), expected())
    report = zero_jax.report(ZERO, step, *args, strict=True, compiler_options=hlo.LEAN)
    formula = 3 / 4 * (whole_bytes(TEACHER) + 3 * whole_bytes(STUDENT))
    assert report.traffic["data"] == pytest.approx(formula, rel=0.05)
    assert report.memory.temporaries < whole_bytes(TEACHER) / 2
    assert report.frozen == pytest.approx(whole_bytes(TEACHER), rel=0.01)
    assert "frozen" in str(report)


@pytest.mark.parametrize(
    "loss",
    [
        lambda w, x, edges: jnp.sum(edges @ jnp.tanh(x @ w)),
        lambda w, x, mask: jnp.sum((x @ w) @ (x @ w).T * mask),
        lambda w, x, y: jnp.sum((x @ w) * (y @ w)),
    ],
    ids=["edges", "mask", "second view"],
)
def test_data_is_not_taken_for_weights(loss):
    w, x = ZERO.shard(normal(0, 32, 16)), ZERO.shard_batch(normal(1, 32, 32))
    assert zero_jax.report(ZERO, ZERO.value_and_grad(loss), w, x, x).frozen == 0


def test_a_replicated_constant_is_not_gathered():
    step = ZERO.value_and_grad(lambda p, x: distil(p, x, TEACHER[:1]))
    assert zero_jax.report(ZERO, step, ZERO.shard(STUDENT), ZERO.shard_batch(X)).frozen == 0


SMALL = weights(3, hidden=50, layers=2)
SETTINGS = {
    "padded": lambda _: Zero(3, mesh(data=3), pad=True),
    "explicit": lambda _: Zero(3, mesh(explicit=True, data=2)),
    "offloaded": lambda _: Zero(3, mesh(data=3), offload="all", pad=True),
    "on disk": lambda folder: Zero(3, mesh(data=1), offload="disk", offload_dir=folder),
    "budget": lambda _: Zero(3, mesh(data=2), activation_memory=10**7),
}


@pytest.mark.parametrize(
    ("setting", "quantize"),
    [
        ("offloaded", None),
        *(pytest.param(x, None, marks=pytest.mark.long) for x in SETTINGS if x != "offloaded"),
        pytest.param("budget", "int8", marks=pytest.mark.long),
    ],
)
def test_a_step_with_microbatches_in_any_setting(setting, quantize, tmp_path):
    """The batch has as many rows as the teacher's matrices, which is no cause for a warning."""
    zero, x = SETTINGS[setting](tmp_path), normal(4, 64 if setting == "budget" else 48, WIDTH)
    teacher = zero_jax.weights.quantize(SMALL, quantize) if quantize else SMALL
    step = zero.step(distil, zero.optimizer(optax.sgd(1.0)), microbatches=2)
    params, placed = zero.shard(STUDENT), zero.shard(teacher)
    params, _, loss = step(params, step.init(params), zero.shard_batch(x), placed)
    plain = [{k: np.asarray(w) for k, w in layer.items()} for layer in teacher]
    grads = jax.tree.map(np.subtract, STUDENT, zero.unshard(params))
    assert_close((loss, grads), jax.value_and_grad(distil)(STUDENT, x, plain), 1e-4)


def test_an_outer_derivative_still_reaches_it():
    args = ZERO.shard(STUDENT), ZERO.shard_batch(X), ZERO.shard(TEACHER[:2])
    actual = jax.jit(jax.grad(ZERO.apply(distil), (0, 2)))(*args)
    assert_close(actual, jax.grad(distil, (0, 2))(STUDENT, X, TEACHER[:2]))


def test_an_nnx_module():
    def loss(student, x, teacher):
        return jnp.mean((student(x) - teacher(x)) ** 2)

    student, teacher = (nnx.Linear(WIDTH, 8, rngs=nnx.Rngs(i)) for i in range(2))
    wanted = nnx.value_and_grad(loss)(student, X, teacher)
    step = nnx.jit(ZERO.value_and_grad(loss))
    args = ZERO.shard(student), ZERO.shard_batch(X), ZERO.shard(teacher)
    assert_close(step(*args), wanted)
    report = zero_jax.report(ZERO, step, *args, strict=True)
    assert report.frozen == whole_bytes(nnx.state(teacher))
