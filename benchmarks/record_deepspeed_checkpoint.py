"""Trains with DeepSpeed at stage 3 on two CPU ranks, and converts its checkpoint as a user would.

It needs the `peers` group.

    python benchmarks/record_deepspeed_checkpoint.py tests/data/deepspeed/zero_to_fp32

The folder gets what DeepSpeed's own `zero_to_fp32.py` writes, and in `engine.json` what the running
engine held: a digest of each master weight, and PyTorch's loss with those weights.
"""

# PyTorch and DeepSpeed are not among the project's dependencies.
# mypy: disable-error-code="import-not-found"

import argparse
import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from deepspeed_plan import builtin_plan
from record_deepspeed import TinyLM, join_ranks, launch, make_problem, run_deepspeed, write_json

CASE = "bf16_stage3"
# Small enough for a set with an index, in which the two tied tensors lie in different files.
SHARD_SIZE = "16KB"


def worker(args: argparse.Namespace) -> None:
    rank, _ = join_ranks(args.rendezvous)
    plan = builtin_plan()
    case = plan["cases"][CASE]
    spec = plan["problems"][case["problem"]]
    record, masters = run_deepspeed(case, spec, args.checkpoint)
    if rank == 0:
        tokens = torch.from_numpy(make_problem(spec)[1][-1]).long()
        found = {
            "case": CASE,
            "versions": record["versions"],
            "sha256": {k: hashlib.sha256(x.tobytes()).hexdigest() for k, x in masters.items()},
            "loss_on_last_batch": TinyLM(spec, masters)(tokens).item(),
        }
        write_json(args.out / "engine.json", found)
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path)
    parser.add_argument("--checkpoint", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--rendezvous", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rendezvous:
        return worker(args)

    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as checkpoint:
        launch(2, [sys.executable, *sys.argv, "--checkpoint", checkpoint])
        options = ["--safe_serialization", "--max_shard_size", SHARD_SIZE]
        subprocess.run(
            [sys.executable, "zero_to_fp32.py", ".", args.out.resolve(), *options],
            cwd=checkpoint,
            env={**os.environ, "DS_ACCELERATOR": "cpu"},
            check=True,
        )


if __name__ == "__main__":
    main()
