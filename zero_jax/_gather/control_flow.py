"""Carries lazy weights into `remat`, `scan`, `while` and `cond`, so that they gather inside."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from zero_jax import _compat
from zero_jax._gather import batch, lazy
from zero_jax._gather.batch import BatchDims
from zero_jax._gather.lazy import Lazy, Recipe, is_lazy
from zero_jax._gather.lifetime import after_the_rest, checkpointed, in_step
from zero_jax._gather.reads import handle_spec
from zero_jax._jaxprs import MOVEMENT, callee, forwarded, forwarded_by_scan, shape_of
from zero_jax._mesh import is_on_host

if TYPE_CHECKING:
    from zero_jax._gather.interpreter import Interpreter

# A region that reads no more matrices than this counts as one layer, and may hold them all. An
# LSTM has 8, and a transformer's decoder block with cross-attention and a gated MLP has 11.
_MATRICES_IN_A_LAYER = 12

Rule = Callable[["Interpreter", JaxprEqn, list[Any], list[BatchDims]], list[Any]]


def rule_for(eqn: JaxprEqn) -> Rule | None:
    name, params = eqn.primitive.name, eqn.params
    if name == "cond" and params.get("branches_platforms") is not None:
        return None
    if name == "while" and shape_of(params["cond_jaxpr"].jaxpr.outvars[0]):
        return None  # Under `vmap`, each row stops on its own.
    return {"remat2": _remat, "scan": _scan, "while": _while, "cond": _cond}.get(name)


def _remat(
    interpreter: Interpreter, eqn: JaxprEqn, operands: list[Any], dims: list[BatchDims]
) -> list[Any]:
    body, policy = callee(eqn), eqn.params["policy"]
    assert body is not None
    # Any other policy might save a gathered weight, so each use then gathers again for itself.
    saves_nothing = policy in (None, jax.checkpoint_policies.nothing_saveable)
    holds = saves_nothing and len(_held(body, operands)) == sum(map(is_lazy, operands))
    offloaded = any(map(is_on_host, Recipe.of(operands)[1]))
    inner = interpreter.within(regather=not holds, tied=offloaded or interpreter.lifetime.tied)
    repeats = _repeated_weights(forwarded(body), operands)

    def compute(*operands: Any) -> list[Any]:
        return _run(inner, body, operands, dims, skip=repeats)

    results = checkpointed(compute, operands, policy, bool(np.any(eqn.params["prevent_cse"])))
    return [repeats.get(i, x) for i, x in enumerate(results)]


def _scan(
    interpreter: Interpreter, eqn: JaxprEqn, operands: list[Any], dims: list[BatchDims]
) -> list[Any]:
    body, params = eqn.params["jaxpr"], eqn.params
    n_consts, n_carry = _compat.scan_arity(eqn)
    body_dims, _ = batch.in_scan_body(eqn, dims)
    repeats = _repeated_weights(forwarded_by_scan(eqn), operands)
    # A weight that is carried and never changed is as good as a constant.
    fixed = {*range(n_consts), *(n_consts + i for i in repeats if i < n_carry)}
    held = _held(body, [x if i in fixed else None for i, x in enumerate(operands)])
    stays = any(is_lazy(operands[i]) and i not in held for i in fixed)
    inner = interpreter.within(regather=True, tied=stays or interpreter.lifetime.tied)

    def compute(*operands: Any) -> list[Any]:
        hoisted = _hoist(interpreter, operands, held)
        consts = {i: hoisted[i] for i in fixed}
        init = [
            None
            if i in fixed
            else interpreter.settle(operands[i], eqn.invars[i].aval, "a carry", body_dims[i])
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
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        carry, ys = lax.scan(step, init, stacks, **options)
        return [*carry, *ys]

    if held and interpreter.lifetime.regather and not eqn.effects:
        results = checkpointed(
            compute, in_step(operands), jax.checkpoint_policies.everything_saveable
        )
    else:
        results = compute(*operands)
    return [repeats.get(i, x) for i, x in enumerate(results)]


def _while(
    interpreter: Interpreter, eqn: JaxprEqn, operands: list[Any], dims: list[BatchDims]
) -> list[Any]:
    test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    n_test = eqn.params["cond_nconsts"]
    n_consts = n_test + eqn.params["body_nconsts"]
    carry_dims = batch.in_while_carry(eqn, dims)
    consts = operands[n_test:n_consts]
    consts = _hoist(interpreter, consts, _held(body, consts))

    def proceed(carry: list[Any]) -> Any:
        return _run(interpreter, test, operands[:n_test] + carry, dims[:n_test] + carry_dims)[0]

    def step(carry: list[Any]) -> list[Any]:
        args = after_the_rest([*consts, *carry])
        return _run(interpreter, body, args, dims[n_test:n_consts] + carry_dims)

    triples = zip(operands[n_consts:], eqn.invars[n_consts:], carry_dims, strict=True)
    init = [interpreter.settle(x, var.aval, "a carry", known) for x, var, known in triples]
    return lax.while_loop(proceed, step, init)


def _cond(
    interpreter: Interpreter, eqn: JaxprEqn, operands: list[Any], dims: list[BatchDims]
) -> list[Any]:
    index = interpreter.settle(operands[0], eqn.invars[0].aval, "cond")
    inner, branches = interpreter.within(regather=True), eqn.params["branches"]
    return lax.switch(
        index,
        [functools.partial(_run, inner, branch, operands[1:], dims[1:]) for branch in branches],
    )


def _run(
    interpreter: Interpreter,
    body: ClosedJaxpr,
    args: Sequence[Any],
    dims: Sequence[BatchDims],
    skip: Sequence[int] | dict[int, Any] = (),
) -> list[Any]:
    """Evaluates a body to arrays, with None for the outputs in `skip`."""
    outputs = zip(interpreter.run(body, args, dims), body.out_avals, strict=True)
    return [
        None
        if i in skip
        else interpreter.settle(value.data, aval, "the result of a remat, loop or branch")
        for i, (value, aval) in enumerate(outputs)
    ]


def _repeated_weights(sources: Sequence[int | None], operands: Sequence[Any]) -> dict[int, Lazy]:
    """The outputs that are only a lazy operand again, which can stay lazy."""
    repeats = {output: operands[i] for output, i in enumerate(sources) if i is not None}
    return {output: x for output, x in repeats.items() if is_lazy(x)}


def _by_layer(interpreter: Interpreter, x: Any, aval: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Returns what to scan over in place of `x`, and a function that rebuilds one slice of `x`."""
    if not is_lazy(x):
        return x, lambda layer: layer
    reader = interpreter.reader
    if x.step.storage is None:
        x = reader.computed_weight(interpreter.settle(x, aval, "scan"), [x])
    x = lazy.with_first_dim_whole(x, uneven=not reader.typed)
    storage, layout = x.step.storage, x.step.storage.layout
    # A TPU cannot slice a matrix of host memory by rows, so a stack of vectors is fetched at once.
    if x.step.op is None and len(x.step.shape) > 2:
        value, handle = x.operands[:2]  # Any cast or fetch from the host can wait for its layer.
    else:
        recipe, arrays = Recipe.of([x])
        specs = [storage.value_layout.spec, handle_spec(storage)]
        value, handle = reader.in_auto_mode(
            lambda *xs: reader.shards(*recipe.build(xs)), arrays, specs
        )
    if handle is not None and storage.partial:
        handle = jnp.moveaxis(handle, 1, 0)
    dim = None if layout.dim is None else layout.dim - 1
    layout = dataclasses.replace(layout, shape=layout.shape[1:], model=layout.model[1:], dim=dim)
    layer = dataclasses.replace(storage, layout=layout, names=lazy.names_in([x]))
    stacks = (value, handle, *_compat.bits_to_scan(value, reader.axes.on_cpu))
    return stacks, lambda arrays: Lazy(lazy.Step(layout.shape, x.step.dtype, layer), arrays)


def _held(body: ClosedJaxpr, operands: Sequence[Any]) -> dict[int, Any]:
    """Finds the weights that a region may hold whole for as long as it runs.

    Returns:
      For the position of each, the dtype that the region always casts it to, or None.
    """
    held = {}
    for i, x in enumerate(operands):
        reads = list(_reads(body, body.jaxpr.invars[i], None)) if is_lazy(x) else None
        if reads is not None and not any(_takes_apart(eqn) for eqn, _ in reads):
            dtypes = {dtype for _, dtype in reads}
            held[i] = dtypes.pop() if len(dtypes) == 1 else None
    return held if lazy.matrices([operands[i] for i in held]) <= _MATRICES_IN_A_LAYER else {}


def _hoist(interpreter: Interpreter, operands: Sequence[Any], held: dict[int, Any]) -> list[Any]:
    """Gathers the constants that a loop may hold, once and in the dtype that it reads them in."""
    hoisted = list(operands)
    for i, dtype in held.items():
        narrow = None if dtype is None else lazy.cast(operands[i], dtype)
        widened = narrow and lazy.cast(narrow, operands[i].step.dtype)
        hoisted[i] = interpreter.reader.hoist(widened or operands[i])
    return hoisted


def _takes_apart(eqn: JaxprEqn) -> bool:
    """Whether an equation may read one layer of a stack at a time."""
    return lazy.picks_layer(eqn) or eqn.primitive.name in ("scan", "while", "cond")


def _reads(body: ClosedJaxpr, var: Var, dtype: Any) -> Iterator[tuple[JaxprEqn, Any]]:
    """Yields the equations that consume `var`, each with the first cast on the way to it."""
    aliases = {var: dtype}
    for eqn in body.jaxpr.eqns:
        for i, operand in enumerate(eqn.invars):
            if not isinstance(operand, Var) or operand not in aliases:
                continue
            first_cast, called = aliases[operand], callee(eqn)
            if called is not None:
                yield from _reads(called, called.jaxpr.invars[i], first_cast)
            elif eqn.primitive.name == "convert_element_type":
                aliases[eqn.outvars[0]] = (
                    eqn.params["new_dtype"] if first_cast is None else first_cast
                )
            elif eqn.primitive.name in MOVEMENT and not lazy.picks_layer(eqn):
                aliases.update(dict.fromkeys(eqn.outvars, first_cast))
            else:
                yield eqn, first_cast
