"""Reduces in `reduce_dtype` the gradients of weights that a model's own `shard_map` consumes.

JAX sums a repeated input's gradient over devices in the input's dtype. So a bfloat16 weight, such
as an embedding that the first and last stages of a pipeline share, goes in widened, and is narrowed
again only by the operations that compute with it.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from zero_jax._jaxpr.interpret import bind, interpret
from zero_jax._jaxpr.primitives import MOVEMENT, named, operation_of
from zero_jax._jaxpr.subjaxprs import (
    Construct,
    PortKind,
    bodies,
    can_retrace,
    construct_of,
    retrace,
    shard_map_like,
)

# The transpose of `pvary` is the sum over devices.
_KEEPS_WIDE = (MOVEMENT - named("concatenate stack")) | named("pvary convert_element_type")


def bind_widened(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Runs a `shard_map` equation on operands that may be wider than it was traced for."""
    body = bodies(eqn)[0].jaxpr
    specs = (list(eqn.params["in_specs"]),), list(eqn.params["out_specs"])
    with eqn.ctx.manager:
        return shard_map_like(eqn, lambda args: _run(body, args), *specs)(list(operands))


def _run(body: ClosedJaxpr, args: Sequence[Any]) -> list[Any]:
    return list(map(_narrow, interpret(body, args, _step), body.out_avals))


def _step(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    avals, construct = [var.aval for var in eqn.invars], construct_of(eqn)
    if operation_of(eqn) in _KEEPS_WIDE or not any(map(_is_wide, operands, avals)):
        return bind(eqn, operands)
    if not can_retrace(eqn):
        return bind(eqn, list(map(_narrow, operands, avals)))
    found = bodies(eqn)
    if construct is Construct.CALL:
        return interpret(found[0].jaxpr, operands, _step)
    for i, role in found[0].inputs:
        if role is PortKind.CARRY:
            operands[i] = _narrow(operands[i], avals[i])
    with eqn.ctx.manager:
        return retrace(eqn, operands, lambda i, args, _: (_run(found[i].jaxpr, args), None))[0]


def _is_wide(x: Any, aval: Any) -> bool:
    return isinstance(x, jax.Array) and x.dtype != aval.dtype


def _narrow(x: Any, aval: Any) -> Any:
    return x.astype(aval.dtype) if _is_wide(x, aval) else x
