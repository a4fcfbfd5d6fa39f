"""The batches of a fine-tuning run: windows of plain text, or packed chats.

A batch follows from its step's number, so that a resumed run sees the same ones.
"""

import argparse
import hashlib
import json
from collections.abc import Sequence

import chats
import corpus
import formats
import numpy as np
import packing
from chat_template import Template
from pretrained import Pretrained

Batch = np.ndarray | packing.Rows
VALIDATION_SHARE = 0.1
VALIDATION_BATCHES = 4
TEXT_CONTEXT, LONGEST_CONTEXT = 128, 2048


def read(text: str, source: Pretrained, args: argparse.Namespace) -> "Text | Chats":
    if args.text.suffix.lower() in (".jsonl", ".ndjson") or formats.is_json(text):
        return Chats(text, source, args)
    if args.raw or args.chat_template:
        option = "--raw" if args.raw else "--chat-template"
        raise corpus.CorpusError(f"{option} is for JSON Lines, and {args.text} is not. Drop it.")
    return Text(source.encode(corpus.plain(text, args.text)), args)


class Text:
    """Every token is a target.

    Attributes:
      identity: Tells this data from others, when a run is resumed.
      summary: What the user should know of how it was read.
    """

    template = None

    def __init__(self, ids: np.ndarray, args: argparse.Namespace):
        self._args, self.context = args, args.context or TEXT_CONTEXT
        self._ids, validation = split(ids, args.batch, self.context)
        self.validation: Sequence[Batch] = list(validation)
        self.identity = f"{len(ids)} tokens, hash {_hash(ids.tobytes())}"
        self.summary = f"{len(self._ids):,} tokens of plain text to train on"

    def batch(self, step: int) -> Batch:
        rng = np.random.default_rng([self._args.seed, step])
        return corpus.windows(self._ids, self._args.batch, self.context + 1, rng)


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


class Chats:
    """As `Text`, but only the assistant's tokens are targets."""

    def __init__(self, text: str, source: Pretrained, args: argparse.Namespace):
        self._args, self.template = args, Template.of(source.tokenizer, args.chat_template)
        encoder = chats.Encoder(source.tokenizer, self.template, args.raw)
        found = chats.read(text, args.text, lambda record: (record, encoder.example(record)))
        records = [record for record, _ in found.values()]
        # Not of the tokens, since some templates write today's date.
        content = [records, self.template and self.template.sources, encoder.raw]
        self.identity = f"{len(records)} records, hash {_hash(json.dumps(content).encode())}"

        lengths = {line: max(len(x.tokens) for x in whole) for line, (_, whole) in found.items()}
        self.context = args.context or context_for(max(lengths.values()))
        length = self.context + 1
        cut = ([x.cut(length) for x in whole] for _, whole in found.values())
        kept = list(filter(None, ([x for x in parts if x.is_target.any()] for parts in cut)))
        if len(kept) < 2:
            raise corpus.CorpusError(
                f"Only {len(kept)} of the records in {args.text} have a reply within their first "
                f"{length} tokens. The longest needs --context {max(lengths.values()) - 1}."
            )
        held_out = max(int(len(kept) * VALIDATION_SHARE), 1)
        train, validation = (
            [x for parts in some for x in parts] for some in (kept[:-held_out], kept[-held_out:])
        )
        self._rows = packing.pack(train, length)
        # In the file's order, as many as fit. The first rows of a packing are not typical.
        room = VALIDATION_BATCHES * args.batch
        fitting = np.cumsum([len(x.tokens) for x in validation]) <= room * length
        rows = packing.pack(validation[: fitting.sum()], length) + [[]] * (args.batch - 1)
        self.validation: Sequence[Batch] = [
            packing.arrays(rows[i : i + args.batch], length)
            for i in range(0, len(rows) - args.batch + 1, args.batch)
        ]

        tokens, targets = sum(len(x.tokens) for x in train), sum(x.is_target.sum() for x in train)
        self.summary = (
            f"{len(kept) - held_out:,} records to train on, with {tokens:,} tokens of which "
            f"{targets:,} are targets, in {len(self._rows):,} rows of {self.context}. "
            f"{args.steps} steps make {args.steps * args.batch / len(self._rows):.1f} passes."
        )
        if any(isinstance(x.get("completion"), str) for x in records):
            how = (
                "stay as they are" if encoder.raw else "get the chat template. --raw leaves it off"
            )
            self.summary += f"\nPrompts and completions that are strings {how}."
        if long := [line for line, n in lengths.items() if n > length]:
            self.summary += (
                f"\n{len(long):,} records were cut, the first on line {long[0]}, and "
                f"{len(found) - len(kept):,} of them left out for having no reply before the cut. "
                f"The longest needs --context {max(lengths.values()) - 1}."
            )

    def batch(self, step: int) -> Batch:
        chosen = packing.shuffled(len(self._rows), self._args.batch, self._args.seed, step)
        return packing.arrays([self._rows[i] for i in chosen], self.context + 1)


def context_for(longest: int) -> int:
    """A multiple of 128 that holds so many tokens, up to a limit. The last is only predicted."""
    return min(-(-(longest - 1) // TEXT_CONTEXT) * TEXT_CONTEXT, LONGEST_CONTEXT)


def targets_in(batch: Batch) -> int:
    return int(batch["is_target"].sum() if isinstance(batch, dict) else batch[:, 1:].size)


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
