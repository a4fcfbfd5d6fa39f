"""Fetches the real model, and turns the text into its tokens."""

import dataclasses
from pathlib import Path

import corpus
import numpy as np
from llama_config import ModelError
from pretrained import Pretrained

from side_by_side.real_problem import RealProblem

MODEL = "HuggingFaceTB/SmolLM2-135M"


def folder_of(name: str) -> Path:
    """Downloads the model, unless `name` is a folder."""
    source = Pretrained.open(name)
    if source.config.biases or source.config.head_norms or source.config.windows:
        raise ModelError(f"The benchmark's model is a plain Llama, and {name} has more.")
    return source.folder.resolve()


def problem_of(folder: Path, scratch: Path, devices: int, rows: int, length: int) -> RealProblem:
    """The text is Python's language reference. Its tokens are stored in `scratch`."""
    source, text = Pretrained.open(str(folder)), scratch / "tokens.npy"
    np.save(text, source.encode(corpus.python_reference()))
    names = {field.name for field in dataclasses.fields(RealProblem)}
    sizes = {name: x for name, x in dataclasses.asdict(source.config).items() if name in names}
    return RealProblem(str(folder), str(text), **sizes, devices=devices, rows=rows, length=length)
