"""Splits a batch over the devices."""

import collections
import functools
import json
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
import numpy as np

from zero_jax._core.mesh import Axes, Names
from zero_jax._core.processes import digest, is_own, put, report_of, reported
from zero_jax._core.rendezvous import CALL, meet
from zero_jax._core.trees import (
    ArraysOf,
    Leaf,
    PyTree,
    is_key,
    is_number,
    is_numeric,
    is_typed_key,
    path_name,
    plain_key,
)
from zero_jax._core.verdicts import Facts

_KEY_NAME = re.compile(r"(^|[\W_])(key|p?rng(key)?|seed)s?\d*$", re.IGNORECASE)
_REFUSAL = "refusal"
_CONFLICTS = {
    "tree": "The batch has the arrays {how}. Pass the same tree in every process.",
    "type": (
        "The batch's {name!r} gives each device {how}. Every device needs the same shape and "
        "dtype, so pad and mask a short batch, or drop it in every process."
    ),
    "value": (
        "{name!r} differs from one process to another. A scalar or a single key is one for the "
        "whole batch, so pass the same in every process."
    ),
    "rows": (
        "The batch's {name!r} differs between processes {0} and {1}, whose devices share rows "
        "along a sequence or tensor-parallel axis. Pass the same rows in both."
    ),
}


def shard_batch(axes: Axes, batch: PyTree) -> PyTree:
    arrays = ArraysOf(batch, is_numeric)
    try:
        _refuse_lists(batch)
        rows = [_has_rows(leaf, arrays.leaves, axes) for leaf in arrays.leaves]
        for leaf, has_rows in zip(arrays.leaves, rows, strict=True):
            if has_rows:
                check_batch_divides(leaf, axes, share=_own_share(axes, leaf.value))
    except (TypeError, ValueError) as error:
        if _is_divided_among_processes(axes, arrays.leaves):
            _check_processes_agree(axes, {}, error)
        raise
    if _is_divided_among_processes(axes, arrays.leaves):
        _check_processes_agree(axes, _facts(axes, arrays.leaves, rows))

    def place(x: Any, has_rows: bool) -> jax.Array:
        spec = axes.spec(batch_entries(x.shape, axes)) if has_rows else jax.P()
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


def batch_entries(shape: Sequence[int], axes: Axes) -> list[Names]:
    entries = list(axes.splits[: len(shape)])
    return (
        entries[:1]
        if entries[1:] and _has_extra_label(shape[1], axes.size(entries[1]))
        else entries
    )


def _has_extra_label(length: int, devices: int) -> bool:
    """Such a row stays whole, and is split once the loss has shifted its labels off its inputs."""
    return length > devices and length % devices == 1


def check_batch_divides(
    leaf: Leaf, axes: Axes, *, microbatches: int = 1, share: Fraction = Fraction(1)
) -> None:
    for dim, names in enumerate(batch_entries(leaf.shape, axes)):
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


def _has_rows(leaf: Leaf, batch: Sequence[Leaf], axes: Axes) -> bool:
    """Whether a leaf has an entry for each row, unlike a scalar or one random key.

    Two uint32 labels have the type of a key from `jax.random.PRNGKey`, so the rest must tell.
    """
    x = leaf.value
    if not leaf.shape or not is_key(x):
        return bool(leaf.shape)
    # With every row in this process, a whole array serves as either.
    if _own_share(axes, x) == 1:
        return False
    if _KEY_NAME.search(leaf.name) or x.shape[0] % len(_own_parts(axes)):
        return False
    others = [other.value for other in batch if other.shape and not is_key(other.value)]
    beside = [other for other in others if other.shape[0] == x.shape[0]]
    from_jax = isinstance(x, jax.Array)
    if beside and (not from_jax or any(isinstance(other, jax.Array) for other in beside)):
        return True
    if not beside and (others or from_jax):
        return False
    raise ValueError(
        f"The batch's {leaf.name!r} is {x.shape[0]} uint32 numbers, which may be one random key or "
        "an entry for each of this process's rows. Make a key with jax.random.key, and give rows "
        "another dtype, such as int32."
    )


def _is_divided_among_processes(axes: Axes, leaves: Sequence[Leaf]) -> bool:
    """Whether each process brings its part, and not a batch that is abstract or already placed."""
    values = [leaf.value for leaf in leaves]
    if not axes.mesh.is_multi_process:
        return False
    if any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in values):
        return False
    return not values or any(is_own(x) or is_number(x) for x in values)


def _facts(axes: Axes, leaves: Sequence[Leaf], rows: Sequence[bool]) -> Facts:
    """What the processes must agree on, each named by a key of `_CONFLICTS`, a part and a leaf."""
    facts = {"tree//": str([leaf.name for leaf in leaves])}
    holders, own = _holders(axes), _own_parts(axes)
    for leaf, has_rows in zip(leaves, rows, strict=True):
        x = leaf.value
        if not (is_own(x) or is_number(x)):
            continue
        length = x.shape[0] // len(own) if has_rows else 0
        dtype = jax.dtypes.canonicalize_dtype(getattr(x, "dtype", type(x)), True)
        shape = [length, *x.shape[1:]] if has_rows else list(leaf.shape)
        facts[f"type//{leaf.name}"] = f"{dtype}{shape}" + " whole" * (not has_rows)
        if not has_rows:
            facts[f"value//{leaf.name}"] = str(digest(x))
        for i, part in enumerate(own if has_rows else ()):
            if len(holders[part]) > 1:
                facts[f"rows/{part}/{leaf.name}"] = str(digest(x[i * length : (i + 1) * length]))
    return facts


def _check_processes_agree(axes: Axes, facts: Facts, refusal: Exception | None = None) -> None:
    """Raises in every process, since a step on batches that differ hangs or mixes up their data."""
    report = json.dumps(report_of(refusal) if refusal else None)
    processes = set().union(*_holders(axes).values())
    conflict = meet(processes, {CALL: "shard_batch", _REFUSAL: report, **facts})
    if refusal or not conflict:
        return
    if conflict.fact == _REFUSAL:
        reports = zip(map(json.loads, conflict.values), conflict.processes, strict=True)
        raise next(reported(report, process) for report, process in reports if report)
    kind, _, name = conflict.fact.split("/", 2)
    raise ValueError(_CONFLICTS[kind].format(*conflict.processes, name=name, how=conflict))


@functools.cache
def _holders(axes: Axes) -> dict[int, set[int]]:
    """For each of the equal parts of a batch's rows, the processes whose devices hold it."""
    parts = axes.size(axes.splits[0])
    holders = collections.defaultdict(set)
    indices: Any = axes.sharding(axes.spec(axes.splits[:1])).devices_indices_map((parts,))
    for device, (rows,) in indices.items():
        holders[rows.start or 0].add(device.process_index)
    return dict(holders)


@functools.cache
def _own_parts(axes: Axes) -> list[int]:
    process = jax.process_index()
    return sorted(part for part, processes in _holders(axes).items() if process in processes)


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
    return Fraction(len(_own_parts(axes)), len(_holders(axes)))
