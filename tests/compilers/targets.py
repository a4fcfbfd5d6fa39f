"""Eight devices of each kind that are not there, for the real compilers to compile for."""

import dataclasses

import pytest

from zero_jax._planning import targets

TPUS = ("v4", "v5e", "v5p", "v6e")


def need(name):
    """Returns the target, or skips the test and names what is missing."""
    target = targets.named(name)
    if extra := target.missing_compiler:
        pytest.skip(f"not compiled for {name}: the `{extra}` extra is not installed")
    return target


def mesh(chip, **sizes):
    return dataclasses.replace(need(f"8x{chip}"), sizes=sizes or {"data": 8}).mesh()
