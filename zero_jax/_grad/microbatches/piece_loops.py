"""Finds a Python loop over a fixed number of `pieces`, as in `for x in jnp.split(rows, 4)`.

It treats them alike if each goes through the same equations, with the same other operands, until
all are concatenated in their order or added up.
"""

import collections
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from zero_jax._grad.microbatches.alignment import Alignment, Extent
from zero_jax._jaxpr.frames import expression_of
from zero_jax._jaxpr.interpret import shape_of
from zero_jax._jaxpr.primitives import operation_of
from zero_jax._jaxpr.rewrite import Atom, variables
from zero_jax._jaxpr.subjaxprs import bodies, constants_in, equations_in


class PieceLoops:
    """Those of one jaxpr, if all of them treat their pieces alike.

    Attributes:
      cuts: The equations that make the pieces.
      joins: Those that have brought all of them together again.
    """

    def __init__(self, alignment: Alignment, outputs: list[Atom]):
        self.cuts: set[JaxprEqn] = set()
        self.joins: set[JaxprEqn] = set()
        self._alignment = alignment
        self._numbers: dict[Hashable, int] = {}
        self._forms: dict[Var, int] = {}  # Equal for values that differ only in their piece.
        self._pieces: dict[Var, list[tuple[int, int, int]]] = {}  # Index, count and form of each.
        if any(map(self._cut, alignment.own_eqns)):
            is_alike = all(map(self._follow, alignment.own_eqns))
            if not is_alike or not self._pieces.keys().isdisjoint(variables(outputs)):
                self.cuts, self.joins = set(), set()

    def _cut(self, eqn: JaxprEqn) -> tuple[int, int] | None:
        """The index of the first piece that an equation cuts, and how many there are in all."""
        op, alignment = operation_of(eqn), self._alignment
        if op not in (lax.slice_p, lax.split_p) or eqn not in alignment.eqns:
            return None
        if alignment.row_dims(eqn, 0) != [0] or alignment.extent(eqn.outvars[0]) is not Extent.ROWS:
            return None

        def place(eqn: JaxprEqn) -> tuple[int, int] | None:
            (rows, *rest), (size, *_) = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
            start = eqn.params.get("start_indices", [0])[0]
            is_even = all(shape_of(x) == (size, *rest) for x in eqn.outvars) and 0 < size < rows
            is_even = is_even and not (rows % size or start % size or eqn.params.get("strides"))
            return (start // size, rows // size) if is_even else None

        return place(eqn) if place(eqn) == place(alignment.eqns[eqn]) else None

    def _follow(self, eqn: JaxprEqn) -> bool:
        """False if the equation treats pieces differently."""
        operands, op = tuple(map(self._form, eqn.invars)), operation_of(eqn)
        read = [self._pieces[x] for x in variables(eqn.invars) if x in self._pieces]
        places = {x[:2] for terms in read for x in terms}
        if not read and (cut := self._cut(eqn)):
            self.cuts.add(eqn)
            for i, var in enumerate(eqn.outvars, cut[0]):
                self._forms[var] = form = self._number(("piece", operands))
                self._pieces[var] = [(i, cut[1], form)]
            return True
        described = op, operands, tuple(_settings(eqn))
        self._forms |= {x: self._number((described, i)) for i, x in enumerate(eqn.outvars)}
        terms, result = [x for terms in read for x in terms], eqn.outvars[:1]
        if op is lax.add_p and not any(map(self._alignment.extent, result)):
            self._pieces |= dict.fromkeys(result if terms else (), terms)
            if terms:
                self._try_to_join(eqn, terms)
            return True
        if len(places) > 1:
            is_joined = op is lax.concatenate_p and eqn.params["dimension"] == 0
            is_in_order = [x[0] for x in terms] == list(range(len(eqn.invars)))
            return is_joined and is_in_order and self._try_to_join(eqn, terms)
        self._pieces |= {x: [(*place, self._forms[x])] for x in eqn.outvars for place in places}
        return True

    def _try_to_join(self, eqn: JaxprEqn, terms: list[tuple[int, int, int]]) -> bool:
        forms = collections.defaultdict(list)
        for index, count, form in terms:
            forms[index, count].append(form)
        count = terms[0][1]
        if forms.keys() != {(i, count) for i in range(count)}:
            return False
        if len({tuple(sorted(x)) for x in forms.values()}) > 1:
            return False
        self.joins.add(eqn)
        self._pieces.pop(eqn.outvars[0], None)
        return True

    def _form(self, atom: Atom) -> int:
        if isinstance(atom, Literal):
            return self._number(_bytes(atom.val))
        return self._forms[atom] if atom in self._forms else self._number(atom)

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def _settings(eqn: JaxprEqn) -> Iterator[Hashable]:
    """What tells two equations apart. Each trace of a body is another object, and may be alike."""
    if not (found := bodies(eqn)):
        yield str(eqn.params)
    for body in found:
        yield expression_of(eqn)
        yield from map(_bytes, constants_in(body.jaxpr))
        for inner in equations_in(body.jaxpr.jaxpr):
            yield operation_of(inner) if bodies(inner) else (inner.primitive, str(inner.params))


def _bytes(value: Any) -> Hashable:
    return (
        np.asarray(value).tobytes()
        if isinstance(value, int | float | np.ndarray | np.generic)
        else id(value)
    )
