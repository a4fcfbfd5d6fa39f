"""The pass `route_within_devices`, which has each device run the experts on its own tokens."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from zero_jax._core.mesh import Axes
from zero_jax._jaxpr.dimensions import is_plain_ragged_dot
from zero_jax._jaxpr.interpret import evaluate, interpret, is_integer, source_of
from zero_jax._jaxpr.rewrite import Atom, Region, Writer, flattened, inlinable_body
from zero_jax._jaxpr.slicing import Slicer
from zero_jax._jaxpr.subjaxprs import (
    Construct,
    bodies,
    can_retrace,
    construct_of,
    containing,
    retrace,
)
from zero_jax._passes.experts.blocks import Blocks
from zero_jax._passes.experts.idioms import Idioms, is_by_rows
from zero_jax._passes.experts.routing import Router


def route_within_devices(program: ClosedJaxpr, axes: Axes) -> ClosedJaxpr:
    """Gives each `ragged_dot` a block of rows for each device, and sorts tokens within those."""
    if not containing(is_plain_ragged_dot)(program.jaxpr):
        return program
    has_experts = containing(lambda x: is_plain_ragged_dot(x) or x.primitive is lax.top_k_p)
    has_sorts = containing(lambda eqn: eqn.primitive is lax.sort_p)(program.jaxpr)
    blocks, slicer = Blocks(axes), Slicer()

    def routes(eqn: JaxprEqn) -> bool:
        # `jnp` has its sorts, lookups and integer arithmetic under `jit`.
        has_indices = any(map(_is_index, (*eqn.invars, *eqn.outvars)))
        is_call = construct_of(eqn) is Construct.CALL
        return is_call and (has_indices or has_experts(bodies(eqn)[0].jaxpr.jaxpr))

    @functools.cache
    def rewrite(body: ClosedJaxpr) -> ClosedJaxpr:
        if not has_experts(body.jaxpr):
            return body
        body = _inlined(body, routes)
        sorts_rows = functools.partial(_only_sorts, Idioms(body.eqns), slicer)
        body = _inlined(body, lambda eqn: routes(eqn) or sorts_rows(eqn))
        router = Router(body.eqns, blocks, slicer, has_sorts)

        def step(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
            inner = [x.jaxpr for x in bodies(eqn)]
            with source_of(eqn):
                if not (can_retrace(eqn) and any(has_experts(x.jaxpr) for x in inner)):
                    return router.step(eqn, operands)
                with eqn.ctx.manager:
                    return retrace(
                        eqn, operands, lambda i, xs, _: (evaluate(rewrite(inner[i]), xs), None)
                    )[0]

        traced = jax.make_jaxpr(lambda *args: interpret(body, args, step))(*body.in_avals)
        return Region.of(traced).pruned().as_body_of(traced)

    return rewrite(program)


def _is_index(atom: Atom) -> bool:
    return is_integer(atom) or getattr(atom.aval, "dtype", None) == jnp.bool_


def _inlined(closed: ClosedJaxpr, wanted: Callable[[JaxprEqn], bool]) -> ClosedJaxpr:
    writer = Writer()
    for eqn in closed.eqns:
        if wanted(eqn) and (body := inlinable_body(eqn)) is not None:
            writer.replace(eqn.outvars, writer.call(_inlined(body, wanted), eqn.invars, eqn))
        else:
            writer.add(eqn)
    return writer.region(closed.jaxpr.outvars).as_body_of(closed)


def _only_sorts(idioms: Idioms, slicer: Slicer, eqn: JaxprEqn) -> bool:
    """Whether a `custom_vjp` is `x[order]`, with `g[argsort(order)]` for JAX's own derivative."""
    if construct_of(eqn) is not Construct.CUSTOM_VJP or len(eqn.outvars) != 1:
        return False
    if [*map(is_integer, eqn.invars)] != [False, True] or not bodies(eqn):
        return False
    if not _sorted_by(idioms, eqn.invars[1]) or (rule := slicer.rule(eqn)) is None:
        return False
    if len({x.aval.shape[:1] for x in eqn.invars}) > 1:  # type: ignore[attr-defined]
        return False

    def lookups(closed: ClosedJaxpr) -> list[tuple[Atom, Atom, Atom | None]]:
        """For each result, what it looks up, at which indices, and what those sort."""
        region = flattened(closed.jaxpr, lambda _: True)
        inner = Idioms(region.eqns)
        gathers = (inner.producer(x, "gather") for x in region.results)
        return [
            (x.invars[0], index := inner.index(x.invars[1]), _sorted_by(inner, index))
            for x in gathers
            if x and is_by_rows(x)
        ]

    primal, (x, order, g) = bodies(eqn)[0].jaxpr, rule.jaxpr.invars
    found = [*lookups(primal), *lookups(rule)]
    if len(found) != 3:
        return False
    actual = *found[0][:2], *found[1][:2], found[2][0], found[2][2]
    expected = *primal.jaxpr.invars, x, order, g, order
    return all(a is b for a, b in zip(actual, expected, strict=True))


def _sorted_by(idioms: Idioms, order: Atom) -> Atom | None:
    """What a value is the `argsort` of, if anything."""
    eqn = idioms.producer(order := idioms.source(order), "sort")
    is_order = eqn and idioms.is_argsort(eqn) and order is eqn.outvars[1]
    return idioms.source(eqn.invars[0]) if eqn and is_order else None
