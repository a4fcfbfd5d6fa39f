"""`report` describes a real step."""

import json

import hlo
import jax
import jax.numpy as jnp
import optax
import pytest
import weight_uses
from flax import nnx
from flax.training.train_state import TrainState
from helpers import device_bytes, mesh, normal, train_step
from jax import lax

from zero_jax import Zero, report
from zero_jax._planning import traffic

X = normal(0, 8, 32)


def layers(params, x):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["stack"])[0].sum()


@pytest.fixture(scope="module")
def training():
    zero = Zero(3, mesh(host=2, device=4), shard_axes=("host", "device"), min_size=10)
    shapes = {"stack": (5, 32, 32), "odd": (17, 13), "few": (11,), "bias": (8,), "gain": ()}
    with pytest.warns(UserWarning, match="stay whole"):
        params = zero.shard({name: normal(0, *shape) for name, shape in shapes.items()})
    tx = zero.optimizer(optax.adam(1.0))
    step = jax.jit(train_step(zero.value_and_grad(layers), tx), donate_argnums=(0, 1))
    args = params, tx.init(params), zero.shard_batch(X)
    return report(zero, step, *args, strict=True), step.lower(*args).compile(), args


def test_leaves(training):
    found, _, args = training
    by_name = {leaf.name: leaf for leaf in found.leaves}
    assert {n: x.why_whole for n, x in by_name.items() if x.role == "param"} == {
        "params/stack": None,
        "params/odd": "8 divides no dimension; use pad=True",
        "params/few": "too small for 8 devices",
        "params/bias": "below min_size=10",
        "params/gain": "a scalar",
    }
    assert by_name["params/stack"].spec == ((), ("host", "device"), ())
    assert by_name["opt_state/inner/0/mu/odd"].why_whole is None
    assert sum(leaf.bytes for leaf in found.leaves) == device_bytes(args)


def test_collectives_are_multiplied_out_and_split_by_axis(training):
    found, compiled, _ = training
    kinds = {c.kind: c for c in found.collectives}
    layer = 32 * 32 * 4
    assert kinds["reduce-scatter"].count == 5
    assert kinds["reduce-scatter"].traffic == {"host": 5 * layer / 8, "device": 5 * layer * 3 / 4}
    assert found.traffic["host"] == pytest.approx(hlo.bytes_between_hosts(compiled, 4), abs=2)
    assert found.overlap == 0  # The CPU's collectives are synchronous.
    assert found.memory.temporaries == hlo.temporaries(compiled)
    assert found.memory.outputs < 1000  # The params and the state are donated.


def test_it_prints_plots_and_converts(training):
    found = training[0]
    assert "reduce-scatter  f32    host+device      5" in str(found)
    assert "below min_size=10</td>" in found._repr_html_()
    assert json.loads(found.to_json())["memory"]["peak"] == found.memory.peak
    pytest.importorskip("matplotlib").use("agg")
    assert sum(bar.get_width() for bar in found.plot().patches) * 1024 == found.memory.peak


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("unknown operations", {"w": "lu"}),
        ("nonlinear custom_vjp of a weight", {}),
        ("a shard_map of its own", {"w": "shard_map"}),
        ("weight changed in a carry", {"w": "a carry"}),
        ("scan over an expression", {"b": "scan", "stack": "scan"}),
        ("low-rank merge", {}),
        ("weight norm and L2", {}),
        ("nested scans", {}),
        ("learned initial state", {}),
    ],
)
def test_fallbacks(model, expected):
    zero = Zero(3)
    step = jax.jit(zero.value_and_grad(weight_uses.loss_of(weight_uses.MODELS[model])))
    args = zero.shard(weight_uses.PARAMS), zero.shard_batch(weight_uses.X)
    step.trace(*args)  # A trace that JAX reuses still shows them.
    found = {(name, f.operation) for f in report(zero, step, *args).fallbacks for name in f.weights}
    assert {name for name, _ in found} == set(expected)
    assert found >= set(expected.items())
    if expected:
        with pytest.raises(ValueError, match=f"fell back.* in {next(iter(expected.values()))}"):
            report(zero, step, *args, strict=True)


def test_equal_layers_are_told_apart():
    def loss(params, x):
        x = jax.checkpoint(jnp.matmul)(x, params["fine"])
        return jax.checkpoint(lambda x, w: x @ jnp.sort(w))(x, params["sorted"]).sum()

    zero = Zero(3)
    params = zero.shard(
        dict.fromkeys(["fine", "sorted"], jax.ShapeDtypeStruct((32, 32), "float32"))
    )
    assert [f.weights for f in report(zero, zero.apply(loss), params, X).fallbacks] == [("sorted",)]


def test_a_step_that_forgot_zero():
    zero, tx = Zero(3), optax.sgd(1.0, momentum=0.9)
    state = TrainState.create(apply_fn=None, params={"stack": normal(0, 2, 32, 32)}, tx=tx)

    def step(state, x):
        return state.apply_gradients(grads=jax.grad(layers)(state.params, x))

    assert {leaf.why_whole for leaf in report(zero, step, state, x=X).leaves} == {
        "not placed by zero.shard",
        "not made by zero.optimizer",
        "not placed by zero.shard_batch",
    }
    with pytest.raises(ValueError, match=r"use zero\.value_and_grad"):
        report(zero, step, zero.shard(state), X, strict=True)


def test_nnx_step_with_offload():
    zero = Zero(2, offload="optimizer")
    model = zero.shard(nnx.Linear(32, 8, rngs=nnx.Rngs(0)))
    optimizer = nnx.Optimizer(model, zero.optimizer(optax.adam(1.0)), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        optimizer.update(model, zero.value_and_grad(lambda m, x: m(x).sum())(model, x)[1])

    found = report(zero, step, model, optimizer, zero.shard_batch(X), strict=True)
    assert {x.why_whole for x in found.leaves if x.role == "param"} == {"stage 2"}
    assert sum(x.bytes for x in found.leaves if x.offloaded) == 2 * (32 * 8 + 8) * 4 / 8
    assert found.memory.host == 2 * (32 * 8 + 8) * 4 / 8
    assert optimizer.step[...] == 0


def test_a_loop_of_unknown_length_is_flagged():
    def decode(params, x):
        step = lambda x: x + jnp.abs(layers(params, x))  # noqa: E731
        return lax.while_loop(lambda x: x.sum() < 9, step, x)

    zero = Zero(3, activation_memory=None)
    found = report(zero, zero.apply(decode), zero.shard({"stack": normal(0, 3, 32, 32)}), X)
    assert [(c.count, c.exact) for c in found.collectives if c.kind == "all-gather"] == [(3, False)]
    assert "3?" in str(found)


def test_a_key_may_come_before_the_params_and_a_transfer_may_be_tiny():
    zero, key = Zero(3), jax.random.key(0)
    params, x = zero.shard({"stack": normal(0, 2, 32, 32)}), zero.shard_batch(X[:, 0])
    found = report(zero, lambda key, params, x: x[-1], key, params, x)
    assert [leaf.role for leaf in found.leaves] == ["other", "param", "other"]
    assert "use zero.value_and_grad" in str(found)


def test_the_arguments_in_the_wrong_order():
    with pytest.raises(TypeError, match=r"report\(zero, step"):
        report(layers, Zero(3))


SCHEDULE = """
%fused (p: f32[8]) -> f32[8] {
  %p = f32[8]{0} parameter(0)
  ROOT %dot = f32[8]{0} dot(%p, %p)
}
ENTRY %main (a: f32[8], b: s4[64]) -> f32[8] {
  %a = f32[8]{0} parameter(0)
  %b = s4[64]{0} parameter(1)
  %one = (f32[8]{0}, f32[32]{0}) all-gather-start(%a), replica_groups=[1,4]<=[4]
  %two = (s4[64]{0}, s4[64]{0}) collective-permute-start(%b), source_target_pairs={{0,1},{1,3}}
  %two.done = s4[64]{0} collective-permute-done(%two)
  %product = f32[8]{0} fusion(%a), kind=kOutput, calls=%fused
  %one.done = f32[32]{0} all-gather-done(%one)
  ROOT %sum = f32[8]{0} all-reduce(%product), replica_groups=[2,2]<=[2,2]T(1,0)
}
"""


def test_only_what_spans_a_product_overlaps():
    found = traffic.collectives(SCHEDULE, {"host": 2, "device": 2})
    assert [(c.kind, c.traffic, c.overlapped) for c in found] == [
        ("all-gather", {"host": 32, "device": 64}, 96),
        ("all-reduce", {"host": 32}, 0),
        ("collective-permute", {"host": 8, "device": 8}, 0),
    ]


def test_a_function_with_no_output_still_reports_its_fallback():
    zero = Zero(3)
    total = jax.new_ref(jnp.zeros((), device=jax.NamedSharding(zero.mesh, jax.P())))

    def record(w, x):
        total[...] = jnp.linalg.solve(w, x.T).sum()

    def step(w, x):
        zero.apply(record)(w, x)
        return zero.apply(lambda w, x: x @ w)(w, x)

    with pytest.raises(ValueError, match="fell back from gather at use"):
        report(zero, step, zero.shard(jnp.eye(16)), jnp.ones((8, 16)), strict=True)
