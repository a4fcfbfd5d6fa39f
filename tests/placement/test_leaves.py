"""`zero.shard` and `zero.init` tell weights from settings, scales and statistics."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import qwix
from flax import nnx
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training.train_state import TrainState
from helpers import assert_close, assert_same_bits, device_bytes, layout, normal
from qwix.contrib import awq, smooth_quant

import pallas_kernels
from zero_jax import Zero

BF16 = jnp.bfloat16


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Module:
    """As in Equinox, every field is a leaf."""

    weight: jax.Array
    rate: float = 0.1
    heads: int = 2
    limits: tuple = (0.5, {"upper": 2.0})


@pytest.fixture(params=["shard", "init"])
def place(request):
    if request.param == "shard":
        return Zero(3).shard
    return lambda tree, dtype: Zero(3).init(lambda: tree, dtype=dtype)


def test_the_settings_of_a_module_stay_python_numbers(place):
    placed = place({"layer": Module(jnp.ones((8, 8))), "gain": 2.0}, BF16)
    weight, *settings = jax.tree.leaves(placed["layer"])
    assert (weight.dtype, device_bytes(weight)) == (BF16, 16)
    assert [(type(x), x) for x in settings] == [(float, 0.1), (int, 2), (float, 0.5), (float, 2.0)]
    assert len(placed["gain"].devices()) == 8


def test_the_counter_of_a_training_state_is_no_setting(place):
    params = {"layer": Module(jnp.ones(8))}
    placed = place(TrainState.create(apply_fn=None, params=params, tx=optax.identity()), None)
    assert len(placed.step.devices()) == 8
    assert type(placed.params["layer"].rate) is float


def test_lookahead_params_are_params(place):
    placed = place(optax.LookaheadParams.init_synced(np.ones((8, 8), np.float32)), BF16)
    assert [(x.dtype, device_bytes(x)) for x in placed] == [(BF16, 16)] * 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Packed:
    data: jax.Array
    step: jax.Array
    minimum: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class QTensor:
    """The fields of AQT's. Its `bias` holds zero points."""

    qvalue: jax.Array
    scale: list
    scale_t: list
    bias: list


def codes(dtype=jnp.int8):
    return jnp.ones((64, 16), dtype)


SCALES, VECTOR = jnp.full((8, 16), 1.001), jnp.full(16, 1.001)
QUANTIZED = {
    "int8": lambda: pallas_kernels.quantize(jnp.asarray(normal(0, 1024, 256)), "int8"),
    "fp8": lambda: pallas_kernels.quantize(jnp.asarray(normal(0, 1024, 256)), "fp8"),
    "any object": lambda: Packed(codes(jnp.int4), SCALES, SCALES),
    "a pair": lambda: (codes(jnp.uint8), SCALES),
    "short names": lambda: {"q": codes(jnp.int8), "s": SCALES},
    "parallel trees": lambda: {"weights": {"up": codes(jnp.int8)}, "scales": {"up": SCALES}},
    "Qwix": lambda: {"qvalue": codes(jnp.int8), "scale": SCALES, "zero_point": SCALES},
    "GPTQ": lambda: {"up.qweight": codes(jnp.int32), "up.scales": SCALES.astype(jnp.float16)},
    "nnx": lambda: nnx.Dict(qvalue=nnx.Param(codes(jnp.int8)), scale=nnx.Param(SCALES)),
    "AQT": lambda: QTensor(codes(), [SCALES, VECTOR], [SCALES.T], [SCALES]),
    "AQT in floats": lambda: QTensor(codes(jnp.float32), [SCALES], [SCALES.T], []),
    "AQT restored": lambda: {"qvalue": codes(), "scale": {"0": SCALES}, "bias": {"0": SCALES}},
    "a list of scales": lambda: {"kernel": codes(), "scale": [VECTOR]},
    "a list of codes": lambda: {"qweight": [codes(jnp.int32)] * 2, "scale": VECTOR},
    "a pair with a list": lambda: (codes(), [SCALES, VECTOR]),
    "parallel lists": lambda: {"weights": {"up": codes()}, "scales": {"up": [VECTOR]}},
    "scales below": lambda: {"kernel": codes(), "quant": {"scale": VECTOR, "zero": [VECTOR]}},
    "scales below any key": lambda: {"kernel": codes(), "rows": {"scale": SCALES}},
    "codes below": lambda: {"kernel": {"value": codes()}, "kernel_scale": VECTOR},
    "HQQ": lambda: {"W_q": codes(jnp.uint8), "meta": {"scale": VECTOR, "zero": VECTOR}},
    "bitsandbytes": lambda: {"up.weight": codes(jnp.uint8), "up.weight.absmax": VECTOR},
    "scales of scales": lambda: {
        "weight": codes(jnp.uint8),
        "quant_state": {"code": VECTOR, "state2": {"absmax": VECTOR}},
    },
}


@pytest.mark.parametrize("dtype", [BF16, lambda path, leaf: BF16], ids=["dtype", "rule"])
@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_array_is_sharded_but_never_cast(place, name, dtype):
    quantized = QUANTIZED[name]()
    placed = place({"q": quantized, "norm": {"scale": jnp.ones(8)}}, dtype)
    assert_same_bits(placed["q"], quantized)
    assert device_bytes(placed["q"]) * 8 == sum(x.nbytes for x in jax.tree.leaves(quantized))
    assert placed["norm"]["scale"].dtype == BF16


@pytest.mark.parametrize(
    ("box", "field"), [(awq.WithAwqScale, "awq_scale"), (smooth_quant.WithSqScale, "inv_sq_scale")]
)
def test_the_scales_around_a_qwix_array_are_never_cast(box, field):
    extra = {field: VECTOR, "contracting_axis": 0}
    layer = {"kernel": box(array=qwix.QArray(codes(), SCALES), how=None, **extra), "bias": VECTOR}
    placed = Zero(3).shard(layer, BF16)
    assert_same_bits(placed["kernel"], layer["kernel"])
    assert placed["bias"].dtype == BF16


def test_the_scales_of_qwix_activations_are_never_cast():
    rule = qwix.QuantizationRule(weight_qtype="int8", act_qtype="int8", act_static_scale=True)
    model = nn.Sequential([nn.Dense(16), nn.LayerNorm()])
    model = qwix.quantize_model(model, qwix.PtqProvider([rule]))
    params = model.init(jax.random.key(0), normal(0, 8, 16))["params"]
    placed = Zero(3).shard(params, BF16)
    assert {x.dtype for x in jax.tree.leaves(placed.pop("layers_1"))} == {jnp.dtype(BF16)}
    assert placed["layers_0"].pop("bias").dtype == BF16
    del params["layers_0"]["bias"]
    assert any(name.endswith("_scale") for name in params["layers_0"])
    assert_same_bits(placed["layers_0"], params["layers_0"])


NORM = {"scale": jnp.ones(16), "bias": jnp.ones(16)}
BESIDE_CODES = {
    "a sibling": {"Dense_0": {"kernel": codes()}, "LayerNorm_0": NORM},
    "a child": {"kernel": codes(), "final": NORM},
    "a stacked child": {"kernel": codes()[None], "final": {"scale": jnp.ones((1, 16))}},
    "a list": [{"kernel": codes()}, NORM],
    "a named list": {"layers": [{"kernel": codes()}, NORM]},
    "a list of norms": {"kernel": codes(), "norms": [NORM]},
    "flat": {"q_proj.weight": codes(), "q_norm.scale": VECTOR},
    "a parent": {"QuantDense_0": {"kernel": codes()}, **NORM},
    "names like a part's": {"weight": codes(), "quant_norm": NORM, "upscale": {"kernel": SCALES}},
}


@pytest.mark.parametrize("name", BESIDE_CODES)
def test_the_weights_of_another_layer_are_cast(name):
    placed = Zero(3).shard(BESIDE_CODES[name], BF16)
    assert {x.dtype.name for x in jax.tree.leaves(placed)} == {"int8", "bfloat16"}


def test_weights_beside_codes_are_cast():
    weights = {"bias": jnp.ones(16), "lora_a": jnp.ones((64, 2))}
    layer = {"kernel": codes(jnp.int8), "kernel_scale": SCALES, **weights}
    table = {"ids": jnp.arange(64), "w": jnp.ones(8), "ln_scale": jnp.ones(8)}
    layer, table, alone = Zero(3).shard([layer, table, {"w": codes(jnp.float8_e4m3fn)}], BF16)
    cast = [layer["bias"], layer["lora_a"], table["w"], table["ln_scale"], alone["w"]]
    assert [x.dtype for x in cast] == [BF16] * 5
    assert layer["kernel_scale"].dtype == jnp.float32
    short = Zero(3).shard({"q": codes(jnp.int8), "s": SCALES, "bias": jnp.ones(16)}, BF16)
    assert (short["s"].dtype, short["bias"].dtype) == (jnp.float32, BF16)


@pytest.mark.parametrize(("stage", "offload"), [(1, None), (3, None), (3, "all")])
def test_fp8_layers_train_in_a_train_state(stage, offload):
    zero, model = (
        Zero(stage, offload=offload),
        nn.Dense(16, dot_general_cls=nn.Fp8DirectDotGeneralOp),
    )
    variables = model.init(jax.random.key(0), normal(0, 32, 16))

    def train(state, value_and_grad, place):
        grad_fn = value_and_grad(lambda v, x: jnp.mean(model.apply(v, x) ** 2))
        step = jax.jit(lambda s, x: s.apply_gradients(grads=grad_fn(s.params, x)[1]))
        for seed in range(3):
            state = jax.block_until_ready(step(state, place(normal(seed, 32, 16))))
        return state

    def create(tx):
        return TrainState.create(apply_fn=None, params=variables, tx=tx)

    first = zero.shard(create(zero.optimizer(optax.sgd(0.1))))
    last = train(first, zero.value_and_grad, zero.shard_batch)
    expected = train(create(optax.sgd(0.1)), jax.value_and_grad, jnp.asarray)
    assert_close(last.params, expected.params)
    assert layout(last) == layout(first)
    for dtype in (BF16, lambda path, leaf: BF16):
        cast = zero.shard(create(optax.sgd(0.1)), dtype).params
        assert cast["params"]["kernel"].dtype == BF16
        assert_same_bits(cast[OVERWRITE_WITH_GRADIENT], variables[OVERWRITE_WITH_GRADIENT])
