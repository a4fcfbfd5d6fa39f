"""Checkpoints and safetensors from and into `offload="disk"`."""

import gc
import os
import resource
import shutil
import signal
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import processes
import pytest
import safetensors.numpy
from helpers import assert_close, assert_same_bits, mesh, normal
from training import adamw, batch, loss_fn, weights

import zero_jax
from zero_jax import checkpoint
from zero_jax._core import disk_shard
from zero_jax._core.disk_array import DiskArray
from zero_jax._core.disk_shard import DiskShard
from zero_jax.checkpoint import _blocks, _writing
from zero_jax.weights import Tensor


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(disk_shard, "PIECE_SIZE", 128)
    monkeypatch.setattr(_blocks, "_SPAN", 128)
    monkeypatch.setattr(_blocks, "_CHUNK_BYTES", 128)


@pytest.fixture
def largest_transfer(monkeypatch):
    """A function that tells the most elements that one call has read or written."""
    sizes, locate = [], DiskShard._locate

    def spy(shard, region):
        box, shape = locate(shard, region)
        sizes.append(np.prod(shape))
        return box, shape

    monkeypatch.setattr(DiskShard, "_locate", spy)
    return lambda: max(sizes)


def on_disk(folder, stage=3, devices=8):
    options = {"offload": "disk", "offload_dir": folder / "offload", "pad": stage == 3}
    return zero_jax.Zero(stage, mesh(data=devices), **options)


def is_on_disk(tree):
    return all(isinstance(x, DiskArray) for x in jax.tree.leaves(tree) if x.ndim)


def overwrite(tree):
    for x in jax.tree.leaves(tree):
        for shard in x.shards if isinstance(x, DiskArray) else ():
            shard.write(np.ones(shard.shape, shard.dtype)).result()


def abstract(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def tree():
    codes = (np.arange(128) % 16).astype(jnp.uint4).reshape(16, 8)
    others = {"stack": normal(5, 3, 24, 40), "codes": codes, "empty": np.zeros((0, 3), np.float32)}
    return weights() | others


@pytest.mark.parametrize(("source", "target"), [(1, 3), (8, 1)])
def test_checkpoints_go_between_any_settings_in_pieces(tmp_path, largest_transfer, source, target):
    disks = on_disk(tmp_path, devices=source), on_disk(tmp_path, devices=target)
    memory = zero_jax.Zero(3, mesh(data=2), pad=True)
    state = disks[0].shard(tree())
    for i, zero in enumerate((disks[1], memory, disks[0])):
        checkpoint.save(tmp_path / str(i), state)
        state = checkpoint.restore(tmp_path / str(i), zero.shard(abstract(tree())))
        assert is_on_disk(state) == (zero is not memory)
        assert_same_bits(zero.unshard(state), tree())
    assert largest_transfer() <= 128


def test_chunks_that_span_all_layers_are_read_once(tmp_path, monkeypatch):
    zero, stack = on_disk(tmp_path, devices=2), normal(0, 12, 23, 16)
    with monkeypatch.context() as patch:
        patch.setattr(_blocks, "chunk_shape", lambda *_: (12, 2, 4))
        checkpoint.save(tmp_path / "saved", stack)
    read, blocks = [], _blocks.blocks
    monkeypatch.setattr(
        _blocks, "blocks", lambda *args: read.extend(blocks(*args)) or blocks(*args)
    )
    restored = checkpoint.restore(tmp_path / "saved", zero.shard(abstract(stack)))
    assert len(read) == 12 * 4
    assert_same_bits(restored, stack)
    assert len(list((tmp_path / "offload").glob("*/*/"))) == 2


def with_manager(path, state):
    manager = ocp.CheckpointManager(path)
    manager.save(0, args=checkpoint.Save(state))
    return manager.wait_until_finished, lambda x: manager.restore(0, args=checkpoint.Restore(x))


def with_save_async(path, state):
    return checkpoint.save_async(path, state).result, lambda x: checkpoint.restore(path, x)


def refuse_link(*_):
    raise PermissionError


@pytest.mark.parametrize(
    ("start", "link"),
    [(with_save_async, os.link), (with_save_async, refuse_link), (with_manager, os.link)],
)
def test_a_save_in_the_background_keeps_the_values_it_began_with(
    tmp_path, monkeypatch, start, link
):
    zero, overwritten, write = on_disk(tmp_path, devices=2), threading.Event(), _writing.write
    monkeypatch.setattr(_writing, "write", lambda *args: overwritten.wait(60) and write(*args))
    monkeypatch.setattr(os, "link", link)
    state = zero.shard(weights())
    files = set((tmp_path / "offload").rglob("*"))
    wait, restore = start(tmp_path / "saved", state)
    overwrite(state)
    overwritten.set()
    wait()
    assert set((tmp_path / "offload").rglob("*")) == files
    restored = restore(state)
    assert is_on_disk(restored)
    assert_same_bits(zero.unshard(restored), weights())


def test_only_a_save_in_the_background_needs_room_for_a_copy(tmp_path, monkeypatch):
    state = on_disk(tmp_path).shard(weights())
    usage = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match=r"100 bytes free.* or use `checkpoint\.save`"):
        checkpoint.save_async(tmp_path / "saved", state)
    checkpoint.save(tmp_path / "saved", state)


@pytest.mark.parametrize("loss", ["donated", "removed", "truncated"])
def test_a_lost_array_does_not_replace_the_last_checkpoint(tmp_path, loss):
    zero, path = on_disk(tmp_path, devices=1), tmp_path / "saved"
    checkpoint.save(path, weights(), overwrite=True)
    state = zero.shard(jax.tree.map(np.negative, weights()))
    file = next((tmp_path / "offload").rglob("c.*"))
    lose = {"donated": state["embed"].donate, "removed": file.unlink}
    lose.get(loss, lambda: os.truncate(file, 4))()
    with pytest.raises((OSError, ValueError), match=r"has been deleted|in offload_dir"):
        checkpoint.save(path, state, overwrite=True)
    assert_same_bits(zero.unshard(checkpoint.restore(path, state)), weights())


def by_layer(path, _):
    return Tensor([f"{i}.w" for i in range(3)], (2, 1)) if path == ("stack",) else "embed"


@pytest.mark.parametrize(("stage", "devices"), [(3, 1), (3, 8), (1, 2)])
def test_weights_and_masters_are_loaded_and_saved_by_layer(
    tmp_path, largest_transfer, stage, devices
):
    tensors = {f"{i}.w": normal(i, 40, 24) for i in range(3)} | {"embed": normal(3, 17, 13)}
    full = {"stack": np.stack([tensors[f"{i}.w"].T for i in range(3)]), "embed": tensors["embed"]}
    safetensors.numpy.save_file(tensors, path := tmp_path / "in.safetensors")
    zero = on_disk(tmp_path, stage, devices)
    params = zero_jax.weights.load(path, zero.shard(abstract(full), jnp.bfloat16), names=by_layer)
    assert is_on_disk(params) == (stage == 3)
    assert_same_bits(zero.unshard(params), jax.tree.map(lambda x: x.astype(jnp.bfloat16), full))
    fresh = zero.step(loss_fn, zero.optimizer(adamw())).init(params)
    state = zero_jax.weights.load_masters(path, fresh, params, names=by_layer)
    zero_jax.weights.save(tmp_path / "out.safetensors", params, state, names=by_layer)
    assert_same_bits(safetensors.numpy.load_file(tmp_path / "out.safetensors"), tensors)
    assert stage < 3 or largest_transfer() <= 40 * 24
    for seeded in (state, zero_jax.seed_masters(fresh, full)):
        assert is_on_disk(seeded.master)
        assert_same_bits(zero.unshard(zero_jax.master_params(seeded, params)), full)


def test_quantized_weights_are_loaded_to_disk_and_saved(tmp_path):
    full = {"kernel": normal(0, 128, 24)}
    zero_jax.weights.save(tmp_path / "in", full)
    results = []
    for i, zero in enumerate((on_disk(tmp_path), zero_jax.Zero(3))):
        params = zero_jax.weights.load(tmp_path / "in", zero.shard(abstract(full)), quantize="nf4")
        assert is_on_disk(params) == (i == 0)
        checkpoint.save(tmp_path / f"saved-{i}", params)
        params = checkpoint.restore(tmp_path / f"saved-{i}", params)
        zero_jax.weights.save(tmp_path / str(i), params)
        results.append(safetensors.numpy.load_file(tmp_path / str(i) / "model.safetensors"))
    assert_same_bits(*results)


class Training:
    def __init__(self, zero):
        self.zero, self.step = zero, zero.step(loss_fn, zero.optimizer(adamw()))

    def start(self, params=None):
        params = self.zero.shard(params or weights(), jnp.bfloat16)
        return params, self.step.init(params)

    def restore(self, path):
        return checkpoint.restore(path, self.start(abstract(weights())))

    def train(self, state, steps):
        for i in steps:
            rows = np.split(np.arange(24), jax.process_count())[jax.process_index()]
            own = jax.tree.map(lambda x, rows=rows: x[rows], batch(i))
            *state, _ = jax.block_until_ready(self.step(*state, self.zero.shard_batch(own)))
        return tuple(state)

    def outcome(self, state):
        opt_state = self.zero.unshard(state[1])
        return opt_state.master, opt_state.inner


@pytest.fixture(scope="module")
def after_four_steps():
    run = Training(zero_jax.Zero(0, mesh(data=1)))
    return run.outcome(run.train(run.start(), range(4)))


def resume(folder, stage, devices):
    run = Training(on_disk(folder, stage, devices))
    state = run.train(run.start(), range(2))
    saving = checkpoint.save_async(folder / "saved", state)
    straight = run.outcome(run.train(state, range(2, 4)))
    saving.result()
    state = run.restore(folder / "saved")
    assert is_on_disk(state[1].master) and is_on_disk(state[0]) == (stage == 3)
    zero_jax.weights.save(folder / "weights", *state)
    written = zero_jax.weights.load(folder / "weights", weights())
    assert_same_bits(written, run.outcome(state)[0])
    assert_same_bits(run.outcome(run.train(state, range(2, 4))), straight)
    return straight


@pytest.mark.parametrize(
    ("stage", "devices"), [(3, 1), *(pytest.param(x, 8, marks=pytest.mark.long) for x in (1, 3))]
)
def test_a_resumed_run_is_the_run_in_memory(tmp_path, after_four_steps, stage, devices):
    assert_close(resume(tmp_path, stage, devices), after_four_steps)
    gc.collect()
    assert os.listdir(tmp_path / "offload") == []


@pytest.mark.long
def test_two_processes_resume_from_one_folder(tmp_path, after_four_steps):
    for outcome in processes.run(resume, tmp_path, 3, 4):
        assert_close(outcome, after_four_steps)


def fill_the_disk_and_then_die(folder):
    """It is killed in the middle of both a save and a step."""
    run = Training(on_disk(folder, devices=1))
    state = run.train(run.start(), range(2))
    checkpoint.save(folder / "saved", state)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

    def fill(array, donate=DiskArray.donate):
        """Once the update begins to overwrite the state."""
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
        return donate(array)

    with (
        mock.patch.object(DiskArray, "donate", fill),
        pytest.raises(OSError, match=r"in offload_dir .*File too large"),
    ):
        run.train(state, [2])
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    with pytest.raises(ValueError, match="has been deleted"):
        checkpoint.save(folder / "saved", state, overwrite=True)
    state = run.train(run.restore(folder / "saved"), [2])
    begun, write = threading.Event(), DiskShard.write

    def stall(*args, write_batch=_writing._write_batch):
        write_batch(*args)
        begun.set()
        threading.Event().wait(200)

    def die(*args):
        write(*args).result()
        os.kill(os.getpid(), signal.SIGKILL)

    _writing._write_batch = stall
    checkpoint.save_async(folder / "saved", state, overwrite=True)
    begun.wait(200)
    DiskShard.write = die
    run.train(state, [3])


@pytest.mark.long
def test_a_full_disk_or_a_kill_leaves_the_last_checkpoint(tmp_path, after_four_steps):
    with processes.started(fill_the_disk_and_then_die, tmp_path, devices=(1,)) as workers:
        with pytest.raises(EOFError):
            pytest.fail(workers[0][1].recv()[0])
        workers[0][0].join()
        assert workers[0][0].exitcode == -signal.SIGKILL
    (left,) = (tmp_path / "offload").iterdir()
    run = Training(on_disk(tmp_path, devices=1))
    state = run.restore(tmp_path / "saved")
    assert not left.exists()
    assert_close(run.outcome(run.train(state, range(2, 4))), after_four_steps)
