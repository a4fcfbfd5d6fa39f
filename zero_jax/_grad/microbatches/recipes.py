"""Computes, while a program is traced, those of its values that are made of constants alone."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from zero_jax._core.trees import is_typed_key
from zero_jax._jaxpr.interpret import Op, interpret, is_ref, run_equations
from zero_jax._jaxpr.primitives import HINTS, named, operation_of
from zero_jax._jaxpr.rewrite import Atom, variables
from zero_jax._jaxpr.subjaxprs import CALLS, CUSTOM_DERIVATIVES, bodies, construct_of, inner_jaxprs

Recipe = Callable[[], Any]
_PLACEMENTS = HINTS | named("device_put pvary")


def recipe_for(
    atom: Atom, producers: Mapping[Var, JaxprEqn], given: Callable[[Var], Recipe | None]
) -> Recipe | None:
    """How to compute a value, if `given` knows all the inputs that it needs."""
    inputs: dict[Var, Recipe] = {}
    needed: set[JaxprEqn] = set()
    pending = variables([atom])
    while pending:
        if (eqn := producers.get(var := pending.pop())) is None:
            if (found := given(var)) is None:
                return None
            inputs[var] = found
        elif eqn not in needed:
            if not _can_run(eqn):
                return None
            needed.add(eqn)
            pending += variables(eqn.invars)
    eqns = [eqn for eqn in dict.fromkeys(producers.values()) if eqn in needed]
    return lambda: run_equations(eqns, {v: f() for v, f in inputs.items()}, [atom], _unsharded)[0]


def recipe_of_constant(value: Any) -> Recipe | None:
    is_known = is_readable(value) if isinstance(value, jax.Array) else not is_ref(jax.typeof(value))
    return (lambda: np.asarray(value)) if is_known else None


def now(recipe: Recipe) -> Any:
    """Runs a recipe on one of this process's devices, whatever is being traced."""
    with jax.core.eval_context(), jax.set_mesh(None), jax.default_device(jax.local_devices()[0]):
        return jax.device_get(jax.jit(recipe)())


def is_readable(x: jax.Array) -> bool:
    return not isinstance(x, jax.core.Tracer) and x.is_fully_addressable and not is_typed_key(x)


def _body(eqn: JaxprEqn) -> ClosedJaxpr | None:
    found = bodies(eqn) if construct_of(eqn) in CALLS | CUSTOM_DERIVATIVES else []
    return found[0].jaxpr if found else None


def _can_run(eqn: JaxprEqn) -> bool:
    if (body := _body(eqn)) is not None:
        return all(map(recipe_of_constant, body.consts)) and all(map(_can_run, body.eqns))
    return not eqn.effects and next(inner_jaxprs(eqn), None) is None


def _unsharded(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    if (body := _body(eqn)) is not None:
        return interpret(body, operands, _unsharded, np.asarray)
    return operands if operation_of(eqn) in _PLACEMENTS else Op.of(eqn)(*operands)
