"""Loads safetensors into params, and into the masters of their optimizer."""

import contextlib
import difflib
import fnmatch
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from zero_jax._core.disk import PathLike
from zero_jax._core.quantized import arrays_of, is_quantized
from zero_jax._core.stored import array_of, with_array
from zero_jax._core.trees import ArraysOf, Graphs, Leaf, Path, PyTree, flatten, is_number
from zero_jax._optim.checks import check_has_layout
from zero_jax._optim.metrics import find_masters, replace_masters
from zero_jax.weights import _dtypes, _on_device
from zero_jax.weights._headers import Header, local_path, read_headers
from zero_jax.weights._names import Arrangement, NameRule, arrange, whole_weights, with_numbers
from zero_jax.weights._processes import LOCK, failing_together
from zero_jax.weights._quantize import FormatRule, choose_formats
from zero_jax.weights._quantized_slices import like_for, read_quantized
from zero_jax.weights._slices import read_like


def load(
    path: PathLike,
    like: PyTree,
    *,
    names: NameRule | None = None,
    ignore: str | Sequence[str] = (),
    quantize: FormatRule | None = None,
) -> PyTree:
    """Reads safetensors straight into shards, one tensor at a time.

    Every name, shape and file is checked before any data is read, and `like` is never changed.
    With several processes, all of them call this, and each reads only its own slices.

    Args:
      path: A safetensors file, the index of a sharded set, or a folder with either.
      like: Params, linen variables or an nnx module, which gives each leaf's dtype and layout. It
        may be abstract, as from `zero.shard(jax.eval_shape(model.init, ...), dtype)`. NumPy
        leaves are read into NumPy arrays. Random streams are kept as they are, and so is a Python
        number that has no tensor.
      names: `fn(path, leaf)` giving the name of a leaf's tensor, a `Tensor`, or None to keep the
        value in `like`. By default a name is the keys of the path, joined by dots.
      ignore: Names or shell patterns of tensors that the model may leave unused.
      quantize: "int8", "int4" or "nf4", to make frozen `Quantized` weights of the layers' matrices
        as they are read, or `fn(path, leaf)` giving one of those or None. See `quantize`. A weight
        that is quantized in `like` is read in its format.

    Returns:
      A tree like `like`, with the file's values.

    Raises:
      FileNotFoundError: If a file is missing.
      ValueError: If a file is damaged, or its tensors are not the model's.

    Examples:
      >>> import tempfile
      >>> like = zero.shard({"w": jax.ShapeDtypeStruct((16, 4), jnp.float32)}, jnp.bfloat16)
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     zero_jax.weights.save(folder, {"w": np.ones((16, 4), np.float32)})
      ...     params = zero_jax.weights.load(folder, like)
      >>> params["w"].dtype, params["w"].addressable_shards[0].data.shape  # On 8 devices.
      (dtype(bfloat16), (2, 4))
    """
    graphs = Graphs(like)
    numbers = {x.path: x.value for x in flatten(graphs.pure)[0] if is_number(x.value)}
    arrays = ArraysOf(with_numbers(graphs.pure))
    together = failing_together(arrays.leaves)
    with LOCK, together(), _opened(path) as headers:
        arrangements = [x.among(headers) for x in arrange(arrays.leaves, names)]
        arrangements = [
            x for x in arrangements if x.leaf.path not in numbers or x.names[0] in headers
        ]
        _check_stored(path, arrangements, headers)
        _check_used(path, arrangements, headers, [ignore] if isinstance(ignore, str) else ignore)
        _check_abstract(arrays.leaves, arrangements)
        read = [x.leaf for x in arrangements]
        formats = {} if quantize is None else choose_formats(read, quantize, "quantize")
        loaded: dict[Path, Any] = {}
        for x in arrangements:
            loaded |= _read(x, formats.get(x.leaf.path), headers)
    loaded |= {at: loaded[at].item() if at in loaded else x for at, x in numbers.items()}
    values = [loaded.get(leaf.path, leaf.value) for leaf in arrays.leaves]
    return graphs.merge(arrays.rebuild(values))[0]


def load_masters(
    path: PathLike, opt_state: PyTree, params: PyTree, *, names: NameRule | None = None
) -> PyTree:
    """Returns `opt_state` with its float32 masters read from the file that `params` came from.

    `tx.init` can only copy the masters from the params, which have lost a float32 file's low bits
    in the cast to bfloat16. This puts them back, shard by shard.

    Args:
      path: As for `load`.
      opt_state: The state of a chain with `zero.optimizer` or `master_weights` in it, or a
        `TrainState` or `nnx.Optimizer` that holds one.
      params: What `load` returned.
      names: As for `load`. A leaf without a tensor keeps its master.

    Raises:
      ValueError: As for `load`, or if the file's weights do not round to `params`.
    """
    leaves = ArraysOf(Graphs(params).pure).leaves
    together = failing_together(leaves)
    with LOCK, together(), _opened(path) as headers:
        masters = find_masters(opt_state, leaves, "params")
        arrangements = [x.among(headers) for x in arrange(leaves, names)]
        _check_stored(path, arrangements, headers)
        arrangements = [x for x in arrangements if x.leaf.path in masters]
        _on_device.check_concrete([x.leaf for x in arrangements], "params")
        loaded = {
            x.leaf.path: read_like(masters[x.leaf.path].value, x, headers) for x in arrangements
        }
    for arrangement in arrangements:
        leaf = arrangement.leaf
        if not _on_device.rounds_to(loaded[leaf.path], leaf):
            raise ValueError(
                f"The param {leaf.name!r} did not come from {local_path(path)}, so its master "
                "would be discarded at the first step. Pass the path and names that `load` had, "
                "or have `names` return None for a leaf that you have changed since."
            )
    new = {masters[leaf_path].path: array for leaf_path, array in loaded.items()}
    return replace_masters(opt_state, lambda old: new.get(old.path, old.value))


@contextlib.contextmanager
def _opened(path: PathLike) -> Iterator[dict[str, Header]]:
    """Yields the headers. Files are opened anew for each slice, so they must stay as they are."""

    def versions() -> list[tuple[int, int]]:
        return [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]

    headers = read_headers(path)
    files = {header.file for header in headers.values()}
    before = versions()
    yield headers
    if versions() != before:
        raise ValueError(
            f"The weights at {local_path(path)} were replaced while they were being read. Load "
            "them again."
        )


def _read(
    arrangement: Arrangement, format: str | None, headers: Mapping[str, Header]
) -> dict[Path, Any]:
    """Returns the new value of each leaf that an arrangement stands for."""
    path, like = arrangement.leaf.path, arrangement.leaf.value
    if is_quantized(like):
        new = read_quantized(like, arrangement, headers)
        return {(*path, key): x for key, x in arrays_of(new).items()}
    if format:
        return {path: read_quantized(like_for(arrangement, format), arrangement, headers)}
    return {path: with_array(like, read_like(array_of(like), arrangement, headers))}


def _check_stored(
    path: PathLike, arrangements: Sequence[Arrangement], headers: Mapping[str, Header]
) -> None:
    wanted = {name for x in arrangements for name in x.names}
    for arrangement in arrangements:
        for name in (*arrangement.names, *arrangement.tied):
            if name in headers:
                _check_fits(name, headers[name], arrangement)
                continue
            nearest = difflib.get_close_matches(name, headers.keys() - wanted, n=3, cutoff=0)
            raise ValueError(
                f"{local_path(path)} has no tensor {name!r} for {arrangement.leaf.name!r}, and "
                f"lacks {len(wanted - headers.keys())} of the model's {len(wanted)} in all. "
                + (f"Its nearest unused names are {nearest}. " if nearest else "")
                + "If these are the right weights, give each leaf its tensor with `names`."
            )


def _check_fits(name: str, header: Header, arrangement: Arrangement) -> None:
    leaf, shape, where = arrangement.leaf, arrangement.tensor_shape, f"{name!r} in {header.file}"
    if header.dtype not in _dtypes.BY_CODE:
        raise ValueError(
            f"{where} is {header.dtype}, which cannot be read. Use unquantized weights."
        )
    if not _dtypes.can_fill(_dtypes.BY_CODE[header.dtype], leaf.value.dtype):
        stored = header.dtype if header.dtype.startswith("F8") else _dtypes.BY_CODE[header.dtype]
        raise ValueError(
            f"{where} is {stored}, but {leaf.name!r} is {leaf.value.dtype}. "
            "Use unquantized weights of this model."
        )
    if header.shape != shape:
        rearranged = sorted(header.shape) == sorted(shape) or len(header.shape) != len(shape)
        raise ValueError(
            f"{where} has shape {header.shape}, but {leaf.name!r} needs {shape}. "
            + (
                "If only the order or grouping of axes differs, say how with Tensor(name, axes)."
                if rearranged
                else "Check that these are the weights of this model."
            )
        )


def _check_used(
    path: PathLike,
    arrangements: Sequence[Arrangement],
    headers: Mapping[str, Header],
    ignore: Sequence[str],
) -> None:
    """A deeper model's file has every tensor that a shallower one asks for."""
    unused = sorted(
        name
        for name in set(headers).difference(*(x.names + x.tied for x in arrangements))
        if not any(name == pattern or fnmatch.fnmatchcase(name, pattern) for pattern in ignore)
    )
    if unused:
        shape = headers[unused[0]].shape
        alike = [x.names[0] for x in arrangements if x.tensor_shape == shape]
        raise ValueError(
            f"The model has no leaf for {len(unused)} of the tensors in {local_path(path)}, such "
            f"as {unused[:3]}. Check that these are the weights of this model, or list what it "
            "does not need in `ignore`."
            + (
                f" If it is tied to {alike[0]!r}, have `names` return "
                f"Tensor({alike[0]!r}, tied={unused[0]!r})."
                if len(unused) == len(alike) == 1
                else ""
            )
        )


def _check_abstract(leaves: Sequence[Leaf], arrangements: Sequence[Arrangement]) -> None:
    stored = {x.leaf.path for x in arrangements}
    for leaf in whole_weights(leaves):
        if isinstance(leaf.array, jax.ShapeDtypeStruct) and leaf.path not in stored:
            raise ValueError(
                f"{leaf.name!r} is not read from the file, and is abstract in `like`, so it would "
                "have no value. Make `like` with `zero.init`, or fill in that leaf first."
            )
        check_has_layout(leaf.array, leaf.name)
