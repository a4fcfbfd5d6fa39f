"""Runs an initializer, with each of its results born in its layout."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from zero_jax._core.disk_array import DiskArray
from zero_jax._core.memory import to_device
from zero_jax._core.mesh import Axes
from zero_jax._core.padding import pad_to
from zero_jax._grad.tracing import Program
from zero_jax._jaxpr import compat
from zero_jax._jaxpr.interpret import bind, interpret
from zero_jax._jaxpr.rewrite import pruned
from zero_jax._placement.on_disk import on_device
from zero_jax._placement.rows import Rows
from zero_jax._sharding.layout import Layout

# A leaf's layout, and its new dtype if it has one.
Plan = tuple[Layout, np.dtype | None]

# How many elements for the disk one program makes in a process. Drawing them takes several times
# their bytes.
_AT_ONCE = 1 << 23


def make(
    axes: Axes,
    program: Program,
    operands: list[Any],
    plans: Sequence[Plan],
    targets: Mapping[int, DiskArray],
) -> dict[int, Any]:
    """Returns the wanted outputs by position. The first have `plans`, and some go to `targets`."""
    planned = {
        i: (on_device(x), to) if i in targets else (x, to) for i, (x, to) in enumerate(plans)
    }

    def outputs(wanted: Sequence[int]) -> dict[int, Any]:
        part = pruned(program.jaxpr, wanted) if targets else program.jaxpr

        def run(operands: list[Any]) -> list[Any]:
            operands = operands if program.typed else axes.enter(operands)
            with axes.mode(program.typed):
                found = interpret(part, operands, bind)
            found = found if targets else [found[i] for i in wanted]
            pairs = zip(wanted, axes.enter(found) if program.typed else found, strict=True)
            return [
                convert(x, *planned[i]) if i in planned else axes.leave(x, jax.P())
                for i, x in pairs
            ]

        replicated = axes.sharding(jax.P())
        shardings = [planned[i][0].sharding if i in planned else replicated for i in wanted]
        return dict(zip(wanted, jax.jit(run, out_shardings=shardings)(operands), strict=True))

    def fill(made: Mapping[int, Any]) -> dict[int, Any]:
        return {i: targets[i].write(x) if i in targets else x for i, x in made.items()}

    # Each part of a program would repeat its side effects.
    if not targets or compat.has_side_effects(program.jaxpr):
        return fill(outputs(program.wanted))
    for group in _groups(targets):
        first = group[0]
        if program.typed or not _make_by_rows(
            program.jaxpr, first, operands, plans[first], targets[first]
        ):
            fill(outputs(group))
    return outputs([i for i in program.wanted if i not in targets]) | dict(targets)


def convert(x: jax.Array, layout: Layout, dtype: np.dtype | None) -> jax.Array:
    with layout.axes.auto_mode():
        x = to_device(jnp.asarray(x))
        x = pad_to(x if dtype is None else x.astype(dtype), layout.padded_shape)
    return layout.leave(x)


def _groups(targets: Mapping[int, DiskArray]) -> Iterator[list[int]]:
    """Small arrays share a program, since each takes a while to compile."""
    group: list[int] = []
    for i in targets:
        if group and sum(_local_size(targets[j]) for j in (*group, i)) > _AT_ONCE:
            yield group
            group = []
        group.append(i)
    if group:
        yield group


def _make_by_rows(
    program: ClosedJaxpr,
    output: int,
    operands: list[Any],
    plan: Plan,
    target: DiskArray,
) -> bool:
    """Fills a large array with a program's output, some rows at a time, if that saves memory."""
    layout, dtype = plan
    axes, length = layout.axes, target.shards[0].shape[0]
    count = max(_AT_ONCE * length // _local_size(target), 1)
    if count >= length:
        return False
    with axes.auto_mode():
        rows_of = Rows(pruned(program, [output]))
    if rows_of.largest_whole > _AT_ONCE:
        return False
    count = -(-length // -(-length // count))
    firsts = np.arange(0, target.shape[0], length)[:, None] + np.arange(count)
    part = dataclasses.replace(on_device(layout), shape=(firsts.size, *layout.shape[1:]))

    def make(start: jax.Array, operands: list[Any]) -> jax.Array:
        start, operands = axes.enter((start, operands))
        with axes.auto_mode():
            rows = start + firsts.ravel()
            x = rows_of(jnp.minimum(rows, layout.shape[0] - 1), operands)
            is_padding = jnp.expand_dims(rows >= layout.shape[0], range(1, x.ndim))
            x = jnp.where(is_padding, jnp.zeros_like(x), x)
        return convert(x, part, dtype)

    compiled = jax.jit(make, out_shardings=part.sharding)
    for start in range(0, length, count):
        start = min(start, length - count)  # Some rows are made twice, so that one shape serves.
        target.write(compiled(start, operands), (slice(start, start + count),))
    return True


def _local_size(x: DiskArray) -> int:
    """The elements in one process, on average, so that all processes choose alike."""
    devices: set[Any] = x.sharding.device_set
    return max(x.size // len({device.process_index for device in devices}), 1)
