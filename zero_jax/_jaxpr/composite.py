"""Primitives that stand for a jaxpr, and whose other params say what that jaxpr means."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from zero_jax._jaxpr import compat
from zero_jax._jaxpr.interpret import evaluate, interpret, reinterpret
from zero_jax._jaxpr.rewrite import isolated
from zero_jax._jaxpr.subjaxprs import Construct, construct_of


class Composite(Primitive):
    """Runs its param `jaxpr`, or an `optimized` form of it. `grad` and `vmap` inline the first.

    A `custom_jvp` would not do, since its rule cannot be batched when it holds a `custom_vjp`.
    """

    multiple_results = True

    def __init__(self, name: str):
        super().__init__(name)
        self.def_impl(_run)
        self.def_effectful_abstract_eval(lambda *_, jaxpr, **__: (jaxpr.out_avals, jaxpr.effects))
        mlir.register_lowering(self, mlir.lower_fun(_run))
        ad.primitive_jvps[self] = _jvp
        batching.fancy_primitive_batchers[self] = self._vmap

    def bind(self, *operands: Any, **params: Any) -> Any:
        # `checkify` instruments the `call_jaxpr` of any primitive, and passes it back like this.
        if "subfuns" in params:
            return params["subfuns"][0].call_wrapped(*operands)
        return super().bind(*operands, **params)

    def is_high(self, *_: Any, **__: Any) -> bool:
        return False  # The lowering expands any hijax operations by itself.

    def _vmap(self, axis: Any, operands: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
        if all(dim is None for dim in dims):
            results = self.bind(*operands, **params)
            return results, [None] * len(results)
        run = functools.partial(evaluate, params["jaxpr"])
        results = jax.vmap(run, [list(dims)], spmd_axis_name=axis.spmd_name)(list(operands))
        return results, [0] * len(results)


def _run(*operands: Any, jaxpr: ClosedJaxpr, optimized: Any = None, **_: Any) -> list[Any]:
    return evaluate(optimized or jaxpr, operands)


def _jvp(
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    jaxpr: ClosedJaxpr,
    for_grad: Any = None,
    **_: Any,
) -> Any:
    varied = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def partly(some: dict[int, Any]) -> list[Any]:
        operands = [some.get(i, x) for i, x in enumerate(primals)]
        return for_grad(*operands) if for_grad else evaluate(jaxpr, operands)

    return jax.jvp(partly, ({i: primals[i] for i in varied},), (varied,))


# `checkify` sees its param `call_jaxpr`, which must have no `shard_map`: after one, its errors have
# an entry for each device, and its next check fails on their shape.
scheduled_p = Composite("zero_scheduled")


def call_with_shard_maps_unchecked(program: ClosedJaxpr, operands: Sequence[Any]) -> list[Any]:
    """Evaluates a program of which `checkify` is to check all but the `shard_map`s."""
    # `jit` does not donate an input that nothing reads, and users may still hold such a metric.
    jaxpr, used = partial_eval.dce_jaxpr(compat.consts_as_inputs(program).jaxpr, True)
    lifted, read = compat.closed(jaxpr), itertools.compress([*program.consts, *operands], used)

    def step(eqn: JaxprEqn, args: list[Any]) -> list[Any]:
        if construct_of(eqn) is Construct.SHARD_MAP:
            return scheduled_p.bind(*args, jaxpr=isolated(eqn))
        return reinterpret(eqn, args, step)

    checked = LazyJaxpr(lambda *args: interpret(lifted, args, step), lifted.in_avals)
    return scheduled_p.bind(*read, jaxpr=lifted, call_jaxpr=checked)


class LazyJaxpr:
    """Stands for the jaxpr of a function, which is traced only if something reads it."""

    def __init__(self, fn: Callable[..., Any], types: Sequence[Any]):
        self._trace = functools.cache(lambda: jax.make_jaxpr(jax.jit(fn))(*types).jaxpr)

    def __getattr__(self, name: str) -> Any:
        if name not in ("constvars", "invars", "outvars", "eqns", "debug_info"):
            raise AttributeError(name)
        return getattr(self._trace(), name)

    def __repr__(self) -> str:
        return "..."
