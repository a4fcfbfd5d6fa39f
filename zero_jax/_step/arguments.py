"""The arguments of a step, as arrays to trace and a hashable rest."""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
from flax import nnx

from zero_jax._core.trees import (
    Graphs,
    PyTree,
    flatten,
    flatten_arrays,
    is_array,
    is_number,
    is_variable,
    numbers_as_arrays,
)


class Arguments(Graphs):
    """The params and the loss's other arguments, flattened. nnx objects stand as their state.

    Attributes:
      arrays: The arrays, by position among the leaves. Those of the params come first.
      structure: Equal for arguments that differ only in their arrays.
    """

    def __init__(self, params: PyTree, args: Sequence[Any], kwargs: Mapping[str, Any]):
        super().__init__((params, tuple(args), dict(kwargs)))
        params, *rest = self.pure
        # As under `jit`, a new number does not compile the step anew.
        self.pure = _with_arrays(params, (float,)), *_with_arrays(rest, (int, float))
        leaves, self._pure_def = flatten_arrays(self.pure)
        self.arrays = {i: x for i, x in enumerate(leaves) if is_array(x)}
        self._static = tuple(None if is_array(x) else x for x in leaves)
        if any(map(_may_change, self._static)):
            _check_static(rest)
        # As under `jit`, a module's settings are compared and not hashed: they may be lists.
        attributes = [(key, _comparable(x)) for key, x in self._graphdef.attributes]
        graph = jax.tree.structure(dataclasses.replace(self._graphdef, attributes=attributes))
        self.structure: Hashable = self._treedef, graph, self._pure_def, self._static

    def emptied(self) -> "Arguments":
        """A copy for `rebuild`, which keeps no array alive."""
        empty = self.detached(None)
        empty.arrays = {}
        return empty

    def rebuild(self, arrays: Mapping[int, Any]) -> tuple[PyTree, Sequence[Any], dict[str, Any]]:
        """The params, `args` and `kwargs` with these arrays, and with new nnx objects."""
        return self.merge(self._pure_with(arrays))[0]

    def changed_in(self, after: "Arguments", before: Mapping[int, Any]) -> dict[int, Any]:
        """The arrays that a function has replaced in what `rebuild` made of `before`."""
        if after.structure != self.structure:
            raise ValueError(
                "The function added or removed an attribute of an nnx object, so each call would "
                "have another model. Take what it sows with `nnx.pop` inside the function, and "
                "return that."
            )
        return {i: x for i, x in after.arrays.items() if x is not before[i]}

    def updated(self, changed: Mapping[int, Any]) -> PyTree:
        """Gives the nnx objects their `changed` arrays, and returns the params with theirs."""
        parts = self._treedef.flatten_up_to(self._pure_with(self.arrays | dict(changed)))
        new = set(map(id, changed.values()))
        for own, position in zip(self.objects, self._positions, strict=True):
            state = parts[position]
            if isinstance(state, nnx.State):  # Flax cannot set a bare array within a tuple.
                state = nnx.filter_state(state, lambda _, x: is_variable(x) or id(x) in new)
            nnx.update(own, state)
        return self._with(parts, self.objects)[0]

    def _pure_with(self, arrays: Mapping[int, Any]) -> PyTree:
        return self._pure_def.unflatten(arrays.get(i, x) for i, x in enumerate(self._static))


def _comparable(attribute: Any) -> Any:
    """NaN is not equal to itself, so a module with that setting would seem to have changed."""
    value = getattr(attribute, "value", None)
    return "NaN" if isinstance(value, float) and math.isnan(value) else attribute


def _may_change(x: Any) -> bool:
    """Whether it holds values that its hash does not show."""
    is_by_identity = type(x).__hash__ is object.__hash__ and not callable(x)
    return type(x).__hash__ is None or (is_by_identity and bool(getattr(x, "__dict__", None)))


def _check_static(arguments: PyTree) -> None:
    for leaf in flatten(arguments)[0]:
        if not leaf.in_module and not is_array(leaf.value) and _may_change(leaf.value):
            raise TypeError(
                f"An argument holds a {type(leaf.value).__name__}, and the compiled program would "
                "not see it change. Pass a pytree or a frozen dataclass, or close over the object "
                "if it never changes."
            )


def _with_arrays(tree: PyTree, kinds: tuple[type, ...]) -> PyTree:
    has_numbers = any(map(is_number, jax.tree.leaves(tree)))
    return numbers_as_arrays(tree, kinds) if has_numbers else tree
