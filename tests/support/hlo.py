"""Reads collectives and memory from compiled programs."""

import dataclasses
import re

import jax

from zero_jax._planning.hlo import Module

_KINDS = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")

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
        return self.runs * self.elements * _bits(self.dtype) // 8


def compile_lean(fn, *args, **jit_options):
    return jax.jit(fn, **jit_options).lower(*args).compile(LEAN)


def collectives(compiled):
    """Lists a program's collectives, with loops multiplied out."""
    module = Module(compiled.as_text())

    def visit(name, runs):
        for x in module.computations[name].values():
            if (kind := x.opcode.removesuffix("-start")) in _KINDS:
                # The start of an asynchronous one returns its operands too.
                has_operands = x.opcode in ("all-gather-start", "reduce-scatter-start")
                for dtype, size in x.arrays[len(x.arrays) // 2 * has_operands :]:
                    yield Collective(
                        kind, dtype, int(8 * size) // _bits(dtype), runs, x.group or ()
                    )
            trips = x.opcode == "while" and module.trips(x, module.computations[name])
            for role, callee in x.callees:
                yield from visit(callee, runs * (trips if trips and role == "body" else 1))

    return list(visit(module.entry, 1))


def _bits(dtype):
    return int(re.sub(r"\D", "", dtype) or 8)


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
