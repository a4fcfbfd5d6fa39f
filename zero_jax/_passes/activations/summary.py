"""What was done to a program's activations, in the terms of the user's source."""

import collections
import dataclasses
import sysconfig
from collections.abc import Iterable

import jax
from jax.extend.core import Var

from zero_jax._core.units import size
from zero_jax._jaxpr.interpret import aval_of
from zero_jax._jaxpr.primitives import operation_of
from zero_jax._jaxpr.subjaxprs import Construct, construct_of
from zero_jax._passes.activations.costs import Choice, Costs
from zero_jax._passes.activations.facts import elements
from zero_jax._passes.activations.liveness import recomputation
from zero_jax._passes.activations.operations import MATMULS
from zero_jax._passes.activations.outline import Block
from zero_jax._passes.activations.program import Node

_LARGEST = 5
_LIBRARIES = (
    *{sysconfig.get_path(x) for x in ("purelib", "platlib", "stdlib")},
    *(x.rpartition(n)[0] + n for n, x in [("zero_jax", __file__), ("jax", jax.__file__)]),
)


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
      extra_flops: The FLOPs that were added, as a share of the function's own.
      recomputed: The results of matmuls that the backward pass computes again.
      tiled: The largest array of each region that runs in tiles.
      offloaded: What waits for the backward pass in host memory.
      largest: What takes the most at the peak.
      kept: The bytes of the weights that are gathered once for the whole step.
    """

    budget: int
    as_written: int
    estimate: int
    extra_flops: float = 0
    recomputed: tuple[Tensor, ...] = ()
    tiled: tuple[Tensor, ...] = ()
    offloaded: tuple[Tensor, ...] = ()
    largest: tuple[Tensor, ...] = ()
    kept: int = 0

    @property
    def fits(self) -> bool:
        return self.estimate <= self.budget

    def changes(self) -> str:
        """What was done, in a sentence. Empty if nothing was."""
        found = {
            "recomputed": self.estimate - self.kept < self.as_written,
            "tiled": self.tiled,
            "offloaded": self.offloaded,
        }
        if not (done := [name for name, x in found.items() if x]):
            return ""
        listed = " and ".join(filter(None, [", ".join(done[:-1]), done[-1]]))
        return (
            f"Activations are {listed}, which brings temporaries from about {size(self.as_written)} "
            f"to {size(self.estimate - self.kept)} for {self.extra_flops:.0%} more FLOPs."
        )

    def shortfall(self) -> str:
        lines = (f"{x.type} from {x.source}, {x.note}: {size(x.bytes)}" for x in self.largest)
        return (
            f"The temporaries cannot be brought under {size(self.estimate)} on each device, and the "
            f"budget is {size(self.budget)}. The largest are {'; '.join(lines) or 'the gradients'}."
        )


def summarize(costs: Costs, choice: Choice, budget: int) -> Activations:
    program, operations, context = costs.program, costs.operations, costs.operations.context
    (peak, total), plain = costs.of(choice), costs.of(Choice())

    def tensors(found: Iterable[tuple[Var, int, str]]) -> tuple[Tensor, ...]:
        sizes: dict[tuple[str, str, str], int] = collections.Counter()
        for var, n, note in found:
            aval = aval_of(var)
            kind = f"{aval.dtype}[{', '.join(map(str, aval.shape))}]"
            sizes[_source(program.origin(var)), kind, note] += n
        ranked = sorted(sizes.items(), key=lambda item: -item[1])
        return tuple(Tensor(source, kind, n, note) for (source, kind, note), n in ranked if n)

    recomputed, offloaded, tiled = [], [], []
    for scope, times in program.root.runs():
        for part in costs.outline.parts(scope, choice.span):
            if isinstance(part, Block):
                again = recomputation(costs.inside(part.units, choice), choice.saved)[1]
                results = [x for step in again for x in step.writes]
                recomputed += [
                    (x, times * operations.size(x), "")
                    for x in results
                    if operation_of(program.producer[x].eqn) in MATMULS
                ]
            is_remat = isinstance(part, Node) and construct_of(part.eqn) is Construct.REMAT
            if choice.offloads and (is_remat or isinstance(part, Block)):
                offloaded += [
                    (x, times * operations.size(x), "") for x in costs.boundary(part.reads)
                ]
    for region, tiling in choice.tilings.items():
        largest = max(
            (x for node in region.nodes for x in node.writes if not operations.is_weight(x)),
            key=lambda x: (elements(x), operation_of(program.producer[x].eqn) in MATMULS),
        )
        note = " by ".join(f"{size} of {axis.length}" for axis, size in tiling.loops)
        tiled.append((largest, operations.size(largest), f"tiles of {note}"))
    own = plain.total.flops + plain.total.backward + plain.total.recomputed
    return Activations(
        budget,
        plain.peak.bytes + context.reserved,
        peak.bytes + context.reserved,
        max((total.flops + total.backward + total.recomputed) / max(own, 1) - 1, 0),
        *map(tensors, (recomputed, tiled, offloaded)),
        tensors((x, n, role.value) for (x, role), n in peak.buffers.items() if n)[:_LARGEST],
    )


def _source(node: Node | None) -> str:
    """The innermost frame that is in no installed library, or else in none of JAX's."""
    eqns = (node.eqn, *node.callers) if node else ()
    tracebacks = [eqn.source_info.traceback for eqn in eqns if eqn.source_info.traceback]
    for frame in (frame for traceback in tracebacks for frame in traceback.frames):
        if not frame.file_name.startswith((*_LIBRARIES, "<frozen")):
            return f"{frame.file_name.rpartition('/')[2]}:{frame.line_num} ({frame.function_name})"
    return jax.extend.source_info_util.summarize(eqns[0].source_info) if eqns else "an argument"
