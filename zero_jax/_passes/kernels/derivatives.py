"""Rewrites what the rules of a `custom_vjp` or a `custom_jvp` run, when JAX comes to need them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.interpreters import ad

from zero_jax._jaxpr.backward import differentiable, is_fragile, partly
from zero_jax._jaxpr.interpret import evaluate
from zero_jax._jaxpr.rewrite import types_of
from zero_jax._jaxpr.subjaxprs import Construct, bodies, construct_of
from zero_jax._passes.kernels.placement import Rows

# Given the rows of a jaxpr's inputs, returns its replacement and the rows of its outputs.
Rewrite = Callable[[ClosedJaxpr, Sequence[Rows]], tuple[ClosedJaxpr, list[Rows]]]


@jax.tree_util.register_static
class Rules:
    """The rules of one call, as jaxprs that are traced on demand."""

    def __init__(self, eqn: JaxprEqn, varied: Sequence[int] | None = None):
        self._eqn, self._types = eqn, types_of(eqn.invars)
        self._is_jvp = construct_of(eqn) is Construct.CUSTOM_JVP
        self._varied = [i for i in differentiable(eqn) if varied is None or i in varied]
        self._backward = functools.cache(self._trace_backward)

    def jaxprs(self) -> list[ClosedJaxpr]:
        every = tuple(range(len(self._eqn.outvars)))
        return [self._jvp] if self._is_jvp else [self._forward[0], self._backward(every)]

    def call(self, rewrite: Rewrite, operands: Sequence[Any], rows: Sequence[Rows]) -> list[Any]:
        """Makes the call anew, with its function and its rules rewritten."""
        primal = rewrite(bodies(self._eqn)[0].jaxpr, rows)[0]
        n_results, varied, has_zeros = len(primal.out_avals), self._varied, is_fragile(self._eqn)

        def run(jaxpr: ClosedJaxpr, rows: Sequence[Rows], args: Sequence[Any]) -> list[Any]:
            with self._eqn.ctx.manager:
                return evaluate(rewrite(jaxpr, rows)[0], args)

        def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
            all_rows = [*rows, *(rows[i] for i in varied)]
            outputs = run(self._jvp, all_rows, [*primals, *(tangents[i] for i in varied)])
            return outputs[:n_results], outputs[n_results:]

        def forward(*args: Any) -> Any:
            rules = self
            if has_zeros:
                rules = Rules(self._eqn, [i for i, x in enumerate(args) if x.perturbed])
                args = tuple(x.value for x in args)
            outputs = run(rules._forward[0], rows, args)
            return outputs[:n_results], (rules, outputs[n_results:])

        def backward(saved: tuple[Rules, list[Any]], cotangents: list[Any]) -> Any:
            rules, residuals = saved
            given = {i: x for i, x in enumerate(cotangents) if not isinstance(x, SymbolicZero)}
            # A cotangent has the rows of its result.
            known = rewrite(rules._forward[0], rows)[1]
            known = [*(known[i] for i in given), *known[n_results:]]
            grads = iter(run(rules._backward(tuple(given)), known, [*given.values(), *residuals]))
            return tuple(next(grads) if i in rules._varied else None for i in range(len(rows)))

        fn: Any = (jax.custom_jvp if self._is_jvp else jax.custom_vjp)(
            lambda *args: evaluate(primal, args)
        )
        if self._is_jvp:
            fn.defjvp(jvp)
        else:
            fn.defvjp(forward, backward, symbolic_zeros=has_zeros)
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
        return self._trace(lambda xs: jax.vjp(*partly(self._eqn, xs, self._varied)), self._types)

    def _trace_backward(self, given: tuple[int, ...]) -> ClosedJaxpr:
        """From the cotangents that are `given`, and the residuals. The others are zero."""
        forward, shapes = self._forward
        results, pull_back = jax.tree.unflatten(jax.tree.structure(shapes), forward.out_avals)
        types = [aval.to_tangent_aval() for aval in results]

        def backward(cotangents: dict[int, Any], pull_back: Any) -> Any:
            return pull_back([cotangents.get(i, ad.Zero(aval)) for i, aval in enumerate(types)])

        return self._trace(backward, {i: types[i] for i in given}, pull_back)[0]
