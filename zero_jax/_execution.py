"""Runs a traced call on a mesh, forward or backward, on flat lists of arrays."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zero_jax._gather import (
    AT_USE,
    BatchDims,
    Interpreter,
    Reader,
    Storage,
    after_the_rest,
    cut,
    seed_batch_dims,
    stored,
    through_jaxpr,
)
from zero_jax._jaxprs import shape_of
from zero_jax._layout import Layout, Partitioner
from zero_jax._link import Link
from zero_jax._mesh import to_device
from zero_jax._padding import Padded, is_padded, pad_to, unpad
from zero_jax._tracing import Call, Program, type_of
from zero_jax._trees import Leaf, Role


@dataclasses.dataclass(frozen=True)
class Execution:
    """A program with a layout for each weight and batch dimensions for each other input.

    Under `jit`, call `enter`, then `forward` or `backward` within `mode`, then `leave`.
    """

    partitioner: Partitioner
    program: Program
    reader: Reader
    storages: list[Storage]
    batch_dims: list[BatchDims]

    @classmethod
    def trace(
        cls,
        partitioner: Partitioner,
        reduce_dtype: np.dtype,
        link: Link,
        fn: Callable[..., Any],
        call: Call,
        shapes: Mapping[int, tuple[int, ...]] | None = None,
    ) -> "Execution":
        """Traces `fn`, with `shapes` in place of the shapes of some inputs."""
        axes, weights = partitioner.axes, call.weights.leaves
        layouts = [partitioner.state(leaf) for leaf in weights]
        types = [_weight_type(leaf, layout) for leaf, layout in zip(weights, layouts, strict=True)]
        for i, leaf in enumerate(call.leaves[len(weights) :], len(weights)):
            types.append(type_of(leaf, (shapes or {}).get(i)))
        program = call.trace(fn, axes, types)

        # Another collection may hold a mask, a table or a cache, which must not be rounded.
        links = [link if leaf.role is Role.PARAM else link.unquantized() for leaf in weights]
        storages = [
            Storage(
                layout.unpadded() if program.typed else layout,
                types[i].dtype,
                whole=partitioner.stored(weights[i]).dim is None,
                link=links[i].for_leaf(layout.shape, types[i].dtype),
                names=(weights[i].name,),
            )
            for i, layout in enumerate(layouts)
        ]
        reader = Reader(axes, reduce_dtype, program.typed)
        return cls(
            partitioner, program, reader, storages, _batch_dims(program, types, len(axes.splits))
        )

    @property
    def operands(self) -> tuple[list[Any], list[Any]]:
        """The program's inputs and constants."""
        return [leaf.value for leaf in self.program.call.leaves], self.program.consts

    def mode(self) -> contextlib.AbstractContextManager[Any]:
        return self.reader.axes.mode(self.program.typed)

    def enter(self, inputs: list[Any], consts: list[Any]) -> tuple[list[Any], list[Any]]:
        """Retypes the operands as the program was traced, and removes their padding."""
        axes, n_weights = self.reader.axes, len(self.storages)
        weights = axes.enter(inputs[:n_weights])
        with axes.auto_mode():
            pairs = zip(weights, self.storages, strict=True)
            weights = [self.reader.place(_unpadded(x), s.value_layout.spec) for x, s in pairs]
        if self.program.typed:
            return weights + inputs[n_weights:], consts
        return weights + axes.enter(inputs[n_weights:]), axes.enter(consts)

    def forward(self, inputs: list[Any], consts: list[Any]) -> dict[int, Any]:
        """Evaluates the program. An enclosing `jax.grad` gets gradients summed by the reader."""
        weights = {i: self.reader.weight(inputs[i], self.storages[i]) for i in self._lazy}
        return self._evaluate(weights, inputs, consts)

    def backward(
        self,
        inputs: list[Any],
        consts: list[Any],
        chosen: Sequence[int],
        *,
        scale: Any = 1,
        partial: bool = False,
        varying: Sequence[int] = (),
    ) -> tuple[dict[int, Any], dict[int, jax.Array]]:
        """Evaluates the program, and the gradient of `scale` times its first output.

        With `partial`, gradients are copies that have not been summed over devices yet. In a loop,
        `varying` names the inputs that change, so that the gathers stay inside it.
        """
        storages = [dataclasses.replace(s, partial=partial) for s in self.storages]

        # One barrier for all the weights would fetch them all, so offloaded ones get one each.
        offloaded = self.partitioner.offload == "all"

        def evaluate(handles: dict[int, jax.Array]) -> tuple[jax.Array, dict[int, Any]]:
            lazy = {*self._lazy, *handles}
            weights = {i: stored(inputs[i], handles.get(i), storages[i]) for i in lazy}
            if varying and not offloaded:
                tied = {i: inputs[i] for i in varying} | weights
                weights = dict(zip(tied, after_the_rest(list(tied.values())), strict=True))
            outputs = self._evaluate(weights, inputs, consts, tied=bool(varying) and offloaded)
            return outputs[0], outputs

        handles = {i: self.reader.blank_handle(storages[i]) for i in chosen}
        loss, pull_back, outputs = jax.vjp(evaluate, handles, has_aux=True)
        return outputs, pull_back(jnp.asarray(scale, loss.dtype) * jnp.ones_like(loss))[0]

    @property
    def _lazy(self) -> list[int]:
        """Counters, keys and running statistics are whole, and cheaper as plain arrays."""
        leaves = self.program.call.weights.leaves
        return [i for i, leaf in enumerate(leaves) if leaf.role is not Role.BUFFER]

    def _evaluate(
        self, weights: Mapping[int, Any], inputs: list[Any], consts: list[Any], tied: bool = False
    ) -> dict[int, Any]:
        interpreter, jaxpr = Interpreter(self.reader).within(tied=tied), self.program.jaxpr
        args = [weights.get(i, x) for i, x in enumerate(inputs)]
        with jax.named_scope(AT_USE):
            values = interpreter.run(jaxpr, consts + args, self.batch_dims)
        return {
            i: interpreter.settle(values[i].data, jaxpr.out_avals[i], None)
            for i in self.program.wanted
        }

    def leave(self, outputs: Mapping[int, Any]) -> dict[int, Any]:
        """Hands the outputs back. The new values of nnx Variables keep their layouts."""
        axes, replaces = self.reader.axes, self.program.replaces
        needs_types = axes.explicit and not self.program.typed
        dims = through_jaxpr(self.program.jaxpr, self.batch_dims) if needs_types else []

        def hand_back(i: int, x: Any) -> Any:
            if i in replaces and replaces[i] < len(self.storages):
                leaf = self.program.call.leaves[replaces[i]]
                return self._store(self.reader.untyped(x), leaf, self.partitioner.stored(leaf))
            if not needs_types:
                return x
            stacked = x.ndim - len(shape_of(self.program.jaxpr.jaxpr.outvars[i]))
            known = {split: dim + stacked for split, dim in dims[i].items()}
            return axes.leave(x, axes.spec(cut(x.shape, known, axes).entries))

        return {i: hand_back(i, x) for i, x in outputs.items()}

    def leave_gradients(self, grads: Mapping[int, jax.Array]) -> list[Any]:
        """Hands back a gradient for every weight: zeros for those not differentiated."""

        def hand_back(i: int, leaf: Leaf) -> Any:
            layout = self.partitioner.state(leaf)
            if i in grads:
                return self._store(self.reader.untyped(grads[i]), leaf, layout)
            with self.reader.axes.auto_mode():
                zeros = jnp.zeros(leaf.shape, self.storages[i].wire)
            # Passed on as updates, these must be in the same memory as their params.
            host = self.partitioner.stored(leaf).host
            return self._store(zeros, leaf, dataclasses.replace(layout, host=host))

        return [hand_back(i, leaf) for i, leaf in enumerate(self.program.call.weights.leaves)]

    def _store(self, x: jax.Array, leaf: Leaf, layout: Layout) -> Any:
        axes = self.reader.axes
        if is_padded(leaf.value):
            with axes.auto_mode():
                x = pad_to(x, leaf.value.array.shape)
            return Padded(layout.leave(x), leaf.shape)
        if layout.even or layout.host or axes.explicit:
            return layout.unpadded().leave(x)
        # Within the caller's `jit` uneven shards are fine, and spare the optimizer a gather.
        return axes.constrain(x, layout.spec)


def _unpadded(weight: Any) -> jax.Array:
    """Host memory cannot be trimmed, so an offloaded weight with padding is fetched at once."""
    return unpad(jax.tree.map(to_device, weight)) if is_padded(weight) else weight


def _weight_type(leaf: Leaf, layout: Layout) -> jax.ShapeDtypeStruct:
    """A model sees its weights without ZeRO's sharding."""
    own, mesh = type_of(leaf), layout.axes.mesh
    if not layout.axes.explicit:
        return own
    spec = layout.axes.type_spec(layout.whole().spec)
    return own.update(sharding=jax.NamedSharding(mesh.abstract_mesh, spec))


def _batch_dims(
    program: Program, types: Sequence[jax.ShapeDtypeStruct], splits: int
) -> list[BatchDims]:
    """Seeds the batch dimensions of the jaxpr's inputs. The batch may be in a closure, too."""
    n_weights, scalar = len(program.call.weights.leaves), jax.ShapeDtypeStruct((), np.int32)
    remaining = iter(types[n_weights:])
    # An nnx Variable is state, not data.
    data = [
        [t if leaf.box is None else scalar for leaf, t in zip(part.leaves, remaining, strict=False)]
        for part in program.call.arguments
    ]
    *arguments, closure = seed_batch_dims([*data, list(map(jax.typeof, program.consts))], splits)
    return [*closure, *[{}] * n_weights, *(dims for argument in arguments for dims in argument)]
