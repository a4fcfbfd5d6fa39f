"""Brings the transfers of a function or a loop's body into one list of equations."""

from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var
from jax.interpreters import partial_eval

from zero_jax._jaxpr import compat
from zero_jax._jaxpr.rewrite import Region, Writer, flattened, is_barrier
from zero_jax._jaxpr.subjaxprs import Construct, construct_of
from zero_jax._passes.overlap.buckets import Buckets
from zero_jax._sharding.transfers import kind_of


def inline_calls(program: ClosedJaxpr, buckets: Buckets) -> ClosedJaxpr:
    """Inlines the calls around transfers, matmuls of weights and barriers, and drops dead code."""

    def is_ordered(eqn: JaxprEqn) -> bool:
        return bool(kind_of(eqn)) or construct_of(eqn) is Construct.SHARD_MAP or is_barrier(eqn)

    def inline(body: ClosedJaxpr) -> Region:
        # The backward pass of a use repeats its forward pass, most of which nothing reads.
        jaxpr = compat.consts_as_inputs(body).jaxpr
        return flattened(partial_eval.dce_jaxpr(jaxpr, True, instantiate=True)[0], is_ordered)

    return buckets.in_each_region(program, inline)


def drop_repeated_constraints(program: ClosedJaxpr, buckets: Buckets) -> ClosedJaxpr:
    """Drops the sharding constraints that restate a layout. Each one costs the partitioner time."""

    def drop(body: ClosedJaxpr) -> Region:
        writer = Writer()
        layouts: dict[Var, dict[str, object]] = {}
        for eqn in body.eqns:
            if eqn.primitive is lax.sharding_constraint_p:
                x = writer.current(eqn.invars[0])
                if isinstance(x, Var) and layouts.get(x) == eqn.params:
                    writer.replace(eqn.outvars, [x])
                    continue
                layouts[eqn.outvars[0]] = eqn.params
            writer.add(eqn)
        return writer.region(body.jaxpr.outvars)

    return buckets.in_each_region(program, drop)
