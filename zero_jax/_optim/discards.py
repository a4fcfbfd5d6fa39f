"""Finds the non-finite gradients that a transformation discards, which are no cause to skip.

A frozen weight's gradient may be NaN at every step, as that of a norm is at zero.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.extend.core import JaxprEqn

from zero_jax._core.trees import PyTree, is_inexact
from zero_jax._jaxpr.analysis import Analysis
from zero_jax._optim.clipping import inexact_leaves


class Discards(NamedTuple):
    """Positions among the floating-point gradients.

    Attributes:
      whole: Those that reach neither the updates nor the state.
      nans: Those whose NaNs do not.
    """

    whole: frozenset[int] = frozenset()
    nans: frozenset[int] = frozenset()

    def applied(self, grads: PyTree) -> list[jax.Array]:
        """The floating-point gradients, with zeros for those values."""

        def apply(i: int, grad: jax.Array) -> jax.Array:
            if i in self.whole:
                return jnp.where(jnp.isfinite(grad), grad, 0)
            return jnp.where(jnp.isnan(grad), 0, grad) if i in self.nans else grad

        return [apply(i, grad) for i, grad in enumerate(inexact_leaves(grads))]


def discards_of(update: Callable[[PyTree], Any], grads: PyTree, state: PyTree) -> Discards:
    """What `update` discards of `grads`. It is traced only if `state` says that it may."""
    if not any(map(_may_discard, jax.tree.leaves(state, _may_discard))):
        return Discards()

    def run(arrays: list[jax.Array]) -> Any:
        remaining = iter(arrays)
        return update(jax.tree.map(lambda g: next(remaining) if is_inexact(g) else g, grads))

    program = jax.make_jaxpr(run)(inexact_leaves(grads))
    inputs = [_Reach(frozenset([i]), frozenset([i])) for i in range(len(program.in_avals))]
    reach, every = _union(_Reaching().run(program, inputs)), frozenset(range(len(inputs)))
    return Discards(every - reach.values, every - reach.nans)


def _may_discard(state: Any) -> bool:
    return isinstance(state, optax.ZeroNansState | optax.MaskedState)


class _Reach(NamedTuple):
    """The gradients that a value is made of, those whose NaNs it shows, and those that it flags."""

    values: frozenset[int] = frozenset()
    nans: frozenset[int] = frozenset()
    flags: frozenset[int] = frozenset()


def _union(facts: list[_Reach]) -> _Reach:
    none: frozenset[int] = frozenset()
    return _Reach(none.union(*(x.values for x in facts)), none.union(*(x.nans for x in facts)))


class _Reaching(Analysis[_Reach]):
    def constant(self) -> _Reach:
        return _Reach()

    def join(self, a: _Reach, b: _Reach) -> _Reach:
        return _union([a, b])

    def transfer(self, eqn: JaxprEqn, facts: list[_Reach]) -> list[_Reach]:
        fact = _union(facts)
        if eqn.primitive is lax.ne_p and eqn.invars[0] is eqn.invars[1]:
            fact = _Reach(fact.values, flags=fact.nans)
        elif eqn.primitive is lax.select_n_p and facts[0].flags:
            test, if_number, if_nan = facts
            fact = _Reach(fact.values, (if_number.nans - test.flags) | if_nan.nans)
        return [fact] * len(eqn.outvars)
