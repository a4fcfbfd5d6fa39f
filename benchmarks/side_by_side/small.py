"""The contest on the small model, where communication weighs the most."""

import argparse
import dataclasses
import sys

from side_by_side import link, results
from side_by_side.problem import KEPT, PEERS, Entry, Problem
from side_by_side.progress import say
from side_by_side.results import Record
from side_by_side.teams import Machine, Team
from side_by_side.worker import Job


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
            teams[entry] = Team(python, Job(problem, entry), machine)
            say(f"{entry.contender} compiles, and takes its first steps")
            records[entry.contender].warm_up(teams[entry].take(results.COMPARED_STEPS))
        return teams[entry]

    def dismiss() -> None:
        while teams:
            teams.popitem()[1].close()

    try:
        for rate in links:
            if isolated:
                link.limit(rate)
            # A slow link takes long, and gives nearly the same time in each step.
            for i in range(args.rounds if rate is None else args.slow_rounds):
                say(f"Round {i + 1} at {'full speed' if rate is None else f'{rate:g} Gbit/s'}")
                for entry in entries:
                    team, before = ready(entry), link.bytes_so_far()
                    turn = team.take(args.steps)
                    wire = link.bytes_so_far() - before if isolated else None
                    records[entry.contender].add(rate, turn, wire)
    finally:
        dismiss()
    return records


def run(
    contenders: list[str], machine: Machine, isolated: bool, args: argparse.Namespace
) -> tuple[set[str], list[str]]:
    """Prints a table for each setting. Returns the versions, and whose losses disagree."""
    links: list[float | None] = [None, args.gigabits] if isolated and args.gigabits else [None]
    versions, failures = set(), []
    for stage in args.stages or (3, 2):
        for dtype in args.dtypes if args.stages or stage == 3 else args.dtypes[:1]:
            say(title := f"The small model, stage {stage}, {dtype}")
            entries = [Entry(contender, stage, dtype) for contender in contenders]
            entries = [x for x in entries if stage == 3 or x.contender != KEPT]
            records = compete(entries, machine, links, isolated, args)
            print("", title, "", *results.table(records), "", sep="\n", flush=True)
            versions |= {record.version for record in records.values()}
            failures += [
                f"{x} (stage {stage}, {dtype})" for x in results.disagreements(records, dtype)
            ]
    return versions, failures
