"""What users may rely on. CONTRIBUTING.md says how `data/public_api.txt` may change."""

import inspect
import re

import manual
import pytest
import reference

import zero_jax
from zero_jax._optim import state

# Their fields name the leaves of a checkpoint.
STATES = [x for name, x in vars(state).items() if name.endswith("State") and inspect.isclass(x)]
PUBLIC = {name: x for p in reference.PACKAGES for name, x in reference.exports(p).items()}


def surface():
    for name, x in (PUBLIC | {x.__name__: x for x in (*reference.RESULTS, *STATES)}).items():
        if x not in STATES and reference.is_called_by_users(x):
            yield name + reference.signature(x)
        if reference.fields(x):
            yield f"{name}: {', '.join(reference.fields(x))}"
        for member, y in reference.members(x).items():
            yield f"{name}.{member}{reference.signature(y)}"
    for argument, _ in reference.arguments():
        yield f"zero-jax plan {argument}"


def test_names_and_signatures_are_as_pinned():
    pinned, found = set(manual.text("tests/data/public_api.txt").splitlines()), set(surface())
    assert sorted(pinned - found) == [], "These have gone or changed, which may break programs."
    assert sorted(found - pinned) == [], "These are new. Add them to tests/data/public_api.txt."


def test_the_version_has_three_numbers():
    assert re.match(r"\d+\.\d+\.\d+", zero_jax.__version__)


@pytest.mark.parametrize("package", reference.PACKAGES, ids=lambda package: package.__name__)
def test_a_package_shows_only_its_public_names(package):
    assert {name for name in dir(package) if not name.startswith("_")} == set(package.__all__)


def test_docstrings_list_the_real_arguments_and_fields():
    methods = {f"{n}.{m}": y for n, x in PUBLIC.items() for m, y in reference.members(x).items()}
    for name, x in (PUBLIC | methods).items():
        section = re.search(r"^(?:Args|Attributes):\n((?:  .*\n?)+)", inspect.getdoc(x) or "", re.M)
        if section:
            listed = re.findall(r"^  \**(\w+):", section[1], re.MULTILINE)
            real = reference.fields(x) or [
                p for p in inspect.signature(x).parameters if p != "self"
            ]
            assert listed == real, name
    assert all(map(inspect.getdoc, PUBLIC.values()))
