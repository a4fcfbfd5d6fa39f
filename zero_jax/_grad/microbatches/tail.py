"""Splits a loss that micro-batches cannot add up into a *head* that they run, and a *tail*.

The head ends in the last values whose rows are the whole batch's, such as each token's error. A
first pass collects them. The tail then runs once, as the whole batch's program has it, and a second
pass takes its cotangents back through the head. Nothing about the tail needs to be understood.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from zero_jax._grad.execution import Execution
from zero_jax._grad.microbatches.facts import Fact, First, Interaction
from zero_jax._grad.microbatches.keys import find_keys
from zero_jax._grad.microbatches.reductions import Scope
from zero_jax._grad.microbatches.whole_batch import LeftOut, quietly
from zero_jax._grad.tracing import Program, Traced
from zero_jax._jaxpr import compat
from zero_jax._jaxpr.graph import Graph
from zero_jax._jaxpr.interpret import (
    aval_of,
    bind_with_source,
    interpret,
    is_ref,
    run_equations,
    shape_of,
    source_of,
)
from zero_jax._jaxpr.primitives import MATMULS, operation_of
from zero_jax._jaxpr.rewrite import inlinable_body, pruned, types_of, variables
from zero_jax._jaxpr.subjaxprs import (
    Construct,
    construct_of,
    equations_in,
    inner_jaxprs,
    notes_in,
)
from zero_jax._passes.gather.batch import batch_dims_of_outputs


class Cut(NamedTuple):
    """A value that the head hands to the tail.

    Attributes:
      own: Its variable in the micro-batch's program.
      whole: That in the whole batch's.
      dim: The dimension of its rows. None for a weight that a custom derivative has passed on.
      fact: What is known about it.
    """

    own: Var
    whole: Var
    dim: int | None
    fact: Fact

    def joined(self, stacked: jax.Array) -> jax.Array:
        if self.dim is None:
            return stacked[0]
        return jnp.moveaxis(stacked, 0, self.dim).reshape(shape_of(self.whole))

    def divided(self, cotangent: jax.Array, count: int) -> jax.Array:
        if self.dim is None:
            return jnp.broadcast_to(cotangent / count, (count, *cotangent.shape))
        shape = shape_of(self.own)
        parts = cotangent.reshape(*shape[: self.dim], count, *shape[self.dim :])
        return jnp.moveaxis(parts, self.dim, 0)


@dataclasses.dataclass(frozen=True)
class Tail:
    """The programs of a loss that is split.

    Attributes:
      cuts: What passes between them.
      head: Takes the call's inputs and a micro-batch's index. Returns the call's outputs and then
        the cuts, without any side effect.
      tail: Takes the call's whole inputs and the joined cuts, and returns the loss.
      backward: Takes what the head does, and then the divided cotangents of the cuts that vary. In
        place of the loss, it returns a number that has the micro-batch's part of the gradient.
      size: The bytes of all arrays in the tail, if that is more than a micro-batch has.
    """

    cuts: list[Cut]
    head: ClosedJaxpr
    tail: Program
    backward: Program
    size: int

    @classmethod
    def of(cls, scope: Scope, micro: Traced, whole: Traced) -> "Tail | None":
        """Splits the programs that `scope` has analyzed. None if it would repeat a side effect."""
        splitter, first = _Splitter(scope, micro.program), len(micro.consts)
        cuts, eqns, inputs = splitter.split()
        closed_over = dict(zip(splitter.whole.jaxpr.invars, whole.consts, strict=False))
        own = {id(x): i for i, x in enumerate(micro.consts)}
        needed = [closed_over[x] for x in inputs if x in closed_over]
        if any(is_ref(x.aval) for eqn in eqns for x in eqn.invars):
            return None
        if any(isinstance(x, jax.core.Tracer) and id(x) not in own for x in needed):
            return None

        def tail(consts: list[Any], args: list[Any], values: list[Any]) -> list[Any]:
            jaxpr = splitter.whole.jaxpr
            consts = [consts[own[id(x)]] if id(x) in own else x for x in whole.consts]
            env = dict(zip(jaxpr.constvars, splitter.whole.consts, strict=True))
            env |= zip(jaxpr.invars, consts + args, strict=True)
            env |= zip((x.whole for x in cuts), values, strict=True)
            return run_equations(eqns, env, jaxpr.outvars[:1], _quietly_with_source)

        types = scope.jaxpr.in_avals[:first], splitter.whole.in_avals[len(whole.consts) :]
        program = jax.make_jaxpr(tail)(*map(list, types), types_of(x.whole for x in cuts))
        head, backward = _heads(scope.jaxpr, cuts, scope.count)
        program = pruned(program, [0])
        if notes_in(program, LeftOut):
            return None
        size = _size(program)
        return cls(
            cuts,
            head,
            dataclasses.replace(micro.program, jaxpr=program, wanted=[0], replaces={}),
            dataclasses.replace(micro.program, jaxpr=backward),
            size if size > _size(scope.jaxpr) else 0,
        )


def run_tail(
    tail: Tail,
    execution: Execution,
    inputs: list[Any],
    consts: list[Any],
    chosen: Sequence[int],
    scale: Any,
    unreduced: bool,
    count: int,
) -> tuple[jax.Array, dict[int, jax.Array], list[jax.Array]]:
    """Returns the loss, the tail's part of the gradient, and the cotangents for the head.

    `inputs` are the call's, and then the stacked cuts.
    """
    first, in_auto_mode = len(inputs) - len(tail.cuts), execution.reader.in_auto_mode
    cuts = dict(enumerate(tail.cuts, first))

    def join(*stacked: jax.Array) -> list[jax.Array]:
        return list(map(Cut.joined, tail.cuts, stacked))

    def divide(*cotangents: jax.Array) -> list[jax.Array]:
        return [cuts[i].divided(x, count) for i, x in zip(varied, cotangents, strict=True)]

    specs = [aval_of(x.whole).sharding.spec for x in tail.cuts]
    inputs = inputs[:first] + in_auto_mode(join, inputs[first:], specs)
    dims = batch_dims_of_outputs(tail.head, [*execution.batch_dims, {}])
    dims = execution.batch_dims + dims[len(dims) - len(cuts) :]
    execution = dataclasses.replace(execution, program=tail.tail, batch_dims=dims)
    execution = execution.fitted(chosen, unreduced=unreduced, has_aux=False)
    execution, inputs, consts = execution.with_weights_kept(inputs, consts)
    varied = [i for i, x in cuts.items() if x.fact.varies]
    outputs, grads = execution.backward(
        inputs, consts, chosen, scale=scale, unreduced=unreduced, others=varied
    )
    specs = [_stacked(aval_of(cuts[i].own), count).sharding.spec for i in varied]
    return outputs[0], grads, in_auto_mode(divide, [grads.pop(i) for i in varied], specs)


def with_calls_inlined(program: ClosedJaxpr) -> ClosedJaxpr:
    """A cut can only be made between the equations of the outermost program."""

    def step(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        body = inlinable_body(eqn) if construct_of(eqn) is Construct.CALL else None
        if body is None:
            return bind_with_source(eqn, operands)
        with source_of(eqn):
            return interpret(body, operands, step)

    return jax.make_jaxpr(lambda *args: interpret(program, args, step))(*program.in_avals)


class _Splitter:
    """Chooses the cuts."""

    def __init__(self, scope: Scope, program: Program):
        self._scope, self._graph = scope, Graph(scope.jaxpr.eqns)
        self.whole = scope.alignment.whole
        inputs, first = scope.jaxpr.jaxpr.invars, program.n_consts
        changing = {*find_keys(scope.jaxpr), *(first + i for i in program.replaces.values())}
        self._drawn = self._made_of(inputs[i] for i in changing)
        self._costly = self._made_of(
            x for eqn in scope.jaxpr.eqns if _has_matmul(eqn) for x in eqn.outvars
        )

    def split(self) -> tuple[list[Cut], list[JaxprEqn], list[Var]]:
        """Returns the cuts, the equations of the tail, and all that those read."""
        alignment = self._scope.alignment
        found = {x.whole: x for x in filter(None, map(self._cut, self._scope.facts))}
        while True:
            graph = Graph(self.whole.eqns)
            graph.producer = {x: eqn for x, eqn in graph.producer.items() if x not in found}
            eqns, inputs = graph.backward_slice(self.whole.jaxpr.outvars[:1], lambda _: True)
            cuts = [found[x] for x in inputs if x in found]
            head, _ = self._graph.backward_slice([x.own for x in cuts], lambda _: True)
            in_tail = {x for eqn in eqns for x in eqn.outvars}
            in_both = (
                x for eqn in head for x in eqn.outvars if alignment.counterpart(x) in in_tail
            )
            # A value that both compute must be the same in both.
            if not (differing := self._made_of(filter(self._differs, in_both))):
                return cuts, eqns, inputs
            found = {var: x for var, x in found.items() if x.own not in differing}

    def _cut(self, var: Var) -> Cut | None:
        fact, alignment = self._scope.facts[var], self._scope.alignment
        other, eqn = alignment.counterpart(var), self._graph.producer[var]
        if not isinstance(other, Var) or not _is_number(var) or eqn not in alignment.eqns:
            return None
        if fact.separate or fact.lost or fact.has_whole or fact.in_row_loop or fact.pooled:
            return None
        # Only a model keeps its parts separate, and the tail may mask its shifted rows.
        if fact.interacts is Interaction.IN_LOSS or fact.first is First.PICKED:
            return None
        own, whole = shape_of(var), shape_of(other)
        if not fact.rows:  # Its rule may add a decay, which must count once.
            is_custom = construct_of(eqn) is Construct.CUSTOM_VJP and fact.varies
            return Cut(var, other, None, fact) if is_custom and own == whole else None
        dims = [i for i, (a, b) in enumerate(zip(own, whole, strict=False)) if a != b]
        is_even = len(own) == len(whole) and [whole[i] / own[i] for i in dims] == [alignment.count]
        is_needed = fact.varies or var in self._drawn or var in self._costly
        is_in_order = fact.runs == 1 or (fact.runs is None and var in self._drawn)
        return Cut(var, other, dims[0], fact) if is_even and is_needed and is_in_order else None

    def _differs(self, var: Var) -> bool:
        is_drawn = var in self._drawn and _is_number(var) and aval_of(var).dtype != jnp.uint32
        return is_drawn or self._scope.facts[var].mixed is not None

    def _made_of(self, sources: Iterable[Var]) -> set[Var]:
        found = set(sources)
        for eqn in self._scope.jaxpr.eqns:
            found.update(() if found.isdisjoint(variables(eqn.invars)) else eqn.outvars)
        return found


def _heads(micro: ClosedJaxpr, cuts: list[Cut], count: int) -> tuple[ClosedJaxpr, ClosedJaxpr]:
    jaxpr = compat.consts_as_inputs(micro).jaxpr
    jaxpr = jaxpr.replace(outvars=[*jaxpr.outvars, *(x.own for x in cuts)])
    with_cuts, n_outputs = compat.with_constants(jaxpr, micro.consts), len(micro.out_avals)

    def forward(args: list[Any], index: jax.Array) -> list[Any]:
        return interpret(with_cuts, args, _quietly_with_source)

    def backward(args: list[Any], index: jax.Array, cotangents: list[jax.Array]) -> list[Any]:
        outputs = interpret(with_cuts, args, bind_with_source)
        varied = (x for x, cut in zip(outputs[n_outputs:], cuts, strict=True) if cut.fact.varies)
        pairs = zip(varied, cotangents, strict=True)
        terms = (jnp.sum(x * parts[index]).real.astype(float) for x, parts in pairs)
        return [sum(terms, jnp.zeros(())), *outputs[1:n_outputs]]

    stacked = [_stacked(aval_of(x.own), count) for x in cuts if x.fact.varies]
    args = list(micro.in_avals), np.int32(0)
    program = jax.make_jaxpr(backward)(*args, stacked)
    return jax.make_jaxpr(forward)(*args), pruned(program, range(n_outputs))


def _stacked(aval: Any, count: int) -> Any:
    sharding = aval.sharding.update(spec=jax.P(None, *aval.sharding.spec))
    return aval.update(shape=(count, *aval.shape), sharding=sharding, weak_type=False)


def _quietly_with_source(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    with source_of(eqn):
        return quietly(eqn, operands)


def _is_number(var: Var) -> bool:
    dtype = getattr(var.aval, "dtype", jax.dtypes.extended)
    return not jnp.issubdtype(dtype, jax.dtypes.extended) and 0 not in shape_of(var)


def _has_matmul(eqn: JaxprEqn) -> bool:
    inner = (x for body in inner_jaxprs(eqn) for x in equations_in(body))
    return any(operation_of(x) in MATMULS for x in (eqn, *inner))


def _size(program: ClosedJaxpr) -> int:
    results = (x for eqn in equations_in(program.jaxpr) for x in eqn.outvars if _is_number(x))
    return sum(math.prod(shape_of(x)) * aval_of(x).dtype.itemsize for x in results)
