"""A function as a tree of scopes, with its calls inlined and each variable defined once.

A value that is much larger than what it is made of, such as a mask, is made anew by each equation
that reads it. So is a cast or a slice of a weight. Neither then crosses the edge of a tile, a loop
or a checkpoint, or ties one layer to another.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from zero_jax._core.quantized import dequantize_p
from zero_jax._jaxpr.dimensions import sharding_map
from zero_jax._jaxpr.interpret import has_derivative, touches_refs
from zero_jax._jaxpr.notes import note_p
from zero_jax._jaxpr.primitives import MATMULS, MOVEMENT, POINTWISE, named, operation_of
from zero_jax._jaxpr.rewrite import Atom, inlinable_body, types_of, variables
from zero_jax._jaxpr.slicing import Slicer
from zero_jax._jaxpr.subjaxprs import (
    CONTROL_FLOW,
    Construct,
    PortKind,
    bodies,
    can_retrace,
    construct_of,
    containing,
    params_of,
)
from zero_jax._passes.activations.early_slices import sliced_early
from zero_jax._passes.activations.facts import Facts, Inference, elements
from zero_jax._passes.activations.spellings import respelled

_FUSIBLE = POINTWISE | MOVEMENT | named("iota pad rev tile") | {dequantize_p}
_LOOKUPS = named("dot_general gather")
# A value is made anew if it is this many times as large as its sources, by so few equations.
_EXPANSION, _LONGEST_CHAIN = 4, 200
# The note on what goes into the bands of one attention, and on what comes out of each.
BANDED = "banded"


@dataclasses.dataclass(eq=False)
class Node:
    """An equation.

    Attributes:
      eqn: It has the tree's variables.
      callers: The calls that it was inlined from, innermost first.
      scopes: Its bodies.
      is_open: Whether those can be rewritten.
      constant: The operands that they read from the enclosing scope, and not from an input.
      is_copy: Whether it was made anew for one reader.
    """

    eqn: JaxprEqn
    callers: tuple[JaxprEqn, ...] = ()
    scopes: Sequence["Scope"] = ()
    is_open: bool = False
    constant: Collection[int] = ()
    is_copy: bool = False

    @functools.cached_property
    def reads(self) -> list[Var]:
        passed = variables(x for i, x in enumerate(self.eqn.invars) if i not in self.constant)
        return list(dict.fromkeys([*passed, *(x for s in self.scopes for x in s.captured)]))

    @property
    def writes(self) -> list[Var]:
        return self.eqn.outvars

    @property
    def is_pinned(self) -> bool:
        """Whether it must run once, and in its place."""
        return bool(self.eqn.effects) or touches_refs(self.eqn)

    @property
    def is_banded(self) -> bool:
        return self.eqn.primitive is note_p and self.eqn.params["note"] == BANDED

    @functools.cached_property
    def is_fusible(self) -> bool:
        return _is_fusible(self.eqn)


@dataclasses.dataclass(eq=False)
class Scope:
    """The body of the function, or of an equation. An input that is None is read from outside."""

    inputs: list[Var | None]
    nodes: list[Node]
    results: list[Atom]

    @functools.cached_property
    def captured(self) -> list[Var]:
        own = {*self.inputs, *(x for node in self.nodes for x in node.writes)}
        read = [*(x for node in self.nodes for x in node.reads), *variables(self.results)]
        return [x for x in dict.fromkeys(read) if x not in own]

    def runs(self, times: int = 1) -> Iterator[tuple["Scope", int]]:
        """This scope and those within it that can be rewritten, and how often each runs."""
        yield self, times
        for node in self.nodes:
            for scope in node.scopes if node.is_open else ():
                yield from scope.runs(times * node.eqn.params.get("length", 1))


class _Recipe(NamedTuple):
    """How to make a value anew, from `sources`, in at most `length` equations."""

    node: Node
    sources: frozenset[Var]
    length: int


class Program:
    """A function's tree, and what is known about its variables.

    Attributes:
      root: The function's own scope.
      constants: The values of the variables that nothing defines.
      facts: For each variable.
      producer: The node that defines a variable.
      slicer: Knows its equations' derivative rules.
      depth: How many of the loops around a variable change it.
      reaches_results: The variables through which a derivative may flow from the results, or with
        `has_aux` from the first.
    """

    def __init__(self, jaxpr: ClosedJaxpr, facts: Sequence[Facts], has_aux: bool = False):
        self.constants: dict[Var, Any] = {}
        self.facts: dict[Var, Facts] = {}
        self.producer: dict[Var, Node] = {}
        self.depth: dict[Var, int] = {}
        self.reaches_results: set[Var] = set()
        self.slicer = Slicer()
        self._scope_of: dict[Var, list[Node]] = {}
        self._holder: dict[Var, Node] = {}
        self._recipes: dict[Var, _Recipe] = {}
        self._inference = Inference()
        self._nodes: list[Node] = []
        self._loops = 0
        self._shard_maps = 0
        inputs = list(map(self._input, jaxpr.in_avals, facts))
        self.root = self._scope(jaxpr, inputs, inputs, ())
        self._follow_back(self.root, self.root.results[: 1 if has_aux else None])

    def facts_of(self, atom: Atom) -> Facts:
        return self.facts[atom] if isinstance(atom, Var) else Facts()

    def is_active(self, var: Var) -> bool:
        """Whether the backward pass computes a cotangent for it."""
        return self.facts[var].varies and var in self.reaches_results

    def is_argument(self, var: Var) -> bool:
        return var not in self.producer and var not in self._holder

    def origin(self, var: Var) -> Node | None:
        """The node that defines a variable, or whose body takes it."""
        return self.producer.get(var) or self._holder.get(var)

    def _input(self, aval: Any, facts: Facts, depth: int = 0) -> Var:
        var = Var(aval)
        self.facts[var], self.depth[var] = facts, depth
        return var

    def _scope(
        self,
        jaxpr: ClosedJaxpr,
        inputs: Sequence[Var | None],
        args: Sequence[Atom],
        callers: tuple[JaxprEqn, ...],
    ) -> Scope:
        outer, self._nodes = self._nodes, []
        results = self._made_anew(self._inline(jaxpr, args, callers))
        needed, kept = set(variables(results)), []
        for node in reversed(self._nodes):
            if node.is_pinned or not needed.isdisjoint(node.writes):
                needed.update(node.reads)
                kept.append(node)
                self._shard_copies(node)
        self._nodes = outer
        return Scope(list(inputs), kept[::-1], results)

    def _follow_back(self, scope: Scope, differentiated: Sequence[Atom]) -> None:
        reached = self.reaches_results
        reached.update(variables(differentiated))
        for node in reversed(scope.nodes):
            flows = [
                x in reached and has_derivative(node.eqn, i) for i, x in enumerate(node.writes)
            ]
            if not (node.is_pinned or any(flows)):
                continue
            reached.update(node.reads)
            for inner, body in zip(node.scopes, bodies(node.eqn), strict=False):
                ports = zip(inner.results, body.outputs, strict=True)
                self._follow_back(
                    inner, [x for x, at in ports if flows[at.position] or at.role is PortKind.CARRY]
                )

    def _shard_copies(self, node: Node) -> None:
        """The compiler divides a mask like what it is applied to."""
        eqn, is_call = node.eqn, node.scopes and not node.is_fusible
        if not node.writes or is_call or not (wanted := self.facts[node.writes[0]].sharded):
            return
        for i, x in enumerate(eqn.invars):
            if isinstance(x, Var) and x in self.producer and self.producer[x].is_copy:
                targets, known = sharding_map(eqn, i), self.facts[x]
                more = tuple((name, targets.index(d)) for name, d in wanted if d in targets)
                if not known.weights:
                    self.facts[x] = self._inference.join(known, Facts(more))

    def _inline(
        self, closed: ClosedJaxpr, args: Sequence[Atom], callers: tuple[JaxprEqn, ...]
    ) -> list[Atom]:
        jaxpr = closed.jaxpr
        names: dict[Var, Atom] = dict(zip(jaxpr.invars, args, strict=True))
        for var, value in zip(jaxpr.constvars, closed.consts, strict=True):
            names[var] = own = self._input(var.aval, Facts())
            self.constants[own] = value

        def renamed(atoms: Sequence[Atom]) -> list[Atom]:
            return [names[x] if isinstance(x, Var) else x for x in atoms]

        for eqn in jaxpr.eqns:
            source = eqn.source_info
            if callers:
                source = source.replace(
                    name_stack=callers[0].source_info.name_stack + source.name_stack
                )
            results = self._add(eqn.replace(renamed(eqn.invars), source_info=source), callers)
            names.update(zip(eqn.outvars, results, strict=True))
        return renamed(jaxpr.outvars)

    def _add(self, eqn: JaxprEqn, callers: tuple[JaxprEqn, ...]) -> Sequence[Atom]:
        if construct_of(eqn) is Construct.CALL and (body := inlinable_body(eqn)):
            return self._inline(body, eqn.invars, (eqn, *callers))
        # A `shard_map` is only read, and its axes are not bound here.
        if not self._shard_maps and (spelling := respelled(eqn, self._equation_of)):
            with eqn.ctx.manager:
                body = jax.make_jaxpr(spelling)(*types_of(eqn.invars))
            return self._inline(body, eqn.invars, (eqn, *callers))
        if eqn.primitive is lax.slice_p:

            def define(new: JaxprEqn, old: JaxprEqn) -> Var:
                inlined = (eqn, *callers) if old is eqn else self.producer[old.outvars[0]].callers
                return self._define(new, inlined)[0]

            if narrowed := sliced_early(eqn, self._may_copy, define):
                return [narrowed]
        return self._define(eqn, callers)

    def _equation_of(self, atom: Atom) -> JaxprEqn | None:
        return self.producer[atom].eqn if isinstance(atom, Var) and atom in self.producer else None

    def _may_copy(self, atom: Atom) -> JaxprEqn | None:
        """The equation of an activation, unless a copy would run in more iterations than it."""
        eqn = self._equation_of(atom)
        if eqn is None or eqn.effects or self.facts_of(atom).weights:
            return None
        if self.producer[eqn.outvars[0]].is_banded:  # Each band would make its keys again.
            return None
        return eqn if self._scope_of[eqn.outvars[0]] is self._nodes else None

    def _define(self, eqn: JaxprEqn, callers: tuple[JaxprEqn, ...]) -> list[Var]:
        facts = self._inference.step(eqn, list(map(self.facts_of, eqn.invars)))
        depth = max((self.depth[x] for x in variables(eqn.invars)), default=0)
        results = [self._input(x.aval, f, depth) for x, f in zip(eqn.outvars, facts, strict=True)]
        node = Node(eqn.replace(outvars=results), callers)
        self.producer.update(dict.fromkeys(results, node))
        self._scope_of.update(dict.fromkeys(results, self._nodes))
        if recipe := self._recipe(node):
            self._recipes.update(dict.fromkeys(results, recipe))
            return results
        node.is_open = _is_open(eqn)
        operands = list(eqn.invars)
        is_closure = node.is_open and construct_of(eqn) is not Construct.SHARD_MAP
        ports = bodies(eqn)[0].inputs if is_closure else ()
        node.constant = {port.position for port in ports if port.role is PortKind.CONST}
        passed = [i for i in range(len(operands)) if i not in node.constant]
        for i, x in zip(passed, self._made_anew([operands[i] for i in passed]), strict=True):
            operands[i] = x
        node.eqn = node.eqn.replace(operands)
        node.scopes = self._bodies(node)
        self._nodes.append(node)
        return results

    def _bodies(self, node: Node) -> list[Scope]:
        eqn, construct = node.eqn, construct_of(node.eqn)
        if not (found := bodies(eqn)):
            return []
        given = list(map(self.facts_of, eqn.invars))
        if construct is Construct.SHARD_MAP:
            facts = [Facts(is_data=True, varies=x.varies) for x in given]
        else:
            facts = self._inference.through(eqn, given).inputs
        is_loop = construct in (Construct.SCAN, Construct.WHILE)
        self._loops += is_loop
        self._shard_maps += construct is Construct.SHARD_MAP
        scopes = []
        for body in found[:1] if construct is Construct.WHILE else found:
            triples = zip(body.inputs, body.jaxpr.in_avals, facts, strict=True)
            inputs = [
                None if port.position in node.constant else self._input(aval, known, self._loops)
                for port, aval, known in triples
            ]
            self._holder.update(dict.fromkeys(filter(None, inputs), node))
            args = [x or eqn.invars[p.position] for x, p in zip(inputs, body.inputs, strict=True)]
            # The equation keeps its own scope for profiles.
            caller = eqn.replace(source_info=eqn.source_info.replace(name_stack=_NO_NAMES))
            scopes.append(self._scope(body.jaxpr, inputs, args, (caller, *node.callers)))
        self._loops -= is_loop
        self._shard_maps -= construct is Construct.SHARD_MAP
        return scopes

    def _recipe(self, node: Node) -> _Recipe | None:
        eqn, operands = node.eqn, variables(node.eqn.invars)
        if node.is_pinned or not node.writes:
            return None
        inner = [self._recipes[x] for x in operands if x in self._recipes]
        sources = frozenset(x for x in operands if x not in self._recipes)
        recipe = _Recipe(
            node, sources.union(*(x.sources for x in inner)), 1 + sum(x.length for x in inner)
        )
        if recipe.length > _LONGEST_CHAIN:
            return None
        if self.facts[node.writes[0]].weights:
            return recipe if node.is_fusible or operation_of(eqn) in _LOOKUPS else None
        # A table of biases is looked up by a gather, or by a matmul with one-hot positions.
        is_lookup = (
            operation_of(eqn) in _LOOKUPS
            and any(
                x in self._recipes
                and not self.facts[x].weights
                and (eqn.primitive is lax.gather_p or not self.facts[x].is_data)
                for x in operands
            )
            and any(self.facts[x].weights for x in operands)
        )
        expands = _EXPANSION * sum(map(elements, recipe.sources)) <= elements(node.writes[0])
        return recipe if expands and (node.is_fusible or is_lookup) else None

    def _made_anew(self, atoms: Sequence[Atom]) -> list[Atom]:
        copies: dict[Var, Var] = {}

        def copy(atom: Atom) -> Atom:
            if isinstance(atom, Literal) or atom not in self._recipes:
                return atom
            if atom not in copies:
                node = self._recipes[atom].node
                operands = list(map(copy, node.eqn.invars))
                results = [self._input(x.aval, self.facts[x], self.depth[x]) for x in node.writes]
                own = Node(node.eqn.replace(operands, results), node.callers, is_copy=True)
                self._nodes.append(own)
                self.producer.update(dict.fromkeys(results, own))
                self._scope_of.update(dict.fromkeys(results, self._nodes))
                copies.update(zip(node.writes, results, strict=True))
            return copies[atom]

        return list(map(copy, atoms))


_NO_NAMES = jax.extend.source_info_util.new_name_stack()


def _is_open(eqn: JaxprEqn) -> bool:
    construct = construct_of(eqn)
    is_plain = construct is Construct.REMAT and params_of(eqn)["policy"] is None
    if is_plain and not containing(_is_costly)(bodies(eqn)[0].jaxpr.jaxpr):
        return False  # As one operation, a checkpointed softmax can lie within a region.
    is_rewritable = construct in (Construct.REMAT, Construct.SCAN, Construct.COND)
    return construct is Construct.SHARD_MAP or (is_rewritable and can_retrace(eqn))


def _is_costly(eqn: JaxprEqn) -> bool:
    return operation_of(eqn) in MATMULS or construct_of(eqn) in CONTROL_FLOW or bool(eqn.effects)


def _is_fusible(eqn: JaxprEqn) -> bool:
    """Whether the compiler computes it within its reader, and never stores it."""
    if construct_of(eqn) in (Construct.CALL, Construct.CUSTOM_JVP) and bodies(eqn):
        return all(map(_is_fusible, bodies(eqn)[0].jaxpr.eqns))
    return operation_of(eqn) in _FUSIBLE
