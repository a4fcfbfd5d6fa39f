"""Follows a loss through custom derivatives, whose rules may count rows in a way of their own.

There are three ways to treat such a call. It runs as it is if neither side counts. It is rescaled
if its rule counts what its function does, which keeps a fused forward and backward pass together.
Otherwise its function and its rule are each rewritten.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn

from zero_jax._grad.microbatches.actions import Action, How
from zero_jax._grad.microbatches.derivatives import rules_differ
from zero_jax._grad.microbatches.facts import Fact, Reduction, joined
from zero_jax._grad.microbatches.reductions import Scope
from zero_jax._grad.microbatches.scales import Label, labels_of
from zero_jax._jaxpr.backward import backward_pass, differentiable
from zero_jax._jaxpr.compat import has_side_effects
from zero_jax._jaxpr.interpret import is_integer, shape_of
from zero_jax._jaxpr.subjaxprs import CUSTOM_DERIVATIVES, Construct, construct_of


class ScopeWithRules(Scope):
    """A scope that reads the rule of each custom derivative beside its function."""

    def _opaque(
        self, eqn: JaxprEqn, facts: list[Fact], results: list[Fact], action: Action
    ) -> list[Fact]:
        # Its rule may use an array of integers to index the micro-batch's own rows.
        are_indices = [bool(shape_of(x)) and is_integer(x) for x in eqn.invars]
        dropped = any(x and y for x, y in zip(action.reads, are_indices, strict=True))
        action.reads = [x and not y for x, y in zip(action.reads, are_indices, strict=True)]
        found = self._with_rule(eqn, facts, results, action)
        pairs = zip(found, results, strict=True)
        return [
            x.losing(eqn) if dropped and y.has_whole and not x.interacts else x for x, y in pairs
        ]

    def _with_rule(
        self, eqn: JaxprEqn, facts: list[Fact], results: list[Fact], action: Action
    ) -> list[Fact]:
        facts = [x if reads else x.own() for x, reads in zip(facts, action.reads, strict=True)]
        given = joined(facts)
        inside = [found for scope in self.inner[eqn] for _, found in scope.walk()]
        is_plain = not any(
            x.constants or x.reductions or x.counters or x.how in (How.OFFSET, How.SHIFT)
            for x in inside
        )
        if has_side_effects(eqn) or (
            not is_plain and (given.is_estimate or len(self.inner[eqn]) > 1)
        ):
            return [fact.apart(eqn) if fact.has_whole else fact for fact in results]
        has_rule = construct_of(eqn) in CUSTOM_DERIVATIVES
        if not is_plain:
            return self._rescaled(eqn, facts, action, has_rule)
        if not (has_rule and given.varies) or self._in_rule or any(x.separate for x in results):
            return results
        differ = rules_differ(*self._backward_passes(eqn, facts))
        if found := self._derived(eqn, facts, results, action, differ):
            return found
        if differ:
            return [x.apart(eqn)._replace(extensive=True) for x in results]
        if self._is_curved_in_weights(eqn, facts, results):
            return [x.losing(eqn) for x in results]
        # The rule may read a count that the function ignores, or relate rows that it does not.
        has_count = given.has_whole and not given.is_estimate
        extra = Fact(mixed=self._mixed_in_rule(eqn, facts, results))
        extra = extra._replace(has_whole=True, reductions=_for_rule(given)) if has_count else extra
        return [joined([x, extra]) if x.varies else x for x in results]

    def _rescaled(
        self, eqn: JaxprEqn, facts: list[Fact], action: Action, has_rule: bool
    ) -> list[Fact]:
        """For a function that reduces rows, or that has their number in it."""
        given = joined(facts)

        def rescaled(i: int, inner: Fact) -> Fact:
            fact = inner._replace(
                has_whole=inner.has_whole or given.has_whole,
                reductions=inner.counts | given.reductions,
                nonlinear=inner.nonlinear or given.nonlinear,
            )
            if inner.separate:
                return inner.own()
            if not (inner.has_whole and inner.varies):
                return fact._replace(reductions=fact.reductions | inner.reductions)
            sums = inner.reductions - inner.counts
            if (
                not sums
                or inner.nonlinear
                or inner.mixes_scales
                or not all(x.is_plain for x in sums)
            ):
                return fact.apart(eqn)
            return self._reduce(eqn, i, fact, action, jnp.sum, None)._replace(
                extensive=inner.extensive
            )

        # It runs on the whole versions of its operands, so its body adds only its own factors.
        action.how, self.inner[eqn][0]._level = How.RESCALE, max(self._level, given.level)
        inner = self.through(eqn, [x.own() for x in facts]).results
        results = [rescaled(i, fact) for i, fact in enumerate(inner)]
        is_needed = any(x.separate for x in results)
        if not has_rule or any(x.separate for x in inner):
            return results
        if not is_needed and (self._in_rule or not given.varies):
            return results
        return self._derived(eqn, facts, inner, action, is_needed) or results

    def _derived(
        self, eqn: JaxprEqn, facts: list[Fact], results: list[Fact], action: Action, is_needed: bool
    ) -> list[Fact] | None:
        """Follows a custom derivative's rule as well as its body, if the rows stay apart in it.

        Unless that `is_needed`, it does so only for a rule that counts otherwise than the body.
        """
        given, own = joined(facts), [x.own() for x in facts]
        level = max(self._level, given.level)
        # Within a rule only values are needed.
        grads = {} if self._in_rule else self._gradients(eqn, own, results, level)
        if grads is None or not (
            is_needed or self._rule_counts_otherwise(eqn, facts, results, grads)
        ):
            return None
        extra = Fact(
            has_whole=True,
            reductions=given.reductions.union(*map(_for_rule, grads.values())),
            nonlinear=given.is_estimate,  # The rule may read the value, and an estimate is not it.
            mixed=joined(list(grads.values())).mixed,
        )
        self.inner[eqn][0]._level = level
        results = self.through(eqn, own).results
        action.how, action.reductions = How.DERIVE, {}
        action.rows = [x.rows or grads.get(i, x).rows for i, x in enumerate(facts)]
        action.rows += [x.rows for x in results]
        return [
            joined([x, extra]) if x.varies or x.has_whole or given.has_whole else x for x in results
        ]

    def _rule_counts_otherwise(
        self, eqn: JaxprEqn, facts: list[Fact], results: list[Fact], grads: dict[int, Fact]
    ) -> bool:
        """Whether the gradients read other counts than the results do, or a total they lack."""
        rule = self.rules[eqn]
        assert rule is not None
        in_body, in_rule = labels_of(self.inner[eqn][0]), labels_of(rule)
        # Without rows, a maximum is a statistic that travels in the gradient.
        read: set[Label] = {
            x for i, fact in grads.items() for x in in_rule[i] if fact.rows or not x.is_extreme
        }
        if not any(x.nonlinear or x.rows for x in results):
            estimates = {Label(operand=i) for i, x in enumerate(facts) if x.is_estimate}
            if read & estimates:
                return True
        own = {
            x for fact, labels in zip(results, in_body, strict=True) if fact.varies for x in labels
        }
        return any(x.is_scale for x in read ^ own)

    def _gradients(
        self, eqn: JaxprEqn, facts: list[Fact], results: list[Fact], level: int
    ) -> dict[int, Fact] | None:
        """The facts about the cotangents that a rule gives, if their mean is the whole batch's."""
        if (rule := self._rule(eqn, facts)) is None:
            return None
        rule._level = level
        # Where estimates will not do, the sums of operands are taken first, as counts are.
        for operands in (facts, [x._replace(varies=False) for x in facts]):
            found = rule.run(rule.jaxpr, operands + _cotangents(results))
            grads = {i: found[i] for i in differentiable(eqn) if facts[i].varies}
            if not any(x.separate or x.nonlinear for x in grads.values()):
                return grads
        return None

    def _is_curved_in_weights(self, eqn: JaxprEqn, facts: list[Fact], results: list[Fact]) -> bool:
        """Whether a rule is not linear in the sum that is a weight's gradient, as a clip is not."""
        weights = [i for i, x in enumerate(facts) if x.varies and not (x.rows or x.pooled)]
        if construct_of(eqn) is not Construct.CUSTOM_VJP or not weights:
            return False
        if (rule := self._rule(eqn, facts)) is None:
            return False
        total = Fact(
            varies=True, has_whole=True, reductions=frozenset([Reduction((), 1, True, True)])
        )
        cotangents = [x if x.rows else total for x in _cotangents(results)]
        found = rule.run(rule.jaxpr, [x.own()._replace(varies=False) for x in facts] + cotangents)
        return any(found[i].nonlinear for i in weights)

    def _mixed_in_rule(
        self, eqn: JaxprEqn, facts: list[Fact], results: list[Fact]
    ) -> JaxprEqn | None:
        """Where the rows interact on the way to the cotangents of rows."""
        if (rule := self._rule(eqn, facts)) is None:
            return None
        found = rule.run(rule.jaxpr, [x.own() for x in facts] + _cotangents(results))
        return joined([found[i] for i, x in enumerate(facts) if x.varies and x.rows]).mixed

    def _rule(self, eqn: JaxprEqn, facts: list[Fact]) -> Scope | None:
        own, whole = self._backward_passes(eqn, facts)
        if (known := self.rules.get(eqn)) is None or known.jaxpr is not own:
            self.rules[eqn] = None
            if own and whole and not has_side_effects(own):
                path = *self.path_of(eqn), len(self.inner[eqn])
                rule = ScopeWithRules(own, whole, self.count, self.kept_apart, path, (self, eqn))
                rule._in_rule, self.rules[eqn] = True, rule
        return self.rules[eqn]

    def _backward_passes(self, eqn: JaxprEqn, facts: list[Fact]) -> list[ClosedJaxpr | None]:
        varied = tuple(i for i, x in enumerate(facts) if x.varies)
        return [self._backward_pass(x, varied) for x in (eqn, self.alignment.eqns[eqn])]

    @functools.cached_property
    def _backward_pass(self) -> Callable[..., ClosedJaxpr | None]:
        """Traces a rule once for all scopes, since each layer calls the same `jit` of `relu`."""
        if isinstance(self._outer, ScopeWithRules):
            return self._outer._backward_pass
        return functools.cache(backward_pass)


def _cotangents(results: list[Fact]) -> list[Fact]:
    return [Fact(rows=x.rows, in_row_loop=x.in_row_loop, varies=True) for x in results]


def _for_rule(fact: Fact) -> frozenset[Reduction]:
    return frozenset(x._replace(for_rule=True) for x in fact.counts)
