"""Writes safetensors one tensor at a time, and shows them to readers only once all are on disk.

The safetensors library's own writer needs all of a file's tensors in memory at once.
"""

import contextlib
import glob
import json
import math
import os
import pathlib
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from zero_jax._core import disk
from zero_jax.weights._dtypes import CODES
from zero_jax.weights._headers import INDEX_FILE, SINGLE_FILE, SUFFIX, local_path, read_headers

# Publishers differ in the stem and in the number of digits.
_SHARD = re.compile(r"model(\.safetensors)?-\d+-of-\d+(-\d+)?\.safetensors")
# How much of a file's name goes into that of its staging folder, which must fit in 255 bytes.
_NAME_KEPT = 56
_MAX_BYTES = 5 * 10**9


class Entry(NamedTuple):
    """A tensor that is to be written."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class StagedExport:
    """Stages files beside their destination: `start`, `write` each entry, `commit` and `close`."""

    def __init__(
        self,
        path: disk.PathLike,
        entries: Sequence[Entry],
        max_file_size: float | None,
        metadata: Mapping[str, str],
    ):
        self._path = disk.resolved(local_path(path))
        # By the name as given, since a symlink may lead to a file of any name.
        self._is_file = disk.text(path).endswith(SUFFIX) and not os.path.isdir(self._path)
        if self._is_file and max_file_size is not None:
            raise ValueError(
                f"max_file_size needs a folder to write into, but {self._path} names one file."
            )
        self._metadata = {"format": "pt", **metadata}  # Transformers 4 refuses a file without it.
        self._folder = self._path.parent if self._is_file else self._path
        self._single = self._path.name if self._is_file else SINGLE_FILE
        self._groups = _grouped(entries, math.inf if self._is_file else max_file_size or _MAX_BYTES)
        self._nbytes = sum(entry.nbytes for entry in entries)
        self._places: dict[str, tuple[pathlib.Path, int]] = {}
        self._staging: pathlib.Path | None = None

    @property
    def destination(self) -> pathlib.Path:
        return self._folder / self._single

    def start(self, overwrite: bool) -> None:
        if not self._is_file and os.path.isfile(self._path):
            raise FileExistsError(
                f"{self._path} is a file, and a path that does not end in {SUFFIX} names a folder. "
                "Choose another."
            )
        existing = self._existing()
        if existing and not overwrite:
            raise FileExistsError(
                f"{existing[0]} exists. Choose another path, or pass overwrite=True to replace it."
            )
        with self._explained():
            self._folder.mkdir(parents=True, exist_ok=True)
            prefix = f".{self._single[:_NAME_KEPT]}.partial-"
            for abandoned in self._folder.glob(glob.escape(prefix) + "*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            self._staging = pathlib.Path(tempfile.mkdtemp(prefix=prefix, dir=self._folder))
            for name, group in zip(self._file_names(existing), self._groups, strict=True):
                header, offsets = _header(group, self._metadata)
                file = self._staging / name
                file.write_bytes(header)
                self._places |= {k: (file, len(header) + at) for k, at in offsets.items()}

    def write(self, name: str, tensor: np.ndarray) -> None:
        file, offset = self._places[name]
        with self._explained(), file.open("r+b") as stream:
            stream.seek(offset)
            stream.write(np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data)

    def commit(self) -> None:
        """Readers see the old weights until one rename or removal, and the new ones after it."""
        assert self._staging
        files = sorted({file for file, _ in self._places.values()})
        with self._explained():
            if len(files) > 1:
                files.append(self._staging / INDEX_FILE)
                files[-1].write_text(json.dumps(self._index(), indent=2, sort_keys=True) + "\n")
            for file in files:
                disk.flush(file)
        try:
            read_headers(files[-1])
        except ValueError as error:
            raise ValueError(
                f"The weights for {self._path} do not open as written, so nothing there was "
                f"replaced. Check that names and metadata are valid Unicode. {error}"
            ) from error
        self._publish(files)

    def _publish(self, files: Sequence[pathlib.Path]) -> None:
        new = [self._folder / file.name for file in files]
        for file, destination in zip(files, new, strict=True):
            file.replace(destination)
        disk.flush(self._folder)
        for old in self._existing():
            if old not in new:
                old.unlink()

    def close(self) -> None:
        if self._staging:
            shutil.rmtree(self._staging, ignore_errors=True)

    def version(self) -> str:
        """Tells the files that are at the destination now from earlier ones, and from copies."""
        with contextlib.suppress(OSError):
            return str([(x.name, x.lstat().st_mtime_ns) for x in self._existing()])
        return ""

    def _existing(self) -> list[pathlib.Path]:
        """The files that these weights would replace, starting with those that readers open."""
        named = (
            [self._path] if self._is_file else [self._path / SINGLE_FILE, self._path / INDEX_FILE]
        )
        shards = [] if self._is_file else sorted(self._path.glob("model*"))
        return [*filter(os.path.lexists, named), *(x for x in shards if _SHARD.fullmatch(x.name))]

    def _file_names(self, existing: Sequence[pathlib.Path]) -> list[str]:
        count, taken = len(self._groups), {file.name for file in existing}
        if count == 1:
            return [self._single]
        # An older set must stay intact until its index is replaced, so its names are avoided.
        tags = ["", *(f"-{i + 2}" for i in range(len(taken)))]
        sets = ([f"model-{i + 1:05}-of-{count:05}{t}{SUFFIX}" for i in range(count)] for t in tags)
        return next(names for names in sets if taken.isdisjoint(names))

    def _index(self) -> dict[str, Any]:
        return {
            "metadata": {"total_size": self._nbytes},
            "weight_map": {name: file.name for name, (file, _) in self._places.items()},
        }

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            was_cleared = self._staging and isinstance(error, FileNotFoundError)
            fix = (
                "Another export to this path has begun. Let only one process write there."
                if was_cleared
                else "Make room, or choose another path."
            )
            raise OSError(
                error.errno,
                f"Cannot write {self._nbytes:,} bytes of weights to {self._path}: "
                f"{error.strerror}. Nothing there was replaced. {fix}",
            ) from error


def _grouped(entries: Sequence[Entry], max_file_size: float) -> list[list[Entry]]:
    groups: list[list[Entry]] = [[]]
    size = 0
    for entry in entries:
        if groups[-1] and size + entry.nbytes > max_file_size:
            groups.append([])
            size = 0
        groups[-1].append(entry)
        size += entry.nbytes
    return groups


def _header(entries: Sequence[Entry], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int]]:
    """Returns the start of a file, and where each tensor begins after it."""
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    offsets, end = {}, 0
    # With the widest dtypes first and the header padded, every tensor is aligned.
    for entry in sorted(entries, key=lambda entry: -entry.dtype.itemsize):
        offsets[entry.name], end = end, end + entry.nbytes
        header[entry.name] = {
            "dtype": CODES[entry.dtype],
            "shape": entry.shape,
            "data_offsets": [offsets[entry.name], end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, offsets
