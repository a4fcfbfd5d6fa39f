"""`zero_jax.json`, which describes a checkpoint. It is written last, and completes it.

Every later version must go on reading what `write` has ever written. A change that an older `read`
would misread needs a new `FORMAT`.
"""

import dataclasses
import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from zero_jax.checkpoint import _files
from zero_jax.checkpoint._files import Location

FORMAT = 1
FILE = "zero_jax.json"


@dataclasses.dataclass(frozen=True)
class ArrayType:
    """An array's true shape and the name of its dtype."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def has_data(self) -> bool:
        return all(self.shape) and self.dtype != str(jax.dtypes.float0)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


Value = bool | int | float | str


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What a checkpoint holds. The fields' names are the keys of the stored JSON.

    Attributes:
      leaves: For each leaf's name, its type if it is an array, and otherwise its value.
      links: For the state of each transformation in an optimizer, by name, the name of its class.
      directory: The subdirectory that holds the arrays, as an Orbax checkpoint.
      files: The size of each file in it.
      classes: As `links`, but for every named tuple and quantized weight. Early ones have none.
      adam_rules: By the name of a `ZeroState`, the rule of each `ScaleByAdamState` in it, or "".
    """

    leaves: Mapping[str, ArrayType | Value]
    links: Mapping[str, str]
    directory: str = ""
    files: Mapping[str, int] = dataclasses.field(default_factory=dict)
    classes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    adam_rules: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)


def write(directory: Location, manifest: Manifest) -> None:
    content = dataclasses.asdict(manifest)
    document = {"format": FORMAT, "checksum": _checksum(content), **content}
    (directory / FILE).write_text(json.dumps(document) + "\n")
    _files.flush(directory / FILE)
    _files.flush(directory)


def read(directory: Location) -> Manifest:
    file = directory / FILE
    if not file.exists():
        raise FileNotFoundError(_why_absent(directory))
    try:
        content = json.loads(file.read_bytes())
        version = content.pop("format")
        is_newer = version > FORMAT
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise _files.damaged(file, "is truncated, or is not a manifest") from error
    if is_newer:
        raise ValueError(
            f"The checkpoint at {directory} has format version {version}, and this zero_jax reads "
            f"versions up to {FORMAT}. Upgrade zero_jax."
        )
    if content.pop("checksum", None) != _checksum(content):
        raise _files.damaged(file, "does not match its checksum")
    leaves = {
        name: ArrayType(tuple(x["shape"]), x["dtype"]) if isinstance(x, dict) else x
        for name, x in content["leaves"].items()
    }
    later = {name: content.get(name, {}) for name in ("classes", "adam_rules")}
    return Manifest(leaves, content["links"], content["directory"], content["files"], **later)


def _checksum(content: Any) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _why_absent(directory: Location) -> str:
    if not directory.exists():
        return f"There is no checkpoint at {directory}: the path does not exist."
    below = sorted(
        file.parent for depth in ("*", "*/*") for file in directory.glob(f"{depth}/{FILE}")
    )
    hint = (
        f"Pass a checkpoint's own directory, such as {below[-1]}."
        if below
        else "Either that file was lost, or zero_jax.checkpoint did not finish a save here."
    )
    return f"There is no checkpoint at {directory}: {FILE} is missing. {hint}"
