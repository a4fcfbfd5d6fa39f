"""Quantized weights have the reference's values, wherever they are made and however they lie."""

import doctest
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qwix
from flax import nnx
from helpers import assert_same_bits, device_bytes, layout, mesh, normal
from quantization import rounded
from safetensors.numpy import load_file, save_file

import zero_jax
from zero_jax import Zero, checkpoint, weights
from zero_jax.weights import _quantized_slices

LAYERS = [f"layers.{i}.weight" for i in range(2)]
PARAMS = {
    "blocks": normal(0, 192, 40),  # 8 shards of its rows would cut blocks, and 3 would not.
    "heads": normal(1, 5, 3, 64),
    "norm": normal(2, 2, 64),
    "odd": normal(3, 67, 25),
    "stack": normal(4, 2, 128, 24),
}
AXES = {"blocks": -2, "heads": -1, "odd": -2, "stack": -2}
FILE = {
    "blocks": PARAMS["blocks"].T.copy(),
    "heads": PARAMS["heads"].reshape(5, -1).T.copy(),
    "norm": PARAMS["norm"],
    "odd": PARAMS["odd"],
    **{name: x.T.copy() for name, x in zip(LAYERS, PARAMS["stack"], strict=True)},
}
TENSORS = {
    "blocks": weights.Tensor("blocks", axes=(1, 0)),
    "heads": weights.Tensor("heads", axes=((1, 2), 0)),
    "stack": weights.Tensor(LAYERS, axes=(2, 1)),
}


def names(path, leaf):
    return TENSORS.get(path[-1], path[-1])


def abstract(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


@pytest.fixture
def file(tmp_path):
    save_file(FILE, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def assert_rounded(found, format):
    assert_same_bits(found["norm"], PARAMS["norm"])
    for name, axis in AXES.items():
        expected = rounded(PARAMS[name], format, axis)
        np.testing.assert_allclose(np.asarray(found[name]), expected, rtol=2e-6, err_msg=name)


@pytest.mark.parametrize(
    ("format", "devices", "options"),
    [("nf4", 8, {}), ("int4", 3, {"offload": "all"}), ("int8", 1, {})],
)
def test_a_load_rounds_to_the_nearest_level_and_lies_as_shard_would_put_it(
    file, monkeypatch, format, devices, options
):
    monkeypatch.setattr(_quantized_slices, "_PIECE", 700)
    zero = Zero(3, mesh(explicit=devices == 3, data=devices), pad=True, min_size=0, **options)
    like = zero.shard(abstract(PARAMS))
    loaded = weights.load(file, like, names=names, quantize=format)
    assert_rounded(zero.unshard(loaded), format)
    on_host = weights.quantize(PARAMS, format)
    assert_same_bits(zero.unshard(loaded), on_host)
    assert layout(loaded) == layout(zero.shard(on_host)) == layout(weights.quantize(like, format))

    blocks, bits = loaded["blocks"], 8 if format == "int8" else 4
    assert blocks.codes.sharding.spec == blocks.scales.sharding.spec
    assert device_bytes(blocks) == 192 * 40 * (bits / 8 + 4 / 64) / devices
    assert_same_bits(weights.load(file, abstract_like(loaded), names=names), loaded)


def abstract_like(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree)


@pytest.mark.parametrize("explicit", [False, True])
def test_sharded_weights_are_quantized_where_they_lie(explicit):
    zero = Zero(3, mesh(explicit), pad=True, min_size=0)
    some = {name: PARAMS[name] for name in ("blocks", "odd")}
    found, expected = weights.quantize(zero.shard(some), "nf4"), weights.quantize(some, "nf4")
    assert layout(found) == layout(zero.shard(expected))
    assert_same_bits(zero.unshard(found), expected)
    made = zero.init(lambda: weights.quantize(jax.tree.map(jnp.asarray, some), "nf4"))
    assert layout(made) == layout(found)
    assert_same_bits(made, found)


def test_nf4_is_qwixs():
    x = PARAMS["blocks"]
    theirs = qwix.quantize(x, "nf4", channelwise_axes=[1], tiled_axes={0: 64})
    ours = weights.quantize({"w": x}, "nf4")["w"]
    codes = np.asarray(theirs.qvalue).astype(np.uint8)
    assert_same_bits([ours.codes, ours.scales], [codes[::2] << 4 | codes[1::2], theirs.scale])
    assert_same_bits(np.asarray(ours), qwix.dequantize(theirs))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_huge_tiny_and_zero_blocks_keep_their_dtype_and_their_size(dtype):
    size = np.array([1e4, 1e-3, 0, 1] if dtype == jnp.float16 else [1e30, 1e-30, 0, 1])
    x = (normal(0, 64, 4) * size).astype(dtype)
    found = np.asarray(weights.quantize({"w": x}, "int8")["w"])
    assert found.dtype == dtype
    half_a_step = np.abs(x.astype(float)).max(0) * (1 / 254 + float(jnp.finfo(dtype).eps) / 2)
    assert np.all(np.abs(found.astype(float) - x.astype(float)) <= half_a_step)


def test_the_default_takes_the_matrices_of_layers():
    shapes = {
        "embed_tokens/embedding": (96, 64),
        "wpe/table": (32, 64),
        "lm_head/kernel": (64, 96),
        "layers/g1": (80, 64),
        "layers/input_layernorm/scale": (80, 64),
        "layers/attention/bias": (80, 4, 16),
        "layers/lora_a": (80, 64, 8),
        "final": (64,),
        "layers/up/kernel": (80, 64, 128),
        "projection/kernel": (80, 64),
        "w_out": (64, 64),
    }
    tree = {k: jax.ShapeDtypeStruct(x, jnp.bfloat16) for k, x in shapes.items()}
    found = weights.quantize({"params": tree, "cache": tree}, "nf4")
    chosen = {k for k, x in found["params"].items() if isinstance(x, weights.Quantized)}
    assert chosen == {"layers/up/kernel", "projection/kernel", "w_out"}
    assert found["cache"] == tree


def test_a_rule_chooses_for_each_leaf_and_numpy_stays_numpy(file):
    formats = {"odd": "int8", "stack": "nf4"}
    found = weights.load(file, PARAMS, names=names, quantize=lambda path, _: formats.get(path[0]))
    assert {k: x.format for k, x in found.items() if isinstance(x, weights.Quantized)} == formats
    assert {type(x) for x in jax.tree.leaves(found)} == {np.ndarray}
    np.testing.assert_allclose(found["odd"], rounded(PARAMS["odd"], "int8"), rtol=2e-6)


def test_a_load_holds_a_piece_of_a_tensor_beside_its_codes(tmp_path, monkeypatch):
    monkeypatch.setattr(_quantized_slices, "_PIECE", 2**15)
    stack = np.ones((2, 1024, 1024), np.float32)
    save_file(dict(zip(LAYERS, stack, strict=True)), tmp_path / "model.safetensors")
    tracemalloc.start()
    weights.load(tmp_path, {"stack": stack}, names=names, quantize="nf4")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert stack.size // 2 < peak < stack.size // 2 + stack[0].nbytes // 4


def test_codes_go_through_checkpoints_and_decoded_weights_through_files(file, tmp_path):
    zero, other = (Zero(3, mesh(data=n), pad=True, min_size=0) for n in (8, 3))
    loaded = weights.load(file, zero.shard(abstract(PARAMS)), names=names, quantize="nf4")
    assert_same_bits(zero.shard(loaded, lambda path, _: None if "norm" in path else "f2"), loaded)

    checkpoint.save(tmp_path / "run", loaded)
    like = other.shard(weights.quantize(abstract(PARAMS), "nf4"))
    restored = checkpoint.restore(tmp_path / "run", like)
    assert layout(restored) == layout(like)
    assert_same_bits(other.unshard(restored), zero.unshard(loaded))
    with pytest.raises(ValueError, match=r"int4_codes' is in .like. but not"):
        checkpoint.restore(tmp_path / "run", weights.quantize(PARAMS, "int4"))

    weights.save(tmp_path / "out", restored, names=names)
    assert load_file(tmp_path / "out/model.safetensors").keys() == FILE.keys()
    assert_rounded(weights.load(tmp_path / "out", PARAMS, names=names), "nf4")
    assert_same_bits(weights.load(tmp_path / "out", like, names=names), restored)


def test_a_checkpoint_tells_lengths_whose_codes_fill_as_many_bytes(tmp_path):
    odd, even = (weights.quantize({"kernel": normal(0, n, 3)}, "nf4") for n in (127, 128))
    checkpoint.save(tmp_path, odd)
    assert_same_bits(checkpoint.restore(tmp_path, odd), odd)
    with pytest.raises(ValueError, match=r"'kernel' is .*127.* in the checkpoint but .*128"):
        checkpoint.restore(tmp_path, even)


def test_a_module_is_loaded_and_stays_a_module(tmp_path):
    tensors = {"kernel": normal(0, 64, 16), "bias": normal(1, 16)}
    save_file(tensors, tmp_path / "model.safetensors")
    zero = Zero(3, mesh())
    like = zero.shard(nnx.eval_shape(lambda: nnx.Linear(64, 16, rngs=nnx.Rngs(0))))
    net, x = weights.load(tmp_path, like, quantize="int4"), normal(2, 8, 64)
    assert isinstance(net.kernel.get_value(), weights.Quantized)
    expected = x @ rounded(tensors["kernel"], "int4") + tensors["bias"]
    np.testing.assert_allclose(zero.apply(lambda net, x: net(x))(net, x), expected, atol=2e-5)
    assert isinstance(net.kernel.get_value(), weights.Quantized)
    np.testing.assert_allclose(zero.unshard(net)(x), expected, atol=2e-5)


@pytest.mark.parametrize(
    ("format", "message"),
    [
        ("fp4", r"must be one of \['int8', 'int4', 'nf4'\], got 'fp4'"),
        (jnp.int8, "must be one of"),
        (lambda path, leaf: None, "No leaf was chosen"),
        (lambda path, leaf: leaf.ndim > 1, "The format of 'b' must be one of"),
        (lambda path, leaf: "nf4", r"'b' is float32\[4\], and only matrices"),
        ("nf4", "'w' has infinite or NaN values"),
    ],
)
def test_refusals(tmp_path, format, message):
    tensors = {"b": normal(0, 4), "w": np.full((4, 4), np.inf, np.float32)}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        weights.load(tmp_path, tensors, quantize=format)


def test_docstrings():
    names = {"jnp": jnp, "zero_jax": zero_jax}
    (test,) = doctest.DocTestFinder().find(weights.quantize, globs=names)
    assert doctest.DocTestRunner().run(test).failed == 0
