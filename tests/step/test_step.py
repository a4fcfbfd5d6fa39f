"""`zero.step` against plain JAX and optax on one device. Run on simulated devices."""

import dataclasses
import functools

import backends
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_close, assert_same_bits, layout, mesh, normal, train_step

import zero_jax
from zero_jax import Zero, metrics
from zero_jax._sharding import sliced

# The first three are streamed in slices. No device count divides the table's sizes.
PARAMS = {
    "stack": normal(0, 3, 128, 128, scale=0.1),
    "table": normal(1, 1031, 127),
    "into": normal(2, 127, 128, scale=0.1),
    "gains": 1 + normal(3, 3, 128, scale=0.1),
    "bias": normal(4, 128),
    "gain": np.float32([2]),
    "offset": np.float32(1),
    "empty": np.zeros((0, 4), np.float32),
}
OPTIMIZERS = {"adamw": optax.adamw(0.01), "sgd": optax.sgd(0.1, 0.9), "lamb": optax.lamb(0.01)}
BATCHES = [
    {"ids": np.arange(80) * 12 + i, "scale": np.full(80, scale, np.float32)}
    for i, scale in enumerate((1, np.nan, 2))
]


def loss(p, batch):
    def layer(x, weights):
        return jnp.tanh(x @ weights[0]) * weights[1], None

    x = (p["table"][batch["ids"]] * batch["scale"][:, None]) @ p["into"] + p["bias"]
    x, _ = jax.lax.scan(jax.checkpoint(layer), x, (p["stack"], p["gains"]))
    return jnp.mean(jnp.sin(x @ p["into"].T + p["offset"])) * p["gain"][0] + p["empty"].sum()


def clipped(name):
    return optax.chain(zero_jax.clip_by_global_norm(0.01), OPTIMIZERS[name])


@functools.cache
def on_one_device(name):
    """The params after the two clean batches, and the losses and norms of those."""
    tx = optax.chain(optax.clip_by_global_norm(0.01), OPTIMIZERS[name])
    params, state, found = PARAMS, tx.init(PARAMS), []
    for batch in BATCHES[::2]:
        value, grads = jax.jit(jax.value_and_grad(loss))(params, batch)
        updates, state = jax.jit(tx.update)(grads, state, params)
        params = optax.apply_updates(params, updates)
        found.append((value, optax.tree.norm(grads)))
    return params, found


def moved(params):
    return jax.tree.map(np.subtract, params, PARAMS)


def case(*values, long=False, **options):
    name = "-".join(map(str, (*values, *options.values())))
    return pytest.param(*values, options, id=name, marks=[pytest.mark.long] * long)


@pytest.mark.parametrize(
    ("platform", "devices", "name", "microbatches", "options"),
    [
        case("cpu", 8, "sgd", 1, stage=2),
        case("gpu", 1, "sgd", 2, stage=3, offload="all"),
        case("gpu", 8, "adamw", 1, stage=3, offload="all", pad=True),
        case("cpu", 8, "sgd", 2, stage=3, offload="disk", long=True),
        case("gpu", 8, "sgd", 2, stage=3, offload="all", explicit=True, long=True),
        case("gpu", 5, "sgd", 2, stage=3, offload="all", pad=True, long=True),
        case("tpu", 8, "sgd", 2, stage=3, offload="all", long=True),
        case("gpu", 8, "lamb", 2, stage=1, offload="optimizer", long=True),
        case("cpu", 8, "sgd", 1, stage=0, offload="optimizer", explicit=True, long=True),
        case("cpu", 1, "lamb", 1, stage=2, offload="disk", long=True),
    ],
)
@pytest.mark.filterwarnings("ignore:These weights stay whole")
def test_one_devices_numbers(platform, devices, name, microbatches, options, tmp_path):
    """With a clip that acts, and a step that is skipped."""
    options = dict(options, offload_dir=tmp_path if options.get("offload") == "disk" else None)
    zero = Zero(mesh=mesh(options.pop("explicit", False), data=devices), **options)
    zero = backends.on(platform, zero)
    step = zero.step(loss, zero.optimizer(clipped(name)), microbatches=microbatches)
    params = zero.shard(PARAMS)
    state, found = step.init(params), []
    first = layout((params, state))
    for batch in BATCHES:
        given = jax.tree.leaves((params, state.inner))
        params, state, value = jax.block_until_ready(step(params, state, zero.shard_batch(batch)))
        assert all(x.is_deleted() for x in given if x.ndim)
        found.append((value, metrics(state).grad_norm))
    expected, expected_found = on_one_device(name)
    assert min(norm for _, norm in expected_found) > 0.01
    assert metrics(state).skipped == 1
    assert layout((params, state)) == first
    assert_close(found[::2], expected_found)
    assert_close(moved(zero.unshard(params)), moved(expected), 1e-3)


@pytest.mark.parametrize("offload", [None, pytest.param("all", marks=pytest.mark.long)])
def test_the_loop_by_hand_is_its_equal_under_a_loss_scale(offload):
    zero = Zero(3, offload=offload, pad=True)
    tx, batch = zero.optimizer(clipped("sgd"), loss_scale=1024), zero.shard_batch(BATCHES[0])
    step, params = zero.step(loss, tx), zero.shard(PARAMS, jnp.float16)
    by_hand = train_step(zero.value_and_grad(lambda p, b: 1024 * loss(p, b)), tx)
    expected = jax.jit(by_hand)(params, tx.init(params), batch)
    params, state, value = step(params, step.init(params), batch)
    assert value * 1024 == expected[2]
    assert metrics(state).skipped == 0
    assert_close(zero.unshard((params, state)), zero.unshard(expected[:2]))


def linear(params, x, factor=1.0, *, squared=False):
    y = factor * (x @ params["base"] + x @ params["lora"])
    return jnp.mean(y**2 if squared else y), {"rows": y.sum(1)}


LINEAR, X = {"base": normal(0, 16, 8), "lora": normal(1, 16, 8)}, normal(2, 8, 16)


@pytest.mark.parametrize("offload", [None, "all"])
def test_frozen_leaves_have_no_state_and_are_not_copied(offload):
    zero = Zero(3, offload=offload)
    tx = zero.optimizer(optax.chain(optax.add_decayed_weights(0.5), optax.sgd(1.0, 0.9)))
    step, params = zero.step(linear, tx, has_aux=True, wrt="lora"), zero.shard(LINEAR)
    state, base = step.init(params), params["base"]
    assert [x.shape for x in jax.tree.leaves((state.inner, state.master))] == [(16, 8)]
    assert step._trained(params) == [("lora",)]
    params, _, result = step(params, state, X, 3.0, squared=True)
    expected, grads = jax.value_and_grad(linear, has_aux=True)(LINEAR, X, 3.0, squared=True)
    assert params["base"] is base
    assert_same_bits(base, LINEAR["base"])
    assert_close((result, params["lora"]), (expected, 0.5 * LINEAR["lora"] - grads["lora"]))


@pytest.mark.parametrize(
    ("platform", "offload", "microbatches"),
    [("gpu", "all", 2), pytest.param("cpu", "disk", 1, marks=pytest.mark.long)],
)
def test_a_stack_that_a_python_loop_indexes(platform, offload, microbatches, tmp_path):
    def indexed(params, x):
        for i in (2, 0, 2):
            x = jnp.tanh(x @ params["indexed"][i])
        for w in params["iterated"]:
            x = jnp.tanh(x @ w)
        return jnp.mean(x**2)

    weights = {"indexed": normal(0, 4, 16, 16, scale=0.3), "iterated": normal(1, 2, 16, 16)}
    folder = tmp_path if offload == "disk" else None
    zero = backends.on(platform, Zero(3, mesh(data=2), offload=offload, offload_dir=folder))
    step = zero.step(indexed, zero.optimizer(optax.sgd(1.0)), microbatches=microbatches)
    params = zero.shard(weights)
    params, _, _ = step(params, step.init(params), zero.shard_batch(X))
    grads = jax.jit(jax.grad(indexed))(weights, X)
    assert_close(jax.tree.map(np.subtract, weights, zero.unshard(params)), grads, 1e-4)


def test_the_sum_of_offloaded_gradients_starts_from_unwritten_memory(monkeypatch):
    """As it does on a GPU, whose compiler only allocates a stack that is written by layers."""

    def unwritten(layout, dtype):
        return jax.device_put(jnp.full(layout.shape, jnp.nan, dtype), jax.memory.Space.Host)

    monkeypatch.setattr(sliced, "zeros", unwritten)
    zero, fn = Zero(3, mesh(data=1), offload="optimizer"), lambda p, x: linear(p, x)[0]
    _, grads = jax.jit(zero.value_and_grad(fn, microbatches=2))(zero.shard(LINEAR), X)
    assert_close(grads, jax.grad(fn)(LINEAR, X))


def test_a_new_number_does_not_trace_it_again():
    zero, traces = Zero(3), []
    tx = zero.optimizer(optax.sgd(0.0))
    step = zero.step(lambda *args: traces.append(1) or linear(*args)[0], tx)
    params, values = zero.shard(LINEAR), []
    state = step.init(params)
    for factor in (1.0, 2.0):
        params, state, value = step(params, state, X, factor)
        values.append(value)
    assert len(traces) == 1
    assert values[1] == 2 * values[0]


def test_a_transformation_that_asks_for_the_loss_gets_it():
    zero = Zero(2)
    step = zero.step(lambda p, x: linear(p, x, squared=True)[0], zero.optimizer(optax.polyak_sgd()))
    params = zero.shard(LINEAR)
    params, _, _ = step(params, step.init(params), X)
    value, grads = jax.value_and_grad(lambda p: linear(p, X, squared=True)[0])(LINEAR)
    tx = optax.polyak_sgd()
    updates, _ = tx.update(grads, tx.init(LINEAR), LINEAR, value=value)
    assert_close(params, optax.apply_updates(LINEAR, updates))


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.dense = nnx.LoRALinear(16, 8, lora_rank=2, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5)

    def __call__(self, x, rngs):
        return jnp.mean(jnp.sin(self.dropout(self.norm(self.dense(x)), rngs=rngs)))


@pytest.mark.parametrize(
    ("offload", "wrt"), [pytest.param(None, None, marks=pytest.mark.long), ("all", nnx.LoRAParam)]
)
def test_a_module_is_updated_in_place_with_its_statistics_and_streams(offload, wrt):
    zero, tx = Zero(3, offload=offload), optax.sgd(0.5, 0.9)
    net, rngs, expected, expected_rngs = zero.shard(Net()), nnx.Rngs(1), Net(), nnx.Rngs(1)
    step = zero.step(Net.__call__, zero.optimizer(tx), wrt=wrt)
    state, optimizer = step.init(net), nnx.Optimizer(expected, tx, wrt=wrt or nnx.Param)
    gradient = nnx.jit(nnx.grad(Net.__call__, argnums=nnx.DiffState(0, wrt or nnx.Param)))
    for _ in range(2):
        returned, state, _ = jax.block_until_ready(step(net, state, zero.shard_batch(X), rngs))
        assert returned is net
        optimizer.update(expected, gradient(expected, X, expected_rngs))
    assert rngs.default.count[...] == 2
    assert_close(nnx.state(net), nnx.state(expected))


def test_running_statistics_are_left_and_those_of_fp8_layers_are_replaced():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Dense(8, dot_general_cls=nn.fp8_ops.Fp8DirectDotGeneralOp)(x)
            return jnp.mean(nn.BatchNorm(use_running_average=True)(x) ** 2)

    zero, variables = Zero(3), jax.jit(Model().init)(jax.random.key(0), X)
    step, params = zero.step(Model().apply, zero.optimizer(optax.sgd(1.0))), zero.shard(variables)
    params, _, _ = step(params, step.init(params), zero.shard_batch(X))
    grads, own = jax.jit(jax.grad(Model().apply))(variables, X), nn.fp8_ops.OVERWRITE_WITH_GRADIENT
    assert_same_bits(params["batch_stats"], variables["batch_stats"])
    assert_close(params[own], grads[own])


def test_abstract_params_give_the_state_and_the_program():
    zero = Zero(3, offload="all")
    step = zero.step(lambda p, x: linear(p, x)[0], zero.optimizer(optax.adam(1.0)))
    params = zero.shard(LINEAR, jnp.bfloat16)
    shapes = zero.shard(jax.eval_shape(lambda: LINEAR), jnp.bfloat16)
    assert layout(step.init(shapes)) == layout(step.init(params))
    assert "all_gather" in step.lower(shapes, step.init(shapes), X).as_text()


def test_settings_are_never_stale():
    zero = Zero(3, mesh(data=2))
    step = zero.step(lambda p, x, c: c.weight + 0 * p.sum(), zero.optimizer(optax.sgd(1.0)))
    state = step.init(params := zero.shard(np.ones(2, np.float32)))
    frozen = dataclasses.make_dataclass("Settings", ["weight"], frozen=True)
    for weight in (1.0, 2.0):
        params, state, loss = step(params, state, X, frozen(weight))
        assert loss == weight
    for eq in (False, True):  # Hashed by identity, and unhashable.
        with pytest.raises(TypeError, match=r"Settings.*frozen dataclass"):
            step(params, state, X, dataclasses.make_dataclass("Settings", ["weight"], eq=eq)(1.0))


def test_a_module_may_have_nan_as_a_setting():
    zero, model, traces = Zero(3), nnx.Linear(X.shape[1], 8, rngs=nnx.Rngs(0)), []
    model.fill = float("nan")

    def loss(model, x):
        traces.append(None)
        return jnp.nan_to_num(model.fill, nan=2.0) * model(x).mean()

    step = zero.step(loss, zero.optimizer(optax.sgd(1.0)))
    state = step.init(model := zero.shard(model))
    for _ in range(3):
        model, state, _ = step(model, state, X)
    assert_close(model.bias[...], np.full(8, -3 * 2 / 8))
    assert len(traces) == 1


def test_what_it_cannot_run_is_refused_by_its_cause(tmp_path):
    zero, fn = Zero(3), lambda p, x: linear(p, x)[0]
    tx, params = zero.optimizer(optax.sgd(1.0, 0.9)), zero.shard(LINEAR)
    for other in (optax.sgd(1.0), optax.chain(tx)):
        with pytest.raises(TypeError, match="nothing around it"):
            zero.step(fn, other)
    with pytest.raises(ValueError, match="same `Zero`"):
        Zero(2).step(fn, tx)
    with pytest.raises(TypeError, match=r"state that `step\.init` returned"):
        zero.step(fn, tx)(params, X, X)
    with pytest.raises(ValueError, match="does not match the params"):
        zero.step(fn, tx, wrt="lora")(params, tx.init(params), X)
    assert_same_bits(params, LINEAR)

    def sowing(net, x):
        net.seen = nnx.Intermediate(x)
        return net(x, nnx.Rngs(0))

    step, net = zero.step(sowing, tx), zero.shard(Net())
    with pytest.raises(ValueError, match=r"nnx\.pop"):
        step(net, step.init(net), X)
    on_disk = Zero(2, offload="disk", offload_dir=tmp_path)
    with pytest.raises(ValueError, match=r"zero\.step"):
        on_disk.optimizer(optax.adam(1.0)).init(on_disk.shard(LINEAR))


def test_params_on_disk_can_be_evaluated(tmp_path):
    zero = Zero(3, offload="disk", offload_dir=tmp_path)
    params, evaluate = zero.shard(LINEAR), zero.apply(linear)
    for factor in (1.0, 2.0):
        assert_close(evaluate(params, zero.shard_batch(X), factor), linear(LINEAR, X, factor))
    with pytest.raises(TypeError, match=r"zero\.step"):
        zero.value_and_grad(linear, has_aux=True)(params, X)
