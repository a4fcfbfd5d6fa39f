"""The primitives `zero_gather` and `zero_reduce`, whose params say what they move and how.

Each holds the `shard_map` that does its work as `jaxpr`. Its `transfers` has one entry for a weight
or a gradient, and several for a bucket of them.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from zero_jax._jaxpr.composite import Composite
from zero_jax._jaxpr.interpret import interpret
from zero_jax._jaxpr.rewrite import isolated
from zero_jax._sharding.layout import Layout
from zero_jax._sharding.zeropp import EXACT, CommConfig

gather_p, reduce_p = Composite("zero_gather"), Composite("zero_reduce")


class Kind(enum.Enum):
    GATHER = enum.auto()  # The last hop of a gather, or its only one.
    GATHER_SLOW = enum.auto()  # The hop over the slow axes, which leaves secondary shards.
    REPLICATED = enum.auto()  # In place of a gather, for a weight that is not sharded.
    REDUCE = enum.auto()
    IMPLICIT_REDUCE = enum.auto()  # A sharding constraint, from which the partitioner derives it.


class Transfer(NamedTuple):
    """The move of one weight or gradient. Equal ones do the same to operands of equal types.

    Attributes:
      kind: Which collective it is.
      layout: How the array is sharded.
      comm: The formats in which it travels.
      per_device: Whether a gather returns a copy for each device, and not a replicated array.
      dtype: The dtype of a reduction, or that of the weight behind secondary shards.
    """

    kind: Kind
    layout: Layout
    comm: CommConfig = EXACT
    per_device: bool = False
    dtype: np.dtype | None = None

    def __repr__(self) -> str:
        return f"{self.kind.name}({self.layout.shape}, {self.layout.spec})"


def bind_transfers(transfers: Sequence[Transfer], fn: Callable[..., Any], *args: Any) -> Any:
    """Returns `fn(*args)`, which traces to one equation, as a gather or a reduction."""
    reduces = transfers[0].kind in (Kind.REDUCE, Kind.IMPLICIT_REDUCE)
    primitive = reduce_p if reduces else gather_p
    program, results = jax.make_jaxpr(fn, return_shape=True)(*args)
    assert len(program.eqns) <= 1, program

    def step(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        with jax.named_scope(primitive.name):  # For profiles.
            return primitive.bind(*operands, transfers=tuple(transfers), jaxpr=isolated(eqn))

    outputs = interpret(program, jax.tree.leaves(args), step)
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


def kind_of(eqn: JaxprEqn) -> Kind | None:
    return eqn.params["transfers"][0].kind if eqn.primitive in (gather_p, reduce_p) else None


def is_gather(eqn: JaxprEqn) -> bool:
    return kind_of(eqn) in (Kind.GATHER, Kind.GATHER_SLOW)


def is_collective(eqn: JaxprEqn) -> bool:
    """Whether an equation is a transfer that has collectives of its own."""
    return is_gather(eqn) or kind_of(eqn) is Kind.REDUCE
