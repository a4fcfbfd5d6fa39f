"""Reads the order that a jaxpr imposes on its equations."""

from jax.extend.core import Var, jaxprs_in_params


def does(eqn, primitive):
    inner = jaxprs_in_params(eqn.params)
    return eqn.primitive.name == primitive or any(does(x, primitive) for j in inner for x in j.eqns)


def waits(jaxpr, waiter, awaited):
    """For each equation that does `waiter`, how many that do `awaited` must run before it."""
    ancestors, counts = {}, []
    for eqn in jaxpr.eqns:
        before = set().union(*(ancestors.get(x, ()) for x in eqn.invars if isinstance(x, Var)))
        if does(eqn, waiter):
            counts.append(len(before))
        ancestors.update(
            dict.fromkeys(eqn.outvars, before | {eqn} if does(eqn, awaited) else before)
        )
    return counts
