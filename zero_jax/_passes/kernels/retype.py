"""Moves a traced kernel to the current mesh, as if it had been traced there.

Under `jax.set_mesh` its types and equations name Auto axes, which a `shard_map` makes Manual.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, new_jaxpr_eqn

from zero_jax._jaxpr.interpret import is_ref, settings


def on_current_mesh(x: Any) -> Any:
    """Takes a param of a `pallas_call`, or of an equation within it."""
    if isinstance(x, jax.NamedSharding):
        return jax.NamedSharding(jax.sharding.get_abstract_mesh(), x.spec)
    if isinstance(x, jax.core.ShapedArray):
        return x.update(sharding=on_current_mesh(x.sharding))
    if is_ref(x):
        return x.update(inner_aval=on_current_mesh(x.inner_aval))
    if isinstance(x, Jaxpr):
        return _jaxpr(x)
    if isinstance(x, ClosedJaxpr):
        return ClosedJaxpr(_jaxpr(x.jaxpr), x.consts)
    if type(x).__name__ in ("GridMapping", "BlockMapping"):
        fields = dataclasses.fields(x)
        return x.replace(**{f.name: on_current_mesh(getattr(x, f.name)) for f in fields})
    return tuple(map(on_current_mesh, x)) if type(x) is tuple else x


def _jaxpr(jaxpr: Jaxpr) -> Jaxpr:
    var = functools.cache(lambda x: type(x)(on_current_mesh(x.aval)))

    def atoms(old: list[Any]) -> list[Any]:
        return [
            Literal(x.val, on_current_mesh(x.aval)) if isinstance(x, Literal) else var(x)
            for x in old
        ]

    def equation(eqn: JaxprEqn) -> JaxprEqn:
        params = {name: on_current_mesh(x) for name, x in eqn.params.items()}
        parts = atoms(eqn.invars), atoms(eqn.outvars), eqn.primitive, params
        with settings(eqn.ctx):
            return new_jaxpr_eqn(*parts, _effects(eqn, var), eqn.source_info)

    return jaxpr.replace(
        constvars=atoms(jaxpr.constvars),
        invars=atoms(jaxpr.invars),
        outvars=atoms(jaxpr.outvars),
        eqns=list(map(equation, jaxpr.eqns)),
        effects=_effects(jaxpr, var),
        debug_info=jaxpr.debug_info,
        **{"consts": jaxpr.consts} if isinstance(jaxpr, ClosedJaxpr) else {},
    )


def _effects(owner: Any, var: Callable[[Var], Var]) -> set[Any]:
    return {
        x.replace(var(x.input)) if isinstance(getattr(x, "input", None), Var) else x
        for x in owner.effects
    }
