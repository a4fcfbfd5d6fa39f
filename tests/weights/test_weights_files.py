"""Bad files and arguments are refused with their cause, and a failed export loses nothing."""

import contextlib
import errno
import json
import os
import pickle
import re
import resource
import stat
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_same_bits, normal
from safetensors.numpy import load_file, save_file

from zero_jax import weights
from zero_jax.weights import Tensor, _slices

OLD = {f"layer{i}": normal(i, 8, 32) for i in range(3)}
NEW = {name: x + 1 for name, x in OLD.items()}
INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
ONE_TENSOR = OLD["layer0"].nbytes


@pytest.fixture
def sharded(tmp_path):
    """A folder as Transformers writes it."""
    weight_map = {name: f"model-0000{i + 1}-of-00003.safetensors" for i, name in enumerate(OLD)}
    for name, file in weight_map.items():
        save_file({name: OLD[name]}, tmp_path / file)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    (tmp_path / "config.json").write_text("{}")
    return tmp_path


@pytest.fixture
def reads_nothing(monkeypatch):
    monkeypatch.setattr(_slices, "_read_slice", lambda *_: pytest.fail("read before refusing"))


def contents(folder):
    return {str(x): x.is_file() and x.read_bytes() for x in folder.rglob("*")}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], r"truncated or damaged, at 1,\d{3} bytes"),
        (lambda data: data[:20], "truncated or damaged, at 20 bytes"),
        (lambda data: b"", "truncated or damaged, at 0 bytes"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer.*git lfs pull"),
        (lambda data: pickle.dumps(OLD), "a pickle or an archive, which is never opened"),
        (lambda data: b"<!doctype html><title>Sign in</title>", "not a safetensors file"),
    ],
)
def test_a_damaged_file_is_named(sharded, reads_nothing, damage, message):
    last = sharded / "model-00003-of-00003.safetensors"
    last.write_bytes(damage(last.read_bytes()))
    with pytest.raises(ValueError, match=f"{last.name} is .*{message}"):
        weights.load(sharded, OLD)


def test_an_incomplete_folder_says_what_it_lacks(sharded, reads_nothing):
    def refused(error, message, path=sharded):
        with pytest.raises(error, match=message):
            weights.load(path, OLD)

    first, second, third = sorted(sharded.glob("model-*"))
    refused(ValueError, "no tensor 'layer1' for 'layer1', and lacks 2 of the model's 3", first)
    refused(FileNotFoundError, "org/model does not exist.*snapshot_download", "org/model")
    refused(ValueError, "is a URL", "gs://bucket/model")
    refused(ValueError, "config.json is not a safetensors index", sharded / "config.json")
    third.write_bytes(first.read_bytes())
    refused(ValueError, f"puts 'layer2' in {third.name}, which has no such tensor")
    third.unlink()
    refused(FileNotFoundError, f"{third.name} is missing, though {INDEX} lists it")
    os.truncate(sharded / INDEX, 30)
    refused(ValueError, f"{INDEX} is not a safetensors index")
    (sharded / INDEX).unlink()
    refused(ValueError, "restore a sharded set's index")
    first.unlink()
    second.rename(sharded / "pytorch_model.bin")
    refused(FileNotFoundError, "holds no .safetensors file. Pickled weights are never opened")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"layer2": normal(0, 8, 64)},
            r"has shape \(8, 64\), but 'layer2' needs \(8, 32\)\. Check",
        ),
        ({"layer2": normal(0, 32, 8)}, r"has shape \(32, 8\).*Tensor\(name, axes\)"),
        ({"layer2": None, "layer.2": OLD["layer2"]}, r"no tensor 'layer2'.*\['layer\.2'\]"),
        ({"layer3": OLD["layer2"]}, r"no leaf for 1 of the tensors.*\['layer3'\].*`ignore`"),
        ({"layer2": np.ones((8, 32), np.int8)}, "is int8, but 'layer2' is float32.*unquantized"),
        ({"layer2": np.ones((8, 32), jnp.float8_e4m3fn)}, "'layer2' in .* is F8_E4M3"),
    ],
    ids=["wider", "transposed", "renamed", "deeper", "int8", "fp8"],
)
def test_another_models_weights_are_refused(tmp_path, reads_nothing, change, message):
    save_file({k: x for k, x in (OLD | change).items() if x is not None}, tmp_path / SINGLE)
    with pytest.raises(ValueError, match=message):
        weights.load(tmp_path, OLD)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": {"layer0": "a"}}, r"names must be a function of \(path, leaf\), got dict"),
        ({"names": lambda *_: None}, "returned None for them all"),
        ({"names": lambda *_: ["a"]}, r"returned \['a'\] for 'layer0'.*Return a string"),
        ({"names": lambda *_: Tensor(0)}, "name is a string"),
        ({"names": lambda *_: Tensor("a", (0, 0))}, r"each of \[0, 1\] once"),
        ({"names": lambda *_: Tensor(["a"] * 8, (1, 0))}, "except for that of the layers"),
        ({"names": lambda *_: Tensor(["a", "b"])}, "one name for each of the 8 layers"),
        ({"names": lambda *_: "a"}, "Both 'layer0' and 'layer1' would be written as 'a'"),
        ({"dtype": jnp.int8}, "dtype must be float32, bfloat16"),
        ({"max_file_size": "5GB"}, "positive number of bytes, got '5GB'"),
        ({"max_file_size": 1, "path": "w.safetensors"}, "max_file_size needs a folder"),
        ({"metadata": {"step": 7}}, r"strings to strings, got \('step', 7\)"),
        ({"params": jax.eval_shape(lambda: OLD)}, "'layer0' is abstract"),
        ({"params": (OLD, optax.adam(0.1).init(OLD))}, "'1/0/count' is optimizer state"),
        ({"opt_state": optax.adam(0.1).init(OLD)}, "holds no state of zero.optimizer"),
    ],
)
def test_bad_arguments_write_nothing(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((TypeError, ValueError), match=message):
        weights.save(**{"path": "out", "params": OLD, **options})
    assert not contents(tmp_path)


def test_a_square_kernel_whose_axes_were_forgotten(tmp_path):
    stored = {"q.weight": normal(0, 8, 8), "up.weight": normal(1, 32, 8)}
    save_file(stored, tmp_path / SINGLE)

    def load(up=(8, 32), **axes):
        like = {"q": {"kernel": np.zeros((8, 8), "f")}, "up": {"kernel": np.zeros(up, "f")}}
        names = lambda path, _: Tensor(f"{path[0]}.weight", axes.get(f"{path[0]}_axes"))  # noqa: E731
        return weights.load(tmp_path, like, names=names)["q"]

    with pytest.raises(ValueError, match=r"'q/kernel' is square.*axes=\(1, 0\) too"):
        load(up_axes=(1, 0))
    assert_same_bits(load(up_axes=(1, 0), q_axes=(1, 0)), stored["q.weight"].T)
    assert_same_bits(load(up_axes=(1, 0), q_axes=(0, 1)), stored["q.weight"])
    assert_same_bits(load(up=(32, 8)), stored["q.weight"])


def test_calls_under_jit_are_refused(sharded):
    for call in (weights.load, weights.save):
        with pytest.raises(TypeError, match="outside `jit`"):
            jax.jit(call, static_argnums=0)(sharded, OLD)


@pytest.mark.parametrize("path", ["w.safetensors", "new/folder", "../up [1]", ".", "~/at home"])
def test_relative_paths_work_and_nothing_is_overwritten_unasked(tmp_path, monkeypatch, path):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("HOME", str(tmp_path))
    weights.save(path, OLD)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=r"safetensors exists.*overwrite=True"):
        weights.save(path, NEW, max_file_size=None if "." in path else ONE_TENSOR)
    assert contents(tmp_path) == before
    assert_same_bits(weights.load(path, NEW), OLD)
    weights.save(path, NEW, overwrite=True)
    assert_same_bits(weights.load(path, OLD), NEW)


@pytest.mark.parametrize("name", ["model-{}-of-000003", "model.safetensors-0000{}-of-00003"])
def test_a_replaced_set_leaves_no_file_behind_however_it_was_numbered(tmp_path, name):
    files = {tensor: f"{name.format(i)}.safetensors" for i, tensor in enumerate(OLD, 1)}
    for tensor, file in files.items():
        save_file({tensor: OLD[tensor]}, tmp_path / file)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": files}))
    weights.save(tmp_path, NEW, overwrite=True)
    assert [file.name for file in tmp_path.iterdir()] == [SINGLE]


@contextlib.contextmanager
def files_limited_to(size):
    """The kernel fails a write part of the way through, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("room", [10, 3 * ONE_TENSOR])
def test_running_out_of_room_is_a_clear_error_that_loses_nothing(sharded, room):
    before = contents(sharded)
    message = f"Cannot write 3,072 bytes of weights to {re.escape(str(sharded))}.*Make room"
    with pytest.raises(OSError, match=message) as error, files_limited_to(room):
        weights.save(sharded, NEW, overwrite=True)
    assert error.value.errno == errno.EFBIG
    assert contents(sharded) == before


def test_an_export_to_a_file_system_that_cannot_flush_a_folder(tmp_path, monkeypatch):
    flushed = []

    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        flushed.append(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    weights.save(tmp_path, NEW)
    assert flushed == [(tmp_path / SINGLE).stat().st_ino]
    assert_same_bits(load_file(tmp_path / SINGLE), NEW)


def read_as_transformers_does(folder):
    if (folder / SINGLE).exists():
        return load_file(folder / SINGLE)
    weight_map = json.loads((folder / INDEX).read_text())["weight_map"]
    return {name: load_file(folder / file)[name] for name, file in weight_map.items()}


def test_at_every_moment_of_an_export_the_folder_holds_the_old_weights_or_the_new(sharded):
    """Reads the folder after each call into the operating system, as a kill would leave it."""
    (sharded / ".model.safetensors.partial-killed").mkdir()
    versions = [jax.tree.map(lambda x, i=i: x + i, OLD) for i in range(5)]
    seen = []

    def read(frame, event, function):
        module = getattr(function, "__module__", None)
        if event == "c_return" and module in ("posix", "io", "_io") and function is not os.fspath:
            seen.append(read_as_transformers_does(sharded))

    # From a set to a set with the same file names, to one file, to one file and to a set.
    for i, size in enumerate([ONE_TENSOR, None, None, ONE_TENSOR]):
        seen.clear()
        sys.setprofile(read)
        try:
            weights.save(sharded, versions[i + 1], max_file_size=size, overwrite=True)
        finally:
            sys.setprofile(None)
        is_new = [np.array_equal(x["layer0"], versions[i + 1]["layer0"]) for x in seen]
        assert is_new == sorted(is_new)
        assert is_new.count(False) >= 10
        assert is_new[-1]
        for tree, new in zip(seen, is_new, strict=True):
            assert_same_bits(tree, versions[i + new])
        assert len(list(sharded.iterdir())) == (5 if size else 2)  # With config.json.
