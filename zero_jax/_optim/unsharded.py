"""What `zero.optimizer` computes, on arrays at their true shapes and with no layouts."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import ClosedJaxpr

from zero_jax._core.mesh import Axes
from zero_jax._core.stored import array_of, decode_all, is_stored
from zero_jax._core.trees import PyTree
from zero_jax._jaxpr.rewrite import flattened, variables
from zero_jax._optim.clipping import GlobalSum, plain_sum
from zero_jax._optim.loss_scaling import LossScale
from zero_jax._optim.master_weights import with_masters
from zero_jax._optim.padded_masks import accepting_padded_masks
from zero_jax._optim.retracing import ExtraArgs
from zero_jax._optim.skip_nonfinite import guard, plain_norm
from zero_jax._optim.state import (
    MasterWeightsState,
    SkipNonfiniteState,
    ZeroState,
    record_sizes,
    with_static,
    with_static_sizes,
)

# These all keep a `ScaleByAdamState`, and mean other things by it.
_ALIKE = frozenset(f"scale_by_{name}" for name in ("adam", "adamax", "adopt", "radam", "yogi"))


class Operands(NamedTuple):
    """The arguments of `update`. Of its extra ones, `traced` has those that are arrays."""

    grads: PyTree
    state: ZeroState
    params: PyTree
    traced: list[Any]


@dataclasses.dataclass(frozen=True)
class Unsharded:
    """`skip_nonfinite(master_weights(tx))` on a `ZeroState`.

    Where a method takes `stored`, that is the params as the user holds them, with any padding.
    """

    tx: optax.GradientTransformation
    loss_scale: LossScale
    axes: Axes

    def init(self, params: PyTree, stored: PyTree) -> ZeroState:
        state = self._transform(stored, plain_sum, plain_norm).init(params)
        return jax.tree.map(_strong, _flat(state))

    def update_fn(
        self, stored: PyTree, count: GlobalSum = plain_sum, norm_of: Any = plain_norm
    ) -> Callable[[PyTree, ZeroState, PyTree, dict[str, Any]], tuple[PyTree, ZeroState]]:
        """The update, with `count` summing the resynced masters and `norm_of` the gradients."""
        tx = self._transform(stored, count, norm_of)

        def update(grads: PyTree, state: ZeroState, params: PyTree, extra_args: Any) -> Any:
            updates, new = tx.update(grads, _nested(state), params, **decode_all(extra_args))
            return updates, _flat(new)

        return update

    def abstract_state(self, stored: PyTree) -> ZeroState:
        with self.axes.auto_mode():
            init = jax.make_jaxpr(lambda x: self.init(x, stored), return_shape=True)
            program, state = init(true_types(stored, weak=False))
        return with_static(state, rules=_rules_in(program, state))

    def trace(self, extras: ExtraArgs, operands: Operands) -> tuple[ClosedJaxpr, ZeroState]:
        """Returns the program of an update, and the types of the new state."""

        def update(grads: PyTree, state: ZeroState, params: PyTree, traced: list[Any]) -> Any:
            return self.update_fn(operands.params)(grads, state, params, extras.merge(traced))

        with self.axes.auto_mode():
            program, (_, new) = jax.make_jaxpr(update, return_shape=True)(*true_types(operands))
        return program, new

    def _transform(
        self, stored: PyTree, count: GlobalSum, norm_of: Any
    ) -> optax.GradientTransformationExtraArgs:
        tx = accepting_padded_masks(self.tx, stored)
        return guard(with_masters(tx, count), self.loss_scale, norm_of)


def true_types(tree: PyTree, weak: bool = True) -> PyTree:
    """The true shapes and dtypes of a tree's arrays, with no layouts."""

    def type_of(x: Any) -> jax.ShapeDtypeStruct:
        aval = jax.typeof(array_of(x))
        shape = x.shape if is_stored(x) else aval.shape
        return jax.ShapeDtypeStruct(shape, aval.dtype, weak_type=weak and aval.weak_type)

    return jax.tree.map(type_of, tree, is_leaf=is_stored)


def _rules_in(init: ClosedJaxpr, state: ZeroState) -> tuple[str, ...] | None:
    """Which look-alike made each of Adam's states, told by where its arrays were made, or ""."""
    region = flattened(init.jaxpr, lambda _: True)
    makers = {var: eqn for eqn in region.eqns for var in eqn.outvars}
    results = jax.tree.unflatten(jax.tree.structure(state), region.results)

    def rule_of(moments: optax.ScaleByAdamState) -> str:
        for var in variables(jax.tree.leaves(moments.nu)):
            traceback: Any = makers[var].source_info.traceback if var in makers else None
            for code in traceback.raw_frames()[0] if traceback else ():
                if (name := code.co_qualname.partition(".")[0]) in _ALIKE:
                    return name
        return ""

    rules = tuple(map(rule_of, filter(_is_adams, jax.tree.leaves(results.inner, _is_adams))))
    return rules if any(rules) else None


def _is_adams(state: Any) -> bool:
    return isinstance(state, optax.ScaleByAdamState)


def _strong(x: Any) -> jax.Array:
    """A weak type would turn strong in the first step, and compile the second anew.

    A Python integer stays weak, since it may yet become a float, which `scan` then allows.
    """
    array = jnp.asarray(x)
    is_weak = jax.typeof(array).weak_type and type(x) is not int
    return array.astype(array.dtype) if is_weak else array


def _flat(state: SkipNonfiniteState) -> ZeroState:
    sizes = record_sizes(state.inner.inner, state.inner.master)
    fields = state._asdict() | state.inner._asdict()
    return with_static_sizes(ZeroState(**fields, sizes=jnp.asarray(sizes)), sizes)


def _nested(state: ZeroState) -> SkipNonfiniteState:
    masters = MasterWeightsState(state.inner, state.master, state.resynced, state.resync_streak)
    return SkipNonfiniteState(masters, state.grad_norm, state.skipped, state.loss_scale)
