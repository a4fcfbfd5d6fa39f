"""Fine-tunes a pretrained Llama model on your text at ZeRO stage 3: fully, with LoRA or with QLoRA.

OUTPUT/checkpoint holds the run, and OUTPUT/model the result, which Transformers can load. With
LoRA, PEFT can load OUTPUT/adapter. It runs on the accelerators present, or else on 8 simulated CPU
devices.
"""

import argparse
import dataclasses
import hashlib
import math
import os
import pathlib
import re
from collections.abc import Sequence
from typing import Any

import corpus
import jax
import jax.numpy as jnp
import llama
import numpy as np
import optax
from arguments import whole_number
from pretrained import Pretrained, adapter_tensor_of
from tqdm import tqdm

import zero_jax
from zero_jax import checkpoint, weights

WARMUP_STEPS = 10
VALIDATION_SHARE = 0.1
VALIDATION_BATCHES = 4


class Run:
    """The model, its optimizer and how far they have come.

    `params` are the weights that are trained. With LoRA, the frozen ones are among them as "base".
    """

    def __init__(self, zero: zero_jax.Zero, source: Pretrained, args: argparse.Namespace):
        self.zero, self.source, self.args = zero, source, args
        dtype = jnp.dtype(args.dtype)
        self.model = llama.Llama(
            dataclasses.replace(source.config, lora_rank=args.lora, dtype=dtype)
        )
        # Constant after the warm-up, so that a finished run can be resumed for more steps.
        rate = optax.linear_schedule(
            args.learning_rate / WARMUP_STEPS, args.learning_rate, WARMUP_STEPS - 1
        )
        tx = zero.optimizer(
            optax.chain(zero_jax.clip_by_global_norm(1.0), optax.adam(rate)),
            loss_scale="dynamic" if dtype == jnp.float16 else None,
        )
        self._step = zero.step(self.loss, tx, wrt=lambda path, _: path[0] != "base")
        self._loss = jax.jit(zero.apply(self.loss))

        self.step, self.params = 0, source.load(zero, dtype, args.quantize)
        if args.lora:
            self.params = zero.init(self._adapters, jax.random.key(args.seed)) | {
                "base": self.params
            }
        self.opt_state = self._step.init(self.params)
        if not args.lora:  # Adapters are float32, and so their own masters.
            self.opt_state = source.load_masters(self.opt_state, self.params)

    def _adapters(self, key: jax.Array) -> Any:
        return self.model.init(key, jnp.zeros((1, 1), int))["lora"]

    def loss(self, params: Any, tokens: jax.Array) -> jax.Array:
        if not self.args.lora:
            return self.model.loss({"params": params}, tokens)
        return self.model.loss({"params": params["base"], "lora": trained(params)}, tokens)

    def train_on(self, tokens: np.ndarray) -> float:
        results = self._step(self.params, self.opt_state, self.zero.shard_batch(tokens))
        self.params, self.opt_state, loss = jax.block_until_ready(results)
        self.step += 1
        return float(loss)

    def loss_on(self, batches: np.ndarray) -> float:
        losses = [float(self._loss(self.params, self.zero.shard_batch(x))) for x in batches]
        return float(np.mean(losses))

    @property
    def _key(self) -> str:
        return "lora" if self.args.lora else "params"

    def _state(self) -> dict[str, Any]:
        """A frozen base is left out, since the model's folder has it."""
        return {"step": self.step, self._key: trained(self.params), "opt_state": self.opt_state}

    def save(self, path: pathlib.Path, settings: dict[str, Any]) -> None:
        checkpoint.save(path, self._state() | {"settings": settings}, overwrite=True)

    def restore(self, path: pathlib.Path) -> None:
        like = jax.tree.map(_abstract, self._state())
        self.params |= like[self._key]  # There may be no room for two copies.
        del self.opt_state
        state = checkpoint.restore(path, like, partial=True)
        self.step, self.opt_state = state["step"], state["opt_state"]
        self.params |= state[self._key]

    def export(self, output: pathlib.Path, dtype: str) -> None:
        args, adapter = self.args, output / "adapter"
        if not args.lora:
            return self.source.export(output / "model", self.params, self.opt_state, dtype)
        weights.save_adapter(
            adapter,
            trained(self.params),
            names=adapter_tensor_of,
            alpha=args.lora,
            base_model=args.model,
            overwrite=True,
        )
        # Adapters join the base that they learnt to correct, or else one that has all of its bits.
        base = self.params["base"] if args.quantize else self.source.load(self.zero, jnp.float32)
        self.source.export(output / "model", base, None, dtype, adapter)


def trained(params: dict[str, Any]) -> dict[str, Any]:
    return {key: x for key, x in params.items() if key != "base"}


def native_dtype() -> str:
    """GPUs before Ampere, such as the T4, have no bfloat16 matmul."""
    capability = getattr(jax.devices()[0], "compute_capability", "")
    return "float16" if re.match(r"[1-7]\.", capability) else "bfloat16"


def _abstract(x: Any) -> Any:
    if not isinstance(x, jax.Array):
        return x
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)


def split(ids: np.ndarray, batch: int, context: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the tokens to train on, and batches from the end of the text to validate on."""
    held_out = max(int(len(ids) * VALIDATION_SHARE), context + 1)
    if len(ids) - held_out <= context:
        raise corpus.CorpusError(
            f"The text has {len(ids):,} tokens, and a context of {context} needs at least "
            f"{2 * (context + 1):,}. Use more text, or a smaller --context."
        )
    batches = int(np.clip(held_out // (batch * context), 1, VALIDATION_BATCHES))
    rows = corpus.windows(ids[-held_out:], batches * batch, context + 1, np.random.default_rng(0))
    return ids[:-held_out], rows.reshape(batches, batch, -1)


def settings_of(source: Pretrained, ids: np.ndarray, args: argparse.Namespace) -> dict[str, Any]:
    """What has to stay the same for a resumed run to be the same run."""
    options = ("lora", "batch", "context", "learning_rate", "seed")
    base = f" in {args.dtype}" * (args.dtype != "bfloat16") + f" as {args.quantize}" * bool(
        args.quantize
    )
    return {
        "--model": source.fingerprint() + base,
        "--text": f"{len(ids)} tokens, hash {hashlib.sha256(ids.tobytes()).hexdigest()[:12]}",
        **{f"--{name.replace('_', '-')}": getattr(args, name) for name in options},
    }


def check_resumable(path: pathlib.Path, settings: dict[str, Any], steps: int) -> None:
    saved = checkpoint.restore(path, {"settings": settings, "step": 0}, partial=True)
    for name, value in settings.items():
        if saved["settings"][name] != value:
            raise ValueError(
                f"The run in {path.parent} has {name} {saved['settings'][name]}, not {value}. "
                "Resume it as it was started, or choose another --output."
            )
    if saved["step"] > steps:
        raise ValueError(f"The run has made {saved['step']} steps, so --steps {steps} is too few.")


def finetune(args: argparse.Namespace) -> None:
    saved, exported = args.output / "checkpoint", args.output / "model"
    if args.resume and not saved.exists():
        raise ValueError(f"There is no run to resume in {args.output}. Leave out --resume.")
    if not args.resume and any(x.exists() for x in (saved, exported, args.output / "adapter")):
        raise ValueError(f"{args.output} holds a run. Pass --resume, or choose another --output.")
    zero = zero_jax.Zero(stage=3, pad=True)  # Padding lets any number of devices share the model.
    if args.batch % zero.mesh.size:
        raise ValueError(f"--batch must be a multiple of the {zero.mesh.size} devices.")

    text, source = corpus.read(args.text, args.encoding), Pretrained.open(args.model)
    ids = source.encode(text)
    train, validation = split(ids, args.batch, args.context)
    settings = settings_of(source, ids, args)
    if args.resume:
        check_resumable(saved, settings, args.steps)
    args.output.mkdir(parents=True, exist_ok=True)

    run = Run(zero, source, args)
    if args.resume:
        run.restore(saved)
    leaves = jax.tree.leaves(trained(run.params), lambda x: isinstance(x, zero_jax.Padded))
    count = sum(math.prod(x.shape) for x in leaves)
    print(f"{count:,} weights and {len(train):,} tokens to train, on {zero.mesh.size} devices")
    print(f"step {run.step:>5}{'':22}validation loss {run.loss_on(validation):.3f}", flush=True)

    losses = []
    steps = range(run.step, args.steps)
    with tqdm(steps, "training", args.steps, initial=run.step, unit="step") as progress:
        for step in progress:
            # Drawn from the step's number, so that a resumed run sees the same batches.
            rng = np.random.default_rng([args.seed, step])
            losses.append(run.train_on(corpus.windows(train, args.batch, args.context + 1, rng)))
            progress.set_postfix_str(f"loss {losses[-1]:.3f}", refresh=False)
            if run.step % args.save_every == 0 or run.step == args.steps:
                run.save(saved, settings)
                progress.write(
                    f"step {run.step:>5}   train loss {np.mean(losses):.3f}   "
                    f"validation loss {run.loss_on(validation):.3f}   saved"
                )
                losses.clear()
    if skipped := int(zero_jax.metrics(run.opt_state).skipped):
        is_scaled = args.dtype == "float16"
        advice = "A few are, as the loss scale settles." if is_scaled else "Lower --learning-rate."
        print(f"{skipped} steps had non-finite gradients and were skipped. {advice}")
    run.export(args.output, args.export_dtype)
    print(f"Exported in {args.export_dtype} to {exported}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", type=pathlib.Path, required=True, metavar="FILE", help="plain text to train on")
    add("--encoding", help="of FILE; default: UTF-8")
    add("--output", type=pathlib.Path, required=True, help="a new folder, or one to --resume")
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a folder, or a name on Hugging Face; default: %(default)s",
    )
    add("--resume", action="store_true", help="go on from OUTPUT/checkpoint, and export again")
    for name, default, least, meaning in [
        ("lora", 0, 0, "the rank of LoRA adapters, or 0 to train every weight"),
        ("steps", 100, 1, "optimizer steps in all, those before a --resume included"),
        ("batch", 8, 1, "rows of a batch, over all devices"),
        ("context", 128, 1, "tokens in a row"),
        ("save-every", 50, 1, "steps between checkpoints"),
        ("seed", 0, 0, "for the adapters and the batches"),
    ]:
        kind = whole_number(least)
        add(
            f"--{name}",
            type=kind,
            default=default,
            metavar="N",
            help=f"{meaning}; default: {default}",
        )
    add("--quantize", choices=["int8", "int4", "nf4"], help="the frozen base's layers, with --lora")
    add("--dtype", choices=["bfloat16", "float16"], help="default: bfloat16, or float16 on a T4")
    add("--learning-rate", type=float, metavar="RATE", help="default: 1e-4, or 1e-3 with --lora")
    add(
        "--export-dtype",
        choices=["bfloat16", "float32"],
        default="float32",
        help="default: %(default)s",
    )
    args = parser.parse_args(argv)
    if args.quantize and not args.lora:
        parser.error("--quantize freezes the weights, so it needs adapters, as in --lora 8")
    args.dtype = args.dtype or native_dtype()
    if args.learning_rate is None:
        args.learning_rate = 1e-3 if args.lora else 1e-4
    if not 0 < args.learning_rate < np.inf:
        parser.error(f"--learning-rate must be a positive number, got {args.learning_rate}")
    try:
        finetune(args)
    except (ValueError, OSError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")


if __name__ == "__main__":
    if "JAX_NUM_CPU_DEVICES" not in os.environ:
        jax.config.update("jax_num_cpu_devices", 8)  # Unused if there is an accelerator.
    main()
