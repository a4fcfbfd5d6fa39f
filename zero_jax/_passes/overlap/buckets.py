"""Sorts a region's transfers into streams, and says where each stream's buckets end."""

import functools
import itertools
from collections.abc import Sequence

from jax.extend.core import Jaxpr, JaxprEqn, subjaxprs

from zero_jax._core.mesh import Axes
from zero_jax._jaxpr.interpret import scope_of
from zero_jax._jaxpr.rewrite import Region, types_of
from zero_jax._passes.overlap.transfers import kind_of
from zero_jax._sharding.collectives import WHOLE

# Sharing a collective costs two copies and saves its latency. That pays up to about these sizes:
# a latency is tens of microseconds between accelerators, and milliseconds between CPU processes.
_BUCKET_BYTES, _CPU_BUCKET_BYTES = 2 * 2**20, 32 * 2**20
# The largest weight must fit whole in any case. The margin is for its bias.
_OVER_LARGEST = 1.25
# Between weights that overflow a bucket, leaves below this share of one could not meet each other.
_SMALL = 1 / 32
# So many equal shapes in a row are taken for the same place in another layer.
_PATTERN = 4


class Stream:
    """Transfers of one kind, in the order of their use."""

    def __init__(self, transfers: list[JaxprEqn], capacity: float):
        self.transfers, self._capacity = transfers, capacity
        self._sizes = {transfer: _size_of(transfer) for transfer in transfers}
        totals = itertools.accumulate(self._sizes.values(), initial=0)
        self._offsets = dict(zip(transfers, totals, strict=False))
        types = [types_of(transfer.invars) for transfer in transfers]
        self._patterns = {x: types[i : i + _PATTERN] for i, x in enumerate(transfers)}

    def fits(self, bucket: Sequence[JaxprEqn], transfer: JaxprEqn) -> bool:
        """A bucket also ends where the layers repeat, so that equal layers share their code."""
        used = self._offsets[bucket[-1]] + self._sizes[bucket[-1]] - self._offsets[bucket[0]]
        if used >= self._capacity / 2 and self._patterns[transfer] == self._patterns[bucket[0]]:
            return False
        return used + self._sizes[transfer] <= self._capacity


class Sorter:
    """Sizes the buckets for a whole program."""

    def __init__(self, program: Jaxpr, axes: Axes):
        @functools.cache
        def largest(jaxpr: Jaxpr) -> int:
            maps = (eqn for eqn in jaxpr.eqns if eqn.primitive.name == "shard_map")
            sizes = [_size_of(eqn) for eqn in maps if kind_of(eqn) or scope_of(eqn) == WHOLE]
            return max([*sizes, *map(largest, subjaxprs(jaxpr))], default=0)

        limit = _CPU_BUCKET_BYTES if axes.on_cpu else _BUCKET_BYTES
        self._capacity = min(limit, _OVER_LARGEST * largest(program))
        self._small = _SMALL * limit if largest(program) > limit else 0

    def stream(self, region: Region, kind: str, small: bool) -> Stream:
        transfers = (eqn for eqn in region.eqns if kind_of(eqn) == kind)
        return Stream(
            [x for x in transfers if (_size_of(x) < self._small) == small], self._capacity
        )


def _size_of(transfer: JaxprEqn) -> int:
    """The bytes of its whole arrays on one device."""
    body = transfer.params["jaxpr"]
    return max(
        sum(aval.size * aval.dtype.itemsize for aval in types_of(atoms))
        for atoms in (body.invars, body.outvars)
    )
