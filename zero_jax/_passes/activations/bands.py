"""Gives attention the savings of a fused kernel (Dao, arXiv:2307.08691), in ordinary operations.

The queries run in bands, each on just the keys that its mask may show. The softmax divides after
the last matmul, where there are far fewer numbers. And derivatives are not masked.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, Var

from zero_jax._core.mesh import Axes
from zero_jax._jaxpr.dimensions import dimension_map
from zero_jax._jaxpr.interpret import settings, shape_of, source_of
from zero_jax._jaxpr.notes import annotate
from zero_jax._jaxpr.primitives import operation_of
from zero_jax._jaxpr.slicing import Axis, Slice
from zero_jax._passes.activations.attention import MOVES, Attention, Matcher
from zero_jax._passes.activations.bounds import Range, bounds
from zero_jax._passes.activations.emit import Env, Replay
from zero_jax._passes.activations.program import BANDED, Program, Scope
from zero_jax._passes.activations.regions import Region, in_units

# Bands start and end at multiples of a matmul unit's size. Thinner ones would leave it idle.
_ALIGNMENT, _THINNEST = 128, 512
# Each band is compiled: so many for one attention, and for all that are not in a loop together.
_MOST, _MOST_IN_ALL = 8, 64
_UNDERFLOW = 1000  # The exponential of a score so far below the largest is 0, even in float64.
_WORTHWHILE = 0.9  # The share of the scores that may be left.


class Span(NamedTuple):
    axis: Axis
    start: int
    stop: int


class Band(NamedTuple):
    """Some queries and their keys. With no `queries`, it is the whole.

    `floor` is what the largest score of each query is at least.
    """

    keys: Span
    queries: Span | None = None
    floor: float = -np.inf


class Banded(Replay):
    """Runs a program with its attention in bands."""

    def __init__(self, program: Program, axes: Axes):
        super().__init__(program)
        matchers = {scope: Matcher(program, scope, axes) for scope, _ in program.root.runs()}
        found = {scope: list(matcher) for scope, matcher in matchers.items()}
        most = min(max(_MOST_IN_ALL // max(sum(map(len, found.values())), 1), 2), _MOST)
        self.plans = {
            x.region: (x, _bands(program, matchers[scope], x, most))
            for scope in found
            for x in found[scope]
        }
        self._units = {
            scope: in_units(scope.nodes, [x.region for x in found[scope]]) for scope in found
        }

    def parts(self, scope: Scope) -> Sequence[Any]:
        return self._units[scope]

    def region(self, region: Region, env: Env) -> list[Any]:
        attention, bands = self.plans[region]
        edges = {x: env[x] for x in region.reads}
        if bands[0].queries is None:
            return [self._band(attention, bands[0], edges)]
        last = attention.path[-1][0].eqn
        (cut,) = bands[0].queries.axis.factors[last].results
        assert cut is not None
        with source_of(last), settings(last.ctx):
            is_data = (x for x in edges if self.program.facts[x].is_data and shape_of(x))
            edges |= {x: annotate(edges[x], BANDED) for x in is_data}
            parts = [annotate(self._band(attention, band, edges), BANDED) for band in bands]
            return [lax.concatenate(parts, cut.dim)]

    def _band(self, attention: Attention, band: Band, edges: Env) -> Any:
        spans = [
            span
            for span in (band.keys, band.queries)
            if span and span.stop - span.start < span.axis.length
        ]
        slices = [Slice(axis, stop - start) for axis, start, stop in spans]
        env, (division, _), mask = dict(edges), attention.path[0], attention.mask
        for node in attention.region.nodes:
            eqn = node.eqn
            operands = [x.val if isinstance(x, Literal) else env[x] for x in eqn.invars]
            with source_of(eqn), settings(eqn.ctx):
                for axis, start, stop in (x for x in spans if eqn in x.axis.factors):
                    for i, cut in enumerate(axis.factors[eqn].operands):
                        if cut and jnp.shape(operands[i])[cut.dim] == axis.length:
                            operands[i] = lax.slice_in_dim(operands[i], start, stop, axis=cut.dim)
            if node is division:
                results = operands[:1]
            elif mask and eqn is mask.eqn and mask.fill < band.floor - _UNDERFLOW:
                with source_of(eqn), settings(eqn.ctx):
                    results = [_hide(mask.shown, *operands)]
            else:
                results = self.program.slicer.bind(eqn, operands, slices)
            env.update(zip(node.writes, results, strict=True))
        return self._divided(attention, env, [x for x in slices if x.axis is not attention.keys])

    def _divided(self, attention: Attention, env: dict[Var, Any], queries: list[Slice]) -> Any:
        """The totals move as the shares did, as if there were one key."""
        *steps, (last, position) = attention.path
        with source_of(steps[0][0].eqn), settings(last.eqn.ctx):
            total = jnp.expand_dims(env[attention.total], attention.key_dim)
            # A query that sees no key has NaN for shares, which the model may replace with zeros.
            total = jnp.where(jnp.isnan(total), 1, total)
            for node in (node for node, _ in steps if operation_of(node.eqn) in MOVES):
                slices = [*queries, Slice(attention.keys, 1)]
                (total,) = self.program.slicer.bind(node.eqn, [total], slices)
            weighted, targets = env[last.writes[0]], dimension_map(last.eqn, position)
            kept = sorted((to, dim) for dim, to in enumerate(targets) if to is not None)
            summed = [dim for dim, to in enumerate(targets) if to is None]
            total = jnp.transpose(total, [*(dim for _, dim in kept), *summed])
            total = jnp.squeeze(total, range(len(kept), total.ndim))
            total = jnp.expand_dims(total, sorted(set(range(weighted.ndim)) - set(targets)))
            wide = jnp.promote_types(weighted.dtype, jnp.float32)
            return (weighted.astype(wide) / total.astype(wide)).astype(weighted.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _hide(shown: int, which: jax.Array, *cases: jax.Array) -> jax.Array:
    """A mask that the backward pass need not apply, as what it hides has a share of exactly 0."""
    return lax.select_n(which, *cases)


@_hide.defjvp
def _hide_jvp(shown: int, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    return _hide(shown, *primals), tangents[1 + shown]


def _bands(program: Program, matcher: Matcher, attention: Attention, most: int) -> list[Band]:
    """Along the dimension that leaves the fewest scores, or else the whole as one."""
    keys, last = attention.keys, attention.path[-1][0].eqn
    best, least = [Band(Span(keys, 0, keys.length))], _WORTHWHILE
    for dim, length in enumerate(shape_of(attention.scores)):
        count = min(length // _THINNEST, most)
        if dim == attention.key_dim or count < 2:
            continue
        queries = matcher.axis(attention.region, attention.scores, dim)
        if not queries or last not in queries.factors:
            continue
        if any(factor.reduces for factor in queries.factors.values()):
            continue
        size, floors = (
            -(-length // (count * _ALIGNMENT)) * _ALIGNMENT,
            _floors(program, attention, dim),
        )
        spans = [Span(queries, i, min(i + size, length)) for i in range(0, length, size)]
        lows = {x.start: floors[x.start : x.stop].min() for x in spans}
        bands = [
            Band(_shown(program, attention, dim, x, lows[x.start]), x, lows[x.start]) for x in spans
        ]
        left = sum((a.stop - a.start) * (b.stop - b.start) for a, b, _ in bands if b)
        if (share := left / length / keys.length) < least:
            best, least = bands, share
    return best


def _floors(program: Program, attention: Attention, dim: int) -> np.ndarray:
    """What each query's largest score is at least. If all are masked, all keys get a share."""
    length, n_keys = shape_of(attention.scores)[dim], attention.keys.length
    queries = np.arange(length)
    floors = np.full(length, -np.inf)
    for own in (queries, queries + n_keys - length, 0 * queries):
        key = np.clip(own, 0, n_keys - 1)
        indices = {dim: Range(queries, queries), attention.key_dim: Range(key, key)}
        floors = np.maximum(
            floors, bounds(program, attention.scores, indices, attention.product).low
        )
    return floors


def _shown(program: Program, attention: Attention, dim: int, queries: Span, floor: float) -> Span:
    """From the first to the last block of keys that may get a share from one of the queries."""
    starts = np.arange(0, attention.keys.length, _ALIGNMENT)
    stops = np.minimum(starts + _ALIGNMENT, attention.keys.length)
    indices = {
        dim: Range(queries.start, queries.stop - 1),
        attention.key_dim: Range(starts, stops - 1),
    }
    highest = np.broadcast_to(
        bounds(program, attention.scores, indices, attention.product).high, starts.shape
    )
    shown = np.flatnonzero(highest >= floor - _UNDERFLOW)
    return Span(attention.keys, int(starts[shown[0]]), int(stops[shown[-1]]))
