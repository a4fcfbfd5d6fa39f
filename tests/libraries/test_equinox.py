"""Equinox's modules, with functions, settings, static fields and None among their leaves."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, assert_same_bits, device_bytes, mesh, normal, whole_bytes
from zero_traffic import assert_follows_formula

import zero_jax
from zero_jax import Zero, checkpoint

BF16, KEY, ZERO = jnp.bfloat16, jax.random.key(0), Zero(3, mesh(data=4))
STEPS, RATE = 40, 0.01


class Model(eqx.Module):
    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    offsets: jax.Array
    absent: None
    label: str
    power: int = eqx.field(static=True)

    def __init__(self, key):
        self.mlp = eqx.nn.MLP(16, 8, 32, 1, jax.nn.gelu, use_final_bias=False, key=key)
        self.dropout = eqx.nn.Dropout(0.25)
        self.offsets, self.absent, self.label, self.power = jnp.arange(8) % 2, None, "mine", 2

    def __call__(self, x, key):
        return self.mlp(self.dropout(x, key=key)) - self.offsets


def loss_fn(model, batch, key):
    y = jax.vmap(model)(batch["x"], jax.random.split(key, len(batch["x"])))
    return jnp.mean((y - batch["y"]) ** model.power)


def inputs(step):
    return {"x": normal(step, 8, 16), "y": 1 + normal(-step % 99, 8, 8)}, jax.random.key(step)


def floats(tree):
    return eqx.filter(tree, eqx.is_inexact_array)


def arrays(tree):
    return eqx.filter(tree, eqx.is_array)


def cast(model, dtype):
    return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, model)


def run(step, model, state, steps, zero=ZERO):
    for batch, key in map(inputs, steps):
        model, state, _ = jax.block_until_ready(step(model, state, zero.shard_batch(batch), key))
    return model, state


START = cast(Model(KEY), BF16)
TX = ZERO.optimizer(optax.sgd(RATE))


@eqx.filter_jit(donate="all")
@eqx.debug.assert_max_traces(max_traces=1)
def own_step(model, state, batch, key):
    loss, grads = ZERO.value_and_grad(loss_fn)(model, batch, key)
    updates, state = TX.update(grads, state, floats(model))
    return eqx.apply_updates(model, updates), state, loss


@pytest.fixture(scope="module")
def trained():
    model = ZERO.shard(Model(KEY), BF16)
    return run(own_step, model, TX.init(model), range(STEPS))


def test_bf16_training_gives_one_devices_numbers(trained):
    @eqx.filter_jit
    def plain(masters, batch, key):
        grads = eqx.filter_grad(loss_fn)(masters[1], batch, key)
        return eqx.apply_updates(masters[0], jax.tree.map(lambda g: -RATE * g, grads))

    def change(masters):
        return jax.tree.map(np.subtract, floats(masters), floats(cast(START, "f4")))

    expected = rounded_only = cast(START, "f4")
    for step in range(STEPS):
        expected = plain((expected, cast(cast(expected, BF16), "f4")), *inputs(step))
        rounded_only = cast(cast(plain((rounded_only,) * 2, *inputs(step)), BF16), "f4")
    model, state = trained
    masters = zero_jax.master_params(state, model)
    assert_close(change(masters), change(expected), rtol=1e-3)
    with pytest.raises(AssertionError):  # What these steps come to with no masters.
        assert_close(change(rounded_only), change(expected), rtol=5e-2)
    assert_same_bits(floats(model), floats(cast(masters, BF16)))
    assert device_bytes(floats(model)) == whole_bytes(floats(START)) / 4
    assert (model.mlp.activation, model.dropout.p, model.label) == (jax.nn.gelu, 0.25, "mine")


def test_zero_step_gives_the_same_bits_and_sends_the_formula(trained):
    step, model = ZERO.step(loss_fn, TX), ZERO.shard(START)
    model, state = run(step, model, step.init(model), range(STEPS))
    assert eqx.tree_equal(model, trained[0])
    assert_same_bits(state.master, trained[1].master)
    batch, key = inputs(0)
    report = zero_jax.report(ZERO, step, model, state, ZERO.shard_batch(batch), key)
    assert_follows_formula(report, model, 4)


def test_report_describes_filter_jits_own_program(trained):
    batch, key = inputs(0)
    args = (*trained, ZERO.shard_batch(batch), key)
    report = zero_jax.report(ZERO, own_step, *args, strict=True)
    assert_follows_formula(report, trained[0], 4)
    assert report.leaves[0].name == "model/mlp/layers/0/weight"
    # What is donated takes no room among the outputs.
    assert report.memory.outputs < device_bytes(floats(trained[0]))


@pytest.mark.parametrize("wrap", [eqx.filter_jit, lambda step: step], ids=["filter_jit", "bare"])
def test_report_leaves_settings_static_and_donates_only_what_the_step_does(wrap):
    def doubled(model, times):
        assert isinstance(model.dropout.p, float)
        assert isinstance(times, int) == (wrap is eqx.filter_jit)
        return jax.tree.map(lambda x: x * times if eqx.is_inexact_array(x) else x, model)

    model = ZERO.shard(START)
    report = zero_jax.report(ZERO, wrap(doubled), model, 2)
    assert report.memory.outputs >= device_bytes(floats(model))


def test_a_checkpoint_resumes_at_another_stage(trained, tmp_path):
    checkpoint.save(tmp_path, trained)
    other = Zero(1, mesh(data=2))
    like = other.shard(eqx.filter_eval_shape(Model, KEY), BF16)
    step = other.step(loss_fn, other.optimizer(optax.sgd(RATE)))
    model, state = checkpoint.restore(tmp_path, (like, step.init(like)))
    assert eqx.tree_equal(other.unshard(model), ZERO.unshard(trained[0]))
    assert_same_bits(other.unshard(state).master, ZERO.unshard(trained[1]).master)

    again = checkpoint.restore(tmp_path, trained)
    expected = ZERO.unshard(run(own_step, *again, [STEPS])[1]).master
    assert_close(other.unshard(run(step, model, state, [STEPS], other)[1]).master, expected)


def test_a_checkpoint_takes_a_modules_code_from_like_and_refuses_its_data(tmp_path):
    class Holder(eqx.Module):
        pair: eqx.nn.Shared
        extra: object

    def make(seed, extra):
        pair = [eqx.nn.Linear(4, 4, key=key) for key in jax.random.split(jax.random.key(seed))]
        return Holder(eqx.nn.Shared(pair, lambda p: p[1].weight, lambda p: p[0].weight), extra)

    saved = make(0, np.dtype("f4"))
    checkpoint.save(tmp_path / "tied", saved)
    restored = checkpoint.restore(tmp_path / "tied", make(1, np.dtype("f4")))
    assert_same_bits(restored.pair(), saved.pair())
    for tree in (make(0, {1, 2}), {"extra": jnp.tanh}):
        with pytest.raises(TypeError, match=r"'extra' is a .* pickles nothing"):
            checkpoint.save(tmp_path / "other", tree)


@pytest.mark.parametrize(
    ("dtype", "stage"),
    [(BF16, 3), (BF16, 1), pytest.param(jnp.float16, 2, marks=pytest.mark.long)],
)
def test_adding_an_update_lands_on_the_rounded_master(dtype, stage):
    """Weights and steps of all sizes, so that some barely move and some change their sign."""

    def spread(seed):
        return normal(seed, 64, 64) * 10 ** (normal(seed + 100, 64, 64).clip(-2, 2) - 2)

    zero, layer = Zero(stage, mesh(data=4)), eqx.nn.Linear(64, 64, use_bias=False, key=KEY)
    model = zero.shard(eqx.tree_at(lambda m: m.weight, layer, spread(0)), dtype)
    tx = zero.optimizer(optax.sgd(1.0))
    state, info, missed = tx.init(model), jnp.finfo(dtype), 0

    @eqx.filter_jit
    def step(model, state, grad):
        updates, state = tx.update(eqx.tree_at(lambda m: m.weight, model, grad), state, model)
        return eqx.apply_updates(model, updates), state

    for grad in map(spread, range(1, 20)):
        old, exact = np.asarray(model.weight, "f4"), np.asarray(state.master.weight) - grad
        model, state = jax.block_until_ready(step(model, state, grad))
        master = np.asarray(state.master.weight)
        assert_same_bits(model.weight, master.astype(dtype))
        assert zero_jax.metrics(state).resynced == 0
        near = (exact * old > 0) & (abs(exact) < 1.9 * abs(old)) & (abs(old) < 1.9 * abs(exact))
        np.testing.assert_array_equal(master[near], exact[near])
        moved = np.maximum(abs(exact - old), float(info.tiny))
        assert np.all(abs(master - exact) <= 3 * float(info.eps) * moved)
        missed += np.sum(master != exact)
    assert missed > 0


class Noisy(eqx.Module):
    weight: jax.Array
    key: jax.Array
    mask: jax.Array
    activation: object
    rate: float


@pytest.mark.parametrize(
    ("wrap", "at_init", "at_update"),
    [
        (ZERO.optimizer, None, None),
        (ZERO.optimizer, arrays, arrays),
        (ZERO.optimizer, floats, None),
        (ZERO.optimizer, floats, floats),
        (zero_jax.master_weights, floats, floats),
    ],
)
def test_the_optimizer_takes_a_module_however_it_is_filtered(wrap, at_init, at_update):
    def step(model):
        grads = ZERO.value_and_grad(lambda m: jnp.sum(m.activation(m.weight) * m.mask))(model)[1]
        state = tx.init(at_init(model) if at_init else model)
        updates, _ = tx.update(grads, state, at_update(model) if at_update else model)
        return eqx.apply_updates(model, updates)

    model, tx = Noisy(jnp.ones(8, BF16), KEY, jnp.arange(8) < 4, jnp.tanh, 0.1), wrap(optax.adam(1))
    assert eqx.filter_eval_shape(step, model) == eqx.filter_eval_shape(lambda: model)


def test_params_that_an_update_has_widened_are_named():
    params = ZERO.shard({"w": jnp.ones(8)}, BF16)
    updates, state = jax.eval_shape(TX.update, params, TX.init(params), params)
    widened = jax.eval_shape(eqx.apply_updates, params, updates)
    with pytest.raises(ValueError, match=r"'w' had a 16-bit dtype .* now float32.*apply_updates"):
        jax.eval_shape(TX.update, params, state, widened)


def test_scaling_the_updates_by_hand_is_refused():
    @eqx.filter_jit
    def step(model, state):
        updates, state = TX.update(model, state, model)
        return eqx.apply_updates(model, jax.tree.map(lambda x: x / 2, updates)), state

    model = ZERO.shard(START.mlp.layers[0])
    with pytest.raises(ValueError, match="small steps would be lost"):
        step(model, TX.init(model))


def test_wrappers_around_the_optimizer():
    def step(tx, dtype, model):
        updates, _ = tx.update(cast(model, dtype), tx.init(model), model)
        return eqx.apply_updates(model, updates).weight

    model, guarded = cast(START.mlp.layers[0], BF16), optax.apply_if_finite(TX, 2)
    assert eqx.filter_eval_shape(step, optax.MultiSteps(TX, 2), "f4", model).dtype == BF16
    assert eqx.filter_eval_shape(step, guarded, BF16, model).dtype == BF16
    with pytest.raises(ValueError, match=r"float32 gradient and a bfloat16 update.*Move it inside"):
        eqx.filter_eval_shape(step, guarded, "f4", model)


@pytest.mark.long
def test_batch_norm_and_a_scanned_stack_give_one_devices_gradients():
    class Net(eqx.Module):
        blocks: eqx.nn.MLP
        norm: eqx.nn.BatchNorm

        def __init__(self):
            keys = jax.random.split(KEY, 3)
            self.blocks = eqx.filter_vmap(lambda key: eqx.nn.MLP(16, 16, 32, 1, key=key))(keys)
            self.norm = eqx.nn.BatchNorm(16, "rows", mode="batch")

        def __call__(self, x, stats):
            stack, rest = eqx.partition(self.blocks, eqx.is_array)
            x, _ = jax.lax.scan(lambda x, w: (x + eqx.combine(w, rest)(x), None), x, stack)
            return self.norm(x, stats)

    def loss(net, x, stats):
        y, stats = jax.vmap(net, (0, None), (0, None), axis_name="rows")(x, stats)
        return jnp.mean(jnp.tanh(y + 1) ** 2), stats

    (net, stats), x = eqx.nn.make_with_state(Net)(), normal(0, 8, 16)
    step = eqx.filter_jit(ZERO.value_and_grad(loss, has_aux=True))
    args = ZERO.shard(net), ZERO.shard_batch(x), stats
    expected = eqx.filter_jit(eqx.filter_value_and_grad(loss, has_aux=True))(net, x, stats)
    assert_close(step(*args), expected)
    assert_follows_formula(zero_jax.report(ZERO, step, *args), net, 4, statistics=4 * 16)


def test_a_filter_spec_chooses_what_is_trained():
    model, zero = eqx.nn.MLP(8, 8, 8, 1, key=jax.random.key(0)), zero_jax.Zero(3)
    spec = eqx.tree_at(lambda m: m.layers[0].bias, jax.tree.map(lambda _: False, model), True)
    x = normal(0, 8, 8)

    def loss(model, x):
        return jnp.mean(jax.vmap(model)(x) ** 2)

    _, grads = eqx.filter_jit(zero.value_and_grad(loss, wrt=spec))(zero.shard(model), x)
    assert_close(grads.layers[0].bias, eqx.filter_grad(loss)(model, x).layers[0].bias)
    assert not grads.layers[1].bias.any()


class Typed(eqx.Module):
    weight: jax.Array
    dtype: type


@pytest.mark.parametrize("dtype", [jnp.float32, np.float32])
def test_a_dtype_in_a_field_is_not_taken_for_an_array(dtype):
    def loss(model, x):
        return jnp.mean((x @ model.weight.astype(model.dtype)) ** 2)

    start, x = Typed(jnp.asarray(normal(0, 8, 8), BF16), dtype), normal(1, 8, 8)
    wide = cast(start, jnp.float32)
    expected = wide.weight - RATE * eqx.filter_grad(loss)(wide, x).weight

    model, step = ZERO.shard(start), ZERO.step(loss, TX)
    model, state, _ = step(model, step.init(model), ZERO.shard_batch(x))
    assert_close(zero_jax.master_params(state, model).weight, expected)
    assert model.dtype is dtype
