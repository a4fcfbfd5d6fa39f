"""Checks the example's models, chats and exports against Transformers. It fails if they disagree.

It needs the `peers` group. Pass names on Hugging Face or folders, such as the export
of a fine-tuning run. A small random model of each kind is always checked too.
"""

import dataclasses
import functools
import pathlib
import sys
import tempfile
from typing import Any

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
# This folder goes last, since its `kernels` would hide the package that Transformers imports.
sys.path.sort(key=lambda x: pathlib.Path(x).resolve() == pathlib.Path(__file__).resolve().parent)

import chats
import corpus
import dpo
import jax
import jax.numpy as jnp
import numpy as np
import packing
import safetensors.numpy
import torch
import transformers
from chat_template import Template
from llama import Llama
from pretrained import Pretrained, tensor_of

import zero_jax
from zero_jax import weights

ROWS, LENGTH = 4, 64
TOLERANCE = 1e-4  # Of the float32 logits' relative L2 error.
ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "original_max_position_embeddings": 32}
ROPE |= {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
RANDOM: dict[str, dict[str, Any]] = {
    "llama": {"rope_parameters": ROPE},
    "mistral": {"sliding_window": 9},
    "qwen2": WINDOW | {"tie_word_embeddings": True},
    "qwen3": {},
}
TURNS = [
    {"role": "system", "content": "Answer briefly."},
    {"role": "user", "content": "What does ZeRO shard?"},
    {"role": "assistant", "content": "The optimizer's state, the gradients and the weights."},
    {"role": "user", "content": "Et \u00e7a co\u00fbte combien ?"},
    {"role": "assistant", "content": "Half as much traffic again."},
]


def open_in_transformers(folder: pathlib.Path, dtype: Any) -> Any:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def compare_logits(zero: zero_jax.Zero, source: Pretrained, tokens: np.ndarray) -> None:
    def theirs(dtype: Any) -> np.ndarray:
        with torch.no_grad():
            model = open_in_transformers(source.folder, dtype)
            return model(torch.tensor(tokens).long()).logits.float().numpy()

    def ours(dtype: Any) -> np.ndarray:
        model = Llama(dataclasses.replace(source.config, dtype=dtype))
        variables = {"params": source.load(zero, dtype)}
        return np.asarray(jax.jit(zero.apply(model.apply))(variables, zero.shard_batch(tokens)))

    reference = theirs(torch.float32)

    def error(name: str, logits: np.ndarray) -> float:
        relative = float(np.linalg.norm(logits - reference) / np.linalg.norm(reference))
        largest = np.abs(logits - reference).max()
        same = np.mean(logits.argmax(-1) == reference.argmax(-1))
        print(f"  {name:24}L2 error {relative:.1e}   largest {largest:.1e}   same token {same:.1%}")
        return relative

    assert error("Flax, float32", ours(jnp.float32)) < TOLERANCE
    rounding = error("Transformers, bfloat16", theirs(torch.bfloat16))
    assert error("Flax, bfloat16", ours(jnp.bfloat16)) < 2 * rounding


def summed_loss(model: Any, document: packing.Document) -> Any:
    """Transformers' own loss on a document alone."""
    tokens = torch.tensor(document.tokens).long()[None]
    labels = torch.where(torch.tensor(document.is_target), tokens, -100)
    return model(tokens, labels=labels).loss * int(document.is_target[1:].sum())


def compare_packed(zero: zero_jax.Zero, source: Pretrained, documents: list[Any]) -> None:
    """Packed rows at stage 3, against one document at a time. Then the same as pairs for DPO."""
    model, theirs = Llama(source.config), open_in_transformers(source.folder, torch.float32)
    length = 2 * max(len(x.tokens) for x in documents)
    rows = packing.pack(documents, length)
    assert len(rows) < len(documents)
    batch = zero.shard_batch(packing.arrays(rows + [[]] * (-len(rows) % ROWS), length))
    params = source.load(zero, jnp.float32)
    total = zero.value_and_grad(lambda x, rows: model.token_losses({"params": x}, rows).sum())
    loss, grads = jax.jit(total)(params, batch)
    expected: Any = sum(summed_loss(theirs, x) for x in documents)
    expected.backward()
    with tempfile.TemporaryDirectory() as folder:
        weights.save(folder, grads, names=tensor_of)
        found = safetensors.numpy.load_file(f"{folder}/model.safetensors")
    pairs = [(found.pop(name), x.grad.numpy()) for name, x in theirs.named_parameters()]
    errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]
    errors = [abs(float(loss) / expected.item() - 1), max(errors)]
    print("  packed rows: error of the loss {:.1e}, of the worst gradient {:.1e}".format(*errors))
    assert not found and max(errors) < 10 * TOLERANCE

    with torch.no_grad():
        before = [summed_loss(theirs, x) for x in documents]
        for x in theirs.parameters():
            x *= 0.98
        gains = torch.stack(before) - torch.stack([summed_loss(theirs, x) for x in documents])
    expected = -torch.nn.functional.logsigmoid(0.1 * (gains[::2] - gains[1::2])).mean().item()
    batch = zero.shard_batch(packing.arrays([[x] for x in documents], length))
    moved = jax.tree.map(lambda x: 0.98 * x, params)
    loss = jax.jit(zero.apply(functools.partial(dpo.loss, model, 0.1)))(moved, batch, params)
    print(f"  DPO's loss {loss:.5f}, and {expected:.5f} from Transformers' log-probabilities")
    assert abs(loss / expected - 1) < TOLERANCE


def random_documents(vocabulary: int) -> list[packing.Document]:
    rng = np.random.default_rng(0)
    return [
        packing.Document(rng.integers(vocabulary, size=n), np.arange(n) > n // 3)
        for n in rng.integers(5, 30, size=2 * ROWS)
    ]


def checked_chats(source: Pretrained, tokenizer: Any) -> list[packing.Document]:
    """Chats whose tokens are those that Transformers gives them."""
    encoder, documents = chats.Encoder(source.tokenizer, Template.of(source.tokenizer)), []
    for messages in [TURNS, TURNS[1:], TURNS[:3], TURNS[1:3], TURNS[3:], TURNS[::3] + TURNS[2:3]]:
        document = encoder.example({"messages": messages})[-1]
        # That of the last turn, which every template renders as the model is to write it.
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True).input_ids
        assert document.tokens[: len(prompt)].tolist() == prompt
        assert document.is_target[len(prompt) :].all() and not document.is_target[len(prompt) - 1]
        assert messages[-1]["content"] in tokenizer.decode(document.tokens[len(prompt) :])
        documents.append(document)
    print("  chats: the prompts have the tokens of `apply_chat_template`")
    return documents + documents[4:0:-3]


def compare_exports(zero: zero_jax.Zero, source: Pretrained) -> None:
    params = source.load(zero, jnp.float32)
    size = sum(x.nbytes for x in jax.tree.leaves(params))
    for dtype, max_file_size in [("float32", size // 3), ("bfloat16", None)]:
        with tempfile.TemporaryDirectory() as name:
            folder = pathlib.Path(name)
            source.export(folder, params, None, dtype)
            if max_file_size:
                weights.save(
                    folder, params, names=tensor_of, max_file_size=max_file_size, overwrite=True
                )
            exported = open_in_transformers(folder, "auto").state_dict()
            original = open_in_transformers(source.folder, getattr(torch, dtype)).state_dict()
            torch.testing.assert_close(exported, original, rtol=0, atol=0)
            files = len(list(folder.glob("*.safetensors")))
            print(f"  export in {dtype}, {files} file(s): Transformers loads the same bits")


def save_random_model(folder: pathlib.Path, kind: str) -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=101,
        hidden_size=48,
        intermediate_size=70,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        initializer_range=0.2,
        **RANDOM[kind],
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    for x in model.parameters():
        if x.ndim == 1:  # Biases start at 0 and gains at 1, where they could be left out unseen.
            x.data += 0.2 * torch.randn_like(x)
    model.save_pretrained(folder, max_shard_size="100KB")


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", ROWS)
    transformers.logging.disable_progress_bar()
    zero = zero_jax.Zero(stage=3, pad=True)
    print(
        f"jax {jax.__version__}, torch {torch.__version__}, transformers {transformers.__version__}"
    )
    print(f"Logits of {ROWS} x {LENGTH} tokens at stage 3, against Transformers in float32")
    for name in sys.argv[1:] or ["HuggingFaceTB/SmolLM2-135M-Instruct"]:
        print(name, flush=True)
        source, text = Pretrained.open(name), corpus.python_reference()[:5000]
        ids, tokenizer = (
            source.encode(text),
            transformers.AutoTokenizer.from_pretrained(source.folder),
        )
        assert ids.tolist() == tokenizer(text, add_special_tokens=False).input_ids
        compare_logits(zero, source, ids[: ROWS * LENGTH].reshape(ROWS, LENGTH))
        if tokenizer.chat_template:
            compare_packed(zero, source, checked_chats(source, tokenizer))
        compare_exports(zero, source)
    for kind, settings in RANDOM.items():
        with tempfile.TemporaryDirectory() as folder:
            print(f"A random {kind} in sharded files, with {', '.join(settings) or 'its defaults'}")
            save_random_model(pathlib.Path(folder), kind)
            source, rng = Pretrained.open(folder), np.random.default_rng(0)
            compare_logits(zero, source, rng.integers(101, size=(ROWS, LENGTH)))
            compare_packed(zero, source, random_documents(101))
            compare_exports(zero, source)


if __name__ == "__main__":
    main()
