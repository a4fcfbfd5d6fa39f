"""Finds safetensors files and reads what they hold, without their data."""

import json
import os
import pathlib
from typing import NamedTuple

import safetensors

from zero_jax._core import disk
from zero_jax._core.disk import PathLike

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
# What Transformers calls them. As there, the single file wins if a folder has both.
SINGLE_FILE, INDEX_FILE = f"model{SUFFIX}", f"model{INDEX_SUFFIX}"


class Header(NamedTuple):
    """Where one tensor is stored, and its type. `dtype` is the format's code, such as "BF16"."""

    file: pathlib.Path
    dtype: str
    shape: tuple[int, ...]


def local_path(path: PathLike) -> pathlib.Path:
    if disk.is_url(path):
        raise ValueError(
            f"{os.fspath(path)!r} is a URL, and safetensors need a local path. Copy the files, or "
            "mount the bucket."
        )
    return disk.absolute(path)


def read_headers(path: PathLike) -> dict[str, Header]:
    """Returns every tensor of a file, an index or a model's folder, if no file is truncated."""
    file = _entry_point(local_path(path))
    return _read_index(file) if file.suffix == ".json" else _read_file(file)


def _entry_point(path: pathlib.Path) -> pathlib.Path:
    if not path.exists():
        raise FileNotFoundError(
            f"{path} does not exist. Pass a safetensors file, an index or their folder. For a "
            "model on the Hugging Face Hub, that is what `snapshot_download` returns."
        )
    if not path.is_dir():
        return path
    for pattern in (SINGLE_FILE, INDEX_FILE, f"*{INDEX_SUFFIX}", f"*{SUFFIX}"):
        found = sorted(path.glob(pattern))
        if len(found) == 1:
            return found[0]
        if found:
            raise ValueError(
                f"{path} has neither {SINGLE_FILE} nor {INDEX_FILE} to choose among "
                f"{[file.name for file in found]}. Pass one file, or restore a sharded set's index."
            )
    if (path / "zero_to_fp32.py").exists() or any(path.glob("*_optim_states.pt")):
        raise FileNotFoundError(
            f"{path} holds a DeepSpeed checkpoint, whose pickles are never opened. Convert it with "
            "the script that was saved with it, `python zero_to_fp32.py . OUT "
            "--safe_serialization`, and pass OUT."
        )
    pickled = any(file.suffix in (".bin", ".pt", ".pth", ".ckpt") for file in path.iterdir())
    advice = "Pickled weights are never opened: convert them." if pickled else "Check the path."
    raise FileNotFoundError(f"{path} holds no {SUFFIX} file. {advice}")


def _read_index(index: pathlib.Path) -> dict[str, Header]:
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        files = {name: index.parent / file for name, file in weight_map.items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{index} is not a safetensors index, which is JSON with a `weight_map` from tensors "
            f"to files ({error!r}). Pass the model's folder. If this is its index, copy it again."
        ) from error
    headers = {}
    for file in sorted(set(files.values())):
        if not file.exists():
            raise FileNotFoundError(
                f"{file} is missing, though {index.name} lists it. Copy or download it again."
            )
        headers[file] = _read_file(file)
    for name, file in files.items():
        if name not in headers[file]:
            raise ValueError(
                f"{index} puts {name!r} in {file.name}, which has no such tensor. The files are "
                "not of one set: copy or download them again."
            )
    return {name: headers[file][name] for name, file in files.items()}


def _read_file(file: pathlib.Path) -> dict[str, Header]:
    with file.open("rb") as stream:  # Here, since the library reports any OSError as a lost file.
        start = stream.read(64)
    try:
        with safetensors.safe_open(file, "numpy") as tensors:
            views = {name: tensors.get_slice(name) for name in tensors.keys()}  # noqa: SIM118
            return {k: Header(file, v.get_dtype(), tuple(v.get_shape())) for k, v in views.items()}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} {_diagnosis(start, file.stat().st_size)} ({error})") from error


def _diagnosis(start: bytes, size: int) -> str:
    if len(start) < 9 or start[8:9] == b"{":
        return f"is truncated or damaged, at {size:,} bytes. Copy or download it again."
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights. Run `git lfs pull`."
    if start.startswith((b"PK", b"\x80")):
        return "is a pickle or an archive, which is never opened. Convert it to safetensors."
    return "is not a safetensors file."
