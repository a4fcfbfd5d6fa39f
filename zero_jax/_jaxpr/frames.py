"""Reads call stacks: the one that is running, and the one that made an equation."""

import inspect
import itertools
import os
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import JaxprEqn

JAX_FOLDER = f"{Path(jax.__file__).parent}{os.sep}"
_OWN = JAX_FOLDER, f"{Path(__file__).parents[1]}{os.sep}"
INSTALLED = *_OWN, *map(sysconfig.get_path, ("purelib", "platlib", "stdlib")), "<frozen"


def user_frame(eqn: JaxprEqn, outside: tuple[str, ...] = _OWN) -> Any:
    """The innermost frame that is `outside` some folders, by default JAX's and ours, or None."""
    frames = getattr(eqn.source_info.traceback, "frames", ())
    return next((x for x in frames if not x.file_name.startswith(outside)), None)


def expression_of(eqn: JaxprEqn) -> Any:
    """Where the code that called JAX has an operation, to the column, or None."""
    traceback: Any = eqn.source_info.traceback
    frames: Any = zip(*traceback.raw_frames(), strict=True) if traceback else ()
    for code, offset in frames:
        if not code.co_filename.startswith(_OWN):
            return code, next(itertools.islice(code.co_positions(), offset // 2, None), None)
    return None


def callers() -> Iterator[types.FrameType]:
    """The functions that are running, from the innermost outwards."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def locals_of(function: str) -> dict[str, Any]:
    """The variables of the innermost running function of this name, or none."""
    return next((x.f_locals for x in callers() if x.f_code.co_name == function), {})
