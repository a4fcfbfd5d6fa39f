"""Infers which dimension of each value runs over the batch.

Under `jit` on an Auto mesh a value does not show its sharding, so the batch is followed from the
arguments. A wrong inference stays correct, and makes the compiler move activations.
"""

import functools
from collections.abc import Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn

from zero_jax._core.trees import is_key
from zero_jax._jaxpr.analysis import Analysis
from zero_jax._jaxpr.dimensions import sharding_map
from zero_jax._jaxpr.interpret import shape_of
from zero_jax._jaxpr.subjaxprs import Construct, construct_of

# Maps a leading dimension of the batch (0 for rows, 1 for a sharded sequence) to the dimension of
# a value that runs over it. Empty for a value that does not vary with the batch.
BatchDims = dict[int, int]


def seed_batch_dims(arguments: Sequence[Sequence[Any]], splits: int) -> list[list[BatchDims]]:
    """Guesses the batch dimensions of the arrays in each argument of a function.

    The batch is the first argument that holds a matrix, or else a vector. Its matrices lead with
    the batch, and so does any other array with as many rows.
    """
    candidates = [
        (x.ndim == 1, position, x.shape[0])
        for position, arrays in enumerate(arguments)
        for x in arrays
        if x.ndim and not is_key(x)
    ]
    _, batch, rows = min(candidates, key=lambda c: c[:2], default=(None, None, None))

    def dims(x: Any, position: int) -> BatchDims:
        if x.ndim and not is_key(x) and (x.shape[0] == rows or (position == batch and x.ndim > 1)):
            return {split: split for split in range(min(splits, x.ndim))}
        return {}

    return [[dims(x, position) for x in arrays] for position, arrays in enumerate(arguments)]


class BatchAnalysis(Analysis[BatchDims]):
    def constant(self) -> BatchDims:
        return {}

    def join(self, a: BatchDims, b: BatchDims) -> BatchDims:
        """Settles disagreements in favour of the leading dimension, where batches usually are."""
        return a | {split: min(dim, a.get(split, dim)) for split, dim in b.items()}

    def transfer(self, eqn: JaxprEqn, facts: list[BatchDims]) -> list[BatchDims]:
        return [
            functools.reduce(
                self.join,
                (_moved(eqn, operand, output, dims) for operand, dims in enumerate(facts) if dims),
                self.constant(),
            )
            if shape_of(var)
            else {}
            for output, var in enumerate(eqn.outvars)
        ]

    def enters(self, eqn: JaxprEqn, facts: list[BatchDims]) -> bool:
        return any(facts) and construct_of(eqn) is not Construct.SHARD_MAP

    def sliced(self, scan: JaxprEqn, fact: BatchDims) -> BatchDims:
        return {split: dim - 1 for split, dim in fact.items() if dim}

    def stacked(self, scan: JaxprEqn, fact: BatchDims) -> BatchDims:
        return {split: dim + 1 for split, dim in fact.items()}


def batch_dims_of_outputs(jaxpr: ClosedJaxpr, dims: Sequence[BatchDims]) -> list[BatchDims]:
    return BatchAnalysis().run(jaxpr, dims)


def through(eqn: JaxprEqn, dims: list[BatchDims]) -> list[BatchDims]:
    """Returns the batch dimensions of an equation's outputs, given those of its operands."""
    return BatchAnalysis().step(eqn, dims)


def in_loop_body(eqn: JaxprEqn, dims: Sequence[BatchDims]) -> list[BatchDims]:
    """Returns those of a body's inputs. A carry that starts as zeros gets them from the body."""
    return BatchAnalysis().through(eqn, dims).inputs


def _moved(eqn: JaxprEqn, operand: int, output: int, dims: BatchDims) -> BatchDims:
    targets = sharding_map(eqn, operand, output)
    return {split: target for split, dim in dims.items() if (target := targets[dim]) is not None}
