"""Sizes and checksums of a checkpoint's files, which Orbax does not keep."""

import os
import zlib
from collections.abc import Iterator, Mapping

import jax
from etils import epath

_BLOCK_BYTES = 1 << 20

# For each file's path within a directory, its size and its CRC-32.
Inventory = Mapping[str, tuple[int, int]]


def is_local(path: epath.Path) -> bool:
    return "://" not in os.fspath(path)


def take_inventory(root: epath.Path, within: str = "", known: Inventory | None = None) -> Inventory:
    """Reads every file under `root / within`, but for those already `known`."""
    known = known or {}
    return {name: known.get(name) or _measure(root / name) for name in _names(root, within)}


def verify(root: epath.Path, inventory: Inventory) -> None:
    """Checks this process's share of the files."""
    largest_first = sorted(inventory, key=lambda name: (-inventory[name][0], name))
    for name in largest_first[jax.process_index() :: jax.process_count()]:
        if not (root / name).exists():
            raise damaged(root / name, "is missing")
        (size, checksum), (saved_size, saved_checksum) = _measure(root / name), inventory[name]
        if size != saved_size:
            cause = "is truncated" if size < saved_size else "has grown"
            raise damaged(root / name, f"{cause}: it has {size} bytes, not {saved_size}")
        if checksum != saved_checksum:
            raise damaged(root / name, "does not match its checksum")


def damaged(file: epath.Path, cause: str) -> ValueError:
    return ValueError(
        f"The checkpoint is damaged: {file} {cause}. Copy the checkpoint again if it is a copy, or "
        "restore an earlier one."
    )


def flush(path: epath.Path) -> None:
    """Makes a file, or a directory's list of files, survive a loss of power."""
    if is_local(path) and os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _names(root: epath.Path, within: str) -> Iterator[str]:
    if not (root / within).exists():
        return
    for child in sorted((root / within).iterdir()):
        name = f"{within}/{child.name}".lstrip("/")
        yield from _names(root, name) if child.is_dir() else [name]


def _measure(file: epath.Path) -> tuple[int, int]:
    size = checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(_BLOCK_BYTES):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return size, checksum
