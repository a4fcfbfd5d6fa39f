"""Refuses the files of other tools.

Hjson parses much that is not JSON, and DeepSpeed ignores keys that it does not know. So such a
file would otherwise pass for a config of stage 0.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from zero_jax._deepspeed import auto, keys

# The keys that only a DeepSpeed config has, and the names that other tools keep its path under.
_SIGNS = {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"}
_OF_ZERO = {"stage", "offload_optimizer", "offload_param"}
_POINTERS = ("deepspeed", "deepspeed_config", "deepspeed_config_file", "ds_config")

_NAME = r"[\w.\"'-]+"
_TOML = re.compile(rf"{_NAME}\s*=.*|\[\[?[a-zA-Z_][\w.-]*\]\]?")
_YAML = re.compile(rf"---|-\s.*|{_NAME}:\n{_NAME}:(\s.*)?")


def check_syntax(text: str) -> None:
    """Raises for YAML or TOML. Hjson would flatten what YAML nests by indentation."""
    lines = [line for line in (x.partition("#")[0].strip() for x in text.split("\n")) if line]
    # Within braces, the parser's own errors say more.
    lines = list(itertools.takewhile(lambda line: not line.startswith(("{", "/*")), lines))
    for name, pattern, pieces in [
        ("TOML", _TOML, lines[:1]),
        ("YAML", _YAML, [*lines, *map("\n".join, itertools.pairwise(lines))]),
    ]:
        if any(map(pattern.fullmatch, pieces)):
            raise ValueError(
                f"This looks like {name}, and DeepSpeed's configs are JSON. If it has DeepSpeed's "
                "keys, convert it, or load it yourself and pass the dict."
            )


def check_keys(config: dict[str, Any]) -> None:
    if "zero_optimization" in config:  # Some trainers add their own settings to DeepSpeed's.
        return
    unknown = [key for key in config if not (keys.is_comment(key) or _is_deepspeeds(key))]
    for path, key in _nested_keys(config, ()):
        if key == "zero_optimization" or (key in _SIGNS - set(config) and path[0] in unknown):
            raise ValueError(
                f"DeepSpeed's keys belong at the top, and {key} is within {'.'.join(path)!r}. Pass "
                "that part alone, or check the braces."
            )
    for key in (key for key in _POINTERS if isinstance(config.get(key), str)):
        raise ValueError(
            f"This is not a DeepSpeed config, but its {key!r} names one. Pass {config[key]!r}."
        )
    for path, key in [((), key) for key in unknown] + list(_nested_keys(config, ())):
        if key in _OF_ZERO and (not path or path[0] in unknown):
            raise ValueError(
                f"{'.'.join([*path, key])!r} would be ignored, and the run would be at stage 0. "
                f'Write it as {{"zero_optimization": {{"{key}": ...}}}}.'
            )
    known = sum(not keys.is_comment(key) for key in config) - len(unknown)
    if len(unknown) > known and (len(unknown) > 2 or not known):
        is_model = {"model_type", "architectures"} & set(config)
        what = "a model's config.json, not" if is_model else "not"
        raise ValueError(
            f"This is {what} a DeepSpeed config: {len(unknown)} of its {len(unknown) + known} keys "
            f"are unknown to DeepSpeed, such as {unknown[0]!r}. Pass a ds_config.json, which has "
            "keys such as zero_optimization and train_batch_size."
        )


def _is_deepspeeds(key: str) -> bool:
    """Whether `key` is a top-level key of DeepSpeed's, or a typo, which gets its own error."""
    return auto.closest(key, [*keys.READ, *keys.IGNORED, *keys.REFUSED], cutoff=0.9) is not None


def _nested_keys(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each key below the top level, after the path to it."""
    if isinstance(value, list):
        value = {str(i): child for i, child in enumerate(value)}
    for key, child in value.items() if isinstance(value, dict) else ():
        if not keys.is_comment(key):
            yield from [(path, key)] if path else []
            yield from _nested_keys(child, (*path, key))
