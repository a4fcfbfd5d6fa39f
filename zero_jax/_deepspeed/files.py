"""Loads a config, from a file or a mapping, as nested dicts."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

import hjson  # type: ignore[import-untyped]

Config = str | os.PathLike[str] | Mapping[str, Any]

_MAX_BYTES = 1_000_000
_MAX_DEPTH = 32
_TOO_DEEP = f"The config is nested over {_MAX_DEPTH} levels deep. DeepSpeed's keys need under 10."
# Punctuation of JSON, and the typographic quotes that word processors put in its place.
_PUNCTUATION = re.compile(r""",$|[{}\[\]"'\u2018\u2019\u201c\u201d]|,\s|\s(#|//|/\*)""")


class _Pairs(list[tuple[Any, Any]]):
    """An object as it was parsed, in which a key may still come twice."""


def load(config: Config) -> dict[str, Any]:
    if isinstance(config, Mapping):
        return _plain(config, (), None)
    if not isinstance(config, str | os.PathLike):
        raise TypeError(f"config must be a path or a dict, got a {type(config).__name__}.")
    if isinstance(config, str) and config.lstrip().startswith("{"):
        raise ValueError("config is JSON text. Pass the file's path, or `json.loads` of the text.")
    with open(config, "rb") as file:
        data = file.read(_MAX_BYTES + 1)
    try:
        return _parse(data)
    except ValueError as error:
        raise ValueError(f"{os.fspath(config)}: {error}") from None


def _parse(data: bytes) -> dict[str, Any]:
    if len(data) > _MAX_BYTES:
        raise ValueError("The file is over 1 MB, and a config is a few kB. Check the path.")
    # Only comments and paths hold anything but ASCII, so a legacy encoding does no harm.
    text = data.decode(json.detect_encoding(data), errors="replace")
    text = re.sub(r"\r\n?", "\n", text).replace("\xa0", " ")
    try:
        # Hjson is what DeepSpeed parses with, so every file that it reads is read here too.
        parsed = hjson.loads(text, object_pairs_hook=_Pairs, parse_float=_finite)
    except hjson.HjsonDecodeError as error:
        unfinished = error.pos >= len(text.rstrip())
        cause = "The file ends before a bracket is closed" if unfinished else error.msg
        raise _syntax_error(text, error.pos, cause.replace(" %r", "").removesuffix(" at")) from None
    except IndexError:  # The parser ran off the end of the text.
        start = max(text.rfind("/*"), text.rfind("'''"), 0)
        raise _syntax_error(text, start, "A comment or a string is never closed") from None
    except OverflowError as error:
        raise _syntax_error(text, text.find(str(error)), "The number is too large") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if not parsed:
        raise ValueError("The config is empty.")
    if not isinstance(parsed, _Pairs):
        raise ValueError('Line 1 should start an object, such as {"train_batch_size": 32}.')
    return _plain(parsed, (), text)


def _finite(literal: str) -> float:
    if abs(number := float(literal)) == float("inf"):
        raise OverflowError(literal)
    return number


def _plain(value: Any, path: tuple[str, ...], text: str | None) -> Any:
    """Copies a value, checking its depth and its keys, and its strings against the file's text."""
    if len(path) > _MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if isinstance(value, _Pairs | Mapping):
        result = {}
        for key, child in value.items() if isinstance(value, Mapping) else value:
            key = _plain(str(key), path, text)
            if key in result:
                raise ValueError(f"The key {'.'.join((*path, key))} is given twice. Keep one.")
            result[key] = _plain(child, (*path, key), text)
        return result
    if isinstance(value, list | tuple):
        return [_plain(child, (*path, str(i)), text) for i, child in enumerate(value)]
    if isinstance(value, str) and text is not None:
        _check_quoted(value, text)
    return value


def _check_quoted(string: str, text: str) -> None:
    """Hjson takes whatever else it finds for a string without quotes, which hides mistakes."""
    if not _PUNCTUATION.search(string):
        return
    if any(quoted in text for quoted in (f'"{string}"', f"'{string}'")) or "\n" in string:
        return
    if (start := text.find(string)) >= 0:  # Otherwise it was written with escapes, so in quotes.
        cause = "Expected a number, true, false, null or text in straight quotes"
        raise _syntax_error(text, start, cause)


def _syntax_error(text: str, position: int, cause: str) -> ValueError:
    lines = text.rstrip().split("\n")
    number = min(text.count("\n", 0, position) + 1, len(lines))
    return ValueError(
        f"Broken syntax on line {number}, {lines[number - 1].strip()[:80]!r}. {cause}."
    )
