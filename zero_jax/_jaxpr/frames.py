"""Finds the line of the user's code that made an equation."""

import os
import sysconfig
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
