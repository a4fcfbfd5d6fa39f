"""Every example in the docs, the docstrings and the notebook runs."""

import doctest
import inspect
import json
import pathlib
import re

import jax
import numpy as np
import pytest

import pallas_kernels
import zero_jax

ROOT = pathlib.Path(__file__).parents[1]


def code_blocks(path):
    return re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL)


def preamble():
    namespace = {}
    exec(code_blocks(ROOT / "docs/guide.md")[0], namespace)
    return namespace


@pytest.mark.parametrize(
    "page", [p for p in sorted(ROOT.glob("docs/*.md")) if code_blocks(p)], ids=lambda p: p.name
)
def test_page(page):
    namespace = preamble()
    for block in code_blocks(page):
        exec(compile(block, str(page), "exec"), namespace)
        jax.block_until_ready(
            [x for x in jax.tree.leaves(list(namespace.values())) if isinstance(x, jax.Array)]
        )


def test_readme():
    namespace = {}
    exec(*code_blocks(ROOT / "README.md"), namespace)
    assert 0 < namespace["loss"] < np.inf


def test_docstrings():
    runner, finder = doctest.DocTestRunner(), doctest.DocTestFinder()
    names = preamble() | {"pallas_kernels": pallas_kernels}
    for package in (zero_jax, zero_jax.checkpoint, zero_jax.weights, pallas_kernels):
        for name in package.__all__:
            if not inspect.ismodule(public := getattr(package, name)):
                for test in finder.find(public, name, globs=names):
                    runner.run(test)
    assert runner.tries > 15
    assert runner.failures == 0


@pytest.mark.long
def test_notebook(capsys):
    cells = json.loads((ROOT / "notebooks/stages.ipynb").read_text())["cells"]
    exec("\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"), {})
    rows = [line.replace(",", "").split() for line in capsys.readouterr().out.splitlines()[1:]]
    _, losses, params, state = np.array(rows, float).T
    np.testing.assert_allclose(losses, losses[0], atol=1e-4)  # As printed.
    assert params[0] == params[2] == 8 * params[3]
    assert state[0] > 7.9 * state[1]
