"""Asks for bfloat16 products in float32, for the backend that then runs them twice as fast."""

import functools

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var

from zero_jax._jaxpr.interpret import aval_of
from zero_jax._jaxpr.rewrite import Region, Writer, types_of


def with_narrow_products(region: Region) -> Region:
    """Rewrites the products within a region's `shard_map`s, which are those of its weights."""

    @functools.cache
    def rewritten(body: Jaxpr) -> Jaxpr:
        if not any(map(_is_bfloat16_product, body.eqns)):
            return body
        writer = Writer()
        for eqn in body.eqns:
            if _is_bfloat16_product(eqn):
                _add_rounded(writer, eqn)
            else:
                writer.add(eqn)
        eqns, results = writer.region(body.outvars)
        return body.replace(eqns=eqns, outvars=results)

    eqns = [
        eqn.replace(params=eqn.params | {"jaxpr": rewritten(eqn.params["jaxpr"])})
        if eqn.primitive.name == "shard_map"
        else eqn
        for eqn in region.eqns
    ]
    return Region(eqns, region.results)


def _is_bfloat16_product(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "dot_general" or eqn.params["precision"] is not None:
        return False
    return all(aval.dtype == jnp.bfloat16 for aval in types_of([*eqn.invars, *eqn.outvars]))


def _add_rounded(writer: Writer, product: JaxprEqn) -> None:
    dtype = jnp.dtype(jnp.float32)
    wide = Var(aval_of(product.outvars[0]).update(dtype=dtype))
    writer.add(
        product.replace(outvars=[wide], params=product.params | {"preferred_element_type": dtype})
    )
    with product.ctx.manager:
        rounding = jax.make_jaxpr(lambda x: x.astype(jnp.bfloat16))(wide.aval)
    writer.replace(product.outvars, writer.call(rounding, [wide]))
