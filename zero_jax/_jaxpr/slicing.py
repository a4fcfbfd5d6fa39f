"""Follows an axis through equations, their bodies and their derivative rules, and runs slices."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from zero_jax._jaxpr.backward import differentiable, is_fragile, partly
from zero_jax._jaxpr.factors import Cut, Factor, Shape, factor_of, resized_params
from zero_jax._jaxpr.graph import Graph
from zero_jax._jaxpr.interpret import aval_of, bind, interpret, shape_of, source_of
from zero_jax._jaxpr.primitives import named, operation_of
from zero_jax._jaxpr.rewrite import inlinable_body, types_of
from zero_jax._jaxpr.subjaxprs import CUSTOM_DERIVATIVES, Construct, bodies, construct_of, retrace

_LINEAR = named("add_any broadcast_in_dim convert_element_type neg reshape squeeze transpose")


class Axis(NamedTuple):
    """An index that runs through several equations, and its factor in each."""

    length: int
    factors: dict[JaxprEqn, Factor]


class Slice(NamedTuple):
    """`size` of the entries along an axis."""

    axis: Axis
    size: int


class Slicer:
    """Finds axes and runs slices of them. It keeps the derivative rules that it has traced."""

    def __init__(self) -> None:
        self.rule = functools.cache(_trace_rule)
        self.forward_rule = functools.cache(functools.partial(_trace_rule, forward=True))

    def follow(
        self,
        eqns: Iterable[JaxprEqn],
        seeds: Iterable[tuple[Var, Cut]],
        length: int,
        stops: Callable[[Var], bool] = lambda _: False,
        proves_rules: bool = True,
    ) -> Axis:
        """Gives a factor to each equation that the cuts reach, but not through what `stops`."""
        places = collections.defaultdict(list)
        for eqn in eqns:
            for position, atom in enumerate((*eqn.invars, *eqn.outvars)):
                if isinstance(atom, Var):
                    places[atom].append((eqn, position))
        factors: dict[JaxprEqn, Factor] = {}
        waiting = collections.deque(seeds)
        seen = set(waiting)
        while waiting:
            var, cut = waiting.popleft()
            for eqn, position in places[var]:
                if eqn in factors:
                    continue
                if factor := self.factor(eqn, position, cut, length, proves_rules):
                    factors[eqn] = factor
                    reached = [x for x in cuts_in(eqn, factor) if not (x in seen or stops(x[0]))]
                    seen.update(reached)
                    waiting += reached
        return Axis(length, factors)

    def factor(
        self, eqn: JaxprEqn, position: int, cut: Cut, length: int, proves_rules: bool = True
    ) -> Factor | None:
        """As `factor_of`, and also for a call, if all that it and its derivative do has one."""
        if eqn.effects:
            return None
        if (body := inlinable_body(eqn)) is None:
            return factor_of(eqn, position, cut, length)
        atom = [*body.jaxpr.invars, *body.jaxpr.outvars][position]
        seeds = [(atom, cut)] if isinstance(atom, Var) else []
        axis = self.follow(body.eqns, seeds, length, proves_rules=proves_rules)
        cuts = _edges(body, axis, seeds)
        if cuts is None or not any(cuts[len(eqn.invars) :]) or _SUMMED in cuts:
            return None
        factor = Factor(tuple(cuts[: len(eqn.invars)]), tuple(cuts[len(eqn.invars) :]))
        # A rule may call its own function, so those within rules wait until JAX asks for them.
        if proves_rules and construct_of(eqn) in CUSTOM_DERIVATIVES:
            return factor if self._in_rule(eqn, factor, length) else None
        return factor

    def bind(self, eqn: JaxprEqn, operands: Sequence[Any], slices: Sequence[Slice]) -> list[Any]:
        """Runs an equation on slices of its operands. A reduction gives the slice's share."""
        slices = [x for x in slices if eqn in x.axis.factors]
        with source_of(eqn):
            if not slices:
                return bind(eqn, operands)
            if (body := inlinable_body(eqn)) is not None:
                with eqn.ctx.manager:
                    return self._call(eqn, body, list(operands), slices)
            result = sliced_shape(eqn, len(eqn.invars), slices)
            params = resized_params(eqn, jnp.shape(operands[0]) if operands else (), result)
            return bind(eqn.replace(params=params), operands)

    def _call(
        self, eqn: JaxprEqn, body: ClosedJaxpr, operands: list[Any], slices: Sequence[Slice]
    ) -> list[Any]:
        def primal(operands: list[Any]) -> list[Any]:
            inner = []
            for (length, factors), size in slices:
                seeds = _seeds(body, factors[eqn].cuts)
                inner.append(Slice(self.follow(body.eqns, seeds, length, proves_rules=False), size))
            return self._evaluate(body, operands, inner)

        def rule(operands: list[Any], dots: Iterable[Any]) -> list[Any]:
            inner = []
            for (length, factors), size in slices:
                if (axis := self._in_rule(eqn, factors[eqn], length)) is None:
                    raise NotImplementedError(
                        "A higher derivative of a custom derivative mixes the rows that were run "
                        "in tiles. Pass activation_memory=None to run the function as written."
                    )
                inner.append(Slice(axis, size))
            return self._evaluate(self.rule(eqn), [*operands, *dots], inner)  # type: ignore[arg-type]

        construct, n_results = construct_of(eqn), len(eqn.outvars)
        varied = differentiable(eqn) if construct in CUSTOM_DERIVATIVES else []
        if construct is Construct.CUSTOM_JVP:

            def jvp(primals: tuple[list[Any]], tangents: tuple[list[Any]]) -> tuple[Any, Any]:
                results = rule(primals[0], (tangents[0][i] for i in varied))
                dots = dict(zip(_inexact(eqn.outvars), results[n_results:], strict=True))
                zero = jax.custom_derivatives.zero_from_primal
                return results[:n_results], [
                    dots[i] if i in dots else zero(x) for i, x in enumerate(results[:n_results])
                ]

            with_jvp = jax.custom_jvp(primal)
            with_jvp.defjvp(jvp)
            return with_jvp(operands)
        if construct is Construct.CUSTOM_VJP:

            def forward(operands: list[Any]) -> tuple[list[Any], list[Any]]:
                shapes = jax.eval_shape(primal, operands)
                unread = (jnp.zeros_like(shapes[i]) for i in _inexact(eqn.outvars))
                return rule(operands, unread)[:n_results], operands

            def backward(operands: list[Any], cotangents: list[Any]) -> tuple[list[Any]]:
                given = (cotangents[i] for i in _inexact(eqn.outvars))
                grads = dict(zip(varied, rule(operands, given)[n_results:], strict=True))
                return ([grads.get(i) for i in range(len(operands))],)

            with_vjp = jax.custom_vjp(primal)
            with_vjp.defvjp(forward, backward)
            return with_vjp(operands)
        return retrace(eqn, operands, lambda _, args, __: (primal(args), None))[0]

    def _evaluate(self, jaxpr: ClosedJaxpr, args: list[Any], slices: Sequence[Slice]) -> list[Any]:
        return interpret(jaxpr, args, lambda eqn, operands: self.bind(eqn, operands, slices))

    def _in_rule(self, eqn: JaxprEqn, factor: Factor, length: int) -> Axis | None:
        """The axis within a derivative rule, if derivatives are cut as their values are."""
        if (rule := self.rule(eqn)) is None:
            return None
        of_operands = [factor.operands[i] for i in differentiable(eqn)]
        of_results = [factor.results[i] for i in _inexact(eqn.outvars)]
        if construct_of(eqn) is Construct.CUSTOM_JVP:
            expected = [*factor.operands, *of_operands, *factor.results, *of_results]
        else:  # JAX adds up what the slices give for the gradient of a whole operand.
            are_zero = map(Graph(rule.eqns).is_zero, rule.jaxpr.outvars[len(eqn.outvars) :])
            pairs = zip(of_operands, are_zero, strict=True)
            gradients = [cut or (None if is_zero else _SUMMED) for cut, is_zero in pairs]
            expected = [*factor.operands, *of_results, *factor.results, *gradients]
        seeds = _seeds(rule, expected)
        axis = self.follow(rule.eqns, seeds, length, proves_rules=False)
        return axis if _edges(rule, axis, seeds) == expected else None


def has_backward_rule(eqn: JaxprEqn) -> bool:
    """Whether a `custom_vjp` is in it, which may give a gradient for a cotangent of zero."""
    inner = (x for body in bodies(eqn) for x in body.jaxpr.eqns)
    return construct_of(eqn) is Construct.CUSTOM_VJP or any(map(has_backward_rule, inner))


def cuts_in(eqn: JaxprEqn, factor: Factor) -> list[tuple[Var, Cut]]:
    pairs = zip((*eqn.invars, *eqn.outvars), factor.cuts, strict=True)
    return [(atom, cut) for atom, cut in pairs if cut and isinstance(atom, Var)]


def sliced_shape(eqn: JaxprEqn, position: int, slices: Sequence[Slice]) -> Shape:
    """The shape of one of `[*eqn.invars, *eqn.outvars]` in a slice."""
    shape = shape_of([*eqn.invars, *eqn.outvars][position])
    for axis, size in slices:
        factor = axis.factors.get(eqn)
        if factor and (cut := factor.cuts[position]):
            shape = cut.resized(shape, size)
    return shape


# In place of a cut, for a value of which each slice computes one term.
_SUMMED = Cut(-1)


def _seeds(jaxpr: ClosedJaxpr, cuts: Sequence[Cut | None]) -> list[tuple[Var, Cut]]:
    pairs = zip((*jaxpr.jaxpr.invars, *jaxpr.jaxpr.outvars), cuts, strict=True)
    return [(atom, cut) for atom, cut in pairs if cut and cut != _SUMMED and isinstance(atom, Var)]


def _edges(
    closed: ClosedJaxpr, axis: Axis, seeds: Sequence[tuple[Var, Cut]]
) -> list[Cut | None] | None:
    """The cuts of a jaxpr's inputs and outputs, or None unless each use agrees with its value."""
    jaxpr = closed.jaxpr
    cuts: dict[Any, Cut | None] = dict.fromkeys(jaxpr.constvars)
    cuts.update((var, cut) for var, cut in seeds if var in jaxpr.invars)
    for eqn in jaxpr.eqns:
        factor = axis.factors.get(eqn)
        needed = factor.operands if factor else (None,) * len(eqn.invars)
        found = [
            cuts.setdefault(atom, cut) if isinstance(atom, Var) else None
            for atom, cut in zip(eqn.invars, needed, strict=True)
        ]
        if not factor and set(found) == {_SUMMED} and operation_of(eqn) in _LINEAR:
            results: Sequence[Cut | None] = [_SUMMED]
        elif found != list(needed):
            return None
        elif factor and factor.reduces:
            if eqn.primitive not in (lax.reduce_sum_p, lax.dot_general_p):
                return None
            results = [_SUMMED]
        else:
            results = factor.results if factor else [None] * len(eqn.outvars)
        cuts.update(zip(eqn.outvars, results, strict=True))
    return [cuts.get(x) if isinstance(x, Var) else None for x in (*jaxpr.invars, *jaxpr.outvars)]


def _inexact(atoms: Sequence[Any]) -> list[int]:
    return [i for i, x in enumerate(atoms) if jnp.issubdtype(aval_of(x).dtype, jnp.inexact)]


def _trace_rule(eqn: JaxprEqn, forward: bool = False) -> ClosedJaxpr | None:
    """From the operands and tangents or cotangents, to the results and tangents or gradients.

    With `forward`, it goes from the operands to the results and what the backward pass reads.
    """
    if is_fragile(eqn):
        return None
    types, varied, inexact = types_of(eqn.invars), differentiable(eqn), _inexact(eqn.outvars)

    def call(operands: list[Any], some: list[Any]) -> tuple[list[Any], list[Any]]:
        results = partly(eqn, operands)[0](dict(zip(varied, some, strict=True)))
        return [results[i] for i in inexact], results

    def jvp(operands: list[Any], tangents: list[Any]) -> Any:
        fn, primals = functools.partial(call, operands), [operands[i] for i in varied]
        _, dots, results = jax.jvp(fn, (primals,), (tangents,), has_aux=True)
        return results, dots

    def vjp(operands: list[Any], cotangents: list[Any] | None = None) -> Any:
        fn, primals = functools.partial(call, operands), [operands[i] for i in varied]
        _, pull_back, results = jax.vjp(fn, primals, has_aux=True)
        return results, pull_back if cotangents is None else pull_back(cotangents)

    is_jvp = construct_of(eqn) is Construct.CUSTOM_JVP
    dots = [types[i] for i in varied] if is_jvp else [eqn.outvars[i].aval for i in inexact]
    try:
        with eqn.ctx.manager:
            if forward:
                return jax.make_jaxpr(vjp)(types)
            return jax.make_jaxpr(jvp if is_jvp else vjp)(types, dots)
    except Exception:  # The rule may never be needed. If it is, the call as written raises this.
        return None
