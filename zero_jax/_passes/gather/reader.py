"""Turns lazy weights into arrays, and their gradients back into reduced shards."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec

from zero_jax._core.memory import to_device
from zero_jax._core.mesh import Axes
from zero_jax._core.padding import trim_to
from zero_jax._jaxpr import compat
from zero_jax._passes.gather.lazy import (
    Lazy,
    LazyOp,
    LazyTreeDef,
    Storage,
    is_lazy,
    lazy_weight,
    names_in,
    views,
)
from zero_jax._passes.gather.lifetime import SECONDARY, is_offloaded_layer
from zero_jax._passes.gather.vjp import (
    GatherMode,
    primal_only,
    read,
    seeds_for,
    sink_spec,
    unreduced_sink,
)
from zero_jax._sharding.collectives import gather_slow, per_device_shape, secondary_spec
from zero_jax._sharding.layout import Layout
from zero_jax._sharding.zeropp import is_matrix


@dataclasses.dataclass(frozen=True)
class Reader:
    """Reads lazy weights.

    Attributes:
      axes: The mesh and its roles.
      reduce_dtype: The dtype in which gradients are reduced.
      typed: Whether the surrounding program has Explicit sharding types.
    """

    axes: Axes
    reduce_dtype: np.dtype
    typed: bool

    def grad_dtype(self, dtype: np.dtype) -> np.dtype:
        return self.reduce_dtype if jnp.issubdtype(dtype, jnp.floating) else dtype

    def untyped(self, x: Any) -> Any:
        """Brings an array of the surrounding program into Auto mode."""
        return self.axes.enter(x) if self.typed else x

    def place(self, x: jax.Array, spec: PartitionSpec) -> jax.Array:
        """Lays out an Auto-mode array for the surrounding program."""
        return self.axes.retype(x, spec) if self.typed else self.axes.constrain(x, spec)

    def in_auto_mode(
        self, fn: Callable[..., Sequence[Any]], args: Sequence[Any], specs: Sequence[Any]
    ) -> list[Any]:
        """Runs `fn` in Auto mode. A typed program gets the results with the types `specs`."""
        if not self.typed:
            return list(fn(*args))
        args = self.axes.enter(list(args))
        with self.axes.auto_mode():
            results = fn(*args)
        pairs = zip(results, specs, strict=True)
        return [None if x is None else self.axes.retype(x, spec) for x, spec in pairs]

    def zero_sink(self, storage: Storage) -> jax.Array:
        """Zeros with the dtype and layout of a weight's gradient."""
        with self.axes.auto_mode():
            return self.place(_blank(storage, self.grad_dtype(storage.wire)), sink_spec(storage))

    def weight(self, value: jax.Array, storage: Storage) -> Lazy:
        """A weight whose gradient, once reduced, flows on into `value`."""
        if not jnp.issubdtype(value.dtype, jnp.inexact):
            return lazy_weight(value, None, storage)
        sink = _fetched(value, storage).astype(self.grad_dtype(value.dtype))
        if compat.has_new_remat():
            # It runs a read's forward rule even if only an outer derivative needs the value.
            return lazy_weight(value, jnp.copy(sink), storage)
        return lazy_weight(primal_only(value), sink, storage)

    def evaluate(self, roots: Sequence[Any], mode: GatherMode) -> list[Any]:
        """Computes expressions in Auto mode. Roots that are already arrays are left as they are."""

        @functools.cache
        def compute(node: Lazy) -> jax.Array:
            op = node.op
            if op.storage:
                arrays = *self.shards(node), node.secondary
                return read(op.storage, mode, op.dtype, self.reduce_dtype, *arrays)
            assert op.call
            operands = [compute(x) if is_lazy(x) else x for x in node.operands]
            mapped = [mode is GatherMode.PER_DEVICE and is_lazy(x) for x in node.operands]
            return _map_devices(op.call, operands, mapped)[op.output]

        return [compute(x) if is_lazy(x) else x for x in roots]

    def shards(self, view: Lazy) -> tuple[jax.Array, jax.Array | None]:
        """Computes a view's value, in the dtype of the wire, and its sink, in Auto mode."""
        op, storage = view.op, view.op.storage
        assert storage
        if op.call is None:
            value, sink = view.operands[:2]
            # Constrained first, or the compiler may cast after a gather of its own.
            value = self.axes.constrain(_fetched(value, storage), storage.value_layout.spec).astype(
                storage.wire
            )
        else:
            pairs = [self.shards(x) if is_lazy(x) else (x, x) for x in view.operands]
            sink = None
            if is_offloaded_layer(view):
                value = _fetched_layer(view).astype(storage.wire)
            else:
                value = op.call(*(value for value, _ in pairs))[op.output]
            weights = [is_lazy(x) for x in view.operands]
            if any(h is not None for (_, h), lazy in zip(pairs, weights, strict=True) if lazy):
                sinks = [
                    _blank(x.op.storage, self.grad_dtype(x.op.dtype)) if h is None else h
                    for x, (_, h) in zip(view.operands, pairs, strict=True)
                ]
                mapped = [storage.unreduced and lazy for lazy in weights]
                sink = _map_devices(op.call, sinks, mapped)[op.output]
        value = self.axes.constrain(value, storage.value_layout.spec)
        return value, None if sink is None else self.axes.constrain(sink, sink_spec(storage))

    def across_slow_axes(self, roots: Sequence[Any]) -> list[Any]:
        """Starts the gathers of the views that keep secondary shards (hpZ).

        Call it outside what the backward pass repeats. A `remat` saves the shards by their name.
        """

        if not any(view.op.storage and view.op.storage.comm.secondary for view in views(roots)):
            return list(roots)

        @functools.cache
        def cross(node: Lazy) -> Lazy:
            storage = node.op.storage
            if storage is None:
                return Lazy(node.op, tuple(cross(x) if is_lazy(x) else x for x in node.operands))
            if not storage.comm.keeps_secondary(storage.value_layout):
                return node
            treedef, arrays = LazyTreeDef.of([node])
            with self.axes.auto_mode() if self.typed else contextlib.nullcontext():
                value, sink = self.shards(*treedef.build(self.untyped(arrays)))
                secondary = gather_slow(lax.stop_gradient(value), storage.layout, storage.comm)
                shards, structure = jax.tree.flatten(checkpoint_name(secondary, SECONDARY))
            specs = [storage.layout.spec, sink_spec(storage)]
            specs += [secondary_spec(self.axes)] * len(shards)
            pairs = zip((value, sink, *shards), specs, strict=True)
            operands = tuple(None if x is None else self.place(x, spec) for x, spec in pairs)
            storage = dataclasses.replace(storage, secondary=structure)
            return Lazy(LazyOp(node.op.shape, node.op.dtype, storage), operands)

        return [cross(x) if is_lazy(x) else x for x in roots]

    def hoist(self, node: Any) -> Any:
        """Gathers an expression's weights now, and reduces their gradients at the same place."""
        if not is_lazy(node):
            return node
        storage = node.op.storage
        if storage is None:
            return Lazy(node.op, tuple(map(self.hoist, node.operands)))
        held = dataclasses.replace(storage, replicated=True, unreduced=True)
        treedef, arrays = LazyTreeDef.of(self.across_slow_axes([node]))

        def gather_once(*arrays: Any) -> list[Any]:
            (view,) = treedef.build(arrays)
            (value, sink), secondary = self.shards(view), view.secondary
            if sink is not None and not storage.unreduced:
                sink = unreduced_sink(storage, sink, seeds_for(storage, value, secondary))
            dtypes = storage.wire, self.reduce_dtype
            return [read(storage, GatherMode.REPLICATED, *dtypes, value, None, secondary), sink]

        specs = [held.value_layout.spec, sink_spec(held)]
        value, sink = self.in_auto_mode(gather_once, arrays, specs)
        return lazy_weight(value, sink, held, node.op.dtype)

    def gathered(self, value: jax.Array, storage: Storage) -> jax.Array:
        """All of a weight, on every device."""

        def gather(value: jax.Array) -> list[Any]:
            return self.evaluate([lazy_weight(value, None, storage)], GatherMode.REPLICATED)

        return self.in_auto_mode(gather, [value], [storage.layout.replicated().spec])[0]

    def layout_of(self, node: Lazy) -> Layout:
        """The layout in which the gradient of an expression is best reduced."""
        layouts = (x.op.storage.layout for x in views([node]) if x.op.storage)
        own = Layout(self.axes, node.op.shape, ((),) * len(node.op.shape)).sharded()
        return next((x for x in layouts if x.shape == node.op.shape), own)

    def computed_weight(self, x: jax.Array, sources: Sequence[Any]) -> Lazy:
        """Treats an array that was computed from the weights in `sources` as a weight itself."""
        known = [node.op.storage for node in views(sources) if node.op.storage]
        layout = Layout(self.axes, x.shape, ((),) * x.ndim)
        if any(storage.layout.dim is not None for storage in known):
            layout = layout.sharded().unpadded()
        layout = next((s.layout for s in known if s.layout.shape == x.shape), layout)
        comms = {s.comm for s in known if is_matrix(s.layout.shape)}
        comm = comms.pop() if len(comms) == 1 else known[0].comm.unquantized()
        replicated = all(storage.replicated for storage in known)
        comm = comm.for_leaf(x.shape, x.dtype)
        storage = Storage(layout, x.dtype, replicated, comm=comm, names=names_in(sources))
        return self.weight(self.place(self.untyped(x), storage.value_layout.spec), storage)


def _fetched(value: jax.Array, storage: Storage) -> jax.Array:
    return trim_to(to_device(value), storage.layout.shape)


def _fetched_layer(layer: Lazy) -> jax.Array:
    call, stack = layer.op.call, layer.operands[0]
    assert call
    if call.primitive is lax.dynamic_slice_p:
        value = lax.dynamic_index_in_dim(
            stack.operands[0], layer.operands[1], allow_negative_indices=False
        )
    else:
        is_slice = call.primitive is lax.slice_p
        index = dict(call.params)["start_indices"][0] if is_slice else layer.op.output
        value = lax.index_in_dim(stack.operands[0], index)
    return trim_to(to_device(value), (1, *stack.op.shape[1:])).reshape(layer.op.shape)


def _map_devices(op: Callable[..., Any], operands: Sequence[Any], mapped: Sequence[bool]) -> Any:
    if not any(mapped):
        return op(*operands)
    return jax.vmap(op, in_axes=[0 if is_mapped else None for is_mapped in mapped])(*operands)


def _blank(storage: Storage, dtype: np.dtype) -> jax.Array:
    layout = storage.layout
    return jnp.zeros(per_device_shape(layout) if storage.unreduced else layout.shape, dtype)
