"""Chooses the weights to quantize, and quantizes those that are in memory."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from zero_jax._core.disk_array import DiskArray
from zero_jax._core.quantized import FORMATS
from zero_jax._core.trees import ArraysOf, Graphs, Leaf, Path, PyTree, Role, is_floating
from zero_jax.weights import _codes

FormatRule = str | Callable[[Path, Any], str | None]

# Words in a path that mark what is small, trained, or too sensitive for a few bits.
_KEPT = re.compile(
    r"norm|embed|lora|adapter|router|classifier|logits"
    r"|(^|[./_])(ln|bias|scale|gain|wte|wpe|pos|head)\d*($|[./_])",
    re.IGNORECASE,
)


def quantize(params: PyTree, format: FormatRule) -> PyTree:
    """Replaces the matrices of a model's layers by `Quantized` weights, which are frozen.

    `load(..., quantize=...)` does the same without ever holding the unquantized model.

    Args:
      params: Params, linen variables or an nnx module, which may be sharded or abstract. It is not
        changed.
      format: "int8", "int4" or "nf4", which leaves embeddings, the output layer, norms, biases and
        adapters as they are. Or `fn(path, leaf)`, giving one of those or None for each leaf.

    Returns:
      A tree like `params`, laid out as `zero.shard` would lay it out.

    Raises:
      ValueError: If the format is unknown, or no leaf is chosen.

    Examples:
      >>> base = zero_jax.weights.quantize({"kernel": jnp.ones((128, 32), jnp.bfloat16)}, "nf4")
      >>> base["kernel"].codes.shape, base["kernel"].scales.shape
      ((64, 32), (2, 32))
    """
    graphs = Graphs(params)
    arrays = ArraysOf(graphs.pure)
    formats = choose_formats(arrays.leaves, format, "format")
    values = [
        _quantized(x, formats[x.path]) if x.path in formats else x.value for x in arrays.leaves
    ]
    return graphs.merge(arrays.rebuild(values))[0]


def _quantized(leaf: Leaf, format: str) -> Any:
    if isinstance(leaf.array, DiskArray):
        raise TypeError(
            f"{leaf.name!r} is on disk. Quantize before `zero.shard`, or with `weights.load`."
        )
    like = _codes.described(leaf.value, format)
    return (
        like if isinstance(leaf.array, jax.ShapeDtypeStruct) else _codes.encoded(leaf.value, like)
    )


def choose_formats(leaves: Sequence[Leaf], rule: Any, argument: str) -> dict[Path, str]:
    """Returns the format of each leaf that is to be quantized."""
    weights = [
        x
        for x in leaves
        if x.role in (Role.PARAM, Role.COLLECTION) and is_floating(x.value) and 0 not in x.shape
    ]
    if callable(rule) and not isinstance(rule, type):
        given = ((x, rule(x.path, x.for_rules)) for x in weights)
        formats = {x.path: _checked_for(x, format) for x, format in given if format is not None}
    else:
        depths = {x.shape[0] for x in weights if len(x.shape) > 2}
        chosen = (x.path for x in weights if _is_matrix_of_a_layer(x, depths))
        formats = dict.fromkeys(chosen, _checked(rule, argument))
    if not formats:
        raise ValueError(
            f"No leaf was chosen to quantize, among {[x.name for x in weights[:5]]} and any others "
            f"that are not quantized yet. Choose them with {argument}=fn(path, leaf)."
        )
    return formats


def _is_matrix_of_a_layer(leaf: Leaf, depths: set[int]) -> bool:
    """`depths` are the sizes that a stack of layers may have."""
    if leaf.role is not Role.PARAM or _KEPT.search(leaf.name) or not _is_wide(leaf):
        return False
    is_kernel = leaf.name.endswith("kernel")
    stacks_vectors = len(leaf.shape) == 2 and leaf.shape[0] in depths and not is_kernel
    return sum(size > 1 for size in leaf.shape) > 1 and not stacks_vectors


def _is_wide(leaf: Leaf) -> bool:
    return np.dtype(leaf.value.dtype).itemsize > 1


def _checked_for(leaf: Leaf, format: Any) -> str:
    format = _checked(format, f"The format of {leaf.name!r}")
    if len(leaf.shape) < 2 or not _is_wide(leaf):
        raise ValueError(
            f"{leaf.name!r} is {leaf.value.dtype}{list(leaf.shape)}, and only matrices of 16 bits "
            "or more are quantized. Return None for it."
        )
    return format


def _checked(format: Any, what: str) -> str:
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(
            f"{what} must be one of {list(FORMATS)}, got {format!r}. To choose for each leaf, pass "
            "a function of (path, leaf) that returns one of those or None."
        )
    return format
