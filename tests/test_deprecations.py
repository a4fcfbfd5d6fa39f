"""No deprecation warning of JAX or Flax comes from our code.

pyproject.toml makes them errors in every test. But JAX warns of a deprecated name once in a
process, so another library's use would hide ours. The source is therefore read for those too.
"""

import ast
import functools
import importlib
import inspect
import re
import sys
import types
import warnings

import manual
import pytest
from source import PYPROJECT, modules_in


def test_warnings_are_errors_in_every_example():
    """A new example needs its name in pyproject.toml's `filterwarnings`."""
    filters = PYPROJECT["tool"]["pytest"]["ini_options"]["filterwarnings"]
    patterns = [x.removeprefix("error:::") for x in filters if x.startswith("error:::")]
    examples = [file.stem for file in modules_in("examples").values()]
    assert [name for name in examples if not any(re.match(x, name) for x in patterns)] == []


def dotted_names(source):
    """Everything that `source` imports from JAX or Flax or reads through them, as full paths."""
    nodes, bound = list(ast.walk(ast.parse(source))), {}
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            within = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            bound[alias.asname or alias.name] = within + alias.name
    chains = (ast.unparse(x).partition(".") for x in nodes if isinstance(x, ast.Attribute))
    names = {
        *bound.values(),
        *(f"{bound[root]}.{rest}" for root, _, rest in chains if root in bound),
    }
    return {name for name in names if name.partition(".")[0] in ("jax", "flax")}


def attribute(module, name):
    """Looks a name up past any cache. One that only another version has gives None."""
    if name in vars(module):
        return vars(module)[name]
    try:
        return inspect.unwrap(module.__getattr__)(name)
    except AttributeError:
        pass
    try:
        return importlib.import_module(f"{module.__name__}.{name}")
    except ImportError:
        return None


def deprecated(names):
    for name in sorted(names):
        root, *parts = name.split(".")
        found = importlib.import_module(root)
        with warnings.catch_warnings(record=True) as shown:
            warnings.simplefilter("always")
            while parts and inspect.ismodule(found):
                found = attribute(found, parts.pop(0))
        if shown:
            yield name


def test_the_source_names_nothing_deprecated():
    files = modules_in("zero_jax", "pallas_kernels", "examples", "benchmarks").values()
    names = {name for file in files for name in dotted_names(manual.text(file))}
    assert {"jax.numpy.float32", "jax.lax.all_gather", "flax.nnx.Param"} <= names
    assert list(deprecated(names)) == []


def test_a_name_is_found_after_its_one_warning_is_spent(monkeypatch):
    @functools.cache
    def warn_once(name):
        if name == "old":
            warnings.warn("jax.legacy.old is deprecated", DeprecationWarning, stacklevel=2)

    module = types.ModuleType("jax.legacy")
    module.__getattr__ = warn_once
    module.new = 1
    monkeypatch.setattr(sys.modules["jax"], "legacy", module, raising=False)
    with pytest.warns(DeprecationWarning, match="deprecated"):
        assert module.old is None
    names = dotted_names("from jax import legacy as x\nprint(x.old, x.new)")
    assert list(deprecated(names)) == ["jax.legacy.old"]
