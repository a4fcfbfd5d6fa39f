"""When gathers start, which transfers share a collective, and that no value changes."""

import functools
import itertools
import re

import hlo
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from backends import on
from helpers import STAGES, assert_close, assert_same_bits, mesh, normal, train_step, whole_bytes
from jax import lax
from jax.extend.core import subjaxprs
from jaxprs import does, waits

from zero_jax import Zero, _passes, clip_by_global_norm
from zero_jax._grad import api
from zero_jax._sharding.transfers import kind_of

WIDTH, ROWS = 32, 16
BATCH = normal(99, ROWS, WIDTH)


def matrices(count, seed=0):
    return [normal(seed + i, WIDTH, WIDTH, scale=WIDTH**-0.5) for i in range(count)]


def chain(weights, x):
    for w in weights:
        x = jnp.tanh(x @ w)
    return jnp.mean(x**2)


@pytest.fixture
def unmerged(monkeypatch):
    """Leaves out the last pass, after which transfers are no longer equations of their own."""
    monkeypatch.setattr(_passes, "REGIONS", ())


def region(jaxpr):
    """The program that runs: the outermost one with transfers of its own."""
    if any(map(kind_of, jaxpr.eqns)):
        return jaxpr
    optimized = [x.params["optimized"].jaxpr for x in jaxpr.eqns if "optimized" in x.params]
    return next(filter(None, map(region, optimized or subjaxprs(jaxpr))), None)


def launches(compiled):
    return len(
        re.findall(r" (all-gather|all-reduce|all-to-all|reduce-scatter)\(", compiled.as_text())
    )


@pytest.mark.usefixtures("unmerged")
class TestPrefetch:
    @pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
    def test_each_gather_starts_one_layer_ahead_and_no_sooner(self, platform):
        zero = on(platform, Zero(3))
        jaxpr = region(jax.make_jaxpr(zero.apply(chain))(zero.shard(matrices(6)), BATCH).jaxpr)
        assert waits(jaxpr, "all_gather", "dot_general") == [max(i - 1, 0) for i in range(6)]
        # Only a GPU's compiler would merge gathers that do not wait for each other.
        assert (waits(jaxpr, "all_gather", "all_gather") == list(range(6))) == (platform == "gpu")

    def test_the_backward_pass_prefetches_too_and_keeps_the_last_weight(self):
        zero = Zero(3)
        program = jax.make_jaxpr(zero.value_and_grad(chain))(zero.shard(matrices(6)), BATCH)
        before = waits(region(program.jaxpr), "all_gather", "dot_general")
        # The first layer's input needs no gradient, so its weight is not gathered again either.
        assert len(before) == 6 + 4
        assert all(a < b for a, b in itertools.pairwise(before[1:]))

    def test_each_reduction_waits_for_the_one_before(self):
        zero = Zero(2)
        program = jax.make_jaxpr(zero.value_and_grad(chain))(zero.shard(matrices(4)), BATCH)
        assert waits(region(program.jaxpr), "reduce_scatter", "reduce_scatter") == list(range(4))

    def test_memory_does_not_grow_with_depth(self):
        zero, weight = Zero(3), jax.ShapeDtypeStruct((256, 256), jnp.float32)
        x = zero.shard_batch(jax.ShapeDtypeStruct((8, 256), jnp.float32))
        compiled = hlo.compile_lean(zero.value_and_grad(chain), zero.shard([weight] * 24), x)
        assert hlo.temporaries(compiled) < 5 * whole_bytes(weight)

    @pytest.mark.parametrize(
        ("dtype", "format"), [("float32", None), ("float32", "int8"), ("bfloat16", None)]
    )
    def test_a_kept_vector_does_not_keep_its_bucket(self, dtype, format):
        def loss(layers, x):
            for scale, w in layers:
                x = jnp.tanh(x * scale @ w)
            return x.astype(float).sum()

        def temporaries(depth):
            layer = [jax.ShapeDtypeStruct(shape, dtype) for shape in [(256,), (256, 256)]]
            x = zero.shard_batch(jax.ShapeDtypeStruct((8, 256), dtype))
            compiled = hlo.compile_lean(zero.value_and_grad(loss), zero.shard([layer] * depth), x)
            return hlo.temporaries(compiled)

        zero = Zero(3, quantize_weights=format)
        # Eight more layers add their activations, which are smaller than four int8 matrices.
        assert temporaries(12) - temporaries(4) < 4 * 256 * 256


def stack(layers, per_layer=2):
    return {
        "w": [np.stack(matrices(layers, 100 * i)) for i in range(per_layer)],
        "b": normal(7, layers, WIDTH),
    }


def scanned(params, x, wrap=lambda f: f, dtype=jnp.float32, **options):
    def layer(x, p):
        for w in p["w"]:
            x = jnp.tanh(x @ w.astype(dtype) + p["b"].astype(dtype))
        return x, x.sum(dtype=jnp.float32)

    x, sums = lax.scan(wrap(layer), x.astype(dtype), params, **options)
    return jnp.mean(x.astype(jnp.float32) ** 2) + 1e-3 * sums @ jnp.arange(len(sums), dtype=float)


class TestScans:
    @pytest.mark.parametrize("per_layer", [1, 3])
    def test_an_iteration_gathers_for_the_next(self, unmerged, per_layer):
        zero = on("gpu", Zero(3, min_size=1000))
        program = jax.make_jaxpr(zero.apply(scanned))(zero.shard(stack(8, per_layer)), BATCH)
        (loop,) = (eqn for eqn in region(program.jaxpr).eqns if eqn.primitive.name == "scan")
        body = loop.params["jaxpr"].jaxpr
        # The first product needs none of this iteration's gathers, and each runs beside a gather.
        assert waits(body, "dot_general", "all_gather") == list(range(per_layer))
        assert waits(body, "all_gather", "dot_general") == list(range(per_layer))

    def test_no_gather_starts_before_a_loop_that_precedes_its_use(self, unmerged):
        def model(params, x):
            x = lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x @ params[0], params[1])[0]
            return x @ params[2]

        zero, (first, *layers, head) = on("gpu", Zero(3)), matrices(5)
        params = zero.shard([first, np.stack(layers), head])
        jaxpr = region(jax.make_jaxpr(zero.apply(model))(params, BATCH).jaxpr)
        assert waits(jaxpr, "all_gather", "scan") == [0, 0, 1]

    @pytest.mark.parametrize(("layers", "spare"), [(7, 0), (8, 1)])
    def test_only_a_long_scan_spends_a_gather_on_it(self, layers, spare):
        zero = on("gpu", Zero(3, min_size=1000))
        compiled = jax.jit(zero.apply(scanned)).lower(zero.shard(stack(layers)), BATCH).compile()
        assert hlo.traffic(compiled) == {("all-gather", "f32"): (2 * layers + spare) * 4 * WIDTH**2}

    @pytest.mark.parametrize("name", ["gpu", "tpu"])
    @pytest.mark.parametrize(
        ("options", "zero", "microbatches"),
        [
            ({}, {}, 1),
            ({"reverse": True, "wrap": jax.checkpoint}, {}, 2),
            ({"unroll": 2}, {"mesh": mesh(explicit=True)}, 1),
            ({}, {"mesh": mesh(a=2, b=4), "shard_axes": ("a", "b"), "secondary_axes": "b"}, 1),
        ],
        ids=["plain", "reversed", "explicit", "hpZ"],
    )
    def test_the_numbers_are_one_devices(self, name, options, zero, microbatches):
        zero, params, loss = (
            on(name, Zero(3, **zero)),
            stack(9),
            functools.partial(scanned, **options),
        )
        step = jax.jit(zero.value_and_grad(loss, microbatches=microbatches))
        actual = step(zero.shard(params), zero.shard_batch(BATCH))
        assert_close(actual, jax.jit(jax.value_and_grad(loss))(params, BATCH))


class TestOnTpu:
    @pytest.mark.parametrize("stage", [1, 3])
    def test_the_compiler_sums_a_bfloat16_models_gradient_in_float32(self, stage):
        zero, w = on("tpu", Zero(stage)), matrices(1)[0].astype(jnp.bfloat16)
        x, y = BATCH.astype(jnp.bfloat16), normal(5, ROWS, WIDTH).astype(jnp.bfloat16)
        step = zero.value_and_grad(lambda w, b: jnp.sum(b[0] @ w * b[1], dtype=jnp.float32))
        args = zero.shard(w), zero.shard_batch((x, y))
        assert not any(does(eqn, "reduce_scatter") for eqn in jax.make_jaxpr(step)(*args).eqns)
        assert_close(jax.jit(step)(*args)[1], np.float64(x).T @ np.float64(y), rtol=1e-6)

    @pytest.mark.parametrize(
        "options", [{"reduce_dtype": jnp.bfloat16}, {"quantize_grads": "int8"}], ids=str
    )
    def test_but_not_if_that_would_change_the_wire(self, options):
        zero, w = on("tpu", Zero(3, **options)), normal(0, WIDTH, 256)
        program = jax.make_jaxpr(zero.value_and_grad(lambda w, x: (x @ w).sum()))(
            zero.shard(w), BATCH
        )
        assert any(does(x, "reduce_scatter") or does(x, "all_to_all") for x in program.eqns)


def many_leaves():
    """One large weight, and then layers of small ones in shapes that shard along any dimension."""
    shapes = {"up": (WIDTH, 67), "bias": (67,), "down": (67, WIDTH), "cube": (3, 2, WIDTH)}
    layers = [{k: normal(i, *s, scale=0.2) for k, s in shapes.items()} for i in range(6)]
    return {"large": normal(9, WIDTH, 1024, scale=0.1), "layers": layers}


def residual(params, x):
    for p in params["layers"]:
        x = x + jnp.tanh(x @ p["up"] + p["bias"]) @ p["down"]
        x = x + (x[:, None, None] * p["cube"]).mean((1, 2))
    return jnp.mean((x @ params["large"]) ** 2)


def unscheduled(fn, axes, *args, **_):
    return jax.jit(fn)(*args)


class TestSharing:
    @pytest.mark.parametrize("stage", STAGES)
    def test_25_leaves_take_a_few_collectives(self, stage):
        zero, params = Zero(stage, pad=stage == 3), many_leaves()
        tx = zero.optimizer(optax.sgd(1.0))
        args = zero.shard(params), tx.init(zero.shard(params)), zero.shard_batch(BATCH)
        compiled = jax.jit(train_step(zero.value_and_grad(residual), tx)).lower(*args).compile()
        assert launches(compiled) <= 8
        expected = jax.tree.map(jnp.subtract, params, jax.grad(residual)(params, BATCH))
        assert_close(zero.unshard(compiled(*args)[0]), expected)

    @pytest.mark.parametrize(
        "options",
        [
            {"reduce_dtype": jnp.bfloat16},
            {"quantize_weights": "fp8", "quantize_grads": "int4"},
            {"mesh": mesh(a=2, b=4), "shard_axes": "b", "replica_axes": "a"},
            {
                "mesh": mesh(a=2, b=4),
                "shard_axes": ("a", "b"),
                "secondary_axes": "b",
                "quantize_weights": "int8",
                "quantize_grads": "int8",
            },
        ],
        ids=["bfloat16", "quantized", "replicas", "two hops"],
    )
    @pytest.mark.long
    def test_sharing_changes_no_value(self, monkeypatch, options):
        zero = Zero(3, pad=True, **options)
        args = zero.shard(many_leaves()), zero.shard_batch(BATCH)
        shared = jax.jit(zero.value_and_grad(residual)).lower(*args).compile()
        monkeypatch.setattr(api, "scheduled", unscheduled)
        apart = jax.jit(zero.value_and_grad(residual)).lower(*args).compile()
        assert launches(shared) < launches(apart) / 2
        assert_same_bits(shared(*args), apart(*args))

    def test_a_gpu_copies_nothing_into_a_buffer(self):
        zero, params = on("gpu", Zero(3, pad=True)), many_leaves()
        traced = jax.jit(zero.value_and_grad(residual)).trace(zero.shard(params), BATCH)
        assert "concatenate" not in traced.lower().as_text()

    def test_ten_times_the_layers_need_no_more_kinds_of_bucket(self, unmerged):
        def kinds(layers):
            zero, params = Zero(3, pad=True), many_leaves()
            params["layers"] = params["layers"][:1] * layers
            program = jax.make_jaxpr(zero.value_and_grad(residual))(zero.shard(params), BATCH)
            maps = (x for x in region(program.jaxpr).eqns if kind_of(x))
            return len({x.params["transfers"] for x in maps if does(x, "concatenate")})

        assert 0 < kinds(120) <= kinds(12) + 2


def test_the_gradient_of_a_vmap():
    def total(fn, weights, batches):
        return jax.vmap(jax.jit(fn), (None, 0))(weights, batches).sum()

    zero, batches = Zero(3), normal(3, 2, ROWS, WIDTH)
    actual = jax.jit(jax.grad(total, 1), static_argnums=0)(
        zero.apply(chain), zero.shard(matrices(3)), batches
    )
    assert_close(actual, jax.grad(total, 1)(chain, matrices(3), batches))


def test_a_teacher_on_another_mesh():
    zero, other = Zero(3), Zero(3, mesh(a=2, b=4), shard_axes=("a", "b"))
    teacher = other.shard(matrices(2, seed=10))

    def loss(weights, x, apply=other.apply):
        return (chain(weights, x) - apply(chain)(teacher, x)) ** 2

    actual = jax.jit(zero.value_and_grad(loss))(zero.shard(matrices(2)), BATCH)
    assert_close(actual, jax.value_and_grad(loss)(matrices(2), BATCH, lambda fn: fn))


def test_a_model_with_effects_still_has_each_once():
    seen = []

    def loss(weights, x):
        for i, w in enumerate(weights):
            x = jnp.tanh(x @ w)
            jax.debug.callback(lambda _, i=i: seen.append(i), x[0, 0])
        return jnp.mean(x**2)

    zero = Zero(3)
    actual = jax.jit(zero.value_and_grad(loss))(zero.shard(matrices(3)), BATCH)
    assert_close(actual, jax.value_and_grad(chain)(matrices(3), BATCH))
    jax.effects_barrier()
    assert sorted(seen) == [0, 1, 2]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("devices", [1, 8])
def test_the_update_needs_no_second_copy_of_the_state(dtype, devices):
    zero = Zero(3, mesh(data=devices))
    params = zero.shard([jax.ShapeDtypeStruct((512, 512), jnp.float32)] * 6, dtype)
    tx = zero.optimizer(optax.chain(clip_by_global_norm(1.0), optax.adamw(1e-3)), loss_scale=8.0)
    state = zero.shard(jax.eval_shape(tx.init, params))
    update = jax.jit(train_step(lambda _, grads: (0.0, grads), tx), donate_argnums=(0, 1))
    compiled = update.lower(params, state, params).compile()
    assert hlo.temporaries(compiled) < 0.05 * whole_bytes(state) / devices


class TestLookup:
    TABLE = normal(0, 256, WIDTH)

    @pytest.mark.parametrize("mode", ["fill", "clip", "promise_in_bounds"])
    @pytest.mark.parametrize(
        "zero",
        [
            {},
            {"mesh": mesh(explicit=True)},
            {"mesh": mesh(a=2, b=4), "shard_axes": ("a", "b"), "sequence_axes": "b"},
        ],
        ids=["plain", "explicit", "sequence"],
    )
    def test_a_few_rows_travel_in_place_of_the_table(self, mode, zero):
        def loss(table, tokens):
            rows = table.at[tokens].get(mode=mode, fill_value=3 if mode == "fill" else None)
            return jnp.mean(jnp.sin(rows) * BATCH[:8, None]), rows

        zero, tokens = Zero(3, **zero), np.random.default_rng(0).integers(-300, 300, (8, 4))
        tokens[:, 0] = 7
        args = zero.shard(self.TABLE), zero.shard_batch(tokens)
        compiled = jax.jit(zero.value_and_grad(loss, has_aux=True)).lower(*args).compile()
        assert sum(hlo.traffic(compiled).values()) < self.TABLE.nbytes / 2
        expected = jax.value_and_grad(loss, has_aux=True)(self.TABLE, tokens)
        assert_close(compiled(*args), expected)
        assert_same_bits(compiled(*args)[0][1], expected[0][1])

    @pytest.mark.parametrize("dtype", [np.uint8, np.uint32])
    def test_unsigned_indices(self, dtype):
        zero, tokens = Zero(3), np.array([0, 5, -1, 200] * 2).astype(dtype)
        take = functools.partial(jnp.take, axis=0, mode="clip")
        rows = jax.jit(zero.apply(take))(zero.shard(self.TABLE), zero.shard_batch(tokens))
        assert_same_bits(rows, take(self.TABLE, tokens))

    def test_a_batch_of_symbolic_size_can_be_exported(self):
        zero, tokens = Zero(3), np.arange(8)
        shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("8*b"), jnp.int32)
        table, lookup = zero.shard(self.TABLE), jax.jit(zero.apply(lambda t, i: t[i]))
        exported = jax.export.export(lookup)(table, shape)
        assert_same_bits(exported.call(table, zero.shard_batch(tokens)), self.TABLE[:8])

    def test_they_travel_exactly_and_in_two_bytes_when_the_rest_is_quantized(self):
        zero = Zero(3, quantize_weights="int8", quantize_grads="int4")
        table, tokens = self.TABLE.astype(jnp.bfloat16), np.arange(ROWS) * 9
        step = zero.value_and_grad(
            lambda t, i: (jnp.sin(t[i]).sum(dtype=float), t[i]), has_aux=True
        )
        args = zero.shard(table), zero.shard_batch(tokens)
        compiled = jax.jit(step).lower(*args).compile()
        (_, rows), grad = compiled(*args)
        assert_same_bits(rows, table[tokens])
        assert_close(np.asarray(grad)[tokens], jnp.cos(rows))
        assert {dtype for _, dtype in hlo.traffic(compiled)} == {"u16", "s32"}

    def test_many_rows_do_not(self):
        zero, tokens = Zero(3), np.zeros((8, 32), np.int32)
        compiled = jax.jit(zero.apply(lambda table, tokens: table[tokens]))
        compiled = compiled.lower(zero.shard(self.TABLE), zero.shard_batch(tokens)).compile()
        assert hlo.traffic(compiled) == {("all-gather", "f32"): self.TABLE.nbytes}

    def test_a_bfloat16_tables_gradient_is_summed_in_float32(self):
        zero, tokens = Zero(3), np.full((ROWS, 1), 200)
        weights = BATCH[:, None].astype(jnp.bfloat16)
        step = zero.value_and_grad(lambda t, b: jnp.sum(t[b[0]] * b[1], dtype=jnp.float32))
        _, grad = jax.jit(step)(
            zero.shard(self.TABLE, jnp.bfloat16), zero.shard_batch((tokens, weights))
        )
        assert_close(np.asarray(grad)[200], np.float64(weights).sum((0, 1)), rtol=1e-6)
