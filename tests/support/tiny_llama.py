"""A tiny Llama in the folder layout of Hugging Face."""

import json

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
