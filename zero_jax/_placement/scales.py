"""Recognizes the scales of quantized arrays, whichever library made them."""

import math
import re
from collections.abc import Sequence

import jax.numpy as jnp

from zero_jax._core.trees import Leaf, Path, is_array, is_floating

_SCALE_NAME = re.compile("scale|absmax|zero|offset|biases|codebook|quant_map|^code$", re.IGNORECASE)
_CODE_NAME = re.compile("^[qw]$|^w?q|quant|weight|kernel|code|pack|data|value", re.IGNORECASE)


def quantized_paths(leaves: Sequence[Leaf]) -> set[Path]:
    """The codes and scales among these leaves, which must keep their dtypes.

    Codes are one-byte numbers, or wider integers that are named like weights. Their scales are the
    floats named like scales beside them, or at their place in a parallel tree. So is a smaller
    float in a pair or an object with one-byte codes, unless it is a bias.
    """
    arrays = [leaf for leaf in leaves if leaf.path and is_array(leaf.value)]
    siblings: dict[Path, list[Leaf]] = {}
    for leaf in arrays:
        siblings.setdefault(_parent(leaf.path), []).append(leaf)
    found = _in_parallel_trees(arrays)
    for group in siblings.values():
        for codes in filter(_could_be_codes, group):
            is_record = sum(_name(leaf) != "bias" for leaf in group) == 2 or codes.is_field
            if scales := {leaf.path for leaf in group if _is_scale(leaf, codes, is_record)}:
                found |= {codes.path, *scales}
    return found


def _in_parallel_trees(arrays: Sequence[Leaf]) -> set[Path]:
    """Such as `weights/up/kernel` and `scales/up/kernel`."""
    codes = {
        (x.path[:i], x.path[i + 1 :]): x.path
        for x in filter(_could_be_codes, arrays)
        for i in range(len(x.path) - 1)
    }
    found: set[Path] = set()
    for x in arrays if codes else ():
        for i, key in enumerate(x.path[:-1]):
            if _SCALE_NAME.search(str(key)) and (other := codes.get((x.path[:i], x.path[i + 1 :]))):
                found |= {x.path, other}
    return found


def _name(leaf: Leaf) -> str:
    return re.split("[./]", str(leaf.path[-1]))[-1]


def _parent(path: Path) -> Path:
    """The keys of a flat dictionary, such as "mlp.up.scales", are paths too."""
    return (*path[:-1], *re.split("[./]", str(path[-1]))[:-1])


def _could_be_codes(leaf: Leaf) -> bool:
    is_integer = jnp.issubdtype(leaf.value.dtype, jnp.integer)
    if _is_one_byte(leaf):
        return bool(leaf.shape) and (is_integer or is_floating(leaf.value))
    return bool(leaf.shape) and is_integer and bool(_CODE_NAME.search(_name(leaf)))


def _is_one_byte(leaf: Leaf) -> bool:
    return leaf.value.dtype.itemsize == 1


def _is_scale(leaf: Leaf, codes: Leaf, is_record: bool) -> bool:
    if leaf is codes or not is_floating(leaf.value):
        return False
    name = _name(leaf)
    is_smaller = math.prod(leaf.shape) < math.prod(codes.shape)
    unnamed = is_record and _is_one_byte(codes) and is_smaller and name != "bias"
    return unnamed or bool(_SCALE_NAME.search(name))
