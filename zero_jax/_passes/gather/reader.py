"""Turns lazy weights into arrays, and their gradients back into summed shards."""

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

from zero_jax._core.mesh import Axes, to_device
from zero_jax._jaxpr import compat
from zero_jax._passes.gather.lazy import (
    Lazy,
    Recipe,
    Step,
    Storage,
    is_lazy,
    names_in,
    stored,
    views,
)
from zero_jax._passes.gather.lifetime import SECONDARY
from zero_jax._passes.gather.vjp import Form, handle_spec, primal_only, read, seeds_for, spread
from zero_jax._sharding.collectives import copies_shape, gather_slow, secondary_spec
from zero_jax._sharding.layout import Layout
from zero_jax._sharding.zeropp import is_matrix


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
        if compat.has_new_remat():
            # It runs a read's forward rule even if only an outer derivative needs the value.
            return stored(value, jnp.copy(handle), storage)
        return stored(primal_only(value), handle, storage)

    def evaluate(self, roots: Sequence[Any], form: Form) -> list[Any]:
        """Computes expressions in Auto mode. Roots that are already arrays are left as they are."""

        @functools.cache
        def compute(node: Lazy) -> jax.Array:
            step = node.step
            if step.storage:
                arrays = *self.shards(node), node.secondary
                return read(step.storage, form, step.dtype, self.reduce_dtype, *arrays)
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
            value, handle, *bits = view.operands[: 2 if storage.secondary is not None else 3]
            value = compat.from_bits(value, *bits) if bits else value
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

    def across_slow_axes(self, roots: Sequence[Any]) -> list[Any]:
        """Starts the gathers of the views that keep secondary shards (hpZ).

        Call it outside what the backward pass repeats. A `remat` saves the shards by their name.
        """

        if not any(view.step.storage and view.step.storage.link.secondary for view in views(roots)):
            return list(roots)

        @functools.cache
        def cross(node: Lazy) -> Lazy:
            storage = node.step.storage
            if storage is None:
                return Lazy(node.step, tuple(cross(x) if is_lazy(x) else x for x in node.operands))
            if not storage.link.keeps_secondary(storage.value_layout):
                return node
            recipe, arrays = Recipe.of([node])
            with self.axes.auto_mode() if self.typed else contextlib.nullcontext():
                value, handle = self.shards(*recipe.build(self.untyped(arrays)))
                secondary = gather_slow(lax.stop_gradient(value), storage.layout, storage.link)
                shards, structure = jax.tree.flatten(checkpoint_name(secondary, SECONDARY))
            specs = [storage.layout.spec, handle_spec(storage)]
            specs += [secondary_spec(self.axes)] * len(shards)
            pairs = zip((value, handle, *shards), specs, strict=True)
            operands = tuple(None if x is None else self.place(x, spec) for x, spec in pairs)
            storage = dataclasses.replace(storage, secondary=structure)
            return Lazy(Step(node.step.shape, node.step.dtype, storage), operands)

        return [cross(x) if is_lazy(x) else x for x in roots]

    def hoist(self, node: Any) -> Any:
        """Gathers an expression's weights now, and defers summing their gradients until now."""
        if not is_lazy(node):
            return node
        storage = node.step.storage
        if storage is None:
            return Lazy(node.step, tuple(map(self.hoist, node.operands)))
        held = dataclasses.replace(storage, whole=True, partial=True)
        recipe, arrays = Recipe.of(self.across_slow_axes([node]))

        def gather_once(*arrays: Any) -> list[Any]:
            (view,) = recipe.build(arrays)
            (value, handle), secondary = self.shards(view), view.secondary
            if handle is not None and not storage.partial:
                handle = spread(storage, handle, seeds_for(storage, value, secondary))
            dtypes = storage.wire, self.reduce_dtype
            return [read(storage, Form.WHOLE, *dtypes, value, None, secondary), handle]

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
        links = {s.link for s in known if is_matrix(s.layout.shape)}
        link = links.pop() if len(links) == 1 else known[0].link.unquantized()
        whole = all(storage.whole for storage in known)
        link = link.for_leaf(x.shape, x.dtype)
        storage = Storage(layout, x.dtype, whole, link=link, names=names_in(sources))
        return self.weight(self.place(self.untyped(x), storage.value_layout.spec), storage)


def _map_copies(op: Callable[..., Any], operands: Sequence[Any], mapped: Sequence[bool]) -> Any:
    if not any(mapped):
        return op(*operands)
    return jax.vmap(op, in_axes=[0 if is_mapped else None for is_mapped in mapped])(*operands)


def _blank(storage: Storage, dtype: np.dtype) -> jax.Array:
    layout = storage.layout
    return jnp.zeros(copies_shape(layout) if storage.partial else layout.shape, dtype)
