"""Loads a config, from a file or a mapping, as nested dicts."""

import collections
import contextlib
import os
import pathlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from zero_jax._deepspeed import accelerate, foreign, keys

Config = str | os.PathLike[str] | Mapping[str, Any]

_MAX_BYTES = 1_000_000
_MAX_DEPTH = 32
_TOO_DEEP = f"The config is nested over {_MAX_DEPTH} levels deep. DeepSpeed's keys need under 10."
_UNQUOTED = "A value without quotes, such as True or 3x, is text up to the end of its line."
_SWALLOWED_KEY = re.compile(r'[^{]*[,\s]"\w+"\s*:')


def load(config: Config) -> tuple[dict[str, Any], accelerate.Launch | None]:
    """Returns the values under DeepSpeed's keys, and the rest if the config is Accelerate's."""
    if isinstance(config, Mapping):
        return _translated(_plain(config, depth=0), pathlib.Path())
    if not isinstance(config, str | os.PathLike):
        raise TypeError(f"config must be a path or a dict, got a {type(config).__name__}.")
    if isinstance(config, str) and config.lstrip().startswith("{"):
        raise ValueError("config is JSON text. Pass the file's path, or `json.loads` of the text.")
    with _naming(config):
        return _translated(_parse(pathlib.Path(config)), pathlib.Path(config).parent)


@contextlib.contextmanager
def _naming(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None


def _translated(
    values: dict[str, Any], folder: pathlib.Path
) -> tuple[dict[str, Any], accelerate.Launch | None]:
    if accelerate.is_config(values):
        return accelerate.translate(values, lambda name: _linked(name, folder))
    foreign.check_keys(values)
    return values, None


def _linked(name: str, folder: pathlib.Path) -> dict[str, Any]:
    """Accelerate looks in the working directory. A pair of files that has moved stays together."""
    places = dict.fromkeys([pathlib.Path(name).absolute(), (folder / name).absolute()])
    if (path := next(filter(pathlib.Path.is_file, places), None)) is None:
        raise ValueError(
            f"deepspeed_config.deepspeed_config_file is {name!r}, but there is no file "
            f"{' or '.join(map(str, places))}. Mend the path."
        )
    with _naming(path):
        if accelerate.is_config(values := _parse(path)):
            raise ValueError("deepspeed_config_file must name DeepSpeed's JSON, not Accelerate's.")
        foreign.check_keys(values)
        return values


def _parse(path: pathlib.Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError("The file is over 1 MB, and a config is a few kB. Check the path.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        return _plain(_yaml(text) if accelerate.is_yaml(text) else _hjson(text), depth=0)
    except UnicodeDecodeError as error:
        raise ValueError(f"The file is not UTF-8 text ({error}). Save it as UTF-8.") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def _yaml(text: str) -> dict[str, Any]:
    import yaml  # type: ignore[import-untyped]

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
            _check_once(str(key.value) for key, _ in node.value)
            return super().construct_mapping(node, deep)

    try:
        parsed = yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        hint = " Indent with spaces, not tabs." * ("\\t" in error.problem)
        hint += " The file has no-break spaces: make them plain ones." * ("\xa0" in text)
        raise ValueError(
            f"Broken YAML on line {error.problem_mark.line + 1}: {error.problem}. The mistake may "
            f"be earlier.{hint}"
        ) from None
    except yaml.YAMLError as error:
        raise ValueError(f"Broken YAML: {' '.join(str(error).split())}.") from None
    if not isinstance(parsed, dict) or not accelerate.is_config(parsed):
        raise ValueError(accelerate.NEEDS_TYPE)
    return parsed


def _hjson(text: str) -> dict[str, Any]:
    import hjson  # type: ignore[import-untyped]

    foreign.check_syntax(text)
    try:
        parsed = hjson.loads(text, object_pairs_hook=_object)
    except hjson.HjsonDecodeError as error:
        cause = f"{error.msg}. The mistake may be earlier. {_UNQUOTED}"
        if error.msg.startswith("Invalid control"):  # Hjson leaves a %r in this one.
            cause = "Text in quotes has a tab, or the line before does not close its quote."
        raise ValueError(f"Broken syntax on line {error.lineno}: {cause}") from None
    except IndexError:  # The parser ran off the end of the text.
        raise ValueError("A comment or a string is never closed.") from None
    except OverflowError:
        raise ValueError("A number is too large.") from None
    if not parsed:
        raise ValueError("The config is empty.")
    if not isinstance(parsed, dict):
        raise ValueError('Line 1 should start an object, such as {"train_batch_size": 32}.')
    return parsed


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a parsed object. Refuses the valid Hjson in which a setting would be lost."""
    _check_once(key for key, _ in pairs)
    for key, value in pairs:
        if key.endswith(('"', "'", "\u201d")):
            raise ValueError(f"The key {key!r} needs one straight quote on each side.")
        if isinstance(value, str) and _SWALLOWED_KEY.match(value) and not keys.is_comment(key):
            raise ValueError(f"The value of {key!r} takes in the key after it. {_UNQUOTED}")
    return dict(pairs)


def _check_once(names: Iterable[str]) -> None:
    for key, count in collections.Counter(names).items():
        if count > 1:
            raise ValueError(f"The key {key!r} is given twice. Keep one.")


def _plain(value: Any, depth: int) -> Any:
    """Copies a value, with a dict for each mapping and a list for each sequence."""
    if depth > _MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if isinstance(value, Mapping):
        return {str(key): _plain(child, depth + 1) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(child, depth + 1) for child in value]
    return value
