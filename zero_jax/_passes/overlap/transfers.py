"""Finds a program's transfers, and merges several into one.

A *transfer* is a `shard_map` of `_collectives` that moves one weight or gradient. A *bucket* is
some consecutive ones that share their collectives.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from zero_jax._core.mesh import Axes
from zero_jax._jaxpr.interpret import scope_of
from zero_jax._jaxpr.rewrite import Atom, Writer, types_of
from zero_jax._passes.overlap.coalesce import together
from zero_jax._sharding.collectives import GATHER, GATHER_SLOW, REDUCE, SUMMED


def kind_of(eqn: JaxprEqn) -> str | None:
    scope = scope_of(eqn) if eqn.primitive.name == "shard_map" else None
    return scope if scope in (GATHER, GATHER_SLOW, REDUCE) else None


def is_on_mesh(transfer: JaxprEqn, axes: Axes) -> bool:
    """False for a transfer of another `Zero`, such as that of a teacher within the loss."""
    return bool(transfer.params["mesh"] == axes.auto_mesh)


def is_implicit_sum(eqn: JaxprEqn) -> bool:
    """Whether it is the layout by which the partitioner is told to sum a gradient."""
    return eqn.primitive.name == "sharding_constraint" and scope_of(eqn) == SUMMED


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

        local = functools.partial(together, [x.params["jaxpr"] for x in bucket], self.axes.on_cpu)
        with bucket[0].ctx.manager:
            merged = self.axes.per_device(local, joined("in_specs"), joined("out_specs"))
            return jax.make_jaxpr(merged)(*types_of(operands_of(bucket)))


def operands_of(bucket: Sequence[JaxprEqn]) -> list[Atom]:
    return [atom for transfer in bucket for atom in transfer.invars]


def results_of(bucket: Sequence[JaxprEqn]) -> list[Var]:
    return [var for transfer in bucket for var in transfer.outvars]
