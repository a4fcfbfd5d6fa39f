"""A `jit` for functions that may read Python values, such as a learning rate, that change.

JAX caches a trace by its function, which would freeze those values where plain optax follows them.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from zero_jax._core.trees import PyTree, flatten_arrays, has_tracers, is_array, is_typed_key
from zero_jax._jaxpr import compat
from zero_jax._jaxpr.subjaxprs import constants_in

_PROGRAMS_KEPT = 8


@dataclasses.dataclass(frozen=True)
class ExtraArgs:
    """The structure of `update`'s extra arguments, and the leaves that `jit` cannot trace."""

    treedef: Any
    static: tuple[Any, ...]

    @classmethod
    def split(cls, extra_args: dict[str, Any]) -> tuple["ExtraArgs", list[Any]]:
        leaves, treedef = flatten_arrays(extra_args)
        traced = [x if is_array(x) or isinstance(x, float) else None for x in leaves]
        static = tuple(x if t is None else None for x, t in zip(leaves, traced, strict=True))
        return cls(treedef, static), traced

    def merge(self, traced: list[Any]) -> dict[str, Any]:
        pairs = zip(self.static, traced, strict=True)
        return self.treedef.unflatten(static if x is None else x for static, x in pairs)


@dataclasses.dataclass(frozen=True)
class _Keyed:
    """A function that is equal to any other with the same key."""

    key: Hashable
    fn: Callable[[PyTree], PyTree] = dataclasses.field(compare=False)


class Retracer:
    """Traces at every call. Outside `jit`, calls that trace alike share one compiled program."""

    def __init__(self) -> None:
        self._jit = functools.lru_cache(_PROGRAMS_KEPT)(_jit)

    def __call__(
        self,
        fn: Callable[[PyTree], PyTree],
        operands: PyTree,
        key: Hashable,
        trace: Callable[[], ClosedJaxpr],
    ) -> PyTree:
        """Returns `fn(operands)`, where all that `fn` reads shows in `key` or in `trace()`."""
        if has_tracers(operands) or has_tracers((program := trace()).consts):
            return _jit(_Keyed(None, fn))(operands)
        digests = map(_digest, constants_in(program))
        key = key, jax.tree.structure(operands), str(program), *digests
        return self._jit(_Keyed(key, fn))(operands)


def _jit(keyed: _Keyed) -> Callable[[PyTree], PyTree]:
    def update(operands: PyTree) -> PyTree:
        return keyed.fn(operands)

    return jax.jit(update, inline=compat.INLINE_WHEN_LOWERED)


def _digest(x: Any) -> Hashable:
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        return id(x)  # The cached program keeps it alive.
    data = jax.random.key_data(x) if is_typed_key(x) else x
    return hashlib.sha256(np.asarray(data).tobytes()).digest()
