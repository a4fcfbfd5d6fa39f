"""Each way to install that the manual gives works in a clean environment, outside the checkout."""

import importlib.metadata
import json
import os
import pathlib
import re
import shutil
import subprocess
import sys

import manual
import pytest
from manual import ROOT
from source import EXTRAS

ROUTES = {"checkout": "pip install .\n", "wheel": "pip wheel", "git": "git+file://"}
BLOCKS = manual.blocks("docs/install.md", "sh")
INSPECT = """
import importlib.metadata, json, pallas_kernels, zero_jax
found = importlib.metadata.distribution("zero_jax")
print(json.dumps({
    "locations": [zero_jax.__file__, pallas_kernels.__file__],
    "versions": [found.version, zero_jax.__version__],
    "files": list(map(str, found.files)),
    "origin": json.loads(found.read_text("direct_url.json")),
}))
"""


def run(*command, cwd, env=None):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def clone_with_uncommitted_work(folder):
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.stdout.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    env = {"PATH": os.environ["PATH"]}  # Without the user's own settings and hooks.
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--message=Copy the checkout"]):
        run(*git, *arguments, cwd=folder, env=env)


@pytest.fixture(scope="module", params=ROUTES)
def installed(request, tmp_path_factory):
    """Returns the route, the environment, and a function that runs a command in that."""
    folder = tmp_path_factory.mktemp(request.param)
    source, venv, elsewhere = folder / "source", folder / "venv", folder / "elsewhere"
    elsewhere.mkdir()
    clone_with_uncommitted_work(source)
    env = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "JAX_", "XLA_"))}
    env["PATH"] = f"{venv / 'bin'}{os.pathsep}{env['PATH']}"
    run(sys.executable, "-m", "venv", venv, cwd=folder, env=env)
    (block,) = (block for block in BLOCKS if ROUTES[request.param] in block)
    # For this option, pip reads a false value as "do not compile", which halves the time.
    run("sh", "-ec", block, cwd=source, env=env | {"PIP_NO_COMPILE": "0"})
    shutil.rmtree(source)

    def shell(*command, **variables):
        return run(*command, cwd=elsewhere, env=env | variables)

    yield request.param, venv, shell
    shutil.rmtree(folder)


def test_every_block_of_the_page_is_a_route():
    assert len(BLOCKS) == len(ROUTES)


def test_the_extras_for_running_and_for_compiling_bring_one_cuda_plugin():
    """With two, JAX does not start. This goes by JAX's own metadata, and downloads neither."""
    of_jax = "\n".join(importlib.metadata.requires("jax"))
    for name in ("cuda", "gpu-compiler", "compilers"):
        extras = re.search(r"jax\[(.*?)]", " ".join(EXTRAS[name]))[1].replace(",", "|")
        plugins = re.findall(rf'(jax-\w+-plugin).*extra == "(?:{extras})"', of_jax)
        assert plugins == ["jax-cuda13-plugin"], name


def test_the_packages_are_complete_and_from_this_checkout(installed):
    route, venv, shell = installed
    found = json.loads(shell("python", "-c", INSPECT).stdout)
    assert all(pathlib.Path(x).resolve().is_relative_to(venv.resolve()) for x in found["locations"])
    assert found["versions"][0] == found["versions"][1]
    kind = {"checkout": "dir_info", "wheel": "archive_info", "git": "vcs_info"}[route]
    assert kind in found["origin"]
    assert found["origin"]["url"].startswith("file://")
    expected = {
        path.relative_to(ROOT).as_posix()
        for package in ("zero_jax", "pallas_kernels")
        for path in (ROOT / package).rglob("*")
        if path.suffix in (".py", ".typed")
    }
    assert {name for name in found["files"] if name.endswith((".py", ".typed"))} == expected


def test_importing_starts_no_backend_and_prints_nothing(installed):
    done = installed[2]("python", "-c", manual.text("tests/support/import_everything.py"))
    assert (done.stdout, done.stderr) == ("", "")


def test_the_quick_start_learns_alike_on_one_device_and_on_eight(installed):
    def losses(program, devices):
        done = installed[2]("python", "-c", program, JAX_NUM_CPU_DEVICES=str(devices))
        assert done.stderr == ""
        found = list(map(float, done.stdout.split()))
        assert found[-1] < 0.9 * found[0]
        return found

    (program,) = manual.blocks("README.md", "python")
    assert losses(program, 8)[0] == pytest.approx(losses(program, 1)[0], rel=1e-3)
    # In bfloat16 each device rounds its own gradient, so later steps are compared in float32.
    exact, layers = re.subn(r"(Dense\(\d+), dtype=jnp.bfloat16", r"\1", program)
    assert layers == 2
    assert losses(exact, 8) == pytest.approx(losses(exact, 1), rel=1e-3)


def test_the_command(installed):
    (session,) = manual.blocks("docs/stages.md", "console")
    command, _, output = session.removeprefix("$ ").partition("\n")
    done = installed[2]("sh", "-c", command)
    assert (done.stdout, done.stderr) == (output, "")


@pytest.mark.parametrize("installed", ["wheel"], indirect=True)
def test_the_guide_needs_no_extra(installed):
    program = "\n".join([*manual.blocks("docs/guide.md", "python"), "print('done')"])
    done = installed[2]("python", "-c", program, JAX_NUM_CPU_DEVICES="8")
    assert done.stdout.endswith("done\n")
