"""Sums in `reduce_dtype` the gradients of weights that a model's own `shard_map` consumes.

JAX sums a repeated input's gradient over devices in the input's dtype. So a bfloat16 weight, such
as an embedding that the first and last stages of a pipeline share, goes in widened, and is narrowed
again only by the operations that compute with it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from zero_jax import _compat
from zero_jax._jaxprs import MOVEMENT, bind, callee, interpret

# The transpose of `pvary` is the sum over devices.
_KEEPS_WIDE = (MOVEMENT - {"concatenate", "stack"}) | {"pvary", "convert_element_type"}


def bind_widened(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Runs a `shard_map` equation on operands that may be wider than it was traced for."""
    body = _compat.closed(eqn.params["jaxpr"])
    with eqn.ctx.manager:
        results = jax.shard_map(
            lambda *args: tuple(_run(body, args)),
            mesh=eqn.params["mesh"],
            in_specs=tuple(eqn.params["in_specs"]),
            out_specs=tuple(eqn.params["out_specs"]),
            axis_names=_compat.manual_axes(eqn),
            check_vma=eqn.params["check_vma"],
        )(*operands)
    return list(results)


def _run(body: ClosedJaxpr, args: Sequence[Any]) -> list[Any]:
    return list(map(_narrow, interpret(body, args, _step), body.out_avals))


def _step(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    name, avals = eqn.primitive.name, [var.aval for var in eqn.invars]
    if name in _KEEPS_WIDE or not any(map(_is_wide, operands, avals)):
        return bind(eqn, operands)
    if (body := callee(eqn)) is not None:
        if name != "remat2":
            return interpret(body, operands, _step)
        return jax.checkpoint(functools.partial(_run, body), policy=eqn.params["policy"])(operands)
    if name == "cond":
        branches = tuple(_retraced(branch, operands[1:]) for branch in eqn.params["branches"])
        return bind(eqn.replace(params=eqn.params | {"branches": branches}), operands)
    if name == "scan":
        n_consts, n_carry = _compat.scan_arity(eqn)
        carry = slice(n_consts, n_consts + n_carry)
        operands[carry] = map(_narrow, operands[carry], avals[carry])
        body = _retraced(eqn.params["jaxpr"], operands)
        return bind(eqn.replace(params=eqn.params | {"jaxpr": body}), operands)
    return bind(eqn, list(map(_narrow, operands, avals)))


def _retraced(body: ClosedJaxpr, operands: Sequence[Any]) -> ClosedJaxpr:
    types = [
        aval.update(dtype=x.dtype) if _is_wide(x, aval) else aval
        for x, aval in zip(operands, body.in_avals, strict=True)
    ]
    return jax.make_jaxpr(lambda *args: _run(body, args))(*types)


def _is_wide(x: Any, aval: Any) -> bool:
    return isinstance(x, jax.Array) and x.dtype != aval.dtype


def _narrow(x: Any, aval: Any) -> Any:
    return x.astype(aval.dtype) if _is_wide(x, aval) else x
