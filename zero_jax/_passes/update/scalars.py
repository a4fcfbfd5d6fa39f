"""Has the scalars of an update, such as the factor of a clip, computed once for all weights."""

import collections
import functools

import jax
from jax.extend.core import ClosedJaxpr, Var

from zero_jax._core.backend import Backend
from zero_jax._jaxpr.interpret import aval_of
from zero_jax._jaxpr.rewrite import Writer, variables
from zero_jax._jaxpr.subjaxprs import with_bodies

_MANY_READERS = 16


def isolate_scalars(program: ClosedJaxpr, backend: Backend) -> ClosedJaxpr:
    """Puts a barrier after each scalar that has many readers, unless it is a constant.

    XLA would weigh fusing it into all of them again whenever one changes, in quadratic time.
    """

    @functools.cache
    def isolated(body: ClosedJaxpr) -> ClosedJaxpr:
        readers = collections.Counter(x for eqn in body.eqns for x in variables(eqn.invars))
        writer, varying = Writer(), set(body.jaxpr.invars)
        for eqn in body.eqns:
            writer.add(with_bodies(eqn, isolated))
            if varying.isdisjoint(variables(eqn.invars)):
                continue
            varying.update(eqn.outvars)
            if shared := [x for x in eqn.outvars if readers[x] >= _MANY_READERS and _is_scalar(x)]:
                writer.join(shared, [], eqn)
        return writer.region(body.jaxpr.outvars).as_body_of(body)

    return isolated(program) if backend.fuses_by_priority else program


def _is_scalar(var: Var) -> bool:
    aval = aval_of(var)
    return isinstance(aval, jax.core.ShapedArray) and not aval.shape
