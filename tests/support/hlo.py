"""Reads collectives and memory from compiled programs."""

import dataclasses
import math
import re

import jax
import numpy as np

_KINDS = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
_COLLECTIVE = re.compile(rf"= (?P<type>.*?) (?P<kind>{_KINDS})(?:-start)?\(")
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\]")
_IOTA = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"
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
    members: tuple  # The positions in the mesh of the devices in the first group.

    @property
    def group(self):
        return len(self.members)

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
                    yield Collective(match["kind"], dtype, size, runs, _members(line))
            trips = re.search(r'known_trip_count":\{"n":"(\d+)', line)
            for role, callees in _CALLEE.findall(line):
                for callee in re.findall(r"%([\w.-]+)", callees):
                    yield from visit(
                        callee, runs * (int(trips[1]) if trips and role == "body" else 1)
                    )

    return list(visit(entry, 1))


def _members(line):
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", line):
        return _numbers(listed[1])
    if iota := re.search(r"replica_groups=\[\d+,(\d+)\]<=" + _IOTA, line):
        return tuple(_iota(iota[2], iota[3])[: int(iota[1])])
    if mesh := re.search(r"replica_groups=mesh\[(.*?)\](.*?)\{(.*?)\}", line):
        sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", mesh[1])}
        order = re.search(_IOTA, mesh[2])
        ids = _iota(*order.groups()) if order else np.arange(math.prod(sizes.values()))
        index = dict.fromkeys(sizes, np.zeros(1, int))
        for name, before, part in re.findall(r"'(\w+)'(?::\((\d+)\)(\d+))?", mesh[3]):
            count = int(part or sizes[name])
            steps = np.arange(count) * (sizes[name] // int(before or 1) // count)
            index[name] = np.add.outer(index[name], steps).ravel()
        return tuple(ids.reshape(*sizes.values())[np.ix_(*index.values())].ravel())
    return ()


def _iota(shape, order):
    ids = np.arange(math.prod(_numbers(shape))).reshape(_numbers(shape))
    return (ids.transpose(_numbers(order)) if order else ids).ravel()


def _numbers(text):
    return tuple(map(int, text.split(",")))


def bytes_between_hosts(compiled, per_host):
    """The bytes from other hosts, for each device, if each collective is routed at its best.

    That is, a value enters a host once, and terms are summed before they leave one.
    """
    total = 0
    for c in collectives(compiled):
        assert c.members, f"cannot tell where this goes: {c}"
        hosts = len({member // per_host for member in c.members})
        whole = c.bytes * {"reduce-scatter": c.group, "all-reduce": 2}.get(c.kind, 1)
        total += whole * (hosts - 1) / c.group
    return total


def traffic(compiled):
    """Bytes returned on each device by kind and dtype, but for all-reduces of scalars."""
    totals = {}
    for c in collectives(compiled):
        if (c.kind, c.elements) != ("all-reduce", 1):
            totals[c.kind, c.dtype] = totals.get((c.kind, c.dtype), 0) + c.bytes
    return totals


def temporaries(compiled):
    return compiled.memory_analysis().temp_size_in_bytes
