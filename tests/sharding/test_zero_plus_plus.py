"""Quantized weights (qwZ), secondary shards (hpZ) and quantized gradients (qgZ) in training."""

import functools

import hlo
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import weight_uses
from flax import nnx
from gpt import GPT, Config
from helpers import assert_close, assert_same_bits, layout, mesh, normal, train_step
from jax import lax

import zero_jax
from pallas_kernels import dequantize, quantize
from zero_jax import Zero

HPZ = {"secondary_axes": "device"}
ALL = HPZ | {"quantize_weights": "int8", "quantize_grads": "int4"}
D = 64
PARAMS = {
    "w": normal(0, D, D, scale=0.2),
    "stack": normal(1, 3, D, D, scale=0.2),
    "loop": normal(5, D, D, scale=0.2),
    "small": normal(2, D, 8, scale=0.2),
    "b": normal(3, D),
}
X = normal(4, 32, D)


def two_levels(stage=3, explicit=False, **options):
    return Zero(stage, mesh(explicit, host=2, device=4), shard_axes=("host", "device"), **options)


def layer(x, w):
    return jnp.tanh(x @ w.astype(jnp.float32))


def loss(params, x, remat=lambda f: f):
    x = remat(layer)(x + params["b"], params["w"])
    x = lax.scan(lambda x, w: (remat(layer)(x, w), None), x, params["stack"])[0]
    x = lax.scan(lambda x, _: (layer(x, params["loop"]), None), x, length=2)[0]
    return jnp.mean(jnp.sin(layer(x, params["small"])))


def rounded(w, format, shards=8, dim=0):
    """A matrix as it arrives: each shard was quantized alone."""
    parts = [dequantize(quantize(part, format)) for part in np.split(w, shards, dim)]
    return np.concatenate(parts, dim).astype(np.float32)


@functools.cache
def expected(format, dtype=jnp.float32):
    """One device's loss and gradient at the weights that the model should see."""
    stored = jax.tree.map(lambda w: w.astype(dtype), PARAMS)
    seen = jax.tree.map(np.float32, stored)
    if format:
        seen |= {name: rounded(stored[name], format) for name in ("w", "loop")}
        seen["stack"] = np.stack([rounded(w, format) for w in stored["stack"]])
    return jax.jit(jax.value_and_grad(loss))(seen, X)


def gradient(zero, fn=loss, params=PARAMS, dtype=None, **options):
    args = zero.shard(params, dtype), zero.shard_batch(X)
    compiled = jax.jit(zero.value_and_grad(fn, **options)).lower(*args).compile()
    return compiled(*args), compiled


def error(actual, reference):
    return np.linalg.norm(np.asarray(actual) - reference) / np.linalg.norm(reference)


class TestQuantizedWeights:
    @pytest.mark.parametrize(
        ("format", "dtype", "options"),
        [
            ("int8", jnp.float32, {}),
            ("int4", jnp.float16, {"explicit": True}),
            ("fp8", jnp.float32, HPZ),
            ("int4", jnp.float32, HPZ | {"explicit": True}),
        ],
    )
    def test_both_passes_see_the_rounded_weights(self, format, dtype, options):
        actual, compiled = gradient(two_levels(quantize_weights=format, **options), dtype=dtype)
        assert_close(actual, expected(format, dtype))
        assert error(actual[1]["w"], expected(None, dtype)[1]["w"]) > 1e-3
        gathers = [c for c in hlo.collectives(compiled) if c.kind == "all-gather"]
        # In each pass, at most a byte and a share of a scale for each quantized weight.
        quantized, exact = 5 * D * D * (1 + 4 / 128), 4 * (PARAMS["small"].size + D)
        assert 0 < sum(c.bytes for c in gathers) <= 2 * (quantized + exact)

    @pytest.mark.parametrize("devices", [3, 6])
    def test_each_leaf_keeps_its_dtype_and_its_bound(self, devices):
        zero = Zero(3, mesh(data=devices), quantize_weights="int8", pad=True)
        params = {
            "bf16": (normal(0, 77, 39) * 1e5).astype(jnp.bfloat16),
            "tiny": (normal(1, 77, 39) * 1e-9).astype(jnp.bfloat16),
            "zero": np.zeros((77, 39), jnp.bfloat16),
            "f16": normal(2, 143, 49).astype(np.float16),
            "f32": normal(3, 143, 49),
            "vector": normal(4, 7007),
            "small": normal(5, 4, 8),
        }

        def seen(params, ones):
            return jax.tree.map(lambda w: jnp.expand_dims(ones, range(1, w.ndim + 1)) * w, params)

        ones = zero.shard_batch(np.ones(devices, bool))
        for name, copies in jax.jit(zero.apply(seen))(zero.shard(params), ones).items():
            exact = np.float64(params[name])
            assert copies.dtype == params[name].dtype
            off = np.abs(np.float64(copies) - exact)
            assert off.any() == (name not in ("zero", "vector", "small"))
            rounding = np.abs(exact).max() * float(jnp.finfo(copies.dtype).eps)
            assert off.max() <= np.abs(exact).max() / 254 + rounding

    def test_a_vector_stays_exact_when_it_is_used_as_a_matrix(self):
        def as_matrix(params, x):
            return jnp.mean(jnp.sin(x @ params.reshape(D, D)))

        vector = PARAMS["w"].ravel()
        actual, _ = gradient(two_levels(**ALL), as_matrix, vector)
        assert_close(actual, jax.value_and_grad(as_matrix)(vector, X))

    def test_other_collections_are_not_rounded(self):
        def attend(variables, x):
            scores = x @ variables["params"] + x @ variables["tables"]["rotary"]
            return scores + variables["tables"]["mask"], variables["tables"]

        mask = np.where(np.tri(D), 0, -np.inf).astype(np.float32)
        variables = {"params": np.zeros((D, D), np.float32)}
        variables["tables"] = {"mask": mask, "rotary": PARAMS["w"]}
        zero, x = two_levels(**ALL), np.eye(D, dtype=np.float32)
        actual = jax.jit(zero.apply(attend))(zero.shard(variables), zero.shard_batch(x))
        assert_same_bits(actual, attend(variables, x))

    def test_masters_stay_exact(self):
        zero = two_levels(quantize_weights="int4")
        tx, params = zero.optimizer(optax.sgd(1.0)), zero.shard(PARAMS, jnp.bfloat16)
        step = jax.jit(train_step(zero.value_and_grad(loss), tx))
        new, state, _ = step(params, tx.init(params), zero.shard_batch(X))
        grads = expected("int4", jnp.bfloat16)[1]
        moved = jax.tree.map(
            lambda w, m: np.float32(w) - m, params, zero_jax.master_params(state, new)
        )
        assert_close(moved, grads, rtol=1e-4)  # A difference of weights 1000 times its size.


REMATS = {
    "plain": lambda f: f,
    "remat": jax.checkpoint,
    "dots": functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable),
    "nested": lambda f: jax.checkpoint(jax.checkpoint(f)),
}


def gathered_bytes(compiled, group):
    gathers = [c for c in hlo.collectives(compiled) if c.kind == "all-gather"]
    assert {c.members for c in gathers} == {(0, 4), (0, 1, 2, 3)}
    return sum(c.bytes for c in gathers if c.group == group)


class TestSecondaryShards:
    @pytest.mark.parametrize(
        ("remat", "options"),
        [(name, {}) for name in REMATS]
        + [("remat", {"quantize_weights": "fp8"}), ("remat", {"offload": "all"})],
    )
    def test_the_backward_pass_stays_within_a_host(self, remat, options):
        zero, fn = two_levels(**HPZ, **options), functools.partial(loss, remat=REMATS[remat])
        args = zero.shard(PARAMS), zero.shard_batch(X)
        both = hlo.compile_lean(zero.value_and_grad(fn), *args)
        forward = hlo.compile_lean(zero.apply(fn), *args)
        assert_close(both(*args), expected(options.get("quantize_weights")))
        assert gathered_bytes(both, 2) == gathered_bytes(forward, 2)
        assert gathered_bytes(both, 4) > 1.5 * gathered_bytes(forward, 4)

    @pytest.mark.parametrize(
        "name",
        [
            "low-rank merge",
            "class token",
            "lookups",
            "unknown operations",
            "layers by index",
            "nested scans",
            "weight in a carry",
            "switch",
            "gradient penalty",
            "complex numbers",
        ],
    )
    def test_other_uses_of_weights(self, name):
        zero, fn = two_levels(**HPZ), weight_uses.loss_of(weight_uses.MODELS[name])
        args = zero.shard(weight_uses.PARAMS), zero.shard_batch(weight_uses.X)
        assert_close(jax.jit(zero.value_and_grad(fn))(*args), weight_uses.on_one_device(name))

    def test_second_derivatives(self):
        def curvature(grad):
            return jax.jit(jax.grad(lambda w, x: jnp.sum(grad(w, x) ** 2)))

        zero, fn = two_levels(**HPZ), lambda w, x: jnp.mean(jnp.sin(layer(layer(x, w), w)))
        actual = curvature(jax.grad(zero.apply(fn)))(zero.shard(PARAMS["w"]), zero.shard_batch(X))
        assert_close(actual, curvature(jax.grad(fn))(PARAMS["w"], X))

    def test_same_losses_as_stage_3_from_weights_loaded_after_setup(self):
        def losses(zero):
            tx = zero.optimizer(optax.sgd(0.5, momentum=0.9))
            state = tx.init(zero.shard(jax.tree.map(np.ones_like, PARAMS), jnp.bfloat16))
            step = jax.jit(train_step(zero.value_and_grad(loss), tx))
            params = zero.shard(PARAMS, jnp.bfloat16)
            for _ in range(3):
                params, state, value = jax.block_until_ready(step(params, state, X))
                yield value

        actual = list(losses(two_levels(**HPZ)))
        np.testing.assert_allclose(actual, list(losses(two_levels())), rtol=1e-5)
        assert_close(actual[0], expected(None, jnp.bfloat16)[0])

    @pytest.mark.parametrize(("format", "bytes_each"), [(None, 2), ("int8", 1 + 4 / 128)])
    def test_what_is_kept_for_the_backward_pass(self, format, bytes_each):
        def temporaries(layers, **options):
            zero = two_levels(quantize_weights=format, reduce_dtype=jnp.float16, **options)
            stack = zero.shard(jax.ShapeDtypeStruct((layers, 512, 512), jnp.float16))

            def fn(stack, x):
                return lax.scan(lambda x, w: (layer(x, w), None), x, stack)[0].sum()

            return hlo.temporaries(
                hlo.compile_lean(zero.value_and_grad(fn), stack, X[:8].repeat(8, 1))
            )

        more = temporaries(48, **HPZ) - temporaries(16, **HPZ) - temporaries(48) + temporaries(16)
        assert more / (32 * 512 * 512 / 4) == pytest.approx(bytes_each, rel=0.05)


def linear(w, rows):
    """The gradient is the sum of the rows, whatever `w` is."""
    return jnp.einsum("bij,ij->b", rows, w).sum()


class TestQuantizedGradients:
    @pytest.mark.parametrize(
        ("stage", "format", "microbatches", "options"),
        [
            (1, "int8", 2, {}),
            (2, "int4", 2, {"explicit": True}),
            (3, "int8", 1, {"reduce_dtype": jnp.bfloat16}),
            (3, "int4", 1, HPZ),
        ],
    )
    def test_matrices_are_rounded_in_two_hops(self, stage, format, microbatches, options):
        zero = two_levels(stage, quantize_grads=format, **options)
        (value, grads), compiled = gradient(zero, microbatches=microbatches)
        exact_value, exact = expected(None)
        assert_close(value, exact_value)
        # Uniform noise of a step, which is about 3 / limit of a term, in each of two hops.
        noise = 3 / {"int8": 127, "int4": 7}[format] * np.sqrt(2 / 6)
        for name in ("w", "stack", "loop"):
            assert grads[name].dtype == zero.reduce_dtype
            assert noise / 4 < error(grads[name].astype(float), exact[name]) < 1.5 * noise
        if zero.reduce_dtype == jnp.float32:
            assert_close([grads["b"], grads["small"]], [exact["b"], exact["small"]])
        codes = {c.members for c in hlo.collectives(compiled) if c.dtype == "s8"}
        assert codes == {(0, 1, 2, 3), (0, 4)}

    @pytest.mark.parametrize("options", [{}, ALL], ids=["alone", "with secondary shards"])
    def test_errors_average_out_over_steps_even_if_the_gradient_is_constant(self, options):
        zero = two_levels(**{"quantize_grads": "int4"} | options)
        rows = normal(
            0, 8, D, D, scale=0.01
        )  # Far below a step, which nearest rounding would drop.
        rows[:, ::4] = 1
        grad_fn, w = jax.jit(zero.value_and_grad(linear)), zero.shard(PARAMS["w"])
        exact, batch, grads = rows.sum(0), zero.shard_batch(rows), []
        for _ in range(256):
            grads.append(np.asarray(grad_fn(w, batch)[1]))
            w = zero.shard(np.asarray(w) - 1e-3 * grads[-1])
        assert error(np.mean(grads, 0), exact) < 1.2 * error(grads[0], exact) / np.sqrt(256)

    def test_terms_are_summed_in_float32(self):
        zero = Zero(3, quantize_grads="int8")
        rows = np.float32([256, 1, 1, 1, 1, 1, 1, 1])[:, None, None] * np.ones((D, D), np.float32)
        args = zero.shard(PARAMS["w"], jnp.bfloat16), zero.shard_batch(rows.astype(jnp.bfloat16))
        np.testing.assert_allclose(jax.jit(zero.value_and_grad(linear))(*args)[1], 263, rtol=1e-6)

    @pytest.mark.parametrize("poison", [np.nan, np.inf])
    def test_one_bad_entry_on_one_device_skips_the_step(self, poison):
        zero, rows = two_levels(**ALL), normal(0, 8, D, D)
        tx, w = zero.optimizer(optax.adam(0.1)), zero.shard(PARAMS["w"])
        rows[5, 17, 3] = poison
        step = jax.jit(train_step(zero.value_and_grad(linear), tx))
        new, state, _ = step(w, tx.init(w), zero.shard_batch(rows))
        assert zero_jax.metrics(state).skipped == 1
        assert_same_bits(new, w)


@pytest.mark.parametrize(
    "zero",
    [
        lambda: Zero(
            3,
            mesh(host=2, device=2, model=2),
            shard_axes=("host", "device"),
            model_specs=lambda path, shape: jax.P(None, "model") if len(shape) == 2 else None,
            **ALL | {"quantize_grads": "int8"},
        ),
        lambda: Zero(
            3,
            mesh(replica=2, host=2, device=2),
            replica_axes="replica",
            shard_axes=("host", "device"),
            offload="all",
            **ALL | {"quantize_grads": "int8"},
        ),
        lambda: Zero(
            3,
            mesh(True, host=2, device=3),
            shard_axes=("host", "device"),
            pad=True,
            **ALL | {"quantize_grads": "int8"},
        ),
    ],
    ids=["tensor parallel", "replicas and offload", "padding"],
)
def test_a_module_trains_with_everything_on(zero):
    def fn(model, x):
        return jnp.mean(jnp.sin(model(x)))

    rngs, zero, x = nnx.Rngs(0), zero(), normal(0, 48, D)
    reference = nnx.Sequential(nnx.Linear(D, 80, rngs=rngs), nnx.tanh, nnx.Linear(80, D, rngs=rngs))
    model = zero.shard(reference)
    optimizer = nnx.Optimizer(model, zero.optimizer(optax.sgd(1.0)), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, zero.value_and_grad(fn, microbatches=2)(model, x)[1])

    before = layout(nnx.state(model))
    step(model, optimizer, zero.shard_batch(x))
    assert layout(nnx.state(model)) == before
    moved = jax.tree.map(np.subtract, nnx.state(reference), zero.unshard(nnx.state(model)))
    assert_close(moved, nnx.grad(fn)(reference, x), rtol=0.03)  # Four steps of int8.


@pytest.mark.parametrize("shape", [{}, {"scan": False, "remat": True}], ids=["scan", "remat"])
@pytest.mark.long
def test_bytes_between_hosts_fall_3_7_times(shape):
    def between_hosts(**options):
        zero, model = (
            two_levels(reduce_dtype=jnp.bfloat16, **options),
            GPT(Config(96, 3, 128, **shape)),
        )
        tokens = jax.ShapeDtypeStruct((8, 9), jnp.int32)
        params = zero.shard(jax.eval_shape(model.init, jax.random.key(0), tokens), jnp.bfloat16)
        tx = zero.optimizer(optax.adamw(1e-3))
        state = zero.shard(jax.eval_shape(tx.init, params))
        step = train_step(zero.value_and_grad(model.loss), tx)
        compiled = hlo.compile_lean(step, params, state, zero.shard_batch(tokens))
        return hlo.bytes_between_hosts(compiled, 4) / sum(w.size for w in jax.tree.leaves(params))

    plain, ours = between_hosts(), between_hosts(**ALL)
    assert plain == pytest.approx(3 * 2 / 8, rel=0.1)  # Three passes over another host's shard.
    assert plain / ours >= 3.7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"quantize_weights": True},
            "quantize_weights must be None or one of 'int8', 'int4', 'fp8'",
        ),
        ({"quantize_grads": "fp8"}, "quantize_grads must be None or one of 'int8', 'int4', got"),
        ({"stage": 2, "quantize_weights": "int8"}, "Use stage=3, or drop quantize_weights"),
        ({"stage": 1, **HPZ}, "Use stage=3, or drop secondary_axes"),
        ({"stage": 0, "quantize_grads": "int8"}, "stage 1 or higher"),
        ({"secondary_axes": "host"}, "must be the last of shard_axes"),
        ({"secondary_axes": "node"}, "must be the last of shard_axes"),
        ({"secondary_axes": ("host", "device")}, "and not all of them"),
        ({"kernels": "reference"}, "nothing is quantized"),
        ({"kernels": "pallas", **ALL}, "one of 'auto', 'reference'"),
        ({"kernels": "tpu_ring", **ALL}, "need a TPU, and the device is 'cpu'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        two_levels(**options)
