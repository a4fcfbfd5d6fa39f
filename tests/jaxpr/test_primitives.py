"""The operations that rule tables know only by name still have those names."""

import jax
import jax.numpy as jnp
import pytest
from helpers import mesh
from jax import lax

from zero_jax._jaxpr.primitives import named, operation_of
from zero_jax._jaxpr.subjaxprs import equations_in

X = jnp.ones((8, 8))


def per_device(fn):
    return jax.shard_map(fn, mesh=mesh(), in_specs=jax.P("data"), out_specs=jax.P("data"))


TRACED_FROM = {
    "composite": lax.composite(jnp.sin, "my.sin"),
    "psum_invariant pvary shard_map": per_device(lambda x: x + lax.psum(x, "data")),
    "ragged_dot_general": lambda x: lax.ragged_dot(x, x[None], jnp.array([8])),
    "random_wrap": lambda x: jax.random.wrap_key_data(x[0, :2].astype(jnp.uint32)),
    "reduce_scatter": per_device(lambda x: lax.psum_scatter(x.T, "data", tiled=True)),
    "reshard": lambda x: jax.sharding.reshard(x, jax.NamedSharding(mesh(True), jax.P("data"))),
}


@pytest.mark.parametrize("names", TRACED_FROM)
def test_an_unexported_primitive(names):
    jaxpr = jax.make_jaxpr(TRACED_FROM[names])(X).jaxpr
    assert named(names) <= set(map(operation_of, equations_in(jaxpr)))


def test_a_name_that_jax_does_not_have_is_an_error():
    with pytest.raises(KeyError, match="dot_specific"):
        named("dot_general dot_specific")
