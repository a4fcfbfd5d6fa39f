"""`report`: what a real step holds, what it sends, and where it fell back."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from zero_jax._core.units import size
from zero_jax._grad.microbatches.rules import RuleNote
from zero_jax._jaxpr.subjaxprs import notes_in
from zero_jax._passes.activations.summary import Activations
from zero_jax._passes.gather.fallbacks import Fallback, GatheredAtUse
from zero_jax._planning import jitting, leaves, routes, traffic
from zero_jax._planning.activations import activation_sections
from zero_jax._planning.display import Result, Table, by_axis
from zero_jax._planning.memory import Memory
from zero_jax._step.api import Step
from zero_jax._zero import Zero


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Result):
    """What a compiled step does. Sizes are bytes on each device.

    Attributes:
      leaves: Each array in the arguments: `.name`, `.role`, `.shape`, `.dtype`, `.spec`, `.bytes`,
        `.offloaded` and `.why_whole`.
      fallbacks: Each use of weights that was left to the compiler: `.weights`, `.operation` and
        `.effect`.
      collectives: Grouped by `.kind`, `.dtype` and `.axes`, with their `.count`, the `.bytes` that
        a device sends, those that are `.overlapped`, and whether the count is `.exact`.
      traffic: For each mesh axis, the bytes that a device sends in a step.
      memory: The `.peak`, made of `.arguments`, `.outputs`, `.temporaries` and `.code`, and
        what is offloaded: `.host` and `.host_temporaries`.
      accumulation: For each use of `microbatches=`, the rule by which their losses make one.
      activations: For each call that has a budget, what was `.recomputed`, `.tiled` and
        `.offloaded` to meet its `.budget`, the `.extra_flops`, and the `.largest` tensors left.
        `.groups` has the layers in a group, for each `scan` under nested checkpoints.
      is_on_disk: Whether what is offloaded lies in files. The figures are then those of the same
        step as one program, with host memory standing for the disk.
      frozen: The whole size of the weights that a later argument or a closure gave, and that are
        gathered at use too.
    """

    leaves: list[leaves.LeafReport]
    fallbacks: list[Fallback]
    collectives: list[traffic.Collective]
    traffic: dict[str, int]
    memory: Memory
    accumulation: Sequence[str] = ()
    activations: Sequence[Activations] = ()
    is_on_disk: bool = False
    frozen: int = 0

    @property
    def overlap(self) -> float:
        """The share of the traffic that the schedule runs beside a matmul or a kernel."""
        return sum(c.overlapped for c in self.collectives) / max(sum(self.traffic.values()), 1)

    def to_dict(self) -> dict[str, Any]:
        result: dict[str, Any] = dataclasses.asdict(self) | {"overlap": self.overlap}
        result["memory"]["peak"] = self.memory.peak
        for fields, collective in zip(result["collectives"], self.collectives, strict=True):
            fields["bytes"] = collective.bytes
        return result

    def _sections(self) -> list[Table | str]:
        tier = "disk" if self.is_on_disk else "host"
        arrays = [
            (
                leaf.name,
                f"{leaf.dtype}[{', '.join(map(str, leaf.shape))}]",
                ", ".join("+".join(axes) or "-" for axes in leaf.spec),
                size(leaf.bytes) + f" on {tier}" * leaf.offloaded,
                leaf.why_whole or "",
            )
            for leaf in self.leaves
        ]
        fallbacks = [(", ".join(f.weights), f.operation, f.effect) for f in self.fallbacks]
        sent = [
            (
                c.kind,
                c.dtype,
                "+".join(c.axes),
                f"{c.count}{'' if c.exact else '?'}",
                size(c.bytes),
                f"{c.overlapped / c.bytes:.0%}",
            )
            for c in self.collectives
        ]
        parts = ", ".join(f"{name} {size(n)}" for name, n in self._parts.items() if n)
        summary = (
            f"Peak memory is {size(self.memory.peak)}: {parts}. In a step each device sends "
            f"{by_axis(self.traffic)}, and {self.overlap:.0%} of that overlaps with compute."
        )
        if offloaded := self.memory.host + self.memory.host_temporaries:
            summary += f" Besides, {size(offloaded)} are on the {tier}."
        if self.is_on_disk:
            summary += (
                " The step was compiled as one program, with host memory standing for the disk."
            )
        if not all(c.exact for c in self.collectives):
            summary += " A count with ? takes each branch, and a loop of unknown length, once."
        frozen = f"{size(self.frozen)} of frozen weights outside the params are gathered at use."
        return [
            Table(
                "Arguments", ("array", "type", "axes", "a device", "whole because"), "<<<><", arrays
            ),
            Table("Fell back from gather at use", ("weights", "in", "effect"), "<<<", fallbacks)
            if fallbacks
            else "Nothing fell back from gather at use.",
            *[frozen] * bool(self.frozen),
            *self.accumulation,
            *(section for x in self.activations for section in activation_sections(x)),
            Table(
                "Collectives", ("kind", "dtype", "axes", "count", "sent", "overlap"), "<<<>>>", sent
            )
            if sent
            else "There are no collectives.",
            summary,
        ]

    @property
    def _parts(self) -> dict[str, int]:
        held = [leaf for leaf in self.leaves if not leaf.offloaded]
        params, optimizer = (
            sum(leaf.bytes for leaf in held if leaf.role == role) for role in ("param", "optimizer")
        )
        return {
            "params": params,
            "optimizer": optimizer,
            "other arguments": max(self.memory.arguments - params - optimizer, 0),
            "outputs": self.memory.outputs,
            "temporaries": self.memory.temporaries,
            "code": self.memory.code,
        }

    def _bars(self) -> tuple[dict[str, dict[str, int]], None]:
        return {"peak": self._parts}, None


def report(
    zero: Zero,
    step: Callable[..., Any],
    /,
    *args: Any,
    strict: bool = False,
    compiler_options: dict[str, Any] | None = None,
    **kwargs: Any,
) -> Report:
    """Compiles `step(*args, **kwargs)` and describes it. Nothing is run or donated.

    Args:
      zero: The `Zero` that the step uses.
      step: What `zero.step` returns, or a function under `jax.jit`, `nnx.jit` or another library's
        wrapper of `jit`. Any other is put under `jax.jit`, with what is no array or number static.
      *args: Its arguments, which may be abstract. The first with floating-point arrays is taken
        to be or to hold the params.
      strict: Whether to raise a `ValueError` if any weight falls back from gather at use.
      compiler_options: Flags for XLA, as for `jax.jit`.
      **kwargs: Its keyword arguments.

    Examples:
      >>> step = jax.jit(zero.value_and_grad(lambda w, x: jnp.mean(jnp.tanh(x @ w))))
      >>> args = zero.shard(jnp.ones((64, 8))), zero.shard_batch(jnp.ones((8, 64)))
      >>> found = zero_jax.report(zero, step, *args, strict=True)
      >>> found.leaves[0].spec, found.leaves[0].bytes
      ((('data',), ()), 256)
    """
    if not isinstance(zero, Zero) or not callable(step):
        raise TypeError(
            "Call report(zero, step, *args) with a Zero and the step function itself, got a "
            f"{type(zero).__name__} and a {type(step).__name__}."
        )
    if isinstance(step, Step) and step.partitioner != zero._partitioner:
        raise ValueError(
            "The step is that of a Zero with other options. Pass the one that made it."
        )
    named = [*zip(_argument_names(step), args, strict=False), *kwargs.items()]
    first = next((i for i, (_, tree) in enumerate(named) if leaves.may_be_params(tree)), 0)
    arrays = [
        leaf
        for i, (name, tree) in enumerate(named)
        for leaf in leaves.describe(zero._partitioner, name, tree, first=i == first)
    ]
    traced = jitting.trace(step, args, kwargs)
    jaxpr = getattr(traced, "traced", traced).jaxpr
    fallbacks = _fallbacks(zero, jaxpr, arrays)
    if strict and fallbacks:
        causes = "; ".join(
            f"{', '.join(f.weights)} in {f.operation}: {f.effect}" for f in fallbacks
        )
        raise ValueError(
            f"Weights fell back from gather at use. {causes}. The numbers are still right. Rewrite "
            "those uses, or drop strict=True."
        )
    compiled = jitting.lower(step, traced).compile(compiler_options)
    compiled, sizes = getattr(compiled, "compiled", compiled), dict(zero.mesh.shape)
    found = traffic.collectives(compiled.as_text(), sizes)
    total = routes.sum_by_axis((c.traffic for c in found), sizes)
    offloaded = sum(leaf.bytes for leaf in arrays if leaf.offloaded)
    rules = [note.text for note in notes_in(jaxpr, RuleNote)]
    return Report(
        arrays,
        fallbacks,
        found,
        total,
        Memory.of(compiled, offloaded),
        rules,
        notes_in(jaxpr, Activations),
        zero.offload == "disk",
        max((note.frozen for note in notes_in(jaxpr, GatheredAtUse)), default=0),
    )


def _fallbacks(zero: Zero, jaxpr: Any, arrays: Sequence[leaves.LeafReport]) -> list[Fallback]:
    sharded = any(leaf.role == "param" and not leaf.why_whole for leaf in arrays)
    notes = notes_in(jaxpr, GatheredAtUse)
    if (sharded or zero.quantize_grads) and not notes:
        effect = "the compiler places every collective; use zero.value_and_grad or zero.apply"
        return [Fallback(("all",), "the step", effect)]
    return list(dict.fromkeys(x for note in notes for x in note.fallbacks))


def _argument_names(step: Callable[..., Any]) -> Any:
    if isinstance(step, Step):
        return itertools.chain(
            ["params", "opt_state", "batch"], (f"rest[{i}]" for i in itertools.count())
        )
    try:
        parameters = list(inspect.signature(step).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return itertools.chain(names, (f"args[{i}]" for i in itertools.count(len(names))))
