"""Finds attention: a softmax whose shares only weigh the terms of one matmul."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var, primitives

from zero_jax._core.mesh import Axes
from zero_jax._jaxpr.factors import Cut
from zero_jax._jaxpr.interpret import aval_of, shape_of
from zero_jax._jaxpr.primitives import HINTS, Operation, named, operation_of
from zero_jax._jaxpr.rewrite import Atom, variables
from zero_jax._jaxpr.slicing import Axis, cuts_in
from zero_jax._passes.activations.bounds import bounds
from zero_jax._passes.activations.facts import elements
from zero_jax._passes.activations.program import Node, Program, Scope
from zero_jax._passes.activations.regions import Finder, Region

# A policy may save what has a name, so that must stay as it is.
_CASTS = (HINTS - {primitives.name_p}) | named("convert_element_type")
MOVES = named("reshape squeeze transpose")


class Mask(NamedTuple):
    """A choice between scores, which are case `shown`, and constants of at most `fill`."""

    eqn: JaxprEqn
    shown: int
    fill: float


class Attention(NamedTuple):
    """The equations from the product of queries and keys to the weighted sum of values.

    Attributes:
      region: All of them. It writes only that sum.
      scores: The softmax's operand.
      product: The matmul of queries and keys, if no other matmul is as large as the scores.
      key_dim: The dimension of those that it sums over.
      keys: That axis.
      total: The sum of the exponentials.
      path: From the division by it to the last matmul, each with the position of the shares.
      mask: The choice that makes the softmax's operand, if one does.
    """

    region: Region
    scores: Var
    product: JaxprEqn | None
    key_dim: int
    keys: Axis
    total: Var
    path: list[tuple[Node, int]]
    mask: Mask | None


class Matcher:
    """Finds the attention of one scope."""

    def __init__(self, program: Program, scope: Scope, axes: Axes):
        self._program, self._scope, self._own = program, scope, set(scope.nodes)
        self._finder = Finder(program, scope, axes)
        self._readers: dict[Var, list[Node]] = collections.defaultdict(list)
        for node in scope.nodes:
            for var in node.reads:
                self._readers[var].append(node)

    def __iter__(self) -> Iterator[Attention]:
        divisions = (x for x in self._scope.nodes if x.eqn.primitive is lax.div_p)
        taken: set[Node] = set()
        for attention in filter(None, map(self._around, divisions)):
            if taken.isdisjoint(attention.region.nodes):  # Two softmaxes may meet in one matmul.
                taken.update(attention.region.nodes)
                yield attention

    def axis(self, region: Region, var: Var, dim: int) -> Axis | None:
        """The axis of a dimension, if each device has all of it and each use agrees on it."""
        length, eqns, edges = shape_of(var)[dim], [], set(region.reads)
        for node in region.nodes:
            # Queries and keys may share their positions, so those are made whole.
            is_small = all(elements(x) * length <= elements(var) for x in node.writes)
            if node.is_copy and is_small and edges.issuperset(node.reads):
                edges.update(node.writes)
            else:
                eqns.append(node.eqn)
        axis = self._program.slicer.follow(eqns, [(var, Cut(dim))], length, edges.__contains__)
        made: dict[Atom, Cut] = {}
        for eqn in eqns:
            factor = axis.factors.get(eqn)
            needed = factor.operands if factor else (None,) * len(eqn.invars)
            pairs = zip(eqn.invars, needed, strict=True)
            if any(isinstance(x, Var) and made.get(x, cut) != cut for x, cut in pairs):
                return None
            for x, cut in cuts_in(eqn, factor) if factor else ():
                facts = self._program.facts[x]
                if cut != Cut(cut.dim) or facts.weights:
                    return None
                if x in eqn.outvars:
                    made[x] = cut
        return None if self._program.facts[var].axes_of(dim) else axis

    def _around(self, division: Node) -> Attention | None:
        core = [division]
        numerator, denominator = division.eqn.invars
        power = self._back(numerator, lax.exp_p, core)
        shifted = power and self._back(power.eqn.invars[0], lax.sub_p, core)
        total = self._reduction(denominator, lax.reduce_sum_p, core)
        if not (shifted and total) or self._back(total.eqn.invars[0], lax.exp_p, core) is not power:
            return None
        scores, shift = shifted.eqn.invars
        largest = self._reduction(shift, lax.reduce_max_p, core)
        if not largest or largest.eqn.invars[0] is not scores or not isinstance(scores, Var):
            return None
        (key_dim,) = total.eqn.params["axes"]
        if tuple(largest.eqn.params["axes"]) != (key_dim,) or not (path := self._path(division)):
            return None
        making = set(self._making(scores))
        members = {*core, *(node for node, _ in path), *making}
        region, last = self._finder.closed(members), path[-1][0]
        if region is None or region.writes != last.writes:
            return None
        if not all(node in members or node.is_copy for node in region.nodes):
            return None
        # The shares are zero where the scores are hidden, so only these may sum over the keys.
        keys = self.axis(region, scores, key_dim)
        sums = {eqn for eqn, factor in keys.factors.items() if factor.reduces} if keys else None
        if not keys or sums != {largest.eqn, total.eqn, last.eqn}:
            return None
        if len(last.eqn.params["dimension_numbers"][0][0]) != 1:  # It also sums over queries.
            return None
        matmuls = [node.eqn for node in making if node.eqn.primitive is lax.dot_general_p]
        product = matmuls[0] if len(matmuls) == 1 else None
        mask = self._mask(scores, making)
        return Attention(region, scores, product, key_dim, keys, total.writes[0], path, mask)

    def _mask(self, scores: Var, making: set[Node]) -> Mask | None:
        """Nothing but the softmax may read it, since its derivative will differ."""
        node = self._node(scores)
        while node in making and operation_of(node.eqn) in _CASTS:
            node = self._node(node.eqn.invars[0])
            if node is None or len(self._readers[node.writes[0]]) != 1:
                return None
        if node not in making or node.eqn.primitive is not lax.select_n_p:
            return None
        cases = node.eqn.invars[1:]
        shown = [i for i, x in enumerate(cases) if self._program.facts_of(x).varies]
        if len(cases) != 2 or len(shown) != 1:
            return None
        return Mask(node.eqn, shown[0], bounds(self._program, cases[1 - shown[0]], {}).high)

    def _node(self, atom: Atom) -> Node | None:
        node = self._program.producer.get(atom) if isinstance(atom, Var) else None
        return node if node in self._own else None

    def _back(self, atom: Atom, wanted: Operation, core: list[Node]) -> Node | None:
        """The operation that makes a value, apart from what leaves it as it is."""
        while node := self._node(atom):
            core.append(node)
            op, operands = operation_of(node.eqn), node.eqn.invars
            if op is wanted:
                return node
            if op is lax.max_p:  # The initial value of a maximum.
                operands = [x for x in operands if bounds(self._program, x, {}).high != -np.inf]
            elif op not in _CASTS and not (op is lax.stop_gradient_p and self._is_shift(node)):
                return None
            if len(operands) != 1:
                return None
            atom = operands[0]
        return None

    def _is_shift(self, node: Node) -> bool:
        """Only the maximum's gradient may be stopped, since a softmax does not depend on it."""
        for _ in range(len(self._own)):
            sources = [x for x in map(self._node, node.eqn.invars) if x and x.reads]
            if len(sources) != 1 or node.eqn.primitive in (lax.reduce_max_p, lax.reduce_sum_p):
                break
            node = sources[0]
        return node.eqn.primitive is lax.reduce_max_p

    def _reduction(self, atom: Atom, wanted: Operation, core: list[Node]) -> Node | None:
        """The reduction over one dimension that makes a value, if that dimension is put back."""
        spread = self._back(atom, lax.broadcast_in_dim_p, core)
        found = spread and self._back(spread.eqn.invars[0], wanted, core)
        if not spread or not found or len(axes := found.eqn.params["axes"]) != 1:
            return None
        others = [d for d in range(len(shape_of(found.eqn.invars[0]))) if d not in axes]
        return found if list(spread.eqn.params["broadcast_dimensions"]) == others else None

    def _path(self, division: Node) -> list[tuple[Node, int]] | None:
        """What the shares pass on their way to a matmul. All of it is linear in them."""
        path = [(division, 0)]
        while len(readers := self._readers[shares := path[-1][0].writes[0]]) == 1:
            (node,) = readers
            positions = [i for i, x in enumerate(node.eqn.invars) if x is shares]
            if len(positions) != 1 or not _has_range(shares):
                return None
            path.append((node, positions[0]))
            if node.eqn.primitive is lax.dot_general_p:
                return path if _has_range(node.writes[0]) else None
            if not self._is_linear(*path[-1]):
                return None
        return None

    def _is_linear(self, node: Node, position: int) -> bool:
        op, operands = operation_of(node.eqn), node.eqn.invars
        if op in _CASTS | MOVES:
            return True
        if shape_of(operands[position]) != shape_of(node.writes[0]):
            return False
        if op is lax.select_n_p:  # As in dropout.
            others = (x for i, x in enumerate(operands) if i not in (0, position))
            return all(bounds(self._program, x, {}) == (0, 0) for x in others)
        return op is lax.mul_p or (op is lax.div_p and position == 0)

    def _making(self, scores: Var) -> Iterator[Node]:
        """The equations with results as large as the scores, back to the matmul."""
        waiting, seen = [scores], {scores}
        while waiting:
            node = self._node(waiting.pop())
            if node and (node.is_fusible or node.eqn.primitive is lax.dot_general_p):
                yield node
                reads = variables(node.eqn.invars) if node.is_fusible else []
                waiting += (new := {x for x in reads if elements(x) >= elements(scores)} - seen)
                seen |= new


def _has_range(var: Var) -> bool:
    """Whether its dtype holds a sum that is not yet divided, which float16 may not."""
    dtype = aval_of(var).dtype
    return jnp.issubdtype(dtype, jnp.floating) and float(jnp.finfo(dtype).max) > 1e30
