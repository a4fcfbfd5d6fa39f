"""Reads the text of a compiled program: its instructions, in the order of the schedule."""

import functools
import math
import re
from typing import NamedTuple

import numpy as np

_HEADER = re.compile(r"(ENTRY )?%(\S+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\]")
_CALLEES = re.compile(r"\b(body|condition|calls|to_apply|\w+_computations?)=(\{[^}]*\}|%[\w.-]+)")
_NAME = re.compile(r"%([\w.-]+)")
_IOTA = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"


class Instruction(NamedTuple):
    is_root: bool
    name: str
    type: str
    opcode: str
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return _NAME.findall(self.arguments)

    @property
    def callees(self) -> list[tuple[str, str]]:
        """The computations that it runs, each after its role, such as "body"."""
        found = _CALLEES.findall(self.attributes.partition("backend_config=")[0])
        return [(role, name) for role, names in found for name in _NAME.findall(names)]

    @property
    def arrays(self) -> list[tuple[str, float]]:
        """The dtype and the bytes of each array that it returns."""
        return [
            (dtype, math.prod(_numbers(dims)) * _bits(dtype) / 8)
            for dtype, dims in _ARRAY.findall(self.type)
        ]

    @property
    def group(self) -> tuple[int, ...] | None:
        """The first group of devices in a collective, by their places on the mesh. None is all."""
        text = self.attributes.partition("replica_groups=")[2]
        if listed := re.match(r"\{\{([\d,]+)\}", text):
            return _numbers(listed[1])
        if iota := re.match(r"\[\d+,(\d+)\]<=" + _IOTA, text):
            return tuple(_iota(iota[2], iota[3])[: int(iota[1])])
        if mesh := re.match(r"mesh\[(.*?)\](.*?)\{(.*?)\}", text):
            return _mesh_group(*mesh.groups())
        if text and not text.startswith("{}"):
            raise NotImplementedError(f"Cannot read the replica groups of %{self.name}: {text:.80}")
        return None

    @property
    def pairs(self) -> list[tuple[int, ...]]:
        """The source and the target of each transfer in a permute."""
        text = self.attributes.partition("source_target_pairs={")[2].partition("}}")[0]
        return list(map(_numbers, re.findall(r"\d+,\d+", text)))


Computation = dict[str, Instruction]


class Module:
    """A program's computations by name, each with its instructions by name."""

    def __init__(self, text: str):
        self.computations: dict[str, Computation] = {}
        self.entry = current = ""
        # A kernel's attributes hold JSON, which may go on for several lines.
        for line in re.sub(r'\n(?="|\}\S)', "", text).splitlines():
            if header := _HEADER.match(line):
                current = header[2]
                self.computations[current] = {}
                self.entry = current if header[1] else self.entry
            elif match := _INSTRUCTION.match(line):
                root, *fields = match.groups("")
                self.computations[current][match[2]] = Instruction(bool(root), *fields)
        self.computes = functools.cache(self._computes)

    def _computes(self, instruction: Instruction) -> bool:
        """Whether it is or contains a matmul, a convolution or a kernel."""
        if instruction.opcode == "custom-call":
            return bool(re.search('target="(__cu|__gpu|tpu_custom|mosaic)', instruction.attributes))
        return instruction.opcode in ("dot", "convolution", "ragged-dot") or any(
            self.computes(inner)
            for _, callee in instruction.callees
            for inner in self.computations[callee].values()
        )

    def trips(self, loop: Instruction, caller: Computation) -> int | None:
        """How often a `while` runs, if that is fixed."""
        if known := re.search(r'known_trip_count":\{"n":"(\d+)', loop.attributes):
            return int(known[1])
        # The TPU compiler drops that note, so follow the counter: its limit, start and step.
        condition, body = (self.computations[dict(loop.callees)[r]] for r in ("condition", "body"))
        test = _root(condition)
        if test.opcode != "compare" or "direction=LT" not in test.attributes:
            return None
        (counter, offset), (variable, limit) = (_affine(condition, x) for x in test.operands)
        state, results = caller[loop.operands[0]], _root(body)
        if counter is None or counter < 0 or {state.opcode, results.opcode} != {"tuple"}:
            return None
        (source, start), (same, step) = (
            _affine(caller, state.operands[counter]),
            _affine(body, results.operands[counter]),
        )
        if variable is not None or source is not None or same != counter or step <= 0:
            return None
        return max(-((start + offset - limit) // step), 0)


def _root(computation: Computation) -> Instruction:
    return next(x for x in computation.values() if x.is_root)


def _affine(computation: Computation, name: str) -> tuple[int | None, int]:
    """Reads a scalar as an element of the loop's state plus a constant.

    The element is None for a plain constant, and -1 for anything that is not such a sum.
    """
    x = computation[name]
    if x.opcode == "constant" and re.fullmatch(r"-?\d+", x.arguments):
        return None, int(x.arguments)
    if x.opcode in ("copy", "bitcast", "convert"):
        return _affine(computation, x.operands[0])
    if x.opcode == "add":
        (a, m), (b, n) = (_affine(computation, operand) for operand in x.operands)
        return (b if a is None else a if b is None else -1), m + n
    index = re.search(r"index=(\d+)", x.attributes)
    if index and computation[x.operands[0]].opcode == "parameter":
        return int(index[1]), 0
    return -1, 0


def _bits(dtype: str) -> int:
    return int(width[0]) if (width := re.search(r"\d+", dtype)) else 8


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(int(number) for number in text.split(",") if number)


def _iota(shape: str, order: str | None) -> np.ndarray:
    ids = np.arange(math.prod(_numbers(shape))).reshape(_numbers(shape))
    return (ids.transpose(_numbers(order)) if order else ids).ravel()


def _mesh_group(axes: str, order: str, used: str) -> tuple[int, ...]:
    """Reads a group given as axes of a mesh. `'x':(2)4` is the 4 of x that follow its first 2."""
    sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", axes)}
    iota = re.search(_IOTA, order)
    ids = _iota(iota[1], iota[2]) if iota else np.arange(math.prod(sizes.values()))
    index = dict.fromkeys(sizes, np.zeros(1, int))
    for name, before, part in re.findall(r"'(\w+)'(?::\((\d+)\)(\d+))?", used):
        count = int(part or sizes[name])
        steps = np.arange(count) * (sizes[name] // int(before or 1) // count)
        index[name] = np.add.outer(index[name], steps).ravel()
    return tuple(ids.reshape(*sizes.values())[np.ix_(*index.values())].ravel())
