"""Differentiates a function in either mode, given one program for each.

A program with a `custom_vjp` has no forward mode, and `checkify` cannot go on after its
`shard_map`s. Whether either will be asked for is not known when it is differentiated. So both
of its passes keep the plain program at hand, and run it only if they are.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr
from jax.interpreters import ad

from zero_jax._jaxpr import compat
from zero_jax._jaxpr.interpret import evaluate
from zero_jax._jaxpr.linear import Linear, of_some

Fn = Callable[..., list[Any]]


class Versions(NamedTuple):
    """One function of flat operands: for reverse mode, and as plain JAX would run it."""

    reverse: Fn
    plain: Fn

    def map(self, transform: Callable[[Fn], Fn]) -> "Versions":
        return Versions(transform(self.reverse), transform(self.plain))


def jvp(
    versions: Versions,
    primals: Sequence[Any],
    tangents: Sequence[Any],
    call_as: Callable[[Versions, Fn, Sequence[Any]], list[Any]],
    unchecked: Callable[[ClosedJaxpr], ClosedJaxpr],
) -> tuple[list[Any], list[Any]]:
    """A JVP rule whose tangents are transposed by one version, and computed by the other.

    Args:
      versions: The function.
      primals: Its operands.
      tangents: Their tangents, which may be symbolic zeros.
      call_as: Runs a function on operands, but leaves `versions` for transformations to see.
      unchecked: Hides a program's `shard_map`s from `checkify`.
    """
    varied, count = [i for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)], len(primals)

    def vjp(fn: Fn, operands: Sequence[Any]) -> Any:
        return jax.vjp(of_some(fn, operands), {i: operands[i] for i in varied})

    # The forward pass stays in the caller's program, where a `scan` can hoist its residuals and a
    # `remat` choose among them. Further derivatives go around it.
    forward, shapes = jax.make_jaxpr(
        lambda *operands: vjp(versions.reverse, operands), return_shape=True
    )(*primals)
    n_results, structure = len(shapes[0]), jax.tree.structure(shapes[1])
    values = evaluate(unchecked(forward), lax.stop_gradient(list(primals)))
    results = call_as(
        versions.map(lambda fn: lambda *operands: fn(*operands[:count])),
        lambda *operands: list(operands[count:]),
        [*primals, *values[:n_results]],
    )
    avals = [aval.to_tangent_aval() for aval in forward.out_avals[:n_results]]
    outputs = compat.dependent_outputs(shapes[1])

    def tangents_of(consts: list[Any], inputs: list[Any]) -> list[Any]:
        some = {i: consts[i] for i in varied}
        fn, dots = of_some(versions.plain, consts[:count]), dict(zip(varied, inputs, strict=True))
        found = jax.jvp(fn, (some,), (dots,))[1]
        return [found[i] for i in outputs]

    def cotangents_of(consts: list[Any], given: dict[int, Any]) -> list[Any]:
        positions, end = [outputs[i] for i in given], len(consts)

        def transposed(pull_back: Any, operands: Sequence[Any]) -> list[Any]:
            cotangents = dict(zip(positions, operands[end:], strict=True))
            # A `scan` would fill in the cotangents of unused results, and multiply those zeros by
            # what may be infinite. Plain JAX has dropped such results by now.
            pull_back = compat.only_for_outputs(pull_back, cotangents)
            (grads,) = pull_back([cotangents.get(i, ad.Zero(x)) for i, x in enumerate(avals)])
            return [grads[i] for i in varied]

        return call_as(
            versions.map(lambda fn: lambda *xs: transposed(vjp(fn, xs[:count])[1], xs)),
            lambda *xs: transposed(jax.tree.unflatten(structure, xs[count:end]), xs),
            [*consts, *given.values()],
        )

    linear = Linear(tangents_of, cotangents_of, tuple(avals[i] for i in outputs))
    dots = linear([*primals, *values[n_results:]], [tangents[i] for i in varied])
    by_output = dict(zip(outputs, dots, strict=True))
    return results, [by_output.get(i, ad.Zero(aval)) for i, aval in enumerate(avals)]
