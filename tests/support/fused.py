"""Kernels as a model would write them, and a reader of the shapes that they are given."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from zero_jax._jaxpr.subjaxprs import equations_in

BLOCK = 8


def by_rows(body, x, interpret=True, index=lambda i: (i, 0), block=BLOCK, **options):
    """Calls `body(x_ref, out_ref, *scratch)` on each block of rows of a matrix."""
    return pl.pallas_call(
        body,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(len(x) // block,),
        in_specs=[pl.BlockSpec((block, x.shape[1]), index)],
        out_specs=pl.BlockSpec((block, x.shape[1]), lambda i: (i, 0)),
        interpret=interpret,
        **options,
    )(x)


def elementwise(fn, x, interpret=True, **options):
    def body(x_ref, out_ref):
        out_ref[...] = fn(x_ref[...])

    return by_rows(body, x, interpret, **options)


def plain_norm(x, gain):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * gain


def fused_norm(interpret=True):
    """`plain_norm` of `[rows, width]` and `[1, width]`. The gain's gradient is summed in place."""

    def call(body, like, *arrays):
        def spec(x):
            rows = pl.BlockSpec((BLOCK, x.shape[1]), lambda i: (i, 0))
            return rows if len(x) > 1 else pl.BlockSpec()

        return pl.pallas_call(
            body,
            [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like],
            grid=(len(arrays[0]) // BLOCK,),
            in_specs=list(map(spec, arrays)),
            out_specs=list(map(spec, like)),
            interpret=interpret,
        )(*arrays)

    def forward(x, gain, out):
        out[...] = plain_norm(x[...], gain[...])

    def backward(x, gain, dy, dx, dgain):
        @pl.when(pl.program_id(0) == 0)
        def _():
            dgain[...] = jnp.zeros_like(dgain)

        dx[...], term = jax.vjp(plain_norm, x[...], gain[...])[1](dy[...])
        dgain[...] += term

    @jax.custom_vjp
    def norm(x, gain):
        return call(forward, [x], x, gain)[0]

    norm.defvjp(lambda *xs: (norm(*xs), xs), lambda xs, dy: tuple(call(backward, xs, *xs, dy)))
    return norm


def attention_loss(attend, heads=2):
    """A loss around `attend(q, k, v)` on `[rows, heads, length, size]`."""

    def loss(params, x):
        q, k, v = ((x @ params[n]).reshape(*x.shape[:2], heads, -1).swapaxes(1, 2) for n in "qkv")
        return jnp.mean(attend(q, k, v).astype(jnp.float32) ** 2)

    return loss


def kernel_shapes(traced):
    """The shapes of the first result of every `pallas_call`."""
    calls = (x for x in equations_in(traced.jaxpr.jaxpr) if x.primitive.name == "pallas_call")
    return {x.outvars[0].aval.shape for x in calls}
