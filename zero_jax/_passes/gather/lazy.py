"""Weights, and expressions of weights, that have not been gathered yet.

A lazy weight is two arrays. Its *value* is what the forward pass reads. Its *gradient sink* is what
JAX differentiates: its contents are never read, but it has the dtype and layout in which the
gradient is reduced. A *view* is such a weight, or a rearrangement of one that can be made on the
shards, such as a transpose or one layer of a stack. Any other expression is computed after the
gather, by each consumer, so that no gathered array outlives its use.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, primitives

from zero_jax._core.mesh import Names
from zero_jax._jaxpr.dimensions import dimension_map
from zero_jax._jaxpr.interpret import Op, aval_of, shape_of
from zero_jax._jaxpr.primitives import MOVEMENT, named, operation_of
from zero_jax._sharding.layout import Layout
from zero_jax._sharding.zeropp import EXACT, CommConfig, is_matrix

COPY = Op(primitives.copy_p)
_FLAT = named("ceil floor round sign stop_gradient")  # With no derivative.


@dataclasses.dataclass(frozen=True)
class Storage:
    """How a view lies on the devices.

    Attributes:
      layout: The layout of its reduced gradient, and of its value unless that is replicated.
      wire: The dtype in which it is gathered.
      replicated: Whether every device already has the value, as below stage 3.
      unreduced: Whether the sink is per-device, and so collects gradients with no communication.
      comm: How the value and the gradient travel.
      secondary: The structure of the secondary shards, once the slow axes have been crossed.
      names: The weights that it comes from. They are not compared, so equal layers share a trace.
    """

    layout: Layout
    wire: np.dtype
    replicated: bool
    unreduced: bool = False
    comm: CommConfig = EXACT
    secondary: Any = None
    names: tuple[str, ...] = dataclasses.field(default=(), compare=False)

    @property
    def value_layout(self) -> Layout:
        return self.layout.replicated() if self.replicated else self.layout


class LazyOp(NamedTuple):
    """How a lazy value comes from its operands: output `output` of `call`, or a weight if None."""

    shape: tuple[int, ...]
    dtype: np.dtype
    storage: Storage | None = None
    call: Op | None = None
    output: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class Lazy:
    """A node of an expression.

    Its operands are lazy values or arrays. Those of a weight are its value and its sink,
    and then any secondary shards.
    """

    op: LazyOp
    operands: tuple[Any, ...]

    @property
    def size(self) -> int:
        return math.prod(self.op.shape)

    @property
    def secondary(self) -> Any:
        """The secondary shards of a weight, or None."""
        structure = self.op.storage and self.op.storage.secondary
        return None if structure is None else jax.tree.unflatten(structure, self.operands[2:])


def matrices(roots: Sequence[Any]) -> int:
    """How many of the weights that an expression gathers are larger than vectors."""
    return sum(is_matrix(view.op.shape) for view in views(roots))


def is_lazy(x: Any) -> bool:
    return isinstance(x, Lazy)


def lazy_weight(
    value: jax.Array, sink: jax.Array | None, storage: Storage, dtype: np.dtype | None = None
) -> Lazy:
    """A weight that the model sees in `dtype`. Without a sink, JAX differentiates the value."""
    op = LazyOp(storage.layout.shape, value.dtype if dtype is None else dtype, storage)
    return Lazy(op, (value, sink))


def nodes(roots: Sequence[Any], *, into_views: bool = False) -> Iterator[Lazy]:
    """Yields each node of an expression once, operands first."""
    seen: set[Lazy] = set()

    def visit(node: Any) -> Iterator[Lazy]:
        if is_lazy(node) and node not in seen:
            seen.add(node)
            if into_views or node.op.storage is None:
                for operand in node.operands:
                    yield from visit(operand)
            yield node

    for root in roots:
        yield from visit(root)


def views(roots: Sequence[Any]) -> list[Lazy]:
    """The views that evaluating an expression gathers."""
    return [node for node in nodes(roots) if node.op.storage]


def names_in(roots: Sequence[Any]) -> tuple[str, ...]:
    """The weights that an expression reads."""
    storages = (node.op.storage for node in nodes(roots, into_views=True))
    return tuple(sorted({name for storage in storages if storage for name in storage.names}))


def has_sink(root: Any) -> bool:
    """Whether an expression reads a weight that is trained."""
    weights = (x for x in nodes([root], into_views=True) if x.op.call is None)
    return any(x.operands[1] is not None for x in weights)


def without_idle_sinks(root: Any) -> Any:
    """Drops the derivative of what an expression reads only through `stop_gradient` or the like.

    Its consumer's result would seem to vary otherwise, which a `while_loop` or a callback refuses.
    """
    if not is_lazy(root) or all(map(_has_derivative, nodes([root], into_views=True))):
        return root
    live: set[int] = {id(root)}
    for node in reversed(list(nodes([root], into_views=True))):
        if id(node) in live and _has_derivative(node):
            live.update(map(id, node.operands))

    @functools.cache
    def rebuilt(node: Lazy) -> Lazy:
        if node.op.call is not None:
            return Lazy(node.op, tuple(map(operand, node.operands)))
        value, _, *rest = node.operands
        return node if id(node) in live else Lazy(node.op, (value, None, *rest))

    def operand(x: Any) -> Any:
        return rebuilt(x) if is_lazy(x) else x if id(x) in live else jax.lax.stop_gradient(x)

    return rebuilt(root)


def _has_derivative(node: Lazy) -> bool:
    call = node.op.call
    return call is None or (
        call.primitive not in _FLAT and jnp.issubdtype(node.op.dtype, jnp.inexact)
    )


def derive(eqn: JaxprEqn, operands: Sequence[Any], *, uneven: bool) -> list[Lazy]:
    """Records an equation in place of running it. `uneven` allows shards of unequal size."""
    params, first = eqn.params, operands[0]
    if eqn.primitive is lax.convert_element_type_p and (moved := cast(first, params["new_dtype"])):
        return [moved]
    if picks_layer(eqn) and is_lazy(first):
        operands = [with_first_dim_whole(first, uneven=uneven), *operands[1:]]
    return [
        Lazy(
            LazyOp(shape_of(var), aval_of(var).dtype, _view(eqn, operands, i), Op.of(eqn), i),
            tuple(operands),
        )
        for i, var in enumerate(eqn.outvars)
    ]


def picks_layer(eqn: JaxprEqn) -> bool:
    """Whether an equation takes single entries along its operand's first dimension."""
    if eqn.primitive is lax.unstack_p:
        return eqn.params["axis"] == 0
    if operation_of(eqn) not in named("slice dynamic_slice"):
        return False
    return shape_of(eqn.outvars[0])[:1] == (1,) != shape_of(eqn.invars[0])[:1]


def with_first_dim_whole(node: Lazy, *, uneven: bool) -> Lazy:
    """Moves a view's shards off its first dimension, or each layer would gather the stack."""
    storage = node.op.storage
    if storage is None or storage.layout.dim != 0:
        return node
    layout = storage.layout.sharded(range(1, len(node.op.shape)))
    storage = dataclasses.replace(storage, layout=layout if uneven else layout.unpadded())
    return Lazy(LazyOp(node.op.shape, node.op.dtype, storage, COPY), (node,))


def cast(node: Lazy, dtype: np.dtype) -> Lazy | None:
    """Moves a cast down to the weights, or returns None if that would change the result.

    A narrowing cast then runs before the gather. A widening one runs after it, but the gradient
    is not rounded on its way back.
    """
    op, dtype = node.op, np.dtype(dtype)
    if not all(jnp.issubdtype(d, jnp.floating) for d in (op.dtype, dtype)):
        return None
    if op.call is None:
        assert op.storage
        wire = op.storage.wire
        if not _holds(dtype, wire):
            if wire != node.operands[0].dtype or dtype.itemsize > wire.itemsize:
                return None  # Rounding twice differs from rounding once.
            wire = dtype
        storage = dataclasses.replace(op.storage, wire=wire)
        return Lazy(op._replace(dtype=dtype, storage=storage), node.operands)

    primitive = op.call.primitive
    data = node.operands[:1] if primitive is lax.dynamic_slice_p else node.operands
    if (primitive not in MOVEMENT and op.call != COPY) or not all(map(is_lazy, data)):
        return None
    if node.size > sum(x.size for x in data) and not _holds(dtype, op.dtype):
        return None  # The gradient of a broadcast is a sum, which must stay in the wider dtype.
    moved = [operand for x in data if (operand := cast(x, dtype))]
    if len(moved) < len(data):
        return None
    wires = {x.op.storage.wire for x in moved if x.op.storage}
    view = op.storage if len(wires) == 1 else None
    view = view and dataclasses.replace(view, wire=wires.pop())
    return Lazy(op._replace(dtype=dtype, storage=view), (*moved, *node.operands[len(data) :]))


def _holds(wide: np.dtype, narrow: np.dtype) -> bool:
    a, b = jnp.finfo(wide), jnp.finfo(narrow)
    return a.nmant >= b.nmant and a.maxexp >= b.maxexp


def _view(eqn: JaxprEqn, operands: Sequence[Any], output: int) -> Storage | None:
    """The storage of an equation's output, if it can be computed on the shards."""
    data = operands[:1] if eqn.primitive is lax.dynamic_slice_p else operands
    shape = shape_of(eqn.outvars[output])
    if operation_of(eqn) not in MOVEMENT or not all(is_lazy(x) and x.op.storage for x in data):
        return None
    if math.prod(shape) > sum(x.size for x in data) or any(map(is_lazy, operands[len(data) :])):
        return None
    storages = {
        _moved(x.op.storage, dimension_map(eqn, i, output), shape) for i, x in enumerate(data)
    }
    return storages.pop() if len(storages) == 1 else None


def _moved(
    storage: Storage, targets: Sequence[int | None], shape: tuple[int, ...]
) -> Storage | None:
    old = storage.layout
    model: list[Names] = [()] * len(shape)
    for dim, (names, target) in enumerate(zip(old.entries, targets, strict=True)):
        if not names:
            continue
        if target is None:
            return None
        count = old.axes.size(names)
        if shape[target] != old.shape[dim] and (shape[target] % count or old.shape[dim] % count):
            return None
        model[target] = old.model[dim]
    layout = Layout(old.axes, shape, tuple(model), None if old.dim is None else targets[old.dim])
    return dataclasses.replace(storage, layout=layout)


def _are_codes(x: jax.Array) -> bool:
    """What is made of these is larger, and must be as short-lived as a gathered weight."""
    return is_matrix(x.shape) and (jnp.issubdtype(x.dtype, jnp.integer) or x.dtype.itemsize == 1)


class LazyTreeDef(NamedTuple):
    """An expression without its arrays. It is hashable, so equal layers are traced once.

    Operands are positions in a list of None, the arrays, and then the results of the steps.
    """

    ops: tuple[tuple[LazyOp, tuple[int, ...]], ...]
    roots: tuple[int, ...]
    sharded: tuple[bool, ...]  # For each array, whether reading it takes a gather or a decoding.

    @classmethod
    def of(cls, roots: Sequence[Any]) -> tuple["LazyTreeDef", list[Any]]:
        order = list(nodes(roots, into_views=True))
        operands = (*roots, *(x for node in order for x in node.operands))
        arrays = list({id(x): x for x in operands if x is not None and not is_lazy(x)}.values())
        position = {id(x): i for i, x in enumerate([None, *arrays, *order])}
        gathered = {
            id(x)
            for node in order
            if node.op.call is None and node.op.storage
            if node.op.storage.value_layout.dim is not None or _are_codes(node.operands[0])
            for x in jax.tree.leaves(node.secondary) or node.operands[:1]
        }
        ops = tuple((node.op, tuple(position[id(x)] for x in node.operands)) for node in order)
        sharded = tuple(id(x) in gathered for x in arrays)
        return cls(ops, tuple(position[id(x)] for x in roots), sharded), arrays

    @property
    def sinks(self) -> list[int]:
        """The positions of the sinks among the arrays."""
        return [operands[1] - 1 for op, operands in self.ops if op.call is None and operands[1]]

    def build(self, arrays: Sequence[Any]) -> list[Any]:
        values = [None, *arrays]
        for op, operands in self.ops:
            values.append(Lazy(op, tuple(values[i] for i in operands)))
        return [values[i] for i in self.roots]
