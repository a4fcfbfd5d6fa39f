"""Exports LoRA adapters as PEFT stores them."""

import json
import math
import numbers

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from zero_jax._core import disk
from zero_jax._core.disk import PathLike
from zero_jax._core.trees import ArraysOf, Graphs, PyTree
from zero_jax.weights._adapters import CONFIG_FILE, WEIGHTS_FILE, config_for
from zero_jax.weights._headers import local_path
from zero_jax.weights._names import NameRule, arrange
from zero_jax.weights._processes import LOCK, failing_together, spans_processes
from zero_jax.weights._save import save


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
    leaves = ArraysOf(Graphs(params).pure).leaves
    together, folder = failing_together(leaves), local_path(path)
    with LOCK:
        with together():
            if not (isinstance(alpha, numbers.Real) and 0 < float(alpha) < math.inf):
                raise ValueError(f"alpha must be a positive number, got {alpha!r}.")
            shapes = {name: x.tensor_shape for x in arrange(leaves, names) for name in x.names}
            base = None if base_model is None else disk.text(base_model)
            config = config_for(shapes, int(alpha) if alpha % 1 == 0 else float(alpha), base)
        file = folder / WEIGHTS_FILE
        save(file, params, opt_state, names=names, dtype=dtype, overwrite=overwrite)
        with together():
            if not spans_processes(leaves) or jax.process_index() == 0:
                staged = folder / f".{CONFIG_FILE}.partial"
                staged.write_text(json.dumps(config, indent=2) + "\n")
                disk.flush(staged)
                staged.replace(folder / CONFIG_FILE)
