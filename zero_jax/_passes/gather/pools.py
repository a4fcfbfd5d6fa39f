"""Keeps max pooling off sharded dimensions, along which XLA sends gradients to the wrong entries.

Which dimensions the compiler will shard is not known here, so every pool is told to keep those of
its window whole. That changes nothing where they would have been.

XLA fails on a dilating `pad` from a whole dimension to a sharded one, as the derivative of a
strided slice before a pool would be. So beside pools, those keep their dimensions whole too.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.interpreters import ad

from zero_jax._core.mesh import Axes
from zero_jax._jaxpr import compat
from zero_jax._jaxpr.backward import backward_pass, is_fragile, partly, vjp_of
from zero_jax._jaxpr.interpret import bind, interpret, reinterpret, source_of
from zero_jax._jaxpr.primitives import named, operation_of
from zero_jax._jaxpr.subjaxprs import (
    CUSTOM_DERIVATIVES,
    Construct,
    bodies,
    construct_of,
    containing,
    equations_in,
    rebuild,
)

POOLS = named("reduce_window_max reduce_window_min select_and_gather_add select_and_scatter_add")


def with_pools_guarded(program: ClosedJaxpr, axes: Axes) -> ClosedJaxpr:
    """Guards the pools of an Auto-mode program, in its derivative as well."""
    return _Guard(program, axes).rewrite(program) if axes.mesh.size > 1 else program


class _Guard:
    def __init__(self, program: ClosedJaxpr, axes: Axes):
        self._axes = axes
        self._pools = functools.cache(_pools_of)
        self._has_pools = self._pools_rows = False
        self._note_pools(program)
        self._needs_guard = containing(
            lambda eqn: is_fragile(eqn) or self._pools(eqn) or any(self._strides(eqn))
        )

    def rewrite(self, jaxpr: ClosedJaxpr) -> ClosedJaxpr:
        if not self._needs_guard(jaxpr.jaxpr):
            return jaxpr
        return jax.make_jaxpr(lambda *args: interpret(jaxpr, args, self._step))(*jaxpr.in_avals)

    def _note_pools(self, jaxpr: ClosedJaxpr) -> None:
        for eqn in equations_in(jaxpr.jaxpr):
            self._has_pools |= bool(self._pools(eqn))
            self._pools_rows |= any(_windows(pool)[:1] == [True] for pool in self._pools(eqn))

    def _strides(self, eqn: JaxprEqn) -> list[bool]:
        """The dimensions that an equation strides or dilates, and that a pool may keep whole."""
        if eqn.primitive is lax.slice_p:
            steps = eqn.params["strides"] or ()
        elif eqn.primitive is lax.pad_p:
            steps = [interior + 1 for *_, interior in eqn.params["padding_config"]]
        else:
            return []
        return [
            self._has_pools and step > 1 and (dim > 0 or self._pools_rows)
            for dim, step in enumerate(steps)
        ]

    def _step(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        construct, inner = construct_of(eqn), [body.jaxpr for body in bodies(eqn)]
        is_inside = any(self._needs_guard(body.jaxpr) for body in inner)
        with source_of(eqn):
            if operation_of(eqn) in POOLS:
                # A residual that left a branch or a loop would lose its constraint.
                pool = functools.partial(self._kept_whole, eqn, dims=_windows(eqn))
                return jax.checkpoint(pool, prevent_cse=False)(operands)
            if any(strides := self._strides(eqn)):
                return self._kept_whole(eqn, operands, strides)
            if is_fragile(eqn):
                return self._custom_with_zeros(eqn, inner, operands)
            if construct in CUSTOM_DERIVATIVES and (is_inside or self._pools(eqn)):
                return self._custom(eqn, inner, operands)
            if not is_inside or construct is Construct.SHARD_MAP:
                return bind(eqn, operands)
            if compat.hijax_operation(eqn) is None:
                return bind(rebuild(eqn, list(map(self.rewrite, inner))), operands)
        return reinterpret(eqn, operands, self._step)

    def _kept_whole(self, eqn: JaxprEqn, operands: list[Any], dims: list[bool]) -> list[Any]:
        spec = jax.P(*(None if is_whole else jax.P.UNCONSTRAINED for is_whole in dims))

        def constrained(arrays: list[Any]) -> list[Any]:
            return [self._axes.constrain(x, spec) if jnp.ndim(x) else x for x in arrays]

        return constrained(bind(eqn, constrained(operands)))

    def _primal(self, eqn: JaxprEqn, body: list[ClosedJaxpr]) -> jax.custom_vjp:
        return jax.custom_vjp(
            lambda args: interpret(body[0], args, self._step) if body else bind(eqn, args)
        )

    def _custom(self, eqn: JaxprEqn, body: list[ClosedJaxpr], operands: list[Any]) -> list[Any]:
        def backward(pull_back: Any, cotangents: list[Any]) -> tuple[list[Any]]:
            (grads,) = self._call(lambda f, xs: f(xs), pull_back, cotangents)
            return ([grads.get(i) for i in range(len(eqn.invars))],)

        call = self._primal(eqn, body)
        call.defvjp(lambda args: self._call(lambda xs: vjp_of(eqn, xs), args), backward)
        return call(operands)

    def _custom_with_zeros(
        self, eqn: JaxprEqn, body: list[ClosedJaxpr], operands: list[Any]
    ) -> list[Any]:
        """Reads the rule only once JAX says what is perturbed, and passes its zeros on."""

        def forward(args: list[Any]) -> tuple[list[Any], Any]:
            varied = [i for i, x in enumerate(args) if x.perturbed]
            values = [x.value for x in args]
            return self._call(lambda xs: jax.vjp(*partly(eqn, xs, varied)), values)

        def backward(pull_back: Any, cotangents: list[Any]) -> tuple[list[Any]]:
            given = {i: x for i, x in enumerate(cotangents) if not isinstance(x, SymbolicZero)}

            def transposed(pull_back: Any, given: dict[int, Any]) -> Any:
                return pull_back(
                    [given[i] if i in given else ad.Zero(x.aval) for i, x in enumerate(cotangents)]
                )

            (grads,) = self._call(transposed, pull_back, given)
            return ([grads.get(i) for i in range(len(eqn.invars))],)

        call = self._primal(eqn, body)
        call.defvjp(forward, backward, symbolic_zeros=True)
        return call(operands)

    def _call(self, fn: Callable[..., Any], *args: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        self._note_pools(jaxpr)
        results = interpret(jaxpr, jax.tree.leaves(args), self._step)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _pools_of(eqn: JaxprEqn) -> list[JaxprEqn]:
    """The equation if it is a pool, or else the pools in its rule."""
    rule = None
    if construct_of(eqn) in CUSTOM_DERIVATIVES and not is_fragile(eqn):
        rule = backward_pass(eqn)
    return [x for x in (equations_in(rule.jaxpr) if rule else [eqn]) if operation_of(x) in POOLS]


def _windows(pool: JaxprEqn) -> list[bool]:
    windows = (pool.params[x] for x in ("window_dimensions", "window_strides", "padding"))
    return [dim != (1, 1, (0, 0)) for dim in zip(*windows, strict=True)]
