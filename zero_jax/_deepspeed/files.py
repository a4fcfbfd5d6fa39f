"""Loads a config, from a file or a mapping, as nested dicts."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

import hjson  # type: ignore[import-untyped]

from zero_jax._deepspeed import foreign

Config = str | os.PathLike[str] | Mapping[str, Any]

_MAX_BYTES = 1_000_000
_MAX_KEYS = 2_000
_MAX_DEPTH = 32
_TOO_DEEP = f"The config is nested over {_MAX_DEPTH} levels deep. DeepSpeed's keys need under 10."
# Straight quotes, and the typographic ones that word processors put in their place.
_QUOTE = re.compile("[\"'\u2018\u2019\u201c\u201d]")
_PUNCTUATION = re.compile(rf"{_QUOTE.pattern}|[{{}}\[\],]|\s(#|//|/\*)")


class _Pairs(list[tuple[Any, Any]]):
    """An object as it was parsed, in which a key may still come twice."""


class _Decoder(hjson.HjsonDecoder):
    """Hjson is what DeepSpeed parses with.

    It takes whatever it does not understand for text without quotes, up to the end of the line.
    That would swallow a mistake such as `True},` and report it far away, or not at all.
    """

    def __init__(self) -> None:
        super().__init__(object_pairs_hook=self._object)
        self._keys = 0
        self.parse_tfnns = self._unquoted
        self.scan_once, self.scan_object_once = hjson.decoder.make_scanner(self)

    def _object(self, pairs: list[tuple[str, Any]]) -> _Pairs:
        self._keys += len(pairs)
        if self._keys > _MAX_KEYS:
            raise ValueError(
                f"The file has over {_MAX_KEYS:,} keys, unlike a config. Check the path."
            )
        return _Pairs(pairs)

    @staticmethod
    def _unquoted(context: Any, text: str, start: int) -> tuple[Any, int]:
        try:
            value, end = hjson.decoder.scantfnns(context, text, start)
        except OverflowError:
            raise hjson.HjsonDecodeError("The number is too large", text, start) from None
        if isinstance(value, str) and _PUNCTUATION.search(value):
            expected = "Expected a number, true, false, null or text in straight quotes"
            raise hjson.HjsonDecodeError(expected, text, start)
        return value, end


def load(config: Config) -> dict[str, Any]:
    if isinstance(config, Mapping):
        return _checked(config, None)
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
    foreign.check_syntax(text)
    try:
        parsed = _Decoder().decode(text)
    except hjson.HjsonDecodeError as error:
        if error.msg.startswith(("Invalid control", "Unterminated")):
            raise _syntax_error(text, max(error.pos - 1, 0), "A quote is not closed") from None
        unfinished = error.pos >= len(text.rstrip())
        cause = "The file ends before a bracket is closed" if unfinished else error.msg
        raise _syntax_error(text, error.pos, cause) from None
    except IndexError:  # The parser ran off the end of the text.
        start = max(text.rfind("/*"), text.rfind("'''"), 0)
        raise _syntax_error(text, start, "A comment or a string is never closed") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if not parsed:
        raise ValueError("The config is empty.")
    if not isinstance(parsed, _Pairs):
        raise ValueError('Line 1 should start an object, such as {"train_batch_size": 32}.')
    return _checked(parsed, text)


def _checked(parsed: Any, text: str | None) -> dict[str, Any]:
    config = _plain(parsed, (), text)
    foreign.check_keys(config)
    return config


def _plain(value: Any, path: tuple[str, ...], text: str | None) -> Any:
    """Copies a value, checking its depth and its keys. `text` is the file that it came from."""
    if len(path) > _MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if isinstance(value, _Pairs | Mapping):
        result = {}
        for key, child in value.items() if isinstance(value, Mapping) else value:
            key = str(key)
            if text is not None:
                _check_quotes(key, text)
            if key in result:
                raise ValueError(f"The key {'.'.join((*path, key))} is given twice. Keep one.")
            result[key] = _plain(child, (*path, key), text)
        return result
    if isinstance(value, list | tuple):
        return [_plain(child, (*path, str(i)), text) for i, child in enumerate(value)]
    return value


def _check_quotes(key: str, text: str) -> None:
    """Hjson's keys need no quotes, so one that has lost a quote still parses."""
    if _QUOTE.search(key) and (unquoted := re.search(rf"(?<=[\s{{,]){re.escape(key)}\s*:", text)):
        raise _syntax_error(text, unquoted.start(), "A key needs a straight quote on each side")


def _syntax_error(text: str, position: int, cause: str) -> ValueError:
    lines = text.rstrip().split("\n")
    number = min(text.count("\n", 0, position) + 1, len(lines))
    return ValueError(
        f"Broken syntax on line {number}, {lines[number - 1].strip()[:80]!r}. {cause}."
    )
