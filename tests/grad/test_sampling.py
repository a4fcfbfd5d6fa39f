"""A loop over tokens gathers the weights once if the budget has room, and else at each use."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, mesh, normal, whole_bytes
from jax import lax

import zero_jax
from zero_jax import Zero

TOKENS, LAYERS, WIDTH = 16, 16, 64
PARAMS = {
    "embed": normal(0, 128, WIDTH),
    "layers": {"w": normal(1, LAYERS, WIDTH, WIDTH, scale=0.1), "b": normal(2, LAYERS, WIDTH)},
}
PROMPT, SIZE = np.arange(8) * 7, whole_bytes(PARAMS)


def logits(p, token):
    def layer(x, p):
        return x + jnp.tanh(x @ p["w"] + p["b"]), None

    return lax.scan(layer, p["embed"][token], p["layers"])[0] @ p["embed"].T


def by_scan(p, token):
    def step(token, key):
        return (jax.random.categorical(key, logits(p, token) / 20),) * 2

    return lax.scan(step, token, jax.random.split(jax.random.key(0), TOKENS))[1]


def by_while(p, token):
    def step(carry):
        return carry[0] + 1, (logits(p, carry[1]).argmin(-1) + carry[0]) % 128

    return lax.while_loop(lambda carry: carry[0] < TOKENS, step, (0, token))[1]


def unrolled(p, token):
    for _ in range(3):
        token = logits(p, token).argmin(-1)
    return token


def sent(zero, sample):
    """The weights that a device receives, in models."""
    fn, args = jax.jit(zero.apply(sample)), (zero.shard(PARAMS), zero.shard_batch(PROMPT))
    np.testing.assert_array_equal(fn(*args), jax.jit(sample)(PARAMS, PROMPT))
    report = zero_jax.report(zero, fn, *args, strict=True)
    # The report counts once what a loop of unknown length sends.
    total = sum(c.bytes * (1 if c.exact else TOKENS) for c in report.collectives)
    return total / (3 / 4 * SIZE), report.memory.temporaries


@pytest.mark.parametrize("sample", [by_scan, by_while, unrolled])
def test_weights_are_gathered_once(sample):
    assert sent(Zero(3, mesh(data=4)), sample)[0] == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize("sample", [by_scan, pytest.param(by_while, marks=pytest.mark.long)])
def test_the_budget_decides(sample):
    roomy, tight = (Zero(3, mesh(data=4), activation_memory=n) for n in (2 * SIZE, SIZE // 2))
    assert sent(roomy, sample)[0] == pytest.approx(1, rel=0.01)
    models, temporaries = sent(tight, sample)
    assert models > 0.8 * TOKENS and temporaries < SIZE / 2


def test_one_pass_and_a_derivative_still_gather_at_use():
    def mean(p, token):
        return jnp.mean(lax.map(lambda i: logits(p, token + i), jnp.arange(3)) ** 2)

    zero = Zero(3, mesh(data=4))
    args = zero.shard(PARAMS), zero.shard_batch(PROMPT)
    assert zero_jax.report(zero, zero.apply(logits), *args).memory.temporaries < SIZE / 2
    grad = jax.jit(jax.grad(zero.apply(mean)))
    assert_close(grad(*args), jax.grad(mean)(PARAMS, PROMPT), 1e-4)
    assert zero_jax.report(zero, grad, *args).traffic["data"] > 3 * SIZE
