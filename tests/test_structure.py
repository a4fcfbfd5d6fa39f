"""Importing has no side effects, and the packaging declares what the code needs.

import-linter, in `make lint`, holds imports to the layers.
"""

import re
import subprocess
import sys

import manual
import pytest
from manual import ROOT
from source import EXTRAS, GROUPS, MODULES, PYPROJECT, imports_of, modules_in, requirements

DEPENDENCIES = PYPROJECT["project"]["dependencies"]
# Where the name to import is not the name to install.
DISTRIBUTIONS = {"haiku": "dm-haiku", "orbax": "orbax-checkpoint", "yaml": "pyyaml"}


def test_no_module_imports_from_the_init_of_a_package_that_holds_it():
    """import-linter finds cycles among siblings, but none between a package and its modules."""
    edges = [(name, other) for name, file in MODULES.items() for other in imports_of(file)]
    assert [(name, other) for name, other in edges if name.startswith(f"{other}.")] == []


def test_no_test_file_is_imported():
    files = modules_in("tests").values()
    tests = {file.stem for file in files if file.stem.startswith("test_")} | {"conftest"}
    found = [(file, x) for file in files for x in imports_of(file) if tests & set(x.split("."))]
    assert found == [], "Move what they share to tests/support."


def test_importing_starts_no_backend_and_prints_nothing():
    command = [sys.executable, "-c", manual.text("tests/support/import_everything.py")]
    env = {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def names_in(specifiers):
    return {re.match(r"[\w.-]+", x)[0].lower().replace("_", "-") for x in specifiers}


@pytest.mark.parametrize(
    ("folders", "installed"),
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
def test_what_a_folder_imports_is_declared(folders, installed):
    declared = names_in([*DEPENDENCIES, *(x for name in installed for x in requirements(name))])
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
    optional = [x for name in EXTRAS | GROUPS for x in requirements(name)]
    assert "zero-jax" not in names_in([*DEPENDENCIES, *optional])


@pytest.mark.parametrize(
    ("page", "heading", "names"),
    [("docs/install.md", "Extras", EXTRAS), ("CONTRIBUTING.md", "Dependency groups", GROUPS)],
    ids=["extras", "groups"],
)
def test_the_manual_lists_what_can_be_installed(page, heading, names):
    table = manual.text(page).partition(f"## {heading}")[2].partition("\n#")[0]
    cells = re.findall(r"^\|([^|]+)\|", table, re.MULTILINE)
    assert set(re.findall(r"`([\w-]+)`", " ".join(cells))) == set(names)


def test_make_tells_groups_from_extras():
    """pip only warns of an unknown extra, so a group that was taken for one would be left out."""
    (listed,) = re.findall(r"^GROUPS := (.*)", manual.text("Makefile"), re.MULTILINE)
    assert set(listed.split()) == set(GROUPS)
    assert set(GROUPS) & set(EXTRAS) == set()
