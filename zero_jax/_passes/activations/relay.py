"""Runs a tiled loss once: its backward loop computes the logits anyway, and can give the loss too.

A backward pass returns only cotangents. So each tile takes a blank, as whose cotangent it gives its
result. After differentiation, `read_relayed` has the program read that in place of the forward
loop's, which is then dead. Where that pass does not run, the blanks change nothing.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from zero_jax._jaxpr.graph import Graph
from zero_jax._jaxpr.rewrite import Writer, flattened, rewrite_bodies, variables
from zero_jax._jaxpr.subjaxprs import containing

# An identity on its first operand. The second is a blank, and the third, if any, its cotangent.
relay_p = Primitive("zero_relay")
relay_p.def_impl(lambda x, *_: x)
relay_p.def_abstract_eval(lambda x, *_: x)
mlir.register_lowering(relay_p, lambda _, x, *__: [x])
ad.primitive_jvps[relay_p] = lambda primals, tangents: (relay_p.bind(*primals), tangents[0])
batching.fancy_primitive_batchers[relay_p] = lambda _, args, dims: (args[0], dims[0])


def with_blanks(x: jax.Array, types: Sequence[Any]) -> tuple[jax.Array, list[jax.Array]]:
    """Makes a blank for each result of a loop. JAX differentiates them if it does its input `x`."""

    def forward(x: jax.Array) -> tuple[Any, Any]:
        blanks = list(map(jnp.zeros_like, types))
        return (x, blanks), blanks

    def backward(blanks: list[jax.Array], cotangents: Any) -> tuple[jax.Array]:
        pairs = zip(blanks, cotangents[1], strict=True)
        return (functools.reduce(lambda x, pair: relay_p.bind(x, *pair), pairs, cotangents[0]),)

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


def is_relay(eqn: JaxprEqn) -> bool:
    return eqn.primitive is relay_p


def read_relayed(program: ClosedJaxpr, context: None) -> ClosedJaxpr:
    """Puts off what reads a forward loop's results, unless the backward loop needs it."""
    region = flattened(program.jaxpr, is_relay)
    relays = list(filter(is_relay, region.eqns))
    again = {x.invars[1]: x.invars[2] for x in relays if len(x.invars) == 3}
    first = {
        x.outvars[0]: again[x.invars[1]]
        for x in relays
        if x.invars[2:] == [] and x.invars[1] in again
    }
    behind, _ = Graph(region.eqns).backward_slice(first.values(), lambda _: True)
    if not first.keys().isdisjoint(x for eqn in behind for x in eqn.outvars):
        first = {}

    writer, late, waiting = Writer(), [], set(first)
    for eqn in region.eqns:
        if not waiting.isdisjoint(variables(eqn.invars)):
            waiting.update(eqn.outvars)
            late.append(eqn)
        elif is_relay(eqn):
            writer.replace(eqn.outvars, [first.get(eqn.outvars[0], eqn.invars[0])])
        else:
            writer.add(eqn)
    for eqn in late:
        writer.add(eqn)
    rewritten = writer.region(region.results).pruned().as_body_of(program)
    return rewrite_bodies(
        rewritten, functools.partial(read_relayed, context=None), containing(is_relay)
    )
