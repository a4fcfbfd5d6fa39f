"""Describes the counts that scale a value, so that those of a function and its rule compare."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from zero_jax._grad.microbatches.actions import Action, How
from zero_jax._grad.microbatches.facts import COPIES
from zero_jax._grad.microbatches.reductions import Scope
from zero_jax._jaxpr.analysis import Sources
from zero_jax._jaxpr.primitives import name_of, named, operation_of
from zero_jax._jaxpr.subjaxprs import Body, bodies

_FACTORS = COPIES | named("div integer_pow mul neg stop_gradient")


class Label(NamedTuple):
    """One thing that a value is made of.

    Attributes:
      operand: The input that it reads, or that a count of it does.
      combine: For a count, how its parts make its total.
      growth: For a constant, the logarithm of how much it changes with the whole batch.
      through: What is done to a count before it scales anything, such as "sqrt".
    """

    operand: int | None = None
    combine: Any = None
    growth: float | None = None
    through: str | None = None

    @property
    def is_scale(self) -> bool:
        return any(x is not None for x in (self.combine, self.growth, self.through))

    @property
    def is_extreme(self) -> bool:
        return self.combine not in (None, jnp.sum)


def labels_of(scope: Scope) -> list[frozenset[Label]]:
    """The labels of each output of a scope that has been analyzed."""
    inputs = [frozenset({Label(operand=i)}) for i in range(len(scope.jaxpr.in_avals))]
    return _Labels(scope).run(scope.jaxpr, inputs)


class _Labels(Sources):
    def __init__(self, scope: Scope):
        self._scope = scope

    def enters(self, eqn: JaxprEqn, facts: list[frozenset[Any]]) -> bool:
        return eqn in self._scope.inner

    def run_body(
        self, eqn: JaxprEqn, index: int, body: Body, facts: list[frozenset[Any]]
    ) -> list[frozenset[Any]]:
        return _Labels(self._scope.inner[eqn][index]).run(body.jaxpr, facts)

    def step(self, eqn: JaxprEqn, facts: list[frozenset[Any]]) -> list[frozenset[Any]]:
        if (action := self._scope.actions.get(eqn)) is None:
            return super().step(eqn, facts)
        for i, whole in action.constants.items():
            facts[i] |= {Label(growth=_growth(self._scope.alignment.value(eqn, i), whole))}
        results = super().step(eqn, facts)
        return [x | _added(eqn, action, i, x) for i, x in enumerate(results)]


def _added(eqn: JaxprEqn, action: Action, result: int, read: frozenset[Label]) -> set[Label]:
    fact = action.results[result]
    if action.how in (How.OFFSET, How.SHIFT):
        return {Label(through="iota")}
    if fact.varies:
        return set()
    if result in action.reductions:
        return {Label(x.operand, action.reductions[result][1]) for x in read or [Label()]}
    is_summed = any(x.is_scale and not x.is_extreme for x in read)
    if is_summed and not (fact.rows or bodies(eqn) or operation_of(eqn) in _FACTORS):
        return {Label(through=name_of(eqn))}
    return set()


def _growth(own: Any, whole: Any) -> float:
    """The same for dividing by the number of rows as for multiplying by its inverse."""
    with np.errstate(all="ignore"):
        ratio = np.abs(np.mean(np.asarray(whole, complex)) / np.mean(np.asarray(own, complex)))
        return round(float(np.nan_to_num(np.abs(np.log(ratio)))), 2)
