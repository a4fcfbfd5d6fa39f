"""Finds the random keys of a traced call, so that each micro-batch can have its own."""

from collections.abc import Container
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, primitives

from zero_jax._core.trees import is_array, is_typed_key
from zero_jax._grad.microbatches.facts import COPIES
from zero_jax._grad.tracing import Traced
from zero_jax._jaxpr.analysis import Sources
from zero_jax._jaxpr.backward import backward_pass
from zero_jax._jaxpr.interpret import aval_of
from zero_jax._jaxpr.primitives import Operation, named, operation_of
from zero_jax._jaxpr.subjaxprs import CUSTOM_DERIVATIVES, construct_of

# What makes an old-style key of another, and from how many of its operands, or None for all.
_KEEPS_BITS: dict[Operation, int | None] = {
    **dict.fromkeys(COPIES | named("add rev select_n stop_gradient xor")),
    lax.dynamic_slice_p: 1,
    lax.gather_p: 1,
    lax.dynamic_update_slice_p: 2,
}
# What reads such bits as a key, and from how many of its operands.
_READS_BITS = {"random_wrap": 1, lax.rng_bit_generator_p: 1, primitives.threefry2x32_p: 2}


def may_be_old_style(x: Any) -> bool:
    """Only its use tells an array made by `jax.random.PRNGKey` from other uint32 arrays."""
    return x.dtype == jnp.uint32 and x.ndim > 0


def find_keys(jaxpr: ClosedJaxpr) -> dict[int, Any]:
    """Finds the inputs that are random keys, typed or not. Returns the dtype of each as a key."""
    uses = _Uses()
    uses.run(
        jaxpr, [frozenset({i} if may_be_old_style(x) else ()) for i, x in enumerate(jaxpr.in_avals)]
    )
    typed = {i: x.dtype for i, x in enumerate(jaxpr.in_avals) if is_typed_key(x)}
    whole = {i: key for i, key in uses.dtypes.items() if jaxpr.in_avals[i].size % _words(key) == 0}
    return whole | typed


def keys_to_fold(traced: Traced, divided: Container[int]) -> dict[int, Any]:
    """The keys among a jaxpr's inputs that would otherwise be the same in every micro-batch."""
    n_consts, program = len(traced.consts), traced.program

    def differs_already(i: int) -> bool:
        changed, leaves = program.replaces.values(), traced.call.leaves
        # The count of an nnx stream comes just before its key.
        advances = isinstance(leaves[i].box, nnx.RngKey) and i - 1 in changed
        return advances or i in divided or i in changed

    keys = find_keys(program.jaxpr)
    return {i: key for i, key in keys.items() if i < n_consts or not differs_already(i - n_consts)}


def fold_in(keys: jax.Array, dtype: Any, index: jax.Array) -> jax.Array:
    if not is_typed_key(keys):
        typed = jax.random.wrap_key_data(keys.reshape(-1, _words(dtype)), dtype=dtype)
        return jax.random.key_data(fold_in(typed, dtype, index)).reshape(keys.shape)
    fold = jax.random.fold_in
    for _ in range(keys.ndim):
        fold = jax.vmap(fold, (0, None))
    return fold(keys, index)


def _words(dtype: Any) -> int:
    return dtype.itemsize // 4


class _Uses(Sources):
    """Follows uint32 inputs to where they are read as keys, also by a custom derivative's rule."""

    def __init__(self) -> None:
        self.dtypes: dict[int, Any] = {}
        self._in_rule = False

    def step(self, eqn: JaxprEqn, facts: list[frozenset[Any]]) -> list[frozenset[Any]]:
        if any(facts) and construct_of(eqn) in CUSTOM_DERIVATIVES and not self._in_rule:
            self._in_rule = True  # A rule may call its own function.
            if (derivative := backward_pass(eqn)) is not None:
                self.run(derivative, facts + [self.constant()] * len(eqn.outvars))
            self._in_rule = False
        return super().step(eqn, facts)

    def transfer(self, eqn: JaxprEqn, facts: list[frozenset[Any]]) -> list[frozenset[Any]]:
        op = operation_of(eqn)
        for i in frozenset().union(*facts[: _READS_BITS.get(op, 0)]):
            result = aval_of(eqn.outvars[0])
            self.dtypes[i] = (
                result.dtype if is_typed_key(result) else jax.random.key_dtype("threefry2x32")
            )
        if op is lax.optimization_barrier_p:
            return facts
        return super().transfer(eqn, facts[: _KEEPS_BITS.get(op, 0)])


def with_inner_keys_as_constants(traced: Traced) -> Traced:
    """Lifts what may be keys out of the constants of inner calls, such as a `jit`'s closure."""
    return traced.with_constants_lifted(
        lambda x: is_array(x) and (is_typed_key(x) or may_be_old_style(x))
    )
