"""Turns lazy weights into arrays, and their gradients back into summed shards."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from zero_jax import _compat
from zero_jax._collectives import copies_shape, copies_spec, gather, reduce_copies
from zero_jax._gather.lazy import Lazy, Recipe, Storage, is_lazy, stored, views
from zero_jax._layout import Layout
from zero_jax._mesh import Axes, to_device


class Form(enum.Enum):
    """The form in which a consumer wants a weight."""

    COPIES = enum.auto()  # One copy a device. Their gradients are summed here.
    WHOLE = enum.auto()  # Gathered. The compiler sums the gradient.
    SHARDS = enum.auto()  # As stored. The compiler does whatever the consumer needs.


@dataclasses.dataclass(frozen=True)
class Reader:
    """Reads lazy weights.

    Attributes:
      axes: The mesh and its roles.
      reduce_dtype: The dtype in which gradients are summed.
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
        return self.axes.leave(x, spec) if self.typed else self.axes.constrain(x, spec)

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
        return [None if x is None else self.axes.leave(x, spec) for x, spec in pairs]

    def blank_handle(self, storage: Storage) -> jax.Array:
        """Zeros with the dtype and layout of a weight's gradient."""
        with self.axes.auto_mode():
            return self.place(_blank(storage, self.grad_dtype(storage.wire)), handle_spec(storage))

    def weight(self, value: jax.Array, storage: Storage) -> Lazy:
        """A weight whose gradient, once summed, flows on into `value`."""
        if not jnp.issubdtype(value.dtype, jnp.inexact):
            return stored(value, None, storage)
        handle = to_device(value).astype(self.grad_dtype(value.dtype))
        return stored(primal_only(value), handle, storage)

    def evaluate(self, roots: Sequence[Any], form: Form) -> list[Any]:
        """Computes expressions in Auto mode. Roots that are already arrays are left as they are."""

        @functools.cache
        def compute(node: Lazy) -> jax.Array:
            step = node.step
            if step.storage:
                return _read(step.storage, form, step.dtype, self.reduce_dtype, *self.shards(node))
            assert step.op
            operands = [compute(x) if is_lazy(x) else x for x in node.operands]
            mapped = [form is Form.COPIES and is_lazy(x) for x in node.operands]
            return _map_copies(step.op, operands, mapped)[step.output]

        return [compute(x) if is_lazy(x) else x for x in roots]

    def shards(self, view: Lazy) -> tuple[jax.Array, jax.Array | None]:
        """Computes a view's value, in the dtype of the wire, and its handle, in Auto mode."""
        step, storage = view.step, view.step.storage
        assert storage
        if step.op is None:
            value, handle, *bits = view.operands
            value = _compat.from_bits(value, *bits) if bits else value
            # Constrained first, or the compiler may cast after a gather of its own.
            value = self.axes.constrain(to_device(value), storage.value_layout.spec).astype(
                storage.wire
            )
        else:
            pairs = [self.shards(x) if is_lazy(x) else (x, x) for x in view.operands]
            value, handle = step.op(*(value for value, _ in pairs))[step.output], None
            weights = [is_lazy(x) for x in view.operands]
            if any(h is not None for (_, h), lazy in zip(pairs, weights, strict=True) if lazy):
                handles = [
                    _blank(x.step.storage, self.grad_dtype(x.step.dtype)) if h is None else h
                    for x, (_, h) in zip(view.operands, pairs, strict=True)
                ]
                mapped = [storage.partial and lazy for lazy in weights]
                handle = _map_copies(step.op, handles, mapped)[step.output]
        value = self.axes.constrain(value, storage.value_layout.spec)
        return value, None if handle is None else self.axes.constrain(handle, handle_spec(storage))

    def hoist(self, node: Any) -> Any:
        """Gathers an expression's weights now, and defers summing their gradients until now."""
        if not is_lazy(node):
            return node
        storage = node.step.storage
        if storage is None:
            return Lazy(node.step, tuple(map(self.hoist, node.operands)))
        held = dataclasses.replace(storage, whole=True, partial=True)
        recipe, arrays = Recipe.of([node])

        def gather_once(*arrays: Any) -> list[Any]:
            value, handle = self.shards(*recipe.build(arrays))
            value = _read(storage, Form.WHOLE, storage.wire, self.reduce_dtype, value, None)
            if handle is not None and not storage.partial:
                handle = _spread(storage.layout, handle)
            return [value, handle]

        specs = [held.value_layout.spec, handle_spec(held)]
        value, handle = self.in_auto_mode(gather_once, arrays, specs)
        return stored(value, handle, held, node.step.dtype)

    def computed_weight(self, x: jax.Array, sources: Sequence[Any]) -> Lazy:
        """Treats an array that was computed from the weights in `sources` as a weight itself."""
        known = [node.step.storage for node in views(sources) if node.step.storage]
        layout = Layout(self.axes, x.shape, ((),) * x.ndim)
        if any(storage.layout.dim is not None for storage in known):
            layout = layout.sharded().unpadded()
        layout = next((s.layout for s in known if s.layout.shape == x.shape), layout)
        storage = Storage(layout, x.dtype, whole=all(storage.whole for storage in known))
        return self.weight(self.place(self.untyped(x), storage.value_layout.spec), storage)


def handle_spec(storage: Storage) -> PartitionSpec:
    return copies_spec(storage.layout) if storage.partial else storage.layout.spec


@jax.custom_jvp
def primal_only(x: jax.Array) -> jax.Array:
    """Stops the innermost derivative, which goes through a handle, and lets outer ones pass."""
    return x


@functools.partial(primal_only.defjvp, symbolic_zeros=True)
def _primal_only_jvp(primals: tuple[jax.Array], _: Any) -> tuple[jax.Array, Any]:
    return primals[0], jax.custom_derivatives.zero_from_primal(primals[0], symbolic_zeros=True)


def _map_copies(op: Callable[..., Any], operands: Sequence[Any], mapped: Sequence[bool]) -> Any:
    if not any(mapped):
        return op(*operands)
    return jax.vmap(op, in_axes=[0 if is_mapped else None for is_mapped in mapped])(*operands)


def _blank(storage: Storage, dtype: np.dtype) -> jax.Array:
    layout = storage.layout
    return jnp.zeros(copies_shape(layout) if storage.partial else layout.shape, dtype)


def _read(
    storage: Storage,
    form: Form,
    dtype: np.dtype,
    reduce_dtype: np.dtype,
    value: jax.Array,
    handle: jax.Array | None,
) -> jax.Array:
    """Returns `value` in `form` and `dtype`. Its gradient is summed into that of `handle`."""
    if handle is None:
        storage, handle = dataclasses.replace(storage, partial=False), value
    layout, axes, grad_dtype = storage.layout, storage.layout.axes, handle.dtype

    @jax.custom_vjp
    def read(value: jax.Array, handle: jax.Array) -> jax.Array:
        if form is not Form.SHARDS:
            value = gather(value, storage.value_layout, copies=form is Form.COPIES)
        return value.astype(dtype)

    def forward(value: jax.Array, handle: jax.Array) -> tuple[jax.Array, None]:
        # Staying one call lets a checkpoint policy see it, and gives higher derivatives a path.
        return _read(storage, form, dtype, reduce_dtype, value, None), None

    def backward(_: None, gradient: jax.Array) -> tuple[None, jax.Array]:
        with axes.auto_mode():
            if form is Form.COPIES and not storage.partial:
                real = jnp.issubdtype(gradient.dtype, jnp.floating)
                gradient = reduce_copies(gradient, layout, reduce_dtype if real else grad_dtype)
            elif form is not Form.COPIES and storage.partial:
                first = lax.broadcasted_iota(jnp.int32, copies_shape(layout), 0) == 0
                gradient = jnp.where(first, gradient[None], 0)
            return None, axes.constrain(gradient.astype(grad_dtype), handle_spec(storage))

    read.defvjp(forward, backward)
    return read(value, handle)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _spread(layout: Layout, handle: jax.Array) -> jax.Array:
    """Turns a handle into copies, whose gradients are summed when they flow back through it."""
    return layout.axes.constrain(jnp.zeros(copies_shape(layout), handle.dtype), copies_spec(layout))


def _spread_backward(layout: Layout, _: None, copies: jax.Array) -> tuple[jax.Array]:
    with layout.axes.auto_mode():
        return (reduce_copies(copies, layout, copies.dtype),)


_spread.defvjp(lambda layout, handle: (_spread(layout, handle), None), _spread_backward)
