"""Keeps max pooling off sharded dimensions, along which XLA sends gradients to the wrong entries.

Which dimensions the compiler will shard is not known here, so every pool is told to keep those of
its window whole. That changes nothing where they would have been.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from zero_jax._core.mesh import Axes
from zero_jax._jaxpr import compat
from zero_jax._jaxpr.backward import backward_pass, is_fragile, vjp_of
from zero_jax._jaxpr.interpret import bind, interpret, reinterpret, source_of
from zero_jax._jaxpr.primitives import named, operation_of
from zero_jax._jaxpr.subjaxprs import (
    CUSTOM_DERIVATIVES,
    Construct,
    bodies,
    construct_of,
    containing,
    rebuild,
)

POOLS = named("reduce_window_max reduce_window_min select_and_gather_add select_and_scatter_add")


def with_pools_guarded(program: ClosedJaxpr, axes: Axes) -> ClosedJaxpr:
    """Guards the pools of an Auto-mode program, in its derivative as well."""
    return _Guard(axes).rewrite(program) if axes.mesh.size > 1 else program


class _Guard:
    def __init__(self, axes: Axes):
        self._axes = axes
        self._has_pool = containing(lambda eqn: operation_of(eqn) in POOLS)
        self._needs_guard = containing(self._pools)

    def rewrite(self, jaxpr: ClosedJaxpr) -> ClosedJaxpr:
        if not self._needs_guard(jaxpr.jaxpr):
            return jaxpr
        return jax.make_jaxpr(lambda *args: interpret(jaxpr, args, self._step))(*jaxpr.in_avals)

    def _pools(self, eqn: JaxprEqn) -> bool:
        """Whether an equation is a pool, or has one in its rule."""
        if construct_of(eqn) not in CUSTOM_DERIVATIVES:
            return operation_of(eqn) in POOLS
        if is_fragile(eqn) and len(self._axes.splits) == 1:
            return False
        rule = backward_pass(eqn)
        return rule is not None and self._has_pool(rule.jaxpr)

    def _step(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        construct, inner = construct_of(eqn), [body.jaxpr for body in bodies(eqn)]
        is_inside = any(self._needs_guard(body.jaxpr) for body in inner)
        with source_of(eqn):
            if operation_of(eqn) in POOLS:
                return self._pool(eqn, operands)
            if construct in CUSTOM_DERIVATIVES and (is_inside or self._pools(eqn)):
                return self._custom(eqn, inner, operands)
            if not is_inside or construct is Construct.SHARD_MAP:
                return bind(eqn, operands)
            if compat.hijax_operation(eqn) is None:
                return bind(rebuild(eqn, list(map(self.rewrite, inner))), operands)
        return reinterpret(eqn, operands, self._step)

    def _pool(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        windows = (eqn.params[x] for x in ("window_dimensions", "window_strides", "padding"))
        is_pooled = [dim != (1, 1, (0, 0)) for dim in zip(*windows, strict=True)]
        spec = jax.P(*(None if pooled else jax.P.UNCONSTRAINED for pooled in is_pooled))

        def constrained(arrays: list[Any]) -> list[Any]:
            return [self._axes.constrain(x, spec) for x in arrays]

        # A residual that left a branch or a loop would lose its constraint.
        run = jax.checkpoint(lambda xs: constrained(bind(eqn, constrained(xs))), prevent_cse=False)
        return run(operands)

    def _custom(self, eqn: JaxprEqn, body: list[ClosedJaxpr], operands: list[Any]) -> list[Any]:
        def primal(args: list[Any]) -> list[Any]:
            return interpret(body[0], args, self._step) if body else bind(eqn, args)

        def backward(pull_back: Any, cotangents: list[Any]) -> tuple[list[Any]]:
            (grads,) = self._call(lambda f, xs: f(xs), pull_back, cotangents)
            return ([grads.get(i) for i in range(len(eqn.invars))],)

        call = jax.custom_vjp(primal)
        call.defvjp(lambda args: self._call(lambda xs: vjp_of(eqn, xs), args), backward)
        return call(operands)

    def _call(self, fn: Callable[..., Any], *args: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        results = interpret(jaxpr, jax.tree.leaves(args), self._step)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)
