"""What was done to a program's activations, in the terms of the user's source."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import Var

from zero_jax._core.units import size
from zero_jax._jaxpr.frames import INSTALLED, user_frame
from zero_jax._jaxpr.interpret import aval_of
from zero_jax._jaxpr.primitives import MATMULS, operation_of
from zero_jax._jaxpr.subjaxprs import Construct, construct_of
from zero_jax._passes.activations.costs import Choice, Costs, Estimate
from zero_jax._passes.activations.facts import elements
from zero_jax._passes.activations.liveness import recomputation
from zero_jax._passes.activations.outline import Block
from zero_jax._passes.activations.program import Node, Program

_LARGEST = 5


@dataclasses.dataclass(frozen=True)
class Tensor:
    """The arrays of one type that one line of the user's code makes.

    Attributes:
      source: The file, line and function.
      type: The dtype and the global shape.
      bytes: What they take on each device.
      note: What is done with them, or why they are there.
    """

    source: str
    type: str
    bytes: int
    note: str


@dataclasses.dataclass(frozen=True)
class Activations:
    """How a function's temporaries were fitted. Sizes are estimates of the bytes on each device.

    Attributes:
      budget: What they may take.
      as_written: What they would have taken.
      estimate: What they take.
      fits: Whether the budget is met.
      extra_flops: The FLOPs that were added, as a share of the function's own. It is negative
        if more were skipped, as a mask hides their results.
      recomputed: The results of matmuls that the backward pass computes again.
      tiled: The largest array of each region that runs in tiles.
      offloaded: What waits for the backward pass in host memory.
      largest: What takes the most at the peak.
      kept: The bytes of the weights that are gathered once for the whole step.
      groups: For each `scan` under nested checkpoints, the layers in a group.
    """

    budget: int
    as_written: int
    estimate: int
    fits: bool
    extra_flops: float = 0
    recomputed: tuple[Tensor, ...] = ()
    tiled: tuple[Tensor, ...] = ()
    offloaded: tuple[Tensor, ...] = ()
    largest: tuple[Tensor, ...] = ()
    kept: int = 0
    groups: tuple[int, ...] = ()

    def changes(self) -> str:
        """What was done, in a sentence. Empty if nothing was."""
        left = self.estimate - self.kept
        if left >= self.as_written:
            return ""
        again = (
            f"recomputed in groups of {max(self.groups)} layers" if self.groups else "recomputed"
        )
        done = [again, *["tiled"] * bool(self.tiled), *["offloaded"] * bool(self.offloaded)]
        listed = " and ".join(filter(None, [", ".join(done[:-1]), done[-1]]))
        change = f"{abs(self.extra_flops):.0%} {'fewer' if self.extra_flops < 0 else 'more'}"
        return (
            f"Activations are {listed}, which brings temporaries from about "
            f"{size(self.as_written)} to {size(left)} for {change} FLOPs."
        )

    def shortfall(self) -> str:
        lines = (f"{x.type} from {x.source}, {x.note}: {size(x.bytes)}" for x in self.largest)
        return (
            f"The temporaries cannot be brought under {size(self.estimate)} on each device, and "
            f"the budget is {size(self.budget)}. The largest: {'; '.join(lines) or 'gradients'}."
        )


def summarize(costs: Costs, choice: Choice, budget: int, plain: Estimate) -> Activations:
    """`plain` is the estimate of the function as it was written."""
    context, (peak, total) = costs.operations.context, costs.of(choice)
    estimate = peak.bytes + context.reserved
    # A caller who asked for a size may have counted the gradients as model state.
    needed = costs.of(choice, with_gradients=False).peak.bytes if context.is_strict else estimate
    before, after = (x.flops + x.backward + x.recomputed for x in (plain.total, total))
    tensors = functools.partial(_tensors, costs.program)
    return Activations(
        budget,
        as_written=plain.peak.bytes + context.reserved,
        estimate=estimate,
        fits=needed <= budget,
        extra_flops=(after - before) / max(before, 1),
        recomputed=tensors(_recomputed(costs, choice)),
        tiled=tensors(_tiled(costs, choice)),
        offloaded=tensors(_offloaded(costs, choice)),
        largest=tensors((x, n, role.value) for (x, role), n in peak.buffers.items())[:_LARGEST],
        groups=tuple(choice.nested.values()),
    )


# A variable, its bytes on each device, and a note.
_Entry = tuple[Var, int, str]


def _parts(costs: Costs, choice: Choice) -> Iterator[tuple[Any, int]]:
    for scope, times in costs.program.root.runs():
        yield from ((part, times) for part in costs.outline.parts(scope, choice.span))


def _is_matmul(program: Program, var: Var) -> bool:
    return operation_of(program.producer[var].eqn) in MATMULS


def _recomputed(costs: Costs, choice: Choice) -> Iterator[_Entry]:
    for part, times in _parts(costs, choice):
        steps = costs.steps(part.units, choice) if isinstance(part, Block) else []
        for step in recomputation(steps, choice.saved)[1]:
            yield from (
                (x, times * n, "") for x, n in step.writes.items() if _is_matmul(costs.program, x)
            )


def _tiled(costs: Costs, choice: Choice) -> Iterator[_Entry]:
    for region, tiling in choice.tilings.items():
        values = (
            x for node in region.nodes for x in node.writes if not costs.operations.is_weight(x)
        )
        largest = max(values, key=lambda x: (elements(x), _is_matmul(costs.program, x)))
        sizes = " by ".join(f"{size} of {axis.length}" for axis, size in tiling.loops)
        yield largest, costs.operations.size(largest), f"tiles of {sizes}"


def _offloaded(costs: Costs, choice: Choice) -> Iterator[_Entry]:
    for part, times in _parts(costs, choice) if choice.offloads else ():
        is_remat = (
            isinstance(part, Node) and part.is_open and construct_of(part.eqn) is Construct.REMAT
        )
        for var in costs.offloaded(part) if is_remat or isinstance(part, Block) else ():
            yield var, times * costs.operations.size(var), ""


def _tensors(program: Program, entries: Iterable[_Entry]) -> tuple[Tensor, ...]:
    """Adds up the entries of each line, largest first."""
    sizes: collections.Counter[tuple[str, str, str]] = collections.Counter()
    source = functools.cache(_source)
    for var, n, note in (entry for entry in entries if entry[1]):
        kind = f"{aval_of(var).dtype}[{', '.join(map(str, aval_of(var).shape))}]"
        sizes[source(program.origin(var)), kind, note] += n
    return tuple(Tensor(line, kind, n, note) for (line, kind, note), n in sizes.most_common())


def _source(node: Node | None) -> str:
    """The innermost frame that is in no installed library, or else in none of JAX's."""
    if node is None:
        return "an argument"
    for eqn in (node.eqn, *node.callers):
        if frame := user_frame(eqn, INSTALLED):
            return f"{Path(frame.file_name).name}:{frame.line_num} ({frame.function_name})"
    return source_info_util.summarize(node.eqn.source_info)
