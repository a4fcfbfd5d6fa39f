"""A loss whose end runs on all rows at once works with all else that micro-batches do."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_close, mesh, normal
from jax.experimental import io_callback
from microbatch_rules import BATCH, PARAMS, PARTS, ROWS, check, errors, rule_and_result

import zero_jax
from zero_jax import Zero


def without_the_first(p, b):
    """Weights are used before the cut and after it."""
    e = errors(p, b["x"]) * b["mask"]
    return jnp.sqrt(e[1:] ** 2 @ p["table"][: len(e) - 1] ** 2) + jnp.sum(p["w"] ** 2)


def of_sliced_inputs(p, b):
    return errors(p, b["x"][1:]).sum()


ZEROS = {
    "one row": lambda: (Zero(0, mesh(data=1)), ROWS),
    "stage 1": lambda: (Zero(1, mesh(data=4)), 2),
    "stage 2": lambda: (Zero(2, mesh(data=2)), 4),
    "explicit": lambda: (Zero(3, mesh(True, data=4)), 2),
    "budget": lambda: (Zero(3, mesh(data=2), activation_memory=2**20), 4),
}


@pytest.mark.parametrize("loss", [without_the_first, of_sliced_inputs])
@pytest.mark.parametrize("name", ZEROS)
def test_it_is_that_of_the_whole_batch(name, loss):
    rule, result = rule_and_result(loss, *ZEROS[name]())
    check(result, loss)
    assert "on all rows at once" in rule and f"{__file__}:" in rule


@pytest.mark.long
@pytest.mark.parametrize("offload", [None, "optimizer", "all", "disk"])
def test_steps_with_offload_and_a_loss_scale(offload, tmp_path):
    options = {"offload_dir": tmp_path} if offload == "disk" else {}
    zero = Zero(3, mesh(data=2), offload=offload, **options)
    tx = zero.optimizer(optax.sgd(0.1), loss_scale=128.0)
    step = zero.step(without_the_first, tx, microbatches=PARTS)
    params, expected = zero.shard(PARAMS), PARAMS
    state = step.init(params)
    for _ in range(2):
        params, state, loss = step(params, state, zero.shard_batch(BATCH))
        value, grads = jax.value_and_grad(without_the_first)(expected, BATCH)
        expected = optax.tree.add_scale(expected, -0.1, grads)
        assert_close(loss, value)
    assert_close(zero.unshard(params), expected)


def test_a_model_with_explicit_types():
    def loss(p, b):
        h = jnp.einsum("bd,dc->bc", b["x"], p["w"], out_sharding=jax.P("data"))
        return jnp.sum(jax.reshard(jnp.sin(h), jax.P())[1:] ** 2)

    zero = Zero(3, mesh(True, data=2))
    with jax.set_mesh(zero.mesh):
        rule, result = rule_and_result(loss, zero)
        expected = jax.value_and_grad(loss)(PARAMS, zero.shard_batch(BATCH))
    assert_close(result, expected)
    assert "forward pass runs twice" in rule


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_the_model_still_runs_in_micro_batches(wrap):
    def memory(parts):
        @wrap
        def loss(w, x):
            h = jax.lax.scan(lambda h, _: (jnp.tanh(h @ w), None), x, length=8)[0]
            return jnp.square(h).sum((1, 2))[1:].sum()

        zero = Zero(3, mesh(data=2), activation_memory=None)
        step = jax.jit(zero.value_and_grad(loss, microbatches=parts))
        args = zero.shard(normal(0, 32, 32)), zero.shard_batch(normal(1, 64, 64, 32))
        return step.lower(*args).compile().memory_analysis().temp_size_in_bytes

    assert memory(8) < memory(1) / 4


def test_a_model_before_chunks_that_only_the_whole_batch_has():
    def loss(p, b):
        e = errors(p, b["x"])
        return sum(jnp.sin(e[i : i + 6]).sum() for i in range(0, len(e), 6))

    rule, result = rule_and_result(loss)
    check(result, loss)
    assert "forward pass runs twice" in rule


def test_draws_and_keys_for_each_row_need_no_tail():
    def loss(p, b):
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(len(b["x"])))
        half = jax.random.randint(key, (len(keys) // 2 + 1,), 0, 9)
        levels = jnp.concatenate([half, 9 - half])[: len(keys)] * jax.vmap(jax.random.normal)(keys)
        return errors(p, b["x"] * levels[:, None]).mean()

    key = jax.random.key(0)
    assert rule_and_result(loss)[0].endswith("whole batch, as without its 4 micro-batches.")


def test_a_total_in_a_mutable_array_is_refused():
    def loss(p, b):
        total = jax.new_ref(jnp.zeros(()))
        total[...] += errors(p, b["x"]).sum()
        return total[...] / len(b["x"])

    with pytest.raises(ValueError, match="a side effect keeps it"):
        rule_and_result(loss)


def test_a_large_tail_is_warned_of():
    def loss(w, x):
        return jnp.tanh(x[1:] @ w).sum()

    zero = Zero(0, mesh(data=1))
    types = [jax.ShapeDtypeStruct(x, np.float32) for x in ((8, 2**16), (256, 8))]
    with pytest.warns(UserWarning, match=r"slice at .*result is right.*12\d\.\d+ MiB.*weight="):
        jax.eval_shape(zero.value_and_grad(loss, microbatches=4), *types)


def test_aux_and_prints_are_each_micro_batch_s_own():
    seen = []

    def loss(p, b):
        e = errors(p, b["x"])
        jax.debug.callback(seen.append, e[1:].sum())
        return e[1:].sum(), e

    zero = Zero(3, mesh(data=1))
    step = jax.jit(zero.value_and_grad(loss, has_aux=True, microbatches=PARTS))
    (value, aux), grads = step(zero.shard(PARAMS), BATCH)
    jax.effects_barrier()
    expected = errors(PARAMS, BATCH["x"]).reshape(PARTS, -1)
    assert_close((aux, np.sort(seen)), (expected, np.sort(expected[:, 1:].sum(1))))
    check((value, grads), lambda p, b: errors(p, b["x"])[1:].sum())


def test_a_side_effect_that_the_loss_reads_is_not_repeated():
    def loss(p, b):
        factor = io_callback(lambda: np.float32(2), jax.ShapeDtypeStruct((), np.float32))
        return factor * errors(p, b["x"])[1:].sum()

    with pytest.raises(ValueError, match=r"slice at .* a side effect keeps it.*weight="):
        rule_and_result(loss, Zero(3, mesh(data=1)))


def test_nor_is_one_that_it_counts():
    def loss(p, b):
        mask = io_callback(lambda x: x, jax.typeof(b["mask"]), b["mask"])
        return jnp.mean(errors(p, b["x"]), where=mask > 0)

    with pytest.raises(ValueError, match=r"result of a side effect.*in the batch.*weight="):
        rule_and_result(loss, Zero(3, mesh(data=1)))


@pytest.mark.parametrize("stream", [False, True])
def test_both_passes_and_the_tail_draw_the_same_mask(stream):
    def masked(p, x, mask):
        return jnp.sum((errors(p, x * mask[:, None] + 1) * (mask + 1))[1:])

    def loss(p, b, source):
        mask = jax.random.bernoulli(source() if stream else source, 0.5, b["mask"].shape)
        return masked(p, b["x"], mask), mask

    zero, source = Zero(3, mesh(data=2)), nnx.Rngs(0) if stream else jax.random.key(0)
    step = nnx.jit(zero.value_and_grad(loss, has_aux=True, microbatches=PARTS))
    (value, masks), grads = step(zero.shard(PARAMS), zero.shard_batch(BATCH), source)
    check((value, grads), lambda p, b: masked(p, b["x"], np.ravel(masks)))
    assert len(np.unique(masks, axis=0)) > 1
    assert not stream or source.default.count[...] == PARTS


def test_a_random_number_on_both_sides_of_the_cut_is_one_number():
    def loss(p, b):
        level = jax.random.uniform(key) + 1
        return errors(p, b["x"] * level)[1:].sum() / level

    key = jax.random.key(0)
    check(rule_and_result(loss)[1], loss)


def test_batch_norm_before_it_keeps_the_micro_batch_s_statistics():
    class Model(nnx.Module):
        def __init__(self):
            self.norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
            self.out = nnx.Linear(4, 2, rngs=nnx.Rngs(0))

    def loss(model, x, parts=1):
        h = jnp.concatenate([model.norm(part) for part in jnp.split(x, parts)])
        return jnp.sin(model.out(h))[1:].sum()

    ours, plain = Model(), Model()
    result = nnx.jit(Zero(0, mesh(data=2)).value_and_grad(loss, microbatches=2))(ours, BATCH["x"])
    value, grads = nnx.value_and_grad(loss)(plain, BATCH["x"], 2)
    assert_close(result[0], value)
    assert_close(jax.tree.leaves(nnx.state(result[1], nnx.Param)), jax.tree.leaves(grads))
    assert_close(ours.norm.mean[...], plain.norm.mean[...])


@pytest.mark.parametrize("uses", ["head", "tail", "both"])
def test_a_decay_in_a_rule_counts_once(uses):
    decay = jax.custom_vjp(lambda w: w)
    decay.defvjp(lambda w: (w, w), lambda w, g: (g + 0.1 * w,))

    def loss(p, b):
        w = decay(p["w"])
        e = errors({"w": p["w"] if uses == "tail" else w}, b["x"])
        return e[1:].sum() * jnp.sum(p["w"] if uses == "head" else w)

    check(rule_and_result(loss)[1], loss)


def test_closures_and_second_derivatives():
    def second(differentiate):
        def outer(p, factor):
            def loss(p, b):
                return jnp.sin(factor * errors(p, b["x"] * factor)[1:] @ np.arange(len(b["x"]) - 1))

            return jnp.sum(differentiate(loss)(p, BATCH)[1]["w"] ** 2)

        return jax.jit(jax.grad(outer, (0, 1)))(PARAMS, 0.1)

    zero = Zero(3, mesh(data=2))
    actual = second(lambda loss: zero.value_and_grad(loss, microbatches=PARTS))
    assert_close(actual, second(jax.value_and_grad))


def test_report_names_what_runs_on_all_rows():
    zero = Zero(0, mesh(data=1))
    grad_fn = zero.value_and_grad(of_sliced_inputs, microbatches=2)
    (rule,) = zero_jax.report(zero, grad_fn, zero.shard(PARAMS), BATCH).accumulation
    assert "All of it runs on all rows at once, because of slice at" in rule
