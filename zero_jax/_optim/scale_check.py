"""Refuses gradients of a loss that was not multiplied by its scale.

Their values cannot tell, but the program that made them can: the one that is being traced with the
update, the one whose call returned them, or else those that `zero.value_and_grad` has shown. Users
may pass the scale through the host, or write a fixed one as a number. So a gradient is refused only
if nothing that could be the scale multiplies it.
"""

import collections
import graphlib
import math
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Primitive, Var

from zero_jax._core.memory import to_device
from zero_jax._core.padding import Shape
from zero_jax._core.trees import Leaf, Path, PyTree, flatten, is_inexact
from zero_jax._jaxpr.analysis import Analysis, forwarded
from zero_jax._jaxpr.composite import Composite
from zero_jax._jaxpr.interpret import aval_of, shape_of
from zero_jax._jaxpr.primitives import HINTS, named, operation_of
from zero_jax._jaxpr.rewrite import is_barrier, variables
from zero_jax._jaxpr.subjaxprs import bodies
from zero_jax._optim.chain_check import check_not_clipped_first, follows_another, outer_arguments
from zero_jax._optim.loss_scaling import DynamicLossScale, LossScale
from zero_jax._optim.origins import (
    BackwardPrograms,
    arguments_behind,
    is_from_eager_grad,
    is_transposed,
)
from zero_jax._optim.state import LossScaleState

_COPIES = HINTS | named("broadcast_in_dim convert_element_type reshape squeeze stage")
_SUMS = named("add add_any concatenate dynamic_update_slice scatter-add sub")
_ENTRIES = named("dynamic_slice gather slice split unstack")
_POWERS = named("exp2 pow shift_left")
# A fixed scale may have been folded into another constant, such as one over a batch size.
_LEAST_FOLDED = 4.0
# How much a cast to bfloat16 may change a norm.
_ROUNDING = 2.0**-8

# A param's last key and shape. The keys before it depend on what holds the params.
_Key = tuple[Path, Shape]
# How many arrays have each shape and dtype.
_Types = collections.Counter[tuple[Shape, Any]]


class ScaleCheck:
    """The check of one optimizer, which is called `name` in errors. It only ever raises."""

    def __init__(self, rule: LossScale, name: str):
        self._rule, self._name = rule, name
        self._first = (rule.initial if isinstance(rule, DynamicLossScale) else rule) or 1
        # For each program that `witness` saw: its params, and those with unscaled gradients.
        self._seen: set[tuple[frozenset[_Key], frozenset[_Key]]] = set()
        # The norms of the last unscaled gradients that were taken outside `jit`.
        self._last: dict[_Key, list[float]] = {}
        self._programs = BackwardPrograms(listens=self.is_needed)
        self._reads = LossScaleState._reads

    @property
    def is_needed(self) -> bool:
        return self._first > 1

    def witness(self, grads: PyTree, params: PyTree) -> Callable[[PyTree], None]:
        """Notes gradients as they are traced, for an update that is in another program.

        The function that it returns takes them once the call is over, when they may have values.
        """
        # Outside `jit`, a dynamic scale of any size may be a constant of this program.
        found = self._are_scaled(grads, params, min(self._first, _LEAST_FOLDED))
        unscaled = _keys(leaf for leaf in flatten(grads)[0] if found.get(leaf.path) is False)
        if found:
            self._seen.add((_keys(flatten(grads)[0]), unscaled))

        def measure(values: PyTree) -> None:
            if unscaled and not _is_traced(values):
                self._last = _norms(values, unscaled)

        return measure

    def __call__(self, state: PyTree, grads: PyTree, params: PyTree) -> None:
        """Raises if `grads` are not multiples of the loss scale in `state`."""
        if not self.is_needed:
            return
        check_not_clipped_first(state, grads, self._name)
        scale, *_ = state.loss_scale  # Not by name, which would count as the user's reading it.
        if self._are_unscaled(state, grads, params, scale):
            raise ValueError(
                "The optimizer has a loss scale, but these gradients are of a loss that was not "
                f"multiplied by it, so they would come out {self._first:g} times too small. "
                "Multiply the whole loss by `zero_jax.metrics(opt_state).loss_scale` inside the "
                "function that you differentiate, and leave it to the optimizer to divide."
            )

    def _are_unscaled(self, state: PyTree, grads: PyTree, params: PyTree, scale: Any) -> bool:
        is_dynamic, leaves = isinstance(self._rule, DynamicLossScale), flatten(grads)[0]
        least = math.sqrt(self._first) if is_dynamic else min(self._first, _LEAST_FOLDED)
        # `MultiSteps` and its kin call the update within a `cond`, which hides what came before.
        calls = (grads, params), *outer_arguments()
        for arguments in calls:
            found = self._are_scaled(*arguments, least, scale)
            if own := [found[leaf.path] for leaf in leaves if leaf.path in found]:
                return not all(own)
        if is_dynamic and not isinstance(scale, jax.core.Tracer) and scale < _LEAST_FOLDED:
            return False
        paths = {leaf.path for leaf in leaves if is_inexact(leaf.value)}
        for arguments in calls[:1] if follows_another(state) else calls:
            given = ([x.array for x in flatten(tree)[0] if x.path in paths] for tree in arguments)
            if self._were_made_unscaled(*map(arguments_behind, given)):
                return True
        growth = self._growth(grads)
        if growth.size and np.allclose(growth, 1, rtol=_ROUNDING):
            return True
        if growth.size and np.all(growth >= math.sqrt(self._first if _is_traced(scale) else scale)):
            return False  # They have been scaled since.
        # A gradient without the scale may serve another end, so one with it settles the matter.
        keys = _keys(leaves)
        verdicts = [keys & unscaled for known, unscaled in self._seen if keys <= known]
        return bool(verdicts) and all(verdicts)

    def _were_made_unscaled(self, grads: list[Any], params: list[Any]) -> bool:
        """Whether any of `grads` came straight from a backward pass that had no scale.

        An array that the pass took may have held the scale, so the values must be small as well.
        """
        return self._lack_the_scale(grads, params) and _are_below(grads, math.sqrt(self._first))

    def _lack_the_scale(self, grads: list[Any], params: list[Any]) -> bool:
        behind = self._programs.behind
        for program in {*map(behind, grads)} - {None}:
            made = ({id(x): x for x in xs if behind(x) is program} for xs in (grads, params))
            if self._has_unscaled(program, *(_count_types(x.values()) for x in made)):
                return True
        # An eager backward pass leaves no program, but nobody can apply a scale without reading it.
        if not isinstance(self._rule, DynamicLossScale) or self._reads != LossScaleState._reads:
            return False
        return any(map(is_from_eager_grad, grads))

    def _has_unscaled(self, program: Any, grads: _Types, params: _Types) -> bool:
        """Whether a program has too few results that may have the scale, for it to make `grads`."""
        inputs = [_Fact(scaled=_is_scalar(x)) for x in program.jaxpr.invars]
        facts = _Scaling(self._first, min(self._first, _LEAST_FOLDED)).run(program, inputs)
        results = list(zip(program.out_avals, facts, forwarded(program), strict=True))
        harmless = _count_types(x for x, fact, _ in results if fact.scaled or not fact.cotangent)
        # `nnx.jit` returns the params too, which have the same types.
        passed_on = _count_types(x for x, _, source in results if source is not None)
        return bool(grads - (harmless - (passed_on & params)))

    def _growth(self, grads: PyTree) -> np.ndarray:
        """How many times as large gradients are as the last unscaled ones, if both are at hand."""
        if not self._last or _is_traced(grads):
            return np.empty(0)
        pairs = (
            zip(x, self._last[key], strict=False) for key, x in _norms(grads, self._last).items()
        )
        return np.array([new / old for each in pairs for new, old in each if 0 < old < math.inf])

    def _are_scaled(
        self, grads: PyTree, params: PyTree, least: float, scale: Any = None
    ) -> dict[Path, bool]:
        """Whether each gradient may have the scale, for those whose backward pass is in sight."""
        analysis = _Scaling(self._first, least)
        facts = dict.fromkeys(_variables(params), _Fact())
        facts |= dict.fromkeys(_variables(scale), _Fact(scaled=True, is_scale=True))

        def read(atom: Var | Literal) -> _Fact:
            if isinstance(atom, Literal):
                return _Fact()
            return facts.get(atom, _Fact(scaled=_is_scalar(atom)))

        for eqn in _equations_behind(jax.tree.leaves(grads)):
            found = analysis.step(eqn, list(map(read, eqn.invars)))
            for var, fact in zip(eqn.outvars, found, strict=True):
                facts.setdefault(var, fact)
        return {
            leaf.path: fact.scaled
            for leaf in flatten(grads)[0]
            for fact in map(read, _variables(leaf.value))
            if fact.cotangent
        }


def _keys(leaves: Iterable[Leaf]) -> frozenset[_Key]:
    return frozenset((leaf.path[-1:], leaf.shape) for leaf in leaves if is_inexact(leaf.value))


def _norms(grads: PyTree, keys: Container[_Key]) -> dict[_Key, list[float]]:
    norms = collections.defaultdict(list)
    # An optimizer may be traced, as by `cond`, on gradients that it closes over.
    with jax.ensure_compile_time_eval(), jax.transfer_guard_device_to_host("allow"):
        for leaf in flatten(grads)[0]:
            if is_inexact(leaf.value) and (key := (leaf.path[-1:], leaf.shape)) in keys:
                norms[key].append(float(jnp.abs(to_device(leaf.array)).sum(dtype=jnp.float32)))
    return dict(norms)


def _count_types(arrays: Iterable[Any]) -> _Types:
    return collections.Counter((x.shape, x.dtype) for x in arrays if hasattr(x, "dtype"))


def _are_below(arrays: list[Any], limit: float) -> bool:
    known = (x for x in arrays if isinstance(x, jax.Array) and not _is_traced(x))
    with jax.ensure_compile_time_eval(), jax.transfer_guard_device_to_host("allow"):
        return all(float(jnp.abs(to_device(x)).max(initial=0)) < limit for x in known)


def _is_traced(tree: PyTree) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


class _Fact(NamedTuple):
    """What is known about a value.

    Attributes:
      cotangent: Whether it comes from the backward pass of a loss.
      scaled: Whether it may be a multiple of the scale.
      is_scale: Whether it is the scale in the optimizer's state.
      is_one: Whether it is the number 1, with which a backward pass starts.
    """

    cotangent: bool = False
    scaled: bool = False
    is_scale: bool = False
    is_one: bool = False


class _Scaling(Analysis[_Fact]):
    """Takes a constant for the scale if it is `first`, or enlarges a cotangent `least` times."""

    def __init__(self, first: float, least: float):
        self._first, self._least = first, least

    def constant(self) -> _Fact:
        return _Fact()

    def join(self, a: _Fact, b: _Fact) -> _Fact:
        return _sum([a, b])

    def step(self, eqn: Any, facts: list[_Fact]) -> list[_Fact]:
        if isinstance(eqn.primitive, Composite):
            return self.run(eqn.params["jaxpr"], facts)
        if is_barrier(eqn):
            return facts
        op, is_call = operation_of(eqn), bool(bodies(eqn))
        if not is_call and op not in _COPIES | named("div mul neg"):
            return self.transfer(eqn, facts)
        on_scalars, numbers = all(map(_is_scalar, eqn.invars)), list(map(_number, eqn.invars))
        is_backward = on_scalars or any(fact.cotangent for fact in facts)
        for i, (atom, number) in enumerate(zip(eqn.invars, numbers, strict=True)):
            factor = 1 / number if number and (op, i) == (lax.div_p, 1) else number
            if factor == self._first or (is_backward and factor >= self._least):
                facts[i] = _Fact(scaled=True)
            elif number == 1:
                facts[i] = _Fact(is_one=True)
            # Only the backward pass of a loss starts from a scalar.
            is_seed = (on_scalars and i == 0) or (is_call and facts[i].is_one and _is_scalar(atom))
            if is_seed and is_transposed(eqn) and (number or isinstance(atom, Var)):
                facts[i] = _Fact(cotangent=True, scaled=facts[i].scaled)
        return super().step(eqn, facts)

    def transfer(self, eqn: JaxprEqn, facts: list[_Fact]) -> list[_Fact]:
        op = operation_of(eqn)
        fact = _Fact(any(x.cotangent for x in facts), any(x.scaled for x in facts))
        if op in _COPIES or all(x.is_one for x in facts or [fact]):
            fact = facts[0]
        elif op in _SUMS:
            fact = _sum(facts)
        elif op is lax.div_p and not facts[1].cotangent:
            is_number = _number(eqn.invars[1]) > 0
            scaled = fact.scaled if is_number else facts[0].scaled
            fact = _Fact(fact.cotangent, scaled and not (fact.cotangent and facts[1].is_scale))
        elif op in _POWERS | _ENTRIES:
            is_float = jnp.issubdtype(aval_of(eqn.outvars[0]).dtype, jnp.floating)
            is_scalar = _is_scalar(eqn.outvars[0]) and (is_float or op in _POWERS)
            fact = _Fact(facts[0].cotangent, facts[0].scaled or (is_scalar and not fact.cotangent))
        return [fact if _is_numeric(var) else _Fact() for var in eqn.outvars]


def _sum(terms: list[_Fact]) -> _Fact:
    """A sum of cotangents is scaled only if each of them is."""
    if cotangents := [fact for fact in terms if fact.cotangent]:
        return _Fact(True, all(fact.scaled for fact in cotangents))
    return _Fact(scaled=any(fact.scaled for fact in terms))


class _Equation(NamedTuple):
    """What is read here of a `JaxprEqn`, for one of a trace that has no jaxpr yet."""

    primitive: Primitive
    params: dict[str, Any]
    source_info: Any
    invars: list[Var | Literal]
    outvars: list[Var]


def _equations_behind(values: Iterable[Any]) -> list[_Equation]:
    """The equations that lead to `values`, in order. Only tracers of `jit` and its kin tell any."""
    producers: dict[Var, _Equation] = {}
    waiting = list(values)
    while waiting:
        parent: Any = getattr(waiting.pop(), "parent", None)
        operands = getattr(parent, "in_tracers", None)
        if operands is not None and parent.outvars[0] not in producers:
            atoms = [x.val for x in operands]
            eqn = _Equation(
                parent.primitive, parent.params, parent.source_info, atoms, parent.outvars
            )
            producers.update(dict.fromkeys(eqn.outvars, eqn))
            waiting += operands
    needs = {
        eqn.outvars[0]: [producers[x].outvars[0] for x in variables(eqn.invars) if x in producers]
        for var, eqn in producers.items()
        if var is eqn.outvars[0]
    }
    return [producers[var] for var in graphlib.TopologicalSorter(needs).static_order()]


def _variables(tree: PyTree) -> list[Var]:
    return variables(x.val for x in jax.tree.leaves(tree) if hasattr(x, "val"))


def _is_numeric(atom: Var | Literal) -> bool:
    """Masks and random keys are not, so a step count that makes a key cannot pass for the scale."""
    return jnp.issubdtype(getattr(aval_of(atom), "dtype", bool), jnp.number)


def _is_scalar(atom: Var | Literal) -> bool:
    return _is_numeric(atom) and math.prod(shape_of(atom)) == 1


def _number(atom: Var | Literal) -> float:
    """The value of a finite, real literal, and 0 for anything else."""
    is_real = isinstance(atom, Literal) and _is_scalar(atom) and np.isrealobj(atom.val)
    number = float(np.asarray(atom.val).item()) if is_real else 0.0  # type: ignore[union-attr]
    return number if math.isfinite(number) else 0.0
