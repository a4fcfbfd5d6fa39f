"""A call that runs as it was scheduled, but is differentiated and batched as it was traced.

The passes drop custom derivatives. A `custom_jvp` would not do, since its rule cannot be batched
when it holds a `custom_vjp`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import ad, batching, mlir

from zero_jax._jaxprs import evaluate

scheduled_p = Primitive("zero_scheduled")
scheduled_p.multiple_results = True


@scheduled_p.def_impl
def _run(*operands: Any, scheduled: ClosedJaxpr, traced: ClosedJaxpr) -> list[Any]:
    return evaluate(scheduled, operands)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, traced: ClosedJaxpr, **_: Any) -> Any:
    varied = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def partly(some: dict[int, Any]) -> list[Any]:
        return evaluate(traced, [some.get(i, x) for i, x in enumerate(primals)])

    return jax.jvp(partly, ({i: primals[i] for i in varied},), (varied,))


def _vmap(axis: Any, operands: Sequence[Any], dims: Sequence[int | None], **params: Any) -> Any:
    if all(dim is None for dim in dims):
        results = scheduled_p.bind(*operands, **params)
        return results, [None] * len(results)
    run = functools.partial(evaluate, params["traced"])
    results = jax.vmap(run, [list(dims)], spmd_axis_name=axis.spmd_name)(list(operands))
    return results, [0] * len(results)


scheduled_p.def_abstract_eval(lambda *_, scheduled, traced: traced.out_avals)
mlir.register_lowering(scheduled_p, mlir.lower_fun(_run))
ad.primitive_jvps[scheduled_p] = _jvp
batching.fancy_primitive_batchers[scheduled_p] = _vmap
