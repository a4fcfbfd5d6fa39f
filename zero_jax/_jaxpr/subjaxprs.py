"""The one table of the equations that hold sub-jaxprs, and of how values enter and leave them.

An equation that is not in the table is opaque, even if it holds a jaxpr, as a Pallas kernel does.
"""

import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params, primitives

from zero_jax._jaxpr import compat
from zero_jax._jaxpr.notes import note_p
from zero_jax._jaxpr.primitives import Operation, operation_of

Note = TypeVar("Note")


class Construct(enum.Enum):
    """What an equation does with its sub-jaxprs."""

    CALL = enum.auto()  # Runs one once, and adds nothing.
    REMAT = enum.auto()
    CUSTOM_JVP = enum.auto()
    CUSTOM_VJP = enum.auto()
    ANNOTATED = enum.auto()  # Runs one once, but means more to the compiler or to `vmap`.
    SHARD_MAP = enum.auto()
    SCAN = enum.auto()
    WHILE = enum.auto()
    COND = enum.auto()


CALLS = frozenset({Construct.CALL, Construct.REMAT})
CUSTOM_DERIVATIVES = frozenset({Construct.CUSTOM_JVP, Construct.CUSTOM_VJP})
CONTROL_FLOW = frozenset({Construct.SCAN, Construct.WHILE, Construct.COND})

_CONSTRUCTS: dict[Operation, Construct] = {
    primitives.jit_p: Construct.CALL,
    primitives.closed_call_p: Construct.CALL,
    primitives.call_p: Construct.CALL,
    primitives.remat_p: Construct.REMAT,
    primitives.custom_jvp_call_p: Construct.CUSTOM_JVP,
    primitives.custom_vjp_call_p: Construct.CUSTOM_VJP,
    primitives.scan_p: Construct.SCAN,
    primitives.while_p: Construct.WHILE,
    primitives.cond_p: Construct.COND,
    "shard_map": Construct.SHARD_MAP,
    "composite": Construct.ANNOTATED,
    "compute_on": Construct.ANNOTATED,
    "custom_partitioning": Construct.ANNOTATED,
    "custom_vmap_call": Construct.ANNOTATED,
    "xla_metadata_call": Construct.ANNOTATED,
}
# The params that hold bodies, in the order of `bodies`.
_BODY_PARAMS = ("body_jaxpr", "cond_jaxpr", "branches", "jaxpr", "call_jaxpr", "call", "traced")


class PortKind(enum.Enum):
    """How a value crosses the edge of a body."""

    CONST = enum.auto()  # As it is.
    CARRY = enum.auto()  # From one iteration to the next. Carries are a loop's first outputs.
    SLICED = enum.auto()  # One entry of its first dimension in each iteration.


class Port(NamedTuple):
    """The operand or result of an equation that a body's input or output stands for."""

    position: int
    role: PortKind = PortKind.CONST


class Body(NamedTuple):
    """A sub-jaxpr, with a port for each input and output. A loop's test has none for its output."""

    jaxpr: ClosedJaxpr
    inputs: list[Port]
    outputs: list[Port]


def params_of(eqn: JaxprEqn) -> dict[str, Any]:
    """An equation's params, or those of its hijax operation."""
    operation = compat.hijax_operation(eqn)
    return eqn.params if operation is None else operation.params


def construct_of(eqn: JaxprEqn) -> Construct | None:
    return _CONSTRUCTS.get(operation_of(eqn))


def bodies(eqn: JaxprEqn) -> list[Body]:
    """An equation's sub-jaxprs. A `while` has its body and then its test."""
    construct, params = construct_of(eqn), params_of(eqn)
    if construct is None:
        return []
    held = jax.tree.leaves([params[name] for name in _BODY_PARAMS if name in params])
    jaxprs = list(map(compat.closed, held))
    n_in, n_out = len(eqn.invars), len(eqn.outvars)
    if construct is Construct.SCAN:
        n_consts, n_carry = compat.scan_arity(eqn)
        end = n_consts + n_carry
        inputs = _ports(0, n_consts) + _ports(n_consts, end, PortKind.CARRY)
        outputs = _ports(0, n_carry, PortKind.CARRY) + _ports(n_carry, n_out, PortKind.SLICED)
        return [Body(jaxprs[0], inputs + _ports(end, n_in, PortKind.SLICED), outputs)]
    if construct is Construct.WHILE:
        n_test, carry = params["cond_nconsts"], _ports(n_in - n_out, n_in, PortKind.CARRY)
        body = Body(
            jaxprs[0], _ports(n_test, n_in - n_out) + carry, _ports(0, n_out, PortKind.CARRY)
        )
        return [body, Body(jaxprs[1], _ports(0, n_test) + carry, [])]
    inputs = _ports(construct is Construct.COND, n_in)
    # A hijax rule may have operands of its own, or its function a closure that is no operand.
    fitting = [jaxpr for jaxpr in jaxprs if len(jaxpr.in_avals) == len(inputs)]
    return [Body(jaxpr, inputs, _ports(0, n_out)) for jaxpr in fitting]


def _ports(start: int, stop: int, role: PortKind = PortKind.CONST) -> list[Port]:
    return [Port(position, role) for position in range(start, stop)]


def callee(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """The jaxpr that a `jit`, `remat` or plain call runs once on its operands."""
    return bodies(eqn)[0].jaxpr if construct_of(eqn) in CALLS else None


def rebuild(eqn: JaxprEqn, jaxprs: Sequence[ClosedJaxpr]) -> JaxprEqn:
    """Gives a call, a loop or a branch new bodies, with the types and effects of the old."""
    old = {name: eqn.params[name] for name in _BODY_PARAMS if name in eqn.params}
    held, structure = jax.tree.flatten(list(old.values()))
    pairs = zip(jaxprs, held, strict=True)
    new = [x if isinstance(was, ClosedJaxpr) else x.jaxpr for x, was in pairs]
    return eqn.replace(
        params=eqn.params | dict(zip(old, jax.tree.unflatten(structure, new), strict=True))
    )


def with_bodies(eqn: JaxprEqn, rewrite: Callable[[ClosedJaxpr], ClosedJaxpr]) -> JaxprEqn:
    """Rewrites what a call, a loop or a branch runs. Any other equation is returned as it is."""
    if construct_of(eqn) not in CONTROL_FLOW and eqn.primitive is not primitives.jit_p:
        return eqn
    return rebuild(eqn, [rewrite(body.jaxpr) for body in bodies(eqn)])


def inner_jaxprs(eqn: JaxprEqn) -> Iterator[Jaxpr]:
    """Every jaxpr that an equation holds, even if it is opaque."""
    if compat.hijax_operation(eqn) is None:
        return jaxprs_in_params(eqn.params)
    return (body.jaxpr.jaxpr for body in bodies(eqn))


def containing(wanted: Callable[[JaxprEqn], Any]) -> Callable[[Jaxpr], bool]:
    """Returns a test for whether a jaxpr has a `wanted` equation at any depth."""

    @functools.cache
    def holds(jaxpr: Jaxpr) -> bool:
        return any(wanted(eqn) or any(map(holds, inner_jaxprs(eqn))) for eqn in jaxpr.eqns)

    return holds


def equations_in(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """The equations of a jaxpr at any depth. A body that is called twice counts once."""
    seen: set[Jaxpr] = set()

    def visit(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
        seen.add(jaxpr)
        for eqn in jaxpr.eqns:
            yield eqn
            for inner in inner_jaxprs(eqn):
                yield from () if inner in seen else visit(inner)

    return visit(jaxpr)


def notes_in(closed: ClosedJaxpr, kind: type[Note]) -> list[Note]:
    """The different notes of one class that `annotate` has left in a jaxpr."""
    notes = (eqn.params["note"] for eqn in equations_in(closed.jaxpr) if eqn.primitive is note_p)
    return list(dict.fromkeys(note for note in notes if isinstance(note, kind)))


def constants_in(closed: ClosedJaxpr) -> Iterator[Any]:
    """The values of the constants and literals of a jaxpr, and of those within it."""
    jaxpr = closed.jaxpr
    atoms = (*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars))
    yield from closed.consts
    yield from (atom.val for atom in atoms if isinstance(atom, Literal))
    for eqn in jaxpr.eqns:
        for body in bodies(eqn):
            yield from constants_in(body.jaxpr)


def can_retrace(eqn: JaxprEqn) -> bool:
    """Whether `retrace` has a public function for an equation."""
    construct = construct_of(eqn)
    if construct is Construct.COND:
        return eqn.params.get("branches_platforms") is None
    if construct is Construct.WHILE:  # Under `vmap`, each row stops on its own.
        return bodies(eqn)[1].jaxpr.out_avals[0].shape == ()
    return construct in CALLS or construct is Construct.SCAN


# Evaluates body `i` of an equation on its inputs and an extra one, to its outputs and an extra one.
BodyFn = Callable[[int, list[Any], Any], tuple[list[Any], Any]]


def retrace(
    eqn: JaxprEqn, operands: Sequence[Any], run: BodyFn, extra: Any = None
) -> tuple[list[Any], Any]:
    """Runs an equation's construct with `run` in place of its bodies. A call is inlined.

    Operands may be pytrees. A scan slices `extra` and stacks what `run` makes of it. A `while`
    has no extra output.
    """
    construct, params, found = construct_of(eqn), params_of(eqn), bodies(eqn)
    if construct is Construct.CALL:
        return run(0, list(operands), extra)
    if construct is Construct.REMAT:
        options = {"policy": params["policy"], "prevent_cse": prevents_cse(eqn)}
        return jax.checkpoint(functools.partial(run, 0), **options)(list(operands), extra)
    if construct is Construct.COND:
        branches = [functools.partial(run, i) for i in range(len(found))]
        return lax.switch(operands[0], branches, list(operands[1:]), extra)

    def given(role: PortKind, body: int = 0) -> list[Any]:
        return [operands[port.position] for port in found[body].inputs if port.role is role]

    if construct is Construct.WHILE:
        return lax.while_loop(
            lambda carry: jax.tree.leaves(run(1, given(PortKind.CONST, 1) + carry, extra)[0])[0],
            lambda carry: run(0, given(PortKind.CONST) + carry, extra)[0],
            given(PortKind.CARRY),
        ), None

    def step(carry: list[Any], xs: Any) -> Any:
        results, made = run(0, given(PortKind.CONST) + carry + xs[0], xs[1])
        return results[: len(carry)], (results[len(carry) :], made)

    xs = given(PortKind.SLICED), extra
    carry, (ys, made) = lax.scan(step, given(PortKind.CARRY), xs, **scan_options(eqn))
    return carry + ys, made


def shard_map_like(eqn: JaxprEqn, fn: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
    """A `shard_map` of `fn` over the same axes as the equation's."""
    return jax.shard_map(
        fn,
        mesh=eqn.params["mesh"],
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names=compat.manual_axes(eqn),
        check_vma=eqn.params["check_vma"],
    )


def scan_options(eqn: JaxprEqn) -> dict[str, Any]:
    return {name: eqn.params[name] for name in ("length", "reverse", "unroll")}


def prevents_cse(remat: JaxprEqn) -> bool:
    return any(jax.tree.leaves(params_of(remat).get("prevent_cse", True)))
