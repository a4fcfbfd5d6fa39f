"""Computes long expressions of weights on the shards, each operation once.

Every use of a lazy value repeats its expression, in both passes. In a long one, such as a series in
a function of the weights, that would be the same operations again for each term.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from zero_jax._jaxpr.interpret import Op
from zero_jax._passes.gather import lazy
from zero_jax._passes.gather.lazy import Lazy, LazyTreeDef, is_lazy
from zero_jax._passes.gather.reader import Reader
from zero_jax._passes.gather.vjp import GatherMode


@dataclasses.dataclass(frozen=True, eq=False)
class Computed:
    """A value of a long expression, which becomes a weight once another operation needs it.

    Attributes:
      array: The value, in Auto mode.
      aval: Its type in the program.
      views: The weights that it is made of.
    """

    array: jax.Array
    aval: Any
    views: tuple[Lazy, ...]


class Ahead:
    """What one region has computed so far. Its arrays belong to that region's trace."""

    def __init__(self, reader: Reader):
        self._reader = reader
        self._arrays: dict[Lazy, jax.Array] = {}
        self._weights: dict[Computed, Any] = {}

    def compute(self, eqn: JaxprEqn, operands: Sequence[Any]) -> list[Computed]:
        inherited = (view for x in operands if isinstance(x, Computed) for view in x.views)
        views = tuple(dict.fromkeys([*inherited, *lazy.views(operands)]))
        arrays = self._call(Op.of(eqn), operands)
        return [Computed(x, var.aval, views) for x, var in zip(arrays, eqn.outvars, strict=True)]

    def as_operand(self, x: Any) -> Any:
        """Makes a lazy weight of a computed value. Anything else is returned as it is."""
        if not isinstance(x, Computed):
            return x
        if x not in self._weights:
            reader = self._reader
            array = reader.place(x.array, x.aval.sharding.spec) if reader.typed else x.array
            self._weights[x] = reader.computed_weight(array, x.views) if can_shard(array) else array
        return self._weights[x]

    def _array(self, x: Any) -> Any:
        if not is_lazy(x):
            return x.array if isinstance(x, Computed) else self._reader.untyped(x)
        if x not in self._arrays:
            if x.op.storage is None:
                self._arrays[x] = self._call(x.op.call, x.operands)[x.op.output]
            else:
                treedef, arrays = LazyTreeDef.of([x])
                view = treedef.build(self._reader.untyped(arrays))
                with self._auto_mode():
                    (self._arrays[x],) = self._reader.evaluate(view, GatherMode.SHARDED)
        return self._arrays[x]

    def _call(self, op: Op, operands: Sequence[Any]) -> list[jax.Array]:
        arrays = list(map(self._array, operands))
        with self._auto_mode():
            return op(*arrays)

    def _auto_mode(self) -> contextlib.AbstractContextManager[Any]:
        return self._reader.axes.auto_mode() if self._reader.typed else contextlib.nullcontext()


def can_shard(x: Any) -> bool:
    aval = jax.typeof(x)
    is_array = isinstance(aval, jax.core.ShapedArray)
    return is_array and aval.ndim > 0 and not jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
