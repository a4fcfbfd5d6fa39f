"""Which tensors hold each leaf of a tree, and how their dimensions are arranged."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from zero_jax._core.padding import Shape
from zero_jax._core.trees import Leaf, Path, PyTree, Role, is_array, is_typed_key, numbers_as_arrays


@dataclasses.dataclass(frozen=True)
class Tensor:
    """How a leaf is stored in a file. One description serves for loading and for saving.

    Attributes:
      name: The tensor's name. A list of names stores a scanned stack as one tensor per layer.
      axes: For each dimension of the tensor, the leaf's axis that it is, or a tuple of axes to
        merge into it. The axis of a stack's layers is left out. By default the axes keep their
        order, and layers are on the first.
      tied: Other names that a file may have for the same weight. A load takes any of them, and
        raises if two differ. An export writes only `name`.

    Examples:
      >>> linear = zero_jax.weights.Tensor("fc.weight", axes=(1, 0))
      >>> convolution = zero_jax.weights.Tensor("conv.weight", axes=(3, 2, 0, 1))
      >>> heads = zero_jax.weights.Tensor("q.weight", axes=((1, 2), 0))  # [in, heads, size]
      >>> scanned = zero_jax.weights.Tensor([f"{i}.fc.weight" for i in range(12)], axes=(2, 1))
      >>> embedding = zero_jax.weights.Tensor("embed.weight", tied="lm_head.weight")
    """

    name: str | Sequence[str]
    axes: Sequence[int | Sequence[int]] | None = None
    tied: str | Sequence[str] = ()


NameRule = Callable[[Path, Any], str | Tensor | None]


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """A leaf's `Tensor`, checked against its shape.

    Attributes:
      leaf: The leaf.
      names: Its tensor, or one for each layer.
      groups: For each dimension of such a tensor, the leaf's axes that are merged into it.
      layer_axis: The leaf's axis that runs over `names`, if it is a stack.
      tied: Other names of its tensor.
    """

    leaf: Leaf
    names: tuple[str, ...]
    groups: tuple[tuple[int, ...], ...]
    layer_axis: int | None
    tied: tuple[str, ...] = ()

    def among(self, stored: Container[str]) -> "Arrangement":
        """Keeps, of a tied weight's names, those that a file has."""
        found = [name for name in (*self.names, *self.tied) if name in stored]
        if not self.tied or not found:
            return self
        return dataclasses.replace(self, names=(found[0],), tied=tuple(found[1:]))

    @property
    def order(self) -> tuple[int, ...]:
        """The leaf's axes as they are nested on disk, outermost first."""
        layers = () if self.layer_axis is None else (self.layer_axis,)
        return (*layers, *itertools.chain(*self.groups))

    @property
    def tensor_shape(self) -> Shape:
        return tuple(math.prod(self.leaf.shape[axis] for axis in group) for group in self.groups)


def with_numbers(tree: PyTree) -> PyTree:
    """A weight may be a Python number, as in `nnx.Param(0.5)`. It is stored as `shard` has it."""
    return numbers_as_arrays(tree, make=lambda x: np.asarray(x, jnp.result_type(x)))


def whole_weights(leaves: Sequence[Leaf]) -> list[Leaf]:
    """Makes one leaf of the codes and the scales of each `Quantized`, as files have one tensor."""
    whole = []
    for leaf in leaves:
        if not leaf.encoding or not leaf.encoding.is_decoded:
            whole.append(leaf)
        elif leaf.path[-1] != "scales":
            path, node = leaf.path[:-1], leaf.encoding.node
            whole.append(dataclasses.replace(leaf, path=path, value=node, encoding=None))
    return whole


def arrange(leaves: Sequence[Leaf], names: NameRule | None) -> list[Arrangement]:
    """Returns the arrangement of each leaf that belongs in a file."""
    if names is not None and not callable(names):
        raise TypeError(f"names must be a function of (path, leaf), got {type(names).__name__}.")
    arrangements, unstated = [], []
    for leaf in whole_weights(leaves):
        if leaf.role is Role.OPTIMIZER:
            raise ValueError(
                f"{leaf.name!r} is optimizer state, and safetensors hold weights. Pass only the "
                "params or the model, or use `zero_jax.checkpoint` for a whole run."
            )
        if not is_array(leaf.array) or is_typed_key(leaf.value):
            continue
        if isinstance(leaf.box, nnx.RngState):
            continue
        tensor = names(leaf.path, leaf.for_rules) if names else ".".join(map(str, leaf.path))
        if tensor is not None:
            arrangements.append(_checked(leaf, tensor))
            if isinstance(tensor, str) or tensor.axes is None:
                unstated.append(arrangements[-1])
    if not arrangements:
        raise ValueError(
            "No leaf has a tensor: the tree holds no arrays, or `names` returned None for them all."
        )
    _check_square_kernels(arrangements, unstated)
    return arrangements


def _check_square_kernels(every: Sequence[Arrangement], unstated: Sequence[Arrangement]) -> None:
    """Raises for a square kernel without `axes`, if all the other kernels are stored transposed."""

    def is_kernel(x: Arrangement) -> bool:
        is_matrix = [len(group) for group in x.groups] == [1, 1]
        is_weight = all(name.endswith(".weight") for name in x.names)
        return is_matrix and is_weight and x.leaf.path[-1:] == ("kernel",)

    oblong = [x for x in every if is_kernel(x) and x.tensor_shape[0] != x.tensor_shape[1]]
    if not oblong or any(x.groups[0] < x.groups[1] for x in oblong):
        return
    for x in filter(is_kernel, unstated):
        (rows,), (columns,) = x.groups
        raise ValueError(
            f"{x.leaf.name!r} is square and has no `axes`, but every kernel that is not square is "
            f"transposed, as {oblong[0].leaf.name!r} is. Give its Tensor axes={columns, rows} too, "
            f"or axes={rows, columns} if it is stored as it is."
        )


def _checked(leaf: Leaf, returned: Any) -> Arrangement:
    def refusal(fix: str) -> ValueError:
        return ValueError(
            f"names returned {returned!r} for {leaf.name!r}, which has shape {leaf.shape}. {fix}"
        )

    tensor = Tensor(returned) if isinstance(returned, str) else returned
    if not isinstance(tensor, Tensor):
        raise refusal("Return a string, a weights.Tensor, or None to leave the leaf out.")
    stacked = isinstance(tensor.name, list | tuple)
    names: tuple[Any, ...] = tuple(tensor.name) if stacked else (tensor.name,)
    if not all(isinstance(name, str) for name in names):
        raise refusal("A Tensor's name is a string, or a list of strings for a stack of layers.")
    tied: tuple[Any, ...] = (
        tuple(tensor.tied) if isinstance(tensor.tied, list | tuple) else (tensor.tied,)
    )
    if not all(isinstance(name, str) for name in tied) or (tied and stacked):
        raise refusal("`tied` is a name or a list of names, of a weight that is not a stack.")
    rank = len(leaf.shape)
    axes = range(stacked, rank) if tensor.axes is None else tensor.axes
    groups = tuple(tuple(group) if isinstance(group, Sequence) else (group,) for group in axes)
    used = list(itertools.chain(*groups))
    unused = [axis for axis in range(rank) if axis not in used]
    if len(unused) != stacked or len(used) + stacked != rank:
        but = ", except for that of the layers" if stacked else ""
        raise refusal(f"`axes` must have each of {list(range(rank))} once{but}.")
    if stacked and len(names) != leaf.shape[unused[0]]:
        raise refusal(f"Give one name for each of the {leaf.shape[unused[0]]} layers.")
    return Arrangement(leaf, names, groups, unused[0] if stacked else None, tied)
