"""Runs a traced call on a mesh, forward or backward, on flat lists of arrays."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.ad import zeros_like_aval

from zero_jax import _passes
from zero_jax._core.memory import Tier, is_offloaded, move, to_device
from zero_jax._core.padding import pad_to, trim_to
from zero_jax._core.stored import array_of, decode, encode_like, is_stored, with_array
from zero_jax._core.trees import Role
from zero_jax._grad.budget import Budget, activation_context
from zero_jax._grad.inputs import batch_dims_of_inputs
from zero_jax._grad.tracing import Program, Traced
from zero_jax._grad.weight import Weight
from zero_jax._jaxpr.interpret import evaluate, shape_of
from zero_jax._passes.activations.facts import has_symbolic_shapes
from zero_jax._passes.activations.spare import kept_weights
from zero_jax._passes.gather.at_use import GatherContext
from zero_jax._passes.gather.batch import BatchDims, batch_dims_of_outputs
from zero_jax._passes.gather.consume import shard_by_batch
from zero_jax._passes.gather.lazy import Storage
from zero_jax._passes.gather.pools import with_pools_guarded
from zero_jax._passes.gather.reader import Reader
from zero_jax._passes.gather.reads import reread, times_read
from zero_jax._sharding import sliced
from zero_jax._sharding.layout import Layout, Partitioner
from zero_jax._sharding.zeropp import CommConfig


@dataclasses.dataclass(frozen=True)
class Execution:
    """A program with a layout for each weight and batch dimensions for each other input.

    Under `jit`, call `enter`, then `forward` or `backward` within `mode`, then `leave`. Without
    `at_use`, the program runs as plain JAX would run it. With `stores`, gradients are offloaded,
    though only at the end if the caller takes their derivative (`is_differentiated`). `weights` are
    the params, and `frozen` are the weights among its other operands, by position.
    """

    partitioner: Partitioner
    program: Program
    reader: Reader
    weights: list[Weight]
    frozen: dict[int, Weight]
    batch_dims: list[BatchDims]
    budget: Budget | None
    at_use: bool = True
    stores: bool = False
    is_differentiated: bool = False

    @classmethod
    def of(
        cls,
        partitioner: Partitioner,
        reduce_dtype: np.dtype,
        comm: CommConfig,
        budget: Budget | None,
        traced: Traced,
    ) -> "Execution":
        axes, program = partitioner.axes, traced.program

        weight = functools.partial(Weight.of, typed=program.typed)
        # Another collection may hold a mask, a table or a cache, which must not be rounded.
        exact = comm.unquantized()
        weights = [
            weight(
                x,
                partitioner.state(x),
                partitioner.stored(x),
                comm if x.role is Role.PARAM else exact,
            )
            for x in traced.call.weights.leaves
        ]
        frozen = {
            i: weight(x, layout, layout, exact)._replace(is_frozen=True)
            for i, (x, layout) in traced.frozen.items()
        }
        has_float64 = any(x.array.dtype == np.float64 for x in traced.call.weights.leaves)
        if has_float64 and reduce_dtype == np.float32:  # The default never rounds a gradient.
            reduce_dtype = jax.dtypes.canonicalize_dtype(np.float64)
        reader, dims = (
            Reader(axes, reduce_dtype, program.typed),
            batch_dims_of_inputs(traced, len(axes.splits)),
        )
        return cls(partitioner, program, reader, weights, frozen, dims, budget)

    def with_program(self, program: Program) -> "Execution":
        """Runs a program with the same inputs, and perhaps more that have no rows."""
        extra = len(program.jaxpr.in_avals) - len(self.batch_dims)
        return dataclasses.replace(self, program=program, batch_dims=self.batch_dims + [{}] * extra)

    @property
    def trainable(self) -> list[int]:
        return [i for i, x in enumerate(self.weights) if x.is_trainable]

    @property
    def by_position(self) -> dict[int, Weight]:
        """Every weight, by its position among the constants and the inputs."""
        return dict(enumerate(self.weights, self.program.n_consts)) | self.frozen

    def reread(self) -> set[int]:
        """The positions of the weights that a forward pass would gather again and again."""
        weights = {i: x for i, x in self.by_position.items() if not x.is_buffer}
        if self.budget is None or has_symbolic_shapes(self.program.jaxpr):
            return set()
        # Offloading says that the device is small, so it takes a known limit to overrule that.
        may_fetch = self.budget.has_limit and not self.partitioner.offload_dir
        able = {
            i
            for i, x in weights.items()
            if (may_fetch if x.stored.is_offloaded else x.stored.dim is not None)
        }
        return able and able & reread(self.program.jaxpr, weights)

    def fitted(
        self,
        chosen: Sequence[int] = (),
        repeats: int = 1,
        unreduced: bool = False,
        *,
        has_aux: bool = True,
        reread: Collection[int] = (),
    ) -> "Execution":
        """Fits the program's activations, and the gradients of `chosen`, into the budget.

        What is left of it goes to the weights that are `reread`.
        """
        if not self.at_use or has_symbolic_shapes(jaxpr := self.program.jaxpr):
            return self
        if not self.program.typed:
            jaxpr = _passes.run(_passes.EXPERTS, jaxpr, self.reader.axes)
        program = dataclasses.replace(self.program, jaxpr=jaxpr)
        if self.budget is None:
            return self.with_program(program)
        context = activation_context(
            self.budget,
            self.partitioner,
            program,
            self.by_position,
            self.batch_dims,
            self.reader.reduce_dtype,
            [program.n_consts + i for i in chosen],
            repeats,
            unreduced,
            self.stores,
            reread,
        )
        jaxpr = _passes.run(_passes.ACTIVATIONS, jaxpr, context._replace(has_aux=has_aux))
        return self.with_program(dataclasses.replace(program, jaxpr=jaxpr))

    def with_weights_kept(
        self, inputs: list[Any], consts: list[Any], *, runs_once: bool = False
    ) -> tuple["Execution", list[Any], list[Any]]:
        """Gathers the weights for which a fitted program has room, to read them as at stage 2.

        If it `runs_once`, a weight with one use is gathered there, which overlaps with compute.
        It is then saved for the backward pass, as a secondary shard that has all of it.
        """
        operands, weights, first = [*consts, *inputs], self.by_position, len(consts)
        positions = kept_weights(self.program.jaxpr)
        may_wait = positions and runs_once and not self.reader.axes.fast
        reads = times_read(self.program.jaxpr, weights) if may_wait else {}
        for i in positions:
            storage = weights[i].storage
            if reads.get(i, math.inf) < 1.5 and not weights[i].stored.is_offloaded:
                comm = dataclasses.replace(storage.comm, secondary=True)
                storage = dataclasses.replace(storage, comm=comm)
            else:
                operands[i] = self.reader.gathered(operands[i], storage)
                storage = dataclasses.replace(storage, replicated=True)
            weights[i] = weights[i]._replace(storage=storage)
        params = [weights.pop(first + i) for i in range(len(self.weights))]
        kept = dataclasses.replace(self, weights=params, frozen=weights)
        return kept, operands[first:], operands[:first]

    def mode(self) -> contextlib.AbstractContextManager[Any]:
        return self.reader.axes.mode(self.program.typed)

    def enter(self, inputs: list[Any], consts: list[Any]) -> tuple[list[Any], list[Any]]:
        """Retypes the operands as the program was traced, and removes their padding."""
        axes, weights, first = self.reader.axes, self.by_position, len(consts)
        operands = [*consts, *inputs]
        for i, x in enumerate(operands):
            if i in weights:
                x = axes.enter(x)
                with axes.auto_mode():
                    x = self._decoded(i - first, x)
                    operands[i] = self.reader.place(x, weights[i].storage.value_layout.spec)
            elif not self.program.typed:
                operands[i] = axes.enter(x)
        return operands[first:], operands[:first]

    def _decoded(self, i: int, weight: Any) -> jax.Array:
        """Host memory cannot be trimmed, so an offloaded weight keeps its padding until its use."""
        is_lazy = self.at_use and not self.program.typed and i not in self.program.replaces.values()
        if not is_stored(weight) or (is_lazy and is_offloaded(array_of(weight))):
            return array_of(weight)
        return decode(jax.tree.map(to_device, weight))

    def forward(
        self, inputs: list[Any], consts: list[Any], varying: Sequence[int] = ()
    ) -> dict[int, Any]:
        """Evaluates the program. An enclosing `jax.grad` gets reduced gradients.

        In a loop, `varying` names the inputs that change, so that the gathers stay inside it.
        """
        return self._evaluate(inputs, consts, varying)

    def backward(
        self,
        inputs: list[Any],
        consts: list[Any],
        chosen: Sequence[int],
        *,
        scale: Any = 1,
        unreduced: bool = False,
        varying: Sequence[int] = (),
        others: Sequence[int] = (),
    ) -> tuple[dict[int, Any], dict[int, jax.Array]]:
        """Evaluates the program, and the gradient of `scale` times its first output.

        With `unreduced`, the gradients that go to sinks are per-device, and still to be reduced.
        `others` are inputs that are no weights, and are differentiated too.
        """

        def run(varied: dict[int, jax.Array]) -> tuple[jax.Array, dict[int, Any]]:
            sinks = {i: x for i, x in varied.items() if i not in others and self.has_sink(i)}
            arrays = [x if i in sinks else varied.get(i, x) for i, x in enumerate(inputs)]
            outputs = self._evaluate(arrays, consts, varying, sinks, unreduced)
            return outputs[0], outputs

        varied = {
            i: self.zero_gradient(i, unreduced) if self.has_sink(i) else to_device(inputs[i])
            for i in chosen
        } | {i: inputs[i] for i in others}
        loss, pull_back, outputs = jax.vjp(run, varied, has_aux=True)
        (grads,) = pull_back(jnp.asarray(scale, loss.dtype) * jnp.ones_like(loss))
        return outputs, grads | {i: grads[i].astype(self._gradient_dtype(i)) for i in chosen}

    def has_sink(self, i: int) -> bool:
        """Whether a weight's gradient goes to a sink. Otherwise JAX differentiates its value."""
        return self.at_use and not self.weights[i].is_statistic

    def zero_gradient(self, i: int, unreduced: bool) -> jax.Array:
        if self.has_sink(i):
            return self.reader.zero_sink(self._storage(i, unreduced))
        aval = self.program.jaxpr.in_avals[self.program.n_consts + i]
        return zeros_like_aval(aval.update(dtype=self._gradient_dtype(i), weak_type=False))

    def is_stored(self, i: int) -> bool:
        """Whether a weight's gradient is offloaded."""
        weight = self.weights[i]
        shape = weight.gradient.shape
        return self.stores and bool(shape) and 0 not in shape and not weight.is_buffer

    def zero_sum(self, i: int, unreduced: bool) -> jax.Array:
        """Zeros to which the gradients of micro-batches are added."""
        if not self.is_stored(i):
            return self.zero_gradient(i, unreduced)
        layout = dataclasses.replace(self.weights[i].gradient, tier=Tier.HOST)
        with self.reader.axes.auto_mode():
            zeros = sliced.zeros(layout, self._gradient_dtype(i))
        return self.reader.place(zeros, layout.spec)

    def padded(self, i: int, gradient: jax.Array) -> jax.Array:
        """A gradient in the shape and layout in which it is stored."""
        layout, gradient = self.weights[i].gradient, self.reader.untyped(gradient)
        with self.reader.axes.auto_mode():
            gradient = pad_to(gradient, layout.padded_shape)
        return self.reader.place(gradient, layout.spec)

    def _storage(self, i: int, unreduced: bool) -> Storage:
        return dataclasses.replace(self.weights[i].storage, unreduced=unreduced)

    def _gradient_dtype(self, i: int) -> np.dtype:
        dtype = self.weights[i].storage.wire
        return dtype if self.weights[i].is_statistic else self.reader.grad_dtype(dtype)

    def _evaluate(
        self,
        inputs: list[Any],
        consts: list[Any],
        varying: Sequence[int],
        sinks: Mapping[int, jax.Array] | None = None,
        unreduced: bool = False,
    ) -> dict[int, Any]:
        jaxpr, wanted, first = self.program.jaxpr, self.program.wanted, len(consts)
        if not self.at_use:
            jaxpr = jaxpr if self.program.typed else with_pools_guarded(jaxpr, self.reader.axes)
            outputs = evaluate(jaxpr, consts + list(map(to_device, inputs)))
            return {i: jnp.asarray(outputs[i]) for i in wanted}
        args = [*consts, *inputs, *(sinks or {}).values()]
        lazy = (i for i, x in enumerate(self.weights) if not x.is_buffer or i in (sinks or ()))
        context = GatherContext(
            self.reader,
            types=list(map(jax.typeof, args)),
            weights={first + i: self._storage(i, unreduced) for i in lazy}
            | {i: x.storage for i, x in self.frozen.items()},
            batch_dims=self.batch_dims,
            outputs=wanted,
            sinks=None if sinks is None else [first + i for i in sinks],
            varying=[first + i for i in varying],
            offloaded=any(x.stored.is_offloaded for x in self.by_position.values()),
            frozen=self.frozen.keys(),
        )
        outputs = evaluate(_passes.run(_passes.MODEL, jaxpr, context), args)
        return dict(zip(wanted, outputs, strict=True))

    def leave(self, outputs: Mapping[int, Any]) -> dict[int, Any]:
        """Hands the outputs back. The new values of nnx Variables keep their layouts."""
        axes, replaces = self.reader.axes, self.program.replaces
        needs_types = axes.explicit and not self.program.typed
        dims = batch_dims_of_outputs(self.program.jaxpr, self.batch_dims) if needs_types else []

        def hand_back(i: int, x: Any) -> Any:
            if i in replaces and replaces[i] < len(self.weights):
                weight = self.weights[replaces[i]]
                return self._store(self.reader.untyped(x), weight, weight.stored)
            if not needs_types:
                return x
            stacked = x.ndim - len(shape_of(self.program.jaxpr.jaxpr.outvars[i]))
            known = {split: dim + stacked for split, dim in dims[i].items()}
            return axes.leave(x, axes.spec(shard_by_batch(x.shape, known, axes).entries))

        return {i: hand_back(i, x) for i, x in outputs.items()}

    def leave_gradients(self, grads: Mapping[int, jax.Array]) -> dict[int, Any]:
        """Hands back gradients. Those that are offloaded have their padding."""

        def hand_back(i: int, x: jax.Array) -> Any:
            weight = self.weights[i]
            if not self.is_stored(i):
                return self._store(self.reader.untyped(x), weight, weight.gradient)
            with self.mode():
                store = _offload_with_vjp if self.is_differentiated else _offload
                x = x if is_offloaded(x) else store(self.padded(i, x))
            return x if self.program.typed else self.reader.axes.leave(x, weight.gradient.spec)

        return {i: hand_back(i, x) for i, x in grads.items()}

    def fetch_gradient(self, i: int, stored: jax.Array) -> Any:
        """Makes an offloaded gradient what it would have been otherwise."""
        weight, axes = self.weights[i], self.reader.axes
        stored = axes.enter(stored)
        with axes.auto_mode():
            gradient = trim_to(to_device(stored), weight.gradient.shape)
        return self._store(gradient, weight, weight.gradient)

    def no_gradient(self, i: int) -> Any:
        """Zeros, for a weight that is not differentiated."""
        weight = self.weights[i]
        if weight.stored.is_offloaded:
            # JAX adds no array on the device to one on the host, but for a scalar.
            zero = jnp.zeros((), weight.storage.wire)
            return with_array(weight.stored_like, zero)
        with self.reader.axes.auto_mode():
            zeros = jnp.zeros(weight.gradient.shape, weight.storage.wire)
        return self._store(zeros, weight, weight.gradient)

    def _store(self, x: jax.Array, weight: Weight, layout: Layout) -> Any:
        axes = self.reader.axes
        if weight.stored_like is not None:
            with axes.auto_mode():
                encoded = encode_like(weight.stored_like, x)
            return jax.tree.map(layout.leave, encoded)
        if layout.even or layout.is_offloaded or axes.explicit:
            return layout.unpadded().leave(x)
        # Within the caller's `jit` uneven shards are fine, and spare the optimizer a gather.
        return axes.constrain(x, layout.spec)


def _offload(x: jax.Array) -> jax.Array:
    return move(x, Tier.HOST)


# JAX's own rule leaves the cotangent on the host.
_offload_with_vjp = jax.custom_vjp(_offload)
_offload_with_vjp.defvjp(lambda x: (_offload(x), None), lambda _, g: (to_device(g),))
