"""Extra host memory that each process needs to save and to restore, at two sizes ten times apart.

    python benchmarks/checkpoint_memory.py

CPU processes hold bfloat16 weights and Adam's state at stage 3. A figure is from fresh processes:
the kernel's peak resident size during the call, less the size before it, in the process where that
is largest. On the CPU the restored shards are themselves host memory, and count. It needs Linux and
4 GB, and fails if a figure passes the process's own shards plus the largest tensor.

With --orbax, and 8 GB, it also measures Orbax's own writer at the lowest limit that it takes.
With --offload-dir the state is on disk, and the bound is a third of the shards, or 256 MiB if more.
"""

import argparse
import ctypes
import math
import pathlib
import re
import sys
import tempfile
import time
from typing import Any

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp

from zero_jax import Zero, checkpoint

sys.path.append(str(pathlib.Path(__file__).parents[1] / "tests/support"))
import processes  # type: ignore[import-not-found]

MIB = 2**20
LAYERS = 4


def resident(field: str) -> int:
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", status)[0])


def create(zero: Zero, width: int) -> Any:
    def weights(key: jax.Array) -> list[jax.Array]:
        # The table has a number of rows that nothing divides, as a vocabulary often has.
        shapes = [(8 * width + 1, width), *[(width, 4 * width), (4 * width, width)] * LAYERS]
        return [jax.random.normal(jax.random.fold_in(key, i), s) for i, s in enumerate(shapes)]

    params = zero.init(weights, jax.random.key(0), dtype=jnp.bfloat16)
    return params, zero.step(optax.tree.sum, zero.optimizer(optax.adam(1e-3))).init(params)


def save_with_orbax(path: pathlib.Path, state: Any) -> None:
    arrays = jax.tree.leaves(state)
    handler = ocp.PyTreeCheckpointHandler(
        use_zarr3=True, use_compression=False, save_concurrent_gb=1
    )
    chunks = [ocp.SaveArgs(chunk_byte_size=MIB)] * len(arrays)
    ocp.Checkpointer(handler).save(path, args=ocp.args.PyTreeSave(arrays, chunks), force=True)


def measure(
    action: str, path: pathlib.Path, width: int, folder: str | None
) -> tuple[int, int, float]:
    """Returns the bytes of this process's shards, its extra bytes at the peak, and the seconds."""
    zero = Zero(3, pad=True, offload="disk" if folder else None, offload_dir=folder)
    # Loads the libraries and starts their threads, which is no cost of a checkpoint's size.
    small = zero.shard({"w": jnp.ones((8, 8))})
    checkpoint.save(path.with_name("small"), small, overwrite=True)
    checkpoint.restore(path.with_name("small"), small)
    if action == "orbax":
        save_with_orbax(path, small)
    if action != "restore":
        state = jax.block_until_ready(create(zero, width))
    else:
        state = zero.shard(jax.eval_shape(lambda: create(zero, width)))

    ctypes.CDLL(None).malloc_trim(0)  # Or the call could reuse freed memory unseen.
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = resident("VmRSS"), time.perf_counter()
    if action == "save":
        checkpoint.save(path, state, overwrite=True)
    elif action == "orbax":
        save_with_orbax(path, state)
    else:
        state = jax.block_until_ready(checkpoint.restore(path, state))
    extra, seconds = resident("VmHWM") - before, time.perf_counter() - start
    own = sum(
        math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize * jax.local_device_count()
        for x in jax.tree.leaves(state)
    )
    return own, extra, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--widths", type=int, nargs="+", default=[768, 2432])
    parser.add_argument("--orbax", action="store_true")
    parser.add_argument("--offload-dir")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    print("Weights  Call                 Own shards  Largest tensor  Extra (MiB)  Seconds")
    cases = [
        ("save", (2, 2)),
        ("restore", (2, 2)),
        ("restore", (1, 1, 1)),
        ("restore", (1,)),
        ("save", (1,)),
        *[("orbax", (1,))] * args.orbax,
    ]
    fits = True
    for width in args.widths:
        largest = 4 * (8 * width + 1) * width
        weights = largest // 4 + LAYERS * 8 * width**2
        with tempfile.TemporaryDirectory() as directory:
            for action, devices in cases:
                path = pathlib.Path(directory, "run")
                results = processes.run(
                    measure, action, path, width, args.offload_dir, devices=devices
                )
                own, extra, seconds = max(results, key=lambda result: result[1])
                bound = max(own // 3, 256 * MIB) if args.offload_dir else own + largest
                fits &= action == "orbax" or extra <= bound
                print(
                    f"{weights / 1e6:6.1f}M  {f'{action} on {len(devices)} x {devices[0]}':19}"
                    f"{own / MIB:12.0f}{largest / MIB:16.0f}{extra / MIB:13.0f}{seconds:9.1f}"
                )
    if not fits:
        sys.exit("A process needed more memory than its bound.")


if __name__ == "__main__":
    main()
