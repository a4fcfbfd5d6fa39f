"""What is known about each value of a program: how it is sharded, and what it is made of."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from zero_jax._core.mesh import Names, as_names
from zero_jax._core.quantized import dequantize_p
from zero_jax._jaxpr.analysis import Analysis
from zero_jax._jaxpr.dimensions import sharding_map
from zero_jax._jaxpr.interpret import aval_of, has_derivative, shape_of
from zero_jax._jaxpr.subjaxprs import Construct, construct_of


class Facts(NamedTuple):
    """What is known about a value. The defaults are those of a constant.

    Attributes:
      sharded: For each mesh axis that divides it, the dimension. A guess, used only for sizes.
      positions: The dimensions that run over a sequence that the mesh divides.
      weights: The weights that it is made of, by position, if it is made of nothing else.
      is_data: Whether it depends on anything but weights and constants.
      varies: Whether it has a derivative with respect to what is trained.
    """

    sharded: tuple[tuple[str, int], ...] = ()
    positions: frozenset[int] = frozenset()
    weights: frozenset[int] = frozenset()
    is_data: bool = False
    varies: bool = False

    def axes_of(self, dim: int) -> Names:
        return tuple(name for name, at in self.sharded if at == dim)

    def moved(self, targets: Sequence[int | None]) -> "Facts":
        return self._replace(
            sharded=tuple((name, to) for name, d in self.sharded if (to := targets[d]) is not None),
            positions=frozenset(to for d in self.positions if (to := targets[d]) is not None),
        )


def sharded_as(spec: Iterable[Any]) -> tuple[tuple[str, int], ...]:
    named = ((dim, x) for dim, x in enumerate(spec) if x is not jax.P.UNCONSTRAINED)
    return tuple((name, dim) for dim, entry in named for name in as_names(entry))


def elements(atom: Any) -> int:
    return math.prod(shape_of(atom))


def itemsize(aval: Any) -> int:
    """An extended dtype, such as that of Flax's fp8 statistics, may not say."""
    return getattr(aval.dtype, "itemsize", 4) if hasattr(aval, "dtype") else 0


def has_symbolic_shapes(jaxpr: ClosedJaxpr) -> bool:
    """As when it is exported for any batch size. Nothing is then known about its memory."""
    sizes = (n for var in jaxpr.jaxpr.invars for n in shape_of(var))
    return any(map(jax.export.is_symbolic_dim, sizes))


def is_floating(var: Var) -> bool:
    return jnp.issubdtype(getattr(var.aval, "dtype", bool), jnp.inexact)


class Inference(Analysis[Facts]):
    def constant(self) -> Facts:
        return Facts()

    def join(self, a: Facts, b: Facts) -> Facts:
        is_data, taken = a.is_data or b.is_data, dict(a.sharded)
        return Facts(
            a.sharded + tuple(x for x in b.sharded if x[0] not in taken),
            a.positions | b.positions,
            frozenset() if is_data else a.weights | b.weights,
            is_data,
            a.varies or b.varies,
        )

    def transfer(self, eqn: JaxprEqn, facts: list[Facts]) -> list[Facts]:
        return [self._result(eqn, i, facts) for i in range(len(eqn.outvars))]

    def enters(self, eqn: JaxprEqn, facts: list[Facts]) -> bool:
        return construct_of(eqn) is not Construct.SHARD_MAP

    def sliced(self, scan: JaxprEqn, fact: Facts) -> Facts:
        return fact.moved([None, *range(_MAX_RANK)])

    def stacked(self, scan: JaxprEqn, fact: Facts) -> Facts:
        return fact.moved(range(1, _MAX_RANK))

    def _result(self, eqn: JaxprEqn, output: int, facts: list[Facts]) -> Facts:
        moved = (
            x.moved(sharding_map(eqn, i, output)) if x.sharded or x.positions else x
            for i, x in enumerate(facts)
        )
        result = functools.reduce(self.join, moved, Facts())
        typed = getattr(aval_of(eqn.outvars[output]), "sharding", None)
        if typed is not None and any(typed.spec):
            result = result._replace(sharded=sharded_as(typed.spec))
        elif construct_of(eqn) is Construct.SHARD_MAP:
            result = result._replace(sharded=sharded_as(eqn.params["out_specs"][output]))
        elif eqn.primitive is lax.sharding_constraint_p and not result.weights:
            result = result._replace(
                sharded=sharded_as(getattr(eqn.params["sharding"], "spec", ()))
            )
        # A weight that is repeated over the batch is an activation.
        size = sum(elements(x) for x, known in zip(eqn.invars, facts, strict=True) if known.weights)
        is_product = eqn.primitive is lax.dot_general_p and all(x.weights for x in facts)
        if (
            result.weights
            and elements(eqn.outvars[output]) > size
            and not is_product
            and eqn.primitive is not dequantize_p
        ):
            result = result._replace(weights=frozenset(), is_data=True)
        return result._replace(varies=result.varies and has_derivative(eqn, output))


_MAX_RANK = 64
