"""The bytes that `report` gives are those that two real processes put on the loopback."""

import fcntl
import json
import os
import pathlib
import socket
import struct
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import processes
import pytest
from helpers import normal, train_step

from zero_jax import Zero, report
from zero_jax._core.processes import from_each

SETTINGS = [
    {"stage": 0},
    {"stage": 2},
    {"stage": 3, "reduce_dtype": "bfloat16"},
    {"stage": 3, "quantize_weights": "int8", "quantize_grads": "int4"},
]
# A network namespace of its own, so that no other program's traffic is counted.
ALONE = ["unshare", "--user", "--map-root-user", "--net"]
STEPS = 3


def loopback_bytes():
    return int(pathlib.Path("/proc/net/dev").read_text().partition("lo:")[2].split()[0])


def loss(stack, x):
    return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0].astype(float).mean()


def measure():
    """Returns the reported and the counted bytes of a step, over both devices."""
    results = []
    for setting in SETTINGS:
        zero = Zero(**setting)
        tx = zero.optimizer(optax.sgd(0.1))
        params = zero.shard(normal(0, 3, 768, 768, scale=0.03), jnp.bfloat16)
        x = zero.shard_batch(normal(jax.process_index(), 2, 768).astype(jnp.bfloat16))
        step, args = (
            jax.jit(train_step(zero.value_and_grad(loss), tx)),
            (params, tx.init(params), x),
        )
        reported = 2 * report(zero, step, *args).traffic["data"]
        counts = []
        for _ in range(STEPS + 1):
            jax.block_until_ready(step(*args))
            from_each(None)
            counts.append(loopback_bytes())
            from_each(None)
        results.append((reported, np.median(np.diff(counts))))
    return results


@pytest.mark.long
def test_reported_bytes_cross_the_loopback():
    if sys.platform != "linux" or subprocess.run([*ALONE, "true"], check=False).returncode:
        pytest.skip("not counted: this needs a network namespace")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        [*ALONE, sys.executable, __file__],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    reported, counted = np.array(json.loads(done.stdout.splitlines()[-1])).T
    np.testing.assert_allclose(reported, counted, rtol=0.05)


if __name__ == "__main__":
    with socket.socket() as handle:  # Brings the namespace's loopback up: SIOCSIFFLAGS, IFF_UP.
        fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 1))
    jax.config.update("jax_disable_most_optimizations", True)
    print(json.dumps(processes.run(measure, devices=(1, 1))[0]))
