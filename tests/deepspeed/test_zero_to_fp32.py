"""What DeepSpeed's `zero_to_fp32.py` made of a real stage-3 checkpoint loads, tied as it was.

`data/deepspeed/README.md` describes the files and the model.
"""

import hashlib
import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, assert_same_bits, mesh
from safetensors.numpy import load_file, save_file

import zero_jax
from zero_jax import Zero, weights

DATA = pathlib.Path(__file__).parents[1] / "data/deepspeed"
FP32 = DATA / "zero_to_fp32"
ENGINE = json.loads((FP32 / "engine.json").read_text())
CONFIG = json.loads((DATA / f"cases/{ENGINE['case']}.json").read_text())["ds_config"]
BLOCK = {"g": (24,), "w1": (24, 41), "b1": (41,), "w2": (41, 24)}
ZERO = Zero(3, mesh(data=4), pad=True)


def shapes():
    sizes = {"embed": (67, 24), "blocks": [BLOCK, BLOCK], "final_g": (24,)}
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x, jnp.float32), sizes, is_leaf=lambda x: type(x) is tuple
    )


def names(path, leaf):
    if path == ("embed",):
        return weights.Tensor("embed.weight", tied="head.weight")
    return weights.Tensor(".".join(map(str, path)), axes=range(len(leaf.shape))[::-1])


def loss_fn(params, tokens):
    def rms(x):
        return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)

    x = params["embed"][tokens[:, :-1]]
    for w in params["blocks"]:
        x += jnp.tanh((rms(x) * w["g"]) @ w["w1"] + w["b1"]) @ w["w2"]
    logits = (rms(x) * params["final_g"]) @ params["embed"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def tensors():
    return {k: x for file in FP32.glob("*.safetensors") for k, x in load_file(file).items()}


def test_the_masters_are_the_engines_bit_for_bit(tmp_path):
    setup = zero_jax.from_deepspeed(CONFIG, mesh=mesh(data=4))
    params = weights.load(FP32, setup.zero.shard(shapes(), setup.param_dtype), names=names)
    state = weights.load_masters(FP32, setup.tx.init(params), params, names=names)
    weights.save(tmp_path, params, state, names=names)
    exported = load_file(tmp_path / "model.safetensors")
    digests = {name: hashlib.sha256(x.tobytes()).hexdigest() for name, x in exported.items()}
    assert digests == ENGINE["sha256"]


def test_the_loss_is_pytorchs_and_the_tied_weight_gets_both_gradients():
    params = weights.load(FP32, ZERO.shard(shapes()), names=names)
    with np.load(DATA / "tiny_tokens.npz") as file:
        tokens = file["tokens"][-1]
    loss, grads = jax.jit(ZERO.value_and_grad(loss_fn))(params, ZERO.shard_batch(tokens))
    assert_close(loss, ENGINE["loss_on_last_batch"], rtol=2e-6)
    assert_close(ZERO.unshard(grads), jax.jit(jax.grad(loss_fn))(ZERO.unshard(params), tokens))


@pytest.mark.parametrize("dropped", ["embed.weight", "head.weight"])
def test_either_name_will_do(tmp_path, dropped):
    stored = tensors()
    expected = stored.pop(dropped)
    save_file(stored, tmp_path / "model.safetensors")
    params = weights.load(tmp_path, ZERO.shard(shapes()), names=names)
    assert_same_bits(ZERO.unshard(params)["embed"], expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: np.concatenate([x[:-1], -x[-1:]]), "'head.weight' differs from 'embed.weight'"),
        (lambda x: x[:-1], r"'head.weight' .* has shape \(66, 24\)"),
    ],
)
def test_a_head_that_was_not_tied_is_refused(tmp_path, change, message):
    stored = tensors()
    save_file(stored | {"head.weight": change(stored["head.weight"])}, tmp_path / "a.safetensors")
    with pytest.raises(ValueError, match=message):
        weights.load(tmp_path, ZERO.shard(shapes()), names=names)


def test_the_copy_is_named_if_names_leaves_it_out():
    def untied(path, leaf):
        return "embed.weight" if path == ("embed",) else names(path, leaf)

    with pytest.raises(ValueError, match=r"Tensor\('embed.weight', tied='head.weight'\)"):
        weights.load(FP32, ZERO.shard(shapes()), names=untied)


@pytest.mark.parametrize("tensor", [weights.Tensor("a", tied=1), weights.Tensor(["a"], tied="b")])
def test_tied_must_be_names_of_one_tensor(tensor):
    with pytest.raises(ValueError, match="`tied` is a name or a list of names"):
        weights.load(FP32, {"w": np.zeros((1, 4), "f4")}, names=lambda *_: tensor)


@pytest.mark.parametrize("inner", ["", "global_step20"])
def test_a_checkpoint_that_is_not_converted_is_named(tmp_path, inner):
    (tmp_path / "global_step20").mkdir()
    (tmp_path / "global_step20/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt").touch()
    (tmp_path / "zero_to_fp32.py").touch()
    with pytest.raises(FileNotFoundError, match=r"DeepSpeed checkpoint.*--safe_serialization"):
        weights.load(tmp_path / inner, ZERO.shard(shapes()), names=names)
