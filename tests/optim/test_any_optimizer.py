"""Any optax optimizer runs on sharded masters as it does on one device."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
import pytest
from helpers import (
    STAGES,
    assert_close,
    assert_same_bits,
    device_bytes,
    layout,
    mesh,
    normal,
    optimize,
    whole_bytes,
)

import zero_jax
from zero_jax import Zero, master_params


def scale_by_extra_argument():
    def update(grads, state, params=None, *, factor, transform):
        return jax.tree.map(lambda g: transform(g) * factor, grads), state

    return optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), update)


OPTIMIZERS = {
    "adamw": optax.adamw(0.01),
    "lion": optax.lion(0.01),
    "lamb": optax.lamb(0.01),
    "adafactor": optax.adafactor(0.01, min_dim_size_to_factor=16),
    "muon": optax.contrib.muon(0.01),
    "schedule-free": optax.contrib.schedule_free_adamw(0.01),
    "partition": optax.partition(
        {1: optax.sgd(0.1, 0.9), 2: optax.adam(0.01)}, lambda p: jax.tree.map(jnp.ndim, p)
    ),
    "inject_hyperparams": optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.01, 0, 9)),
    "MultiSteps": optax.MultiSteps(optax.adam(0.01), 2),
    "extra arguments": optax.chain(optax.trace(0.9), scale_by_extra_argument()),
}
EXTRA_ARGS = {"extra arguments": {"factor": -0.1, "transform": jnp.tanh}}


def tree(seed, dtype=jnp.bfloat16):
    shapes = {"matrix": (32, 48), "odd": (17, 29), "bias": (64,)}
    return {
        k: normal([seed, *shape], *shape, scale=0.1).astype(jnp.bfloat16).astype(dtype)
        for k, shape in shapes.items()
    }


def moved(params):
    return jax.tree.map(np.subtract, jax.device_get(params), tree(0, np.float32))


@functools.cache
def on_one_device(name):
    tx = optax.chain(optax.clip_by_global_norm(1.0), OPTIMIZERS[name])
    grads = [tree(seed, np.float32) for seed in range(1, 5)]
    return moved(optimize(tx, tree(0, np.float32), grads, **EXTRA_ARGS.get(name, {}))[0])


@pytest.mark.filterwarnings("ignore:These weights stay whole")
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.long
def test_matches_one_device(name, stage):
    zero = Zero(stage, mesh(explicit=stage == 2))
    tx = zero.optimizer(optax.chain(zero_jax.clip_by_global_norm(1.0), OPTIMIZERS[name]))
    start = zero.shard(tree(0))
    params, state = optimize(
        tx, start, [tree(seed) for seed in range(1, 5)], **EXTRA_ARGS.get(name, {})
    )
    assert_close(moved(master_params(state, params)), on_one_device(name))
    assert layout((params, state)) == layout((start, tx.init(start)))
    assert stage == 0 or device_bytes(state) < whole_bytes(state) / 6


@pytest.mark.parametrize("shape", [(256, 256), (1024, 128)])
def test_muon_divides_its_work(shape):
    def flops(tx, params):
        compiled = jax.jit(tx.update).lower(params, tx.init(params), params).compile()
        return compiled.cost_analysis()["flops"]

    zero, muon, params = Zero(3), optax.contrib.muon(0.01), {"w": normal(0, *shape)}
    assert flops(zero.optimizer(muon), zero.shard(params)) < 1.2 * flops(muon, params) / 8


def needs_only_a_rate(fn):
    parameters = inspect.signature(fn).parameters if inspect.isfunction(fn) else {}
    required = {name for name, p in parameters.items() if p.default is p.empty}
    return "learning_rate" in parameters and required <= {"learning_rate"}


# The first needs a key, and the others a loss function or its value.
NEED_MORE = ("noisy_sgd", "lbfgs", "momo", "momo_adam", "sophia")
CATALOGUE = {
    name: fn
    for module in (optax, optax.contrib)
    for name, fn in vars(module).items()
    if not name.startswith("_") and name not in NEED_MORE and needs_only_a_rate(fn)
}


@pytest.mark.parametrize("name", CATALOGUE)
@pytest.mark.long
def test_every_optimizer_of_optax(name):
    zero, tx = Zero(3, pad=True), CATALOGUE[name](learning_rate=0.01)
    grads = [tree(seed, np.float32) for seed in (1, 2, 3)]
    params, state = optimize(zero.optimizer(tx), zero.shard(tree(0)), grads)
    expected, expected_state = optimize(tx, tree(0, np.float32), grads)
    assert_close(zero.unshard(master_params(state, params)), expected)
    assert [(x.shape, x.dtype) for x in jax.tree.leaves(zero.unshard(state).inner)] == [
        (x.shape, x.dtype) for x in jax.tree.leaves(expected_state)
    ]


@pytest.mark.parametrize(
    "wrap",
    [zero_jax.skip_nonfinite, Zero(3).optimizer, Zero(2, offload="optimizer").optimizer],
    ids=["no mesh", "sharded", "offloaded"],
)
def test_nans_that_the_chain_zeroes_do_not_skip_the_step(wrap):
    start = {"w": normal(0, 16, 8), "b": normal(1, 8)}
    grads = [{"w": normal(i, 16, 8), "b": np.float32([np.nan, 1] * 4)} for i in range(2)]
    tx = optax.chain(optax.zero_nans(), zero_jax.clip_by_global_norm(1.0), optax.sgd(0.1, 0.9))
    params, state = optimize(wrap(tx), start, [*grads, optax.tree.scale(np.inf, grads[0])])
    assert_close(params, optimize(tx, start, grads)[0])
    assert zero_jax.metrics(state).skipped == 1


@pytest.mark.parametrize(
    ("first", "scale"),
    [
        (optax.zero_nans(), 1.0),
        (optax.masked(optax.zero_nans(), {"w": True, "b": False}), None),
        (optax.chain(optax.trace(0.9), optax.zero_nans()), None),
        (optax.chain(optax.clip_by_global_norm(1.0), optax.freeze({"w": False, "b": True})), None),
        (optax.freeze({"w": True, "b": False}), None),
    ],
    ids=["a loss scale", "another weight", "after a moment", "in a norm", "beside a frozen one"],
)
def test_other_nans_do(first, scale):
    start = {"w": normal(0, 16, 8), "b": normal(1, 8)}
    tx = Zero(3).optimizer(optax.chain(first, optax.sgd(0.1)), loss_scale=scale)
    params, state = optimize(tx, start, [start | {"b": np.full(8, np.nan, np.float32)}])
    assert_same_bits(params, start)
    assert zero_jax.metrics(state).skipped == 1


SGD = optax.sgd(0.1, 0.9)
DISCARDING = {
    "frozen": optax.partition({"w": SGD, "b": optax.set_to_zero()}, {"w": "w", "b": "b"}),
    "selective": optax.selective_transform(SGD, freeze_mask={"w": False, "b": True}),
    "injected": optax.inject_hyperparams(
        lambda rate: optax.chain(optax.zero_nans(), optax.sgd(rate))
    )(0.1),
    "in one group": optax.chain(optax.masked(optax.zero_nans(), {"w": False, "b": True}), SGD),
    "after a clip": optax.chain(optax.clip(0.5), optax.zero_nans(), SGD),
    "after a norm": optax.chain(optax.clip_by_global_norm(1.0), optax.zero_nans(), SGD),
}


@pytest.mark.parametrize(
    "wrap",
    [zero_jax.skip_nonfinite, Zero(3).optimizer, Zero(2, offload="optimizer").optimizer],
    ids=["no mesh", "sharded", "offloaded"],
)
@pytest.mark.parametrize("name", DISCARDING)
def test_nans_that_reach_neither_the_updates_nor_the_state_do_not(name, wrap):
    start = {"w": normal(0, 16, 8), "b": normal(1, 8)}
    grads = [{"w": normal(i, 16, 8), "b": np.float32([np.nan, 1] * 4)} for i in range(2)]
    params, state = optimize(wrap(DISCARDING[name]), start, grads)
    assert_close(params, optimize(DISCARDING[name], start, grads)[0])
    assert zero_jax.metrics(state).skipped == 0


def test_nor_does_the_overflow_of_a_frozen_weight():
    start = {"w": normal(0, 16, 8), "b": normal(1, 8)}
    grads = [{"w": normal(2, 16, 8), "b": np.float32([np.nan, np.inf] * 4)}]
    tx = Zero(3).optimizer(DISCARDING["frozen"], loss_scale=4.0)
    params, _ = optimize(tx, start, optax.tree.scale(4, grads))
    assert_close(params, optimize(DISCARDING["frozen"], start, grads)[0])


def in_blocks_of_8():
    def padded(x):
        return jnp.pad(x, (0, -len(x) % 8))

    def update(grads, state, params=None):
        state = jax.tree.map(lambda m, g: 0.9 * m + padded(g), state, grads)
        return jax.tree.map(lambda m, g: -0.1 * m[: len(g)], state, grads), state

    return optax.GradientTransformation(
        lambda params: jax.tree.map(lambda x: padded(0 * x), params), update
    )


@pytest.mark.parametrize("offload", [None, "optimizer"])
@pytest.mark.parametrize("inner", [in_blocks_of_8(), Zero(2).optimizer(SGD)], ids=["own", "zero"])
def test_a_transformation_may_pad_its_state_as_zero_would(inner, offload):
    start, grads = {"w": normal(0, 69)}, [{"w": normal(i, 69)} for i in range(3)]
    params, state = optimize(Zero(2, offload=offload).optimizer(inner), start, grads)
    assert_close(params, optimize(SGD, start, grads)[0])
    assert state.skipped == 0


def test_a_python_number_may_seed_a_master():
    zero, weights = Zero(3), {"w": np.ones(8, np.float32), "t": 1.001}
    params = zero.shard(jax.tree.map(jnp.asarray, weights), dtype=jnp.bfloat16)
    state = zero_jax.seed_masters(zero.optimizer(optax.sgd(0.1)).init(params), weights)
    assert zero_jax.master_params(state, params)["t"] == np.float32(1.001)
