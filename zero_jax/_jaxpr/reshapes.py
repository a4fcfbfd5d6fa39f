"""Shortens chains of reshapes. XLA would too, but only after its slowest passes have read them."""

import math
from collections.abc import Sequence

from jax import lax
from jax.extend.core import JaxprEqn, Var

from zero_jax._jaxpr.interpret import shape_of
from zero_jax._jaxpr.rewrite import Region, Writer


def with_single_reshapes(region: Region) -> Region:
    """Has each reshape read the first array of its chain. No array may have a sharding type."""
    writer = Writer()
    origins: dict[Var, Var] = {}
    for eqn in region.eqns:
        if not _is_reshape(eqn) or not isinstance(x := writer.current(eqn.invars[0]), Var):
            writer.add(eqn)
            continue
        origin, (result,) = origins.get(x, x), eqn.outvars
        if shape_of(origin) == shape_of(result):
            writer.replace([result], [origin])
        else:
            origins[result] = origin
            params = {"new_sizes": shape_of(result), "dimensions": None, "sharding": None}
            writer.add(eqn.replace([origin], primitive=lax.reshape_p, params=params))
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
