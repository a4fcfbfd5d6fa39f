"""Runs the bodies of several transfers side by side, with one collective where each had its own."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from zero_jax._core.backend import Backend
from zero_jax._jaxpr.interpret import aval_of, shape_of
from zero_jax._jaxpr.primitives import Operation, named, operation_of
from zero_jax._jaxpr.rewrite import Region, Writer, flattened, variables
from zero_jax._sharding.zeropp import is_matrix

_MOVES, _SUMS = named("all_gather all_to_all"), named("reduce_scatter psum")
_LANES, _FEWEST_LANES = 128, 16
_SMALL = 1 / 64  # Of the largest matrix in a buffer.


def coalesced(
    bodies: Sequence[Jaxpr], backend: Backend, *operands: jax.Array
) -> tuple[jax.Array, ...]:
    """Runs each body up to its next collectives, runs those of one kind as one, and so on."""
    writer, results = Writer(), []
    inputs: list[Var] = []
    for body in bodies:
        own = {var: Var(var.aval) for var in body.invars}
        results += writer.copy(flattened(body, _is_collective), own)
        inputs += own.values()
    env, waiting = dict(zip(inputs, operands, strict=True)), writer.eqns
    while waiting:
        ready, blocked = [], []
        for eqn in waiting:
            if not all(var in env for var in variables(eqn.invars)):
                blocked.append(eqn)
            elif _is_collective(eqn):
                ready.append(eqn)
            else:
                Region([eqn], []).evaluate(env)
        for (op, over, dtype), eqns in _groups(ready, backend).items():
            # On the CPU, XLA would transpose an array that is not split along its first dimension.
            is_alone = len(eqns) == 1 and (op is lax.psum_p or not backend.repacks_cheaply)
            # A buffer costs two copies, and a kernel for each offset in it.
            if is_alone or (backend.combines_collectives and op is not lax.all_to_all_p):
                Region(eqns, []).evaluate(env)
                continue
            arrays = Region([], [eqn.invars[0] for eqn in eqns]).evaluate(env)
            outputs = (eqn.outvars[0] for eqn in eqns)
            env.update(zip(outputs, _shared(op, over, dtype, eqns, arrays), strict=True))
        waiting = blocked
    return tuple(Region([], results).evaluate(env))


def _is_collective(eqn: JaxprEqn) -> bool:
    """Whether it is one that can share a buffer. An empty array has nothing to put there."""
    is_one = operation_of(eqn) in _MOVES | _SUMS and len(eqn.invars) == 1
    return is_one and aval_of(eqn.invars[0]).size > 0


def _groups(
    eqns: list[JaxprEqn], backend: Backend
) -> dict[tuple[Operation, Any, Any], list[JaxprEqn]]:
    """Sorts collectives by their kind, their axes and the dtype that they travel in.

    Where repacking is cheap, scales and vectors go as bytes with quantized codes.
    """
    keys, groups = set(map(_key, eqns)), collections.defaultdict(list)
    for eqn in eqns:
        op, over, dtype = _key(eqn)
        codes = op, over, jnp.dtype(jnp.int8)
        can_join = backend.repacks_cheaply and op in _MOVES and dtype in (jnp.float32, jnp.uint16)
        groups[codes if can_join and codes in keys else (op, over, dtype)].append(eqn)
    return groups


def _key(eqn: JaxprEqn) -> tuple[Operation, Any, Any]:
    op = operation_of(eqn)
    return op, eqn.params["axes" if op is lax.psum_p else "axis_name"], aval_of(eqn.invars[0]).dtype


def _shared(
    op: Operation, over: Any, dtype: Any, eqns: list[JaxprEqn], arrays: list[jax.Array]
) -> Iterator[jax.Array]:
    """One collective on a buffer that has all the arrays, with a row for each device if need be."""
    pieces = []
    for eqn, x in zip(eqns, arrays, strict=True):
        dim = eqn.params.get("scatter_dimension", eqn.params.get("split_axis"))
        piece = x.ravel() if dim is None else _to_rows(x, dim, lax.axis_size(over))
        pieces.append(piece.view(dtype))
    # Code that writes or reads a flat array with other arrays' shapes does not vectorize.
    lanes = math.gcd(_LANES, *(piece.shape[-1] for piece in pieces))
    lanes = lanes if lanes >= _FEWEST_LANES else 1
    pieces = [piece.reshape(*piece.shape[:-1], -1, lanes) for piece in pieces]
    buffer = jnp.concatenate(pieces, axis=-2)
    if op is lax.all_gather_p:
        buffer = lax.all_gather(buffer, over)
    elif op is lax.all_to_all_p:
        buffer = lax.all_to_all(buffer, over, 0, 0)
    else:
        buffer = (lax.psum if op is lax.psum_p else lax.psum_scatter)(buffer, over)
    pieces = [*lax.split(buffer, [piece.shape[-2] for piece in pieces], buffer.ndim - 2)]
    shapes = [shape_of(eqn.outvars[0]) for eqn in eqns]
    if op is lax.all_gather_p:
        pieces = _with_small_ones_copied(pieces, shapes)
    for eqn, x, piece, shape in zip(eqns, arrays, pieces, shapes, strict=True):
        dim = eqn.params.get("all_gather_dimension", eqn.params.get("concat_axis"))
        piece = lax.collapse(piece, -2).view(x.dtype)
        yield piece.reshape(shape) if dim is None else _from_rows(piece, dim, shape)


def _with_small_ones_copied(
    pieces: list[jax.Array], shapes: list[tuple[int, ...]]
) -> list[jax.Array]:
    """Copies out what the backward pass may read, which would otherwise keep the whole buffer.

    It keeps vectors, and XLA also repeats cheap uses there, such as the addition of a bias.
    """
    largest = max(map(math.prod, filter(is_matrix, shapes)), default=0)
    if not largest:
        return pieces
    large = (is_matrix(shape) and math.prod(shape) > _SMALL * largest for shape in shapes)
    pairs = zip(pieces, large, strict=True)
    return [piece if is_large else lax.optimization_barrier(piece) for piece, is_large in pairs]


def _to_rows(x: jax.Array, dim: int, devices: int) -> jax.Array:
    return x.reshape(math.prod(x.shape[:dim]), devices, -1).swapaxes(0, 1).reshape(devices, -1)


def _from_rows(rows: jax.Array, dim: int, shape: tuple[int, ...]) -> jax.Array:
    return rows.reshape(len(rows), math.prod(shape[:dim]), -1).swapaxes(0, 1).reshape(shape)
