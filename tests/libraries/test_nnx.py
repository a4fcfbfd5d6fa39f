"""nnx modules hold more than layers: bare arrays, lists, configs and Variables of their own."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from helpers import assert_close, assert_same_bits, mesh, normal

from zero_jax import Zero, checkpoint, master_params

X = normal(0, 8, 8)
ZERO = Zero(3, mesh(data=2))


@dataclasses.dataclass
class Config:
    gain: float = 2.0


class Rotary(nnx.Module):
    def __init__(self):
        self.cos = jnp.cos(jnp.arange(8.0))


class Tables(nnx.Module):
    def __init__(self):
        self.linear, self.rotary = nnx.Linear(8, 8, rngs=nnx.Rngs(0)), Rotary()
        self.mask = jnp.tril(jnp.ones((8, 8), bool))

    def __call__(self, x):
        return jnp.where(self.mask, self.linear(x) * self.rotary.cos, 0)


class Stack(nnx.Module):
    def __init__(self):
        self.layers = nnx.vmap(lambda _: Tables())(jnp.arange(8))

    def __call__(self, x):
        scan = nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return scan(lambda x, layer: x + layer(x) / 4)(x, self.layers)


class Pair(nnx.Module):
    def __init__(self):
        self.angles = nnx.data((jnp.cos(jnp.arange(8.0)), jnp.sin(jnp.arange(8.0))))
        self.linear = nnx.Linear(8, 8, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.linear(x) * self.angles[0] + self.angles[1]


class NoPytree(nnx.Module, pytree=False):
    def __init__(self):
        self.gain, self.layers = jnp.arange(8.0), [nnx.Linear(8, 8, rngs=nnx.Rngs(0))]

    def __call__(self, x):
        return self.layers[0](x) * self.gain


class Settings(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
        self.config, self.widths, self.options = Config(), [4, 8], {"shift": 1.0}

    def __call__(self, x):
        return self.linear(x)[:, : self.widths[0]] * self.config.gain + self.options["shift"]


class Positive(nnx.Param):
    def get_value(self, **kwargs):
        return jax.nn.softplus(super().get_value(**kwargs))


class Constrained(nnx.Module):
    def __init__(self):
        self.w = Positive(jnp.asarray(normal(1, 8, 8)))

    def __call__(self, x):
        return x @ self.w[...]


def loss_fn(model, x):
    return jnp.mean((model(x) - 1) ** 2)


@pytest.mark.parametrize("make", [Tables, Stack, Pair, NoPytree, Settings, Constrained])
def test_a_module_from_init_takes_one_devices_step(make):
    expected, model = make(), ZERO.init(make)
    loss, grads = nnx.value_and_grad(loss_fn)(expected, X)
    nnx.update(expected, jax.tree.map(lambda p, g: p - g, nnx.state(expected, nnx.Param), grads))

    step = ZERO.step(loss_fn, ZERO.optimizer(optax.sgd(1.0, momentum=0.9)))
    model, _, found = step(model, step.init(model), ZERO.shard_batch(X))
    assert_close(found, loss)
    assert_close(nnx.state(model), nnx.state(expected))


def test_a_step_is_compiled_again_only_for_other_settings():
    traces, model = [], ZERO.init(Settings)
    step = ZERO.step(lambda m, x: traces.append(1) or loss_fn(m, x), ZERO.optimizer(optax.sgd(0)))
    state = step.init(model)
    for gain, count in [(2.0, 1), (2.0, 1), (3.0, 2)]:
        model.config = Config(gain)
        model, state, loss = step(model, state, ZERO.shard_batch(X))
        assert len(traces) == count
        assert_close(loss, loss_fn(ZERO.unshard(model), X))


def test_bare_arrays_are_restored_into_an_abstract_module(tmp_path):
    checkpoint.save(tmp_path, ZERO.init(Tables))
    restored = checkpoint.restore(tmp_path, Zero(1).shard(nnx.eval_shape(Tables)))
    assert_same_bits([restored.mask, restored.rotary.cos], [Tables().mask, Rotary().cos])


def test_an_array_beside_a_module_is_trained_with_it():
    def loss(params, x):
        return loss_fn(params["model"], x * params["temperature"])

    start = {"model": Tables(), "temperature": jnp.ones(8)}
    expected, params = nnx.grad(loss)(start, X), ZERO.shard(start)
    assert_close(nnx.jit(ZERO.value_and_grad(loss))(params, X)[1], expected)

    step = ZERO.step(loss, ZERO.optimizer(optax.sgd(1.0)))
    params, _, _ = step(params, step.init(params), ZERO.shard_batch(X))
    assert_close(params["temperature"], 1 - expected["temperature"])


def test_a_step_that_would_train_nothing_is_refused():
    params = ZERO.shard(nnx.State({"prompt": nnx.Variable(jnp.ones(8))}))
    loss, tx = lambda p, x: jnp.sum(x * p["prompt"]), ZERO.optimizer(optax.sgd(1.0))
    with pytest.raises(ValueError, match="Name what to train with `wrt=`"):
        ZERO.step(loss, tx).init(params)

    step = ZERO.step(loss, tx, wrt="prompt")
    assert_close(step(params, step.init(params), X)[0], [1 - X.sum(0)])


def test_any_variable_that_is_trained_has_its_master_read():
    class Gate(nnx.Variable):
        pass

    model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    model.gate, model.count = Gate(jnp.ones(8, jnp.bfloat16)), nnx.Variable(jnp.zeros(()))
    model = ZERO.shard(model)
    step = ZERO.step(lambda m, x: m.gate[...].sum(), ZERO.optimizer(optax.sgd(2**-12)), wrt=Gate)
    _, state, *_ = step(model, step.init(model), X)
    masters = master_params(state, model)
    assert set(masters) == {"bias", "gate", "kernel"}
    assert_same_bits(masters["gate"][...], jnp.full(8, 1 - 2**-12))
