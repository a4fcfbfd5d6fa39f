"""The params as the optimizer sees them: their layouts, their shards, and the way back."""

import dataclasses
from typing import NamedTuple

import jax

from zero_jax._core.padding import pad_to
from zero_jax._core.stored import decode, is_stored
from zero_jax._core.trees import Leaf, Path, PyTree, flatten, flatten_arrays, is_inexact
from zero_jax._optim.clipping import needs_master, widen
from zero_jax._optim.state import ZeroState
from zero_jax._sharding import collectives
from zero_jax._sharding.layout import Layout, Partitioner


class Weight(NamedTuple):
    """One leaf of the params: its path, the layout of its state, and its own."""

    path: Path
    state: Layout
    stored: Layout

    def shard(self, param: jax.Array) -> jax.Array:
        """Brings the weight from its own layout to that of its state."""
        for spec in dict.fromkeys((self.stored.spec, self.state.spec)):
            param = self.state.axes.constrain(param, spec)
        return param

    def update(self, param: jax.Array, shard: jax.Array, step: jax.Array) -> jax.Array:
        """Brings the weight's update from the layout of its state to its own."""
        if not self.is_gathered or not is_inexact(shard):
            return pad_to(step, param.shape)
        if not needs_master(shard) or step.dtype == shard.dtype:
            return collectives.gather(step, self.state)
        # The new weights take half the bytes of a float32 update.
        new, old = (
            self.updated(param, shard, step),
            self.stored.axes.constrain(param, self.stored.spec),
        )
        return -(
            widen(old) - widen(new)
        )  # -0.0 where unchanged, which leaves even a -0.0 as it is.

    def updated(self, param: jax.Array, shard: jax.Array, step: jax.Array) -> jax.Array:
        """The weight with its update added, as `optax.apply_updates` would."""
        new = (widen(shard) + step).astype(shard.dtype)
        return collectives.gather(new, self.state) if self.is_gathered else pad_to(new, param.shape)

    @property
    def is_gathered(self) -> bool:
        return self.stored.dim is None and self.state.dim is not None


def weights_of(
    partitioner: Partitioner, params: PyTree, state: ZeroState | None = None
) -> tuple[Weight, ...]:
    free, known = set(partitioner.axes.model), state and state._static.model_specs
    specs = {
        (path[start:], shape): jax.P(*model)
        for path, shape, model in known or ()
        if free.issuperset(sum(model, ()))
        for start in range(len(path) + 1)  # A weight's path ends that of its moments.
    }
    noted = dataclasses.replace(partitioner, model_specs=lambda *key: specs.get(key))

    def weight(leaf: Leaf) -> Weight:
        own = noted if specs and not any(partitioner.state(leaf).model) else partitioner
        stored = own.stored(leaf)
        if not stored.even and not is_stored(leaf.value):
            stored = stored.replicated()  # `pad=True`, but these params are not from `shard`.
        return Weight(leaf.path, own.state(leaf), stored)

    return tuple(map(weight, flatten(params)[0]))


def shards_of(params: PyTree, weights: tuple[Weight, ...]) -> PyTree:
    """Each device's share of the params, at their true shapes."""
    leaves, treedef = flatten_arrays(params, is_leaf=is_stored)
    return treedef.unflatten(w.shard(decode(x)) for x, w in zip(leaves, weights, strict=True))
