"""Tunes a model on preferences by DPO (Rafailov et al., arXiv:2305.18290), at ZeRO stage 3.

A frozen copy of the model is the reference. It is sharded and gathered at use like the rest.
OUTPUT/model holds the result, which Transformers can load.
"""

import argparse
import dataclasses
import functools
import pathlib
from collections.abc import Sequence
from typing import Any

import chats
import corpus
import jax
import jax.numpy as jnp
import numpy as np
import packing
import training_options as options
from arguments import whole_number
from chat_template import Template
from llama import Llama
from pretrained import Pretrained
from tqdm import tqdm
from training_data import VALIDATION_BATCHES, VALIDATION_SHARE, context_for

import zero_jax

Pair = tuple[list[packing.Document], list[packing.Document]]


def margins(model: Llama, params: Any, rows: Any, reference: Any) -> jax.Array:
    """By how much more than the reference the model prefers each chosen answer, in nats.

    Each chosen row is followed by its rejected one, so a device or a micro-batch has whole pairs.
    """
    ours, theirs = (model.token_losses({"params": x}, rows) for x in (params, reference))
    chosen, rejected = (theirs - ours).sum(axis=1).reshape(-1, 2).T
    return chosen - rejected


def loss(model: Llama, beta: float, params: Any, rows: Any, reference: Any) -> jax.Array:
    return -jax.nn.log_sigmoid(beta * margins(model, params, rows, reference)).mean()


def sample(model: Llama, start: int, params: Any, tokens: jax.Array) -> jax.Array:
    """Fills the rows from `start` on. To be short, it is greedy and has no cache."""

    def extend(i: jax.Array, tokens: jax.Array) -> jax.Array:
        logits: Any = model.apply({"params": params}, tokens)
        return tokens.at[:, i].set(logits[:, i - 1].argmax(axis=-1))

    return jax.lax.fori_loop(start, tokens.shape[1], extend, tokens)


def fitting(pairs: dict[int, Pair], context: int | None) -> tuple[list[Pair], int]:
    """The pairs that fit a row, and its length. A cut could remove what the answers differ in."""
    lengths = {n: max(sum(len(x.tokens) for x in side) for side in p) for n, p in pairs.items()}
    longest = max(lengths.values())
    length = (context or context_for(longest)) + 1
    if long := [line for line, n in lengths.items() if n > length]:
        note = f"{len(long):,} pairs are too long, the first on line {long[0]}."
        if len(pairs) - len(long) < 2:
            raise ValueError(f"{note} The longest needs --context {longest - 1}.")
        print(f"{note} They are left out. The longest needs --context {longest - 1}.")
    return [pair for line, pair in pairs.items() if lengths[line] <= length], length


def dpo(zero: zero_jax.Zero, args: argparse.Namespace) -> None:
    if (exported := args.output / "model").exists():
        raise ValueError(f"{args.output} holds a model. Choose another --output.")
    text, source = corpus.decoded(args.pairs, args.encoding), Pretrained.open(args.model)
    tokenizer, template = source.tokenizer, Template.of(source.tokenizer, args.chat_template)
    encoder = chats.Encoder(tokenizer, template, args.raw)
    pairs, length = fitting(chats.read(text, args.pairs, encoder.preference), args.context)
    count = len(pairs) - max(int(len(pairs) * VALIDATION_SHARE), 1)
    held_out = pairs[count:][: VALIDATION_BATCHES * args.batch]
    print(f"{count:,} pairs to train on, in rows of {length - 1}, on {zero.mesh.size} devices")
    args.output.mkdir(parents=True, exist_ok=True)

    def batch(pairs: Sequence[Pair]) -> Any:
        rows = [side for pair in pairs for side in pair]
        return zero.shard_batch(packing.arrays(rows + [[]] * (2 * args.batch - len(rows)), length))

    model = Llama(dataclasses.replace(source.config, dtype=jnp.dtype(args.dtype)))
    params, reference = (source.load(zero, args.dtype) for _ in range(2))
    objective, tx = functools.partial(loss, model, args.beta), options.optimizer(zero, args)
    step = zero.step(objective, tx, microbatches=args.microbatches)
    opt_state = source.load_masters(step.init(params), params)
    evaluate = jax.jit(zero.apply(functools.partial(margins, model)))

    def validate(params: Any, number: int) -> None:
        batches = (batch(held_out[i : i + args.batch]) for i in range(0, len(held_out), args.batch))
        found = np.concatenate([np.asarray(evaluate(params, x, reference)) for x in batches])
        found = found[: len(held_out)]
        mean = options.check_finite(np.logaddexp(0, -args.beta * found).mean(), args)
        print(f"step {number:>5}   validation loss {mean:.3f}   preferred {np.mean(found > 0):.0%}")

    validate(params, 0)
    for number in (progress := tqdm(range(args.steps), "training", unit="step")):
        rows = batch([pairs[i] for i in packing.shuffled(count, args.batch, args.seed, number)])
        params, opt_state, value = jax.block_until_ready(step(params, opt_state, rows, reference))
        progress.set_postfix_str(f"loss {value:.3f}", refresh=False)
    validate(params, args.steps)
    options.report_skipped(opt_state, args)
    source.export(exported, params, opt_state, args.export_dtype, template=template)
    print(f"Exported in {args.export_dtype} to {exported}")

    tokens, is_target = held_out[0][0][0]
    prompt = tokens[: is_target.argmax()]
    blank = np.tile(np.pad(prompt, (0, args.new_tokens)), (zero.mesh.size, 1))
    generate = jax.jit(zero.apply(functools.partial(sample, model, len(prompt))))
    reply = np.asarray(generate(params, zero.shard_batch(blank)))[0, len(prompt) :]
    end = np.append(np.isin(reply, list(tokenizer.special.values())), True).argmax()
    print(f"Prompt: {tokenizer.decode(prompt)}\nSample: {tokenizer.decode(reply[:end])}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = options.parser(__doc__)
    add, default = parser.add_argument, "default: %(default)s"
    add("--pairs", type=pathlib.Path, required=True, metavar="FILE", help="in JSON Lines")
    add("--beta", type=options.positive, default=0.1, help=f"ties it to the reference; {default}")
    add("--learning-rate", type=options.positive, default=5e-6, metavar="RATE", help=default)
    add("--new-tokens", type=whole_number(1), default=32, help=f"in the sample; {default}")
    options.run(parser, argv, dpo)


if __name__ == "__main__":
    options.simulate_devices()
    main()
