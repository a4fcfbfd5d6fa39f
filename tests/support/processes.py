"""Runs a function in real JAX processes, which meet on the loopback interface."""

import contextlib
import faulthandler
import functools
import gc
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import socket
import sys
import traceback
import warnings
from unittest import mock

import jax
from jaxlib import _jax

_TIMEOUT_SECONDS = 240
# Not the compilation cache: with a warm one, a step across CPU processes hangs.
_INHERITED = ("jax_platforms", "jax_disable_most_optimizations")

# Importing takes longer than most of the work, so a server does it once and forks.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["zero_jax.checkpoint._api", "pytest"])


@contextlib.contextmanager
def started(fn, *args, devices=(2, 2)):
    """Calls `fn(*args)` in a process for each count of `devices`. Yields them and their pipes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        multiprocessing.forkserver.ensure_running()
    settings = {name: jax.config.values[name] for name in _INHERITED}
    workers = []
    try:
        for rank in range(len(devices)):
            ours, theirs = _context.Pipe()
            place = rank, devices, address
            work = theirs, settings, warnings.filters, place, fn, args
            process = _context.Process(target=_main, args=work)
            process.start()
            theirs.close()
            workers.append((process, ours))
        yield workers
    finally:
        for process, _ in reversed(workers):  # The coordinator last, or the rest complain.
            process.kill()
            process.join()


def run(fn, *args, devices=(2, 2)):
    """Returns what `fn(*args)` returns in each process."""
    with started(fn, *args, devices=devices) as workers:
        results = dict.fromkeys(pipe for _, pipe in workers)
        waiting = set(results)
        while waiting:
            pipe = multiprocessing.connection.wait(waiting)[0]
            failure, results[pipe] = pipe.recv()
            assert failure is None, failure
            waiting.remove(pipe)
        return list(results.values())


def _main(pipe, settings, filters, place, fn, args):
    faulthandler.dump_traceback_later(_TIMEOUT_SECONDS, exit=True)  # Even if the test is gone.
    gc.freeze()  # Collecting would copy every page that the server shares with this process.
    warnings.resetwarnings()
    warnings.filters.extend(filters)  # What is an error in the test is one here too.
    rank, devices, address = place
    for name, value in {**settings, "jax_num_cpu_devices": devices[rank]}.items():
        jax.config.update(name, value)
    try:
        if len(devices) > 1:
            # Gloo would listen on the address of the machine's name, and JAX has no option for it.
            _jax.make_gloo_tcp_collectives = functools.partial(
                _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
            )
            jax.distributed.initialize(
                address,
                len(devices),
                rank,
                cluster_detection_method="deactivate",
                coordinator_bind_address=address,
            )
        pipe.send((None, fn(*args)))
    except BaseException:
        pipe.send((f"In process {rank}: {traceback.format_exc()}", None))
    with contextlib.suppress(EOFError):
        pipe.recv()  # The others may still need this process.
