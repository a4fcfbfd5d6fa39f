"""Small tools for reading and re-running jaxprs."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var, jaxprs_in_params

from zero_jax import _compat

_CALLS = ("jit", "closed_call", "core_call", "call", "remat2")
_BODIES = {"jit": "jaxpr", "scan": "jaxpr", "while": "body_jaxpr", "cond": "branches"}
ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex conj
    convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt
    imag integer_pow is_finite le lgamma log log1p log2 logistic lt max min mul ne neg not
    one_minus_square or pow real reduce_precision rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh
    xor""".split()  # noqa: SIM905
)
# Operations that only move elements, so that they commute with a cast.
MOVEMENT = frozenset(
    """broadcast_in_dim concatenate dynamic_slice reshape slice split squeeze stack stop_gradient
    transpose unstack""".split()  # noqa: SIM905
)


@dataclasses.dataclass(frozen=True)
class Op:
    """A primitive and its parameters, hashable and free of sharding types."""

    primitive: Primitive
    params: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "Op":
        params = {k: None if k.endswith("sharding") else v for k, v in eqn.params.items()}
        return cls(eqn.primitive, tuple(params.items()))

    def updated(self, **params: Any) -> "Op":
        return Op(self.primitive, tuple((dict(self.params) | params).items()))

    def __call__(self, *operands: Any) -> list[jax.Array]:
        result = self.primitive.bind(*operands, **dict(self.params))
        return list(result) if self.primitive.multiple_results else [result]


def aval_of(atom: Var | Literal) -> Any:
    """An atom's type, which for an array has a shape, a dtype and a sharding."""
    return atom.aval


def shape_of(atom: Var | Literal) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def callee(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """The jaxpr that a `jit`, `remat` or plain call runs once on its operands."""
    if eqn.primitive.name not in _CALLS:
        return None
    return _compat.closed(eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"])


def with_bodies(eqn: JaxprEqn, rewrite: Callable[[ClosedJaxpr], ClosedJaxpr]) -> JaxprEqn:
    """Rewrites what a `jit`, a loop or a branch runs. Any other equation is returned as it is."""
    if (name := _BODIES.get(eqn.primitive.name)) is None:
        return eqn
    return eqn.replace(params=eqn.params | {name: jax.tree.map(rewrite, eqn.params[name])})


@contextlib.contextmanager
def source_of(eqn: JaxprEqn) -> Iterator[None]:
    """Credits new equations to the code that made `eqn`, for tracebacks and profiles."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=names):
        yield


def bind(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Runs an equation as it was traced, on new operands."""
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def interpret(
    closed: ClosedJaxpr,
    args: Sequence[Any],
    step: Callable[[JaxprEqn, list[Any]], Sequence[Any]],
    constant: Callable[[Any], Any] = lambda value: value,
) -> list[Any]:
    """Runs a jaxpr, with `step` computing each equation and `constant` wrapping each constant."""
    jaxpr = closed.jaxpr
    env = dict(zip(jaxpr.constvars, map(constant, closed.consts), strict=True))
    env.update(zip(jaxpr.invars, args, strict=True))

    def read(atom: Var | Literal) -> Any:
        return constant(atom.val) if isinstance(atom, Literal) else env[atom]

    for eqn in jaxpr.eqns:
        env.update(zip(eqn.outvars, step(eqn, [read(v) for v in eqn.invars]), strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def evaluate(closed: ClosedJaxpr, args: Sequence[Any]) -> list[Any]:
    def step(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        with source_of(eqn):
            return bind(eqn, operands)

    return interpret(closed, args, step)


def scope_of(eqn: JaxprEqn) -> str | None:
    """The innermost named scope around an equation."""
    scopes = eqn.source_info.name_stack.stack
    return scopes[-1].name if scopes else None


def containing(wanted: Callable[[JaxprEqn], Any]) -> Callable[[Jaxpr], bool]:
    """Returns a test for whether a jaxpr has a `wanted` equation at any depth."""

    @functools.cache
    def holds(jaxpr: Jaxpr) -> bool:
        return any(
            wanted(eqn) or any(map(holds, jaxprs_in_params(eqn.params))) for eqn in jaxpr.eqns
        )

    return holds


def forwarded(closed: ClosedJaxpr) -> list[int | None]:
    """For each output, the input that it merely repeats, seeing through calls and scans.

    nnx's transforms return every Variable that they were given, changed or not.
    """

    def step(eqn: JaxprEqn, sources: list[int | None]) -> list[int | None]:
        body = callee(eqn)
        if all(source is None for source in sources):
            return [None] * len(eqn.outvars)
        if body is not None:
            repeats = forwarded(body)
        elif eqn.primitive.name == "scan":
            repeats = forwarded_by_scan(eqn)
        else:
            return [None] * len(eqn.outvars)
        return [None if i is None else sources[i] for i in repeats]

    return interpret(closed, range(len(closed.jaxpr.invars)), step, lambda _: None)


def forwarded_by_scan(eqn: JaxprEqn) -> list[int | None]:
    """As `forwarded`, for a scan: carries that never change, and scanned inputs stacked again."""
    n_consts, n_carry = _compat.scan_arity(eqn)

    def repeats(output: int, source: int) -> bool:
        return source == n_consts + output if output < n_carry else source >= n_consts + n_carry

    return [
        source if source is not None and repeats(output, source) else None
        for output, source in enumerate(forwarded(eqn.params["jaxpr"]))
    ]
