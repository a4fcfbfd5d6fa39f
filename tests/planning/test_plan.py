"""`plan`, on the devices present and by formula. `tests/compilers` has it on other targets."""

import importlib.util
import json
import os

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import device_bytes, mesh

import zero_jax
from zero_jax import Zero, estimate, plan
from zero_jax._planning import steps, targets, trials


def shaped(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def matmul_loss(params, x):
    return jnp.tanh(x @ params).astype(jnp.float32).mean()


@pytest.fixture
def no_compilers(monkeypatch):
    find = importlib.util.find_spec
    hidden = ("libtpu", "jax_cuda")
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n: None if n.startswith(hidden) else find(n)
    )


def test_figures_are_those_of_the_real_step():
    model, x = nn.Sequential([nn.Dense(256), nn.tanh, nn.Dense(64)]), np.ones((16, 64), np.float32)

    def loss(params, x, key, training):
        return (model.apply(params, x) * jax.random.normal(key) if training else 0).sum()

    shapes, key = jax.eval_shape(model.init, jax.random.key(0), x), jax.random.key(1)
    (found,) = plan(
        shapes,
        loss,
        optax.adam(1.0),
        batch=x,
        args=(key, True),
        dtype=jnp.bfloat16,
        settings=[{"stage": 3, "reduce_dtype": jnp.bfloat16}],
        microbatches=2,
    ).candidates
    zero = eval(found.code, {"zero_jax": zero_jax})
    params, tx = zero.init(model.init, key, x, dtype=jnp.bfloat16), zero.optimizer(optax.adam(1.0))
    step = zero.step(loss, tx, microbatches=2)
    args = params, step.init(params), zero.shard_batch(x), key, True
    memory = step.lower(*args).compile().memory_analysis()
    assert (found.source, found.fits) == ("compiler", True)
    assert (found.parts["params"], found.parts["optimizer"]) == tuple(map(device_bytes, args[:2]))
    assert found.parts["temporaries"] == memory.temp_size_in_bytes


def test_it_allocates_nothing_and_recommends_what_fits():
    before = sum(x.nbytes for x in jax.live_arrays())
    found = plan(  # A terabyte of state.
        shaped(64, 2**15, 2**15),
        lambda p, x: jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, p)[0].sum(),
        optax.adam(1.0),
        batch=shaped(8, 2**15),
        settings=[{"stage": 0}, {"stage": 3}, {"stage": 3, "offload": "optimizer"}],
        memory=400e9,
    )
    assert sum(x.nbytes for x in jax.live_arrays()) - before < 1000
    assert [(c.fits, c.source) for c in found.candidates[:2]] == [
        (False, "formula"),
        (True, "compiler"),
    ]
    assert found.candidates[2].host == pytest.approx(16 * 2**36 / 8, rel=1e-6)
    assert found.recommended.options == {"stage": 3}


def test_a_module_with_frozen_weights_and_a_model_axis():
    model = nnx.eval_shape(lambda: nnx.LoRALinear(64, 64, lora_rank=8, rngs=nnx.Rngs(0)))

    def columns(path, shape):
        return jax.P(None, "model") if path[-1] == "kernel" else None

    found = plan(
        model,
        lambda m, x: jnp.sin(m(x)).sum(),
        optax.adam(1.0),
        batch=shaped(8, 64),
        settings=[{"stage": 3, "model_specs": columns}],
        mesh_shape={"data": 4, "model": 2},
        wrt=nnx.LoRAParam,
    )
    (candidate,) = found.candidates
    assert candidate.parts["optimizer"] == pytest.approx(2 * 2 * 64 * 8 * 4 / 4, rel=0.05)
    zero = eval(candidate.code, {"zero_jax": zero_jax, "jax": jax, "columns": columns})
    assert zero == Zero(3, mesh(data=4, model=2), model_specs=columns)
    assert json.loads(found.to_json())["recommended"]["options"]["model_specs"] == "columns"


@pytest.mark.parametrize(
    ("target", "extra", "code"),
    [
        ("v5e-256", "tpu", "zero_jax.Zero(stage=3)"),
        (
            "16xH100",
            "gpu-compiler",
            'zero_jax.Zero(stage=1, mesh=zero_jax.host_mesh(), shard_axes=("host", "device"))',
        ),
    ],
)
def test_without_the_compiler_it_gives_the_formula(no_compilers, target, extra, code):
    found = plan(
        shaped(2**17, 2**16), matmul_loss, optax.adam(1.0), target, batch=shaped(256, 2**17)
    )
    expected = estimate(2**33, np.prod(list(found.mesh.values())), 3, reduce_dtype=jnp.float32)
    assert {c.source for c in found.candidates} == {"formula"}
    assert found.candidates[3].peak == pytest.approx(expected.total, rel=1e-6)
    assert f"`{extra}` extra" in str(found)
    assert found.recommended.code == code
    assert f"<pre>zero = {code[:21]}" in found._repr_html_()
    pytest.importorskip("matplotlib").use("agg")
    assert len(found.plot().get_yticklabels()) == len(found.candidates)


@pytest.mark.parametrize("target", [None, "v5e-8"])
def test_frozen_leaves_have_no_state_under_any_active_mesh(no_compilers, target):
    params = {"base": shaped(1024, 1024), "lora": shaped(1024, 64)}
    with jax.set_mesh(mesh(explicit=True, x=2, y=4)):
        (found,) = plan(
            params,
            lambda p, x: matmul_loss(p["lora"], x @ p["base"]),
            optax.adam(1.0),
            target,
            batch=shaped(8, 1024),
            settings=[{"stage": 1}],
            wrt="lora",
        ).candidates
    assert found.parts["optimizer"] == pytest.approx(12 * 1024 * 64 / 8, rel=0.01)
    assert found.traffic["data"] == pytest.approx(6 * 1024 * 64 * 7 / 8, rel=0.01)


def test_the_formula_follows_each_leafs_layout(no_compilers):
    settings = [{}, {"pad": True}, {"pad": True, "min_size": 10**7}]
    settings += [{"pad": True, "model_specs": lambda path, shape: jax.P("model")}]
    found = plan(
        shaped(1002, 1001),
        matmul_loss,
        optax.adam(1.0),
        "v5e-8",
        batch=shaped(4, 1002),
        settings=[{"stage": 3, **setting} for setting in settings],
        mesh_shape={"data": 4, "model": 2},
    )
    shares = [2 * 1002 * 1001 / candidate.parts["params"] for candidate in found.candidates]
    assert shares == pytest.approx([1, 4, 1, 8], rel=1e-4)


def test_when_nothing_fits(no_compilers):
    found = plan(
        shaped(2**20, 2**20), matmul_loss, optax.adam(1.0), "v5e-1", batch=shaped(1, 2**20)
    )
    assert found.recommended is None
    assert "Nothing fits" in str(found)


def test_a_step_is_planned_with_its_own_setting_first(no_compilers):
    params = zero_jax.weights.quantize(
        {"base": shaped(1024, 1024), "lora": shaped(1024, 64)}, "nf4"
    )
    zero = Zero(3, mesh(data=2), offload="optimizer", reduce_dtype=jnp.bfloat16)
    tx = zero.optimizer(optax.adam(1.0), loss_scale=128)
    step = zero.step(
        lambda p, x: matmul_loss(p["lora"], x @ p["base"]), tx, wrt="lora", microbatches=2
    )
    found = plan(params, step, "4xL4", batch=shaped(8, 1024))
    own, adapters = found.candidates[0], 1024 * 64
    assert own.code == 'zero_jax.Zero(stage=3, offload="optimizer", reduce_dtype="bfloat16")'
    assert [c.name for c in found.candidates].count(own.name) == 1
    assert {str(c.options["reduce_dtype"]) for c in found.candidates} == {"bfloat16"}
    assert found.n_params == 1024**2 + adapters
    assert own.parts["params"] == (1024**2 // 2 + 1024**2 // 64 * 2 + 2 * adapters) / 4
    assert own.host == pytest.approx((12 + 2) * adapters / 4, rel=1e-3)
    assert (
        'loss_scale=128)\nstep = zero.step(loss_fn, tx, microbatches=2, wrt="lora")' in own.recipe
    )
    with pytest.raises(TypeError, match="The step has its own wrt"):
        plan(params, step, batch=shaped(8, 1024), wrt="base")


def test_the_longest_row_is_no_shorter_than_one_that_compiled_and_fits(monkeypatch):
    monkeypatch.setattr(trials, "longest_sequence", lambda *_: 0)
    options = {"batch": shaped(8, 17, dtype=jnp.int32), "settings": [{"stage": 0}], "memory": 1e9}
    found = plan(shaped(8, 8), lambda w, x: w[x].sum(), optax.sgd(1.0), **options)
    assert found.recommended.longest == 16


def test_an_integer_among_the_arguments_may_be_a_size():
    def loss(params, x, columns):
        return matmul_loss(params[:, :columns], x)

    options = {"batch": shaped(8, 8), "args": [4], "settings": [{"stage": 0}]}
    assert plan(shaped(8, 8), loss, optax.sgd(1.0), **options).candidates[0].source == "compiler"


def test_a_step_keeps_the_axes_of_its_mesh():
    zero = Zero(3, mesh(x=2, y=4), shard_axes="y", replica_axes="x")
    step = zero.step(matmul_loss, zero.optimizer(optax.adam(1.0)))
    own, _ = steps.setting_of(step, ("x", "y"))
    found = plan(shaped(64, 64), step, batch=shaped(8, 64), settings=[own]).candidates[0]
    assert eval(found.code, {"zero_jax": zero_jax, "jax": jax}) == zero
    assert (found.source, found.parts["params"]) == ("compiler", 2 * 64 * 64 / 4)


def test_the_disk_is_tried_when_offload_is_needed(no_compilers):
    def loss(params, x):
        return matmul_loss(params["kernel"][0], x)

    def offloads(width, **options):
        params = {"kernel": shaped(64, width, width)}
        found = plan(params, loss, optax.adam(1.0), "v5e-1", batch=shaped(1, width), **options)
        return [c.options.get("offload") for c in (found.recommended, found.candidates[-1])], found

    assert offloads(1024)[0] == [None, "all"]
    assert offloads(8192)[0] == ["optimizer", "disk"]
    tiers, found = offloads(8192, host_memory=12e9)
    assert tiers == ["disk", "disk"]
    assert (found.recommended.host, found.recommended.disk) == (0, pytest.approx(18 * 2**32))
    assert "on a 4-bit base" in found.advice


def test_libtpu_is_told_not_to_ask_a_metadata_server(monkeypatch):
    def describe(*args, **kwargs):
        raise InterruptedError(os.environ["TPU_SKIP_MDS_QUERY"])

    monkeypatch.delenv("TPU_SKIP_MDS_QUERY", raising=False)
    monkeypatch.setattr(targets.Target, "missing_compiler", None)
    monkeypatch.setattr(targets.topologies, "get_topology_desc", describe)
    with pytest.raises(InterruptedError, match="1"):
        plan(shaped(8, 8), matmul_loss, optax.sgd(1.0), "v5e-8", batch=shaped(8, 8))
    assert "TPU_SKIP_MDS_QUERY" not in os.environ


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("v5e-256", {"data": 256}),
        ("V5LITEPOD-8", {"data": 8}),
        ("v5p-512", {"data": 256}),
        ("256xv5p", {"data": 256}),
        ("v4-8", {"data": 4}),
        ("h100", {"data": 1}),
        ("1xA100-40GB", {"data": 1}),
        ("2 x RTX 4090", {"data": 2}),
        ("tpu7x-16", {"data": 16}),
        ("4xTPU7x", {"data": 8}),
        ("32 x H100", {"host": 4, "device": 8}),
    ],
)
def test_target_names(name, sizes):
    assert targets.named(name).sizes == sizes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "v9-8"}, "known ones are v4-N, v5e-N.*NxH100"),
        ({"target": "v5e-12"}, "v5e-8, v5e-16"),
        ({"target": "12xH100"}, "whole hosts of 8"),
        ({"settings": []}, "list of dicts"),
        ({"settings": {"stage": 3}}, "list of dicts"),
        ({"settings": [{"stage": 3, "ofload": "all"}]}, "list of dicts"),
        ({"settings": [{"stage": 3, "replica_axes": "host"}]}, "pass mesh_shape"),
        ({"settings": [{"stage": 1, "offload": "all"}]}, "Use stage=3"),
        ({"target": "v5e-8", "settings": [{"stage": 1, "pad": True}]}, "drop pad"),
        ({"target": "v5e-8", "settings": [{"stage": 3, "kernels": "gpu"}]}, "Hopper"),
        ({"mesh_shape": {"data": 3}}, "has 3 devices, and 8xcpu has 8"),
        ({"memory": "80GB"}, "memory must be a number"),
        ({"host_memory": 0}, "host_memory must be between"),
        ({"offload": "all"}, "Options of Zero go in settings"),
        ({"batch": shaped(3, 8)}, "The batch does not divide"),
    ],
)
def test_bad_input(no_compilers, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        plan(shaped(8, 8), matmul_loss, optax.sgd(1.0), **{"batch": shaped(8, 8)} | options)
