"""Loads a config, from a file or a mapping, as nested dicts."""

import os
import pathlib
import re
from collections.abc import Mapping
from typing import Any

from zero_jax._deepspeed import foreign, keys

Config = str | os.PathLike[str] | Mapping[str, Any]

_MAX_BYTES = 1_000_000
_MAX_DEPTH = 32
_TOO_DEEP = f"The config is nested over {_MAX_DEPTH} levels deep. DeepSpeed's keys need under 10."
_UNQUOTED = "A value without quotes, such as True or 3x, is text up to the end of its line."
_SWALLOWED_KEY = re.compile(r'[^{]*[,\s]"\w+"\s*:')


def load(config: Config) -> dict[str, Any]:
    if isinstance(config, Mapping):
        return _checked(config)
    if not isinstance(config, str | os.PathLike):
        raise TypeError(f"config must be a path or a dict, got a {type(config).__name__}.")
    if isinstance(config, str) and config.lstrip().startswith("{"):
        raise ValueError("config is JSON text. Pass the file's path, or `json.loads` of the text.")
    try:
        return _checked(_parse(pathlib.Path(config)))
    except ValueError as error:
        raise ValueError(f"{os.fspath(config)}: {error}") from None


def _parse(path: pathlib.Path) -> dict[str, Any]:
    import hjson  # type: ignore[import-untyped]

    if path.stat().st_size > _MAX_BYTES:
        raise ValueError("The file is over 1 MB, and a config is a few kB. Check the path.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        foreign.check_syntax(text)
        parsed = hjson.loads(text, object_pairs_hook=_object)
    except UnicodeDecodeError as error:
        raise ValueError(f"The file is not UTF-8 text ({error}). Save it as UTF-8.") from None
    except hjson.HjsonDecodeError as error:
        cause = f"{error.msg}. The mistake may be earlier. {_UNQUOTED}"
        if error.msg.startswith("Invalid control"):  # Hjson leaves a %r in this one.
            cause = "Text in quotes has a tab, or the line before does not close its quote."
        raise ValueError(f"Broken syntax on line {error.lineno}: {cause}") from None
    except IndexError:  # The parser ran off the end of the text.
        raise ValueError("A comment or a string is never closed.") from None
    except OverflowError:
        raise ValueError("A number is too large.") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if not parsed:
        raise ValueError("The config is empty.")
    if not isinstance(parsed, dict):
        raise ValueError('Line 1 should start an object, such as {"train_batch_size": 32}.')
    return parsed


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a parsed object. Refuses the valid Hjson in which a setting would be lost."""
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"The key {key!r} is given twice. Keep one.")
        if key.endswith(('"', "'", "\u201d")):
            raise ValueError(f"The key {key!r} needs one straight quote on each side.")
        if isinstance(value, str) and _SWALLOWED_KEY.match(value) and not keys.is_comment(key):
            raise ValueError(f"The value of {key!r} takes in the key after it. {_UNQUOTED}")
        result[key] = value
    return result


def _checked(config: Mapping[str, Any]) -> dict[str, Any]:
    values = _plain(config, depth=0)
    foreign.check_keys(values)
    return values


def _plain(value: Any, depth: int) -> Any:
    """Copies a value, with a dict for each mapping and a list for each sequence."""
    if depth > _MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if isinstance(value, Mapping):
        return {str(key): _plain(child, depth + 1) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(child, depth + 1) for child in value]
    return value
