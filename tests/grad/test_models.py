"""Unmodified Flax models train as they do on one device, in TrainState and in nnx.Optimizer."""

import contextlib
import functools

import jax
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from helpers import STAGES, assert_close, layout, mesh
from models import LINEN, NNX

import zero_jax
from zero_jax import Zero

STEPS = 3


def sgd(zero):
    # SGD shows a wrongly scaled gradient, which Adam would hide.
    clip = (zero_jax if zero else optax).clip_by_global_norm(1.0)
    tx = optax.chain(clip, optax.sgd(0.3, momentum=0.9))
    return zero.optimizer(tx) if zero else tx


def train_linen(task, zero=None):
    """Returns the losses, the first gradients, and the last params and statistics."""
    variables = zero.init(task.init) if zero else jax.jit(task.init)()
    state = TrainState.create(apply_fn=None, params=variables.pop("params"), tx=sgd(zero))
    carry = zero.shard((state, variables)) if zero else (state, variables)
    grad_fn = (zero or jax).value_and_grad(task.loss, has_aux=True)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(carry, batch):
        state, stats = carry
        key = jax.random.fold_in(jax.random.key(1), state.step)
        (loss, stats), grads = grad_fn(state.params, batch, stats, key)
        return (state.apply_gradients(grads=grads), stats), (loss, grads)

    history, first = [], zero and layout(carry)
    for seed in range(STEPS):
        batch = zero.shard_batch(task.batch(seed)) if zero else task.batch(seed)
        carry, result = jax.block_until_ready(step(carry, batch))
        history.append(result)
    if zero:
        assert layout(carry) == first
        assert step._cache_size() == 1
    return [loss for loss, _ in history], history[0][1], carry[0].params, carry[1]


def train_nnx(task, zero=None):
    model = zero.init(task.init) if zero else nnx.jit(task.init)()
    optimizer = nnx.Optimizer(model, sgd(zero), wrt=nnx.Param)
    optimizer = zero.shard(optimizer) if zero else optimizer
    traces = []

    @nnx.jit
    def step(model, optimizer, batch):
        traces.append(None)
        loss, grads = (zero or nnx).value_and_grad(task.loss)(model, batch)
        optimizer.update(model, grads)
        return loss, grads

    history, first = [], layout(nnx.state((model, optimizer)))
    for seed in range(STEPS):
        batch = zero.shard_batch(task.batch(seed)) if zero else task.batch(seed)
        history.append(jax.block_until_ready(step(model, optimizer, batch)))
    if zero:
        assert layout(nnx.state((model, optimizer))) == first
        assert len(traces) == 1
    params, stats = nnx.state(model, nnx.Param, (nnx.BatchStat, nnx.RngCount))
    return [loss for loss, _ in history], history[0][1], params, stats


FRAMEWORKS = {"linen": (train_linen, LINEN), "nnx": (train_nnx, NNX)}


@functools.cache
def on_one_device(framework, name):
    train, tasks = FRAMEWORKS[framework]
    return jax.device_get(train(tasks[name]))


def check(framework, name, zero, context=contextlib.nullcontext):
    train, tasks = FRAMEWORKS[framework]
    expected = on_one_device(framework, name)
    with context():
        actual = train(tasks[name], zero)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, reference in zip(actual, expected, strict=True):
        if jax.tree.leaves(reference):
            assert_close(ours, reference)


@pytest.mark.parametrize(
    "stage", [*(pytest.param(x, marks=pytest.mark.long) for x in STAGES[:3]), 3]
)
@pytest.mark.parametrize("name", LINEN)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_training_matches_one_device(framework, name, stage):
    check(framework, name, Zero(stage))


@pytest.mark.parametrize(
    ("framework", "name", "stage", "set_mesh"),
    [
        pytest.param("linen", "scanned", 3, False, marks=pytest.mark.long),
        ("linen", "conv", 1, True),
        pytest.param("linen", "rnn", 0, False, marks=pytest.mark.long),
        ("nnx", "scanned", 3, True),
        ("nnx", "conv", 2, False),
    ],
)
def test_explicit_mesh(framework, name, stage, set_mesh):
    explicit = mesh(explicit=True)
    context = (lambda: jax.set_mesh(explicit)) if set_mesh else contextlib.nullcontext
    check(framework, name, Zero(stage, explicit), context)


def test_auto_mesh_under_set_mesh():
    zero = Zero(3)
    check("nnx", "conv", zero, lambda: jax.set_mesh(zero.mesh))


@pytest.mark.parametrize("explicit", [False, True])
def test_single_device(explicit):
    check("linen", "conv", Zero(3, mesh(explicit, data=1)))
