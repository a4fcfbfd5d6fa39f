"""Lays documents end to end in rows of one length."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Rows = dict[str, np.ndarray]  # "tokens", "positions" and "is_target", each `[rows, length]`.


class Document(NamedTuple):
    """Tokens that attend to each other, and which of them the model is to learn."""

    tokens: np.ndarray
    is_target: np.ndarray

    def cut(self, length: int) -> "Document":
        return Document(self.tokens[:length], self.is_target[:length])


def pack(documents: Sequence[Document], length: int) -> list[list[Document]]:
    """Best fit, longest first. No document is split, so none may be longer than a row."""
    rows: list[list[Document]] = []
    spaces: list[tuple[int, int]] = []  # What each row has left, and its index, in order.
    for document in sorted(documents, key=lambda x: -len(x.tokens)):
        if (i := bisect.bisect_left(spaces, (len(document.tokens), 0))) < len(spaces):
            space, row = spaces.pop(i)
        else:
            space, row = length, len(rows)
            rows.append([])
        rows[row].append(document)
        bisect.insort(spaces, (space - len(document.tokens), row))
    return rows


def arrays(rows: Sequence[Sequence[Document]], length: int) -> Rows:
    """Padding is at position 0, so it attends to itself alone."""
    tokens, positions = np.zeros((2, len(rows), length), np.int32)
    is_target = np.zeros((len(rows), length), bool)
    for i, row in enumerate(rows):
        start = 0
        for document in row:
            span = i, slice(start, start := start + len(document.tokens))
            tokens[span], is_target[span] = document
            positions[span] = np.arange(len(document.tokens))
    # What comes before a document's first token is another's, and cannot predict it.
    return {"tokens": tokens, "positions": positions, "is_target": is_target & (positions > 0)}


def shuffled(count: int, batch: int, seed: int, step: int) -> list[int]:
    """The indices of a step's batch. Each pass has all `count` of them, in an order of its own."""
    places = [divmod(i, count) for i in range(step * batch, (step + 1) * batch)]
    orders = {n: np.random.default_rng([seed, n]).permutation(count) for n in dict(places)}
    return [int(orders[n][i]) for n, i in places]
