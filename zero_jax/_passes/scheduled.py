"""A call that runs as it was scheduled, but is differentiated and batched as it was traced.

The passes drop custom derivatives. A `custom_jvp` would not do, since its rule cannot be batched
when it holds a `custom_vjp`.

`checkify` gets a third program, with no `shard_map`: after one, its errors have an entry for each
device, and its next check fails on their shape.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from zero_jax._jaxpr import compat
from zero_jax._jaxpr.interpret import bind, evaluate, interpret, reinterpret
from zero_jax._jaxpr.subjaxprs import Construct, construct_of


class _Scheduled(Primitive):
    multiple_results = True

    def bind(self, *operands: Any, **params: Any) -> Any:
        # `checkify` instruments the `call_jaxpr` of any primitive, and passes it back like this.
        if "subfuns" in params:
            return params["subfuns"][0].call_wrapped(*operands)
        return super().bind(*operands, **params)

    def is_high(self, *_: Any, **__: Any) -> bool:
        return False  # The lowering expands any hijax operations by itself.


class _LazyJaxpr:
    """Stands for the jaxpr of a function, which is traced only if something reads it."""

    def __init__(self, fn: Callable[..., Any], types: Sequence[Any]):
        self._trace = functools.cache(lambda: jax.make_jaxpr(jax.jit(fn))(*types).jaxpr)

    def __getattr__(self, name: str) -> Any:
        if name not in ("constvars", "invars", "outvars", "eqns", "debug_info"):
            raise AttributeError(name)
        return getattr(self._trace(), name)

    def __repr__(self) -> str:
        return "..."


_scheduled_p = _Scheduled("zero_scheduled")


def call(
    operands: Sequence[Any],
    *,
    scheduled: ClosedJaxpr,
    traced: ClosedJaxpr,
    for_checkify: Callable[..., Sequence[Any]],
) -> list[Any]:
    """Runs one of three programs that take the same operands and have the same results."""
    checked = _LazyJaxpr(for_checkify, traced.in_avals)
    return _scheduled_p.bind(*operands, scheduled=scheduled, traced=traced, call_jaxpr=checked)


def program_of(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """What such a call computes, as it was traced. None for any other equation."""
    return eqn.params["traced"] if eqn.primitive is _scheduled_p else None


def call_with_shard_maps_unchecked(program: ClosedJaxpr, operands: Sequence[Any]) -> list[Any]:
    """Evaluates a program of which `checkify` is to check all but the `shard_map`s."""
    lifted = compat.consts_as_inputs(program)

    def step(eqn: JaxprEqn, args: list[Any]) -> list[Any]:
        if construct_of(eqn) is Construct.SHARD_MAP:
            alone = jax.make_jaxpr(lambda *xs: bind(eqn, xs))(*args)
            return _scheduled_p.bind(*args, scheduled=alone, traced=alone)
        return reinterpret(eqn, args, step)

    return call(
        [*program.consts, *operands],
        scheduled=lifted,
        traced=lifted,
        for_checkify=lambda *args: interpret(lifted, args, step),
    )


@_scheduled_p.def_impl
def _run(*operands: Any, scheduled: ClosedJaxpr, **_: Any) -> list[Any]:
    return evaluate(scheduled, operands)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, traced: ClosedJaxpr, **_: Any) -> Any:
    varied = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def partly(some: dict[int, Any]) -> list[Any]:
        return evaluate(traced, [some.get(i, x) for i, x in enumerate(primals)])

    return jax.jvp(partly, ({i: primals[i] for i in varied},), (varied,))


def _vmap(axis: Any, operands: Sequence[Any], dims: Sequence[int | None], **params: Any) -> Any:
    if all(dim is None for dim in dims):
        results = _scheduled_p.bind(*operands, **params)
        return results, [None] * len(results)
    run = functools.partial(evaluate, params["traced"])
    results = jax.vmap(run, [list(dims)], spmd_axis_name=axis.spmd_name)(list(operands))
    return results, [0] * len(results)


_scheduled_p.def_effectful_abstract_eval(
    lambda *_, traced, **__: (traced.out_avals, traced.effects)
)
mlir.register_lowering(_scheduled_p, mlir.lower_fun(_run))
ad.primitive_jvps[_scheduled_p] = _jvp
batching.fancy_primitive_batchers[_scheduled_p] = _vmap
