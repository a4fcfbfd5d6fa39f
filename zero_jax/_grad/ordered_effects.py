"""Refuses what JAX cannot lower: a program with both an ordered effect and host memory."""

from jax.extend.core import ClosedJaxpr

from zero_jax._jaxpr import compat
from zero_jax._jaxpr.subjaxprs import containing
from zero_jax._passes.offload.moves import is_on_host


def check_ordered_effects(program: ClosedJaxpr) -> None:
    """JAX leaves the effects' tokens out when it lists the results' memory kinds."""
    uses_host = containing(lambda eqn: any(map(is_on_host, (*eqn.invars, *eqn.outvars))))
    if any(map(compat.is_ordered, program.effects)) and uses_host(program.jaxpr):
        raise ValueError(
            "The function has a callback or a print with ordered=True, and JAX cannot compile one "
            "in a program that uses host memory, as `offload` does, or `activation_memory` when "
            "it offloads activations. Pass ordered=False, or return the value with has_aux=True "
            "and use it after the call."
        )
