"""Splits a batch over the devices."""

import math
from typing import Any

import jax
import numpy as np

from zero_jax._mesh import Axes, Names
from zero_jax._trees import ArraysOf, Leaf, PyTree, is_key, is_numeric, path_name, plain_key


def shard_batch(axes: Axes, batch: PyTree) -> PyTree:
    _refuse_lists(batch)
    arrays = ArraysOf(batch, is_numeric)
    rows = [leaf.shape != () and not is_key(leaf.value) for leaf in arrays.leaves]
    for leaf, has_rows in zip(arrays.leaves, rows, strict=True):
        if has_rows:
            check_batch_divides(leaf, axes, processes=_processes(axes, leaf.value))

    def place(x: Any, has_rows: bool) -> jax.Array:
        spec = axes.spec(batch_entries(x.ndim, axes)) if has_rows else jax.P()
        if isinstance(x, jax.core.Tracer):
            return axes.leave(axes.enter(x), spec)
        if isinstance(x, jax.ShapeDtypeStruct):
            return x.update(sharding=axes.sharding(spec))
        if has_rows and _processes(axes, x) > 1:
            return jax.make_array_from_process_local_data(axes.sharding(spec), np.asarray(x))
        return jax.device_put(x, axes.sharding(spec))

    return arrays.rebuild([place(x.value, r) for x, r in zip(arrays.leaves, rows, strict=True)])


def batch_entries(ndim: int, axes: Axes) -> list[Names]:
    return list(axes.splits[:ndim])


def check_batch_divides(
    leaf: Leaf, axes: Axes, *, microbatches: int = 1, processes: int = 1
) -> None:
    for dim, names in enumerate(batch_entries(len(leaf.shape), axes)):
        size = leaf.shape[dim] * (processes if dim == 0 else 1)
        parts = axes.size(names) * (microbatches if dim == 0 else 1)
        if size % parts == 0 and (size or dim):
            continue
        unit = "rows" if dim == 0 else "positions"
        into = f" times {microbatches} micro-batches" if microbatches > 1 and dim == 0 else ""
        raise ValueError(
            f"The batch does not divide: {leaf.name!r} has {size} {unit} (shape {leaf.shape}), "
            f"for {axes.size(names)} devices on the mesh axes {names}{into}. Use a positive "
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


def _processes(axes: Axes, x: Any) -> int:
    """How many processes each bring different rows of `x`."""
    if not axes.mesh.is_multi_process or isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct):
        return 1
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        return 1
    return math.prod(axes.mesh.shape[n] // axes.mesh.local_mesh.shape[n] for n in axes.splits[0])
