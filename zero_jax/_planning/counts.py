"""Reduces the shapes of a model's weights to the counts that the formula needs."""

import bisect
import collections
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from zero_jax._core.trees import ArraysOf, Graphs, Leaf, Path, PyTree, Role
from zero_jax._planning.formula import Model
from zero_jax.weights._quantize import choose_formats, quantize

Shapes = Mapping[str, tuple[int, ...]]

# One layer is in use while the next is fetched, or the last one's gradients leave.
_LAYERS_AT_ONCE = 2
# As in "layers.3." or "Dense_0/", and not in "w1" or "nf4_codes".
_INDEX = re.compile(r"(?<![a-zA-Z\d])\d+(?=[./]|$)")


class NoMatrices(ValueError):
    """A model has nothing that LoRA would adapt."""


def weights_of(params: PyTree) -> list[Leaf]:
    return [leaf for leaf in ArraysOf(Graphs(params).pure).leaves if leaf.role is not Role.BUFFER]


def count(leaf: Leaf) -> int:
    """The weights that a leaf stands for. Those of a quantized one count with its codes."""
    if leaf.encoding is None:
        return math.prod(leaf.shape)
    return math.prod(leaf.encoding.shape) * (leaf.path[-1] not in ("scales", "scale", "zero_point"))


def nbytes(leaf: Leaf) -> int:
    return math.prod(leaf.shape) * leaf.value.dtype.itemsize


def of_leaves(weights: Sequence[Leaf], paths: Collection[Path], state_bytes: float) -> Model:
    """`paths` are those of the weights that are trained, and `state_bytes` all of their state."""
    trained = [x for x in weights if x.path in paths]
    total, trainable = sum(map(count, weights)), sum(map(count, trained))
    return Model(
        total,
        trainable,
        param_bytes=sum(map(nbytes, weights)) / total,
        trained_bytes=sum(map(nbytes, trained)) / trainable,
        state_bytes=state_bytes / trainable,
        params_at_once=_share_at_once(weights, nbytes),
        grads_at_once=_share_at_once(trained, count),
    )


def of(source: Shapes | int, dtype: Any, moments: float, rank: int, format: str | None) -> Model:
    """All weights are trained, or else float32 adapters of a `rank` on each layer's matrices.

    A mere count of weights is taken to have the proportions of Llama 3.
    """
    if not isinstance(source, int):
        return _of_shapes(source, dtype, moments, rank, format)

    def total(width: int) -> int:
        return sum(map(math.prod, _llama(width).values()))

    widths = range(128, 2**22, 128)
    width = widths[bisect.bisect(widths, source, key=lambda width: total(width + 64))]
    model = _of_shapes(_llama(width), dtype, moments, rank, format)
    adapters = model.trainable * source / total(width) if rank else 0
    return model._replace(weights=source + adapters, trainable=adapters or source)


def _of_shapes(shapes: Shapes, dtype: Any, moments: float, rank: int, format: str | None) -> Model:
    base = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}
    if not rank:
        weights, each = weights_of(base), Model.with_adam(1, dtype, moments).state_bytes
        return of_leaves(weights, {x.path for x in weights}, each * sum(map(count, weights)))
    adapters = {}
    for (name,) in _matrices(base):
        *stack, rows, columns = shapes[str(name)]
        adapters[name] = jax.ShapeDtypeStruct((*stack, rank, rows + columns), jnp.float32)
    weights = weights_of({"base": quantize(base, format) if format else base, "lora": adapters})
    state_bytes = 4 * moments * sum(x.size for x in adapters.values())
    return of_leaves(weights, {("lora", name) for name in adapters}, state_bytes)


def _matrices(base: PyTree) -> Collection[Path]:
    """Those that `weights.quantize` would choose."""
    try:
        return choose_formats(weights_of(base), "int8", "quantize")
    except ValueError:
        raise NoMatrices(
            "The model has no matrix to adapt: its weights are vectors, or are named as embeddings "
            "and norms are. Pass their count instead."
        ) from None


def _llama(width: int) -> Shapes:
    layers, vocabulary = width // 128, min(32 * width, 128_256)
    columns = {"q": 4, "k": 1, "v": 1, "o": 4, "gate": 14, "up": 14, "down": 14}
    matrices = {name: (layers, width, width * n // 4) for name, n in columns.items()}
    return matrices | {"embed": (vocabulary, width), "head": (width, vocabulary)}


def _share_at_once(weights: Sequence[Leaf], size: Callable[[Leaf], int]) -> float:
    """A layer is what has one index in its path, a slice of all stacks, or else one weight."""
    layers: dict[str, float] = collections.defaultdict(float)
    for leaf in weights:
        if number := _INDEX.search(leaf.name):
            layers[number[0]] += size(leaf)
        elif len(leaf.shape) > 2:
            layers["stacks"] += size(leaf) / max(leaf.shape[0], 1)
        else:
            layers[leaf.name] += size(leaf)
    return min(_LAYERS_AT_ONCE * max(layers.values()) / sum(map(size, weights)), 1)
