"""Trains all weights of a Llama whose state is on disk, and does the same in memory.

    python benchmarks/disk_offload.py --offload-dir FOLDER

Each contender is a fresh process with one CPU device, bfloat16 params, AdamW and clipping. It fails
unless the process with its state on disk peaks under a third of that state, has the losses of the
run in memory, and updates within 1.5 times the time that the disk takes for the update's bytes.

An update lasts from the first read of a gradient or of the optimizer's state until the step has
returned. After each step the same process reads and overwrites as many bytes in one plain file. In
"cached" steps the page cache may serve both. In "evicted" steps both start with their files out of
it, and end when all that they wrote is on the disk, as with a state that is larger than memory.

It needs Linux, an idle machine, 12 GB of memory and 14 GB of disk. With --deepspeed it also runs
DeepSpeed's offload to the CPU, which needs a C++ compiler and a Python with the `peers` group.
"""

import argparse
import dataclasses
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


def bytes_from_disk() -> int:
    return counter("io", "\nread_bytes")


def modes(args: argparse.Namespace) -> list[str]:
    return ["compiling", *["cached"] * args.steps, *["evicted"] * args.steps]


def median(figures: Figures, name: str, mode: str = "cached") -> float:
    return statistics.median(x.get(name, math.nan) for x in figures["steps"] if x["mode"] == mode)


def flush(folder: pathlib.Path, evict: bool = False) -> float:
    """Has a folder's files written out, and returns the seconds that this took."""
    start = time.perf_counter()
    for path in filter(pathlib.Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            if evict:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return time.perf_counter() - start


class PlainFile:
    """As large as the optimizer's state. Further reads wrap around, and may be cached."""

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
    config = llama.Config(
        *sizes, settings.HEAD_SIZE, settings.FREQUENCIES, settings.NORM_EPSILON, False
    )
    # Activations in bfloat16 would turn the last bit of a weight into a thousandth of the loss.
    model = llama.Llama(dataclasses.replace(config, dtype=jnp.float32))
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
        plain = PlainFile(folder / "plain", sum(x.nbytes for x in jax.tree.leaves(state)))
    steps: list[Figures] = []
    for i, mode in enumerate(modes(args)):
        flush(folder, evict=mode == "evicted")
        log.clear()
        weights = {id(x) for array in jax.tree.leaves(params) for x in getattr(array, "shards", ())}
        before, start = bytes_from_disk(), time.perf_counter()
        params, state, loss = jax.block_until_ready(step(params, state, problem.tokens(i, 0)))
        end = time.perf_counter()
        steps.append({"mode": mode, "loss": float(loss), "step": end - start})
        if not on_disk:
            continue
        first = next(t for t, name, shard, _ in log if name == "read" and shard not in weights)
        read, written = (
            sum(size for t, name, _, size in log if t >= first and name == kind)
            for kind in ("read", "write")
        )
        flushes, between = [flush(folder)], bytes_from_disk()
        steps[-1] |= {"update": end - first, "plain": plain.seconds(read, written)}
        flushes.append(flush(folder))
        if mode == "evicted":
            steps[-1]["update"] += flushes[0]
            steps[-1]["plain"] += flushes[1]
        steps[-1] |= {"read": read, "written": written, "missed": between - before}
        steps[-1]["plain missed"] = bytes_from_disk() - between
    return {"steps": steps}


def with_deepspeed(problem: Problem, args: argparse.Namespace, folder: pathlib.Path) -> Figures:
    import deepspeed
    import torch
    from side_by_side.torch_llama import Llama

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
    model, *_ = deepspeed.initialize(model=Llama(problem), config=config)
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # It has made the model in memory.
    steps = []
    for i, mode in enumerate(modes(args)):
        start = time.perf_counter()
        loss = model(torch.from_numpy(problem.tokens(i, 0)).long())
        model.backward(loss)
        first = time.perf_counter()
        model.step()
        end = time.perf_counter()
        steps.append(
            {"mode": mode, "loss": loss.item(), "step": end - start, "update": end - first}
        )
    return {"steps": steps}


def work(problem: Problem, args: argparse.Namespace) -> None:
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The libraries print.
    train = with_deepspeed if args.contender == "DeepSpeed" else with_zero_jax
    with tempfile.TemporaryDirectory(dir=args.offload_dir) as folder, answer:
        figures = train(problem, args, pathlib.Path(folder))
        json.dump(figures | {"peak": 1024 * counter("status", "VmHWM")}, answer)


def measure(contender: str, cap: int, python: str = sys.executable) -> Figures:
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "DS_ACCELERATOR": "cpu",
        "TORCHDYNAMO_DISABLE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "PATH": os.pathsep.join([os.path.dirname(python), os.environ["PATH"]]),  # ninja
        **dict.fromkeys(("RANK", "LOCAL_RANK"), "0"),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_SIZE"), "1"),
    }
    output = subprocess.check_output(
        [python, *sys.argv, "--contender", contender],
        env=environment,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap)),
    )
    figures = json.loads(output)
    print(
        f"{contender:10}{figures['peak'] / GB:11.2f}{median(figures, 'step'):10.1f}"
        f"{median(figures, 'update'):12.1f} ",
        *(f"{step['loss']:.5f}" for step in figures["steps"]),
        flush=True,
    )
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--offload-dir", required=True, help="a folder on the disk to measure")
    parser.add_argument("--layers", type=int, default=26)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--vocabulary", type=int, default=32000)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--steps", type=int, default=3, help="of each kind")
    parser.add_argument("--deepspeed", nargs="?", const=sys.executable, metavar="PYTHON")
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
    print("Contender   Peak (GB)  Step (s)  Update (s)  Losses")
    floor = 2 * 10**9  # Threads reserve memory that they never touch.
    disk = measure("disk", max(state // 2, floor))
    memory = measure("memory", 3 * state + floor)
    if args.deepspeed:
        measure("DeepSpeed", 3 * state + 2 * floor, args.deepspeed)
    pairs = zip(disk["steps"], memory["steps"], strict=True)
    share, gap = disk["peak"] / state, max(abs(x["loss"] / y["loss"] - 1) for x, y in pairs)
    print(f"The peak is {share:.2f} of the state. Losses differ by up to {gap:.1e} of themselves.")
    read, written = (median(disk, name) / GB for name in ("read", "written"))
    print(f"An update reads {read:.2f} GB and writes {written:.2f} GB.")
    print("Step     Update (s)  Plain file (s)  Ratio  From the disk: step, plain file (GB)")
    for step in disk["steps"][1:]:
        step["ratio"] = step["update"] / step["plain"]
        print(
            f"{step['mode']:9}{step['update']:10.1f}{step['plain']:16.1f}{step['ratio']:7.2f}"
            f"{step['missed'] / GB:21.2f}{step['plain missed'] / GB:12.2f}"
        )
    if share >= 1 / 3 or gap > 1e-4 or median(disk, "ratio", "evicted") > 1.5:
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
