"""Gradients without the loss scale are refused, and right programs that resemble them run."""

import functools
import gc
import itertools
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from helpers import assert_close, assert_same_bits, normal, optimize

import zero_jax
from zero_jax import Zero, master_params, metrics

START = {"w": np.ones((8, 8), np.float32), "b": np.ones(8, np.float32)}
GRADS = [jax.tree.map(lambda p, i=i: normal(i, *p.shape), START) for i in range(3)]
ONLY_B = {"w": False, "b": True}
zero = Zero(3)

X = normal(0, 16, 8)


def eager(fn):
    return fn


def loss(params, x):
    return jnp.mean(jnp.tanh(x @ params["w"] / 8 + params["b"]) ** 2)


def update_with(tx, gradient, *args):
    """One update under `jit`, on the gradients that `gradient(params, state, *args)` returns."""

    def step(params, state, *args):
        return tx.update(gradient(params, state, *args), state, params)[0]

    params = zero.shard(START)
    return jax.jit(step)(params, tx.init(params), *args)


def with_dropout(params, x, step):
    key = jax.random.fold_in(jax.random.key(0), step)
    return loss(params, x * jax.random.bernoulli(key, 0.9, x.shape))


FORGOTTEN = {
    "zero": lambda p, s, x: zero.value_and_grad(loss)(p, x)[1],
    "jax": lambda p, s, x: jax.grad(loss)(p, x),
    "micro-batches": lambda p, s, x: zero.value_and_grad(loss, microbatches=2)(p, x)[1],
    "passed but unused": lambda p, s, x: zero.value_and_grad(lambda p, x, _: loss(p, x))(
        p, x, metrics(s).loss_scale
    )[1],
    "cast afterwards": lambda p, s, x: optax.tree.cast(jax.jit(jax.grad(loss))(p, x), "float16"),
    "a key from a count": lambda p, s, x: zero.value_and_grad(with_dropout)(p, x, s.skipped)[1],
    "a large mask": lambda p, s, x: jax.grad(lambda p: loss(p, jnp.exp((x > 0) * -1e9)))(p),
    "one term": lambda p, s, x: jax.grad(
        lambda p: loss(p, x) + metrics(s).loss_scale * p["w"].sum()
    )(p),
    "a scalar in another term": lambda p, s, x: zero.value_and_grad(
        lambda p, x, decay: loss(p, x) + decay * p["w"].sum()
    )(p, x, s.grad_norm)[1],
    "divided again": lambda p, s, x: jax.tree.map(
        lambda g: g / metrics(s).loss_scale, gradient(p, x, metrics(s).loss_scale)
    ),
    "a soft cap": lambda p, s, x: jax.grad(lambda p: 15 * jnp.tanh(loss(p, x) / 15))(p),
    "times its inverse": lambda p, s, x: optax.tree.scale(
        1 / metrics(s).loss_scale, gradient(p, x, metrics(s).loss_scale)
    ),
    "a decay": lambda p, s, x: gradient(p, x, 0.99 ** jnp.float32(s.skipped)),
    "the weight of a task": lambda p, s, x: gradient(p, x, x[0][s.skipped]),
    "a cotangent of ones": lambda p, s, x: from_cotangent(p, metrics(s), x, jnp.ones((16, 8)) / 16),
    "within jit": lambda p, s, x: jax.grad(jax.jit(loss))(p, x),
    "a sum": lambda p, s, x: zero.value_and_grad(lambda p, x: (x @ p["w"]).sum())(p, x)[1],
}


@pytest.mark.parametrize("scale", ["dynamic", 128.0])
@pytest.mark.parametrize("name", FORGOTTEN)
def test_a_forgotten_loss_scale_is_refused(name, scale):
    with pytest.raises(ValueError, match=r"not multiplied by it.*metrics\(opt_state\)\.loss_scale"):
        update_with(zero.optimizer(optax.sgd(1.0), loss_scale=scale), FORGOTTEN[name], X)


def test_it_is_refused_without_a_mesh_and_in_flax():
    match = "65536 times too small"
    with pytest.raises(ValueError, match=match):
        tx = zero_jax.skip_nonfinite(optax.sgd(1.0), loss_scale="dynamic")
        update_with(tx, FORGOTTEN["jax"], X)

    tx, dense = zero.optimizer(optax.sgd(1.0), loss_scale="dynamic"), nn.Dense(8)
    state = TrainState.create(apply_fn=None, params=dense.init(jax.random.key(0), X), tx=tx)
    grad_fn = zero.value_and_grad(lambda p, x: dense.apply(p, x).mean())
    with pytest.raises(ValueError, match=match):
        jax.jit(lambda s, x: s.apply_gradients(grads=grad_fn(s.params, x)[1]))(state, X)

    model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    grad_fn = zero.value_and_grad(lambda m, x: m(x).mean())
    with pytest.raises(ValueError, match=match):
        step = nnx.jit(lambda m, opt, x: opt.update(m, grad_fn(m, x)[1]))
        step(model, nnx.Optimizer(model, tx, wrt=nnx.Param), X)


@pytest.mark.parametrize("name", models.LINEN)
def test_the_constants_of_a_real_model_do_not_pass_for_the_scale(name):
    task, tx = models.LINEN[name], zero.optimizer(optax.sgd(1.0), loss_scale="dynamic")
    stats = dict(jax.eval_shape(task.init))
    params = stats.pop("params")

    def step(params, *args):
        _, grads = zero.value_and_grad(task.loss, has_aux=True)(params, *args)
        return tx.update(grads, tx.init(params), params)

    with pytest.raises(ValueError, match="not multiplied"):
        jax.eval_shape(step, params, task.batch(0), stats, jax.random.key(0))


def scaled(params, x, scale):
    return loss(params, x) * scale


def gradient(*args, **options):
    return zero.value_and_grad(scaled, **options)(*args)[1]


def by_row(params, x):
    return jnp.tanh(x @ params["w"] / 8 + params["b"]) ** 2


def from_cotangent(params, _, x, cotangent):
    return jax.vjp(lambda p: by_row(p, x), params)[1](cotangent)[0]


SCALE = jnp.float32(1024)
APPLIED = {
    "from metrics": (lambda p, s, x: gradient(p, x, metrics(s).loss_scale),),
    "from the state": (lambda p, s, x: gradient(p, x, s.loss_scale.scale, microbatches=2),),
    "an argument": (lambda p, s, x, scale: gradient(p, x, scale), SCALE),
    "an integer argument": (lambda p, s, x, scale: gradient(p, x, scale), 1024),
    "closed over": (lambda p, s, x: gradient(p, x, SCALE),),
    "a number": (lambda p, s, x: gradient(p, x, 1024),),
    "an int32": (lambda p, s, x, scale: gradient(p, x, scale), np.int32(1024)),
    "within jit": (lambda p, s, x: jax.grad(jax.jit(scaled))(p, x, metrics(s).loss_scale),),
    "on each row": (
        lambda p, s, x: jax.grad(lambda p: jnp.mean(by_row(p, x) * (jnp.ones((16, 1)) * 1024)))(p),
    ),
    "on a cotangent of ones": (
        lambda p, s, x: from_cotangent(p, s, x, jnp.ones((16, 8)) / 128 * metrics(s).loss_scale),
    ),
    "a divisor": (lambda p, s, x: jax.grad(lambda p: loss(p, x) / 2**-10)(p),),
    "in a count": (
        lambda p, s, x: jax.grad(lambda p: by_row(p, x).sum() / (128 / metrics(s).loss_scale))(p),
    ),
    "in a sum of weights": (
        lambda p, s, x: jax.grad(
            lambda p: jnp.mean(
                by_row(p, x) * sum(m * metrics(s).loss_scale for m in (x < 0, x >= 0))
            )
        )(p),
    ),
    "on the gradients": (
        lambda p, s, x: optax.tree.scale(metrics(s).loss_scale, jax.grad(loss)(p, x)),
    ),
    "in another program": (lambda p, s, x, g: g, jax.grad(scaled)(START, X, 1024.0)),
    "a folded number": (lambda p, s, x: jax.grad(lambda p: scaled(p, x, 256.0) * 4)(p),),
    "in a cotangent": (from_cotangent, np.full((16, 8), 1024 / 128, np.float32)),
    "over a count": (
        lambda p, s, x: jax.grad(lambda p: by_row(p, x).sum() * (metrics(s).loss_scale / 128))(p),
    ),
}


@pytest.mark.parametrize("name", APPLIED)
def test_any_way_to_apply_the_scale_works(name):
    tx, (fn, *args) = zero.optimizer(optax.sgd(1.0), loss_scale=1024.0), APPLIED[name]
    assert_close(update_with(tx, fn, X, *args), optax.tree.scale(-1, jax.grad(loss)(START, X)))


@pytest.mark.parametrize("dtype", [jnp.int32, jnp.float32])
@pytest.mark.parametrize("wrap", [eager, jax.checkpoint])
def test_a_model_may_have_arrays_of_ones(wrap, dtype):
    def masked(params, ones):
        rows = params["w"][ones.astype(int)] + params["w"][jnp.cumsum(ones).astype(int) - 1]
        return loss({"w": rows * ones, "b": params["b"] / ones}, X)

    def gradient(params, scale):
        ones = jnp.ones(8, dtype)
        return jax.grad(lambda p: wrap(masked)(p, ones) * scale)(params)

    tx = zero.optimizer(optax.sgd(1.0), loss_scale="dynamic")
    updates = update_with(tx, lambda p, s: gradient(p, metrics(s).loss_scale))
    assert_close(updates, gradient(jax.tree.map(jnp.asarray, START), -1))


def test_a_cotangent_from_another_program_may_hold_the_scale_once_that_has_been_read():
    tx = zero.optimizer(optax.sgd(1.0), loss_scale="dynamic")
    expected = optax.tree.scale(-1, jax.jit(jax.grad(lambda p: loss(p, X)))(START))
    cotangent = np.full((16, 8), 1 / 128, np.float32)
    with pytest.raises(ValueError, match="not multiplied"):
        update_with(tx, from_cotangent, X, cotangent)
    cotangent = cotangent * metrics(tx.init(zero.shard(START))).loss_scale
    assert_close(update_with(tx, from_cotangent, X, cotangent), expected)


def apart(zero, tx, gradient, jit_gradient, jit_update):
    """One update, on gradients that come from another program."""
    params = zero.shard(START)
    state = tx.init(params)
    grads = jit_gradient(gradient)(params, metrics(state).loss_scale)
    return jit_update(tx.update)(grads, state, params)[0]


def in_a_branch(update):
    return jax.jit(lambda *args: jax.lax.cond(args[1].skipped == 0, update, update, *args))


APART = {"eager": (eager, eager), "two jits": (jax.jit, jax.jit), "cond": (jax.jit, in_a_branch)}


@pytest.mark.parametrize("scale", ["dynamic", 128.0])
@pytest.mark.parametrize("name", APART)
def test_the_scale_is_checked_in_another_program(name, scale):
    zero = Zero(3)
    tx = zero.optimizer(optax.sgd(1.0), loss_scale=scale)
    with pytest.raises(ValueError, match="not multiplied"):
        apart(zero, tx, lambda p, _: zero.value_and_grad(loss)(p, X)[1], *APART[name])
    # The gradient above is now one that is taken for another end.
    updates = apart(zero, tx, lambda p, s: zero.value_and_grad(scaled)(p, X, s)[1], *APART[name])
    assert_close(updates, optax.tree.scale(-1, jax.grad(loss)(START, X)))


def in_two_jits(update):
    return jax.jit(lambda grads, *args: jax.jit(update)(grads, args[0], params=args[1]))


@pytest.mark.parametrize("jit_update", [eager, jax.jit, in_two_jits])
@pytest.mark.parametrize(
    ("jit", "scale"), [(jax.jit, "dynamic"), (jax.jit, 128.0), (eager, "dynamic")]
)
def test_so_is_plain_jax_grad_in_another_program(jit, scale, jit_update):
    tx = zero_jax.skip_nonfinite(optax.sgd(1.0), loss_scale=scale)
    state, unscaled = tx.init(START), jit(jax.grad(loss))(START, X)
    with pytest.raises(ValueError, match="not multiplied"):
        jit_update(tx.update)(unscaled, state, START)
    # What is made from those gradients, or beside them, is not held to account for them.
    first = 2.0**16 if scale == "dynamic" else scale
    for grads in (
        jit(jax.grad(lambda p: scaled(p, X, first)))(START),
        optax.tree.scale(first, unscaled),
        jax.tree.map(lambda g: jnp.asarray(np.asarray(g) * first), unscaled),
        jit(jax.grad(scaled))(START, X, metrics(state).loss_scale),
    ):
        updates, _ = jit_update(lambda *args, **kw: tx.update(*args, **kw))(grads, state, START)
        assert_close(updates, optax.tree.scale(-1, unscaled))


@pytest.mark.parametrize("jit", [eager, nnx.jit])
def test_so_is_nnx_grad(jit):
    model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    tx = optax.MultiSteps(Zero(3).optimizer(optax.sgd(1.0), loss_scale="dynamic"), 2)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    grads = jit(nnx.grad(lambda m, x: m(x).mean()))(model, X)
    with pytest.raises(ValueError, match="not multiplied"):
        jit(nnx.Optimizer.update)(optimizer, model, grads)


def test_an_earlier_transformation_may_apply_the_scale():
    inner = zero_jax.skip_nonfinite(optax.sgd(1.0), loss_scale=128.0)
    tx = optax.MultiSteps(optax.chain(optax.scale(128.0), inner), 1)
    unscaled = jax.jit(jax.grad(loss))(START, X)
    assert_close(tx.update(unscaled, tx.init(START), START)[0], optax.tree.scale(-1, unscaled))


def test_scaled_gradients_may_come_beside_params_that_unscaled_ones_have_moved():
    def look_ahead(params):
        params = optax.tree.add_scale(params, -0.1, jax.grad(loss)(params, X))
        return params, jax.grad(scaled)(params, X, 128.0)

    tx = zero_jax.skip_nonfinite(optax.sgd(1.0), loss_scale=128.0)
    params, grads = jax.jit(look_ahead)(START)
    updates, _ = tx.update(grads, tx.init(params), params)
    assert_close(updates, optax.tree.scale(-1, jax.grad(loss)(params, X)))


def test_small_gradients_pass_once_the_scale_has_been_read():
    tx = zero_jax.skip_nonfinite(optax.sgd(1.0), loss_scale="dynamic")
    state = tx.init(START)
    grads = jax.grad(scaled)(START, X, state.loss_scale.scale * 2.0**-20)
    expected = optax.tree.scale(-(2.0**-20), jax.grad(loss)(START, X))
    assert_close(tx.update(grads, state)[0], expected)


@pytest.mark.parametrize("scales", [(128, 1), (1, 128)])
def test_an_unscaled_gradient_may_be_taken_beside_a_scaled_one(scales):
    tx = zero_jax.skip_nonfinite(optax.sgd(1.0), loss_scale=128.0)
    grads = {s: jax.jit(jax.grad(lambda p, s=s: scaled(p, X / 64, s)))(START) for s in scales}
    assert_close(tx.update(grads[128], tx.init(START))[0], optax.tree.scale(-1, grads[1]))


@pytest.mark.parametrize("jit_update", [eager, jax.jit])
def test_unscaled_gradients_are_refused_after_scaled_ones(jit_update):
    zero = Zero(3)
    tx, params = zero.optimizer(optax.sgd(1.0), loss_scale=128.0), zero.shard(START)
    _, state = tx.update(jax.jit(gradient)(params, X, 128.0), tx.init(params), params)
    _, unscaled = jax.jit(zero.value_and_grad(loss))(params, X)
    with pytest.raises(ValueError, match="not multiplied"):
        jit_update(tx.update)(unscaled, state, params)


def test_outside_jit_the_values_tell_which_gradient_is_passed():
    zero = Zero(3)
    tx, params = zero.optimizer(optax.sgd(1.0), loss_scale=1024.0), zero.shard(START)
    state, (_, unscaled) = tx.init(params), zero.value_and_grad(loss)(params, X)
    with pytest.raises(ValueError, match="not multiplied"):
        tx.update(optax.tree.cast(unscaled, jnp.bfloat16), state, params)
    expected = optax.tree.scale(-1, jax.grad(loss)(START, X))
    assert_close(tx.update(optax.tree.scale(1024, unscaled), state, params)[0], expected)


@pytest.mark.parametrize("jit", [eager, jax.jit])
def test_large_gradients_do_not_hide_it_from_zero_value_and_grad(jit):
    zero = Zero(3)
    tx = zero.optimizer(optax.sgd(1.0), loss_scale=16.0)
    grad_fn = zero.value_and_grad(lambda p, x: (x @ p["w"] + p["b"]).sum())
    with pytest.raises(ValueError, match="not multiplied"):
        apart(zero, tx, lambda p, _: grad_fn(p, X)[1], jit, jit)


WIDTHS = itertools.count(9)


class Trial:
    """A new optimizer, for params of shapes whose backward passes JAX has not compiled yet."""

    def __init__(self, scale, wrap=zero_jax.skip_nonfinite):
        width = next(WIDTHS)
        self.params = {"w": jnp.asarray(normal(1, 8, width)), "b": jnp.asarray(normal(2, width))}
        self.restart(scale, wrap)

    def restart(self, scale, wrap=zero_jax.skip_nonfinite):
        self.tx = wrap(optax.sgd(1.0), loss_scale=scale)
        self.state = self.tx.init(self.params)

    def forgotten(self, jit=eager):
        return jit(jax.grad(faint))(self.params)

    def right(self, jit=eager):
        return jit(jax.grad(lambda p, s: faint(p) * s))(self.params, metrics(self.state).loss_scale)

    def update(self, grads, jit=eager, edit=eager):
        return jit(lambda g, *args: self.tx.update(edit(g), *args))(grads, self.state, self.params)[
            0
        ]

    def expected(self):
        return optax.tree.scale(-1, self.forgotten())


def faint(params):
    """Even with the scale, its gradients are too small for their values to show it."""
    return loss(params, X) / 2**10


@pytest.mark.parametrize("jit_update", [eager, jax.jit])
def test_eager_grad_is_checked_under_a_fixed_scale(jit_update):
    trial = Trial(1024.0)
    for _ in range(2):  # The second time, JAX compiles nothing.
        trial.tx = zero_jax.skip_nonfinite(optax.sgd(1.0), loss_scale=1024.0)
        with pytest.raises(ValueError, match="1024 times too small"):
            trial.update(trial.forgotten(), jit_update)
    assert_close(trial.update(trial.right(), jit_update), trial.expected())


def test_so_is_eager_nnx_grad():
    model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    tx = Zero(3).optimizer(optax.sgd(1.0), loss_scale=1024.0)
    optimizer, grad_fn = (
        nnx.Optimizer(model, tx, wrt=nnx.Param),
        nnx.grad(lambda m, s: m(X).mean() * s),
    )
    with pytest.raises(ValueError, match="not multiplied"):
        optimizer.update(model, grad_fn(model, 1.0))
    optimizer.update(model, grad_fn(model, metrics(optimizer).loss_scale))
    assert_close(model.bias[...], np.full(8, -1 / 8))


@pytest.mark.parametrize(
    "multiply",
    [
        lambda x: x * 1024,
        jax.jit(lambda x: 1024.0 * x),
        lambda x: x / 2**-10,
        lambda x: x * SCALE,
        lambda x: 64 * x * (1024 / 64),
    ],
    ids=["an integer", "within jit", "a divisor", "an array", "in two parts"],
)
def test_outside_jit_a_fixed_scale_may_be_a_number(multiply):
    trial = Trial(1024.0)
    grads = jax.grad(lambda p: multiply(faint(p)))(trial.params)
    assert_close(trial.update(grads), trial.expected())


def test_a_run_is_not_refused_once_its_gradients_shrink():
    trial = Trial(1024.0)
    grad_fn = jax.grad(lambda p, factor: loss(p, X) * 512 * factor)
    trial.update(grad_fn(trial.params, 200.0))
    assert_close(trial.update(grad_fn(trial.params, 2.0**-9)), trial.expected())


# Each leaves the values as they are, or nearly so.
EDITED = {
    "cast": lambda g: g.astype(jnp.bfloat16).astype(jnp.float32),
    "averaged": lambda g: jnp.stack([g, g]).mean(0),
    "accumulated": lambda g: jnp.zeros_like(g) + g / 2 + g / 2,
    "masked": lambda g: jnp.where(np.ones(g.shape, bool), g, 0),
    "on the host": lambda g: np.mean([g, g], 0),
}


@pytest.mark.parametrize("scale", ["dynamic", pytest.param(1024.0, marks=pytest.mark.long)])
@pytest.mark.parametrize(
    ("name", "jit", "jit_update", "is_inside"),
    [
        *((name, jax.jit, jax.jit, False) for name in EDITED),
        ("cast", eager, eager, False),
        ("averaged", eager, jax.jit, True),
        ("accumulated", jax.jit, eager, False),
        ("masked", jax.jit, jax.jit, True),
    ],
)
def test_edited_gradients_are_checked(name, jit, jit_update, is_inside, scale):
    trial, edit = Trial(scale), functools.partial(jax.tree.map, EDITED[name])
    before, inside = (eager, edit) if is_inside else (edit, eager)
    with pytest.raises(ValueError, match="not multiplied"):
        trial.update(before(trial.forgotten(jit)), jit_update, inside)
    updates = trial.update(before(trial.right(jit)), jit_update, inside)
    assert_close(updates, edit(trial.expected()))


def test_so_is_the_mean_of_the_gradients_of_each_example():
    trial = Trial(1024.0)

    def mean_gradient(scale):
        each = jax.vmap(jax.grad(lambda p, x: loss(p, x) * scale), (None, 0))
        return jax.tree.map(lambda g: g.mean(0), jax.jit(each)(trial.params, X))

    with pytest.raises(ValueError, match="not multiplied"):
        trial.update(mean_gradient(1))
    assert_close(trial.update(mean_gradient(1024)), optax.tree.scale(-1, mean_gradient(1)))


@pytest.mark.parametrize("jit", [eager, jax.jit])
def test_gradients_may_be_made_by_hand(jit):
    trial = Trial(1024.0)
    ones = jax.tree.map(jnp.ones_like, trial.params)
    expected = optax.tree.scale(-1 / 1024, ones)
    trial.forgotten(jit)
    assert_close(trial.update(ones, jit), expected)
    assert_close(trial.update(jax.device_get(ones), jit), expected)
    assert_close(trial.update(trial.params, jit, optax.tree.ones_like), expected)

    trial = Trial(1024.0)
    Trial(1024.0).forgotten(jit)
    assert_close(trial.update(trial.params, jit), optax.tree.scale(-1 / 1024, trial.params))


def ahead_of_time(update, *args):
    return jax.jit(update).lower(*args).compile()


def warmed_up(fill, update, grads, *args):
    update = jax.jit(update)
    update(jax.tree.map(fill, grads), *args)
    return update


def in_a_loop(update, *args):
    def run(grads, state, params):
        def body(state, grads):
            return update(grads, state, params)[::-1]

        state, updates = jax.lax.scan(body, state, jax.tree.map(lambda x: x[None], grads))
        return jax.tree.map(lambda x: x[0], updates), state

    return warmed_up(jnp.zeros_like, run, *args)


PREPARED = {
    "ahead of time": ahead_of_time,
    "on zeros": functools.partial(warmed_up, jnp.zeros_like),
    "on ones": functools.partial(warmed_up, jnp.ones_like),
    "in a loop": in_a_loop,
}


@pytest.mark.parametrize("jit", [eager, jax.jit])
@pytest.mark.parametrize("prepare", PREPARED)
class TestAnUpdateThatIsCompiledWithoutGradients:
    def compile(self, trial, prepare):
        update = PREPARED[prepare](trial.tx.update, trial.params, trial.state, trial.params)
        return lambda grads: update(grads, trial.state, trial.params)[0]

    def test_it_refuses_a_later_backward_pass_until_that_is_mended(self, prepare, jit):
        trial = Trial("dynamic")
        update = self.compile(trial, prepare)
        grads = trial.forgotten(jit)
        for _ in range(2):
            with pytest.raises(ValueError, match="not multiplied"):
                update(grads)
        assert_close(update(trial.right(jax.jit)), optax.tree.scale(-1, grads))

    def test_it_refuses_an_earlier_one(self, prepare, jit):
        trial = Trial(1024.0)
        grads = trial.forgotten(jit)
        with pytest.raises(ValueError, match="not multiplied"):
            self.compile(trial, prepare)(grads)

    def test_scaled_and_unrelated_passes_run(self, prepare, jit):
        trial = Trial("dynamic")
        update = self.compile(trial, prepare)
        jit(jax.grad(lambda p, other: faint(p) + other.sum(), (0, 1)))(trial.params, X)
        jit(jax.grad(lambda x, p: loss(p, x)))(X, trial.params)
        assert_close(update(trial.right(jax.jit)), trial.expected())


def test_a_compiled_update_may_report_metrics_and_take_zero_value_and_grad():
    zero = Zero(3)
    trial = Trial("dynamic", zero.optimizer)
    params = zero.shard(START)
    trial.state = trial.tx.init(params)
    _, grads = jax.jit(zero.value_and_grad(loss))(params, X)
    update = ahead_of_time(lambda *x: metrics(trial.tx.update(*x)[1]), grads, trial.state, params)
    with pytest.raises(ValueError, match="not multiplied"):
        update(grads, trial.state, params)


@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize("edit", [eager, EDITED["accumulated"]], ids=["as they are", "edited"])
@pytest.mark.parametrize("jit_update", [eager, jax.jit])
def test_a_gradient_that_was_compiled_before_the_optimizer_is_checked(jit_update, edit, reads):
    trial = Trial(None)
    grad_fn = jax.jit(jax.grad(faint))
    grad_fn(trial.params)
    trial.restart("dynamic")
    if reads:
        metrics(trial.state)
    grads = grad_fn(trial.params)
    with pytest.raises(ValueError, match="not multiplied"):
        trial.update(jax.tree.map(edit, grads), jit_update)


def test_so_is_one_of_which_only_the_executable_is_left():
    trial = Trial(None)
    grad_fn = ahead_of_time(jax.grad(faint), trial.params)
    gc.collect()
    for _ in range(2):  # Only the first call passes through Python.
        trial.restart("dynamic")
        with pytest.raises(ValueError, match="not multiplied"):
            trial.update(grad_fn(trial.params))


@pytest.mark.parametrize("edit", [eager, EDITED["accumulated"]], ids=["as they are", "edited"])
def test_a_scaled_gradient_may_be_compiled_before_the_optimizer(edit):
    trial = Trial(None)
    reference, grad_fn = jax.jit(jax.grad(faint)), jax.jit(jax.grad(lambda p: faint(p) * 1024))
    expected = optax.tree.scale(-1, reference(trial.params))
    grad_fn(trial.params)
    trial.restart(1024.0)
    grads = grad_fn(trial.params)
    assert_close(trial.update(jax.tree.map(edit, grads), jax.jit), expected)


@pytest.mark.parametrize("logs", [False, True])
def test_large_gradients_do_not_hide_it_from_a_jitted_grad(logs):
    trial = Trial(16.0)
    if logs:
        metrics(trial.state)
    grads = jax.jit(jax.grad(lambda p: (X @ p["w"] + p["b"]).sum()))(trial.params)
    with pytest.raises(ValueError, match="not multiplied"):
        trial.update(grads)


@pytest.mark.parametrize("undo", [jnp.divide, lambda g, s: g * (1 / s)], ids=["over", "inverse"])
def test_gradients_that_their_own_program_has_divided_again_are_refused(undo):
    def divided(params, scale):
        grads = jax.grad(lambda p: faint(p) * scale)(params)
        return jax.tree.map(lambda g: undo(g, scale), grads)

    trial = Trial("dynamic")
    grads = jax.jit(divided)(trial.params, metrics(trial.state).loss_scale)
    with pytest.raises(ValueError, match="not multiplied"):
        trial.update(grads, jax.jit)


def test_they_may_be_divided_by_another_argument():
    trial = Trial("dynamic")
    grad_fn = jax.jit(lambda p, s, n: optax.tree.scale(1 / n, jax.grad(lambda p: faint(p) * s)(p)))
    grads = grad_fn(trial.params, metrics(trial.state).loss_scale, 4.0)
    assert_close(trial.update(grads, jax.jit), optax.tree.scale(1 / 4, trial.expected()))


def penalty(params):
    params = optax.tree.cast(params, jnp.float16)
    return jnp.sum(jnp.sin(params["w"]) * params["b"]).astype(jnp.float32) / 2**10


UPDATES = {"eager": lambda fn, *_: fn, "jit": lambda fn, *_: jax.jit(fn), "ahead": ahead_of_time}


@pytest.mark.parametrize("prepare", UPDATES)
class TestASecondLoss:
    """The update has run on scaled gradients, and JAX calls it without any Python."""

    def start(self, prepare):
        trial, traces = Trial(1024.0), []

        def update(grads, state, params):
            traces.append(None)
            return trial.tx.update(grads, state, params)

        def step(grads):
            updates, trial.state = update(grads, trial.state, trial.params)
            return updates

        update = UPDATES[prepare](update, trial.params, trial.state, trial.params)
        right = jax.jit(jax.grad(lambda p: faint(p) * 1024))
        for _ in range(3):
            step(right(trial.params))
        return trial, step, lambda: right(trial.params), traces

    def test_it_is_refused_and_then_mended(self, prepare):
        trial, step, _, _ = self.start(prepare)
        grad_fn = jax.jit(jax.grad(penalty))
        for _ in range(2):
            grads = grad_fn(trial.params)
            with pytest.raises(ValueError, match=r"not multiplied.*test_forgotten_scale\.py:\d+"):
                step(grads)
        grads = jax.jit(jax.grad(lambda p: penalty(p) * 1024))(trial.params)
        assert_close(step(grads), optax.tree.scale(-1 / 1024, grads))

    @pytest.mark.parametrize("jit", [eager, jax.jit])
    def test_so_is_a_share_of_a_sum(self, prepare, jit):
        trial, step, right, _ = self.start(prepare)
        grads = jit(jax.grad(penalty))(trial.params)
        grads = optax.tree.add(right(), grads)
        with pytest.raises(ValueError, match="not multiplied"):
            step(grads)

    def test_so_is_one_that_is_used_only_later(self, prepare):
        trial, step, right, _ = self.start(prepare)
        grad_fn = jax.jit(jax.grad(penalty))
        with pytest.raises(ValueError, match="not multiplied"):
            for is_used in (False, False, True):
                grads = grad_fn(trial.params)
                step(grads if is_used else right())

    def test_gradients_of_inputs_and_a_float32_baseline_may_be_taken(self, prepare):
        trial, step, right, _ = self.start(prepare)
        of_inputs = jax.jit(jax.grad(lambda x, p: penalty({**p, "b": (x * p["b"]).sum(0)})))
        of_inputs(jnp.ones((4, *trial.params["b"].shape)), trial.params)
        baseline = jax.jit(jax.grad(faint))
        expected = optax.tree.scale(-1, baseline(trial.params))
        assert_close(step(right()), expected)

    def test_a_reference_may_be_taken_between_steps(self, prepare):
        trial, step, right, traces = self.start(prepare)
        for _ in range(3):
            expected = trial.expected()
            grads = right()
            assert_close(step(grads), expected)
        assert len(traces) == {"eager": 6, "jit": 2, "ahead": 1}[prepare]

    def test_one_with_the_scale_compiles_nothing_again(self, prepare):
        trial, step, right, traces = self.start(prepare)
        grads = optax.tree.add(
            right(), jax.jit(jax.grad(lambda p: penalty(p) * 1024))(trial.params)
        )
        assert_close(step(grads), optax.tree.scale(-1 / 1024, grads))
        assert len(traces) == (4 if prepare == "eager" else 1)


def test_a_second_loss_is_refused_with_nnx_before_anything_is_donated():
    zero, model = Zero(3), nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    tx = optax.MultiSteps(zero.optimizer(optax.sgd(1.0), loss_scale="dynamic"), 1)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    update = nnx.jit(nnx.Optimizer.update, donate_argnums=(0, 1))
    right = nnx.jit(nnx.grad(lambda m, scale: m(X).mean() * scale))
    for _ in range(3):
        update(optimizer, model, right(model, metrics(optimizer).loss_scale))
    grads = nnx.jit(nnx.grad(lambda m: jnp.square(m(X)).mean()))(model)
    with pytest.raises(ValueError, match="not multiplied"):
        update(optimizer, model, grads)
    assert_close(model.bias[...], np.full(8, -3 / 8))


def test_a_second_eager_loss_is_refused_though_jax_compiles_nothing_for_it():
    trial = Trial("dynamic")
    _, trial.state = trial.tx.update(trial.right(), trial.state)
    with pytest.raises(ValueError, match="not multiplied"):
        trial.update(trial.forgotten())


def test_a_jitted_update_is_checked_in_each_program_that_calls_it():
    trial = Trial("dynamic", Zero(3).optimizer)
    update = jax.jit(trial.tx.update)

    def step(params, state, scale):
        return update(jax.grad(lambda p: faint(p) * scale(state))(params), state, params)[0]

    step = jax.jit(step, static_argnums=2)
    updates = step(trial.params, trial.state, lambda state: metrics(state).loss_scale)
    with pytest.raises(ValueError, match="not multiplied"):
        step(trial.params, trial.state, lambda _: 1)
    assert_close(Zero(3).unshard(updates), trial.expected())


def test_a_state_that_a_compiled_update_has_seen_can_be_pickled_and_compared():
    trial = Trial(1024.0)
    _, state = jax.jit(trial.tx.update)(trial.right(jax.jit), trial.state)
    trial.forgotten(jax.jit)
    assert jax.tree.structure(state) == jax.tree.structure(trial.state)
    assert_same_bits(pickle.loads(pickle.dumps(state)), state)


@pytest.mark.parametrize("name", ["forgotten", "right"])
def test_the_whole_step_is_checked_if_a_branch_hides_the_backward_pass(name):
    trial = Trial("dynamic")
    expected = trial.expected()

    def step(params, state):
        scale = metrics(state).loss_scale if name == "right" else 1
        grads = jax.grad(lambda p: faint(p) * scale)(params)
        branches = lambda g: trial.tx.update(g, state)[0], optax.tree.zeros_like
        return jax.lax.cond(state.skipped == 0, *branches, grads)

    if name == "right":
        assert_close(jax.jit(step)(trial.params, trial.state), expected)
    else:
        with pytest.raises(ValueError, match="not multiplied"):
            jax.jit(step)(trial.params, trial.state)


def test_the_gradients_of_other_params_do_not_count():
    zero = Zero(3)
    tx = zero.optimizer(optax.sgd(1.0), loss_scale="dynamic")
    jax.eval_shape(zero.value_and_grad(lambda p: p["w"].sum()), {"w": START["w"]})
    updates = apart(zero, tx, lambda p, s: jax.grad(scaled)(p, X, s), jax.jit, jax.jit)
    assert_close(updates, optax.tree.scale(-1, jax.grad(loss)(START, X)))


def test_the_scale_is_checked_in_another_program_with_nnx():
    zero, model = Zero(3), nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    tx = zero.optimizer(optax.sgd(1.0), loss_scale="dynamic")
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    _, grads = zero.value_and_grad(lambda m, x: m(x).mean())(model, X)
    with pytest.raises(ValueError, match="not multiplied"):
        optimizer.update(model, grads)


@pytest.mark.parametrize("wrapper", [optax.MultiSteps, optax.apply_if_finite])
def test_the_scale_is_checked_within_a_wrapper_that_branches(wrapper):
    tx = wrapper(Zero(3).optimizer(optax.sgd(1.0), loss_scale="dynamic"), 1)
    with pytest.raises(ValueError, match="not multiplied"):
        update_with(tx, FORGOTTEN["jax"], X)
    updates = update_with(tx, *APPLIED["from metrics"], X)
    assert_close(updates, optax.tree.scale(-1, jax.grad(loss)(START, X)))


@pytest.mark.parametrize(
    "earlier",
    [
        optax.clip_by_global_norm(1.0),
        optax.clip(1.0),
        optax.scale_by_adam(),
        optax.add_decayed_weights(0.1),
    ],
)
def test_clipping_scaled_gradients_is_refused(earlier):
    tx = optax.chain(earlier, zero.optimizer(optax.sgd(1.0), loss_scale=1024.0))
    with pytest.raises(ValueError, match=r"chained before zero\.optimizer.*Move it inside"):
        update_with(tx, *APPLIED["from metrics"], X)


def test_what_is_linear_may_come_before_the_scale_is_removed():
    earlier = optax.zero_nans(), optax.scale(0.5), optax.snapshot("norm", optax.tree.norm)
    tx = optax.chain(*earlier, zero.optimizer(optax.sgd(1.0), loss_scale=1024.0))
    expected = optax.tree.scale(-0.5, jax.grad(loss)(START, X))
    assert_close(update_with(tx, *APPLIED["from metrics"], X), expected)


def test_two_optimizers_may_be_chained_on_different_params():
    def both(wrap):
        masks = {"w": True, "b": False}, ONLY_B
        return optax.chain(*(optax.masked(wrap(optax.adam(0.1)), mask) for mask in masks))

    tx = both(lambda tx: zero.optimizer(tx, loss_scale=4.0))
    params, state = optimize(tx, zero.shard(START, jnp.bfloat16), optax.tree.scale(4, GRADS))
    assert_close(master_params(state, params), optimize(both(lambda tx: tx), START, GRADS)[0])


def test_a_sweep_may_keep_a_gradient_that_reads_the_scale():
    trial = Trial("dynamic")
    grad_fn = jax.jit(lambda p, s: jax.grad(lambda p: faint(p) * metrics(s).loss_scale)(p))
    found = []
    for _ in range(2):  # The second time, no Python reads the scale.
        trial.restart("dynamic")
        found.append(trial.update(grad_fn(trial.params, trial.state), jax.jit))
    assert_close(found, [trial.expected()] * 2)


def test_another_run_may_go_without_a_scale_in_float16():
    trial = Trial(1024.0)
    other = jax.jit(jax.grad(penalty))
    other(jax.tree.map(jnp.copy, trial.params))
    assert_close(trial.update(trial.right(jax.jit), jax.jit), trial.expected())


def test_a_second_eager_loss_may_be_much_smaller():
    trial = Trial(128.0)
    _, trial.state = trial.tx.update(trial.right(), trial.state)
    grads = jax.grad(lambda p, s: faint(p) * s)(trial.params, metrics(trial.state).loss_scale / 20)
    assert_close(trial.update(grads), optax.tree.scale(1 / 20, trial.expected()))


DISGUISED = {
    "one output": lambda p, _: jnp.mean((X @ p["w"][:, :1] + p["b"]) ** 2),
    "a soft cap": lambda p, _: jnp.mean(30 * jnp.tanh((X @ p["w"] + p["b"]) / 30) ** 2),
    "a small argument": lambda p, smoothing: loss(p, X) * (1 - smoothing),
}


@pytest.mark.parametrize("is_apart", [False, True])
@pytest.mark.parametrize("name", DISGUISED)
def test_the_numbers_of_a_model_do_not_pass_for_a_dynamic_scale(name, is_apart):
    params = {"w": START["w"] / 8, "b": np.ones(1, np.float32)}
    tx = zero_jax.skip_nonfinite(optax.sgd(1.0), loss_scale="dynamic")
    grad_fn, state = jax.jit(jax.grad(DISGUISED[name])), tx.init(params)
    if name != "a small argument" or not is_apart:
        metrics(state)

    def step(params, state, smoothing):
        return tx.update(grad_fn(params, smoothing), state)

    with pytest.raises(ValueError, match="not multiplied"):
        (step if is_apart else jax.jit(step))(params, state, 0.1)


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("is_apart", [False, True])
def test_nor_does_the_padded_bias_of_a_model_with_one_output(stage, is_apart):
    zero = Zero(stage)
    params = zero.shard({"w": START["w"] / 8, "b": np.ones(1, np.float32)})
    tx = zero.optimizer(optax.sgd(1.0), loss_scale="dynamic")
    grad_fn, state = jax.jit(zero.value_and_grad(DISGUISED["one output"])), tx.init(params)
    metrics(state)

    def step(params, state):
        return tx.update(grad_fn(params, X)[1], state, params)

    with pytest.raises(ValueError, match="not multiplied"):
        (step if is_apart else jax.jit(step))(params, state)


@pytest.mark.parametrize("current", [2.0**16, 1.0])
@pytest.mark.parametrize("make", [jnp.float32, float], ids=["an array", "a number"])
def test_an_argument_of_a_step_passes_for_the_scale_only_by_its_value(current, make):
    trial = Trial("dynamic")
    scale = trial.state.loss_scale._replace(scale=jnp.float32(current))
    state = trial.state._replace(loss_scale=scale)

    def updates(factor):
        def step(params, state, factor):
            return trial.tx.update(jax.grad(lambda p: faint(p) * factor)(params), state)[0]

        return jax.jit(step)(trial.params, state, make(factor))

    for weight in (0.37, 1000):
        with pytest.raises(ValueError, match="not multiplied"):
            updates(weight)
    assert_close(updates(metrics(state).loss_scale), trial.expected())


def test_a_doubt_outlasts_warm_ups_overflows_and_its_optimizer():
    trial = Trial("dynamic")
    update, grads = jax.jit(trial.tx.update), trial.forgotten(jax.jit)
    with pytest.raises(ValueError, match="not multiplied"):
        for given in [optax.tree.zeros_like(grads)] * 5 + [grads]:
            update(given, trial.state)

    trial = Trial("dynamic")
    update, overflowing = jax.jit(trial.tx.update), jax.jit(jax.grad(lambda p, s: faint(p) * s))
    trial.expected()
    for _ in range(5):
        update(overflowing(trial.params, jnp.inf), trial.state)
    assert update._cache_size() == 1
    with pytest.raises(ValueError, match="not multiplied"):
        update(jax.jit(jax.grad(penalty))(trial.params), trial.state)

    trial = Trial("dynamic")
    update = ahead_of_time(trial.tx.update, trial.params, trial.state)
    del trial.tx
    gc.collect()
    with pytest.raises(ValueError, match="not multiplied"):
        update(trial.forgotten(jax.jit), trial.state)


def test_both_programs_may_be_mapped_over_devices():
    trial = Trial("dynamic")
    params, state = jax.tree.map(lambda x: jnp.stack([x, x]), (trial.params, trial.state))
    grads = jax.pmap(jax.grad(lambda p, s: faint(p) * s))(params, metrics(state).loss_scale)
    updates, _ = jax.pmap(trial.tx.update)(grads, state, params)
    assert_close(jax.tree.map(lambda x: np.asarray(x)[0], updates), trial.expected())
