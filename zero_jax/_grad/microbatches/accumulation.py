"""Gradient accumulation as a scan over micro-batches."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from zero_jax._core.memory import Tier, move, to_device
from zero_jax._core.trees import ArraysOf, PyTree, is_inexact, is_key
from zero_jax._grad.execution import Execution
from zero_jax._grad.inputs import trace
from zero_jax._grad.microbatches import keys, split
from zero_jax._grad.microbatches.derivatives import with_added_gradients_shared
from zero_jax._grad.microbatches.rules import Rule, RuleNote, Totals, mean_rule, whole_batch_rule
from zero_jax._grad.microbatches.statistics import find_statistics
from zero_jax._grad.microbatches.tail import run_tail
from zero_jax._grad.tracing import Call, Traced, abstract, is_traced
from zero_jax._jaxpr.interpret import is_ref
from zero_jax._jaxpr.notes import annotate
from zero_jax._passes.gather.lazy import Storage
from zero_jax._passes.gather.reader import Reader
from zero_jax._passes.gather.vjp import seeds_for
from zero_jax._sharding.collectives import reduce
from zero_jax._sharding.layout import Partitioner


@dataclasses.dataclass(frozen=True)
class Accumulation:
    """How a call runs in micro-batches. It holds no arrays.

    Attributes:
      count: The number of micro-batches.
      rule: How their losses make one.
      divided: The inputs that are divided among them.
      keys: The jaxpr's inputs that are folded with the micro-batch's index, and their key dtypes.
      statistics: The weights whose gradient is a maximum over the rows, and not a sum.
      weight: Gives a micro-batch's weight in the mean from the call's inputs, if they differ.
    """

    count: int
    rule: Rule
    divided: Sequence[int]
    keys: dict[int, Any]
    statistics: set[int]
    weight: Callable[[list[Any]], Any] | None

    @classmethod
    def trace(
        cls,
        partitioner: Partitioner,
        fn: Callable[..., Any],
        call: Call,
        chosen: Sequence[int],
        count: int,
        weight: Callable[[PyTree], Any] | None,
    ) -> tuple["Accumulation", Traced]:
        """Returns the accumulation, and `fn` as it is traced for one micro-batch."""
        axes = partitioner.axes

        def traced(shapes: dict[int, Any]) -> Traced:
            found = trace(partitioner, fn, call, shapes)
            with axes.mode(found.program.typed):
                return keys.with_inner_keys_as_constants(found)

        @functools.cache
        def replicated() -> Traced | None:
            try:
                return traced({})
            except Exception:  # It is written for a micro-batch's size, or it fails there too.
                return None

        shapes = split.microbatch_shapes(call, axes, count, _single_keys(call, replicated))
        micro = traced(shapes)
        split.warn_of_undivided_rows(micro, shapes, count)
        at_full_size = replicated() if weight is None else None
        with axes.mode(micro.program.typed):
            statistics = find_statistics(micro, chosen, shapes)
            micro = with_added_gradients_shared(micro, shapes, statistics, count)
            if at_full_size is not None:
                shared = with_added_gradients_shared(at_full_size, shapes, statistics, count)
                rule = whole_batch_rule(micro, at_full_size, shared, count, shapes, chosen)
            else:
                why = "each with its weight" if weight else "since the function fails on all rows"
                rule = mean_rule(micro.program, count, why)
            folded = keys.keys_to_fold(micro, shapes)
        weigh = weight and _of_inputs(weight, call.arguments[0], len(call.weights.leaves))
        return cls(count, rule, list(shapes), folded, statistics, weigh), micro

    def run(
        self,
        execution: Execution,
        inputs: list[Any],
        consts: list[Any],
        chosen: Sequence[int],
        scale: Any,
    ) -> tuple[dict[int, Any], dict[int, jax.Array]]:
        """As `execution.backward`, a micro-batch at a time. Outputs but state are stacked."""
        batches = {i: self._stack(execution, inputs[i]) for i in self.divided}
        totals = [inputs[i] for i in self.rule.whole_inputs]
        for each in self.rule.passes:
            totals += self._totals(execution, each, inputs, consts, batches, totals)
        replaces, tail = self.rule.program.replaces, self.rule.tail
        unreduced = execution.partitioner.stage < 2 and not execution.stores
        loss_dtype = execution.program.jaxpr.out_avals[0].dtype
        if tail:
            whole_loss, first, totals = run_tail(
                tail, execution, inputs + totals, consts, chosen, scale, unreduced, self.count
            )
        execution = execution.with_program(self.rule.program).fitted(chosen, self.count, unreduced)
        execution, inputs, consts = execution.with_weights_kept(inputs, consts)

        def added(sums: Any, grads: Any, counts: Any, has_sums: Any, is_first: Any) -> Any:
            return {
                i: _larger(sums[i], grads[i], counts, is_first)
                if i in self.statistics
                else _stored_sum(sums[i], has_sums, execution.padded(i, grads[i]), counts)
                if execution.is_stored(i)
                else sums[i] + jnp.where(counts, grads[i], 0)
                for i in chosen
            }

        def step(carry: Any, xs: Any) -> tuple[Any, dict[int, Any]]:
            (loss, sums, state), (index, share, is_first, batch) = carry, xs
            args, closure = self._operands(inputs, consts, index, batch | state, totals)
            # A micro-batch of padding alone has the loss 0/0, and multiplying by zero keeps a NaN.
            counts, has_sums = share != 0, index >= (0 if tail else 1)
            outputs, grads = execution.backward(
                args,
                closure,
                chosen,
                scale=1 if tail else share * scale,
                unreduced=unreduced,
                varying=self.divided,
            )
            loss += jnp.where(counts, share * outputs.pop(0).astype(loss.dtype), 0)
            sums = added(sums, grads, counts, has_sums, is_first)
            state = {i: _next_state(outputs.pop(o), state[i], counts) for o, i in replaces.items()}
            return (loss, sums, state), outputs

        sum_dtype = jnp.float64 if loss_dtype == jnp.float64 else jnp.float32
        shares = annotate(self._shares(inputs, batches).astype(sum_dtype), RuleNote(self.rule.text))
        sums = {i: execution.zero_sum(i, unreduced) for i in chosen}
        is_first = self._indices == (-1 if tail else jnp.argmax(shares != 0))
        if tail:
            sums = added(sums, first, np.True_, np.False_, np.True_)
        init = jnp.zeros((), sum_dtype), sums, {i: inputs[i] for i in replaces.values()}
        xs = self._indices, shares, is_first, batches
        (loss, grads, state), stacked = lax.scan(step, init, xs)
        loss = whole_loss if tail else loss
        for i in filter(execution.has_sink, grads if unreduced else ()):
            grads[i] = _reduced(execution.reader, execution.weights[i].storage, inputs[i], grads[i])
        last = {o: state[i] for o, i in replaces.items()}
        return {0: loss.astype(loss_dtype)} | stacked | last, grads

    @property
    def _indices(self) -> jax.Array:
        return jnp.arange(self.count, dtype=jnp.int32)

    def _operands(
        self,
        inputs: list[Any],
        consts: list[Any],
        index: Any,
        own: dict[int, Any],
        totals: list[Any],
    ) -> tuple[list[Any], list[Any]]:
        """The inputs and constants of one micro-batch, which has `own` in place of some inputs."""
        operands = [*consts, *(own.get(i, x) for i, x in enumerate(inputs))]
        for i, dtype in self.keys.items():
            operands[i] = keys.fold_in(to_device(operands[i]), dtype, index)
        return [*operands[len(consts) :], index, *totals], operands[: len(consts)]

    def _totals(
        self,
        execution: Execution,
        each: Totals,
        inputs: list[Any],
        consts: list[Any],
        batches: dict[int, jax.Array],
        totals: list[Any],
    ) -> list[jax.Array]:
        execution, replaces = execution.with_program(each.program).fitted(), each.program.replaces
        consts = [jax.new_ref(x[...]) if is_ref(jax.typeof(x)) else x for x in consts]

        def step(state: dict[int, Any], xs: Any) -> tuple[Any, dict[int, Any]]:
            args, closure = self._operands(inputs, consts, xs[0], xs[1] | state, totals)
            outputs = execution.forward(args, closure, self.divided)
            return {
                i: _next_state(outputs.pop(o), state[i], True) for o, i in replaces.items()
            }, outputs

        _, partials = lax.scan(
            step, {i: inputs[i] for i in replaces.values()}, (self._indices, batches)
        )
        if not each.combiners:
            return list(partials.values())
        return [
            combine(partials[i], 0).astype(partials[i].dtype)
            for i, combine in enumerate(each.combiners)
        ]

    def _stack(self, execution: Execution, x: jax.Array) -> jax.Array:
        def stack(x: jax.Array) -> list[jax.Array]:
            return [split.stack(x, self.count, execution.reader.axes, by_hand=execution.at_use)]

        spec = jax.P(None, *jax.typeof(x).sharding.spec)
        return execution.reader.in_auto_mode(stack, [x], [spec])[0]

    def _shares(self, inputs: list[Any], batches: dict[int, jax.Array]) -> jax.Array:
        """Each micro-batch's share of the mean, known up front for one small all-reduce."""
        if (weigh := self.weight) is None:
            return jnp.ones(self.count) / self.count
        weights = jax.vmap(lambda own: weigh([own.get(i, x) for i, x in enumerate(inputs)]))(
            batches
        )
        return jnp.where(weights == 0, 0, weights / weights.sum())


def _single_keys(call: Call, replicated: Callable[[], Traced | None]) -> set[int]:
    """The inputs that are one old-style key each, and not a vector with an entry for each row."""
    vectors = {
        i
        for i, leaf in enumerate(call.leaves)
        if len(leaf.shape) == 1 and keys.may_be_old_style(leaf.value)
    }
    if not vectors or (traced := replicated()) is None:
        return {i for i in vectors if is_key(call.leaves[i].value)}
    return vectors & {i - len(traced.consts) for i in keys.find_keys(traced.program.jaxpr)}


def _of_inputs(
    weight: Callable[[PyTree], Any], batch: ArraysOf, first: int
) -> Callable[[list[Any]], jax.Array]:
    """Turns a function of the batch into one of the call's inputs."""
    batch = ArraysOf(abstract(batch.rebuild([leaf.value for leaf in batch.leaves])), is_traced)

    def weigh(inputs: list[Any]) -> jax.Array:
        result = jnp.asarray(
            weight(batch.rebuild(inputs[first : first + len(batch.leaves)])), float
        )
        if result.shape != ():
            raise TypeError(
                f"weight must return one number for a micro-batch, got shape {result.shape}. "
                "Sum it, as in `lambda b: b['mask'].sum()`."
            )
        return result

    return weigh


def _reduced(
    reader: Reader, storage: Storage, weight: jax.Array, per_device: jax.Array
) -> jax.Array:
    def run(weight: jax.Array, per_device: jax.Array) -> list[jax.Array]:
        seeds = seeds_for(storage, weight)
        return [reduce(per_device, storage.layout, per_device.dtype, storage.comm, seeds)]

    return reader.in_auto_mode(run, [weight, per_device], [storage.layout.spec])[0]


def _stored_sum(old: jax.Array, is_set: jax.Array, new: jax.Array, counts: jax.Array) -> jax.Array:
    """XLA leaves unfilled a stack of zeros on the host whose layers are written one by one.

    There is no call here, which would hide from `store_gradients` that all is elementwise.
    """
    zeros = lax.full_like(new, 0)
    total = lax.select(is_set, to_device(old), zeros) + lax.select(counts, new, zeros)
    return move(total, Tier.HOST)


def _larger(old: jax.Array, new: jax.Array, counts: jax.Array, is_first: jax.Array) -> jax.Array:
    return jnp.where(counts, jnp.where(is_first, new, jnp.maximum(old, new)), old)


def _next_state(new: jax.Array, old: jax.Array, counts: Any) -> jax.Array:
    """Statistics ignore a micro-batch that does not count. Random streams always advance."""
    return jnp.where(counts, new.astype(old.dtype), old) if is_inexact(old) else new
