"""A save that is killed, or that fills the disk, leaves the previous checkpoint intact."""

import errno
import itertools
import multiprocessing.connection
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import processes
import pytest
from helpers import assert_same_bits, normal, train_step

from zero_jax import Zero, checkpoint
from zero_jax.checkpoint import _blocks, _destination, _writing

CHANGES = ("os.mkdir", "os.rename", "os.remove", "os.rmdir")


def arrange_death(moment):
    """Has this process killed within a write, or just before its n-th change to any file.

    Returns the list that the changes are added to.
    """
    kind, n = moment
    if kind == "byte":  # Python does not see TensorStore's writes, but the kernel does.
        for stream in (1, 2):  # pytest captures these in files, which must not be the ones.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (n, n))
    changes, numbers = [], itertools.count()

    def hook(event, args):
        if event in CHANGES or (event == "open" and args[2] & os.O_WRONLY):
            changes.append((event, str(args[0])))
            if kind == "change" and next(numbers) == n:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.dont_write_bytecode = True
    sys.addaudithook(hook)
    return changes


def overwrite(path, state):
    checkpoint.save(path, state, overwrite=True)


def add_step(path, state):
    with manager(path) as steps:
        steps.save(steps.latest_step() + 1, args=checkpoint.Save(state))


def manager(path):
    return ocp.CheckpointManager(path, options=ocp.CheckpointManagerOptions(max_to_keep=1))


def latest_step(path, like):
    with manager(path) as steps:
        return steps.restore(steps.latest_step(), args=checkpoint.Restore(like))


def save_and_die(save, path, state, victim, moment):
    def place(x, abstract):  # As `zero.shard` would, but with nothing to compile.
        return jax.make_array_from_callback(x.shape, abstract.sharding, x.__getitem__)

    state = jax.tree.map(place, state, Zero(3).shard(jax.eval_shape(lambda: state)))
    changes = arrange_death(moment) if jax.process_index() == victim else None
    save(path, state)
    return changes


class Kills:
    """Kills saves of the state after two steps, with that after one on disk."""

    def __init__(self, directory):
        self.zero, self.directory = Zero(3), directory
        self.tx = self.zero.optimizer(optax.adam(0.1))
        params = self.zero.shard({"w": normal(0, 64, 32)}, jnp.bfloat16)
        self.step = jax.jit(
            train_step(jax.value_and_grad(lambda p: jnp.sin(p["w"]).sum()), self.tx)
        )
        self.states = {n: self.train((params, self.tx.init(params)), n) for n in (1, 2, 3)}
        checkpoint.save(directory / "overwrite", self.states[1])
        with manager(directory / "add_step") as steps:
            steps.save(0, args=checkpoint.Save(self.states[1]))

    def train(self, state, steps):
        for _ in range(steps):
            state = jax.block_until_ready(self.step(*state)[:2])
        return state

    def _arguments(self, save, victim, moment):
        path = self.directory / "run"
        shutil.rmtree(path, ignore_errors=True)
        shutil.copytree(self.directory / save.__name__, path)
        return save, path, self.zero.unshard(self.states[2]), victim, moment

    def changes(self, save, devices):
        """What the first process does to files in a save that nothing disturbs."""
        arguments = self._arguments(save, 0, ("never", 0))
        return processes.run(save_and_die, *arguments, devices=devices)[0]

    def survivor(self, save, restore, devices, victim, moment):
        """Returns which state the kill left, having resumed from it and saved again."""
        arguments = self._arguments(save, victim, moment)
        with processes.started(save_and_die, *arguments, devices=devices) as workers:
            process, pipe = workers[victim]
            multiprocessing.connection.wait([pipe])
            with pytest.raises(EOFError):
                print(moment, pipe.recv())
            process.join()
            assert process.exitcode in (-signal.SIGKILL, -signal.SIGXFSZ)
        path = arguments[1]
        if moment[0] == "byte":
            unfinished = (file for file in path.rglob("*") if re.search("-tmp|-unfin", str(file)))
            assert moment[1] in [file.stat().st_size for file in unfinished if file.is_file()]
        state = restore(path, self.states[1])
        done = int(state[1].inner[0].count)
        assert_same_bits(state, self.states[done])
        save(path, self.train(state, 3 - done))
        assert_same_bits(restore(path, self.states[1]), self.states[3])
        return {1: "previous", 2: "new"}[done]


@pytest.fixture(scope="module")
def kills(tmp_path_factory):
    return Kills(tmp_path_factory.mktemp("kills"))


def spread(changes, count):
    """Moments from the first change on, leaving out most of the old checkpoint's deletion."""
    last = max(i for i, (event, _) in enumerate(changes) if event == "os.rename") + 2
    moments = sorted({round(x) for x in np.linspace(0, last, count)})
    assert len(moments) == count
    return [("change", n) for n in moments]


@pytest.mark.long
def test_killed_at_every_change(kills):
    changes = kills.changes(overwrite, (4,))
    (switch,) = (i for i, x in enumerate(changes) if x[0] == "os.rename" and "json" in x[1])
    moments = [("byte", n) for n in (0, 100, 400, 1500, 4000)]
    moments += [("change", n) for n in range(switch + 6)]
    left = [kills.survivor(overwrite, checkpoint.restore, (4,), 0, moment) for moment in moments]
    assert left == ["previous"] * (switch + 6) + ["new"] * 5


@pytest.mark.long
def test_one_of_two_processes_killed_at_20_moments(kills):
    """These go through Orbax's manager, which deletes the previous step after each save."""
    deaths = [(1, ("byte", n)) for n in (0, 100, 400, 1000, 2000)] + [(1, ("change", 0))]
    deaths += [(0, ("byte", n)) for n in (400, 2000)]
    deaths += [(0, moment) for moment in spread(kills.changes(add_step, (2, 2)), 12)]
    left = [kills.survivor(add_step, latest_step, (2, 2), *death) for death in deaths]
    assert left[:18] == ["previous"] * 18
    assert left[-1] == "new"


LEAVING = """
import atexit, sys, threading
import numpy as np
from zero_jax import checkpoint

def wait_for_the_end(event, args):
    if event == "os.mkdir" and threading.current_thread() is not threading.main_thread():
        threading.main_thread().join()

sys.addaudithook(wait_for_the_end)
atexit.register(checkpoint.save, sys.argv[2], np.arange(3) + 1)
start = lambda: checkpoint.save_async(sys.argv[1], np.arange(3))
(daemon := threading.Thread(target=start, daemon=True)).start()
daemon.join()
"""


@pytest.mark.long
def test_a_program_that_ends_finishes_its_save_and_can_make_another(tmp_path):
    paths = [tmp_path / "background", tmp_path / "at exit"]
    subprocess.run([sys.executable, "-c", LEAVING, *paths], check=True, timeout=200)
    restored = [checkpoint.restore(path, np.zeros(3, int)).tolist() for path in paths]
    assert restored == [[0, 1, 2], [1, 2, 3]]


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 1 MiB. It is mounted in a process of its own, which needs no privileges."""
    script = 'mount -t tmpfs -o size=1m none "$0" && echo mounted && read -r _'
    if not shutil.which("unshare"):
        pytest.skip("there is no unshare to mount a small file system with")
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this user may not mount a small file system")
        yield type(tmp_path)(f"/proc/{holder.pid}/root{tmp_path}")


def files(directory):
    return {file: file.is_file() and file.read_bytes() for file in directory.rglob("*")}


def test_a_full_disk(small_disk):
    old, new = (Zero(3).shard({"w": normal(seed, 256, 256)}) for seed in range(2))
    checkpoint.save(small_disk / "old", old)
    before, filler = files(small_disk), small_disk / "filler"
    free = shutil.disk_usage(small_disk).free
    # Room for nothing, for some of the arrays, and for more and more of what follows them.
    for kilobytes, name in itertools.product((0, 128, 264, 272, 280), ("new", "old")):
        filler.write_bytes(b"")
        for _ in range(1000):  # A deleted file keeps its space until TensorStore has closed it.
            if shutil.disk_usage(small_disk).free >= free:
                break
            time.sleep(0.01)
        filler.write_bytes(bytes(shutil.disk_usage(small_disk).free - 1024 * kilobytes))
        with pytest.raises(OSError, match=r"No space left.*not saved.*Free some space") as failure:
            checkpoint.save(small_disk / name, new, overwrite=True)
        assert failure.value.errno == errno.ENOSPC
        assert {k: v for k, v in files(small_disk).items() if k != filler} == before
    checkpoint.save_async(small_disk / "new", new)
    with pytest.raises(OSError, match="No space left"):  # Though nobody asked for its result.
        checkpoint.save(small_disk / "new", new)
    filler.unlink()
    checkpoint.save(small_disk / "new", new)
    assert_same_bits([checkpoint.restore(small_disk / k, old) for k in ("old", "new")], [old, new])


def test_a_full_disk_under_orbaxs_manager(small_disk):
    old, new = (Zero(3).shard({"w": normal(seed, 384, 384)}) for seed in range(2))
    with manager(small_disk) as steps:
        steps.save(0, args=checkpoint.Save(old))
    with pytest.raises(OSError, match=r"No space left.*not saved"):
        add_step(small_disk, new)
    assert_same_bits(latest_step(small_disk, new), old)


def run_out_of_room(path):
    zero, errors = Zero(3), []
    old, new = (zero.shard({"w": normal(seed, 256, 256)}) for seed in range(2))
    checkpoint.save(path, old)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for victim in range(2):
        if jax.process_index() == victim:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        try:
            checkpoint.save(path, new, overwrite=True)
        except OSError as error:
            errors.append((error.errno, "earlier ones are untouched" in str(error)))
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    kept = zero.unshard(checkpoint.restore(path, old))
    checkpoint.save(path, new, overwrite=True)
    return errors, kept


@pytest.mark.long
def test_both_processes_learn_that_one_has_no_room(tmp_path):
    for errors, kept in processes.run(run_out_of_room, tmp_path / "run"):
        assert errors == [(errno.EFBIG, True)] * 2
        assert_same_bits(kept, normal(0, 256, 256))
    new = checkpoint.restore(tmp_path / "run", {"w": np.zeros((256, 256), np.float32)})
    assert_same_bits(new, normal(1, 256, 256))


def run_out_of_room_under_the_manager(path):
    state, errors = Zero(3).shard({"w": normal(0, 256, 256)}), []
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for victim in range(2):
        if jax.process_index() == victim:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        steps = manager(path / str(victim))
        steps.save(0, args=checkpoint.Save(state))
        with pytest.raises(OSError, match="was not saved") as failure:
            steps.wait_until_finished()
        errors.append(failure.value.errno)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(ValueError, match="Some processes are saving while others restore"):
        (checkpoint.save, checkpoint.restore)[jax.process_index()](path / "run", state)
    with pytest.raises(ValueError, match="path is empty"):
        checkpoint.save([path / "run", ""][jax.process_index()], state)
    return errors


def test_no_process_waits_for_one_that_has_failed(tmp_path):
    errors = processes.run(run_out_of_room_under_the_manager, tmp_path, devices=(1, 1))
    assert errors == [[errno.EFBIG, None], [None, errno.EFBIG]]


def data_files(directory):
    staged = directory.glob(".zero_jax-unfinished*/arrays-*/ocdbt.process_0/d/*")
    return sorted(staged, key=lambda file: file.stat().st_size)


@pytest.mark.parametrize("fault", ["lost file", "changed bytes", "lost block", "no merge"])
def test_the_old_checkpoint_stays_unless_the_new_one_opens(tmp_path, monkeypatch, fault):
    old, new = ({"w": normal(seed, 1024, 512)} for seed in range(2))
    checkpoint.save(tmp_path, old)
    before, merge, blocks = files(tmp_path), _writing.merge, _blocks.blocks

    def faulty_merge(*args):
        if fault != "no merge":
            merge(*args)
        for file in data_files(tmp_path):
            if fault == "lost file":
                file.unlink()
            elif fault == "changed bytes":
                file.write_bytes(file.read_bytes().replace(new["w"][-1].tobytes(), bytes(2048)))

    monkeypatch.setattr(_writing, "merge", faulty_merge)
    if fault == "lost block":
        monkeypatch.setattr(_blocks, "blocks", lambda *args: list(blocks(*args))[1:])
    with pytest.raises(OSError, match="was not saved"):
        checkpoint.save(tmp_path, new, overwrite=True)
    assert files(tmp_path) == before


def test_another_program_that_saves_to_the_same_path_loses_nothing(tmp_path, monkeypatch):
    """It begins, and so clears unfinished saves, between two batches of this one."""
    old, new = ({"w": normal(seed, 1024, 1024)} for seed in range(2))
    checkpoint.save(tmp_path, old)
    write_batch, numbers = _writing._write_batch, itertools.count()

    def interrupted(*args):
        if next(numbers) == 2:
            _destination.prepare(tmp_path, overwrite=True)
        write_batch(*args)

    monkeypatch.setattr(_writing, "_write_batch", interrupted)
    with pytest.raises(OSError, match="was not saved"):
        checkpoint.save(tmp_path, new, overwrite=True)
    assert_same_bits(checkpoint.restore(tmp_path, new), old)


@pytest.mark.parametrize("exists", [False, True])
def test_what_a_killed_first_save_left_is_cleared(tmp_path, monkeypatch, exists):
    path = tmp_path / "run"
    if exists:
        path.mkdir()
    with monkeypatch.context() as killed:
        killed.setattr(_destination.Destination, "commit", lambda _: None)
        checkpoint.save(path, np.arange(3))
    assert path.exists() == exists
    checkpoint.save(path, np.arange(3) + 1)
    assert not list(tmp_path.rglob(".*"))
    assert checkpoint.restore(path, np.arange(3)).tolist() == [1, 2, 3]
