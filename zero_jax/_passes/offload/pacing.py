"""Ties fetches and stores to the progress of the computation, so that few are on the device.

Left alone, the compiler may fetch every weight at the start, merge the fetches of the two passes,
and put off every store until the end. A barrier with an activation holds each to its place.
"""

import bisect
import functools
import itertools
from collections.abc import Sequence

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from zero_jax._core.backend import Backend
from zero_jax._jaxpr import compat
from zero_jax._jaxpr.graph import Graph
from zero_jax._jaxpr.interpret import aval_of
from zero_jax._jaxpr.primitives import HINTS, MOVEMENT, operation_of
from zero_jax._jaxpr.rewrite import Region, Writer, is_barrier, rewrite_bodies, variables
from zero_jax._jaxpr.subjaxprs import Construct, construct_of, containing, inner_jaxprs, with_bodies
from zero_jax._passes.offload.moves import (
    bytes_of,
    is_fetch,
    is_move,
    is_on_host,
    is_store,
    with_moves_inlined,
    without_dead_code,
    write_pipelined,
)

# A bucket holds a typical weight, and its bias or scales.
_OVER_TYPICAL = 1.25


def prefetch_weights(program: ClosedJaxpr, backend: Backend) -> ClosedJaxpr:
    """Starts each bucket of fetches, or each layer of a scan, when the one before is in use."""
    program = without_dead_code(program)
    program = with_moves_inlined(program).as_body_of(program)
    writer = Writer()
    for eqn in program.eqns:
        if stacks := _fetched_stacks(eqn):
            write_pipelined(writer, eqn, stacks)
        else:
            writer.add(eqn)
    region = writer.region(program.jaxpr.outvars)
    if backend.barriers_span_memories:
        region = _with_fetches_paced(region)
    return rewrite_bodies(
        region.as_body_of(program),
        lambda body: prefetch_weights(body, backend),
        containing(is_move),
    )


def pace_stores(program: ClosedJaxpr, backend: Backend) -> ClosedJaxpr:
    """Has each bucket of gradients leave while the next is computed, and be gone by its end."""
    return _with_stores_paced(program) if backend.barriers_span_memories else program


def _with_stores_paced(program: ClosedJaxpr, carries: int | None = None) -> ClosedJaxpr:
    region, writer = Region.of(program), Writer()
    progress = _Progress(region)
    # What a scan stacks is left alone: past a barrier, XLA would not put the stack on the host.
    results = variables(region.results[:carries])
    returned = {progress.source(x)[0] for x in results if is_on_host(x)}
    # The store of one layer ends where that is written into its stack.
    writes = (x for x in region.eqns if x.primitive is lax.dynamic_update_slice_p)
    ends = {x: x for x in returned} | {
        x.invars[1]: x.outvars[0] for x in writes if is_on_host(x.invars[1])
    }
    stores = [x for x in region.eqns if is_store(x) and x.outvars[0] in ends]
    pairs = itertools.pairwise(_buckets(stores))
    due = {following[-1]: [ends[x.outvars[0]] for x in bucket] for bucket, following in pairs}
    for eqn in region.eqns:
        if eqn in due and (activation := progress.at(eqn)):
            unread = (
                x
                for x in due[eqn]
                if x in returned or progress.last_read(x) > progress.position[eqn]
            )
            writer.join([activation, *unread], [], eqn)
        if any(map(containing(is_store), inner_jaxprs(eqn))):
            own = compat.scan_arity(eqn)[1] if construct_of(eqn) is Construct.SCAN else None
            writer.add(with_bodies(eqn, functools.partial(_with_stores_paced, carries=own)))
        else:
            writer.add(eqn)
    return writer.region(region.results).as_body_of(program)


def _fetched_stacks(eqn: JaxprEqn) -> list[int]:
    """The operands of a scan that are offloaded stacks, and whose layers its body fetches whole."""
    if construct_of(eqn) is not Construct.SCAN or eqn.params["length"] < 2:
        return []
    stacks = range(sum(compat.scan_arity(eqn)), len(eqn.invars))
    if not (stacks := [i for i in stacks if is_on_host(eqn.invars[i])]):  # type: ignore[assignment]
        return []
    body = eqn.params["jaxpr"]
    region = with_moves_inlined(body)
    graph = _Progress(region)
    others = [x for x in region.eqns if not (is_fetch(x) or _passes_on(x))]
    read = variables([*region.results, *(atom for x in others for atom in x.invars)])
    stay = {graph.source(var)[0] for var in read if is_on_host(var)}
    return [i for i in stacks if body.jaxpr.invars[i] not in stay]


def _with_fetches_paced(region: Region) -> Region:
    progress, writer = _Progress(region), Writer()
    fetches = filter(is_fetch, region.eqns)
    routes = {eqn: progress.source(x, True) for eqn in fetches for x in variables(eqn.invars)}
    # What the program itself has stored, or slices by a loop's index, is paced by that.
    weights = [x for x, (source, _) in routes.items() if source not in progress.producer]
    buckets = _buckets(weights)
    starts = {bucket[0]: following for bucket, following in itertools.pairwise(buckets)}
    moved: set[JaxprEqn] = set()
    for eqn in region.eqns:
        if eqn in starts and (activation := progress.at(eqn)):
            sources = list(dict.fromkeys(routes[fetch][0] for fetch in starts[eqn]))
            held = dict(zip(sources, writer.join([activation], sources, eqn), strict=True))
            for fetch in starts[eqn]:
                moved.add(fetch)
                source, steps = routes[fetch]
                value = held[source]
                for step in [*steps, fetch]:
                    alone = Region([step], [*step.outvars])
                    (value,) = writer.copy(alone, {step.invars[0]: value})  # type: ignore[dict-item]
                writer.replace(fetch.outvars, [value])
        if eqn not in moved:
            writer.add(eqn)
    return writer.region(region.results).pruned()


def _buckets(moves: Sequence[JaxprEqn]) -> list[list[JaxprEqn]]:
    """Groups consecutive moves. Half of all bytes are in arrays no larger than a typical one."""
    sizes = sorted(bytes_of(eqn.outvars[0]) for eqn in moves)
    if not sizes:
        return []
    totals = list(itertools.accumulate(sizes))
    capacity = _OVER_TYPICAL * sizes[bisect.bisect_left(totals, totals[-1] / 2)]
    buckets: list[list[JaxprEqn]] = []
    used = capacity
    for eqn in moves:
        if (used := used + bytes_of(eqn.outvars[0])) > capacity or not buckets:
            buckets.append([])
            used = bytes_of(eqn.outvars[0])
        buckets[-1].append(eqn)
    return buckets


def _passes_on(eqn: JaxprEqn) -> bool:
    return is_barrier(eqn) or operation_of(eqn) in HINTS


class _Progress(Graph):
    """A region's graph with its longest chain of values, which every part of the model is on."""

    def __init__(self, region: Region):
        super().__init__(region.eqns)
        depth: dict[Var, int] = {}
        before: dict[Var, Var | None] = {}
        for eqn in region.eqns:
            operands = filter(_can_be_awaited, variables(eqn.invars))
            deepest = max(operands, key=lambda var: depth.get(var, 0), default=None)
            for i, var in enumerate(eqn.outvars):
                own = eqn.invars[i] if is_barrier(eqn) else deepest
                if _can_be_awaited(var):
                    before[var] = own if isinstance(own, Var) else None
                    depth[var] = depth.get(before[var], 0) + 1  # type: ignore[arg-type]
        chain, last = [], max(depth, key=depth.__getitem__, default=None)
        while last is not None:
            chain.append(last)
            last = before.get(last)
        self._chain = chain[::-1]

    def at(self, eqn: JaxprEqn) -> Var | None:
        """The value of the chain that is known before an equation, and read from there on."""
        i = bisect.bisect_left(self._chain, self.position[eqn], key=self.defined_at)
        return self._chain[i - 1] if 0 < i < len(self._chain) else None

    def source(self, var: Var, past_slices: bool = False) -> tuple[Var, list[JaxprEqn]]:
        """The offloaded array that `var` is a view of, and the steps from it, without barriers."""
        steps = []
        while eqn := self.producer.get(var):
            is_slice = past_slices and operation_of(eqn) in MOVEMENT and len(eqn.invars) == 1
            if not (_passes_on(eqn) or (is_slice and len(eqn.outvars) == 1)):
                break
            steps += [] if is_barrier(eqn) else [eqn]
            var = eqn.invars[eqn.outvars.index(var)]  # type: ignore[assignment]
        return var, steps[::-1]


def _can_be_awaited(var: Var) -> bool:
    aval = aval_of(var)
    is_array = isinstance(aval, jax.core.ShapedArray) and aval.dtype != jax.dtypes.float0
    return is_array and aval.size > 0 and not is_on_host(var)
