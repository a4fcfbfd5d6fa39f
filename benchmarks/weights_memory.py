"""Measures the host memory that loading and exporting safetensors take, at two model sizes.

It runs on Linux, on simulated CPU devices, whose shards are host memory too. "Extra" is the peak of
a process's resident memory during a call, less what it held before and the shards that it returns.
"""

import concurrent.futures
import functools
import multiprocessing
import os
import pathlib
import re
import socket
import sys
import tempfile
from collections.abc import Callable
from typing import Any

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

import jax
import jax.numpy as jnp
import numpy as np
import optax
from llama import Config, Llama
from pretrained import tensor_of
from safetensors.numpy import save_file

import zero_jax
from zero_jax import weights

VOCABULARY, WIDTH, HIDDEN = 8192, 1024, 2816
LARGEST_TENSOR = 4 * VOCABULARY * WIDTH
MB = 10**6


def shapes_of(layers: int) -> Any:
    config = Config(VOCABULARY, layers, WIDTH, HIDDEN, 16, 16, 64, (1.0,) * 32, 1e-5, tied=True)
    return jax.eval_shape(Llama(config).init, jax.random.key(0), jnp.zeros((1, 1), int))["params"]


def write_model(file: pathlib.Path, layers: int) -> int:
    rng = np.random.default_rng(0)
    tensors: dict[str, np.ndarray] = {}
    for keys, leaf in jax.tree.leaves_with_path(shapes_of(layers)):
        name = tensor_of(tuple(key.key for key in keys), leaf).name
        names, shape = ([name], leaf.shape) if isinstance(name, str) else (name, leaf.shape[:0:-1])
        tensors |= dict.fromkeys(names, rng.random(shape, np.float32))
    save_file(tensors, file)
    return sum(x.size for x in tensors.values())


def own_bytes(tree: Any) -> int:
    return sum(shard.data.nbytes for x in jax.tree.leaves(tree) for shard in x.addressable_shards)


def status(field: str) -> int:
    return 1024 * int(
        re.findall(rf"{field}:\s+(\d+)", pathlib.Path("/proc/self/status").read_text())[0]
    )


def peak_of(call: Callable[[], Any]) -> tuple[Any, int]:
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = status("VmRSS")
    result = jax.block_until_ready(call())
    return result, status("VmHWM") - before


def measure(file: pathlib.Path, layers: int, devices: int, job: tuple[str, int, int]) -> list[int]:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    if job[1] > 1:
        jax.distributed.initialize(
            *job, cluster_detection_method="deactivate", coordinator_bind_address=job[0]
        )
    zero = zero_jax.Zero(stage=3)
    like = zero.shard(shapes_of(layers), jnp.bfloat16)
    jax.block_until_ready(zero.shard(np.ones(64)))  # Starts the compiler.

    params, loading = peak_of(lambda: weights.load(file, like, names=tensor_of))
    fresh = jax.block_until_ready(zero.optimizer(optax.sgd(0.1)).init(params))
    state, seeding = peak_of(lambda: weights.load_masters(file, fresh, params, names=tensor_of))
    extras = [loading - own_bytes(params), seeding - own_bytes(state.master)]
    save = functools.partial(weights.save, file.parent / "out", params, state, names=tensor_of)
    for dtype in (jnp.float32, jnp.bfloat16):
        extras.append(peak_of(functools.partial(save, dtype=dtype, overwrite=True))[1])
    return [own_bytes((params, state.master)), *extras]


def in_processes(file: pathlib.Path, layers: int, processes: int, devices: int) -> np.ndarray:
    """Returns the largest of each figure among fresh processes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(processes, context) as pool:
        jobs = [(address, processes, rank) for rank in range(processes)]
        futures = [pool.submit(measure, file, layers, devices, job) for job in jobs]
        return np.max([future.result() for future in futures], axis=0)


def main() -> None:
    # Otherwise glibc keeps freed arrays, and one call could reuse them unseen in the next.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(128 * 1024)
    print(
        f"jax {jax.__version__}, MB. The largest tensor has {LARGEST_TENSOR / MB:.0f} in float32."
    )
    columns = [
        "weights",
        "processes",
        "own shards",
        "load",
        "load_masters",
        "save fp32",
        "save bf16",
    ]
    rows, within_bound = [columns], True
    for layers in (3, 36):
        with tempfile.TemporaryDirectory() as folder:
            file = pathlib.Path(folder, "model.safetensors")
            count = write_model(file, layers)
            for processes, devices in [(1, 8), (2, 2)]:
                figures = in_processes(file, layers, processes, devices)
                cells = [
                    f"{count:,}",
                    f"{processes} x {devices}",
                    *(f"{x / MB:.0f}" for x in figures),
                ]
                rows.append(cells)
                within_bound &= max(figures[1:]) <= figures[0] + LARGEST_TENSOR
    print("\n".join("".join(f"{cell:>14}" for cell in row) for row in rows))
    assert within_bound, "A call took more than the process's shards and the largest tensor."


if __name__ == "__main__":
    main()
