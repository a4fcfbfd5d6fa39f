"""The rule by which the losses of micro-batches make one loss, and the programs that it needs."""

import dataclasses
import warnings
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.interpreters import partial_eval

from zero_jax._core import units
from zero_jax._grad.microbatches.custom import ScopeWithRules
from zero_jax._grad.microbatches.facts import Fact, First, Path, describe, has_line, joined
from zero_jax._grad.microbatches.reductions import Scope
from zero_jax._grad.microbatches.tail import Tail, with_calls_inlined
from zero_jax._grad.microbatches.whole_batch import LeftOut, Pair, Rewriter
from zero_jax._grad.tracing import Program, Traced
from zero_jax._jaxpr import compat
from zero_jax._jaxpr.rewrite import pruned, variables
from zero_jax._jaxpr.subjaxprs import notes_in

# A smaller tail is not worth a warning.
_LARGE = 2**24


class RuleNote(NamedTuple):
    """The note on an accumulated loss, which gives `report` its rule in words."""

    text: str


class Totals(NamedTuple):
    """A pass over the micro-batches that takes the totals of some reductions.

    Attributes:
      program: Returns a micro-batch's result of each, and then any state that it needs.
      combiners: For each, the function that reduces those results. The cuts of a tail have none.
    """

    program: Program
    combiners: list[Any]


@dataclasses.dataclass(frozen=True)
class Rule:
    """How micro-batches make one loss.

    Each program takes the call's inputs, the micro-batch's index, and the totals so far.

    Attributes:
      text: The rule in words, for `report`.
      program: Gives the losses whose mean is taken.
      passes: What must run before it.
      whole_inputs: The inputs that come ahead of the totals once more, undivided.
      tail: What gives the loss instead, if it is split. Its cotangents take the totals' place.
    """

    text: str
    program: Program
    passes: Sequence[Totals] = ()
    whole_inputs: Sequence[int] = ()
    tail: Tail | None = None


def mean_rule(program: Program, count: int, why: str) -> Rule:
    text = f"The loss is the mean of the losses of {count} micro-batches, {why}."
    return Rule(text, _taking_index(program))


def _taking_index(program: Program) -> Program:
    jaxpr, index = program.jaxpr.jaxpr, jax.make_jaxpr(lambda index: ())(np.int32(0)).jaxpr.invars
    return dataclasses.replace(
        program, jaxpr=compat.closed(jaxpr.replace(invars=[*jaxpr.invars, *index]))
    )


def whole_batch_rule(
    micro: Traced,
    whole: Traced,
    shared: Traced,
    count: int,
    divided: Collection[int],
    chosen: Sequence[int],
) -> Rule:
    """Finds the rule that gives the whole batch's loss, from a trace of each size.

    `shared` is `whole` with a micro-batch's share of the gradients that custom derivatives add.
    """
    leaves = range(len(micro.call.leaves))
    facts = [Fact()] * len(micro.consts) + [
        Fact(rows=True, runs=1, first=First.FIRST) if i in divided else Fact(varies=i in chosen)
        for i in leaves
    ]

    def scope_of(own: ClosedJaxpr, other: ClosedJaxpr, consts: list[Any]) -> Scope:
        scope = ScopeWithRules(own, other, count, set())
        scope.alignment.know(micro.consts, consts)
        return scope

    scope = scope_of(micro.program.jaxpr, shared.program.jaxpr, shared.consts)
    batch = scope.batch = [] if micro.program.typed else [i - len(leaves) for i in divided]
    if (loss := scope.analyze(facts)).lost:
        own, other = (with_calls_inlined(x.program.jaxpr) for x in (micro, whole))
        scope = scope_of(own, other, whole.consts)
        scope.alignment.match_forward(len(leaves))
        cause = scope.analyze(facts).lost
        return _tail_rule(scope, micro, whole, cause if cause and has_line(cause) else loss.lost)
    if not loss.has_whole and loss.separate:
        return mean_rule(micro.program, count, f"since rows interact in {describe(loss.separate)}")
    if not loss.has_whole:
        return Rule(_in_words(loss, count, 0), _taking_index(micro.program))

    needed = {
        reduction.path for reduction in loss.reductions if loss.nonlinear or not reduction.varies
    }
    found = [
        x for _, action in scope.walk() for x in action.reductions.values() if x[0].path in needed
    ]
    is_supplied = any(action.supplied for _, action in scope.walk())
    inputs = {i: whole.program.jaxpr.in_avals[i] for i in batch if is_supplied}
    builder, passes = _Builder(micro.program, scope, inputs), []
    for level in sorted({reduction.level for reduction, *_ in found}):
        combiners = {x.path: combine for x, combine, _ in found if x.level == level}
        passes.append(Totals(builder.totals(list(combiners)), list(combiners.values())))
    if _repeat_side_effects(passes):
        raise ValueError(
            "The loss counts or totals the result of a side effect, such as an `io_callback`, "
            "which micro-batches would have to repeat. Put that result in the batch, or pass "
            "`weight=` to say how they combine."
        )
    forward = sum(_reads_weights(x.program, chosen) for x in passes)
    return Rule(_in_words(loss, count, forward), builder.loss(), passes, sorted(inputs))


def _tail_rule(scope: Scope, micro: Traced, whole: Traced, cause: JaxprEqn) -> Rule:
    advice = (
        "Compute a value for each row, by the same code for any number of rows, and reduce those "
        "with `jnp.sum` or `jnp.mean`, under a mask if need be. Or pass `weight=` to say how "
        "micro-batches combine, such as by their number of tokens."
    )
    reason = f"Micro-batches cannot tell how {describe(cause)} combines the rows"
    tail = Tail.of(scope, micro, whole)
    first = [Totals(_pass_of(micro.program, tail.head), [])] if tail and tail.cuts else []
    if tail is None or _repeat_side_effects(first):
        raise ValueError(f"{reason}, and a side effect keeps it from running on all rows. {advice}")
    if tail.size > _LARGE:
        warnings.warn(
            f"{reason}, so it runs on all rows at once. The result is right, but its arrays add up "
            f"to {units.size(tail.size)} for the whole batch. {advice}",
            stacklevel=1,
        )
    mixed = joined([x.fact for x in tail.cuts]).mixed
    text = _in_words(Fact(mixed=mixed), scope.count, 0)
    if tail.cuts:
        text += (
            f" It ends in {describe(cause)}, on all rows at once, so the forward pass runs twice."
        )
    else:
        text += f" All of it runs on all rows at once, because of {describe(cause)}."
    return Rule(text, tail.backward, first, tail=tail)


def _repeat_side_effects(passes: Sequence[Totals]) -> bool:
    return any(notes_in(x.program.jaxpr, LeftOut) for x in passes)


def _in_words(loss: Fact, count: int, forward_passes: int) -> str:
    if loss.separate:
        text = (
            f"Rows interact in {describe(loss.separate)}, so that term is its mean over "
            f"{count} micro-batches. The other terms are reduced over the whole batch."
        )
    elif loss.mixed:
        text = (
            f"Rows interact in {describe(loss.mixed)}, where each of {count} micro-batches sees "
            "only its own. The loss is then reduced over the whole batch."
        )
    else:
        text = f"The loss is reduced over the whole batch, as without its {count} micro-batches."
    if forward_passes:
        text += (
            f" It is not linear in its sums, so the forward pass runs {1 + forward_passes} times."
        )
    return text


def _reads_weights(program: Program, chosen: Sequence[int]) -> bool:
    jaxpr = program.jaxpr.jaxpr
    weights = {jaxpr.invars[program.n_consts + i] for i in chosen}
    return any(not weights.isdisjoint(variables(eqn.invars)) for eqn in jaxpr.eqns)


class _Builder:
    """Traces the programs of a rule, in the order in which they run."""

    def __init__(self, program: Program, scope: Scope, batch: dict[int, Any]):
        self._program, self._scope, self._batch = program, scope, batch
        self._totals: dict[Path, Any] = {}

    def totals(self, paths: list[Path]) -> Program:
        jaxpr = self._trace(paths)
        self._totals |= zip(paths, jaxpr.out_avals[-len(paths) :], strict=True)
        return _pass_of(self._program, jaxpr)

    def loss(self) -> Program:
        jaxpr = self._trace([])
        return dataclasses.replace(self._program, jaxpr=pruned(jaxpr, range(len(jaxpr.out_avals))))

    def _trace(self, wanted: list[Path]) -> ClosedJaxpr:
        def run(args: list[Any], index: Any, batch: dict[int, Any], totals: list[Any]) -> list[Any]:
            known = dict(zip(self._totals, totals, strict=True))
            rewriter = Rewriter(index, batch, wanted, quiet=bool(wanted))
            (loss, *rest), partials = rewriter.run(self._scope, list(map(Pair, args)), known)
            return [loss.best, *(x.own for x in rest), *(partials[path] for path in wanted)]

        return jax.make_jaxpr(run)(
            self._program.jaxpr.in_avals, np.int32(0), self._batch, list(self._totals.values())
        )


def _pass_of(program: Program, jaxpr: ClosedJaxpr) -> Program:
    """Keeps what `jaxpr` returns after `program`'s outputs, and the state which that needs."""
    n_outputs = len(program.jaxpr.out_avals)
    # A random mask, for one, needs the state of its stream.
    state: dict[int, int] = {}
    while True:
        kept = [i >= n_outputs or i in state for i in range(len(jaxpr.out_avals))]
        _, used = partial_eval.dce_jaxpr(compat.consts_as_inputs(jaxpr).jaxpr, kept)
        used = used[len(jaxpr.consts) + program.n_consts :]
        needed = {o: i for o, i in program.replaces.items() if used[i]}
        if needed.keys() == state.keys():
            break
        state = needed
    outputs = [*range(n_outputs, len(kept)), *state]
    replaces = dict(enumerate(state.values(), len(kept) - n_outputs))
    wanted = list(range(len(outputs)))
    return dataclasses.replace(
        program, jaxpr=pruned(jaxpr, outputs), wanted=wanted, replaces=replaces
    )
