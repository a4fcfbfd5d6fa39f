"""Fine-tunes a pretrained model on text or chats at ZeRO stage 3: fully, with LoRA or with QLoRA.

OUTPUT/checkpoint holds the run, and OUTPUT/model the result, which Transformers can load. With
LoRA, PEFT can load OUTPUT/adapter. It runs on the accelerators present, or else on 8 simulated CPU
devices.
"""

import argparse
import dataclasses
import math
import pathlib
from collections.abc import Sequence
from typing import Any

import corpus
import jax
import jax.numpy as jnp
import llama
import numpy as np
import training_data
import training_options as options
from arguments import whole_number
from chat_template import Template
from pretrained import Pretrained, adapter_tensor_of
from tqdm import tqdm
from training_data import Batch

import zero_jax
from zero_jax import checkpoint, weights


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
        self._step = zero.step(
            self.loss,
            options.optimizer(zero, args),
            microbatches=args.microbatches,
            wrt=lambda path, _: path[0] != "base",
        )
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

    def loss(self, params: Any, batch: Any) -> jax.Array:
        """The mean over the batch's targets, however they are spread over rows and devices."""
        variables = {"params": params}
        if self.args.lora:
            variables = {"params": params["base"], "lora": trained(params)}
        if not isinstance(batch, dict):
            return self.model.loss(variables, batch)
        return self.model.token_losses(variables, batch).sum() / batch["is_target"].sum()

    def train_on(self, batch: Batch) -> float:
        results = self._step(self.params, self.opt_state, self.zero.shard_batch(batch))
        self.params, self.opt_state, loss = jax.block_until_ready(results)
        self.step += 1
        return float(loss)

    def loss_on(self, batches: Sequence[Batch]) -> float:
        losses = [float(self._loss(self.params, self.zero.shard_batch(x))) for x in batches]
        mean = np.average(losses, weights=[training_data.targets_in(x) for x in batches])
        return options.check_finite(float(mean), self.args)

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

    def export(self, output: pathlib.Path, dtype: str, template: Template | None = None) -> None:
        args, source, adapter = self.args, self.source, output / "adapter"
        if not args.lora:
            masters = self.opt_state
            return source.export(output / "model", self.params, masters, dtype, template=template)
        weights.save_adapter(
            adapter,
            trained(self.params),
            names=adapter_tensor_of,
            alpha=args.lora,
            base_model=args.model,
            overwrite=True,
        )
        # Adapters join the base that they learnt to correct, or else one that has all of its bits.
        if not args.quantize and (stored := source.stored_dtype()) != args.dtype:
            del self.params["base"]  # There may be no room for two.
            self.params["base"] = source.load(self.zero, stored)
        source.export(output / "model", self.params["base"], None, dtype, adapter, template)


def trained(params: dict[str, Any]) -> dict[str, Any]:
    return {key: x for key, x in params.items() if key != "base"}


def _abstract(x: Any) -> Any:
    if not isinstance(x, jax.Array):
        return x
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)


def settings_of(source: Pretrained, identity: str, args: argparse.Namespace) -> dict[str, Any]:
    """What has to stay the same for a resumed run to be the same run."""
    names = ("lora", "batch", "context", "learning_rate", "seed")
    dtype = "" if args.dtype == "bfloat16" else f" in {args.dtype}"
    return {
        "--model": source.fingerprint() + dtype + (f" as {args.quantize}" if args.quantize else ""),
        "--text": identity,
        **{f"--{name.replace('_', '-')}": getattr(args, name) for name in names},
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


def finetune(zero: zero_jax.Zero, args: argparse.Namespace) -> None:
    if args.quantize and not args.lora:
        raise ValueError("--quantize freezes the weights, so it needs adapters, as in --lora 8.")
    args.learning_rate = args.learning_rate or (1e-3 if args.lora else 1e-4)
    saved, exported = args.output / "checkpoint", args.output / "model"
    if args.resume and not saved.exists():
        raise ValueError(f"There is no run to resume in {args.output}. Leave out --resume.")
    if not args.resume and any(x.exists() for x in (saved, exported, args.output / "adapter")):
        raise ValueError(f"{args.output} holds a run. Pass --resume, or choose another --output.")

    text, source = corpus.decoded(args.text, args.encoding), Pretrained.open(args.model)
    data = training_data.read(text, source, args)
    args.context, validation = data.context, data.validation
    settings = settings_of(source, data.identity, args)
    if args.resume:
        check_resumable(saved, settings, args.steps)
    args.output.mkdir(parents=True, exist_ok=True)
    print(data.summary, flush=True)

    run = Run(zero, source, args)
    if args.resume:
        run.restore(saved)
    leaves = jax.tree.leaves(trained(run.params), lambda x: isinstance(x, zero_jax.Padded))
    count = sum(math.prod(x.shape) for x in leaves)
    print(f"{count:,} weights to train, in {args.dtype} on {zero.mesh.size} devices")
    print(f"step {run.step:>5}{'':22}validation loss {run.loss_on(validation):.3f}", flush=True)

    losses = []
    steps = range(run.step, args.steps)
    with tqdm(steps, "training", args.steps, initial=run.step, unit="step") as progress:
        for step in progress:
            losses.append(run.train_on(data.batch(step)))
            progress.set_postfix_str(f"loss {losses[-1]:.3f}", refresh=False)
            if run.step % args.save_every == 0 or run.step == args.steps:
                loss = run.loss_on(validation)  # A run that has diverged keeps its last checkpoint.
                run.save(saved, settings)
                progress.write(
                    f"step {run.step:>5}   train loss {np.mean(losses):.3f}   "
                    f"validation loss {loss:.3f}   saved"
                )
                losses.clear()
    options.report_skipped(run.opt_state, args)
    run.export(args.output, args.export_dtype, data.template)
    print(f"Exported in {args.export_dtype} to {exported}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = options.parser(__doc__)
    add, default = parser.add_argument, "default: %(default)s"
    add("--text", type=pathlib.Path, required=True, metavar="FILE", help="prose, or JSON Lines")
    add("--resume", action="store_true", help="go on from OUTPUT/checkpoint, and export again")
    add("--save-every", type=whole_number(1), default=50, metavar="N", help=f"steps; {default}")
    add("--lora", type=whole_number(0), default=0, metavar="RANK", help="0 trains every weight")
    add("--quantize", choices=["int8", "int4", "nf4"], help="the frozen base's layers, with --lora")
    rates = "default: 1e-4, or 1e-3 with --lora"
    add("--learning-rate", type=options.positive, metavar="RATE", help=rates)
    options.run(parser, argv, finetune)


if __name__ == "__main__":
    options.simulate_devices()
    main()
