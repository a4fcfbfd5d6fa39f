"""Identities that show the whole program to a check when it is lowered.

JAX has no hook for the end of a trace, so the lowering finds the program on the call stack. A check
only ever raises: if a release of JAX hides the program, nothing else changes.
"""

from collections.abc import Callable
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from zero_jax._jaxpr.frames import locals_of


def checked_identity(name: str, check: Callable[..., None]) -> Primitive:
    """A primitive that returns its operands, and calls `check(program, **params)` when lowered."""

    def lower(_: Any, *operands: Any, **params: Any) -> tuple[Any, ...]:
        if (program := locals_of("lower_jaxpr_to_module").get("jaxpr")) is not None:
            check(program, **params)
        return operands

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(lambda *operands, **_: operands)
    primitive.def_abstract_eval(lambda *operands, **_: operands)
    mlir.register_lowering(primitive, lower)
    ad.primitive_jvps[primitive] = lambda xs, dots, **kw: (primitive.bind(*xs, **kw), dots)
    batching.fancy_primitive_batchers[primitive] = lambda _, xs, dims, **kw: (
        primitive.bind(*xs, **kw),
        dims,
    )
    return primitive
