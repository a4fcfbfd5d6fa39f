"""How the supported JAX versions differ in their jaxprs."""

import dataclasses
import inspect
from collections.abc import Container, Sequence
from typing import Any

import jax
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, Effect, Jaxpr, JaxprEqn, take_current_trace
from jax.interpreters import partial_eval

# The older compiler for CPUs keeps a float32 copy of what a loop stacks.
CPU_STORES_BFLOAT16 = jax.__version_info__ >= (0, 12)
# For `jit`'s `inline`: a call stays in the jaxpr, and is gone once lowered. Older JAX keeps it.
INLINE_WHEN_LOWERED: Any = jax.Inline.JAX_LATE if hasattr(jax, "Inline") else False


def closed(jaxpr: Jaxpr | ClosedJaxpr | jax.stages.Traced) -> ClosedJaxpr:
    """Attaches empty constants to a bare jaxpr. Newer JAX has one class for both kinds."""
    if isinstance(jaxpr, jax.stages.Traced):
        return jaxpr.jaxpr
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def hijax_operation(eqn: JaxprEqn) -> Any:
    """The `HiPrim` that an equation applies, or None. JAX is moving its operations to these."""
    return eqn.params.get("_prim") if eqn.primitive.name == "call_hi_primitive" else None


def is_batched_custom_vjp(eqn: JaxprEqn) -> bool:
    """Under `jax_custom_vjp3`, older JAX has `vmap` wrap the call in an operation of its own."""
    inner = getattr(hijax_operation(eqn), "prim", None)
    return jax.__version_info__ < (0, 11) and type(inner).__name__ == "CustomVJPTraced"


def has_been_differentiated(custom_vjp: JaxprEqn) -> bool:
    """Whether JAX keeps the structure of its residuals. A hijax operation never does."""
    try:
        return "out_trees" in custom_vjp.params and bool(custom_vjp.params["out_trees"]())
    except linear_util.StoreException:
        return False


def closure_size(custom_derivative: JaxprEqn) -> int:
    """How many of an equation's first operands its function closed over."""
    if (operation := hijax_operation(custom_derivative)) is None:
        params = custom_derivative.params
        return params["num_consts"] + _hidden_closure_size(params.get("fwd_jaxpr_thunk"))
    return len(jax.tree.leaves(operation.in_avals[0])) if jax.__version_info__ >= (0, 11) else 0


def _hidden_closure_size(forward: Any) -> int:
    """Under `vmap`, only a `custom_vjp`'s forward rule still tells a closure from its operands.

    Finding that out by differentiating would leave the rule broken, in plain JAX too.
    """
    function = getattr(forward, "f", forward)
    if not inspect.isfunction(function) or not function.__globals__["__name__"].startswith("jax."):
        return 0
    known = inspect.getclosurevars(function).nonlocals
    inner = known.get("fwd_jaxpr_thunk") or known.get("fwd") or known.get("fn")
    return known.get("num_consts", 0) + _hidden_closure_size(inner)


def dependent_outputs(pull_back: Any) -> list[int]:
    """The outputs of a function that returns a list, for which `jax.vjp` has found a derivative."""
    if hasattr(pull_back, "out_nzs"):
        return [i for i, depends in enumerate(pull_back.out_nzs) if depends]
    return [i for i, is_zero in enumerate(pull_back.fun.args[1]) if not is_zero]


def only_for_outputs(pull_back: Any, outputs: Container[int]) -> Any:
    """What `jax.vjp` would have returned if, of its `dependent_outputs`, only these were."""
    # The arguments of the partial function that a `VJP` holds, in JAX 0.10 to 0.12.
    spec, is_zero, linear, *rest = pull_back.fun.args
    used = [i in outputs for i in dependent_outputs(pull_back)]
    linear, _ = partial_eval.dce_jaxpr(linear, used, instantiate=True)
    is_zero = type(is_zero)(i not in outputs for i in range(len(is_zero)))
    fun = type(pull_back.fun)(pull_back.fun.func, spec, is_zero, linear, *rest)
    return dataclasses.replace(pull_back, fun=fun)


def names_axes(effect: Effect) -> bool:
    """Whether an effect only says that a collective uses an axis. JAX does not export its class."""
    return type(effect).__name__ == "NamedAxisEffect"


def is_ordered(effect: Effect) -> bool:
    """Whether an effect takes a token. JAX does not export the set of those that do."""
    return "Ordered" in type(effect).__name__


def has_side_effects(x: JaxprEqn | ClosedJaxpr) -> bool:
    return not all(map(names_axes, x.effects))


def has_new_remat() -> bool:
    """Whether `jax.checkpoint` is the hijax one, which will be the only one."""
    return jax.config.values.get("jax_remat3", True)


def is_threefry_partitionable(eqn: JaxprEqn) -> bool:
    with eqn.ctx.manager:
        return jax.config.values.get("jax_threefry_partitionable", True)


def equations_so_far() -> list[JaxprEqn]:
    """Within `make_jaxpr`, what it has traced until now. JAX has no public name for this."""
    with take_current_trace() as trace:
        return trace.frame.get_eqns()


def scan_arity(eqn: JaxprEqn) -> tuple[int, int]:
    """Returns how many constants and how many carries a `scan` equation has."""
    if "ft_in" in eqn.params:
        consts, carry, _ = eqn.params["ft_in"].unpack()
        return len(consts), len(carry)
    return eqn.params["num_consts"], eqn.params["num_carry"]


def consts_as_inputs(closed_jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """Returns a jaxpr without constants, which takes them ahead of its other inputs."""
    jaxpr = closed_jaxpr.jaxpr
    return closed(jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars]))


def with_constants(jaxpr: Jaxpr, consts: Sequence[Any]) -> ClosedJaxpr:
    """Undoes `consts_as_inputs`."""
    if ClosedJaxpr is not Jaxpr:
        jaxpr = jaxpr.replace(
            constvars=jaxpr.invars[: len(consts)], invars=jaxpr.invars[len(consts) :]
        )
    return ClosedJaxpr(jaxpr, consts)


def varying_axes(shard_map: JaxprEqn, aval: Any) -> tuple[str, ...]:
    """The axes along which a value within a `shard_map` may differ between devices."""
    axes = manual_axes(shard_map)
    return tuple(
        sorted(axes & aval.manual_axis_type.varying if shard_map.params["check_vma"] else axes)
    )


def manual_axes(eqn: JaxprEqn) -> frozenset[str]:
    """Returns the axes that a `shard_map` equation makes manual."""
    return eqn.params["newly_manual_axes" if "newly_manual_axes" in eqn.params else "manual_axes"]
