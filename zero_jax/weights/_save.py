"""Exports params, or their masters, as safetensors."""

import contextlib
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from zero_jax._core.disk import PathLike
from zero_jax._core.processes import digest
from zero_jax._core.quantized import is_quantized
from zero_jax._core.rendezvous import once
from zero_jax._core.trees import ArraysOf, Graphs, Leaf, PyTree, is_floating
from zero_jax._optim.belonging import check_belongs
from zero_jax._optim.clipping import needs_master
from zero_jax._optim.metrics import find_masters
from zero_jax.weights import _adapters, _decoding, _dtypes, _on_device
from zero_jax.weights._names import Arrangement, NameRule, arrange, with_numbers
from zero_jax.weights._processes import LOCK, failing_together, spans_processes
from zero_jax.weights._writer import Entry, StagedExport


def save(
    path: PathLike,
    params: PyTree,
    opt_state: PyTree = None,
    *,
    names: NameRule | None = None,
    adapter: PathLike | None = None,
    dtype: DTypeLike | None = jnp.float32,
    max_file_size: int | None = None,
    metadata: Mapping[str, str] | None = None,
    overwrite: bool = False,
) -> None:
    """Writes weights as safetensors with their true shapes, gathering one tensor at a time.

    The files appear only when all are complete, so a failure leaves earlier weights intact. With
    several processes, all of them call this, and process 0 writes.

    Args:
      path: A file that ends in ".safetensors", or else a folder. A folder gets "model.safetensors",
        or a sharded set with an index, and its other files are left alone.
      params: Params, linen variables or an nnx module. Random streams are left out. Quantized
        weights are written decoded.
      opt_state: The optimizer's state, or a `TrainState` or `nnx.Optimizer` that holds one. With
        it, a weight that has a float32 master is written from that.
      names: As for `load`. A leaf for which it returns None is left out.
      adapter: A folder with a LoRA adapter in PEFT's layout, as from `save_adapter`. It is added to
        the tensors that it adapts, in float32.
      dtype: The dtype of floating-point tensors, or None for that of each leaf in `params`.
      max_file_size: The most bytes of tensors in one file of a folder, 5 GB by default. A larger
        tensor gets a file of its own.
      metadata: Text for each file's header, added to `{"format": "pt"}`.
      overwrite: Whether to replace weights that are already there.

    Raises:
      FileExistsError: If there are weights at `path`, and `overwrite` is false.
      OSError: If the files cannot be written, as on a full disk.
    """

    def stage(entries: Sequence[Entry]) -> StagedExport:
        _check_file_size(max_file_size)
        return StagedExport(path, entries, max_file_size, _checked_metadata(metadata))

    write(stage, params, opt_state, names, adapter, dtype, overwrite)


def write(
    stage: Callable[[Sequence[Entry]], StagedExport],
    params: PyTree,
    opt_state: PyTree,
    names: NameRule | None,
    adapter: PathLike | None,
    dtype: DTypeLike | None,
    overwrite: bool,
) -> None:
    """As `save`, into the files that `stage` chooses for the tensors."""
    leaves = ArraysOf(with_numbers(Graphs(params).pure)).leaves
    writes = not spans_processes(leaves) or jax.process_index() == 0
    together = failing_together(leaves)
    with LOCK, contextlib.ExitStack() as cleanup:
        with together():
            dtype = _checked_dtype(dtype)
            arrangements = arrange(leaves, names)
            _on_device.check_concrete([x.leaf for x in arrangements], "params")
            masters = {} if opt_state is None else find_masters(opt_state, leaves, "params")
            check_belongs(opt_state, params)
            entries = _entries(arrangements, dtype)
            merged = _adapters.merger(adapter, entries)
            export = stage(entries)
            if jax.process_count() > 1 and not spans_processes(leaves):
                # One process may be calling alone, or each with its own copy of the weights.
                contents = list(map(digest, jax.tree.leaves([x.leaf.value for x in arrangements])))
                name = str(digest((export.destination, entries, contents)))
                writes = cleanup.enter_context(once(name, export.version))
            cleanup.callback(export.close)
            if writes:
                export.start(overwrite)
        for arrangement in arrangements:
            leaf, stored = arrangement.leaf, _stored_dtype(arrangement.leaf, dtype)
            # A param is its master, rounded, so in its own dtype it has nothing to gain.
            is_cast = dtype is not None and stored != leaf.value.dtype
            gains = is_cast and leaf.path in masters and needs_master(leaf.value)
            if is_quantized(leaf.value):
                tensors = _decoding.tensors(arrangement)
            else:
                tensors = _on_device.tensors(
                    arrangement, masters[leaf.path].value if gains else None
                )
            for name in arrangement.names:
                tensor = next(tensors)
                with together():
                    if writes:
                        export.write(name, _dtypes.cast(merged(name, tensor), stored, name))
                del tensor
        with together():
            if writes:
                export.commit()


def _entries(arrangements: Sequence[Arrangement], dtype: np.dtype | None) -> list[Entry]:
    entries, owners = [], {"__metadata__": "the file's metadata"}
    for arrangement in arrangements:
        leaf, stored = arrangement.leaf, _stored_dtype(arrangement.leaf, dtype)
        if stored not in _dtypes.CODES:
            raise ValueError(
                f"{leaf.name!r} is {stored}, a dtype that safetensors lack. Cast it first, or use "
                "`zero_jax.checkpoint`."
            )
        for name in arrangement.names:
            if name in owners:
                raise ValueError(
                    f"Both {owners[name]} and {leaf.name!r} would be written as {name!r}. Have "
                    "`names` give each its own name, or None for one of two tied weights."
                )
            owners[name] = repr(leaf.name)
            entries.append(Entry(name, stored, arrangement.tensor_shape))
    return entries


def _stored_dtype(leaf: Leaf, dtype: np.dtype | None) -> np.dtype:
    is_weight = is_floating(leaf.value) or is_quantized(leaf.value)
    if dtype is not None and is_weight and not leaf.encoding:  # Qwix's scales keep their dtype.
        return dtype
    return _dtypes.writable(np.dtype(leaf.value.dtype))


def _checked_dtype(dtype: Any) -> np.dtype | None:
    if dtype is None:
        return None
    with contextlib.suppress(TypeError):
        if _dtypes.CODES.get(jnp.dtype(dtype)) in ("BF16", "F16", "F32", "F64"):
            return jnp.dtype(dtype)
    raise ValueError(
        f"dtype must be float32, bfloat16, float16 or float64, or None to keep each leaf's, got "
        f"{dtype!r}."
    )


def _check_file_size(size: Any) -> None:
    if size is not None and not (isinstance(size, numbers.Real) and float(size) > 0):
        raise ValueError(f"max_file_size must be a positive number of bytes, got {size!r}.")


def _checked_metadata(metadata: Mapping[str, str] | None) -> Mapping[str, str]:
    for item in (metadata or {}).items():
        if not all(isinstance(part, str) for part in item):
            raise TypeError(f"metadata must map strings to strings, got {item!r}. Use `str` on it.")
    return metadata or {}
