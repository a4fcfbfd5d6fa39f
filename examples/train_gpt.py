"""Trains a character-level GPT at ZeRO stage 3 in bfloat16, or as a DeepSpeed config says.

It runs on the accelerators present, or else on 8 simulated CPU devices.
"""

import argparse
import dataclasses
import functools
import io
import pathlib
import sys
import time
from collections.abc import Sequence
from typing import Any

import corpus
import jax
import jax.numpy as jnp
import model_state
import numpy as np
import optax
from arguments import whole_number
from gpt import GPT, Config
from tqdm import tqdm

import zero_jax

EVALUATIONS = 6
VALIDATION_ROWS = 128
SAMPLE_LENGTH = 240
ROWS, LEARNING_RATE = 2, 4e-3

adamw = functools.partial(optax.adamw, b2=0.95)


def train(zero: zero_jax.Zero, model: GPT, text: corpus.Corpus, args: argparse.Namespace) -> Any:
    """Returns the trained params."""
    rng, devices = np.random.default_rng(args.seed), zero.mesh.size

    def batch(ids: np.ndarray, rows_per_device: int) -> jax.Array:
        return zero.shard_batch(
            corpus.windows(ids, rows_per_device * devices, args.context + 1, rng)
        )

    if setup := args.setup:
        tx, dtype = dataclasses.replace(setup, zero=zero).tx, setup.param_dtype
        rows, microbatches = setup.batch_size // devices, setup.microbatches
    else:
        warmup = args.steps // 20
        rate = optax.warmup_cosine_decay_schedule(0, args.learning_rate, warmup, args.steps)
        tx = zero.optimizer(optax.chain(zero_jax.clip_by_global_norm(1.0), adamw(rate)))
        dtype, rows, microbatches = jnp.bfloat16, args.rows, 1
    example = jnp.zeros((1, args.context), jnp.int32)
    params = zero.init(model.init, jax.random.key(args.seed), example, dtype=dtype)
    opt_state = tx.init(params)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, opt_state: Any, tokens: jax.Array) -> tuple[Any, Any, jax.Array]:
        scale = zero_jax.metrics(opt_state).loss_scale  # 1, except in float16.
        loss, grads = zero.value_and_grad(
            lambda params, tokens: model.loss(params, tokens) * scale, microbatches=microbatches
        )(params, tokens)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss / scale

    evaluate = jax.jit(zero.apply(model.loss))
    held_out = batch(text.validation, -(-VALIDATION_ROWS // devices))
    print(f"step {0:>5}{'':22}validation loss {evaluate(params, held_out):.3f}", flush=True)

    reports = set(np.linspace(0, args.steps, EVALUATIONS + 1).round().astype(int))
    losses, seconds = [], []
    with tqdm(range(1, args.steps + 1), desc="training", unit="step", mininterval=0.5) as progress:
        for number in progress:
            start = time.perf_counter()
            tokens = batch(text.train, rows)
            params, opt_state, loss = jax.block_until_ready(step(params, opt_state, tokens))
            losses.append(float(loss))
            seconds.append(time.perf_counter() - start)
            # The first step compiles, so it is left out of the speed.
            speed = len(tokens) * args.context / np.mean(seconds[1:] or seconds)
            progress.set_postfix_str(f"loss {losses[-1]:.3f}, {speed:,.0f} tokens/s", refresh=False)
            if number in reports:
                progress.write(
                    f"step {number:>5}   train loss {np.mean(losses):.3f}   "
                    f"validation loss {evaluate(params, held_out):.3f}   {speed:,.0f} tokens/s"
                )
                losses.clear()
    if skipped := int(zero_jax.metrics(opt_state).skipped):
        advice = (
            "A few are normal in float16." if dtype == jnp.float16 else "Lower --learning-rate."
        )
        print(f"{skipped} steps had non-finite gradients and were skipped. {advice}")
    return params


def run(text: corpus.Corpus, args: argparse.Namespace) -> None:
    setup = args.setup
    # Padding lets any number of devices share the model.
    zero = setup.zero if setup else zero_jax.Zero(stage=3, pad=True)
    dtype = setup.param_dtype if setup else jnp.dtype(jnp.bfloat16)
    model = GPT(Config(len(text.alphabet), args.layers, args.width, dtype=dtype))
    device = jax.devices()[0]
    kind = "simulated CPU" if device.platform == "cpu" else device.device_kind
    print(f"ZeRO stage {zero.stage} in {dtype} on {zero.mesh.size} {kind} devices")
    if setup:
        print(f"{setup.batch_size} rows a step, in {setup.microbatches} micro-batch(es)")
        for key, reason in setup.ignored.items():
            if not key.endswith("="):  # Those are this script's offers for "auto" values.
                print(f"Ignored {key}: {reason}")
    print(f"{len(text.train):,} characters to train on, {len(text.validation):,} to validate\n")

    params = train(zero, model, text, args)

    prompt = text.validation[None, : args.context]
    sample = jax.jit(zero.apply(model.sample), static_argnums=3)
    continuation = sample(params, prompt, jax.random.key(args.seed), SAMPLE_LENGTH)
    print(
        f"\nPrompt: {text.decode(prompt[0])}\nSample: {text.decode(np.asarray(continuation)[0])}\n"
    )

    model_state.print_table(model, zero.unshard(params), np.repeat(prompt, zero.mesh.size, axis=0))


def parse(argv: Sequence[str] | None) -> tuple[corpus.Corpus, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text", type=pathlib.Path, metavar="FILE", help="default: Python's reference"
    )
    parser.add_argument("--encoding", help="of FILE; default: UTF-8")
    parser.add_argument(
        "--deepspeed",
        type=pathlib.Path,
        metavar="CONFIG",
        help='a ds_config.json to train by; the other options fill its "auto" values',
    )
    for name, default, least, meaning in [
        ("steps", 500, 1, "optimizer steps"),
        ("rows", ROWS, 1, "rows of a micro-batch on each device"),
        ("context", 64, 2, "characters in a row"),
        ("layers", 3, 1, "transformer blocks"),
        ("width", 128, 8, "model width, a multiple of 8"),
        ("seed", 0, 0, "for the weights, the batches and the sample"),
    ]:
        kind = whole_number(least)
        parser.add_argument(
            f"--{name}", type=kind, default=default, help=f"{meaning}; default: {default}"
        )
    parser.add_argument("--learning-rate", type=float, help=f"default: {LEARNING_RATE}")
    parser.set_defaults(rows=None, setup=None)
    args = parser.parse_args(argv)
    # A config may overrule the defaults of these two, but not what the user asked for.
    asked = [name for name in ("rows", "learning_rate") if getattr(args, name) is not None]
    args.rows = args.rows or ROWS
    args.learning_rate = LEARNING_RATE if args.learning_rate is None else args.learning_rate
    if args.width % 8:
        parser.error(f"--width must be a multiple of 8, got {args.width}")
    if not 0 < args.learning_rate < np.inf:
        parser.error(f"--learning-rate must be a positive number, got {args.learning_rate}")
    if args.encoding and not args.text:
        parser.error("--encoding describes a file, so pass --text FILE too")
    try:
        args.setup = read_config(args, asked) if args.deepspeed else None
    except OSError as error:
        parser.exit(2, f"{parser.prog}: error: Cannot read {args.deepspeed}: {error.strerror}\n")
    except ValueError as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    try:
        text = corpus.read(args.text, args.encoding) if args.text else corpus.python_reference()
        return corpus.Corpus.of(text, args.context), args
    except corpus.CorpusError as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")


def read_config(args: argparse.Namespace, asked: Sequence[str]) -> zero_jax.DeepSpeedSetup:
    """Reads `--deepspeed`. The options in `asked` must each find an "auto" to fill."""
    read = functools.partial(
        zero_jax.from_deepspeed,
        args.deepspeed,
        train_micro_batch_size_per_gpu=args.rows,
        lr=args.learning_rate,
        warmup_num_steps=args.steps // 20,
        total_num_steps=args.steps,
        hidden_size=args.width,
    )
    setup = read()
    if setup.param_dtype == jnp.float32:  # It names no dtype, so an "auto" may be bfloat16.
        read = functools.partial(read, bf16=True)
        setup = read()
    try:
        _ = setup.tx
    except ValueError:  # The config has no optimizer.
        setup = read(optimizer=adamw)
    for name in asked:
        key = {"rows": "train_micro_batch_size_per_gpu", "learning_rate": "lr"}[name]
        if f"{key}=" in setup.ignored or f"optimizer.params.{key}" in setup.ignored:
            raise ValueError(
                f"--{name.replace('_', '-')} has no effect, because {args.deepspeed} decides "
                f'{key}. Drop the option, or make that value "auto".'
            )
    return setup


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)  # Unused if there is an accelerator.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The terminal may lack the text's characters.
    run(*parse(None))
