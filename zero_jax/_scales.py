"""Recognizes the scales of quantized arrays, whichever library made them."""

import math
import re
from collections.abc import Sequence

import jax.numpy as jnp

from zero_jax._trees import Leaf, Path, is_array, is_floating

_SCALE_NAME = re.compile("scale|absmax|zero|offset|biases|codebook|quant_map|^code$", re.IGNORECASE)


def quantized_paths(leaves: Sequence[Leaf]) -> set[Path]:
    """The codes and scales among these leaves, which must keep their dtypes.

    Codes are integers or 8-bit floats, and their scales are the floats beside them that are named
    like scales. So is a smaller float in a pair or an object with one-byte codes, unless a bias.
    """
    siblings: dict[Path, list[Leaf]] = {}
    for leaf in leaves:
        if leaf.path and is_array(leaf.value):
            siblings.setdefault(_parent(leaf.path), []).append(leaf)
    found: set[Path] = set()
    for group in siblings.values():
        for codes in filter(_could_be_codes, group):
            is_record = len(group) == 2 or codes.is_field
            if scales := {leaf.path for leaf in group if _is_scale(leaf, codes, is_record)}:
                found |= {codes.path, *scales}
    return found


def _parent(path: Path) -> Path:
    """The keys of a flat dictionary, such as "mlp.up.scales", are paths too."""
    return (*path[:-1], *re.split("[./]", str(path[-1]))[:-1])


def _could_be_codes(leaf: Leaf) -> bool:
    is_integer = jnp.issubdtype(leaf.value.dtype, jnp.integer)
    return bool(leaf.shape) and (is_integer or (is_floating(leaf.value) and _is_one_byte(leaf)))


def _is_one_byte(leaf: Leaf) -> bool:
    return leaf.value.dtype.itemsize == 1


def _is_scale(leaf: Leaf, codes: Leaf, is_record: bool) -> bool:
    if leaf is codes or not is_floating(leaf.value):
        return False
    name = re.split("[./]", str(leaf.path[-1]))[-1]
    is_smaller = math.prod(leaf.shape) < math.prod(codes.shape)
    unnamed = is_record and _is_one_byte(codes) and is_smaller and name != "bias"
    return unnamed or bool(_SCALE_NAME.search(name))
