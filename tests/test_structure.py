"""Imports go one way and do nothing else, and the packaging declares what the code needs."""

import ast
import graphlib
import re
import subprocess
import sys
import tomllib

import manual
import pytest
from manual import ROOT

PROJECT = tomllib.loads(manual.text("pyproject.toml"))["project"]
EXTRAS = PROJECT["optional-dependencies"]
# Where the name to import is not the name to install.
DISTRIBUTIONS = {"orbax": "orbax-checkpoint"}


def modules_in(*folders):
    files = (file.relative_to(ROOT) for folder in folders for file in (ROOT / folder).rglob("*.py"))
    return {".".join(f.with_suffix("").parts).removesuffix(".__init__"): f for f in files}


MODULES = modules_in("zero_jax", "pallas_kernels")


def imports_of(file):
    """The modules that a file imports anywhere, but for those that only annotations use."""
    nodes = [ast.parse(manual.text(file))]
    while nodes:
        node = nodes.pop()
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            nodes += ast.iter_child_nodes(node)


GRAPH = {name: set(imports_of(file)) & set(MODULES) for name, file in MODULES.items()}


def entry_of(module):
    """How the table of layers names a module, or the package that holds it."""
    package, first, *rest = MODULES[module].with_suffix("").parts
    return package if package == "pallas_kernels" else first + "/" * bool(rest)


def test_imports_point_down_the_table_of_layers():
    table = manual.text("docs/architecture.md").partition("## Layers")[2].partition("\n## ")[0]
    cells = re.findall(r"^\|[^|]+\|([^|]+)\|", table, re.MULTILINE)
    row = {name: i for i, cell in enumerate(cells) for name in re.findall("`(.*?)`", cell)}
    assert set(row) == set(map(entry_of, MODULES)), "List each module in docs/architecture.md."
    edges = [(module, other) for module, others in GRAPH.items() for other in others]
    assert [(a, b) for a, b in edges if row[entry_of(b)] < row[entry_of(a)]] == []


def test_no_imports_form_a_cycle():
    assert set(graphlib.TopologicalSorter(GRAPH).static_order()) == set(MODULES)


def test_only_the_public_names_of_the_kernels_are_used():
    used = {x for name, others in GRAPH.items() if name.startswith("zero_jax") for x in others}
    assert {name for name in used if name.startswith("pallas_kernels")} == {"pallas_kernels"}


def test_importing_starts_no_backend_and_prints_nothing():
    command = [sys.executable, "-c", manual.text("tests/support/import_everything.py")]
    env = {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def names_in(requirements):
    return {re.match(r"[\w.-]+", x)[0].lower().replace("_", "-") for x in requirements}


@pytest.mark.parametrize(
    ("folders", "extras"),
    [
        (["zero_jax", "pallas_kernels"], ["plots"]),
        (["examples"], ["examples"]),
        (["examples"], ["notebooks"]),
        (["examples"], ["benchmarks"]),
        (["benchmarks"], ["benchmarks", "peers"]),
        (["examples", "tests"], ["test", "notebooks"]),
    ],
    ids="+".join,
)
def test_what_a_folder_imports_is_declared(folders, extras):
    declared = names_in([*PROJECT["dependencies"], *(x for extra in extras for x in EXTRAS[extra])])
    scripts = modules_in("benchmarks", "docs", "examples", "notebooks", "tests").values()
    own = {
        "zero_jax",
        "pallas_kernels",
        "check_hardware",
        "side_by_side",
        *(file.stem for file in scripts),
    }
    imported = {x.partition(".")[0] for f in modules_in(*folders).values() for x in imports_of(f)}
    needed = names_in(DISTRIBUTIONS.get(x, x) for x in imported - own - sys.stdlib_module_names)
    assert "jax" in needed
    assert needed - declared == set()


def test_no_requirement_asks_an_index_for_this_project():
    assert "zero-jax" not in names_in(sum(EXTRAS.values(), PROJECT["dependencies"]))


def test_the_manual_lists_every_extra():
    table = manual.text("docs/install.md").partition("## Extras")[2]
    cells = re.findall(r"^\|([^|]+)\|", table, re.MULTILINE)
    assert set(re.findall(r"`([\w-]+)`", " ".join(cells))) == set(EXTRAS)
