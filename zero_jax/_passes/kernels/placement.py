"""Chooses the axes of a kernel's grid that the devices share out, and runs it under `shard_map`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from zero_jax._core.mesh import Axes, Names
from zero_jax._jaxpr.interpret import shape_of
from zero_jax._passes.gather.batch import BatchDims
from zero_jax._passes.kernels import grid
from zero_jax._passes.kernels.grid import Division, UnprovenError

# The batch dimensions of a value, or None if it does not depend on the batch at all.
Rows = BatchDims | None


class Cut(NamedTuple):
    """The axis of the grid that is shared out over one of `Axes.splits`."""

    split: int
    axis: int
    division: Division


def has_rows(eqn: JaxprEqn, rows: Sequence[Rows], axes: Axes) -> list[bool]:
    """Which operands are taken to have their rows on different devices."""
    count = axes.size(axes.splits[0])
    return [
        count > 1 and dims is not None and 0 in dims and shape_of(x)[dims[0]] % count == 0
        for x, dims in zip(eqn.invars, rows, strict=True)
    ]


def choose_cuts(call: JaxprEqn, rows: Sequence[Rows], axes: Axes) -> list[Cut]:
    """Raises `UnprovenError` if the rows cannot stay where they are.

    The batch dimensions only choose among proven cuts, so a wrong guess changes no result.
    """
    cuts: list[Cut] = []
    if all(dims is None for dims in rows):
        return cuts
    for split, names in enumerate(axes.splits):
        if axes.size(names) == 1:
            continue
        votes = {
            axis: sum(
                (dims or {}).get(split) in selected
                for dims, selected in zip(rows, grid.selected_dims(call, axis), strict=True)
            )
            for axis in range(len(call.params["grid_mapping"].grid))
        }
        # Any other cut, such as by heads for a sharded sequence, is better than a gather.
        must_match = split == 0 and any(has_rows(call, rows, axes))
        errors = []
        for axis in sorted(votes, key=lambda axis: -votes[axis]):
            if must_match and not votes[axis]:
                break
            try:
                cuts.append(_cut(call, split, axis, cuts, axes))
                break
            except UnprovenError as error:
                errors.append(error)
        if must_match and not cuts:
            raise errors[0] if errors else UnprovenError("no axis of its grid selects the rows")
    return cuts


def _cut(call: JaxprEqn, split: int, axis: int, earlier: Sequence[Cut], axes: Axes) -> Cut:
    sharing = [cut for cut in earlier if cut.axis == axis]
    names = [name for x in (*(cut.split for cut in sharing), split) for name in axes.splits[x]]
    division = grid.divide(call, axis, axes.size(tuple(names)))
    if any(cut.division != division for cut in sharing):
        raise UnprovenError("its rows and its sequence cannot both be divided")
    return Cut(split, axis, division)


def rows_of_results(call: JaxprEqn, cuts: Sequence[Cut]) -> list[BatchDims]:
    return [
        {cut.split: dim for cut in cuts if (dim := cut.division.results[i]) is not None}
        for i in range(len(call.outvars))
    ]


def run(call: JaxprEqn, cuts: Sequence[Cut], axes: Axes, operands: Sequence[Any]) -> list[Any]:
    """Runs a `pallas_call` with every mesh axis manual, which its compiler may require."""
    n_in, parts = len(call.invars), dict.fromkeys((cut.axis for cut in cuts), 1)
    shapes = list(map(shape_of, (*call.invars, *call.outvars)))
    entries: list[list[Names]] = [[()] * len(shape) for shape in shapes]
    unreduced: list[Names] = [()] * len(shapes)
    for split, axis, division in cuts:
        parts[axis] *= axes.size(axes.splits[split])
        for i, dim in enumerate(division.operands + division.results):
            if dim is None:
                unreduced[i] += axes.splits[split]
            else:
                entries[i][dim] += axes.splits[split]
    local_shapes = [
        tuple(size // axes.size(names) for size, names in zip(*pair, strict=True))
        for pair in zip(shapes, entries, strict=True)
    ]
    sums = unreduced[n_in:]

    def local(*parts_of_operands: Any) -> list[Any]:
        results = grid.local_call(call, parts, local_shapes)(*parts_of_operands)
        return [x[None] if names else x for x, names in zip(results, sums, strict=True)]

    # The terms of a sum leave unreduced, so that the compiler may scatter it.
    out_entries = [
        [names, *x] if names else x for x, names in zip(entries[n_in:], sums, strict=True)
    ]
    specs = tuple(map(axes.spec, entries[:n_in])), list(map(axes.spec, out_entries))
    with axes.auto_mode():
        results = axes.per_device(local, *specs)(*operands)
        return [
            x.sum(0).astype(x.dtype) if names else x for x, names in zip(results, sums, strict=True)
        ]
