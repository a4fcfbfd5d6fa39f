"""Computes some rows of an initializer's result, and no others."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from zero_jax._jaxpr import compat
from zero_jax._jaxpr.factors import Cut, Factor, factor_of, resized_params
from zero_jax._jaxpr.interpret import bind, run_equations, shape_of
from zero_jax._jaxpr.rewrite import Atom, Region, flattened
from zero_jax._passes.activations.spellings import respelled


class Rows:
    """The rows of a jaxpr's one result, as a function of their indices and the jaxpr's inputs.

    Attributes:
      largest_whole: How many elements the largest array has that must still be computed whole.
    """

    def __init__(self, program: ClosedJaxpr):
        self._program = jax.make_jaxpr(functools.partial(_respelled, program))(*program.in_avals)
        self._region = flattened(self._program.jaxpr, lambda _: True)
        self._length = program.out_avals[0].shape[0]
        self._cuts: dict[Atom, Cut] = {self._region.results[0]: Cut(0)}
        self._factors: dict[JaxprEqn, Factor] = {}
        whole: set[Atom] = set()
        for eqn in reversed(self._region.eqns):
            factor = None if whole.intersection(eqn.outvars) else self._factor(eqn)
            if factor:
                self._factors[eqn] = factor
            cuts = factor.operands if factor else [None] * len(eqn.invars)
            for atom, cut in zip(eqn.invars, cuts, strict=True):
                if isinstance(atom, Var) and not (cut and self._cuts.setdefault(atom, cut) == cut):
                    whole.add(atom)
        made = (x for eqn in self._region.eqns if eqn not in self._factors for x in eqn.outvars)
        self.largest_whole = max((math.prod(shape_of(x)) for x in made), default=0)

    def __call__(self, rows: jax.Array, inputs: list[Any]) -> jax.Array:
        jaxpr, parts = self._program.jaxpr, dict[Var, Any]()
        env = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*self._program.consts, *inputs)))  # noqa: B905

        def read(atom: Atom, cut: Cut | None) -> Any:
            if isinstance(atom, Var) and atom in parts:
                return parts[atom]
            x = atom.val if isinstance(atom, Literal) else env[atom]
            return _take(x, cut, self._length, rows) if cut else x

        for eqn in self._region.eqns:
            if (factor := self._factors.get(eqn)) is None:
                run_equations([eqn], env)
                continue
            operands = list(map(read, eqn.invars, factor.operands))
            params = _params(eqn, factor, operands, len(rows))
            parts.update(zip(eqn.outvars, bind(eqn.replace(params=params), operands), strict=True))
        return read(self._region.results[0], Cut(0))

    def _factor(self, eqn: JaxprEqn) -> Factor | None:
        wanted = {i: self._cuts[x] for i, x in enumerate(eqn.outvars) if x in self._cuts}
        if not wanted or eqn.effects:
            return None
        if eqn.primitive is lax.scan_p:
            factor = _of_scan(eqn, self._length)
        else:
            factor = factor_of(
                eqn, len(eqn.invars) + min(wanted), wanted[min(wanted)], self._length
            )
        return factor if factor and all(factor.results[i] == x for i, x in wanted.items()) else None


def _respelled(program: ClosedJaxpr, *inputs: Any) -> list[Any]:
    def step(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        spelling: Callable[..., Any] | None = respelled(eqn, lambda _: None)
        return jax.tree.leaves(spelling(*operands)) if spelling else bind(eqn, operands)

    jaxpr = program.jaxpr
    region: Region = flattened(jaxpr, lambda _: True)
    env = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*program.consts, *inputs), strict=True))
    return run_equations(region.eqns, env, region.results, step)


def _of_scan(eqn: JaxprEqn, length: int) -> Factor | None:
    """Without a carry, each layer is made from its own key alone."""
    n_consts, n_carry = compat.scan_arity(eqn)
    if n_carry or eqn.params["length"] != length:
        return None
    operands = (None,) * n_consts + (Cut(0),) * (len(eqn.invars) - n_consts)
    return Factor(operands, (Cut(0),) * len(eqn.outvars))


def _params(eqn: JaxprEqn, factor: Factor, operands: list[Any], count: int) -> dict[str, Any]:
    if eqn.primitive is lax.scan_p:
        return eqn.params | {"length": count}
    assert factor.results[0]
    result = factor.results[0].resized(shape_of(eqn.outvars[0]), count)
    return resized_params(eqn, jnp.shape(operands[0]) if operands else (), result)


def _take(x: Any, cut: Cut, length: int, rows: jax.Array) -> jax.Array:
    x = jnp.asarray(x)
    split = x.reshape(*x.shape[: cut.dim], cut.outer, length, cut.inner, *x.shape[cut.dim + 1 :])
    return split[(*[slice(None)] * (cut.dim + 1), rows)].reshape(cut.resized(x.shape, len(rows)))
