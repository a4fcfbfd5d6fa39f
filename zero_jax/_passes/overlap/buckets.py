"""Sorts a region's transfers into buckets: consecutive ones that share their collectives."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from zero_jax._core.mesh import Axes
from zero_jax._jaxpr.rewrite import Atom, Region, Writer, rewrite_bodies, types_of
from zero_jax._jaxpr.subjaxprs import containing, equations_in, inner_jaxprs
from zero_jax._passes.overlap.coalesce import coalesced
from zero_jax._sharding.transfers import Kind, bind_transfers, is_collective, kind_of

# The largest weight must fit in any case. The margin is for its bias.
_OVER_LARGEST = 1.25
# Between weights that overflow a bucket, leaves below this share of one could not meet each other.
_SMALL = 1 / 32
# So many equal shapes in a row are taken for the same place in another layer.
_PATTERN = 4
# A loop's last reduction has nothing to hide behind, so it should be a small share of a layer's.
_FEWEST, _LEAST_BYTES = 8, 2 * 2**20


class Stream:
    """Transfers of one kind, in the order of their use. Those below `small` take no room."""

    def __init__(self, transfers: list[JaxprEqn], capacity: float, small: float = 0):
        self.transfers, self._capacity = transfers, capacity
        self._sizes = {x: size if (size := _size_of(x)) >= small else 0 for x in transfers}
        totals = itertools.accumulate(self._sizes.values(), initial=0)
        self._offsets = dict(zip(transfers, totals, strict=False))
        types = [types_of(transfer.invars) for transfer in transfers]
        self._patterns = {x: types[i : i + _PATTERN] for i, x in enumerate(transfers)}

    def fits(self, bucket: Sequence[JaxprEqn], transfer: JaxprEqn) -> bool:
        """A bucket also ends where the layers repeat, so that equal layers share their code."""
        used = self._offsets[bucket[-1]] + self._sizes[bucket[-1]] - self._offsets[bucket[0]]
        if not used:
            return True
        if used >= self._capacity / 2 and self._patterns[transfer] == self._patterns[bucket[0]]:
            return False
        return used + self._sizes[transfer] <= self._capacity


class Buckets:
    """Sizes and writes the buckets of a whole program. Equal layers share the trace of theirs."""

    def __init__(self, program: Jaxpr, axes: Axes):
        self.axes, self.has_collectives = axes, containing(is_collective)
        self._merged: dict[Hashable, ClosedJaxpr] = {}
        mapped = (
            x for x in equations_in(program) if kind_of(x) not in (None, Kind.IMPLICIT_REDUCE)
        )
        largest, limit = max(map(_size_of, mapped), default=0), axes.backend.bucket_bytes
        self._capacity = min(limit, _OVER_LARGEST * largest)
        self._small = _SMALL * limit if largest > limit else 0

    def has_collectives_in(self, eqn: JaxprEqn) -> bool:
        """Whether an equation is a call, a loop or a branch that has some."""
        return any(map(self.has_collectives, inner_jaxprs(eqn)))

    def in_each_region(
        self, program: ClosedJaxpr, rewrite: Callable[[ClosedJaxpr], Region]
    ) -> ClosedJaxpr:
        """Rewrites a program, and then each call, loop and branch in it that has collectives."""
        inner = functools.partial(self.in_each_region, rewrite=rewrite)
        return rewrite_bodies(rewrite(program).as_body_of(program), inner, self.has_collectives)

    def stream(self, region: Region, kind: Kind, small: bool) -> Stream:
        """Small transfers have their own stream, unless they can join a large one uncopied."""
        transfers = [eqn for eqn in region.eqns if kind_of(eqn) is kind]
        if not self.axes.backend.combines_collectives:
            return Stream(
                [x for x in transfers if (_size_of(x) < self._small) == small], self._capacity
            )
        share = sum(map(_size_of, transfers)) / _FEWEST
        capacity = min(self._capacity, max(share, _LEAST_BYTES))
        return Stream([] if small else transfers, capacity, _SMALL * min(capacity, _LEAST_BYTES))

    def write(
        self, writer: Writer, bucket: Sequence[JaxprEqn], operands: Sequence[Atom]
    ) -> list[Atom]:
        """Adds one transfer that does the work of all, and returns the results of all."""
        key = tuple(map(signature, bucket))
        if key not in self._merged:
            self._merged[key] = self._merge(bucket)
        return writer.call(self._merged[key], operands, bucket[0])

    def _merge(self, bucket: Sequence[JaxprEqn]) -> ClosedJaxpr:
        maps = [eqn.params["jaxpr"].eqns[0].params for eqn in bucket]
        specs = (tuple(x for params in maps for x in params[n]) for n in ("in_specs", "out_specs"))
        local = functools.partial(coalesced, [x["jaxpr"] for x in maps], self.axes.backend)
        transfers = [x for eqn in bucket for x in eqn.params["transfers"]]
        with bucket[0].ctx.manager:
            merged = functools.partial(
                bind_transfers, transfers, self.axes.per_device(local, *specs)
            )
            return jax.make_jaxpr(merged)(*types_of(operands_of(bucket)))


def signature(transfer: JaxprEqn) -> Hashable:
    """Equal for transfers that do the same to their operands."""
    return transfer.params["transfers"], tuple(types_of(transfer.invars))


def operands_of(bucket: Sequence[JaxprEqn]) -> list[Atom]:
    return [atom for transfer in bucket for atom in transfer.invars]


def results_of(bucket: Sequence[JaxprEqn]) -> list[Var]:
    return [var for transfer in bucket for var in transfer.outvars]


def _size_of(transfer: JaxprEqn) -> int:
    """The bytes of its gathered or unreduced arrays on one device."""
    body = transfer.params["jaxpr"].eqns[0].params["jaxpr"]
    return max(
        sum(aval.size * aval.dtype.itemsize for aval in types_of(atoms))
        for atoms in (body.invars, body.outvars)
    )
