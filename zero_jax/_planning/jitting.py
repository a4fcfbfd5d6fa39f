"""Traces a user's step, whichever `jit` it is under."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from zero_jax._core.trees import flatten, is_array, is_number


def trace(step: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Returns what `jax.jit(step).trace` would, even if functions are among the leaves."""
    if hasattr(step, "trace"):
        return step.trace(*args, **kwargs)
    leaves, treedef = flatten((args, kwargs))
    # A wrapper has its own rule for numbers, which it can follow only if it gets them as they are.
    traced = {
        i: x.value
        for i, x in enumerate(leaves)
        if is_array(x.value) or (is_number(x.value) and not x.is_setting and not _wraps_jit(step))
    }

    def on_arrays(*arrays: Any) -> list[Any]:
        given = dict(zip(traced, arrays, strict=True))
        args, kwargs = treedef.unflatten(given.get(i, x.value) for i, x in enumerate(leaves))
        return list(filter(is_array, jax.tree.leaves(step(*args, **kwargs))))

    result = jax.jit(on_arrays).trace(*traced.values())
    if _wraps_jit(step) and (donated := _donated(result.jaxpr.jaxpr)):
        return jax.jit(on_arrays, donate_argnums=donated).trace(*traced.values())
    return result


def lower(step: Callable[..., Any], traced: Any) -> Any:
    with warnings.catch_warnings():
        if _wraps_jit(step):  # It may donate all its arguments on purpose, the batch too.
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        return traced.lower()


def _wraps_jit(step: Callable[..., Any]) -> bool:
    return hasattr(step, "lower") and not hasattr(step, "trace")


def _donated(jaxpr: Any) -> list[int]:
    """The inputs that an inner `jit` donates. Only the outermost one's donation counts."""
    donated = {
        id(var)
        for eqn in jaxpr.eqns
        for var, flag in zip(eqn.invars, eqn.params.get("donated_invars", ()), strict=False)
        if flag
    }
    return [i for i, var in enumerate(jaxpr.invars) if id(var) in donated]
