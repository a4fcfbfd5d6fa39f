"""Checkpoints on Orbax that resume at any stage, device count, padding or offload setting."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zero_jax.checkpoint._api import Restore, Save, restore, save, save_async

__all__ = ["Restore", "Save", "restore", "save", "save_async"]


def __getattr__(name: str) -> Any:
    """Imports Orbax at first use, so that a program without checkpoints does not wait for it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("zero_jax.checkpoint._api"), name)


def __dir__() -> list[str]:
    return __all__
