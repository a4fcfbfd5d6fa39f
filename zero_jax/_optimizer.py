"""`zero.optimizer`: master weights and skipping, with every array in its ZeRO layout."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import ClosedJaxpr

from zero_jax import _collectives, _in_place, _loss_scale, _matmuls, _streaming
from zero_jax._checks import check_state, check_transform, check_update_arguments
from zero_jax._jaxprs import evaluate
from zero_jax._layout import Layout, Partitioner, find_owners
from zero_jax._master_weights import needs_master, with_masters
from zero_jax._mesh import to_device
from zero_jax._norm import Total, global_norm, plain_total, widen
from zero_jax._padding import is_padded, pad_to, trim_to, unpad
from zero_jax._schedule import with_shared_gathers
from zero_jax._skip_nonfinite import guard
from zero_jax._state import MasterWeightsState, SkipNonfiniteState, ZeroState, record_sizes
from zero_jax._trees import (
    Leaf,
    Path,
    PyTree,
    flatten,
    flatten_arrays,
    is_array,
    is_inexact,
    strip_variables,
)


class _Weight(NamedTuple):
    """One leaf of the params: its path, the layout of its state, and its own."""

    path: Path
    state: Layout
    stored: Layout


@dataclasses.dataclass(frozen=True)
class _ExtraArgs:
    """The structure of `update`'s extra arguments, and the leaves that `jit` cannot trace."""

    treedef: Any
    static: tuple[Any, ...]

    @classmethod
    def split(cls, extra_args: dict[str, Any]) -> tuple["_ExtraArgs", list[Any]]:
        leaves, treedef = flatten_arrays(extra_args)
        traced = [x if is_array(x) or isinstance(x, float) else None for x in leaves]
        static = tuple(x if t is None else None for x, t in zip(leaves, traced, strict=True))
        return cls(treedef, static), traced

    def merge(self, traced: list[Any]) -> dict[str, Any]:
        pairs = zip(self.static, traced, strict=True)
        return self.treedef.unflatten(static if x is None else x for static, x in pairs)


class ShardedOptimizer:
    """The `init` and `update` of `zero.optimizer`."""

    def __init__(self, partitioner: Partitioner, tx: optax.GradientTransformation, loss_scale: Any):
        self._partitioner, self._axes = partitioner, partitioner.axes
        self._tx, self._loss_scale = check_transform(tx), _loss_scale.resolve(loss_scale)
        # `init` can see tensor-parallel specs that `update` cannot: `nnx.Optimizer` drops the
        # metadata, and under `jit` an array hides its Auto axes.
        self._seen: dict[tuple[Path, tuple[int, ...]], _Weight] = {}
        self._jit_update = jax.jit(self._update, static_argnums=(0, 1))

    def init(self, params: PyTree) -> ZeroState:
        params = jax.tree.map(lambda x: x if is_array(x) else jnp.asarray(x), params)
        leaves = flatten(params)[0]
        self._seen.update({(leaf.path, leaf.shape): self._visible(leaf) for leaf in leaves})
        weights, abstract = self._weights(params), self._abstract_state(params)
        layouts = self._state_layouts(weights, abstract)

        def create(params: PyTree) -> list[jax.Array]:
            params = jax.tree.map(to_device, self._axes.enter(params))
            with self._axes.auto_mode():
                arrays = _stored(self._init(_shards(params, weights)), layouts)
            return [layout.leave(x) for x, layout in zip(arrays, layouts, strict=True)]

        def create_some(batch: list[int]) -> dict[int, jax.Array]:
            shardings = {i: layouts[i].sharding for i in batch}
            return jax.jit(
                lambda p: {i: x for i, x in enumerate(create(p)) if i in shardings},
                out_shardings=shardings,
            )(params)

        made = {
            i: x for batch in _streaming.batches(layouts) for i, x in create_some(batch).items()
        }
        arrays = [made[i] for i in range(len(layouts))]
        # Bare arrays, or nnx would shard the state by the metadata of the params' Variables.
        return jax.tree.unflatten(jax.tree.structure(strip_variables(abstract)), arrays)

    def update(
        self, grads: PyTree, state: ZeroState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, ZeroState]:
        check_update_arguments(grads, params)
        if not isinstance(state, ZeroState):
            raise TypeError(
                "Expected the state that this optimizer's `init` returned, got a "
                f"{type(state).__name__}. Call `tx.update(grads, opt_state, params)`."
            )
        extras, traced = _ExtraArgs.split(extra_args)
        return self._jit_update(self._weights(params), extras, grads, state, params, traced)

    def _update(
        self,
        weights: tuple[_Weight, ...],
        extras: _ExtraArgs,
        grads: PyTree,
        state: ZeroState,
        params: PyTree,
        traced: list[Any],
    ) -> tuple[PyTree, ZeroState]:
        axes, abstract = self._axes, self._abstract_state(params)
        layouts = self._state_layouts(weights, abstract)
        check_state(state, abstract, layouts)
        param_arrays, params_def = flatten_arrays(params)
        arrays = axes.enter([*param_arrays, *jax.tree.leaves(state)])
        n = len(weights)
        pairs = zip(jax.tree.leaves(grads, is_leaf=is_padded), param_arrays, strict=True)
        grads = [jax.tree.map(to_device, g) if is_inexact(p) else None for g, p in pairs]
        grads, traced = axes.enter((grads, traced))

        def step(*arrays: jax.Array) -> list[jax.Array]:
            pairs = zip(arrays[n:], layouts, strict=True)
            trimmed = [axes.constrain(trim_to(x, at.shape), at.spec) for x, at in pairs]
            current = jax.tree.unflatten(jax.tree.structure(abstract), trimmed)
            params = params_def.unflatten(arrays[:n])
            updates, new = self._step(weights, grads, current, params, extras.merge(traced))
            return [*updates, *_stored(new, layouts)]

        all_layouts = [*(weight.stored for weight in weights), *layouts]
        with axes.auto_mode():
            types = [jax.typeof(x).update(memory_space=jax.memory.Space.Device) for x in arrays]
            program = _in_place.read_new_state(jax.make_jaxpr(step)(*types))
            results = self._run(program, arrays, _offloaded(weights, abstract, all_layouts))
        results = [layout.leave(x) for x, layout in zip(results, all_layouts, strict=True)]
        return params_def.unflatten(results[:n]), jax.tree.unflatten(
            jax.tree.structure(state), results[n:]
        )

    def _run(
        self, program: ClosedJaxpr, arrays: list[Any], offloaded: list[_streaming.Group]
    ) -> list[Any]:
        if offloaded or _matmuls.has_products(program):
            program = _matmuls.spread(program, self._partitioner.by_shape)
        if offloaded:
            return _streaming.run(program, arrays, offloaded)
        return evaluate(with_shared_gathers(program, self._axes), arrays)

    def _step(
        self,
        weights: tuple[_Weight, ...],
        grads: list[Any],
        state: ZeroState,
        params: PyTree,
        extra_args: dict[str, Any],
    ) -> tuple[list[jax.Array], ZeroState]:
        """One update on arrays that are on the device, with the state at its true shapes."""
        shards, treedef = flatten_arrays(_shards(params, weights))
        grads = [
            jnp.zeros_like(shard) if g is None else self._axes.constrain(unpad(g), w.state.spec)
            for g, shard, w in zip(grads, shards, weights, strict=True)
        ]
        inexact = [w.state for w, shard in zip(weights, shards, strict=True) if is_inexact(shard)]
        total = functools.partial(_collectives.total, layouts=inexact, axes=self._axes)
        # Widened here, so that a clip receives the very arrays whose norm is known. That norm is
        # taken of the narrow ones, which have the same values.
        wide = [_in_place.widen(g, self._axes) if is_inexact(g) else g for g in grads]
        norm = global_norm(grads, total)
        steps, new = self._parts(total, lambda _: norm).update(
            treedef.unflatten(wide), _nested(state), treedef.unflatten(shards), **extra_args
        )
        leaves = zip(weights, jax.tree.leaves(params), shards, jax.tree.leaves(steps), strict=True)
        return [_update_for(*leaf) for leaf in leaves], _flat(new, state.sizes)

    def _parts(
        self, total: Total = plain_total, norm_of: Any = global_norm
    ) -> optax.GradientTransformationExtraArgs:
        # Plain sums can be taken slice by slice, as offloaded masters pass through the device.
        count = plain_total if self._partitioner.offload else total
        return guard(with_masters(self._tx, count), self._loss_scale, norm_of)

    def _init(self, params: PyTree) -> ZeroState:
        state = self._parts().init(params)
        return _flat(state, jnp.asarray(record_sizes(state.inner.inner, state.inner.master)))

    def _abstract_state(self, params: PyTree) -> ZeroState:
        """The state at its true shapes."""

        def abstract(param: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(param.shape, jax.dtypes.canonicalize_dtype(param.dtype))

        with self._axes.auto_mode():
            return jax.eval_shape(self._init, jax.tree.map(abstract, params, is_leaf=is_padded))

    def _visible(self, leaf: Leaf) -> _Weight:
        stored = self._partitioner.stored(leaf)
        if not stored.even and not is_padded(leaf.value):
            stored = stored.whole()  # `pad=True`, but these params did not come from `shard`.
        return _Weight(leaf.path, self._partitioner.state(leaf), stored)

    def _weights(self, params: PyTree) -> tuple[_Weight, ...]:
        def weight(leaf: Leaf) -> _Weight:
            visible, seen = self._visible(leaf), self._seen.get((leaf.path, leaf.shape))
            hidden = seen and any(seen.state.model) and not any(visible.state.model)
            return seen if seen and hidden else visible

        return tuple(map(weight, flatten(params)[0]))

    def _state_layouts(self, weights: tuple[_Weight, ...], state: ZeroState) -> list[Layout]:
        owners = [(weight.path, weight.state) for weight in weights]
        return self._partitioner.optimizer_state(flatten(state)[0], owners)


def _shards(params: PyTree, weights: tuple[_Weight, ...]) -> PyTree:
    """Each device's share of the params, at their true shapes."""
    leaves, treedef = flatten_arrays(params, is_leaf=is_padded)
    return treedef.unflatten(
        w.state.axes.constrain(w.state.axes.constrain(unpad(x), w.stored.spec), w.state.spec)
        for x, w in zip(leaves, weights, strict=True)
    )


def _update_for(weight: _Weight, param: jax.Array, shard: jax.Array, step: jax.Array) -> jax.Array:
    """Brings one weight's update from the layout of its state to that of the weight."""
    _, state, stored = weight
    if stored.dim is not None or state.dim is None or not is_inexact(shard):
        return pad_to(step, param.shape)
    if not needs_master(shard):
        return _collectives.gather(step, state)
    # The new weights take half the bytes of a float32 update.
    new = _collectives.gather((widen(shard) + step).astype(shard.dtype), state)
    old = stored.axes.constrain(param, stored.spec)
    return -(widen(old) - widen(new))  # -0.0 where unchanged, which leaves even a -0.0 as it is.


def _stored(state: ZeroState, layouts: list[Layout]) -> list[jax.Array]:
    def stored(x: Any, layout: Layout) -> jax.Array:
        x = jnp.asarray(x)
        # A weak type would turn strong in the first step, and compile the second anew.
        x = x.astype(x.dtype) if jax.typeof(x).weak_type else x
        return pad_to(x, layout.padded_shape)

    return [stored(x, at) for x, at in zip(jax.tree.leaves(state), layouts, strict=True)]


def _offloaded(
    weights: tuple[_Weight, ...], state: ZeroState, layouts: list[Layout]
) -> list[_streaming.Group]:
    """Groups the host arrays among the params and then the state by the weight they belong to."""
    owners = find_owners(flatten(state)[0], [(weight.path, weight.state) for weight in weights])
    groups: dict[int, _streaming.Group] = {}
    for i, (owner, layout) in enumerate(zip([*range(len(weights)), *owners], layouts, strict=True)):
        if layout.host:
            group = groups.setdefault(i if owner is None else owner, _streaming.Group(layout, {}))
            # A param is not replaced by its update: the caller still has to add the two.
            group.arrays[i] = i >= len(weights)
    return list(groups.values())


def _flat(state: SkipNonfiniteState, sizes: jax.Array) -> ZeroState:
    return ZeroState(**state._asdict() | state.inner._asdict(), sizes=sizes)


def _nested(state: ZeroState) -> SkipNonfiniteState:
    masters = MasterWeightsState(state.inner, state.master, state.resynced, state.resync_streak)
    return SkipNonfiniteState(masters, state.grad_norm, state.skipped, state.loss_scale)
