"""Keeps gathered weights short-lived, against what JAX and the compiler would otherwise do.

JAX saves whatever the backward pass needs, the compiler merges two equal gathers, and both move a
loop's constant work out of the loop. Each would leave the whole model in memory.

Here host arrays never share a barrier with device arrays, since the TPU compiler may then refuse
the program.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive, primal_dtype_to_tangent_dtype, primitives
from jax.interpreters.ad import zeros_like_aval

from zero_jax._core.memory import is_offloaded, move, tier_of, to_device
from zero_jax._core.trees import is_inexact
from zero_jax._jaxpr.primitives import named, operation
from zero_jax._passes.gather.lazy import Lazy, LazyTreeDef, is_lazy, matrices, nodes

Consumer = Callable[..., list[Any]]

# The checkpoint name of what has crossed the slow axes.
SECONDARY = "zero_secondary"


class Lifetime(NamedTuple):
    """What a region of the program asks of each use in it.

    Attributes:
      regather: Whether the backward pass gathers again. False within a `remat` of one layer, whose
        recomputation has just gathered.
      tied: Whether each gather waits for its consumer's activations. That holds it inside a loop
        or a recomputation that no other barrier does.
    """

    regather: bool = True
    tied: bool = False

    def call(self, fn: Consumer, operands: Sequence[Any]) -> list[Any]:
        """Calls a consumer of lazy weights."""

        def consume(*operands: Any) -> list[Any]:
            return fn(*(barrier_on_activations(operands) if self.tied else operands))

        # A vector is smaller than any activation that it meets, so keeping it beats a gather.
        if self.regather and matrices(operands):
            return _regathering(consume, operands)
        return consume(*operands)


def _flatten(operands: Sequence[Any]) -> tuple[LazyTreeDef, list[Any]]:
    """An offloaded weight counts as sharded, since it too takes memory only once it is read.

    A stack of which single layers are fetched does not, or a barrier would fetch all of it.
    """
    treedef, arrays = LazyTreeDef.of(operands)
    layers = filter(is_offloaded_layer, nodes(operands, into_views=True))
    stacks = {id(layer.operands[0].operands[0]) for layer in layers}
    pairs = zip(treedef.sharded, arrays, strict=True)
    sharded = tuple((own or is_offloaded(x)) and id(x) not in stacks for own, x in pairs)
    return treedef._replace(sharded=sharded), arrays


def is_offloaded_layer(view: Lazy) -> bool:
    """Whether a view is one layer of an offloaded stack, which can be fetched without the rest."""
    call, stack = view.op.call, view.operands[0]
    if not (call and view.op.storage and is_lazy(stack)) or stack.op.call:
        return False
    # A TPU cannot slice a matrix of host memory by rows.
    if len(stack.op.shape) < 3 or not is_offloaded(stack.operands[0]):
        return False
    if call.primitive is lax.unstack_p:
        return dict(call.params)["axis"] == 0
    is_slice = call.primitive in (lax.slice_p, lax.dynamic_slice_p)
    return is_slice and view.op.shape == (1, *stack.op.shape[1:])


def _regathering(fn: Consumer, operands: Sequence[Any]) -> list[Any]:
    """Calls `fn(*operands)` such that the backward pass saves only its shards and other inputs.

    `jax.checkpoint` would not do: the policy of an enclosing checkpoint overrides it.
    """
    treedef, arrays = _flatten(operands)
    sinks = {i: jax.typeof(arrays[i]) for i in treedef.sinks}

    def run(arrays: dict[int, Any]) -> list[Any]:
        return fn(*treedef.build([arrays.get(i) for i in range(len(treedef.sharded))]))

    def forward(*primals: Any) -> tuple[list[Any], Any]:
        # JAX keeps one structure of residuals for all the ways in which it differentiates a traced
        # call, so which inputs vary goes into the shapes of empty arrays.
        flags = [jnp.zeros((0, int(p.perturbed))) for p in primals]
        saved = {i: p.value for i, p in enumerate(primals) if i not in sinks}
        idle = {i: flags[i] if primals[i].perturbed else jnp.copy(primals[i].value) for i in sinks}
        return run(_inputs(saved, idle, flags)), (saved, idle, flags)

    def backward(residuals: Any, cotangents: list[Any]) -> tuple[Any, ...]:
        saved = _inputs(*residuals)
        varied = [i for i, flag in enumerate(residuals[2]) if flag.shape[1]]
        given = {i: x for i, x in enumerate(cotangents) if not isinstance(x, SymbolicZero)}
        given = {i: x for i, x in given.items() if _has_tangent(x)}
        shards = {i: _fetched_anew(x) for i, x in saved.items() if treedef.sharded[i]}
        if shards:
            shards, given = lax.optimization_barrier((shards, given))
        stacks = {i: x for i, x in saved.items() if is_offloaded(x) and i not in shards}
        shards |= {i: lax.optimization_barrier(x) for i, x in stacks.items()}
        inputs = saved | shards | {i: zeros_like_aval(sinks[i]) for i in varied if i in sinks}

        def outputs(some: dict[int, Any]) -> dict[int, Any]:
            return {i: x for i, x in enumerate(run(inputs | some)) if i in given}

        (grads,) = jax.vjp(outputs, {i: inputs[i] for i in varied if _has_tangent(inputs[i])})[1](
            given
        )
        grads = {i: move(x, tier_of(saved.get(i))) for i, x in grads.items()}
        return tuple(grads.get(i) for i in range(len(treedef.sharded)))

    call = jax.custom_vjp(lambda *arrays: run(dict(enumerate(arrays))))
    call.defvjp(forward, backward, symbolic_zeros=True)
    return call(*arrays)


def _has_tangent(x: jax.Array) -> bool:
    """True of floats, and also of extended dtypes such as that of Flax's fp8 statistics."""
    return primal_dtype_to_tangent_dtype(x.dtype) != jax.dtypes.float0


def _fetched_anew(shard: jax.Array) -> jax.Array:
    """Fetches an offloaded shard in a way that is not merged with the forward pass's fetch."""
    return to_device(lax.optimization_barrier(shard)) if is_offloaded(shard) else shard


def _inputs(saved: dict[int, Any], sinks: dict[int, Any], flags: list[Any]) -> dict[int, Any]:
    """A sink is kept only if it does not vary now, since an outer derivative may need it."""
    return saved | {i: sink for i, sink in sinks.items() if not flags[i].shape[1]}


def checkpointed(
    fn: Consumer,
    operands: Sequence[Any],
    policy: Callable[..., Any] | None,
    prevent_cse: bool,
    is_enclosed: bool,
) -> list[Any]:
    """Calls `fn(*operands)` under `jax.checkpoint`, never saving a weight that it gathered.

    Secondary shards are always saved. `is_enclosed` says that a `scan` or a `remat` is around it.
    """
    treedef, arrays = _flatten(operands)
    has_secondary = any(op.storage and op.storage.comm.secondary for op, _ in treedef.ops)

    def without_weights(primitive: Primitive, *avals: Any, **params: Any) -> Any:
        if primitive is primitives.name_p and params["name"] == SECONDARY:
            return True
        # A gather is one `custom_vjp_call`, which Explicit types follow with a `reshard`.
        is_weight = operation(primitive) in named("custom_vjp_call reshard sharding_constraint")
        return not is_weight and policy is not None and policy(primitive, *avals, **params)

    barrier: Any = prevent_cse or any(treedef.sharded)
    if barrier and any(map(is_offloaded, arrays)):
        # JAX miscounts such a tuple when what encloses the call splits it. A loop needs no barrier.
        barrier = not is_enclosed and tuple(not is_offloaded(x) for x in arrays)
    return jax.checkpoint(
        lambda *arrays: fn(*treedef.build(arrays)),
        policy=without_weights if policy is not None or has_secondary else None,
        prevent_cse=barrier,
    )(*arrays)


def barrier_on_activations(operands: Sequence[Any]) -> list[Any]:
    """Keeps the lazy operands from being gathered before the other operands are known.

    Go on with the returned operands only: the compiler drops from a barrier what nothing reads.
    """
    treedef, arrays = _flatten(operands)
    if not any(treedef.sharded):
        return list(operands)
    plain = {id(x) for x in operands if not is_lazy(x)}
    tied = {i: to_device(x) for i, x in enumerate(arrays) if treedef.sharded[i] or id(x) in plain}
    tied = dict(zip(tied, _join_primals(list(tied.values())), strict=True))
    return treedef.build([tied.get(i, x) for i, x in enumerate(arrays)])


def barrier_cotangents(operands: Sequence[Any]) -> list[Any]:
    """Makes the backward pass finish the gradients of all `operands` before it goes on.

    A scheduler may otherwise put off every reduction of an unreduced gradient until the
    end, or merge them into one.
    """
    treedef, arrays = _flatten(operands)
    floats = {i: x for i, x in enumerate(arrays) if is_inexact(x)}
    joined = dict(zip(floats, _join_tangents(list(floats.values())), strict=True))
    return treedef.build([joined.get(i, x) for i, x in enumerate(arrays)])


@jax.custom_jvp
def _join_tangents(arrays: list[Any]) -> list[Any]:
    return arrays


@functools.partial(_join_tangents.defjvp, symbolic_zeros=True)
def _join_tangents_jvp(primals: tuple[list[Any]], tangents: tuple[list[Any]]) -> tuple[Any, Any]:
    varied = {i: t for i, t in enumerate(tangents[0]) if not isinstance(t, SymbolicZero)}
    joined = lax.optimization_barrier(varied)
    return primals[0], [joined.get(i, t) for i, t in enumerate(tangents[0])]


@jax.custom_jvp
def _join_primals(arrays: list[Any]) -> list[Any]:
    return lax.optimization_barrier(arrays)


@functools.partial(_join_primals.defjvp, symbolic_zeros=True)
def _join_primals_jvp(primals: tuple[list[Any]], tangents: tuple[list[Any]]) -> tuple[Any, Any]:
    return _join_primals(*primals), tangents[0]
