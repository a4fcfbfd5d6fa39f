"""Writes `api.md` from the signatures and docstrings of everything that is public."""

import argparse
import dataclasses
import functools
import inspect
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import pallas_kernels
import zero_jax
from zero_jax import _cli
from zero_jax._optim import state
from zero_jax._passes.gather import fallbacks
from zero_jax._planning import leaves, memory, plans, traffic
from zero_jax._step.api import Step
from zero_jax.checkpoint import _saving

PAGE = pathlib.Path(__file__).with_name("api.md")
PACKAGES = (zero_jax, zero_jax.checkpoint, zero_jax.weights, pallas_kernels)
# Users get these from calls, and never import or build them.
RESULTS = (
    Step,
    plans.Candidate,
    leaves.LeafReport,
    fallbacks.Fallback,
    traffic.Collective,
    memory.Memory,
    _saving.PendingSave,
    state.ZeroState,
)
_HEADER = """\
# API reference

Everything on this page is public, and under the [promise](../CONTRIBUTING.md#compatibility) of
compatibility. A name that starts with an underscore is not. `make reference` writes the page from
the docstrings, so edit those. Many also have an example, which `help()` shows."""
_TABLES = {"Args": "Argument", "Attributes": "Attribute", "Raises": "Raises"}


def exports(package: Any) -> dict[str, Any]:
    """The functions and classes of a package, by their full names."""
    names = sorted(package.__all__, key=lambda name: (name != "Zero", name[0].isupper(), name))
    found = {f"{package.__name__}.{name}": getattr(package, name) for name in names}
    return {name: x for name, x in found.items() if not inspect.ismodule(x)}


def members(cls: Any) -> dict[str, Any]:
    """The methods and properties that users call. Class methods are the library's constructors."""
    own = [x for x in getattr(cls, "__mro__", ()) if x.__module__.startswith(("zero_", "pallas_"))]
    return {
        name: x
        for base in reversed(own)
        for name, x in vars(base).items()
        if isinstance(x, property | functools.cached_property)
        or (inspect.isfunction(x) and x.__module__ == base.__module__)
        if not name.startswith("_")
    }


def fields(cls: Any) -> list[str]:
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls) if not field.name.startswith("_")]
    return list(getattr(cls, "_fields", ()))


def signature(x: Any) -> str:
    """The parameters with their defaults, or nothing for a property."""
    if not callable(x):
        return ""
    parameters = [
        p.replace(annotation=p.empty)
        for p in inspect.signature(x).parameters.values()
        if p.name != "self"
    ]
    text = str(inspect.Signature(parameters)).replace("'", '"')
    return re.sub(r'<class "jax\.numpy\.(\w+)">', r"jnp.\1", text)


def is_called_by_users(x: Any) -> bool:
    return x not in RESULTS and not any(p.startswith("_") for p in inspect.signature(x).parameters)


def arguments() -> list[tuple[str, str]]:
    """The arguments of `zero-jax plan`, each with its help."""
    parser = argparse.ArgumentParser(add_help=False)
    _cli.add_plan_arguments(parser)
    found = []
    for action in parser._actions:
        value = "{" + ",".join(action.choices) + "}" if action.choices else action.metavar
        value = "" if action.nargs == 0 else value or action.dest.upper()
        found.append((" ".join([*action.option_strings, str(value)]).strip(), action.help or ""))
    return found


def page() -> str:
    parts = [_HEADER]
    groups = {f"`{package.__name__}`": exports(package) for package in PACKAGES}
    groups["Results"] = {cls.__name__: cls for cls in RESULTS}
    index = [
        (title, ", ".join(f"[`{name.rpartition('.')[2]}`](#{_anchor(name)})" for name in group))
        for title, group in groups.items()
    ]
    parts.append(
        _table(("Where", "Names"), [*index, ("Shell", "[`zero-jax plan`](#zero-jax-plan)")])
    )
    for title, group in groups.items():
        parts.append(f"## {title}")
        for name, x in group.items():
            parts += _entry(name, x)
    parts += ["## `zero-jax plan`", "Pass one of `--devices` and `--target`."]
    parts.append(_table(("Argument", "Meaning"), [(f"`{a}`", b) for a, b in arguments()]))
    return "\n\n".join(parts) + "\n"


def _entry(name: str, x: Any) -> Iterator[str]:
    short, doc = name.rpartition(".")[2], inspect.getdoc(x) or ""
    yield f"### `{name}`"
    if is_called_by_users(x):
        yield f"`{short}{signature(x)}`"
    elif fields(x):
        yield f"Fields: {', '.join(f'`{field}`' for field in fields(x))}."
    yield from _markdown(doc)
    brief = []
    for member, y in members(x).items():
        call, doc = f".{member}{signature(y)}", inspect.getdoc(getattr(x, member)) or ""
        if x is zero_jax.Zero:
            yield from [f"#### `zero.{member}`", f"`zero{call}`", *_markdown(doc)]
        else:
            brief.append((f"`{call}`", " ".join(doc.split())))
    if described := [row for row in brief if row[1]]:
        yield _table(("Member", "Meaning"), described)
    if others := [call for call, doc in brief if not doc]:
        yield f"It also has {' and '.join(others)}."


def _markdown(docstring: str) -> Iterator[str]:
    for section in re.split(r"\n\n(?=\S)", docstring):
        title, _, body = section.partition(":\n")
        if title in _TABLES:
            items = (" ".join(x.split()).partition(": ") for x in re.split(r"\n  (?=\S)", body))
            yield _table((_TABLES[title], "Meaning"), [(f"`{a}`", b) for a, _, b in items])
        elif title == "Returns":
            yield f"Returns: {' '.join(body.split())}"
        elif title != "Examples":
            yield section


def _table(header: tuple[str, str], rows: list[tuple[str, str]]) -> str:
    lines = [f"| {a} | {b} |" for a, b in (header, *rows)]
    return "\n".join([lines[0], "|---|---|", *lines[1:]])


def _anchor(name: str) -> str:
    return name.replace(".", "").lower()


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
