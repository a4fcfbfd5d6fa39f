"""Divides a batch into micro-batches of consecutive rows."""

import functools
import math
import warnings
from collections.abc import Container, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from zero_jax._core.mesh import Axes, Names
from zero_jax._core.padding import Shape
from zero_jax._core.trees import Leaf, is_key, is_typed_key, is_variable
from zero_jax._grad.tracing import Call, Traced
from zero_jax._sharding.batch import batch_entries, check_batch_divides


def check_whole_batch(call: Call, axes: Axes) -> None:
    """Without micro-batches any argument may be the batch, so it is an error only if none can."""
    batch, others = (
        [leaf for leaf in leaves.values() if not is_key(leaf.value)] for leaves in _data(call, ())
    )
    if all(leaf.shape[0] % axes.size(axes.splits[0]) for leaf in batch + others):
        for leaf in batch:
            if len(leaf.shape) > 1:
                check_batch_divides(leaf, axes)


def microbatch_shapes(call: Call, axes: Axes, count: int, keys: Container[int]) -> dict[int, Shape]:
    """Checks that the batch divides, and returns the shape of each divided input.

    `keys` are the inputs that the function uses as random keys. A single one has no rows.
    """
    batch = _data(call, keys)[0]
    if not batch:
        raise ValueError(
            f"microbatches={count} needs a batch to divide, but the argument after the params "
            "has no array with rows. Call the function as fn(params, batch, *rest)."
        )
    sizes = {leaf.shape[0]: leaf.name for leaf in batch.values()}
    if len(sizes) > 1:
        raise ValueError(
            f"With microbatches={count}, every array in the batch must have the same number "
            f"of rows, got { ({name: size for size, name in sizes.items()}) }. Pass what is "
            "not divided as a further argument."
        )
    for leaf in batch.values():
        check_batch_divides(leaf, axes, microbatches=count)
    return {i: (leaf.shape[0] // count, *leaf.shape[1:]) for i, leaf in batch.items()}


def warn_of_undivided_rows(traced: Traced, shapes: Mapping[int, Shape], count: int) -> None:
    rows, weights = next(iter(shapes.values()))[0] * count, traced.frozen.values()
    for leaf in _data(traced.call, ())[1].values():
        is_weight = any(leaf is weight for weight, _ in weights)
        if leaf.shape[0] == rows and not is_weight and not is_key(leaf.value):
            warnings.warn(
                f"An argument after the batch has shape {leaf.shape}, with as many rows as the "
                "batch, but only the batch is divided into micro-batches. If it has an entry for "
                "each example, put it in the batch: fn(params, (x, y)).",
                stacklevel=4,
            )


def _data(call: Call, keys: Container[int]) -> tuple[dict[int, Leaf], dict[int, Leaf]]:
    """The arrays with rows in the argument after the params, and in the later ones."""
    first = len(call.weights.leaves)
    end = first + (len(call.arguments[0].leaves) if call.arguments else 0)
    data = {
        i: leaf
        for i, leaf in enumerate(call.leaves[first:], first)
        if len(leaf.shape) > (i in keys and not is_typed_key(leaf.value))
        if not is_variable(leaf.box)
    }
    return {i: x for i, x in data.items() if i < end}, {i: x for i, x in data.items() if i >= end}


def stack(x: jax.Array, count: int, axes: Axes, *, by_hand: bool) -> jax.Array:
    """Returns `x.reshape(count, -1, ...)` in Auto mode, with each micro-batch on all devices.

    Unless the devices divide the count, the compiler would send each row twice, or even gather the
    whole batch. With `by_hand` each row travels once.
    """
    entries = batch_entries(x.shape, axes)
    devices, spec = axes.size(entries[0]), axes.spec([(), *entries])
    if by_hand and count % devices and not is_typed_key(x):
        exchange = functools.partial(_exchange, count=count, over=entries[0], axes=axes)
        return axes.per_data_device(exchange, axes.spec(entries), spec)(x)
    x = axes.constrain(x, axes.spec(entries))
    return axes.constrain(x.reshape(count, len(x) // count, *x.shape[1:]), spec)


def _exchange(rows: jax.Array, *, count: int, over: Names, axes: Axes) -> jax.Array:
    """Sends block `b` of the batch from device `b // count` to device `b % devices`.

    In each of `count` rounds, every device sends one block and receives one.
    """
    devices = axes.size(over)
    blocks = rows.reshape(count, len(rows) // count, *rows.shape[1:])
    senders = np.arange(devices)
    # Devices whose blocks go to the same places start at different ones.
    sent = (np.arange(count)[:, None] + senders // (devices // math.gcd(count, devices))) % count
    parts, receivers = np.divmod(senders * count + sent, devices)
    # `ppermute` numbers devices in the order of the mesh's axes.
    names = tuple(name for name in axes.mesh.axis_names if name in over)
    grid = senders.reshape([axes.mesh.shape[name] for name in names])
    ids, me = grid.transpose([names.index(name) for name in over]).ravel(), lax.axis_index(over)
    received = [
        lax.ppermute(blocks[jnp.asarray(which)[me]], names, np.stack([ids, ids[to]], 1).tolist())
        for which, to in zip(sent, receivers, strict=True)
    ]
    arrivals = np.take_along_axis(parts, receivers.argsort(1), 1)
    return jnp.stack(received)[jnp.asarray(arrivals.argsort(0))[:, me]]
