"""Infers which dimension of each value runs over the batch.

Under `jit` on an Auto mesh a value does not show its sharding, so the batch is followed from the
arguments. A wrong inference stays correct, and makes the compiler move activations.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn

from zero_jax import _compat
from zero_jax._gather.dimensions import dimension_map
from zero_jax._jaxprs import callee, interpret, shape_of
from zero_jax._trees import is_key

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


def merge(alternatives: Iterable[BatchDims]) -> BatchDims:
    """Settles disagreements in favour of the leading dimension, where batches usually are."""
    merged: BatchDims = {}
    for dims in alternatives:
        for split, dim in dims.items():
            merged[split] = min(dim, merged.get(split, dim))
    return merged


def through_jaxpr(jaxpr: ClosedJaxpr, dims: Sequence[BatchDims]) -> list[BatchDims]:
    return interpret(jaxpr, dims, through, lambda _: {})


def through(eqn: JaxprEqn, dims: Sequence[BatchDims]) -> list[BatchDims]:
    """Returns the batch dimensions of an equation's outputs, given those of its operands."""
    name, params = eqn.primitive.name, eqn.params
    if not any(dims):
        return [{} for _ in eqn.outvars]
    body = callee(eqn)
    if name in ("custom_jvp_call", "custom_vjp_call"):
        body = _compat.closed(params["call_jaxpr"])
    if body is not None:
        return through_jaxpr(body, dims)
    if name == "scan":
        _, n_carry = _compat.scan_arity(eqn)
        _, outputs = in_scan_body(eqn, dims)
        return outputs[:n_carry] + [_shifted(y, 1) for y in outputs[n_carry:]]
    if name == "while":
        return in_while_carry(eqn, dims)
    if name == "cond":
        outputs_by_branch = [through_jaxpr(branch, dims[1:]) for branch in params["branches"]]
        return [merge(outputs) for outputs in zip(*outputs_by_branch, strict=True)]
    return [
        merge(_moved(eqn, operand, output, known) for operand, known in enumerate(dims) if known)
        if shape_of(var)
        else {}
        for output, var in enumerate(eqn.outvars)
    ]


def in_scan_body(
    eqn: JaxprEqn, dims: Sequence[BatchDims]
) -> tuple[list[BatchDims], list[BatchDims]]:
    """Returns the batch dimensions of the inputs and of the outputs of a scan's body."""
    n_consts, n_carry = _compat.scan_arity(eqn)
    split = n_consts + n_carry
    inputs = [*dims[:split], *(_shifted(x, -1) for x in dims[split:])]
    return _fixed_point(eqn.params["jaxpr"], inputs, n_consts, n_carry)


def in_while_carry(eqn: JaxprEqn, dims: Sequence[BatchDims]) -> list[BatchDims]:
    inputs = list(dims[eqn.params["cond_nconsts"] :])
    n_consts = eqn.params["body_nconsts"]
    return _fixed_point(eqn.params["body_jaxpr"], inputs, n_consts, len(eqn.outvars))[1]


def _fixed_point(
    body: ClosedJaxpr, inputs: list[BatchDims], n_consts: int, n_carry: int
) -> tuple[list[BatchDims], list[BatchDims]]:
    """A carry that starts as zeros gets its batch dimension from the loop's body."""
    carries = slice(n_consts, n_consts + n_carry)
    while True:
        outputs = through_jaxpr(body, inputs)
        carry = [merge(pair) for pair in zip(inputs[carries], outputs[:n_carry], strict=True)]
        if carry == inputs[carries]:
            return inputs, carry + outputs[n_carry:]
        inputs[carries] = carry


def _moved(eqn: JaxprEqn, operand: int, output: int, dims: BatchDims) -> BatchDims:
    targets = dimension_map(eqn, operand, output)
    return {split: target for split, dim in dims.items() if (target := targets[dim]) is not None}


def _shifted(dims: BatchDims, by: int) -> BatchDims:
    return {split: dim + by for split, dim in dims.items() if dim + by >= 0}
