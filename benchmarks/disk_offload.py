"""Trains all weights of a Llama whose state is on disk, and does the same in memory.

    python benchmarks/disk_offload.py --offload-dir FOLDER

Each contender is a fresh process with one CPU device, bfloat16 params, AdamW and clipping. It fails
unless the process with its state on disk peaks under a third of that state, has the losses of the
run in memory, and updates within 1.5 times the time to read and write the update's bytes.

The update lasts from the first read of a gradient or of the optimizer's state until the step has
returned. After each step the same process reads and overwrites as many bytes, in plain files.

It needs Linux, 12 GB of memory for the run in memory, and 16 GB of disk. With --deepspeed it also
runs DeepSpeed's offload to the CPU, which needs the `peers` group and a C++ compiler.
"""

import argparse
import json
import math
import os
import pathlib
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from side_by_side import problem as settings
from side_by_side.problem import Problem

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))

GB = 1e9
STATE_BYTES_PER_WEIGHT = 2 + 3 * 4  # A param, its master and two moments.
BLOCK = 16 * 2**20

Figures = dict[str, Any]


def counter(file: str, field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", pathlib.Path("/proc/self", file).read_text())[0])


def evict(folder: pathlib.Path) -> None:
    """Has a folder's files written out, and dropped from the page cache."""
    for path in filter(pathlib.Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class PlainFile:
    """As large as all that a step keeps on disk, so that the page cache has as much to hold."""

    def __init__(self, path: pathlib.Path, size: int):
        self.path, self.blocks, self.buffer = path, size // BLOCK, bytearray(os.urandom(BLOCK))
        with open(path, "wb") as file:
            file.writelines([self.buffer] * self.blocks)

    def seconds(self, read: int, written: int) -> float:
        start = time.perf_counter()
        with open(self.path, "r+b", buffering=0) as file:
            for size, transfer in ((read, os.preadv), (written, os.pwritev)):
                for i in range(size // BLOCK):
                    transfer(file.fileno(), [self.buffer], i % self.blocks * BLOCK)
        return time.perf_counter() - start


def record_transfers(log: list[tuple[float, str, Any, int]]) -> None:
    from zero_jax._core.disk_boxes import shape_of
    from zero_jax._core.disk_shard import DiskShard

    def recording(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        def transfer(shard: DiskShard, *args: Any) -> Any:
            size = math.prod(shape_of(args[-1])) * shard.dtype.itemsize
            log.append((time.perf_counter(), name, id(shard), size))
            return original(shard, *args)

        return transfer

    for name in ("read", "write"):
        setattr(DiskShard, name, recording(name, getattr(DiskShard, name)))


def with_zero_jax(problem: Problem, args: argparse.Namespace, folder: pathlib.Path) -> Figures:
    import jax
    import jax.numpy as jnp
    import llama
    import optax

    from zero_jax import Zero, clip_by_global_norm

    on_disk, heads = args.contender == "disk", problem.width // settings.HEAD_SIZE
    sizes = problem.vocabulary, problem.layers, problem.width, problem.hidden, heads, heads
    model = llama.Llama(
        llama.Config(*sizes, settings.HEAD_SIZE, settings.FREQUENCIES, settings.NORM_EPSILON, False)
    )
    zero = Zero(3, offload="disk", offload_dir=folder / "state") if on_disk else Zero(3)
    params = zero.init(model.init, jax.random.key(0), problem.tokens(0, 0), dtype=jnp.bfloat16)
    adamw = optax.adamw(
        settings.LEARNING_RATE,
        *settings.BETAS,
        settings.ADAM_EPSILON,
        weight_decay=settings.WEIGHT_DECAY,
    )
    tx = zero.optimizer(optax.chain(clip_by_global_norm(settings.MAX_NORM), adamw))
    step = zero.step(model.loss, tx)
    state = step.init(params)
    log: list[tuple[float, str, Any, int]] = []
    if on_disk:
        record_transfers(log)
        plain = PlainFile(folder / "plain", sum(x.nbytes for x in jax.tree.leaves((params, state))))
    steps = []
    for i in range(args.steps):
        if on_disk and args.cold:
            evict(folder)
        log.clear()
        weights = {id(x) for array in jax.tree.leaves(params) for x in getattr(array, "shards", ())}
        from_disk, start = counter("io", "\nread_bytes"), time.perf_counter()
        params, state, loss = jax.block_until_ready(step(params, state, problem.tokens(i, 0)))
        end = time.perf_counter()
        steps.append({"loss": float(loss), "step": end - start})
        if on_disk:
            first = next(t for t, name, shard, _ in log if name == "read" and shard not in weights)
            read, written = (
                sum(size for t, name, _, size in log if t >= first and name == kind)
                for kind in ("read", "write")
            )
            from_disk = counter("io", "\nread_bytes") - from_disk
            steps[-1] |= {"update": end - first, "read": read, "written": written}
            # Neither is to pay for writing out what the other has left in the page cache.
            evict(folder) if args.cold else os.sync()
            steps[-1] |= {"from_disk": from_disk, "plain": plain.seconds(read, written)}
            os.sync()
    return {"steps": steps}


def with_deepspeed(problem: Problem, args: argparse.Namespace, folder: pathlib.Path) -> Figures:
    import deepspeed
    import torch
    from side_by_side import with_torch

    torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=0, world_size=1)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    largest = problem.vocabulary * problem.width
    adamw = {
        "lr": settings.LEARNING_RATE,
        "betas": settings.BETAS,
        "eps": settings.ADAM_EPSILON,
        "weight_decay": settings.WEIGHT_DECAY,
    }
    config = {
        "train_micro_batch_size_per_gpu": problem.rows,
        "gradient_clipping": settings.MAX_NORM,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": adamw},
        # Its defaults for these sizes would each hold the whole model.
        "zero_optimization": {
            "stage": 3,
            **{name: {"device": "cpu"} for name in ("offload_optimizer", "offload_param")},
            **dict.fromkeys(("sub_group_size", "reduce_bucket_size"), largest),
            "stage3_max_live_parameters": largest,
            "stage3_prefetch_bucket_size": largest // 4,
            "stage3_max_reuse_distance": 0,
        },
    }
    model, *_ = deepspeed.initialize(model=with_torch.Llama(problem), config=config)
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # It has made the model in memory.
    steps = []
    for i in range(args.steps):
        start = time.perf_counter()
        loss = model(torch.from_numpy(problem.tokens(i, 0)).long())
        model.backward(loss)
        first = time.perf_counter()
        model.step()
        end = time.perf_counter()
        steps.append({"loss": loss.item(), "step": end - start, "update": end - first})
    return {"steps": steps}


def work(problem: Problem, args: argparse.Namespace) -> None:
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The libraries print.
    train = with_deepspeed if args.contender == "DeepSpeed" else with_zero_jax
    with tempfile.TemporaryDirectory(dir=args.offload_dir) as folder, answer:
        figures = train(problem, args, pathlib.Path(folder))
        json.dump(figures | {"peak": 1024 * counter("status", "VmHWM")}, answer)


def measure(contender: str, cap: int) -> Figures:
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "DS_ACCELERATOR": "cpu",
        "TORCHDYNAMO_DISABLE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),  # ninja
        **dict.fromkeys(("RANK", "LOCAL_RANK"), "0"),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_SIZE"), "1"),
    }
    output = subprocess.check_output(
        [sys.executable, *sys.argv, "--contender", contender],
        env=environment,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap)),
    )
    figures = json.loads(output)
    losses = [step["loss"] for step in figures["steps"]]
    timed = figures["steps"][1:]  # The first compiles.
    medians = {name: statistics.median(step[name] for step in timed) for name in timed[0]}
    update = f"{medians['update']:10.1f}" if "update" in medians else " " * 10
    print(
        f"{contender:15}{figures['peak'] / GB:9.2f}{medians['step']:10.1f}{update}  ",
        *(f"{loss:.6f}" for loss in losses),
        flush=True,
    )
    return figures | medians | {"losses": losses}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--offload-dir", required=True, help="a folder on the disk to measure")
    parser.add_argument("--layers", type=int, default=26)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--vocabulary", type=int, default=32000)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--cold", action="store_true", help="evict the files before each timing")
    parser.add_argument("--deepspeed", action="store_true")
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    args = parser.parse_args()
    problem = Problem(
        args.layers, args.width, args.width * 11 // 4, args.vocabulary, 1, args.tokens
    )
    if args.contender:
        return work(problem, args)
    weights = sum(map(math.prod, problem.shapes().values()))
    state = weights * STATE_BYTES_PER_WEIGHT
    print(f"{weights / 1e6:.0f}M weights, whose state is {state / GB:.2f} GB")
    print("Contender      Peak (GB)  Step (s)  Update (s)  Losses")
    floor = 2 * 10**9  # Threads reserve memory that they never touch.
    disk = measure("disk", max(state // 2, floor))
    memory = measure("memory", 3 * state + floor)
    if args.deepspeed:
        measure("DeepSpeed", 3 * state + 2 * floor)
    ratios = [step["update"] / step["plain"] for step in disk["steps"][1:]]
    pairs = zip(disk["losses"], memory["losses"], strict=True)
    share, gap = disk["peak"] / state, max(abs(x / y - 1) for x, y in pairs)
    print(
        f"The peak is {share:.2f} of the state. Losses differ by at most {gap:.1e} of themselves."
    )
    print(
        f"An update reads {disk['read'] / GB:.2f} GB and writes {disk['written'] / GB:.2f} GB, "
        f"which takes {disk['plain']:.1f} s in a plain file. Ratios:",
        *(f"{ratio:.2f}" for ratio in ratios),
    )
    print(f"Of all that a step read, {disk['from_disk'] / GB:.2f} GB missed the page cache.")
    # A loss is the mean of terms with bfloat16's rounding, which depends on what XLA fuses.
    if share >= 1 / 3 or gap > 2**-10 or statistics.median(ratios) > 1.5:
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
