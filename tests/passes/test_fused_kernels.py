"""A model's own kernels run on each device's rows: interpreted here, and lowered for TPUs."""

import functools
import inspect
import re

import hlo
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fused import attention_loss, by_rows, elementwise, fused_norm, kernel_shapes, plain_norm
from helpers import STAGES, assert_close, mesh, normal
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import flash_attention as flash
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from zero_jax import Zero

# The arrays of the weights are smaller than any one activation, so that their gathers stand out.
PARAMS = {"w": normal(0, 16, 16, scale=0.3), "gain": 1 + normal(1, 1, 16, scale=0.1)}
X = normal(2, 16, 8, 16)
ROWS, NORM = 128, fused_norm()


def loss_with(layer):
    def loss(params, x):
        h = layer((x @ params["w"]).reshape(-1, 16), params["gain"])
        return jnp.mean(jnp.sin(h.reshape(x.shape) + x))

    return loss


def placed(zero, params=PARAMS, x=X):
    return zero.shard(params), zero.shard_batch(x)


def for_tpu(traced):
    return traced.lower(lowering_platforms=("tpu",)).as_text()


def check(zero, loss, reference, shapes, params=PARAMS, x=X, fn=None):
    """Holds a step to one device's numbers, its kernels to `shapes`, and its gathers to weights."""
    args = placed(zero, params, x)
    traced = jax.jit(fn or zero.value_and_grad(loss)).trace(*args)
    compiled = traced.lower().compile()
    assert_close(compiled(*args), jax.jit(jax.value_and_grad(reference))(params, x))
    assert kernel_shapes(traced) == shapes
    gathered = [c.elements for c in hlo.collectives(compiled) if c.kind == "all-gather"]
    assert max(gathered, default=0) <= sum(w.size for w in params.values())


@pytest.mark.parametrize("stage", STAGES)
def test_a_norm_runs_on_rows_and_its_gains_gradient_is_summed(stage):
    check(Zero(stage), loss_with(NORM), loss_with(plain_norm), {(ROWS // 8, 16)})


def in_custom_vjp(norm):
    outer = jax.custom_vjp(lambda x, g: norm(x, g))
    outer.defvjp(lambda x, g: jax.vjp(norm, x, g), lambda pull_back, dy: pull_back(dy))
    return outer


def in_custom_jvp(norm):
    def sin(x):
        return elementwise(jnp.sin, x) if norm is NORM else jnp.sin(x)

    outer = jax.custom_jvp(sin)
    outer.defjvps(lambda dx, _, x: dx * sin(x + np.pi / 2))
    return lambda x, g: outer(x) * g


def only_in_the_backward_rule(norm):
    outer = jax.custom_vjp(plain_norm)
    outer.defvjp(lambda *xs: (plain_norm(*xs), xs), lambda xs, dy: jax.vjp(norm, *xs)[1](dy))
    return outer


def with_optimized_remat(norm):
    outer = jax.custom_vjp(lambda x, g: norm(x, g))
    outer.defvjp(
        lambda x, g: (norm(x, g), (x, g)),
        lambda xs, dy: jax.vjp(norm, *xs)[1](dy),
        optimize_remat=True,
    )
    return outer


def with_symbolic_zeros(norm):
    def forward(x, g, unused):
        assert not unused.perturbed
        return (plain_norm(x.value, g.value), x.value), (x.value, g.value)

    def backward(xs, cotangents):
        assert isinstance(cotangents[1], jax.custom_derivatives.SymbolicZero)
        return *jax.vjp(norm, *xs)[1](cotangents[0]), None

    outer = jax.custom_vjp(lambda x, g, _: (plain_norm(x, g), x))
    outer.defvjp(forward, backward, symbolic_zeros=True)
    return lambda x, g: outer(x, g, 1.0)[0]


PLACES = {
    "remat of jit": lambda f: jax.checkpoint(jax.jit(f)),
    "scan": lambda f: lambda x, g: lax.scan(lambda h, _: (f(h + x, g), None), 0 * x, length=2)[0],
    "cond": lambda f: lambda x, g: lax.cond(x.std() > 0, f, lambda x, g: x * g, x, g),
    "custom_vjp": in_custom_vjp,
    "custom_jvp": in_custom_jvp,
    "backward rule": only_in_the_backward_rule,
    "optimize_remat": with_optimized_remat,
    "symbolic zeros": with_symbolic_zeros,
}


@pytest.mark.parametrize("place", PLACES)
def test_within(place):
    loss, reference = (loss_with(PLACES[place](norm)) for norm in (NORM, plain_norm))
    check(Zero(3), loss, reference, {(ROWS // 8, 16)})


def test_micro_batches():
    zero = Zero(3)
    step = zero.value_and_grad(loss_with(NORM), microbatches=2)
    check(zero, None, loss_with(plain_norm), {(ROWS // 16, 16)}, fn=step)


def test_under_an_outer_grad_of_apply():
    zero = Zero(3)
    step = jax.value_and_grad(zero.apply(loss_with(NORM)))
    check(zero, None, loss_with(plain_norm), {(ROWS // 8, 16)}, fn=step)


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"mesh": mesh(explicit=True)}, 16),
        ({"mesh": mesh(data=4, model=2), "shard_axes": "data"}, 32),
    ],
    ids=["explicit", "tensor parallel"],
)
def test_other_meshes(options, rows):
    check(Zero(3, **options), loss_with(NORM), loss_with(plain_norm), {(rows, 16)})


def test_a_plain_custom_vjp_gathers_no_activations():
    loss = loss_with(in_custom_vjp(plain_norm))
    check(Zero(3), loss, loss, set())


def plain_attention(q, k, v):
    qkv = (x.swapaxes(1, 2) for x in (q, k, v))
    return jax.nn.dot_product_attention(*qkv, scale=1.0, is_causal=True).swapaxes(1, 2)


def splash_attention(length, **options):
    mask = splash.MultiHeadMask([splash.CausalMask((length, length))] * 2)
    return jax.vmap(splash.make_splash_mha_single_device(mask, **options))


QKV = {name: normal(i, 8, 256, scale=0.1) for i, name in enumerate("qkv")}
FLASH = functools.partial(flash.flash_attention, causal=True)


@pytest.mark.parametrize("make", [lambda _: FLASH, splash_attention], ids=["flash", "splash"])
def test_jaxs_attention_is_lowered_for_one_devices_rows(make):
    zero = Zero(3)
    args = placed(zero, QKV, normal(3, 16, 256, 8))
    text = for_tpu(jax.jit(zero.value_and_grad(attention_loss(make(256)))).trace(*args))
    calls = re.findall(r"@tpu_custom_call.*", text)
    assert len(calls) == 3
    assert all("tensor<2x2x256x128xf32>" in x and "tensor<16x" not in x for x in calls)


def test_flash_attention_interpreted():
    with pltpu.force_tpu_interpret_mode(True):
        zero, shapes = Zero(3, mesh=mesh(data=2)), {(2, 2, 256, 128)}
        loss, reference = attention_loss(FLASH), attention_loss(plain_attention)
        check(zero, loss, reference, shapes, QKV, normal(3, 4, 256, 8))


def test_a_sharded_sequence_is_traded_for_heads():
    zero = Zero(3, mesh=mesh(data=4, seq=2), shard_axes=("data", "seq"), sequence_axes="seq")
    args = placed(zero, QKV, normal(3, 4, 256, 8))
    traced = jax.jit(zero.value_and_grad(attention_loss(FLASH))).trace(*args)
    assert kernel_shapes(traced) == {(1, 1, 256, 128)}


def copy(x_ref, out_ref, *_):
    out_ref[...] = x_ref[...]


def adds_its_position(x_ref, out_ref):
    out_ref[...] = x_ref[...] + pl.program_id(0)


def keeps_a_running_sum(x_ref, out_ref, total):
    total[...] += x_ref[...]
    out_ref[...] = total[...]


def stages_through_scratch(x_ref, out_ref, scratch):
    scratch[...] = x_ref[...]
    out_ref[...] = 2 * scratch[...]


def total(x, interpret, start=0.0, update=jnp.add, first=0):
    def body(x_ref, out_ref):
        @pl.when(pl.program_id(0) == first)
        def _():
            out_ref[...] = jnp.full_like(out_ref, start)

        out_ref[...] = update(out_ref[...], x_ref[...])

    rows = pl.BlockSpec((8, 16), lambda i: (i, 0))
    like = jax.ShapeDtypeStruct((8, 16), x.dtype)
    return pl.pallas_call(body, like, grid=(len(x) // 8,), in_specs=[rows], interpret=interpret)(x)


def without_a_grid(x, interpret):
    return pl.pallas_call(copy, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=interpret)(x)


def on_a_flat_grid(x, interpret):
    spec = pl.BlockSpec((None, 8, 16), lambda i: (lax.div(i, 2), lax.rem(i, 2), 0))
    like = jax.ShapeDtypeStruct((8, 16, 16), x.dtype)
    call = pl.pallas_call(
        copy, like, grid=(16,), in_specs=[spec], out_specs=spec, interpret=interpret
    )
    return call(x.reshape(like.shape))


SCRATCH = {"scratch_shapes": [pltpu.VMEM((8, 16), jnp.float32)]}
# Each kernel with the shape of a device's result, or else words of its refusal.
KERNELS = {
    "scratch": (functools.partial(by_rows, stages_through_scratch, **SCRATCH), (16, 16)),
    "in place": (functools.partial(by_rows, copy, input_output_aliases={0: 0}), (16, 16)),
    "flat grid": (on_a_flat_grid, (1, 16, 16)),
    "neighbours": (functools.partial(by_rows, copy, index=lambda i: (i ^ 1, 0)), (16, 16)),
    "sum": (total, (8, 16)),
    "no grid": (without_a_grid, "no axis of its grid"),
    "position": (functools.partial(by_rows, adds_its_position), "program_id"),
    "position in an index map": (
        functools.partial(by_rows, copy, index=lambda _: (pl.program_id(0), 0)),
        "no axis of its grid",
    ),
    "carry": (functools.partial(by_rows, keeps_a_running_sum, **SCRATCH), "carry state"),
    "reversed": (functools.partial(by_rows, copy, index=lambda i: (15 - i, 0)), "another device"),
    "large blocks": (functools.partial(by_rows, copy, block=32), "cannot share its 4 blocks"),
    "maximum": (functools.partial(total, update=jnp.maximum), "one result"),
    "sum from one": (functools.partial(total, start=1.0), "one result"),
    "late reset": (functools.partial(total, first=1), "one result"),
}


@pytest.mark.parametrize("name", KERNELS)
def test_what_is_proven_and_what_is_refused(name):
    zero, (kernel, outcome) = Zero(3), KERNELS[name]

    def model(interpret):
        return lambda params, x: kernel(x.reshape(-1, 16) @ params["w"], interpret)

    args = placed(zero)
    traced = jax.jit(zero.apply(model(False))).trace(*args)
    if isinstance(outcome, str):
        with pytest.raises(ValueError, match=outcome):
            for_tpu(traced)
    else:
        assert kernel_shapes(traced) == {outcome}
        assert "tpu_custom_call" in for_tpu(traced)
    if name != "carry":  # An interpreted kernel is never refused. This one reads what it never set.
        assert_close(jax.jit(zero.apply(model(True)))(*args), jax.jit(model(True))(PARAMS, X))


def gridless_norm(interpret):
    def body(x_ref, gain_ref, out_ref):
        out_ref[...] = plain_norm(x_ref[...], gain_ref[...])

    @jax.custom_vjp
    def norm(x, gain):
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pl.pallas_call(body, like, interpret=interpret)(x, gain)

    norm.defvjp(lambda *xs: (norm(*xs), xs), lambda xs, dy: jax.vjp(plain_norm, *xs)[1](dy))
    return norm


def test_the_refusal_names_the_users_line_and_its_remedy_works():
    zero, norm = Zero(3), gridless_norm(False)
    layer, line = lambda x, gain: norm(x, gain), inspect.currentframe().f_lineno
    with pytest.raises(ValueError, match=re.escape(f"{__file__}:{line} ")) as raised:
        for_tpu(jax.jit(zero.value_and_grad(loss_with(layer))).trace(*placed(zero)))
    (remedy,) = re.findall(r"norm = jax.shard_map.*", str(raised.value))
    names = {"jax": jax, "zero": zero, "norm": gridless_norm(True)}
    exec(remedy, names)
    check(zero, loss_with(names["norm"]), loss_with(plain_norm), {(ROWS // 8, 16)})


def test_a_kernel_for_another_platform_is_not_refused():
    zero = Zero(3)

    def model(params, x):
        h = x.reshape(-1, 16) @ params["w"]
        # The branch for TPUs is not lowered, and so not refused.
        return lax.platform_dependent(h, tpu=lambda h: without_a_grid(h, False), default=jnp.sin)

    assert_close(jax.jit(zero.apply(model))(*placed(zero)), model(PARAMS, X))


def test_a_kernel_on_weights_alone_runs_whole():
    zero = Zero(3)

    def model(params, x):
        return x @ without_a_grid(params["w"], False)

    traced = jax.jit(zero.apply(model)).trace(*placed(zero))
    assert kernel_shapes(traced) == {(16, 16)}
    assert "tpu_custom_call" in for_tpu(traced)


def test_on_one_device_nothing_is_refused():
    zero = Zero(3, mesh=mesh(data=1))
    step = jax.jit(zero.value_and_grad(loss_with(gridless_norm(False))))
    assert "tpu_custom_call" in for_tpu(step.trace(*placed(zero)))
