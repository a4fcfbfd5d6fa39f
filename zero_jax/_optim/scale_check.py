"""Refuses gradients of a loss that was not multiplied by its scale.

A backward pass in the update's own trace decides alone. Other gradients may have been edited since
their pass, so they are not followed back to it. They are refused if these params have had backward
passes since the optimizer was made, none of which may have had the scale, unless their values show
that they were scaled or made by hand. Once real gradients have been let through, all are, but for
the very results of a program that lacks the scale.
"""

import collections
import gc
import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from zero_jax._core.memory import to_device
from zero_jax._core.padding import Shape
from zero_jax._core.trees import PyTree, flatten, is_inexact
from zero_jax._optim import origins
from zero_jax._optim.chain_check import check_not_clipped_first, outer_arguments
from zero_jax._optim.loss_scaling import DynamicLossScale, LossScale
from zero_jax._optim.scale_analysis import Fact, Scaling, sources
from zero_jax._optim.state import LossScaleState

# A fixed scale may have been folded into another constant, such as one over a batch size.
_LEAST_FOLDED = 4.0

_Shapes = collections.Counter[Shape]


class _Pass(NamedTuple):
    """A backward pass away from the update.

    Attributes:
      arrays: The shapes of what it takes and returns, among which are those of its params.
      scaled: For the shape of each of its gradients, whether one of them may have the scale.
      is_eager: Whether it ran outside `jit`, where it may have had any scale that was read.
      peak: A bound on its gradients' elements, or 0 if none is known.
    """

    arrays: _Shapes
    scaled: dict[Shape, bool]
    is_eager: bool = False
    peak: float = 0.0

    def verdicts(self, shapes: _Shapes) -> list[bool]:
        """Whether its gradients may have the scale, if it is a pass of params with these shapes."""
        if not shapes <= self.arrays:
            return []
        own = [scaled for shape, scaled in self.scaled.items() if shape in shapes]
        # Those of each example or device have one more dimension.
        return own or [scaled for shape, scaled in self.scaled.items() if shape[1:] in shapes]


class ScaleCheck:
    """The check of one optimizer, which is called `name` in errors. It only ever raises."""

    def __init__(self, rule: LossScale, name: str):
        self._name, self._is_dynamic = name, isinstance(rule, DynamicLossScale)
        self._first = (rule.initial if isinstance(rule, DynamicLossScale) else rule) or 1
        self._scaling = Scaling(self._first, min(self._first, _LEAST_FOLDED))
        self._reads, self._is_decided = LossScaleState._reads, False
        self._passes: list[_Pass] = []
        self._programs: list[ClosedJaxpr] = []  # Not analyzed until an update needs them.
        self._by_call: dict[origins.Call, ClosedJaxpr | None] = {}
        # The params of an update that was compiled with nothing to judge by. It will run no Python.
        self._unjudged: _Shapes | None = None
        if self.is_needed:
            origins.on_lowering(_note_lowering)
            _checks.add(self)

    @property
    def is_needed(self) -> bool:
        return self._first > 1

    def __call__(self, state: PyTree, grads: PyTree, params: PyTree) -> None:
        """Raises if `grads` are not multiples of the loss scale in `state`."""
        if not self.is_needed:
            return
        check_not_clipped_first(state, grads, self._name)
        if self._are_unscaled(grads, params, state.loss_scale._current):
            raise _refusal(self._first)

    def witness(self, grads: PyTree, params: PyTree) -> Callable[[PyTree], None]:
        """Notes the gradients of `zero.value_and_grad` as they are traced.

        The function that it returns takes them once the call is over, when they may have values.
        """
        if self._is_decided or not self.is_needed:
            return lambda _: None
        facts, leaves = self._scaling.of_tracers(grads, params), flatten(grads)[0]
        scaled = _by_shape((x.array.shape, facts[x.path]) for x in leaves if x.path in facts)
        position = len(self._passes)
        self._passes.append(found := _Pass(_shapes(_floats(grads)), scaled, peak=math.inf))

        def measure(values: PyTree) -> None:
            if not self._is_decided and not _is_traced(values):
                self._passes[position] = found._replace(peak=_peak(_floats(values)))

        return measure

    def note(self, found: ClosedJaxpr | origins.EagerGrad) -> bool:
        """Notes a backward pass, and returns whether a compiled update would get it unscaled."""
        if isinstance(found, ClosedJaxpr) and (call := origins.running_call()):
            # The results of two programs that one loop has called cannot be told apart.
            self._by_call[call] = None if call in self._by_call else found
        if self._is_decided:
            return False
        if isinstance(found, origins.EagerGrad):
            scaled = any(x >= min(self._first, _LEAST_FOLDED) for x in found.factors)
            shapes = _shapes(found.params)
            # Each of its operations is lowered on its own.
            if (eager := _Pass(shapes, dict.fromkeys(shapes, scaled), True)) not in self._passes:
                self._passes.append(eager)
        else:
            self._programs.append(found)
        if self._unjudged is None or not (passes := self._all_unscaled(self._unjudged)):
            return False
        # With no values to confirm it, a pass of a larger model is not taken for one of this.
        return any(x.scaled.keys() <= self._unjudged.keys() for x in passes)

    def _are_unscaled(self, grads: PyTree, params: PyTree, scale: Any) -> bool:
        paths = {leaf.path for leaf in flatten(grads)[0] if is_inexact(leaf.value)}
        scaling = (
            Scaling(self._first, math.sqrt(self._first)) if self._is_dynamic else self._scaling
        )
        # `MultiSteps` and its kin call the update within a `cond`, which hides what came before.
        calls, is_scaled_here = [(grads, params), *outer_arguments()], False
        for arguments in calls:
            facts = [
                x for path, x in scaling.of_tracers(*arguments, scale).items() if path in paths
            ]
            if own := [x.scaled for x in facts if x.cotangent]:
                if all(own):
                    self._decide()
                return not all(own)
            is_scaled_here |= bool(facts) and all(x.scaled for x in facts)
        if is_scaled_here:
            return False
        if self._is_dynamic and not _is_traced(scale) and float(scale) < _LEAST_FOLDED:
            return False
        given = ([x.array for x in flatten(tree)[0] if x.path in paths] for tree, _ in calls)
        found = (origins.arguments_behind(_floats(sources(arrays))) for arrays in given)
        values = next((x for x in found if not _is_traced(x)), None)
        shapes = _shapes(_floats(grads))
        if self._were_returned_unscaled(shapes, values or []):
            return True
        return not self._is_decided and self._came_unscaled(
            shapes, values, _is_traced(calls[-1][0])
        )

    def _were_returned_unscaled(self, shapes: _Shapes, values: list[Any]) -> bool:
        """Whether they are small, and straight from the first call of a program with no scale."""
        programs = filter(None, {self._by_call.get(origins.call_behind(x)) for x in values})
        lacks = any(not all(self._pass_of(x).verdicts(shapes)) for x in programs)
        return lacks and _peak(values) < math.sqrt(self._first)

    def _came_unscaled(self, shapes: _Shapes, values: list[Any] | None, is_compiled: bool) -> bool:
        """Judges gradients from elsewhere. `values` are they, or what the trace made them of."""
        # JAX announces nothing of a pass whose operations it had all compiled before.
        is_eager = any(map(origins.is_from_eager_grad, values or ()))
        if is_eager and not any(x.is_eager and x.verdicts(shapes) for x in self._passes):
            self._passes.append(_Pass(shapes, dict.fromkeys(shapes, False), is_eager=True))
        passes = self._all_unscaled(shapes)
        if self._is_decided or values == []:
            return False
        if values is None or not (peak := _peak(values)):
            if is_compiled and not passes:
                self._unjudged = shapes
            return is_compiled and bool(passes)
        if not math.isfinite(peak) or (not is_eager and all(map(_is_made_by_hand, values))):
            return False
        # An array that a pass took may have held the scale, so the values must be small as well.
        bound = 1 if is_eager else max((x.peak for x in passes), default=0) or 1
        if passes and peak < bound * math.sqrt(self._first):
            return True
        self._decide()  # Or a run could be refused once its gradients had shrunk.
        return False

    def _all_unscaled(self, shapes: _Shapes) -> list[_Pass]:
        """The passes of params with these shapes, or none if any of them may have had the scale."""
        while self._programs:
            self._passes.append(self._pass_of(self._programs.pop()))
        passes = [x for x in self._passes if x.verdicts(shapes)]
        was_read = self._reads != LossScaleState._reads
        # A gradient without the scale may serve another end, so one with it settles the matter.
        if any(all(x.verdicts(shapes)) or (x.is_eager and was_read) for x in passes):
            self._decide()
            return []
        return passes

    def _pass_of(self, program: ClosedJaxpr) -> _Pass:
        outputs = [getattr(x, "shape", ()) for x in program.out_avals]
        arrays = _shapes(program.in_avals) | _shapes(program.out_avals)
        return _Pass(
            arrays, _by_shape(zip(outputs, self._scaling.of_results(program), strict=True))
        )

    def _decide(self) -> None:
        """From now on, a pass that lacks the scale is taken to serve another end."""
        self._is_decided, self._passes, self._programs = True, [], []


_checks: weakref.WeakSet[ScaleCheck] = weakref.WeakSet()


def _note_lowering() -> None:
    if not _checks or (found := origins.backward_pass_being_lowered()) is None:
        return
    if objecting := [weakref.ref(check) for check in list(_checks) if check.note(found)]:
        gc.collect()  # An optimizer that is no longer in use has no say.
    for check in filter(None, (ref() for ref in objecting)):
        check._unjudged = None  # If the pass serves another end, it may be run again.
        raise _refusal(check._first, "An update for these params has been compiled. ")


def _refusal(scale: float, context: str = "") -> ValueError:
    return ValueError(
        f"{context}The optimizer has a loss scale, but these gradients are of a loss that was not "
        f"multiplied by it, so they would come out {scale:g} times too small. Multiply the whole "
        "loss by `zero_jax.metrics(opt_state).loss_scale` inside the function that you "
        "differentiate, and leave it to the optimizer to divide. A scale that is written as a "
        "number cannot always be seen outside `jit`, so read a fixed one from there too."
    )


def _by_shape(results: Iterable[tuple[Shape, Fact]]) -> dict[Shape, bool]:
    gradients = [(shape, fact.scaled) for shape, fact in results if fact.cotangent]
    scaled = {shape for shape, is_scaled in gradients if is_scaled}
    return {shape: shape in scaled for shape, _ in gradients}


def _shapes(arrays: Iterable[Any]) -> _Shapes:
    return collections.Counter(getattr(x, "shape", ()) for x in arrays)


def _floats(tree: PyTree) -> list[Any]:
    return [x for x in jax.tree.leaves(tree) if is_inexact(x)]


def _peak(arrays: list[Any]) -> float:
    """The largest magnitude of any element."""
    # An optimizer may be traced, as by `cond`, on gradients that it closes over.
    with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
        peaks = [float(jnp.abs(to_device(x)).max(initial=0)) for x in arrays]
    return float(np.max(peaks, initial=0))


def _is_made_by_hand(array: Any) -> bool:
    return origins.is_filled(array) if isinstance(array, jax.Array) else np.unique(array).size < 2


def _is_traced(tree: PyTree) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))
