"""Exports LoRA adapters as PEFT stores them."""

import json
import math
import numbers
import os
import pathlib
from collections.abc import Sequence

import jax.numpy as jnp
from jax.typing import DTypeLike

from zero_jax._core import disk
from zero_jax._core.disk import PathLike
from zero_jax._core.trees import PyTree
from zero_jax.weights._adapters import CONFIG_FILE, WEIGHTS_FILE, config_for
from zero_jax.weights._names import NameRule
from zero_jax.weights._save import write
from zero_jax.weights._writer import Entry, StagedExport


def save_adapter(
    path: PathLike,
    params: PyTree,
    opt_state: PyTree = None,
    *,
    names: NameRule,
    alpha: float,
    base_model: str | None = None,
    dtype: DTypeLike | None = jnp.float32,
    overwrite: bool = False,
) -> None:
    """Writes LoRA adapters into a folder that PEFT's `PeftModel.from_pretrained` loads.

    `load` reads its "adapter_model.safetensors" with the same `names`, and `save(..., adapter=)`
    merges it into a base.

    Args:
      path: The folder. Its other files are left alone.
      params: The adapters, or a tree or module that has them.
      opt_state: As for `save`.
      names: As for `load`. It gives "base_model.model.<module>.lora_A.weight" as `[rank, inputs]`,
        the same with "lora_B" as `[outputs, rank]`, and None for each leaf of the base.
      alpha: The model adds `alpha / rank` times an adapter's output. If it adds it unscaled, as
        `nnx.LoRA` does, this is the rank.
      base_model: The base's name on Hugging Face, or its folder, for the config.
      dtype: As for `save`.
      overwrite: Whether to replace an adapter that is already there.

    Raises:
      ValueError: If the tensors are not pairs of one rank, under PEFT's names.
      FileExistsError: If there is an adapter at `path`, and `overwrite` is false.
    """

    def stage(entries: Sequence[Entry]) -> StagedExport:
        if not (isinstance(alpha, numbers.Real) and 0 < float(alpha) < math.inf):
            raise ValueError(f"alpha must be a positive number, got {alpha!r}.")
        shapes = {entry.name: entry.shape for entry in entries}
        base = None if base_model is None else disk.text(base_model)
        config = config_for(shapes, int(alpha) if alpha % 1 == 0 else float(alpha), base)
        return _StagedAdapter(path, entries, json.dumps(config, indent=2) + "\n")

    write(stage, params, opt_state, names, None, dtype, overwrite)


class _StagedAdapter(StagedExport):
    """The config scales the tensors, so the two are replaced together."""

    def __init__(self, path: PathLike, entries: Sequence[Entry], config: str):
        super().__init__(f"{disk.text(path)}/", entries, math.inf, {})  # A folder, of any name.
        self._single, self._config = WEIGHTS_FILE, config.encode()

    def _existing(self) -> list[pathlib.Path]:
        return list(filter(os.path.lexists, (self._path / WEIGHTS_FILE, self._path / CONFIG_FILE)))

    def _publish(self, files: Sequence[pathlib.Path]) -> None:
        old, new = self._path / CONFIG_FILE, files[0].with_name(CONFIG_FILE)
        with self._explained():
            new.write_bytes(self._config)
            disk.flush(new)
            if old.exists() and old.read_bytes() != self._config:
                old.unlink()  # Or a kill between the renames would leave it with the new tensors.
        super()._publish([*files, new])
