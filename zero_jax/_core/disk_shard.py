"""One shard of an array, as a Zarr array whose chunks are files."""

import concurrent.futures
import contextlib
import functools
import itertools
import math
import os
import pathlib
import re
import shutil
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import tensorstore as ts

from zero_jax._core.disk_boxes import Box, Shape, overlap, shape_of, shifted, tiles, tiles_met
from zero_jax._core.disk_folder import Folder
from zero_jax._core.disk_heap import Heap

Region = int | Box
T = TypeVar("T")

PIECE_SIZE = 1 << 22
# Smaller layers of a stack share a file, since a file costs more than rewriting their neighbours.
_MIN_LAYER_SIZE = 1 << 14
_MAX_LAYERS = 256
# XLA's CPU backend uses a buffer so aligned without copying it.
_ALIGNMENT = 64

_heap = Heap()
_first_user = functools.cache(os.getpid)


class Pending(Generic[T]):
    """A read or a write under way."""

    def __init__(self, futures: Sequence[Any], value: T, explain: Callable[[Exception], Exception]):
        self._futures, self._value, self._explain = futures, value, explain

    def done(self) -> bool:
        return all(future.done() for future in self._futures)

    def result(self) -> T:
        try:
            for future in self._futures:
                future.result()
        except (ValueError, OSError) as error:
            raise self._explain(error) from error
        return self._value


def piece_shape(shape: Shape, limit: int | None = None) -> Shape:
    """The shape of the contiguous, nearly equal boxes of at most `limit` elements in `shape`."""
    limit = limit or PIECE_SIZE
    if math.prod(shape) <= limit:
        return tuple(max(size, 1) for size in shape)
    if (row := math.prod(shape[1:])) > limit:
        return (1, *piece_shape(shape[1:], limit))
    count = -(-shape[0] // (limit // row))
    return (-(-shape[0] // count), *shape[1:])


def aligned_empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return np.ndarray(shape, dtype, raw.data, start)


def _chunk_shape(shape: Shape) -> Shape:
    """Divides each piece, and each layer of what may be a stack of layers."""
    piece = piece_shape(shape)
    is_stack = len(shape) > 2 or (len(shape) == 2 and shape[0] <= _MAX_LAYERS)
    return (1, *piece[1:]) if is_stack and math.prod(shape[1:]) >= _MIN_LAYER_SIZE else piece


@functools.cache
def _context() -> ts.Context:
    """Few threads, since `malloc` keeps what each has freed for that thread alone."""
    return ts.Context(
        {
            "file_io_sync": False,
            # Each of its writes makes a new file and renames it, on which `frozen` relies.
            "file_io_locking": {"mode": "none"},
            "file_io_mode": {"mode": "memmap"},  # One copy fewer.
            "file_io_concurrency": {"limit": 4},
            "data_copy_concurrency": {"limit": 4},
        }
    )


@functools.cache
def _writers() -> concurrent.futures.Executor:
    return concurrent.futures.ThreadPoolExecutor(4, "zero_jax_disk")


def _overwrite(chunk: pathlib.Path, bits: np.ndarray) -> None:
    """TensorStore can only replace a file, which takes several times as long.

    A chunk is its elements in row-major order, and any padding comes last.
    """
    with open(chunk, "r+b") as file:
        file.write(np.ascontiguousarray(bits).data)


class DiskShard:
    """A region is an index of the first dimension, or a tuple of slices: `()` is all of it.

    Reads and writes take effect in the order of the calls. What was never written reads as zeros.
    """

    def __init__(self, folder: Folder, shape: Shape, dtype: np.dtype):
        self.folder, self.shape, self.dtype = folder, shape, dtype
        self._chunk = _chunk_shape(shape)
        self._path = folder.path / folder.new_name()
        self._written: set[Shape] = set()
        self._busy: dict[Shape, list[tuple[Any, bool]]] = {}
        self._lost: str | None = None  # Why a write failed.
        self._copies: weakref.WeakSet[DiskShard] = weakref.WeakSet()
        self._shared: set[Shape] = set()  # Of a copy, the chunks whose files its original has too.
        self.remove = weakref.finalize(self, _remove, folder, self._path, self._busy)
        self.remove.atexit = False
        self._promise()

    def read(self, region: Region = (), out: np.ndarray | None = None) -> Pending[np.ndarray]:
        """Starts to read a region, into `out` if given, which is contiguous and of its size."""
        box, shape = self._locate(region)
        _heap.moved(math.prod(shape) * self.dtype.itemsize)
        out = aligned_empty(shape, self.dtype) if out is None else out
        bits, futures = self._as_bits(out, box), []
        for chunk, in_shard, in_box in tiles_met(box, self._chunk):
            if chunk not in self._written:
                bits[in_box] = 0
                continue
            self._wait_for(chunk, reads_too=False)
            target = ts.array(bits[in_box or ...], copy=False, write=True, context=_context())
            futures.append(target.write(self._store[in_shard]).commit)
            self._busy[chunk].append((futures[-1], False))
        return Pending(futures, out, self._unreadable)

    def write(self, data: Any, region: Region = ()) -> Pending[None]:
        """Starts to write a region. `data` has its size, and must not change until that is done."""
        box, shape = self._locate(region)
        _heap.moved(math.prod(shape) * self.dtype.itemsize)
        bits, futures = self._as_bits(np.asarray(data, order="C"), box), []
        for chunk, in_shard, in_box in tiles_met(box, self._chunk):
            self._wait_for(chunk, reads_too=True)
            futures.append(self._start_write(chunk, in_shard, bits[in_box or ...]))
            self._busy[chunk].append((futures[-1], True))
            self._written.add(chunk)
            for copy in self._copies:
                copy._shared.discard(chunk)
        for shard in (self, *self._copies):
            shard._promise()
        return Pending(futures, None, self._unwritable)

    def wait(self) -> None:
        """Waits for the writes so far, and raises if one has failed."""
        self._check()
        for chunk in list(self._busy):
            self._wait_for(chunk, reads_too=False)

    def frozen(self) -> "DiskShard":
        """A copy to read from. It shares each file until this shard overwrites that one."""
        self.wait()
        copy = DiskShard(self.folder, self.shape, self.dtype)
        copy._written, copy._shared = set(self._written), set(self._written)
        try:
            copy._path.mkdir()
            for chunk in self._written:
                name = _file_name(chunk)
                try:
                    os.link(self._path / name, copy._path / name)
                except OSError:  # Some file systems have no hard links.
                    shutil.copyfile(self._path / name, copy._path / name)
                    copy._shared.discard(chunk)
        except OSError as error:
            raise self._unreadable(error) from error
        self._copies.add(copy)
        copy._promise()
        return copy

    def _start_write(self, chunk: Shape, part: Box, bits: np.ndarray) -> Any:
        if chunk in self._written:
            sizes = zip(chunk, self._chunk, self.shape, strict=True)
            is_whole = shape_of(part) == tuple(min(step, n - i * step) for i, step, n in sizes)
            file = self._path / _file_name(chunk)
            if is_whole and not any(chunk in copy._shared for copy in self._copies):
                return _writers().submit(_overwrite, file, bits)
            try:
                file.stat()  # TensorStore would take the rest of a missing chunk for zeros.
            except OSError as error:
                raise self._unwritable(error) from error
        write = self._store[part].write(bits, can_reference_source_data_indefinitely=True).commit
        write.force()
        return write

    def _promise(self) -> None:
        """Tells the folder how much more of the disk this shard may come to take."""
        taken = (len(self._written) - len(self._shared)) * math.prod(self._chunk)
        if self.remove.alive:
            size = max(math.prod(self.shape) - taken, 0) * self.dtype.itemsize
            self.folder.promises[self._path] = size

    @functools.cached_property
    def _store(self) -> ts.TensorStore:
        metadata = {
            "shape": self.shape,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self._chunk}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
        }
        spec = {
            "driver": "zarr3",
            "kvstore": {"driver": "file", "path": f"{self.folder.alias / self._path.name}/"},
            "dtype": self._bits.name,
            "metadata": metadata,
            "store_data_equal_to_fill_value": True,
            "fill_missing_data_reads": False,
        }
        return ts.open(spec, open=True, assume_metadata=True, context=_context()).result()

    @property
    def _bits(self) -> np.dtype:
        """Zarr lacks some of JAX's dtypes, so each is stored as an unsigned integer."""
        return self.dtype if self.dtype.itemsize > 8 else np.dtype(f"u{self.dtype.itemsize}")

    def _as_bits(self, x: np.ndarray, box: Box) -> np.ndarray:
        if x.dtype != self.dtype or x.size != math.prod(shape_of(box)) or not x.flags.c_contiguous:
            raise ValueError(
                f"Expected contiguous {self.dtype}{list(shape_of(box))}, got "
                f"{x.dtype}{list(x.shape)}."
            )
        return x.reshape(shape_of(box)).view(self._bits)

    def _locate(self, region: Region) -> tuple[Box, Shape]:
        """The box that a region covers, and the shape that indexing by it gives."""
        self._check()
        if not isinstance(region, tuple):
            row = range(self.shape[0])[region]
            return self._locate((slice(row, row + 1),))[0], self.shape[1:]
        parts = (*region, *[slice(None)] * (len(self.shape) - len(region)))
        box = tuple(slice(*x.indices(n)[:2]) for x, n in zip(parts, self.shape, strict=True))
        return box, shape_of(box)

    def _wait_for(self, chunk: Shape, reads_too: bool) -> None:
        busy = self._busy.setdefault(chunk, [])
        for future, is_write in busy:
            if is_write and (error := future.exception()):
                raise self._unwritable(error) from error
            if reads_too:
                future.exception()
        busy[:] = [entry for entry in busy if not entry[0].done()]

    def _check(self) -> None:
        if self._lost is not None:
            raise self.folder.failure("An array was lost to a failed write", self._lost)
        if not self.remove.alive:
            raise RuntimeError("Array has been deleted.")
        if _first_user() != os.getpid():  # TensorStore would abort.
            raise RuntimeError(
                "A fork of a process that has arrays on disk cannot use any. Start it with "
                '`multiprocessing.get_context("spawn")`.'
            )

    def _unreadable(self, error: Exception) -> OSError:
        return self.folder.failure("Cannot read an array", _cause(error))

    def _unwritable(self, error: Exception) -> OSError:
        self._lost = _cause(error)
        return self.folder.failure("Cannot write an array", self._lost)


def read_across(shards: Iterable[tuple[Box, DiskShard]], box: Box, dtype: np.dtype) -> np.ndarray:
    """Reads a box of an array from shards that cover it, each given after its place."""
    result = np.empty(shape_of(box), dtype)
    for index, shard in shards:
        common = overlap(box, index)
        for tile in tiles(shape_of(common), piece_shape(shape_of(common))):
            part = shifted(tile, [x.start for x in common])
            data = shard.read(shifted(part, [-x.start for x in index])).result()
            result[shifted(part, [-x.start for x in box])] = data
    return result


def _file_name(chunk: Shape) -> str:
    return ".".join(["c", *map(str, chunk)])


def _cause(error: Exception) -> str:
    """TensorStore's messages end in a long description of the array."""
    if code := re.search(r"os_error_code='(\d+)'", str(error)):
        return os.strerror(int(code[1]))
    if isinstance(error, OSError) and error.strerror and not isinstance(error, FileNotFoundError):
        return error.strerror
    if isinstance(error, FileNotFoundError) or str(error).startswith("NOT_FOUND"):
        return "one of its files has been removed"
    return re.split(r" \[(source locations|tensorstore_spec)", str(error))[0]


def _remove(folder: Folder, path: pathlib.Path, busy: dict[Shape, list[Any]]) -> None:
    del folder.promises[path]
    if folder.pid == os.getpid():
        for future, _ in itertools.chain(*busy.values()):
            future.exception()  # A write under way would make the directory again.
        with contextlib.suppress(OSError):
            shutil.rmtree(path)
