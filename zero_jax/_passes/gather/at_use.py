"""The pass `gather_at_use`, which interprets a program with its weights left ungathered."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr

from zero_jax._jaxpr.notes import annotate
from zero_jax._passes.gather import control_flow
from zero_jax._passes.gather.batch import BatchDims
from zero_jax._passes.gather.fallbacks import GatheredAtUse
from zero_jax._passes.gather.interpreter import Interpreter
from zero_jax._passes.gather.lazy import Storage, lazy_weight
from zero_jax._passes.gather.lifetime import barrier_on_activations
from zero_jax._passes.gather.pools import with_pools_guarded
from zero_jax._passes.gather.reader import Reader


class GatherContext(NamedTuple):
    """How a program's inputs lie on the mesh. All positions are among its inputs.

    Attributes:
      reader: Reads the weights.
      types: The types of the new program's inputs: the old one's, and then the gradient sinks.
      weights: How each weight is stored.
      batch_dims: The batch dimensions of each input.
      outputs: The outputs to keep.
      sinks: The weights that have a gradient sink. If None, each weight's gradient is its own.
      varying: Within a loop, the inputs that change, so that the gathers stay inside it.
      offloaded: Whether the weights are in host memory.
      frozen: The weights that lie outside the params.
    """

    reader: Reader
    types: Sequence[Any]
    weights: Mapping[int, Storage]
    batch_dims: Sequence[BatchDims]
    outputs: Sequence[int]
    sinks: Sequence[int] | None = None
    varying: Sequence[int] = ()
    offloaded: bool = False
    frozen: Collection[int] = ()


def gather_at_use(program: ClosedJaxpr, context: GatherContext) -> ClosedJaxpr:
    """Has each consumer of a weight gather it, and reduce its gradient in the backward pass."""
    reader, n_inputs = context.reader, len(program.in_avals)
    if not reader.typed:  # Types already say how a pool is sharded.
        program = with_pools_guarded(program, reader.axes)

    def run(*args: Any) -> list[Any]:
        inputs = dict(enumerate(args[:n_inputs]))
        sinks = dict(zip(context.sinks or (), args[n_inputs:], strict=True))
        lazy = {
            i: reader.weight(inputs[i], storage)
            if context.sinks is None
            else lazy_weight(inputs[i], sinks.get(i), storage)
            for i, storage in context.weights.items()
        }
        # One barrier for all the weights would fetch them all, so offloaded ones get one each.
        if context.varying and not context.offloaded:
            lazy = {i: inputs[i] for i in context.varying} | lazy
            lazy = dict(zip(lazy, barrier_on_activations(list(lazy.values())), strict=True))
        tied = bool(context.varying) and context.offloaded
        interpreter = Interpreter(reader, control_flow.RULES).within(tied=tied)
        values = interpreter.run(program, list((inputs | lazy).values()), context.batch_dims)
        outputs = [
            interpreter.materialize(values[i].data, program.out_avals[i], None)
            for i in context.outputs
        ]
        frozen = sum(args[i].nbytes for i in context.frozen)
        note = GatheredAtUse(tuple(dict.fromkeys(interpreter.fallbacks)), frozen)
        # A function that only writes to refs has no output to carry the note.
        return [annotate(x, note) for x in outputs or [0.0]][: len(outputs)]

    return jax.make_jaxpr(run)(*context.types)
