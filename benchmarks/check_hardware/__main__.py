"""Checks numbers, memory and speed on the GPUs or TPUs present, or else small on the CPU."""

import argparse
import functools
import pathlib
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import kernels

from check_hardware import agreement, costs, one_chip, workload
from check_hardware.machine import Machine
from check_hardware.results import Report, Result, Status
from check_hardware.runner import Check, Failure, Worker

SECONDS = 440  # With Python's start and end, that is under eight minutes.
# With memory to spare, a budget would keep the gathered weights, and stage 3 would go unchecked.
_AS_WRITTEN = {"activation_memory": None}
SETTINGS: dict[str, workload.Setting] = {
    **{f"stage {stage}": {"stage": stage, **_AS_WRITTEN} for stage in range(4)},
    "offload optimizer": {"stage": 3, "offload": "optimizer", **_AS_WRITTEN},
    "offload all": {"stage": 3, "offload": "all", **_AS_WRITTEN},
}
# Each with its micro-batches.
STEPS: dict[str, tuple[workload.Setting, int]] = {
    "no offload": (SETTINGS["stage 3"], 1),
    "offload optimizer": (SETTINGS["offload optimizer"], 1),
    "offload all, 2 micro-batches": (SETTINGS["offload all"], 2),
    "offload to disk": (SETTINGS["offload all"] | {"offload": "disk"}, 1),
}


def checks_for(machine: Machine) -> list[Check]:
    """What one device can show comes first, in case the time runs out."""

    def check(name: str, fn: Callable[..., Result], *args: Any) -> Check:
        return Check(name, functools.partial(fn, machine, *args))

    # Ballast cannot undo the peak of a TPU's reservation, and needs room on a GPU.
    fresh = not machine.is_cpu and (machine.platform == "tpu" or not machine.is_roomy)

    def memory(*names: str) -> list[Check]:
        found = [check(f"memory: {name}", costs.memory, SETTINGS[name]) for name in names]
        return [x._replace(fresh=fresh) for x in found]

    def speed(*names: str) -> list[Check]:
        return [check(f"speed: {name}", costs.step_time, SETTINGS[name]) for name in names]

    def gathers(name: str) -> list[Check]:
        return [
            check(f"numbers: gather, {name}", agreement.gather, name),
            check(f"speed: gather, {name}", costs.gather_time, name),
        ]

    own, stage_3 = machine.kernels or "reference", SETTINGS["stage 3"]
    codecs = [(f, name) for name in dict.fromkeys([own, "reference"]) for f in kernels.FORMATS]
    checks = [
        *(check(f"numbers: {name}", agreement.training, x) for name, x in SETTINGS.items()),
        check("numbers: bfloat16, 2 micro-batches", agreement.training, stage_3, "bfloat16", 2),
        check("numbers: activations under a budget", agreement.budget),
        *(check(f"step: {name}", one_chip.training, *x) for name, x in STEPS.items()),
        check("step: LoRA on nf4", one_chip.qlora, "nf4", stage_3),
        check("step: LoRA on int8, offloaded", one_chip.qlora, "int8", SETTINGS["offload all"]),
        *(check(f"numbers: {f}, {name}", agreement.codec, f, name) for f, name in codecs),
        *memory("stage 3", "offload optimizer", "offload all"),
        check("memory: offload at two depths", one_chip.depth)._replace(fresh=fresh),
        *speed("stage 3"),
        *(check(f"speed: {f}, {name}", costs.codec_time, f, name) for f, name in codecs),
    ]
    optional = speed("offload optimizer")
    if not machine.kernels:
        checks.append(_skipped("Pallas kernels", "they need a TPU, or a GPU from Hopper on"))
    if machine.count == 1:  # Every stage then holds the same.
        checks.append(_skipped("collectives", "they need more than one device"))
    else:
        quantized = stage_3 | {"quantize_weights": "int8", "quantize_grads": "int8", "kernels": own}
        checks += [check(f"numbers: ZeRO++, {own}", agreement.training, quantized), *gathers(own)]
        if (
            own == "tpu"
        ):  # Late, since a kernel that waits for other chips could leave them hanging.
            checks += gathers("tpu_ring")
        optional += memory("stage 0", "stage 1", "stage 2")
    return checks + [x._replace(optional=True) for x in optional]


def _skipped(name: str, reason: str) -> Check:
    return Check(name, functools.partial(Result, "skipped", reason))


def _revision() -> str:
    command = ["git", "-C", str(pathlib.Path(__file__).parent), "describe", "--always", "--dirty"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or "unknown"
    except OSError:
        return "unknown"


def run(report: Report, args: argparse.Namespace) -> None:
    with Worker(time.monotonic() + args.seconds) as worker:
        try:
            report.machine = machine = worker.start()
        except Failure as failure:
            report.results["start"] = failure.result
            return
        if args.accelerator and machine.is_cpu:
            advice = "JAX sees only the CPU. Install the `cuda` or `tpu` extra; unset JAX_PLATFORMS"
            report.results["start"] = Result("failed", advice)
            return
        every = checks_for(machine)
        checks = [x for x in every if not args.only or any(part in x.name for part in args.only)]
        for part in args.only or []:
            if not any(part in x.name for x in every):
                sys.exit(f"No check has {part!r} in its name. They are {[x.name for x in every]}.")
        optional = set() if args.only else {check.name for check in checks if check.optional}
        for check in checks:
            status: Status = "skipped" if check.name in optional else "not run"
            report.results[check.name] = Result(status, "no time was left. Choose it with --only")
        report.write(args.output)
        print(report.headline, file=sys.stderr)
        for number, (name, result) in enumerate(worker.run(checks), 1):
            if result.status == "not run" and name in optional:
                break
            report.results[name] = result
            report.write(args.output)
            print(f"{number}/{len(checks)} {name}: {result.status}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("check_hardware", description=__doc__)
    add = parser.add_argument
    add("--output", type=pathlib.Path, default="build/hardware.json", help="default: %(default)s")
    add("--only", nargs="+", metavar="WORDS", help="run the checks with these in their names")
    add("--seconds", type=int, default=SECONDS, help="for all checks; default: %(default)s")
    add("--accelerator", action="store_true", help="fail if JAX sees no GPU or TPU")
    args = parser.parse_args(argv)
    if args.seconds < 1:
        parser.error(f"--seconds must be at least 1, got {args.seconds}")
    if args.output.exists() and not args.output.is_file():
        parser.error(f"--output must name a regular file, and {args.output} is none")
    report = Report(_revision())
    try:
        args.output.parent.mkdir(parents=True, exist_ok=True)
        report.write(args.output)
    except OSError as error:
        parser.error(f"Cannot write {args.output}: {error.strerror}. Choose another --output.")
    try:
        run(report, args)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
    report.write(args.output)
    print(f"\n{report.table()}\nThe figures, and the log of each error, are in {args.output}.")
    return 0 if report.ok else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ends the worker too.
    sys.exit(main())
