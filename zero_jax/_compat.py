"""Every difference between the supported JAX versions."""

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
