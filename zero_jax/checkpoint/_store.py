"""The directory of a checkpoint's arrays, as Orbax lays one out: Zarr 3 in OCDBT databases."""

import contextlib
import json
import os
import pathlib
import re
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from etils import epath

from zero_jax._core.padding import Shape
from zero_jax.checkpoint import _blocks, _files
from zero_jax.checkpoint._files import Location

Spec = dict[str, Any]

# Trained weights hardly shrink, so they are not compressed.
_CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
# The dtypes that are stored as themselves. The list is part of the format, so it must not follow
# what TensorStore learns.
_NATIVE = re.compile(
    r"bool|int[24]|u?int(8|16|32|64)|bfloat16|float(16|32|64)|complex(64|128)|float4_e2m1fn"
    r"|float8_(e3m4|e4m3fn|e4m3fnuz|e4m3b11fnuz|e5m2|e5m2fnuz|e8m0fnu)|key<.*>|>[iufc]\d+"
)


class Store:
    """Opens the databases and arrays in a directory."""

    def __init__(self, directory: Location, alias: epath.Path):
        self.directory, self._alias, self.context = directory, alias, _blocks.context()
        self._joined: ts.Transaction | None = None

    def read(self, key: str) -> ts.Future:
        spec = ocp.type_handlers.get_json_tspec_read(self._info(key), use_ocdbt=True)
        if self._joined is not None:  # Only the same database sees what the transaction holds.
            spec["kvstore"] = self.database(None) | {"path": key}
        return ts.open(spec, open=True, read=True, context=self.context, transaction=self._joined)

    def join(self, processes: Iterable[int]) -> ts.Transaction:
        """Has `read` see the processes' databases as one. Committing the result stores that one."""
        self._joined = ts.Transaction(atomic=True)
        target = self.open(self.database(None)).with_transaction(self._joined)
        parts = [self.open(self.database(process)) for process in processes]
        for copy in [part.experimental_copy_range_to(target) for part in parts]:
            copy.result()
        return self._joined

    def database(self, process: int | None) -> Spec:
        """The database that one process writes, or for None the one that joins them."""
        spec = ocp.type_handlers.get_json_tspec_write(
            self._info(""), True, (1,), (1,), np.dtype(bool), process_index=process
        )
        return spec["kvstore"]

    def open(self, database: Spec) -> ts.KvStore:
        return ts.KvStore.open(database, context=self.context).result()

    def _info(self, key: str) -> ocp.type_handlers.ParamInfo:
        return ocp.type_handlers.ParamInfo(
            name=key, parent_dir=self._alias, use_zarr3=True, ts_context=self.context
        )


@contextlib.contextmanager
def opened(directory: Location) -> Iterator[Store]:
    """Reaches the directory through a symlink, if Orbax or TensorStore would misread its path."""
    if not _files.is_local(directory) or _is_plain(directory.as_posix()):
        yield Store(directory, epath.Path(directory))
        return
    with tempfile.TemporaryDirectory() as folder:
        (link := pathlib.Path(folder, directory.name)).symlink_to(directory)
        yield Store(directory, epath.Path(link))


def _is_plain(path: str) -> bool:
    """Whether Orbax and TensorStore take a path literally: UTF-8, and none of their own syntax."""
    return (
        os.fsencode(path) == path.encode(errors="replace")
        and not re.search(r"\\|\.__lock/|gs:/|/\.\./", path)
        and epath.Path(path).as_posix() == path
    )


def array(database: Spec, key: str, shape: Shape, chunk: Shape, dtype: np.dtype) -> Spec:
    """TensorStore's spec for writing an array under `key`."""
    grid = {"name": "regular", "configuration": {"chunk_shape": chunk}}
    return {
        "driver": "zarr3",
        "kvstore": database | {"path": key},
        "dtype": dtype.name,
        "metadata": {"shape": shape, "chunk_grid": grid, "codecs": _CODECS},
        "store_data_equal_to_fill_value": True,  # So that a missing chunk is an error.
    }


def describe(directory: Location, keys: Iterable[str]) -> None:
    """Writes the file by which Orbax alone can open the arrays, as a flat dictionary."""
    value = {"value_type": "np.ndarray", "skip_deserialize": False}
    tree = {
        str((key,)): {"key_metadata": [{"key": key, "key_type": 2}], "value_metadata": value}
        for key in keys
    }
    flags = dict.fromkeys(("use_ocdbt", "use_zarr3", "store_array_data_equal_to_fill_value"), True)
    (directory / "_METADATA").write_text(json.dumps({"tree_metadata": tree, **flags}))
    _files.flush(directory / "_METADATA")  # TensorStore has flushed its own files.
    _files.flush(directory)


def is_native(dtype: str) -> bool:
    return _NATIVE.fullmatch(dtype) is not None


def can_hold(dtype: Any) -> bool:
    if is_native(str(dtype)) or dtype == jax.dtypes.float0:
        return True
    return isinstance(dtype, np.dtype) and dtype.names is None and dtype.itemsize in (1, 2, 4, 8)


def key(name: str, dtype: str) -> str:
    """An array's key. Raw bits get a suffix, so that no reader takes them for the numbers."""
    return name if is_native(dtype) else f"{name}%bits"


def stored_dtype(dtype: np.dtype) -> np.dtype:
    """A dtype that Zarr lacks, such as uint4, is stored as its bits, in an unsigned integer."""
    return dtype.newbyteorder("=") if is_native(str(dtype)) else np.dtype(f"u{dtype.itemsize}")


def encoded(data: Any) -> np.ndarray:
    x = np.asarray(data)
    dtype = stored_dtype(x.dtype)
    return x.astype(dtype, copy=False) if is_native(str(x.dtype)) else x.view(dtype)
