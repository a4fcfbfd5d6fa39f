"""What a step computes, for arguments of one structure."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from zero_jax._core.trees import PyTree, Role, flatten, flatten_arrays, is_array
from zero_jax._grad.api import Differentiation, part_of
from zero_jax._grad.tracing import Call
from zero_jax._grad.wrt import is_statistic, select
from zero_jax._optim.sharded import ShardedOptimizer
from zero_jax._optim.state import ZeroState
from zero_jax._step import on_disk
from zero_jax._step.arguments import Arguments

Arrays = dict[int, Any]


class Selection:
    """The leaves of the params that a step changes, by path.

    Attributes:
      trained: Those that the optimizer updates.
      statistics: Those that their gradient replaces, as in Flax's fp8 layers.
      positions: Where each leaf's array is among those of the `Arguments`.
    """

    def __init__(self, params: PyTree, arguments: Arguments, wrt: Any):
        leaves = flatten(arguments.pure[0])[0]
        self.positions = {leaf.path: i for i, leaf in enumerate(leaves)}
        leaves = [leaf for leaf in leaves if is_array(leaf.value)]
        chosen = [leaves[i] for i in select(params, leaves, wrt)]
        self.statistics = [x.path for x in chosen if is_statistic(x)]
        # Running statistics are no weights, unless they are asked for.
        chosen = [x for x in chosen if wrt is not None or x.role is not Role.BUFFER]
        if not chosen:
            raise ValueError(
                "The params hold only statistics, or nnx Variables that are no `nnx.Param`, and a "
                "step leaves those alone. Name what to train with `wrt=`."
            )
        self.trained = [x.path for x in chosen if not is_statistic(x)]

    def trained_part(self, params: PyTree, pure: PyTree) -> PyTree:
        """A tree like the state of `params`, masked as `optax.partition` would mask it."""
        (leaves, structure), paths = flatten(part_of(params, pure, self.trained)), set(self.trained)
        return structure.unflatten(
            x.value if x.path in paths else optax.MaskedNode() for x in leaves
        )


def without_scalars(state: ZeroState) -> tuple[ZeroState, Arrays]:
    """Takes out what is not donated, since a loop may keep the metrics of its steps."""
    leaves, structure = flatten_arrays(state, is_leaf=lambda x: x is None)
    scalars = {i: x for i, x in enumerate(leaves) if x is not None and not getattr(x, "ndim", 0)}
    return structure.unflatten(None if i in scalars else x for i, x in enumerate(leaves)), scalars


def _with_scalars(state: ZeroState, scalars: Arrays) -> ZeroState:
    leaves, structure = flatten_arrays(state, is_leaf=lambda x: x is None)
    return structure.unflatten(scalars.get(i, x) for i, x in enumerate(leaves))


class Program:
    """Takes the trained arrays and the state, which it donates, and then the rest of each.

    It returns the arrays that changed, the new state, and the loss function's result. What is
    frozen only passes in, so that nothing copies it.
    """

    def __init__(
        self,
        differentiation: Differentiation,
        optimizer: ShardedOptimizer,
        arguments: Arguments,
        selection: Selection,
    ):
        self._differentiation, self._optimizer = differentiation, optimizer
        self._arguments, self._selection = arguments, selection
        self.donated = [selection.positions[path] for path in selection.trained]
        self.jitted = jax.jit(self.step, donate_argnums=(0, 1))
        self._on_disk: dict[Hashable, on_disk.Compiled] = {}

    def __call__(self, *operands: Any) -> tuple[Arrays, ZeroState, Any]:
        if (folder := self._optimizer.partitioner.offload_dir) is None:
            return self.jitted(*operands)
        if (key := on_disk.signature(operands)) not in self._on_disk:
            self._on_disk[key] = on_disk.Compiled(self.step, operands, self._shardings, folder, 2)
        return self._on_disk[key](*operands)

    def step(
        self, donated: Arrays, state: ZeroState, kept: Arrays, scalars: Arrays
    ) -> tuple[Arrays, ZeroState, Any]:
        selection, before, state = self._selection, donated | kept, _with_scalars(state, scalars)
        params, args, kwargs = self._arguments.rebuild(before)
        call, varied = Call(params, args, kwargs), {*selection.trained, *selection.statistics}
        paths = [leaf.path for leaf in call.weights.leaves]
        chosen = [i for i, path in enumerate(paths) if path in varied]
        scale = None if state.loss_scale is None else state.loss_scale.scale
        result, grads = self._differentiation.for_update(call, chosen, scale)
        after = Arguments(params, args, kwargs)
        changed = self._arguments.changed_in(after, before)
        by_path = {paths[i]: gradient for i, gradient in grads.items()}
        weights = selection.trained_part(params, after.pure[0])
        leaves, structure = flatten(weights)
        loss = result[0] if self._differentiation.has_aux else result
        gradients = structure.unflatten(by_path[leaf.path] for leaf in leaves)
        weights, new = self._optimizer.apply(gradients, state, weights, value=loss)
        changed |= {selection.positions[x.path]: x.array for x in flatten(weights)[0]}
        for path in selection.statistics:
            at, is_clean = selection.positions[path], jnp.isfinite(new.grad_norm)
            changed[at] = jnp.where(is_clean, by_path[path], before[at])
        return changed, new, result

    def _shardings(self, results: Any, *operands: Any) -> list[Any]:
        """Where each result lies, if it is one of the params or of the state."""
        (changed, new, result), (donated, _, kept, _) = results, operands
        params, args, kwargs = self._arguments.rebuild(donated | kept)
        pure, partitioner = Arguments(params, args, kwargs).pure[0], self._optimizer.partitioner
        stored = dict(enumerate(map(partitioner.stored, flatten(pure)[0])))
        layouts = self._optimizer.layouts(self._selection.trained_part(params, pure), new)
        layouts = [*map(stored.get, sorted(changed)), *layouts]  # type: ignore[list-item]
        return [x and x.sharding for x in layouts] + [None] * len(jax.tree.leaves(result))
