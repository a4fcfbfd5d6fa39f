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
from zero_jax._jaxpr.subjaxprs import notes_in
from zero_jax._passes.gather.fallbacks import GatheredAtUse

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


def cropped(x, key):
    starts = jax.random.randint(key, (len(x),), 0, 8)
    return jax.vmap(lambda row, i: jax.lax.dynamic_slice(jnp.tile(row, 2), (i,), (32,)))(x, starts)


KEY = jax.random.key(0)
WITH_DATA = {
    "edges": lambda w, x, edges: edges @ jnp.tanh(x @ w),
    "mask": lambda w, x, mask: (x @ w) @ (x @ w).T * mask,
    "second view": lambda w, x, y: (x @ w) * (y @ w),
    "targets of a contrastive loss": lambda w, x, y: x @ w @ y[:, :16].T,
    "random crop": lambda w, x, y: cropped(x, KEY) @ w + cropped(y, KEY)[:, :16],
    "resize": lambda w, x, y: jax.image.resize(x + y, (32, 64), "linear")[:, ::2] @ w,
    "noisy weights": lambda w, x, y: x @ (w + jax.random.normal(KEY, w.shape)) * y[:, :16],
    "cache by layer": lambda w, x, y: jnp.einsum("bd,lbd->bl", x @ w, y.reshape(2, 32, 16)),
    "no matmul with a param": lambda w, x, y: x @ y * w.sum(),
}


@pytest.mark.parametrize("name", WITH_DATA)
def test_data_is_not_taken_for_weights(name):
    def loss(w, x, y):
        return WITH_DATA[name](w, x, y).sum()

    w, x, y = ZERO.shard(normal(0, 32, 16)), *(ZERO.shard_batch(normal(i, 32, 32)) for i in (1, 2))
    assert frozen_bytes(loss, w, x, y) == 0


def frozen_bytes(loss, *args):
    (note,) = notes_in(jax.make_jaxpr(ZERO.value_and_grad(loss))(*args), GatheredAtUse)
    return note.frozen


def test_a_base_beside_adapters_and_a_backbone_before_a_head():
    def merged(lora, x, base):
        return jnp.tanh(x @ (base + lora[0] @ lora[1])).sum()

    def probed(head, backbone, x):
        return (model(backbone, x) @ head).sum()

    base, lora = normal(0, WIDTH, 96), [normal(1, WIDTH, 4), normal(2, 4, 96)]
    assert frozen_bytes(merged, lora, X, base) == base.nbytes
    assert frozen_bytes(probed, lora[0], TEACHER[:2], X) == whole_bytes(TEACHER[:2])


def test_the_params_as_their_own_reference_are_refused_before_they_are_donated():
    step, params = ZERO.step(distil, ZERO.optimizer(optax.sgd(1.0))), ZERO.shard(STUDENT)
    with pytest.raises(ValueError, match="passed twice"):
        step(params, step.init(params), X, params)
    assert_close(params, STUDENT)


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


def test_a_teacher_under_its_own_apply_is_left_to_that():
    def loss(student, x, teacher):
        return jnp.mean((student(x) - ZERO.apply(nnx.Linear.__call__)(teacher, x)) ** 2)

    student, teacher = (ZERO.shard(nnx.Linear(WIDTH, 8, rngs=nnx.Rngs(i))) for i in range(2))
    traced = nnx.jit(ZERO.value_and_grad(loss)).trace(student, X, teacher)
    assert notes_in(traced.traced.jaxpr, GatheredAtUse) == [GatheredAtUse(())]
