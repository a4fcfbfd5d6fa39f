"""Traces the rule of a custom derivative, which its equation holds only as a function."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn

from zero_jax._jaxpr import compat
from zero_jax._jaxpr.interpret import bind
from zero_jax._jaxpr.rewrite import types_of
from zero_jax._jaxpr.subjaxprs import Construct, construct_of, params_of


def backward_pass(eqn: JaxprEqn, varied: Sequence[int] | None = None) -> ClosedJaxpr | None:
    """Traces an equation's derivative, or returns None if its rule fails.

    The jaxpr takes the operands and then the cotangents, and returns a cotangent for each operand.
    An equation that `is_fragile` needs the operands that are `varied` when it is differentiated.
    """

    def run(operands: list[Any], cotangents: list[Any]) -> list[Any]:
        (grads,) = jax.vjp(*partly(eqn, operands, varied))[1](cotangents)
        return [grads.get(i, 0.0) for i in range(len(operands))]

    cotangents = [aval.to_tangent_aval() for aval in types_of(eqn.outvars)]
    try:
        with eqn.ctx.manager:
            return jax.make_jaxpr(run)(types_of(eqn.invars), cotangents)
    except Exception:  # The rule may never be needed. If it is, it raises this again.
        return None


def vjp_of(eqn: JaxprEqn, operands: Sequence[Any]) -> tuple[list[Any], Callable[..., Any]]:
    """`jax.vjp` of a custom derivative, with respect to a dict of its operands by position."""
    return jax.vjp(*partly(eqn, operands))


def partly(
    eqn: JaxprEqn, operands: Sequence[Any], varied: Sequence[int] | None = None
) -> tuple[Callable[..., Any], dict[int, Any]]:
    """A custom derivative as a function of the operands that can vary, and their values.

    If it `is_fragile`, those are only the ones that are `varied`.
    """

    def call(some: dict[int, Any]) -> list[Any]:
        return bind(eqn, [some.get(i, x) for i, x in enumerate(operands)])

    only = varied if varied is not None and is_fragile(eqn) else range(len(operands))
    return call, {i: operands[i] for i in differentiable(eqn) if i in only}


def is_fragile(eqn: JaxprEqn) -> bool:
    """Whether tracing its rule can replace the structure of residuals that JAX has kept for it."""
    return construct_of(eqn) is Construct.CUSTOM_VJP and params_of(eqn)["symbolic_zeros"]


def differentiable(eqn: JaxprEqn) -> list[int]:
    """The operands for which a custom derivative gives a cotangent."""
    return [
        i
        for i, aval in enumerate(types_of(eqn.invars))
        if i >= compat.closure_size(eqn)
        and isinstance(aval, jax.core.ShapedArray)
        and jnp.issubdtype(aval.dtype, jnp.inexact)
    ]
