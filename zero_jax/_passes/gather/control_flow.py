"""Carries lazy weights into `remat`, `scan`, `while` and `cond`, so that they gather inside."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from zero_jax._core.memory import is_offloaded
from zero_jax._jaxpr import compat
from zero_jax._jaxpr.analysis import Sources, forwarded_by
from zero_jax._jaxpr.interpret import settings
from zero_jax._jaxpr.primitives import MOVEMENT, operation_of
from zero_jax._jaxpr.subjaxprs import (
    CALLS,
    CONTROL_FLOW,
    Body,
    Construct,
    bodies,
    construct_of,
    containing,
    params_of,
    prevents_cse,
    scan_options,
)
from zero_jax._passes.gather import batch, decoded, lazy
from zero_jax._passes.gather.batch import BatchDims
from zero_jax._passes.gather.interpreter import Interpreter, Rule
from zero_jax._passes.gather.lazy import Lazy, LazyTreeDef, is_lazy
from zero_jax._passes.gather.lifetime import (
    barrier_cotangents,
    barrier_on_activations,
    checkpointed,
)
from zero_jax._passes.gather.vjp import sink_spec
from zero_jax._passes.policy import MATRICES_IN_A_LAYER, Policy


def _remat(
    interpreter: Interpreter, eqn: JaxprEqn, operands: list[Any], dims: list[BatchDims]
) -> list[Any]:
    body, policy = bodies(eqn)[0].jaxpr, params_of(eqn)["policy"]
    repeats = _repeated_weights(eqn, operands)
    # Any other policy might save a gathered weight, so each use then gathers again for itself.
    saves_nothing = policy in (None, jax.checkpoint_policies.nothing_saveable)
    if isinstance(policy, Policy):
        holds = policy.holds_weights
    else:
        holds = saves_nothing and len(_held(body, operands, repeats)) == sum(map(is_lazy, operands))
    offloaded = any(map(is_offloaded, LazyTreeDef.of(operands)[1]))
    inner = interpreter.within(
        regather=not holds, tied=offloaded or interpreter.lifetime.tied
    ).enclosed()

    def compute(*operands: Any) -> list[Any]:
        return _run(inner, body, operands, dims, skip=repeats)

    results = checkpointed(compute, operands, policy, prevents_cse(eqn), interpreter.is_enclosed)
    return [repeats.get(i, x) for i, x in enumerate(results)]


def _scan(
    interpreter: Interpreter, eqn: JaxprEqn, operands: list[Any], dims: list[BatchDims]
) -> list[Any]:
    body = bodies(eqn)[0].jaxpr
    n_consts, n_carry = compat.scan_arity(eqn)
    body_dims = batch.in_loop_body(eqn, dims)
    repeats = _repeated_weights(eqn, operands)
    # A weight that is carried and never changed is as good as a constant.
    fixed = {*range(n_consts), *(n_consts + i for i in repeats if i < n_carry)}
    held = _held(body, [x if i in fixed else None for i, x in enumerate(operands)], repeats)
    stays = any(is_lazy(operands[i]) and i not in held for i in fixed)
    inner = interpreter.within(regather=True, tied=stays or interpreter.lifetime.tied).enclosed()

    def compute(*operands: Any) -> list[Any]:
        hoisted = _hoist(interpreter, operands, held)
        consts = {i: hoisted[i] for i in fixed}
        init = [
            None
            if i in fixed
            else interpreter.materialize(operands[i], eqn.invars[i].aval, "a carry", body_dims[i])
            for i in range(n_consts, n_consts + n_carry)
        ]
        layers = [
            _by_layer(interpreter, operands[i], eqn.invars[i].aval)
            for i in range(n_consts + n_carry, len(operands))
        ]

        def step(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
            slices = [wrap(x) for (_, wrap), x in zip(layers, xs, strict=True)]
            args = [consts.get(i, x) for i, x in enumerate([*[None] * n_consts, *carry, *slices])]
            results = _run(inner, body, args, body_dims, skip=repeats)
            return results[:n_carry], results[n_carry:]

        stacks = [stack for stack, _ in layers]
        with settings(eqn.ctx):
            carry, ys = lax.scan(step, init, stacks, **scan_options(eqn))
        return [*carry, *ys]

    if held and interpreter.lifetime.regather and not eqn.effects:
        # A policy would override the loop's own checkpoints. And what the new `remat` saves, no
        # outer `vmap` or `jvp` can transform.
        has_remat = containing(lambda inner: construct_of(inner) is Construct.REMAT)(body.jaxpr)
        saves = not (has_remat or compat.has_new_remat())
        policy = jax.checkpoint_policies.everything_saveable if saves else None
        # The gradient of a stack is reduced within the loop, and may be offloaded there.
        end = n_consts + n_carry
        joined = [*barrier_cotangents(operands[:end]), *operands[end:]]
        results = checkpointed(compute, joined, policy, False, interpreter.is_enclosed)
    else:
        results = compute(*operands)
    return [repeats.get(i, x) for i, x in enumerate(results)]


def _while(
    interpreter: Interpreter, eqn: JaxprEqn, operands: list[Any], dims: list[BatchDims]
) -> list[Any]:
    body, test = (found.jaxpr for found in bodies(eqn))
    n_test = eqn.params["cond_nconsts"]
    n_consts = n_test + eqn.params["body_nconsts"]
    carry_dims = batch.through(eqn, dims)
    consts = operands[n_test:n_consts]
    consts = _hoist(interpreter, consts, _held(body, consts + [None] * len(eqn.outvars)))

    def proceed(carry: list[Any]) -> Any:
        return _run(interpreter, test, operands[:n_test] + carry, dims[:n_test] + carry_dims)[0]

    def step(carry: list[Any]) -> list[Any]:
        args = barrier_on_activations([*consts, *carry])
        return _run(interpreter, body, args, dims[n_test:n_consts] + carry_dims)

    triples = zip(operands[n_consts:], eqn.invars[n_consts:], carry_dims, strict=True)
    init = [interpreter.materialize(x, var.aval, "a carry", known) for x, var, known in triples]
    with settings(eqn.ctx):
        return lax.while_loop(proceed, step, init)


def _cond(
    interpreter: Interpreter, eqn: JaxprEqn, operands: list[Any], dims: list[BatchDims]
) -> list[Any]:
    index = interpreter.materialize(operands[0], eqn.invars[0].aval, "cond")
    inner, repeats = interpreter.within(regather=True), _repeated_weights(eqn, operands)

    def branch(body: Body) -> Callable[[], list[Any]]:
        # XLA refuses branches that end in different layouts, unless something hides those.
        run = functools.partial(_run, inner, body.jaxpr, operands[1:], dims[1:], skip=repeats)
        return lambda: jax.tree.map(lax.optimization_barrier, run())

    with settings(eqn.ctx):
        results = lax.switch(index, list(map(branch, bodies(eqn))))
    return [repeats.get(i, x) for i, x in enumerate(results)]


RULES: dict[Construct | None, Rule] = {
    Construct.REMAT: _remat,
    Construct.SCAN: _scan,
    Construct.WHILE: _while,
    Construct.COND: _cond,
}


def _run(
    interpreter: Interpreter,
    body: ClosedJaxpr,
    args: Sequence[Any],
    dims: Sequence[BatchDims],
    skip: Container[int] = (),
) -> list[Any]:
    """Evaluates a body to arrays, with None for the outputs in `skip`."""
    outputs = zip(interpreter.run(body, args, dims), body.out_avals, strict=True)
    return [
        None
        if i in skip
        else interpreter.materialize(value.data, aval, "the result of a remat, loop or branch")
        for i, (value, aval) in enumerate(outputs)
    ]


def _repeated_weights(eqn: JaxprEqn, operands: Sequence[Any]) -> dict[int, Lazy]:
    """The outputs that are only a lazy operand again, which can stay lazy."""
    repeats = {output: operands[i] for output, i in enumerate(forwarded_by(eqn)) if i is not None}
    return {output: x for output, x in repeats.items() if is_lazy(x)}


def _by_layer(interpreter: Interpreter, x: Any, aval: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Returns what to scan over in place of `x`, and a function that rebuilds one slice of `x`."""
    if not is_lazy(x):
        return x, lambda layer: layer
    if found := decoded.by_layer(x, lambda stack: _by_layer(interpreter, stack, None)):
        return found
    reader = interpreter.reader
    if x.op.storage is None:
        x = reader.computed_weight(interpreter.materialize(x, aval, "scan"), [x])
    x = lazy.with_first_dim_whole(x, uneven=not reader.typed)
    storage, layout = x.op.storage, x.op.storage.layout
    # A TPU cannot slice a matrix of host memory by rows, so a stack of vectors is fetched at once.
    if x.op.call is None and len(x.op.shape) > 2:
        value, sink = x.operands[:2]  # Any cast or fetch from the host can wait for its layer.
    else:
        treedef, arrays = LazyTreeDef.of([x])
        specs = [storage.value_layout.spec, sink_spec(storage)]
        value, sink = reader.in_auto_mode(
            lambda *xs: reader.shards(*treedef.build(xs)), arrays, specs
        )
    if sink is not None and storage.unreduced:
        sink = jnp.moveaxis(sink, 1, 0)
    dim = None if layout.dim is None else layout.dim - 1
    layout = dataclasses.replace(layout, shape=layout.shape[1:], model=layout.model[1:], dim=dim)
    layer = dataclasses.replace(storage, layout=layout, names=lazy.names_in([x]))
    return (value, sink), lambda arrays: Lazy(lazy.LazyOp(layout.shape, x.op.dtype, layer), arrays)


def _held(body: ClosedJaxpr, operands: Sequence[Any], skip: Container[int] = ()) -> dict[int, Any]:
    """Finds the weights that a region may keep gathered for as long as it runs.

    Returns:
      For the position of each, the dtype that the region always casts it to, or None. An output
      is a use too, unless it is in `skip`.
    """
    weights, uses = [i for i, x in enumerate(operands) if is_lazy(x)], _Uses()
    labels = [frozenset({(i, None)} if is_lazy(x) else ()) for i, x in enumerate(operands)]
    for output, aliases in enumerate(uses.run(body, labels)):
        if output not in skip:
            uses.record(aliases)
    held = {
        i: uses.casts[i].pop() if len(uses.casts[i]) == 1 else None
        for i in weights
        if i not in uses.taken_apart
    }
    return held if lazy.matrices([operands[i] for i in held]) <= MATRICES_IN_A_LAYER else {}


def _hoist(interpreter: Interpreter, operands: Sequence[Any], held: dict[int, Any]) -> list[Any]:
    """Gathers the constants that a loop may hold, once and in the dtype that it reads them in."""
    hoisted = list(operands)
    for i, dtype in held.items():
        narrow = None if dtype is None else lazy.cast(operands[i], dtype)
        widened = narrow and lazy.cast(narrow, operands[i].op.dtype)
        hoisted[i] = interpreter.reader.hoist(widened or operands[i])
    return hoisted


class _Uses(Sources):
    """Follows weights to their consumers. A label is a weight and the first cast on the way.

    Attributes:
      casts: For each weight, the first cast on the way to each consumer, or None.
      taken_apart: The weights that may be read one layer of a stack at a time.
    """

    def __init__(self) -> None:
        self.casts: dict[int, set[Any]] = collections.defaultdict(set)
        self.taken_apart: set[int] = set()

    def record(self, aliases: frozenset[Any]) -> None:
        for weight, cast in aliases:
            self.casts[weight].add(cast)

    def enters(self, eqn: JaxprEqn, facts: list[frozenset[Any]]) -> bool:
        return any(facts) and construct_of(eqn) in CALLS

    def transfer(self, eqn: JaxprEqn, facts: list[frozenset[Any]]) -> list[frozenset[Any]]:
        aliases = frozenset().union(*facts)
        if eqn.primitive is lax.convert_element_type_p:
            dtype = eqn.params["new_dtype"]
            return [frozenset((i, dtype if cast is None else cast) for i, cast in aliases)]
        if lazy.picks_layer(eqn) or construct_of(eqn) in CONTROL_FLOW:
            self.taken_apart.update(weight for weight, _ in aliases)
        elif operation_of(eqn) in MOVEMENT:
            return [aliases] * len(eqn.outvars)
        self.record(aliases)
        return [frozenset()] * len(eqn.outvars)
