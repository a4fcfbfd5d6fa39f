"""The table of sub-jaxprs, and the analyses that are built on it, on small jaxprs."""

import jax
import numpy as np
import pytest
from helpers import assert_same_bits, mesh
from jax import lax
from jax.extend.core import check_jaxpr

from zero_jax._jaxpr.analysis import Sources, forwarded
from zero_jax._jaxpr.interpret import evaluate, interpret, reinterpret
from zero_jax._jaxpr.subjaxprs import Construct, bodies, can_retrace, construct_of, with_bodies

ARGS = tuple(np.float32([1, 2]) * i for i in (1, 2, 3))


def first_two(a, b, c):
    return a + b, c


def custom_vjp():
    fn = jax.custom_vjp(first_two)
    fn.defvjp(lambda *args: (fn(*args), None), lambda _, g: (g[0], g[0], g[1]))
    return fn


def custom_jvp():
    fn = jax.custom_jvp(first_two)
    fn.defjvp(lambda args, dots: (fn(*args), first_two(*dots)))
    return fn


def scan(a, b, c):
    # `b` reaches the first carry only in the second iteration.
    (x, _), ys = lax.scan(lambda carry, c: ((carry[0] + carry[1], carry[1] + b), -c), (a, a), c)
    return x, ys


def while_loop(a, b, c):
    x, _, z = lax.while_loop(
        lambda s: s[2][0] < 9, lambda s: (s[0] + s[1], s[1] + b, 2 * s[2]), (a, a, c)
    )
    return x, z


# In each, the first result is made of `a` and `b`, and the second of `c`.
CASES = {
    Construct.CALL: jax.jit(first_two),
    Construct.REMAT: jax.checkpoint(first_two),
    Construct.CUSTOM_JVP: custom_jvp(),
    Construct.CUSTOM_VJP: custom_vjp(),
    Construct.ANNOTATED: lax.composite(first_two, "my.first_two"),
    Construct.SHARD_MAP: jax.shard_map(
        first_two, mesh=mesh(data=2), in_specs=jax.P(), out_specs=jax.P()
    ),
    Construct.SCAN: scan,
    Construct.WHILE: while_loop,
    Construct.COND: lambda a, b, c: lax.cond(True, lambda: (a, c), lambda: (b, -c)),
}


@pytest.mark.parametrize("construct", Construct)
def test_facts_pass_through_each_construct(construct):
    jaxpr = jax.make_jaxpr(CASES[construct])(*ARGS)
    assert construct_of(jaxpr.eqns[-1]) is construct
    assert Sources().run(jaxpr, list(map(frozenset, "abc"))) == [set("ab"), set("c")]


@pytest.mark.parametrize("construct", Construct)
def test_an_equation_that_is_retraced_or_rebuilt_computes_the_same(construct):
    jaxpr, seen = jax.make_jaxpr(CASES[construct])(*ARGS), []
    *before, eqn = jaxpr.eqns

    def step(eqn, operands):
        seen.append(eqn)
        return reinterpret(eqn, operands, step)

    def retraced(body):
        return jax.make_jaxpr(lambda *args: evaluate(body, args))(*body.in_avals)

    rebuilt = jaxpr.replace(jaxpr=jaxpr.jaxpr.replace(eqns=[*before, with_bodies(eqn, retraced)]))
    check_jaxpr(rebuilt.jaxpr)
    assert_same_bits(
        jax.jit(lambda *xs: evaluate(rebuilt, xs))(*ARGS), jax.jit(CASES[construct])(*ARGS)
    )
    assert_same_bits(
        jax.jit(lambda *xs: interpret(jaxpr, xs, step))(*ARGS), jax.jit(CASES[construct])(*ARGS)
    )
    inner = {x for body in bodies(eqn) for x in body.jaxpr.eqns}
    assert inner & set(seen) == (inner if can_retrace(eqn) else set())


def test_an_equation_outside_the_table_is_opaque():
    jaxpr = jax.make_jaxpr(lambda a, b: lax.reduce((a, b), (0.0, 0.0), lambda x, y: x, (0,)))(
        *ARGS[:2]
    )
    assert "jaxpr" in jaxpr.eqns[-1].params
    assert Sources().run(jaxpr, list(map(frozenset, "ab"))) == [set("ab")] * 2


def stacked_by_another_scan(x):
    return lax.scan(lambda *_: (0, x), 0, length=2)[1]


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (jax.checkpoint(jax.jit(lambda a, b: (b, a + 1))), [1, None]),
        (lambda a, b: lax.cond(a[0] > 0, lambda: (a, a), lambda: (a, b)), [0, None]),
        (lambda a, b: lax.scan(jax.jit(lambda c, x: (c, x)), a, b), [0, 1]),
        (
            lambda a, b: lax.scan(jax.jit(lambda c, x: (c[::-1], a)), (a, b), length=2)[0],
            [None, None],
        ),
        (lambda a, b: lax.scan(lambda c, x: (stacked_by_another_scan(x), x), a, b), [None, 1]),
        (lambda a, b: custom_vjp()(a, a, b), [None, None]),
    ],
)
def test_outputs_that_only_repeat_an_input(fn, expected):
    assert forwarded(jax.make_jaxpr(fn)(*ARGS[:2])) == expected
