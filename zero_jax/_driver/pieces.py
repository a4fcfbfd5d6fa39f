"""Schedules a `zero_sliced` equation, a piece of each shard at a time."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding

from zero_jax._core.disk_boxes import Shape, shape_of
from zero_jax._core.memory import Tier
from zero_jax._driver.programs import Program, plain_type, signature
from zero_jax._driver.schedule import Schedule, Value, pieces_of
from zero_jax._driver.tasks import File, Slot, Write
from zero_jax._sharding.sliced import Elementwise, _valid


class _Form(NamedTuple):
    """How a program takes and returns its arrays.

    Attributes:
      piece: The shape of a piece.
      whole: The positions of the arrays that it takes whole: operands, and then further buffers.
      buffers: For each result, the position of the array that it is written into, if any.
    """

    piece: Shape
    whole: tuple[int, ...]
    buffers: tuple[int | None, ...]


def schedule_pieces(
    schedule: Schedule, function: Elementwise, operands: Sequence[Value]
) -> list[Value]:
    layout, body, n = function.layout, function.jaxpr, len(function.tiers)
    shape, sharding = layout.padded_shape, NamedSharding(layout.axes.auto_mesh, layout.spec)
    boxes = pieces_of(sharding.shard_shape(shape))
    in_pieces = len(boxes) != 1

    def prepared(x: Value) -> Slot | File:
        if isinstance(x, File) and x.shape and x.is_sharded_as(sharding):
            return x
        slot = schedule.in_memory(x)
        # Resharded once, and not for each piece.
        return schedule.copy(slot, sharding) if in_pieces and slot.type.shape else slot

    arrays = list(map(prepared, operands))
    results: list[Any] = [File(shape, x.dtype, sharding) for x in body.out_avals[:n]]
    buffers: list[int | None] = [None] * n
    for i, (tier, target) in enumerate(zip(function.tiers, function.targets, strict=True)):
        if tier is Tier.DEVICE and in_pieces:
            if target is None or isinstance(arrays[target], File):
                target = len(arrays)
                arrays.append(schedule.zeros(plain_type(shape, results[i].dtype), sharding))
            results[i], buffers[i] = arrays[target], target
    whole = tuple(i for i, x in enumerate(arrays) if isinstance(x, Slot) and x.type.shape)
    sums = [schedule.constant(0, x.dtype) for x in body.out_avals[n:]]
    # Weights of different shapes share a program wherever their pieces are alike.
    equations = signature(body.jaxpr.invars, body.eqns, body.jaxpr.outvars)
    key = equations, tuple(map(id, body.consts)), sharding, layout.even or layout

    for box in boxes:
        form = _Form(shape_of(box), whole if in_pieces else (), tuple(buffers))
        start = schedule.constant([part.start for part in box], np.int32)
        inputs = [x if isinstance(x, Slot) else schedule.read(x, box) for x in arrays]
        inputs = [start, *sums, *inputs]
        in_types = tuple(x.type for x in inputs)
        make = functools.partial(_program, function, form, in_types)
        outputs = schedule.launch(schedule.program((key, form, in_types), make), inputs)
        sums = outputs[n:]
        for i, (tier, at) in enumerate(zip(function.tiers, buffers, strict=True)):
            if tier is Tier.HOST:
                schedule.tasks.append(Write(results[i], box, outputs[i]))
                continue
            results[i] = outputs[i]
            if at is not None:
                arrays[at] = outputs[i]
    return [*results, *sums]


def _program(function: Elementwise, form: _Form, in_types: Sequence[Any]) -> Program:
    layout, n_sums = function.layout, len(function.jaxpr.out_avals) - len(function.tiers)
    mesh, names = layout.axes.auto_mesh, sum(layout.entries, ())
    shard = NamedSharding(mesh, layout.spec).shard_shape(layout.padded_shape)

    def local(first: jax.Array, *rest: jax.Array) -> list[jax.Array]:
        start, sums, arrays = list(first), rest[:n_sums], rest[n_sums:]
        operands = [
            lax.dynamic_slice(x, start, form.piece) if i in form.whole else x
            for i, x in enumerate(arrays[: len(function.jaxpr.in_avals)])
        ]
        valid = _valid(layout, shard, start, form.piece)
        results, terms = function.on_slices(operands, form.piece, valid)
        for i, at in enumerate(form.buffers):
            if at is not None:
                results[i] = lax.dynamic_update_slice(arrays[at], results[i], start)
        terms = lax.psum(terms, names) if names else terms
        return [*results, *(x + term for x, term in zip(sums, terms, strict=True))]

    in_specs = jax.P(), *(layout.spec if x.shape else jax.P() for x in in_types[1:])
    out_specs = [layout.spec] * len(function.tiers) + [jax.P()] * n_sums
    return Program(
        layout.axes.per_device(local, in_specs, out_specs),
        in_types,
        mesh,
        [NamedSharding(mesh, spec) for spec in out_specs],
    )
