"""Stores the gradient of a stack that a Python loop indexes, as each layer's appears.

JAX makes it as a sum of stacks that are zero but for one layer each.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jax.interpreters.ad import zeros_like_aval

from zero_jax._core.memory import Tier, move
from zero_jax._jaxpr.graph import Graph
from zero_jax._jaxpr.interpret import aval_of, shape_of
from zero_jax._jaxpr.primitives import operation_of
from zero_jax._jaxpr.rewrite import Atom, Writer
from zero_jax._passes.offload.moves import retrace_into
from zero_jax._passes.offload.tails import Tail


def layer_writes(
    tail: Tail, graph: Graph, sums: Var | None
) -> list[tuple[int, Callable[[Writer], None]]]:
    """For each layer, the position after which to store it, and how. It overwrites any `sums`."""
    found = {x: _layers_of(graph.producer.get(x), graph) for x in tail.reads}
    layers = {x: own for x, own in found.items() if own is not None}
    if not (tail.has_layers and layers):
        return []
    others, store = [x for x in tail.reads if x not in layers], tail.eqns[-1]
    stack: list[Atom] = [] if sums is None else [sums]
    left = set(range(shape_of(tail.result)[0]))

    def write(index: int, pieces: dict[Var, Var], writer: Writer) -> None:
        def run(*operands: Any) -> list[Any]:
            values = dict(zip([*pieces, *others], operands[len(stack) :], strict=True))
            old = (
                operands[0] if stack else move(zeros_like_aval(aval_of(store.invars[0])), Tier.HOST)
            )
            for x, value in values.items():
                if x in pieces:
                    values[x] = value.reshape(shape_of(x)[1:])
                elif shape_of(x):
                    values[x] = lax.index_in_dim(old if x is sums else value, index, keepdims=False)
            new = move(tail.on_layer(dict.fromkeys(layers) | values), Tier.HOST)
            return [
                lax.dynamic_update_slice_in_dim(old, new, index, 0, allow_negative_indices=False)
            ]

        stack[:] = retrace_into(writer, store, run, [*stack, *pieces.values(), *others])
        left.remove(index)
        if not left:
            writer.replace([tail.result], stack)

    writes: list[tuple[int, Callable[[Writer], None]]] = []
    for index in sorted(left):
        pieces = {x: own[index] for x, own in layers.items() if index in own}
        position = max([0, *map(graph.defined_at, [*pieces.values(), *others])])
        writes.append((position, functools.partial(write, index, pieces)))
    return writes


def _layers_of(eqn: JaxprEqn | None, graph: Graph) -> dict[int, Var] | None:
    """The layers that are not zero, of a stack that an equation puts together from single ones."""
    if eqn is None:
        return None
    op, params = operation_of(eqn), eqn.params
    if op is lax.pad_p and shape_of(eqn.invars[0])[:1] == (1,) and graph.is_zero(eqn.invars[1]):
        (before, _, _), *rest = params["padding_config"]
        return {before: eqn.invars[0]} if before >= 0 and not np.any(rest) else None  # type: ignore[dict-item]
    if op is lax.stack_p and params["axis"] == 0:
        return {i: x for i, x in enumerate(eqn.invars) if not graph.is_zero(x)}  # type: ignore[misc]
    return None
