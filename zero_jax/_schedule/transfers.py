"""Finds a program's transfers, and merges several into one.

A *transfer* is a `shard_map` of `_collectives` that moves one weight or gradient. A *bucket* is
some consecutive ones that share their collectives.
"""

import collections
import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from zero_jax._collectives import GATHER, GATHER_SLOW, REDUCE
from zero_jax._jaxprs import aval_of, scope_of, shape_of
from zero_jax._mesh import Axes
from zero_jax._regions import Atom, Region, Writer, flattened, types_of, variables

_COLLECTIVES = ("all_gather", "all_to_all", "reduce_scatter", "psum")


def kind_of(eqn: JaxprEqn) -> str | None:
    scope = scope_of(eqn) if eqn.primitive.name == "shard_map" else None
    return scope if scope in (GATHER, GATHER_SLOW, REDUCE) else None


def is_gather(eqn: JaxprEqn) -> bool:
    return kind_of(eqn) in (GATHER, GATHER_SLOW)


class Merger:
    """Writes buckets. Equal layers share a trace, and so they are lowered once."""

    def __init__(self, axes: Axes):
        self.axes = axes
        self._text = functools.cache(str)
        self._merged: dict[Hashable, ClosedJaxpr] = {}

    def signature(self, transfer: JaxprEqn) -> Hashable:
        """Equal for transfers that do the same to their operands."""
        params = transfer.params
        specs = tuple(params["in_specs"]), tuple(params["out_specs"])
        return self._text(params["jaxpr"]), specs, tuple(types_of(transfer.invars))

    def write(
        self, writer: Writer, bucket: Sequence[JaxprEqn], operands: Sequence[Atom]
    ) -> list[Atom]:
        """Adds one transfer that does the work of all, and returns the results of all."""
        key = tuple(map(self.signature, bucket))
        if key not in self._merged:
            self._merged[key] = self._merge(bucket)
        return writer.call(self._merged[key], operands, bucket[0])

    def _merge(self, bucket: Sequence[JaxprEqn]) -> ClosedJaxpr:
        def joined(name: str) -> tuple[Any, ...]:
            return tuple(spec for transfer in bucket for spec in transfer.params[name])

        local = functools.partial(_together, [transfer.params["jaxpr"] for transfer in bucket])
        with bucket[0].ctx.manager:
            merged = self.axes.per_device(local, joined("in_specs"), joined("out_specs"))
            return jax.make_jaxpr(merged)(*types_of(operands_of(bucket)))


def operands_of(bucket: Sequence[JaxprEqn]) -> list[Atom]:
    return [atom for transfer in bucket for atom in transfer.invars]


def results_of(bucket: Sequence[JaxprEqn]) -> list[Var]:
    return [var for transfer in bucket for var in transfer.outvars]


def _together(bodies: Sequence[Jaxpr], *operands: jax.Array) -> tuple[jax.Array, ...]:
    """Runs each body up to its next collectives, runs those of one kind as one, and so on."""
    writer, inputs, results = Writer(), [], []
    for body in bodies:
        own = {var: Var(var.aval) for var in body.invars}
        results += writer.copy(flattened(body, _is_collective), own)
        inputs += own.values()
    env, waiting = dict(zip(inputs, operands, strict=True)), writer.eqns
    while waiting:
        ready, blocked = collections.defaultdict(list), []
        for eqn in waiting:
            if not all(var in env for var in variables(eqn.invars)):
                blocked.append(eqn)
            elif _is_collective(eqn):
                over = eqn.params["axis_name" if "axis_name" in eqn.params else "axes"]
                ready[eqn.primitive.name, over, aval_of(eqn.invars[0]).dtype].append(eqn)
            else:
                Region([eqn], []).evaluate(env)
        for (name, over, _), eqns in ready.items():
            if len(eqns) == 1:
                Region(eqns, []).evaluate(env)
            else:
                arrays = Region([], operands_of(eqns)).evaluate(env)
                env.update(zip(results_of(eqns), _shared(name, over, eqns, arrays), strict=True))
        waiting = blocked
    return tuple(Region([], results).evaluate(env))


def _is_collective(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _COLLECTIVES and len(eqn.invars) == 1


def _shared(
    name: str, over: Any, eqns: list[JaxprEqn], arrays: list[jax.Array]
) -> Iterator[jax.Array]:
    """One collective on a buffer that has all the arrays, with a row for each device if need be."""
    devices = lax.axis_size(over)
    pieces = []
    for eqn, x in zip(eqns, arrays, strict=True):
        dim = eqn.params.get("scatter_dimension", eqn.params.get("split_axis"))
        pieces.append(x.ravel() if dim is None else _to_rows(x, dim, devices))
    buffer = jnp.concatenate(pieces, axis=-1)
    if name == "all_gather":
        buffer = lax.all_gather(buffer, over)
    elif name == "all_to_all":
        buffer = lax.all_to_all(buffer, over, 0, 0)
    else:
        buffer = (lax.psum if name == "psum" else lax.psum_scatter)(buffer, over)
    for eqn, piece in zip(
        eqns, lax.split(buffer, [x.shape[-1] for x in pieces], buffer.ndim - 1), strict=True
    ):
        dim = eqn.params.get("all_gather_dimension", eqn.params.get("concat_axis"))
        shape = shape_of(eqn.outvars[0])
        yield piece.reshape(shape) if dim is None else _from_rows(piece, dim, shape)


def _to_rows(x: jax.Array, dim: int, devices: int) -> jax.Array:
    return x.reshape(math.prod(x.shape[:dim]), devices, -1).swapaxes(0, 1).reshape(devices, -1)


def _from_rows(rows: jax.Array, dim: int, shape: tuple[int, ...]) -> jax.Array:
    return rows.reshape(len(rows), math.prod(shape[:dim]), -1).swapaxes(0, 1).reshape(shape)
