"""Finds the random keys of a traced call, so that each micro-batch can have its own."""

from collections.abc import Container
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn

from zero_jax._jaxprs import callee, interpret
from zero_jax._tracing import Program
from zero_jax._trees import is_typed_key, is_variable


def find_keys(program: Program, divided: Container[int]) -> tuple[list[int], list[int]]:
    """Finds the constants and the inputs that the program uses as random keys."""
    n_consts, leaves = len(program.consts), program.call.leaves
    found = _wrapped_as_keys(program.jaxpr)
    found |= {i for i, x in enumerate(program.jaxpr.in_avals) if is_typed_key(x)}
    # Keys in the batch's rows differ already, and nnx's random streams advance by themselves.
    inputs = [i - n_consts for i in sorted(found) if i >= n_consts]
    inputs = [i for i in inputs if i not in divided and not is_variable(leaves[i].box)]
    return [i for i in found if i < n_consts], inputs


def _wrapped_as_keys(jaxpr: ClosedJaxpr) -> set[int]:
    """The inputs that are old-style keys, which only their use tells from other uint32 arrays."""
    found: set[int] = set()

    def step(eqn: JaxprEqn, sources: list[int | None]) -> list[int | None]:
        name, body = eqn.primitive.name, callee(eqn)
        if all(source is None for source in sources):
            return [None] * len(eqn.outvars)
        if body is not None:
            return interpret(body, sources, step, lambda _: None)
        if name == "scan":
            interpret(eqn.params["jaxpr"], sources, step, lambda _: None)
        for branch in eqn.params["branches"] if name == "cond" else ():
            interpret(branch, sources[1:], step, lambda _: None)
        if name == "random_wrap" and sources[0] is not None:
            found.add(sources[0])
        picks = name in ("slice", "dynamic_slice", "squeeze", "unstack")
        return [sources[0] if picks else None] * len(eqn.outvars)

    avals: list[Any] = jaxpr.in_avals
    candidates = [x.dtype == jnp.uint32 and x.shape[-1:] == (2,) for x in avals]
    interpret(
        jaxpr, [i if fits else None for i, fits in enumerate(candidates)], step, lambda _: None
    )
    return found


def fold_in(keys: jax.Array, index: jax.Array) -> jax.Array:
    fold = jax.random.fold_in
    for _ in range(keys.ndim if is_typed_key(keys) else keys.ndim - 1):
        fold = jax.vmap(fold, (0, None))
    return fold(keys, index)
