"""Shortens chains of reshapes. XLA would too, but only after its slowest passes have read them."""

import itertools
import math
from collections.abc import Sequence

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from zero_jax._jaxpr.interpret import aval_of, shape_of
from zero_jax._jaxpr.rewrite import Atom, Region, Writer, is_barrier


def with_single_reshapes(region: Region) -> Region:
    """Has each reshape read the first array of its chain. No array may have a sharding type.

    A barrier would end a chain, so it holds its arrays without their leading dimensions of size 1.
    """
    writer = Writer()
    origins: dict[Var, Var] = {}

    def reshape(x: Var, result: Var, at: JaxprEqn) -> Var:
        origin = origins.get(x, x)
        if shape_of(origin) == shape_of(result):
            writer.replace([result], [origin])
        else:
            origins[result] = origin
            params = {"new_sizes": shape_of(result), "dimensions": None, "sharding": None}
            writer.add(at.replace([origin], [result], lax.reshape_p, params))
        return result

    def squeezed(x: Atom, at: JaxprEqn) -> Atom:
        shape = tuple(itertools.dropwhile(lambda size: size == 1, shape_of(x)))
        if not isinstance(x, Var) or shape == shape_of(x):
            return x
        aval = aval_of(x)
        return reshape(
            x, Var(aval.update(shape=shape, sharding=aval.sharding.update(spec=jax.P()))), at
        )

    for eqn in map(writer.updated, region.eqns):
        if is_barrier(eqn):
            held = writer.barrier([squeezed(x, eqn) for x in eqn.invars], eqn)
            for x, result in zip(held, eqn.outvars, strict=True):
                reshape(x, result, eqn)
        elif _is_reshape(eqn) and isinstance(operand := eqn.invars[0], Var):
            reshape(operand, eqn.outvars[0], eqn)
        else:
            writer.add(eqn)
    return writer.region(region.results).pruned()


def _is_reshape(eqn: JaxprEqn) -> bool:
    """Whether its result has the elements of its one operand, in their order."""
    if eqn.primitive is lax.reshape_p:
        return eqn.params["dimensions"] is None
    if eqn.primitive is lax.broadcast_in_dim_p:
        result = shape_of(eqn.outvars[0])
        is_as_large = math.prod(shape_of(eqn.invars[0])) == math.prod(result)
        return is_as_large and _are_in_order(eqn.params["broadcast_dimensions"], result)
    if eqn.primitive is lax.transpose_p:
        return _are_in_order(eqn.params["permutation"], shape_of(eqn.invars[0]))
    return eqn.primitive is lax.squeeze_p


def _are_in_order(dims: Sequence[int], shape: Sequence[int]) -> bool:
    order = [dim for dim in dims if shape[dim] != 1]
    return order == sorted(order)
