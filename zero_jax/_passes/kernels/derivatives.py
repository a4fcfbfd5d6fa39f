"""Rewrites what the rules of a `custom_vjp` or a `custom_jvp` run, when JAX comes to need them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from zero_jax._jaxpr.backward import differentiable, partly
from zero_jax._jaxpr.interpret import evaluate
from zero_jax._jaxpr.rewrite import types_of
from zero_jax._jaxpr.subjaxprs import Construct, bodies, construct_of
from zero_jax._passes.kernels.placement import Rows

# Given the rows of a jaxpr's inputs, returns its replacement and the rows of its outputs.
Rewrite = Callable[[ClosedJaxpr, Sequence[Rows]], tuple[ClosedJaxpr, list[Rows]]]


class Rules:
    """The rules of one call, as jaxprs that are traced on demand."""

    def __init__(self, eqn: JaxprEqn):
        self._eqn, self._types = eqn, types_of(eqn.invars)
        self._is_jvp = construct_of(eqn) is Construct.CUSTOM_JVP
        self._varied = differentiable(eqn)

    def jaxprs(self) -> list[ClosedJaxpr]:
        return [self._jvp] if self._is_jvp else [self._forward[0], self._backward]

    def call(self, rewrite: Rewrite, operands: Sequence[Any], rows: Sequence[Rows]) -> list[Any]:
        """Makes the call anew, with its function and its rules rewritten."""
        primal = rewrite(bodies(self._eqn)[0].jaxpr, rows)[0]
        n_results, varied = len(primal.out_avals), self._varied

        def run(jaxpr: ClosedJaxpr, rows: Sequence[Rows], args: Sequence[Any]) -> list[Any]:
            with self._eqn.ctx.manager:
                return evaluate(rewrite(jaxpr, rows)[0], args)

        def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
            all_rows = [*rows, *(rows[i] for i in varied)]
            outputs = run(self._jvp, all_rows, [*primals, *(tangents[i] for i in varied)])
            return outputs[:n_results], outputs[n_results:]

        def forward(*args: Any) -> Any:
            outputs = run(self._forward[0], rows, args)
            return outputs[:n_results], outputs[n_results:]

        def backward(residuals: list[Any], cotangents: list[Any]) -> Any:
            # A cotangent has the rows of its result.
            known = rewrite(self._forward[0], rows)[1]
            grads = iter(run(self._backward, known, [*cotangents, *residuals]))
            return tuple(next(grads) if i in varied else None for i in range(len(rows)))

        fn: Any = (jax.custom_jvp if self._is_jvp else jax.custom_vjp)(
            lambda *args: evaluate(primal, args)
        )
        if self._is_jvp:
            fn.defjvp(jvp)
        else:
            fn.defvjp(forward, backward)
        return fn(*operands)

    def _trace(self, fn: Callable[..., Any], *types: Any) -> tuple[ClosedJaxpr, Any]:
        with self._eqn.ctx.manager:
            return jax.make_jaxpr(fn, return_shape=True)(*types)

    @functools.cached_property
    def _jvp(self) -> ClosedJaxpr:
        def jvp(operands: list[Any], tangents: dict[int, Any]) -> Any:
            call, varied = partly(self._eqn, operands)
            return jax.jvp(call, (varied,), (tangents,))

        return self._trace(jvp, self._types, {i: self._types[i] for i in self._varied})[0]

    @functools.cached_property
    def _forward(self) -> tuple[ClosedJaxpr, Any]:
        return self._trace(lambda operands: jax.vjp(*partly(self._eqn, operands)), self._types)

    @functools.cached_property
    def _backward(self) -> ClosedJaxpr:
        forward, shapes = self._forward
        results, pull_back = jax.tree.unflatten(jax.tree.structure(shapes), forward.out_avals)
        cotangents = [aval.to_tangent_aval() for aval in results]
        return self._trace(lambda cotangents, pull: pull(cotangents), cotangents, pull_back)[0]
