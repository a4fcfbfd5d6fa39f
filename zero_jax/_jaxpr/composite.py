"""Primitives that stand for a jaxpr, and whose other params say what that jaxpr means."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from zero_jax._jaxpr import compat, two_modes
from zero_jax._jaxpr.interpret import evaluate, interpret, reinterpret
from zero_jax._jaxpr.linear import jvp_of
from zero_jax._jaxpr.rewrite import Region, isolated
from zero_jax._jaxpr.subjaxprs import Construct, bodies, construct_of, containing, rebuild
from zero_jax._jaxpr.two_modes import Versions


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


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: ClosedJaxpr, **_: Any) -> Any:
    return jvp_of(lambda *operands: evaluate(jaxpr, operands), primals, tangents)


class _Scheduled(Composite):
    """Has two more params, which may be left out, for the same function.

    `for_grad` is what reverse mode differentiates. `call_jaxpr` is a `LazyJaxpr` for `checkify` and
    for forward mode. It must have no `shard_map`: after one, the errors of `checkify` have an entry
    for each device, and its next check fails on their shape.
    """

    def __init__(self, name: str):
        super().__init__(name)
        ad.primitive_jvps[self] = self._jvp

    def _jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        if (versions := _versions(**params)) is None:
            fn = params.get("for_grad") or (lambda *xs: evaluate(params["jaxpr"], xs))
            return jvp_of(fn, primals, tangents)
        return two_modes.jvp(versions, primals, tangents, _call_as, _unchecked)

    def _vmap(self, axis: Any, operands: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
        if all(dim is None for dim in dims) or (versions := _versions(**params)) is None:
            return super()._vmap(axis, operands, dims, **params)
        vmap = functools.partial(jax.vmap, in_axes=tuple(dims), spmd_axis_name=axis.spmd_name)
        run = vmap(lambda *xs: evaluate(params["jaxpr"], xs))
        results = _call_as(versions.map(vmap), run, operands)
        return results, [0] * len(results)


scheduled_p = _Scheduled("zero_scheduled")


def _versions(
    jaxpr: ClosedJaxpr, call_jaxpr: Any = None, for_grad: Any = None, **_: Any
) -> Versions | None:
    """None for a call that has only one, or whose effects must run just once."""
    has_rule = containing(lambda eqn: construct_of(eqn) is Construct.CUSTOM_VJP)
    if call_jaxpr is None or jaxpr.effects or not (for_grad or has_rule(jaxpr.jaxpr)):
        return None
    return Versions(for_grad or (lambda *xs: evaluate(jaxpr, xs)), call_jaxpr.function)


def _call_as(versions: Versions, fn: Callable[..., Any], operands: Sequence[Any]) -> list[Any]:
    closed = jax.make_jaxpr(fn)(*operands)
    jaxpr, n_consts = compat.consts_as_inputs(closed), len(closed.consts)
    reverse, plain = versions.map(lambda fn: lambda *xs: fn(*xs[n_consts:]))
    checked = LazyJaxpr(plain, jaxpr.in_avals)
    return scheduled_p.bind(
        *closed.consts, *operands, jaxpr=jaxpr, call_jaxpr=checked, for_grad=reverse
    )


# A `shard_map` that `checkify` does not enter, though the policy of a `remat` does.
_unchecked_p = Composite("zero_unchecked")


def _unchecked(program: ClosedJaxpr) -> ClosedJaxpr:
    """Hides each `shard_map` of a program from `checkify`."""
    holds = containing(lambda eqn: construct_of(eqn) is Construct.SHARD_MAP)

    def hidden(eqn: JaxprEqn) -> JaxprEqn:
        if construct_of(eqn) is Construct.SHARD_MAP:
            return _hidden(eqn)
        if not any(holds(body.jaxpr.jaxpr) for body in bodies(eqn)):
            return eqn
        if compat.hijax_operation(eqn) is not None:
            return _hidden(eqn, scheduled_p)
        return rebuild(eqn, [rewrite(body.jaxpr) for body in bodies(eqn)])

    @functools.cache
    def rewrite(body: ClosedJaxpr) -> ClosedJaxpr:
        return Region(list(map(hidden, body.eqns)), body.jaxpr.outvars).as_body_of(body)

    return rewrite(program)


def _hidden(eqn: JaxprEqn, primitive: Primitive = _unchecked_p) -> JaxprEqn:
    return eqn.replace(primitive=primitive, params={"jaxpr": isolated(eqn)})


def _split_for_remat(policy: Any, unknown: Any, instantiated: Any, eqn: JaxprEqn) -> Any:
    (inner,) = eqn.params["jaxpr"].eqns
    rule = partial_eval.partial_eval_jaxpr_custom_rules[inner.primitive]
    known, staged, *rest = rule(
        policy, unknown, instantiated, inner.replace(eqn.invars, eqn.outvars)
    )
    return known and _hidden(known), staged and _hidden(staged), *rest


partial_eval.partial_eval_jaxpr_custom_rules[_unchecked_p] = _split_for_remat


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
        self.function = fn
        self._trace = functools.cache(lambda: jax.make_jaxpr(jax.jit(fn))(*types).jaxpr)

    def __getattr__(self, name: str) -> Any:
        if name not in ("constvars", "invars", "outvars", "eqns", "debug_info"):
            raise AttributeError(name)
        return getattr(self._trace(), name)

    def __repr__(self) -> str:
        return "..."
