"""Mistakes that would stall training are refused, and right programs that resemble them run."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, assert_same_bits, normal, optimize

import zero_jax
from zero_jax import Zero, master_params

START = {"w": np.ones((8, 8), np.float32), "b": np.ones(8, np.float32)}
GRADS = [jax.tree.map(lambda p, i=i: normal(i, *p.shape), START) for i in range(3)]
ONLY_B = {"w": False, "b": True}
EVERYTHING = {"w": True, "b": True}
zero = Zero(3)

CHANGING = {
    "scale": lambda tx: optax.chain(tx, optax.scale(0.5)),
    "after a harmless one": lambda tx: optax.chain(tx, optax.identity(), optax.ema(0.9)),
    "nested": lambda tx: optax.chain(optax.chain(optax.identity(), tx), optax.clip(1e-4)),
    "named": lambda tx: optax.named_chain(("a", tx), ("b", optax.add_decayed_weights(0.1))),
    "masked": lambda tx: optax.chain(optax.masked(tx, EVERYTHING), optax.scale(0.5)),
    "accumulated": lambda tx: optax.chain(optax.MultiSteps(tx, 2), optax.scale(0.5)),
    "schedule-free": lambda tx: optax.contrib.schedule_free(tx, 0.1),
    "mechanize": optax.contrib.mechanize,
}
HARMLESS = {
    "identity": lambda tx: optax.chain(tx, optax.identity()),
    "observer": lambda tx: optax.chain(tx, optax.snapshot("norm", optax.tree.norm)),
    "zero_nans": lambda tx: optax.chain(tx, optax.zero_nans()),
    "other leaves": lambda tx: optax.chain(
        optax.masked(tx, {"w": True, "b": False}), optax.masked(optax.set_to_zero(), ONLY_B)
    ),
}


@pytest.mark.parametrize("wrap", [zero.optimizer, zero_jax.master_weights])
@pytest.mark.parametrize("name", CHANGING)
def test_changing_rounded_updates_is_refused(name, wrap):
    with pytest.raises(ValueError, match=r"changes the update of 'b'.*Move it inside"):
        optimize(CHANGING[name](wrap(optax.sgd(1e-4))), zero.shard(START, jnp.bfloat16), GRADS)


def test_it_is_refused_outside_jit_and_with_extra_arguments():
    tx = optax.chain(zero.optimizer(optax.sgd(1e-4)), optax.contrib.reduce_on_plateau())
    params = zero.shard(START, jnp.bfloat16)
    with pytest.raises(ValueError, match=r"chained after zero\.optimizer"):
        tx.update(GRADS[0], tx.init(params), params, value=jnp.float32(1))


@pytest.mark.parametrize(
    ("wrap", "dtype"),
    [
        *((wrap, jnp.bfloat16) for wrap in HARMLESS.values()),
        (CHANGING["scale"], jnp.float32),
        (CHANGING["schedule-free"], jnp.float32),
        (
            lambda tx: optax.chain(tx, optax.masked(optax.scale(0.5), ONLY_B)),
            lambda path, _: jnp.bfloat16 if path == ("w",) else None,
        ),
    ],
)
def test_what_loses_nothing_may_come_after(wrap, dtype):
    sgd = optax.sgd(1e-3)
    params, state = optimize(wrap(zero.optimizer(sgd)), zero.shard(START, dtype), GRADS)
    assert_close(master_params(state, params), optimize(wrap(sgd), START, GRADS)[0], rtol=1e-6)


def train(tx, params, grads, apply, jit):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return apply(params, updates), state

    state, step = tx.init(params), jit(step)
    for g in grads:
        params, state = jax.block_until_ready(step(params, state, g))
    return params, state


def changing(change):
    return lambda params, updates: optax.apply_updates(params, jax.tree.map(change, updates))


def eager(fn):
    return fn


def in_a_scan(step):
    def run(params, state, grads):
        return jax.lax.scan(lambda x, _: (step(*x, grads), None), (params, state), length=2)[0]

    return run


BY_HAND = {
    "halved": changing(lambda u: 0.5 * u),
    "divided": changing(lambda u: u / jnp.float32(3)),
    "clipped": changing(lambda u: jnp.clip(u, -1e-4, 1e-4)),
    "clipped by norm": changing(lambda u: optax.clip_by_global_norm(1e-3).update(u, ())[0]),
    "in a branch": changing(lambda u: jax.lax.cond(u.sum() > 0, lambda: u, lambda: u) * 0.5),
    "as they are added": lambda p, u: jax.tree.map(lambda p, u: (p + u / 2).astype(p.dtype), p, u),
    "decayed": lambda p, u: optax.apply_updates(p, jax.tree.map(lambda p, u: u - 1e-4 * p, p, u)),
    "for another program to add": lambda p, u: optax.tree.scale(0.5, u),
}


@pytest.mark.parametrize(
    ("wrap", "name", "jit"),
    [
        *((zero.optimizer, name, jax.jit) for name in BY_HAND),
        (zero.optimizer, "halved", in_a_scan),
        (lambda tx: optax.MultiSteps(zero.optimizer(tx), 2), "halved", jax.jit),
        (zero_jax.master_weights, "halved", jax.jit),
    ],
)
def test_changing_rounded_updates_by_hand_is_refused(wrap, name, jit):
    with pytest.raises(ValueError, match=r"The code after .* changes the update of 'b'"):
        train(wrap(optax.sgd(1e-4)), zero.shard(START, jnp.bfloat16), GRADS, BY_HAND[name], jit)


RANDOM = jax.tree.map(lambda p: normal(9, *p.shape).astype(jnp.bfloat16).astype(np.float32), START)


@pytest.mark.parametrize(
    ("wrap", "start", "rate", "factor"),
    [
        (zero.optimizer, START, 1e-3, 0.5),
        (zero.optimizer, RANDOM, 0.1, 0.9),
        (zero_jax.master_weights, START, 1e-3, 0.1),
        (zero_jax.master_weights, RANDOM, 1e-3, 0.5),
        (zero_jax.master_weights, RANDOM, 1e-3, 3.0),
    ],
)
def test_outside_jit_the_next_params_show_it(wrap, start, rate, factor):
    tx, params = wrap(optax.sgd(rate)), zero.shard(start, jnp.bfloat16)
    with pytest.raises(ValueError, match=r"The code after .* changes the update of"):
        train(tx, params, [START] * 6, changing(lambda u: factor * u), eager)


@pytest.mark.parametrize("factor", [0.1, 0.5, 3.0])
def test_outside_a_jitted_update_it_costs_only_the_masters_precision(factor):
    adam = optax.adam(0.1)
    tx, params = zero.optimizer(adam), zero.shard(RANDOM, jnp.bfloat16)
    update, state, plain = jax.jit(tx.update), tx.init(params), adam.init(RANDOM)
    for grads in GRADS * 4:
        before = optax.tree.cast(zero.unshard(params), np.float32)
        updates, state = update(grads, state, params)
        params = changing(lambda u: factor * u)(params, updates)
        steps, plain = adam.update(grads, plain)
        for name, old in before.items():
            new, step = np.asarray(params[name], np.float32), np.asarray(steps[name])
            # Half a unit in the last place for the master's rounding before the step, and for
            # that after it, both times the factor. And half a unit for the sum.
            rounding = 2.0**-8 * (factor * (abs(old) + abs(old + step)) + abs(new))
            assert np.all(abs(new - (old + factor * step)) <= rounding)


def editing(edit):
    return lambda params, updates: jax.tree.map(edit, optax.apply_updates(params, updates))


def kept(x):
    return np.arange(8) % 3 > 0


EDITS = {
    "a box": editing(lambda p: jnp.clip(p, -0.5, 0.5)),
    "not negative": editing(lambda p: jnp.maximum(p, 0)),
    "pruned": editing(lambda p: p * kept(p).astype(p.dtype)),
    "selected": changing(lambda u: jnp.where(kept(u), u, 0)),
    "flagged": changing(lambda u: u * kept(u)),
    "a row set": changing(lambda u: jnp.asarray(u).at[0].set(0)),
    "times one": changing(lambda u: u * 1.0),
}


@pytest.mark.parametrize("jit", [jax.jit, eager])
@pytest.mark.parametrize("name", EDITS)
def test_params_may_be_edited_and_updates_left_out(name, jit):
    # Steps that bfloat16 holds exactly, so that the params are what float32 gives.
    start = jax.tree.map(lambda p: np.round(p * 16) / 16, RANDOM)
    grads, sgd = [jax.tree.map(np.sign, GRADS[0])] * 4, optax.sgd(2**-5)
    params = optax.tree.cast(start, jnp.bfloat16)
    params, _ = train(zero_jax.master_weights(sgd), params, grads, EDITS[name], jit)
    expected, _ = train(sgd, start, grads, EDITS[name], eager)
    assert_same_bits(optax.tree.cast(params, np.float32), expected)


def test_updates_may_be_measured_batched_and_differentiated():
    tx = zero_jax.master_weights(optax.sgd(0.25))

    def step(grad):
        param = jnp.ones((), jnp.bfloat16)
        update, _ = tx.update(grad, tx.init(param), param)
        return param + update, update / param

    (new, ratio), slope = jax.jit(jax.vmap(jax.value_and_grad(step, has_aux=True)))(np.ones(2))
    np.testing.assert_array_equal([new, ratio, slope], [[0.75] * 2, [-0.25] * 2, [-0.25] * 2])
