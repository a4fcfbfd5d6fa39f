"""Matches the program of one micro-batch with that of the whole batch.

Both are traces of one function. Where their shapes differ are the rows, and where their constants
differ is the batch's size, as in the divisor of a mean.
"""

import enum
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from zero_jax._core.trees import is_typed_key
from zero_jax._jaxpr.interpret import shape_of
from zero_jax._jaxpr.primitives import Operation, named, operation_of
from zero_jax._jaxpr.rewrite import Atom

# Tracing leaves these out, or spells them differently, when a micro-batch has one row.
_RESHAPES = named("broadcast_in_dim reshape squeeze")


class Extent(enum.IntEnum):
    """How a value's size grows with the batch."""

    FIXED = 0
    ROWS = 1  # In proportion, along one dimension.
    PADDED = 2  # More slowly, as rows do that are rounded up to whole chunks.
    OTHER = 3  # As a matrix with an entry for each pair of rows does.


class Alignment:
    """The counterparts that the equations and variables of `micro` have in `whole`.

    They are found backward from the outputs, for as far as the two programs agree.
    """

    def __init__(self, micro: ClosedJaxpr, whole: ClosedJaxpr | None, count: int):
        self.eqns: dict[JaxprEqn, JaxprEqn] = {}
        self._atoms: dict[Var, Atom] = {}
        self._micro, self._whole = micro, whole
        self._count, self._values = count, _values(micro)
        self._whole_values = {} if whole is None else _values(whole)
        if whole is None or len(micro.out_avals) != len(whole.out_avals):
            return
        producers = {var: eqn for eqn in whole.jaxpr.eqns for var in eqn.outvars}
        self._pair(micro.jaxpr.outvars, whole.jaxpr.outvars)
        for eqn in reversed(micro.jaxpr.eqns):
            known = (self._atoms[var] for var in eqn.outvars if var in self._atoms)
            if (atom := next(known, None)) is None:
                continue
            other = producers.get(atom) if isinstance(atom, Var) else None
            while other and not _alike(eqn, other) and operation_of(other) in _RESHAPES:
                atom = other.invars[0]
                other = producers.get(atom) if isinstance(atom, Var) else None
            if other and _alike(eqn, other):
                self.eqns[eqn] = other
                self._pair([*eqn.outvars, *eqn.invars], [*other.outvars, *other.invars])
            elif operation_of(eqn) in _RESHAPES:
                self.eqns[eqn] = eqn.replace(invars=[atom])
                self._pair(eqn.invars, [atom])

    def know(self, consts: Sequence[Any], whole_consts: Sequence[Any]) -> None:
        """Gives the values of the first inputs of each program."""
        assert self._whole is not None
        self._values |= zip(self._micro.jaxpr.invars, consts, strict=False)
        self._whole_values |= zip(self._whole.jaxpr.invars, whole_consts, strict=False)

    def _pair(self, atoms: list[Any], counterparts: list[Any]) -> None:
        for atom, counterpart in zip(atoms, counterparts, strict=True):
            if isinstance(atom, Var):
                self._atoms.setdefault(atom, counterpart)

    def extent(self, var: Var) -> Extent | None:
        """None for a variable with no counterpart."""
        if var not in self._atoms:
            return None
        return self._extent(shape_of(var), shape_of(self._atoms[var]))

    def _extent(self, shape: tuple[int, ...], whole: tuple[int, ...]) -> Extent:
        if math.prod(whole) == math.prod(shape):
            return Extent.FIXED
        if math.prod(whole) == self._count * math.prod(shape):
            return Extent.ROWS
        is_padded = math.prod(shape) < math.prod(whole) < self._count * math.prod(shape)
        return Extent.PADDED if is_padded else Extent.OTHER

    def row_dims(self, eqn: JaxprEqn, operand: int | None = None) -> list[int]:
        """The dimensions that run over the rows, in an operand or else in the first result."""
        atoms = (
            x.outvars[0] if operand is None else x.invars[operand] for x in (eqn, self.eqns[eqn])
        )
        sizes = zip(*map(shape_of, atoms), strict=False)
        return [dim for dim, (size, whole) in enumerate(sizes) if size != whole]

    def constant(self, eqn: JaxprEqn, operand: int) -> tuple[Any, Extent] | None:
        """The whole batch's value for an operand that is a constant, if it has another one."""
        if eqn not in self.eqns:
            return None
        own = _value(eqn.invars[operand], self._values)
        other = _value(self.eqns[eqn].invars[operand], self._whole_values)
        if own is None or other is None or _is_same(own, other):
            return None
        return other, self._extent(np.shape(own), np.shape(other))


def _alike(a: JaxprEqn, b: JaxprEqn) -> bool:
    def form(eqn: JaxprEqn) -> tuple[Operation, int, int]:
        return operation_of(eqn), len(eqn.invars), len(eqn.outvars)

    return form(a) == form(b)


def _values(jaxpr: ClosedJaxpr) -> dict[Var, Any]:
    return dict(zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True))


def _value(atom: Atom, values: dict[Var, Any]) -> Any:
    return atom.val if isinstance(atom, Literal) else values.get(atom)


def _is_same(a: Any, b: Any) -> bool:
    if a is b or np.shape(a) != np.shape(b):
        return a is b
    # These were closed over, and not made from the batch's size.
    if any(isinstance(x, jax.Array) and not _is_readable(x) for x in (a, b)):
        return True
    return np.asarray(a).tobytes() == np.asarray(b).tobytes()


def _is_readable(x: jax.Array) -> bool:
    return not isinstance(x, jax.core.Tracer) and x.is_fully_addressable and not is_typed_key(x)
