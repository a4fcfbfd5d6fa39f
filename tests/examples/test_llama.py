"""The examples' model against float64 NumPy, and their steps against one device and the formula."""

import argparse
import dataclasses
import functools

import dpo
import finetune
import hlo
import jax
import jax.numpy as jnp
import llama
import llama_config
import numpy as np
import optax
import packing
import pytest
from helpers import assert_close, assert_same_bits, mesh, normal
from pretrained import ModelError, Pretrained
from safetensors.numpy import load_file
from tiny_llama import BLOCK, LAYERS, SETTINGS, SIZE, TENSORS, reference_logits, write_model

import zero_jax

ATTENTION = [f"model.layers.{i}.self_attn" for i in range(LAYERS)]
BIASES = {
    f"{layer}.{x}_proj.bias": normal([i, ord(x)], BLOCK[f"self_attn.{x}_proj"][0])
    for i, layer in enumerate(ATTENTION)
    for x in "qkv"
}
NORMS = {
    f"{layer}.{x}_norm.weight": 1 + normal([i, ord(x)], SIZE, scale=0.3)
    for i, layer in enumerate(ATTENTION)
    for x in "qk"
}
SLIDING = {"sliding_window": 3, "use_sliding_window": True, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("kind", "more", "windows"),
    [("mistral", {}, (3, 3)), ("qwen2", BIASES, (None, 3)), ("qwen3", NORMS, (None, 3))],
)
def test_each_kind_computes_and_exports_what_its_file_describes(tmp_path, kind, more, windows):
    write_model(tmp_path, tensors := TENSORS | more, model_type=kind, **SLIDING)
    source, ids = Pretrained.open(str(tmp_path)), np.random.default_rng(0).integers(13, size=9)
    params = source.load(zero_jax.Zero(3, mesh(data=1)), jnp.float32)
    logits = jax.jit(llama.Llama(source.config).apply)({"params": params}, ids[None])
    assert_close(logits[0], reference_logits(tensors, ids, windows))

    source.export(tmp_path / "out", params, None, "float32")
    assert_same_bits(load_file(tmp_path / "out/model.safetensors"), tensors)
    assert Pretrained.open(str(tmp_path / "out")).config == source.config


ALL = 2**31 - 1


@pytest.mark.parametrize(
    ("kind", "settings", "windows"),
    [
        ("mistral", {}, (4096, 4096)),
        ("mistral", {"sliding_window": None}, ()),
        ("qwen2", {"sliding_window": 3, "max_window_layers": 0}, ()),
        ("qwen2", SLIDING | {"max_window_layers": 2}, ()),
        ("qwen3", SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}, (3, ALL)),
    ],
)
def test_windows_are_as_in_transformers(kind, settings, windows):
    assert llama_config.parse(SETTINGS | {"model_type": kind} | settings).windows == windows


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("mistral", "sliding_window", 0),
        ("qwen2", "layer_types", ["sliding_attention"] * 2),
        ("qwen2", "max_window_layers", "1"),
        ("qwen3", "attention_bias", True),
        ("qwen3", "use_sliding_window", "false"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(kind, key, value):
    with pytest.raises(ModelError, match=f"{key}="):
        llama_config.parse(SETTINGS | {"model_type": kind, key: value})


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_adapters_would_join_a_base_in_the_dtype_that_it_is_stored_in(tmp_path, dtype):
    write_model(tmp_path, {name: x.astype(dtype) for name, x in TENSORS.items()})
    assert Pretrained.open(str(tmp_path)).stored_dtype() == dtype


# It has all that the four kinds have, and enough layers that the embedding is a small part.
DEVICES, LENGTH = 2, 24
CONFIG = llama.Config(16, 4, 32, 64, 4, 2, 8, (1.0, 0.3, 0.1, 0.03), 1e-5, tied=False)
MODEL = llama.Llama(dataclasses.replace(CONFIG, biases=True, head_norms=True, windows=(5, ALL) * 2))


def random_params(seed):
    shapes = jax.eval_shape(MODEL.init, jax.random.key(0), jnp.zeros((1, 1), int))["params"]
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(np.float32), shapes)


def random_documents(lengths):
    rng = np.random.default_rng(0)
    return [packing.Document(rng.integers(16, size=n), np.arange(n) >= n // 3) for n in lengths]


def losses_alone(params, documents):
    """Each document's summed loss, in a row of its own with no positions given."""
    tokens, is_target = (
        np.stack([np.pad(x, (0, LENGTH - len(x))) for x in part])
        for part in zip(*documents, strict=True)
    )
    logits = MODEL.apply({"params": params}, tokens[:, :-1])
    losses = -jnp.sum(jax.nn.log_softmax(logits) * jax.nn.one_hot(tokens[:, 1:], 16), -1)
    return jnp.sum(losses * is_target[:, 1:], axis=1)


def check_step(loss_fn, plain_fn, rows, gathers, *rest):
    """One step of SGD in two micro-batches, each of which gathers the model so many times."""
    zero, params = zero_jax.Zero(3, mesh(data=DEVICES)), random_params(0)
    rate = 1024  # So that the gradient is not lost in the rounding of the params.
    step = zero.step(loss_fn, zero.optimizer(optax.sgd(rate)), microbatches=2)
    sharded, batch = zero.shard(params), zero.shard_batch(packing.arrays(rows, LENGTH))
    args = sharded, step.init(sharded), batch, *map(zero.shard, rest)
    traffic = hlo.traffic(step.lower(*args).compile())
    after, _, loss = step(*args)
    expected, grads = jax.jit(jax.value_and_grad(plain_fn))(params)
    assert float(loss) == pytest.approx(float(expected), rel=1e-5)
    taken = jax.tree.map(lambda a, b: (a - b) / rate, params, zero.unshard(after))
    assert_close(taken, grads, rtol=1e-4)

    size = sum(x.nbytes for x in jax.tree.leaves(params))
    print({key: x / size for key, x in traffic.items()})
    assert traffic.pop(("all-gather", "f32")) == pytest.approx(2 * gathers * size, rel=0.05)
    assert traffic.pop(("reduce-scatter", "f32")) == pytest.approx(2 * size / DEVICES, rel=0.05)
    assert sum(traffic.values()) < 0.05 * size


@pytest.mark.long
def test_packed_chats_give_the_loss_and_gradients_of_the_documents_alone():
    documents = random_documents([24, 2, 13, 9, 3, 11, 7, 7, 12, 4])
    rows, count = packing.pack(documents, LENGTH), sum(x.is_target[1:].sum() for x in documents)
    assert len(rows) == 4
    run = argparse.Namespace(model=MODEL, args=argparse.Namespace(lora=0))
    loss = functools.partial(finetune.Run.loss, run)
    check_step(loss, lambda params: losses_alone(params, documents).sum() / count, rows, 2)


@pytest.mark.long
def test_dpo_gives_the_loss_and_gradients_of_the_paper():
    documents, reference = random_documents([20, 9, 7, 24, 11, 12, 5, 16]), random_params(1)

    def plain(params):
        rewards = 0.1 * (losses_alone(reference, documents) - losses_alone(params, documents))
        return jnp.mean(jnp.log1p(jnp.exp(rewards[1::2] - rewards[::2])))

    loss = functools.partial(dpo.loss, MODEL, 0.1)
    check_step(loss, plain, [[x] for x in documents], 3, reference)


def test_a_sample_takes_the_likeliest_token_each_time(tmp_path):
    write_model(tmp_path, tensors := TENSORS | {"lm_head.weight": normal(99, 13, 20)})
    source, zero = Pretrained.open(str(tmp_path)), zero_jax.Zero(3, mesh(data=DEVICES), pad=True)
    sample = jax.jit(zero.apply(functools.partial(dpo.sample, llama.Llama(source.config), 2)))
    prompts = np.pad([[1, 2], [7, 3]], [(0, 0), (0, 6)])
    rows = np.asarray(sample(source.load(zero, jnp.float32), zero.shard_batch(prompts)))
    for row, prompt in zip(rows, prompts, strict=True):
        assert row.tolist() == [*prompt[:2], *reference_logits(tensors, row)[1:-1].argmax(-1)]
