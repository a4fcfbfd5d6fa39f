"""Trains two Llamas with zero_jax, DeepSpeed and FSDP2, and compares them.

The real one is pretrained, and runs on long rows of text under caps on memory. The small one runs
on short rows, with plain `jit` beside them and also over a slow link.

On a CPU each has two processes of one core, which talk through gloo. With GPUs or TPUs, each uses
all of this machine's. DeepSpeed and FSDP2 need the `peers` group, and do not run on TPUs.
"""

import argparse
import dataclasses
import json
import subprocess
import sys
from pathlib import Path

from arguments import whole_number
from llama_config import ModelError

from side_by_side import link, real, small, source
from side_by_side.problem import (
    ALONE,
    DEEPSPEED,
    FSDP2,
    HEAD_SIZE,
    KEPT,
    OURS,
    PEERS,
    PLAIN,
    QUANTIZED,
    Problem,
)
from side_by_side.progress import say
from side_by_side.teams import Machine

CONTENDERS = {
    "ours": OURS,
    "kept": KEPT,
    "zero++": QUANTIZED,
    "deepspeed": DEEPSPEED,
    "fsdp2": FSDP2,
    "jit": PLAIN,
    "alone": ALONE,
}
USUAL = ["ours", "kept", "deepspeed", "fsdp2", "jit"]  # All would take over twenty minutes.
PARTS, DTYPES = ["real", "small"], ["bfloat16", "float32"]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=USUAL)
    parser.add_argument(
        "--dtypes", nargs="+", choices=DTYPES, help="the real model takes the first"
    )
    parser.add_argument("--peer-python", default=sys.executable, help="one that has the peers")
    count = whole_number(1)
    add = parser.add_argument_group("the real model").add_argument
    add("--model", default=source.MODEL, help="a Llama's name on Hugging Face, or its folder")
    add("--tokens", type=count, default=2048, help="in a row")
    add("--real-rows", type=count, default=1, help="on each device")
    add("--real-steps", type=count, default=2, help="that are timed, after the first")
    add("--caps", nargs=2, type=count, metavar=("ROOMY", "TIGHT"), help="MiB; the peers set them")
    add("--tries", type=whole_number(0), default=1, help="for each longest row; minutes each")
    add = parser.add_argument_group("the small model").add_argument
    add("--stages", nargs="+", type=int, choices=(2, 3), help="else 3, and 2 in one dtype")
    add("--gigabits", type=float, default=1.0, help="of the slow link; 0 for none")
    add("--rounds", type=count, default=5, help="turns of each contender")
    add("--slow-rounds", type=count, default=1, help="turns on the slow link")
    add("--steps", type=count, default=2, help="in each turn")
    for field in dataclasses.fields(Problem):
        add(f"--{field.name}", type=count, default=field.default)
    args = parser.parse_args()
    if args.width % HEAD_SIZE:
        parser.error(f"--width must be a multiple of the size of a head, {HEAD_SIZE}")
    if not 0 <= args.gigabits < float("inf"):
        parser.error("--gigabits must be a positive number, or 0 to leave the slow link out")
    if sys.platform != "linux":
        parser.error("this needs Linux, to pin processes and to read their memory")
    return args


def find_machine() -> Machine:
    """Asks another process, since this one must not hold the accelerators."""
    code = "import jax, json; d = jax.devices()\n"
    code += "print(json.dumps([d[0].platform, len(d), d[0].device_kind]))"
    answer = subprocess.check_output([sys.executable, "-c", code], text=True)
    machine = Machine(*json.loads(answer.splitlines()[-1]))
    return machine._replace(devices=2) if machine.platform == "cpu" else machine


def obstacle(contender: str, machine: Machine, python: str) -> str | None:
    if contender not in PEERS:
        return None
    if machine.platform == "tpu":
        return "it does not run on TPUs"
    code = f"import importlib.util as u; exit(not u.find_spec({PEERS[contender]!r}))"
    if subprocess.run([python, "-c", code], check=False).returncode:
        return "the `peers` group is not installed"
    return None


def has_bfloat16(cpuinfo: str) -> bool:
    """By the flags of x86 and of Arm."""
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(cpuinfo.split())


def usable_dtypes(asked: list[str] | None, machine: Machine, cpuinfo: str) -> list[str]:
    if asked or machine.platform != "cpu" or has_bfloat16(cpuinfo):
        return asked or DTYPES
    print(
        "bfloat16 is left out: this CPU has no instructions for it, and PyTorch's emulation takes "
        "many times as long as float32. --dtypes bfloat16 runs it all the same."
    )
    return ["float32"]


def main() -> None:
    args, machine = parse(), find_machine()
    try:
        folder = source.folder_of(args.model) if "real" in args.parts else None
    except ModelError as error:
        sys.exit(f"{error}\nName another with --model, or leave it out with --parts small.")
    # The namespace has no way out, so the program starts again with the model's folder.
    isolated = machine.platform == "cpu" and link.isolate(*[f"--model={folder}"] * bool(folder))
    print(f"{machine.devices} x {machine.name}")
    if not isolated:
        print(
            "No slow link and no count of bytes: they need a CPU run and `unshare`, `ip` and `tc`."
        )
    args.dtypes = usable_dtypes(args.dtypes, machine, Path("/proc/cpuinfo").read_text())
    contenders = []
    for contender in dict.fromkeys(CONTENDERS[name] for name in args.contenders):
        if reason := obstacle(contender, machine, args.peer_python):
            print(f"{contender} is left out: {reason}.")
        else:
            contenders.append(contender)
    if not contenders:
        sys.exit("No contender can run here.")
    outcomes = [real.run(contenders, machine, folder, args)] if folder else []
    outcomes += [small.run(contenders, machine, isolated, args)] if "small" in args.parts else []
    say("Done")
    print(*sorted({x for versions, _ in outcomes for x in versions}), sep="\n")
    if failures := [x for _, found in outcomes for x in found]:
        sys.exit(f"The losses disagree: {', '.join(failures)}.")


if __name__ == "__main__":
    main()
