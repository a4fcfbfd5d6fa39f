"""A call that runs as the overlap passes left it, but is differentiated and batched as traced."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from zero_jax import _passes
from zero_jax._core.mesh import Axes
from zero_jax._grad.ordered_effects import check_ordered_effects
from zero_jax._jaxpr import compat
from zero_jax._jaxpr.composite import LazyJaxpr, scheduled_p
from zero_jax._jaxpr.interpret import evaluate, touches_refs
from zero_jax._jaxpr.rewrite import rewrite_bodies
from zero_jax._jaxpr.subjaxprs import containing, notes_in
from zero_jax._passes.activations.relay import is_relay
from zero_jax._passes.activations.summary import Activations
from zero_jax._passes.offload.moves import is_on_host
from zero_jax._passes.overlap.buckets import Buckets
from zero_jax._sharding.transfers import is_collective


def scheduled(
    fn: Callable[..., Any],
    axes: Axes,
    *args: Any,
    for_checkify: Callable[..., Any],
    for_grad: Callable[..., Any] | None = None,
    on_disk: bool = False,
    is_driven: bool = False,
) -> Any:
    """Returns `jax.jit(fn)(*args)`, with gathers prefetched and small transfers merged.

    `for_checkify` is the same function with no `shard_map` in it. `for_grad` is the same too, and
    is what a caller's derivative runs, if it is given. `on_disk` says that host memory stands for
    files, whose reads are timed as the program runs. A call that `is_driven` is never lowered
    whole.
    """
    # Shardy's time is quadratic in the operands and results of a call.
    jitted = jax.jit(fn, inline=compat.INLINE_WHEN_LOWERED)
    leaves, structure = jax.tree.flatten(args)
    closed, results = jax.make_jaxpr(jitted, return_shape=True)(*args)
    traced = compat.consts_as_inputs(closed)
    if not is_driven:
        check_ordered_effects(traced)
    has_refs = traced.effects and containing(touches_refs)(traced.jaxpr)
    if has_refs or any(map(compat.names_axes, traced.effects)):
        return jitted(*args)  # JAX must see its writes, and its collectives over a `vmap`'s axis.
    optimized = _optimized(traced, axes, on_disk)
    if on_disk:
        outputs = evaluate(optimized or traced, [*closed.consts, *leaves])
        return jax.tree.unflatten(jax.tree.structure(results), outputs)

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


def _optimized(traced: ClosedJaxpr, axes: Axes, on_disk: bool) -> ClosedJaxpr | None:
    """Runs the passes that a call needs, or returns None if it needs none."""
    call, backend = traced, axes.backend
    is_paced = backend.separate_host_memory and not on_disk
    fetches, stores = (any(map(is_on_host, x)) for x in (call.jaxpr.invars, call.jaxpr.outvars))

    def run(passes: Any, context: Any) -> ClosedJaxpr:
        rewrite = functools.partial(_passes.run, passes, context=context)
        return rewrite_bodies(_expanded(call), rewrite, lambda _: True)

    if not call.effects and not on_disk and containing(is_relay)(call.jaxpr):
        call = run(_passes.LOSSES, None)
    if not on_disk and any(x.offloaded for x in notes_in(call, Activations)):
        call = run(_passes.ACTIVATION_OFFLOAD, None)
    if stores:
        call = run(_passes.GRADIENT_OFFLOAD, not on_disk)
    if (fetches or stores) and is_paced:
        call = run(_passes.WEIGHT_OFFLOAD, backend)
    if not call.effects and not on_disk:  # A reordered effect would show.
        call = _overlapped(call, axes) or call
    if stores and is_paced:
        call = run(_passes.AFTER_OVERLAP, backend)
    if call is not traced and not call.effects and not on_disk:
        call = run(_passes.REGIONS, axes)
    return None if call is traced else call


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
