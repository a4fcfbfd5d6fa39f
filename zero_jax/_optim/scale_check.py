"""Refuses gradients of a loss that was not multiplied by its scale.

A backward pass in the update's own program decides alone. Other gradients go before a `Judge`, and
an update that is compiled for them is stopped as soon as that has new doubts.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Var

from zero_jax._core.trees import Path, PyTree, flatten, has_tracers, is_inexact, strip_variables
from zero_jax._jaxpr.checked import checked_identity
from zero_jax._optim import backward_passes, origins
from zero_jax._optim.backward_passes import History, Pass, Results, Shapes, shapes_of
from zero_jax._optim.chain_check import check_not_clipped_first, outer_arguments
from zero_jax._optim.clipping import inexact_leaves
from zero_jax._optim.foreign_gradients import Given, Judge, peak
from zero_jax._optim.loss_scaling import DynamicLossScale, LossScale
from zero_jax._optim.scale_analysis import (
    GRADIENTS,
    NUMBER,
    Fact,
    Scaling,
    are_from_backward_pass,
    sources,
)
from zero_jax._optim.scale_values import KnownScales, is_among, value_of
from zero_jax._optim.state import LossScaleState, SkipNonfiniteState, ZeroState

# The gradients, params and state of this update and of each of optax's around it.
_Calls = list[tuple[PyTree, PyTree, PyTree]]
_Passes = Callable[[float], bool]  # Whether a constant passes for the scale.


class ScaleCheck:
    """The check of one optimizer, which is called `name` in errors."""

    def __init__(self, rule: LossScale, name: str):
        self._name, self._is_dynamic = name, isinstance(rule, DynamicLossScale)
        self._first = (rule.initial if isinstance(rule, DynamicLossScale) else rule) or 1
        if self.is_needed:
            self._scales = KnownScales(self._first, self._is_dynamic)
            self._history = History(self._scales)
            self._judge = Judge(self._history, self._is_dynamic)

    @property
    def is_needed(self) -> bool:
        return self._first > 1

    def __call__(self, state: PyTree, grads: PyTree, params: PyTree) -> tuple[PyTree, PyTree]:
        """Returns the state and the gradients to go on with, or raises if those lack the scale."""
        if not self.is_needed or state.loss_scale is None:
            return state, grads
        check_not_clipped_first(state, grads, self._name)
        # `MultiSteps` and its kin call the update within a `cond`, which hides what came before.
        calls = [(grads, params, state), *outer_arguments()]
        paths = {leaf.path for leaf in flatten(grads)[0] if is_inexact(leaf.value)}
        shapes = shapes_of(inexact_leaves(grads))
        scale = state.loss_scale._current
        self._scales.current = current = value_of(_scale_behind(calls))
        passes = self._scales.include_number
        if follows := self._is_dynamic and has_tracers(scale):
            passes = functools.partial(is_among, scales={current or 0})
        assumption = _Assumption(self, shapes, passes)
        facts = list(_facts(Scaling(passes), calls, paths))
        if self._is_scaled_here(calls, facts):
            assumption.is_proven = True
            waits = not _is_certain(passes, calls, paths)
            if follows and current:
                scale = _applied(scale, current, calls, facts)
        else:
            given = self._given(calls, paths)
            if given and self._judge.refuses(shapes, given):
                raise self._refusal(self._history.report(shapes))
            assumption.can_look, waits = given is not None, given is None
            if has_tracers(state.loss_scale) and state.loss_scale._ticket:
                state.loss_scale._ticket.condition = assumption
        if waits:
            checked = iter(_gradients_p.bind(*inexact_leaves(grads), assumption=assumption))
            grads = jax.tree.map(lambda x: next(checked) if is_inexact(x) else x, grads)
        # The ticket stays behind, or the update's own caches would depend on it.
        return state._replace(loss_scale=LossScaleState(scale, *state.loss_scale[1:])), grads

    def witness(self, grads: PyTree, params: PyTree) -> Callable[[PyTree, PyTree], None]:
        """Notes the gradients of `zero.value_and_grad` as they are traced.

        The function that it returns takes the same after the call, when they may have values.
        """
        facts = Scaling(self._scales.include_number).of_tracers(grads, params)
        results = Results.of((x.array, facts.get(x.path, Fact())) for x in flatten(grads)[0])
        found = Pass(results, origins.running_site(), [], took_scale=None, peak=math.inf)
        self._history.add(found)

        def measure(grads: PyTree, params: PyTree) -> None:
            if results.gradients.keys() - results.scaled and not has_tracers(grads):
                found.peak = peak(inexact_leaves(grads))
                found.inputs = backward_passes.references(inexact_leaves(params))

        return measure

    def _is_scaled_here(self, calls: _Calls, found: list[list[Fact]]) -> bool:
        """Whether the open trace may apply the scale. Raises if it has a pass without it."""
        is_scaled = False
        for (grads, _, _), facts in zip(calls, found, strict=True):
            if self._has_scaled_pass(facts):
                return True
            is_scaled |= _are_scaled(facts)
            # A pass that starts from an array, and not from a loss, may have the scale in that.
            if not is_scaled and are_from_backward_pass(inexact_leaves(grads)):
                if self._is_dynamic and not self._scales.has_been_read:
                    raise self._refusal()
                is_scaled = True
        return is_scaled

    def _has_scaled_pass(self, facts: list[Fact]) -> bool:
        if any(x.cotangent and not x.scaled for x in facts):
            raise self._refusal()
        return any(x.cotangent for x in facts)

    def _given(self, calls: _Calls, paths: set[Path]) -> Given | None:
        """The values that the update is about to run on, unless its trace has none behind it."""
        for grads, params, state in calls:
            given = {id(x.array): x.array for x in flatten(grads)[0] if x.path in paths}
            arrays = [
                x for x in inexact_leaves(sources([*given.values()])) if x.ndim or id(x) in given
            ]
            if not has_tracers(arrays := origins.arguments_behind(arrays)):
                own = _own(calls, state)
                scale, norm = origins.arguments_behind(
                    strip_variables([own.loss_scale._current, own.grad_norm])
                )
                return Given(
                    arrays,
                    origins.arguments_behind(inexact_leaves(params)),
                    self._first if has_tracers(scale) else scale,
                    0.0 if has_tracers(norm) else norm,
                    is_compiled=has_tracers(calls[-1]),
                )
        return None

    def _refusal(self, lines: Sequence[str] = ()) -> ValueError:
        which = (
            f" The backward pass at {' and '.join(lines)} lacks it, and they may be from there. If "
            "it serves another end, scale its loss all the same and divide its gradients yourself, "
            "or take it before you make the optimizer."
        )
        return ValueError(
            "The optimizer has a loss scale, but these gradients are of a loss that was not "
            f"multiplied by it, so they would come out {self._first:g} times too small. Multiply "
            "the whole loss by `zero_jax.metrics(opt_state).loss_scale` inside the function that "
            "you differentiate, and leave it to the optimizer to divide. Pass in the current "
            "one, as the scalar that it is: within an array or folded into another number, it "
            "cannot be seen." + (which if lines else "")
        )


@dataclasses.dataclass(eq=False)
class _Assumption:
    """That of a compiled update: that its params have no new backward pass without the scale.

    Attributes:
      passes: Whether a constant passes for the scale in it.
      can_look: Whether its trace saw the gradients, so that another trace can judge the next.
      is_proven: Whether its program has turned out to hold a scaled pass of its own.
    """

    check: ScaleCheck
    shapes: Shapes
    passes: _Passes
    can_look: bool = False
    is_proven: bool = False

    def holds(self) -> bool:
        return self.is_proven or not self.check._judge.doubts(self.shapes, self.can_look)

    def enforce(self) -> None:
        if not self.can_look and not self.holds():
            raise self.check._refusal(self.check._history.report(self.shapes))


def _facts(scaling: Scaling, calls: _Calls, paths: set[Path]) -> Iterator[list[Fact]]:
    for grads, params, _ in calls:
        found = scaling.of_tracers(grads, params, calls[0][2].loss_scale._current)
        yield [fact for path, fact in found.items() if path in paths]


def _is_certain(passes: _Passes, calls: _Calls, paths: set[Path]) -> bool:
    """Whether the trace applies the scale whatever its arguments are."""
    return any(map(_are_scaled, _facts(Scaling(passes, lambda _: False), calls, paths)))


def _applied(scale: jax.Array, current: float, calls: _Calls, found: list[list[Fact]]) -> jax.Array:
    """The scale that the loss has. A constant or an argument may stay behind the state's."""
    facts = itertools.chain.from_iterable(found)
    factors = frozenset().union(*(x.factors for x in facts if x.cotangent))
    if factors == {NUMBER}:
        return jnp.full_like(scale, current)
    behind = sources(inexact_leaves([grads for grads, _, _ in calls]))
    inputs = [
        x for x in behind if isinstance(var := getattr(x, "val", None), Var) and var in factors
    ]
    values = map(value_of, origins.arguments_behind(inputs))
    equal = [x for x, value in zip(inputs, values, strict=True) if is_among(value or 0, {current})]
    if len(equal) != 1 or len(inputs) != len(factors):
        return scale
    given = equal[0].astype(scale.dtype)
    return jnp.where((given > 0) & (given < jnp.inf), given, scale)


def _scale_behind(calls: _Calls) -> Any:
    """The scale that the update is about to run on, or a tracer."""
    scales = [_own(calls, state).loss_scale._current for _, _, state in calls]
    scales = origins.arguments_behind(strip_variables(scales))
    return next((x for x in scales if not has_tracers(x)), scales[0])


def _own(calls: _Calls, state: PyTree) -> Any:
    """The optimizer's state within that of one of the calls."""
    return next(filter(_has_scale, jax.tree.leaves(state, _has_scale)), calls[0][2])


def _are_scaled(facts: list[Fact]) -> bool:
    """Where some gradients come from a backward pass, the others are those of frozen params."""
    facts = [x for x in facts if x.cotangent] or facts
    return bool(facts) and all(x.scaled for x in facts)


def _check_program(program: ClosedJaxpr, assumption: _Assumption) -> None:
    """The whole program shows what the update's trace could not: its caller, and its arguments."""
    facts = Scaling(assumption.passes, assumption.check._scales.include).of_operands(
        origins.running_call(program), lambda x: x.params.get("assumption") is assumption
    )
    assumption.is_proven |= assumption.check._has_scaled_pass(facts)
    # A program that is compiled ahead of time is held to it when it is called.
    if origins.running_arguments():
        assumption.enforce()


_gradients_p = checked_identity(GRADIENTS, _check_program)


def _has_scale(state: Any) -> bool:
    return isinstance(state, ZeroState | SkipNonfiniteState) and state.loss_scale is not None
