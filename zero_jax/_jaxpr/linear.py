"""A linear function that is given twice: as itself, and as its transpose.

`jax.custom_derivatives.linear_call` would trace both at once, cannot be batched, and would fill in
the cotangents that are zero.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


class Linear(NamedTuple):
    """Two functions, of which each takes the same constants first.

    Attributes:
      forward: From the inputs to the outputs.
      transposed: From those of the outputs' cotangents that are not zero, by position, to the
        inputs' cotangents.
      out_avals: The types of the outputs.
    """

    forward: Callable[[list[Any], list[Any]], list[Any]]
    transposed: Callable[[list[Any], dict[int, Any]], list[Any]]
    out_avals: tuple[Any, ...]

    def __call__(self, consts: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        return _linear_p.bind(*consts, *inputs, linear=self, n_consts=len(consts))

    def __repr__(self) -> str:
        return "..."


def _run(*operands: Any, linear: Linear, n_consts: int) -> list[Any]:
    return linear.forward(list(operands[:n_consts]), list(operands[n_consts:]))


def _transpose(cotangents: list[Any], *operands: Any, linear: Linear, n_consts: int) -> list[Any]:
    given = {i: x for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}
    if not given:
        return [None] * len(operands)
    grads = [None] * n_consts + linear.transposed(list(operands[:n_consts]), given)
    return [x if ad.is_undefined_primal(y) else None for x, y in zip(grads, operands, strict=True)]


def jvp_of(fn: Callable[..., list[Any]], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """The JVP rule of a primitive that computes `fn`."""
    varied = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}
    return jax.jvp(of_some(fn, primals), ({i: primals[i] for i in varied},), (varied,))


def of_some(fn: Callable[..., list[Any]], operands: Sequence[Any]) -> Callable[..., list[Any]]:
    """`fn` as a function of a dict of some of its operands, by position."""
    return lambda some: fn(*(some.get(i, x) for i, x in enumerate(operands)))


def _vmap(axis: Any, operands: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
    if all(dim is None for dim in dims):
        results = _linear_p.bind(*operands, **params)
        return results, [None] * len(results)
    run = jax.vmap(functools.partial(_run, **params), tuple(dims), spmd_axis_name=axis.spmd_name)
    results = run(*operands)
    return results, [0] * len(results)


_linear_p = Primitive("zero_linear")
_linear_p.multiple_results = True
_linear_p.def_impl(_run)
_linear_p.def_abstract_eval(lambda *_, linear, n_consts: linear.out_avals)
mlir.register_lowering(_linear_p, mlir.lower_fun(_run))
ad.primitive_transposes[_linear_p] = _transpose
ad.primitive_jvps[_linear_p] = lambda *xs, **params: jvp_of(functools.partial(_run, **params), *xs)
batching.fancy_primitive_batchers[_linear_p] = _vmap
