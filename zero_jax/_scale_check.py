"""Refuses gradients of a loss that was not multiplied by its scale.

Their values cannot tell, but the program that made them can, if it is being traced with the
update. It is refused only if it starts a backward pass, and reads no scalar that could be the
scale: users may pass the scale through the host, or write a fixed one as a number.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, Literal, Primitive, Var

from zero_jax._chain_check import check_not_clipped_first
from zero_jax._jaxprs import aval_of, shape_of
from zero_jax._loss_scale import DynamicLossScale, LossScale
from zero_jax._subjaxprs import inner_jaxprs
from zero_jax._trees import PyTree

_CAN_MULTIPLY = (lax.mul_p, lax.div_p, lax.convert_element_type_p, lax.broadcast_in_dim_p)


def check_scale_applied(
    rule: LossScale, state: PyTree, grads: PyTree, params: PyTree, name: str
) -> None:
    """Raises if `grads` are not multiples of the loss scale in `state`, which is that of `name`."""
    first = rule.initial if isinstance(rule, DynamicLossScale) else rule
    if first is None or first <= 1:
        return
    check_not_clipped_first(state, grads, name)
    producers, history = _producers(jax.tree.leaves(grads)), _History()
    inputs = history.follow(_variables(grads), producers.get)
    # A fixed scale may have been folded into another constant, such as one over a batch size.
    if (
        not any(map(_starts_backward_pass, history.eqns))
        or not history.read.isdisjoint(_variables(state.loss_scale))
        or any(map(_is_factor, (inputs | history.constants) - _variables(params)))
        or any(x >= math.sqrt(first) for eqn in history.eqns for x in _constant_factors(eqn))
    ):
        return
    raise ValueError(
        "The optimizer has a loss scale, but these gradients are of a loss that was not "
        f"multiplied by it, so they would come out {first:g} times too small. Multiply the loss "
        "by `zero_jax.metrics(opt_state).loss_scale` inside the function that you differentiate."
    )


class _History:
    """The equations behind some values, at any depth, and the variables that they read."""

    def __init__(self) -> None:
        self.eqns: list[Any] = []
        self.read: set[Var] = set()
        self.constants: set[Var] = set()
        self._inputs: dict[Jaxpr, set[Var]] = {}

    def follow(self, results: Iterable[Any], producer: Callable[[Var], Any]) -> set[Var]:
        """Returns the variables without a producer that `results` are computed from."""
        inputs, seen, waiting = set(), set(), list(results)
        while waiting:
            var = waiting.pop()
            if isinstance(var, Literal) or var in seen:
                continue
            if (eqn := producer(var)) is None:
                inputs.add(var)
                continue
            seen.update(eqn.outvars)
            self.eqns.append(eqn)
            waiting += self._operands_read(eqn)
        self.read |= seen | inputs
        return inputs

    def _operands_read(self, eqn: Any) -> list[Any]:
        bodies = [(x, self._inputs_read(x)) for x in inner_jaxprs(eqn)]
        if not bodies or any(len(body.invars) != len(eqn.invars) for body, _ in bodies):
            return list(eqn.invars)
        return [x for i, x in enumerate(eqn.invars) if any(b.invars[i] in r for b, r in bodies)]

    def _inputs_read(self, body: Jaxpr) -> set[Var]:
        if body not in self._inputs:
            producers = {var: eqn for eqn in body.eqns for var in eqn.outvars}
            self._inputs[body] = self.follow(body.outvars, producers.get)
            self.constants |= self._inputs[body].difference(body.invars)
        return self._inputs[body]


class _Equation(NamedTuple):
    """What is read here of a `JaxprEqn`, for one of a trace that has no jaxpr yet."""

    primitive: Primitive
    params: dict[str, Any]
    source_info: Any
    invars: list[Var | Literal]
    outvars: list[Var]


def _producers(values: Iterable[Any]) -> dict[Var, _Equation]:
    """The equations that lead to `values`. Only the tracers of `jit` and its kin tell theirs."""
    producers, waiting = {}, list(values)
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
    return producers


def _variables(tree: PyTree) -> set[Var]:
    atoms = (getattr(x, "val", None) for x in jax.tree.leaves(tree))
    return {atom for atom in atoms if isinstance(atom, Var)}


def _starts_backward_pass(eqn: Any) -> bool:
    """Only that of a loss has scalar cotangents. One that continues another's may be scaled."""
    transposed = any(x.name == "transpose" for x in eqn.source_info.name_stack.stack)
    scalars = [x for x in eqn.invars if _is_factor(x) and getattr(x, "val", 1) != 0]
    return transposed and 0 < len(scalars) == len(eqn.invars)


def _is_factor(atom: Var | Literal) -> bool:
    """Whether it is one float, or a Python number."""
    aval = aval_of(atom)
    if not hasattr(aval, "dtype") or math.prod(shape_of(atom)) != 1:
        return False
    return aval.weak_type or jnp.issubdtype(aval.dtype, jnp.floating)


def _constant_factors(eqn: Any) -> Iterable[float]:
    if eqn.primitive not in _CAN_MULTIPLY and not any(inner_jaxprs(eqn)):
        return
    for i, atom in enumerate(eqn.invars):
        if isinstance(atom, Literal) and _is_factor(atom) and _is_positive(atom.val):
            divides = eqn.primitive is lax.div_p and i == 1
            yield 1 / float(atom.val) if divides else float(atom.val)


def _is_positive(x: Any) -> bool:
    return np.ndim(x) == 0 and np.isrealobj(x) and 0 < float(x) < math.inf
