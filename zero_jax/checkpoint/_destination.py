"""Where a save is written, and how it takes the place of an older one.

A save is staged in a hidden directory. If nothing is at its path, that directory lies beside the
path, and is renamed to it. Otherwise it lies within: its arrays are moved beside the old ones, and
one rename of the manifest switches from those to these. A bucket cannot rename a directory, so
there a save is written at its path, and the manifest completes it.
"""

import contextlib
import dataclasses
import os
import re
import zlib

from zero_jax.checkpoint import _files, _manifest
from zero_jax.checkpoint._files import Location

_STAGING = ".zero_jax-unfinished"


def prepare(path: Location, overwrite: bool) -> bool:
    """Clears what a killed save left. Returns whether `path` is a directory to be saved into."""
    if not path.exists():
        if _files.is_local(path):
            with contextlib.suppress(OSError):
                for directory in _withdrawn(path.parent, _prefix(path)):
                    _files.remove(directory)
        return False
    if not path.is_dir():
        raise FileExistsError(f"{path} is a file, and a checkpoint is a directory. Choose another.")
    if (path / _manifest.FILE).exists():
        if not overwrite:
            raise FileExistsError(
                f"There is already a checkpoint at {path}. Choose another path, or pass "
                "overwrite=True."
            )
    else:
        # Unless a save was under way, arrays are those of a checkpoint that lost its manifest.
        staged = _starting_with(path, _STAGING)
        if others := sorted(set(path.iterdir()) - {*staged, *(_arrays(path) if staged else [])}):
            raise FileExistsError(
                f"{path} is not a checkpoint, and holds {others[0].name!r}. Choose a new or empty "
                "directory: even overwrite=True replaces only a checkpoint."
            )
    if not _files.is_local(path):
        raise FileExistsError(f"{path} cannot be replaced safely in a bucket. Choose a new path.")
    _sweep(path)
    return True


@dataclasses.dataclass(frozen=True)
class Destination:
    """The path of one save.

    Attributes:
      path: Where the checkpoint is to be.
      in_place: Whether `path` is an existing directory, so that the save is staged within it.
      arrays: The name of the directory of its arrays, which no other save has.
    """

    path: Location
    in_place: bool
    arrays: str

    @property
    def staging(self) -> Location:
        if not _files.is_local(self.path):
            return self.path
        parent = self.path if self.in_place else self.path.parent
        return parent / (_prefix(self.path) + self.arrays)

    def commit(self) -> None:
        """Makes the checkpoint in `staging` the one at `path`."""
        path, staging = self.path, self.staging
        if self.in_place:
            if _manifest.read(staging).files:
                (staging / self.arrays).rename(path / self.arrays)
            _files.flush(path)
            (staging / _manifest.FILE).replace(path / _manifest.FILE)
            _files.flush(path)
            with contextlib.suppress(OSError):  # The save stands, and the next one tries again.
                _sweep(path)
        elif staging != path:
            staging.rename(path)
            _files.flush(path.parent)

    def discard(self) -> None:
        """Frees the space that a failed save took."""
        if self.in_place and (self.staging / _manifest.FILE).exists():
            _files.remove(self.path / self.arrays)
        _files.remove(self.staging)


def _sweep(path: Location) -> None:
    """Deletes from a checkpoint's directory every unfinished save, and arrays that are not its own.

    The order keeps this safe if another program is saving there too. Each of the arrays came from
    a save that has committed by the time that the manifest is read, or that no longer can.
    """
    arrays, staged = _arrays(path), _withdrawn(path, _STAGING)
    try:
        current = _manifest.read(path).directory
    except FileNotFoundError:
        current = None
    except ValueError:  # Damaged or newer. Its arrays stay until a new one has taken its place.
        current, arrays = None, []
    for directory in (*(x for x in arrays if x.name != current), *staged):
        _files.remove(directory)


def _withdrawn(parent: Location, prefix: str) -> list[Location]:
    """Renames unfinished saves, so that one that is still running cannot commit half deleted."""
    renamed = []
    for directory in _starting_with(parent, prefix):
        with contextlib.suppress(FileNotFoundError):
            renamed.append(directory.rename(parent / f"{prefix}-{os.urandom(4).hex()}"))
    return renamed


def _prefix(path: Location) -> str:
    """The prefix of a path's staging directories. It has a hash, as the name may be long."""
    return f"{_STAGING}-{zlib.crc32(os.fsencode(path.name)):08x}-"


def _starting_with(parent: Location, prefix: str) -> list[Location]:
    return [child for child in parent.iterdir() if child.name.startswith(prefix)]


def _arrays(path: Location) -> list[Location]:
    return [child for child in path.iterdir() if re.fullmatch(r"arrays-[0-9a-f]{8}", child.name)]
