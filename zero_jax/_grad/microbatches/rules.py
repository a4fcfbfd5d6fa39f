"""The rule by which the losses of micro-batches make one loss, and the programs that it needs."""

import dataclasses
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.interpreters import partial_eval

from zero_jax._grad.microbatches.custom import ScopeWithRules
from zero_jax._grad.microbatches.facts import Fact, Path, describe
from zero_jax._grad.microbatches.reductions import Scope
from zero_jax._grad.microbatches.row_picks import first_across
from zero_jax._grad.microbatches.whole_batch import LeftOut, Pair, Rewriter
from zero_jax._grad.tracing import Program, Traced
from zero_jax._jaxpr import compat
from zero_jax._jaxpr.rewrite import variables
from zero_jax._jaxpr.subjaxprs import notes_in


class RuleNote(NamedTuple):
    """The note on an accumulated loss, which gives `report` its rule in words."""

    text: str


class Totals(NamedTuple):
    """A pass over the micro-batches that takes the totals of some reductions.

    Attributes:
      program: Returns a micro-batch's result of each, and then any state that it needs.
      combiners: For each, the function that reduces those results.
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
    """

    text: str
    program: Program
    passes: Sequence[Totals] = ()


def mean_rule(program: Program, count: int, why: str) -> Rule:
    text = f"The loss is the mean of the losses of {count} micro-batches, {why}."
    return Rule(text, _taking_index(program))


def _taking_index(program: Program) -> Program:
    jaxpr, index = program.jaxpr.jaxpr, jax.make_jaxpr(lambda index: ())(np.int32(0)).jaxpr.invars
    return dataclasses.replace(
        program, jaxpr=compat.closed(jaxpr.replace(invars=[*jaxpr.invars, *index]))
    )


def whole_batch_rule(
    micro: Traced, whole: Traced, count: int, divided: Container[int], chosen: Sequence[int]
) -> Rule:
    """Finds the rule that comes closest to the whole batch's loss, from a trace of each size."""
    facts = [Fact()] * len(micro.consts) + [
        Fact(rows=True, runs=1) if i in divided else Fact(varies=i in chosen)
        for i in range(len(micro.call.leaves))
    ]
    scope = ScopeWithRules(micro.program.jaxpr, whole.program.jaxpr, count, set())
    scope.alignment.know(micro.consts, whole.consts)
    loss = scope.analyze(facts)[0]
    if loss.by_position:
        raise ValueError(
            f"The loss has a Python loop over the rows ({describe(loss.by_position)}), whose terms "
            "depend on their position. Micro-batches cannot give its "
            "result. Write it with `jax.vmap`, or pass `weight=` to say how they combine."
        )
    if hidden := loss.unread or loss.linear_since:
        raise ValueError(
            f"Micro-batches cannot tell how {describe(hidden)} combines the rows, so they "
            "could weight the loss wrongly. Compute a value for each row, by the same code for any "
            "number of rows, and reduce those with `jnp.sum` or `jnp.mean`. Or pass `weight=` to "
            "say how micro-batches combine, such as by their number of tokens."
        )
    if not loss.has_whole and loss.separate:
        return mean_rule(micro.program, count, f"since rows interact in {describe(loss.separate)}")
    picks = [] if loss.mixed else list(scope.picks(scope.jaxpr.jaxpr.outvars[:1]))
    across = first_across(picks, count)
    if not loss.has_whole:
        return Rule(_in_words(loss, across, count, 0), _taking_index(micro.program))

    needed = {
        reduction.path for reduction in loss.reductions if loss.nonlinear or not reduction.varies
    }
    found = [
        x for _, action in scope.walk() for x in action.reductions.values() if x[0].path in needed
    ]
    builder, passes = _Builder(micro.program, scope), []
    for level in sorted({reduction.level for reduction, *_ in found}):
        combiners = {x.path: combine for x, combine, _ in found if x.level == level}
        passes.append(Totals(builder.totals(list(combiners)), list(combiners.values())))
    if any(notes_in(x.program.jaxpr, LeftOut) for x in passes):
        return mean_rule(micro.program, count, "since its counts come from a side effect")
    forward = sum(_reads_weights(x.program, chosen) for x in passes)
    return Rule(_in_words(loss, across, count, forward), builder.loss(), passes)


def _in_words(loss: Fact, across: JaxprEqn | None, count: int, forward_passes: int) -> str:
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
    elif across:
        text = (
            f"Rows interact in {describe(across)}, unless those entries are masked: its index may "
            f"cross from one of {count} micro-batches to another, and each has only its own rows. "
            "The loss is then reduced over the whole batch."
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

    def __init__(self, program: Program, scope: Scope):
        self._program, self._scope = program, scope
        self._totals: dict[Path, Any] = {}

    def totals(self, paths: list[Path]) -> Program:
        jaxpr, n_outputs = self._trace(paths), len(self._program.jaxpr.out_avals)
        # A random mask, for one, needs the state of its stream.
        state: dict[int, int] = {}
        while True:
            kept = [i >= n_outputs or i in state for i in range(len(jaxpr.out_avals))]
            _, used = partial_eval.dce_jaxpr(compat.consts_as_inputs(jaxpr).jaxpr, kept)
            used = used[len(jaxpr.consts) + self._program.n_consts :]
            needed = {o: i for o, i in self._program.replaces.items() if used[i]}
            if needed.keys() == state.keys():
                break
            state = needed
        self._totals |= zip(paths, jaxpr.out_avals[n_outputs:], strict=True)
        outputs = [*range(n_outputs, len(kept)), *state]
        replaces = dict(enumerate(state.values(), len(paths)))
        pruned, wanted = _pruned(jaxpr, outputs), list(range(len(outputs)))
        return dataclasses.replace(self._program, jaxpr=pruned, wanted=wanted, replaces=replaces)

    def loss(self) -> Program:
        jaxpr = self._trace([])
        return dataclasses.replace(self._program, jaxpr=_pruned(jaxpr, range(len(jaxpr.out_avals))))

    def _trace(self, wanted: list[Path]) -> ClosedJaxpr:
        def run(args: list[Any], index: jax.Array, totals: list[jax.Array]) -> list[Any]:
            known = dict(zip(self._totals, totals, strict=True))
            rewriter = Rewriter(index, wanted, quiet=bool(wanted))
            (loss, *rest), partials = rewriter.run(self._scope, list(map(Pair, args)), known)
            return [loss.best, *(x.own for x in rest), *(partials[path] for path in wanted)]

        return jax.make_jaxpr(run)(
            self._program.jaxpr.in_avals, np.int32(0), list(self._totals.values())
        )


def _pruned(closed: ClosedJaxpr, outputs: Sequence[int]) -> ClosedJaxpr:
    jaxpr = compat.consts_as_inputs(closed).jaxpr
    jaxpr = jaxpr.replace(outvars=[jaxpr.outvars[i] for i in outputs])
    return compat.with_constants(
        partial_eval.dce_jaxpr(jaxpr, True, instantiate=True)[0], closed.consts
    )
