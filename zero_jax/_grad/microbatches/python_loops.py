"""Treats the iterations of a Python loop over the rows as those of a `scan` over them."""

import collections
import functools
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Var

from zero_jax._grad.microbatches.alignment import Alignment, Extent
from zero_jax._grad.microbatches.facts import UNORDERED, Fact, pooled
from zero_jax._grad.microbatches.recipes import recipe_of_constant
from zero_jax._grad.microbatches.unrolled import JOINS, by_place, place_of
from zero_jax._jaxpr.interpret import is_integer
from zero_jax._jaxpr.primitives import named, operation_of
from zero_jax._jaxpr.rewrite import variables

_PICKS = named("dynamic_slice gather slice split unstack")
_INDEX = Fact(rows=True, in_row_loop=True, positional=True)


class PythonLoops:
    """The loops over rows that have been unrolled into one jaxpr."""

    def __init__(self, alignment: Alignment):
        self._alignment = alignment
        terms = [eqn.invars[1 - total] for eqn, total in alignment.row_terms.items()]
        stacks = alignment.row_stacks
        terms += [x for eqn in stacks for x in eqn.invars]
        self._eqns = stacks | alignment.behind(terms)
        # A term may compare its row with all others, and so be made of an array of rows.
        self._ancestors = alignment.behind(terms, past_rows=True)
        self._results = {var for eqn in self._eqns for var in eqn.outvars}

    def holds(self, eqn: JaxprEqn) -> bool:
        return eqn in self._eqns

    def only_moves(self, eqn: JaxprEqn) -> bool:
        """Whether it takes rows apart or joins them, and so needs no counterpart."""
        is_unmatched = eqn in self._eqns and eqn not in self._alignment.eqns
        return is_unmatched and operation_of(eqn) in _PICKS | JOINS

    def is_uneven(self, eqn: JaxprEqn) -> bool:
        """Whether its loop cuts the whole batch elsewhere, or neither adds nor stacks its terms."""
        alignment = self._alignment
        if eqn in self._eqns:
            grown = (x for x in variables(eqn.invars) if (alignment.extent(x) or 0) > Extent.ROWS)
            return not all(map(alignment.is_square, grown))
        if eqn in alignment.row_terms or len(alignment.whole_eqns) <= len(alignment.own_eqns):
            return False
        if eqn in self._ancestors or any(map(alignment.extent, eqn.outvars)):
            return False
        key = place_of(eqn)
        return len(self._whole[key]) > len(self._own[key])

    def position(self, eqn: JaxprEqn, operand: int) -> Fact | None:
        """The fact about a constant that is another one for the same row of the whole batch."""
        if eqn not in self._eqns or (eqn, operand) not in self._positions:
            return None
        # An integer may be only the row's index, or the seed of its key.
        return _INDEX if is_integer(eqn.invars[operand]) else Fact().losing(eqn)

    def operand(self, eqn: JaxprEqn, operand: int, fact: Fact) -> Fact:
        """The fact about an operand as an equation reads it, within a loop or after it."""
        atom, takes_piece = eqn.invars[operand], self._alignment.takes_piece(eqn, operand)
        if eqn in self._eqns:
            is_picked = takes_piece or operation_of(eqn) in _PICKS
            return fact._replace(in_row_loop=True, runs=None) if fact.rows and is_picked else fact
        leaks = fact.in_row_loop and isinstance(atom, Var) and atom in self._results
        if leaks and eqn not in self._alignment.row_terms:
            return pooled(fact._replace(in_row_loop=False).apart(eqn))
        return pooled(fact.apart(eqn)) if fact.rows and takes_piece else fact

    def result(self, eqn: JaxprEqn, fact: Fact) -> Fact:
        if eqn not in self._alignment.row_stacks:
            return fact
        return fact._replace(rows=True, in_row_loop=False, runs=UNORDERED)

    @functools.cached_property
    def _own(self) -> dict[Any, list[JaxprEqn]]:
        return by_place(self._alignment.own_eqns)

    @functools.cached_property
    def _whole(self) -> dict[Any, list[JaxprEqn]]:
        return by_place(self._alignment.whole_eqns)

    @functools.cached_property
    def _positions(self) -> set[tuple[JaxprEqn, int]]:
        """Only the last iterations of the whole batch are matched. The others must repeat them."""
        alignment, found = self._alignment, set()
        matched = (self._eqns & alignment.eqns.keys()) - alignment.row_terms.keys()
        for key, own in by_place(matched).items():
            if len(self._whole[key]) != alignment.count * len(own):
                continue
            for i in range(len(own[0].invars)):
                last = self._constants([alignment.eqns[x] for x in own] * alignment.count, i)
                if last != self._constants(self._whole[key], i):
                    found |= {(x, i) for x in own if alignment.value(x, i) is not None}
        return found

    def _constants(self, eqns: list[JaxprEqn], operand: int) -> collections.Counter[Any]:
        values = (self._alignment.whole_value(x.invars[operand]) for x in eqns)
        return collections.Counter(np.asarray(x).tobytes() for x in values if _is_number(x))


def _is_number(value: Any) -> bool:
    return value is not None and not np.ndim(value) and recipe_of_constant(value) is not None
