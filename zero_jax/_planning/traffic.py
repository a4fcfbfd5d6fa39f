"""The collectives of a compiled program: their bytes on each mesh axis, and their overlap."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from zero_jax._planning import routes
from zero_jax._planning.hlo import Instruction, Module

_KINDS = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")


@dataclasses.dataclass(frozen=True)
class Collective:
    """All the collectives of one kind, dtype and set of axes in a step.

    Attributes:
      kind: XLA's name for them, or "ring" for the TPU kernel.
      dtype: XLA's name for the dtype on the wire.
      axes: The mesh axes that they cross.
      count: How many run in a step.
      traffic: For each of those axes, the bytes that a device sends.
      overlapped: The bytes of those that start before a matmul or a kernel, and end after it.
      exact: False if some are in a branch, or in a loop of unknown length, and are counted once.
    """

    kind: str
    dtype: str
    axes: tuple[str, ...]
    count: int
    traffic: dict[str, int]
    overlapped: int
    exact: bool

    @property
    def bytes(self) -> int:
        return sum(self.traffic.values())


def collectives(text: str, sizes: Mapping[str, int]) -> list[Collective]:
    """Reads a program that was compiled for a mesh of `sizes`. The largest come first."""
    module, groups = Module(text), collections.defaultdict(list)
    for c in _walk(module, module.entry, sizes, runs=1, exact=True, overlaps=False):
        groups[c.kind, c.dtype, c.axes].append(c)
    merged = [
        Collective(
            *key,
            count=sum(c.count for c in group),
            traffic=routes.sum_by_axis((c.traffic for c in group), key[2]),
            overlapped=sum(c.overlapped for c in group),
            exact=all(c.exact for c in group),
        )
        for key, group in groups.items()
    ]
    return sorted((c for c in merged if c.axes), key=lambda c: -c.bytes)


def _walk(
    module: Module, name: str, sizes: Mapping[str, int], runs: int, exact: bool, overlaps: bool
) -> Iterator[Collective]:
    """Yields the collectives in a computation that runs `runs` times, and in its callees."""

    def collective(kind: str, dtype: str, routed: Mapping[str, float], hidden: bool) -> Collective:
        sent = {axis: math.ceil(runs * n) for axis in sizes if (n := routed.get(axis))}
        return Collective(kind, dtype, tuple(sent), runs, sent, sum(sent.values()) * hidden, exact)

    computation = module.computations[name]
    schedule = list(computation.values())
    for position, instruction in enumerate(schedule):
        if _repeats_a_collective(instruction):
            continue
        hidden = overlaps or any(map(module.computes, _while_in_flight(schedule, position)))
        kind = instruction.opcode.removesuffix("-start")
        if kind in _KINDS:
            # A TPU's reduce-scatter is written as a fusion of an all-reduce and a slice.
            kind = "reduce-scatter" if name.startswith("all-reduce-scatter") else kind
            operands: dict[str, float] = collections.defaultdict(float)
            for dtype, size in (a for x in instruction.operands for a in computation[x].arrays):
                operands[dtype] += size
            for dtype, size in operands.items():
                yield collective(kind, dtype, _routed(instruction, kind, size, sizes), hidden)
            continue
        ring = re.search(r"ring_over\[(.*?)\]", instruction.attributes)
        if ring and "tpu_custom_call" in instruction.attributes:
            spans = {axis: n for axis, n in sizes.items() if axis in ring[1].split(",")}
            for dtype, size in instruction.arrays[1:]:  # The slots that it gathers into.
                yield collective("ring", dtype, routes.sent("all-gather", size, spans), False)
        trips = module.trips(instruction, computation) if instruction.opcode == "while" else 1
        certain = exact and trips is not None and instruction.opcode != "conditional"
        for _, callee in instruction.callees:
            times = runs * (1 if trips is None else trips)
            yield from _walk(module, callee, sizes, times, certain, hidden)


def _repeats_a_collective(instruction: Instruction) -> bool:
    """A TPU writes an asynchronous collective again in every fusion that it advances in."""
    return (
        instruction.name.startswith("async-collective-done")
        or instruction.opcode in ("async-update", "async-done")
        or any(callee.startswith("async_collective_fusion") for _, callee in instruction.callees)
    )


def _while_in_flight(schedule: Sequence[Instruction], position: int) -> Iterator[Instruction]:
    """What is scheduled between the start of an asynchronous instruction and its end."""
    start = schedule[position]
    fused = start.name.startswith("async-collective-start")
    if fused or start.opcode.endswith("-start"):
        for later in schedule[position + 1 :]:
            if fused and later.name.startswith("async-collective-done"):
                return
            if later.opcode.endswith("-done") and start.name in later.operands:
                return
            yield later


def _routed(
    instruction: Instruction, kind: str, operand: float, sizes: Mapping[str, int]
) -> Mapping[str, float]:
    names, shape = list(sizes), tuple(sizes.values())
    if kind == "collective-permute":
        sent: dict[str, float] = collections.defaultdict(float)
        for pair in instruction.pairs:
            crossed = [
                n for n, (a, b) in zip(names, np.unravel_index(pair, shape), strict=True) if a != b
            ]
            for axis in crossed[:1]:
                sent[axis] += operand / math.prod(shape)
        return sent
    group = instruction.group or range(math.prod(shape))
    spans = {n: len(set(at)) for n, at in zip(names, np.unravel_index(group, shape), strict=True)}
    return routes.sent(kind, operand * (len(group) if kind == "all-gather" else 1), spans)
