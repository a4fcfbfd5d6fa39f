"""Finds the leaves whose "gradient" is a statistic, as the scales of fp8 layers are.

A `custom_vjp` returns such a leaf's next value, which is a maximum over the batch or does not
depend on the batch at all. A sum over micro-batches would grow at every step.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from zero_jax._grad.tracing import Traced
from zero_jax._grad.wrt import is_statistic
from zero_jax._jaxpr.analysis import Analysis, Sources
from zero_jax._jaxpr.interpret import evaluate
from zero_jax._jaxpr.primitives import MOVEMENT, named, operation_of
from zero_jax._jaxpr.subjaxprs import Construct, construct_of

_NO_BATCH, _MAXIMUM, _OTHER = range(3)
_CASTS = named("convert_element_type from_edtype to_edtype")


def find_statistics(traced: Traced, chosen: Sequence[int], divided: Iterable[int]) -> set[int]:
    """Finds them among the weights `chosen`. The inputs `divided` differ between micro-batches."""
    first, marked = len(traced.consts), {i for i in chosen if is_statistic(traced.call.leaves[i])}
    varied, data = ({first + i for i in inputs} for inputs in (set(chosen) - marked, divided))
    return marked | {i - first for i in _by_their_rules(traced.program.jaxpr, varied, data)}


def _by_their_rules(jaxpr: ClosedJaxpr, varied: set[int], data: set[int]) -> set[int]:
    readers, positions = _CustomReaders(), range(len(jaxpr.in_avals))
    readers.run(jaxpr, [frozenset({i} if i in varied else ()) for i in positions])
    if not (candidates := sorted(readers.found)):
        return set()

    def gradients(cotangent: jax.Array, *inputs: Any) -> list[Any]:
        def loss(some: dict[int, Any]) -> jax.Array:
            return evaluate(jaxpr, [some.get(i, x) for i, x in enumerate(inputs)])[0]

        (grads,) = jax.vjp(loss, {i: inputs[i] for i in candidates})[1](cotangent)
        return [grads[i] for i in candidates]

    backward = jax.make_jaxpr(gradients)(jaxpr.out_avals[0], *jaxpr.in_avals)
    facts = _Maxima().run(
        backward, [_OTHER, *(_OTHER if i in data else _NO_BATCH for i in positions)]
    )
    return {i for i, fact in zip(candidates, facts, strict=True) if fact != _OTHER}


class _CustomReaders(Sources):
    """Finds the inputs that reach a `custom_vjp` with no arithmetic on the way."""

    def __init__(self) -> None:
        self.found: set[int] = set()

    def enters(self, eqn: JaxprEqn, facts: list[frozenset[Any]]) -> bool:
        return any(facts) and construct_of(eqn) is not Construct.CUSTOM_VJP

    def transfer(self, eqn: JaxprEqn, facts: list[frozenset[Any]]) -> list[frozenset[Any]]:
        if construct_of(eqn) is Construct.CUSTOM_VJP:
            self.found.update(*facts)
        return super().transfer(eqn, facts if operation_of(eqn) in MOVEMENT | _CASTS else [])


class _Maxima(Analysis[int]):
    """Tells how each value depends on the batch and on the loss's cotangent."""

    def constant(self) -> int:
        return _NO_BATCH

    def join(self, a: int, b: int) -> int:
        return max(a, b)

    def transfer(self, eqn: JaxprEqn, facts: list[int]) -> list[int]:
        op, fact = operation_of(eqn), max(facts, default=_NO_BATCH)
        if fact and op in named("reduce_max pmax"):
            fact = _MAXIMUM
        elif fact and op in named("reduce_sum dot_general scatter-add"):
            fact = _OTHER
        return [fact] * len(eqn.outvars)
