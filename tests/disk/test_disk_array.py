"""Arrays in files: their values, their folder, and how they fail."""

import copy
import gc
import os
import pathlib
import resource
import shutil
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import processes
import pytest
from helpers import assert_same_bits, mesh, normal
from manual import ROOT

import zero_jax
from zero_jax._core import disk_shard
from zero_jax._core.disk_array import DiskArray


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(disk_shard, "PIECE_SIZE", 64)
    monkeypatch.setattr(disk_shard, "_MIN_LAYER_SIZE", 16)


def stored(x, folder, *spec, **sizes):
    sharding = jax.NamedSharding(mesh(**sizes or {"data": 1}), jax.P(*spec))
    return DiskArray.zeros(x.shape, x.dtype, sharding, folder).fill(lambda box: x[(*box, ...)])


def chunk_files(folder):
    return sorted(pathlib.Path(folder).rglob("c.*"))


@pytest.mark.parametrize(
    "dtype", ["bool", "int4", "uint8", "float8_e4m3fn", "bfloat16", "float32", "complex64"]
)
def test_every_bit_comes_back(tmp_path, dtype):
    dtype = jnp.dtype(dtype)
    top = 2 if dtype == jnp.bool_ else 16 if dtype == jnp.int4 else 256
    x = np.random.default_rng(0).integers(top, size=(6, 40 * dtype.itemsize), dtype=np.uint8)
    array = stored(x.view(dtype), tmp_path, None, "data", data=2)
    assert_same_bits([array, array.to_device()], [x.view(dtype)] * 2)


@pytest.mark.parametrize("shape", [(), (0, 3), (200,), (67, 5), (3, 130), (3, 11, 13), (9, 2, 3)])
def test_pieces_cover_a_shard_in_order_and_layers_are_written_alone(tmp_path, shape):
    x = normal(0, *shape)
    array = stored(x, tmp_path)
    (shard,) = array.shards
    pieces = [shard.read(piece).result().ravel() for piece in array.pieces]
    assert all(piece.size <= 64 for piece in pieces)
    np.testing.assert_array_equal(np.concatenate([*pieces, []]), x.ravel())
    for i in range(0, len(x), 2) if shape else ():
        x[i] = new = normal(i, *shape[1:])
        shard.write(new, i)  # Not awaited: a later read must still see it.
    np.testing.assert_array_equal(array, x)


def test_replicas_are_stored_once_and_unwritten_parts_are_zeros(tmp_path):
    x = normal(0, 4, 8, 8)
    array = stored(x, tmp_path, None, "data", data=2, replica=4)
    assert sum(file.stat().st_size for file in chunk_files(tmp_path)) == x.nbytes
    fresh = DiskArray.zeros(x.shape, x.dtype, array.sharding, tmp_path)
    fresh.shards[1].write(x[2, 4:], 2)
    expected = np.zeros_like(x)
    expected[2, 4:] = x[2, 4:]
    for shard in fresh.to_device().addressable_shards:
        np.testing.assert_array_equal(shard.data, expected[shard.index])


@pytest.mark.parametrize("name", ["a [1] {b}*", "back\\slash", "x.__lock", "caf\udce9", "link"])
def test_any_path_works(tmp_path, name):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    zero, x = zero_jax.Zero(3, offload="disk", offload_dir=tmp_path / name), normal(0, 8, 4)
    array = zero.shard(x)
    alias = array.shards[0].folder.alias
    np.testing.assert_array_equal(array, x)
    assert len(chunk_files(tmp_path / name)) == 8
    del array
    gc.collect()
    assert os.listdir(tmp_path / name) == [] and not os.path.lexists(alias)


def test_files_go_with_their_array(tmp_path):
    a, b = stored(normal(0, 8), tmp_path), stored(normal(1, 8), tmp_path)
    heir = a.donate()
    del a
    assert len(chunk_files(tmp_path)) == 2
    heir.delete()
    assert len(chunk_files(tmp_path)) == 1
    np.testing.assert_array_equal(b, normal(1, 8))
    with pytest.raises(RuntimeError, match="has been deleted"):
        np.asarray(heir)
    del b
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    "use",
    [
        jax.jit(lambda x: x),
        jax.device_put,
        jnp.sum,
        jnp.asarray,
        optax.adam(1.0).init,
        optax.tree.norm,
        lambda x: optax.apply_updates(x, jnp.ones(8)),
        lambda x: jnp.ones(8) @ x,
        lambda x: 0.5 * x,
        lambda x: jax.grad(jnp.sum)(x),
    ],
)
def test_computing_on_one_says_to_use_the_step(tmp_path, use):
    with pytest.raises(ValueError, match=r"zero\.step"):
        use(stored(normal(0, 8), tmp_path))


def test_a_copy_that_would_share_its_files_is_refused(tmp_path):
    with pytest.raises(TypeError, match=r"Copy it with `zero\.shard`"):
        copy.copy(stored(normal(0, 8), tmp_path))


@pytest.mark.parametrize("damage", [os.unlink, lambda file: os.truncate(file, 8)])
def test_a_damaged_file_is_never_read_as_zeros(tmp_path, damage):
    array = stored(normal(0, 8, 4), tmp_path)
    damage(*chunk_files(tmp_path))
    with pytest.raises(OSError, match=f"Cannot read an array in offload_dir '{tmp_path}'"):
        np.asarray(array)
    with pytest.raises(OSError, match="Cannot write an array"):
        array.shards[0].write(normal(0, 4), 1).result()  # Its neighbours are in the same file.


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"offload_dir '.*file/sub': Not a directory. It must be"):
        stored(normal(0, 8), tmp_path / "file" / "sub")


def test_room_is_checked_for_all_arrays_before_any_is_written(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    zero = zero_jax.Zero(3, offload="disk", offload_dir=tmp_path)
    with pytest.raises(OSError, match="has 1,000 bytes free, and the arrays need 1,280 more"):
        zero.shard([normal(0, 160), normal(1, 160)])
    assert chunk_files(tmp_path) == []


def overfill(folder):
    array = stored(normal(0, 1000), folder)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
    array.shards[0].write(normal(1, 1000))  # Nobody asks how it ended.
    with pytest.raises(OSError, match=r"Cannot write an array in offload_dir .*File too large"):
        array.block_until_ready()
    with pytest.raises(OSError, match="lost to a failed write"):
        np.asarray(array)


def test_an_array_is_unusable_after_a_failed_write(tmp_path):
    processes.run(overfill, tmp_path, devices=(1,))


KEPT = []


def hold(folder):
    KEPT.append(stored(normal(0, 8), folder))
    return KEPT[0].shards[0].folder.path


def test_only_what_a_dead_run_left_is_removed(tmp_path):
    others = [tmp_path / "notes", tmp_path / f"zero_jax-offload-{0:016}" / "owner"]
    others[1].parent.mkdir()
    for file in others:
        file.write_text("zero_jax offload on another-host\n")
    with processes.started(hold, tmp_path, devices=(1,)) as ((_, pipe),):
        _, theirs = pipe.recv()
        stored(normal(1, 8), tmp_path)
        assert len(chunk_files(theirs)) == 1
    assert len(chunk_files(theirs)) == 1, "The run was killed, so it could not clean up."
    stored(normal(1, 8), tmp_path)
    assert not theirs.exists() and all(file.exists() for file in others)


FORK_AND_EXIT = """
import atexit, multiprocessing, sys
import numpy as np, pytest, zero_jax

atexit.register(lambda: print(np.asarray(kept[0]).sum()))
kept = [zero_jax.Zero(3, offload="disk", offload_dir=sys.argv[1]).shard(np.ones(8, np.int32))]

def child():
    pytest.raises(RuntimeError, np.asarray, kept[0]).match("spawn")
    kept.clear()

(process := multiprocessing.get_context("fork").Process(target=child)).start()
process.join()
sys.exit(process.exitcode)
"""


@pytest.mark.long
def test_files_outlive_a_fork_and_last_until_the_exit(tmp_path):
    command = [sys.executable, "-c", FORK_AND_EXIT, tmp_path]
    options = {"cwd": ROOT, "env": {"JAX_PLATFORMS": "cpu"}, "text": True, "timeout": 200}
    assert subprocess.check_output(command, **options) == "8\n"
    assert os.listdir(tmp_path) == []


def test_a_copy_keeps_its_values_if_only_some_files_can_be_linked(tmp_path, monkeypatch):
    sharding, x = jax.NamedSharding(mesh(data=1), jax.P()), normal(0, 4, 64)
    array, links = DiskArray.zeros(x.shape, x.dtype, sharding, tmp_path), iter([os.link] * 2)
    (shard,) = array.shards
    shard.write(x).result()

    def refuse(*_):
        raise OSError("Too many links")

    monkeypatch.setattr(os, "link", lambda *paths: next(links, refuse)(*paths))
    frozen = shard.frozen()
    shard.write(-x).result()
    assert_same_bits([frozen.read().result(), shard.read().result()], [x, -x])
