"""A training step to plan for, apart from how it is sharded."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from zero_jax._core.stored import is_stored
from zero_jax._core.trees import ArraysOf, PyTree, is_array
from zero_jax._planning import adapters, counts, formula
from zero_jax._planning.plans import Plan
from zero_jax._planning.recipes import Loop
from zero_jax._planning.targets import Target
from zero_jax._step.api import Step
from zero_jax._zero import Zero


class Training(NamedTuple):
    """The arguments of `zero.step`, with its optimizer unwrapped."""

    loss_fn: Callable[..., Any]
    optimizer: optax.GradientTransformation
    options: Mapping[str, Any]
    loss_scale: Any = None

    def on(self, zero: Zero) -> Step:
        tx = zero.optimizer(self.optimizer, loss_scale=self.loss_scale)
        return zero.step(self.loss_fn, tx, **self.options)


@dataclasses.dataclass(frozen=True)
class Job:
    """The arguments of `plan`, with every array abstract and the params already cast.

    Attributes:
      counts: What the formula needs of the model, whatever its layout.
    """

    params: PyTree
    batch: PyTree
    args: Sequence[Any]
    training: Training
    loop: Loop
    counts: formula.Model

    @classmethod
    def of(
        cls, params: PyTree, batch: PyTree, args: Sequence[Any], training: Training, dtype: Any
    ) -> "Job":
        zero = Zero(0, jax.sharding.Mesh(np.array(jax.local_devices()[:1]), ("data",)))
        placed = zero.shard(_abstract(params), dtype)
        if not sum(map(counts.count, weights := counts.weights_of(placed))):
            raise ValueError("params holds no weights. Pass what jax.eval_shape(model.init) gives.")
        step = training.on(zero)
        state_bytes = sum(map(counts.nbytes, ArraysOf(step.init(placed)).leaves))
        model = counts.of_leaves(weights, set(step._trained(placed)), state_bytes)
        scale = {} if training.loss_scale is None else {"loss_scale": training.loss_scale}
        loop = Loop(dtype, optimizer=scale, step=training.options, args=bool(args))
        return cls(_abstract(placed), _abstract(batch), _abstract(args), training, loop, model)

    @property
    def microbatches(self) -> int:
        return self.training.options.get("microbatches", 1)

    def model(self, zero: Zero) -> formula.Model:
        """The counts that the formula needs, as `zero` lays out the weights."""
        weights, partitioner = counts.weights_of(self.params), zero._partitioner
        whole = sum(counts.count(x) for x in weights if partitioner.state(x).dim is None)
        undivided = sum(counts.count(x) for x in weights if partitioner.stored(x).dim is None)
        own = sum(
            counts.count(x) / math.prod(map(partitioner.axes.size, partitioner.state(x).model))
            for x in weights
        )
        return self.counts._replace(
            whole=whole,
            undivided=undivided - whole if zero.stage == 3 else 0,
            tensor_parallel=self.counts.weights / own,
        )

    def advised(self, plan: Plan, target: Target) -> Plan:
        """Adds what adapters would take, unless the job already freezes some weights."""
        weights = counts.weights_of(self.params)
        if self.counts.trainable < self.counts.weights:
            return plan
        shapes = {x.name: x.shape for x in weights}
        dtype = max(weights, key=counts.count).value.dtype
        return adapters.advised(plan, target, shapes, dtype, 0, None, adapters.KEYWORDS)

    def step(self, zero: Zero) -> tuple[Step, tuple[Any, ...]]:
        """Returns the step, and its abstract arguments on the mesh."""
        step, params = self.training.on(zero), zero.shard(self.params)
        return step, (params, step.init(params), zero.shard_batch(self.batch), *self.args)


def _abstract(tree: PyTree) -> PyTree:
    """Keeps only shapes and dtypes, so that nothing is moved and no other mesh shows through."""

    def shape_of(x: Any) -> Any:
        if not is_array(x):
            return x
        dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(x.shape, dtype)

    return jax.tree.map(shape_of, tree, is_leaf=is_stored)
