"""Adapters train on a quantized base as on its decoded weights, and only codes are held or sent."""

import hlo
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import qwix
from flax import linen as nn
from flax import nnx
from helpers import assert_close, assert_same_bits, layout, mesh, normal
from quantization import indexed, model, recomputed, scanned, unrolled, with_rounded_base

from zero_jax import Zero, checkpoint, weights

X = normal(9, 24, 64)
long = pytest.mark.long


def reference(params, format):
    with jax.enable_x64():
        wide = jax.tree.map(np.float64, (with_rounded_base(params, format), X))
        loss, grads = jax.jit(jax.value_and_grad(scanned))(*wide)
        return np.asarray(loss), jax.tree.map(np.asarray, grads["lora"])


@pytest.mark.parametrize(
    ("loss", "format", "sizes", "options"),
    [
        (scanned, "nf4", {"data": 8}, {}),
        (recomputed, "int4", {"data": 3}, {"pad": True}),
        (unrolled, "int8", {"data": 1}, {"offload": "all"}),
        pytest.param(indexed, "nf4", {"data": 8}, {}, marks=long),
        pytest.param(scanned, "int4", {"data": 8}, {"stage": 1}, marks=long),
        pytest.param(scanned, "nf4", {"data": 4}, {"offload": "all"}, marks=long),
        pytest.param(scanned, "nf4", {"data": 3, "explicit": True}, {"pad": True}, marks=long),
        pytest.param(scanned, "nf4", {"data": 2}, {"activation_memory": 250_000}, marks=long),
        pytest.param(
            scanned,
            "nf4",
            {"data": 4, "model": 2, "explicit": True},
            {
                "shard_axes": "data",
                "model_specs": lambda path, _: jax.P(None, "model") if path[-1] == "down" else None,
            },
            marks=long,
        ),
    ],
)
def test_gradients_are_those_of_the_decoded_base(loss, format, sizes, options):
    params, zero = model(), Zero(mesh=mesh(**sizes), **{"stage": 3} | options)
    placed = zero.shard(weights.quantize(params, format))
    value, grads = jax.jit(zero.value_and_grad(loss, wrt="lora"))(placed, zero.shard_batch(X))
    assert_close((value, zero.unshard(grads["lora"])), reference(params, format))


@pytest.mark.parametrize(
    "options",
    [{}, *(pytest.param({"offload": x}, marks=long) for x in ("all", "disk"))],
    ids=str,
)
def test_a_step_trains_all_but_the_codes_and_scales(tmp_path, options):
    params, where = model(), {"offload_dir": tmp_path} if "disk" in options.values() else {}
    zero = Zero(3, mesh(data=2), **options, **where)
    weights.save(tmp_path / "base", params)
    loaded = weights.load(tmp_path / "base", zero.shard(params), quantize="nf4")
    before, before_layout = zero.unshard(loaded), layout(loaded)
    tx = optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1, momentum=0.9))
    step = zero.step(scanned, zero.optimizer(tx), microbatches=2)
    state = step.init(loaded)
    trained = params["base"]["gain"].size + sum(x.size for x in params["lora"].values())
    assert sum(x.size for x in jax.tree.leaves(state) if x.ndim > 1) == trained
    after, _, _ = step(loaded, state, zero.shard_batch(X))
    assert layout(after) == before_layout

    after, grads = zero.unshard(after), reference(params, "nf4")[1]
    expected = jax.tree.map(lambda w, g: w - 0.1 * (g + 0.5 * w), params["lora"], grads)
    assert_close(after["lora"], expected, rtol=1e-6)
    for name in ("up", "down"):
        assert_same_bits(after["base"][name], before["base"][name])


def compiled_gradient(loss, params, devices, rows=8):
    zero = Zero(3, mesh(data=devices), min_size=0)
    grad = zero.value_and_grad(loss, wrt="lora")
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params)
    x = zero.shard_batch(jax.ShapeDtypeStruct((rows, params["base"]["gain"].shape[1]), "f"))
    placed = zero.shard(weights.quantize(shapes, "nf4"))
    return hlo.compile_lean(lambda *args: grad(*args)[1]["lora"], placed, x)


@pytest.mark.parametrize(
    "loss", [scanned, *(pytest.param(x, marks=long) for x in (unrolled, recomputed, indexed))]
)
def test_codes_and_scales_travel_as_they_are_stored(loss):
    params = model(layers=2, width=256, hidden=512, rank=1)
    sent, count = hlo.traffic(compiled_gradient(loss, params, 4)), 2 * 2 * 256 * 512
    passes = 3 if loss is recomputed else 2
    assert count / 2 <= sent.pop(("all-gather", "u8")) <= passes * count / 2
    others = sum(x.nbytes for x in (params["base"]["gain"], *params["lora"].values()))
    assert sum(sent.values()) <= passes * (count / 64 * 4 + others) + others


@pytest.mark.parametrize(
    "loss", [scanned, *(pytest.param(x, marks=long) for x in (unrolled, recomputed, indexed))]
)
def test_one_device_decodes_a_layer_at_a_time_and_saves_none(loss):
    params = model(layers=8, width=256, hidden=512, rank=1)
    one_layer = 2 * params["base"]["up"][0].nbytes
    assert hlo.temporaries(compiled_gradient(loss, params, 1)) < 2.5 * one_layer


def test_a_models_own_codebook_sends_only_codes():
    """The codebook has as many entries as the batch has rows."""
    book, x = jnp.linspace(-1, 1, 16), normal(0, 16, 256, scale=0.1)
    codes = np.random.default_rng(0).integers(0, 256, (256, 128), np.uint8)
    params = {"codes": codes, "scale": normal(1, 256), "lora": normal(2, 256)}

    def loss(p, x):
        w = book[jnp.stack([p["codes"] >> 4, p["codes"] & 15], -1).reshape(256, 256)] * p["scale"]
        return jnp.mean(jnp.tanh((x + p["lora"]) @ w))

    zero = Zero(3, mesh())
    args = zero.shard(params), zero.shard_batch(x)
    compiled = jax.jit(zero.value_and_grad(loss, wrt="lora")).lower(*args).compile()
    expected = jax.jit(jax.grad(loss, allow_int=True))(params, x)["lora"]
    assert_close(compiled(*args)[1]["lora"], expected)
    assert sum(hlo.traffic(compiled).values()) < 2.2 * codes.nbytes


def test_a_quantized_weight_is_not_trained_or_cast():
    zero = Zero(3, mesh())
    base = zero.shard(weights.quantize({"w": normal(0, 64, 8)}, "nf4"))
    with pytest.raises(ValueError, match="Quantized weights are never trained"):
        zero.value_and_grad(lambda p, x: jnp.sum(x @ p["w"]))(base, X)
    with pytest.raises(ValueError, match="quantized weights, which are never trained"):
        zero.optimizer(optax.adamw(0.1)).init(base)
    with pytest.raises(TypeError, match="have been cast to bfloat16"):
        zero.apply(lambda p: p["w"])(jax.tree.map(lambda x: x.astype(jnp.bfloat16), base))


def lora_provider(qtype):
    rule = qwix.LoraRule(
        module_path=".*", weight_qtype=qtype, tile_size=64, rank=4, alpha=8, dropout=0.0
    )
    return qwix.LoraProvider([rule])


def qwix_linen(qtype):
    net = qwix.apply_lora_to_model(nn.Dense(256, use_bias=False), lora_provider(qtype))
    variables = jax.jit(net.init)(jax.random.key(0), jnp.ones((1, 192)))
    return variables, lambda p, x: jnp.mean(jnp.tanh(net.apply(p, x) + 1))


def qwix_nnx(qtype):
    net = nnx.Sequential(nnx.Linear(192, 256, use_bias=False, rngs=nnx.Rngs(0)))
    net = qwix.apply_lora_to_model(net, lora_provider(qtype), jnp.ones((1, 192)), rngs=nnx.Rngs(1))
    return net, lambda net, x: jnp.mean(jnp.tanh(net(x) + 1))


@pytest.mark.parametrize(
    ("make", "qtype"),
    [
        (qwix_linen, "nf4"),
        pytest.param(qwix_nnx, "nf4", marks=long),
        pytest.param(qwix_nnx, "int4", marks=long),
        pytest.param(qwix_linen, "int8", marks=long),
    ],
)
def test_qwixs_qlora_shards_trains_and_is_saved(tmp_path, make, qtype):
    def named(tree):
        tree = nnx.state(tree, nnx.Param) if isinstance(tree, nnx.Module) else tree
        return {jax.tree_util.keystr(k): x for k, x in jax.tree.leaves_with_path(tree)}

    def part(tree, word):
        (found,) = (x for name, x in named(tree).items() if word in name)
        return found

    (params, loss), x = make(qtype), normal(0, 16, 192)
    zero, other = Zero(3, mesh()), Zero(3, mesh(data=3), pad=True)
    placed = zero.shard(params, lambda path, _: None if "lora" in str(path) else jnp.bfloat16)
    assert part(placed, "qvalue").sharding.spec == jax.P(None, "data")
    assert part(placed, "scale").sharding.spec == jax.P(None, "data")

    step = zero.step(loss, zero.optimizer(optax.sgd(1.0)))
    state, batch = step.init(placed), zero.shard_batch(x)
    sent = hlo.traffic(step.lower(placed, state, batch).compile())
    assert sum(sent.values()) < 1.3 * 192 * 256  # On the CPU, a 4-bit code takes a byte.
    trained, state, _ = step(placed, state, batch)
    graph, pure = nnx.split(params) if make is qwix_nnx else (None, params)
    whole = (lambda p, x: loss(nnx.merge(graph, p), x)) if graph else loss
    grads = jax.jit(jax.grad(whole, allow_int=True))(pure, x)
    assert_close(part(trained, "lora_b"), -part(grads, "lora_b"))
    for word in ("qvalue", "scale"):
        assert_same_bits(part(trained, word), part(params, word))

    checkpoint.save(tmp_path / "run", trained)
    restored = checkpoint.restore(tmp_path / "run", other.shard(params))
    assert_same_bits(named(other.unshard(restored)), named(trained))
    weights.save(tmp_path / "model", restored, dtype=None)
    assert_same_bits(named(weights.load(tmp_path / "model", zero.shard(params))), named(trained))
