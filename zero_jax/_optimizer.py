"""`zero.optimizer`: master weights and skipping, with every array in its ZeRO layout."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from zero_jax import _collectives, _loss_scale
from zero_jax._checks import check_transform, check_update_arguments
from zero_jax._layout import Layout, Partitioner
from zero_jax._master_weights import needs_master, with_masters
from zero_jax._norm import widen
from zero_jax._padding import Padded, is_padded, pad_to, trim_to, unpad
from zero_jax._skip_nonfinite import guard
from zero_jax._state import MasterWeightsState, SkipNonfiniteState, ZeroState, record_sizes
from zero_jax._trees import (
    Leaf,
    Path,
    PyTree,
    flatten,
    is_array,
    is_inexact,
    path_name,
    strip_variables,
)


@dataclasses.dataclass(frozen=True)
class _Weights:
    """What is static about a tree of params: paths, and layouts for their state and for them."""

    paths: tuple[Path, ...]
    state: tuple[Layout, ...]
    stored: tuple[Layout, ...]


class ShardedOptimizer:
    """The `init` and `update` of `zero.optimizer`."""

    def __init__(self, partitioner: Partitioner, tx: optax.GradientTransformation, loss_scale: Any):
        self._partitioner, self._axes = partitioner, partitioner.axes
        self._tx, self._loss_scale = check_transform(tx), _loss_scale.resolve(loss_scale)
        # `init` can see tensor-parallel specs that `update` cannot: `nnx.Optimizer` drops the
        # metadata, and under `jit` an array hides its Auto axes.
        self._seen: dict[tuple[Path, tuple[int, ...]], tuple[Layout, Layout]] = {}
        self._jit_update = jax.jit(self._update, static_argnums=(0, 1))

    def init(self, params: PyTree) -> ZeroState:
        params = jax.tree.map(jnp.asarray, params) if _has_numbers(params) else params
        leaves = flatten(params)[0]
        self._seen.update({(x.path, x.shape): self._layouts(x) for x in leaves})
        weights = self._weights(leaves)
        layouts = self._state_layouts(weights, self._abstract_state(params))

        def create(params: PyTree) -> list[jax.Array]:
            params = self._axes.enter(params)
            with self._axes.auto_mode():
                state = self._init(self._shards(params, weights))
            return self._store(jax.tree.leaves(state), layouts)

        shardings = [self._axes.sharding(layout.spec) for layout in layouts]
        arrays = jax.jit(create, out_shardings=shardings)(params)
        # Bare arrays, or nnx would shard the state by the metadata of the params' Variables.
        return jax.tree.structure(strip_variables(self._abstract_state(params))).unflatten(arrays)

    def update(
        self, grads: PyTree, state: ZeroState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, ZeroState]:
        check_update_arguments(grads, params)
        if not isinstance(state, ZeroState):
            raise TypeError(
                f"Expected the state that this optimizer's `init` returned, got a "
                f"{type(state).__name__}. Call `tx.update(grads, opt_state, params)`."
            )
        extras, extras_def = jax.tree.flatten(extra_args)
        dynamic = [x if is_array(x) or isinstance(x, float) else None for x in extras]
        static = tuple(x if d is None else None for x, d in zip(extras, dynamic, strict=True))
        weights = self._weights(flatten(params)[0])
        return self._jit_update(weights, (extras_def, static), grads, state, params, dynamic)

    def _update(
        self,
        weights: _Weights,
        static: tuple[Any, tuple[Any, ...]],
        grads: PyTree,
        state: ZeroState,
        params: PyTree,
        dynamic: list[Any],
    ) -> tuple[PyTree, ZeroState]:
        axes, expected = self._axes, self._abstract_state(params)
        layouts = self._state_layouts(weights, expected)
        _check_state(state, expected, layouts, params)
        grads, arrays, params, dynamic = axes.enter(
            (grads, jax.tree.leaves(state), params, dynamic)
        )
        extra_args = static[0].unflatten(
            s if d is None else d for s, d in zip(static[1], dynamic, strict=True)
        )
        visible, treedef = jax.tree.flatten(params, is_leaf=is_padded)

        with axes.auto_mode():
            arrays = [
                axes.constrain(trim_to(x, at.shape), at.spec)
                for x, at in zip(arrays, layouts, strict=True)
            ]
            current = jax.tree.structure(expected).unflatten(arrays)
            shards = self._shards(params, weights)
            # Shaped like the params, whose boxes the gradients may lack, and all in float32, so
            # that the norm is taken of the very arrays that a clip receives.
            grads = [
                axes.constrain(widen(unpad(g)), at.spec) if is_inexact(p) else jnp.zeros((), int)
                for g, p, at in zip(
                    jax.tree.leaves(grads, is_leaf=is_padded), visible, weights.state, strict=True
                )
            ]
            grads = [
                g if is_inexact(p) else jnp.zeros_like(p)
                for g, p in zip(grads, jax.tree.leaves(shards), strict=True)
            ]
            inexact = [at for at, p in zip(weights.state, visible, strict=True) if is_inexact(p)]
            total = functools.partial(_collectives.total, layouts=inexact, axes=axes)
            steps, new = self._parts(total).update(
                treedef.unflatten(grads), _nested(current), shards, **extra_args
            )
        updates = [
            self._update_for(*leaf)
            for leaf in zip(
                visible,
                jax.tree.leaves(shards),
                jax.tree.leaves(steps),
                weights.state,
                weights.stored,
                strict=True,
            )
        ]
        arrays = self._store(jax.tree.leaves(_flat(new, current.sizes)), layouts)
        return treedef.unflatten(updates), jax.tree.structure(state).unflatten(arrays)

    def _update_for(
        self, param: Any, shard: jax.Array, step: jax.Array, state: Layout, stored: Layout
    ) -> Any:
        """Brings one weight's update from the layout of its state to that of the weight."""
        axes = self._axes
        with axes.auto_mode():
            if stored.dim is None and state.dim is not None and is_inexact(shard):
                if needs_master(shard):
                    # The new weights take half the bytes of a float32 update.
                    new = _collectives.gather((widen(shard) + step).astype(shard.dtype), state)
                    old = widen(axes.constrain(param, stored.spec))
                    step = -(old - widen(new))  # -0.0 if unchanged, which keeps a -0.0.
                else:
                    step = _collectives.gather(step, state)
            if is_padded(param):
                step = pad_to(step, param.array.shape)
        step = axes.leave(step, stored.spec)
        return Padded(step, param.shape) if is_padded(param) else step

    def _parts(self, total: Any = None) -> optax.GradientTransformationExtraArgs:
        return guard(with_masters(self._tx, total), self._loss_scale, total)

    def _init(self, params: PyTree) -> ZeroState:
        state = self._parts().init(params)
        return _flat(state, jnp.asarray(record_sizes(state.inner.inner, state.inner.master)))

    def _abstract_state(self, params: PyTree) -> ZeroState:
        """The state at its true shapes."""
        abstract = jax.tree.map(
            lambda p: jax.ShapeDtypeStruct(p.shape, jax.dtypes.canonicalize_dtype(p.dtype)),
            params,
            is_leaf=is_padded,
        )
        with self._axes.auto_mode():
            return jax.eval_shape(self._init, abstract)

    def _layouts(self, leaf: Leaf) -> tuple[Layout, Layout]:
        # Whatever is trained is a weight, wherever it sits in the tree.
        return self._partitioner.state(leaf), self._partitioner.stored(leaf)

    def _weights(self, leaves: Sequence[Leaf]) -> _Weights:
        def layouts(leaf: Leaf) -> tuple[Layout, Layout]:
            own, seen = self._layouts(leaf), self._seen.get((leaf.path, leaf.shape))
            return seen if seen and any(seen[0].model) and not any(own[0].model) else own

        pairs = [layouts(leaf) for leaf in leaves]
        return _Weights(
            tuple(x.path for x in leaves), tuple(s for s, _ in pairs), tuple(p for _, p in pairs)
        )

    def _state_layouts(self, weights: _Weights, state: ZeroState) -> list[Layout]:
        owners = list(zip(weights.paths, weights.state, strict=True))
        return self._partitioner.optimizer_state(flatten(state)[0], owners)

    def _shards(self, params: PyTree, weights: _Weights) -> PyTree:
        """Each device's share of the params, at their true shapes."""
        leaves, treedef = jax.tree.flatten(params, is_leaf=is_padded)
        return treedef.unflatten(
            self._axes.constrain(self._axes.constrain(unpad(x), stored.spec), state.spec)
            for x, stored, state in zip(leaves, weights.stored, weights.state, strict=True)
        )

    def _store(self, arrays: Sequence[Any], layouts: Sequence[Layout]) -> list[jax.Array]:
        def store(x: Any, layout: Layout) -> jax.Array:
            with self._axes.auto_mode():
                x = jnp.asarray(x)
                # A weak type would turn strong in the first step, and compile the second anew.
                x = pad_to(x.astype(x.dtype) if jax.typeof(x).weak_type else x, layout.padded_shape)
            return self._axes.leave(x, layout.spec)

        return [store(x, layout) for x, layout in zip(arrays, layouts, strict=True)]


def _flat(state: SkipNonfiniteState, sizes: jax.Array) -> ZeroState:
    return ZeroState(*state.inner, *state[1:], sizes)


def _nested(state: ZeroState) -> SkipNonfiniteState:
    masters = MasterWeightsState(state.inner, state.master, state.resynced, state.resync_streak)
    return SkipNonfiniteState(masters, state.grad_norm, state.skipped, state.loss_scale)


def _has_numbers(tree: PyTree) -> bool:
    return not all(map(is_array, jax.tree.leaves(tree)))


def _check_state(
    state: ZeroState, expected: ZeroState, layouts: Sequence[Layout], params: PyTree
) -> None:
    shapes = {leaf.path: leaf.shape for leaf in flatten(state)[0]}
    wanted = {leaf.path: at for leaf, at in zip(flatten(expected)[0], layouts, strict=True)}
    for path in (*(p for p in shapes if p not in wanted), *wanted):
        if path not in shapes or path not in wanted:
            cause = f"it {'lacks' if path in wanted else 'has an extra'} {path_name(path)!r}"
        elif shapes[path] not in (wanted[path].shape, wanted[path].padded_shape):
            cause = f"{path_name(path)!r} has shape {shapes[path]}, not {wanted[path].padded_shape}"
        else:
            continue
        raise ValueError(
            f"The optimizer state does not match the params: {cause}. Call this optimizer's `init` "
            "on the params that you train, after any cast."
        )
