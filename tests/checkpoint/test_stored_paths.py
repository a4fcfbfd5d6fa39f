"""Checkpoints and weights take any path, and mean by it what the file system does."""

import concurrent.futures
import functools
import os
import pathlib
import threading
from unittest import mock

import numpy as np
import orbax.checkpoint as ocp
import pytest

from zero_jax import checkpoint, weights
from zero_jax.checkpoint import _files, _store
from zero_jax.weights import _slices

NAMES = [
    "layers=[64,64]",
    "a*b?c{0}",
    "50%20 #1: é字\n",
    "back\\slash",
    "x.__lock",
    "logs:",
    "backup~",
    "run.orbax-checkpoint-tmp",
    "run.json",
    "n" * 243,
    os.fsdecode(b"caf\xe9"),
]


def tree(value):
    return {"a": np.full(300, value, np.float32), "b": np.full(2, value, np.float32)}


class Kind:
    def __init__(self, save, load, suffix=""):
        self._save, self._load, self.suffix = save, load, suffix

    def save(self, path, value, **options):
        self._save(os.fspath(path) + self.suffix, tree(value), **options)

    def load(self, path):
        (value,) = set(
            np.concatenate([*self._load(os.fspath(path) + self.suffix, tree(0)).values()])
        )
        return value


KINDS = {
    "checkpoint": Kind(checkpoint.save, checkpoint.restore),
    "file": Kind(weights.save, weights.load, ".safetensors"),
    "set": Kind(functools.partial(weights.save, max_file_size=8), weights.load),
}


@pytest.fixture(params=KINDS)
def kind(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return KINDS[request.param]


@pytest.mark.parametrize("name", NAMES, ids=lambda name: ascii(name[:12]))
def test_any_name(kind, name):
    try:
        os.mkdir(name)
    except OSError:
        pytest.skip("this file system does not take the name")
    path = f"{name}/{name}"
    kind.save(path, 1)
    assert kind.load(path) == 1
    kind.save(path, 2, overwrite=True)
    assert (os.listdir(), os.listdir(name)) == ([name], [name + kind.suffix])
    os.rename(path + kind.suffix, "plain" + kind.suffix)
    assert kind.load("plain") == 2


def test_a_neighbour_with_a_temporary_name_is_left_alone(kind):
    kind.save("run.orbax-checkpoint-tmp", 1)
    kind.save("run", 2)
    assert (kind.load("run.orbax-checkpoint-tmp"), kind.load("run")) == (1, 2)


def test_the_parent_of_a_link_is_that_of_its_target(kind):
    os.makedirs("far/deep")
    os.symlink("far/deep", "link")
    kind.save("run", 1)
    kind.save("far/run", 2)
    assert kind.load("link/../run") == 2
    kind.save("link/../run", 3, overwrite=True)
    with pytest.raises(FileNotFoundError, match="mistyped"):
        kind.save("mistyped/../run", 4, overwrite=True)
    assert (kind.load("run"), kind.load("far/run")) == (1, 3)


def test_a_link_is_written_through_even_if_it_dangles(kind):
    os.symlink("store/blob", "latest" + kind.suffix)
    kind.save("latest", 1)
    with pytest.raises(FileExistsError):
        kind.save("latest", 2)
    kind.save("latest", 3, overwrite=True)
    assert os.readlink("latest" + kind.suffix) == "store/blob"
    assert (kind.load("latest"), os.listdir("store")) == (3, ["blob"])


def test_a_tilde_is_the_home_directory_only_if_nothing_has_that_name(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for value, path in enumerate(["~/run", "./~/run", "~/other", "~root", "~no such user"]):
        kind.save(path, value)
        assert kind.load(path) == value
    places = ["home/run", "~/run", "~/other", "~root", "~no such user"]
    assert [kind.load(tmp_path / place) for place in places] == [0, 1, 2, 3, 4]


def test_only_a_path_that_starts_with_a_scheme_is_a_url(kind):
    kind.save("runs/http://name", 1)
    assert kind.load("runs/http:/name") == 1
    with pytest.raises(ValueError, match="is a URL"):
        kind.save("file:///run", 1)
    assert os.listdir() == ["runs"]


@pytest.mark.parametrize("kind", ["checkpoint", "set"], indirect=True)
def test_a_final_slash_or_a_directory_makes_a_folder_of_any_name(kind):
    kind.save("a.safetensors/", 1)
    kind.save("a.safetensors", 2, overwrite=True)
    assert (os.path.isdir("a.safetensors"), kind.load("a.safetensors/.")) == (True, 2)
    with pytest.raises(ValueError, match="path is empty"):
        kind.save("", 1)
    pathlib.Path("notes").write_text("mine")
    with pytest.raises(FileExistsError, match="notes is a file"):
        kind.save("notes", 1, overwrite=True)


@pytest.mark.parametrize("root", ["/gs", "/s3", "/hf"])
def test_a_mount_point_is_not_taken_for_a_bucket(root):
    """Only the store's description is made, and nothing is opened."""
    with _store.opened(_files.locate(f"{root}/runs/1")) as store:
        base = store.database(None)["base"]
        assert (base["driver"], os.path.realpath(base["path"])) == ("file", f"{root}/runs/1")


def test_a_bucket_is_written_in_place_and_never_overwritten(tmp_path, monkeypatch):
    """A local directory stands in for one, behind the class of path that a bucket has."""
    monkeypatch.setattr(_files, "locate", ocp.utils.epath.Path)
    kind, path = KINDS["checkpoint"], tmp_path / "layers=[64]"
    kind.save(path, 1)
    with pytest.raises(FileExistsError, match="cannot be replaced safely in a bucket"):
        kind.save(path, 2, overwrite=True)
    assert (kind.load(path), len(os.listdir(path)), os.listdir(tmp_path)) == (1, 2, [path.name])


def test_a_save_in_the_background_stays_where_its_path_led(tmp_path, monkeypatch):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path)
    os.symlink("first", "latest")
    moved, mkdir = threading.Event(), os.mkdir
    monkeypatch.setattr(os, "mkdir", lambda *a, **k: moved.wait(60) and mkdir(*a, **k))
    pending = checkpoint.save_async("latest/run", tree(1))
    os.unlink("latest")
    os.symlink("second", "latest")
    os.chdir("second")
    moved.set()
    pending.result()
    assert (KINDS["checkpoint"].load("../first/run"), os.listdir()) == (1, [])


@pytest.mark.parametrize("name", ["layers=[64,64] *?#%20é", "back\\slash", "link/../runs"])
def test_orbaxs_manager(tmp_path, name):
    (tmp_path / "far/deep").mkdir(parents=True)
    (tmp_path / "link").symlink_to("far/deep")
    options = ocp.CheckpointManagerOptions(max_to_keep=1)
    with ocp.CheckpointManager(tmp_path / name, options=options) as manager:
        for step in (1, 2):
            manager.save(step, args=checkpoint.Save(tree(step)))
        manager.wait_until_finished()
        assert manager.restore(2, args=checkpoint.Restore(tree(0)))["a"][0] == 2
    assert os.listdir(tmp_path / name) == ["2"]
    assert KINDS["checkpoint"].load(tmp_path / name / "2/default") == 2


def test_an_owner_without_a_name(kind):
    nameless = mock.Mock(side_effect=KeyError("uid not found"))
    with mock.patch("pwd.getpwuid", nameless), mock.patch("grp.getgrgid", nameless):
        kind.save("run", 1)
        kind.save("run", 2, overwrite=True)
        assert kind.load("run") == 2


def test_threads_take_turns(kind):
    def work(value):
        for _ in range(3):
            kind.save(f"own{value}", value, overwrite=True)
            kind.save("common", value, overwrite=True)
            assert kind.load("common") in range(4)
            assert kind.load(f"own{value}") == value

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4), timeout=120))


def test_a_failed_save_is_no_other_threads_error(tmp_path):
    (tmp_path / "file").touch()

    def work(name):
        for _ in range(8):
            if name == "file":
                with pytest.raises(OSError, match="was not saved"):
                    checkpoint.save(tmp_path / name / "run", tree(1))
            else:
                checkpoint.save(tmp_path / name, tree(1), overwrite=True)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(work, ["file", "run"], timeout=120))


def test_weights_that_another_program_replaces_during_a_load(tmp_path, monkeypatch):
    weights.save(tmp_path / "new.safetensors", tree(2))
    weights.save(tmp_path / "w.safetensors", tree(1))
    os.utime(tmp_path / "w.safetensors", (0, 0))
    read = _slices._read_slice

    def replacing(header, name, *args):
        if name == "b":
            os.replace(tmp_path / "new.safetensors", header.file)
        return read(header, name, *args)

    monkeypatch.setattr(_slices, "_read_slice", replacing)
    with pytest.raises(ValueError, match="replaced while they were being read"):
        weights.load(tmp_path / "w.safetensors", tree(0))


def test_old_weights_stay_unless_the_new_ones_open(tmp_path):
    weights.save(tmp_path, tree(1))
    with pytest.raises(ValueError, match="do not open as written"):
        weights.save(tmp_path, tree(2), metadata={"from": NAMES[-1]}, overwrite=True)
    assert (KINDS["set"].load(tmp_path), len(os.listdir(tmp_path))) == (1, 1)
