"""Finds which values of a program come from a backward pass, and which may have the loss scale.

Users may pass the scale through the host, or write a fixed one as a number. But a loss has
weights and temperatures too, so a factor whose value can be seen passes only if it is the scale's.
"""

import functools
import graphlib
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Primitive, Var

from zero_jax._core.trees import Path, PyTree, flatten
from zero_jax._jaxpr import compat
from zero_jax._jaxpr.analysis import Analysis
from zero_jax._jaxpr.composite import Composite
from zero_jax._jaxpr.interpret import aval_of, shape_of
from zero_jax._jaxpr.primitives import HINTS, MATMULS, Operation, named, operation_of
from zero_jax._jaxpr.rewrite import is_barrier, variables
from zero_jax._jaxpr.subjaxprs import bodies
from zero_jax._optim.origins import is_transposed
from zero_jax._optim.scale_values import MARK, value_of

GRADIENTS = "zero_gradients"  # The identity that marks what an update is given.
_COPIES = HINTS | named("broadcast_in_dim convert_element_type reshape squeeze stage")
_SUMS = named("add add_any concatenate dynamic_update_slice scatter-add sub")
_ENTRIES = named("dynamic_slice gather slice split unstack")
_NONLINEAR = named("cos erf exp log log1p logistic rsqrt sin tanh")
_STATE, _ENTRY, NUMBER = "the scale in the optimizer's state", "a device's own scalar", "a literal"

Call = tuple[ClosedJaxpr, list[Any]]  # A program, and its arguments.


class Fact(NamedTuple):
    """What is known about a value.

    Attributes:
      cotangent: Whether it comes from the backward pass of a loss.
      factors: What it is a multiple of that may be the scale: inputs, or the labels above.
      equals: The one of those that it is a copy of.
      inverts: The one that it is a number over.
      of_model: Whether it is made of params, a matmul or an array's entry, and so is no scale.
      is_one: Whether a backward pass may start with it: it is 1, or ones over a count.
    """

    cotangent: bool = False
    factors: frozenset[Hashable] = frozenset()
    equals: Hashable = None
    inverts: Hashable = None
    of_model: bool = False
    is_one: bool = False

    @classmethod
    def of(cls, factor: Hashable) -> "Fact":
        return cls(factors=frozenset([factor]), equals=factor)

    @property
    def scaled(self) -> bool:
        return bool(self.factors)

    def over(self, factor: Hashable) -> "Fact":
        return Fact(self.cotangent, frozenset() if factor == _STATE else self.factors - {factor})


class Scaling(Analysis[Fact]):
    """Finds the scale where it was read from a state, and in the factors that pass for it.

    Args:
      number_passes: Judges a constant.
      may_be_scale: Judges a scalar argument, which is None if it cannot be seen.
    """

    def __init__(
        self,
        number_passes: Callable[[float], bool],
        may_be_scale: Callable[[Any], bool] = lambda _: True,
    ):
        self._number_passes, self._may_be_scale = functools.cache(number_passes), may_be_scale
        self._visit: Callable[[Any, list[Fact]], None] = lambda *_: None

    def of_operands(self, call: Call, is_chosen: Callable[[Any], bool]) -> list[Fact]:
        """The facts about the operands of the chosen equations, however deep they lie."""
        found: dict[int, list[Fact]] = {}
        # Within a loop, the last visit has the facts that have settled.
        self._visit = lambda eqn, x: found.update({id(eqn): x} if is_chosen(eqn) else {})
        self.of_results(call)
        return [fact for facts in found.values() for fact in facts]

    def of_results(self, call: Call) -> list[Fact]:
        program, arguments = call
        inputs = program.jaxpr.invars[len(program.jaxpr.invars) - len(arguments) :]
        return self.run(program, list(map(self._input, inputs, arguments)))

    def of_tracers(self, grads: PyTree, params: PyTree, scale: Any = None) -> dict[Path, Fact]:
        """The fact about each gradient that is being traced, from what its trace has so far."""
        facts = dict.fromkeys(_variables(params), Fact(of_model=True))
        facts |= dict.fromkeys(_variables(scale), Fact.of(_STATE))

        def read(atom: Var | Literal) -> Fact:
            return Fact() if isinstance(atom, Literal) else facts.get(atom) or self._input(atom)

        for eqn in _behind(jax.tree.leaves(grads))[0]:
            found = self.step(eqn, list(map(read, eqn.invars)))
            for var, fact in zip(eqn.outvars, found, strict=True):
                facts.setdefault(var, fact)
        return {x.path: read(var) for x in flatten(grads)[0] for var in _variables(x.value)}

    def _input(self, var: Var, argument: Any = None) -> Fact:
        """An array of one element is no scale, but rather a model's only bias."""
        is_scalar = _is_numeric(var) and not shape_of(var)
        return Fact.of(var) if is_scalar and self._may_be_scale(argument) else Fact()

    def _closed_over(self, constant: Any) -> Fact:
        value = value_of(constant) or 0
        return Fact.of(NUMBER) if value > 1 and self._number_passes(value) else Fact()

    def run(self, jaxpr: ClosedJaxpr, facts: Sequence[Fact]) -> list[Fact]:
        constants = map(self._closed_over, jaxpr.consts)
        return super().run(compat.consts_as_inputs(jaxpr), [*constants, *facts])

    def constant(self) -> Fact:
        return Fact()

    def join(self, a: Fact, b: Fact) -> Fact:
        return _sum([a, b])._replace(of_model=a.of_model or b.of_model)

    def step(self, eqn: Any, facts: list[Fact]) -> list[Fact]:
        self._visit(eqn, facts)
        if isinstance(eqn.primitive, Composite):
            return self.run(eqn.params["jaxpr"], facts)
        if is_barrier(eqn) or eqn.primitive.name == GRADIENTS:
            return facts
        op, is_call = operation_of(eqn), bool(bodies(eqn))
        if op in HINTS and eqn.params.get("name") == MARK:
            return [Fact.of(_STATE)]
        if is_transposed(eqn):  # `jax.vjp` of a loss for each row starts from an array of ones.
            pairs = zip(facts, eqn.invars, strict=True)
            facts = [Fact(True) if x.is_one and _is_rows(atom) else x for x, atom in pairs]
        if not is_call and op not in _COPIES | named("div mul neg"):
            return self.transfer(eqn, facts)
        on_scalars, numbers = all(map(_is_scalar, eqn.invars)), list(map(_number, eqn.invars))
        for i, (atom, number) in enumerate(zip(eqn.invars, numbers, strict=True)):
            factor = 1 / number if number and (op, i) == (lax.div_p, 1) else number
            if factor > 1 and self._number_passes(factor):
                facts[i] = Fact(factors=frozenset([NUMBER]))
            elif number == 1:
                facts[i] = Fact(is_one=True)
            # Only the backward pass of a loss starts from a scalar.
            is_seed = (on_scalars and i == 0) or (is_call and facts[i].is_one and _is_scalar(atom))
            if is_seed and is_transposed(eqn) and (number or isinstance(atom, Var)):
                facts[i] = Fact(True, facts[i].factors)
        return super().step(eqn, facts)

    def transfer(self, eqn: JaxprEqn, facts: list[Fact]) -> list[Fact]:
        op = operation_of(eqn)
        fact = Fact(any(x.cotangent for x in facts), _factors(facts))
        of_model = op in MATMULS or any(x.of_model for x in facts)
        is_free = not (fact.cotangent or of_model)
        if (
            op is lax.squeeze_p
            and _is_entry(eqn.outvars[0])
            and is_free
            and self._may_be_scale(None)
        ):
            fact = Fact(factors=frozenset([_ENTRY]))  # As each device's scale is, under `pmap`.
        elif op in _COPIES or all(x.is_one for x in facts or [fact]):
            fact = facts[0]
        elif op is lax.div_p and facts[0].is_one and shape_of(eqn.invars[0]) and not fact.scaled:
            fact = Fact(is_one=_number(eqn.invars[1]) > 1)
        elif not (fact.cotangent or _keeps_factors(op, facts) or _is_scalar(eqn.outvars[0])):
            fact = Fact()
        elif op in _SUMS:
            fact = _sum(facts)
        elif op is lax.mul_p and (inverted := facts[0].inverts or facts[1].inverts):
            fact = fact.over(inverted)
        elif op is lax.div_p and facts[1].inverts:
            fact = Fact(fact.cotangent, fact.factors | {facts[1].inverts})
        elif op is lax.div_p and not facts[1].cotangent and _number(eqn.invars[1]) <= 0:
            inverts = facts[1].equals if is_free and _is_scalar(eqn.outvars[0]) else None
            fact = facts[0].over(facts[1].equals)._replace(inverts=inverts)
        elif op in _ENTRIES:
            fact = Fact(facts[0].cotangent, facts[0].factors)
            of_model |= _is_entry(eqn.outvars[0]) and not fact.scaled  # As a task's weight is.
        fact = fact._replace(of_model=of_model)
        # Indices may be made of ones too, and are no term of the sum that they scatter into.
        return [
            fact._replace(cotangent=fact.cotangent and _is_inexact(var))
            if _is_numeric(var)
            else Fact()
            for var in eqn.outvars
        ]


def sources(arrays: list[Any]) -> list[Any]:
    """What the open trace has made `arrays` of: its inputs and constants, but for literals."""
    return [x for x in _behind(arrays)[1] if not isinstance(getattr(x, "val", None), Literal)]


def are_from_backward_pass(arrays: list[Any]) -> bool:
    return any(map(is_transposed, _behind(arrays)[0]))


def _sum(terms: list[Fact]) -> Fact:
    """A sum of cotangents is scaled only if each of them is."""
    if cotangents := [fact for fact in terms if fact.cotangent]:
        return Fact(True, _factors(cotangents if all(x.scaled for x in cotangents) else []))
    return Fact(factors=_factors(terms))


def _keeps_factors(op: Operation, facts: list[Fact]) -> bool:
    """Activations are no multiple of a bias that was added to them, or of a temperature."""
    if op in named("add sub"):
        return all(x.scaled for x in facts if x.of_model)
    return op not in _NONLINEAR


def _factors(facts: list[Fact]) -> frozenset[Hashable]:
    return frozenset().union(*(x.factors for x in facts))


class _Equation(NamedTuple):
    """What is read here of a `JaxprEqn`, for one of a trace that has no jaxpr yet."""

    primitive: Primitive
    params: dict[str, Any]
    source_info: Any
    invars: list[Var | Literal]
    outvars: list[Var]


def _behind(values: Iterable[Any]) -> tuple[list[_Equation], list[Any]]:
    """The equations that lead to `values`, in order, and the values that those start from.

    Only tracers of `jit` and its kin tell any.
    """
    producers: dict[Var, _Equation] = {}
    waiting, sources = list(values), {}
    while waiting:
        parent: Any = getattr(value := waiting.pop(), "parent", None)
        if (operands := getattr(parent, "in_tracers", None)) is None:
            sources[id(value)] = value
        elif parent.outvars[0] not in producers:
            atoms = [x.val for x in operands]
            eqn = _Equation(
                parent.primitive, parent.params, parent.source_info, atoms, parent.outvars
            )
            producers.update(dict.fromkeys(eqn.outvars, eqn))
            waiting += operands
    needs = {
        eqn.outvars[0]: [producers[x].outvars[0] for x in variables(eqn.invars) if x in producers]
        for var, eqn in producers.items()
        if var is eqn.outvars[0]
    }
    order = graphlib.TopologicalSorter(needs).static_order()
    return [producers[var] for var in order], list(sources.values())


def _variables(tree: PyTree) -> list[Var]:
    return variables(x.val for x in jax.tree.leaves(tree) if hasattr(x, "val"))


def _is_numeric(atom: Var | Literal) -> bool:
    """Masks and random keys are not, so a step count that makes a key cannot pass for the scale."""
    return jnp.issubdtype(getattr(aval_of(atom), "dtype", bool), jnp.number)


def _is_scalar(atom: Var | Literal) -> bool:
    return _is_numeric(atom) and math.prod(shape_of(atom)) == 1


def _is_inexact(atom: Var | Literal) -> bool:
    return _is_numeric(atom) and jnp.issubdtype(aval_of(atom).dtype, jnp.inexact)


def _is_rows(atom: Var | Literal) -> bool:
    return _is_inexact(atom) and not _is_scalar(atom)


def _is_entry(var: Var) -> bool:
    return _is_scalar(var) and _is_inexact(var)


def _number(atom: Var | Literal) -> float:
    """The value of a finite, real literal, and 0 for anything else."""
    is_real = isinstance(atom, Literal) and _is_scalar(atom) and np.isrealobj(atom.val)
    number = float(np.asarray(atom.val).item()) if is_real else 0.0  # type: ignore[union-attr]
    return number if math.isfinite(number) else 0.0
