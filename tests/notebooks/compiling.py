"""Runs the notebooks' cells with chips that are not there, and can only be compiled for."""

import pathlib
import re

import jax
import pytest
from cells import replaced, sources

from zero_jax._planning import targets

KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "num_hidden_layers",
    "rope_theta",
)
# From the `config.json` of each model.
SMOLLM2 = {"1.7B": (2048, 8192, 32, 32, 24, 130_000), "360M": (960, 2560, 15, 5, 32, 100_000)}


@pytest.fixture(autouse=True)
def usual_compiler():
    wanted = {"jax_disable_most_optimizations": False, "jax_enable_compilation_cache": False}
    before = {name: jax.config.values[name] for name in wanted}
    for name, value in wanted.items():
        jax.config.update(name, value)
    with targets.offline():
        yield
    for name, value in before.items():
        jax.config.update(name, value)


def on_chips(path, target):
    """Returns a notebook's cells, and its variables once it has found the target's chips."""
    cells, chips = sources(path), list(targets.named(target).mesh().devices)
    names = {"pathlib": pathlib, "re": re, "found": chips}
    exec(replaced(cells["devices"], "in jax.devices() if", "in found if"), names)
    return cells, names


def define_smollm2(size, cells, names):
    """Runs the cell with the model, in place of the download of its config."""
    sizes = zip(KEYS, SMOLLM2[size], strict=True)
    names["config"] = dict(sizes, vocab_size=49152, rms_norm_eps=1e-5)
    exec(cells["model"], names)
