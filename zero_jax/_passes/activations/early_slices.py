"""Turns `(x @ w)[:, :-1]` into `x[:, :-1] @ w`, so that one axis runs from x to the loss."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from zero_jax._jaxpr.factors import Cut, Factor, factor_of, resized_params
from zero_jax._jaxpr.interpret import aval_of, shape_of
from zero_jax._jaxpr.rewrite import Atom
from zero_jax._passes.activations.facts import elements
from zero_jax._passes.activations.spellings import Producer

_DEEPEST = 40


def sliced_early(
    eqn: JaxprEqn, producer: Producer, define: Callable[[JaxprEqn, JaxprEqn], Var]
) -> Atom | None:
    """Defines the result of a slice anew, if it keeps much of a value that is made of smaller ones.

    Args:
      eqn: The slice.
      producer: Gives an atom's equation, if it may be copied.
      define: Adds an equation, in place of the second.
    """
    (whole,), starts, limits = eqn.invars, eqn.params["start_indices"], eqn.params["limit_indices"]
    dims = [dim for dim, size in enumerate(shape_of(whole)) if limits[dim] - starts[dim] != size]
    if len(dims) != 1 or set(eqn.params["strides"] or [1]) != {1}:
        return None
    length, start, stop = shape_of(whole)[dims[0]], starts[dims[0]], limits[dims[0]]
    found: dict[tuple[Var, Cut], Factor | None] = {}

    def is_small(x: Atom) -> bool:
        return 2 * elements(x) <= elements(whole)

    def factor(x: Any, cut: Cut, depth: int = 0) -> Factor | None:
        """That of the producer, if every large value behind it can be made in part."""
        if (source := producer(x)) is None or len(source.outvars) > 1 or depth > _DEEPEST:
            return None
        if (x, cut) not in found:
            own = factor_of(source, len(source.invars), cut, length)
            cuts = (
                [(y, at) for y, at in zip(source.invars, own.operands, strict=True) if at]
                if own
                else []
            )
            if source.primitive is lax.dot_general_p:  # What lies behind it is not worth a copy.
                passes = not is_small(x) and all(is_small(y) for y, _ in cuts)
            else:
                passes = all(factor(y, at, depth + 1) or is_small(y) for y, at in cuts)
            found[x, cut] = own if passes else None
        return found[x, cut]

    @functools.cache
    def narrowed(x: Var, cut: Cut, may_enter: bool = True) -> Var:
        shape = cut.resized(shape_of(x), stop - start)
        if may_enter and (own := found.get((x, cut))) and (source := producer(x)):
            enters = source.primitive is not lax.dot_general_p
            pairs = zip(source.invars, own.operands, strict=True)
            operands: list[Any] = [narrowed(y, at, enters) if at else y for y, at in pairs]  # type: ignore[arg-type]
            params = resized_params(source, shape_of(operands[0]) if operands else (), shape)
            result = Var(aval_of(x).update(shape=shape))
            return define(source.replace(operands, [result], params=params), source)

        def take(a: jax.Array) -> jax.Array:
            if cut.outer == cut.inner == 1:
                return lax.slice_in_dim(a, start, stop, axis=cut.dim)
            parts = a.reshape(*a.shape[: cut.dim], cut.outer, length, -1)
            return lax.slice_in_dim(parts, start, stop, axis=cut.dim + 1).reshape(shape)

        with eqn.ctx.manager:
            steps = jax.make_jaxpr(take)(x.aval).eqns
        return functools.reduce(lambda y, step: define(step.replace([y]), eqn), steps, x)

    if 8 * (stop - start) < length or not factor(whole, Cut(dims[0])):
        return None
    return narrowed(whole, Cut(dims[0]))  # type: ignore[arg-type]
