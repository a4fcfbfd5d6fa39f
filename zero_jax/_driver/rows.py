"""A Python loop's reads and writes of one layer of an offloaded stack.

A row is a layer that keeps its first dimension, of size 1.
"""

from typing import Any

from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from zero_jax._core.memory import Tier
from zero_jax._jaxpr.interpret import aval_of, shape_of
from zero_jax._jaxpr.rewrite import Atom, Writer
from zero_jax._jaxpr.subjaxprs import Construct, construct_of, with_bodies


def in_host(atom: Atom) -> bool:
    return getattr(atom.aval, "memory_space", None) == Tier.HOST.value


def row_read_by(eqn: JaxprEqn) -> int | None:
    if eqn.primitive is lax.slice_p and _is_row(eqn.outvars[0], eqn.invars[0]):
        return eqn.params["start_indices"][0]
    return None


def joins_rows(eqn: JaxprEqn) -> bool:
    is_join = eqn.primitive is lax.concatenate_p and eqn.params["dimension"] == 0
    return is_join and all(_is_row(x, eqn.outvars[0]) for x in eqn.invars)


def with_rows_joined(program: ClosedJaxpr) -> ClosedJaxpr:
    """Has each write of a row join the latest rows instead, so that only the last is needed."""
    writer = Writer()
    rows: dict[Atom, list[Atom]] = {}

    def read(stack: Atom, index: int, write: JaxprEqn) -> Var:
        row, rest = Var(write.invars[1].aval), shape_of(stack)[1:]
        bounds = {"start_indices": (index, *[0] * len(rest)), "limit_indices": (index + 1, *rest)}
        writer.add(write.replace([stack], [row], lax.slice_p, bounds | {"strides": None}))
        return row

    for eqn in program.eqns:
        if (index := _row_written_by(eqn)) is not None:
            stack, row = eqn.invars[:2]
            latest = rows.get(stack) or [read(stack, i, eqn) for i in range(shape_of(stack)[0])]
            rows[eqn.outvars[0]] = latest = [*latest[:index], row, *latest[index + 1 :]]
            writer.add(eqn.replace(latest, eqn.outvars, lax.concatenate_p, {"dimension": 0}))
        elif (index := row_read_by(eqn)) is not None and eqn.invars[0] in rows:
            writer.replace(eqn.outvars, [rows[eqn.invars[0]][index]])
        else:
            is_scan = construct_of(eqn) is Construct.SCAN
            writer.add(with_bodies(eqn, with_rows_joined) if is_scan else eqn)
    return writer.region(program.jaxpr.outvars).as_body_of(program)


def _row_written_by(eqn: JaxprEqn) -> int | None:
    if eqn.primitive is not lax.dynamic_update_slice_p or not _is_row(eqn.invars[1], eqn.invars[0]):
        return None
    index: Any = eqn.invars[2]
    if not isinstance(index, Literal):
        return None
    return min(max(int(index.val), 0), aval_of(eqn.invars[0]).shape[0] - 1)


def _is_row(row: Atom, stack: Atom) -> bool:
    return in_host(row) and in_host(stack) and shape_of(row) == (1, *shape_of(stack)[1:])
