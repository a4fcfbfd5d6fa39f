"""Finds the backward passes that run away from the update, and the arguments of a running `jit`.

`jax.monitoring` announces each lowering from within the call that needs it, and an array keeps the
call stack of its making. The names of JAX's functions and variables here are not public. If a
release changes them, nothing is found.
"""

import itertools
import os
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var

from zero_jax._core.trees import is_floating
from zero_jax._jaxpr.frames import INSTALLED, JAX_FOLDER, callers, locals_of
from zero_jax._jaxpr.subjaxprs import containing, equations_in

_GRAD, _CALL = "value_and_grad_f", "_pjit_call_impl_python"
_COPYING = "array", "asarray", "device_put", "make_array_from_callback"
_RANDOM = os.path.join(JAX_FOLDER, "_src", "random")


class Site(NamedTuple):
    """A line of the user's code."""

    file: str
    function: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class EagerGrad(NamedTuple):
    """A `jax.grad` outside `jit`.

    Attributes:
      params: What it differentiates with respect to.
      linear: The program that it transposes.
      factors: The scalars that it multiplies by.
      divisors: Those that it divides by.
    """

    params: list[Any]
    linear: Jaxpr
    factors: list[float]
    divisors: list[float]


def on_lowering(listener: Callable[[], None]) -> None:
    """Has `listener` called whenever JAX has lowered a program."""

    def on_event(event: str, duration_secs: float, **_: Any) -> None:
        if event.endswith("/jaxpr_to_mlir_module_duration"):
            listener()

    jax.monitoring.register_event_duration_secs_listener(on_event)


def program_being_lowered() -> ClosedJaxpr | None:
    program = locals_of("_cached_lowering_to_hlo").get("closed_jaxpr")
    return program if isinstance(program, ClosedJaxpr) else None


def is_in_backward_pass() -> bool:
    """Whether one is running outside `jit`, where each of its operations is lowered on its own."""
    return any(_is_backward_pass(x.f_code) for x in callers())


def running_grad() -> EagerGrad | None:
    *_, outermost = (x.f_locals for x in callers() if _is_backward_pass(x.f_code))
    params = locals_of(_GRAD).get("dyn_args")
    if params is None or "jaxpr" not in outermost or "env" not in outermost:
        return None
    scalars = list(_scalars(outermost["jaxpr"], outermost["env"]))
    # Read by NumPy, since an operation of JAX's would be lowered, and come back here.
    with jax.transfer_guard_device_to_host("allow"):
        numbers = [(np.asarray(x).item(), divides) for x, divides in scalars]
    return EagerGrad(
        jax.tree.leaves(params),
        outermost["jaxpr"],
        [x for x, divides in numbers if not divides],
        [x for x, divides in numbers if divides and x],
    )


def is_transposed(eqn: Any) -> bool:
    return any(x.name == "transpose" for x in eqn.source_info.name_stack.stack)


def has_backward_pass(program: ClosedJaxpr) -> bool:
    return containing(is_transposed)(program.jaxpr)


def running_site() -> Site | None:
    return _site((x.f_code, x.f_lasti) for x in callers())


def site_of(array: Any) -> Site | None:
    """The line that made an array."""
    return _site(_stack_of(array))


def running_arguments() -> list[Any]:
    """Those of the jitted function that is being lowered, or none if that is ahead of time."""
    return list(locals_of(_CALL).get("args", ()))


def running_call(lowered: ClosedJaxpr) -> tuple[ClosedJaxpr, list[Any]]:
    """The program that is being lowered, and its arguments, which are None if ahead of time."""
    # The lowering has dropped the inputs that nothing reads, so take the call's own program.
    program, arguments = locals_of(_CALL).get("jaxpr"), running_arguments()
    if isinstance(program, ClosedJaxpr) and len(arguments) == len(program.in_avals):
        return program, arguments
    return lowered, [None] * len(lowered.in_avals)


def is_concrete(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray) and not isinstance(x, jax.core.Tracer)


def is_from_eager_grad(array: Any) -> bool:
    makers = _makers(array)
    return any(x.co_name == _GRAD for x in makers) and any(map(_is_backward_pass, makers))


def is_computed(array: Any) -> bool:
    """Whether a program has made an array, which was not just drawn or copied from the host."""
    makers = _makers(array)
    return bool(makers) and not any(
        x.co_name in _COPYING or x.co_filename.startswith(_RANDOM) for x in makers
    )


def is_from_users_program(array: Any) -> bool:
    """Whether a compiled function that the user has called has returned an array."""
    makers = _makers(array)
    inner = list(itertools.takewhile(lambda x: x.co_filename.startswith(INSTALLED), makers))
    # Only a first call passes through JAX's Python.
    names = {x.co_qualname.rpartition("<locals>.")[2] for x in inner[-2:]}
    return bool(makers) and (not inner or bool(names & {"cache_miss", "Compiled.__call__"}))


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


def _scalars(linear: Jaxpr, values: dict[Var, Any]) -> Iterator[tuple[Any, bool]]:
    """Each scalar that a linear program reads, and whether it divides by it."""
    for eqn in equations_in(linear):
        divides = eqn.primitive is lax.div_p or eqn.params.get("name") == "true_divide"
        for x in (x.val if isinstance(x, Literal) else values.get(x) for x in eqn.invars):
            is_scalar = isinstance(x, float) or (is_floating(x) and getattr(x, "size", 0) == 1)
            if is_scalar and not isinstance(x, jax.core.Tracer):
                yield x, divides


def _is_backward_pass(code: types.CodeType) -> bool:
    return code.co_name.startswith("backward_pass") and code.co_filename.startswith(JAX_FOLDER)


def _makers(array: Any) -> list[types.CodeType]:
    """The functions that were running when an array was made."""
    return [code for code, _ in _stack_of(array)]


def _stack_of(array: Any) -> list[tuple[types.CodeType, int]]:
    traceback = getattr(array, "traceback", None) if is_concrete(array) else None
    return list(zip(*traceback.raw_frames(), strict=True)) if traceback else []


def _site(stack: Iterable[tuple[types.CodeType, int]]) -> Site | None:
    for code, offset in stack:
        if not code.co_filename.startswith(INSTALLED):
            line = next((line for _, end, line in code.co_lines() if offset < end), None)
            return Site(code.co_filename, code.co_name, line or 0)
    return None
