"""Forward analyses of a jaxpr, with the way through calls, loops and branches written once."""

import abc
import functools
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from jax.extend.core import ClosedJaxpr, JaxprEqn

from zero_jax._jaxpr.interpret import interpret
from zero_jax._jaxpr.subjaxprs import CALLS, CONTROL_FLOW, Body, PortKind, bodies, construct_of

Fact = TypeVar("Fact")


class Analysis(abc.ABC, Generic[Fact]):
    """Derives a fact about each value from the facts about the operands that it is made of.

    Facts are compared with `==`, and `join` must reach a fixed point.
    """

    @abc.abstractmethod
    def constant(self) -> Fact:
        """The fact about a literal or a constant."""

    @abc.abstractmethod
    def join(self, a: Fact, b: Fact) -> Fact:
        """The fact about a value that may be either of two, as a branch's result or a carry is."""

    @abc.abstractmethod
    def transfer(self, eqn: JaxprEqn, facts: list[Fact]) -> list[Fact]:
        """The facts about the results of an equation that is not entered."""

    def enters(self, eqn: JaxprEqn, facts: list[Fact]) -> bool:
        """Whether to follow the facts through an equation's bodies, if it has any."""
        return True

    def sliced(self, scan: JaxprEqn, fact: Fact) -> Fact:
        """The fact about one slice of an operand that is scanned over."""
        return fact

    def stacked(self, scan: JaxprEqn, fact: Fact) -> Fact:
        """The fact about the stack of what each iteration returns."""
        return fact

    def run(self, jaxpr: ClosedJaxpr, facts: Sequence[Fact]) -> list[Fact]:
        return interpret(jaxpr, facts, self.step, lambda _: self.constant())

    def run_body(self, eqn: JaxprEqn, index: int, body: Body, facts: list[Fact]) -> list[Fact]:
        return self.run(body.jaxpr, facts)

    def step(self, eqn: JaxprEqn, facts: list[Fact]) -> list[Fact]:
        if bodies(eqn) and self.enters(eqn, facts):
            return self.through(eqn, facts).results
        return self.transfer(eqn, facts)

    def through(self, eqn: JaxprEqn, facts: Sequence[Fact]) -> "Passage":
        """Follows facts through an equation's bodies, until those about its carries settle."""
        operands, found = list(facts), bodies(eqn)
        carries = [port.position for port in found[0].inputs if port.role is PortKind.CARRY]
        while True:
            inputs = [
                [
                    self.sliced(eqn, operands[i]) if role is PortKind.SLICED else operands[i]
                    for i, role in body.inputs
                ]
                for body in found
            ]
            outputs = [self.run_body(eqn, i, body, inputs[i]) for i, body in enumerate(found)]
            carried = [self.join(operands[i], outputs[0][k]) for k, i in enumerate(carries)]
            if carried == [operands[i] for i in carries]:
                break
            for i, fact in zip(carries, carried, strict=True):
                operands[i] = fact
        returned = [facts for facts, body in zip(outputs, found, strict=True) if body.outputs]
        results = [functools.reduce(self.join, options) for options in zip(*returned, strict=True)]
        for i, role in found[0].outputs:
            if role is not PortKind.CONST:
                results[i] = carried[i] if role is PortKind.CARRY else self.stacked(eqn, results[i])
        return Passage(inputs[0], results)


class Passage(NamedTuple):
    """The facts about the inputs of an equation's first body, and about the equation's results."""

    inputs: list[Any]
    results: list[Any]


class Sources(Analysis[frozenset[Any]]):
    """An analysis whose facts are sets of labels. By default a result has all of its operands'."""

    def constant(self) -> frozenset[Any]:
        return frozenset()

    def join(self, a: frozenset[Any], b: frozenset[Any]) -> frozenset[Any]:
        return a | b

    def transfer(self, eqn: JaxprEqn, facts: list[frozenset[Any]]) -> list[frozenset[Any]]:
        return [frozenset().union(*facts)] * len(eqn.outvars)

    def enters(self, eqn: JaxprEqn, facts: list[frozenset[Any]]) -> bool:
        return any(facts)


# An input's position, and then the scans that have sliced it. None for any other value.
_Origin = tuple[Any, ...] | None


class _Forwarding(Analysis[_Origin]):
    def constant(self) -> _Origin:
        return None

    def join(self, a: _Origin, b: _Origin) -> _Origin:
        return a if a == b else None

    def transfer(self, eqn: JaxprEqn, facts: list[_Origin]) -> list[_Origin]:
        return [None] * len(eqn.outvars)

    def enters(self, eqn: JaxprEqn, facts: list[_Origin]) -> bool:
        # An identity with a custom derivative is not the same value to `grad`.
        return any(facts) and construct_of(eqn) in CALLS | CONTROL_FLOW

    def sliced(self, scan: JaxprEqn, fact: _Origin) -> _Origin:
        return fact and (*fact, scan)

    def stacked(self, scan: JaxprEqn, fact: _Origin) -> _Origin:
        return fact[:-1] if fact and fact[-1] is scan else None


def forwarded(jaxpr: ClosedJaxpr) -> list[int | None]:
    """For each output, the input that it merely repeats, seeing through calls and control flow.

    nnx's transforms return every Variable that they were given, changed or not.
    """
    return _positions(_Forwarding().run(jaxpr, [(i,) for i in range(len(jaxpr.in_avals))]))


def forwarded_by(eqn: JaxprEqn) -> list[int | None]:
    """For each result of an equation, the operand that it merely repeats."""
    return _positions(_Forwarding().step(eqn, [(i,) for i in range(len(eqn.invars))]))


def _positions(origins: Sequence[_Origin]) -> list[int | None]:
    return [origin[0] if origin and len(origin) == 1 else None for origin in origins]
