"""Brings every use of host memory to the surface of a program, or of a loop's body."""

import functools
from collections.abc import Iterator
from typing import Any

from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.interpreters import partial_eval

from zero_jax._driver.rows import in_host, with_rows_joined
from zero_jax._jaxpr import compat
from zero_jax._jaxpr.composite import scheduled_p
from zero_jax._jaxpr.rewrite import Writer, flattened, inlinable_body, is_barrier
from zero_jax._jaxpr.subjaxprs import callee, containing, equations_in, with_bodies


def touches_host(eqn: JaxprEqn) -> bool:
    return any(map(in_host, (*eqn.invars, *eqn.outvars)))


def inlined(program: ClosedJaxpr) -> ClosedJaxpr:
    """A program with no calls and no dead code, which takes its constants first.

    XLA cannot drop what one program passes to another, such as a gradient's sink, which is a whole
    model of zeros that nothing reads.
    """
    program, size = compat.consts_as_inputs(program), None
    # `dce_jaxpr` sees through loops and `flattened` through barriers, so each uncovers more.
    while size != (size := sum(len(eqn.invars) + 1 for eqn in equations_in(program.jaxpr))):
        jaxpr = with_rows_joined(_inlined(program)).jaxpr
        program = compat.closed(partial_eval.dce_jaxpr(jaxpr, True, instantiate=True)[0])
    return program


def _inlined(program: ClosedJaxpr) -> ClosedJaxpr:
    uses_host = containing(touches_host)

    def body_of(eqn: JaxprEqn) -> ClosedJaxpr | None:
        if eqn.primitive is scheduled_p:
            return eqn.params["jaxpr"]  # Its `optimized` form prefetches from memory, not a disk.
        if (body := callee(eqn)) is not None and (touches_host(eqn) or uses_host(body.jaxpr)):
            return body
        return inlinable_body(eqn)

    @functools.cache
    def inline(body: ClosedJaxpr) -> ClosedJaxpr:
        writer, region = Writer(), flattened(body.jaxpr, lambda _: True)
        for eqn in region.eqns:
            if (called := body_of(eqn)) is not None:
                writer.replace(eqn.outvars, writer.call(inline(called), eqn.invars, eqn))
                continue
            for part in _parts(with_bodies(eqn, inline)):
                writer.add(part)
        return writer.region(region.results).pruned().as_body_of(body)

    return inline(program)


def _parts(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """Gives each array that a `device_put` or a barrier has in host memory its own equation."""
    moves = eqn.primitive is lax.device_put_p
    if not (moves or is_barrier(eqn)) or not touches_host(eqn):
        yield eqn
        return
    on_host = [in_host(x) or in_host(y) for x, y in zip(eqn.invars, eqn.outvars, strict=True)]
    rest = [i for i, alone in enumerate(on_host) if not alone]
    for group in filter(None, [*([i] for i, alone in enumerate(on_host) if alone), rest]):

        def some(entries: Any, group: list[int] = group) -> Any:
            return type(entries)(entries[i] for i in group)

        params = {name: some(x) for name, x in eqn.params.items()} if moves else eqn.params
        yield eqn.replace(some(eqn.invars), some(eqn.outvars), params=params)
