"""Trains one Llama with zero_jax, DeepSpeed, FSDP2 and plain `jit`, in turns, and compares them.

On a CPU each has two processes of one core, which talk through gloo. With GPUs or TPUs, each uses
all of this machine's. DeepSpeed and FSDP2 need the `peers` group, and do not run on TPUs.
"""

import argparse
import dataclasses
import json
import subprocess
import sys

from arguments import whole_number

from side_by_side import link, results
from side_by_side.problem import (
    ALONE,
    DEEPSPEED,
    FSDP2,
    HEAD_SIZE,
    OURS,
    PEERS,
    PLAIN,
    QUANTIZED,
    Entry,
    Problem,
)
from side_by_side.results import Record
from side_by_side.teams import Machine, Team

CONTENDERS = {
    "ours": OURS,
    "zero++": QUANTIZED,
    "deepspeed": DEEPSPEED,
    "fsdp2": FSDP2,
    "jit": PLAIN,
    "alone": ALONE,
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--stages", nargs="+", type=int, choices=(2, 3), default=[3, 2])
    dtypes = ["bfloat16", "float32"]
    parser.add_argument("--dtypes", nargs="+", choices=dtypes, default=dtypes)
    parser.add_argument("--gigabits", type=float, default=1.0, help="of the slow link; 0 for none")
    parser.add_argument("--rounds", type=whole_number(1), default=5, help="turns of each contender")
    parser.add_argument("--steps", type=whole_number(1), default=2, help="in each turn")
    parser.add_argument("--peer-python", default=sys.executable, help="one that has the peers")
    for field in dataclasses.fields(Problem):
        parser.add_argument(f"--{field.name}", type=whole_number(1), default=field.default)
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


def compete(
    entries: list[Entry],
    machine: Machine,
    links: list[float | None],
    isolated: bool,
    args: argparse.Namespace,
) -> dict[str, Record]:
    problem = Problem(**{x.name: getattr(args, x.name) for x in dataclasses.fields(Problem)})
    records = {entry.contender: Record() for entry in entries}
    teams: dict[Entry, Team] = {}

    def ready(entry: Entry) -> Team:
        if entry not in teams:
            if machine.platform != "cpu":  # An accelerator serves one contender at a time.
                dismiss()
            python = args.peer_python if entry.contender in PEERS else sys.executable
            teams[entry] = Team(python, problem, entry, machine)
            records[entry.contender].warm_up(teams[entry].take(results.COMPARED_STEPS))
        return teams[entry]

    def dismiss() -> None:
        while teams:
            teams.popitem()[1].close()

    try:
        for rate in links:
            if isolated:
                link.limit(rate)
            for _ in range(args.rounds):
                for entry in entries:
                    team, before = ready(entry), link.bytes_so_far()
                    turn = team.take(args.steps)
                    wire = link.bytes_so_far() - before if isolated else None
                    records[entry.contender].add(rate, turn, wire)
    finally:
        dismiss()
    return records


def main() -> None:
    args, machine = parse(), find_machine()
    isolated = machine.platform == "cpu" and link.isolate()
    print(f"{machine.devices} x {machine.name}")
    if not isolated:
        print(
            "No slow link and no count of bytes: they need a CPU run and `unshare`, `ip` and `tc`."
        )
    contenders = []
    for contender in dict.fromkeys(CONTENDERS[name] for name in args.contenders):
        if reason := obstacle(contender, machine, args.peer_python):
            print(f"{contender} is left out: {reason}.")
        else:
            contenders.append(contender)
    if not contenders:
        sys.exit("No contender can run here.")
    links: list[float | None] = [None, args.gigabits] if isolated and args.gigabits else [None]
    versions, failures = set(), []
    for stage in args.stages:
        for dtype in args.dtypes:
            entries = [Entry(contender, stage, dtype) for contender in contenders]
            records = compete(entries, machine, links, isolated, args)
            print(f"\nStage {stage}, {dtype}", "", *results.table(records), sep="\n", flush=True)
            versions |= {record.version for record in records.values()}
            failures += [
                f"{x} (stage {stage}, {dtype})" for x in results.disagreements(records, dtype)
            ]
    print("", *sorted(versions), sep="\n")
    if failures:
        sys.exit(f"The losses disagree: {', '.join(failures)}.")


if __name__ == "__main__":
    main()
