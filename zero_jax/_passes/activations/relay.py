"""Runs a tiled loss once: its backward loop computes the logits anyway, and can give the loss too.

A backward pass returns only cotangents. So each tile also takes a *blank*, an array of zeros, and
gives its result as that blank's cotangent. After differentiation the program reads:

    losses     = first_made(forward_loop(x), blank)
    dx, dblank = backward_loop(x, dlosses)
    dx         = made_again(dx, blank, dblank)

`read_relayed` puts `dblank` in the place of `losses`, which leaves the forward loop dead. Where
that pass does not run, both marks are identities on their first operand.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, Var
from jax.interpreters import ad, batching, mlir

from zero_jax._jaxpr.graph import Graph
from zero_jax._jaxpr.rewrite import Writer, flattened, rewrite_bodies, variables
from zero_jax._jaxpr.subjaxprs import containing


def _mark(name: str) -> Primitive:
    mark = Primitive(name)
    mark.def_impl(lambda x, *_: x)
    mark.def_abstract_eval(lambda x, *_: x)
    mlir.register_lowering(mark, lambda _, x, *__: [x])
    ad.primitive_jvps[mark] = lambda primals, tangents: (mark.bind(*primals), tangents[0])
    # No pass reads a batched program, so it needs no mark.
    batching.fancy_primitive_batchers[mark] = lambda _, args, dims: (args[0], dims[0])
    return mark


_first_made_p, _made_again_p = _mark("zero_first_made"), _mark("zero_made_again")


class Relay(NamedTuple):
    """How a loop gives its results in the backward pass.

    Attributes:
      use: An equation and the position of an operand that is tiled and has a cotangent.
      idle: The results that have none, such as metrics.
    """

    use: tuple[JaxprEqn, int]
    idle: frozenset[Var]

    def through_blanks(self, results: list[Var], values: list[Any], blanks: list[Any]) -> list[Any]:
        """A tile's results. Idle ones go around the rule, which would fill in zero cotangents."""
        is_idle = [x in self.idle for x in results]
        given = [
            lax.stop_gradient(x) if idle else x for idle, x in zip(is_idle, values, strict=True)
        ]
        triples = zip(is_idle, values, relayed(given, blanks), strict=True)
        return [x if idle else through for idle, x, through in triples]


def with_blanks(x: jax.Array, types: Sequence[Any]) -> tuple[jax.Array, list[jax.Array]]:
    """Makes a blank for each result of a loop. JAX differentiates them if it does its input `x`."""

    def forward(x: jax.Array) -> tuple[Any, Any]:
        blanks = list(map(jnp.zeros_like, types))
        return (x, blanks), blanks

    def backward(blanks: list[jax.Array], cotangents: Any) -> tuple[jax.Array]:
        dx, dblanks = cotangents
        for blank, dblank in zip(blanks, dblanks, strict=True):
            dx = _made_again_p.bind(dx, blank, dblank)
        return (dx,)

    call = jax.custom_vjp(lambda x: forward(x)[0])
    call.defvjp(forward, backward)
    return call(x)


@jax.custom_vjp
def relayed(results: list[jax.Array], blanks: list[jax.Array]) -> list[jax.Array]:
    """A tile's results, which are also the cotangents of its blanks."""
    return results


relayed.defvjp(
    lambda results, blanks: (results, results), lambda results, cotangents: (cotangents, results)
)


def first_made(result: jax.Array, blank: jax.Array) -> jax.Array:
    return _first_made_p.bind(result, blank)


def is_relay(eqn: JaxprEqn) -> bool:
    return eqn.primitive in (_first_made_p, _made_again_p)


def read_relayed(program: ClosedJaxpr, context: None) -> ClosedJaxpr:
    """Has what reads a forward loop's results wait for the backward loop's, and read those."""
    region = flattened(program.jaxpr, is_relay)
    by_blank = {x.invars[1]: x.invars[2] for x in region.eqns if x.primitive is _made_again_p}
    marked = (x for x in region.eqns if x.primitive is _first_made_p and x.invars[1] in by_blank)
    substitutes = {x.outvars[0]: by_blank[x.invars[1]] for x in marked}
    behind, _ = Graph(region.eqns).backward_slice(substitutes.values(), lambda _: True)
    if not substitutes.keys().isdisjoint(x for eqn in behind for x in eqn.outvars):
        substitutes = {}  # The backward loop needs the results.

    writer, late, waiting = Writer(), [], set(substitutes)
    for eqn in region.eqns:
        if not waiting.isdisjoint(variables(eqn.invars)):
            waiting.update(eqn.outvars)
            late.append(eqn)
        elif is_relay(eqn):
            writer.replace(eqn.outvars, [substitutes.get(eqn.outvars[0], eqn.invars[0])])
        else:
            writer.add(eqn)
    for eqn in late:
        writer.add(eqn)
    rewritten = writer.region(region.results).pruned().as_body_of(program)
    within = functools.partial(read_relayed, context=None)
    return rewrite_bodies(rewritten, within, containing(is_relay))
