"""Reduces the gradients that the backward rule of a `custom_vjp` computes for its weights.

The rule stays a global program, since it may clip or rescale what it has summed. Only its sums over
the batch change.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from zero_jax._jaxpr.backward import differentiable, is_fragile, vjp_of
from zero_jax._jaxpr.interpret import bind, evaluate, has_derivative
from zero_jax._jaxpr.rewrite import types_of
from zero_jax._passes.gather import batch
from zero_jax._passes.gather.batch import BatchDims
from zero_jax._passes.gather.batch_sums import BatchSums, LeftToCompiler
from zero_jax._passes.gather.reader import Reader
from zero_jax._sharding.layout import Layout


def with_reduced_gradients(
    reader: Reader, eqn: JaxprEqn, dims: list[BatchDims], layouts: Mapping[int, Layout]
) -> Callable[..., list[Any]] | None:
    """The call as a function of its operands, of which those with `layouts` are trained weights.

    Returns None if a matrix's gradient comes from the batch in some other way, as from a kernel.
    """
    if is_fragile(eqn) or eqn.effects or reader.typed or not _has_plain_tangents(eqn):
        return None
    try:
        with eqn.ctx.manager:
            trace: Any = functools.partial(jax.make_jaxpr, return_shape=True)
            forward, (_, pull_back) = trace(functools.partial(vjp_of, eqn))(types_of(eqn.invars))
            cotangents = [aval.to_tangent_aval() for aval in types_of(eqn.outvars)]
            backward, grads = trace(lambda pull, cts: pull(cts)[0])(pull_back, cotangents)
    except Exception:  # The rule may never be needed. If it is, the call as written raises this.
        return None
    count, positions = len(eqn.outvars), sorted(grads)
    known = batch.batch_dims_of_outputs(forward, dims)
    rule = BatchSums(reader, backward, known[count:] + known[:count])
    primal = BatchSums(reader, forward, dims)
    try:
        reached = rule.take_over({j: layouts[i] for j, i in enumerate(positions) if i in layouts})
        # A fused loss has its gradient ready among the residuals.
        primal.take_over({count + i: x for i, x in reached.items() if count + i < len(known)})
    except LeftToCompiler:
        return None
    push, pull = _differentiated_as(forward, primal), _differentiated_as(backward, rule)

    def run_forward(*operands: Any) -> tuple[list[Any], list[Any]]:
        results = push(*operands)
        return results[:count], results[count:]

    def run_backward(residuals: list[Any], cotangents: list[Any]) -> tuple[Any, ...]:
        found = dict(zip(positions, pull(*residuals, *cotangents), strict=True))
        return tuple(map(found.get, range(len(eqn.invars))))

    call = jax.custom_vjp(lambda *operands: bind(eqn, operands))
    call.defvjp(run_forward, run_backward)
    return call


def _has_plain_tangents(eqn: JaxprEqn) -> bool:
    """Not so with fp8 statistics, or with a closure, whose derivative JAX must get to refuse."""
    operands = [x for i, x in enumerate(eqn.invars) if i not in differentiable(eqn)]
    results = [x for i, x in enumerate(eqn.outvars) if not has_derivative(eqn, i)]
    tangents = (aval.to_tangent_aval() for aval in types_of([*operands, *results]))
    return all(getattr(aval, "dtype", None) == jax.dtypes.float0 for aval in tangents)


def _differentiated_as(program: ClosedJaxpr, fn: Callable[..., Any]) -> Callable[..., list[Any]]:
    """`fn` has lost the custom derivatives that the program calls, since it inlines them."""

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return jax.jvp(lambda *xs: evaluate(program, xs), primals, tangents)

    call = jax.custom_jvp(lambda *args: fn(*args))
    call.defjvp(jvp)
    return call
