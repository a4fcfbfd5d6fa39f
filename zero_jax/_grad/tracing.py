"""Traces a call of a user's function to a jaxpr, nnx objects and their mutations included."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.extend.core import ClosedJaxpr, JaxprEqn

from zero_jax._core.memory import to_device
from zero_jax._core.mesh import Axes
from zero_jax._core.quantized import dequantize_all
from zero_jax._core.stored import decode
from zero_jax._core.trees import (
    ArraysOf,
    Graphs,
    Leaf,
    PyTree,
    has_tracers,
    is_array,
    numbers_as_arrays,
)
from zero_jax._grad.concrete import is_about_tracers, with_fewest_concrete
from zero_jax._grad.untraceable import linearized
from zero_jax._jaxpr import closures, compat
from zero_jax._jaxpr.analysis import forwarded
from zero_jax._jaxpr.interpret import bind_with_source, interpret, reinterpret, shape_of
from zero_jax._jaxpr.subjaxprs import bodies, constants_in
from zero_jax._sharding.layout import Layout

_CONTEXT = "zero_jax"  # The tag under which nnx matches the traced objects with the caller's.


class Call:
    """The arguments of `fn(params, *args, **kwargs)`, flattened.

    Attributes:
      weights: The arrays in `params`.
      arguments: The arrays in each other argument. Python values are passed on as they are.
      leaves: All of the above in one list, which is the order of a program's inputs.
      pure: The params, `args` and `kwargs`, with nnx objects as their state.
    """

    def __init__(self, params: PyTree, args: Sequence[Any], kwargs: Mapping[str, Any]):
        self._graphs = Graphs((params, tuple(args), dict(kwargs)))
        self.pure = pure_params, pure_args, pure_kwargs = self._graphs.pure
        self._keywords = list(pure_kwargs)
        self.weights = ArraysOf(numbers_as_arrays(pure_params, (float,)))
        self.arguments = [ArraysOf(tree, is_traced) for tree in (*pure_args, *pure_kwargs.values())]
        self.leaves = [leaf for part in (self.weights, *self.arguments) for leaf in part.leaves]

    def trace(
        self, fn: Callable[..., Any], axes: Axes, types: Sequence[jax.ShapeDtypeStruct]
    ) -> "Traced":
        """Traces `fn` on inputs of `types`. It gets a NumPy argument itself if it needs that."""
        sizes = {
            i: leaf.value.size
            for i, leaf in enumerate(self.leaves)
            if i >= len(self.weights.leaves) and isinstance(leaf.value, np.ndarray)
            if leaf.box is None and leaf.shape == types[i].shape  # Not a micro-batch of it.
        }
        trace = functools.partial(self._trace_on_mesh, fn, axes, types)
        try:
            return with_fewest_concrete(trace, sizes)
        except Exception as error:
            is_whole = all(x.shape == t.shape for x, t in zip(self.leaves, types, strict=True))
            if not (is_about_tracers(error) and is_whole) or has_tracers(self.pure):
                raise
        values = axes.enter([decode(jax.tree.map(to_device, x.value)) for x in self.leaves])
        with axes.auto_mode():
            return self._trace(fn, list(map(_plain_type, types)), sizes, typed=False, at=values)

    def _trace_on_mesh(
        self,
        fn: Callable[..., Any],
        axes: Axes,
        types: Sequence[jax.ShapeDtypeStruct],
        concrete: Collection[int],
    ) -> "Traced":
        """In Auto mode, unless `fn` needs Explicit types."""
        plain = list(map(_plain_type, types))
        progress: list[int] = []

        def attempt(*args: Any, **kwargs: Any) -> Any:
            try:
                return fn(*args, **kwargs)
            except Exception as error:
                progress.append(len(compat.equations_so_far()))
                if "memory_space" in str(error):
                    error.add_note(
                        "If the function closes over offloaded weights, such as a teacher's, pass "
                        "them as an argument after the batch. They are then fetched at use."
                    )
                raise

        try:
            with axes.auto_mode():
                return self._trace(attempt, plain, concrete, typed=False)
        except Exception as error:
            if not axes.explicit:
                raise
            first = error
        try:
            with axes.mode(typed=True):
                return self._trace(attempt, types, concrete, typed=True)
        except Exception as error:
            # JAX has no class for errors about axis types. They are those that Explicit gets past.
            if repr(error) == repr(first) or progress != sorted(progress):
                raise first from first.__cause__
            error.add_note(
                "zero_jax traced this function with Explicit sharding types, because it names "
                "Explicit axes or closes over an array on the Explicit mesh. To use a model "
                "without sharding annotations, pass such arrays as arguments."
            )
            raise

    def _trace(
        self,
        fn: Callable[..., Any],
        types: Sequence[jax.ShapeDtypeStruct],
        concrete: Collection[int],
        typed: bool,
        at: Sequence[Any] | None = None,
    ) -> "Traced":
        found: dict[str, Any] = {}

        def flat_fn(*arrays: jax.Array) -> list[Any]:
            # JAX remembers a constant by its identity, and the caller may refill the array.
            given = [
                self.leaves[i].value.copy() if i in concrete else x for i, x in enumerate(arrays)
            ]
            (params, args, kwargs), objects = self._rebuild(given)
            graph, before = nnx.graphdef(objects, graph=True), _variables(objects)
            result = Graphs(fn(params, *args, **kwargs))
            values = [leaf.value for leaf in ArraysOf(result.pure).leaves]
            position, after = {id(x): i for i, x in enumerate(arrays)}, _variables(objects)
            changes = []
            for path, (leaves, treedef) in after.items():
                old, old_treedef = before.get(path, jax.tree.flatten(None))
                if list(map(id, leaves)) == list(map(id, old)):
                    continue
                same_kind = treedef == old_treedef and all(id(x) in position for x in old)
                inputs = [position[id(x)] for x in old] if same_kind else None
                changes.append(
                    Change(path, treedef, range(len(values), len(values) + len(leaves)), inputs)
                )
                values += leaves
            with nnx.split_context(_CONTEXT) as context:
                new_graph, _ = context.split(objects)
            is_same = nnx.graphdef(objects, graph=True) == graph
            found.update(
                result=result.detached(abstract(result.pure)),
                structure=None if is_same else (new_graph, list(after)),
                changes=changes,
            )
            return values

        with nnx.update_context(_CONTEXT):
            self._split()
            staged = flat_fn if at is None else linearized(flat_fn, at, len(self.weights.leaves))
            jaxpr = closures.make_jaxpr(staged, types)
        sources = forwarded(jaxpr) if found["changes"] else []
        changes = [c for c in found["changes"] if [sources[i] for i in c.outputs] != c.inputs]
        wanted = [*range(len(ArraysOf(found["result"].pure).leaves))]
        wanted += [i for change in changes for i in change.outputs]
        replaces = {
            o: i
            for change in changes
            if change.inputs
            for o, i in zip(change.outputs, change.inputs, strict=True)
            if shape_of(jaxpr.jaxpr.outvars[o]) == types[i].shape
        }
        program = Program(
            compat.consts_as_inputs(jaxpr), len(jaxpr.consts), typed, wanted, replaces
        )
        return Traced(
            self, program, list(jaxpr.consts), found["result"], changes, found["structure"]
        )

    def _rebuild(self, arrays: Sequence[Any]) -> tuple[PyTree, list[Any]]:
        remaining = iter(arrays)
        params, *rest = [
            part.rebuild([next(remaining) for _ in part.leaves])
            for part in (self.weights, *self.arguments)
        ]
        n_args = len(rest) - len(self._keywords)
        kwargs = dict(zip(self._keywords, rest[n_args:], strict=True))
        with nnx.merge_context(_CONTEXT, True) as context:
            pure = params, tuple(rest[:n_args]), kwargs
            return self._graphs.merge(dequantize_all(pure), context.merge)

    def _split(self) -> nnx.State:
        with nnx.split_context(_CONTEXT) as context:
            return context.split(self._graphs.objects)[1]

    def write_back(self, changed: Mapping[tuple[Any, ...], Any], structure: Any) -> None:
        """Gives the nnx objects their new Variables, and any new attributes."""
        if structure is not None:
            graph, paths = structure
            with nnx.update_context(_CONTEXT):
                state = dict(nnx.to_flat_state(self._split())) | dict(changed)
                with nnx.merge_context(_CONTEXT, False) as context:
                    context.merge(graph, nnx.from_flat_state({path: state[path] for path in paths}))
        elif changed:
            nnx.update(self._graphs.objects, nnx.from_flat_state(changed))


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
    """The computation of a traced call. It holds no arrays.

    Attributes:
      jaxpr: Takes the constants that the function closed over, and then the inputs, which are the
        call's leaves. Returns the arrays of the result, and then those of the changes.
      n_consts: How many constants it takes.
      typed: Whether it has Explicit sharding types.
      wanted: The outputs that are needed.
      replaces: For each output that is the new value of an input, that input.
    """

    jaxpr: ClosedJaxpr
    n_consts: int
    typed: bool
    wanted: list[int]
    replaces: dict[int, int]


@dataclasses.dataclass(frozen=True)
class Traced:
    """A traced call.

    Attributes:
      call: The arguments.
      program: The computation.
      consts: What the function closed over.
      result: What it returned, with abstract arrays.
      changes: What it did to nnx Variables.
      structure: The graph of the nnx objects and the paths of their state, if it changed those.
      frozen: The weights among the constants and the later arguments, by position in the jaxpr.
    """

    call: Call
    program: Program
    consts: list[Any]
    result: Graphs
    changes: list[Change]
    structure: Any
    frozen: Mapping[int, tuple[Leaf, Layout]] = dataclasses.field(default_factory=dict)

    @property
    def operands(self) -> tuple[list[Any], list[Any]]:
        """The program's inputs and constants."""
        return [leaf.value for leaf in self.call.leaves], self.consts

    def retraced(self, fn: Callable[..., list[Any]], lifted: Sequence[Any] = ()) -> "Traced":
        """The same call, as a function of the constants `lifted` and the jaxpr's inputs."""
        closed = jax.make_jaxpr(fn)(*lifted, *self.program.jaxpr.in_avals)
        consts, jaxpr = [*closed.consts, *lifted, *self.consts], compat.consts_as_inputs(closed)
        program = dataclasses.replace(self.program, jaxpr=jaxpr, n_consts=len(consts))
        frozen = {i + len(consts) - len(self.consts): x for i, x in self.frozen.items()}
        return dataclasses.replace(self, program=program, consts=consts, frozen=frozen)

    def with_constants_lifted(self, wanted: Callable[[Any], bool]) -> "Traced":
        """Makes constants of the call of some arrays that are literals, or those of inner calls."""
        found = {id(x): x for x in constants_in(self.program.jaxpr) if wanted(x)}

        def lifted(*args: Any) -> list[Any]:
            inputs = dict(zip(found, args, strict=False))

            def step(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
                operands = [inputs.get(id(x), x) for x in operands]
                if any(id(x) in found for body in bodies(eqn) for x in constants_in(body.jaxpr)):
                    return reinterpret(eqn, operands, step)
                return bind_with_source(eqn, operands)

            return interpret(self.program.jaxpr, args[len(found) :], step)

        return self.retraced(lifted, list(found.values())) if found else self

    def finish(self, outputs: Mapping[int, Any]) -> PyTree:
        """Updates the caller's nnx objects, and returns what the function returned."""
        changed = {
            c.path: c.treedef.unflatten([outputs[i] for i in c.outputs]) for c in self.changes
        }
        self.call.write_back(changed, self.structure)
        arrays = ArraysOf(self.result.pure)
        return self.result.merge(arrays.rebuild([outputs[i] for i in range(len(arrays.leaves))]))[0]


def is_traced(x: Any) -> bool:
    """Whether a leaf of an argument after the params is an input of the program."""
    return is_array(x) and not isinstance(x, np.generic)


def _plain_type(t: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type)


def type_of(leaf: Leaf, shape: tuple[int, ...] | None = None) -> jax.ShapeDtypeStruct:
    """The type with which a leaf enters a trace, at its true shape unless `shape` is given."""
    return _type(leaf.array).update(shape=leaf.shape if shape is None else shape)


def abstract(tree: PyTree) -> PyTree:
    """Replaces tracers by their types, so that none outlives its trace in what keeps the tree."""
    return jax.tree.map(lambda x: _type(x) if isinstance(x, jax.core.Tracer) else x, tree)


def _type(x: Any) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(x)
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding)


def _variables(objects: list[Any]) -> dict[tuple[Any, ...], tuple[list[Any], Any]]:
    state = nnx.to_flat_state(nnx.state(objects, graph=True))
    return {path: jax.tree.flatten(variable) for path, variable in state}
