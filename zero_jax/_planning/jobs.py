"""A training step to plan for, apart from how it is sharded."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from zero_jax._core.stored import is_stored
from zero_jax._core.trees import ArraysOf, Graphs, Leaf, Path, PyTree, Role, is_array
from zero_jax._grad.wrt import select
from zero_jax._optim.master_weights import master_weights
from zero_jax._planning import formula
from zero_jax._zero import Zero


@dataclasses.dataclass(frozen=True)
class Job:
    """The arguments of `plan`, with every array abstract and the params already cast."""

    params: PyTree
    batch: PyTree
    args: Sequence[Any]
    loss_fn: Callable[..., Any]
    optimizer: optax.GradientTransformation
    grad_options: Mapping[str, Any]

    @classmethod
    def of(
        cls,
        params: PyTree,
        batch: PyTree,
        args: Sequence[Any],
        loss_fn: Callable[..., Any],
        optimizer: optax.GradientTransformation,
        dtype: Any,
        grad_options: Mapping[str, Any],
    ) -> "Job":
        one_device = jax.sharding.Mesh(np.array(jax.local_devices()[:1]), ("data",))
        params = _abstract(Zero(0, one_device).shard(_abstract(params), dtype))
        if not _size(_weights(params)):
            raise ValueError("params holds no weights. Pass what jax.eval_shape(model.init) gives.")
        return cls(params, _abstract(batch), _abstract(args), loss_fn, optimizer, grad_options)

    @functools.cached_property
    def _trained(self) -> set[Path]:
        leaves = ArraysOf(Graphs(self.params).pure).leaves
        return {leaves[i].path for i in select(self.params, leaves, self.grad_options.get("wrt"))}

    def _optimized(self, params: PyTree) -> PyTree:
        """What the optimizer is given: of a module, only what is differentiated."""
        if not isinstance(params, nnx.Module):
            return params
        return nnx.state(params, lambda path, _: path in self._trained)

    def _frozen_outside(self, tx: optax.GradientTransformation) -> optax.GradientTransformation:
        if isinstance(self.params, nnx.Module) or self.grad_options.get("wrt") is None:
            return tx
        arrays = ArraysOf(self.params)
        labels = ["on" if leaf.path in self._trained else "off" for leaf in arrays.leaves]
        return optax.partition({"on": tx, "off": optax.identity()}, arrays.rebuild(labels))

    @functools.cached_property
    def _state_bytes(self) -> int:
        tx = self._frozen_outside(master_weights(self.optimizer))
        state = jax.eval_shape(tx.init, self._optimized(self.params))
        return _size(ArraysOf(state).leaves, in_bytes=True)

    def model(self, zero: Zero) -> formula.Model:
        """The counts that the formula needs, as `zero` lays out the weights."""
        weights, partitioner = _weights(self.params), zero._partitioner
        total, trained = _size(weights), _size([x for x in weights if x.path in self._trained])
        whole = [x for x in weights if partitioner.state(x).dim is None]
        not_stored_in_shards = [x for x in weights if partitioner.stored(x).dim is None]
        own = sum(
            _size([x]) / math.prod(map(partitioner.axes.size, partitioner.state(x).model))
            for x in weights
        )
        return formula.Model(
            total,
            trained,
            param_bytes=_size(weights, in_bytes=True) / total,
            state_bytes=self._state_bytes / trained,
            whole=_size(whole),
            undivided=_size(not_stored_in_shards) - _size(whole) if zero.stage == 3 else 0,
            tensor_parallel=total / own,
        )

    def step(self, zero: Zero) -> tuple[Any, tuple[Any, ...]]:
        """Returns the step, and its abstract arguments on the mesh."""
        tx = self._frozen_outside(zero.optimizer(self.optimizer))
        grad_fn = zero.value_and_grad(self.loss_fn, **self.grad_options)

        def step(params: PyTree, opt_state: PyTree, batch: PyTree, *args: Any) -> tuple[Any, ...]:
            value, grads = grad_fn(params, batch, *args)
            optimized = self._optimized(params)
            updates, opt_state = tx.update(grads, opt_state, optimized)
            if not isinstance(params, nnx.Module):
                return optax.apply_updates(params, updates), opt_state, value
            nnx.update(params, optax.apply_updates(optimized, updates))
            return params, opt_state, value

        params = zero.shard(self.params)
        optimized = self._optimized(params)
        _, opt_state = zero.shard((optimized, jax.eval_shape(tx.init, optimized)))
        static = [i for i, x in enumerate(self.args, 3) if isinstance(x, bool | str | int)]
        jitted = jax.jit(step, donate_argnums=(0, 1), static_argnums=static)
        return jitted, (params, opt_state, zero.shard_batch(self.batch), *self.args)


def _abstract(tree: PyTree) -> PyTree:
    """Keeps only shapes and dtypes, so that nothing is moved and no other mesh shows through."""

    def shape_of(x: Any) -> Any:
        if not is_array(x):
            return x
        dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(x.shape, dtype)

    return jax.tree.map(shape_of, tree, is_leaf=is_stored)


def _weights(params: PyTree) -> list[Leaf]:
    return [leaf for leaf in ArraysOf(Graphs(params).pure).leaves if leaf.role is not Role.BUFFER]


def _size(leaves: Sequence[Leaf], in_bytes: bool = False) -> int:
    return sum(math.prod(x.shape) * (x.value.dtype.itemsize if in_bytes else 1) for x in leaves)
