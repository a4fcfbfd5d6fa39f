"""Divides the matmuls of an optimizer such as Muon among the devices.

Left alone, the compiler replicates a Gram matrix, and every device repeats its matmuls.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from zero_jax._jaxpr.interpret import bind, interpret, source_of
from zero_jax._jaxpr.subjaxprs import callee, containing, with_bodies
from zero_jax._passes.update.context import UpdateContext
from zero_jax._sharding.layout import Layout


def shard_matmuls(program: ClosedJaxpr, context: UpdateContext) -> ClosedJaxpr:
    """Constrains the result of each matmul. It also inlines calls, as streaming needs."""
    has_matmuls = containing(lambda eqn: eqn.primitive is lax.dot_general_p)(program.jaxpr)
    return _sharded(program, context.layout_of) if has_matmuls or context.offloaded else program


def _sharded(jaxpr: ClosedJaxpr, layout_of: Callable[[tuple[int, ...]], Layout]) -> ClosedJaxpr:
    def step(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        with source_of(eqn):
            if (body := callee(eqn)) is not None:
                return interpret(body, operands, step)
            results = bind(with_bodies(eqn, lambda body: _sharded(body, layout_of)), operands)
            if eqn.primitive is not lax.dot_general_p or results[0].ndim < 2:
                return results
            layout = layout_of(results[0].shape)
            return (
                results if layout.dim is None else [layout.axes.constrain(results[0], layout.spec)]
            )

    return jax.make_jaxpr(lambda *args: interpret(jaxpr, args, step))(*jaxpr.in_avals)
