"""Reads the rules of custom derivatives, which may do what their function does not show."""

import collections
from collections.abc import Callable, Container
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from zero_jax._core.trees import is_inexact
from zero_jax._grad.tracing import Traced
from zero_jax._jaxpr.analysis import Analysis, Sources
from zero_jax._jaxpr.backward import backward_pass, partly
from zero_jax._jaxpr.interpret import bind, has_derivative, interpret, reinterpret, shape_of
from zero_jax._jaxpr.primitives import named, operation_of
from zero_jax._jaxpr.subjaxprs import Construct, bodies, constants_in, construct_of, containing

_ROWS, _STATISTIC, _VARIES = "rows", "statistic", "varies"


def rules_differ(rule: ClosedJaxpr | None, other: ClosedJaxpr | None) -> bool:
    """Whether the backward passes of two traces of one call have different factors in them."""

    def factors(rule: ClosedJaxpr | None) -> set[float]:
        values = map(np.asarray, _concrete(rule))
        return {
            float(x) for x in values if x.ndim == 0 and is_inexact(x) and x.imag == 0 and x == x
        }

    return factors(rule) != factors(other)


def _concrete(jaxpr: ClosedJaxpr | None) -> list[Any]:
    return [x for x in constants_in(jaxpr) if not isinstance(x, jax.Array)] if jaxpr else []


def with_added_gradients_shared(
    traced: Traced, divided: Container[int], statistics: Container[int], count: int
) -> Traced:
    """Gives each micro-batch its share of what a `custom_vjp` adds to a gradient by itself.

    A rule may attach an auxiliary loss, or decay a weight, whatever cotangent it is given. Then the
    loss's own share does not scale it.
    """
    jaxpr, readers = traced.program.jaxpr, _Operands()
    labels: list[frozenset[Any]] = [frozenset()] * len(traced.consts) + [
        frozenset({_ROWS} if i in divided else {_STATISTIC} if i in statistics else ())
        | ({_VARIES} if i < len(traced.call.weights.leaves) else set())
        for i in range(len(traced.call.leaves))
    ]
    readers.run(jaxpr, labels)
    added = {
        eqn: found
        for eqn, operands in readers.rowless.items()
        if operands and (found := added_to(backward_pass(eqn, readers.varied[eqn]), operands))
    }
    if not added:
        return traced
    holds = containing(added.__contains__)

    def step(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        if eqn in added:
            return _with_share(eqn, readers.varied[eqn], added[eqn], 1 / count)(operands)
        is_inside = any(holds(body.jaxpr.jaxpr) for body in bodies(eqn))
        return reinterpret(eqn, operands, step) if is_inside else bind(eqn, operands)

    return traced.retraced(lambda *args: interpret(jaxpr, args, step))


def added_to(backward: ClosedJaxpr | None, operands: set[int]) -> set[int]:
    """Those of the operands whose cotangent is not zero when the results' cotangents are."""
    if backward is None:
        return set()
    count = len(backward.out_avals)
    are_zero = _Zeros().run(backward, [i >= count for i in range(len(backward.in_avals))])
    return {i for i in operands if not (are_zero[i] or _is_zero(backward.jaxpr.outvars[i]))}


def _with_share(
    eqn: JaxprEqn, varied: list[int], operands: set[int], share: float
) -> Callable[..., list[Any]]:
    def backward(pull_back: Any, cotangents: list[Any]) -> tuple[list[Any]]:
        (grads,) = pull_back(cotangents)
        (added,) = pull_back([jnp.zeros_like(x) if is_inexact(x) else x for x in cotangents])
        grads |= {i: grads[i] - (1 - share) * added[i] for i in operands}
        return ([grads.get(i) for i in range(len(eqn.invars))],)

    call = jax.custom_vjp(lambda args: bind(eqn, args))
    call.defvjp(lambda args: jax.vjp(*partly(eqn, args, varied)), backward)
    return call


class _Operands(Sources):
    """Finds the operands of each `custom_vjp` that are scalars or made of weights alone."""

    def __init__(self) -> None:
        self.rowless: dict[JaxprEqn, set[int]] = collections.defaultdict(set)
        self.varied: dict[JaxprEqn, list[int]] = {}

    def enters(self, eqn: JaxprEqn, facts: list[frozenset[Any]]) -> bool:
        return construct_of(eqn) is not Construct.CUSTOM_VJP

    def transfer(self, eqn: JaxprEqn, facts: list[frozenset[Any]]) -> list[frozenset[Any]]:
        if construct_of(eqn) is Construct.CUSTOM_VJP:
            self.rowless[eqn] = {
                i
                for i, (labels, atom) in enumerate(zip(facts, eqn.invars, strict=True))
                if labels == {_VARIES} or ({_VARIES, _ROWS} <= labels and not shape_of(atom))
            }
            self.varied[eqn] = [i for i, labels in enumerate(facts) if _VARIES in labels]
        results = super().transfer(eqn, facts)
        return [x if has_derivative(eqn, i) else x - {_VARIES} for i, x in enumerate(results)]


class _Zeros(Analysis[bool]):
    """Tells which values are zero. What is made of a zero is taken to be, but for a sum."""

    def constant(self) -> bool:
        return False

    def join(self, a: bool, b: bool) -> bool:
        return a and b

    def step(self, eqn: JaxprEqn, facts: list[bool]) -> list[bool]:
        return super().step(
            eqn, [x or _is_zero(atom) for x, atom in zip(facts, eqn.invars, strict=True)]
        )

    def transfer(self, eqn: JaxprEqn, facts: list[bool]) -> list[bool]:
        is_sum = operation_of(eqn) in named("add add_any sub")
        return [all(facts) if is_sum else any(facts)] * len(eqn.outvars)


def _is_zero(atom: Any) -> bool:
    return isinstance(atom, Literal) and not np.any(atom.val)
