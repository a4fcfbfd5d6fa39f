"""Matches the program of one micro-batch with that of the whole batch.

Both are traces of one function. Where their shapes differ are the rows, and where their constants
differ is the batch's size, as in the divisor of a mean.
"""

import enum
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from zero_jax._grad.microbatches import unrolled
from zero_jax._grad.microbatches.chunks import ChunkedMap, chunked_map
from zero_jax._grad.microbatches.facts import title
from zero_jax._grad.microbatches.recipes import Recipe, is_readable, recipe_for, recipe_of_constant
from zero_jax._jaxpr.graph import Graph
from zero_jax._jaxpr.interpret import shape_of
from zero_jax._jaxpr.primitives import Operation, named, operation_of
from zero_jax._jaxpr.rewrite import Atom
from zero_jax._jaxpr.subjaxprs import CALLS, Construct, PortKind, bodies, construct_of

# Tracing leaves these out, or spells them differently, when a micro-batch has one row.
_RESHAPES = named("broadcast_in_dim reshape squeeze")
_CUTS, _SLICES = named("split unstack"), named("slice split")
PASS_CONSTANTS = CALLS | {Construct.COND}


class Extent(enum.IntEnum):
    """How a value's size grows with the batch."""

    FIXED = 0
    ROWS = 1  # In proportion, along one dimension.
    PADDED = 2  # More slowly, as rows do that are rounded up to whole chunks.
    OTHER = 3  # As a matrix with an entry for each pair of rows does.


class Alignment:
    """The counterparts that the equations and variables of `micro` have in `whole`.

    They are found backward from the outputs, for as far as the two programs agree.

    Attributes:
      eqns: The counterparts of the equations.
      seams: The equations that cut a `lax.map`'s rows into chunks and a remainder, or rejoin them.
      row_terms: The additions of a Python loop over the rows, and which operand is the total.
      row_stacks: The equations that stack the results of such a loop.
      paddings: Those that pad the rows, or cut the padding off, where the whole batch needs none.
    """

    def __init__(
        self,
        micro: ClosedJaxpr,
        whole: ClosedJaxpr | None,
        count: int,
        caller: "tuple[Alignment, JaxprEqn] | None" = None,
    ):
        self.eqns: dict[JaxprEqn, JaxprEqn] = {}
        self.seams: set[JaxprEqn] = set()
        self.row_terms: dict[JaxprEqn, int] = {}
        self.paddings: set[JaxprEqn] = set()
        self.row_stacks: set[JaxprEqn] = set()
        self._chained: set[tuple[JaxprEqn, int]] = set()
        self._atoms: dict[Var, Atom] = {}
        self._micro, self._whole, self._caller = micro, whole, caller
        self.count, self._values = count, _values(micro)
        self._whole_values = {} if whole is None else _values(whole)
        self._producers = Graph(micro.eqns).producer
        self.inputs = micro.jaxpr.invars
        self.own_eqns, self.whole_eqns = micro.eqns, [] if whole is None else whole.eqns
        self._whole_producers = Graph(self.whole_eqns).producer
        # A remainder's counterpart is a full chunk, which is larger by a ratio of its own.
        self._ratios: dict[Var, Fraction] = {}
        self._ratio: Fraction | None = caller[0]._ratio_at(caller[1]) if caller else None
        self._chunked: set[Atom] = set()
        self._inlined: dict[JaxprEqn, dict[Var, Atom]] = {}
        if whole is None or len(micro.out_avals) != len(whole.out_avals):
            return
        self._pair(micro.jaxpr.outvars, whole.jaxpr.outvars)
        for eqn in reversed(micro.jaxpr.eqns):
            known = (var for var in eqn.outvars if var in self._atoms)
            if eqn not in self.seams and (var := next(known, None)) is not None:
                self._match(eqn, var, self._atoms[var])

    def _match(self, eqn: JaxprEqn, var: Var, atom: Atom) -> None:
        if (theirs := chunked_map(atom, self._whole_producers)) and var not in self._chunked:
            ours, rows = chunked_map(var, self._producers), shape_of(var)[:1]
            if ours and ours.join and ours.size == theirs.size and rows != shape_of(atom)[:1]:
                return self._match_chunks(ours, theirs, atom)
            if not ours and rows and rows[0] < theirs.size:
                atom = self._one_chunk(theirs, rows[0])
        other = unrolled.producer_of(atom, self._whole_producers)
        if self._is_padding(eqn, atom) and not (other and title(other) == title(eqn)):
            self.paddings.add(eqn)
            return self._pair(eqn.invars[:1], [atom])
        while other and not _alike(eqn, other) and operation_of(other) in _RESHAPES:
            atom = other.invars[0]
            other = unrolled.producer_of(atom, self._whole_producers)
        if other and self._match_unrolled(eqn, var, other):
            return
        if other and _alike(eqn, other):
            self.eqns[eqn] = other
            self._pair([*eqn.outvars, *eqn.invars], [*other.outvars, *other.invars])
        elif operation_of(eqn) in _RESHAPES:
            self.eqns[eqn] = eqn.replace(invars=[atom])
            self._pair(eqn.invars, [atom])

    def _is_padding(self, eqn: JaxprEqn, counterpart: Atom) -> bool:
        if title(eqn) not in ("_pad", "pad", "slice") or any(eqn.params.get("start_indices", ())):
            return False
        sides = (eqn.invars[0], eqn.outvars[0])
        extents = tuple(self._extent(shape_of(x), shape_of(counterpart)) for x in sides)
        return extents == (Extent.ROWS, Extent.PADDED)[:: -1 if title(eqn) == "slice" else 1]

    def _match_unrolled(self, eqn: JaxprEqn, var: Var, other: JaxprEqn) -> bool:
        """Matches a Python loop's iterations with the whole batch's last. True if that is all."""
        programs = self.own_eqns, self.whole_eqns
        for side in (x for x in (0, 1) if (eqn, x) not in self._chained):
            chain = unrolled.chain(eqn, side, self._producers)
            self._chained.update((x, side) for x in chain)
            whole_chain = unrolled.chain(other, side, self._whole_producers)
            ours, theirs = unrolled.looped(chain, whole_chain, self.count)
            if ours and unrolled.are_independent(unrolled.terms(theirs, side), *programs):
                self.row_terms |= dict.fromkeys(ours, side)
                self._pair([ours[-1].invars[side]], [theirs[-1].invars[side]])
        if {operation_of(eqn), operation_of(other)} <= _CUTS and not _alike(eqn, other):
            self._pair(eqn.invars, other.invars[:1])
        own = unrolled.pieces(var, self._producers)
        whole = unrolled.pieces(other.outvars[0], self._whole_producers)
        if len(whole) != self.count * len(own):
            return False
        if not unrolled.are_independent([whole], *programs):
            return False
        if own != [var]:
            self._pair(own, whole[-len(own) :])
        else:  # A single piece is not joined with anything.
            last = unrolled.producer_of(whole[-1], self._whole_producers)
            if not last or not _alike(eqn, last) or shape_of(whole[-1]) != shape_of(var):
                return False
            self.eqns[eqn] = last
            self._pair(eqn.invars, last.invars)
        self.row_stacks.add(eqn)
        return True

    def behind(self, atoms: Sequence[Atom], past_rows: bool = False) -> set[JaxprEqn]:
        """The equations that lead to some values, by default back to an array of rows."""
        found: set[JaxprEqn] = set()
        waiting = list(atoms)
        while waiting:
            var = waiting.pop()
            is_followed = isinstance(var, Var) and (past_rows or not self.extent(var))
            eqn = unrolled.producer_of(var, self._producers) if is_followed else None
            if eqn and eqn not in found:
                found.add(eqn)
                waiting += eqn.invars
        return found

    def _match_chunks(self, ours: ChunkedMap, theirs: ChunkedMap, result: Atom) -> None:
        """Matches the two loops, and this remainder with the body of the whole batch's loop."""
        assert ours.join
        if len(ours.sources) != len(theirs.sources):
            return
        remainder = self._one_chunk(theirs, shape_of(ours.join.invars[1])[0])
        self._pair([*ours.join.invars, *ours.sources], [theirs.chunks, remainder, *theirs.sources])
        self.eqns[ours.join] = ours.join.replace(invars=[result, result])
        cuts = list(filter(ours.cuts, self._micro.eqns))
        for cut in cuts:
            self.eqns[cut] = cut.replace(invars=[self._atoms[cut.invars[0]]])  # type: ignore[index]
            self._pair(cut.outvars, self.eqns[cut].invars)
        self.seams.update([ours.join, *cuts])
        self._chunked.update(
            [ours.chunks, *ours.scan.outvars, *ours.scan.invars[-len(ours.sources) :]],
            (cut.outvars[0] for cut in cuts),
        )

    def _one_chunk(self, theirs: ChunkedMap, rows: int) -> Atom:
        """The counterpart of the result for a remainder of so many rows."""
        if theirs.scan not in self._inlined:
            eqns, self._inlined[theirs.scan] = theirs.inline()
            self._whole_producers |= (made := Graph(eqns).producer)
            self._ratios |= dict.fromkeys(made, Fraction(theirs.size, rows))
        return self._inlined[theirs.scan][self._whole_producers[theirs.chunks].invars[0]]  # type: ignore[index]

    def _ratio_at(self, eqn: JaxprEqn) -> Fraction | None:
        ratios = (self._ratios.get(var) for var in self.eqns[eqn].outvars)
        return next(ratios, None) or self._ratio

    def match_forward(self, n_inputs: int) -> None:
        """Also matches from the last inputs on, for programs that differ before their ends."""
        ours, theirs = self.inputs, self.whole.jaxpr.invars
        known: dict[Atom, Atom] = dict(zip(ours[-n_inputs:], theirs[-n_inputs:], strict=True))
        readers = unrolled.by_place(self.whole_eqns)
        taken: set[JaxprEqn] = set()
        for eqn in self.own_eqns:
            operands = [(i, x) for i, x in enumerate(eqn.invars) if isinstance(x, Var)]
            operands = [(i, x) for i, x in operands if x not in self._values]
            candidates = (x for x in readers[unrolled.place_of(eqn)] if x not in taken)
            other = next(
                (x for x in candidates if all(known.get(v) is x.invars[i] for i, v in operands)),
                None,
            )
            if other and _alike(eqn, other):
                taken.add(other)
                known |= zip(eqn.outvars, other.outvars, strict=True)
                if eqn not in self.eqns:
                    self.eqns[eqn] = other
                    self._atoms |= zip(eqn.outvars, other.outvars, strict=True)
                    self._pair(eqn.invars, other.invars)

    def know(self, consts: Sequence[Any], whole_consts: Sequence[Any]) -> None:
        """Gives the values of the first inputs of each program."""
        self._values |= zip(self._micro.jaxpr.invars, consts, strict=False)
        self._whole_values |= zip(self.whole.jaxpr.invars, whole_consts, strict=False)

    def _pair(self, atoms: list[Any], counterparts: list[Any]) -> None:
        for atom, counterpart in zip(atoms, counterparts, strict=True):
            if isinstance(atom, Var):
                self._atoms.setdefault(atom, self._uncut(atom, counterpart) or counterpart)

    def _uncut(self, var: Var, counterpart: Atom) -> Atom | None:
        """Tracing leaves out a slice of all of a micro-batch's rows. This is what was sliced."""
        cut = unrolled.producer_of(counterpart, self._whole_producers)
        if not cut or operation_of(cut) not in _SLICES or shape_of(counterpart) != shape_of(var):
            return None
        own = self._producers.get(var)
        is_all = self._extent(shape_of(var), shape_of(cut.invars[0])) is Extent.ROWS
        return cut.invars[0] if is_all and not (own and operation_of(own) in _SLICES) else None

    def takes_piece(self, eqn: JaxprEqn, operand: int) -> bool:
        """Whether an equation reads all of the rows where its counterpart reads a slice of them."""
        atom = eqn.invars[operand]
        is_paired = eqn in self.eqns and isinstance(atom, Var)
        return is_paired and bool(self._uncut(atom, self.eqns[eqn].invars[operand]))  # type: ignore[arg-type]

    @property
    def whole(self) -> ClosedJaxpr:
        assert self._whole is not None
        return self._whole

    def counterpart(self, var: Var) -> Var | None:
        return other if isinstance(other := self._atoms.get(var), Var) else None

    def extent(self, var: Var) -> Extent | None:
        """None for a variable with no counterpart."""
        if var not in self._atoms:
            return None
        if var in self._chunked or self.is_remainder(var):
            return Extent.ROWS
        return self._extent(shape_of(var), shape_of(self._atoms[var]))

    def is_remainder(self, atom: Atom) -> bool:
        """Whether a value has only the rows that a `lax.map` had left over."""
        if not isinstance(atom, Var) or not isinstance(other := self._atoms.get(atom), Var):
            return False
        if atom in self._chunked:
            return self._producers[atom] in self.seams
        own, whole = math.prod(shape_of(atom)), math.prod(shape_of(other))
        ratio = self._ratios.get(other, self._ratio)
        return bool(ratio and own * ratio == whole != own * self.count)

    def is_square(self, atom: Atom) -> bool:
        """Whether a value grows as the square of the rows."""
        if not isinstance(atom, Var) or atom not in self._atoms:
            return False
        sizes = zip(shape_of(atom), shape_of(self._atoms[atom]), strict=False)
        return [whole == self.count * size for size, whole in sizes if size != whole] == [True] * 2

    def _extent(self, shape: tuple[int, ...], whole: tuple[int, ...]) -> Extent:
        if 0 in shape and 0 in whole:  # An empty array has rows all the same.
            shape, whole = (tuple(filter(None, x)) for x in (shape, whole))
        if math.prod(whole) == math.prod(shape):
            return Extent.FIXED
        if math.prod(whole) == self.count * math.prod(shape):
            return Extent.ROWS
        is_padded = math.prod(shape) < math.prod(whole) < self.count * math.prod(shape)
        return Extent.PADDED if is_padded else Extent.OTHER

    def row_dims(self, eqn: JaxprEqn, operand: int | None = None) -> list[int]:
        """The dimensions that run over the rows, in an operand or else in the first result."""
        atoms = (
            x.outvars[0] if operand is None else x.invars[operand] for x in (eqn, self.eqns[eqn])
        )
        sizes = zip(*map(shape_of, atoms), strict=False)
        return [dim for dim, (size, whole) in enumerate(sizes) if size != whole]

    def value(self, eqn: JaxprEqn, operand: int) -> Any:
        """The micro-batch's value for an operand that is a constant, and None for any other."""
        return _value(eqn.invars[operand], self._values)

    def producer(self, atom: Atom) -> JaxprEqn | None:
        return unrolled.producer_of(atom, self._producers)

    def is_given(self, var: Var) -> bool:
        return var in self._values

    def whole_value(self, atom: Atom) -> Any:
        """The same for an operand in the whole batch's program."""
        return _value(atom, self._whole_values)

    def constant(self, eqn: JaxprEqn, operand: int) -> tuple[Any, Extent] | None:
        """The whole batch's value for an operand that is a constant, if it has another one."""
        if eqn not in self.eqns:
            return None
        own = self.value(eqn, operand)
        other = self.whole_value(self.eqns[eqn].invars[operand])
        if own is None or other is None or _is_same(own, other):
            return None
        return other, self._extent(np.shape(own), np.shape(other))

    def recipe(
        self, eqn: JaxprEqn, operand: int, *, whole: bool, batch: Mapping[int, Any] | None = None
    ) -> Recipe | None:
        """How to compute an operand or its counterpart, if it is made of constants alone.

        `batch` adds some inputs of the outermost program, by their position from the end.
        """
        jaxpr, values = (self._whole, self._whole_values) if whole else (self._micro, self._values)
        assert jaxpr is not None

        def given(var: Var) -> Recipe | None:
            if var in values:
                return recipe_of_constant(values[var])
            if self._caller is None:
                position = jaxpr.jaxpr.invars.index(var) - len(jaxpr.in_avals)
                return (lambda: batch[position]) if batch and position in batch else None
            outer, call = self._caller
            ports = dict(zip(jaxpr.jaxpr.invars, bodies(call)[0].inputs, strict=False))
            port = ports.get(var)
            if (
                not port
                or port.role is not PortKind.CONST
                or construct_of(call) is Construct.SHARD_MAP
            ):
                return None
            return outer.recipe(call, port.position, whole=whole, batch=batch)

        atom = (self.eqns[eqn] if whole else eqn).invars[operand]
        if isinstance(atom, Var) and atom in self._ratios:
            return None  # The chunk that stands in for a remainder has shapes, but no values.
        return recipe_for(atom, self._whole_producers if whole else self._producers, given)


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
    if any(isinstance(x, jax.Array) and not is_readable(x) for x in (a, b)):
        return True
    return np.asarray(a).tobytes() == np.asarray(b).tobytes()
