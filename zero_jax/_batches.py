"""Splits a batch over the devices."""

from fractions import Fraction
from typing import Any

import jax
import numpy as np

from zero_jax._mesh import Axes, Names
from zero_jax._processes import check_same_everywhere, is_own, put
from zero_jax._trees import (
    ArraysOf,
    Leaf,
    PyTree,
    is_key,
    is_numeric,
    is_typed_key,
    path_name,
    plain_key,
)


def shard_batch(axes: Axes, batch: PyTree) -> PyTree:
    _refuse_lists(batch)
    arrays = ArraysOf(batch, is_numeric)
    rows = [leaf.shape != () and not is_key(leaf.value) for leaf in arrays.leaves]
    for leaf, has_rows in zip(arrays.leaves, rows, strict=True):
        if has_rows:
            check_batch_divides(leaf, axes, share=_own_share(axes, leaf.value))
    check_same_everywhere(
        axes.mesh,
        {x.name: x.value for x, has_rows in zip(arrays.leaves, rows, strict=True) if not has_rows},
        "A scalar or a single key is one for the whole batch, so pass the same in every process.",
    )

    def place(x: Any, has_rows: bool) -> jax.Array:
        spec = axes.spec(batch_entries(x.ndim, axes)) if has_rows else jax.P()
        if isinstance(x, jax.core.Tracer):
            return axes.leave(axes.enter(x), spec)
        if isinstance(x, jax.ShapeDtypeStruct):
            return x.update(sharding=axes.sharding(spec))
        if has_rows and axes.mesh.is_multi_process and is_own(x):
            # Only the rows are divided among the processes. Each brings whole sequences.
            shape = (int(x.shape[0] / _own_share(axes, x)), *x.shape[1:])
            return _from_rows(x, axes.sharding(spec), shape)
        return put(x, axes.sharding(spec))

    return arrays.rebuild([place(x.value, r) for x, r in zip(arrays.leaves, rows, strict=True)])


def batch_entries(ndim: int, axes: Axes) -> list[Names]:
    return list(axes.splits[:ndim])


def check_batch_divides(
    leaf: Leaf, axes: Axes, *, microbatches: int = 1, share: Fraction = Fraction(1)
) -> None:
    for dim, names in enumerate(batch_entries(len(leaf.shape), axes)):
        size, devices = leaf.shape[dim], int(axes.size(names) * (share if dim == 0 else 1))
        parts = devices * (microbatches if dim == 0 else 1)
        if size % parts == 0 and (size or dim):
            continue
        unit = "rows" if dim == 0 else "positions"
        into = f" times {microbatches} micro-batches" if microbatches > 1 and dim == 0 else ""
        whose = "this process's " if devices < axes.size(names) else ""
        raise ValueError(
            f"The batch does not divide: {leaf.name!r} has {size} {unit} (shape {leaf.shape}), "
            f"for {whose}{devices} devices on the mesh axes {names}{into}. Use a positive "
            f"multiple of {parts}, such as {(size // parts + 1) * parts}, padding and masking a "
            "short batch."
        )


def _refuse_lists(batch: PyTree) -> None:
    """To JAX a list of numbers is a tree of scalars, which every device would get in full."""

    def is_rows(x: Any) -> bool:
        return (
            isinstance(x, list)
            and bool(x)
            and all(np.isscalar(y) and not isinstance(y, str) for y in jax.tree.leaves(x))
        )

    for keys, x in jax.tree.leaves_with_path(batch, is_leaf=is_rows):
        if is_rows(x):
            raise TypeError(
                f"The batch's {path_name(tuple(map(plain_key, keys)))!r} is a Python list of "
                "numbers. Make it an array with np.asarray."
            )


def _from_rows(x: Any, sharding: jax.NamedSharding, shape: tuple[int, ...]) -> jax.Array:
    if is_typed_key(x):  # A key for each row.
        data = jax.random.key_data(x)
        data = _from_rows(data, sharding, shape + data.shape[x.ndim :])
        return jax.random.wrap_key_data(data, dtype=x.dtype)
    return jax.make_array_from_process_local_data(sharding, np.asarray(x), shape)


def _own_share(axes: Axes, x: Any) -> Fraction:
    """The part of the global batch's rows that `x` holds."""
    if not axes.mesh.is_multi_process or not is_own(x):
        return Fraction(1)
    parts = axes.size(axes.splits[0])
    indices = axes.sharding(axes.spec(axes.splits[:1])).addressable_devices_indices_map((parts,))
    return Fraction(len({index[0].start for index in indices.values() if index}), parts)
