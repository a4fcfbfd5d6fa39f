"""Finds `lax.map(f, rows, batch_size=k)` in a jaxpr.

Its program depends on the number of rows: a `scan` over whole chunks, and then `f` inline for any
remainder. So a micro-batch and the whole batch may have different equations for one call.
"""

from collections.abc import Mapping
from typing import NamedTuple

from jax import lax
from jax.extend.core import JaxprEqn, Primitive, Var

from zero_jax._jaxpr.interpret import shape_of
from zero_jax._jaxpr.rewrite import Atom, Writer
from zero_jax._jaxpr.subjaxprs import PortKind, bodies

Producers = Mapping[Var, JaxprEqn]


class ChunkedMap(NamedTuple):
    """One result of such a call.

    Attributes:
      scan: The loop over whole chunks.
      sources: The arrays that are mapped over.
      chunks: The result for the rows in whole chunks.
      join: What appends the remainder's result to that, if there is a remainder.
    """

    scan: JaxprEqn
    sources: list[Atom]
    chunks: Var
    join: JaxprEqn | None

    @property
    def size(self) -> int:
        return shape_of(self.scan.invars[-1])[1]

    def cuts(self, eqn: JaxprEqn) -> bool:
        """Whether an equation takes the whole chunks of a source, or its remainder."""
        if eqn.primitive is not lax.slice_p or not any(eqn.invars[0] is x for x in self.sources):
            return False
        edge, rows = shape_of(self.chunks)[0], shape_of(eqn.invars[0])[0]
        return _rows_taken(eqn) in ((0, edge), (edge, rows))

    def inline(self) -> tuple[list[JaxprEqn], dict[Var, Atom]]:
        """One chunk's equations, reading the sources, and what they give for the loop's results."""
        writer, consts = Writer(), self.scan.invars[: -len(self.sources)]
        results = writer.call(bodies(self.scan)[0].jaxpr, [*consts, *self.sources])
        return writer.eqns, dict(zip(self.scan.outvars, results, strict=True))


def chunked_map(atom: Atom, producers: Producers) -> ChunkedMap | None:
    """The call that has made a value, if one has."""
    join = _made_by(lax.concatenate_p, atom, producers)
    if join and (len(join.invars) != 2 or join.params["dimension"]):
        return None
    if (flatten := _made_by(lax.reshape_p, join.invars[0] if join else atom, producers)) is None:
        return None
    scan = _made_by(lax.scan_p, flatten.invars[0], producers)
    if scan is None or not _merges(flatten.invars[0], flatten.outvars[0]):
        return None
    sources, chunk = [], shape_of(flatten.invars[0])[:2]
    for i, role in bodies(scan)[0].inputs:
        if role is PortKind.CONST:
            continue
        split = _made_by(lax.reshape_p, scan.invars[i], producers)
        if role is PortKind.CARRY or not split or shape_of(scan.invars[i])[:2] != chunk:
            return None
        source = split.invars[0]
        if join and (head := _made_by(lax.slice_p, source, producers)):
            source = head.invars[0]
        if (
            not _merges(scan.invars[i], split.invars[0])
            or shape_of(source)[:1] != shape_of(atom)[:1]
        ):
            return None
        sources.append(source)
    return ChunkedMap(scan, sources, flatten.outvars[0], join) if sources else None


def _made_by(primitive: Primitive, atom: Atom, producers: Producers) -> JaxprEqn | None:
    eqn = producers.get(atom) if isinstance(atom, Var) else None
    return eqn if eqn and eqn.primitive is primitive else None


def _merges(stacked: Atom, flat: Atom) -> bool:
    shape = shape_of(stacked)
    return len(shape) > 1 and shape_of(flat) == (shape[0] * shape[1], *shape[2:])


def _rows_taken(cut: JaxprEqn) -> tuple[int, int] | None:
    start, stop = cut.params["start_indices"][0], cut.params["limit_indices"][0]
    is_block = shape_of(cut.outvars[0]) == (stop - start, *shape_of(cut.invars[0])[1:])
    return (start, stop) if is_block else None
