"""Trains a character-level GPT at ZeRO stage 3 in bfloat16.

It runs on the accelerators present, or else on 8 simulated CPU devices.
"""

import argparse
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
from gpt import GPT, Config
from tqdm import tqdm

import zero_jax

EVALUATIONS = 6
VALIDATION_ROWS = 128
SAMPLE_LENGTH = 240


def train(zero: zero_jax.Zero, model: GPT, text: corpus.Corpus, args: argparse.Namespace) -> Any:
    """Returns the trained params."""
    rng, devices = np.random.default_rng(args.seed), zero.mesh.size

    def batch(ids: np.ndarray, rows_per_device: int) -> jax.Array:
        return zero.shard_batch(
            corpus.windows(ids, rows_per_device * devices, args.context + 1, rng)
        )

    rate = optax.warmup_cosine_decay_schedule(0, args.learning_rate, args.steps // 20, args.steps)
    adamw = optax.adamw(rate, b2=0.95)
    tx = zero.optimizer(optax.chain(zero_jax.clip_by_global_norm(1.0), adamw))
    example = jnp.zeros((1, args.context), jnp.int32)
    params = zero.init(model.init, jax.random.key(args.seed), example, dtype=jnp.bfloat16)
    opt_state = tx.init(params)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, opt_state: Any, tokens: jax.Array) -> tuple[Any, Any, jax.Array]:
        loss, grads = zero.value_and_grad(model.loss)(params, tokens)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    evaluate = jax.jit(zero.apply(model.loss))
    held_out = batch(text.validation, -(-VALIDATION_ROWS // devices))
    print(f"step {0:>5}{'':22}validation loss {evaluate(params, held_out):.3f}", flush=True)

    reports = set(np.linspace(0, args.steps, EVALUATIONS + 1).round().astype(int))
    losses, seconds = [], []
    with tqdm(range(1, args.steps + 1), desc="training", unit="step", mininterval=0.5) as progress:
        for number in progress:
            start = time.perf_counter()
            tokens = batch(text.train, args.rows)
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
        print(f"{skipped} steps had non-finite gradients and were skipped. Lower --learning-rate.")
    return params


def run(text: corpus.Corpus, args: argparse.Namespace) -> None:
    zero = zero_jax.Zero(stage=3, pad=True)  # Padding lets any number of devices share the model.
    model = GPT(Config(len(text.alphabet), args.layers, args.width))
    device = jax.devices()[0]
    kind = "simulated CPU" if device.platform == "cpu" else device.device_kind
    print(f"ZeRO stage 3 in bfloat16 on {zero.mesh.size} {kind} devices")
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
    parser.add_argument(
        "--encoding", help="of FILE; default: UTF-8, or as its byte-order mark says"
    )
    for name, default, least, meaning in [
        ("steps", 500, 1, "optimizer steps"),
        ("rows", 2, 1, "rows of a batch on each device"),
        ("context", 64, 2, "characters in a row"),
        ("layers", 3, 1, "transformer blocks"),
        ("width", 128, 8, "model width, a multiple of 8"),
        ("seed", 0, 0, "for the weights, the batches and the sample"),
    ]:
        kind = functools.partial(_integer, least=least)
        parser.add_argument(
            f"--{name}", type=kind, default=default, help=f"{meaning}; default: {default}"
        )
    parser.add_argument("--learning-rate", type=float, default=4e-3, help="default: %(default)s")
    args = parser.parse_args(argv)
    if args.width % 8:
        parser.error(f"--width must be a multiple of 8, got {args.width}")
    if not 0 < args.learning_rate < np.inf:
        parser.error(f"--learning-rate must be a positive number, got {args.learning_rate}")
    if args.encoding and not args.text:
        parser.error("--encoding describes a file, so pass --text FILE too")
    try:
        text = corpus.read(args.text, args.encoding) if args.text else corpus.python_reference()
        return corpus.Corpus.of(text, args.context), args
    except corpus.CorpusError as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")


def _integer(text: str, least: int) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(
            f"expected a whole number of at least {least}, got {text!r}"
        )
    return int(text)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)  # Unused if there is an accelerator.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The terminal may lack the text's characters.
    run(*parse(None))
