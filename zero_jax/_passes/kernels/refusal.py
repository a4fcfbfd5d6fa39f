"""Refuses a kernel that cannot be shown to treat rows separately, and says what to write instead.

It does so when the kernel is lowered. Only then is the platform known, and that the kernel is used.
"""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from zero_jax._core.backend import BACKENDS
from zero_jax._core.mesh import Axes
from zero_jax._jaxpr.frames import user_frame
from zero_jax._jaxpr.subjaxprs import CUSTOM_DERIVATIVES, bodies, construct_of
from zero_jax._passes.kernels.placement import Rows


class Site(NamedTuple):
    """A kernel or an equation around it, with the rows of its operands and results."""

    eqn: JaxprEqn
    operands: Sequence[Rows]
    results: Sequence[Rows]


def refuse(x: Any, reason: str, sites: Sequence[Site], axes: Axes) -> Any:
    """Marks an operand of the kernel at the end of `sites`."""
    # A custom derivative must be wrapped whole, and only in the user's code can anything be.
    last = next((i for i, x in enumerate(sites) if construct_of(x.eqn) in CUSTOM_DERIVATIVES), None)
    outward = sites[last::-1]
    site = next((site for site in outward if _line_of(site.eqn)), outward[0])
    names = (body.jaxpr.jaxpr.debug_info.func_name for body in bodies(site.eqn))
    name = next(filter(str.isidentifier, names), "fn")
    inputs = _specs(site.operands, axes, None)
    # Were such a result declared replicated, one device's would silently stand for all.
    outputs = _specs(site.results, axes, 0)
    message = (
        f"A kernel called at {_line_of(site.eqn) or 'an unknown line'} cannot be shown to treat "
        f"rows separately: {reason}. If it does, have it built for each device's rows, by wrapping "
        "the function that takes its arrays:\n"
        f"    {name} = jax.shard_map({name}, mesh=zero.mesh, in_specs={inputs}, "
        f"out_specs={outputs}, check_vma=False)\n"
        "If it mixes rows, write jax.P() for every spec, and each device runs the whole batch."
    )
    return _refusal_p.bind(x, message=message)


def _line_of(eqn: JaxprEqn) -> str | None:
    frame = user_frame(eqn)
    return frame and f"{frame.file_name}:{frame.line_num}"


def _specs(rows: Sequence[Rows], axes: Axes, default: int | None) -> str:
    def spelled(dims: Rows) -> str:
        dim = (dims or {}).get(0, default)
        entries = () if dim is None else axes.spec([*[()] * dim, axes.splits[0]])
        return f"jax.P({', '.join(map(repr, entries))})"

    specs = list(map(spelled, rows))
    return specs[0] if len(set(specs)) == 1 else f"({', '.join(specs)})"


def _raise(_: Any, x: Any, message: str) -> Any:
    raise ValueError(message)


def _warn(_: Any, x: Any, message: str) -> Any:
    warnings.warn(f"{message} That is what happens now.", stacklevel=1)
    return [x]


_refusal_p = Primitive("zero_refusal")
_refusal_p.def_impl(lambda x, message: x)
_refusal_p.def_abstract_eval(lambda x, message: x)
ad.deflinear2(_refusal_p, lambda cotangent, _, message: [cotangent])
batching.defvectorized(_refusal_p)
mlir.register_lowering(_refusal_p, _raise)
for _platform, _backend in BACKENDS.items():
    if _backend.replicates_kernels:
        mlir.register_lowering(_refusal_p, _warn, platform=_platform)
