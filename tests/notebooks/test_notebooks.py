"""Each notebook runs top to bottom, past the assertions in its own cells."""

import dataclasses
import json
import pathlib
import re
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import llama
import nbformat
import numpy as np
import pytest
import tokenizers
from cells import FINETUNE, LONG, NOTEBOOKS, PLUS_PLUS, ROOT, STAGES, sources
from kernel import plots, printed, run
from pretrained import Pretrained, tensor_of
from texts import NOT_PROSE
from training_options import HAS_CPU_FLOAT16

import zero_jax

EIGHT, ONE = "8 x simulated CPU", "1 x simulated CPU"
WORDS = [
    "The",
    "for",
    "statement",
    "is",
    "used",
    "to",
    "walk",
    "over",
    "a",
    "sequence",
    "of",
    "items",
]
STAND_IN = {
    "model_type": "llama",
    "vocab_size": 16,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "rms_norm_eps": 1e-2,
    "rope_theta": 50,
    "tie_word_embeddings": True,
}
NOT_PROSE_IN_SHORT = {
    "chat.jsonl": "JSON",
    "indented.json": "JSON",
    "pairs.json": "JSON",
    "chat.csv": "CSV",
    "chat.tsv": "CSV",
    "book.pdf": "PDF",
    "book.html": "HTML",
    "book.gz": "compressed",
    "chat.parquet": "binary",
}


def numbers(pattern, text):
    return [float(x) for x in re.search(pattern, text).groups()]


def test_these_are_all_the_notebooks():
    assert sorted(ROOT.glob("notebooks/*.ipynb")) == NOTEBOOKS


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_stored_without_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    for cell in notebook.cells:
        assert not (cell.get("outputs") or cell.get("execution_count") or cell.metadata), cell.id
    assert "docs/hardware.md#what-has-been-run" in notebook.cells[0].source


@pytest.mark.parametrize(("chips", "one"), [(0, ONE), (1, "1 x cpu")])
def test_stages(tmp_path, chips, one):
    notebook = run(STAGES, tmp_path, chips)
    text = printed(notebook)
    assert f"Sharding runs on {EIGHT}.\nMaster weights and offload run on {one}." in text
    assert "Stage 3 holds 8.0 times less than stage 0." in text
    assert len(plots(notebook)) == 2
    assert "Warning" not in printed(notebook, "stderr")


@pytest.fixture
def stand_in(tmp_path):
    """A tiny random Llama in the folder layout of Hugging Face, and a text that it can learn."""
    folder = tmp_path / "stand-in"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(STAND_IN))
    vocabulary = {word: i for i, word in enumerate(["?", *WORDS, ",", ".", "!"])}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    model = llama.Llama(Pretrained.open(str(folder)).config)
    params = jax.jit(model.init)(jax.random.key(0), jnp.zeros((1, 1), int))["params"]
    zero_jax.weights.save(folder, params, names=tensor_of, dtype=jnp.bfloat16)
    (tmp_path / "text.txt").write_text(" ".join(WORDS * 100))
    return folder


QLORA_ON_A_T4 = [
    ("choices", "LORA = 0", "LORA = 4"),
    ("choices", "QUANTIZE = None", 'QUANTIZE = "nf4"'),
    ("devices", '"compute_capability", ""', '"compute_capability", "7.5"'),
    ("choices", " and not is_before_ampere", ""),  # So that one of the runs offloads.
    ("model", "1e-3", "3e-2"),
]


@pytest.mark.parametrize(
    ("chips", "devices", "choices"), [(0, EIGHT, []), (1, "1 x cpu", QLORA_ON_A_T4)]
)
def test_finetune(tmp_path, stand_in, chips, devices, choices):
    if choices and not HAS_CPU_FLOAT16:
        pytest.skip("with this JAX, a CPU cannot stand in for a T4's float16")
    edits = [
        ("choices", 'f"HuggingFaceTB/SmolLM2-{size}-Instruct"', repr(str(stand_in))),
        ("choices", 'TEXT = ""', 'TEXT = "text.txt"'),
        ("choices", "(100, 512, 48) if chips else (10, 32, 12)", "40, 32, 6"),
        ("model", "1e-4", "1e-2"),
        *choices,
    ]
    tokens = np.random.default_rng(0).integers(16, size=(2, 12))
    append = (
        f"tokens = np.array({tokens.tolist()})\n"
        "is_weight = lambda x: hasattr(x, 'shape')\n"
        "decoded = jax.tree.map(np.asarray, zero.unshard(params), is_leaf=is_weight)\n"
        "np.save('logits', jax.jit(model.apply)(decoded, tokens))\n"
        "print('kinds:', sorted({x.sharding.memory_kind for x in jax.tree.leaves(opt_state)}))"
    )
    notebook = run(FINETUNE, tmp_path, chips, edits, append)
    text, sentence = printed(notebook), " ".join(WORDS)
    assert f"Training runs on {devices}." in text
    assert ("'pinned_host']" in text) == (chips == 1)
    before, after = numbers(r"loss went from (\S+) to (\S+)\.\n", text)
    assert after < before / 10
    assert text.count(sentence) == 1  # Generated after training, and not before.
    assert len(plots(notebook)) == 2
    assert "Warning" not in printed(notebook, "stderr")
    assert (tmp_path / "finetuned/adapter/adapter_config.json").exists() == bool(choices)

    # The example's Llama has been compared with Transformers. It must read the export alike.
    exported = Pretrained.open(str(tmp_path / "finetuned"))
    assert len(exported.encode(sentence)) == len(WORDS)
    zero, dtype = zero_jax.Zero(0), jnp.dtype(jnp.float16 if choices else jnp.bfloat16)
    params = zero.unshard(exported.load(zero, dtype))
    model = llama.Llama(dataclasses.replace(exported.config, dtype=dtype))
    expected = jax.jit(model.apply)({"params": params}, tokens)
    error = np.linalg.norm(np.load(tmp_path / "logits.npy") - expected) / np.linalg.norm(expected)
    assert error < (0.004 if choices else 0.015)


@pytest.mark.parametrize(
    ("chips", "size", "offload"), [(0, "135M", None), (1, "360M", "optimizer"), (8, "1.7B", None)]
)
def test_finetune_suits_the_runtime(chips, size, offload):
    names = {"chips": range(chips), "devices": range(chips or 8), "pathlib": pathlib}
    names["is_before_ampere"] = False
    exec(sources(FINETUNE)["choices"], names)
    assert names["MODEL"] == f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    assert names["OFFLOAD"] == offload


def test_finetune_has_a_text_of_its_own_and_refuses_a_short_one(tmp_path, stand_in):
    names = {"np": np, "pathlib": pathlib, "tokenizers": tokenizers, "topics": topics, "re": re}
    names |= {"folder": stand_in, "CONTEXT": 512, "TEXT": ""}
    exec(sources(FINETUNE)["text"], names)
    assert len(names["held_out_ids"]) > 8 * 512
    with pytest.raises(AssertionError, match="1200 tokens are too few"):
        exec(sources(FINETUNE)["text"], names | {"TEXT": tmp_path / "text.txt"})


@pytest.mark.parametrize("name", NOT_PROSE_IN_SHORT)
def test_finetune_refuses_what_is_not_plain_text(tmp_path, stand_in, name):
    (tmp_path / name).write_bytes(NOT_PROSE[name][0])
    names = {"pathlib": pathlib, "tokenizers": tokenizers, "re": re, "folder": stand_in}
    with pytest.raises(ValueError, match=rf"{name} is .*{NOT_PROSE_IN_SHORT[name]}"):
        exec(sources(FINETUNE)["text"], names | {"TEXT": tmp_path / name})


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "qwen2"},
        {"tie_word_embeddings": False},
        {"rope_scaling": {"rope_type": "llama3"}},
        {"rope_scaling": {"type": "linear"}},
        {"rope_parameters": {"rope_type": "default"}, "rope_scaling": {"rope_type": "linear"}},
        {"rope_parameters": {"rope_theta": 500}, "rope_scaling": {"rope_type": "default"}},
        {"hidden_act": "gelu"},
        {"attention_dropout": 0.1},
        {"is_causal": False},
        {"quantization_config": {"bits": 4}},
    ],
    ids=str,
)
def test_finetune_refuses_other_models(tmp_path, change):
    (tmp_path / "config.json").write_text(json.dumps(STAND_IN | change))
    with pytest.raises(ValueError, match="is not built like SmolLM2"):
        exec("import json, pathlib\n" + sources(FINETUNE)["download"], {"MODEL": str(tmp_path)})


@pytest.mark.parametrize(
    ("chips", "many", "one"), [(0, EIGHT, ONE), (1, EIGHT, "1 x cpu"), (8, "8 x cpu", "1 x cpu")]
)
def test_zero_plus_plus(tmp_path, chips, many, one):
    notebook = run(PLUS_PLUS, tmp_path, chips)
    text = printed(notebook)
    assert f"Sharding runs on {many}.\nKernels are timed on {one}." in text
    # Two bf16 gathers and a float32 reduction become int8 once and int4 once, with their scales.
    # Only the two hidden layers are gathered twice. The older CPU compiler merges one such pair.
    embedding, hidden, head = 128 * 16, 256 * 256, 256 * 128
    twice = 1 if jax.__version_info__ < (0, 11) else 2
    gathers = 1 + twice * hidden / (embedding + 2 * hidden + head)
    (saving,) = numbers(r"(\S+) times fewer bytes", text)
    assert saving == pytest.approx((2 * gathers + 4) / (1.5 + 2 * 4 / 128), rel=0.03)
    assert "The 'tpu' kernels match the reference, interpreted on" in text
    assert "The ring matches the reference, interpreted on" in text
    assert "only plain JAX was timed" in text
    assert (f"timed on {many}:" in text) == (chips == 8)
    assert len(plots(notebook)) == 3
    assert "Warning" not in printed(notebook, "stderr")


def test_long_sequences(tmp_path):
    notebook = run(LONG, tmp_path)
    text = printed(notebook)
    assert numbers(r"temporaries are (\d+) times smaller", text)[0] > 20
    assert "512: As written." in text and "8192: Activations are recomputed and tiled" in text
    assert re.search(r"Rows of up to [\d,]{7,} tokens fit", text)
    assert len(plots(notebook)) == 1
    assert "Warning" not in printed(notebook, "stderr")
