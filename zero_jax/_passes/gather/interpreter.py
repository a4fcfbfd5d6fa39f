"""Decides, for each equation that touches a weight, whether to defer it or to run it, and how."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.sharding import NamedSharding

from zero_jax._core.quantized import dequantize_p
from zero_jax._jaxpr.dimensions import divisible_dims
from zero_jax._jaxpr.interpret import Op, aval_of, bind, interpret, shape_of, source_of
from zero_jax._jaxpr.notes import note_p
from zero_jax._jaxpr.primitives import (
    ELEMENTWISE,
    HINTS,
    MATMULS,
    MOVEMENT,
    REDUCTIONS,
    name_of,
    named,
    operation_of,
)
from zero_jax._jaxpr.subjaxprs import (
    Construct,
    bodies,
    callee,
    can_retrace,
    construct_of,
    equations_in,
)
from zero_jax._passes.gather import batch, consume, decoded, lazy
from zero_jax._passes.gather.ahead import Ahead, Computed, can_shard
from zero_jax._passes.gather.batch import BatchDims
from zero_jax._passes.gather.custom_rules import with_reduced_gradients
from zero_jax._passes.gather.fallbacks import Effect, Fallback
from zero_jax._passes.gather.lazy import LazyTreeDef, is_lazy
from zero_jax._passes.gather.lifetime import Lifetime, barrier_cotangents
from zero_jax._passes.gather.pools import POOLS
from zero_jax._passes.gather.reader import Reader
from zero_jax._passes.gather.shard_maps import bind_widened
from zero_jax._passes.gather.specs import ConsumerSpec
from zero_jax._passes.gather.vjp import GatherMode
from zero_jax._passes.policy import MATRICES_IN_A_LAYER

# Only operations whose derivative is linear in the gradient may be deferred, since each device
# differentiates them with its unreduced one. A `custom_vjp` need not be, and a rounding is not.
_DEFERRABLE = (
    (ELEMENTWISE - {lax.reduce_precision_p})
    | MOVEMENT
    | named("bitcast_convert_type dot_general gather pad rev tile")
    | {dequantize_p}
)
# Each consumer repeats a deferred expression and gathers all its weights at once.
_MAX_GATHERS, _MAX_OPS = 8, 64


class Value(NamedTuple):
    """An array or a lazy weight, with its batch dimensions."""

    data: Any
    dims: BatchDims


# Evaluates a loop, a branch or a `remat` on operands with these batch dimensions.
Rule = Callable[["Interpreter", JaxprEqn, list[Any], list[BatchDims]], list[Any]]


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """Evaluates jaxprs whose inputs include lazy weights.

    Attributes:
      reader: Reads the weights.
      rules: How to carry lazy weights into each kind of control flow.
      lifetime: How long gathered weights may live in the region being evaluated.
      is_enclosed: Whether that region is within a `scan` or a `remat`.
      fallbacks: Collects the uses that are left to the compiler, in all regions.
    """

    reader: Reader
    rules: Mapping[Construct | None, Rule]
    lifetime: Lifetime = dataclasses.field(default_factory=Lifetime)
    is_enclosed: bool = False
    fallbacks: list[Fallback] = dataclasses.field(default_factory=list)

    def within(self, **changes: bool) -> "Interpreter":
        """The interpreter for an inner region with another `Lifetime`."""
        return dataclasses.replace(self, lifetime=self.lifetime._replace(**changes))

    def enclosed(self) -> "Interpreter":
        return dataclasses.replace(self, is_enclosed=True)

    def run(
        self, jaxpr: ClosedJaxpr, args: Sequence[Any], dims: Sequence[BatchDims]
    ) -> list[Value]:
        """Evaluates a jaxpr. Outputs that depend on weights alone may still be lazy."""
        values = [Value(*pair) for pair in zip(args, dims, strict=True)]
        ahead = Ahead(self.reader)
        return [Value(ahead.as_operand(x), dims) for x, dims in self._inline(jaxpr, values, ahead)]

    def _inline(self, jaxpr: ClosedJaxpr, values: list[Value], ahead: Ahead) -> list[Value]:
        step = functools.partial(self._equation, ahead)
        return interpret(jaxpr, values, step, lambda constant: Value(constant, {}))

    def materialize(
        self, x: Any, aval: Any, place: str | None, dims: BatchDims | None = None
    ) -> Any:
        """Makes an array of a lazy value: divided along `dims`, or else without gathering it.

        `place` says what needs the array, unless it is a result that the user asked for.
        """
        if not is_lazy(x):
            return x
        x = lazy.without_idle_sinks(x)
        if dims:
            sharding = consume.shard_by_batch(x.op.shape, dims, self.reader.axes)
            plan = ConsumerSpec(lazy.COPY, (sharding,), sharding, aval.sharding.spec, self.lifetime)
            return consume.run(self.reader, plan, [x])
        if place:
            self._fall_back([x], place, Effect.COMPUTED)
        return self.lifetime.call(lambda x: self._evaluate([x], [aval], GatherMode.SHARDED), [x])[0]

    def _fall_back(self, operands: Sequence[Any], operation: str, effect: Effect) -> None:
        # A vector that is computed ahead costs too little to mention.
        if effect is not Effect.COMPUTED or lazy.matrices(operands):
            self.fallbacks.append(Fallback(lazy.names_in(operands), operation, effect.value))

    def _equation(self, ahead: Ahead, eqn: JaxprEqn, values: list[Value]) -> list[Value]:
        operands, dims = [v.data for v in values], [v.dims for v in values]
        is_call = construct_of(eqn) is Construct.CALL
        with source_of(eqn):
            if _continues(eqn, values):
                return [Value(x, {}) for x in ahead.compute(eqn, operands)]
            if not is_call:
                operands = list(map(ahead.as_operand, operands))
            if not any(map(_is_weight, operands)):
                results = bind(eqn, operands)
            elif eqn.primitive is note_p and not shape_of(eqn.invars[0]):
                # A loss that ends in a learned scalar looks like a weight, and keeps its notes.
                results = self._unknown(eqn, operands, GatherMode.SHARDED)
            elif operation_of(eqn) in HINTS:  # ZeRO owns a weight's layout and lifetime.
                return values[:1]
            elif can_retrace(eqn) and (rule := self.rules.get(construct_of(eqn))):
                results = rule(self, eqn, list(map(lazy.without_idle_sinks, operands)), dims)
            elif (body := callee(eqn)) is not None:
                return self._keep_out_shardings(eqn, self._inline(body, values, ahead))
            elif _reads_codebook(eqn, operands) or (
                not any(dims) and _is_weight_only(eqn, operands)
            ):
                results = self._weight_only(eqn, operands, ahead)
            elif eqn.primitive is lax.gather_p and dims[0] and not dims[1]:
                # Indices among the params, which have no gradient, and would divide the wrong way.
                results = self._unknown(eqn, operands, GatherMode.REPLICATED)
            elif divisible_dims(eqn):
                return [self._consume(eqn, operands, dims)]
            else:
                if not (call := self._custom_call(eqn, operands, dims)):
                    self._fall_back(operands, name_of(eqn), Effect.GATHERED)
                results = self._unknown(eqn, operands, GatherMode.REPLICATED, call)
        return [
            Value(x, {} if _is_weight(x) else known)
            for x, known in zip(results, batch.through(eqn, dims), strict=True)
        ]

    def _consume(self, eqn: JaxprEqn, operands: list[Any], dims: list[BatchDims]) -> Value:
        axes, (known,), aval = self.reader.axes, batch.through(eqn, dims), aval_of(eqn.outvars[0])
        operands = list(map(lazy.without_idle_sinks, operands))
        chosen = consume.choose_dims(eqn, operands, known, axes)
        result = consume.shard_by_batch(shape_of(eqn.outvars[0]), chosen, axes)
        spec = aval.sharding.spec if self.reader.typed else jax.P()
        plan = ConsumerSpec(
            Op.of(eqn), consume.operand_shardings(eqn, result), result, spec, self.lifetime
        )
        if operation_of(eqn) in named("dot_general ragged_dot_general"):
            widest = max((aval_of(var).dtype for var in eqn.invars[:2]), key=lambda d: d.itemsize)
            operands = [_widened(x, widest) for x in operands]
        # The compiler reduces the gradients of these, and holds an unreduced one until it does.
        unreduced = [x for x in _closed_over(operands) if isinstance(x, jax.core.Tracer)]
        if unreduced and lazy.matrices(operands):
            operands = barrier_cotangents(operands)
        if not any(result.entries) and axes.size(axes.data) > 1:
            undivided = f"{name_of(eqn)}, whose result the devices cannot divide"
            self._fall_back(operands, undivided, Effect.GATHERED)
        return Value(consume.run(self.reader, plan, operands), chosen | known)

    def _custom_call(
        self, eqn: JaxprEqn, operands: list[Any], dims: list[BatchDims]
    ) -> Callable[..., list[Any]] | None:
        """A `custom_vjp` around at most one layer, with its weights' gradients reduced by ZeRO."""
        is_custom = construct_of(eqn) is Construct.CUSTOM_VJP and any(dims)
        if not is_custom or lazy.matrices(operands) > MATRICES_IN_A_LAYER:
            return None
        layouts = {i: self.reader.layout_of(x) for i, x in enumerate(operands) if lazy.has_sink(x)}
        if layouts:
            return with_reduced_gradients(self.reader, eqn, dims, layouts)
        return lambda *operands: bind(eqn, operands)

    def _weight_only(self, eqn: JaxprEqn, operands: list[Any], ahead: Ahead) -> list[Any]:
        op, uneven = operation_of(eqn), not self.reader.typed
        if results := decoded.rearranged(eqn, operands, uneven=uneven):
            return results
        if op in _DEFERRABLE:
            results = lazy.derive(eqn, operands, uneven=uneven)
            if sum(1 for _ in lazy.nodes(results[:1])) > _MAX_OPS:
                self._fall_back(operands, name_of(eqn), Effect.COMPUTED)
                return ahead.compute(eqn, operands)
            if all(len(lazy.views([x])) <= _MAX_GATHERS for x in results):
                return results
        if _is_local(eqn):
            self._fall_back(operands, name_of(eqn), Effect.GATHERED)
            return self._unknown(eqn, operands, GatherMode.REPLICATED)
        if op in REDUCTIONS:
            return self._unknown(eqn, operands, GatherMode.SHARDED)
        if not _runs_on_shards(eqn):
            self._fall_back(operands, name_of(eqn), Effect.COMPUTED)
        arrays = self._unknown(eqn, operands, GatherMode.SHARDED)
        return [self.reader.computed_weight(x, operands) if can_shard(x) else x for x in arrays]

    def _unknown(
        self,
        eqn: JaxprEqn,
        operands: list[Any],
        mode: GatherMode,
        call: Callable[..., list[Any]] | None = None,
    ) -> list[Any]:
        """Runs an equation as `call`, or else as traced, and the compiler reduces its gradient."""
        is_local = _is_local(eqn) and _is_weight_only(eqn, operands)
        run: Callable[..., list[Any]] = self._replicated if is_local else bind
        operands = list(map(lazy.without_idle_sinks, operands))
        if construct_of(eqn) is Construct.SHARD_MAP:
            run, operands = bind_widened, [_widened(x, self.reader.reduce_dtype) for x in operands]

        def compute(*operands: Any) -> list[Any]:
            arrays = self._evaluate(operands, [var.aval for var in eqn.invars], mode)
            return call(*arrays) if call else run(eqn, arrays)

        if eqn.effects:
            return compute(*operands)
        if mode is GatherMode.REPLICATED:
            operands = self.reader.across_slow_axes(barrier_cotangents(operands))
        return self.lifetime.call(compute, operands)

    def _replicated(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        """Has every device run all of an equation, and of its derivative."""
        if self.reader.typed:  # Its types already say how it is sharded.
            return bind(eqn, operands)
        constrain = functools.partial(self.reader.axes.constrain, spec=jax.P())

        @jax.checkpoint  # A residual that left a branch or a loop would lose its constraint.
        def run(operands: list[Any]) -> list[Any]:
            return list(map(constrain, bind(eqn, list(map(constrain, operands)))))

        return run(operands)

    def _evaluate(
        self, operands: Sequence[Any], avals: Sequence[Any], mode: GatherMode
    ) -> list[Any]:
        pending = [i for i, x in enumerate(operands) if is_lazy(x)]
        treedef, arrays = LazyTreeDef.of([operands[i] for i in pending])
        results = self.reader.in_auto_mode(
            lambda *arrays: self.reader.evaluate(treedef.build(arrays), mode),
            arrays,
            [avals[i].sharding.spec for i in pending],
        )
        computed = dict(zip(pending, results, strict=True))
        return [computed.get(i, x) for i, x in enumerate(operands)]

    def _keep_out_shardings(self, eqn: JaxprEqn, values: list[Value]) -> list[Value]:
        """An inlined `jit` still lays out its results as it was told to."""
        place = jax.sharding.reshard if self.reader.typed else jax.lax.with_sharding_constraint
        shardings = eqn.params.get("out_shardings", [None] * len(values))
        return [
            Value(place(x, sharding), dims)
            if isinstance(sharding, NamedSharding) and not _is_weight(x)
            else Value(x, dims)
            for (x, dims), sharding in zip(values, shardings, strict=True)
        ]


def _is_local(eqn: JaxprEqn) -> bool:
    """Whether XLA may fail to run it or its derivative across devices, or get it wrong."""
    if operation_of(eqn) in named("reduce_and reduce_or"):
        return aval_of(eqn.invars[0]).dtype != bool
    return operation_of(eqn) in POOLS | named("fft reduce reduce_xor")


def _runs_on_shards(eqn: JaxprEqn) -> bool:
    """Whether it is a `custom_vjp` that needs no gather, as a straight-through rounding is."""
    if construct_of(eqn) is not Construct.CUSTOM_VJP or not bodies(eqn):
        return False
    allowed = ELEMENTWISE | REDUCTIONS | named("broadcast_in_dim")
    inner = equations_in(bodies(eqn)[0].jaxpr.jaxpr)
    return all(operation_of(x) in allowed or construct_of(x) is Construct.CALL for x in inner)


def _continues(eqn: JaxprEqn, values: Sequence[Value]) -> bool:
    """Whether an equation is one more elementwise step of an expression that is computed ahead."""
    computed = [x.array.size for x, _ in values if isinstance(x, Computed)]
    if not computed or operation_of(eqn) not in ELEMENTWISE or any(dims for _, dims in values):
        return False
    return max(computed) == math.prod(shape_of(eqn.outvars[0]))


def _reads_codebook(eqn: JaxprEqn, operands: Sequence[Any]) -> bool:
    """A vector that a weight's codes index is no batch, though it may have as many entries."""
    if eqn.primitive is not lax.gather_p or not is_lazy(operands[1]):
        return False
    table = shape_of(eqn.invars[0])
    return len(table) == 1 and table[0] <= operands[1].size


def _is_weight_only(eqn: JaxprEqn, operands: Sequence[Any]) -> bool:
    """Whether an equation with no batch operand makes a weight, and not an activation."""
    op = operation_of(eqn)
    if op in MATMULS:
        return all(is_lazy(x) and _is_pure(x) for x in operands)
    if op is lax.gather_p and is_lazy(operands[0]):
        return True
    sizes = [
        (is_lazy(x), math.prod(shape_of(v))) for x, v in zip(operands, eqn.invars, strict=True)
    ]
    return max(size for _, size in sizes) == max(size for weight, size in sizes if weight)


def _is_pure(node: lazy.Lazy) -> bool:
    """Whether an expression has only weights and scalars in it, none repeated over a batch."""
    repeats = node.size > sum(view.size for view in lazy.views([node]))
    return not repeats and all(jnp.ndim(x) == 0 for x in _closed_over([node]))


def _closed_over(roots: Sequence[Any]) -> list[Any]:
    """The plain arrays within lazy expressions, such as the norm in `w / norm(w)`."""
    deferred = [node for node in lazy.nodes(roots) if node.op.storage is None]
    return [x for node in deferred for x in node.operands if not is_lazy(x)]


def _widened(x: Any, dtype: np.dtype) -> Any:
    """Widens a half-precision weight after its gather, so that its gradient is not rounded."""
    if is_lazy(x) and x.op.dtype.itemsize == 2 < dtype.itemsize:
        return lazy.cast(x, dtype) or x
    return x


def _is_weight(x: Any) -> bool:
    return is_lazy(x) or isinstance(x, Computed)
