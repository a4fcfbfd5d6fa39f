"""Runs an optimizer whose state is in host memory, a piece at a time.

The update is traced as if everything were on the device. Where one weight's share of it is
elementwise, as with Adam, it becomes a loop that fetches a slice, updates it and writes it back in
place. Any other array, such as a master under LAMB or Muon, is fetched whole.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from zero_jax._core.memory import Tier, move, tier_of, to_device
from zero_jax._jaxpr.graph import Graph
from zero_jax._jaxpr.interpret import (
    Op,
    aval_of,
    bind_with_source,
    run_equations,
    shape_of,
)
from zero_jax._jaxpr.primitives import ELEMENTWISE, operation_of
from zero_jax._passes.update.context import Group, UpdateContext
from zero_jax._sharding.layout import Layout

# A slice of one array is about this share of all that is offloaded, within these bounds in
# elements: the lower spares small arrays a loop, and the upper caps the device memory of a slice.
_SLICE_SHARE, _SLICE_BOUNDS = 1 / 256, (2**14, 2**22)
# TPUs store the second-last dimension in tiles, which a slice of host memory must not split.
_TILE_ROWS = 16
_INIT_ELEMENTS = 2**28  # A GiB of float32.


def stream_offloaded_state(program: ClosedJaxpr, context: UpdateContext) -> ClosedJaxpr:
    """Has a program without calls take and return its offloaded arrays where they are kept."""
    if not context.offloaded:
        return program
    return jax.make_jaxpr(lambda *args: _run(program, args, context.offloaded))(*context.types)


def init_groups(layouts: Sequence[Layout]) -> list[list[int]]:
    """Divides the arrays of a new state, since a program makes them on the device first."""
    found: list[list[int]] = [[]]
    held = 0
    for i, layout in enumerate(layouts):
        size = math.prod(_local_shape(layout)) if layout.is_offloaded else 0
        if held and held + size > _INIT_ELEMENTS:
            found.append([])
            held = 0
        found[-1].append(i)
        held += size
    return found


def _run(closed: ClosedJaxpr, args: Sequence[Any], groups: Sequence[Group]) -> list[Any]:
    jaxpr = closed.jaxpr
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args], strict=True))
    tiers = {i: group.layout.tier for group in groups for i in group.arrays}
    offloaded = sum(math.prod(_local_shape(g.layout)) * len(g.arrays) for g in groups)
    size = min(max(offloaded * _SLICE_SHARE, _SLICE_BOUNDS[0]), _SLICE_BOUNDS[1])
    sliced = [group for group in groups if _slicing(group.layout, size)]
    program = _Program(closed, sliced)
    while (narrower := [program.elementwise_part(*x) for x in enumerate(sliced)]) != sliced:
        sliced = narrower
        program = _Program(closed, sliced)
    owners = program.owners

    def fetching(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        return bind_with_source(eqn, list(map(to_device, operands)))

    def remains(eqn: JaxprEqn) -> bool:
        return not any(var in env or owners[var] is not None for var in eqn.outvars)

    run_equations((x for x in jaxpr.eqns if not _owners_of(x, owners)), env, step=fetching)
    for index, group in enumerate(sliced):
        if group.arrays and (slicing := _slicing(group.layout, size)):
            env.update(program.stream(index, group, slicing, env))
    rest = (x for x in jaxpr.eqns if _owners_of(x, owners) and remains(x))
    results = run_equations(rest, env, jaxpr.outvars, fetching)
    return [move(x, tiers.get(i, Tier.DEVICE)) for i, x in enumerate(results)]


def _owners(closed: ClosedJaxpr, groups: Sequence[Group]) -> dict[Var, int | None]:
    """For each value that needs host memory: the one group that gives it elementwise, or None."""
    invars = closed.jaxpr.invars
    owners: dict[Var, int | None] = {invars[i]: n for n, g in enumerate(groups) for i in g.arrays}
    for eqn in closed.jaxpr.eqns:
        if sources := _owners_of(eqn, owners):
            alone = len(sources) == 1 and _is_elementwise(eqn)
            owners.update(dict.fromkeys(eqn.outvars, sources.pop() if alone else None))
    return owners


def _owners_of(eqn: JaxprEqn, owners: dict[Var, int | None]) -> set[int | None]:
    return {owners[x] for x in eqn.invars if isinstance(x, Var) and x in owners}


def _is_elementwise(eqn: JaxprEqn) -> bool:
    if operation_of(eqn) not in ELEMENTWISE and eqn.primitive is not lax.sharding_constraint_p:
        return False
    return all(shape_of(x) == shape_of(eqn.outvars[0]) or _is_scalar(x) for x in eqn.invars)


def _is_total(eqn: JaxprEqn) -> bool:
    return eqn.primitive is lax.reduce_sum_p and shape_of(eqn.outvars[0]) == ()


def _is_scalar(atom: Var | Literal) -> bool:
    return math.prod(shape_of(atom)) == 1


def _local_shape(layout: Layout) -> tuple[int, ...]:
    return layout.axes.sharding(layout.spec).shard_shape(layout.padded_shape)


def _slicing(layout: Layout, size: float) -> tuple[int, int] | None:
    """The dimension and length of the largest slice of a shard within `size`, or the smallest."""
    shape = _local_shape(layout)
    if not layout.even or math.prod(shape) <= size:
        return None
    slices = {
        (dim, length): math.prod(shape) // shape[dim] * length
        for dim in range(len(shape) - 1)
        for length in range(1, shape[dim])
        if shape[dim] % length == 0 and (dim < len(shape) - 2 or length % _TILE_ROWS == 0)
    }
    return min(slices, key=lambda s: (max(slices[s], size), s[0], -s[1]), default=None)


class _Program(Graph):
    """An update, with the group that each of its values belongs to."""

    def __init__(self, closed: ClosedJaxpr, groups: Sequence[Group]):
        super().__init__(closed.eqns)
        owners = _owners(closed, groups)
        self.jaxpr, self.owners = closed.jaxpr, owners
        # Values that something reads other than a total or their group's elementwise equations.
        self.escaping = {
            x
            for eqn in self.jaxpr.eqns
            for x in eqn.invars
            if isinstance(x, Var) and x in owners
            if not eqn.outvars or (owners[eqn.outvars[0]] is None and not _is_total(eqn))
        }

    def elementwise_part(self, index: int, group: Group) -> Group:
        """Drops from a group the arrays that something needs whole."""

        def streams(i: int) -> bool:
            result = self.jaxpr.outvars[i]
            made_here = isinstance(result, Var) and result in self.producer
            whole = self.jaxpr.invars[i] in self.escaping
            return made_here and self.owners.get(result) == index and not whole  # type: ignore[arg-type]

        return Group(group.layout, {i: reuse for i, reuse in group.arrays.items() if streams(i)})

    def stream(
        self, index: int, group: Group, slicing: tuple[int, int], env: dict[Var, Any]
    ) -> dict[Var, Any]:
        """Computes, slice by slice, every value of a group that the rest of the program needs."""
        jaxpr, layout, (dim, length) = self.jaxpr, group.layout, slicing
        needed = self.escaping | {x for x in jaxpr.outvars if isinstance(x, Var)}
        results = [x for x in self.producer if x in needed and self.owners.get(x) == index]
        totals: dict[Var, Any] = {
            eqn.outvars[0]: eqn.invars[0]
            for eqn in jaxpr.eqns
            if _is_total(eqn) and _owners_of(eqn, self.owners) == {index}
        }
        equations, roots = self.backward_slice([*results, *totals.values()], self._is_sliced)
        targets = self._targets(group, results, roots)
        roots = list(dict.fromkeys([*roots, *targets.values()]))
        shape = _local_shape(layout)
        slice_shape = (*shape[:dim], length, *shape[dim + 1 :])

        def local(*arrays: Any) -> list[Any]:
            given = dict(zip(roots, arrays, strict=True))

            def body(i: jax.Array, carry: Any) -> Any:
                buffers, sums = dict(zip(results, carry[0], strict=True)), carry[1]
                values = given | {target: buffers[result] for result, target in targets.items()}
                for var in (var for var in roots if not _is_scalar(var)):
                    values[var] = to_device(
                        lax.dynamic_slice_in_dim(values[var], i * length, length, dim)
                    )
                run_equations(equations, values, step=functools.partial(_on_slice, slice_shape))
                return (
                    [
                        lax.dynamic_update_slice_in_dim(
                            x, move(values[result], tier_of(x)), i * length, dim
                        )
                        for result, x in buffers.items()
                    ],
                    [x + values[var].sum() for x, var in zip(sums, totals.values(), strict=True)],
                )

            buffers = [
                given[targets[r]] if r in targets else jnp.zeros(shape, aval_of(r).dtype)
                for r in results
            ]
            zeros = [jnp.zeros((), aval_of(total).dtype) for total in totals]
            buffers, sums = lax.fori_loop(0, shape[dim] // length, body, (buffers, zeros))
            return [*buffers, *lax.psum(sums, sum(layout.entries, ()))]

        in_specs = tuple(jax.P() if _is_scalar(x) else layout.spec for x in roots)
        out_specs = [layout.spec] * len(results) + [jax.P()] * len(totals)
        arrays = layout.axes.per_device(local, in_specs, out_specs)(*(env[x] for x in roots))
        return dict(zip([*results, *totals], arrays, strict=True))

    def _targets(
        self, group: Group, results: Sequence[Var], roots: Sequence[Var]
    ) -> dict[Any, Var]:
        """For each result, an array that it can overwrite as the loop finishes reading it."""
        outvars, invars = self.jaxpr.outvars, self.jaxpr.invars
        targets = {outvars[i]: invars[i] for i, reuse in group.arrays.items() if reuse}
        spare = [x for x in roots if x not in self.owners and not _is_scalar(x)]
        spare = [x for x in spare if x not in invars]  # Some may be on the host.
        for result in results:
            fitting = [x for x in spare if aval_of(x).dtype == aval_of(result).dtype]
            if result not in targets and fitting:
                targets[result] = spare.pop(spare.index(fitting[0]))
        return targets

    def _is_sliced(self, eqn: JaxprEqn) -> bool:
        return eqn.outvars[0] in self.owners or _can_repeat(eqn)


def _can_repeat(eqn: JaxprEqn) -> bool:
    """Whether a device array, such as a clipped gradient, is cheaper to make slice by slice."""
    if _is_scalar(eqn.outvars[0]) or eqn.primitive is lax.sharding_constraint_p:
        return False
    is_fill = eqn.primitive is lax.broadcast_in_dim_p and _is_scalar(eqn.invars[0])
    return is_fill or _is_elementwise(eqn)


def _on_slice(shape: tuple[int, ...], eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    if eqn.primitive is lax.broadcast_in_dim_p:
        return Op.of(eqn).updated(shape=shape)(*operands)
    return operands if eqn.primitive is lax.sharding_constraint_p else Op.of(eqn)(*operands)
