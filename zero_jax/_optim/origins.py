"""Finds the call that made an array: an eager `jax.grad`, or the first call of a jitted function.

An array keeps the call stack of its making, and `jax.monitoring` announces each lowering from
within that same stack. The names of JAX's functions and variables here are not public. If a release
changes them, no origin is found.
"""

import functools
import inspect
import itertools
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from zero_jax._jaxpr import compat
from zero_jax._jaxpr.subjaxprs import containing

# A place in each running function, from the innermost outwards.
_Stack = tuple[tuple[types.CodeType, int], ...]


class BackwardPrograms:
    """Remembers the programs with a backward pass that `jit` lowers while this object lives."""

    def __init__(self, *, listens: bool) -> None:
        self._by_stack: dict[_Stack, ClosedJaxpr | None] = {}
        if listens:
            _listening().add(self)

    def add(self, stack: _Stack, program: ClosedJaxpr | None) -> None:
        # The results of two programs that one loop has called cannot be told apart.
        self._by_stack[stack] = None if stack in self._by_stack else program

    def behind(self, array: Any) -> ClosedJaxpr | None:
        """The program whose first call returned `array`, with its constants as inputs."""
        return self._by_stack.get(_from_jit(_stack_of(array)))


def is_from_eager_grad(array: Any) -> bool:
    names = {code.co_name for code, _ in _stack_of(array)}
    return "value_and_grad_f" in names and any(x.startswith("backward_pass") for x in names)


def is_transposed(eqn: Any) -> bool:
    return any(x.name == "transpose" for x in eqn.source_info.name_stack.stack)


def arguments_behind(values: list[Any]) -> list[Any]:
    """Replaces each argument of a `jit` that is being traced by what it is about to run on."""
    tracers: list[Any] = []
    for frame, caller in itertools.pairwise(_frames()):
        if frame.f_code.co_name.startswith("trace_to_jaxpr") and "in_tracers" in frame.f_locals:
            tracers = list(frame.f_locals["in_tracers"])
        # The arguments of `lower` and `eval_shape` only lend their types.
        elif (frame.f_code.co_name, caller.f_code.co_name) == ("_infer_params", "cache_miss"):
            arguments = frame.f_locals.get("dynargs", ())
            if len(arguments) == len(tracers):
                known = dict(zip(map(id, tracers), arguments, strict=True))
                values = [known.get(id(x), x) for x in values]
    return values


@functools.cache
def _listening() -> weakref.WeakSet[BackwardPrograms]:
    jax.monitoring.register_event_duration_secs_listener(_on_event)
    return weakref.WeakSet()


def _on_event(event: str, duration_secs: float, **_: Any) -> None:
    if not event.endswith("/jaxpr_to_mlir_module_duration") or not _listening():
        return
    frames = list(_frames())
    lowering = (x.f_locals for x in frames if x.f_code.co_name == "_cached_lowering_to_hlo")
    program: Any = next(lowering, {}).get("closed_jaxpr")
    if stack := _from_jit((x.f_code, x.f_lasti) for x in frames):
        is_backward = isinstance(program, ClosedJaxpr) and containing(is_transposed)(program.jaxpr)
        for programs in list(_listening()):
            programs.add(stack, compat.consts_as_inputs(program) if is_backward else None)


def _frames() -> Iterator[types.FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _stack_of(array: Any) -> _Stack:
    is_real = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    traceback = getattr(array, "traceback", None) if is_real else None
    return tuple(zip(*traceback.raw_frames(), strict=True)) if traceback else ()


def _from_jit(stack: Iterable[tuple[types.CodeType, int]]) -> _Stack:
    """What lies outside the innermost call of `jit`. Later calls skip Python, and leave nothing."""
    return tuple(itertools.dropwhile(lambda place: place[0].co_name != "cache_miss", stack))
