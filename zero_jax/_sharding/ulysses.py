"""Ulysses sequence parallelism (Jacobs et al., arXiv:2309.14509)."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec

from zero_jax._core.mesh import Axes, Names
from zero_jax._core.trees import ArraysOf, is_key
from zero_jax._jaxpr.interpret import evaluate
from zero_jax._jaxpr.subjaxprs import containing

_POSITIONS, _HEADS = 1, 2


def ulysses(axes: Axes, attention: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    if not axes.sequence:
        raise ValueError(
            "ulysses needs a mesh axis that splits the sequence. Name one, as in "
            'Zero(stage, mesh, shard_axes=("data", "seq"), sequence_axes="seq").'
        )

    @functools.wraps(attention)
    def parallel(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> jax.Array:
        devices = axes.size(axes.sequence)
        _check_heads(query, key, value, devices)
        if query.shape[_POSITIONS] % devices or key.shape[_POSITIONS] % devices:
            return attention(query, key, value, *args, **kwargs)  # As in a model's `init`.
        rows = axes.splits[0] if len(query) % axes.size(axes.splits[0]) == 0 else ()
        by_position = axes.spec([rows, axes.sequence])
        by_head = axes.spec([rows, (), axes.sequence])
        extras = ArraysOf(
            (args, kwargs), lambda x: getattr(x, "ndim", 0) > 0 or isinstance(x, jax.Array)
        )
        specs = [
            _extra_spec(leaf.value, query.shape, key.shape, rows, axes) for leaf in extras.leaves
        ]

        def attend(qkv: list[jax.Array], arrays: list[jax.Array]) -> jax.Array:
            args, kwargs = extras.rebuild(arrays)
            return attention(*qkv, *args, **kwargs)

        def local(qkv: list[jax.Array], arrays: list[jax.Array]) -> jax.Array:
            qkv = [lax.all_to_all(x, axes.sequence, _HEADS, _POSITIONS, tiled=True) for x in qkv]
            return lax.all_to_all(
                attend(qkv, arrays), axes.sequence, _POSITIONS, _HEADS, tiled=True
            )

        typed = (
            jax.sharding.get_abstract_mesh().explicit_axes
            or jax.typeof(query).sharding.mesh.explicit_axes
        )
        qkv, arrays = axes.enter(([query, key, value], [leaf.value for leaf in extras.leaves]))
        with axes.auto_mode():
            # Each device needs whole key and value heads, so those that are shared get repeated.
            qkv = [
                jnp.repeat(x, devices // math.gcd(devices, x.shape[_HEADS]), _HEADS) for x in qkv
            ]
            divided = axes.per_data_device(local, (by_position, specs), by_position)
            program = None if None in specs else jax.make_jaxpr(divided)(qkv, arrays)
            # A key that is bound into the function would give every device the same draws.
            if program is None or containing(_takes_a_key)(program.jaxpr):
                # Seeing whole arrays, the function draws the dropout that one device would.
                qkv = [axes.constrain(axes.constrain(x, by_position), by_head) for x in qkv]
                result = axes.constrain(axes.constrain(attend(qkv, arrays), by_head), by_position)
            else:
                result = evaluate(program, [*qkv, *arrays])[0]
        return axes.retype(result, by_position) if typed else result

    return parallel


def _takes_a_key(eqn: JaxprEqn) -> bool:
    dtypes = (getattr(x.aval, "dtype", bool) for x in eqn.invars)
    return any(jnp.issubdtype(dtype, jax.dtypes.prng_key) for dtype in dtypes)


def _check_heads(query: Any, key: Any, value: Any, devices: int) -> None:
    shapes = [tuple(x.shape) for x in (query, key, value)]
    if any(len(shape) != 4 for shape in shapes):
        raise ValueError(
            f"ulysses needs a query, key and value of shape [batch, length, heads, size], got "
            f"{shapes}."
        )
    heads, shared = query.shape[_HEADS], key.shape[_HEADS]
    if heads % devices:
        raise ValueError(
            f"ulysses cannot divide {heads} attention heads among the {devices} devices of the "
            f"sequence axes. Use a multiple of {devices} heads, or axes whose size divides "
            f"{heads}."
        )
    if heads % shared or value.shape[_HEADS] != shared:
        raise ValueError(
            f"ulysses needs as many key as value heads, and query heads that are a multiple of "
            f"them, got {heads}, {shared} and {value.shape[_HEADS]} for query, key and value."
        )


def _extra_spec(
    x: Any, query: tuple[int, ...], key: tuple[int, ...], rows: Names, axes: Axes
) -> PartitionSpec | None:
    """How to divide a mask, a bias or the like. None if its shape does not say, or it is a key."""
    batch, length, heads, _ = query
    if is_key(x) or x.ndim == 3 or x.ndim > 4:
        return None
    if x.ndim == 4 and x.shape[0] in (1, batch) and x.shape[1] in (1, heads):
        return axes.spec([rows * (x.shape[0] > 1), axes.sequence * (x.shape[1] > 1)])
    if x.ndim == 0 or (x.shape == (length, key[_POSITIONS]) and length != batch):
        return jax.P()
    if x.ndim < 3 and x.shape[0] == batch and batch not in (length, key[_POSITIONS], heads):
        return axes.spec([rows])
    return None
