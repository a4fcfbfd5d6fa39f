"""A list of equations as a graph: what makes each variable, and what reads it last."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from zero_jax._jaxpr.primitives import HINTS, named, operation_of
from zero_jax._jaxpr.rewrite import Atom, variables

_COPIES = HINTS | named("broadcast_in_dim convert_element_type")


class Graph:
    def __init__(self, eqns: Sequence[JaxprEqn]):
        self.position = {eqn: i for i, eqn in enumerate(eqns)}
        self.producer = {var: eqn for eqn in eqns for var in eqn.outvars}
        self._last_read = {x: i for i, eqn in enumerate(eqns) for x in variables(eqn.invars)}

    def defined_at(self, var: Var) -> int:
        """The position of the equation that makes a variable, or -1 for an input."""
        return self.position[self.producer[var]] if var in self.producer else -1

    def last_read(self, var: Var) -> int:
        return self._last_read.get(var, -1)

    def is_zero(self, atom: Atom) -> bool:
        """Whether it is a literal zero, perhaps repeated or cast."""
        if isinstance(atom, Literal):
            return not np.any(atom.val)
        eqn = self.producer.get(atom)
        return eqn is not None and operation_of(eqn) in _COPIES and self.is_zero(eqn.invars[0])

    def backward_slice(
        self, results: Iterable[Atom], enters: Callable[[JaxprEqn], bool]
    ) -> tuple[list[JaxprEqn], list[Var]]:
        """The equations behind `results` that it `enters`, in order, and the values they read."""
        eqns: set[JaxprEqn] = set()
        inputs: dict[Var, None] = {}
        waiting = variables(results)[::-1]
        while waiting:
            eqn = self.producer.get(var := waiting.pop())
            if eqn is None or not enters(eqn):
                inputs[var] = None
            elif eqn not in eqns:
                eqns.add(eqn)
                waiting += variables(eqn.invars)[::-1]
        return sorted(eqns, key=self.position.__getitem__), list(inputs)
