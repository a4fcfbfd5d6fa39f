"""What one equation costs: the sizes of its arrays, what JAX saves for it, and its FLOPs."""

import functools
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from zero_jax._jaxpr.interpret import aval_of, bind, shape_of
from zero_jax._jaxpr.primitives import HINTS, MOVEMENT, REDUCTIONS, named, operation_of
from zero_jax._jaxpr.rewrite import types_of, variables
from zero_jax._jaxpr.subjaxprs import Construct, construct_of
from zero_jax._passes.activations.context import ActivationContext
from zero_jax._passes.activations.facts import elements
from zero_jax._passes.activations.liveness import Buffers, Cost, Role
from zero_jax._passes.activations.program import Node, Program

MATMULS = named("conv_general_dilated dot_general ragged_dot ragged_dot_general")
# Their derivatives read no floating-point value.
_LINEAR = (MOVEMENT | HINTS) | named(
    """add add_any ceil convert_element_type cumsum dynamic_update_slice floor gather neg pad pvary
    reduce_precision reduce_sum reduce_window_sum rev round scatter-add select_n sign sub tile"""
)
_FROM_RESULT = named("exp exp2 expm1 logistic tan tanh")
_ALIASES = HINTS | named("reshape squeeze stop_gradient")


class Operations:
    """The costs of single equations, with each variable in `scale` cut to that share."""

    def __init__(
        self, program: Program, context: ActivationContext, scale: Mapping[Var, float] | None = None
    ):
        self.program, self.context, self.scale = program, context, scale or {}
        self.count = functools.cache(self._count)
        self.size = functools.cache(self._size)
        self.cost = functools.cache(self._cost)
        self._held: dict[Var, int] = {}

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

    def gathers(self, reads: list[Var], copies: int = 1) -> Buffers:
        """What the weights among `reads` take while they are read, and their gradients made."""
        found: Buffers = {}
        axes, reduced = self.context.axes, self.context.reduce_dtype.itemsize
        for x in filter(self.is_weight, reads):
            sources = (self.context.weights[i] for i in self.program.facts[x].weights)
            if any(source.is_gathered for source in sources):
                found[x, Role.GATHERED] = copies * self.size(x)
            if self.has_cotangent(x):
                found[x, Role.GRADIENT] = self.size(x) + self.count(x) * reduced * (
                    axes.size(axes.data) > 1
                )
        return found

    def _count(self, var: Var) -> int:
        names = tuple(name for name, _ in self.program.facts[var].sharded)
        return math.ceil(elements(var) * self.scale.get(var, 1) / self.context.axes.size(names))

    def _size(self, var: Var) -> int:
        dtype = getattr(aval_of(var), "dtype", None)
        if dtype is None:
            return 0
        widens = self.context.axes.backend.widens_narrow_types and jnp.issubdtype(
            dtype, jnp.floating
        )
        return self.count(var) * max(dtype.itemsize, 4 * widens)

    def _cost(self, node: Node, is_stacked: bool) -> Cost:
        """With `is_stacked`, a loop stores just what JAX saves, and the compiler has no say."""
        eqn, op = node.eqn, operation_of(node.eqn)
        writes, scratch = self.values(node.writes), {}
        if node.is_fusible:
            sources = sum(
                self._held.get(x, self.size(x)) for x in node.reads if not self.is_weight(x)
            )
            writes = {x: min(n, sources) for x, n in writes.items()}
            self._held |= writes
        elif op not in REDUCTIONS:
            for x in node.reads:
                if x in self._held and not self.is_weight(x):
                    scratch[x, Role.LIVE] = self.size(x) - self._held[x]
        if not node.is_copy:
            scratch |= self.gathers(node.reads, copies=2)  # The next one is on its way.
        flops = self._flops(eqn)
        differentiated = any(map(self.has_cotangent, node.writes))
        varied = sum(map(self.has_cotangent, node.reads)) * differentiated
        saved = self._saved(node, is_stacked) if differentiated else {}
        weights, is_fusible = self.weights_in(node.reads), node.is_fusible
        return Cost(
            self.cotangents(node.reads),
            writes,
            saved,
            scratch,
            flops,
            flops * varied,
            0,
            0,
            weights,
            is_fusible,
        )

    def _saved(self, node: Node, is_stacked: bool) -> Buffers:
        eqn, op, result = node.eqn, operation_of(node.eqn), node.writes[0]
        derivative = {(result, Role.DERIVATIVE): self.size(result)} if is_stacked else {}
        if self.is_weight(result):
            return {}
        if op in _LINEAR:
            return self.kept([x for x in node.reads if not _is_inexact(x)])
        if op in MATMULS | {lax.mul_p}:
            pairs = zip(eqn.invars[:2], eqn.invars[1::-1], strict=True)
            read = [x for x, other in pairs if isinstance(other, Var) and self.has_cotangent(other)]
            return self.kept(variables([*read, *eqn.invars[2:]]))
        if op is lax.div_p:
            is_varied = isinstance(eqn.invars[1], Var) and self.has_cotangent(eqn.invars[1])
            return self.kept(variables(eqn.invars[not is_varied :]))
        if op in _FROM_RESULT:
            return self.kept([result]) | ({} if op is lax.exp_p else derivative)
        if construct_of(eqn) is Construct.CUSTOM_VJP:
            return self.kept(node.reads) | {(result, Role.DERIVATIVE): self._residuals(node)}
        if node.is_fusible:
            return derivative or self.kept(node.reads)
        return self.kept([*node.reads, *node.writes])

    def _residuals(self, node: Node) -> int:
        """The bytes that a `custom_vjp` saves, beyond its operands."""
        try:
            with node.eqn.ctx.manager:
                traced = jax.make_jaxpr(
                    lambda *xs: jax.vjp(lambda *xs: bind(node.eqn, xs), *xs)[1]
                )(*types_of(node.eqn.invars))
        except Exception:  # If it is really differentiated, JAX raises this again.
            return 0
        new = set(variables(traced.jaxpr.outvars)) - set(traced.jaxpr.invars)
        share = self.count(node.writes[0]) / max(elements(node.writes[0]), 1)
        return int(share * sum(elements(x) * aval_of(x).dtype.itemsize for x in new))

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


def _is_inexact(var: Var) -> bool:
    return jnp.issubdtype(getattr(aval_of(var), "dtype", bool), jnp.inexact)
