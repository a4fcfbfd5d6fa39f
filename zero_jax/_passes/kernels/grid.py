"""Proves that devices can share out an axis of a `pallas_call`'s grid, and builds their call.

Each device takes consecutive steps, numbered from 0, and slices of the arrays. That gives the
original's results if every step finds the same blocks, and cannot tell that it was renumbered.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn
from jax.interpreters import partial_eval

from zero_jax._jaxpr import compat
from zero_jax._jaxpr.analysis import Sources, forwarded
from zero_jax._jaxpr.interpret import Op, evaluate
from zero_jax._passes.kernels.body import KernelBody
from zero_jax._passes.kernels.retype import on_current_mesh


class UnprovenError(Exception):
    """Says, as the end of a sentence, why a kernel may not treat its rows separately."""


class Division(NamedTuple):
    """For each operand and result, the dimension that an axis of the grid runs along.

    An operand with none is needed whole, and a result with none is the sum of the devices'.
    """

    operands: list[int | None]
    results: list[int | None]


def selected_dims(call: JaxprEqn, axis: int) -> list[list[int]]:
    """For each operand, the dimensions whose block depends on an axis. This proves nothing."""
    mapping = call.params["grid_mapping"]
    blocks = mapping.block_mappings[: mapping.num_inputs]
    found = [[dim for dim, read in enumerate(_sources(x)) if axis in read] for x in blocks]
    return [[]] * (len(call.invars) - len(found)) + found


def divide(call: JaxprEqn, axis: int, parts: int) -> Division:
    """Proves that an axis of the grid can be cut into `parts`, or raises `UnprovenError`."""
    mapping, kernel = call.params["grid_mapping"], call.params["jaxpr"]
    if kernel.constvars or call.params.get("mesh") or mapping.get_grid_indices:
        raise UnprovenError("its block specs do not say all that it reads")
    steps, body = mapping.grid[axis], KernelBody(call)
    if not isinstance(steps, int):
        raise UnprovenError("the size of its grid is not known until it runs")
    if steps % parts:
        raise UnprovenError(f"{parts} devices cannot share its {steps} blocks of rows evenly")
    dims = [_divided_dim(block, axis, steps, parts) for block in mapping.block_mappings]
    n_inputs, refs = mapping.num_inputs, kernel.invars[mapping.slice_block_ops]
    whole = [(refs[i], i) for i, dim in enumerate(dims) if dim is None]
    sums = {ref: mapping.block_mappings[i] for ref, i in whole if i >= n_inputs}
    for ref, block in sums.items():
        if not _is_sum(block, body.summed_axes(ref), axis, mapping.grid):
            raise UnprovenError("all rows write to one result, other than by adding to zeros")
    if body.reads_position(axis, list(sums)):
        raise UnprovenError("it reads the `program_id` of the rows")
    shared = [*kernel.invars[mapping.slice_index_ops], *(x for x, i in whole if i < n_inputs)]
    if body.carries_state(axis) or any(map(body.writes, shared)):
        raise UnprovenError("it may carry state from one block of rows to the next")
    operands, results = [None] * mapping.num_index_operands + dims[:n_inputs], dims[n_inputs:]
    for i, o in call.params["input_output_aliases"]:
        if results[o] is None or operands[i] != results[o]:
            raise UnprovenError("a result is aliased to an operand with other rows")
    return Division([None] * mapping.num_dynamic_grid_bounds + operands, results)


def local_call(call: JaxprEqn, parts: Mapping[int, int], shapes: Sequence[tuple[int, ...]]) -> Op:
    """Within `shard_map`, the call with some axes cut, on operands and then results of `shapes`."""
    params = {name: on_current_mesh(x) for name, x in call.params.items()}
    mapping, cost = params["grid_mapping"], params["cost_estimate"]
    blocks = zip(mapping.block_mappings, shapes[-len(mapping.block_mappings) :], strict=True)
    params["grid_mapping"] = mapping.replace(
        grid=tuple(n // parts[a] if a in parts else n for a, n in enumerate(mapping.grid)),
        block_mappings=tuple(x.replace(array_aval=x.array_aval.update(shape=s)) for x, s in blocks),
    )
    results = zip(params["out_avals"], shapes[len(call.invars) :], strict=True)
    params["out_avals"] = tuple(aval.update(shape=shape) for aval, shape in results)
    if cost is not None:
        shares = {k: x // math.prod(parts.values()) for k, x in dataclasses.asdict(cost).items()}
        params["cost_estimate"] = dataclasses.replace(cost, **shares)
    return Op.of(call).updated(**params)


def _sources(block: Any) -> list[frozenset[int]]:
    """For each dimension of a block's index, the arguments of the index map that it depends on."""
    index_map = block.index_map_jaxpr
    return Sources().run(index_map, [frozenset({i}) for i in range(len(index_map.in_avals))])


def _divided_dim(block: Any, axis: int, steps: int, parts: int) -> int | None:
    """The dimension in which each device's steps stay within its slice, and index it alike."""
    sources, moving = _sources(block), {}
    for dim in (dim for dim, read in enumerate(sources) if axis in read):
        kind = type(block.block_shape[dim]).__name__
        if len(sources) != len(block.block_shape) or kind not in ("Blocked", "Squeezed"):
            raise UnprovenError("its blocks of rows may overlap")
        if sources[dim] != {axis}:
            raise UnprovenError("an index map mixes the rows with another index")
        indices = _tabulate(block, dim, axis, steps).reshape(parts, -1)
        if (indices != indices[0]).any():
            moving[dim] = indices
    if not moving:
        return None
    (dim, indices), *others = moving.items()
    size = getattr(block.block_shape[dim], "block_size", 1)
    per_device, rest = divmod(block.array_aval.shape[dim], size * parts)
    if rest:
        raise UnprovenError("a block of rows would lie on two devices")
    local = indices - per_device * np.arange(parts)[:, None]
    if others or (local != local[0]).any() or local.min() < 0 or local.max() >= per_device:
        raise UnprovenError("an index map selects the rows of another device")
    return dim


def _tabulate(block: Any, dim: int, axis: int, steps: int) -> np.ndarray:
    """A block's index in one dimension at each step of an axis, on which alone it depends."""
    index_map, positions = block.index_map_jaxpr, np.arange(steps, dtype=np.int32)
    if forwarded(index_map)[dim] == axis:
        return positions
    wanted = [i == dim for i in range(len(index_map.out_avals))]
    jaxpr, used = partial_eval.dce_jaxpr(compat.consts_as_inputs(index_map).jaxpr, wanted)
    if index_map.consts or sum(used) != 1:
        raise UnprovenError("an index map mixes the rows with another index")
    with jax.ensure_compile_time_eval():
        index = jax.vmap(functools.partial(evaluate, compat.closed(jaxpr)))
        return np.asarray(index([positions])[0])


def _is_sum(block: Any, summed: set[int], axis: int, grid: Sequence[Any]) -> bool:
    """Whether each block of a result is zeroed just once, before any step adds to it."""
    selecting = set(forwarded(block.index_map_jaxpr))
    return (
        axis in summed
        and summed.isdisjoint(frozenset().union(*_sources(block)))
        and all(a in summed or a in selecting or n == 1 for a, n in enumerate(grid))
    )
