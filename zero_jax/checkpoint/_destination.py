"""Where a save is written, and how it takes the place of an older one.

Orbax commits a new directory atomically, but to replace one it first deletes it. So a replacement
is committed inside the old checkpoint, its arrays are moved beside the old ones, and one rename of
the manifest switches from those to these.
"""

import contextlib
import os
import re

import orbax.checkpoint as ocp
from etils import epath

from zero_jax.checkpoint import _files, _manifest

_STAGING = ".zero_jax-unfinished"


def absolute(path: str | os.PathLike[str]) -> epath.Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"path must be a str or a Path, got a {type(path).__name__}. It comes first."
        )
    location = epath.Path(path)
    if not _files.is_local(location):
        return location
    return epath.Path(os.path.abspath(os.path.expanduser(location)))


def prepare(path: epath.Path, overwrite: bool) -> bool:
    """Clears what a killed save left. Returns whether `path` is a directory to be saved into."""
    if not path.exists():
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
        ours = [*_leftovers(path), *(_arrays(path) if (path / _STAGING).exists() else [])]
        if others := sorted(set(path.iterdir()) - set(ours)):
            raise FileExistsError(
                f"{path} is not a checkpoint, and holds {others[0].name!r}. Choose a new or empty "
                "directory: even overwrite=True replaces only a checkpoint."
            )
        for directory in _arrays(path):
            directory.rmtree()
    if not _files.is_local(path):
        raise FileExistsError(f"{path} cannot be replaced safely in a bucket. Choose a new path.")
    discard(path, in_place=True)
    return True


def target(path: epath.Path, in_place: bool) -> epath.Path:
    """The directory for Orbax to create."""
    return path / _STAGING if in_place else path


def commit(path: epath.Path, in_place: bool) -> None:
    """Makes what Orbax has committed the checkpoint at `path`."""
    if not in_place:
        return _files.flush(path.parent)
    staging, old = path / _STAGING, _arrays(path)
    manifest = _manifest.read(staging)
    if manifest.files:
        (staging / manifest.directory).rename(path / manifest.directory)
    _files.flush(path)
    (staging / _manifest.FILE).replace(path / _manifest.FILE)
    _files.flush(path)
    for directory in (*old, staging):
        with contextlib.suppress(OSError):  # The save stands, and the next one tries again.
            directory.rmtree()


def discard(path: epath.Path, in_place: bool) -> None:
    """Frees the space that an unfinished save took."""
    unfinished = path.parent / (path.name + ocp.utils.TMP_DIR_SUFFIX)
    for directory in _leftovers(path) if in_place else [unfinished]:
        directory.rmtree(missing_ok=True)


def _leftovers(path: epath.Path) -> list[epath.Path]:
    return [child for child in path.iterdir() if child.name.startswith(_STAGING)]


def _arrays(path: epath.Path) -> list[epath.Path]:
    return [child for child in path.iterdir() if re.fullmatch(r"arrays-[0-9a-f]{8}", child.name)]
