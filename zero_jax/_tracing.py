"""Traces a call of a user's function to a jaxpr, nnx objects and their mutations included."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.core import ClosedJaxpr

from zero_jax import _compat
from zero_jax._jaxprs import forwarded, shape_of
from zero_jax._mesh import Axes
from zero_jax._trees import ArraysOf, Graphs, Leaf, PyTree, is_array


class Call:
    """The arguments of `fn(params, *args, **kwargs)`, flattened.

    Attributes:
      weights: The arrays in `params`.
      arguments: The arrays in each other argument. Python values are passed on as they are.
      leaves: All of the above in one list, which is the order of a program's inputs.
    """

    def __init__(self, params: PyTree, args: Sequence[Any], kwargs: Mapping[str, Any]):
        self._graphs = Graphs((params, tuple(args), dict(kwargs)))
        pure_params, pure_args, pure_kwargs = self._graphs.pure
        pure_params = jax.tree.map(lambda x: jnp.asarray(x) if type(x) is float else x, pure_params)
        self._keywords = list(pure_kwargs)
        self.weights = ArraysOf(pure_params)
        self.arguments = [
            ArraysOf(tree, lambda x: is_array(x) and not isinstance(x, np.generic))
            for tree in (*pure_args, *pure_kwargs.values())
        ]
        self.leaves = [leaf for part in (self.weights, *self.arguments) for leaf in part.leaves]

    def trace(
        self, fn: Callable[..., Any], axes: Axes, types: Sequence[jax.ShapeDtypeStruct]
    ) -> "Program":
        """Traces `fn` on inputs of `types`, in Auto mode unless it needs Explicit types."""
        plain = [jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for t in types]
        try:
            with axes.auto_mode():
                return self._trace(fn, plain, typed=False)
        except Exception as error:
            if not axes.explicit or not _is_about_axis_types(error):
                raise
        try:
            with axes.mode(typed=True):
                return self._trace(fn, types, typed=True)
        except Exception as error:
            error.add_note(
                "zero_jax traced this function with Explicit sharding types, because it names "
                "Explicit axes or closes over an array on the Explicit mesh. To use a model "
                "without sharding annotations, pass such arrays as arguments."
            )
            raise

    def _trace(
        self, fn: Callable[..., Any], types: Sequence[jax.ShapeDtypeStruct], typed: bool
    ) -> "Program":
        found: dict[str, Any] = {}

        def flat_fn(*arrays: jax.Array) -> list[Any]:
            (params, args, kwargs), objects = self._rebuild(arrays)
            before = _variables(objects)
            result = Graphs(fn(params, *args, **kwargs))
            outputs = ArraysOf(result.pure)
            position = {id(x): i for i, x in enumerate(arrays)}
            changes, values = [], [leaf.value for leaf in outputs.leaves]
            for path, (leaves, treedef) in _variables(objects).items():
                old, old_treedef = before.get(path, jax.tree.flatten(None))
                if list(map(id, leaves)) == list(map(id, old)):
                    continue
                same_kind = treedef == old_treedef and all(id(x) in position for x in old)
                inputs = [position[id(x)] for x in old] if same_kind else None
                changes.append(
                    Change(path, treedef, range(len(values), len(values) + len(leaves)), inputs)
                )
                values += leaves
            found.update(result=result, outputs=outputs, changes=changes)
            return values

        jaxpr = jax.make_jaxpr(flat_fn)(*types)
        sources = forwarded(jaxpr) if found["changes"] else []
        changes = [c for c in found["changes"] if [sources[i] for i in c.outputs] != c.inputs]
        lifted, consts = _compat.consts_as_inputs(jaxpr), list(jaxpr.consts)
        return Program(self, lifted, consts, typed, found["result"], found["outputs"], changes)

    def _rebuild(self, arrays: Sequence[Any]) -> tuple[PyTree, list[Any]]:
        remaining = iter(arrays)
        params, *rest = [
            part.rebuild([next(remaining) for _ in part.leaves])
            for part in (self.weights, *self.arguments)
        ]
        n_args = len(rest) - len(self._keywords)
        kwargs = dict(zip(self._keywords, rest[n_args:], strict=True))
        return self._graphs.merge((params, tuple(rest[:n_args]), kwargs))

    def write_back(self, state: Mapping[tuple[Any, ...], Any]) -> None:
        if state:
            nnx.update(self._graphs.objects, nnx.from_flat_state(state))


@dataclasses.dataclass(frozen=True)
class Change:
    """An nnx Variable that the function wrote to or created.

    Attributes:
      path: Where it is among the call's nnx objects.
      treedef: Its structure.
      outputs: The program's outputs that hold its new value.
      inputs: The program's inputs that held its old one, or None if it is new or has grown.
    """

    path: tuple[Any, ...]
    treedef: Any
    outputs: range
    inputs: list[int] | None


@dataclasses.dataclass(frozen=True)
class Program:
    """A traced call.

    The jaxpr takes the constants that the function closed over, and then the call's leaves. It
    returns the arrays of the result, and then those of the changes.
    """

    call: Call
    jaxpr: ClosedJaxpr
    consts: list[Any]
    typed: bool
    graphs: Graphs
    result: ArraysOf
    changes: list[Change]

    @property
    def wanted(self) -> list[int]:
        """The outputs that `finish` needs."""
        return [*range(len(self.result.leaves)), *(i for c in self.changes for i in c.outputs)]

    @property
    def replaces(self) -> dict[int, int]:
        """For each output that is the new value of an input, that input."""
        pairs = [
            pair for c in self.changes if c.inputs for pair in zip(c.outputs, c.inputs, strict=True)
        ]
        outputs, inputs = self.jaxpr.jaxpr.outvars, self.jaxpr.jaxpr.invars[len(self.consts) :]
        return {o: i for o, i in pairs if shape_of(outputs[o]) == shape_of(inputs[i])}

    def finish(self, outputs: Mapping[int, Any]) -> PyTree:
        """Updates the caller's nnx objects, and returns what the function returned."""
        self.call.write_back(
            {c.path: c.treedef.unflatten([outputs[i] for i in c.outputs]) for c in self.changes}
        )
        pure = self.result.rebuild([outputs[i] for i in range(len(self.result.leaves))])
        return self.graphs.merge(pure)[0]


def type_of(leaf: Leaf, shape: tuple[int, ...] | None = None) -> jax.ShapeDtypeStruct:
    """The type with which a leaf enters a trace, at its true shape unless `shape` is given."""
    value = leaf.array
    aval = jax.typeof(value)
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    shape = leaf.shape if shape is None else shape
    return jax.ShapeDtypeStruct(shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding)


def _variables(objects: list[Any]) -> dict[tuple[Any, ...], tuple[list[Any], Any]]:
    state = nnx.to_flat_state(nnx.state(objects, graph=True))
    return {path: jax.tree.flatten(variable) for path, variable in state}


def _is_about_axis_types(error: Exception) -> bool:
    # JAX has no exception class for a mix of Auto and Explicit axes, but always names the types.
    return "Auto" in str(error)
