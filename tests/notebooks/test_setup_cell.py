"""The cell that installs zero_jax, with the machine and pip replaced by recorded fakes."""

import glob
import importlib.metadata
import importlib.util
import subprocess
import sys
import tomllib
import types

import pytest
from cells import NOTEBOOKS, ROOT, replaced, sources

CELL = sources(NOTEBOOKS[0])["setup"]
URL = "https://example.com/you/zero_jax.git"
EXTRAS = ("examples", "plots")
PROJECT = f"zero_jax[{','.join(EXTRAS)}]"
PIP = [sys.executable, "-m", "pip", "install", "--quiet"]
GOOGLE, OTHER = "0x1ae0", "0x8086"
METADATA = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# With SOURCE unset, nothing else would hold the upgrade to the versions that work.
(SUPPORTED,) = (x[3:] for x in METADATA["dependencies"] if x.startswith("jax>"))
JAX_FOR_TPUS = f"jax[tpu]{SUPPORTED}"


def jax_of(version, *plugins):
    return dict.fromkeys(["jax", "jaxlib", *(f"jax-cuda{x}-plugin" for x in plugins)], version)


COLAB_GPU, COLAB_TPU = jax_of("0.11.1", 13), jax_of("0.11.2") | {"libtpu": "0.0.50"}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the cell, and returns what each call of pip asked for. `run.calls` outlives an error."""
    monkeypatch.chdir(tmp_path)
    real_glob = glob.glob

    def run(source="", installed=(), imported=(), vendor=OTHER, node="null", pip_error="", has=()):
        def version(name):
            if run.calls:
                return "new"
            if name not in has:
                raise importlib.metadata.PackageNotFoundError(name)
            return has[name]

        machine = tmp_path / "machine"
        for name, text in [("sys/bus/pci/devices/0/vendor", f"{vendor}\n"), (f"dev/{node}", "")]:
            (machine / name).parent.mkdir(parents=True, exist_ok=True)
            (machine / name).write_text(text)

        def pip(command, **_):
            assert command[: len(PIP)] == PIP
            run.calls.append(command[len(PIP) :])
            return subprocess.CompletedProcess(command, int(bool(pip_error)), "", pip_error)

        with monkeypatch.context() as patch:
            patch.setattr(subprocess, "run", pip)
            patch.setattr(glob, "glob", lambda pattern: real_glob(f"{machine}{pattern}"))
            patch.setattr(importlib.util, "find_spec", lambda name: name in installed or None)
            patch.setattr(importlib.metadata, "version", version)
            for name in ("jax", "flax", "optax", "numpy"):
                patch.delitem(sys.modules, name, raising=False)
            for name, loaded in dict(imported).items():
                patch.setitem(sys.modules, name, types.SimpleNamespace(__version__=loaded))
            exec(replaced(CELL, 'SOURCE = ""', f"SOURCE = {source!r}"), {})
            assert "jax" in imported or "jax" not in sys.modules
        return run.calls

    run.calls = []
    return run


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_every_notebook_starts_with_the_same_cell(path):
    assert next(iter(sources(path).values())) == CELL
    assert CELL.startswith('SOURCE = ""')


def test_the_extras_exist():
    assert set(EXTRAS) <= set(METADATA["optional-dependencies"])


@pytest.mark.parametrize("installed", [(), ("zero_jax",)], ids=["nothing", "the namesake"])
def test_unset_says_what_to_do(run, installed):
    with pytest.raises(RuntimeError, match=r"set it to the repository's git URL .* upload a wheel"):
        run(installed=installed, vendor=GOOGLE, node="vfio/0")
    assert not run.calls


def test_unset_uses_what_is_installed(run, capsys):
    assert not run(installed=("zero_jax", "pallas_kernels"), imported={"jax": "new"})
    assert not capsys.readouterr().out


def test_unset_upgrades_jax_for_a_tpu_only_if_it_has_to(run):
    installed = ("zero_jax", "pallas_kernels")
    tpu = {"installed": installed, "vendor": GOOGLE, "node": "vfio/0"}
    assert not run(**tpu, has=COLAB_TPU)
    assert run(**tpu, has=COLAB_TPU | jax_of("0.7.2")) == [[JAX_FOR_TPUS]]


@pytest.mark.parametrize("source", ["zero_jax", "zero-jax==0.1.0", "lost.whl", f"{URL}/a.whl"])
def test_a_bare_name_or_a_missing_wheel_is_refused(run, source):
    with pytest.raises(RuntimeError, match=f"Cannot install zero_jax from SOURCE = '{source}'"):
        run(source, installed=("zero_jax", "pallas_kernels"))
    assert not run.calls


@pytest.mark.parametrize("prefix", ["", "git+"])
@pytest.mark.parametrize("url", [URL, f"{URL}@v1", "file:///srv/zero_jax"])
def test_git_url(run, prefix, url):
    assert run(prefix + url) == [[f"{PROJECT} @ git+{url}"]]


def test_wheel(run, tmp_path):
    wheel = tmp_path / "my uploads/zero_jax-0.1.0-py3-none-any.whl"
    wheel.parent.mkdir()
    wheel.touch()
    assert run(f"my uploads/{wheel.name}") == [[f"{PROJECT} @ {wheel.resolve().as_uri()}"]]


@pytest.mark.parametrize(
    ("vendor", "node", "expected"),
    [
        (GOOGLE, "vfio/0", [JAX_FOR_TPUS]),
        (GOOGLE, "vfio/3", [JAX_FOR_TPUS]),
        (GOOGLE, "accel0", [JAX_FOR_TPUS]),
        (GOOGLE, "nvidia0", [f"jax[cuda13]{SUPPORTED}"]),
        (GOOGLE, "vfio/vfio", []),  # Any cloud machine with Google's network card.
        (OTHER, "vfio/0", []),
    ],
)
def test_jax_is_installed_for_the_accelerator(run, vendor, node, expected):
    assert run(URL, vendor=vendor, node=node) == [[f"{PROJECT} @ git+{URL}", *expected]]


@pytest.mark.parametrize(
    ("node", "has", "expected"),
    [
        ("nvidia0", COLAB_GPU, ["jax==0.11.1", "jaxlib==0.11.1"]),
        ("vfio/0", COLAB_TPU, ["jax==0.11.2", "jaxlib==0.11.2"]),
        ("null", jax_of("0.10.2"), ["jax==0.10.2", "jaxlib==0.10.2"]),
        ("nvidia0", jax_of("0.12.1", 12), ["jax==0.12.1", "jaxlib==0.12.1"]),
        ("nvidia0", jax_of("0.7.2", 12), [f"jax[cuda12]{SUPPORTED}"]),
        ("nvidia0", jax_of("0.12.2", 13), [f"jax[cuda13]{SUPPORTED}"]),
        ("nvidia0", jax_of("0.11.1", 12) | jax_of("0.12.1"), ["jax[cuda12]==0.12.1"]),
        ("nvidia0", jax_of("0.11.1"), ["jax[cuda13]==0.11.1"]),
        ("vfio/0", jax_of("0.11.2"), ["jax[tpu]==0.11.2"]),
    ],
)
def test_a_working_jax_is_kept_and_another_keeps_its_kind_of_plugin(run, node, has, expected):
    assert run(URL, vendor=GOOGLE, node=node, has=has) == [[f"{PROJECT} @ git+{URL}", *expected]]


def test_two_plugins_are_refused_with_the_way_to_remove_the_stale_one(run):
    with pytest.raises(RuntimeError, match="uninstall -y jax-cuda13-plugin jax-cuda13-pjrt"):
        run(URL, node="nvidia0", has=COLAB_GPU | jax_of("0.12.1", 12))
    assert not run.calls


@pytest.mark.parametrize("name", ["jax", "flax", "numpy"])
def test_an_old_version_in_memory_stops_the_notebook(run, name):
    with pytest.raises(
        RuntimeError, match=rf"{name} was imported before it was upgraded\. Restart"
    ):
        run(URL, imported={name: "old"}, vendor=GOOGLE, node="vfio/0")
    assert len(run.calls) == 1


@pytest.mark.parametrize(("name", "advised"), [("jax", True), ("numpy", False)])
def test_a_restart_is_advised_if_jax_was_imported(run, capsys, name, advised):
    run(URL, imported={name: "new"})
    assert ("Restart the session" in capsys.readouterr().out) == advised


def test_a_failure_of_pip_is_shown(run):
    with pytest.raises(RuntimeError, match=r"pip failed.*\nrepository not found"):
        run(URL, pip_error="repository not found")
