"""A call that runs as the overlap passes left it, but is differentiated and batched as traced."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from zero_jax import _passes
from zero_jax._core.memory import is_offloaded
from zero_jax._core.mesh import Axes
from zero_jax._jaxpr import compat
from zero_jax._jaxpr.composite import LazyJaxpr, scheduled_p
from zero_jax._jaxpr.interpret import evaluate, touches_refs
from zero_jax._jaxpr.rewrite import rewrite_bodies
from zero_jax._jaxpr.subjaxprs import containing, notes_in
from zero_jax._passes.activations.summary import Activations
from zero_jax._passes.overlap.buckets import Buckets
from zero_jax._sharding.transfers import is_collective


def scheduled(
    fn: Callable[..., Any],
    axes: Axes,
    *args: Any,
    for_checkify: Callable[..., Any],
    for_grad: Callable[..., Any] | None = None,
) -> Any:
    """Returns `jax.jit(fn)(*args)`, with gathers prefetched and small transfers merged.

    `for_checkify` is the same function with no `shard_map` in it. `for_grad` is the same too, and
    is what a caller's derivative runs, if it is given.
    """
    jitted, (leaves, structure) = jax.jit(fn), jax.tree.flatten(args)
    closed, results = jax.make_jaxpr(jitted, return_shape=True)(*args)
    traced = compat.consts_as_inputs(closed)
    has_refs = traced.effects and containing(touches_refs)(traced.jaxpr)
    if has_refs or any(map(compat.names_axes, traced.effects)):
        return jitted(*args)  # JAX must see its writes, and its collectives over a `vmap`'s axis.
    optimized = None
    if not traced.effects:  # A reordered effect would show.
        optimized = _with_activations_prefetched(traced)
        if not any(map(is_offloaded, leaves)):  # A barrier cannot mix host and device arrays.
            optimized = _overlapped(optimized or traced, axes) or optimized

    def flat(fn: Callable[..., Any], *operands: Any) -> list[Any]:
        return jax.tree.leaves(fn(*jax.tree.unflatten(structure, operands[len(closed.consts) :])))

    outputs = scheduled_p.bind(
        *closed.consts,
        *leaves,
        jaxpr=traced,
        optimized=optimized,
        call_jaxpr=LazyJaxpr(functools.partial(flat, for_checkify), traced.in_avals),
        for_grad=for_grad and jax.jit(functools.partial(flat, for_grad)),
    )
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


def _with_activations_prefetched(call: ClosedJaxpr) -> ClosedJaxpr | None:
    if not any(x.offloaded for x in notes_in(call, Activations)):
        return None
    passes = functools.partial(_passes.run, _passes.OFFLOAD, context=None)
    return rewrite_bodies(_expanded(call), passes, lambda _: True)


def _expanded(call: ClosedJaxpr) -> ClosedJaxpr:
    """The passes must see the transfers within hijax operations."""
    if not call.jaxpr.is_high:
        return call
    return jax.jit(lambda *args: evaluate(call, args)).trace(*call.in_avals).lojax.jaxpr


def _overlapped(call: ClosedJaxpr, axes: Axes) -> ClosedJaxpr | None:
    """Rewrites the body of a `jit`. The call itself stays, so that lowering need not retrace it."""
    call = _expanded(call)

    def is_foreign(eqn: JaxprEqn) -> bool:
        """Whether it is a transfer of another `Zero`, such as that of a teacher within the loss."""
        return is_collective(eqn) and eqn.params["transfers"][0].layout.axes.mesh != axes.mesh

    if containing(is_foreign)(call.jaxpr):
        return None
    buckets = Buckets(call.jaxpr, axes)
    passes = functools.partial(_passes.run, _passes.OVERLAP, context=buckets)
    return rewrite_bodies(call, passes, containing(is_collective))
