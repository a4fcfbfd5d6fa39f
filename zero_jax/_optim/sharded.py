"""`zero.optimizer`: master weights and skipping, with every array in its ZeRO layout."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.extend.core import ClosedJaxpr

from zero_jax import _passes
from zero_jax._core.memory import to_device
from zero_jax._core.mesh import Axes
from zero_jax._core.padding import pad_to, trim_to
from zero_jax._core.stored import decode, is_stored
from zero_jax._core.trees import (
    Leaf,
    Path,
    PyTree,
    flatten,
    flatten_arrays,
    is_array,
    is_inexact,
    strip_variables,
)
from zero_jax._jaxpr.composite import call_with_shard_maps_unchecked
from zero_jax._optim import loss_scaling
from zero_jax._optim.chain_check import check_comes_last, check_wrappers
from zero_jax._optim.checks import check_transform, params_to_update, state_mismatch, state_refusal
from zero_jax._optim.clipping import global_norm, needs_master, plain_sum, widen
from zero_jax._optim.rescale_check import RescaleCheck
from zero_jax._optim.retracing import ExtraArgs, Retracer
from zero_jax._optim.scale_check import ScaleCheck
from zero_jax._optim.state import (
    ZeroState,
    keeping_foreign_sizes,
    with_model_specs,
    with_static,
    with_static_sizes,
)
from zero_jax._optim.unsharded import Operands, Unsharded, true_types
from zero_jax._passes.overlap.buckets import Buckets
from zero_jax._passes.update import offload
from zero_jax._passes.update.context import Group, UpdateContext
from zero_jax._sharding import collectives
from zero_jax._sharding.layout import Layout, Partitioner, find_owners

# How many steps a transformation's state may take to reach its final structure and shapes.
_FORMING_STEPS = 2


class _Weight(NamedTuple):
    """One leaf of the params: its path, the layout of its state, and its own."""

    path: Path
    state: Layout
    stored: Layout


class ShardedOptimizer:
    """The `init` and `update` of `zero.optimizer`."""

    def __init__(self, partitioner: Partitioner, tx: optax.GradientTransformation, loss_scale: Any):
        self._partitioner, self._axes = partitioner, partitioner.axes
        self._plain = Unsharded(check_transform(tx), loss_scaling.resolve(loss_scale), self._axes)
        self._retracer = Retracer()
        self._check_rescale = RescaleCheck("zero.optimizer")
        self.check_scale = ScaleCheck(self._plain.loss_scale, "zero.optimizer")

    def init(self, params: PyTree) -> ZeroState:
        params = jax.tree.map(lambda x: x if is_array(x) else jnp.asarray(x), params)
        check_wrappers(params, "zero.optimizer")
        weights, abstract = self._weights(params), self._plain.abstract_state(params)
        layouts = self._state_layouts(weights, abstract)

        def create(params: PyTree) -> list[jax.Array]:
            params = jax.tree.map(to_device, self._axes.enter(params))
            with self._axes.auto_mode():
                arrays = _stored(self._plain.init(_shards(params, weights), params), layouts)
            return [layout.leave(x) for x, layout in zip(arrays, layouts, strict=True)]

        def create_some(group: list[int]) -> dict[int, jax.Array]:
            shardings = {i: layouts[i].sharding for i in group}
            return jax.jit(
                lambda p: {i: x for i, x in enumerate(create(p)) if i in shardings},
                out_shardings=shardings,
            )(params)

        made = {
            i: x for group in offload.init_groups(layouts) for i, x in create_some(group).items()
        }
        arrays = [made[i] for i in range(len(layouts))]
        # Bare arrays, or nnx would shard the state by the metadata of the params' Variables.
        state = jax.tree.unflatten(jax.tree.structure(strip_variables(abstract)), arrays)
        return with_model_specs(state, ((weight.path, weight.state) for weight in weights))

    def update(
        self, grads: PyTree, state: ZeroState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, ZeroState]:
        params = params_to_update(grads, params)
        if not isinstance(state, ZeroState):
            raise TypeError(
                "Expected the state that this optimizer's `init` returned, got a "
                f"{type(state).__name__}. Call `tx.update(grads, opt_state, params)`."
            )
        check_comes_last(state, params, "zero.optimizer")
        self.check_scale(state, grads, params)
        weights, (extras, traced) = self._weights(params, state), ExtraArgs.split(extra_args)
        operands = Operands(grads, with_static_sizes(state), params, traced)

        def trace() -> ClosedJaxpr:
            abstract = self._recognize(weights, extras, operands)
            return self._plain.trace(extras, operands._replace(state=abstract))[0]

        update = functools.partial(self._update, weights, extras)
        updates, new = self._retracer(update, operands, (weights, extras.treedef), trace)
        return self._check_rescale(state, params, updates, new), new

    def _recognize(
        self, weights: tuple[_Weight, ...], extras: ExtraArgs, operands: Operands
    ) -> ZeroState:
        """Returns the types of the state at its true shapes, or raises if it is not the params'."""
        state, expected, causes = operands.state, self._plain.abstract_state(operands.params), []
        while cause := state_mismatch(state, expected, self._state_layouts(weights, expected)):
            causes.append(cause)
            if len(causes) > _FORMING_STEPS:
                raise state_refusal(causes[0])
            _, expected = self._plain.trace(extras, operands._replace(state=expected))
        pairs = zip(jax.tree.leaves(expected), jax.tree.leaves(true_types(state)), strict=True)
        types = (own.update(shape=like.shape) for like, own in pairs)
        return jax.tree.unflatten(jax.tree.structure(expected), types)

    def _update(
        self, weights: tuple[_Weight, ...], extras: ExtraArgs, operands: Operands
    ) -> tuple[PyTree, ZeroState]:
        (grads, state, params, traced), axes, n = operands, self._axes, len(weights)
        abstract = self._recognize(weights, extras, operands)
        layouts = self._state_layouts(weights, abstract)
        param_arrays, params_def = flatten_arrays(params)
        arrays = axes.enter([*param_arrays, *jax.tree.leaves(state)])
        # The gradients are those of all the params or, with lookahead, of their first half.
        pairs = zip(jax.tree.leaves(grads, is_leaf=is_stored), param_arrays, strict=False)
        grad_arrays = [jax.tree.map(to_device, g) if is_inexact(p) else None for g, p in pairs]
        grad_arrays, traced = axes.enter((grad_arrays, jax.tree.map(to_device, traced)))

        def step(*arrays: jax.Array) -> tuple[list[jax.Array], ZeroState]:
            pairs = zip(arrays[n:], layouts, strict=True)
            trimmed = [axes.constrain(trim_to(x, at.shape), at.spec) for x, at in pairs]
            current = jax.tree.unflatten(jax.tree.structure(abstract), trimmed)
            params, extra_args = params_def.unflatten(arrays[:n]), extras.merge(traced)
            updates, new = self._step(weights, grad_arrays, current, params, extra_args)
            new_layouts.extend(self._state_layouts(weights, true_types(new)))
            new = jax.tree.unflatten(jax.tree.structure(new), _stored(new, new_layouts))
            return updates, keeping_foreign_sizes(new, current, axes.mesh.size)

        new_layouts: list[Layout] = []
        with axes.auto_mode():
            types = [jax.typeof(x).update(memory_space=jax.memory.Space.Device) for x in arrays]
            program, (_, new) = jax.make_jaxpr(step, return_shape=True)(*types)
            same_form = flatten_arrays(new)[1] == flatten_arrays(abstract)[1]
            results_at = [*(weight.stored for weight in weights), *new_layouts]
            if same_form and _on_host(new, new_layouts) == _on_host(abstract, layouts):
                offloaded = _offloaded(weights, abstract, results_at)
            else:  # A state that changes its form cannot be streamed back to where it was.
                arrays, offloaded = [to_device(x) for x in arrays], []
            norm = n + [leaf.path for leaf in flatten(new)[0]].index(("grad_norm",))
            types, by_shape = list(map(jax.typeof, arrays)), self._partitioner.by_shape
            program = _passes.run(
                _passes.UPDATE, program, UpdateContext(types, norm, by_shape, offloaded)
            )
            if not offloaded:
                program = _passes.run(_passes.UPDATE_OVERLAP, program, Buckets(program.jaxpr, axes))
            results = call_with_shard_maps_unchecked(program, arrays)
        results = [layout.leave(x) for x, layout in zip(results, results_at, strict=True)]
        state_def = jax.tree.structure(state if same_form else strip_variables(new))
        # A state that another rule has handed over is no longer that rule's.
        rules = (
            abstract._static.rules
            if state._static.rules in (None, abstract._static.rules)
            else None
        )
        new_state = jax.tree.unflatten(state_def, results[n:])
        new_state = with_static(new_state, rules=rules, model_specs=state._static.model_specs)
        return params_def.unflatten(results[:n]), new_state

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
        per_example = any(
            g is not None and g.ndim > x.ndim for g, x in zip(grads, shards, strict=False)
        )

        def placed(grad: Any, shard: jax.Array, weight: _Weight) -> jax.Array:
            if grad is None:
                return jnp.zeros_like(shard)
            return grad if per_example else self._axes.constrain(decode(grad), weight.state.spec)

        def global_sum(arrays: Sequence[jax.Array]) -> jax.Array:
            layouts = [w.state for w, x in zip(weights, shards, strict=True) if is_inexact(x)]
            return collectives.global_sum(arrays, layouts[: len(arrays)], self._axes)

        grads = list(map(placed, grads, shards, weights))
        # Widened here, so that a clip receives the very arrays whose norm is known. That norm is
        # taken of the narrow ones, which have the same values.
        wide = [_widen(g, self._axes) if is_inexact(g) else g for g in grads]
        norm = global_norm(grads, plain_sum if per_example else global_sum)
        tree = treedef.unflatten(shards)
        grads_def = jax.tree.structure(tree if len(wide) == len(shards) else tree.fast)
        # Plain sums can be taken slice by slice, as offloaded masters pass through the device.
        count = plain_sum if self._partitioner.offload else global_sum
        update = self._plain.update_fn(params, count, lambda _: norm)
        steps, new = update(jax.tree.unflatten(grads_def, wide), state, tree, extra_args)
        leaves = zip(weights, jax.tree.leaves(params), shards, jax.tree.leaves(steps), strict=True)
        return [_update_for(*leaf) for leaf in leaves], new

    def _weights(self, params: PyTree, state: ZeroState | None = None) -> tuple[_Weight, ...]:
        free, known = set(self._axes.model), state and state._static.model_specs
        specs = {
            (path[start:], shape): jax.P(*model)
            for path, shape, model in known or ()
            if free.issuperset(sum(model, ()))
            for start in range(len(path) + 1)  # A weight's path ends that of its moments.
        }
        noted = dataclasses.replace(self._partitioner, model_specs=lambda *key: specs.get(key))

        def weight(leaf: Leaf) -> _Weight:
            hidden = specs and not any(self._partitioner.state(leaf).model)
            partitioner = noted if hidden else self._partitioner
            stored = partitioner.stored(leaf)
            if not stored.even and not is_stored(leaf.value):
                stored = stored.replicated()  # `pad=True`, but these params are not from `shard`.
            return _Weight(leaf.path, partitioner.state(leaf), stored)

        return tuple(map(weight, flatten(params)[0]))

    def _state_layouts(self, weights: tuple[_Weight, ...], state: ZeroState) -> list[Layout]:
        owners = [(weight.path, weight.state) for weight in weights]
        return self._partitioner.optimizer_state(flatten(state)[0], owners)


def _on_host(state: ZeroState, layouts: list[Layout]) -> list[Any]:
    pairs = zip(jax.tree.leaves(state), layouts, strict=True)
    return [(layout, x.dtype) if layout.is_offloaded else None for x, layout in pairs]


def _shards(params: PyTree, weights: tuple[_Weight, ...]) -> PyTree:
    """Each device's share of the params, at their true shapes."""
    leaves, treedef = flatten_arrays(params, is_leaf=is_stored)
    return treedef.unflatten(
        w.state.axes.constrain(w.state.axes.constrain(decode(x), w.stored.spec), w.state.spec)
        for x, w in zip(leaves, weights, strict=True)
    )


def _update_for(weight: _Weight, param: jax.Array, shard: jax.Array, step: jax.Array) -> jax.Array:
    """Brings one weight's update from the layout of its state to that of the weight."""
    _, state, stored = weight
    if stored.dim is not None or state.dim is None or not is_inexact(shard):
        return pad_to(step, param.shape)
    if not needs_master(shard):
        return collectives.gather(step, state)
    # The new weights take half the bytes of a float32 update.
    new = collectives.gather((widen(shard) + step).astype(shard.dtype), state)
    old = stored.axes.constrain(param, stored.spec)
    return -(widen(old) - widen(new))  # -0.0 where unchanged, which leaves even a -0.0 as it is.


def _stored(state: ZeroState, layouts: list[Layout]) -> list[jax.Array]:
    pairs = zip(jax.tree.leaves(state), layouts, strict=True)
    return [pad_to(x, layout.padded_shape) for x, layout in pairs]


def _offloaded(
    weights: tuple[_Weight, ...], state: ZeroState, layouts: list[Layout]
) -> list[Group]:
    """Groups the host arrays among the params and then the state by the weight they belong to."""
    owners = find_owners(flatten(state)[0], [(weight.path, weight.state) for weight in weights])
    groups: dict[int, Group] = {}
    for i, (owner, layout) in enumerate(zip([*range(len(weights)), *owners], layouts, strict=True)):
        if layout.is_offloaded:
            group = groups.setdefault(i if owner is None else owner, Group(layout, {}))
            # A param is not replaced by its update: the caller still has to add the two.
            group.arrays[i] = i >= len(weights)
    return list(groups.values())


def _widen(grad: jax.Array, axes: Axes) -> jax.Array:
    """As `widen`. Where XLA widens by itself, it would store a cast that the norm shares."""
    by_bits = axes.backend.widens_narrow_types and grad.dtype == jnp.bfloat16
    return _from_bfloat16(grad) if by_bits else widen(grad)


@jax.custom_jvp
def _from_bfloat16(x: jax.Array) -> jax.Array:
    bits = lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.uint32)
    return lax.bitcast_convert_type(bits << 16, jnp.float32)


_from_bfloat16.defjvps(lambda tangent, *_: tangent.astype(jnp.float32))
