"""Recognizes the scales of quantized arrays, whichever library made them."""

import collections
import math
import re
from collections.abc import Iterator, Sequence

import jax.numpy as jnp

from zero_jax._core.trees import Leaf, Path, is_array, is_floating

_SCALE_NAME = re.compile("scale|absmax|zero|offset|biases|codebook|quant_map|^code$", re.IGNORECASE)
_CODE_NAME = re.compile("^[qw]$|^w?q|quant|weight|kernel|code|pack|data|value", re.IGNORECASE)
# The name of a part of a layer. Any other key is a layer of its own, whose scale may be a norm's.
_PART = re.compile(
    r"""w | q?(weight|kernel|value|array|param)s? | codes | packed | data | meta(data)? | state2
      | (\w+_)?(de)?quant(ization|izer|ized)?_?(state|params|info|meta|data|config)?
      | (\w+_)?(scales?|absmax|zeros?|offsets?|codebooks?)(_t|_inv|_points?)?""",
    re.IGNORECASE | re.VERBOSE,
)

Keys = tuple[str, ...]


def quantized_paths(leaves: Sequence[Leaf]) -> set[Path]:
    """The codes and scales among these leaves, which must keep their dtypes.

    Codes are one-byte numbers, or wider integers that are named like weights. Their scales are the
    floats named like scales in their layer, or at their place in a parallel tree. So is a smaller
    float in a pair or an object with one-byte codes, unless it is a bias.
    """
    arrays = [leaf for leaf in leaves if leaf.path and is_array(leaf.value)]
    within: dict[Keys, list[tuple[Keys, Leaf]]] = collections.defaultdict(list)
    for leaf in arrays:
        keys = _keys(leaf)
        for i in range(len(keys)):
            within[keys[:i]].append((keys[i:], leaf))
    found = _in_parallel_trees(arrays)
    for members in within.values():
        for keys, codes in members:
            is_own = _is_own(keys) and _could_be_codes(codes)
            if is_own and (
                scales := {x.path for x in _scales(codes, keys, members)} - {codes.path}
            ):
                found |= {codes.path, *scales}
    return found


def _in_parallel_trees(arrays: Sequence[Leaf]) -> set[Path]:
    """Such as `weights/up/kernel` and `scales/up/kernel`, which may be a list."""
    codes = {
        (x.path[:i], x.path[i + 1 :]): x.path
        for x in filter(_could_be_codes, arrays)
        for i in range(len(x.path) - 1)
    }
    found: set[Path] = set()
    for x in arrays if codes else ():
        for i, key in enumerate(x.path[:-1]):
            rest = x.path[i + 1 :]
            for place in (rest, rest[:-1]) if str(rest[-1]).isdigit() else (rest,):
                if _SCALE_NAME.search(str(key)) and (other := codes.get((x.path[:i], place))):
                    found |= {x.path, other}
    return found


def _scales(codes: Leaf, place: Keys, members: Sequence[tuple[Keys, Leaf]]) -> Iterator[Leaf]:
    """`members` are the arrays within one node, by their keys from there. `place` is the codes'."""
    fields = [keys for keys, _ in members if _is_field(keys) and keys[0] != "bias"]
    # Beside two arrays, a list is no part of their pair.
    if sum(len(keys) == 1 for keys in fields) > 1:
        fields = [keys for keys in fields if not keys[1:]]
    is_pair = len({keys[0] for keys in fields}) == 2
    is_record = len(place) == 1 and _is_one_byte(codes) and (is_pair or codes.is_field)
    unnamed = set(fields) if is_record else set()
    for keys, leaf in members:
        if not is_floating(leaf.value):
            continue
        is_smaller = math.prod(leaf.shape) < math.prod(codes.shape)
        is_unnamed = keys in unnamed and is_smaller
        # AQT's `bias` is a list of zero points, where a layer's is one array.
        is_listed = place == ("qvalue",) and _is_field(keys) and len(keys) > 1
        # A norm's scale has fewer dimensions than a kernel, in a stack of layers too.
        is_no_norm = len(keys) == 2 and len(leaf.shape) >= len(codes.shape) > 1 and is_smaller
        is_named = _is_own(keys) and any(map(_SCALE_NAME.search, keys))
        if is_named or is_unnamed or is_listed or (is_no_norm and _SCALE_NAME.search(keys[1])):
            yield leaf


def _keys(leaf: Leaf) -> Keys:
    """The keys of a flat dictionary, such as "mlp.up.scales", are paths too."""
    return tuple(part for key in leaf.path for part in re.split("[./]", str(key)))


def _is_field(keys: Keys) -> bool:
    """Whether they lead to a child, or into a child that is a list of arrays."""
    return all(key.isdigit() for key in keys[1:])


def _is_own(keys: Keys) -> bool:
    """Whether they stay within a layer. A list of nodes is one of layers, unless it is a part."""
    within_parts = all(key.isdigit() or _PART.fullmatch(key) for key in keys[:-1])
    return _is_field(keys) or (within_parts and not keys[0].isdigit())


def _could_be_codes(leaf: Leaf) -> bool:
    name = next((key for key in reversed(_keys(leaf)) if not key.isdigit()), "")
    is_integer = jnp.issubdtype(leaf.value.dtype, jnp.integer)
    if _is_one_byte(leaf) or name == "qvalue":  # AQT also keeps codes in wide floats.
        return bool(leaf.shape) and (is_integer or is_floating(leaf.value))
    return bool(leaf.shape) and is_integer and bool(_CODE_NAME.search(name))


def _is_one_byte(leaf: Leaf) -> bool:
    return leaf.value.dtype.itemsize == 1
