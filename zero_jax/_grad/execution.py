"""Runs a traced call on a mesh, forward or backward, on flat lists of arrays."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.ad import zeros_like_aval

from zero_jax._core.mesh import to_device
from zero_jax._core.padding import Padded, Shape, is_padded, pad_to, unpad
from zero_jax._core.trees import Leaf, Role
from zero_jax._grad.tracing import Call, Program, Traced, type_of
from zero_jax._grad.wrt import is_statistic
from zero_jax._jaxpr.interpret import evaluate, shape_of
from zero_jax._passes.gather import (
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
from zero_jax._sharding.layout import Layout, Partitioner
from zero_jax._sharding.zeropp import Link


class Weight(NamedTuple):
    """What is known about one leaf of the params.

    Attributes:
      storage: How the program reads it.
      stored: Its layout between steps.
      gradient: The layout of its gradient.
      padded_shape: The shape of its array, if it is a `Padded`.
      is_buffer: Counters, keys and running statistics are whole, and cheaper as plain arrays.
      is_statistic: Whether its "gradient" is its next value, which must not be rounded.
    """

    storage: Storage
    stored: Layout
    gradient: Layout
    padded_shape: Shape | None
    is_buffer: bool
    is_statistic: bool


def trace(
    partitioner: Partitioner,
    fn: Callable[..., Any],
    call: Call,
    shapes: Mapping[int, Shape] | None = None,
) -> Traced:
    """Traces `fn`, with `shapes` in place of the shapes of some inputs."""
    types = [_weight_type(leaf, partitioner.state(leaf)) for leaf in call.weights.leaves]
    for i, leaf in enumerate(call.leaves[len(types) :], len(types)):
        types.append(type_of(leaf, (shapes or {}).get(i)))
    return call.trace(fn, partitioner.axes, types)


@dataclasses.dataclass(frozen=True)
class Execution:
    """A program with a layout for each weight and batch dimensions for each other input.

    Under `jit`, call `enter`, then `forward` or `backward` within `mode`, then `leave`. Without
    `at_use`, the program runs as plain JAX would run it.
    """

    partitioner: Partitioner
    program: Program
    reader: Reader
    weights: list[Weight]
    batch_dims: list[BatchDims]
    at_use: bool = True

    @classmethod
    def of(
        cls, partitioner: Partitioner, reduce_dtype: np.dtype, link: Link, traced: Traced
    ) -> "Execution":
        axes, program = partitioner.axes, traced.program

        def weight(leaf: Leaf) -> Weight:
            layout, kept, dtype = (
                partitioner.state(leaf),
                partitioner.stored(leaf),
                type_of(leaf).dtype,
            )
            # Another collection may hold a mask, a table or a cache, which must not be rounded.
            own_link = link if leaf.role is Role.PARAM else link.unquantized()
            storage = Storage(
                layout.unpadded() if program.typed else layout,
                dtype,
                whole=kept.dim is None,
                link=own_link.for_leaf(layout.shape, dtype),
                names=(leaf.name,),
            )
            padded_shape = leaf.array.shape if is_padded(leaf.value) else None
            is_buffer = leaf.role is Role.BUFFER or is_statistic(leaf)
            return Weight(storage, kept, layout, padded_shape, is_buffer, is_statistic(leaf))

        weights = list(map(weight, traced.call.weights.leaves))
        reader = Reader(axes, reduce_dtype, program.typed)
        return cls(partitioner, program, reader, weights, _batch_dims(traced, len(axes.splits)))

    def with_program(self, program: Program) -> "Execution":
        """Runs a program with the same inputs, and perhaps more that have no rows."""
        extra = len(program.jaxpr.in_avals) - len(self.batch_dims)
        return dataclasses.replace(self, program=program, batch_dims=self.batch_dims + [{}] * extra)

    def mode(self) -> contextlib.AbstractContextManager[Any]:
        return self.reader.axes.mode(self.program.typed)

    def enter(self, inputs: list[Any], consts: list[Any]) -> tuple[list[Any], list[Any]]:
        """Retypes the operands as the program was traced, and removes their padding."""
        axes, n_weights = self.reader.axes, len(self.weights)
        arrays = axes.enter(inputs[:n_weights])
        with axes.auto_mode():
            pairs = zip(arrays, self.weights, strict=True)
            arrays = [
                self.reader.place(_unpadded(x), w.storage.value_layout.spec) for x, w in pairs
            ]
        if self.program.typed:
            return arrays + inputs[n_weights:], consts
        return arrays + axes.enter(inputs[n_weights:]), axes.enter(consts)

    def forward(
        self, inputs: list[Any], consts: list[Any], varying: Sequence[int] = ()
    ) -> dict[int, Any]:
        """Evaluates the program. An enclosing `jax.grad` gets gradients summed by the reader.

        In a loop, `varying` names the inputs that change, so that the gathers stay inside it.
        """
        weights = {i: self.reader.weight(inputs[i], self.weights[i].storage) for i in self._lazy}
        return self._evaluate(weights, inputs, consts, varying)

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

        With `partial`, the gradients of handles are copies that have not been summed over devices.
        """

        def run(varied: dict[int, jax.Array]) -> tuple[jax.Array, dict[int, Any]]:
            handles = {i: x for i, x in varied.items() if self.has_handle(i)}
            weights = {
                i: stored(inputs[i], handles.get(i), self._storage(i, partial))
                for i in {*self._lazy, *handles}
            }
            arrays = [x if i in handles else varied.get(i, x) for i, x in enumerate(inputs)]
            outputs = self._evaluate(weights, arrays, consts, varying)
            return outputs[0], outputs

        varied = {
            i: self.zero_gradient(i, partial) if self.has_handle(i) else to_device(inputs[i])
            for i in chosen
        }
        loss, pull_back, outputs = jax.vjp(run, varied, has_aux=True)
        (grads,) = pull_back(jnp.asarray(scale, loss.dtype) * jnp.ones_like(loss))
        return outputs, {i: x.astype(self._gradient_dtype(i)) for i, x in grads.items()}

    def has_handle(self, i: int) -> bool:
        """Whether a weight's gradient goes to a handle. Otherwise JAX differentiates its value."""
        return self.at_use and not self.weights[i].is_statistic

    def zero_gradient(self, i: int, partial: bool) -> jax.Array:
        if self.has_handle(i):
            return self.reader.blank_handle(self._storage(i, partial))
        aval = self.program.jaxpr.in_avals[self.program.n_consts + i]
        return zeros_like_aval(aval.update(dtype=self._gradient_dtype(i), weak_type=False))

    def _storage(self, i: int, partial: bool) -> Storage:
        return dataclasses.replace(self.weights[i].storage, partial=partial)

    def _gradient_dtype(self, i: int) -> np.dtype:
        dtype = self.weights[i].storage.wire
        return dtype if self.weights[i].is_statistic else self.reader.grad_dtype(dtype)

    @property
    def _lazy(self) -> list[int]:
        return [i for i, weight in enumerate(self.weights) if self.at_use and not weight.is_buffer]

    def _evaluate(
        self, weights: dict[int, Any], inputs: list[Any], consts: list[Any], varying: Sequence[int]
    ) -> dict[int, Any]:
        jaxpr = self.program.jaxpr
        if not self.at_use:
            outputs = evaluate(jaxpr, consts + list(map(to_device, inputs)))
            return {i: jnp.asarray(outputs[i]) for i in self.program.wanted}
        # One barrier for all the weights would fetch them all, so offloaded ones get one each.
        offloaded = self.partitioner.offload == "all"
        if varying and not offloaded:
            tied = {i: inputs[i] for i in varying} | weights
            weights = dict(zip(tied, after_the_rest(list(tied.values())), strict=True))
        interpreter = Interpreter(self.reader).within(tied=bool(varying) and offloaded)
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
            if i in replaces and replaces[i] < len(self.weights):
                weight = self.weights[replaces[i]]
                return self._store(self.reader.untyped(x), weight, weight.stored)
            if not needs_types:
                return x
            stacked = x.ndim - len(shape_of(self.program.jaxpr.jaxpr.outvars[i]))
            known = {split: dim + stacked for split, dim in dims[i].items()}
            return axes.leave(x, axes.spec(cut(x.shape, known, axes).entries))

        return {i: hand_back(i, x) for i, x in outputs.items()}

    def leave_gradients(self, grads: Mapping[int, jax.Array]) -> list[Any]:
        """Hands back a gradient for every weight: zeros for those not differentiated."""

        def hand_back(i: int, weight: Weight) -> Any:
            if i in grads:
                return self._store(self.reader.untyped(grads[i]), weight, weight.gradient)
            with self.reader.axes.auto_mode():
                zeros = jnp.zeros(weight.gradient.shape, weight.storage.wire)
            # Passed on as updates, these must be in the same memory as their params.
            layout = dataclasses.replace(weight.gradient, host=weight.stored.host)
            return self._store(zeros, weight, layout)

        return [hand_back(i, weight) for i, weight in enumerate(self.weights)]

    def _store(self, x: jax.Array, weight: Weight, layout: Layout) -> Any:
        axes = self.reader.axes
        if weight.padded_shape is not None:
            with axes.auto_mode():
                x = pad_to(x, weight.padded_shape)
            return Padded(layout.leave(x), layout.shape)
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


def _batch_dims(traced: Traced, splits: int) -> list[BatchDims]:
    """Seeds the batch dimensions of the jaxpr's inputs. The batch may be in a closure, too."""
    types, n_consts = traced.program.jaxpr.in_avals, len(traced.consts)
    n_weights, scalar = len(traced.call.weights.leaves), jax.ShapeDtypeStruct((), np.int32)
    remaining = iter(types[n_consts + n_weights :])
    # An nnx Variable is state, not data.
    data = [
        [t if leaf.box is None else scalar for leaf, t in zip(part.leaves, remaining, strict=False)]
        for part in traced.call.arguments
    ]
    *arguments, closure = seed_batch_dims([*data, types[:n_consts]], splits)
    return [*closure, *[{}] * n_weights, *(dims for argument in arguments for dims in argument)]
