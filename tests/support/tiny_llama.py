"""A tiny Llama in the folder layout of Hugging Face, and chats for it."""

import itertools
import json
import string

import numpy as np
from helpers import normal
from safetensors.numpy import save_file

WORDS = "the quick brown fox jumps over a lazy dog and runs away".split()  # noqa: SIM905
VOCABULARY, WIDTH, HIDDEN, HEADS, KV_HEADS, SIZE, LAYERS = 13, 20, 27, 4, 2, 6, 2
SETTINGS = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": SIZE,
    "num_hidden_layers": LAYERS,
    "rms_norm_eps": 1e-2,
    "rope_theta": 50,
    "tie_word_embeddings": True,
    "torch_dtype": "float32",
}
BLOCK = {
    "input_layernorm": (WIDTH,),
    "self_attn.q_proj": (HEADS * SIZE, WIDTH),
    "self_attn.k_proj": (KV_HEADS * SIZE, WIDTH),
    "self_attn.v_proj": (KV_HEADS * SIZE, WIDTH),
    "self_attn.o_proj": (WIDTH, HEADS * SIZE),
    "post_attention_layernorm": (WIDTH,),
    "mlp.gate_proj": (HIDDEN, WIDTH),
    "mlp.up_proj": (HIDDEN, WIDTH),
    "mlp.down_proj": (WIDTH, HIDDEN),
}
SHAPES = {
    "model.embed_tokens.weight": (VOCABULARY, WIDTH),
    "model.norm.weight": (WIDTH,),
    **{f"model.layers.{i}.{k}.weight": x for i in range(LAYERS) for k, x in BLOCK.items()},
}
TENSORS = {k: normal(i, *x, scale=0.2) + (len(x) == 1) for i, (k, x) in enumerate(SHAPES.items())}
IDS = np.tile(np.arange(1, 13), 20)


def write_model(folder, tensors=TENSORS, **settings):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(SETTINGS | settings))
    vocabulary = {word: i for i, word in enumerate(["?", *WORDS])}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "truncation": {"max_length": 5, "strategy": "LongestFirst", "stride": 0},
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


# Characters, with special tokens and a template in the manner of ChatML.
CHARACTERS = [*string.printable[:95], "\n", "\n\n", "\u00e9", "\u2028"]
BEGIN, START, END = SPECIAL = ["<|begin|>", "<|start|>", "<|end|>"]
TEMPLATE = """\
{% for message in messages %}
<|start|>{{ message.role }}
{{ message.content + eos_token }}
{% endfor %}
{% if add_generation_prompt %}
<|start|>assistant
{% endif %}"""
CHAT_VOCABULARY = len(CHARACTERS) + len(SPECIAL)
CHAT_TENSORS = TENSORS | {"model.embed_tokens.weight": normal(0, CHAT_VOCABULARY, WIDTH, scale=0.2)}


def write_chat_model(folder, template=TEMPLATE):
    write_model(folder, CHAT_TENSORS, vocab_size=CHAT_VOCABULARY)
    vocabulary = {token: i for i, token in enumerate([*CHARACTERS, *SPECIAL])}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    text, begin = {"Sequence": {"id": "A", "type_id": 0}}, {"id": BEGIN, "type_id": 0}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": vocabulary[x], "content": x, "special": True, **flags} for x in SPECIAL
        ],
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [["\n", "\n"]]},
        "decoder": {"type": "Fuse"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": begin}, text],
            "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {BEGIN: {"id": BEGIN, "ids": [vocabulary[BEGIN]], "tokens": [BEGIN]}},
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = {"bos_token": {"content": BEGIN}, "eos_token": END, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def turns(*contents):
    """Messages of the user and the assistant in turn."""
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": x} for x, role in zip(contents, roles, strict=False)]


def write_lines(file, records):
    file.write_text("".join(json.dumps(record) + "\n" for record in records))


CHATS = [{"messages": turns(word, "yes", *["and?", "no"] * (len(word) > 4))} for word in WORDS * 2]
PAIRS = [{"prompt": word, "chosen": "yes", "rejected": "never"} for word in WORDS * 2]


def reference_logits(tensors, ids, windows=(None,) * LAYERS):
    """Llama on one row in float64 NumPy, straight from the file's tensors, which may be Qwen's."""

    def w(name):
        return tensors[f"model.{name}.weight"].astype(np.float64)

    def norm(x, name):
        return w(name) * x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-2)

    def heads(x, name, rotated):
        y = x @ w(name).T + tensors.get(f"model.{name}.bias", 0)
        y = y.reshape(len(ids), -1, SIZE).transpose(1, 0, 2)
        if f"model.{name[:-4]}norm.weight" in tensors:
            y = norm(y, f"{name[:-4]}norm")
        if rotated:
            phases = np.exp(1j * np.outer(range(len(ids)), 50.0 ** -(np.arange(0, SIZE, 2) / SIZE)))
            z = (y[..., : SIZE // 2] + 1j * y[..., SIZE // 2 :]) * phases
            y = np.concatenate([z.real, z.imag], -1)
        return np.repeat(y, HEADS // len(y), axis=0)

    x = w("embed_tokens")[ids]
    for i, window in enumerate(windows):
        layer = f"layers.{i}"
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (heads(h, f"{layer}.self_attn.{c}_proj", rotated=c != "v") for c in "qkv")
        scores = np.tril(np.exp(q @ k.mT / np.sqrt(SIZE)))
        scores = np.triu(scores, 1 - (window or len(ids)))
        attended = np.hstack(scores / scores.sum(-1, keepdims=True) @ v)
        x = x + attended @ w(f"{layer}.self_attn.o_proj").T
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (h @ w(f"{layer}.mlp.{name}_proj").T for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w(f"{layer}.mlp.down_proj").T
    return norm(x, "norm") @ tensors.get("lm_head.weight", w("embed_tokens")).T
