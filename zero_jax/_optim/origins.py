"""Finds the backward passes that run away from the update, and the arguments of a running `jit`.

`jax.monitoring` announces each lowering from within the call that needs it, and an array keeps the
call stack of its making. The names of JAX's functions and variables here are not public. If a
release changes them, nothing is found.
"""

import functools
import itertools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var

from zero_jax._core.trees import is_floating
from zero_jax._jaxpr import compat
from zero_jax._jaxpr.frames import JAX_FOLDER, callers, locals_of
from zero_jax._jaxpr.subjaxprs import containing, equations_in

_GRAD = "value_and_grad_f"

# A place in each running function, from the innermost outwards.
Call = tuple[tuple[types.CodeType, int], ...]


class EagerGrad(NamedTuple):
    """A `jax.grad` outside `jit`: what it differentiates, and the scalars that it multiplies by."""

    params: list[Any]
    factors: frozenset[float]


@functools.cache
def on_lowering(listener: Callable[[], None]) -> None:
    """Has `listener` called whenever JAX has lowered a program."""

    def on_event(event: str, duration_secs: float, **_: Any) -> None:
        if event.endswith("/jaxpr_to_mlir_module_duration"):
            listener()

    jax.monitoring.register_event_duration_secs_listener(on_event)


def backward_pass_being_lowered() -> ClosedJaxpr | EagerGrad | None:
    """A program with a backward pass and its constants as inputs, or the `grad` that is running."""
    if running := [x.f_locals for x in callers() if _is_backward_pass(x.f_code)]:
        params, outermost = locals_of(_GRAD).get("dyn_args"), running[-1]
        if params is None or "jaxpr" not in outermost or "env" not in outermost:
            return None
        factors = _factors(outermost["jaxpr"], outermost["env"])
        return EagerGrad(jax.tree.leaves(params), frozenset(factors))
    program = locals_of("_cached_lowering_to_hlo").get("closed_jaxpr")
    if isinstance(program, ClosedJaxpr) and containing(is_transposed)(program.jaxpr):
        return compat.consts_as_inputs(program)
    return None


def is_transposed(eqn: Any) -> bool:
    return any(x.name == "transpose" for x in eqn.source_info.name_stack.stack)


def running_call() -> Call:
    """The call of a jitted function that is being lowered, if it is one."""
    return _from_jit((x.f_code, x.f_lasti) for x in callers())


def call_behind(array: Any) -> Call:
    """The call that returned an array, if it was a first one. Later calls skip Python."""
    return _from_jit(_stack_of(array))


def is_from_eager_grad(array: Any) -> bool:
    makers = _makers(array)
    return any(x.co_name == _GRAD for x in makers) and any(map(_is_backward_pass, makers))


def is_filled(array: Any) -> bool:
    """Whether `jnp.ones`, `jnp.full` or one of their kin has made an array."""
    return any(x.co_name in ("full", "full_like") for x in _makers(array))


def arguments_behind(values: list[Any]) -> list[Any]:
    """Replaces each argument of a `jit` that is being traced by what it is about to run on."""
    tracers: list[Any] = []
    for frame, caller in itertools.pairwise(callers()):
        if frame.f_code.co_name.startswith("trace_to_jaxpr") and "in_tracers" in frame.f_locals:
            tracers = list(frame.f_locals["in_tracers"])
        # The arguments of `lower` and `eval_shape` only lend their types.
        elif (frame.f_code.co_name, caller.f_code.co_name) == ("_infer_params", "cache_miss"):
            arguments = frame.f_locals.get("dynargs", ())
            if len(arguments) == len(tracers):
                known = dict(zip(map(id, tracers), arguments, strict=True))
                values = [known.get(id(x), x) for x in values]
    return values


def _factors(linear: Jaxpr, values: dict[Var, Any]) -> Iterator[float]:
    for eqn in equations_in(linear):
        divides = eqn.primitive is lax.div_p or eqn.params.get("name") == "true_divide"
        for x in (x.val if isinstance(x, Literal) else values.get(x) for x in eqn.invars):
            is_scalar = isinstance(x, float) or (is_floating(x) and getattr(x, "size", 0) == 1)
            if is_scalar and not isinstance(x, jax.core.Tracer):
                # Read by NumPy, since an operation of JAX's would be lowered, and come back here.
                with jax.transfer_guard_device_to_host("allow"):
                    number = np.asarray(x).item()
                yield 1 / number if divides and number else number


def _is_backward_pass(code: types.CodeType) -> bool:
    return code.co_name.startswith("backward_pass") and code.co_filename.startswith(JAX_FOLDER)


def _makers(array: Any) -> list[types.CodeType]:
    """The functions that were running when an array was made."""
    return [code for code, _ in _stack_of(array)]


def _stack_of(array: Any) -> Call:
    is_real = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    traceback = getattr(array, "traceback", None) if is_real else None
    return tuple(zip(*traceback.raw_frames(), strict=True)) if traceback else ()


def _from_jit(stack: Iterable[tuple[types.CodeType, int]]) -> Call:
    return tuple(itertools.dropwhile(lambda place: place[0].co_name != "cache_miss", stack))
