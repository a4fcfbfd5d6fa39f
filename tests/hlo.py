"""Reads collectives and memory from compiled programs."""

import dataclasses
import math
import re

import jax

_KINDS = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
_COLLECTIVE = re.compile(rf"= (?P<type>.*?) (?P<kind>{_KINDS})(?:-start)?\(")
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\]")
_CALLEE = re.compile(r"(body|condition|calls|to_apply|\w+_computations?)=(\{[^}]*\}|\S+)")

# The CPU's default scheduler hoists every gather, and drops barriers before it schedules.
LEAN = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_disable_hlo_passes": "cse_barrier_expander",
}


@dataclasses.dataclass(frozen=True)
class Collective:
    """One array that a collective returns on each device, `runs` times a step."""

    kind: str
    dtype: str
    elements: int
    runs: int
    group: int

    @property
    def bytes(self):
        bits = int(re.sub(r"\D", "", self.dtype) or 8)
        return self.runs * self.elements * bits // 8


def compile_lean(fn, *args, **jit_options):
    return jax.jit(fn, **jit_options).lower(*args).compile(LEAN)


def collectives(compiled):
    """Lists a program's collectives, with loops multiplied out."""
    bodies, entry = {}, None
    for line in compiled.as_text().splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) .*\{$", line):
            lines = bodies[header[2]] = []
            entry = header[2] if header[1] else entry
        elif line.startswith("  "):
            lines.append(line)

    def visit(name, runs):
        for line in bodies[name]:
            if match := _COLLECTIVE.search(line):
                for dtype, dims in _ARRAY.findall(match["type"]):
                    size = math.prod(int(d) for d in dims.split(",") if d)
                    yield Collective(match["kind"], dtype, size, runs, _group_size(line))
            trips = re.search(r'known_trip_count":\{"n":"(\d+)', line)
            for role, callees in _CALLEE.findall(line):
                for callee in re.findall(r"%([\w.-]+)", callees):
                    yield from visit(
                        callee, runs * (int(trips[1]) if trips and role == "body" else 1)
                    )

    return list(visit(entry, 1))


def _group_size(line):
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", line):
        return listed[1].count(",") + 1
    if iota := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(iota[1])
    if mesh := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", line):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh[1]))
        used = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", mesh[2])
        return math.prod(int(part or sizes[name]) for name, part in used)
    return 0


def traffic(compiled):
    """Bytes returned on each device by kind and dtype, but for all-reduces of scalars."""
    totals = {}
    for c in collectives(compiled):
        if (c.kind, c.elements) != ("all-reduce", 1):
            totals[c.kind, c.dtype] = totals.get((c.kind, c.dtype), 0) + c.bytes
    return totals


def temporaries(compiled):
    return compiled.memory_analysis().temp_size_in_bytes
