"""Every difference between the supported JAX versions."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn


def closed(jaxpr: Jaxpr | ClosedJaxpr) -> ClosedJaxpr:
    """Attaches empty constants to a bare jaxpr. Newer JAX has one class for both kinds."""
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def scan_arity(eqn: JaxprEqn) -> tuple[int, int]:
    """Returns how many constants and how many carries a `scan` equation has."""
    if "ft_in" in eqn.params:
        consts, carry, _ = eqn.params["ft_in"].unpack()
        return len(consts), len(carry)
    return eqn.params["num_consts"], eqn.params["num_carry"]


def consts_as_inputs(closed_jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """Returns a jaxpr without constants, which takes them ahead of its other inputs."""
    jaxpr = closed_jaxpr.jaxpr
    return closed(jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars]))


def manual_axes(eqn: JaxprEqn) -> frozenset[str]:
    """Returns the axes that a `shard_map` equation makes manual."""
    return eqn.params["newly_manual_axes" if "newly_manual_axes" in eqn.params else "manual_axes"]


def widens_bfloat16_products(on_cpu: bool) -> bool:
    """Before 0.11, XLA's CPU backend multiplies in bfloat16 only if the result is float32."""
    return on_cpu and jax.__version_info__ < (0, 11)


def bits_to_scan(stack: jax.Array, on_cpu: bool) -> tuple[jax.Array, ...]:
    """Returns the bits of a bfloat16 stack if a scan had better slice those, or else nothing.

    Before 0.11, XLA's CPU backend slices bfloat16 only from a float32 copy of the whole stack.
    """
    on_device = jax.typeof(stack).memory_space == jax.memory.Space.Device
    if on_cpu and on_device and stack.dtype == jnp.bfloat16 and jax.__version_info__ < (0, 11):
        return (lax.bitcast_convert_type(stack, jnp.uint16),)
    return ()


@jax.custom_jvp
def from_bits(value: jax.Array, bits: jax.Array) -> jax.Array:
    """Reads `value` from its bits, and keeps its derivative."""
    return lax.bitcast_convert_type(bits, value.dtype)


from_bits.defjvp(lambda primals, tangents: (from_bits(*primals), tangents[0]))
