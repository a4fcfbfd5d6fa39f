"""Lets the compiler update an optimizer's state where it lies, with no second copy."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Var

from zero_jax._core.mesh import Axes
from zero_jax._jaxpr.interpret import scope_of, shape_of
from zero_jax._jaxpr.rewrite import Region, Writer, variables
from zero_jax._optim import clipping
from zero_jax._optim.skip_nonfinite import KEEP_OR_SKIP


def read_new_state(program: ClosedJaxpr) -> ClosedJaxpr:
    """Has the rest of an update read each new moment or master as it will be stored.

    That is the old one if the step is skipped, but then the rest is thrown away. Otherwise the
    compiler computes the new one again for each reader, from a copy of the old.
    """
    jaxpr, writer = program.jaxpr, Writer()
    selects = (eqn for eqn in jaxpr.eqns if eqn.primitive.name == "select_n")
    choices = {
        new: eqn
        for eqn in selects
        if scope_of(eqn) == KEEP_OR_SKIP and isinstance(new := eqn.invars[2], Var) and shape_of(new)
    }
    known, moved = {*jaxpr.constvars, *jaxpr.invars}, set()
    for eqn in jaxpr.eqns:
        if eqn in moved:
            continue
        writer.add(eqn)
        known.update(eqn.outvars)
        for new in eqn.outvars:
            if (choice := choices.get(new)) and known.issuperset(variables(choice.invars)):
                writer.add(choice)
                writer.replace([new], choice.outvars)
                moved.add(choice)
    return Region(writer.eqns, jaxpr.outvars).as_body_of(program)


def widen(grad: jax.Array, axes: Axes) -> jax.Array:
    """As `clipping.widen`. On the CPU, a cast that the norm shares would be stored whole."""
    return (
        _from_bfloat16(grad) if axes.on_cpu and grad.dtype == jnp.bfloat16 else clipping.widen(grad)
    )


@jax.custom_jvp
def _from_bfloat16(x: jax.Array) -> jax.Array:
    bits = lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.uint32)
    return lax.bitcast_convert_type(bits << 16, jnp.float32)


_from_bfloat16.defjvps(lambda tangent, *_: tangent.astype(jnp.float32))
