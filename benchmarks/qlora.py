"""Trains LoRA adapters on SmolLM2 with a bfloat16 and with an NF4 base, and checks them in PEFT.

It needs the `peers` group. It fails unless the held-out loss falls and the logits agree.
"""

import argparse
import dataclasses
import pathlib
import sys
import tempfile

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
# This folder goes last, since its `kernels` would hide the package that Transformers imports.
sys.path.sort(key=lambda x: pathlib.Path(x).resolve() == pathlib.Path(__file__).resolve().parent)

import corpus
import finetune
import jax
import jax.numpy as jnp
import numpy as np
import peft
import torch
import transformers
from against_transformers import TOLERANCE, open_in_transformers
from llama import Llama
from pretrained import Pretrained
from training_data import split

import zero_jax

DEVICES, ROWS, CONTEXT, RANK = 2, 4, 64, 8


def train(run: finetune.Run, ids: np.ndarray, steps: int) -> None:
    tokens, held_out = split(ids, ROWS, CONTEXT)
    losses = [run.loss_on(list(held_out))]
    for step in range(steps):
        run.train_on(corpus.windows(tokens, ROWS, CONTEXT + 1, np.random.default_rng(step)))
        if run.step in (steps // 2, steps):
            losses.append(run.loss_on(list(held_out)))
    size = sum(x.nbytes for x in jax.tree.leaves(run.params["base"]))
    print(f"  a base of {size / 1e6:.0f} MB, held-out loss", *(f"{x:.3f}" for x in losses))
    assert losses[-1] < losses[0]


def compare_logits(run: finetune.Run, tokens: np.ndarray, folder: pathlib.Path) -> None:
    """Both sides compute in float32, on the base as it was trained on."""
    model = Llama(dataclasses.replace(run.model.config, dtype=jnp.float32))
    variables = {"params": run.params["base"], "lora": finetune.trained(run.params)}
    ours = np.asarray(jax.jit(run.zero.apply(model.apply))(variables, run.zero.shard_batch(tokens)))

    def error(name: str, theirs: torch.nn.Module) -> float:
        with torch.no_grad():
            logits = theirs(torch.tensor(tokens).long()).logits.numpy()
        relative = float(np.linalg.norm(ours - logits) / np.linalg.norm(logits))
        print(f"  {name:36}L2 error of the logits {relative:.1e}", flush=True)
        return relative

    run.export(folder, "float32")
    run.source.export(folder / "base", run.params["base"], None, "bfloat16")
    base = open_in_transformers(folder / "base", torch.float32)
    assert error("Transformers, without the adapter", base) > 100 * TOLERANCE
    assert error("PEFT", peft.PeftModel.from_pretrained(base, folder / "adapter")) < TOLERANCE
    merged = open_in_transformers(folder / "model", torch.float32)
    assert error("Transformers, merged", merged) < TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    transformers.logging.disable_progress_bar()
    libraries = jax, torch, transformers, peft
    print(", ".join(f"{x.__name__} {x.__version__}" for x in libraries))
    print(f"{args.steps} steps of {ROWS} x {CONTEXT} tokens, rank {RANK}, on {DEVICES} CPU devices")

    source, zero = Pretrained.open(args.model), zero_jax.Zero(stage=3, pad=True)
    ids = source.encode(corpus.python_reference())
    settings = {"model": args.model, "lora": RANK, "learning_rate": 1e-3, "seed": 0}
    for quantize in (None, "nf4"):
        print(quantize or "bfloat16", flush=True)
        options = argparse.Namespace(
            **settings, dtype="bfloat16", quantize=quantize, microbatches=1
        )
        train(run := finetune.Run(zero, source, options), ids, args.steps)
        with tempfile.TemporaryDirectory() as folder:
            compare_logits(run, ids[-ROWS * CONTEXT :].reshape(ROWS, -1), pathlib.Path(folder))


if __name__ == "__main__":
    main()
