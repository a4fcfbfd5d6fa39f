"""Lets the compiler update an optimizer's state where it lies, with no second copy."""

from jax import lax
from jax.extend.core import ClosedJaxpr, Var

from zero_jax._jaxpr.interpret import shape_of
from zero_jax._jaxpr.rewrite import Region, Writer, variables
from zero_jax._passes.update.context import UpdateContext


def read_new_state(program: ClosedJaxpr, context: UpdateContext) -> ClosedJaxpr:
    """Has the rest of an update read each new moment or master as it will be stored.

    That is the old one if the step is skipped, but then the rest is thrown away. Otherwise the
    compiler computes the new one again for each reader, from a copy of the old.
    """
    jaxpr, writer = program.jaxpr, Writer()
    norm = jaxpr.outvars[context.grad_norm]
    tests = (eqn for eqn in jaxpr.eqns if eqn.primitive is lax.is_finite_p)
    is_clean = next((eqn.outvars[0] for eqn in tests if eqn.invars[0] is norm), None)
    selects = (x for x in jaxpr.eqns if x.primitive is lax.select_n_p and x.invars[0] is is_clean)
    choices = {
        new: eqn for eqn in selects if isinstance(new := eqn.invars[2], Var) and shape_of(new)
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
