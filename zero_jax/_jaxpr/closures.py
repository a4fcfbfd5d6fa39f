"""Makes operands of the traced values that the rules of custom derivatives close over.

JAX traces such a rule only when it differentiates the call. Here that is after the trace has ended,
when its values are gone, so the rules are traced beforehand and take those values as arguments.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, set_current_trace, take_current_trace

from zero_jax._jaxpr import compat
from zero_jax._jaxpr.backward import differentiable, is_fragile, partly
from zero_jax._jaxpr.interpret import bind, evaluate, interpret, reinterpret, source_of
from zero_jax._jaxpr.rewrite import types_of, variables
from zero_jax._jaxpr.subjaxprs import CUSTOM_DERIVATIVES, Construct, bodies, construct_of

# Within a `jit` or a `cond`, JAX itself cannot differentiate a rule with such a closure.
_TRANSPARENT = frozenset({Construct.REMAT, Construct.SCAN})


class _Replacement(NamedTuple):
    """A jaxpr that takes some of the function's outputs, and then an equation's operands."""

    jaxpr: ClosedJaxpr
    closure: slice


def make_jaxpr(fn: Callable[..., list[Any]], types: Sequence[Any]) -> ClosedJaxpr:
    """As `jax.make_jaxpr(fn)(*types)`, but the result can be differentiated if `fn` can."""
    converter = _Converter(_TRANSPARENT)
    traced = _make_jaxpr(fn, types, converter)
    if not converter.was_refused:
        return traced

    def isolated(*args: Any) -> list[Any]:
        with take_current_trace() as trace, set_current_trace(_Isolating(trace)):
            return fn(*args)

    return _make_jaxpr(isolated, types, _Converter(_TRANSPARENT | {Construct.CALL}))


class _Isolating(jax.core.Trace):
    """Puts each `custom_vjp` in a `jit` of its own, and passes all else on.

    JAX refuses a forward rule that closes over values of the very trace that holds its call.
    """

    def __init__(self, parent: Any):
        super().__init__()
        self.parent_trace, self.requires_low = parent, False

    def __getattribute__(self, name: str) -> Any:
        is_passed_on = name.startswith(("process_", "stage_")) and name != "process_custom_vjp_call"
        return getattr(self.parent_trace, name) if is_passed_on else super().__getattribute__(name)

    def process_custom_vjp_call(self, primitive: Any, *args: Any, **params: Any) -> Any:
        *rules, operands = args
        with set_current_trace(self.parent_trace):
            return jax.jit(lambda xs: primitive.bind(*xs, subfuns=tuple(rules), **params))(operands)


def _make_jaxpr(
    fn: Callable[..., list[Any]], types: Sequence[Any], converter: "_Converter"
) -> ClosedJaxpr:
    replacements: dict[Var, _Replacement] = {}  # Under each result of the equation.

    def with_closures(*args: Any) -> list[Any]:
        outputs = list(fn(*args))
        for eqn in filter(converter.has_closure, compat.equations_so_far()):
            with eqn.ctx.manager:
                call = jax.make_jaxpr(functools.partial(converter.step, eqn))(types_of(eqn.invars))
            closure = slice(len(outputs), len(outputs) + len(call.consts))
            replacement = _Replacement(compat.consts_as_inputs(call), closure)
            replacements.update(dict.fromkeys(eqn.outvars, replacement))
            outputs += call.consts
        return outputs

    traced = jax.make_jaxpr(with_closures)(*types)
    if not replacements:
        return traced
    return jax.make_jaxpr(functools.partial(_run_replaced, traced, replacements))(list(types))


def _run_replaced(
    traced: ClosedJaxpr, replacements: dict[Var, _Replacement], args: list[Any]
) -> list[Any]:
    jaxpr = traced.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *args], strict=True))

    def step(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        found = next((replacements[var] for var in eqn.outvars if var in replacements), None)
        closure = jaxpr.outvars[found.closure] if found else []
        with source_of(eqn):
            if found and all(var in known for var in variables(closure)):
                values = [known[x] if isinstance(x, Var) else x.val for x in closure]
                results = evaluate(found.jaxpr, values + operands)
            else:
                results = bind(eqn, operands)
        known.update(zip(eqn.outvars, results, strict=True))
        return results

    return interpret(traced, args, step)[: min(x.closure.start for x in replacements.values())]


class _Converter:
    """Finds and converts the rules that close over traced values, while those are alive."""

    def __init__(self, transparent: frozenset[Construct]):
        self.was_refused, self._transparent = False, transparent
        self._rules: dict[JaxprEqn, _Rules | None] = {}

    def has_closure(self, eqn: JaxprEqn) -> bool:
        if construct_of(eqn) in self._transparent:
            return any(map(self.has_closure, bodies(eqn)[0].jaxpr.jaxpr.eqns))
        if _may_have_closure(eqn) and eqn not in self._rules:
            self._rules[eqn] = self._rules_with_closure(eqn)
        return self._rules.get(eqn) is not None

    def step(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        if not self.has_closure(eqn):
            return bind(eqn, operands)
        rules = self._rules.get(eqn)
        return rules.call(operands) if rules else reinterpret(eqn, operands, self.step)

    def _rules_with_closure(self, eqn: JaxprEqn) -> "_Rules | None":
        kind = _JvpRules if construct_of(eqn) is Construct.CUSTOM_JVP else _VjpRules
        try:
            with eqn.ctx.manager:
                rules = kind(eqn)
        except Exception as error:  # The rule may never be needed. If it is, it raises this again.
            self.was_refused |= isinstance(error, jax.errors.UnexpectedTracerError)
            return None
        return rules if any(isinstance(x, jax.core.Tracer) for x in rules.closure) else None


def _may_have_closure(eqn: JaxprEqn) -> bool:
    if is_fragile(eqn) and compat.has_been_differentiated(eqn):
        return False  # It comes from an earlier trace, and so has nothing of this one.
    return construct_of(eqn) in CUSTOM_DERIVATIVES or compat.is_batched_custom_vjp(eqn)


class _Rules(abc.ABC):
    """The traced rules of one call, as functions of what they close over."""

    def __init__(self, eqn: JaxprEqn):
        self.closure: list[Any] = []
        self._eqn, self._types = eqn, types_of(eqn.invars)
        self._varied = differentiable(eqn)

    def _traced(self, fn: Callable[..., Any], *types: Any) -> tuple[Callable[..., Any], Any]:
        """Returns `fn` with the closure as its first argument, and the types of its results."""
        traced, results = jax.make_jaxpr(fn, return_shape=True)(*types)
        own = slice(len(self.closure), len(self.closure) + len(traced.consts))
        self.closure += traced.consts
        lifted, structure = compat.consts_as_inputs(traced), jax.tree.structure(results)

        def run(closure: list[Any], *args: Any) -> Any:
            return jax.tree.unflatten(
                structure, evaluate(lifted, closure[own] + jax.tree.leaves(args))
            )

        return run, jax.tree.unflatten(structure, traced.out_avals)

    def _primal(self) -> Callable[[list[Any], list[Any]], list[Any]]:
        eqn, found = self._eqn, bodies(self._eqn)
        return lambda _, operands: (
            evaluate(found[0].jaxpr, operands) if found else bind(eqn, operands)
        )

    @abc.abstractmethod
    def call(self, operands: list[Any]) -> list[Any]:
        """Makes the call anew, with the closure among its operands."""


class _JvpRules(_Rules):
    def __init__(self, eqn: JaxprEqn):
        super().__init__(eqn)

        def jvp(operands: list[Any], tangents: dict[int, Any]) -> Any:
            call, varied = partly(self._eqn, operands)
            return jax.jvp(call, (varied,), (tangents,))

        self._jvp, _ = self._traced(jvp, self._types, {i: self._types[i] for i in self._varied})

    def call(self, operands: list[Any]) -> list[Any]:
        jvp, varied = self._jvp, self._varied
        fn = jax.custom_jvp(self._primal())
        fn.defjvp(lambda primals, dots: jvp(*primals, {i: dots[1][i] for i in varied}))
        return fn(jax.lax.stop_gradient(self.closure), operands)


class _VjpRules(_Rules):
    def __init__(self, eqn: JaxprEqn):
        super().__init__(eqn)
        self._forward, (outputs, pull_back) = self._traced(
            lambda operands: jax.vjp(*partly(self._eqn, operands)), self._types
        )
        cotangents = [aval.to_tangent_aval() for aval in outputs]
        self._backward, _ = self._traced(lambda pull, cts: pull(cts)[0], pull_back, cotangents)

    def call(self, operands: list[Any]) -> list[Any]:
        run_forward, run_backward, count = self._forward, self._backward, len(operands)

        def forward(closure: list[Any], operands: list[Any]) -> Any:
            outputs, pull_back = run_forward(closure, operands)
            return outputs, (closure, jax.tree.leaves(pull_back))

        def backward(residuals: Any, cotangents: list[Any]) -> Any:
            grads = run_backward(*residuals, cotangents)
            return None, [grads.get(i) for i in range(count)]

        fn = jax.custom_vjp(self._primal())
        fn.defvjp(forward, backward)
        return fn(self.closure, operands)
