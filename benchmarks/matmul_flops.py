"""Counts the FLOPs of a compiled program's matmuls. XLA's own count takes each loop once."""

import math
import re

from zero_jax._planning.hlo import Computation, Instruction, Module

# As a `dot` writes them, or the configuration of a call to cuBLAS.
_CONTRACTED = re.compile(r'lhs_contracting_dims=\{(.*?)\}|"lhs_contracting_dimensions":\[(.*?)\]')


def matmul_flops(text: str) -> int:
    """Those of one device, with loops multiplied out."""
    module = Module(text)

    def within(name: str) -> int:
        computation, total = module.computations[name], 0
        for x in computation.values():
            trips = module.trips(x, computation) if x.opcode == "while" else 1
            if trips is None:
                raise ValueError(f"The loop {x.name} has no fixed length.")
            total += _own(x, computation) + trips * sum(within(name) for _, name in x.callees)
        return total

    return within(module.entry)


def _own(instruction: Instruction, computation: Computation) -> int:
    if not (found := _CONTRACTED.search(instruction.attributes)):
        return 0
    left = _shape(computation[instruction.operands[0]])
    depth = math.prod(left[int(dim)] for dim in re.findall(r"\d+", found[1] or found[2] or ""))
    return 2 * depth * math.prod(_shape(instruction))


def _shape(instruction: Instruction) -> list[int]:
    """That of its first result."""
    return list(map(int, re.findall(r"\d+", instruction.type.partition("[")[2].partition("]")[0])))
