"""Reads the checkout's Python files and its packaging, without importing anything."""

import ast
import tomllib

import manual
from manual import ROOT

PYPROJECT = tomllib.loads(manual.text("pyproject.toml"))
EXTRAS = PYPROJECT["project"]["optional-dependencies"]
GROUPS = PYPROJECT["dependency-groups"]


def modules_in(*folders):
    """Maps the dotted name of each module in the folders to its file."""
    files = (file.relative_to(ROOT) for folder in folders for file in (ROOT / folder).rglob("*.py"))
    return {".".join(f.with_suffix("").parts).removesuffix(".__init__"): f for f in files}


MODULES = modules_in("zero_jax", "pallas_kernels")


def imports_of(file):
    """The modules that a file imports anywhere, under `TYPE_CHECKING` too."""
    for node in ast.walk(ast.parse(manual.text(file))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def requirements(name):
    """What an extra or a dependency group installs."""
    for entry in (EXTRAS | GROUPS)[name]:
        yield from [entry] if isinstance(entry, str) else requirements(entry["include-group"])
