"""The kinds of value in a config. Each converts one, or raises a `ValueError` naming the kind."""

import contextlib
import math
import os
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

Kind = Callable[[Any], Any]


def flag(value: Any) -> bool:
    spellings = {"true": True, "false": False, "1": True, "0": False}
    if (spelling := str(value).strip().lower()) not in spellings:
        raise ValueError("true or false")
    return spellings[spelling]


def number(value: Any) -> float:
    if not 0 <= (result := _real(value)) < math.inf:
        raise ValueError("a number of at least 0")
    return result


def fraction(value: Any) -> float:
    if not 0 <= (result := _real(value)) < 1:
        raise ValueError("a number of at least 0 and below 1")
    return result


def betas(value: Any) -> tuple[float, float]:
    if isinstance(value, list | tuple | np.ndarray) and len(value) == 2:
        with contextlib.suppress(ValueError):
            return fraction(value[0]), fraction(value[1])
    raise ValueError("two numbers of at least 0 and below 1, such as [0.9, 0.999]")


def integer(least: int, most: float = math.inf) -> Kind:
    def convert(value: Any) -> int:
        if not ((result := _real(value)).is_integer() and least <= result <= most):
            span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
            raise ValueError(f"a whole number {span}")
        return int(result)

    return convert


def choice(names: Collection[str]) -> Kind:
    """The kind that accepts one of `names` in any letter case."""

    def convert(value: Any) -> str:
        for name in names:
            if str(value).strip().lower() == name.lower():
                return name
        raise ValueError(f"one of {', '.join(names)}")

    return convert


def folder(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "://" in str(value):
        raise ValueError("the path of a folder on a local disk")
    return os.path.normpath(value)


def dtype(value: Any) -> str:
    names = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
    names |= {name: name for name in names.values()} | {"float": "float32", "half": "float16"}
    return names[choice(names)(str(value).removeprefix("torch."))]


def _real(value: Any) -> float:
    """NaN, which fails every range check, for what is not a number or the text of one."""
    try:
        return math.nan if isinstance(value, bool | np.bool_) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
