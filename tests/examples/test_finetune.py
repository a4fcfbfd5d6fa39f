"""The fine-tuning example, on a tiny Llama in the folder layout of Hugging Face."""

import json
import pathlib
import re
import shutil
import types

import finetune
import jax
import jax.numpy as jnp
import llama
import llama_config
import numpy as np
import pytest
import training_data
import training_options
from helpers import assert_close, assert_same_bits, mesh, normal
from pretrained import ModelError, Pretrained
from quantization import rounded
from safetensors.numpy import load_file, save_file
from tiny_llama import (
    CHAT_TENSORS,
    CHATS,
    HEADS,
    IDS,
    SETTINGS,
    SIZE,
    TEMPLATE,
    TENSORS,
    VOCABULARY,
    WIDTH,
    WORDS,
    reference_logits,
    write_chat_model,
    write_lines,
    write_model,
)

import zero_jax

pytestmark = pytest.mark.long
in_float16 = pytest.mark.skipif(not training_options.HAS_CPU_FLOAT16, reason="JAX is too old")


def reference_loss(tensors):
    """The mean loss on the batch that the example validates on."""
    losses = []
    for row in training_data.split(IDS, 6, 8)[1][0]:
        logits = reference_logits(tensors, row[:-1])
        losses.append(np.log(np.exp(logits).sum(-1)) - logits[range(8), row[1:]])
    return np.mean(losses)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the example in a folder with a model and a text. Returns the validation losses."""
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "tiny")
    (tmp_path / "book.txt").write_text((" ".join(WORDS) + "\n") * 20)

    def run(*options):
        fixed = ["--model=./tiny", "--text=book.txt", "--output=out", "--context=8"]
        with jax.set_mesh(mesh(data=3)):  # Pads the embedding, and compiles sooner than 8 devices.
            finetune.main([*fixed, "--batch=6", "--learning-rate=0.03", *options])
        return [float(x) for x in re.findall(r"validation loss (\S+)", capsys.readouterr().out)]

    return run


def assert_refused(run, capsys, message, *options):
    with pytest.raises(SystemExit, match="2"):
        run(*options)
    assert re.search(message, capsys.readouterr().err)


EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
OWN_HEAD = TENSORS | {HEAD: normal(99, VOCABULARY, WIDTH)}
COPIED_HEAD = TENSORS | {HEAD: TENSORS[EMBEDDING].copy()}


@pytest.mark.parametrize(
    ("stored", "said_tied", "meant"),
    [
        (OWN_HEAD, False, OWN_HEAD),
        (OWN_HEAD, True, OWN_HEAD),
        (COPIED_HEAD, True, TENSORS),
        ({k: x for k, x in COPIED_HEAD.items() if k != EMBEDDING}, True, TENSORS),
    ],
    ids=["untied", "a head of its own", "a second copy", "only the head"],
)
def test_the_flax_model_computes_and_exports_what_the_file_describes(
    tmp_path, stored, said_tied, meant
):
    write_model(tmp_path, stored, tie_word_embeddings=said_tied)
    source, zero = Pretrained.open(str(tmp_path)), zero_jax.Zero(3, mesh(data=1))
    model = llama.Llama(source.config)
    ids = np.random.default_rng(0).integers(VOCABULARY, size=(2, 9))
    params = source.load(zero, jnp.float32)
    logits = jax.jit(model.apply)({"params": params}, ids)
    assert_close(logits, np.stack([reference_logits(meant, row) for row in ids]))

    source.export(tmp_path / "out", params, None, "float32")
    assert_same_bits(load_file(tmp_path / "out/model.safetensors"), meant)
    settings = json.loads((tmp_path / "out/config.json").read_text())
    assert settings["tie_word_embeddings"] == (HEAD not in meant)


def test_a_head_in_a_file_of_its_own_is_found(tmp_path):
    write_model(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "a.safetensors")
    save_file({HEAD: OWN_HEAD[HEAD]}, tmp_path / "b.safetensors")
    files = dict.fromkeys(TENSORS, "a.safetensors") | {HEAD: "b.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    params = Pretrained.open(str(tmp_path)).load(zero_jax.Zero(3, mesh(data=1)), jnp.float32)
    assert_same_bits(params["lm_head"]["kernel"], OWN_HEAD[HEAD].T)


def test_tensors_that_would_go_unused_are_refused(run, tmp_path, capsys):
    bias = "model.layers.0.self_attn.q_proj.bias"
    write_model(tmp_path / "tiny", TENSORS | {bias: normal(0, HEADS * SIZE)})
    assert_refused(run, capsys, f"no leaf for 1 of the tensors.*{bias}")
    write_model(tmp_path / "tiny")
    (tmp_path / "tiny/adapter_config.json").write_text("{}")
    assert_refused(run, capsys, "has adapter_config.json")


def test_the_padding_token_learns_nothing_from_its_lookups():
    config = llama_config.parse(SETTINGS | {"tie_word_embeddings": False, "pad_token_id": -1})
    model, ids = llama.Llama(config), np.arange(VOCABULARY + 1)[None] % VOCABULARY
    grads = jax.jit(lambda: jax.grad(model.loss)(model.init(jax.random.key(0), ids), ids))()
    learns = np.any(grads["params"]["embed_tokens"]["embedding"], axis=1)
    assert learns.tolist() == [True] * (VOCABULARY - 1) + [False]


LINEAR = {"rope_type": "linear", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
TRAINED_ON = "original_max_position_embeddings"
# With theta 64 the frequencies are 1, 1/4 and 1/16. In 64 positions they turn 10.2, 2.55 and 0.64
# times, so Llama 3 keeps the first, slows the last by 8, and the second by something between.
SLOWED = [1, (1 / 8 + 7 / 8 * (8 / np.pi - 1) / 3) / 4, 1 / 128]


@pytest.mark.parametrize(
    ("settings", "frequencies"),
    [
        ({"rope_scaling": None}, [1, 1 / 4, 1 / 16]),
        ({"rope_parameters": {"rope_theta": 8}}, [1, 1 / 2, 1 / 4]),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, [1 / 2, 1 / 8, 1 / 32]),
        ({"rope_parameters": LINEAR, "rope_scaling": None}, [1 / 4, 1 / 16, 1 / 64]),
        ({"rope_parameters": {"rope_theta": 64}, "rope_scaling": LINEAR}, [1 / 4, 1 / 16, 1 / 64]),
        ({"rope_scaling": LLAMA3 | {TRAINED_ON: 64}, "max_position_embeddings": 9}, SLOWED),
        ({"rope_scaling": LLAMA3 | {TRAINED_ON: 9}, TRAINED_ON: 64}, SLOWED),
        ({"rope_parameters": LLAMA3, "max_position_embeddings": 64}, SLOWED),
    ],
)
def test_rotary_settings_rank_as_in_transformers(settings, frequencies):
    config = llama_config.parse(SETTINGS | {"rope_theta": 64} | settings)
    assert config.frequencies == pytest.approx(frequencies, rel=1e-12)


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("attention_chunk_size", 4, ""),
        ("attention_dropout", 0.1, ""),
        ("auto_map", {"AutoModelForCausalLM": "own.Model"}, ""),
        ("head_dim", 5, ""),
        ("hidden_act", "gelu", ""),
        ("hidden_size", "20", ""),
        ("is_causal", False, ""),
        ("layer_types", ["full_attention", "sliding_attention"], ""),
        ("mlp_bias", True, ""),
        ("num_key_value_heads", 3, ""),
        ("pad_token_id", VOCABULARY, ""),
        ("partial_rotary_factor", 0.5, ""),
        ("per_layer_config", {"0": {"rms_norm_eps": 1}}, ""),
        ("quantization_config", {"quant_method": "fp8"}, ""),
        ("rms_norm_eps", "1e-5", ""),
        ("rope_interleaved", True, ""),
        ("rope_parameters", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("rope_parameters", {"full_attention": LINEAR}, "full_attention"),
        ("rope_scaling", {"factor": 4}, "factor"),
        ("rope_scaling", {"type": "dynamic", "factor": 4}, "'dynamic'"),
        ("rope_scaling", LINEAR | {"factor": 0}, "factor=0"),
        ("rope_scaling", LLAMA3 | {"low_freq_factor": 5}, "high_freq_factor"),
        ("rope_scaling", "linear", ""),
        ("sliding_window", 4, ""),
        ("tie_word_embeddings", "false", ""),
        ("transformers_weights", "other.safetensors", ""),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(key, value, named):
    with pytest.raises(ModelError, match=named or f"{key}="):
        llama_config.parse(SETTINGS | {key: value})


def test_scaling_that_would_drop_the_models_theta_is_refused():
    with pytest.raises(ModelError, match="rope_theta would be 50 and not 500"):
        llama_config.parse(
            SETTINGS | {"rope_parameters": {"rope_theta": 500}, "rope_scaling": LINEAR}
        )


def test_a_full_run_resumes_to_the_same_bits_and_exports_its_masters(
    run, tmp_path, monkeypatch, capsys
):
    save = finetune.Run.save

    def keeping_step_six(self, path, settings):
        save(self, path, settings)
        if self.step == 6:
            shutil.copytree("out", "stopped")

    monkeypatch.setattr(finetune.Run, "save", keeping_step_six)
    first, middle, last = run("--steps=12", "--save-every=6")
    exported = load_file("out/model/model.safetensors")
    assert {k: (x.shape, x.dtype) for k, x in exported.items()} == {
        k: (x.shape, x.dtype) for k, x in TENSORS.items()
    }
    assert all(np.any(x != x.astype(jnp.bfloat16)) for x in exported.values())
    assert last < first / 4
    # The run computes in bfloat16, with 8 bits.
    assert [first, last] == pytest.approx([*map(reference_loss, (TENSORS, exported))], abs=0.02)
    assert Pretrained.open("out/model").encode("quick fox").tolist() == [2, 4]

    assert run("--steps=12", "--output=stopped", "--resume") == [middle, last]
    assert_same_bits(load_file("stopped/model/model.safetensors"), exported)

    assert_refused(run, capsys, "out holds a run. Pass --resume")
    assert_refused(run, capsys, "has --lora 0, not 4", "--resume", "--lora=4")
    assert_refused(run, capsys, "has made 12 steps", "--resume", "--steps=3")
    write_model(tmp_path / "tiny", exported)
    assert_refused(run, capsys, "has --model with hash", "--resume")
    assert_same_bits(load_file("out/model/model.safetensors"), exported)


def test_lora_changes_each_kernel_by_its_rank_and_nothing_else(run):
    first, last = run("--steps=12", "--lora=3")
    exported = load_file("out/model/model.safetensors")
    assert last < first / 2
    assert [first, last] == pytest.approx([*map(reference_loss, (TENSORS, exported))], abs=0.02)
    for name, before in TENSORS.items():
        if "proj" in name:
            assert np.linalg.matrix_rank(exported[name] - before, tol=1e-5) == 3
        else:
            assert_same_bits(exported[name], before)

    assert run("--steps=12", "--lora=3", "--resume", "--export-dtype=bfloat16") == [last]
    narrow = {name: x.astype(jnp.bfloat16) for name, x in exported.items()}
    assert_same_bits(load_file("out/model/model.safetensors"), narrow)
    assert Pretrained.open("out/model").settings["dtype"] == "bfloat16"


@in_float16
def test_qlora_in_float16_exports_its_adapter_and_their_sum_with_the_quantized_base(run, capsys):
    options = "--steps=16", "--lora=3", "--quantize=nf4", "--dtype=float16"
    first, last = run(*options)
    adapter, merged = load_file("out/adapter/adapter_model.safetensors"), dict(TENSORS)
    base = dict(TENSORS)
    for name in (name for name in TENSORS if "proj" in name):
        # No dimension has a whole block, so blocks lie along the longer one.
        weight = TENSORS[name].astype(np.float16)
        base[name] = rounded(weight, "nf4", int(weight.shape[1] >= weight.shape[0]))
        a, b = (adapter[f"base_model.model.{name[:-6]}lora_{x}.weight"] for x in "AB")
        merged[name] = base[name] + b @ a
    assert last < first / 2
    assert [first, last] == pytest.approx([*map(reference_loss, (base, merged))], abs=0.005)
    assert_close(load_file("out/model/model.safetensors"), merged, rtol=2**-11)
    assert_refused(run, capsys, "as nf4, not .* as int4", *options, "--resume", "--quantize=int4")


def test_chats_are_learnt_and_exported_with_the_template_that_was_named(run, tmp_path, capsys):
    write_chat_model(tmp_path / "tiny", template=None)
    write_lines(tmp_path / "chats.txt", CHATS)
    (tmp_path / "own.jinja").write_text(TEMPLATE)
    options = "--text=chats.txt", "--context=72", "--chat-template=own.jinja", "--dtype=float32"
    first, last = run(*options, "--steps=12", "--microbatches=2")

    def reference(tensors):
        """The last two chats, each alone. A reply is its word and the end of the turn."""
        losses = []
        for word in WORDS[-2:]:
            text = f"<|start|>user\n{word}<|end|>\n<|start|>assistant\nyes<|end|>"
            ids = Pretrained.open("tiny").encode(text)
            logits = reference_logits(tensors, ids[:-1])[-4:]
            losses.append(np.log(np.exp(logits).sum(-1)) - logits[range(4), ids[-4:]])
        return np.mean(losses)

    exported = load_file("out/model/model.safetensors")
    assert [first, last] == pytest.approx([*map(reference, (CHAT_TENSORS, exported))], abs=1e-3)
    assert last < first / 2
    assert (tmp_path / "out/model/chat_template.jinja").read_text() == TEMPLATE
    (tmp_path / "own.jinja").write_text("{{ bos_token }}" + TEMPLATE)
    assert_refused(run, capsys, "has --text 24 records, hash", *options, "--resume")


# What version 0.1.0 printed at step 4, where it saved these, and at step 8 after it resumed them.
@pytest.mark.parametrize(("rank", "losses"), [(0, [1.639, 0.695]), (3, [2.544, 1.952])])
def test_a_run_of_the_released_example_resumes(run, rank, losses):
    shutil.copytree(pathlib.Path(__file__).parents[1] / f"data/finetune_lora_{rank}", "out")
    assert run("--resume", "--steps=8", f"--lora={rank}") == pytest.approx(losses, abs=0.005)


@in_float16
def test_activations_that_overflow_float16_stop_the_run_before_it_trains(run, tmp_path, capsys):
    write_model(tmp_path / "tiny", {k: x * 1e3 if "mlp" in k else x for k, x in TENSORS.items()})
    assert_refused(run, capsys, "overflows float16. Use --dtype float32", "--dtype=float16")
    assert not list(tmp_path.glob("out/*"))


def test_the_dtype_is_one_that_the_device_has():
    def gpu(name, capability):
        return types.SimpleNamespace(
            platform="gpu", device_kind=name, compute_capability=capability
        )

    t4, b200, dtype_for = gpu("Tesla T4", "7.5"), gpu("B200", "10.0"), training_options.dtype_for
    assert (dtype_for(t4), dtype_for(b200)) == ("float16", "bfloat16")
    assert (dtype_for(t4, "float32"), dtype_for(b200, "float16")) == ("float32", "float16")
    with pytest.raises(ValueError, match=r"T4 has no bfloat16\. Use --dtype float16 or float32"):
        dtype_for(t4, "bfloat16")


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"model_type": "gpt2"}, [], "a 'gpt2' model, and the example implements 'llama'"),
        ({"attention_bias": True}, [], "has attention_bias=True"),
        ({"rope_scaling": {"rope_type": "yarn"}}, [], "'yarn' rotary scaling"),
        ({"vocab_size": 9}, [], "gives the id 12, but the model has 9 tokens"),
        ({"num_hidden_layers": 1}, [], r"no leaf for 9 of the tensors.*model\.layers\.1\."),
        ({}, ["--model=./absent"], "folder absent does not exist"),
        ({}, ["--model=."], "Cannot read config.json"),
        ({}, ["--text=absent"], "Cannot read absent: No such file"),
        ({}, ["--text=tiny/tokenizer.json"], 'tokenizer.json, line 1: expected one of "messages"'),
        ({}, ["--context=120"], "has 240 tokens.*at least 242"),
        ({}, ["--batch=8"], "multiple of the 3 devices"),
        ({}, ["--microbatches=4"], "3 devices times the 4 micro-batches"),
        ({}, ["--raw"], "--raw is for JSON Lines, and book.txt is not"),
        ({}, ["--learning-rate=0"], "must be a positive number"),
        ({}, ["--quantize=nf4"], "needs adapters, as in --lora 8"),
        ({}, ["--resume"], "no run to resume in out"),
    ],
)
def test_bad_input_ends_with_a_message(run, tmp_path, capsys, settings, options, message):
    write_model(tmp_path / "tiny", **settings)
    assert_refused(run, capsys, message, *options)
    assert not list(tmp_path.glob("out/*"))


def test_a_model_that_cannot_be_used_is_refused_before_its_weights_are_fetched(
    tmp_path, monkeypatch
):
    fetched = []

    def download(name, allow_patterns):
        fetched.extend(allow_patterns)
        if name != "org/tiny":
            raise ConnectionError("no route")
        return str(tmp_path)

    hub = types.SimpleNamespace(snapshot_download=download)
    monkeypatch.setattr("pretrained.huggingface_hub", hub)
    write_model(tmp_path, model_type="gpt2")
    with pytest.raises(ModelError, match="'gpt2' model"):
        Pretrained.open("org/tiny")
    assert fetched == ["config.json", "adapter_config.json"]
    with pytest.raises(ModelError, match=r"'org/other' is not a folder, and could not .* no route"):
        Pretrained.open("org/other")
    write_model(tmp_path)
    assert Pretrained.open("org/tiny").folder == tmp_path
