"""Text to train on: the user's own file, or the prose that ships with Python."""

import dataclasses
import pathlib
import re
import unicodedata

import formats
import numpy as np

_VALIDATION_SHARE = 0.1
_EXTRACT = "Decompress it or export its text, and save that as UTF-8"


class CorpusError(ValueError):
    """The text cannot be trained on. The message says why, and what to do."""


def python_reference() -> str:
    """The language reference behind `help()`."""
    from pydoc_data.topics import topics

    # Topics repeat each other, which would leak validation text into training.
    paragraphs = (p for name in sorted(topics) for p in re.split(r"\n\s*\n", topics[name]))
    prose = dict.fromkeys(" ".join(p.split()) for p in paragraphs)
    return "\n".join(p for p in prose if not re.search(r"[-=*~]{5}", p)) + "\n"


def read(path: pathlib.Path, encoding: str | None = None) -> str:
    """Reads plain text, in UTF-8 by default. A file of any other kind is refused."""
    return plain(decoded(path, encoding), path)


def decoded(path: pathlib.Path, encoding: str | None = None) -> str:
    """A file's text, with the line ends of Unix."""
    try:
        text = path.read_bytes().decode(encoding or "utf-8-sig")
    except OSError as error:
        raise CorpusError(f"Cannot read {path}: {error.strerror}. Name a text file.") from error
    except LookupError as error:
        raise CorpusError(f"{encoding!r} is not a text encoding. Try utf-8 or cp1252.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise CorpusError(
            f"{path} is binary or not {encoding or 'UTF-8'} text: line {line} has the byte "
            f"{error.object[error.start]:#04x}. {_EXTRACT}, or name its encoding, as in "
            "--encoding cp1252 or --encoding utf-16."
        ) from error
    if re.search(r"[\x00-\x06]", text):
        raise CorpusError(
            f"{path} is binary or UTF-16: it has control characters. {_EXTRACT}, or pass "
            "--encoding utf-16-le."
        )
    # A byte-order mark can also be in the middle of files that were joined; ^Z ends DOS files.
    return re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", "").removesuffix("\x1a"))


def as_seen(text: str) -> str:
    """Differences that a reader cannot see would be different characters to the model."""
    return unicodedata.normalize("NFC", text.replace("\xa0", " "))


def plain(text: str, path: pathlib.Path) -> str:
    """The prose in the decoded text of `path`."""
    text = re.sub(r"[ \t]+$", "", as_seen(text), flags=re.MULTILINE).strip("\n") + "\n"
    if kind := formats.of_text(text):
        raise CorpusError(f"{path} is {kind}, and train on that plain text.")
    return text


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A text as character ids. Its end is held out for validation."""

    alphabet: str
    train: np.ndarray
    validation: np.ndarray

    @classmethod
    def of(cls, text: str, context: int) -> "Corpus":
        held_out = int(len(text) * _VALIDATION_SHARE)
        if held_out <= context:
            raise CorpusError(
                f"The text has {len(text):,} characters, and a context of {context} needs at least "
                f"{round((context + 1) / _VALIDATION_SHARE):,}. Use more text, or a smaller "
                "--context."
            )
        points, ids = np.unique(
            np.frombuffer(text.encode("utf-32-le"), np.uint32), return_inverse=True
        )
        ids = ids.astype(np.int32)
        return cls("".join(map(chr, points)), ids[:-held_out], ids[-held_out:])

    def decode(self, ids: np.ndarray) -> str:
        return "".join(self.alphabet[i] for i in ids)


def windows(ids: np.ndarray, rows: int, length: int, rng: np.random.Generator) -> np.ndarray:
    """Draws `rows` random runs of `length` consecutive ids."""
    return ids[rng.integers(len(ids) - length + 1, size=(rows, 1)) + np.arange(length)]
