"""What the compiled program holds and sends under a budget, and what users are told of it."""

import dataclasses
import functools
import itertools

import hlo
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from backends import on
from budgets import LEAST, fitted, summary_of, trace
from helpers import assert_close, mesh, normal, whole_bytes
from long_models import Model, problem

import zero_jax
from zero_jax import Zero
from zero_jax._grad.budget import DeviceMemory

PARAMS = {
    "up": normal(0, 6, 16, 128, scale=0.2),
    "down": normal(1, 6, 128, 16, scale=0.1),
    "head": normal(2, 16, 512, scale=0.2),
}
X = normal(3, 4, 1024, 16)


def stack(params, x, wrap=lambda layer: layer):
    def layer(x, weights):
        return x + jax.nn.gelu(x @ weights[0]) @ weights[1], None

    x, _ = jax.lax.scan(wrap(layer), x, (params["up"], params["down"]))
    return jax.nn.logsumexp(x @ params["head"], -1).mean()


def under(budget, stage=3):
    return Zero(stage, mesh(data=4), activation_memory=budget)


def compiled(budget, loss=stack, stage=3, **options):
    traced, args = trace(under(budget, stage), loss, PARAMS, X, **options)
    return traced.lower().compile(hlo.LEAN), traced, args


@functools.cache
def as_written():
    return hlo.temporaries(compiled(None)[0])


@pytest.mark.parametrize("share", [0.5, 0.08])
def test_temporaries_stay_within_the_budget(share):
    step, _, args = compiled(budget := int(share * as_written()))
    assert hlo.temporaries(step) <= 1.1 * budget
    assert_close(step(*args), jax.jit(jax.value_and_grad(stack))(PARAMS, X))


@pytest.mark.long
def test_fewer_flops_are_recomputed_as_the_budget_rises():
    budgets = np.geomspace(0.08, 2, 8) * as_written()
    extra = [summary_of(trace(under(x), stack, PARAMS, X)[0]).extra_flops for x in budgets]
    assert all(a >= b for a, b in itertools.pairwise(extra))
    assert extra[0] > 0.1 and extra[-1] == 0 and len(set(extra)) > 2  # Tiling a loss adds none.


@pytest.mark.parametrize("budget", ["auto", "1GiB"])
def test_a_program_that_fits_is_left_as_it_is(budget):
    texts = [trace(under(x, 2), stack, PARAMS, X)[0].lower().as_text() for x in (None, budget)]
    assert texts[0] == texts[1]


def test_a_weight_is_gathered_once_for_all_tiles():
    step, traced, _ = compiled(LEAST)
    assert len(summary_of(traced).tiled) == 2
    traffic = hlo.traffic(step)
    assert traffic["all-gather", "f32"] <= 2 * whole_bytes(PARAMS)
    assert traffic["reduce-scatter", "f32"] == whole_bytes(PARAMS) // 4


@pytest.mark.parametrize("microbatches", [1, 2])
def test_spare_memory_keeps_the_gathered_weights(microbatches):
    x = normal(3, 8, 4, 16)
    traced, args = trace(under("1GiB"), stack, PARAMS, x, microbatches=microbatches)
    step = traced.lower().compile()
    assert hlo.traffic(step)["all-gather", "f32"] == summary_of(traced).kept == whole_bytes(PARAMS)
    assert_close(step(*args), jax.value_and_grad(stack)(PARAMS, x))


@pytest.mark.parametrize(("width", "explicit"), [(64, False), (64, True), (67, False)])
def test_a_kept_stack_is_gathered_a_layer_at_a_time(width, explicit):
    def loss(layers, x):
        layer = jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None))
        return jnp.mean(jax.lax.scan(layer, x, layers)[0] ** 2)

    layers, x = normal(1, 5, width, width, scale=0.2), normal(2, 8, width)
    zero = Zero(3, mesh(explicit=explicit), pad=True, activation_memory="1GiB")
    step, args = jax.jit(zero.value_and_grad(loss)), (zero.shard(layers), zero.shard_batch(x))
    found = zero_jax.report(zero, step, *args).collectives
    assert [x.count for x in found if x.kind == "all-gather"] == [5]
    assert_close(zero.unshard(step(*args)), jax.value_and_grad(loss)(layers, x))


@pytest.mark.long
def test_a_users_own_policy_is_kept():
    policy = jax.checkpoint_policies.dots_saveable
    loss = functools.partial(stack, wrap=functools.partial(jax.checkpoint, policy=policy))
    result, summary = fitted(under(LEAST), loss, PARAMS, X)
    assert [x.type for x in summary.tiled] == ["float32[4, 1024, 512]"]
    assert (summary.largest[0].type, summary.largest[0].bytes) == (
        "float32[4, 1024, 128]",
        6 * 1024 * 128 * 4,
    )
    assert_close(result, jax.jit(jax.value_and_grad(stack))(PARAMS, X))


def test_a_loss_that_is_tiled_by_hand_keeps_its_checkpoint():
    def loss(params, x):
        one = jax.checkpoint(lambda tile: jax.nn.logsumexp(tile @ params["head"], -1))
        return jax.lax.map(one, x.reshape(4, 16, 64, 16).swapaxes(0, 1)).mean()

    logits = 1024 * 512 * 4
    assert hlo.temporaries(compiled(None, loss)[0]) < logits / 2


@pytest.mark.long
def test_a_budget_need_not_have_room_for_the_gradients():
    params = PARAMS | {"many": [normal(4, 256, 256)] * 100}
    budget = int(0.3 * as_written())
    traced, _ = trace(under(budget), stack, params, X)
    assert summary_of(traced).estimate > budget
    assert hlo.temporaries(traced.lower().compile(hlo.LEAN)) <= 1.1 * budget


def sorted_pairs(params, x):
    scores = jnp.einsum("btd,bsd->bts", x @ params["head"], x @ params["head"])
    return jnp.sort(scores.reshape(-1))[::7].mean()


LINE = f"test_memory_and_traffic.py:{sorted_pairs.__code__.co_firstlineno + 2} "


def test_a_budget_that_cannot_be_met_names_the_largest_tensors():
    with pytest.raises(ValueError, match=rf"budget is 1.00 MiB.*\[4194304\] from {LINE}"):
        trace(under("1MiB"), sorted_pairs, PARAMS, X)
    zero = under(LEAST)
    args = zero.shard(PARAMS), zero.shard_batch(X)
    text = str(zero_jax.report(zero, zero.value_and_grad(sorted_pairs), *args))
    assert "The budget is not met" in text and LINE in text


def test_report_says_what_was_done_and_what_it_costs():
    zero = under(int(0.08 * as_written()))
    found = zero_jax.report(
        zero, zero.value_and_grad(stack), zero.shard(PARAMS), zero.shard_batch(X)
    )
    (summary,) = found.activations
    # The first matmul of each layer and the head run again, on top of three passes of each.
    assert summary.extra_flops == pytest.approx((6 * 128 + 512) / (3 * (12 * 128 + 512)), abs=0.07)
    line = f"test_memory_and_traffic.py:{stack.__code__.co_firstlineno + 2} "
    assert any(x.source.startswith(line) for x in summary.tiled)
    assert line in str(found) and "more FLOPs" in str(found)
    assert found.to_dict()["activations"][0]["tiled"][0]["bytes"] == summary.tiled[0].bytes


@pytest.mark.long
def test_plan_says_how_long_a_sequence_fits():
    model, memory = Model("of_flax", layers=1), 2**24
    loss, params, batch = problem(model, length=16)
    job = params, loss, optax.adam(0.1)
    found = zero_jax.plan(*job, "v5e-8", batch=batch, memory=memory, settings=[{"stage": 3}])
    longest = found.candidates[0].longest
    assert f"{longest:,}" in str(found)

    def fits(length):
        zero = on("tpu", Zero(3, activation_memory=DeviceMemory(memory)))
        rows = jax.tree.map(lambda x: jax.ShapeDtypeStruct((8, length), x.dtype), batch)
        return summary_of(trace(zero, loss, params, rows)[0]).fits

    assert fits(longest) and not fits(int(1.25 * longest))


@pytest.mark.parametrize(
    ("value", "expected"),
    [("20GiB", 20 * 2**30), (" 1.5 gb", 15 * 10**8), (2e9, 2 * 10**9), (np.int64(4096), 4096)],
)
def test_a_budget_may_be_spelled_in_many_ways(value, expected):
    assert under(value).activation_memory == expected
    assert dataclasses.replace(under(value)) == under(expected)


@pytest.mark.parametrize("value", ["20", "20G", "Auto", 0.5, 20, -1, True, np.inf, np.nan, [2**30]])
def test_a_budget_that_may_mean_something_else_is_refused(value):
    with pytest.raises(ValueError, match='a size such as "20GiB"'):
        under(value)
