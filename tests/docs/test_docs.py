"""Every code block of the manual runs, and what its sentences name exists."""

import doctest
import json
import re
import shlex

import dpo
import finetune
import jax
import jax.numpy as jnp
import manual
import numpy as np
import pytest
import reference
from helpers import mesh
from jaxprs import does
from manual import PAGES, ROOT
from source import EXTRAS, GROUPS
from tiny_llama import CHATS, PAIRS, WORDS, write_chat_model, write_lines, write_model

import pallas_kernels
from zero_jax import _cli

TUNING = "python examples/finetune.py ", "python examples/dpo.py "
COMMANDS = manual.commands(*PAGES)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def preamble():
    namespace = {"__name__": "docs"}  # By this name, a warning that a block draws is an error.
    exec(manual.blocks("docs/guide.md", "python")[0], namespace)
    return namespace


def is_finite(leaf):
    """False for an array with a NaN or an infinity. It waits, so a failed computation raises."""
    if not isinstance(leaf, jax.Array) or leaf.is_deleted():
        return True
    leaf.block_until_ready()
    return not jnp.issubdtype(leaf.dtype, jnp.floating) or np.isfinite(np.asarray(leaf)).all()


def starting(*words):
    return [command for command in COMMANDS if command.startswith(words)]


@pytest.mark.parametrize(
    "page", [page for page in PAGES[1:] if manual.blocks(page, "python")], ids=lambda p: p.name
)
@pytest.mark.long
def test_python_blocks(page):
    """Each block runs, passes its own assertions, and leaves only finite arrays behind."""
    namespace = preamble()
    for block in manual.blocks(page, "python"):
        exec(compile(block, str(page), "exec"), namespace)
        for name, value in namespace.items():
            assert all(map(is_finite, jax.tree.leaves(value))), f"`{name}` after:\n{block}"


def test_the_jaxprs_shown_are_the_real_ones(monkeypatch):
    def listed(jaxpr):
        for eqn in jaxpr.eqns:
            if eqn.primitive.name != "shard_map":
                yield eqn.primitive.name + "".join(
                    f"[{x}]" for x in eqn.params.get("transfers", ())
                )
            elif does(eqn, "dot_general"):
                yield "shard_map[dot_general]"

    monkeypatch.setattr("zero_jax._passes.REGIONS", ())
    names = preamble()
    exec(*manual.blocks("docs/architecture.md", "python"), names)
    before = jax.make_jaxpr(names["two_layers"])(names["weights"], np.ones((8, 64), np.float32))
    (call,) = names["program"].eqns[-1].params["optimized"].eqns
    blocks = manual.blocks("docs/architecture.md", "jaxpr")
    for block, jaxpr in zip(blocks, (before, call.params["jaxpr"]), strict=True):
        shown = re.findall(r" = (\w+(?:\[.*\])?)", block)
        assert [x for x in listed(jaxpr) if x in shown or "zero_gather" in x] == shown


def test_the_quick_start_learns(capsys):
    exec(*manual.blocks("README.md", "python"), {"__name__": "docs"})
    losses = list(map(float, capsys.readouterr().out.split()))
    assert 0 < losses[-1] < 0.9 * losses[0]


def test_docstrings():
    runner, finder = doctest.DocTestRunner(), doctest.DocTestFinder()
    names = preamble() | {"pallas_kernels": pallas_kernels}
    for package in reference.PACKAGES:
        for name, public in reference.exports(package).items():
            for test in finder.find(public, name, globs=names):
                runner.run(test)
    assert runner.tries > 15
    assert runner.failures == 0


@each_page
def test_every_block_is_of_a_kind_that_runs(page):
    found = manual.BLOCK.findall(manual.text(page))
    assert {language for language, _ in found} <= {"python", "sh", "console", "jaxpr"}
    assert 2 * len(found) == len(re.findall("```|~~~", manual.text(page)))
    assert not re.search(r"\n\n {4,}\S", manual.prose(page)), "an indented block would not run"


def test_every_shell_command_is_run_somewhere():
    """The next tests run two kinds, `tests/install` runs pip, and `.ci/run` runs make."""
    in_ci = re.findall(r"^ *(make \S+) PYTHON=\S+$", manual.text(".ci/run"), re.MULTILINE)
    run = [*starting("zero-jax ", *TUNING), *in_ci]
    assert set(COMMANDS) - {*run, *manual.commands("docs/install.md")} == set()
    assert {"make demo", "make test"} <= set(COMMANDS)


@pytest.mark.parametrize("command", starting("zero-jax "))
def test_planner_commands(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "model-folder")
    (tmp_path / "ds_config.json").write_text(json.dumps({"zero_optimization": {"stage": 3}}))
    _cli.main(shlex.split(command)[1:])
    assert "zero_jax.Zero(stage=" in capsys.readouterr().out


@pytest.mark.parametrize("session", [x for page in PAGES for x in manual.blocks(page, "console")])
def test_planner_output_is_as_shown(session, capsys):
    command, _, output = session.partition("\n")
    _cli.main(shlex.split(command.removeprefix("$ zero-jax ")))
    assert capsys.readouterr().out == output


@pytest.mark.long
def test_finetuning_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_chat_model(tmp_path / "tiny")
    write_lines(tmp_path / "chats.jsonl", CHATS)
    write_lines(tmp_path / "pairs.jsonl", PAIRS)
    (tmp_path / "book.txt").write_text((" ".join(WORDS) + "\n") * 200)
    commands = starting(*TUNING)
    for command in commands:
        with jax.set_mesh(mesh(data=2)):
            example = dpo if "dpo.py" in command else finetune
            example.main([*shlex.split(command)[2:], "--model=./tiny", "--context=40"])
        losses = list(map(float, re.findall(r"validation loss (\S+)", capsys.readouterr().out)))
        assert losses[-1] < losses[0]
    assert commands


@each_page
def test_links(page):
    for target in re.findall(r"\]\(([^)]+)\)", manual.prose(page)):
        if not target.startswith("https://"):
            name, _, anchor = target.partition("#")
            file = page.parent / name if name else page
            assert file.exists(), target
            if anchor:
                headings = re.findall(r"^#+ (.*)", manual.prose(file), re.MULTILINE)
                slugs = [re.sub(r"[^\w\- ]", "", x.lower()).replace(" ", "-") for x in headings]
                assert anchor in slugs, target


def test_the_readme_lists_every_page_and_notebook():
    table = manual.text("README.md").partition("## Pages")[2]
    for file in [*PAGES[1:], *ROOT.glob("notebooks/*.ipynb")]:
        assert f"({file.relative_to(ROOT).as_posix()})" in table


@each_page
def test_what_a_sentence_names_exists(page):
    text = " ".join(manual.prose(page).split())
    targets = re.findall(r"^([\w-]+):", manual.text("Makefile"), re.MULTILINE)
    assert set(re.findall(r"`(\w+)` \[?extra", text)) <= set(EXTRAS)
    assert set(re.findall(r"`(\w+)` \[?(?:dependency )?group", text)) <= set(GROUPS)
    for span in re.findall(r"`([^`]+)`", text):
        files = re.findall(r"\b(?:benchmarks|docs|examples|notebooks|tests|zero_jax)/[\w./]*", span)
        assert all((ROOT / file).exists() for file in files), span
        if span.startswith("make "):
            assert {x for x in shlex.split(span)[1:] if "=" not in x} <= set(targets), span
        if span.startswith("python ") and files:
            flags = re.findall(r" (--[\w-]+)", span)
            assert all(f'"{flag}"' in manual.text(files[0]) for flag in flags), span
        if span.startswith("zero-jax plan "):
            flags = {name.split()[0] for name, _ in reference.arguments()}
            assert set(re.findall(r" (--[\w-]+)", span)) <= flags, span


def test_the_reference_is_what_the_code_says():
    assert manual.text(reference.PAGE) == reference.page(), "Run `make reference`."
