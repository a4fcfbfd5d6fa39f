"""What one equation costs: the sizes of its arrays, what JAX saves for it, and its FLOPs."""

import functools
import math
import statistics
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var, primitives

from zero_jax._jaxpr import compat
from zero_jax._jaxpr.interpret import aval_of, shape_of
from zero_jax._jaxpr.primitives import HINTS, MATMULS, MOVEMENT, REDUCTIONS, named, operation_of
from zero_jax._jaxpr.rewrite import Atom, variables
from zero_jax._jaxpr.subjaxprs import CONTROL_FLOW, CUSTOM_DERIVATIVES, Construct, construct_of
from zero_jax._passes.activations.context import ActivationContext
from zero_jax._passes.activations.facts import elements, is_floating, itemsize
from zero_jax._passes.activations.liveness import Buffers, Cost, Role
from zero_jax._passes.activations.program import Node, Program
from zero_jax._passes.policy import MATRICES_IN_A_LAYER

# Their derivatives read no floating-point value.
_LINEAR = (MOVEMENT | HINTS) | named(
    """add add_any ceil convert_element_type cumsum dynamic_update_slice floor gather neg pad pvary
    reduce_precision reduce_sum reduce_window_sum rev round scatter-add select_n sign sub tile"""
)
_FROM_RESULT = named("exp exp2 expm1 logistic tan tanh")
_ALIASES = HINTS | named("reshape squeeze stop_gradient")
_HASH_COPIES = 9  # Of its state, that a loop over Threefry's rounds holds.
_FUSED = 8  # The most operands of one fusion.


class Operations:
    """The costs of single equations.

    Attributes:
      scale: For each variable that is cut into tiles, the share that one has.
    """

    def __init__(
        self, program: Program, context: ActivationContext, whole: "Operations | None" = None
    ):
        self.program, self.context = program, context
        self.scale: dict[Var, float] = {}
        self.count = functools.cache(self._count)
        self.size = functools.cache(self._size)
        self.cost = functools.cache(self._cost)
        self._stored: Any = whole._stored if whole else functools.cache(self._sources)
        for var in () if whole else program.producer:  # In order, so that it never recurses far.
            self._stored(var)

    def scaled(self, cut: Iterable[Var], share: float) -> "Operations":
        tile = Operations(self.program, self.context, self)
        tile._usual_weight = self._usual_weight
        tile.scale = self.scale | {x: self.scale.get(x, 1) * share for x in cut}
        return tile

    def is_weight(self, var: Var) -> bool:
        return bool(self.program.facts[var].weights)

    def has_cotangent(self, var: Var) -> bool:
        return self.context.has_backward and self.program.is_active(var)

    def cotangents(self, reads: list[Var]) -> dict[Var, int]:
        return {x: self.size(x) * (self.has_cotangent(x) and not self.is_weight(x)) for x in reads}

    def values(self, writes: list[Var]) -> dict[Var, int]:
        return {x: self.size(x) * (not self.is_weight(x)) for x in writes}

    def kept(self, values: list[Var]) -> Buffers:
        """What keeping some values takes. Arguments and weights are there anyway."""
        is_free = self.program.is_argument
        return {
            (x, Role.SAVED): self.size(x) * (not is_free(x) and not self.is_weight(x))
            for x in values
        }

    def weights_in(self, reads: list[Var]) -> frozenset[int]:
        return frozenset().union(*(self.program.facts[x].weights for x in reads))

    def gathers(self, reads: list[Var], ahead: int = 0) -> Buffers:
        """What the weights among `reads` take while they are read, and their gradients made."""
        found: Buffers = {}
        axes = self.context.axes
        unreduced = self.context.reduce_dtype.itemsize * (axes.size(axes.data) > 1)
        for x in filter(self.is_weight, reads):
            if self._is_gathered(x):
                found[x, Role.GATHERED] = self.size(x) + min(ahead, self.size(x))
            if self.has_cotangent(x):
                found[x, Role.GRADIENT] = self.size(x) + self.count(x) * unreduced
        return found

    def held_by(self, node: Node, reads: list[Var]) -> list[Var]:
        """A loop around the whole model, as in sampling, gathers a layer at a time."""
        if construct_of(node.eqn) not in CONTROL_FLOW:
            return reads
        inner = [x for scope in node.scopes for x in scope.nodes]
        has_loop = any(
            construct_of(x.eqn) in CONTROL_FLOW and self.weights_in(x.reads) for x in inner
        )
        matrices = sum(self.is_weight(x) and len(shape_of(x)) > 1 for x in reads)
        return [] if has_loop or matrices > MATRICES_IN_A_LAYER else reads

    def _count(self, var: Var) -> int:
        names = tuple(name for name, _ in self.program.facts[var].sharded)
        return math.ceil(elements(var) * self.scale.get(var, 1) / self.context.axes.size(names))

    def _size(self, var: Var) -> int:
        widens = self.context.axes.backend.widens_narrow_types and is_floating(var)
        if widens and compat.CPU_STORES_BFLOAT16:
            widens = aval_of(var).dtype != jnp.bfloat16
        return self.count(var) * max(itemsize(var.aval), 4 * widens)

    def _cost(self, node: Node, is_stacked: bool) -> Cost:
        """With `is_stacked`, a loop stores just what JAX saves, and the compiler has no say."""
        backend, differentiated = (
            self.context.axes.backend,
            any(map(self.has_cotangent, node.writes)),
        )
        writes = (
            {x: self._stored_bytes(x) for x in node.writes}
            if node.is_fusible
            else self.values(node.writes)
        )
        needs, own = self._residuals(node, is_stacked) if differentiated else ([], 0)
        is_fused = node.is_fusible and not is_stacked and backend.fuses_again
        saved = self.kept(
            [y for x in needs for y in (self._stored(x) if is_fused else [self._aliased(x)])]
        )
        if own:
            saved[node.writes[0], Role.DERIVATIVE] = own
        flops, scratch = self._flops(node.eqn), self._scratch(node)
        return Cost(
            self.cotangents(node.reads),
            writes,
            saved,
            scratch,
            flops,
            backward=flops * sum(map(self.has_cotangent, node.reads)) * differentiated,
            weights=self.weights_in(node.reads),
            is_fusible=node.is_fusible and not self._is_loop(node),
            needs=needs,
            reruns=own > 0,
        )

    def _scratch(self, node: Node) -> Buffers:
        is_whole = not node.is_copy and not self._looks_up_in_shards(node)
        reads = self.held_by(node, node.reads)
        scratch = self.gathers(reads, self._usual_weight) if is_whole else {}
        if self._is_loop(node):
            scratch[node.writes[0], Role.LIVE] = _HASH_COPIES * self.size(node.writes[0])
        if not node.is_fusible and operation_of(node.eqn) not in REDUCTIONS:
            fused = (x for x in node.reads if not self.is_weight(x) and self._stored(x) != [x])
            scratch |= {(x, Role.COPY): self.size(x) - self._stored_bytes(x) for x in fused}
        return scratch

    @functools.cached_property
    def _usual_weight(self) -> int:
        """The bytes of the next weight, which is on its way while one is in use."""
        matmuls = {x for x in self.program.producer.values() if operation_of(x.eqn) in MATMULS}
        sizes = [self.size(x) for node in matmuls for x in node.reads if self.is_weight(x)]
        return statistics.median_high(sizes or [0])

    def _looks_up_in_shards(self, node: Node) -> bool:
        """Whether rows travel in place of an embedding, as they do for few tokens."""
        if (
            node.eqn.primitive is not lax.gather_p
            or self.context.axes.size(self.context.axes.shard) != self.context.axes.mesh.size
        ):
            return False
        table, indices = node.eqn.invars
        return 2 * elements(indices) <= shape_of(table)[0] and self._is_gathered(table)

    def _is_gathered(self, atom: Atom) -> bool:
        return any(self.context.weights[i].is_gathered for i in self.program.facts_of(atom).weights)

    def _is_loop(self, node: Node) -> bool:
        is_hash = node.eqn.primitive is primitives.threefry2x32_p
        return is_hash and self.context.axes.backend.hashes_in_a_loop

    def _stored_bytes(self, var: Var) -> int:
        return sum(self.kept(self._stored(var)).values())

    def _sources(self, var: Var) -> list[Var]:
        """What the compiler stores in place of a value that it can compute within each reader."""
        node = self.program.producer.get(var)
        if node is None or not node.is_fusible or self.is_weight(var):
            return [var]
        sources = list(
            {y: None for x in node.reads for y in self._stored(x) if not self.is_weight(y)}
        )
        is_smaller = len(sources) <= _FUSED and sum(map(self.size, sources)) <= 1.1 * self.size(var)
        return sources if is_smaller else [var]

    def _aliased(self, var: Var) -> Var:
        node = self.program.producer.get(var)
        is_alias = node and node.reads and operation_of(node.eqn) in _ALIASES
        return self._aliased(node.reads[0]) if node and is_alias else var

    def _residuals(self, node: Node, is_stacked: bool) -> tuple[list[Var], int]:
        """The operands and results that JAX saves for an equation, and the bytes of all else."""
        eqn, op, result = node.eqn, operation_of(node.eqn), node.writes[0]
        derivative = self.size(result) * is_stacked
        if self.is_weight(result):
            return [], 0
        if op in _LINEAR:
            return [x for x in node.reads if not is_floating(x)], 0
        if op in MATMULS | {lax.mul_p}:
            pairs = zip(eqn.invars[:2], eqn.invars[1::-1], strict=True)
            read = [x for x, other in pairs if isinstance(other, Var) and self.has_cotangent(other)]
            return variables([*read, *eqn.invars[2:]]), 0
        if op is lax.div_p:
            is_varied = isinstance(eqn.invars[1], Var) and self.has_cotangent(eqn.invars[1])
            return variables(eqn.invars[not is_varied :]), 0
        if op in _FROM_RESULT:
            return [result], 0 if op is lax.exp_p else derivative
        if node.is_fusible:
            if construct_of(eqn) is Construct.CUSTOM_JVP and self._saved_by_rule(node) == ([], 0):
                return [], 0
            return [] if derivative else node.reads, derivative
        if construct_of(eqn) is Construct.REMAT:
            return node.reads, 0
        if construct_of(eqn) in CUSTOM_DERIVATIVES:
            return self._saved_by_rule(node)
        return [*node.reads, *node.writes], 0

    def _saved_by_rule(self, node: Node) -> tuple[list[Var], int]:
        eqn = node.eqn
        if (traced := self.program.slicer.forward_rule(eqn)) is None:
            return [*node.reads, *node.writes], 0
        n_results, jaxpr = len(eqn.outvars), traced.jaxpr
        inner = map(id, (*jaxpr.invars, *jaxpr.outvars[:n_results]))  # A literal has no hash.
        edges = dict(zip(inner, (*eqn.invars, *eqn.outvars), strict=True))
        saved = set(variables(jaxpr.outvars[n_results:]))
        own = sum(elements(x) * itemsize(x.aval) for x in saved if id(x) not in edges)
        share = self.count(node.writes[0]) / max(elements(node.writes[0]), 1)
        return variables(edges[id(x)] for x in saved if id(x) in edges), int(share * own)

    def _flops(self, eqn: JaxprEqn) -> float:
        op = operation_of(eqn)
        if op in MOVEMENT | _ALIASES or not eqn.outvars or self.is_weight(eqn.outvars[0]):
            return 0
        if op not in MATMULS:
            return max(map(self.count, variables([*eqn.invars, *eqn.outvars])))
        result, (lhs, rhs) = eqn.outvars[0], map(shape_of, eqn.invars[:2])
        if op is lax.conv_general_dilated_p:
            features = rhs[eqn.params["dimension_numbers"].rhs_spec[0]]
            return 2 * self.count(result) * math.prod(rhs) / max(features, 1)
        if op is not lax.dot_general_p:
            return 2 * self.count(result) * lhs[-1]
        terms = math.prod(lhs[dim] for dim in eqn.params["dimension_numbers"][0][0])
        # A tile of the terms leaves the result its size.
        share = min(self.scale.get(x, 1) for x in variables([*eqn.invars, result]))
        return 2 * self.count(result) * terms * share / self.scale.get(result, 1)
