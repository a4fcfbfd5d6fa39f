"""`zero.optimizer`: master weights and skipping, with every array in its ZeRO layout."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.extend.core import ClosedJaxpr

from zero_jax import _passes
from zero_jax._core.memory import to_device
from zero_jax._core.padding import pad_to, trim_to
from zero_jax._core.stored import decode, is_stored
from zero_jax._core.trees import (
    PyTree,
    flatten,
    flatten_arrays,
    is_array,
    is_inexact,
    strip_variables,
)
from zero_jax._jaxpr.composite import call_with_shard_maps_unchecked
from zero_jax._jaxpr.interpret import evaluate
from zero_jax._optim import loss_scaling
from zero_jax._optim.chain_check import check_comes_last, check_wrappers
from zero_jax._optim.checks import (
    check_transform,
    params_to_init,
    params_to_update,
    state_mismatch,
    state_refusal,
    widened_param,
    without_frozen,
)
from zero_jax._optim.clipping import global_norm, plain_sum, widen
from zero_jax._optim.discards import Discards
from zero_jax._optim.offloading import device_types, update_context, with_frozen_zeros
from zero_jax._optim.padding_check import check_neighbours_ignore_padding
from zero_jax._optim.rescale_check import RescaleCheck
from zero_jax._optim.retracing import ExtraArgs, Retracer
from zero_jax._optim.scale_check import ScaleCheck
from zero_jax._optim.state import (
    ZeroState,
    has_foreign_sizes,
    keeping_foreign_sizes,
    with_model_specs,
    with_static,
    with_static_sizes,
)
from zero_jax._optim.unsharded import Operands, Unsharded, true_types
from zero_jax._optim.weights import Weight, shards_of, weights_of
from zero_jax._passes.overlap.buckets import Buckets
from zero_jax._sharding import sums
from zero_jax._sharding.fetched import unfetched
from zero_jax._sharding.layout import Layout, Partitioner

# How many steps a transformation's state may take to reach its final structure and shapes.
_FORMING_STEPS = 2
# What is returned for a weight, given the param, its shard and the shard's update.
_Result = Callable[[Weight, jax.Array, jax.Array, jax.Array], jax.Array]


class ShardedOptimizer:
    """The `init` and `update` of `zero.optimizer`."""

    def __init__(self, partitioner: Partitioner, tx: optax.GradientTransformation, loss_scale: Any):
        self.partitioner, self._axes = partitioner, partitioner.axes
        self._plain = Unsharded(check_transform(tx), loss_scaling.resolve(loss_scale), self._axes)
        self._retracer = Retracer()
        self._check_rescale = RescaleCheck("zero.optimizer")
        self.check_scale = ScaleCheck(self._plain.loss_scale, "zero.optimizer")

    def init(self, params: PyTree) -> ZeroState:
        if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(params)):
            self._refuse_disk()
        params = jax.tree.map(
            lambda x: x if is_array(x) else jnp.asarray(x), params_to_init(params)
        )
        check_wrappers(params, "zero.optimizer")
        create, layouts, finish = self.initializer(params)
        return finish(jax.jit(create, out_shardings=[x.sharding for x in layouts])(params))

    def initializer(
        self, params: PyTree
    ) -> tuple[Callable[[PyTree], list[Any]], list[Layout], Callable[[list[Any]], ZeroState]]:
        """A function from the params to a new state's arrays, their layouts, and its assembler."""
        if any(x.encoding and x.encoding.is_decoded for x in flatten(params)[0]):
            raise ValueError(
                "The params hold quantized weights, which are never trained. Give the optimizer "
                "only the adapters, or use `zero.step(..., wrt=...)`."
            )
        weights, abstract = weights_of(self.partitioner, params), self._plain.abstract_state(params)
        layouts, treedef = self._state_layouts(weights, abstract), flatten_arrays(params)[1]

        def fresh(*arrays: jax.Array) -> list[jax.Array]:
            params = treedef.unflatten(arrays)
            return _stored(self._plain.init(shards_of(params, weights), params), layouts)

        def create(params: PyTree) -> list[jax.Array]:
            arrays = self._axes.enter(jax.tree.leaves(params))
            with self._axes.auto_mode():
                arrays, context = update_context(
                    self.partitioner, weights, arrays, [x.stored for x in weights], layouts, {}
                )
                program = jax.make_jaxpr(fresh)(*device_types(arrays))
                arrays = evaluate(_passes.run(_passes.INIT, program, context), arrays)
            return [layout.leave(x) for x, layout in zip(arrays, layouts, strict=True)]

        def finish(arrays: list[Any]) -> ZeroState:
            # Bare arrays, or nnx would shard the state by the metadata of the params' Variables.
            state = jax.tree.unflatten(jax.tree.structure(strip_variables(abstract)), arrays)
            return with_model_specs(state, ((weight.path, weight.state) for weight in weights))

        return create, layouts, finish

    def update(
        self, grads: PyTree, state: ZeroState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, ZeroState]:
        self._refuse_disk()
        grads = with_frozen_zeros(without_frozen(grads, params), params)
        params = params_to_update(grads, params)
        if not isinstance(state, ZeroState):
            raise TypeError(
                "Expected the state that this optimizer's `init` returned, got a "
                f"{type(state).__name__}. Call `tx.update(grads, opt_state, params)`."
            )
        check_comes_last(state, params, "zero.optimizer")
        check_neighbours_ignore_padding(state)
        state, grads = self.check_scale(state, grads, params)
        weights = weights_of(self.partitioner, params, state)
        extras, traced = ExtraArgs.split(extra_args)
        if self.partitioner.offload:
            grads = jax.tree.map(unfetched, grads, is_leaf=is_stored)
        operands = Operands(grads, with_static_sizes(state), params, traced)

        def trace() -> ClosedJaxpr:
            abstract = self._recognize(weights, extras, operands)
            return self._plain.trace(extras, operands._replace(state=abstract))[0]

        update = functools.partial(self._update, Weight.update, weights, extras)
        updates, new = self._retracer(update, operands, (weights, extras.treedef), trace)
        return self._check_rescale(state, params, updates, new), new

    def apply(
        self, grads: PyTree, state: ZeroState, params: PyTree, **extra_args: Any
    ) -> tuple[PyTree, ZeroState]:
        """Within a trace, returns the new params in place of their updates."""
        weights = weights_of(self.partitioner, params, state)
        extras, traced = ExtraArgs.split(extra_args)
        operands = Operands(grads, with_static_sizes(state), params, traced)
        return self._update(Weight.updated, weights, extras, operands)

    def layouts(self, params: PyTree, state: ZeroState) -> list[Layout]:
        """The layout of each array of a state."""
        return self._stored_layouts(weights_of(self.partitioner, params, state), state)

    def _refuse_disk(self) -> None:
        if self.partitioner.offload_dir:
            raise ValueError(
                'With offload="disk" the state is in files, which cannot pass through `jit`. Use '
                "`step = zero.step(loss_fn, tx)`, with `step.init(params)` and "
                "`step(params, opt_state, batch)`."
            )

    def _recognize(
        self, weights: tuple[Weight, ...], extras: ExtraArgs, operands: Operands
    ) -> ZeroState:
        """Returns the types of the state at its true shapes, or raises if it is not the params'."""
        state, expected, causes = operands.state, self._plain.abstract_state(operands.params), []
        while cause := state_mismatch(state, expected, self._state_layouts(weights, expected)):
            causes.append(cause)
            if len(causes) > _FORMING_STEPS:
                raise state_refusal(widened_param(state, operands.params) or causes[0])
            _, expected = self._plain.trace(extras, operands._replace(state=expected))
        pairs = zip(jax.tree.leaves(expected), jax.tree.leaves(true_types(state)), strict=True)
        types = (own.update(shape=like.shape) for like, own in pairs)
        return jax.tree.unflatten(jax.tree.structure(expected), types)

    def _update(
        self, result: _Result, weights: tuple[Weight, ...], extras: ExtraArgs, operands: Operands
    ) -> tuple[PyTree, ZeroState]:
        (grads, state, params, traced), axes, n = operands, self._axes, len(weights)
        abstract = self._recognize(weights, extras, operands)
        layouts = self._state_layouts(weights, abstract)
        param_arrays, params_def = flatten_arrays(params)
        # The gradients are those of all the params or, with lookahead, of their first half.
        pairs = zip(jax.tree.leaves(grads, is_leaf=is_stored), param_arrays, strict=False)
        grads = [g if is_inexact(p) else None for g, p in pairs]
        if self.partitioner.offload and state._static.model_specs:
            # A gradient was stored without the specs that only the state knows.
            triples = zip(grads, weights, weights_of(self.partitioner, params), strict=False)
            grads = [g if a == b else jax.tree.map(to_device, g) for g, a, b in triples]
        grad_arrays, grads_def = flatten_arrays(grads)
        arrays = axes.enter([*param_arrays, *jax.tree.leaves(state), *grad_arrays])
        traced, end = axes.enter(jax.tree.map(to_device, traced)), n + len(layouts)

        def step(*arrays: jax.Array) -> tuple[list[jax.Array], ZeroState]:
            pairs = zip(arrays[n:end], layouts, strict=True)
            trimmed = [_trimmed(x, at) for x, at in pairs]
            current = jax.tree.unflatten(jax.tree.structure(abstract), trimmed)
            params, grads = params_def.unflatten(arrays[:n]), grads_def.unflatten(arrays[end:])
            skips = has_foreign_sizes(current, arrays[n:end], axes.mesh.size)
            results, new = self._step(
                result, weights, grads, current, params, extras.merge(traced), skips
            )
            new_layouts.extend(self._state_layouts(weights, true_types(new)))
            new = jax.tree.unflatten(jax.tree.structure(new), _stored(new, new_layouts))
            return results, keeping_foreign_sizes(new, current, axes.mesh.size)

        new_layouts: list[Layout] = []
        with axes.auto_mode():
            program, (_, new) = jax.make_jaxpr(step, return_shape=True)(*device_types(arrays))
            same_form = flatten_arrays(new)[1] == flatten_arrays(abstract)[1]
            stored = [weight.stored for weight in weights]
            results_at = [*stored, *new_layouts]
            inputs_at = [*stored, *layouts]
            inputs_at += [w.state for w, g in zip(weights, grads, strict=False) if g is not None]
            # A param is not replaced by its update: the caller still has to add the two.
            replaced = range(n * (result is Weight.update), end if same_form else n)
            overwrites = {
                i: i
                for i in replaced
                if results_at[i] == inputs_at[i] and program.out_avals[i].dtype == arrays[i].dtype
            }
            arrays, context = update_context(
                self.partitioner, weights, arrays, inputs_at, results_at, overwrites
            )
            norm = n + len(jax.tree.leaves(new[: new._fields.index("grad_norm")]))
            program = _passes.run(_passes.UPDATE, program, context._replace(grad_norm=norm))
            if not context.offloaded:
                program = _passes.run(_passes.UPDATE_FUSION, program, axes.backend)
            if not context.offloaded and any(weight.is_gathered for weight in weights):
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
        result: _Result,
        weights: tuple[Weight, ...],
        grads: list[Any],
        state: ZeroState,
        params: PyTree,
        extra_args: dict[str, Any],
        skips: Any,
    ) -> tuple[list[jax.Array], ZeroState]:
        """One update on arrays that are on the device, with the state at its true shapes."""
        shards, treedef = flatten_arrays(shards_of(params, weights))
        per_example = any(
            g is not None and g.ndim > x.ndim for g, x in zip(grads, shards, strict=False)
        )

        def placed(grad: Any, shard: jax.Array, weight: Weight) -> jax.Array:
            if grad is None:
                return jnp.zeros_like(shard)
            return grad if per_example else self._axes.constrain(decode(grad), weight.state.spec)

        def global_sum(arrays: Sequence[jax.Array]) -> jax.Array:
            layouts = [w.state for w, x in zip(weights, shards, strict=True) if is_inexact(x)]
            return sums.global_sum(arrays, layouts[: len(arrays)], self._axes)

        grads = list(map(placed, grads, shards, weights))
        # Widened here, so that a clip receives the very arrays whose norm is known. That norm is
        # taken of the narrow ones, which have the same values.
        by_bits = self._axes.backend.widens_narrow_types and not self.partitioner.offload
        wide = [_widen(g, by_bits) if is_inexact(g) else g for g in grads]
        # Plain sums can be taken slice by slice, as offloaded arrays pass through the device.
        count = plain_sum if self.partitioner.offload else global_sum

        def norm_of(_: PyTree, discards: Discards) -> jax.Array:
            norm = global_norm(discards.applied(grads), plain_sum if per_example else count)
            return jnp.where(skips, jnp.inf, norm)

        tree = treedef.unflatten(shards)
        grads_def = jax.tree.structure(tree if len(wide) == len(shards) else tree.fast)
        update = self._plain.update_fn(params, count, norm_of)
        steps, new = update(jax.tree.unflatten(grads_def, wide), state, tree, extra_args)
        leaves = zip(weights, jax.tree.leaves(params), shards, jax.tree.leaves(steps), strict=True)
        return [result(*leaf) for leaf in leaves], new

    def _state_layouts(self, weights: tuple[Weight, ...], state: ZeroState) -> list[Layout]:
        """For a state at its true shapes, which a transformation may have padded by itself."""
        pairs = zip(self._stored_layouts(weights, state), jax.tree.leaves(state), strict=True)
        return [dataclasses.replace(layout, shape=jnp.shape(x)) for layout, x in pairs]

    def _stored_layouts(self, weights: tuple[Weight, ...], state: ZeroState) -> list[Layout]:
        owners = [(weight.path, weight.state) for weight in weights]
        return self.partitioner.optimizer_state(flatten(state)[0], owners)


def _stored(state: ZeroState, layouts: list[Layout]) -> list[jax.Array]:
    pairs = zip(jax.tree.leaves(state), layouts, strict=True)
    return [pad_to(x, layout.padded_shape) for x, layout in pairs]


def _trimmed(x: jax.Array, layout: Layout) -> jax.Array:
    """On the mesh and unpadded, it needs no constraint: the skip ties it to the new array."""
    is_placed = jax.typeof(x).sharding.mesh == layout.axes.auto_mesh.abstract_mesh
    if is_placed and x.shape == layout.shape:
        return x
    return layout.axes.constrain(trim_to(x, layout.shape), layout.spec)


def _widen(grad: jax.Array, by_bits: bool) -> jax.Array:
    """As `widen`. Where XLA widens by itself, it would store a cast that the norm shares."""
    return _from_bfloat16(grad) if by_bits and grad.dtype == jnp.bfloat16 else widen(grad)


@jax.custom_jvp
def _by_bits(x: jax.Array) -> jax.Array:
    bits = lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.uint32)
    return lax.bitcast_convert_type(bits << 16, jnp.float32)


_by_bits.defjvps(lambda tangent, *_: tangent.astype(jnp.float32))
_from_bfloat16 = jax.jit(_by_bits, inline=True)  # Traced for each shape, and not for each weight.
