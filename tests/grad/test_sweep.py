"""Each public function of JAX gives one device's values and gradients, wherever it stands."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import mesh
from jax import lax
from jax_functions import FUNCTIONS, SIZE, numbers, way_to_call

from zero_jax import Zero

# Functions share a program, since compiling takes nearly all of the time.
GROUP = 12
# Even in plain JAX these take many seconds to compile, so each has its own.
LONG = [x for x in FUNCTIONS if re.search(r"beta(?!inc)|binom|truncnorm|multinomial|entropy", x)]
NAMES = [x for x in FUNCTIONS if x not in LONG]
GROUPS = {NAMES[i]: NAMES[i : i + GROUP] for i in range(0, len(NAMES), GROUP)}

RNG = np.random.default_rng(0)
# Well conditioned, and within (0, 1), where most functions are defined.
WEIGHT = (RNG.uniform(0.02, 0.15, (SIZE, SIZE)) + np.diag([0.8, 0.65, 0.5, 0.4])).astype(np.float32)
BATCH = RNG.uniform(0.9, 1, (SIZE, SIZE)).astype(np.float32)


def nothing(fn):
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(fn))


PLACES = {
    "flat": lambda fn, x: fn(),
    "scan": lambda fn, x: jax.tree.map(
        lambda y: y.mean(0), lax.scan(lambda *_: (0, fn()), 0, length=2)[1]
    ),
    "cond": lambda fn, x: lax.cond(x[0, 0] > 0, fn, lambda: nothing(fn)),
    "remat": lambda fn, x: jax.checkpoint(fn)(),
}


def loss_of(functions, place):
    def score(result, x):
        """Mixes a result with the batch, so that a weight's is gathered and each row counts."""
        arrays = [x @ y if y.shape == x.shape else y.ravel() * x[:, :1] for y in numbers(result)]
        return sum(jnp.vdot(y, np.cos(np.arange(y.size, dtype=np.float32))) for y in arrays)

    def loss(params, x):
        def scores():
            return {
                name: (score(fn(params[name][0]), x), score(fn(x * params[name][1]), x))
                for name, fn in functions.items()
            }

        found = PLACES[place](scores, x)
        return sum(jax.tree.leaves(found)), found

    return loss


def sweep(names, places):
    functions = {name: fn for name in names if (fn := way_to_call(name))}
    assert len(functions) > len(names) / 2, f"Found no call for {set(names) - set(functions)}."
    params, zero = dict.fromkeys(functions, (WEIGHT, WEIGHT)), Zero(3, mesh(data=2))
    plain = jax.value_and_grad(loss_of(functions, "flat"), has_aux=True)
    (_, scores), grads = jax.jit(plain)(params, BATCH)
    for place in places:
        grad_fn = jax.jit(zero.value_and_grad(loss_of(functions, place), has_aux=True))
        (_, our_scores), our_grads = grad_fn(zero.shard(params), zero.shard_batch(BATCH))
        for name in functions:
            for actual, expected in ((our_scores, scores), (our_grads, grads)):
                scale = np.abs(np.nan_to_num(expected[name], posinf=0, neginf=0)).max()
                np.testing.assert_allclose(
                    actual[name],
                    expected[name],
                    1e-4,
                    1e-4 * scale + 1e-5,
                    err_msg=f"{name}, {place}",
                )


@pytest.mark.long
def test_functions_that_are_hijax_operations_or_hold_jaxprs():
    names = "numpy.searchsorted numpy.interp numpy.nonzero numpy.frexp lax.custom_root lax.switch"
    sweep([f"jax.{name}" for name in names.split()], PLACES)


@pytest.mark.sweep
@pytest.mark.parametrize("first", GROUPS)
def test_every_public_function(first, pytestconfig):
    in_turn = np.roll(list(PLACES), list(GROUPS).index(first))
    sweep(GROUPS[first], in_turn[: pytestconfig.getoption("places")])


@pytest.mark.sweep
@pytest.mark.parametrize("name", LONG)
def test_long_expressions(name, pytestconfig):
    sweep([name], list(PLACES)[: pytestconfig.getoption("places")])
