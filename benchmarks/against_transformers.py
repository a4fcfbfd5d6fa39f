"""Checks the example's Llama, and its exports, against Transformers. It fails if they disagree.

It needs the `peers` group. Pass names on Hugging Face or folders, such as the export
of a fine-tuning run. A small random model with Llama 3's options is always checked too.
"""

import dataclasses
import pathlib
import sys
import tempfile
from typing import Any

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
# This folder goes last, since its `kernels` would hide the package that Transformers imports.
sys.path.sort(key=lambda x: pathlib.Path(x).resolve() == pathlib.Path(__file__).resolve().parent)

import corpus
import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from llama import Llama
from pretrained import Pretrained, tensor_of

import zero_jax
from zero_jax import weights

ROWS, LENGTH = 4, 64
TOLERANCE = 1e-4  # Of the float32 logits' relative L2 error.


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


def save_random_model(folder: pathlib.Path) -> None:
    torch.manual_seed(0)
    rope = {"rope_type": "llama3", "rope_theta": 500.0, "original_max_position_embeddings": 32}
    config = transformers.LlamaConfig(
        vocab_size=101,
        hidden_size=48,
        intermediate_size=70,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        tie_word_embeddings=False,
        initializer_range=0.2,
        rope_parameters=rope | {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder, max_shard_size="100KB")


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
        compare_exports(zero, source)
    with tempfile.TemporaryDirectory() as folder:
        print("A random model: sharded files, its own output layer, Llama 3's rotary scaling")
        save_random_model(pathlib.Path(folder))
        source = Pretrained.open(folder)
        compare_logits(zero, source, np.random.default_rng(0).integers(101, size=(ROWS, LENGTH)))
        compare_exports(zero, source)


if __name__ == "__main__":
    main()
