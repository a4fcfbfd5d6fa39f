"""Divides the matrix products of an optimizer such as Muon among the devices.

Left alone, the compiler keeps a Gram matrix whole, and every device repeats its products.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from zero_jax._jaxpr.interpret import bind, interpret, source_of
from zero_jax._jaxpr.subjaxprs import callee, containing, with_bodies
from zero_jax._sharding.layout import Layout


def has_products(jaxpr: ClosedJaxpr) -> bool:
    return containing(lambda eqn: eqn.primitive.name == "dot_general")(jaxpr.jaxpr)


def spread(jaxpr: ClosedJaxpr, layout_of: Callable[[tuple[int, ...]], Layout]) -> ClosedJaxpr:
    """Returns the same program with its calls inlined and its products sharded by `layout_of`."""

    def step(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        with source_of(eqn):
            if (body := callee(eqn)) is not None:
                return interpret(body, operands, step)
            results = bind(with_bodies(eqn, lambda body: spread(body, layout_of)), operands)
            if eqn.primitive.name != "dot_general" or results[0].ndim < 2:
                return results
            layout = layout_of(results[0].shape)
            return (
                results if layout.dim is None else [layout.axes.constrain(results[0], layout.spec)]
            )

    run = functools.partial(interpret, jaxpr, step=step)
    return jax.make_jaxpr(lambda *args: run(args))(*jaxpr.in_avals)
